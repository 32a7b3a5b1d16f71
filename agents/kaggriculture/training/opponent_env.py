"""The farm as a one-player environment, which plays the opponent's seat itself."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jaxtyping import Bool, Float, Int, Key

from verdax.agents.agent import Remembering
from verdax.agents.kaggriculture.ghosts import Ghosts, trim_units
from verdax.agents.kaggriculture.network.privileged_game import PrivilegedGame
from verdax.envs.common.devices import gather_shards, get_shard_count, own_numbers
from verdax.envs.common.keys import to_typed_key
from verdax.envs.common.trees import index_tree
from verdax.envs.contract import Environment, Outcome
from verdax.envs.kaggriculture.catalog import MAX_SHOPS, PLAYER_COUNT, SHOPS
from verdax.envs.kaggriculture.engine.rules import Rules
from verdax.envs.kaggriculture.env import Kaggriculture, get_win_reward, restart_full_batch
from verdax.envs.kaggriculture.observation import Observation, observe_seat_batch
from verdax.envs.kaggriculture.replays.credit import collect_debt, lend_money
from verdax.envs.kaggriculture.replays.recordings import pad_unit_rows
from verdax.envs.kaggriculture.state import UNPINNED, Action, Commands, State


class SingleSeatState(struct.PyTreeNode):
    """A batch of games and the learner's seat in each. All arrays, also a subclass's, are batch-last."""

    game: State
    seat: Int[Array, " batch"]


class SingleSeatEnv(Environment):
    """The base of environments that expose one seat of each game in a flat batch."""

    batch_axis = -1

    game: Kaggriculture

    @property
    def players(self) -> int:
        return 1

    def observe(self, state: SingleSeatState) -> Observation:
        observation = observe_seat_batch(self.game.rules, state.game, state.seat)
        return jax.tree.map(lambda leaf: leaf[:, None], observation)

    def complete_action(self, action: Commands) -> Commands:
        return self.game.complete_action(action)

    def step_game(self, game: State, action: Action, seat: Int[Array, " batch"]) -> tuple[State, Outcome]:
        """Step `game` with both players' `action`, and return the next state and the outcome of `seat`."""
        game, outcome = self.game.step_batch_last(game, action)
        is_learner = seat[:, None] == jnp.arange(PLAYER_COUNT)
        return game, outcome.replace(
            reward=outcome.reward.sum(axis=1, where=is_learner, keepdims=True),
            score=outcome.score.sum(axis=1, where=is_learner, keepdims=True),
        )

    def restart(
        self, ended: Bool[Array, " batch"], key: Key[Array, " batch"], state: Any, observation: Observation
    ) -> tuple[Any, Observation]:
        # A game with a fault is kept, so that `check` can report it.
        return restart_full_batch(self, ended & ~state.game.fault.any(axis=0), key, state, observation)

    def check(self, state: Any) -> None:
        self.game.check(state.game)


class GhostBuffer(struct.PyTreeNode):
    """Recorded opponents on the device, each with the pinned random draws of its game."""

    commands: Int[Array, "ghost step row"]
    seats: Int[Array, " ghost"]
    shops: Int[Array, "ghost shop"]
    weeds: Int[Array, "ghost day tile player"]

    @classmethod
    def from_ghosts(cls, ghost_seats: Sequence[tuple[Ghosts, int]], rules: Rules) -> "GhostBuffer":
        """Stack one ghost for each `(ghosts, seat)` in `ghost_seats`, with the unit rows of `rules`."""

        def stack_arrays(arrays: list[Any]) -> Array:
            return jnp.asarray(np.stack(arrays))

        commands = [trim_units(ghosts.commands[:, seat], rules) for ghosts, seat in ghost_seats]
        return cls(
            commands=stack_arrays([pad_unit_rows(rows, rules) for rows in commands]),
            seats=stack_arrays([np.int32(seat) for _, seat in ghost_seats]),
            shops=stack_arrays([ghosts.luck.shops for ghosts, _ in ghost_seats]),
            weeds=stack_arrays([ghosts.luck.weeds for ghosts, _ in ghost_seats]),
        )


class SparringState(SingleSeatState):
    """The games of `Sparring`, with the state of their opponents."""

    key: Key[Array, " batch"]  # for the opponents' random choices
    memories: tuple[Any, ...]  # of each opponent; valid only at the batch indices of its group
    ghost_index: Int[Array, " batch"]  # into the `GhostBuffer`
    debt: Int[Array, "player batch"]  # dollars lent to a ghost


class SeatOutcome(Outcome):
    """The learner's outcome, with its margin."""

    margin: Int[Array, " batch"]  # the learner's money minus the opponent's, net of debt


class Sparring(SingleSeatEnv):
    """Games against agents, ghosts and the learner itself.

    Runs of adjacent batch indices are assigned round-robin to *groups*: each of `opponents`, then the ghosts,
    then self-play. The learner's seat is drawn for each game. A self-play game takes two adjacent indices,
    one for each seat, and the `replicas` copies of a game share its seed, town and opponent. Indices that
    hold the same game must be reset with the same key; see `get_source_indices`.
    """

    opponents: tuple[Remembering, ...]
    ghost_buffer: GhostBuffer | None = None
    self_play: bool = struct.field(pytree_node=False, default=False)
    replicas: int = struct.field(pytree_node=False, default=1)

    def reset(self, key: Key[Array, " batch"]) -> SparringState:
        return self._create_state(self.game.reset, key)

    def reset_after(self, state: SparringState, key: Key[Array, " batch"]) -> SparringState:
        return self._create_state(lambda game_key: self.game.reset_after(state.game, game_key), key)

    def observe(self, state: SingleSeatState) -> Observation:
        observation = super().observe(state)
        if not isinstance(self.game, PrivilegedGame):
            return observation
        indices = own_numbers(len(state.seat))
        opponent_index = jnp.where(self._is_self_play(indices), 0, 1 + self._assign_groups(indices))
        return self.game.add_hidden_state(
            observation, state.game, state.seat[:, None], opponent_index[:, None]
        )

    def step(self, state: SparringState, action: Commands) -> tuple[SparringState, Outcome]:
        """Step the games in `state` with the learner's `action` and the opponents' commands."""
        rules, batch_size = self.game.rules, len(state.seat)
        memories, opponent_rows = self._run_opponents(state)
        learner_rows = self.game.concatenate_commands(action)[:, 0]
        if self.self_play:
            indices = own_numbers(batch_size)
            # The game's other seat, at the adjacent index, may be on another device.
            all_rows = gather_shards(learner_rows, batch_size * get_shard_count())
            is_self_play = self._is_self_play(indices)[:, None]
            opponent_rows = jnp.where(is_self_play, all_rows[indices ^ 1], opponent_rows)
        is_learner = jnp.arange(PLAYER_COUNT)[:, None] == state.seat
        rows = rules.schedule.materialize_result(
            lambda: jnp.where(is_learner, learner_rows.T[:, None], opponent_rows.T[:, None])
        )
        joint_action = Action.from_rows(rows, rules.max_units)

        if self.ghost_buffer is None:
            game, outcome = self.step_game(state.game, joint_action, state.seat)
            debt = state.debt
        else:
            has_ghost = self._get_ghost_mask(batch_size)
            recorded_weeds = jnp.moveaxis(self.ghost_buffer.weeds[state.ghost_index, state.game.day], 0, -1)
            joint_action = joint_action.replace(weeds=jnp.where(has_ghost, recorded_weeds, UNPINNED))
            game = lend_money(state.game, has_ghost & ~is_learner)
            game, outcome = self.step_game(game, joint_action, state.seat)
            game, debt = collect_debt(game, has_ghost & ~is_learner, state.debt)

        margin = (jnp.where(is_learner, 1, -1) * (game.money - debt)).sum(axis=0)
        if self.game.reward == "win":  # the game's own reward counts a ghost's loan as money
            outcome = outcome.replace(reward=get_win_reward(rules, state.game, game, margin)[:, None])
        next_state = state.replace(game=game, memories=memories, debt=debt)
        return next_state, SeatOutcome(**vars(outcome), margin=margin)

    def get_groups(self, batch_size: int) -> Int[Array, " batch"]:
        """Return the group of each index of an unsharded batch of `batch_size`."""
        return self._assign_groups(jnp.arange(batch_size))

    def get_source_indices(self, batch_size: int) -> Int[Array, " batch"]:
        """Return, for each index of an unsharded batch of `batch_size`, the first with the same game."""
        indices = jnp.arange(batch_size)
        assignment_starts = indices - indices % self._assignment_size
        return assignment_starts + indices % self._replica_stride * ~self._is_self_play(indices)

    def average_replicas(self, values: Float[Array, "time batch 1"]) -> Float[Array, "time batch 1"]:
        """Replace each of the unsharded `values` with the mean over the replicas of its game and seat."""
        by_replica = values.reshape(len(values), -1, self.replicas, self._replica_stride)
        return by_replica.mean(axis=2, keepdims=True).repeat(self.replicas, axis=2).reshape(values.shape)

    def _create_state(self, reset_game: Callable[[Array], State], key: Key[Array, " batch"]) -> SparringState:
        """Start games by `reset_game`, and draw each one's seat and ghost from `key`."""
        key = to_typed_key(key)
        game_key, seat_key, ghost_key, opponent_key = jax.vmap(lambda key: jax.random.split(key, 4))(key).T
        game = reset_game(game_key)
        seat = jax.vmap(jax.random.bernoulli)(seat_key).astype(jnp.int32)
        indices = own_numbers(len(key))
        seat = jnp.where(self._is_self_play(indices), indices % PLAYER_COUNT, seat)
        ghost_index = jnp.zeros_like(seat)
        if self.replicas > 1:  # the official draw of shops depends on play, so replicas pin theirs
            game = game.replace(shops=jax.vmap(_draw_shops, out_axes=-1)(ghost_key))
        if self.ghost_buffer is not None:
            ghost_count = len(self.ghost_buffer.seats)
            ghost_index = jax.vmap(lambda key: jax.random.randint(key, (), 0, ghost_count))(ghost_key)
            has_ghost = self._get_ghost_mask(len(key))
            seat = jnp.where(has_ghost, 1 - self.ghost_buffer.seats[ghost_index], seat)
            game = game.replace(
                shops=jnp.where(has_ghost, self.ghost_buffer.shops[ghost_index].T, game.shops)
            )
        memories = tuple(
            jax.vmap(opponent.begin, out_axes=-1)(observe_seat_batch(self.game.rules, game, 1 - seat))
            for opponent in self.opponents
        )
        return SparringState(game, seat, opponent_key, memories, ghost_index, debt=jnp.zeros_like(game.money))

    def _run_opponents(self, state: SparringState) -> tuple[tuple[Any, ...], Int[Array, "batch row"]]:
        """Return the opponents' next memories, and the commands of each game's agent or ghost."""
        rules, batch_size = self.game.rules, len(state.seat)
        observations = observe_seat_batch(rules, state.game, 1 - state.seat)
        keys = jax.vmap(jax.random.fold_in)(state.key, state.game.step)
        rows = jnp.zeros((batch_size, rules.max_units + rules.max_orders), jnp.int32)
        if self.ghost_buffer is not None:
            rows = self.ghost_buffer.commands[state.ghost_index, state.game.step]
        next_memories = []
        for group, (opponent, memory) in enumerate(zip(self.opponents, state.memories, strict=True)):
            indices = self._get_group_indices(group, batch_size)
            act = jax.vmap(opponent.act, in_axes=(-1, 0, 0), out_axes=(-1, 0))
            group_memory, commands = act(
                index_tree(memory, (..., indices)), index_tree(observations, indices), keys[indices]
            )
            rows = rows.at[indices].set(self.game.concatenate_commands(commands))
            next_memories.append(_set_last_axis(memory, indices, group_memory))
        return tuple(next_memories), rows

    def _get_group_indices(self, group: int, shard_size: int) -> Int[Array, " index"]:
        """Return the indices of `group` within this device's shard of `shard_size` games.

        The last ones may be out of range. A gather clamps those, and a scatter drops them.
        """
        period = self._assignment_size * self._group_count
        first_assignment = group * self._assignment_size + jnp.arange(self._assignment_size)
        first_indices = (first_assignment - own_numbers(shard_size)[0]) % period
        return (jnp.arange(0, shard_size, period)[:, None] + first_indices).ravel()

    def _get_ghost_mask(self, shard_size: int) -> Bool[Array, " batch"]:
        return self._assign_groups(own_numbers(shard_size)) == len(self.opponents)

    def _is_self_play(self, indices: Int[Array, " batch"]) -> Bool[Array, " batch"]:
        return self.self_play & (self._assign_groups(indices) == self._group_count - 1)

    def _assign_groups(self, indices: Int[Array, " batch"]) -> Int[Array, " batch"]:
        """Return the group of each of `indices` into the unsharded batch."""
        return indices // self._assignment_size % self._group_count

    @property
    def _group_count(self) -> int:
        return len(self.opponents) + (self.ghost_buffer is not None) + self.self_play

    @property
    def _assignment_size(self) -> int:
        """The number of adjacent indices that belong to one group."""
        return self.replicas * self._replica_stride

    @property
    def _replica_stride(self) -> int:
        """The distance between the indices of two replicas."""
        return PLAYER_COUNT if self.self_play else 1


def _set_last_axis(tree: Any, indices: Int[Array, " index"], values: Any) -> Any:
    """Return `tree` with `values` at `indices` of each leaf's last axis."""
    return jax.tree.map(lambda leaf, value: leaf.at[..., indices].set(value), tree, values)


def _draw_shops(key: Key[Array, ""]) -> Int[Array, " shop"]:
    return jax.random.randint(jax.random.fold_in(key, 0), (MAX_SHOPS,), 0, len(SHOPS))
