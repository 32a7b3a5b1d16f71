"""PPO against a league of opponents: the learner itself, its snapshots, named agents and ghosts."""

from typing import Any, cast

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array
from jaxtyping import Bool, Float, Int, Key

from verdax.agents.agent import Remembering
from verdax.agents.common.explained_variance import ExplainedVariance
from verdax.agents.common.selection import Incumbent
from verdax.agents.kaggriculture.training.opponent_env import SeatOutcome, Sparring
from verdax.agents.kaggriculture.training.snapshots import SnapshotRecord
from verdax.agents.policy import Weights, transfer_weights
from verdax.agents.ppo import PPO, PPOMetrics, ReferencePolicy, RolloutSummary, TrainState
from verdax.envs.common.retracing import RetracingJit
from verdax.envs.kaggriculture.configuration import Configuration
from verdax.envs.kaggriculture.engine.rules import Rules
from verdax.envs.wrappers import AutoReset, AutoResetState

MAX_WARM_UP_FRACTION = 0.25  # of the run, unless `warm_up` is longer


class LeagueState(TrainState):
    """PPO's training state, with the league's opponents and the weights that evaluations have selected."""

    opponents: tuple[Remembering, ...]  # without their rules; stored so that a resumed run has the same ones
    snapshot_weights: Weights | None  # with a leading snapshot axis
    snapshot_record: SnapshotRecord
    explained_variance: ExplainedVariance
    warm_up_extension: Int[Array, ""]  # critic-only updates beyond `warm_up`
    best: Weights  # what the run plays: the incumbent's, or the winner's of an unscheduled evaluation
    incumbent: Incumbent


class LeaguePPO(PPO):
    """PPO with snapshot opponents, a moving anchor and an adaptive warm-up.

    Its environment is `Sparring`, or the two-player game for pure self-play.
    """

    # The names of `Sparring`'s groups, self-play excluded.
    opponent_names: tuple[str, ...] = struct.field(pytree_node=False, default=())
    # The opponent that plays the snapshots, if any.
    snapshot_opponent_index: int | None = struct.field(pytree_node=False, default=None)
    snapshot_capacity: int = struct.field(pytree_node=False, default=2)
    episode_steps: int = struct.field(pytree_node=False, default=Configuration().episode_steps)
    # Whether the anchor follows the last promoted weights.
    anchor_follows_incumbent: bool = struct.field(pytree_node=False, default=False)
    min_explained_variance: float = 0.0  # needed to end the warm-up; 0 for no condition

    @RetracingJit
    def start(self, key: Key[Array, ""], weights: Weights | None = None) -> LeagueState:
        """Return the initial training state for `key`.

        `weights`, which may lack a critic, become the initial weights, the anchor and the incumbent.
        """
        state = self.create_state(key)
        if weights is not None:
            weights = transfer_weights(weights, state.weights)
            state = state.replace(weights=weights, anchor=ReferencePolicy(weights, state.memories))
        snapshot_weights = None
        if self.snapshot_opponent_index is not None:
            snapshot_weights = jax.tree.map(
                lambda leaf: jnp.stack([leaf] * self.snapshot_capacity), state.weights
            )
        return LeagueState(
            **vars(state),
            opponents=_remove_rules(self._env_opponents),
            snapshot_weights=snapshot_weights,
            snapshot_record=SnapshotRecord.create(self.snapshot_capacity),
            explained_variance=ExplainedVariance.create(self.batch_shape),
            warm_up_extension=jnp.int32(0),
            best=state.weights,
            incumbent=Incumbent(state.weights, jnp.bool(weights is not None)),
        )

    @RetracingJit
    def update(self, state: LeagueState) -> tuple[LeagueState, PPOMetrics]:
        """Run one PPO update against the opponents in `state`, then update the league's statistics."""
        key, variance_key, snapshot_key = jax.random.split(state.key, 3)
        if self.anchor_follows_incumbent and state.anchor is not None:
            state = state.replace(anchor=state.anchor._replace(weights=state.incumbent.weights))
        state = self._extend_warm_up(state.replace(key=key))
        is_warming_up = self.is_warming_up(state)

        state, metrics, rollout = self._bind_opponents(state).update_with_summary(state)

        explained_variance = state.explained_variance.add_rollout(
            rollout.first_value,
            rollout.outcome.reward,
            rollout.ended,
            rollout.outcome.terminated,
            self.settings.discount,
            variance_key,
        )
        state = state.replace(explained_variance=explained_variance)
        if self.snapshot_opponent_index is not None:
            state = self._update_snapshots(state, rollout, snapshot_key)
        league_metrics = {
            "explained_variance": explained_variance.r_squared,
            "warming_up": jnp.int32(is_warming_up),
            **self._compute_mean_margins(rollout),
        }
        return state, metrics._replace(task=metrics.task | league_metrics)

    def reset_episodes(self, keys: Key[Array, " batch"], step_limits: Int[Array, " batch"]) -> AutoResetState:
        """Reset with one of `keys` and `step_limits` for all copies of a game, so they restart together."""
        env = self.unwrapped_env
        if isinstance(env, Sparring):
            source_indices = env.get_source_indices(len(keys))
            keys, step_limits = keys[source_indices], step_limits[source_indices]
        return super().reset_episodes(keys, step_limits)

    def estimate_baseline(self, advantages: Float[Array, "time batch seat"]) -> Float[Array, "..."] | float:
        """Return the mean of `advantages` over each game's replicas, or 0 if there are no replicas."""
        env = self.unwrapped_env
        if isinstance(env, Sparring) and env.replicas > 1:
            return env.average_replicas(advantages)
        return 0.0

    def count_warm_up_updates(self, state: Any) -> Int[Array, ""] | int:
        """Return the number of critic-only updates, including the extension in `state`."""
        return super().count_warm_up_updates(state) + state.warm_up_extension

    def _extend_warm_up(self, state: LeagueState) -> LeagueState:
        """Add one update to the warm-up if it is about to end below `min_explained_variance`."""
        is_critic_accurate = state.explained_variance.r_squared >= self.min_explained_variance
        needs_extension = (
            (state.updates == self.count_warm_up_updates(state))
            & (state.updates < MAX_WARM_UP_FRACTION * self.total_updates)
            & (self.min_explained_variance > 0)
            & ~is_critic_accurate
        )
        extension = state.warm_up_extension + needs_extension * (self.settings.warm_up > 0)
        return state.replace(warm_up_extension=extension)

    def _bind_opponents(self, state: LeagueState) -> "LeaguePPO":
        """Return this learner with the opponents and the active snapshot of `state` in its environment."""
        opponents = list(_restore_rules(state.opponents, self._env_opponents))
        if not opponents:
            return self
        index = self.snapshot_opponent_index
        if index is not None:
            weights = jax.tree.map(lambda leaf: leaf[state.snapshot_record.active], state.snapshot_weights)
            opponents[index] = opponents[index].replace(weights=self.policy.cast_weights(weights))
        return self.replace(env=AutoReset(self.unwrapped_env.replace(opponents=tuple(opponents))))

    def _update_snapshots(
        self, state: LeagueState, rollout: RolloutSummary, key: Key[Array, ""]
    ) -> LeagueState:
        """Record the results of `rollout`. At a period's end, store a snapshot and draw the next opponent.

        A period is two game lengths. Only games that end in the second count, since the active snapshot
        played all of their steps.
        """
        updates_per_game = -(-self.episode_steps // self.settings.rollout)
        period_position = (state.updates - 1) % (2 * updates_per_game)
        is_finished = self._get_finished_games(rollout, self.snapshot_opponent_index)
        is_counted = is_finished & (period_position >= updates_per_game)
        record = state.snapshot_record.add_results(_get_margins(rollout), is_counted)

        is_period_end = period_position == 2 * updates_per_game - 1
        next_record, store_index = record.start_period(key)
        store_index = jnp.where(is_period_end, store_index, self.snapshot_capacity)  # out of range: no write
        snapshot_weights = jax.tree.map(
            lambda snapshots, leaf: snapshots.at[store_index].set(leaf, mode="drop"),
            state.snapshot_weights,
            state.weights,
        )
        record = optax.tree.where(is_period_end, next_record, record)
        return state.replace(snapshot_weights=snapshot_weights, snapshot_record=record)

    def _compute_mean_margins(self, rollout: RolloutSummary) -> dict[str, Array]:
        """Return the learner's mean final margin against each opponent; NaN if no such game ended."""
        return {
            f"margin/{name}": _get_margins(rollout).mean(where=self._get_finished_games(rollout, group))
            for group, name in enumerate(self.opponent_names)
        }

    def _get_finished_games(self, rollout: RolloutSummary, group: int | None) -> Bool[Array, "time batch"]:
        """Return the steps of `rollout` at which a game against the opponent `group` terminated."""
        env = self.unwrapped_env
        assert isinstance(env, Sparring)
        return rollout.outcome.terminated & (env.get_groups(self.settings.environments) == group)

    @property
    def _env_opponents(self) -> tuple[Remembering, ...]:
        env = self.unwrapped_env
        return env.opponents if isinstance(env, Sparring) else ()


def _get_margins(rollout: RolloutSummary) -> Int[Array, "time batch"]:
    return cast(SeatOutcome, rollout.outcome).margin


def _remove_rules(opponents: tuple[Remembering, ...]) -> tuple[Remembering, ...]:
    """Return `opponents` with None in place of every `Rules`."""
    return jax.tree.map(lambda node: None if _is_rules(node) else node, opponents, is_leaf=_is_rules)


def _restore_rules(
    stored: tuple[Remembering, ...], with_rules: tuple[Remembering, ...]
) -> tuple[Remembering, ...]:
    """Invert `_remove_rules`: return the opponents `stored` with the `Rules` of those in `with_rules`."""

    def select_node(node: Array | Rules, stored_node: Array | None) -> Array | Rules:
        return node if stored_node is None else stored_node

    return jax.tree.map(select_node, with_rules, stored, is_leaf=_is_rules)


def _is_rules(node: object) -> bool:
    return isinstance(node, Rules)
