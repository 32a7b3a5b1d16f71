"""Signals, deadlines and environment variables of the running process."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from verdax.envs.common.errors import VerdaxError

COORDINATOR_VARIABLE = "VERDAX_COORDINATOR"  # is set if this process is one host of a distributed job


@contextmanager
def defer_signals() -> Iterator[list[int]]:
    """Yield a list that receives the first SIGINT or SIGTERM, so that the caller can save its work.

    A second signal goes to the previous handler. Only the main thread can handle signals, so on any other
    thread the list stays empty.
    """
    received_signals: list[int] = []
    is_main_thread = threading.current_thread() is threading.main_thread()
    signal_numbers = (signal.SIGINT, signal.SIGTERM) if is_main_thread else ()
    previous_handlers = {signal_number: signal.getsignal(signal_number) for signal_number in signal_numbers}

    def restore_handlers() -> None:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)

    def record_signal(signal_number: int, _frame: object) -> None:
        received_signals.append(signal_number)
        restore_handlers()

    for signal_number in signal_numbers:
        signal.signal(signal_number, record_signal)
    try:
        yield received_signals
    finally:
        restore_handlers()


def compute_deadline(minutes: float) -> float:
    """Return the value that `time.monotonic` will have after `minutes`."""
    if not minutes > 0:  # also rejects NaN
        raise VerdaxError(f"--minutes must be above 0, not {minutes}")
    return time.monotonic() + 60 * minutes
