"""Progress output for long-running work."""

import logging
import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

import rich.progress
from rich.console import Console
from rich.table import Column

from verdax.envs.common.formatting import format_count

PROGRESS_INTERVAL_SECONDS = 10
_MIN_SAMPLE_SECONDS = 2  # parallel blocks finish in bursts, so a shorter sample overstates the rate


def print_status(text: str) -> None:
    """Print `text` to stderr, which leaves stdout to the result."""
    print(text, file=sys.stderr, flush=True)


class _StatusHandler(logging.Handler):
    """Unlike `logging.StreamHandler`, it follows a later redirection of `sys.stderr`."""

    def emit(self, record: logging.LogRecord) -> None:
        print_status(self.format(record))


@contextmanager
def log_to_stderr() -> Iterator[None]:
    """Print the library's log messages of level INFO and above to stderr. Nested uses add nothing."""
    logger = logging.getLogger("verdax")
    if any(isinstance(handler, _StatusHandler) for handler in logger.handlers):
        yield
        return
    handler, previous_level = _StatusHandler(), logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)


class RateLimiter:
    """Limits progress messages to one per `PROGRESS_INTERVAL_SECONDS`."""

    def __init__(self) -> None:
        self._interval_start = time.monotonic()

    def is_due(self) -> bool:
        """Return whether the interval has elapsed, and start the next one if it has."""
        now = time.monotonic()
        if now - self._interval_start < PROGRESS_INTERVAL_SECONDS:
            return False
        self._interval_start = now
        return True


class Progress:
    """The state of one long task. `show_progress` creates it."""

    def __init__(
        self, total: int | None, unit: str, deadline: float, display: Callable[[int, str], None]
    ) -> None:
        self._total, self._unit, self._deadline, self._display = total, unit, deadline, display
        # The rate is measured from the first update with progress, since the time before it is compilation.
        self._first_update: tuple[int, float] | None = None
        self.rate: float | None = None  # units per second

    def update(self, completed: int, detail: str = "") -> None:
        """Report that `completed` units are done in all. `detail` is displayed after the time left."""
        now = time.monotonic()
        if self._first_update is not None:
            first_completed, first_time = self._first_update
            if completed > first_completed and now - first_time >= _MIN_SAMPLE_SECONDS:
                self.rate = (completed - first_completed) / (now - first_time)
        elif completed > 0:
            self._first_update = completed, now

        if self._total is None:
            parts = [format_count(completed, self._unit)]
        else:
            completed = min(completed, self._total)  # a learner's last update may pass its budget
            parts = [f"{completed:,} of {format_count(self._total, self._unit)}"]
            if self.rate is not None:
                seconds_left = min((self._total - completed) / self.rate, self._deadline - now)
                parts.append(f"{timedelta(seconds=round(max(seconds_left, 0)))} left")
        self._display(completed, ", ".join([*parts, detail] if detail else parts))


@contextmanager
def show_progress(
    description: str, total: int | None, unit: str = "game", deadline: float = math.inf
) -> Iterator[Progress]:
    """Display a task's progress on stderr: a bar on a terminal, and elsewhere a line at intervals.

    Args:
        description: The task's name.
        total: The number of units in the task, or None if it is unknown.
        unit: The singular noun of what is counted.
        deadline: The `time.monotonic` at which the task stops early, which bounds the time left.
    """
    console = Console(file=sys.stderr, soft_wrap=True)
    # rich also treats a pipe as a terminal if FORCE_COLOR is set.
    if not (console.is_interactive and sys.stderr.isatty()):
        rate_limiter = RateLimiter()

        def print_line(_completed: int, text: str) -> None:
            if rate_limiter.is_due():
                print_status(f"{description}: {text}")

        yield Progress(total, unit, deadline, print_line)
        return

    bar = rich.progress.Progress(
        rich.progress.TextColumn(
            "{task.description}", markup=False, table_column=Column(max_width=30, no_wrap=True)
        ),
        rich.progress.BarColumn(bar_width=20),
        rich.progress.TextColumn("{task.fields[text]}", markup=False, table_column=Column()),
        console=console,
        refresh_per_second=2,
        transient=True,
        redirect_stdout=False,  # it may be a pipe that expects the result
    )
    task = bar.add_task(description, total=total, text="starting")
    with bar:
        console.show_cursor(True)  # a killed process could not restore it
        yield Progress(
            total, unit, deadline, lambda completed, text: bar.update(task, completed=completed, text=text)
        )
