"""Automatic reset, for any environment."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jaxtyping import Int, Key

from verdax.envs.common.keys import to_typed_key
from verdax.envs.contract import Environment, Outcome, vmap_leading_axes

NO_STEP_LIMIT = 2**31 - 1


class AutoResetState(struct.PyTreeNode):
    """The state of the wrapped environment, with what `AutoReset` needs to end and restart its episodes."""

    state: Any
    key: Key[Array, "*batch"]  # seeds the following episodes
    steps_left: Int[Array, "*batch"]  # until truncation


class Transition(struct.PyTreeNode):
    """The result of one `AutoReset.step`."""

    outcome: Outcome
    observation: Any  # to act on next: after an episode ends, the first of the new episode
    final_observation: Any  # of the state that the step produced, before any reset


class AutoReset(struct.PyTreeNode):
    """Wraps `env`, and starts a new episode with a new key wherever one ends."""

    env: Environment

    def reset(
        self, key: Key[Array, "*batch"], first_step_limit: Int[Array, "*batch"] | int = NO_STEP_LIMIT
    ) -> AutoResetState:
        """Start one episode for each element of `key`.

        These first episodes are truncated after `first_step_limit` steps, which can stagger a batch over all
        stages of the task.
        """
        key = to_typed_key(key)
        next_key, reset_key = _split_keys(key)
        state = self.env.reset(reset_key)
        return AutoResetState(state, next_key, jnp.full(key.shape, first_step_limit, jnp.int32))

    def observe(self, episodes: AutoResetState) -> Any:
        """Return each player's observation of `episodes`."""
        return self.env.observe(episodes.state)

    def map_batch_axis(self, function: Callable[[Any, int], Any], episodes: AutoResetState) -> AutoResetState:
        """Apply `function(tree, batch_axis)` to the parts of `episodes`, whose batch axes can differ."""
        state = function(episodes.state, self.env.batch_axis)
        key, steps_left = function((episodes.key, episodes.steps_left), 0)
        return AutoResetState(state, key, steps_left)

    def step(self, episodes: AutoResetState, action: Any) -> tuple[AutoResetState, Transition]:
        """Apply `action` to `episodes`, and restart those that terminate or are truncated."""
        state, outcome = self.env.step(episodes.state, action)
        steps_left = episodes.steps_left - 1
        reached_limit = (steps_left == 0) & ~outcome.terminated
        outcome = outcome.replace(truncated=outcome.truncated | reached_limit)
        ended = outcome.terminated | outcome.truncated

        final_observation = self.env.observe(state)
        next_key, reset_key = _split_keys(episodes.key)
        state, observation = self.env.restart(ended, reset_key, state, final_observation)
        episodes = AutoResetState(
            state=state,
            key=jnp.where(ended, next_key, episodes.key),
            steps_left=jnp.where(ended, NO_STEP_LIMIT, steps_left),
        )
        return episodes, Transition(outcome, observation, final_observation)


def _split_keys(key: Key[Array, "*batch"]) -> tuple[Key[Array, "*batch"], Key[Array, "*batch"]]:
    keys = vmap_leading_axes(jax.random.split, key.ndim)(key)
    return keys[..., 0], keys[..., 1]
