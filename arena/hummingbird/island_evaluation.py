"""The report of `eval.py island`: a trained island against its baselines, and what its bird has learned."""

from pathlib import Path

import numpy as np
from jaxtyping import Float

from verdax.agents.hummingbird.roster import TrainedWeights, load_birds, load_trained_weights
from verdax.agents.storage.run_names import parse_run_name
from verdax.arena.common.progress import show_progress
from verdax.arena.hummingbird.curriculum_evaluation import (
    SeedValues,
    TrainingStage,
    compare_held_out,
    evaluate_held_out,
    format_held_out_table,
    format_stage_table,
    read_training_stages,
)
from verdax.arena.hummingbird.flights import BLOCK_SIZE, check_layout_seeds
from verdax.arena.hummingbird.island_baselines import GeneratorResults, run_designer, run_paper_island
from verdax.arena.pages import BaseReport, Page
from verdax.arena.reporting.statistics import PairedDifference, compute_paired_difference
from verdax.arena.reporting.tables import format_text_table
from verdax.envs.common.errors import VerdaxError
from verdax.envs.common.formatting import format_count

# For each learned generator, the function that plays it, and the default number of terrains.
_ISLAND_RUNNERS = {"ppo": (run_paper_island, 4000), "designer": (run_designer, 256)}
DEFAULT_LAYOUT_COUNT = 1000  # at r = 7, c = 0.5, for the birds

# The keys of both tables are JSON keys.
_METRIC_LABELS = {
    "reward": "Island reward",
    "penalty": "Layout penalty",
    "overlap": "  overlap",
    "steep": "  steep",
    "uneven": "  uneven",
    "radius": "r",
    "density": "c",
    "evenness": "Evenness",
    "tilt": "Tilt",
    "blocking": "Blocking",
    "pillar_radius": "Pillar radius",
    "planted": "Flowers planted",
    "collected": "Flowers collected",
    "success": "Success",
}
_GENERATOR_LABELS = {
    "island": "Island",
    "shuffled": "Shuffled observations",
    "uniform": "Uniform",
    "best_fixed": "Best fixed",
    "own_mean": "Its mean (r, c)",
}
_COMPARED_METRICS = ("reward", "penalty")

_Means = dict[str, dict[str, float]]
_Differences = dict[str, dict[str, PairedDifference]]


class IslandReport(BaseReport):
    """The result of `evaluate_island`. The fields are JSON keys."""

    layouts: int
    islands: int  # one for each training seed
    means: _Means  # by generator (the island, then each baseline) and metric
    differences: _Differences  # the island minus each baseline, by metric
    stages: list[TrainingStage]  # of the run's training; shipped weights have none
    held_out: dict[str, SeedValues]  # of the island's birds (`island`), and of those of `baseline`
    held_out_differences: dict[str, PairedDifference]  # the former minus the latter, by metric

    def page(self) -> Page:
        """Return the tables of means, paired differences, training stages and held-out results."""
        means = [[format_count(self.layouts, "terrain"), *(_GENERATOR_LABELS[name] for name in self.means)]]
        for name, label in _METRIC_LABELS.items():
            if name in self.means["island"]:
                means.append([label, *(f"{column[name]:.3f}" for column in self.means.values())])
        sampling_unit = f"{self.islands} training seeds" if self.islands > 1 else "terrains"
        differences = [["Island minus", "In", "Mean", f"95% interval across {sampling_unit}", "p"]]
        for baseline, by_metric in self.differences.items():
            for name, difference in by_metric.items():
                differences.append([_GENERATOR_LABELS[baseline], name, *difference.format_cells("+.3f")])
        tables = [format_text_table(means), format_text_table(differences)]
        if self.stages:
            tables.append(format_stage_table(self.stages))
        if self.held_out:
            tables.append(format_held_out_table(self.held_out, "baseline"))
        return Page.from_text("\n\n".join(tables))


def evaluate_island(
    name: str, count: int | None = None, seed: int = 0, baseline: str | None = None, suites: bool = True
) -> IslandReport:
    """Evaluate the islands and the birds of `name`, which is shipped weights or a run directory.

    Args:
        count: The number of terrains, which all generators plant. Each island's own bird flies them.
        seed: The first terrain's seed.
        baseline: A bird or a run with as many seeds as `name`, whose held-out results are subtracted.
        suites: Whether to evaluate the birds on the suites and the default layouts.
    """
    trained = load_trained_weights(name)
    if not trained.islands:
        raise VerdaxError(
            f"{name} has no learned island; it was not trained with --generator ppo or designer"
        )
    birds = {"island": load_birds(name)} if suites else {}
    if baseline is not None:
        if not suites:
            raise VerdaxError("`baseline` compares birds on the suites, so it needs `suites`")
        birds["baseline"] = load_birds(baseline)
        if (baseline_count := len(birds["baseline"].agents)) != len(trained.birds):
            raise VerdaxError(
                f"`baseline` {baseline} holds {format_count(baseline_count, 'bird')}, "
                f"but {name} holds {len(trained.birds)}; they are paired by seed"
            )
    check_layout_seeds(seed, DEFAULT_LAYOUT_COUNT)

    count, means, differences = _compare_generators(trained, count, seed)
    held_out = {key: evaluate_held_out(value, DEFAULT_LAYOUT_COUNT, seed) for key, value in birds.items()}
    selection = parse_run_name(name)
    return IslandReport(
        layouts=count,
        islands=len(trained.islands),
        means=means,
        differences=differences,
        stages=read_training_stages(Path(selection.directory), len(trained.birds)) if selection else [],
        held_out=held_out,
        held_out_differences=compare_held_out(*held_out.values()) if baseline is not None else {},
    )


def _compare_generators(
    trained: TrainedWeights, count: int | None, seed: int
) -> tuple[int, _Means, _Differences]:
    """The number of terrains, and the report's `means` and `differences`."""
    settings = trained.island_settings
    run_generators, default_count = _ISLAND_RUNNERS[settings.generator]
    count = default_count if count is None else count
    check_layout_seeds(seed, 2 * count + BLOCK_SIZE)
    results_by_island: list[GeneratorResults] = []
    with show_progress("Evaluating", len(trained.islands), "island") as progress:
        for bird, island in zip(trained.birds, trained.islands, strict=True):
            seeds = seed + np.arange(count)
            results_by_island.append(run_generators(bird, island, trained.senses, settings, seeds))
            progress.update(len(results_by_island))

    def get_samples(generator: str, metric: str) -> Float[np.ndarray, " sample"]:
        """The independent samples: each training seed's mean, or for one seed each terrain's value."""
        values = np.array([results[generator][metric] for results in results_by_island], float)
        return values.mean(axis=1) if len(values) > 1 else values[0]

    means = {
        generator: {metric: get_samples(generator, metric).mean().item() for metric in metrics}
        for generator, metrics in results_by_island[0].items()
    }
    differences = {
        baseline: {
            metric: compute_paired_difference(get_samples("island", metric) - get_samples(baseline, metric))
            for metric in _COMPARED_METRICS
        }
        for baseline in means
        if baseline != "island"
    }
    return count, means, differences
