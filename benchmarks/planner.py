"""The planner's games: money, forecast errors, solver time, and how closely the script follows the plan."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import jax
import numpy as np
from workload import Workload

from verdax.agents.kaggriculture.planner.agent import Planner, create_planner, stack_plans
from verdax.agents.kaggriculture.planner.replanning import count_off_plan_tiles
from verdax.agents.kaggriculture.planner.season import PlannedSeason, count_open_shops
from verdax.agents.kaggriculture.roster import load_agent
from verdax.arena.fixtures import Fixture, create_single_seat_fixtures, recorded_fixtures
from verdax.arena.games import Player, RecordedPlayer, play
from verdax.envs.common.trees import index_tree
from verdax.envs.kaggriculture import load_games
from verdax.envs.kaggriculture.catalog import MAX_SHOPS
from verdax.envs.kaggriculture.engine.rules import Rules
from verdax.envs.kaggriculture.observation import Observation

GAME_COUNT = 64  # they fit one block, so a batch index is a game index
FIRST_SEED = 50_000
REPLACED_PLAYER = "teacher"  # in recorded games
GHOST_PLAYER = "rival-a"


@dataclass(eq=False)
class PlannerLog:
    """The statistics of one match. Each array has a value for each game."""

    cpu_seconds: np.ndarray = field(default_factory=lambda: np.zeros(GAME_COUNT))
    first_forecast: np.ndarray = field(default_factory=lambda: np.zeros(GAME_COUNT))
    last_shop_forecast: np.ndarray = field(default_factory=lambda: np.zeros(GAME_COUNT))
    solve_count: int = 0
    failure_count: int = 0
    off_plan_tile_count: int = 0
    planned_tile_count: int = 0


@dataclass(frozen=True, eq=False)
class LoggingPlanner(Planner):
    """A planner that writes its statistics to `log`."""

    log: PlannerLog

    def revise_plans(
        self, rules: Rules, observations: Observation, plans: PlannedSeason, game_count: int
    ) -> PlannedSeason:
        """Revise `plans` one game at a time, so that no game shares its first solve with another."""
        rules, observations, plans = jax.device_get((rules, observations, plans))
        log = self.log
        revised_plans = []
        for index in range(game_count):
            observation, previous = index_tree((observations, plans), index)
            if previous.day_count:
                log.off_plan_tile_count += count_off_plan_tiles(observation, previous)
                log.planned_tile_count += previous.stock[observation.day - previous.first_day - 1].sum()

            start = time.process_time()
            single_observation, single_plan = index_tree((observations, plans), slice(index, index + 1))
            single_plan = super().revise_plans(rules, single_observation, single_plan, 1)
            log.cpu_seconds[index] += time.process_time() - start

            plan = index_tree(jax.device_get(single_plan), 0)
            revised_plans.append(plan)
            if not log.first_forecast[index]:
                log.first_forecast[index] = plan.forecast
            if count_open_shops(observation) == MAX_SHOPS and not log.last_shop_forecast[index]:
                log.last_shop_forecast[index] = plan.forecast
        return stack_plans(revised_plans, len(observations.day))

    def solve_plan(
        self, rules: Rules, observation: Observation, previous: PlannedSeason | None
    ) -> PlannedSeason:
        """Solve as `Planner` does, and count the solves and those that only return `previous`."""
        plan = super().solve_plan(rules, observation, previous)
        self.log.solve_count += 1
        self.log.failure_count += plan is previous
        return plan


def benchmark_planner(workload: Workload) -> Iterator[str]:
    """Play the planner against `starter`, `script`, and the ghosts of `GHOST_PLAYER` in `workload`."""
    fixtures = create_single_seat_fixtures(GAME_COUNT, FIRST_SEED)
    for name in ("starter", "script"):
        yield from _report_match(name, load_agent(name), fixtures)
    recordings = load_games(workload.paths) if workload.paths else []
    recordings = [game for game in recordings if set(game.players) == {REPLACED_PLAYER, GHOST_PLAYER}]
    if recordings:
        fixtures = recorded_fixtures(recordings[:GAME_COUNT], REPLACED_PLAYER)
        yield from _report_match(f"ghosts of {GHOST_PLAYER}", RecordedPlayer.GHOST, fixtures)


def _report_match(opponent_name: str, opponent: Player, fixtures: Sequence[Fixture]) -> Iterator[str]:
    log, game_count = PlannerLog(), len(fixtures)
    results = play(LoggingPlanner(create_planner().follower, log), opponent, fixtures)
    money, seconds = results.money[:, 0], log.cpu_seconds[:game_count]
    yield (
        f"Against {opponent_name}: won {(results.outcomes > 0).sum()} of {game_count}, "
        f"with {money.mean():,.0f} (standard error {money.std() / game_count**0.5:,.0f}, "
        f"least {money.min():,}) to {results.money[:, 1].mean():,.0f}; "
        f"{results.collapsed.sum()} ghosts collapsed"
    )
    for label, forecasts in (
        ("at the start", log.first_forecast[:game_count]),
        ("after the last shop", log.last_shop_forecast[:game_count]),
    ):
        errors = np.abs(forecasts / money - 1)
        yield (
            f"  Planned {label}: {forecasts.mean():,.0f}, "
            f"off by {errors.mean():.1%} on average and {errors.max():.1%} at most"
        )
    yield (
        f"  Solving: {seconds.mean():.2f} CPU seconds a game, at most {seconds.max():.2f}; "
        f"{log.solve_count / game_count:.1f} plans a game, and {log.failure_count} found nothing"
    )
    off_plan_fraction = log.off_plan_tile_count / log.planned_tile_count
    yield f"  Tiles off the plan at the start of a day: {off_plan_fraction:.1%} of those planned"
