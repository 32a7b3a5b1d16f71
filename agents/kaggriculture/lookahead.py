"""Estimating the opponent's stock for `sample_states`, and playing rollouts from the sampled states."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jaxtyping import Float, Int, Key

from verdax.agents.agent import GAME_AXIS, Agent, Remembering, bind_agent
from verdax.agents.kaggriculture.network import opponent_stock
from verdax.envs.common.errors import VerdaxError
from verdax.envs.common.retracing import RetracingJit
from verdax.envs.kaggriculture import engine
from verdax.envs.kaggriculture.catalog import PLAYER_COUNT
from verdax.envs.kaggriculture.engine.rules import Rules
from verdax.envs.kaggriculture.env import Kaggriculture
from verdax.envs.kaggriculture.lookahead import build_visible_state
from verdax.envs.kaggriculture.observation import Observation, observe_seat_batch
from verdax.envs.kaggriculture.state import Action, Commands, State


class StockTracker(struct.PyTreeNode):
    """Estimates the opponent's items from one player's consecutive turns. It can be an agent's memory."""

    memory: Float[Array, " memory"]

    @classmethod
    def create(cls, rules: Rules) -> "StockTracker":
        """Return a tracker for a game under `rules`. It assumes that the opponent holds nothing yet."""
        return cls(jnp.zeros(opponent_stock.get_memory_size(rules.board_size**2), jnp.float32))

    @jax.jit
    def estimate_stock(self, rules: Rules, observation: Observation) -> Float[Array, " product"]:
        """Return the opponent's items, in its shed and bags, at the `observation` after the last turn."""
        return opponent_stock.estimate_stock(self.memory, observation, rules.shed_capacity).total

    @jax.jit
    def record_turn(self, rules: Rules, observation: Observation, commands: Commands) -> "StockTracker":
        """Return the tracker after the player answers `observation` with `commands`."""
        # One step against a passive opponent gives the market that its trades then change.
        rows = Kaggriculture(rules).concatenate_commands(commands)[:, None]
        action = Action.from_rows(rows * (jnp.arange(PLAYER_COUNT) == observation.player), rules.max_units)
        expected_surplus = engine.step(rules, build_visible_state(rules, observation), action).surplus
        estimate = opponent_stock.estimate_stock(self.memory, observation, rules.shed_capacity)
        return StockTracker(opponent_stock.pack_memory(estimate, observation, expected_surplus))


def play_rollouts(
    rules: Rules,
    states: State,
    agents: Sequence[Agent | Remembering],
    key: Key[Array, ""],
    step_count: int | Int[Array, ""] | None = None,
    first_commands: Mapping[int, Commands] | None = None,
) -> State:
    """Play on from `states`, and return the resulting states.

    Args:
        rules: The rules of the game.
        states: States with one batch axis, such as those of `sample_states`.
        agents: The JAX agent of each seat. One with a memory begins a new one.
        key: The source of the agents' random keys.
        step_count: The number of steps to play. By default, all that remain.
        first_commands: By seat, commands that replace that agent's in the first step: a decision to
            evaluate. They are for all states, or have a leading axis with one row for each.
    """
    is_jax_agent = [callable(agent) or isinstance(agent, Remembering) for agent in agents]
    if len(agents) != PLAYER_COUNT or not all(is_jax_agent):
        raise VerdaxError(
            "agents must be two JAX agents, one for each seat, and not the planner or a submission"
        )
    first_commands = dict(first_commands or {})
    if not set(first_commands) <= set(range(PLAYER_COUNT)):
        raise VerdaxError(f"first_commands must have the seats 0 or 1 as keys, not {list(first_commands)}")
    states.require_batch_last()
    if states.step.ndim != 1:
        raise VerdaxError(f"states must have one batch axis, but states.step has shape {states.step.shape}")
    remaining_steps = (rules.last_step - states.step).max()
    step_count = remaining_steps if step_count is None else jnp.minimum(step_count, remaining_steps)
    bound_agents = [bind_agent(agent, rules) for agent in agents]
    return _play_steps(rules, states, bound_agents, key, step_count, first_commands)


@RetracingJit
def _play_steps(
    rules: Rules,
    states: State,
    agents: list[Remembering],
    key: Key[Array, ""],
    step_count: Int[Array, ""],
    first_commands: dict[int, Commands],
) -> State:
    concatenate_commands = Kaggriculture(rules).concatenate_commands

    def observe_seat(states: State, seat: int) -> Observation:
        return observe_seat_batch(rules, states, jnp.full_like(states.step, seat))

    def play_step(index: Array, carry: tuple[State, list[Any]]) -> tuple[State, list[Any]]:
        states, memories = carry
        keys = jax.random.split(jax.random.fold_in(key, index), (PLAYER_COUNT, len(states.step)))
        next_memories, rows_by_seat = [], []
        for seat, agent in enumerate(agents):
            act = jax.vmap(agent.act, axis_name=GAME_AXIS)
            memory, commands = act(memories[seat], observe_seat(states, seat), keys[seat])
            rows = concatenate_commands(commands)
            if seat in first_commands:
                rows = jnp.where(index == 0, concatenate_commands(first_commands[seat]), rows)
            next_memories.append(memory)
            rows_by_seat.append(rows.T)
        action = Action.from_rows(jnp.stack(rows_by_seat, axis=1), rules.max_units)
        return engine.step(rules, states, action), next_memories

    memories = [jax.vmap(agent.begin)(observe_seat(states, seat)) for seat, agent in enumerate(agents)]
    return lax.fori_loop(0, step_count, play_step, (states, memories))[0]
