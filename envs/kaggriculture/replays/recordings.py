"""Recorded games as arrays of commands, and replaying them in batches."""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import msgspec
import numpy as np
from jax import Array, lax
from jaxtyping import Int, Shaped

from verdax.envs.blocks import (
    MIN_BLOCK_SIZE,
    block_jit,
    get_worker_devices,
    run_blocks_in_parallel,
    split_into_blocks,
)
from verdax.envs.common.errors import VerdaxError
from verdax.envs.common.formatting import format_count
from verdax.envs.common.schedule import get_default_schedule
from verdax.envs.common.trees import index_tree
from verdax.envs.kaggriculture.actions import encode_action, stack_commands
from verdax.envs.kaggriculture.catalog import PLAYER_COUNT, Trade
from verdax.envs.kaggriculture.configuration import Configuration
from verdax.envs.kaggriculture.engine.faults import iter_fault_messages
from verdax.envs.kaggriculture.engine.rules import Rules, count_affordable_units, make_rules
from verdax.envs.kaggriculture.luck import Luck
from verdax.envs.kaggriculture.replays.playback import Playback
from verdax.envs.kaggriculture.replays.tapes import ArenaTape, CrashSteps, FinalMoney, Tape, parse_action
from verdax.envs.kaggriculture.state import Action, State

CHUNK_STEPS = 60  # steps sent to the device at a time, to bound memory
MIN_UNIT_CAPACITY = 16
MAX_COMMAND_BYTES = 2**25  # of one game; a default season takes 150 kB
_BYTES_PER_COMMAND = 4
_MAX_LISTED_PLAYERS = 40
_ALIGNMENT_BYTES = 64
_MAX_CACHED_BYTES = 1024  # of an action's JSON, and of its commands


@dataclass(frozen=True, eq=False)
class Recording:
    """A recorded game whose actions are encoded as packed commands."""

    name: str
    seed: int
    configuration: Configuration
    players: tuple[str, str]
    rewards: FinalMoney  # as recorded
    max_units: int  # no farm can have more in this game
    commands: Int[np.ndarray, "step player row"] = field(repr=False)  # the units' rows, then the orders'
    crashes: CrashSteps = (None, None)
    luck: Luck | None = field(default=None, repr=False)  # None if it was drawn from the seed, as officially
    on_credit: bool = False  # whether its players may borrow, as ghosts do

    @classmethod
    def from_tape(cls, tape: Tape[Any], name: str, max_units: int | None = None) -> "Recording":
        """Encode the actions of `tape` with rows for `max_units` units, by default enough for every hire."""
        configuration = tape.parse_configuration()
        max_orders = configuration.max_market_orders_per_turn
        commands = _encode_commands(tape, max_units or MIN_UNIT_CAPACITY, max_orders)
        max_units = max_units or _compute_unit_capacity(configuration, commands[..., -max_orders:])
        if commands.shape[-1] != max_units + max_orders:
            commands = _encode_commands(tape, max_units, max_orders)
        recording = cls(
            name, tape.seed, configuration, tape.players, tape.rewards, max_units, commands, tape.crashes
        )
        if isinstance(tape, ArenaTape):
            return replace(recording, luck=tape.luck, on_credit=tape.on_credit)
        return recording

    @property
    def is_official(self) -> bool:
        """Whether the seed and the commands alone repeat the game."""
        return self.luck is None and not self.on_credit

    def to_actions(self) -> Action:
        """Return all actions as one `Action` whose batch axis is the step."""
        return Action.from_rows(jnp.asarray(self.commands.T), self.max_units)


class ReplayResult(NamedTuple):
    """The result of `replay`."""

    money: Int[np.ndarray, "game player"]  # dollars, after each recording's last step


def replay(games: Sequence[Recording]) -> ReplayResult:
    """Play `games` on the batched engine and return their final money. A fault raises `VerdaxError`."""
    money, fault_messages = _replay_to_end(games)
    if fault_messages:
        raise VerdaxError(fault_messages[min(fault_messages)])
    return ReplayResult(money)


def find_replay_errors(games: Sequence[Recording]) -> dict[int, str]:
    """Return a message, by index, for each of `games` that has a fault or misses its recorded money."""
    money, fault_messages = _replay_to_end(games)
    mismatch_messages = {}
    for index, game in enumerate(games):
        for player, (actual, recorded) in enumerate(zip(money[index].tolist(), game.rewards, strict=True)):
            if recorded not in (None, actual):
                mismatch_messages[index] = (
                    f"{game.name}: player {player} ends on ${actual:,} when it is replayed, "
                    f"but ${recorded:,.12g} is recorded"
                )
    return mismatch_messages | fault_messages


def replay_states(games: Sequence[Recording]) -> Iterator[tuple[int, list[State]]]:
    """Yield the index of each of `games` and all its states, on the host and not checked for faults.

    Games come in groups that share their rules, not in the order given.
    """
    for block in _split_games(games, MIN_BLOCK_SIZE):
        playback = Playback.from_recordings(block.rules, block.games)
        state_chunks = [index_tree(playback.state, np.newaxis)]
        for commands in block.iter_command_chunks():
            playback, states = _play_chunk(block.rules, playback, commands, keep_states=True)
            state_chunks.append(states)
        trajectories = jax.tree.map(lambda *chunks: np.concatenate(chunks), *state_chunks)
        fields, structure = jax.tree.flatten(trajectories)  # each is [step, ..., game]
        # A block that is padded repeats a game, which is yielded once.
        batch_index_by_game = {
            game_index: batch_index for batch_index, game_index in enumerate(block.indices)
        }
        for game_index, batch_index in batch_index_by_game.items():
            state_count = len(games[game_index].commands) + 1
            game_fields = (array[:state_count, ..., batch_index].copy() for array in fields)
            yield (
                game_index,
                [jax.tree.unflatten(structure, leaves) for leaves in zip(*game_fields, strict=True)],
            )


def replay_until(rules: Rules, game: Recording, step: int) -> State:
    """Return the unbatched state of `game` at `step`. `rules.max_units` must be at least the game's."""
    truncated_game = replace(game, commands=pad_unit_rows(game.commands[:step], rules))
    block = _ReplayBlock(rules.replace(last_step=np.int32(step)), indices=[0], games=[truncated_game])
    return index_tree(block.play_to_end(), (..., 0))


def group_by_rules(games: Sequence[Recording]) -> Iterator[tuple[Rules, list[int]]]:
    """Yield the rules and the indices of each group of `games` that can share a batch."""
    groups = defaultdict(list)
    for index, game in enumerate(games):
        groups[game.configuration, len(game.commands), game.max_units, game.is_official].append(index)
    for (configuration, _, max_units, _), indices in groups.items():
        yield make_rules(configuration, max_units=max_units), indices


def describe_players(games: Sequence[Recording]) -> str:
    """List the players of `games` for an error message, the most frequent first, with their game counts."""
    game_counts = Counter(name for game in games for name in dict.fromkeys(game.players))
    entries = [
        f"{name!r} ({format_count(count, 'game')})"
        for name, count in game_counts.most_common(_MAX_LISTED_PLAYERS)
    ]
    if len(game_counts) > _MAX_LISTED_PLAYERS:
        entries.append(f"and {len(game_counts) - _MAX_LISTED_PLAYERS:,} more")
    return f"the players are {', '.join(entries) or 'none'}"


def pad_unit_rows(rows: Shaped[np.ndarray, "*step row"], rules: Rules) -> Shaped[np.ndarray, "*step row"]:
    """Insert zeros between the units' and the orders' `rows`, up to `rules.max_units` units."""
    unit_count = rows.shape[-1] - rules.max_orders
    return np.insert(rows, np.full(rules.max_units - unit_count, unit_count), 0, axis=-1)


def check_command_size(step_count: int, row_count: int) -> None:
    """Raise `ValueError` if `step_count` steps of `row_count` commands a player take too much memory."""
    if _BYTES_PER_COMMAND * step_count * PLAYER_COUNT * row_count > MAX_COMMAND_BYTES:
        raise ValueError(
            f"its {step_count:,} steps of {row_count:,} commands a player "
            f"would take over {MAX_COMMAND_BYTES >> 20} MiB"
        )


@functools.lru_cache(maxsize=2**15)
def encode_row_cached(action_json: bytes, max_units: int, max_orders: int) -> bytes:
    """Return the int32 commands of `action_json`: `max_units` for units, then `max_orders` for orders."""
    return _encode_row(msgspec.Raw(action_json), max_units, max_orders)


def _encode_row(action: Any, max_units: int, max_orders: int) -> bytes:
    return stack_commands([encode_action(parse_action(action), max_orders)], max_units, max_orders).tobytes()


def _encode_commands(tape: Tape[Any], max_units: int, max_orders: int) -> Int[np.ndarray, "step player row"]:
    row_count = max_units + max_orders
    check_command_size(len(tape.actions), row_count)
    # Agents repeat actions, within a game and across games, so a cache avoids parsing most of the JSON.
    is_row_cacheable = _BYTES_PER_COMMAND * row_count <= _MAX_CACHED_BYTES
    encoded_rows = [
        encode_row_cached(bytes(action), max_units, max_orders)
        if is_row_cacheable and type(action) is msgspec.Raw and len(action) <= _MAX_CACHED_BYTES
        else _encode_row(action, max_units, max_orders)
        for step_actions in tape.actions
        for action in step_actions
    ]
    return np.frombuffer(bytearray().join(encoded_rows), np.int32).reshape(-1, PLAYER_COUNT, row_count)


def _compute_unit_capacity(configuration: Configuration, orders: Int[np.ndarray, "step player slot"]) -> int:
    """Return a unit count that covers any day's hires, rounded up so that most games share one program."""
    day_starts = np.arange(0, len(orders), configuration.turns_per_day)
    daily_hires = np.add.reduceat((orders == Trade.HIRE).sum(axis=-1), day_starts)
    max_hands = min(int(daily_hires.max(initial=0)), count_affordable_units(configuration) - 1)
    return max(MIN_UNIT_CAPACITY, 1 << max_hands.bit_length())


class _ReplayBlock(NamedTuple):
    """Games of equal length and rules that are replayed as one batch."""

    rules: Rules
    indices: list[int]  # of `games` in the caller's list
    games: list[Recording]

    def play_to_end(self) -> State:
        """Return the batch's state after its last step."""
        playback = Playback.from_recordings(self.rules, self.games)
        for commands in self.iter_command_chunks():
            # Blocking here lets the host prepare one chunk ahead of the device, but no more.
            playback, _ = _play_chunk(self.rules, jax.block_until_ready(playback), commands)
        return playback.state

    def iter_command_chunks(self) -> Iterator[Int[np.ndarray, "game step player row"]]:
        """Yield the commands of `CHUNK_STEPS` steps at a time. The last chunk is padded with zeros."""
        step_count, *step_shape = self.games[0].commands.shape
        for start in range(0, step_count, CHUNK_STEPS):
            chunk = _allocate_aligned((len(self.games), CHUNK_STEPS, *step_shape))
            chunk_length = min(CHUNK_STEPS, step_count - start)
            for game_chunk, game in zip(chunk[:, :chunk_length], self.games, strict=True):
                game_chunk[:] = game.commands[start : start + chunk_length]
            chunk[:, chunk_length:] = 0
            yield chunk


def _replay_to_end(games: Sequence[Recording]) -> tuple[Int[np.ndarray, "game player"], dict[int, str]]:
    """Return the final money, and by index the message for each game that a fault has stopped."""
    money = np.zeros((len(games), PLAYER_COUNT), np.int64)
    fault_messages = {}

    def replay_block(block: _ReplayBlock) -> None:
        state = block.play_to_end()
        money[block.indices] = np.asarray(state.money).T
        for batch_index, message in iter_fault_messages(state, [game.name for game in block.games]):
            fault_messages[block.indices[batch_index]] = message

    run_blocks_in_parallel(replay_block, _split_games(games, get_default_schedule().block_size))
    return money, fault_messages


def _split_games(games: Sequence[Recording], max_block_size: int) -> Iterator[_ReplayBlock]:
    for rules, indices in group_by_rules(games):
        # Ending the season with the recording freezes the games in the padding of their last chunk.
        rules = rules.replace(last_step=np.int32(len(games[indices[0]].commands)))
        for block_indices in split_into_blocks(indices, max_block_size, len(get_worker_devices())):
            yield _ReplayBlock(rules, block_indices, [games[index] for index in block_indices])


def _allocate_aligned(shape: tuple[int, ...]) -> Int[np.ndarray, "..."]:
    """Return an uninitialised int32 array that JAX can use on the CPU without a copy."""
    byte_count = _BYTES_PER_COMMAND * math.prod(shape)
    buffer = np.empty(byte_count + _ALIGNMENT_BYTES, np.uint8)
    offset = -buffer.ctypes.data % _ALIGNMENT_BYTES
    return buffer[offset : offset + byte_count].view(np.int32).reshape(shape)


@block_jit(static_argnames="keep_states")
def _play_chunk(
    rules: Rules,
    initial_playback: Playback,
    commands: Int[Array, "game step player row"],
    keep_states: bool = False,
) -> tuple[Playback, State | None]:
    """Play one chunk. With `keep_states`, also return the state after each step, along a leading axis."""

    def step_playback(playback: Playback, step: Int[Array, ""]) -> tuple[Playback, State | None]:
        action = rules.schedule.materialize_result(
            lambda: Action.from_rows(commands[:, step].T, rules.max_units)
        )
        playback, _ = playback.step(rules, action)
        return playback, playback.state if keep_states else None

    return lax.scan(step_playback, initial_playback, jnp.arange(CHUNK_STEPS))
