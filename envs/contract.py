"""The interface that every environment implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jaxtyping import Bool, Float, Int, Key

from verdax.envs.common.errors import VerdaxError
from verdax.envs.common.keys import to_typed_key
from verdax.envs.common.schedule import anywhere
from verdax.envs.specs import ArraySpec

_EPISODES_PER_RESET = 256  # each iteration of `restart` resets one episode for this many in the batch


class Outcome(struct.PyTreeNode):
    """The reward of a step, and whether the step ended the episode."""

    reward: Float[Array, "*batch player"]
    score: Float[Array, "*batch player"]  # the task's own metric so far, without reward shaping
    terminated: Bool[Array, "*batch"]  # a terminal state, after which there is no reward
    truncated: Bool[Array, "*batch"]  # a step limit, at which a learner bootstraps


class _RestartCarry(NamedTuple):
    needs_reset: Bool[Array, " episode"] | bool
    state: Any
    observation: Any


class Environment(struct.PyTreeNode, ABC):
    """Pure functions over one episode or a batch. The shape of the key given to `reset` is the batch shape.

    An environment is a pytree: as an argument of a jitted function, its numeric parameters are traced.
    Observations and actions are pytrees whose arrays start with the axes `[*batch, player]`. Each environment
    defines the layout of its state. An environment never resets itself; see `wrappers.AutoReset`.
    """

    batch_axis: ClassVar[int] = 0  # of the state's arrays: 0, or -1 if they are batch last

    @property
    @abstractmethod
    def players(self) -> int:
        """The length of the `player` axis."""

    @abstractmethod
    def reset(self, key: Key[Array, "*batch"]) -> Any:
        """Return the initial state of one episode for each element of `key`."""

    @abstractmethod
    def observe(self, state: Any) -> Any:
        """Return each player's observation of `state`."""

    @abstractmethod
    def step(self, state: Any, action: Any) -> tuple[Any, Outcome]:
        """Apply all players' `action` to `state`, and return the next state and the step's outcome."""

    def get_observation_spec(self) -> Any:
        """Return one player's observation with an `ArraySpec` for each array. By default it has no bounds."""
        observation = jax.eval_shape(lambda: self.observe(self.reset(jax.random.key(0))))
        return jax.tree.map(lambda leaf: ArraySpec.create(leaf.shape[1:], leaf.dtype), observation)

    def get_action_spec(self) -> Any:
        """Return one player's action with an `ArraySpec` for each array. Only the adapters require it."""
        raise VerdaxError(f"{type(self).__name__} does not implement `get_action_spec`")

    def complete_action(self, action: Any) -> Any:
        """Return `action` in its full shape, which can be stacked, if `step` also accepts a shorter one."""
        return action

    def reset_after(self, state: Any, key: Key[Array, "*batch"]) -> Any:
        """Return the initial state that follows the final `state` of an episode, as a curriculum needs."""
        return self.reset(key)

    def restart(
        self, ended: Bool[Array, "*batch"], key: Key[Array, "*batch"], state: Any, observation: Any
    ) -> tuple[Any, Any]:
        """Return `state` and its `observation`, with a new episode from `key` wherever `ended` is true.

        The default suits a batch-first state and episodes that end at different times: it resets a few
        episodes per iteration, in place.
        """

        def start_episodes(indices: Array, final_state: Any, key: Array) -> tuple[Any, Any]:
            initial_state = self.reset_after(final_state, key)
            return initial_state, self.observe(initial_state)

        return restart_in_groups(start_episodes, ended, key, state, observation)

    def check(self, state: Any) -> None:
        """Raise `VerdaxError` if an episode in `state` has exceeded a limit. Call it outside `jit`."""


def restart_in_groups(
    start_episodes: Callable[[Int[Array, " group"], Any, Key[Array, " group"]], tuple[Any, Any]],
    ended: Bool[Array, "*batch"],
    key: Key[Array, "*batch"],
    state: Any,
    observation: Any,
) -> tuple[Any, Any]:
    """Implement `Environment.restart` for a batch-first `state`.

    `start_episodes(indices, final_state, key)` returns the next initial state and its observation for a
    group of episodes, whose `indices` are into the flattened batch.
    """
    batch_shape, episode_count = ended.shape, ended.size
    key = to_typed_key(key)
    group_size = -(-episode_count // _EPISODES_PER_RESET)

    def restart_group(carry: _RestartCarry) -> _RestartCarry:
        # Unused entries point past the end: they read the last episode, and their writes are dropped.
        indices = jnp.flatnonzero(carry.needs_reset, size=group_size, fill_value=episode_count)
        final_state, group_key = jax.tree.map(
            lambda leaf: leaf.at[indices].get(mode="clip"), (carry.state, key.ravel())
        )
        updates = _RestartCarry(False, *start_episodes(indices, final_state, group_key))
        return jax.tree.map(lambda leaf, update: leaf.at[indices].set(update, mode="drop"), carry, updates)

    def flatten_batch(leaf: Array) -> Array:
        return leaf.reshape(episode_count, *leaf.shape[len(batch_shape) :])

    def unflatten_batch(leaf: Array) -> Array:
        return leaf.reshape((*batch_shape, *leaf.shape[1:]))

    carry = jax.tree.map(flatten_batch, _RestartCarry(ended, state, observation))
    carry = lax.while_loop(lambda carry: anywhere(carry.needs_reset), restart_group, carry)
    return jax.tree.map(unflatten_batch, (carry.state, carry.observation))


def vmap_leading_axes(function: Callable[..., Any], axis_count: int) -> Callable[..., Any]:
    """Vectorize `function` over the first `axis_count` axes of all its arguments."""
    for _ in range(axis_count):
        function = jax.vmap(function)
    return function
