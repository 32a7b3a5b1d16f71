"""Timing helpers. A step is both players' turn in one game."""

import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

REPEAT_COUNT = 3


class Timing(NamedTuple):
    """The wall time of a function that compiles in its first call."""

    seconds: float  # the median of the later calls
    first_call_overhead: float  # the seconds by which the first call exceeds that


def time_call(function: Callable[[], Any]) -> float:
    """Return the seconds until the result of one call of `function` is ready."""
    start = time.perf_counter()
    jax.block_until_ready(function())
    return time.perf_counter() - start


def time_median_call(function: Callable[[], Any]) -> float:
    """Return the median seconds of `REPEAT_COUNT` calls of `function`."""
    return statistics.median(time_call(function) for _ in range(REPEAT_COUNT))


def time_after_warm_up(function: Callable[[], Any]) -> Timing:
    """Time a first call of `function`, and then `REPEAT_COUNT` more."""
    first_seconds = time_call(function)
    seconds = time_median_call(function)
    return Timing(seconds, first_seconds - seconds)


def report_throughput(
    name: str,
    function: Callable[[], Any],
    step_count: int,
    baseline_rate: float | None = None,
    baseline_name: str = "the interpreter",
) -> str:
    """Time `function`, which computes `step_count` steps, and return the output row called `name`.

    With `baseline_rate`, in steps a second, the row includes the speedup over `baseline_name`.
    """
    timing = time_after_warm_up(function)
    rate = step_count / timing.seconds
    speedup = f", {rate / baseline_rate:.1f} times {baseline_name}" if baseline_rate else ""
    return f"{name}: {rate:,.0f} steps/s{speedup}; first call {timing.first_call_overhead:+.1f} s"
