"""The layout of a report: paragraphs, tables and charts, rendered for a terminal, HTML or a notebook."""

import base64
import html
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from verdax.arena.reporting.tables import format_text_table
from verdax.envs.common.errors import VerdaxError
from verdax.envs.common.files import check_writable
from verdax.envs.common.rendering import Picture, is_matplotlib_installed, require_matplotlib

_STYLESHEET = """
body { font: 16px/1.5 system-ui, sans-serif; max-width: 56rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.5rem } h1, p, td { overflow-wrap: break-word }
div { overflow-x: auto }
table { border-collapse: collapse; margin: 1rem 0; font-variant-numeric: tabular-nums }
th, td { padding: .25rem .75rem; text-align: right; border-bottom: 1px solid #ddd }
th:first-child, td:first-child { text-align: left } img { max-width: 100%; margin: 1rem 0 }
"""
_CHART_WIDTH_INCHES = 8
_CHART_HEIGHT_INCHES = 3.6


class Chart(NamedTuple):
    """A plot that is drawn only when it is rendered, so a text report does not need matplotlib."""

    title: str
    draw: Callable[[Any], object]  # receives matplotlib axes, or an array of them for several panels
    height: float = _CHART_HEIGHT_INCHES
    panel_count: int = 1  # side by side

    def picture(self) -> Picture:
        """Return the chart as a `Picture`, which can be saved."""

        def draw_figure(figure: Any) -> None:
            if self.panel_count == 1:
                self.draw(figure.add_subplot(title=self.title))
            else:
                figure.suptitle(self.title)
                self.draw(figure.subplots(ncols=self.panel_count))

        return Picture((_CHART_WIDTH_INCHES, self.height), draw_figure)

    def _repr_png_(self) -> bytes | None:
        return self.picture()._repr_png_()

    def __repr__(self) -> str:
        return f"Chart({self.title!r})"


class Preformatted(NamedTuple):
    """Text whose spacing is preserved."""

    text: str


TableRows = list[list[str]]  # the first row is the header
PagePart = str | TableRows | Chart | Preformatted  # a `str` is a paragraph


class Page(NamedTuple):
    """A title, which may be empty, and the parts below it. A notebook displays it."""

    title: str
    parts: Sequence[PagePart]

    @classmethod
    def from_text(cls, text: str) -> "Page":
        """Create an untitled page that shows `text` verbatim."""
        return cls("", [Preformatted(text)])

    def text(self) -> str:
        """Render the page for a terminal, without its charts."""
        sections = [self.title] if self.title else []
        for part in self.parts:
            if isinstance(part, str):
                sections.append(part)
            elif isinstance(part, Preformatted):
                sections.append(part.text)
            elif not isinstance(part, Chart):
                sections.append(format_text_table(part))
        return "\n\n".join(sections)

    def render_html(self) -> str:
        """Render the page as a self-contained HTML document."""
        title = html.escape(self.title)
        return "\n".join(
            [
                '<!doctype html><html lang="en"><meta charset="utf-8">',
                '<meta name="viewport" content="width=device-width, initial-scale=1">',
                f"<title>{title}</title><style>{_STYLESHEET}</style><h1>{title}</h1>",
                *map(_render_html_element, self.parts),
                "</html>",
            ]
        )

    def render_notebook_outputs(self) -> list[dict[str, str]]:
        """Render the page as MIME bundles: one for its text, then one per chart, as GitHub filters HTML."""
        elements = [f"<p><b>{html.escape(self.title)}</b></p>"] if self.title else []
        elements += [_render_html_element(part) for part in self.parts if not isinstance(part, Chart)]
        # MathJax would parse the text between two dollar signs as a formula, unless a tag separates them.
        markup = "".join(elements).replace("$", "<span>$</span>")
        outputs = [{"text/html": markup, "text/plain": self.text()}]
        for part in self.parts:
            if isinstance(part, Chart) and is_matplotlib_installed():
                outputs.append({"image/png": _encode_chart(part, ".png"), "text/plain": part.title})
        return outputs

    def _ipython_display_(self) -> None:
        from IPython.display import display

        display(*self.render_notebook_outputs(), raw=True)


class BaseReport(msgspec.Struct):
    """The base of every report. Its fields are its JSON output, and its `page` is what a reader sees."""

    def page(self) -> Page:
        """Lay out the report."""
        raise NotImplementedError

    def format_text(self) -> str:
        """Render the report for a terminal."""
        return self.page().text()

    def _ipython_display_(self) -> None:
        self.page()._ipython_display_()


def check_figure_path(path: Path, suffixes: Sequence[str]) -> None:
    """Raise unless matplotlib is installed and `path` is writable and ends in one of `suffixes`.

    Commands call it before they play any game. An existing file is accepted, and will be replaced.
    """
    require_matplotlib()
    if path.suffix.lower() not in suffixes:
        raise VerdaxError(f"{path}: the name must end in {' or '.join(suffixes)}")
    check_writable(path, overwrite=True)


def dollars(amount: float) -> str:
    """Format `amount` in whole dollars, such as `-$1,200`."""
    sign = "-" if round(amount) < 0 else ""
    return f"{sign}${abs(amount):,.0f}"


def create_table_page(title: str, rows: Sequence[Sequence[str | float]]) -> Page:
    """Create a page with one table of `rows`, of which the first is the header. Numbers are dollars."""
    table = [[cell if isinstance(cell, str) else dollars(cell) for cell in row] for row in rows]
    return Page(title, [table])


def interval_chart(
    title: str,
    unit: str,
    names: Sequence[str],
    means: Sequence[float],
    intervals: Sequence[tuple[float, float] | None],
) -> Chart:
    """Create a chart with a row for each of `names`, showing its mean and 95% interval in `unit`."""

    def draw_intervals(axes: Any) -> None:
        for row, (mean, interval) in enumerate(zip(means, intervals, strict=True)):
            axes.plot(interval or (mean, mean), (row, row), color="C0")
            axes.plot(mean, row, "o", color="C0")
        axes.set(xlabel=f"{unit}, with 95% intervals", ylim=(len(names) - 0.5, -0.5))
        axes.set_yticks(range(len(names)), names)
        axes.grid(axis="x", alpha=0.3)

    return Chart(title, draw_intervals, max(_CHART_HEIGHT_INCHES, 1 + len(names) / 4))


def create_histogram(title: str, x_label: str, y_label: str, values: Sequence[float]) -> Chart:
    """Create a histogram of `values` whose range includes 0."""

    def draw_histogram(axes: Any) -> None:
        axes.hist(values, bins=40, range=(min(0, *values), max(0, *values)))
        axes.axvline(0, color="black", linewidth=1)
        axes.set(xlabel=x_label, ylabel=y_label)
        axes.yaxis.get_major_locator().set_params(integer=True)

    return Chart(title, draw_histogram)


def _render_html_element(part: PagePart) -> str:
    if isinstance(part, str):
        return "<p>" + html.escape(part).replace("\n", "<br>") + "</p>"
    if isinstance(part, Preformatted):
        return f"<pre>{html.escape(part.text)}</pre>"
    if isinstance(part, Chart):
        encoded_svg = _encode_chart(part, ".svg")
        return f'<img alt="{html.escape(part.title)}" src="data:image/svg+xml;base64,{encoded_svg}">'
    header, *body = part
    rows = [_render_html_row(header, "th"), *(_render_html_row(row, "td") for row in body)]
    return f"<div><table>{''.join(rows)}</table></div>"


def _render_html_row(cells: Sequence[str], tag: str) -> str:
    return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"


def _encode_chart(chart: Chart, suffix: str) -> str:
    """Return `chart` in base64, in the image format of `suffix`."""
    return base64.b64encode(chart.picture().to_bytes(suffix)).decode()
