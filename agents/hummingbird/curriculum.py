"""Joint training of the bird and its level generator."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jaxtyping import Bool, Float, Key

from verdax.agents.common.gradients import is_tree_finite
from verdax.agents.hummingbird.designer import Designer
from verdax.agents.hummingbird.generators import (
    FEEDBACK_SIZE,
    Feedback,
    FinishedEpisode,
    FixedGenerator,
    HillClimber,
    LevelGenerator,
    UniformGenerator,
)
from verdax.agents.hummingbird.island import Island, compute_feedback
from verdax.agents.hummingbird.level_replay import LearnabilityReplay, PrioritizedLevelReplay
from verdax.agents.hummingbird.network import BirdInputs, compute_critic_features
from verdax.agents.ppo import PPO, PPOMetrics, RolloutSummary, TrainState
from verdax.agents.settings.hummingbird import IslandSettings
from verdax.envs.common.retracing import RetracingJit
from verdax.envs.contract import Environment, Outcome, vmap_leading_axes
from verdax.envs.hummingbird.engine import State
from verdax.envs.hummingbird.env import Hummingbird
from verdax.envs.hummingbird.reward import EpisodeResult
from verdax.envs.wrappers import AutoReset

# By the value of `IslandSettings.generator`.
GENERATORS: dict[str, type[LevelGenerator]] = {
    "ppo": Island,
    "designer": Designer,
    "fixed": FixedGenerator,
    "uniform": UniformGenerator,
    "hill": HillClimber,
    "plr": PrioritizedLevelReplay,
    "sfl": LearnabilityReplay,
}


class CurriculumState(struct.PyTreeNode):
    """An episode on a generated level, and the record of the episode before it."""

    task_state: State
    metadata: Any  # what `propose_level` returned with this level
    starts_near_flower: Bool[Array, "*batch"]
    feedback: Feedback  # from the latest valid episode
    last_episode: FinishedEpisode


class CurriculumEnv(Environment):
    """Wraps `task` so that `generator` proposes its levels, and adds the critic's privileged features."""

    task: Hummingbird
    generator: LevelGenerator | None = None  # `JointPPO` sets it from the training state for each update

    @property
    def players(self) -> int:
        return self.task.players

    def reset(self, key: Key[Array, "*batch"]) -> CurriculumState:
        def reset_single(key: Key[Array, ""]) -> CurriculumState:
            return self._start_episode(jnp.zeros(FEEDBACK_SIZE), None, key)

        return vmap_leading_axes(reset_single, key.ndim)(key)

    def reset_after(self, state: CurriculumState, key: Key[Array, "*batch"]) -> CurriculumState:
        def reset_single(state: CurriculumState, key: Key[Array, ""]) -> CurriculumState:
            episode = self._record_episode(state.task_state, state.metadata, state.starts_near_flower)
            feedback = jnp.where(episode.is_valid, compute_feedback(episode.result), state.feedback)
            return self._start_episode(feedback, episode, key)

        return vmap_leading_axes(reset_single, key.ndim)(state, key)

    def observe(self, state: CurriculumState) -> BirdInputs:
        batch_ndim = state.starts_near_flower.ndim
        critic_features = vmap_leading_axes(compute_critic_features, batch_ndim)(state.task_state)
        return self.task.observe(state.task_state), critic_features[..., None, :]

    def step(
        self, state: CurriculumState, action: Float[Array, "*batch player 5"]
    ) -> tuple[CurriculumState, Outcome]:
        task_state, outcome = self.task.step(state.task_state, action)
        return state.replace(task_state=task_state), outcome

    def _start_episode(
        self, feedback: Feedback, last_episode: FinishedEpisode | None, key: Key[Array, ""]
    ) -> CurriculumState:
        assert self.generator is not None
        level_key, choice_key, start_key = jax.random.split(key, 3)
        level, metadata = self.generator.propose_level(feedback, level_key)
        level, starts_near_flower = self.task.randomize_start(level, choice_key, start_key)
        task_state = self.task.reset_to(level)
        if last_episode is None:  # a placeholder, which is not valid because it is incomplete
            last_episode = self._record_episode(task_state, metadata, starts_near_flower)
        return CurriculumState(task_state, metadata, starts_near_flower, feedback, last_episode)

    def _record_episode(
        self, task_state: State, metadata: Any, starts_near_flower: Bool[Array, ""]
    ) -> FinishedEpisode:
        is_complete = task_state.is_cleared | (task_state.decisions >= self.task.max_decisions)
        return FinishedEpisode(
            is_valid=is_complete & ~starts_near_flower,
            seed=task_state.level.seed,
            metadata=metadata,
            result=EpisodeResult.from_state(task_state),
            regret=jnp.float32(0),  # `JointPPO.update` computes it
        )


class JointTrainState(TrainState):
    """The bird's training state, with its level generator."""

    generator: LevelGenerator
    regret_sum: Float[Array, " batch"]  # positive advantages, summed over each running episode


class JointPPO(PPO):
    """PPO for the bird. After each update, the generator learns from the episodes that ended in it."""

    island: IslandSettings = IslandSettings()
    generator_class: type[LevelGenerator] = struct.field(pytree_node=False, default=Island)

    @RetracingJit
    def start(self, key: Key[Array, ""]) -> JointTrainState:
        """Initialize the bird, the generator and the episodes from `key`."""
        bird_key, generator_key = jax.random.split(key)
        generator = self.generator_class.create(self.island, generator_key)
        state = self._make_bird_learner(generator).start(bird_key)
        regret_sum = jnp.zeros(self.settings.environments)
        return JointTrainState(**vars(state), generator=generator, regret_sum=regret_sum)

    @RetracingJit
    def update(self, state: JointTrainState) -> tuple[JointTrainState, PPOMetrics]:
        """Update the bird, then the generator. Returns the successor of `state`, and the metrics."""
        bird_key, generator_key = jax.random.split(state.key)
        bird_learner = self._make_bird_learner(state.generator)
        next_state, metrics, rollout = bird_learner.update_with_summary(state.replace(key=bird_key))

        episodes: FinishedEpisode = next_state.episodes.state.last_episode
        finished_regret, running_regret = _split_regret(state.regret_sum, rollout)
        episodes = episodes.replace(
            is_valid=episodes.is_valid & rollout.ended.any(axis=0),
            regret=finished_regret / jnp.maximum(episodes.result.decisions, 1),
        )
        progress = state.updates / self.total_updates
        generator = state.generator.update(self.island, episodes, progress, generator_key)

        result = episodes.result
        task_metrics = {
            "success": result.success,
            "collisions": result.collisions,
            "first": result.first,
            "radius": result.radius,
            "density": result.density,
            "penalty": result.penalties.total,
        } | state.generator.compute_metrics(self.island, episodes)
        metrics = metrics._replace(
            finite=metrics.finite & is_tree_finite(generator),
            task={name: values.mean(where=episodes.is_valid) for name, values in task_metrics.items()},
        )
        return next_state.replace(generator=generator, regret_sum=running_regret), metrics

    def _make_bird_learner(self, generator: LevelGenerator) -> PPO:
        curriculum_env = self.unwrapped_env.replace(generator=generator)
        return PPO(AutoReset(curriculum_env), self.policy, self.settings)


def _split_regret(
    regret_sum: Float[Array, " batch"], rollout: RolloutSummary
) -> tuple[Float[Array, " batch"], Float[Array, " batch"]]:
    """Sum the positive advantages over each row's last finished episode, and over its running one.

    `regret_sum` is the sum so far of the episode that was running when `rollout` began.
    """
    remaining_ends = jax.lax.cumsum(rollout.ended.astype(int), reverse=True)
    positive_advantage = rollout.advantage[..., 0].clip(0)

    def sum_episode(end_count: int) -> Float[Array, " batch"]:
        rollout_sum = positive_advantage.sum(axis=0, where=remaining_ends == end_count)
        return rollout_sum + regret_sum * (remaining_ends[0] == end_count)

    return sum_episode(end_count=1), sum_episode(end_count=0)
