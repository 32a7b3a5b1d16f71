"""Rollouts of a flock, with one episode on each level."""

import functools
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int, UInt32

from verdax.agents.agent import Agent
from verdax.agents.flock.roster import FlockAgent
from verdax.arena.hummingbird.flights import map_blocks
from verdax.envs.blocks import block_jit
from verdax.envs.common.binding import to_partial
from verdax.envs.common.errors import VerdaxError
from verdax.envs.common.retracing import RetracingJit
from verdax.envs.hummingbird.engine import SIPS_PER_FLOWER
from verdax.envs.hummingbird.factory import create_environment
from verdax.envs.hummingbird.flock import FLOCK_ACTION_SIZE, FlockState
from verdax.envs.hummingbird.flock_env import Flock
from verdax.envs.hummingbird.flock_settings import MAX_BIRDS
from verdax.envs.hummingbird.level import Level
from verdax.envs.hummingbird.vectors import tree_where


class FlockResults(NamedTuple):
    """The result of one episode on each level."""

    success: Bool[Array, "*level"]
    decisions: Int[Array, "*level"]  # until the level was cleared, or the step limit
    collected: Int[Array, "*level"]  # flowers emptied by all birds
    nectar: Float[Array, "*level bird"]  # in flowers
    collisions: Int[Array, "*level bird"]


def fly_flock(
    agent: FlockAgent,
    levels: Level,
    birds: int | None = None,
    opponent: FlockAgent | None = None,
    seed: int = 0,
) -> FlockResults:
    """Run one episode of `birds` copies of `agent` on each level of the batch `levels`.

    By default there are as many birds as `agent` was trained with. With `opponent`, `agent` has only seat 0.
    The agents' random keys depend on `seed` and on the level's own seed.
    """
    birds = agent.birds if birds is None else birds
    if birds not in range(2, MAX_BIRDS + 1):
        raise VerdaxError(f"`birds` must be an integer from 2 to {MAX_BIRDS}, not {birds!r}")
    opponent = opponent or agent
    if opponent.senses != agent.senses:
        raise VerdaxError(f"A flock has one set of senses, but got {agent.senses} and {opponent.senses}")
    env = cast(Flock, create_environment(birds, senses=agent.senses))
    agents = to_partial(agent.agent), to_partial(opponent.agent)
    _run_episodes.expire_traces()

    def run_block(block: Level) -> FlockResults:
        results, has_nan_action = _run_episodes(env, agents, np.uint32(seed), block)
        if has_nan_action.any():
            raise VerdaxError("An agent returned a NaN action")
        return results

    return map_blocks(run_block, levels)


class _RolloutCarry(NamedTuple):
    state: FlockState
    results: FlockResults
    has_ended: Bool[Array, ""]
    has_nan_action: Bool[Array, ""]


@functools.partial(RetracingJit, jit=block_jit, detects_changes=False)
def _run_episodes(
    env: Flock, agents: tuple[Agent, Agent], seed: UInt32[Array, ""], levels: Level
) -> tuple[FlockResults, Bool[Array, " level"]]:
    """Play each of `levels` to its end. Returns the results, and whether an action was NaN."""

    def compute_actions(state: FlockState) -> Float[Array, "bird 11"]:
        level_key = jax.random.fold_in(jax.random.key(seed), state.level.seed)
        keys = jax.random.split(jax.random.fold_in(level_key, state.decisions), env.players)
        observations, (agent, opponent) = env.observe(state), agents
        actions = [
            jax.vmap(agent)(observations[:1], keys[:1]),
            jax.vmap(opponent)(observations[1:], keys[1:]),
        ]
        for shape in (action.shape[1:] for action in actions):
            if shape != (FLOCK_ACTION_SIZE,):
                raise VerdaxError(f"An agent returned the shape {shape}, expected ({FLOCK_ACTION_SIZE},)")
        return jnp.concatenate(actions)

    def step(carry: _RolloutCarry) -> _RolloutCarry:
        actions = compute_actions(carry.state)
        state, outcome = env.step(carry.state, actions)
        # An episode that has ended keeps stepping with its block, but its results are final.
        return _RolloutCarry(
            state,
            results=tree_where(carry.has_ended, carry.results, _get_results(state)),
            has_ended=carry.has_ended | outcome.terminated | outcome.truncated,
            has_nan_action=carry.has_nan_action | (jnp.isnan(actions).any() & ~carry.has_ended),
        )

    state, all_false = env.reset_to(levels), jnp.zeros(levels.seed.shape, bool)
    carry = _RolloutCarry(state, _get_results(state), all_false, all_false)
    carry = lax.while_loop(lambda carry: ~carry.has_ended.all(), jax.vmap(step), carry)
    return carry.results, carry.has_nan_action


def _get_results(state: FlockState) -> FlockResults:
    nectar = state.sips / SIPS_PER_FLOWER
    return FlockResults(state.is_cleared, state.decisions, state.collected, nectar, state.birds.collisions)
