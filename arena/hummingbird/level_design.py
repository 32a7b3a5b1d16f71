"""Play tests of levels, and the search for levels that a bird clears at a target rate."""

from collections.abc import Sequence
from pathlib import Path

import jax
import msgspec
import numpy as np
from jaxtyping import Bool
from scipy import stats

from verdax.agents.hummingbird.roster import Birds
from verdax.arena.common.progress import show_progress
from verdax.arena.hummingbird.flights import (
    FlightResults,
    check_layout_seeds,
    generate_designed_layouts,
    resample_starts,
    rows,
)
from verdax.arena.hummingbird.settings import MAX_STARTS, DesignSettings
from verdax.arena.hummingbird.summary import compute_wilson_interval
from verdax.arena.hummingbird.surveys import fly_all
from verdax.arena.reporting.tables import format_text_table
from verdax.envs.common.errors import VerdaxError
from verdax.envs.common.files import check_writable
from verdax.envs.common.formatting import format_count
from verdax.envs.common.validation import validate_settings
from verdax.envs.hummingbird.design import Design
from verdax.envs.hummingbird.generation import FLOWERS_PER_METER
from verdax.envs.hummingbird.level import Level
from verdax.envs.hummingbird.level_file import PlayTest, save_levels
from verdax.envs.hummingbird.reward import DEFAULT_FLOWER_COUNT
from verdax.envs.hummingbird.settings import DESIGN_RANGES, MAX_DECISIONS, MAX_DENSITY, MIN_DENSITY

DOUBLED_TIME_LIMIT = 2 * MAX_DECISIONS
CANDIDATE_BATCH_SIZE = 128
SCREENING_START_COUNT = 8
SCREENING_MISS_PROBABILITY = 0.1  # of rejecting a level whose rate is at either bound of the tolerance
_DESIGN_CELL_TEMPLATES = ("{evenness:.2f}", "{tilt:.0f}", "{blocking:.2f}", "{pillar_radius:.2f}")
_RATE_EPSILON = 1e-9  # keeps a rate that is exactly at a bound inside the tolerance


class PlayTestedLevel(msgspec.Struct, omit_defaults=True):
    """A level's identity and its play test. The fields are JSON keys."""

    seed: int
    radius: float
    density: float
    planted: int
    play_test: PlayTest
    # Only `design_levels` sets these.
    design: dict[str, float] | None = None  # the fields of the level's `Design`
    doubled_time_success: float | None = None  # within DOUBLED_TIME_LIMIT, from the starts of `play_test`


class DesignResult(msgspec.Struct):
    """The levels that `design_levels` selected. The fields are JSON keys."""

    success: float  # the mean over the levels, on starts that were not used to select them
    doubled_time_success: float  # the same within DOUBLED_TIME_LIMIT
    target: float
    candidates: int  # the number screened
    levels: list[PlayTestedLevel]

    def format_summary(self, path: Path) -> str:
        """Format the table of levels, and a line that says they were written to `path`."""
        return (
            f"{format_levels_table(self.levels)}\n"
            f"Wrote {len(self.levels)} of {format_count(self.candidates, 'candidate')} to {path}. "
            f"Success is {self.success:.1%} on new starts, for a target of {self.target:.1%}, "
            f"and {self.doubled_time_success:.1%} with twice the time limit."
        )


def design_levels(
    birds: Birds, settings: DesignSettings, path: Path, overwrite: bool = False
) -> DesignResult:
    """Select levels that `birds` clear at the rate in `settings`, and write them to the level file `path`.

    The reported play tests use other starts than the selection did, so they are unbiased.
    """
    settings = validate_settings(settings)
    check_writable(path, overwrite)
    seeds, candidate_count = _select_seeds(birds, settings)
    designs = _sample_designs(seeds, settings.space)
    levels = generate_designed_layouts(seeds, designs)
    first_unused_index = SCREENING_START_COUNT + settings.starts
    tested = run_play_tests(birds, levels, settings.starts, first_unused_index)
    doubled = run_play_tests(birds, levels, settings.starts, first_unused_index, DOUBLED_TIME_LIMIT)
    for index, level in enumerate(tested):
        level.design = {name: float(value) for name, value in vars(rows(designs, index)).items()}
        level.doubled_time_success = doubled[index].play_test.success
    save_levels(path, levels, [level.play_test for level in tested], overwrite)
    return DesignResult(
        success=float(np.mean([level.play_test.success for level in tested])),
        doubled_time_success=float(np.mean([level.play_test.success for level in doubled])),
        target=settings.success,
        candidates=candidate_count,
        levels=tested,
    )


def run_play_tests(
    birds: Birds,
    levels: Level,
    start_count: int,
    first_start_index: int = 0,
    max_decisions: int = MAX_DECISIONS,
) -> list[PlayTestedLevel]:
    """Run all `birds` on each level of the batch `levels`, from `start_count` resampled starts.

    The starts are numbered from `first_start_index`, which also seeds the birds' random keys.
    An episode is truncated at `max_decisions`.
    """
    tested = []
    level_count, levels_per_batch = len(levels.seed), MAX_STARTS // start_count
    for batch_start in range(0, level_count, levels_per_batch):
        level_indices = np.arange(batch_start, min(batch_start + levels_per_batch, level_count))
        start_indices = np.tile(first_start_index + np.arange(start_count), len(level_indices))
        batch = resample_starts(rows(levels, level_indices.repeat(start_count)), start_indices)
        results = fly_all(birds, batch, first_start_index, max_decisions)
        episode_indices = np.arange(len(start_indices)).reshape(-1, start_count)
        for level_index, indices in zip(level_indices, episode_indices, strict=True):
            tested.append(_pool_results(rows(levels, level_index), rows(results, indices)))
    return tested


def format_levels_table(levels: list[PlayTestedLevel]) -> str:
    """Format the play tests of `levels`, with one row for each."""
    table = [["Level", "Seed", "r", "c", "Planted", "Success", "95% interval", "Flowers", "Collisions"]]
    for index, level in enumerate(levels):
        test = level.play_test
        low, high = test.interval
        table.append(
            [
                f"{index}",
                f"{level.seed}",
                f"{level.radius:.2f}",
                f"{level.density:.2f}",
                f"{level.planted}",
                f"{test.success:.0%}",
                f"{low:.0%} to {high:.0%}",
                f"{test.flowers:.1f}",
                f"{test.collisions:.2f}",
            ]
        )
    if any(level.design for level in levels):
        table[0] += ["Evenness", "Tilt", "Blocking", "Pillar radius", "Twice the time"]
        for row, level in zip(table[1:], levels, strict=True):
            assert level.design is not None
            row += [template.format_map(level.design) for template in _DESIGN_CELL_TEMPLATES]
            row.append(f"{level.doubled_time_success:.0%}")
    return format_text_table(table)


def _pool_results(level: Level, results_by_bird: list[FlightResults]) -> PlayTestedLevel:
    """Pool all birds' episodes on one `level`."""
    success = np.concatenate([results.success for results in results_by_bird])
    play_test = PlayTest(
        episodes=success.size,
        success=success.mean().item(),
        interval=compute_wilson_interval(success),
        flowers=np.concatenate([results.collected for results in results_by_bird]).mean().item(),
        collisions=np.concatenate([results.collisions for results in results_by_bird]).mean().item(),
    )
    return PlayTestedLevel(
        int(level.seed), float(level.radius), float(level.density), int(level.flower_count), play_test
    )


def _sample_designs(seeds: Sequence[int], space: str) -> Design:
    """The batch of candidate designs that `seeds` determine, uniform in the space named `space`.

    In the space `full`, the density is scaled to give at most DEFAULT_FLOWER_COUNT flowers, because more
    flowers only take more time.
    """
    low, high = np.transpose(list(DESIGN_RANGES.values()))
    radius, density, *others = np.transpose(
        [np.random.default_rng(seed).uniform(low, high) for seed in seeds]
    )
    if space == "paper":
        return jax.tree.map(lambda value: np.broadcast_to(value, len(seeds)), Design(radius, density))
    max_density = np.minimum(DEFAULT_FLOWER_COUNT / (FLOWERS_PER_METER * radius), MAX_DENSITY)
    density = MIN_DENSITY + (density - MIN_DENSITY) * (max_density - MIN_DENSITY) / (
        MAX_DENSITY - MIN_DENSITY
    )
    return Design(radius, density, *others)


def _select_seeds(birds: Birds, settings: DesignSettings) -> tuple[list[int], int]:
    """The seeds of the selected levels, and the number of candidates screened."""
    candidate_seeds = range(settings.seed, settings.seed + settings.count * settings.tries)
    check_layout_seeds(settings.seed, len(candidate_seeds))
    margin = settings.tolerance + _RATE_EPSILON
    accepted_rates = np.clip([settings.success - margin, settings.success + margin], 0, 1)
    # Most layouts are cleared always or never, and a few starts are enough to reject those.
    episode_count = SCREENING_START_COUNT * len(birds.agents)
    quantiles = [SCREENING_MISS_PROBABILITY, 1 - SCREENING_MISS_PROBABILITY]
    screening_rates = stats.binom.ppf(quantiles, episode_count, accepted_rates) / episode_count

    time_limits = [MAX_DECISIONS, DOUBLED_TIME_LIMIT] if settings.space == "full" else [MAX_DECISIONS]
    # Each stage is (start count, first start index, accepted rates, time limit), cheapest first.
    stages = [(SCREENING_START_COUNT, 0, screening_rates, limit) for limit in time_limits]
    stages += [(settings.starts, SCREENING_START_COUNT, accepted_rates, limit) for limit in time_limits]

    selected_seeds: list[int] = []
    screened: list[PlayTestedLevel] = []
    with show_progress("Designing", settings.count, unit="level") as progress:
        while len(selected_seeds) < settings.count:
            if len(screened) == len(candidate_seeds):
                raise VerdaxError(_format_search_failure(settings, len(selected_seeds), screened))
            batch_seeds = candidate_seeds[len(screened) : len(screened) + CANDIDATE_BATCH_SIZE]
            levels = generate_designed_layouts(batch_seeds, _sample_designs(batch_seeds, settings.space))
            for stage_index, (start_count, first_start_index, rates, time_limit) in enumerate(stages):
                tested = run_play_tests(birds, levels, start_count, first_start_index, time_limit)
                if stage_index == 0:
                    screened += tested
                levels = rows(levels, _is_success_within(tested, *rates))
            selected_seeds += levels.seed.tolist()
            progress.update(
                min(len(selected_seeds), settings.count), format_count(len(screened), "candidate")
            )
    return selected_seeds[: settings.count], len(screened)


def _is_success_within(levels: list[PlayTestedLevel], low: float, high: float) -> Bool[np.ndarray, " level"]:
    return np.array([low <= level.play_test.success <= high for level in levels], bool)


def _format_search_failure(
    settings: DesignSettings, found_count: int, screened: list[PlayTestedLevel]
) -> str:
    never_count = _is_success_within(screened, 0, 0).sum()
    always_count = _is_success_within(screened, 1, 1).sum()
    return (
        f"Only {found_count} of {format_count(settings.count, 'level')} had a success rate within "
        f"`tolerance` ({settings.tolerance:g}) of `success` ({settings.success:g}), so nothing was written. "
        f"Of {format_count(len(screened), 'candidate')}, the bird never "
        f"cleared {never_count:,} and always cleared {always_count:,}. "
        "Increase `tries` or `tolerance`, or choose another target or bird."
    )
