"""Plain-text tables for a terminal."""

import io
from collections.abc import Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

_UNLIMITED_WIDTH = 1_000_000  # so that rich never wraps or truncates a cell
_COLUMN_GAP = 2


def format_text_table(rows: Sequence[Sequence[str]]) -> str:
    """Format `rows`, of which the first is the header, with the first column left-aligned and the rest right.

    Cells are literal text, not rich markup, and wide characters count as two columns.
    """
    table = Table.grid(padding=(0, _COLUMN_GAP, 0, 0), collapse_padding=False)
    for row in rows:
        cells = (Text(cell, justify="right" if column else "left") for column, cell in enumerate(row))
        table.add_row(*cells)
    output = io.StringIO()
    # Every option that rich would detect is fixed, so the text is the same in a terminal and a notebook.
    console = Console(
        file=output,
        width=_UNLIMITED_WIDTH,
        color_system=None,
        force_terminal=False,
        force_jupyter=False,
        legacy_windows=False,
    )
    console.print(table)
    return "\n".join(line.rstrip() for line in output.getvalue().splitlines())
