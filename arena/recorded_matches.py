"""Keeping the commands of a match, so that its games can be selected by their results and then saved.

The engine is deterministic, so the commands reproduce a game even if its players are not deterministic.
"""

import os
import tempfile
import threading
import weakref
import zlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
from jaxtyping import Int

from verdax.arena.fixtures import Fixture
from verdax.arena.games import BlockCallback, MatchResults, Player, RecordedPlayer, play
from verdax.arena.games.callbacks import ProgressCallback
from verdax.arena.games.match_step import StepRecord
from verdax.arena.games.players import CommandPlayer
from verdax.arena.replay_files import GameCommands, PlayerNames, ReplayFiles, Trajectory, TrajectoryRecorder
from verdax.envs.blocks import MIN_BLOCK_SIZE
from verdax.envs.common.errors import VerdaxError
from verdax.envs.common.files import FullDiskError, report_full_disk
from verdax.envs.kaggriculture.catalog import PLAYER_COUNT
from verdax.envs.kaggriculture.engine.rules import Rules
from verdax.envs.kaggriculture.state import State

_CHUNK_STEPS = 120  # a block holds the commands of this many steps uncompressed


class _FileEntry(NamedTuple):
    offset: int
    chunk_sizes: tuple[int, ...]  # in bytes
    row_count: int


class CommandStore:
    """A `callback_factory` for `play` that keeps each game's commands, compressed, in a temporary file.

    If the disk fills, it discards the file and the match continues. `read_commands` then raises the error.
    """

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._lock = threading.Lock()
        self._entries: dict[int, _FileEntry] = {}  # by game index
        self._write_error: FullDiskError | None = None

    def __call__(self, rules: Rules, game_indices: list[int]) -> BlockCallback:
        """Return the recorder of the block of `game_indices`."""
        return _CommandRecorder(self, game_indices, rules.max_units + rules.max_orders)

    def write_commands(self, game: int, chunks: Sequence[bytes], row_count: int) -> None:
        """Store the compressed `chunks` of the game index `game`, each of shape `[player, row, step]`."""
        with self._lock:
            if self._write_error:
                return
            try:
                with report_full_disk(tempfile.gettempdir()):
                    offset = self._file.seek(0, os.SEEK_END)
                    self._file.writelines(chunks)
                    self._file.flush()
            except FullDiskError as error:
                self._write_error = error
                with suppress(OSError):  # `close` flushes again
                    self._file.close()
            else:
                self._entries[game] = _FileEntry(offset, tuple(map(len, chunks)), row_count)

    def read_commands(self, game: int) -> GameCommands:
        """Return the commands of the game index `game`, by seat."""
        if self._write_error:
            raise self._write_error
        offset, chunk_sizes, row_count = self._entries[game]
        with self._lock:
            self._file.seek(offset)
            chunks = [zlib.decompress(self._file.read(size)) for size in chunk_sizes]
        arrays = [np.frombuffer(chunk, np.int32).reshape(PLAYER_COUNT, row_count, -1) for chunk in chunks]
        return np.concatenate(arrays, axis=-1).transpose(2, 0, 1)


class _CommandRecorder:
    """A `BlockCallback` that passes the commands of one block to `store`."""

    def __init__(self, store: CommandStore, game_indices: list[int], row_count: int) -> None:
        self._store, self._row_count = store, row_count
        self._pending_steps: list[Int[np.ndarray, "row player batch"]] = []
        self._chunks: dict[int, list[bytes]] = {game: [] for game in game_indices}

    def on_step(self, step: int, state: State, record: StepRecord | None) -> None:
        if record is not None:
            self._pending_steps.append(np.array(record.commands))
        if len(self._pending_steps) == _CHUNK_STEPS:
            self._compress_pending_steps()

    def on_block_end(self, results: MatchResults) -> None:
        if self._pending_steps:
            self._compress_pending_steps()
        for game, chunks in self._chunks.items():
            self._store.write_commands(game, chunks, self._row_count)

    def _compress_pending_steps(self) -> None:
        # With the step last, an unused row is one run of zeros.
        commands = np.stack(self._pending_steps).T  # [batch, player, row, step]
        for chunks, game_commands in zip(self._chunks.values(), commands, strict=False):
            chunks.append(zlib.compress(game_commands.tobytes(), level=1))
        self._pending_steps.clear()


@dataclass(frozen=True, eq=False, repr=False)
class RecordedMatch:
    """The result of `record_match`: the `results` of a match, any of whose games can still be saved."""

    results: MatchResults
    names: PlayerNames
    recorded_players: tuple[RecordedPlayer | None, ...]  # by side; None for a live player
    command_store: CommandStore

    def save_games(
        self,
        directory: str | os.PathLike[str],
        games: Iterable[int],
        *,
        prefix: str = "game",
        overwrite: bool = False,
    ) -> list[Path]:
        """Save the game indices `games` as `ReplayFiles` does with these arguments, and return the paths."""
        replay_files = ReplayFiles(
            directory, self.results.fixtures, self.names, games, prefix=prefix, overwrite=overwrite
        )
        self.write_replays(replay_files)
        return list(replay_files.paths.values())

    def write_replays(self, replay_files: ReplayFiles, on_save: Callable[[], None] = lambda: None) -> None:
        """Write the games of `replay_files`, which has this match's fixtures. `on_save` follows each game."""
        games = list(replay_files.paths)
        # Blocks of one size share a compiled program, and bound the memory for their states.
        for start in range(0, len(games), MIN_BLOCK_SIZE):
            for game, trajectory in self._replay_games(games[start : start + MIN_BLOCK_SIZE]).items():
                replay_files.save_game(self.results, game, *trajectory)
                on_save()

    def _replay_games(self, games: list[int]) -> dict[int, Trajectory]:
        """Return the trajectory of each game index in `games`, from its stored commands."""
        commands = list(map(self.command_store.read_commands, games))
        # A ghost plays again as itself, since only a ghost gets credit.
        first, second = (player or cast(Player, CommandPlayer(commands)) for player in self.recorded_players)
        trajectories: dict[int, Trajectory] = {}

        def store_trajectory(_results: MatchResults, game: int, trajectory: Trajectory) -> None:
            trajectories[game] = trajectory

        def create_recorder(rules: Rules, indices: list[int]) -> BlockCallback:
            batch_indices = {games[index]: batch_index for batch_index, index in enumerate(indices)}
            return TrajectoryRecorder(batch_indices, store_trajectory)

        replayed = play(first, second, [self.results.fixtures[game] for game in games], create_recorder)
        if not np.array_equal(replayed.money, self.results.money[games]):
            raise VerdaxError(f"The stored commands of games {games} do not reproduce their final money")
        return trajectories


def record_match(
    first: Player,
    second: Player,
    fixtures: Sequence[Fixture],
    names: PlayerNames = ("first", "second"),
    on_progress: ProgressCallback | None = None,
    *,
    record_ledger: bool = False,
) -> RecordedMatch:
    """Call `play`, and keep the commands of every game in a temporary file until the result is deleted.

    `names` labels the players in saved replays. None stands for the recorded player in that seat.
    """
    store = CommandStore()
    results = play(first, second, fixtures, store, on_progress, record_ledger=record_ledger)
    recorded_players = (player if isinstance(player, RecordedPlayer) else None for player in (first, second))
    return RecordedMatch(results, names, tuple(recorded_players), store)
