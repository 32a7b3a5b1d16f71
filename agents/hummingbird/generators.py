"""The level generator interface, and the generators that do not observe the site."""

from abc import ABC, abstractmethod
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jaxtyping import Bool, Float, Int, Key, UInt32

from verdax.agents.common.gradients import register_settings_pytree
from verdax.agents.settings.hummingbird import IslandSettings
from verdax.envs.hummingbird.design import Design, generate_designed_level
from verdax.envs.hummingbird.generation import generate_level, sample_training_seed
from verdax.envs.hummingbird.level import LayoutPenalties, Level
from verdax.envs.hummingbird.reward import EpisodeResult
from verdax.envs.hummingbird.settings import DENSITIES, DESIGN_RANGES, RADII
from verdax.envs.hummingbird.vectors import tree_where

MIN_PARAMETERS, MAX_PARAMETERS = np.array([RADII, DENSITIES], np.float32).T
HILL_STEP_STD = 0.1  # as a fraction of each parameter's range
HILL_EPISODE_COUNT = 32  # that each candidate needs before the two are compared
FEEDBACK_SIZE = 4

# The radius r and the density c, followed in the full design space by the other fields of `Design`.
LevelParameters = Float[Array, "*batch parameter"]
Feedback = Float[Array, "4"]  # the previous episode's reward, nectar fraction, first sip and collisions

register_settings_pytree(IslandSettings)


class FinishedEpisode(struct.PyTreeNode):
    """An episode that has ended, as a level generator's training data."""

    is_valid: Bool[Array, "*batch"]  # it was complete, did not start near a flower, and has not been used yet
    seed: UInt32[Array, "*batch"]
    metadata: Any  # what `propose_level` returned with the level
    result: EpisodeResult
    regret: Float[Array, "*batch"]  # the mean positive advantage

    @property
    def parameters(self) -> LevelParameters:
        """The level's radius and density."""
        return jnp.stack([self.result.radius, self.result.density], axis=-1)

    def compute_reward(self, settings: IslandSettings) -> Float[Array, "*batch"]:
        """Return `compute_paper_reward` of the episode's result, for `settings`."""
        return compute_paper_reward(settings, self.result)


def compute_paper_reward(settings: IslandSettings, result: EpisodeResult) -> Float[Array, "*batch"]:
    """Compute the reward of the paper's island for `result`, with the penalties weighted by `settings`."""
    penalty = compute_weighted_penalty(result.penalties, settings.overlap_weight)
    return result.compute_play_reward() - settings.penalties * penalty


def compute_weighted_penalty(
    penalties: LayoutPenalties, overlap_weight: Float[Array, ""] | float
) -> Float[Array, "*batch"]:
    """Sum `penalties`, with the overlap multiplied by `overlap_weight`.

    With a weight of 1, the reward for extra overlapping flowers would exceed their penalty.
    """
    return penalties.replace(overlap=overlap_weight * penalties.overlap).total


class LevelGenerator(struct.PyTreeNode, ABC):
    """Chooses the bird's training levels. An instance holds the generator's whole learned state."""

    @classmethod
    @abstractmethod
    def create(cls, settings: IslandSettings, key: Key[Array, ""]) -> Self:
        """Create the untrained generator that `settings` configures."""

    @abstractmethod
    def propose_level(self, feedback: Feedback, key: Key[Array, ""]) -> tuple[Level, Any]:
        """Sample one level, given `feedback` on the previous episode.

        Returns the level, and a pytree that `update` later receives as `FinishedEpisode.metadata`.
        """

    def update(
        self,
        settings: IslandSettings,
        episodes: FinishedEpisode,
        progress: Float[Array, ""],
        key: Key[Array, ""],
    ) -> Self:
        """Learn from the valid rows of `episodes`, after each of the bird's updates.

        `progress` is the completed fraction of the run. The default learns nothing.
        """
        return self

    def compute_metrics(
        self, settings: IslandSettings, episodes: FinishedEpisode
    ) -> dict[str, Float[Array, " episode"]]:
        """Return values of `episodes` by name, whose means over the valid rows are logged."""
        return {"island_reward": episodes.compute_reward(settings)}


class UniformGenerator(LevelGenerator):
    """Samples the level parameters uniformly between `low` and `high`."""

    low: LevelParameters
    high: LevelParameters

    @classmethod
    def create(cls, settings: IslandSettings, key: Key[Array, ""]) -> Self:
        return cls(*get_parameter_bounds(count_parameters(settings)))

    def propose_level(self, feedback: Feedback, key: Key[Array, ""]) -> tuple[Level, None]:
        seed_key, parameters_key = jax.random.split(key)
        seed = sample_training_seed(seed_key)
        parameters = sample_uniform_parameters(parameters_key, self.low, self.high)
        return generate_level_from(seed, parameters), None


class FixedGenerator(UniformGenerator):
    """Always uses the level parameters of the settings."""

    @classmethod
    def create(cls, settings: IslandSettings, key: Key[Array, ""]) -> Self:
        parameters = [getattr(settings, name) for name in DESIGN_RANGES][: count_parameters(settings)]
        low, high = jnp.array([parameters] * 2, jnp.float32)
        return cls(low, high)


class HillClimber(LevelGenerator):
    """Hill climbing on the level parameters.

    The current point and its neighbor are played concurrently, so that the bird's progress favors neither.
    """

    round_index: Int[Array, ""]  # an episode that began in an earlier round is ignored
    candidates: Float[Array, "2 2"]  # the current (r, c), then the neighbor
    reward_sums: Float[Array, "2"]  # for each candidate
    episode_counts: Int[Array, "2"]  # for each candidate

    @classmethod
    def create(cls, settings: IslandSettings, key: Key[Array, ""]) -> Self:
        parameters = jnp.array([settings.radius, settings.density], jnp.float32)
        return cls._start_round(jnp.int32(0), parameters, key)

    def propose_level(self, feedback: Feedback, key: Key[Array, ""]) -> tuple[Level, tuple[Array, Array]]:
        seed_key, candidate_key = jax.random.split(key)
        candidate_index = jax.random.randint(candidate_key, (), 0, 2)
        level = generate_level(sample_training_seed(seed_key), *self.candidates[candidate_index])
        return level, (self.round_index, candidate_index)

    def update(
        self,
        settings: IslandSettings,
        episodes: FinishedEpisode,
        progress: Float[Array, ""],
        key: Key[Array, ""],
    ) -> Self:
        round_index, candidate_index = episodes.metadata
        is_current = episodes.is_valid & (round_index == self.round_index)
        mask = is_current & (candidate_index == jnp.arange(2)[:, None])  # [candidate, episode]
        rewards = jnp.where(mask, episodes.compute_reward(settings), 0)
        same_round = self.replace(
            reward_sums=self.reward_sums + rewards.sum(axis=1),
            episode_counts=self.episode_counts + mask.sum(axis=1),
        )

        mean_rewards = same_round.reward_sums / same_round.episode_counts
        current, neighbor = self.candidates
        step_fraction = (1 - settings.damping) * (mean_rewards[1] > mean_rewards[0])
        next_parameters = current + step_fraction * (neighbor - current)
        is_round_over = same_round.episode_counts.min() >= HILL_EPISODE_COUNT
        next_round = self._start_round(self.round_index + 1, next_parameters, key)
        return tree_where(is_round_over, next_round, same_round)

    @classmethod
    def _start_round(cls, round_index: Int[Array, ""], current: LevelParameters, key: Key[Array, ""]) -> Self:
        neighbor = current + HILL_STEP_STD * (MAX_PARAMETERS - MIN_PARAMETERS) * jax.random.normal(key, (2,))
        candidates = jnp.stack([current, neighbor]).clip(MIN_PARAMETERS, MAX_PARAMETERS)
        return cls(round_index, candidates, reward_sums=jnp.zeros(2), episode_counts=jnp.zeros(2, int))


def count_parameters(settings: IslandSettings) -> int:
    """Return the length of `LevelParameters` in the design space of `settings`."""
    return len(DESIGN_RANGES) if settings.has_full_space else len(MIN_PARAMETERS)


def get_parameter_bounds(parameter_count: int) -> Float[Array, "2 parameter"]:
    """Return the minimums and the maximums of `LevelParameters` of the length `parameter_count`."""
    return jnp.array(list(DESIGN_RANGES.values())[:parameter_count], jnp.float32).T


def sample_uniform_parameters(
    key: Key[Array, ""], low: LevelParameters, high: LevelParameters
) -> LevelParameters:
    """Sample one level's parameters uniformly between `low` and `high`."""
    return jax.random.uniform(key, low.shape, minval=low, maxval=high)


def generate_level_from(seed: UInt32[Array, ""], parameters: LevelParameters) -> Level:
    """Generate the level of `seed` and one unbatched `parameters`, whose length selects the design space."""
    if len(parameters) == len(DESIGN_RANGES):
        return generate_designed_level(seed, Design(*parameters))
    return generate_level(seed, *parameters)
