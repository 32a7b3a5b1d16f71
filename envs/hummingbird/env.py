"""The hummingbird task as an `Environment`."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jaxtyping import Bool, Float, Key

from verdax.envs.common.errors import VerdaxError
from verdax.envs.common.keys import to_typed_key
from verdax.envs.common.schedule import Schedule, get_default_schedule
from verdax.envs.common.validation import check_options, validate_settings
from verdax.envs.contract import Environment, Outcome, vmap_leading_axes
from verdax.envs.hummingbird import specs
from verdax.envs.hummingbird.bird import ACTION_SIZE
from verdax.envs.hummingbird.engine import State, init_episode, step_episode
from verdax.envs.hummingbird.generation import generate_level, sample_start_near_flower, sample_training_seed
from verdax.envs.hummingbird.level import Level
from verdax.envs.hummingbird.observation import compute_observation
from verdax.envs.hummingbird.reward import compute_bird_reward
from verdax.envs.hummingbird.settings import HummingbirdOptions, Senses
from verdax.envs.hummingbird.vectors import tree_where
from verdax.envs.specs import ArraySpec


class Hummingbird(Environment):
    """A single-player environment whose score is the number of flowers emptied.

    The state is batch first. `HummingbirdOptions` describes the fields.
    """

    radius: float
    density: float
    senses: Senses
    near_flower_starts: float
    max_decisions: int
    schedule: Schedule = struct.field(pytree_node=False, default_factory=get_default_schedule)

    @property
    def players(self) -> int:
        return 1

    def get_observation_spec(self) -> ArraySpec:
        """Return the bounds of the layout `senses.layout`."""
        return specs.create_observation_spec(self.senses.layout)

    def get_action_spec(self) -> ArraySpec:
        """Return the spec of five values from -1 to 1."""
        return specs.create_action_spec()

    @jax.jit
    def reset(self, key: Key[Array, "*batch"]) -> State:
        """Return the initial state of a new training level for each `key`."""

        def sample_level(key: Key[Array, ""]) -> Level:
            seed_key, choice_key, start_key = jax.random.split(key, 3)
            level = generate_level(sample_training_seed(seed_key), self.radius, self.density)
            level, _ = self.randomize_start(level, choice_key, start_key)
            return level

        key = to_typed_key(key)
        return self.reset_to(vmap_leading_axes(sample_level, key.ndim)(key))

    @jax.jit
    def reset_to(self, level: Level) -> State:
        """Return the initial state of `level`, which may be a batch. The level is not validated."""
        return vmap_leading_axes(init_episode, level.radius.ndim)(level)

    def randomize_start(
        self, level: Level, choice_key: Key[Array, ""], start_key: Key[Array, ""]
    ) -> tuple[Level, Bool[Array, ""]]:
        """Move the start of `level` in front of a flower, with probability `near_flower_starts`.

        Returns the level, and whether its start was moved.
        """
        is_near_flower = jax.random.bernoulli(choice_key, self.near_flower_starts)
        start = tree_where(is_near_flower, sample_start_near_flower(start_key, level), level.start)
        return level.replace(start=start), is_near_flower

    @jax.jit
    def observe(self, state: State) -> Float[Array, "*batch player value"]:
        """Return the observation of `state`, in the layout `senses.layout`."""

        def observe_single(state: State) -> Float[Array, "player value"]:
            return compute_observation(self.schedule, self.senses, state)[None]

        batch_shape, block_size = state.decisions.shape, self.schedule.block_size
        if len(batch_shape) == 1 and batch_shape[0] > 2 * block_size:  # its rays would overflow the cache
            return jax.lax.map(observe_single, state, batch_size=block_size)
        return vmap_leading_axes(observe_single, len(batch_shape))(state)

    @jax.jit
    def step(self, state: State, action: Float[Array, "*batch player 5"]) -> tuple[State, Outcome]:
        """Advance `state` by one decision. `action` is clipped to [-1, 1]."""
        expected_shape = (*state.decisions.shape, 1, ACTION_SIZE)
        if action.shape != expected_shape:
            raise VerdaxError(
                f"`action` has shape {action.shape}, expected [*batch, player, 5]: {expected_shape}"
            )

        def step_single(state: State, action: Float[Array, "player 5"]) -> tuple[State, Outcome]:
            state, events = step_episode(self.schedule, state, action[0])
            return state, Outcome(
                reward=compute_bird_reward(state.level, events)[None],
                score=state.collected.astype(jnp.float32)[None],
                terminated=state.is_cleared,
                truncated=(state.decisions >= self.max_decisions) & ~state.is_cleared,
            )

        return vmap_leading_axes(step_single, state.decisions.ndim)(state, action.astype(jnp.float32))

    def check(self, state: State) -> None:
        """Raise `VerdaxError` if a NaN action has corrupted `state`. Call it outside `jit`."""
        bird = state.bird
        if not np.isfinite([*jax.tree.leaves(bird.position), bird.pitch, bird.yaw]).all():
            raise VerdaxError("An action was NaN: the pose in `state.bird` is not finite")


def make_environment(**options: Any) -> Hummingbird:
    """Validate `options`, which are the fields of `HummingbirdOptions`, and create the environment."""
    check_options(options, HummingbirdOptions)
    if isinstance(senses := options.get("senses"), Mapping):
        check_options(senses, Senses)
    return Hummingbird(**vars(validate_settings(HummingbirdOptions(**options))))
