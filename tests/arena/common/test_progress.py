"""Progress is a bar on a terminal, and plain lines elsewhere."""

import io
import sys
from types import SimpleNamespace

import pytest

from verdax.arena.common import progress
from verdax.arena.common.progress import print_status, show_progress


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setenv("TERM", "xterm")
    return clock


def test_plain_lines_exclude_compilation_from_the_time_left(clock, capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    with show_progress("Training", 1000, "step", deadline=200) as task:
        for clock.now, completed in [(100, 100), (105, 150), (110, 200), (190, 210)]:
            task.update(completed, "loss 1")
    assert capsys.readouterr().err.splitlines() == [
        "Training: 100 of 1,000 steps, loss 1",
        "Training: 200 of 1,000 steps, 0:01:20 left, loss 1",
        "Training: 210 of 1,000 steps, 0:00:10 left, loss 1",  # bounded by the deadline
    ]


def test_terminal_gets_a_bar_and_stdout_only_the_result(clock, capsys, monkeypatch):
    terminal = Terminal()
    monkeypatch.setattr(sys, "stderr", terminal)
    with show_progress("[red]a.py", 10) as task:
        for clock.now, completed in [(1, 2), (4, 5)]:
            task.update(completed)
        print_status("a [bold]message")
        print("{}")
    assert sys.stderr is terminal
    for text in ("[red]a.py", "━", "5 of 10 games, 0:00:05 left", "a [bold]message"):
        assert text in terminal.getvalue()
    assert capsys.readouterr().out == "{}\n"
