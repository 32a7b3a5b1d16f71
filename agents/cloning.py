"""Behaviour cloning for any environment and policy, with DAgger (Ross et al., 2011) for a live teacher.

`Cloner.update` is one update, in three stages:

1. `_collect_rollout` steps the episodes, and labels each observation with the teacher's choices.
2. `_run_epoch` takes gradient steps on the negative log-likelihood of those choices.
3. `_count_correct_choices` measures accuracy on the held-out episodes.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array, lax
from jaxtyping import Bool, Float, Int, Key

from verdax.agents.common.gradients import (
    compute_mean_gradient,
    is_tree_finite,
    ravel_tree,
    register_settings_pytree,
)
from verdax.agents.common.minibatches import resolve_learner_settings, shuffle_sequences
from verdax.agents.common.recurrent import (
    Memories,
    RecurrentInput,
    advance_memories,
    create_memories,
    evaluate_choices,
)
from verdax.agents.common.selection import Incumbent
from verdax.agents.common.teachers import Teacher
from verdax.agents.policy import (
    KERNEL_NAME,
    Choices,
    HeadOutput,
    Policy,
    Weights,
    decide,
    init_weights,
    transfer_weights,
)
from verdax.agents.settings.common import CloningSettings
from verdax.envs.common.devices import gather_shards, share
from verdax.envs.common.keys import to_typed_key
from verdax.envs.common.retracing import RetracingJit
from verdax.envs.contract import Environment
from verdax.envs.wrappers import AutoReset, AutoResetState

ACCURACY_TOLERANCE = 0.1  # a continuous choice within this distance of the teacher's is correct
_ACCURACY_DECAY = 0.9  # of the accuracy counts, per update
_WARM_UP_FRACTION = 0.01  # of the run, over which the learning rate rises
_MIN_MUON_DIMENSION, _MIN_MUON_SIZE = 32, 2048  # smaller kernels are trained by Adam

# By head name, for each stage of an episode: the number of correct components, and of active ones.
AccuracyCounts = dict[str, Float[Array, "2 stage"]]

register_settings_pytree(CloningSettings)


class ActorState(NamedTuple):
    """The episodes in progress. The first `held_out` of them are never trained on."""

    episodes: AutoResetState
    memories: Memories  # the student's
    teacher_memories: Any
    episode_steps: Int[Array, " batch"]  # since each episode's start


class Demonstrations(NamedTuple):
    """Observations labelled with the teacher's choices."""

    observation: Any
    choices: Choices
    recurrent_input: RecurrentInput
    episode_step: Int[Array, "*batch"]


class CloneState(struct.PyTreeNode):
    """Everything that the next update depends on, and the weights that evaluations have selected."""

    weights: Weights  # a moving average of `online_weights`
    online_weights: Weights  # those that the optimizer updates
    optimizer_state: optax.OptState
    actor_state: ActorState
    accuracy_counts: AccuracyCounts  # decayed over recent updates
    key: Key[Array, ""]
    updates: Int[Array, ""]  # the number completed
    best: Weights  # those that the run directory plays
    incumbent: Incumbent


class CloneMetrics(NamedTuple):
    """The metrics of one update."""

    loss: Float[Array, ""]  # nats per step
    gradient_norm: Float[Array, ""]
    finite: Bool[Array, ""]  # whether the weights and the loss are finite
    task: dict[str, Array]  # accuracies on the held-out episodes; NaN where there is no value


class Cloner(struct.PyTreeNode):
    """A learner that trains a student policy on a teacher's choices. Build one with `create`."""

    env: AutoReset
    teacher: Teacher
    policy: Policy = struct.field(pytree_node=False)
    settings: CloningSettings
    stages: tuple[tuple[str, int], ...] = struct.field(pytree_node=False)

    @classmethod
    def create(
        cls,
        env: Environment,
        teacher: Teacher,
        policy: Policy,
        settings: CloningSettings,
        stages: tuple[tuple[str, int], ...] = (("all", 0),),
    ) -> "Cloner":
        """Return a learner that trains `policy` to imitate `teacher` in the one-player environment `env`.

        Accuracy is reported for each of `stages`, the parts of an episode given as `(name, first_step)`.
        Raises `VerdaxError` if `settings` are invalid.
        """
        settings = resolve_learner_settings(settings, policy)
        return cls(AutoReset(env), teacher, policy, settings, stages)

    @property
    def steps_per_update(self) -> int:
        """The number of environment steps that one update trains on."""
        return self.settings.environments * self.settings.rollout

    @property
    def optimizer(self) -> optax.GradientTransformation:
        """Muon (Jordan et al., 2024) for the large dense kernels and Adam for the rest, with step size 1."""
        muon = optax.contrib.muon(1.0, weight_decay=self.settings.weight_decay, consistent_rms=0.2)
        adam = optax.flatten(optax.adam(1.0, b2=0.99, nesterov=True))
        label_weights = functools.partial(jax.tree.map_with_path, _get_optimizer_label)
        return optax.chain(
            optax.flatten(optax.clip_by_global_norm(self.settings.max_gradient_norm)),
            optax.partition({"dense": muon, "other": adam}, label_weights),
        )

    @RetracingJit
    def start(self, key: Key[Array, ""], weights: Weights | None = None) -> CloneState:
        """Return the initial training state for `key`, starting from `weights` if they are given."""
        key, weights_key, episodes_key = jax.random.split(to_typed_key(key), 3)
        settings = self.settings
        batch_size = settings.held_out + settings.environments
        # Truncating the first episodes spreads both the held-out and the training ones over the task.
        group_sizes = settings.held_out, settings.environments
        extra_rollouts = jnp.concatenate(
            [jnp.arange(size) * settings.stagger // size for size in group_sizes]
        )
        episodes = self.env.reset(
            jax.random.split(episodes_key, batch_size), settings.rollout * (1 + extra_rollouts)
        )
        observations = _remove_player_axis(self.env.observe(episodes))
        observation = jax.tree.map(lambda leaf: leaf[0], observations)
        random_weights = init_weights(self.policy, observation, weights_key)
        weights = random_weights if weights is None else transfer_weights(weights, random_weights)
        memories = create_memories(self.policy, (batch_size,))
        head_names = decide(self.policy, weights, observation).heads.keys()
        return CloneState(
            weights=weights,
            online_weights=weights,
            optimizer_state=self.optimizer.init(weights),
            actor_state=ActorState(
                episodes=episodes,
                memories=memories,
                teacher_memories=self.teacher.create_memory(observations),
                episode_steps=jnp.zeros(batch_size, jnp.int32),
            ),
            accuracy_counts={name: jnp.zeros((2, len(self.stages))) for name in head_names},
            key=key,
            updates=jnp.int32(0),
            best=weights,
            incumbent=Incumbent(weights, jnp.bool(False)),
        )

    @RetracingJit
    def update(self, state: CloneState) -> tuple[CloneState, CloneMetrics]:
        """Run one update from `state`, and return the next state and the update's metrics."""
        next_key, rollout_key, shuffle_key = jax.random.split(state.key, 3)
        progress = state.updates * (self.steps_per_update / self.settings.steps)
        held_out_count = self.settings.held_out

        # 1. Collect a rollout.
        actor_state, rollout = self._collect_rollout(state, progress, rollout_key)

        # 2. Train on all but its held-out episodes.
        training_samples = _flatten_episodes(rollout, slice(held_out_count, None))
        state, loss, gradient_norm = self._run_epoch(state, training_samples, progress, shuffle_key)

        # 3. Measure accuracy on those.
        accuracy_counts = state.accuracy_counts
        if held_out_count:
            held_out_samples = _flatten_episodes(rollout, slice(held_out_count))
            new_counts = self._count_correct_choices(state.weights, held_out_samples)
            accuracy_counts = optax.tree.add_scale(new_counts, _ACCURACY_DECAY, accuracy_counts)

        metrics = CloneMetrics(
            loss=loss,
            gradient_norm=gradient_norm,
            finite=is_tree_finite((state.online_weights, loss)),
            task=self._compute_accuracies(accuracy_counts),
        )
        state = state.replace(
            actor_state=actor_state, accuracy_counts=accuracy_counts, key=next_key, updates=state.updates + 1
        )
        return state, metrics

    def check(self, state: CloneState) -> None:
        """Raise `VerdaxError` if an episode in `state` has a fault. Call this outside `jit`."""
        self.env.env.check(state.actor_state.episodes.state)

    def _collect_rollout(
        self, state: CloneState, progress: Float[Array, ""], key: Key[Array, ""]
    ) -> tuple[ActorState, Demonstrations]:
        """Return the actor state after `rollout` more steps, and their demonstrations, `[time, batch]`.

        Each device steps one shard of the batch, and then all devices gather the whole rollout.
        """
        settings = self.settings
        batch_size = len(state.actor_state.episode_steps)
        student_probability = settings.dagger * jnp.minimum(2 * progress, 1)
        step = functools.partial(self._step_episodes, state, student_probability)

        @jax.jit  # so that `eval_shape` and the loop share one trace
        def run_rollout(index: Int[Array, ""], actor_state: ActorState) -> tuple[ActorState, Demonstrations]:
            step_keys = jax.random.split(jax.random.fold_in(key, index), settings.rollout)
            observation = _remove_player_axis(self.env.observe(actor_state.episodes))
            (actor_state, _), rollout = lax.scan(step, (actor_state, observation), step_keys)
            return actor_state, rollout

        def replace_rollout(
            index: Int[Array, ""], carry: tuple[ActorState, Demonstrations]
        ) -> tuple[ActorState, Demonstrations]:
            actor_state, _ = carry
            return run_rollout(index, actor_state)

        # The first update discards `stagger` rollouts, after which the episodes cover every stage.
        first_index = jnp.int32(0)
        rollout_count = jnp.where(state.updates == 0, 1 + settings.stagger, 1)
        actor_state = self._map_batch_axis(share, state.actor_state)
        _, rollout_shapes = run_rollout.eval_shape(first_index, actor_state)
        actor_state, rollout = lax.fori_loop(
            first_index, rollout_count, replace_rollout, (actor_state, optax.tree.zeros_like(rollout_shapes))
        )
        actor_state = self._map_batch_axis(
            lambda tree, axis: gather_shards(tree, batch_size, axis), actor_state
        )
        return actor_state, gather_shards(rollout, batch_size, axis=1)

    def _step_episodes(
        self,
        state: CloneState,
        student_probability: Float[Array, ""],
        carry: tuple[ActorState, Any],
        key: Key[Array, ""],
    ) -> tuple[tuple[ActorState, Any], Demonstrations]:
        """Step this device's episodes once. `carry` is their actor state and their observations.

        The teacher acts, or with a live teacher and `student_probability` the student does.
        """
        actor_state, observation = carry
        policy, complete_action = self.policy, self.env.env.complete_action
        keys = jax.random.split(key, 1 + len(state.actor_state.episode_steps))
        teacher_memories, targets, teacher_action = self.teacher.compute_targets(
            actor_state.teacher_memories, actor_state.episodes.state, observation, share(keys[1:])
        )
        action = teacher_action = complete_action(teacher_action)
        if self.teacher.is_live:
            run_student = jax.vmap(functools.partial(decide, policy, state.weights))
            # One draw for the whole batch, so that the network runs only when the student acts.
            action = lax.cond(
                jax.random.bernoulli(keys[0], student_probability),
                lambda: complete_action(run_student(observation, memory=actor_state.memories).action),
                lambda: teacher_action,
            )

        episodes, transition = self.env.step(actor_state.episodes, _add_player_axis(action))
        next_observation = _remove_player_axis(transition.observation)
        ended = transition.outcome.terminated | transition.outcome.truncated
        recurrent_input = RecurrentInput(actor_state.memories, action, ended)
        next_actor_state = ActorState(
            episodes=episodes,
            memories=advance_memories(policy, state.online_weights, observation, recurrent_input),
            teacher_memories=self.teacher.reset_memory(teacher_memories, ended, next_observation),
            episode_steps=jnp.where(ended, 0, actor_state.episode_steps + 1),
        )
        choices = jax.vmap(policy.imitate)(observation, targets)
        demonstrations = Demonstrations(observation, choices, recurrent_input, actor_state.episode_steps)
        return (next_actor_state, next_observation), demonstrations

    def _map_batch_axis(self, function: Callable[[Any, int], Any], actor_state: ActorState) -> ActorState:
        """Apply `function(tree, batch_axis)` to every field of `actor_state`."""
        return ActorState(
            episodes=self.env.map_batch_axis(function, actor_state.episodes),
            memories=function(actor_state.memories, 0),
            teacher_memories=function(actor_state.teacher_memories, 0),
            episode_steps=function(actor_state.episode_steps, 0),
        )

    def _run_epoch(
        self, state: CloneState, samples: Demonstrations, progress: Float[Array, ""], key: Key[Array, ""]
    ) -> tuple[CloneState, Float[Array, ""], Float[Array, ""]]:
        """Take one gradient step on each minibatch of `samples`, a flattened `[time, environments]` rollout.

        The loss is the mean of -Σ_c log π(choice[c]) over the action components c.

        Returns:
            `state` with the new weights and optimizer state, the mean loss and the mean gradient norm.
        """
        settings = self.settings
        learning_rate = settings.learning_rate * jnp.minimum(1 - progress, 0.3 + progress / _WARM_UP_FRACTION)

        def compute_loss(weights: Weights, indices: Int[Array, " sample"]) -> tuple[Array, Array]:
            observation, choices, recurrent_input, _ = jax.tree.map(lambda leaf: leaf[indices], samples)
            decision = evaluate_choices(
                self.policy, weights, observation, choices, recurrent_input, settings.sequence
            )
            loss = -decision.log_probs.sum(axis=1).mean()
            return loss, loss

        def update_minibatch(state: CloneState, indices: Int[Array, " sample"]) -> tuple[CloneState, Any]:
            weights = state.online_weights
            gradients, loss = compute_mean_gradient(
                compute_loss, weights, indices, settings.sequence, settings.at_once
            )
            updates, optimizer_state = self.optimizer.update(gradients, state.optimizer_state, weights)
            weights = optax.tree.add_scale(weights, learning_rate, updates)
            gradient_norm = jnp.linalg.norm(ravel_tree(gradients))
            state = state.replace(online_weights=weights, optimizer_state=optimizer_state)
            return state, (loss, gradient_norm)

        indices = shuffle_sequences(key, len(samples.episode_step), settings.environments, settings.sequence)
        minibatch_indices = indices.reshape(settings.minibatches, -1)
        state, (losses, gradient_norms) = lax.scan(update_minibatch, state, minibatch_indices)
        # Averaging has the effect of a lower learning rate, at whichever step the run is stopped. The step
        # size starts at 1, so the initial weights do not bias the average.
        averaging_step_size = jnp.maximum(10 / (10 + state.updates), 0.02)
        average_weights = optax.incremental_update(state.online_weights, state.weights, averaging_step_size)
        return state.replace(weights=average_weights), losses.mean(), gradient_norms.mean()

    def _count_correct_choices(self, weights: Weights, samples: Demonstrations) -> AccuracyCounts:
        """Count the components of `samples` in which the student's mode is the teacher's choice."""
        run_student = jax.vmap(functools.partial(decide, self.policy, weights))
        decision = run_student(
            samples.observation, recorded=samples.choices, memory=samples.recurrent_input.memory
        )
        first_steps = [first_step for _, first_step in self.stages]
        stage_indices = (samples.episode_step[:, None] >= jnp.array(first_steps)).sum(axis=1) - 1

        def count_by_stage(head: HeadOutput) -> Float[Array, "2 stage"]:
            is_correct = head.is_active & (jnp.abs(head.mode - head.choice) <= ACCURACY_TOLERANCE)
            flags = jnp.stack([is_correct, head.is_active])
            sample_counts = flags.reshape(2, len(stage_indices), -1).sum(axis=2)
            return sample_counts @ jax.nn.one_hot(stage_indices, len(self.stages))

        return {name: count_by_stage(head) for name, head in decision.heads.items()}

    def _compute_accuracies(self, accuracy_counts: AccuracyCounts) -> dict[str, Array]:
        """Return the metrics `accuracy/HEAD` and `accuracy/HEAD/STAGE`."""
        accuracies = {}
        for head_name, (correct_counts, active_counts) in accuracy_counts.items():
            accuracies[f"accuracy/{head_name}"] = correct_counts.sum() / active_counts.sum()
            for (stage_name, _), accuracy in zip(self.stages, correct_counts / active_counts, strict=True):
                accuracies[f"accuracy/{head_name}/{stage_name}"] = accuracy
        return accuracies


def _flatten_episodes(rollout: Demonstrations, episodes: slice) -> Demonstrations:
    """Select `episodes` from the batch axis of `rollout`, and flatten `[time, batch]` to `[sample]`."""
    return jax.tree.map(lambda leaf: lax.collapse(leaf[:, episodes], 0, 2), rollout)


def _add_player_axis(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[:, None], tree)


def _remove_player_axis(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[:, 0], tree)


def _get_optimizer_label(path: tuple[Any, ...], weight: Array) -> str:
    """Return "dense" for a kernel that is large enough for Muon, and "other" for any other `weight`."""
    is_kernel = path[-1].key.endswith(KERNEL_NAME)
    if is_kernel and min(weight.shape) >= _MIN_MUON_DIMENSION and weight.size >= _MIN_MUON_SIZE:
        return "dense"
    return "other"
