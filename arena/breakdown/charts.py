"""The charts of a breakdown."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from verdax.arena.breakdown.figures import CATEGORIES, DailyFigures, Pair, format_key
from verdax.arena.breakdown.gaps import Gap
from verdax.arena.breakdown.layout import SIDE_LABELS
from verdax.arena.pages import Chart
from verdax.envs.kaggriculture.rendering import PRODUCT_COLORS

_CATEGORY_COLORS = dict(zip(CATEGORIES, (*PRODUCT_COLORS, "#1f4e9c", "#0b8f87"), strict=True))
_SIDE_STYLES = {"color": "C0", "marker": "."}, {"color": "C1", "marker": ".", "linestyle": "--"}
_MAX_PLOTTED_GAPS = 6
_MAX_NAME_LENGTH = 28


def create_gap_chart(gaps: Sequence[Gap]) -> Chart:
    """Create a bar for each of `gaps`, with its interval."""

    def draw_bars(axes: Any) -> None:
        axes.barh(
            [format_key(gap.name) for gap in gaps],
            [gap.margin for gap in gaps],
            color=[_CATEGORY_COLORS[gap.name] for gap in gaps],
        )
        for row, gap in enumerate(gaps):
            if gap.interval:
                axes.plot(gap.interval, (row, row), color="black", linewidth=1, marker="|")
        axes.axvline(0, color="black", linewidth=1)
        suffix = ", with 95% intervals" if gaps[0].interval else ""
        axes.set(xlabel=f"Revenue less costs, A minus B ($){suffix}", ylim=(len(gaps) - 0.5, -0.5))
        _format_axis(axes.xaxis)

    return Chart("The gap by product and cost", draw_bars, height=1.2 + len(gaps) / 4)


def create_cumulative_gap_chart(daily: DailyFigures, gaps: Sequence[Gap]) -> Chart:
    """Create a line of the cumulative margin for each of the largest `gaps`, and one for the total."""
    cumulative = dict(zip(CATEGORIES, daily.compute_margins().cumsum(axis=0).T, strict=True))
    largest = sorted(gaps, key=lambda gap: -abs(gap.margin))[:_MAX_PLOTTED_GAPS]

    def draw_lines(axes: Any) -> None:
        axes.plot(np.subtract(*daily.money), color="black", linestyle="--", label="Total", zorder=3)
        for gap in sorted(largest, key=lambda gap: -gap.margin):  # in the order of the lines' ends
            axes.plot(
                cumulative[gap.name], color=_CATEGORY_COLORS[gap.name], lw=2, label=format_key(gap.name)
            )
        axes.axhline(0, color="0.6", linewidth=1, zorder=0)
        _format_daily_axes(axes, "Cumulative, A minus B ($)")
        axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))

    return Chart("The gap by day", draw_lines)


def create_product_chart(daily: DailyFigures, product: str, players: Pair[str]) -> Chart:
    """Create panels of the revenue, volume and mean price of `product` for both `players`."""
    series: dict[str, Any] = {
        "Revenue ($)": daily.revenue[product],
        "Items sold": daily.volume[product],
        "Mean price ($)": daily.mean_price[product],
    }

    def draw_panels(panels: Sequence[Any]) -> None:
        for axes, (y_label, values) in zip(panels, series.items(), strict=True):
            _plot_players(axes, np.array(values, float), players, y_label)  # None becomes NaN: no point
        _add_player_legend(panels[0])

    return Chart(format_key(product), draw_panels, height=2.7, panel_count=len(series))


def create_money_chart(daily: DailyFigures, players: Pair[str]) -> Chart:
    """Create a line of the money of each of `players`."""

    def draw_money(axes: Any) -> None:
        _plot_players(axes, np.array(daily.money), players, "At the end of the day ($)")
        _add_player_legend(axes)

    return Chart("Money", draw_money)


def create_cost_chart(daily: DailyFigures, players: Pair[str]) -> Chart:
    """Create a panel for each of `players`, with each day's costs stacked by category."""
    costs = {category: daily.compute_category_costs(category) for category in CATEGORIES}
    costs = {category: values for category, values in costs.items() if values.any()}
    day_edges = np.arange(len(daily.money[0]) + 1) - 0.5

    def draw_panels(panels: Sequence[Any]) -> None:
        for side, (axes, label) in enumerate(zip(panels, _create_labels(players), strict=True)):
            bottom = np.zeros(len(day_edges) - 1)
            for category, values in costs.items():
                style = {"color": _CATEGORY_COLORS[category], "label": format_key(category), "linewidth": 0}
                axes.stairs(bottom + values[side], day_edges, baseline=bottom, fill=True, **style)
                bottom = bottom + values[side]
            axes.set_title(label, fontsize="medium")
            _format_daily_axes(axes, "" if side else "Costs ($)")
        top = max(axes.get_ylim()[1] for axes in panels)
        for axes in panels:
            axes.set_ylim(0, top)
        if costs:
            panels[-1].legend(loc="center left", bbox_to_anchor=(1, 0.5), reverse=True)

    return Chart("Costs, with seeds and animals under their product", draw_panels, panel_count=len(players))


def _plot_players(axes: Any, values: np.ndarray, players: Pair[str], y_label: str) -> None:
    """Plot `values`, of shape `[side, day]`, on `axes`, whose range then includes 0 and every day."""
    for side_values, label, style in zip(values, _create_labels(players), _SIDE_STYLES, strict=True):
        axes.plot(side_values, label=label, markersize=4, linewidth=1.3, **style)
    axes.update_datalim([(0, 0), (values.shape[1] - 1, 0)])
    _format_daily_axes(axes, y_label)


def _add_player_legend(axes: Any) -> None:
    axes.figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=len(SIDE_LABELS))


def _create_labels(players: Pair[str]) -> list[str]:
    """Return "A: name" and "B: name". A long name, usually a path, keeps its end."""
    names = [name if len(name) <= _MAX_NAME_LENGTH else f"…{name[-_MAX_NAME_LENGTH:]}" for name in players]
    return [f"{label}: {name}" for label, name in zip(SIDE_LABELS, names, strict=True)]


def _format_daily_axes(axes: Any, y_label: str) -> None:
    axes.set(xlabel="Day", ylabel=y_label)
    axes.xaxis.get_major_locator().set_params(integer=True)
    _format_axis(axes.yaxis)


def _format_axis(axis: Any) -> None:
    axis.set_major_formatter("{x:,.10g}")
    axis.grid(alpha=0.3)
    axis.axes.set_axisbelow(True)
