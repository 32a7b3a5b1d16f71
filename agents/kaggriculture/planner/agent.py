"""The planner as a player: the script executes a plan on the device, and the host revises the plan."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Int, Key

from verdax.agents.agent import Agent, Remembering
from verdax.agents.kaggriculture.planner.replanning import needs_plan
from verdax.agents.kaggriculture.planner.season import PlannedSeason, plan_season
from verdax.agents.kaggriculture.planner.solver import require_solvers
from verdax.agents.kaggriculture.script.farmer import compute_script_action
from verdax.agents.kaggriculture.script.files import load_shipped_parameters, save_parameters
from verdax.agents.kaggriculture.script.parameters import (
    NEVER,
    PLAN_DAYS,
    BuildPlan,
    Heuristics,
    ScriptParameters,
)
from verdax.agents.kaggriculture.script.yield_tables import HORIZON, IS_ANIMAL
from verdax.envs.common.errors import VerdaxError
from verdax.envs.common.trees import index_tree
from verdax.envs.kaggriculture.engine.rules import Rules
from verdax.envs.kaggriculture.macro import execute
from verdax.envs.kaggriculture.observation import Observation
from verdax.envs.kaggriculture.state import Commands


class PlanFollower(Remembering):
    """The script agent, with the `PlannedSeason` that it executes as its memory."""

    heuristics: Heuristics
    rules: Any = None

    def bind_rules(self, rules: Rules) -> "PlanFollower":
        """Return the agent for a game under `rules`."""
        return self.replace(rules=rules)

    def begin(self, observation: Observation) -> PlannedSeason:
        """Return an empty plan, which `Planner.revise_plans` replaces before the first turn."""
        return jax.tree.map(jnp.asarray, PlannedSeason.create_empty())

    def act(
        self, memory: PlannedSeason, observation: Observation, key: Key[Array, ""]
    ) -> tuple[PlannedSeason, Commands]:
        """Return the unchanged plan `memory`, and the script's commands for `observation` under it."""
        parameters = ScriptParameters(_to_build_plan(memory, observation.day[None]), self.heuristics)
        return memory, execute(observation, compute_script_action(self.rules, parameters, observation))


@dataclass(frozen=True, eq=False)
class Planner:
    """A player with a host-side solver. It is not a JAX agent, so only the arena can run it.

    Its controller runs `follower` like any JAX agent, and passes that agent's memories through
    `revise_plans` before the first turn and at each day start. `jax.pure_callback` cannot replace the
    controller: it deadlocks once every thread of XLA's pool is in a callback that waits for its arguments.
    """

    follower: Remembering

    def revise_plans(
        self, rules: Rules, observations: Observation, plans: PlannedSeason, game_count: int
    ) -> PlannedSeason:
        """Return `plans`, with a new plan for each game of the block that needs one.

        `observations` and `plans` are batch first. Entries from `game_count` on are padding, and cost no
        solve.
        """
        rules, observations, plans = jax.device_get((rules, observations, plans))
        solved: dict[bytes, PlannedSeason] = {}  # identical games, as all are at the start, share one solve

        def revise_plan(observation: Observation, previous: PlannedSeason) -> PlannedSeason:
            if not needs_plan(observation, previous):
                return previous
            leaves = jax.tree.leaves((observation.replace(player=None), previous))
            key = b"".join(leaf.tobytes() for leaf in leaves)
            if key not in solved:
                solved[key] = self.solve_plan(rules, observation, previous if previous.day_count else None)
            return solved[key]

        revised = [revise_plan(*index_tree((observations, plans), index)) for index in range(game_count)]
        return stack_plans(revised, len(observations.day))

    def solve_plan(
        self, rules: Rules, observation: Observation, previous: PlannedSeason | None
    ) -> PlannedSeason:
        """Plan one game from `observation`, starting from the `previous` plan if there is one."""
        return plan_season(rules, observation, previous)


def create_planner() -> Planner:
    """Create the `planner` player. Raises `VerdaxError` if OR-Tools is not installed."""
    require_solvers()
    return Planner(PlanFollower(jax.device_put(get_follower_heuristics())))


def require_jax_agent(agent: Agent | Remembering | Planner) -> Agent | Remembering:
    """Return `agent` if it can run inside a compiled program. Raises `VerdaxError` for a `Planner`."""
    if isinstance(agent, Planner):
        raise VerdaxError(
            "The planner's solver, OR-Tools, runs outside JAX and cannot be part of a Kaggle submission or "
            "any other compiled program. Save one plan with `eval.py plan --save FILE` and use `script:FILE`"
        )
    return agent


def get_follower_heuristics() -> Heuristics:
    """Return the shipped heuristics, changed so that the plan outweighs the script's own valuation."""
    changes: dict[str, Any] = {
        "plan_weight": 40,
        "early_plan_weight": 0,
        "plan_weight_by_kind": np.where(IS_ANIMAL, 50, 10),
        "land_reserve": 0,
        "land_max_free_tiles": 100,
        "land_min_days_left": 0,
    }
    return load_shipped_parameters().heuristics._replace(**jax.tree.map(np.float32, changes))


def save_season(path: Path, season: PlannedSeason, overwrite: bool = False) -> None:
    """Write `season` to `path` as parameters for `script:FILE`, which follows it and never revises it."""
    if season.first_day >= PLAN_DAYS:
        raise VerdaxError(
            f"A file of script parameters has days 0 to {PLAN_DAYS - 1}, not {season.first_day}"
        )
    season = season._replace(land_days=season.land_days.clip(0, NEVER))
    save_parameters(path, _to_build_plan(season, np.arange(PLAN_DAYS)), get_follower_heuristics(), overwrite)


def stack_plans(plans: list[PlannedSeason], batch_size: int) -> PlannedSeason:
    """Stack `plans` on the device, repeating the last one up to `batch_size`."""
    padded = plans + plans[-1:] * (batch_size - len(plans))
    return jax.device_put(jax.tree.map(lambda *leaves: np.stack(leaves), *padded))


def _to_build_plan(season: PlannedSeason, days: Int[Any, " day"]) -> BuildPlan:
    """Convert `season` to the script's plan, with one row for each of the game's `days`."""
    rows = (days - season.first_day).clip(0, HORIZON - 1)
    fields = season.land_days, season.max_hands[rows], season.stock[rows]
    return BuildPlan(*(field.astype(np.float32) for field in fields))
