"""Level generators that keep a buffer of high-scoring levels and replay them."""

from abc import abstractmethod
from typing import Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jaxtyping import Bool, Float, Key, UInt32

from verdax.agents.hummingbird.generators import (
    Feedback,
    FinishedEpisode,
    LevelGenerator,
    LevelParameters,
    count_parameters,
    generate_level_from,
    get_parameter_bounds,
    sample_uniform_parameters,
)
from verdax.agents.settings.hummingbird import IslandSettings
from verdax.envs.hummingbird.design import DESIGN_SIZE
from verdax.envs.hummingbird.generation import sample_training_seed
from verdax.envs.hummingbird.level import Level
from verdax.envs.hummingbird.vectors import gather_clipped, tree_where

BUFFER_CAPACITY = 256
REPLAY_PROBABILITY = 0.5
MIN_FILL_FRACTION = 0.5  # of the buffer, before any level is replayed
RANK_TEMPERATURE = 0.3
STALENESS_WEIGHT = 0.3
COUNT_DECAY = 0.8  # applied to a level's counts at each new play, because the bird improves


class BufferEntry(struct.PyTreeNode):
    """The inputs that generate a level, and the bird's statistics on it."""

    seed: UInt32[Array, "*entry"]
    parameters: LevelParameters
    regret: Float[Array, "*entry"]  # in the latest play
    success_count: Float[Array, "*entry"]  # decayed
    play_count: Float[Array, "*entry"]  # decayed; 0 in an empty slot
    age: Float[Array, "*entry"]  # updates since the latest play


class LevelReplay(LevelGenerator):
    """Samples half of the levels uniformly, and half from a buffer of those with the highest scores."""

    entries: BufferEntry  # sorted by descending score

    @staticmethod
    @abstractmethod
    def compute_scores(entries: BufferEntry) -> Float[Array, " entry"]:
        """Compute the non-negative scores by which the buffer ranks `entries`."""

    def compute_sampling_weights(self, is_filled: Bool[Array, " entry"]) -> Float[Array, " entry"]:
        """Compute the unnormalized replay probabilities. The default is uniform where `is_filled`."""
        return is_filled.astype(jnp.float32)

    @classmethod
    def create(cls, settings: IslandSettings, key: Key[Array, ""]) -> Self:
        seeds = jnp.zeros(BUFFER_CAPACITY, jnp.uint32)
        parameters = jnp.zeros((BUFFER_CAPACITY, count_parameters(settings)))
        statistics = jnp.zeros((4, BUFFER_CAPACITY))
        return cls(BufferEntry(seeds, parameters, *statistics))

    def propose_level(self, feedback: Feedback, key: Key[Array, ""]) -> tuple[Level, LevelParameters | None]:
        replay_key, entry_key, seed_key, parameters_key = jax.random.split(key, 4)
        is_filled = self.entries.play_count > 0
        index = jax.random.choice(entry_key, BUFFER_CAPACITY, p=self.compute_sampling_weights(is_filled))
        entry = gather_clipped(self.entries, index)
        is_replay = jax.random.bernoulli(replay_key, REPLAY_PROBABILITY)
        is_replay &= is_filled.mean() >= MIN_FILL_FRACTION
        bounds = get_parameter_bounds(len(entry.parameters))
        seed, parameters = tree_where(
            is_replay,
            (entry.seed, entry.parameters),
            (sample_training_seed(seed_key), sample_uniform_parameters(parameters_key, *bounds)),
        )
        # An episode's result already has (r, c).
        return generate_level_from(seed, parameters), parameters if len(parameters) == DESIGN_SIZE else None

    def update(
        self,
        settings: IslandSettings,
        episodes: FinishedEpisode,
        progress: Float[Array, ""],
        key: Key[Array, ""],
    ) -> Self:
        stored, success = self.entries, episodes.result.success.astype(jnp.float32)
        is_replay = episodes.is_valid & (stored.seed[:, None] == episodes.seed)  # [entry, episode]
        replay_count = is_replay.sum(axis=1)
        stored = stored.replace(
            regret=jnp.where(
                replay_count > 0, (is_replay * episodes.regret).sum(axis=1) / replay_count, stored.regret
            ),
            success_count=COUNT_DECAY**replay_count * stored.success_count + is_replay @ success,
            play_count=COUNT_DECAY**replay_count * stored.play_count + replay_count,
            age=jnp.where(replay_count > 0, 0, stored.age + 1),
        )

        is_new = (episodes.is_valid & ~is_replay.any(axis=0)).astype(jnp.float32)
        new = BufferEntry(
            seed=episodes.seed,
            parameters=episodes.parameters if episodes.metadata is None else episodes.metadata,
            regret=episodes.regret,
            success_count=success,
            play_count=is_new,
            age=0 * success,
        )
        # New levels come first, so that they win ties.
        entries = jax.tree.map(lambda *leaves: jnp.concatenate(leaves), new, stored)
        scores = jnp.where(entries.play_count > 0, self.compute_scores(entries), -1)
        _, top_indices = lax.top_k(scores, BUFFER_CAPACITY)
        return self.replace(entries=gather_clipped(entries, top_indices))


class PrioritizedLevelReplay(LevelReplay):
    """Prioritized level replay (Jiang et al., 2021): by rank in positive value loss, mixed with staleness."""

    @staticmethod
    def compute_scores(entries: BufferEntry) -> Float[Array, " entry"]:
        return entries.regret

    def compute_sampling_weights(self, is_filled: Bool[Array, " entry"]) -> Float[Array, " entry"]:
        by_rank = is_filled / jnp.arange(1, BUFFER_CAPACITY + 1) ** (1 / RANK_TEMPERATURE)
        by_age = is_filled * (self.entries.age + 1)
        return (1 - STALENESS_WEIGHT) * by_rank / by_rank.sum() + STALENESS_WEIGHT * by_age / by_age.sum()


class LearnabilityReplay(LevelReplay):
    """Sampling for learnability (Rutherford et al., 2024): uniformly among the levels of highest p(1 - p).

    p is the success rate. The score is the posterior mean of p(1 - p) under a uniform prior, given the
    training episodes, so it needs no extra rollouts.
    """

    @staticmethod
    def compute_scores(entries: BufferEntry) -> Float[Array, " entry"]:
        successes, plays = entries.success_count, entries.play_count
        failures = plays - successes
        return (successes + 1) * (failures + 1) / ((plays + 2) * (plays + 3))
