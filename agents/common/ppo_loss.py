"""PPO's loss and its minibatch updates, for samples from any source."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array, lax
from jax.tree_util import DictKey
from jaxtyping import Bool, Float, Int, Key

from verdax.agents.common.gradients import compute_mean_gradient, ravel_tree, register_settings_pytree
from verdax.agents.common.minibatches import shuffle_sequences
from verdax.agents.common.recurrent import RecurrentInput, evaluate_choices
from verdax.agents.policy import CRITIC_NAME, Choices, Policy, Weights
from verdax.agents.settings.common import PPOSettings

_MAX_ANCHOR_LOG_RATIO = 4.0  # nats; one very improbable sample must not dominate its minibatch
_FROZEN_KL_WEIGHT = 1.0  # frozen heads share a trunk with trained ones, so they need a penalty of their own

LossMetrics = dict[str, Array]  # scalars by metric name

register_settings_pytree(PPOSettings)


class Sample(NamedTuple):
    """One decision of the behaviour policy, the one that collected the rollout."""

    observation: Any
    choices: Choices
    log_probs: Float[Array, "*sample component"]  # of `choices`
    value: Float[Array, "*sample"]
    recurrent_input: RecurrentInput | None = None  # for a recurrent policy
    anchor_log_probs: Float[Array, "*sample component"] | None = None  # under the reference policy


class _TrainingBatch(NamedTuple):
    samples: Sample
    advantages: Float[Array, " sample"]
    returns: Float[Array, " sample"]  # the critic's targets


class PPOObjective(struct.PyTreeNode):
    """PPO's optimisation phase: `run_epochs` applies Adam to `compute_loss`, one minibatch at a time."""

    policy: Policy = struct.field(pytree_node=False)
    settings: PPOSettings
    frozen_heads: tuple[str, ...] = struct.field(pytree_node=False, default=())  # see `compute_loss`

    @property
    def optimizer(self) -> optax.GradientTransformation:
        """Gradient clipping and Adam on one flat vector. `_apply_updates` applies the learning rate."""
        clip = optax.clip_by_global_norm(self.settings.max_gradient_norm)
        return optax.flatten(optax.chain(clip, optax.scale_by_adam(eps=1e-6)))

    def run_epochs(
        self,
        weights: Weights,
        optimizer_state: optax.OptState,
        samples: Sample,
        advantages: Float[Array, " sample"],
        progress: Float[Array, ""],
        key: Key[Array, ""],
        batch_size: int = 1,
        critic_only: Bool[Array, ""] | bool = False,
        returns: Float[Array, " sample"] | None = None,
    ) -> tuple[Weights, optax.OptState, LossMetrics]:
        """Take `epochs * minibatches` gradient steps, starting from `weights` and `optimizer_state`.

        Args:
            samples: A rollout of shape `[time, batch_size]`, flattened to `[sample]`.
            advantages: Of each sample. They are normalised within each minibatch.
            progress: The completed fraction of the run. The learning rate is scaled by `1 - progress`.
            key: Shuffles the samples for each epoch.
            critic_only: Whether to minimise only the value loss.
            returns: The critic's targets; by default, `samples.value + advantages`.

        Returns:
            The new weights, the new optimizer state, and the means over all steps of `gradient_norm` and of
            the metrics of `compute_loss`.
        """
        settings = self.settings
        if returns is None:
            returns = samples.value + advantages
        batch = _TrainingBatch(samples, advantages, returns)
        learning_rate = settings.learning_rate * (1 - progress)

        def update_minibatch(
            carry: tuple[Weights, optax.OptState], indices: Int[Array, " sample"]
        ) -> tuple[tuple[Weights, optax.OptState], LossMetrics]:
            weights, optimizer_state = carry
            gradients, metrics = self._compute_gradients(weights, batch, indices, critic_only)
            updates, optimizer_state = self.optimizer.update(gradients, optimizer_state)
            metrics["gradient_norm"] = jnp.linalg.norm(ravel_tree(gradients))
            return (self._apply_updates(weights, updates, learning_rate), optimizer_state), metrics

        def shuffle_epoch(epoch_key: Key[Array, ""]) -> Int[Array, "sequence step"]:
            return shuffle_sequences(epoch_key, len(advantages), batch_size, settings.sequence)

        epoch_indices = jax.vmap(shuffle_epoch)(jax.random.split(key, settings.epochs))
        minibatch_indices = epoch_indices.reshape(settings.epochs * settings.minibatches, -1)
        (weights, optimizer_state), metrics = lax.scan(
            update_minibatch, (weights, optimizer_state), minibatch_indices
        )
        return weights, optimizer_state, jax.tree.map(jnp.mean, metrics)

    def compute_loss(
        self,
        weights: Weights,
        samples: Sample,
        advantages: Float[Array, " sample"],
        returns: Float[Array, " sample"],
    ) -> tuple[Float[Array, ""], LossMetrics]:
        """Compute PPO's loss for `weights` on `samples`, with normalised `advantages` A and `returns` R.

        With π the policy, V the critic, ε = `clip` and r[c] = π(choice[c]) / π_behaviour(choice[c]) for each
        action component c, the terms are means over the samples of:

            policy_loss = -Σ_c min(r[c] * A, clip(r[c], 1 - ε, 1 + ε) * A)
            value_loss  = (V - R)² / 2
            entropy     = Σ_c H(π[c])
            drift       = Σ_c KL(π[c], π_anchor[c]), if the samples have `anchor_log_probs`

            loss = policy_loss + value_weight * value_loss - entropy_weight * entropy + anchor_weight * drift

        The components of `frozen_heads` have A = 0, and their KL from the anchor is added once more.

        Returns:
            The loss, and its terms by name. `divergence`, the KL from the behaviour policy, is only reported.
        """
        settings = self.settings
        decision = evaluate_choices(
            self.policy,
            weights,
            samples.observation,
            samples.choices,
            samples.recurrent_input,
            settings.sequence,
        )
        # Each component has its own ratio, since their product would leave the clip range immediately.
        log_ratios = decision.log_probs - samples.log_probs
        ratios = jnp.exp(log_ratios)
        is_frozen = decision.get_component_mask(self.frozen_heads)
        component_advantages = advantages[:, None] * ~is_frozen
        unclipped_objective = ratios * component_advantages
        clipped_objective = ratios.clip(1 - settings.clip, 1 + settings.clip) * component_advantages

        policy_loss = -jnp.minimum(unclipped_objective, clipped_objective).sum(axis=1).mean()
        value_loss = optax.l2_loss(decision.value, returns).mean()
        entropy = decision.entropies.sum(axis=1).mean()
        metrics = {
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "entropy": entropy,
            "divergence": _estimate_kl(log_ratios),
        }
        actor_loss = policy_loss - settings.entropy_weight * entropy
        if samples.anchor_log_probs is not None:
            anchor_log_ratios = samples.anchor_log_probs - decision.log_probs
            anchor_log_ratios = anchor_log_ratios.clip(max=_MAX_ANCHOR_LOG_RATIO)
            metrics["drift"] = _estimate_kl(anchor_log_ratios)
            anchor_penalty = settings.anchor_weight * metrics["drift"]
            frozen_penalty = _FROZEN_KL_WEIGHT * _estimate_kl(anchor_log_ratios * is_frozen)
            actor_loss += anchor_penalty + frozen_penalty
        return actor_loss + settings.value_weight * value_loss, metrics

    def _compute_gradients(
        self,
        weights: Weights,
        batch: _TrainingBatch,
        minibatch_indices: Int[Array, " sample"],
        critic_only: Bool[Array, ""] | bool,
    ) -> tuple[Weights, LossMetrics]:
        """Return the gradient of the loss on the `minibatch_indices` of `batch`, and the loss's metrics."""
        settings = self.settings
        # Computed on the whole minibatch, so that splitting it into microbatches changes only rounding.
        advantage_mean = batch.advantages[minibatch_indices].mean()
        advantage_std = batch.advantages[minibatch_indices].std() + 1e-8

        def compute_full_loss(weights: Weights, indices: Int[Array, " sample"]) -> tuple[Array, LossMetrics]:
            samples, advantages, returns = jax.tree.map(lambda leaf: leaf[indices], batch)
            return self.compute_loss(weights, samples, (advantages - advantage_mean) / advantage_std, returns)

        def compute_critic_loss(
            weights: Weights, indices: Int[Array, " sample"]
        ) -> tuple[Array, LossMetrics]:
            # No output depends on the heads, so XLA removes them, and the trunk unless the critic reads it.
            _, metrics = compute_full_loss(weights, indices)
            value_loss = metrics["value_loss"]
            loss = settings.value_weight * value_loss
            return loss, optax.tree.zeros_like(metrics) | {"value_loss": value_loss}

        def differentiate_loss(loss_function: Any) -> tuple[Weights, LossMetrics]:
            return compute_mean_gradient(
                loss_function, weights, minibatch_indices, settings.sequence, settings.at_once
            )

        if critic_only is False:  # known at trace time, so only one branch is compiled
            return differentiate_loss(compute_full_loss)
        return lax.cond(
            critic_only,
            functools.partial(differentiate_loss, compute_critic_loss),
            functools.partial(differentiate_loss, compute_full_loss),
        )

    def _apply_updates(self, weights: Weights, updates: Weights, learning_rate: Float[Array, ""]) -> Weights:
        """Return `weights - learning_rate * updates`. The critic's rate is multiplied by `critic_boost`."""

        def update_leaf(path: tuple[Any, ...], weight: Array, update: Array) -> Array:
            scale = self.settings.critic_boost if DictKey(CRITIC_NAME) in path else 1
            return weight - learning_rate * scale * update

        return jax.tree.map_with_path(update_leaf, weights, updates)


def _estimate_kl(log_ratios: Float[Array, "sample component"]) -> Float[Array, ""]:
    """Estimate Σ_c KL(p[c], q[c]) from `log_ratios`, x = log(q / p) at samples from p.

    This is Schulman's non-negative estimator, the mean of exp(x) - 1 - x.
    """
    return (jnp.expm1(log_ratios) - log_ratios).sum(axis=1).mean()
