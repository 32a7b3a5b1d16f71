"""The learned level generator: a policy that observes a site and chooses (r, c), trained by one-step PPO."""

from typing import Self

import distrax
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jaxtyping import Float, Int, Key

from verdax.agents.common.ppo_loss import PPOObjective, Sample
from verdax.agents.hummingbird.generators import (
    MAX_PARAMETERS,
    MIN_PARAMETERS,
    Feedback,
    FinishedEpisode,
    LevelGenerator,
    LevelParameters,
)
from verdax.agents.hummingbird.network import MLP
from verdax.agents.policy import Chooser, Policy, Weights, decide, init_weights
from verdax.agents.settings.common import PPOSettings
from verdax.agents.settings.hummingbird import IslandSettings
from verdax.envs.hummingbird.generation import generate_site, plant_flowers, sample_training_seed
from verdax.envs.hummingbird.level import Level, Site
from verdax.envs.hummingbird.reward import EpisodeResult
from verdax.envs.hummingbird.settings import MAX_DECISIONS
from verdax.envs.hummingbird.terrain import WALL_RADIUS

ISLAND_OBSERVATION_SIZE = 55
HIDDEN_WIDTHS = (64, 64)


class IslandPolicy(Policy):
    """An actor-critic whose action is a level's (r, c)."""

    @nn.compact
    def __call__(
        self, observation: Float[Array, "55"], choose: Chooser
    ) -> tuple[LevelParameters, Float[Array, ""]]:
        # tanh keeps the mean in range. Beyond a bound, all samples would clip to one level: no gradient.
        mean = jnp.tanh(0.3 * MLP(HIDDEN_WIDTHS, 2, output_scale=0.01, name="actor")(observation))
        std = 0.5 * jnp.exp(self.param("log_spread", nn.initializers.zeros, (2,)))
        fraction = (choose("parameters", distrax.Normal(mean, std)).clip(-1, 1) + 1) / 2
        value = MLP(HIDDEN_WIDTHS, 1, output_scale=0.01, name="critic")(observation)[0]
        parameters = MIN_PARAMETERS + fraction * (MAX_PARAMETERS - MIN_PARAMETERS)
        return parameters.clip(MIN_PARAMETERS, MAX_PARAMETERS), value


def observe_site(site: Site, feedback: Feedback) -> Float[Array, "55"]:
    """Concatenate the obstacles of `site` (nearest to the center first), its start, and `feedback`."""
    obstacles = jnp.stack([site.obstacles.x, site.obstacles.z, site.obstacles.radius], axis=1)
    obstacles = obstacles[jnp.argsort(obstacles[:, 0] ** 2 + obstacles[:, 1] ** 2)]
    start = site.start.to_world(site.heights).to_array()
    return jnp.concatenate([obstacles.ravel() / WALL_RADIUS, start / WALL_RADIUS, feedback])


def compute_feedback(result: EpisodeResult) -> Float[Array, "*batch 4"]:
    """Encode `result` as the four scaled values that the island observes of the previous episode."""
    values = (
        10 * result.reward / result.decisions,
        result.nectar_fraction,
        result.first / MAX_DECISIONS,
        result.collisions / 10,
    )
    return jnp.stack(values, axis=-1)


def choose_level_parameters(weights: Weights, site: Site, feedback: Feedback) -> LevelParameters:
    """Return the mean action (r, c) of the island with `weights`, for one `site` and `feedback`."""
    return decide(IslandPolicy(), weights, observe_site(site, feedback)).action


class Island(LevelGenerator):
    """Samples levels from `IslandPolicy`, and runs a PPO update whenever its buffer is full."""

    weights: Weights
    optimizer_state: optax.OptState
    samples: Sample  # the buffer, with `island_batch` rows
    rewards: Float[Array, " sample"]
    sample_count: Int[Array, ""]  # valid episodes since the last PPO update

    @classmethod
    def create(cls, settings: IslandSettings, key: Key[Array, ""]) -> Self:
        weights = init_weights(IslandPolicy(), jnp.zeros(ISLAND_OBSERVATION_SIZE), key)
        capacity = settings.island_batch
        _, samples = jax.vmap(lambda observation: _sample_parameters(weights, observation, key))(
            jnp.zeros((capacity, ISLAND_OBSERVATION_SIZE))
        )
        return cls(
            weights=weights,
            optimizer_state=_make_objective(settings).optimizer.init(weights),
            samples=samples,
            rewards=jnp.zeros(capacity),
            sample_count=jnp.int32(0),
        )

    def propose_level(self, feedback: Feedback, key: Key[Array, ""]) -> tuple[Level, Sample]:
        seed_key, action_key = jax.random.split(key)
        site = generate_site(sample_training_seed(seed_key))
        (radius, density), sample = _sample_parameters(self.weights, observe_site(site, feedback), action_key)
        return plant_flowers(site, radius, density), sample

    def update(
        self,
        settings: IslandSettings,
        episodes: FinishedEpisode,
        progress: Float[Array, ""],
        key: Key[Array, ""],
    ) -> Self:
        capacity = len(self.rewards)
        # An index past the end of the buffer drops the episode.
        indices = jnp.where(episodes.is_valid, self.sample_count + episodes.is_valid.cumsum() - 1, capacity)
        samples, rewards = jax.tree.map(
            lambda buffer, new: buffer.at[indices].set(new, mode="drop"),
            (self.samples, self.rewards),
            (episodes.metadata, episodes.compute_reward(settings)),
        )
        sample_count = self.sample_count + episodes.is_valid.sum()
        island = self.replace(samples=samples, rewards=rewards, sample_count=sample_count)

        def run_ppo_update() -> Island:
            advantages = rewards - samples.value
            weights, optimizer_state, _ = _make_objective(settings).run_epochs(
                self.weights, self.optimizer_state, samples, advantages, progress, key
            )
            weights = optax.incremental_update(weights, self.weights, 1 - settings.damping)
            return island.replace(weights=weights, optimizer_state=optimizer_state, sample_count=jnp.int32(0))

        return lax.cond(sample_count >= capacity, run_ppo_update, lambda: island)


def _sample_parameters(
    weights: Weights, observation: Float[Array, "55"], key: Key[Array, ""]
) -> tuple[LevelParameters, Sample]:
    decision = decide(IslandPolicy(), weights, observation, key)
    return decision.action, Sample(observation, decision.choices, decision.log_probs, decision.value)


def _make_objective(settings: IslandSettings) -> PPOObjective:
    ppo_settings = PPOSettings(
        minibatches=4, epochs=3, learning_rate=settings.island_learning_rate, entropy_weight=0.03
    )
    return PPOObjective(IslandPolicy(), ppo_settings)
