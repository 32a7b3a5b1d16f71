"""What a curriculum achieved: its birds' results on held-out levels, and the stages of its training."""

from pathlib import Path

import msgspec
import numpy as np
from jaxtyping import Float

from verdax.agents.hummingbird.roster import Birds
from verdax.arena.curves import read_metrics
from verdax.arena.hummingbird.flights import layouts
from verdax.arena.hummingbird.suites import SUITES, generate_suite
from verdax.arena.hummingbird.surveys import fly_all
from verdax.arena.reporting.statistics import (
    PairedDifference,
    compute_mean_interval,
    compute_paired_difference,
    format_interval,
)
from verdax.arena.reporting.tables import format_text_table
from verdax.envs.hummingbird.settings import DEFAULT_DENSITY, DEFAULT_RADIUS

STAGE_COUNT = 6
# For each metric of training, its label and its format. A run has the last four only with `designer`.
STAGE_METRICS = {
    "success": ("Success", ".0%"),
    "penalty": ("Layout penalty", ".2f"),
    "radius": ("r", ".1f"),
    "density": ("c", ".2f"),
    "evenness": ("Evenness", ".2f"),
    "tilt": ("Tilt", ".0f"),
    "blocking": ("Blocking", ".2f"),
    "pillar_radius": ("Pillar radius", ".2f"),
}
_HELD_OUT_LABELS = {"suites": "All suites", "default": "r = 7, c = 0.5", "collisions": "Its collisions"}

SeedValues = dict[str, list[float]]  # for each metric, the value of each training seed


class TrainingStage(msgspec.Struct):
    """The mean metrics of one of STAGE_COUNT equal parts of a run. The fields are JSON keys."""

    step: int  # at the end of the stage
    means: SeedValues


def evaluate_held_out(birds: Birds, count: int, seed: int = 0) -> SeedValues:
    """Evaluate `birds` on each suite, and on `count` default layouts from `seed`.

    Returns the success rate under each suite's name, their mean as `suites`, and `default` and `collisions`
    for the default layouts.
    """
    values = {
        name: [float(np.mean(results.success)) for results in fly_all(birds, generate_suite(name))]
        for name in SUITES
    }
    default_results = fly_all(birds, layouts(range(seed, seed + count), DEFAULT_RADIUS, DEFAULT_DENSITY))
    return values | {
        "suites": np.mean(list(values.values()), axis=0).tolist(),
        "default": [float(np.mean(results.success)) for results in default_results],
        "collisions": [float(np.mean(results.collisions)) for results in default_results],
    }


def compare_held_out(values: SeedValues, baseline: SeedValues) -> dict[str, PairedDifference]:
    """Subtract `baseline` from `values`, two results of `evaluate_held_out`, paired by training seed."""
    return {name: compute_paired_difference(np.subtract(values[name], baseline[name])) for name in values}


def read_training_stages(run_directory: Path, seed_count: int) -> list[TrainingStage]:
    """Average the metrics of the run in `run_directory` over each stage in which all seeds have an episode.

    Each training level is new to the bird, except under replay, so `success` is not inflated by learning.
    """
    records = read_metrics(run_directory)
    suffixes = [f"/{index}" for index in range(seed_count)] if seed_count > 1 else [""]
    stages = []
    for indices in np.array_split(np.arange(len(records)), STAGE_COUNT):
        means = {}
        for name in STAGE_METRICS:
            values: Float[np.ndarray, "seed update"] = np.array(
                [[records[index].get(name + suffix, np.nan) for index in indices] for suffix in suffixes]
            )
            if not np.isnan(values).all(axis=1).any():
                means[name] = np.nanmean(values, axis=1).tolist()
        if means:
            stages.append(TrainingStage(int(records[indices[-1]]["step"]), means))
    return stages


def format_held_out_table(results: dict[str, SeedValues], baseline_name: str | None = None) -> str:
    """Format `results` of `evaluate_held_out` by name, and each one's difference from `baseline_name`."""
    metric_names = list(next(iter(results.values())))
    table = [["Bird", *(_HELD_OUT_LABELS.get(name, name) for name in metric_names)]]

    def format_row(label: str, values: SeedValues, sign: str) -> list[str]:
        specs = {name: sign + (".2f" if name == "collisions" else ".1%") for name in metric_names}
        return [label, *(_format_mean(values[name], spec) for name, spec in specs.items())]

    table += [format_row(name, values, "") for name, values in results.items()]
    if baseline_name in results:
        baseline = results[baseline_name]
        for name, values in results.items():
            if name != baseline_name:
                differences = {key: np.subtract(values[key], baseline[key]).tolist() for key in metric_names}
                table.append(format_row(f"{name} minus {baseline_name}", differences, "+"))
    return format_text_table(table)


def format_stage_table(stages: list[TrainingStage]) -> str:
    """Format `stages` with one row for each. Only the success rate has its interval."""
    names = list(stages[0].means)
    table = [["Training until step", *(STAGE_METRICS[name][0] for name in names)]]
    for stage in stages:
        cells = [
            _format_mean(stage.means[name], STAGE_METRICS[name][1], has_interval=name == "success")
            for name in names
        ]
        table.append([f"{stage.step:,}", *cells])
    return format_text_table(table)


def _format_mean(values: list[float], format_spec: str, has_interval: bool = True) -> str:
    """The mean of `values`, and its interval across training seeds if there are several."""
    mean, interval = format(np.mean(values), format_spec), compute_mean_interval(np.array(values))
    if interval and not format_spec.startswith("+"):  # only a difference has a sign
        interval = max(interval[0], 0), min(interval[1], 1 if format_spec.endswith("%") else np.inf)
    return f"{mean} ({format_interval(interval, format_spec)})" if interval and has_interval else mean
