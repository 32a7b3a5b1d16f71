"""The three variants of the tape agent."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jaxtyping import Int, Key

from verdax.agents.agent import Remembering
from verdax.agents.kaggriculture.knn.corrections import correct_action
from verdax.agents.kaggriculture.knn.forecast import ForecastSummary, simulate_window
from verdax.agents.kaggriculture.knn.search import SearchState, find_nearest_tape, init_search_state
from verdax.agents.kaggriculture.knn.tape_index import TapeIndex
from verdax.agents.kaggriculture.knn.trading import Orders, plan_tape_orders
from verdax.agents.kaggriculture.knn.unit_control import PerUnit, UnitPlan, init_cursors, plan_unit_jobs
from verdax.agents.kaggriculture.script.farmer import compute_script_action
from verdax.agents.kaggriculture.script.parameters import ScriptParameters
from verdax.envs.common.errors import VerdaxError
from verdax.envs.kaggriculture.engine.mt19937 import split_seeds
from verdax.envs.kaggriculture.engine.rules import Rules
from verdax.envs.kaggriculture.macro import MacroAction, execute
from verdax.envs.kaggriculture.observation import OWN, Observation
from verdax.envs.kaggriculture.state import Commands


class TapeMemory(NamedTuple):
    """What a tape agent carries from turn to turn."""

    search_state: SearchState
    cursors: PerUnit  # as in `UnitPlan`
    forecast: ForecastSummary | None = None  # the hybrid's latest, kept only to measure its accuracy


class TapeAgent(Remembering):
    """Plain k-NN: on each turn it follows the nearest tape of `tape_index`."""

    tape_index: TapeIndex
    rules: Rules

    def bind_rules(self, rules: Rules) -> Self:
        """Return the agent for a game under `rules`. Raises `VerdaxError` if the tapes do not fit them."""
        self.tape_index.check_rules(rules)
        return self.replace(rules=rules)

    def begin(self, observation: Observation) -> TapeMemory:
        """Return the memory before the first turn, which may be at any `observation`."""
        search_state = init_search_state(observation, self.tape_index.tape_count)
        return TapeMemory(search_state, init_cursors(self.tape_index, observation))

    def exclude_games(self, memories: TapeMemory, seeds: Sequence[int | None]) -> TapeMemory:
        """Mask, in each of the batch-first `memories`, the tapes with that game's entry of `seeds`.

        The seed identifies a game under any name, from either seat, and however often it is listed.
        """
        seed_words = np.asarray(split_seeds([seed or 0 for seed in seeds]))
        has_other_seed = (seed_words[..., None] != np.asarray(self.tape_index.seeds)[:, None]).any(axis=0)
        tape_mask = has_other_seed | np.array([[seed is None] for seed in seeds])
        for seed, game_mask in zip(seeds, tape_mask, strict=True):
            if not game_mask.any():
                raise VerdaxError(
                    "A k-NN agent may not follow the game that it is tested in, "
                    f"and all its tapes have that game's seed ({seed}); give it more games"
                )
        return memories._replace(
            search_state=memories.search_state._replace(tape_mask=jnp.asarray(tape_mask))
        )

    def act(
        self, memory: TapeMemory, observation: Observation, key: Key[Array, ""]
    ) -> tuple[TapeMemory, Commands]:
        """Return the successor of `memory`, and the commands of the tape nearest to `observation`."""
        search_state = find_nearest_tape(self.tape_index.features, memory.search_state, observation)
        memory, action = self._follow_tape(memory._replace(search_state=search_state), observation)
        return memory, execute(observation, action)

    def _follow_tape(self, memory: TapeMemory, observation: Observation) -> tuple[TapeMemory, MacroAction]:
        plan, orders = self._plan_turn(memory.search_state.tape, memory.cursors, observation)
        return memory._replace(cursors=plan.cursors), MacroAction(plan.targets, plan.jobs, orders)

    def _plan_turn(
        self, tape: Int[Array, ""], cursors: PerUnit, observation: Observation
    ) -> tuple[UnitPlan, Orders]:
        schedule = self.rules.schedule
        plan = plan_unit_jobs(schedule, self.tape_index, tape, cursors, observation)
        return plan, plan_tape_orders(schedule, self.tape_index, tape, observation, plan.is_behind)


class HybridTapeAgent(TapeAgent):
    """k-NN that corrects each turn by a forecast of the next `window` turns."""

    window: int = struct.field(pytree_node=False)  # including the current turn; at least 2

    def begin(self, observation: Observation) -> TapeMemory:
        """Return the memory before the first turn, with a forecast of no change from `observation`."""
        forecast = ForecastSummary(
            observation.money[OWN], observation.shed, shortage=jnp.bool(False), overflow=jnp.bool(False)
        )
        return super().begin(observation)._replace(forecast=forecast)

    def _follow_tape(self, memory: TapeMemory, observation: Observation) -> tuple[TapeMemory, MacroAction]:
        tape, steps = memory.search_state.tape, observation.step + jnp.arange(self.window)
        opponent_sales = jnp.int32(self.tape_index.actions.opponent_sales.at[tape, steps].get(mode="clip"))
        forecast = simulate_window(
            self.rules, partial(self._plan_turn, tape), memory.cursors, observation, opponent_sales
        )
        memory = TapeMemory(memory.search_state, forecast.unit_plans.cursors[0], forecast.summarize_window())
        return memory, correct_action(self.rules, observation, forecast)


class ScriptedUnitsTapeAgent(TapeAgent):
    """k-NN for the market orders, while the script with `parameters` commands the units."""

    parameters: ScriptParameters

    def _follow_tape(self, memory: TapeMemory, observation: Observation) -> tuple[TapeMemory, MacroAction]:
        # These units do not follow the tape's timing, so no supplies count as excess.
        orders = plan_tape_orders(
            self.rules.schedule,
            self.tape_index,
            memory.search_state.tape,
            observation,
            is_behind=jnp.bool(True),
        )
        return memory, compute_script_action(self.rules, self.parameters, observation).replace(orders=orders)
