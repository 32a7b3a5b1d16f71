"""Several birds in one level, as an `Environment`."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jaxtyping import Float, Key

from verdax.envs.common.errors import VerdaxError
from verdax.envs.common.keys import to_typed_key
from verdax.envs.contract import Environment, Outcome, vmap_leading_axes
from verdax.envs.hummingbird.engine import SIPS_PER_FLOWER
from verdax.envs.hummingbird.env import Hummingbird
from verdax.envs.hummingbird.flock import (
    CANDIDATE_COUNT,
    FLOCK_ACTION_SIZE,
    FlockState,
    init_flock,
    step_flock,
)
from verdax.envs.hummingbird.flock_observation import FLOCK_BLOCK_SIZE, compute_flock_observation
from verdax.envs.hummingbird.generation import sample_start
from verdax.envs.hummingbird.level import Level, StartPose
from verdax.envs.hummingbird.reward import compute_bird_reward
from verdax.envs.hummingbird.vectors import tree_where
from verdax.envs.specs import ArraySpec, concatenate_specs


class Flock(Environment):
    """`bird_count` birds in the levels of `task`, with its senses and its step limit.

    Cooperating birds each receive the mean of their rewards, and score the flowers emptied by all. Competing
    birds keep their own reward, and score their own nectar in flowers. The state is batch first.
    """

    task: Hummingbird
    is_cooperative: bool
    bird_count: int = struct.field(pytree_node=False)

    @property
    def players(self) -> int:
        return self.bird_count

    def get_observation_spec(self) -> ArraySpec:
        """Return the spec of a single bird's observation, followed by the flock's values from -1 to 1."""
        flock_spec = ArraySpec.create((FLOCK_BLOCK_SIZE,), np.float32, -1, 1)
        return concatenate_specs(self.task.get_observation_spec(), flock_spec)

    def get_action_spec(self) -> ArraySpec:
        """Return the spec of a single bird's action, followed by the preferences from -1 to 1."""
        preference_spec = ArraySpec.create((CANDIDATE_COUNT,), np.float32, -1, 1)
        return concatenate_specs(self.task.get_action_spec(), preference_spec)

    @jax.jit
    def reset(self, key: Key[Array, "*batch"]) -> FlockState:
        """Return the initial state of the level that `task` samples for each `key`."""

        def reset_single(key: Key[Array, ""]) -> FlockState:
            level_key, starts_key = jax.random.split(key)
            return self._start_episode(self.task, self.task.reset(level_key).level, starts_key)

        key = to_typed_key(key)
        return vmap_leading_axes(reset_single, key.ndim)(key)

    @jax.jit
    def reset_to(self, level: Level) -> FlockState:
        """Return the initial state of `level`, which may be a batch. Its seed determines the other starts."""
        task = self.task.replace(near_flower_starts=0.0)

        def reset_single(level: Level) -> FlockState:
            return self._start_episode(task, level, jax.random.key(level.seed, impl="threefry2x32"))

        return vmap_leading_axes(reset_single, level.radius.ndim)(level)

    @jax.jit
    def observe(self, state: FlockState) -> Float[Array, "*batch player value"]:
        """Return each bird's observation of `state`. `split_flock_observation` names its parts."""

        def observe_single(state: FlockState) -> Float[Array, "player value"]:
            return compute_flock_observation(self.task.schedule, self.task.senses, state)

        batch_shape, block_size = state.decisions.shape, self.task.schedule.block_size // self.bird_count
        if len(batch_shape) == 1 and batch_shape[0] > 2 * block_size:  # as in `Hummingbird.observe`
            return jax.lax.map(observe_single, state, batch_size=block_size)
        return vmap_leading_axes(observe_single, len(batch_shape))(state)

    @jax.jit
    def step(self, state: FlockState, action: Float[Array, "*batch player 11"]) -> tuple[FlockState, Outcome]:
        """Advance `state` by one decision of every bird. `action` is clipped to [-1, 1]."""
        expected_shape = (*state.decisions.shape, self.bird_count, FLOCK_ACTION_SIZE)
        if action.shape != expected_shape:
            raise VerdaxError(
                f"`action` has shape {action.shape}, "
                f"expected [*batch, player, {FLOCK_ACTION_SIZE}]: {expected_shape}"
            )

        def step_single(state: FlockState, action: Float[Array, "player 11"]) -> tuple[FlockState, Outcome]:
            state, events = step_flock(self.task.schedule, state, action)
            rewards = compute_bird_reward(state.level, events)
            return state, Outcome(
                reward=jnp.where(self.is_cooperative, rewards.mean(), rewards),
                score=self.compute_score(state),
                terminated=state.is_cleared,
                truncated=(state.decisions >= self.task.max_decisions) & ~state.is_cleared,
            )

        return vmap_leading_axes(step_single, state.decisions.ndim)(state, action.astype(jnp.float32))

    def compute_score(self, state: FlockState) -> Float[Array, "*batch player"]:
        """Return each bird's score in `state`, in flowers."""
        return jnp.where(self.is_cooperative, state.collected[..., None], state.sips / SIPS_PER_FLOWER)

    def check(self, state: FlockState) -> None:
        """Raise `VerdaxError` if a NaN action has corrupted `state`. Call it outside `jit`."""
        self.task.check(state.birds)

    def _start_episode(self, task: Hummingbird, level: Level, key: Key[Array, ""]) -> FlockState:
        """Put one bird at the start of `level` and sample the other starts as `task` does."""

        def sample_other_start(key: Key[Array, ""]) -> StartPose:
            start_key, choice_key, near_start_key = jax.random.split(key, 3)
            start = sample_start(start_key, level.heights, level.obstacles)
            randomized_level, _ = task.randomize_start(level.replace(start=start), choice_key, near_start_key)
            return randomized_level.start

        seat_key, starts_key = jax.random.split(key)
        other_starts = jax.vmap(sample_other_start)(jax.random.split(starts_key, self.bird_count))
        # A designed start may be better than a sampled one, so its seat is random.
        has_level_start = jnp.arange(self.bird_count) == jax.random.randint(seat_key, (), 0, self.bird_count)
        return init_flock(level, tree_where(has_level_start, level.start, other_starts))
