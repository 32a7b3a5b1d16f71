"""Per-episode means of flight results, with 95% confidence intervals."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jax import Array
from jaxtyping import Bool, Float
from scipy import stats

from verdax.arena.hummingbird.flights import FlightResults
from verdax.arena.pages import BaseReport, Page
from verdax.arena.reporting.statistics import SIGNIFICANCE_LEVEL, Interval, compute_nonnegative_interval
from verdax.envs.common.formatting import format_count

CONFIDENCE_LEVEL = 1 - SIGNIFICANCE_LEVEL


class Metric(NamedTuple):
    """How to read one per-episode metric from flight results, and how to print it."""

    get_values: Callable[[FlightResults], Array]
    label: str
    format_spec: str
    is_binary: bool = False  # each value is 0 or 1, so the mean is a proportion


# By JSON key, which is also the field of `Summary`.
METRICS = {
    "success": Metric(lambda results: results.success, "Success", ".1%", is_binary=True),
    "flowers": Metric(lambda results: results.collected, "Flowers", ".2f"),
    "collisions": Metric(lambda results: results.collisions, "Collisions", ".2f"),
    "first": Metric(lambda results: results.first, "Decisions to the first sip", ".1f"),
    "decisions": Metric(lambda results: results.decisions, "Decisions", ".1f"),
    "height": Metric(lambda results: results.height, "Height between flowers (m)", ".2f"),
    "hovering": Metric(lambda results: results.hovering, "Hovering", ".1%"),
}


class Summary(BaseReport):
    """The mean of each of METRICS over birds and layouts. The fields are JSON keys."""

    success: float
    flowers: float
    collisions: float
    first: float
    decisions: float
    height: float
    hovering: float
    intervals: dict[str, Interval | None]  # for each metric; None if there is only one sample
    layouts: int
    birds: int
    planted: float  # mean over the layouts
    radius: float  # mean over the layouts
    density: float  # mean over the layouts

    def format_mean(self, name: str) -> str:
        """Format the mean of the metric `name`."""
        return format(getattr(self, name), METRICS[name].format_spec)

    def format_interval(self, name: str) -> str:
        """Format the confidence interval of the metric `name`; empty if there is none."""
        return " to ".join(format(bound, METRICS[name].format_spec) for bound in self.intervals[name] or ())

    def page(self) -> Page:
        """Return the table of means and intervals."""
        sampling_unit = f"{self.birds} training seeds" if self.birds > 1 else "layouts"
        flower_noun = "flower" if self.planted == 1 else "flowers"
        lines = [
            f"{format_count(self.layouts, 'layout')}, with on average r = {self.radius:.3g}, "
            f"c = {self.density:.2g} and {self.planted:.3g} {flower_noun}",
            f"{'':<28}{'Mean':>8}   {CONFIDENCE_LEVEL:.0%} interval across {sampling_unit}",
        ]
        for name, metric in METRICS.items():
            line = f"{metric.label:<28}{self.format_mean(name):>8}   {self.format_interval(name)}"
            lines.append(line.rstrip())
        return Page.from_text("\n".join(lines))


def summarise(flights: Sequence[FlightResults]) -> Summary:
    """Summarize `flights`, which holds one batch of results for each bird, all of the same length.

    The intervals are across layouts for one bird, and across birds for several.
    """

    def stack_values(get_values: Callable[[FlightResults], Array]) -> Float[np.ndarray, "bird layout"]:
        return np.array([get_values(results) for results in flights], float)

    values = {name: stack_values(metric.get_values) for name, metric in METRICS.items()}
    return Summary(
        **{name: values[name].mean().item() for name in METRICS},
        intervals={name: _compute_interval(metric, values[name]) for name, metric in METRICS.items()},
        layouts=len(flights[0].planted),
        birds=len(flights),
        planted=stack_values(lambda results: results.planted).mean().item(),
        radius=stack_values(lambda results: results.radius).mean().item(),
        density=stack_values(lambda results: results.density).mean().item(),
    )


def compute_wilson_interval(outcomes: Bool[np.ndarray, " trial"]) -> Interval:
    """Compute Wilson's interval for the proportion of true `outcomes`. It is valid at 0% and 100% too."""
    test = stats.binomtest(int(outcomes.sum()), outcomes.size)
    low, high = test.proportion_ci(CONFIDENCE_LEVEL, "wilson")
    return float(low), float(high)


def _compute_interval(metric: Metric, values: Float[np.ndarray, "bird layout"]) -> Interval | None:
    if metric.is_binary and len(values) == 1:
        return compute_wilson_interval(values[0] > 0)
    # Student's interval: a bootstrap of three seeds gives only their range, which has 75% coverage.
    samples = values.mean(axis=1) if len(values) > 1 else values[0]
    interval = compute_nonnegative_interval(samples)
    if interval is None or not metric.is_binary:
        return interval
    low, high = interval
    return low, min(high, 1.0)
