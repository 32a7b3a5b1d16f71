"""A flock's mean results with 95% intervals, and its time relative to a single bird's."""

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from verdax.agents.flock.roster import FlockAgent
from verdax.agents.hummingbird.roster import Birds
from verdax.arena.flock.flights import fly_flock
from verdax.arena.hummingbird.flights import fly
from verdax.arena.hummingbird.summary import compute_wilson_interval
from verdax.arena.pages import BaseReport, Page
from verdax.arena.reporting.statistics import Interval, compute_nonnegative_interval, format_interval
from verdax.envs.common.formatting import format_count
from verdax.envs.hummingbird.level import Level

# By field of `FlockReport`: the label and the format.
_METRIC_FORMATS = {
    "success": ("Success", ".1%"),
    "flowers": ("Flowers", ".2f"),
    "collisions": ("Collisions of all birds", ".2f"),
    "decisions": ("Decisions", ".1f"),
    "share": ("Seat 0's share of the nectar", ".1%"),
    "baseline_success": ("Single bird's success", ".1%"),
    "baseline_decisions": ("Single bird's decisions", ".1f"),
    "time_ratio": ("Time relative to the single bird", ".1%"),
}


class FlockReport(BaseReport):
    """Means over one episode on each level. The fields are JSON keys."""

    layouts: int
    birds: int
    success: float
    flowers: float  # emptied by all birds
    collisions: float  # of all birds
    decisions: float  # a failed episode counts as the step limit
    nectar: list[float]  # by seat, in flowers
    intervals: dict[str, Interval | None]  # across levels; None for a single level
    share: float | None = None  # of the consumed nectar that seat 0 took; None if none was consumed
    baseline_success: float | None = None
    baseline_decisions: float | None = None
    time_ratio: float | None = None  # decisions / baseline_decisions

    def page(self) -> Page:
        """Return the table of means and intervals."""
        rows = [
            [
                label,
                format(getattr(self, name), format_spec),
                format_interval(self.intervals[name], format_spec),
            ]
            for name, (label, format_spec) in _METRIC_FORMATS.items()
            if name in self.intervals
        ]
        title = f"{self.birds} birds on {format_count(self.layouts, 'layout')}"
        return Page(title, [[["", "Mean", "95% interval across layouts"], *rows]])


def evaluate_flock(
    agent: FlockAgent,
    levels: Level,
    birds: int | None = None,
    opponent: FlockAgent | None = None,
    baseline: Birds | None = None,
    seed: int = 0,
) -> FlockReport:
    """Report `fly_flock` on the batch `levels`, against the first bird of `baseline` alone if it is given."""
    results = fly_flock(agent, levels, birds, opponent, seed)
    nectar = np.asarray(results.nectar, float)
    samples: dict[str, ArrayLike] = {
        "success": results.success,
        "flowers": results.collected,
        "collisions": results.collisions.sum(axis=1),
        "decisions": results.decisions,
    }
    if nectar.any():
        samples["share"] = _linearize_ratio(nectar[:, 0], nectar.sum(axis=1))
    if baseline is not None:
        single = fly(baseline.agents[0], baseline.senses, levels, seed)
        samples["baseline_success"] = single.success
        samples["baseline_decisions"] = single.decisions
        samples["time_ratio"] = _linearize_ratio(np.asarray(results.decisions), np.asarray(single.decisions))

    arrays = {name: np.asarray(values) for name, values in samples.items()}
    return FlockReport(
        layouts=len(nectar),
        birds=nectar.shape[1],
        nectar=nectar.mean(axis=0).tolist(),
        intervals={
            name: compute_wilson_interval(values)
            if values.dtype == bool
            else compute_nonnegative_interval(values)
            for name, values in arrays.items()
        },
        **{name: values.mean().item() for name, values in arrays.items()},
    )


def _linearize_ratio(
    numerators: Float[np.ndarray, " level"], denominators: Float[np.ndarray, " level"]
) -> Float[np.ndarray, " level"]:
    """Samples whose mean is the ratio of the means, and whose standard error is that of the delta method."""
    ratio = numerators.mean() / denominators.mean()
    return ratio + (numerators - ratio * denominators) / denominators.mean()
