"""The progress messages of a training run."""

import statistics
from collections import deque

from verdax.arena.common.progress import Progress, print_status
from verdax.arena.reporting.tables import format_text_table

_AVERAGED_METRICS = ("score", "loss")
_AVERAGED_UPDATES = 16


class ProgressLogger:
    """A `report` callback for `agents.training.train` that shows the speed, scores and evaluations."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._recent_values = {name: deque[float](maxlen=_AVERAGED_UPDATES) for name in _AVERAGED_METRICS}
        self._latest_metrics: dict[str, float] = {}

    def __call__(self, step: int, metrics: dict[str, float]) -> None:
        """Record the `metrics` of `step`, update the progress, and print any evaluation's result."""
        self._latest_metrics |= metrics
        for name in self._recent_values.keys() & metrics.keys():
            self._recent_values[name].append(metrics[name])
        details = [] if self._progress.rate is None else [f"{self._progress.rate:,.0f} steps/s"]
        details += [
            f"{name} {_format_metric(statistics.mean(values))}"
            for name, values in self._recent_values.items()
            if values
        ]
        self._progress.update(step, ", ".join(details))

        if evaluation := _select_by_prefix(metrics, "judged/"):
            outcome = "the new best" if evaluation.pop("promoted") else "not the best"
            summary = ", ".join(f"{name} {_format_metric(value)}" for name, value in evaluation.items())
            print_status(f"Step {step:,} is {outcome}: {summary}")

    def log_accuracy_table(self) -> None:
        """Print a clone's latest held-out accuracies, by head and stage. Other learners have none."""
        accuracies_by_head: dict[str, dict[str, float]] = {}
        for name, accuracy in _select_by_prefix(self._latest_metrics, "accuracy/").items():
            head, _, stage = name.partition("/")
            accuracies_by_head.setdefault(head, {})[stage or "overall"] = accuracy
        if not accuracies_by_head:
            return
        stages = list(dict.fromkeys(stage for row in accuracies_by_head.values() for stage in row))
        rows = [
            [head, *(f"{accuracies[stage]:.1%}" if stage in accuracies else "-" for stage in stages)]
            for head, accuracies in accuracies_by_head.items()
        ]
        print_status(format_text_table([["Held-out accuracy", *stages], *rows]))


def _select_by_prefix(metrics: dict[str, float], prefix: str) -> dict[str, float]:
    """Return the `metrics` whose names start with `prefix`, with it removed."""
    return {name.removeprefix(prefix): value for name, value in metrics.items() if name.startswith(prefix)}


def _format_metric(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
