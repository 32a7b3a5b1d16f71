"""Evaluation layouts, and rollouts of a bird with one episode on each level.

A batch of levels or results is a pytree of NumPy arrays with one row for each level.
"""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike

from verdax.agents.agent import Agent
from verdax.arena.hummingbird.settings import MAX_LAYOUTS
from verdax.envs.blocks import block_jit, run_blocks_in_parallel, split_into_blocks
from verdax.envs.common.binding import to_partial
from verdax.envs.common.errors import VerdaxError
from verdax.envs.common.retracing import RetracingJit
from verdax.envs.common.schedule import get_default_schedule
from verdax.envs.common.trees import index_tree
from verdax.envs.hummingbird.design import Design, generate_designed_level
from verdax.envs.hummingbird.engine import State, init_episode, step_episode
from verdax.envs.hummingbird.generation import generate_level, sample_start
from verdax.envs.hummingbird.level import Level, StartPose
from verdax.envs.hummingbird.observation import compute_observation
from verdax.envs.hummingbird.reward import EpisodeResult
from verdax.envs.hummingbird.settings import (
    DENSITIES,
    DESIGN_RANGES,
    FIRST_TRAINING_SEED,
    MAX_DECISIONS,
    RADII,
    Senses,
)
from verdax.envs.hummingbird.terrain import sample_ground_height

BLOCK_SIZE = 256  # levels in one compiled call
MAX_HOVER_SPEED = 0.2  # meters per second
MAX_HOVER_DISTANCE = 0.5  # meters from the beak's tip to a flower that holds nectar

Batch = TypeVar("Batch")


class FlightResults(EpisodeResult):
    """Episode results, with two measures of the bird's behavior."""

    height: Float[Array, "*batch"]  # the mean height above the ground between flowers, in meters
    hovering: Float[Array, "*batch"]  # the fraction of decisions spent slow and near nectar, without a sip


class FlightTrajectory(struct.PyTreeNode):
    """One episode, at its start and after each decision."""

    level: Level
    position: Float[np.ndarray, "time 3"]
    nectar: Int[np.ndarray, "time flower"]
    collisions: Int[np.ndarray, " time"]  # cumulative


class _RolloutCarry(struct.PyTreeNode):
    state: State
    height_sum: Float[Array, ""]  # over the decisions that `travel_count` counts
    travel_count: Int[Array, ""]  # decisions without a sip, since the first sip if there was one
    hover_count: Int[Array, ""]  # decisions

    def is_running(self, decision_limit: Int[Array, ""] | int) -> Bool[Array, "*batch"]:
        return ~self.state.is_cleared & (self.state.decisions < decision_limit)


def check_layout_seeds(first_seed: int, count: int) -> None:
    """Raise `VerdaxError` if `count` consecutive seeds from `first_seed` include a training seed."""
    if first_seed + count > FIRST_TRAINING_SEED:
        raise VerdaxError(
            f"{count:,} layouts from `seed` {first_seed} reach {FIRST_TRAINING_SEED}, the first training seed"
        )


def layouts(seeds: ArrayLike, radius: ArrayLike, density: ArrayLike) -> Level:
    """Generate a batch of levels that training never samples.

    Each of `seeds`, `radius` and `density` is a scalar, or has one value for each level.
    """
    inputs = _validate_layout_inputs(seeds, {"radius": radius, "density": density})
    return map_blocks(lambda block: _generate_levels(*block), inputs)


def generate_designed_layouts(seeds: ArrayLike, design: Design) -> Level:
    """Generate a batch of levels of `design` that training never samples.

    `seeds` and each field of `design` are scalars, or have one value for each level.
    """
    inputs = _validate_layout_inputs(seeds, {name: getattr(design, name) for name in DESIGN_RANGES})
    return map_blocks(lambda block: _generate_designed_levels(block[0], Design(*block[1:])), inputs)


def generate_layout(seed: int, radius: float, density: float) -> Level:
    """Generate the one unbatched level that `layouts` gives for `seed`, `radius` and `density`."""
    return rows(layouts(seed, radius, density), 0)


def generate_uniform_layouts(seeds: Sequence[int]) -> Level:
    """Generate a level for each of `seeds`, with a uniform (r, c) that the seed determines."""
    low, high = np.transpose([RADII, DENSITIES])
    parameters = np.array([np.random.default_rng(seed).uniform(low, high) for seed in seeds])
    return layouts(seeds, *parameters.T)


def resample_starts(levels: Level, start_index: ArrayLike) -> Level:
    """Replace the starts of the batch `levels` with those that each level's seed and `start_index` determine.

    `start_index` is a scalar, or has one value for each level.
    """
    start_indices = np.broadcast_to(np.asarray(start_index, np.uint32), levels.seed.shape)
    return levels.replace(start=map_blocks(lambda block: _sample_starts(*block), (levels, start_indices)))


def fly(
    bird: Agent, senses: Senses | None, levels: Level, seed: int = 0, max_decisions: int = MAX_DECISIONS
) -> FlightResults:
    """Run one episode of `bird`, which observes with `senses`, on each level of the batch `levels`.

    If `senses` is None, `bird` receives the `State`. An episode is truncated at `max_decisions`.
    The bird's random keys depend on `seed` and on the level's own seed, not on the rest of the batch.
    """
    bird = to_partial(bird)
    _run_until.expire_traces()

    def run_block(block: Level) -> FlightResults:
        return _compute_results(_run_until(max_decisions, bird, senses, np.uint32(seed), _init_carry(block)))

    results = map_blocks(run_block, levels)
    if not np.isfinite(results.height).all():
        raise VerdaxError("`bird` returned a NaN action")
    return results


def record(bird: Agent, senses: Senses | None, level: Level, seed: int = 0) -> FlightTrajectory:
    """Return the trajectory of the episode that `fly` runs on one unbatched `level`."""
    bird = to_partial(bird)
    _run_until.expire_traces()
    # A full block of copies reuses the program that `fly` compiles.
    carry = _init_carry(jax.tree.map(lambda leaf: np.stack([leaf] * BLOCK_SIZE), level))
    positions, nectar_history, collision_history = [], [], []
    for decision in range(MAX_DECISIONS + 1):
        carry = _run_until(decision, bird, senses, np.uint32(seed), carry)
        state = carry.state
        position, nectar, collisions = rows((state.bird.position, state.nectar, state.collisions), 0)
        positions.append((position.x, position.y, position.z))
        nectar_history.append(nectar)
        collision_history.append(collisions)
        if not nectar.any():
            break
    return FlightTrajectory(level, np.array(positions), np.array(nectar_history), np.array(collision_history))


def rows(batch: Batch, index: Any) -> Batch:
    """Select `index`, any NumPy index, along the first axis of `batch`. Returns NumPy arrays."""
    return index_tree(jax.tree.map(np.asarray, batch), index)


def _validate_layout_inputs(seeds: ArrayLike, parameters: dict[str, ArrayLike]) -> list[np.ndarray]:
    """`seeds`, then each of the design `parameters`, range-checked and broadcast to one length."""
    seeds, *columns = np.broadcast_arrays(np.atleast_1d(seeds), *parameters.values())
    if not 1 <= len(seeds) <= MAX_LAYOUTS:
        raise VerdaxError(f"The number of layouts must be from 1 to {MAX_LAYOUTS:,}, not {len(seeds):,}")
    _check_range("seed", seeds, 0, FIRST_TRAINING_SEED - 1)
    for name, column in zip(parameters, columns, strict=True):
        _check_range(name, column, *DESIGN_RANGES[name])
    return [seeds.astype(np.uint32), *(column.astype(np.float32) for column in columns)]


def _check_range(name: str, values: np.ndarray, low: float, high: float) -> None:
    invalid = values[~((values >= low) & (values <= high))]  # NaN included
    if invalid.size:
        raise VerdaxError(f"The {name} of an unseen layout must be from {low} to {high}, not {invalid[0]}")


def map_blocks(function: Callable[[Any], Batch], inputs: Any) -> Batch:
    """Apply `function` to the rows of `inputs` in parallel blocks of BLOCK_SIZE.

    Each block's result is copied into the output as soon as it is ready, so the batch is never held twice.
    """
    inputs = jax.device_get(inputs)
    row_count = len(jax.tree.leaves(inputs)[0])
    allocation_lock = threading.Lock()
    output: Any = None

    def run_block(padded_indices: list[int]) -> None:
        nonlocal output
        indices = np.minimum(padded_indices, row_count - 1)
        result = jax.device_get(function(rows(inputs, indices)))
        with allocation_lock:
            if output is None:
                output = jax.tree.map(lambda leaf: np.empty((row_count, *leaf.shape[1:]), leaf.dtype), result)
        for output_leaf, leaf in zip(jax.tree.leaves(output), jax.tree.leaves(result), strict=True):
            output_leaf[indices] = leaf

    # Every block is padded to full size, because compiling a second size takes longer than the padding.
    padded_count = row_count + -row_count % BLOCK_SIZE
    run_blocks_in_parallel(run_block, split_into_blocks(range(padded_count), BLOCK_SIZE))
    return output


_generate_levels = block_jit(jax.vmap(generate_level))
_generate_designed_levels = block_jit(jax.vmap(generate_designed_level))


@block_jit
@jax.vmap
def _sample_starts(level: Level, start_index: Int[Array, ""]) -> StartPose:
    key = jax.random.fold_in(jax.random.key(start_index), level.seed)
    return sample_start(jax.random.split(key)[1], level.heights, level.obstacles)


@block_jit
@jax.vmap
def _init_carry(level: Level) -> _RolloutCarry:
    return _RolloutCarry(
        init_episode(level), height_sum=jnp.float32(0), travel_count=jnp.int32(0), hover_count=jnp.int32(0)
    )


@functools.partial(RetracingJit, jit=block_jit, detects_changes=False)
def _run_until(
    decision_limit: Int[Array, ""],
    bird: Agent,
    senses: Senses | None,
    seed: Int[Array, ""],
    carry: _RolloutCarry,
) -> _RolloutCarry:
    """Step each episode of a block until it is cleared or has made `decision_limit` decisions."""
    schedule = get_default_schedule()

    def step(carry: _RolloutCarry) -> _RolloutCarry:
        state = carry.state
        level_key = jax.random.fold_in(jax.random.key(seed), state.level.seed)
        key = jax.random.fold_in(level_key, state.decisions)
        action = bird(state if senses is None else compute_observation(schedule, senses, state), key)
        state, events = step_episode(schedule, state, action)
        # The initial descent would dominate the mean height of a short episode, so the first sip resets it.
        keeps_sums = state.first_sip != state.decisions
        is_traveling = events.sips == 0
        stepped = _RolloutCarry(
            state,
            height_sum=keeps_sums * carry.height_sum + is_traveling * _get_height_above_ground(state),
            travel_count=keeps_sums * carry.travel_count + is_traveling,
            hover_count=carry.hover_count + (_is_slow_near_nectar(state) & is_traveling),
        )
        is_running = carry.is_running(decision_limit)
        # A leaf that the step does not change, such as the level, is passed on without a copy.
        return jax.tree.map(
            lambda new, old: old if new is old else jnp.where(is_running, new, old), stepped, carry
        )

    return lax.while_loop(lambda carry: carry.is_running(decision_limit).any(), jax.vmap(step), carry)


def _get_height_above_ground(state: State) -> Float[Array, ""]:
    position = state.bird.position
    return position.y - sample_ground_height(state.level.heights, position.x, position.z)


def _is_slow_near_nectar(state: State) -> Bool[Array, ""]:
    distances = (state.flowers.origin - state.bird.beak_tip).norm()
    is_near = (distances < MAX_HOVER_DISTANCE) & (state.nectar > 0)
    return is_near.any() & (state.bird.velocity.norm() < MAX_HOVER_SPEED)


@block_jit
@jax.vmap
def _compute_results(carry: _RolloutCarry) -> FlightResults:
    state = carry.state
    return FlightResults(
        **vars(EpisodeResult.from_state(state)),
        height=jnp.where(
            carry.travel_count > 0, carry.height_sum / carry.travel_count, _get_height_above_ground(state)
        ),
        hovering=carry.hover_count / state.decisions,
    )
