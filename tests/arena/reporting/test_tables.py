"""Plain-text tables."""

from verdax.arena.reporting.tables import format_text_table


def test_cells_are_literal_and_aligned_by_display_width():
    rows = [["Player", "Wins", "Note"], ["農場", "1,024", ""], ["[b]x[/b]", "7", ":ok:"]]
    assert format_text_table(rows).splitlines() == [
        "Player     Wins  Note",
        "農場      1,024",
        "[b]x[/b]      7  :ok:",
    ]


def test_long_cells_do_not_wrap(monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    long_cell = " ".join(["word"] * 50)
    assert format_text_table([[long_cell, "1"]]) == f"{long_cell}  1"
