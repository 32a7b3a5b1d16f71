"""Proximal policy optimisation (Schulman et al., 2017) for any environment and policy.

`PPO.update_with_summary` is one update, in three stages:

1. `_collect_rollout` steps `environments` episodes `rollout` times with the current policy.
2. `_estimate_advantages` applies `compute_gae` to the rollout.
3. `PPOObjective.run_epochs`, in `common/ppo_loss.py`, takes gradient steps on shuffled minibatches.

Rollout arrays have the leading axes `[time, batch, seat]`. `seat` is the contract's `player` axis; it has
length 1 if the environment plays the opponent.
"""

import math
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array, lax
from jaxtyping import Bool, Float, Int, Key

from verdax.agents.common.gradients import is_tree_finite, map_in_chunks
from verdax.agents.common.minibatches import resolve_learner_settings
from verdax.agents.common.ppo_loss import LossMetrics, PPOObjective, Sample
from verdax.agents.common.recurrent import (
    Memories,
    RecurrentInput,
    advance_memories,
    create_memories,
    reset_memories,
)
from verdax.agents.policy import Choices, Decision, Policy, Weights, decide, init_weights
from verdax.agents.settings.common import PPOSettings
from verdax.envs.common.devices import gather_shards, share
from verdax.envs.common.errors import VerdaxError
from verdax.envs.common.keys import to_typed_key
from verdax.envs.common.retracing import RetracingJit
from verdax.envs.common.schedule import anywhere
from verdax.envs.contract import Environment, Outcome
from verdax.envs.wrappers import NO_STEP_LIMIT, AutoReset, AutoResetState

# A forward pass stores no activations, so it takes this many times `at_once` samples.
_INFERENCE_BATCH_FACTOR = 8
# The weight of `estimate_baseline` in the critic's targets. It is less than 1 because the actor depends on
# differences between values and not on their level.
_BASELINE_TARGET_WEIGHT = 0.25


class ReferencePolicy(NamedTuple):
    """The anchor: a policy from which the loss penalises the KL divergence."""

    weights: Weights
    memories: Memories  # its own, for the learner's episodes


class TrainState(struct.PyTreeNode):
    """Everything that the next update depends on."""

    weights: Weights
    optimizer_state: optax.OptState
    episodes: AutoResetState
    key: Key[Array, ""]
    updates: Int[Array, ""]  # the number completed
    memories: Memories  # [batch, seat, memory], of a recurrent policy
    anchor: ReferencePolicy | None


AnyTrainState = TypeVar("AnyTrainState", bound=TrainState)


class PPOMetrics(NamedTuple):
    """The metrics of one update. `PPOObjective.compute_loss` defines the loss terms."""

    episodes: Int[Array, ""]  # the number completed
    score: Float[Array, ""]  # the learner's mean over those episodes; NaN if there were none
    reward: Float[Array, ""]  # mean per step
    policy_loss: Float[Array, ""]
    value_loss: Float[Array, ""]
    entropy: Float[Array, ""]  # nats, summed over the action's components
    divergence: Float[Array, ""]  # estimated KL from the behaviour policy, summed likewise
    gradient_norm: Float[Array, ""]
    finite: Bool[Array, ""]  # whether all weights and losses are finite
    task: dict[str, Array]  # task-specific metrics; NaN where there is no value


class RolloutSummary(NamedTuple):
    """The parts of a rollout that a curriculum or a league reads."""

    advantage: Float[Array, "time batch seat"]  # before the baseline and clipping
    ended: Bool[Array, "time batch"]
    outcome: Outcome  # of each step
    first_value: Float[Array, "batch seat"]


class _StepResults(NamedTuple):
    """What the environment returned for each step of a rollout."""

    outcome: Outcome
    ended: Bool[Array, "time batch 1"]  # terminated or truncated
    completed: Bool[Array, "time batch 1"]  # ended by the environment, and not by a `stagger` limit
    final_value: Float[Array, "time batch seat"]  # of the final observation if truncated, otherwise 0


class _Rollout(NamedTuple):
    samples: Sample  # [time, batch, seat]
    results: _StepResults
    last_value: Float[Array, "batch seat"]  # of the observation after the last step


class _RolloutCarry(NamedTuple):
    episodes: AutoResetState
    observation: Any
    memories: Memories


class PPO(struct.PyTreeNode):
    """A PPO learner, which plays every seat of its environment. Build one with `create`."""

    env: AutoReset
    policy: Policy = struct.field(pytree_node=False)
    settings: PPOSettings
    # Heads that get no policy gradient, and are kept close to the anchor.
    frozen_heads: tuple[str, ...] = struct.field(pytree_node=False, default=())

    @classmethod
    def create(cls, env: Environment, policy: Policy, settings: PPOSettings) -> Self:
        """Return a learner that trains `policy` on `env`. Raises `VerdaxError` if `settings` are invalid."""
        settings = resolve_learner_settings(settings, policy)
        if settings.warm_up >= settings.steps:
            raise VerdaxError(f"warm_up ({settings.warm_up:,}) must be less than steps ({settings.steps:,})")
        return cls(AutoReset(env), policy, settings)

    @property
    def objective(self) -> PPOObjective:
        """The loss and its optimizer."""
        return PPOObjective(self.policy, self.settings, self.frozen_heads)

    @property
    def unwrapped_env(self) -> Environment:
        """The environment inside `AutoReset`."""
        return self.env.env

    @property
    def batch_shape(self) -> tuple[int, int]:
        """The sizes of the axes `[batch, seat]`."""
        return self.settings.environments, self.unwrapped_env.players

    @property
    def steps_per_update(self) -> int:
        """The number of environment steps in one rollout."""
        return self.settings.environments * self.settings.rollout

    @property
    def total_updates(self) -> int:
        """The number of updates in the whole run."""
        return self._count_updates(self.settings.steps)

    @RetracingJit
    def start(self, key: Key[Array, ""]) -> TrainState:
        """Return the initial training state, with weights and episodes drawn from `key`."""
        return self.create_state(key)

    @RetracingJit
    def update(self, state: TrainState) -> tuple[TrainState, PPOMetrics]:
        """Run one PPO update from `state`, and return the next state and the update's metrics."""
        state, metrics, _ = self.update_with_summary(state)
        return state, metrics

    def update_with_summary(self, state: AnyTrainState) -> tuple[AnyTrainState, PPOMetrics, RolloutSummary]:
        """Run one PPO update from `state`, and return the next state, the metrics and a rollout summary."""
        next_key, rollout_key, shuffle_key = jax.random.split(state.key, 3)
        is_warming_up = self.is_warming_up(state)
        state = self._reset_optimizer_after_warm_up(state)

        # 1. Collect a rollout.
        state, rollout = self._collect_rollout(state, is_warming_up, rollout_key)

        # 2. Estimate advantages.
        advantages = self._estimate_advantages(rollout)
        summary = RolloutSummary(
            advantages, rollout.results.ended[..., 0], rollout.results.outcome, rollout.samples.value[0]
        )
        advantages, returns = self._compute_targets(advantages, rollout.samples.value)

        # 3. Update on minibatches, with [time, batch, seat] flattened to [sample].
        samples, advantages, returns = jax.tree.map(
            lambda leaf: lax.collapse(leaf, 0, 3), (rollout.samples, advantages, returns)
        )
        weights, optimizer_state, loss_metrics = self.objective.run_epochs(
            state.weights,
            state.optimizer_state,
            samples,
            advantages,
            progress=state.updates / self.total_updates,
            key=shuffle_key,
            batch_size=math.prod(self.batch_shape),
            critic_only=is_warming_up,
            returns=returns,
        )

        metrics = _create_metrics(rollout.results, weights, loss_metrics)
        state = state.replace(
            weights=weights, optimizer_state=optimizer_state, key=next_key, updates=state.updates + 1
        )
        return state, metrics, summary

    def check(self, state: TrainState) -> None:
        """Raise `VerdaxError` if an episode in `state` has a fault. Call this outside `jit`."""
        self.unwrapped_env.check(state.episodes.state)

    # Stage 1: the rollout.

    def _collect_rollout(
        self, state: AnyTrainState, is_warming_up: Bool[Array, ""] | bool, key: Key[Array, ""]
    ) -> tuple[AnyTrainState, _Rollout]:
        """Return `state` with its episodes and memories advanced by `rollout` steps, and the rollout.

        Each device steps one shard of the batch, and then all devices gather the whole rollout.
        """
        state = self._map_batch_axis(share, state)
        state, (samples, results, last_value) = self._step_episodes(state, key)
        if state.anchor is not None:
            anchor, anchor_log_probs = self._evaluate_anchor(state.anchor, samples, is_warming_up)
            state = state.replace(anchor=anchor)
            samples = samples._replace(anchor_log_probs=anchor_log_probs)

        batch_size = self.settings.environments
        state = self._map_batch_axis(lambda tree, axis: gather_shards(tree, batch_size, axis), state)
        samples, results = gather_shards((samples, results), batch_size, axis=1)
        return state, _Rollout(samples, results, gather_shards(last_value, batch_size))

    def _step_episodes(self, state: AnyTrainState, key: Key[Array, ""]) -> tuple[AnyTrainState, _Rollout]:
        """Step this device's episodes `rollout` times, sampling the actions with `key`."""
        policy, weights = self.policy, self.policy.cast_weights(state.weights)

        @self._vmap_batch_and_seat
        def run_policy(observation: Any, memory: Memories, key: Array | None = None) -> Decision:
            return decide(policy, weights, observation, key, memory=memory)

        def step(carry: _RolloutCarry, key: Key[Array, ""]) -> tuple[_RolloutCarry, Any]:
            episodes, observation, memories = carry
            decision = run_policy(observation, memories, share(jax.random.split(key, self.batch_shape)))
            is_at_stagger_limit = episodes.steps_left == 1
            episodes, transition = self.env.step(episodes, decision.action)
            outcome = transition.outcome
            ended = (outcome.terminated | outcome.truncated)[:, None]

            # A truncated episode bootstraps from its final observation, so its memory is reset only later.
            not_ended = jnp.zeros(decision.value.shape, bool)
            recurrent_input = RecurrentInput(memories, decision.action, ended=not_ended)
            next_memories = advance_memories(policy, weights, observation, recurrent_input)

            def compute_final_value() -> Float[Array, "batch seat"]:
                is_truncated = outcome.truncated[:, None]
                value = run_policy(transition.final_observation, next_memories).value
                return jnp.where(is_truncated, value, 0)

            final_value = lax.cond(
                anywhere(outcome.truncated), compute_final_value, lambda: jnp.zeros_like(decision.value)
            )

            stored_input = None if memories is None else recurrent_input._replace(ended=not_ended | ended)
            sample = Sample(observation, decision.choices, decision.log_probs, decision.value, stored_input)
            completed = (outcome.terminated | (outcome.truncated & ~is_at_stagger_limit))[:, None]
            next_memories = reset_memories(policy, next_memories, ended)
            carry = _RolloutCarry(episodes, transition.observation, next_memories)
            return carry, (sample, _StepResults(outcome, ended, completed, final_value))

        carry = _RolloutCarry(state.episodes, self.env.observe(state.episodes), state.memories)
        carry, (samples, results) = lax.scan(step, carry, jax.random.split(key, self.settings.rollout))
        last_value = run_policy(carry.observation, carry.memories).value
        state = state.replace(episodes=carry.episodes, memories=carry.memories)
        return state, _Rollout(samples, results, last_value)

    def _evaluate_anchor(
        self, anchor: ReferencePolicy, samples: Sample, is_warming_up: Bool[Array, ""] | bool
    ) -> tuple[ReferencePolicy, Float[Array, "time batch seat component"]]:
        """Return `anchor` with its memories advanced through `samples`, and its log-probabilities of them."""
        weights = self.policy.cast_weights(anchor.weights)

        @self._vmap_batch_and_seat
        def compute_log_probs(observation: Any, choices: Choices, memory: Memories) -> Array:
            return decide(self.policy, weights, observation, recorded=choices, memory=memory).log_probs

        def step(memories: Memories, sample: Sample) -> tuple[Memories, Array]:
            # The critic's loss does not read the log-probabilities, so the warm-up skips the network.
            log_probs = lax.cond(
                is_warming_up,
                lambda: sample.log_probs,
                lambda: compute_log_probs(sample.observation, sample.choices, memories),
            )
            if sample.recurrent_input is None:
                return None, log_probs
            recurrent_input = sample.recurrent_input._replace(memory=memories)
            return advance_memories(self.policy, weights, sample.observation, recurrent_input), log_probs

        memories, log_probs = lax.scan(step, anchor.memories, samples)
        return anchor._replace(memories=memories), log_probs

    # Stage 2: the advantages.

    def _estimate_advantages(self, rollout: _Rollout) -> Float[Array, "time batch seat"]:
        """Return the generalised advantage estimate of each sample in `rollout`."""
        values, results = rollout.samples.value, rollout.results
        next_values = jnp.concatenate([values[1:], rollout.last_value[None]])
        # After an episode's end, the next sample belongs to a new episode.
        next_values = jnp.where(results.ended, results.final_value, next_values)
        return compute_gae(
            results.outcome.reward,
            values,
            next_values,
            results.ended,
            self.settings.discount,
            self.settings.gae_lambda,
        )

    def _compute_targets(
        self, advantages: Float[Array, "time batch seat"], values: Float[Array, "time batch seat"]
    ) -> tuple[Float[Array, "time batch seat"], Float[Array, "time batch seat"]]:
        """Return the actor's advantages and the critic's returns.

        With b = `estimate_baseline(advantages)` and A = `advantages` - b, the actor gets A clipped to
        ±`advantage_limit` * mean(|A|). The returns are `values` + A + b / 4: clipping would bias the critic.
        """
        baseline = self.estimate_baseline(advantages)
        advantages -= baseline
        limit = self.settings.advantage_limit * jnp.abs(advantages).mean()
        return advantages.clip(-limit, limit), values + advantages + _BASELINE_TARGET_WEIGHT * baseline

    def estimate_baseline(self, advantages: Float[Array, "time batch seat"]) -> Float[Array, "..."] | float:
        """Return the part of `advantages` that is independent of the actions. Subclasses may know one."""
        return 0.0

    # The critic's warm-up.

    def is_warming_up(self, state: TrainState) -> Bool[Array, ""] | bool:
        """Return whether the next update from `state` trains only the critic."""
        return self.settings.warm_up > 0 and state.updates < self.count_warm_up_updates(state)

    def count_warm_up_updates(self, state: TrainState) -> Int[Array, ""] | int:
        """Return the number of initial updates that train only the critic. Subclasses may read `state`."""
        return self._count_updates(self.settings.warm_up)

    def _reset_optimizer_after_warm_up(self, state: AnyTrainState) -> AnyTrainState:
        """Reinitialise Adam at the first update after the warm-up.

        Its bias correction counts the steps without actor gradients, which would inflate the actor's first.
        """
        if not self.settings.warm_up:
            return state
        is_first_update = state.updates == self.count_warm_up_updates(state)
        initial_state = self.objective.optimizer.init(state.weights)
        optimizer_state = optax.tree.where(is_first_update, initial_state, state.optimizer_state)
        return state.replace(optimizer_state=optimizer_state)

    # Initialisation and batching.

    def create_state(self, key: Key[Array, ""]) -> TrainState:
        """Return the initial state for `key`. This is `start` without `jit`, for subclasses to extend."""
        key, weights_key, episodes_key = jax.random.split(to_typed_key(key), 3)
        batch_size, stagger = self.settings.environments, self.settings.stagger
        step_limits: Array | int = NO_STEP_LIMIT
        if stagger:
            # Truncating the first episodes after 1 to `stagger` rollouts spreads the batch over the task.
            step_limits = self.settings.rollout * (1 + jnp.arange(batch_size) * stagger // batch_size)
        episodes = self.reset_episodes(
            jax.random.split(episodes_key, batch_size), jnp.broadcast_to(step_limits, batch_size)
        )
        observation = jax.tree.map(lambda leaf: leaf[0, 0], self.env.observe(episodes))
        weights = init_weights(self.policy, observation, weights_key)
        return TrainState(
            weights=weights,
            optimizer_state=self.objective.optimizer.init(weights),
            episodes=episodes,
            key=key,
            updates=jnp.int32(0),
            memories=create_memories(self.policy, self.batch_shape),
            anchor=None,
        )

    def reset_episodes(self, keys: Key[Array, " batch"], step_limits: Int[Array, " batch"]) -> AutoResetState:
        """Return the first episodes, one for each of `keys`, to be truncated after their `step_limits`."""
        return self.env.reset(keys, step_limits)

    def _count_updates(self, step_count: int) -> int:
        """Return the number of updates that cover `step_count` environment steps, rounded up."""
        return -(-step_count // self.steps_per_update)

    def _map_batch_axis(self, function: Callable[[Any, int], Any], state: AnyTrainState) -> AnyTrainState:
        """Apply `function(tree, batch_axis)` to the fields of `state` that have a batch axis."""
        episodes = self.env.map_batch_axis(function, state.episodes)
        memories = function(state.memories, 0)
        anchor = state.anchor
        if anchor is not None:
            anchor = anchor._replace(memories=function(anchor.memories, 0))
        return state.replace(episodes=episodes, memories=memories, anchor=anchor)

    def _vmap_batch_and_seat(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Map `function` over the leading axes `[batch, seat]`, in chunks that bound its memory."""
        max_samples = _INFERENCE_BATCH_FACTOR * (self.settings.at_once or sys.maxsize)
        return map_in_chunks(jax.vmap(function), max_samples // self.unwrapped_env.players)


def compute_gae(
    rewards: Float[Array, "time ..."],
    values: Float[Array, "time ..."],
    next_values: Float[Array, "time ..."],
    ended: Bool[Array, "time ..."],
    discount: float,
    gae_lambda: float,
) -> Float[Array, "time ..."]:
    """Compute truncated generalised advantage estimates (Schulman et al., 2016).

        δ[t] = rewards[t] + discount * next_values[t] - values[t]
        A[t] = δ[t] + discount * gae_lambda * (1 - ended[t]) * A[t + 1], with A = 0 after the last step

    Args:
        rewards: The reward of step t.
        values: The value of the state before step t.
        next_values: The value of the state after step t: 0 after termination, and that of the final
            observation after truncation.
        ended: Whether step t ended its episode. It broadcasts against `rewards`.
        discount: The discount factor per step.
        gae_lambda: The mixing parameter λ: 0 gives one-step errors, and 1 the full discounted return.

    Returns:
        The advantages A, with the shape of `rewards`.
    """

    def accumulate_advantage(next_advantage: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        td_error, has_ended = inputs
        advantage = td_error + jnp.where(has_ended, 0, discount * gae_lambda * next_advantage)
        return advantage, advantage

    td_errors = rewards + discount * next_values - values
    _, advantages = lax.scan(
        accumulate_advantage, jnp.zeros_like(td_errors[0]), (td_errors, ended), reverse=True
    )
    return advantages


def _create_metrics(results: _StepResults, weights: Weights, loss_metrics: LossMetrics) -> PPOMetrics:
    """Combine the rollout's `results` with `loss_metrics`, and check that the new `weights` are finite."""
    common_metrics = dict(loss_metrics)
    task_metrics = {}
    if "drift" in common_metrics:  # only with an anchor
        task_metrics["drift"] = common_metrics.pop("drift")
    return PPOMetrics(
        episodes=results.completed.sum(),
        score=results.outcome.score.mean(where=results.completed),
        reward=results.outcome.reward.mean(),
        finite=is_tree_finite((weights, common_metrics)),
        task=task_metrics,
        **common_metrics,
    )
