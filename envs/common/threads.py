"""The thread pool that runs blocks of games. This module must not import JAX."""

import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, as_completed, wait
from typing import TypeVar

Item = TypeVar("Item")


def get_core_count() -> int:
    """Return the number of CPU cores on which this process may run."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def run_in_threads(
    function: Callable[[Item], None],
    items: Iterable[Item],
    thread_count: int,
    stop: threading.Event | None = None,
    prefetch_count: int = 0,
) -> None:
    """Call `function` on each of `items` in `thread_count` threads, and raise the first error.

    Args:
        items: Consumed lazily in the calling thread, so a generator can depend on the calls that finished.
        stop: Set on an error, on Ctrl-C and on return. The running calls are always awaited, so a long
            `function` should poll it.
        prefetch_count: The number of items to take before a thread is free for them.
    """
    pending: set[Future[None]] = set()
    with ThreadPoolExecutor(thread_count) as pool:
        try:
            for item in items:
                pending.add(pool.submit(function, item))
                if len(pending) == thread_count + prefetch_count:
                    finished, pending = wait(pending, return_when=FIRST_COMPLETED)
                    for future in finished:
                        future.result()
            for future in as_completed(pending):
                future.result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            if stop is not None:
                stop.set()
