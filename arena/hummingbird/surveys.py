"""Evaluation of a set of birds: on given levels, over the grid of (r, c), and on their worst layouts."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from verdax.agents.hummingbird.roster import Birds
from verdax.arena.hummingbird.flights import (
    FlightResults,
    fly,
    generate_uniform_layouts,
    layouts,
    resample_starts,
    rows,
)
from verdax.arena.hummingbird.summary import Summary, summarise
from verdax.arena.pages import BaseReport, Page
from verdax.arena.reporting.tables import format_text_table
from verdax.envs.common.formatting import format_count
from verdax.envs.hummingbird.level import Level
from verdax.envs.hummingbird.settings import MAX_DECISIONS

GRID_RADII = (3.0, 5.0, 7.0, 9.0, 11.0)
GRID_DENSITIES = (0.1, 0.3, 0.5, 0.7, 1.0)
GRID_CELLS = list(itertools.product(GRID_RADII, GRID_DENSITIES))
_LAYOUTS_PER_BATCH = 4096  # small cells share a batch, so that they fill its blocks

ProgressCallback = Callable[[str], None]


def ignore_progress(message: str) -> None:
    """Discard `message`. This is the default `ProgressCallback`."""


class WorstTenthReport(BaseReport):
    """The results on each bird's worst tenth of layouts. The fields are JSON keys."""

    uniform: Summary  # of all the layouts searched
    found: Summary  # of the worst tenth, in the episodes that selected it, so biased low
    rescored: Summary  # of the worst tenth, from resampled starts
    seeds: list[list[int]]  # of the worst tenth, for each bird, worst first

    def page(self) -> Page:
        """Return the tables of the three summaries."""
        sections = {
            "Uniform r and c": self.uniform,
            "The worst tenth, as found": self.found,
            "The worst tenth, from fresh starts": self.rescored,
        }
        tables = [f"{title}: {summary.format_text()}" for title, summary in sections.items()]
        return Page.from_text("\n\n".join(tables))


def fly_all(
    birds: Birds, levels: Level, seed: int = 0, max_decisions: int = MAX_DECISIONS
) -> list[FlightResults]:
    """Call `fly` with the other arguments for each of `birds`. Returns one batch of results for each."""
    return [fly(agent, birds.senses, levels, seed, max_decisions) for agent in birds.agents]


def evaluate_birds(birds: Birds, levels: Level, seed: int = 0) -> Summary:
    """Run one episode of each of `birds` on each level of the batch `levels`, and summarize the results.

    `seed` determines the birds' random keys.
    """
    return summarise(fly_all(birds, levels, seed))


def survey_grid(
    birds: Birds, count: int, seed: int = 0, progress: ProgressCallback = ignore_progress
) -> list[Summary]:
    """Evaluate `birds` in each of GRID_CELLS, on the same `count` consecutive level seeds from `seed`.

    Returns one summary for each cell.
    """
    summaries: list[Summary] = []
    cells_per_batch = max(_LAYOUTS_PER_BATCH // count, 1)
    for start in range(0, len(GRID_CELLS), cells_per_batch):
        cells = GRID_CELLS[start : start + cells_per_batch]
        levels = generate_cell_layouts(seed + np.arange(count), cells)
        results = fly_all(birds, levels, seed)
        cell_indices = np.arange(len(cells) * count).reshape(-1, count)
        summaries += [summarise(rows(results, indices)) for indices in cell_indices]
        progress(f"Evaluated {len(summaries)} of {len(GRID_CELLS)} cells")
    return summaries


def generate_cell_layouts(seeds: np.ndarray, cells: Sequence[tuple[float, float]]) -> Level:
    """Generate the levels of all `seeds` for each (r, c) of `cells`, as one batch in the order of `cells`."""
    radius, density = np.repeat(cells, len(seeds), axis=0).T
    return layouts(np.tile(seeds, len(cells)), radius, density)


def format_grid_table(cells: list[Summary]) -> str:
    """Format the success rates of `cells`, the result of `survey_grid`, with one row for each radius."""
    success_rates = np.reshape([cell.success for cell in cells], (len(GRID_RADII), -1))
    table = [["", *(f"c = {density:g}" for density in GRID_DENSITIES)]]
    for radius, rates in zip(GRID_RADII, success_rates, strict=True):
        table.append([f"r = {radius:g}", *(f"{rate:.0%}" for rate in rates)])
    return f"Success on {format_count(cells[0].layouts, 'layout')} a cell\n{format_text_table(table)}"


def evaluate_worst_tenth(birds: Birds, count: int, seed: int = 0) -> WorstTenthReport:
    """Find each bird's worst tenth of `count` uniform layouts from `seed`, and rerun it from other starts.

    Layouts are ranked by the fraction of flowers collected, then by the fraction of nectar consumed.
    """
    levels = generate_uniform_layouts(range(seed, seed + count))
    all_results = fly_all(birds, levels, seed)
    found, rescored, worst_seeds = [], [], []
    for agent, results in zip(birds.agents, all_results, strict=True):
        ranking = np.lexsort((results.nectar_fraction, results.collected / results.planted))
        worst_indices = ranking[: count // 10]
        worst_levels = rows(levels, worst_indices)
        found.append(rows(results, worst_indices))
        rescored.append(fly(agent, birds.senses, resample_starts(worst_levels, 0), seed + 1))
        worst_seeds.append(worst_levels.seed.tolist())
    return WorstTenthReport(
        uniform=summarise(all_results),
        found=summarise(found),
        rescored=summarise(rescored),
        seeds=worst_seeds,
    )
