"""Training several seeds as one batch."""

from __future__ import annotations

from typing import TYPE_CHECKING

import jax
from flax import struct
from jax import Array
from jaxtyping import Key

from verdax.agents.settings.common import PPOSettings
from verdax.envs.common.retracing import RetracingJit

if TYPE_CHECKING:
    from verdax.agents.ppo import PPO, PPOMetrics, TrainState


class Ensemble(struct.PyTreeNode):
    """Independent copies of `learner` under `vmap`. States and metrics gain a leading member axis."""

    learner: PPO

    @property
    def settings(self) -> PPOSettings:
        """The settings that all members share."""
        return self.learner.settings

    @property
    def steps_per_update(self) -> int:
        """The environment steps that one member takes in an update."""
        return self.learner.steps_per_update

    @RetracingJit
    def start(self, keys: Key[Array, " member"]) -> TrainState:
        """Return the initial state of one member for each of `keys`."""
        return jax.vmap(self.learner.start)(keys)

    @RetracingJit
    def update(self, state: TrainState) -> tuple[TrainState, PPOMetrics]:
        """Update every member of `state` once, and return the next state and the members' metrics."""
        return jax.vmap(self.learner.update)(state)

    def check(self, state: TrainState) -> None:
        """Raise `VerdaxError` if an environment of any member of `state` has a fault."""
        self.learner.check(state)
