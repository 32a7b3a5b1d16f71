"""The bird's reward per decision, and the island's reward per episode."""

import jax.numpy as jnp
from flax import struct
from jax import Array
from jaxtyping import Bool, Float, Int

from verdax.envs.hummingbird.engine import SIPS_PER_FLOWER, State, StepEvents
from verdax.envs.hummingbird.level import LayoutPenalties, Level, compute_layout_penalties
from verdax.envs.hummingbird.settings import MAX_DECISIONS, MAX_RADIUS

SIP_REWARD = 0.01
ALIGNMENT_REWARD = 0.02  # per sip, times the beak's alignment
COLLISION_REWARD = -0.5
DECISION_REWARD = -0.002
SPARSITY_REWARD = -0.001  # per decision, times the layout's sparsity

DEFAULT_FLOWER_COUNT = 14  # at the default radius and density; it normalizes the island's reward
ISLAND_COLLISION_REWARD = -0.05
MAX_PENALIZED_COLLISIONS = 20


def compute_bird_reward(
    level: Level, events: StepEvents, decisions: Int[Array, ""] | int = 1
) -> Float[Array, ""]:
    """Compute the bird's total reward for `events`, which occurred during `decisions` steps on `level`."""
    sparsity = (1 - level.density) * level.radius / MAX_RADIUS
    feeding_reward = SIP_REWARD * events.sips + ALIGNMENT_REWARD * events.alignment_sum
    event_reward = feeding_reward + COLLISION_REWARD * events.collisions
    return event_reward + decisions * (DECISION_REWARD + SPARSITY_REWARD * sparsity)


class EpisodeResult(struct.PyTreeNode):
    """The statistics of an episode."""

    radius: Float[Array, "*batch"]
    density: Float[Array, "*batch"]
    planted: Int[Array, "*batch"]  # flowers in the level
    collected: Int[Array, "*batch"]  # flowers emptied
    nectar_fraction: Float[Array, "*batch"]  # the fraction of all nectar that was consumed
    collisions: Int[Array, "*batch"]
    first: Int[Array, "*batch"]  # the decision of the first sip; MAX_DECISIONS if there was none
    decisions: Int[Array, "*batch"]
    reward: Float[Array, "*batch"]  # the bird's undiscounted return
    penalties: LayoutPenalties

    @classmethod
    def from_state(cls, state: State) -> "EpisodeResult":
        """Compute the result of the episode up to one unbatched `state`."""
        level = state.level
        sips = SIPS_PER_FLOWER * level.flower_count - state.nectar.sum()
        events = StepEvents(sips, state.alignment_sum, state.collisions)
        return cls(
            radius=level.radius,
            density=level.density,
            planted=level.flower_count,
            collected=state.collected,
            nectar_fraction=sips / (SIPS_PER_FLOWER * level.flower_count),
            collisions=state.collisions,
            first=jnp.where(state.first_sip > 0, state.first_sip, MAX_DECISIONS),
            decisions=state.decisions,
            reward=compute_bird_reward(level, events, state.decisions),
            penalties=compute_layout_penalties(level),
        )

    @property
    def success(self) -> Bool[Array, "*batch"]:
        """Whether every flower was emptied."""
        return self.collected == self.planted

    def compute_island_reward(self) -> Float[Array, "*batch"]:
        """Compute the island's reward: the play reward minus the layout penalty."""
        return self.compute_play_reward() - self.penalties.total

    def compute_play_reward(self) -> Float[Array, "*batch"]:
        """Compute the part of the island's reward that depends on the bird."""
        return (
            (2 * self.collected - self.planted) / DEFAULT_FLOWER_COUNT
            + ISLAND_COLLISION_REWARD * self.collisions.clip(max=MAX_PENALIZED_COLLISIONS)
            - self.first / MAX_DECISIONS
        )
