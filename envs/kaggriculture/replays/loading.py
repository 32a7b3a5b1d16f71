"""Loading recorded games from paths: as verified recordings, into a dataset, or as raw tapes."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec
from rich.filesize import decimal

from verdax.envs.common.errors import VerdaxError
from verdax.envs.common.files import read_utf8, starts_with, write_atomically
from verdax.envs.common.formatting import format_count
from verdax.envs.kaggriculture.catalog import ENGINE_VERSION
from verdax.envs.kaggriculture.engine.rules import get_price_table
from verdax.envs.kaggriculture.replays.datasets import DATASET_MAGIC, read_dataset, write_dataset
from verdax.envs.kaggriculture.replays.recordings import Recording, find_replay_errors
from verdax.envs.kaggriculture.replays.sources import (
    ZIP_MAGIC,
    InputFile,
    InputPaths,
    SkipCallback,
    list_existing_paths,
    log_skipped_input,
    open_input_files,
    reject_input,
    reject_input_on_error,
)
from verdax.envs.kaggriculture.replays.tapes import ArenaTape, Tape, decode_tape

MAX_FILE_BYTES = 256 * 2**20  # decompressed; a whole replay takes about 32 MB
IMPORT_BATCH_SIZE = 64  # games in memory at a time

T = TypeVar("T")


class ImportReport(msgspec.Struct):
    """The result of `import_games`. Its fields are the JSON keys of `eval.py import`."""

    dataset: str
    games: int
    skipped: int  # files
    bytes: int

    def summary(self) -> str:
        """Return the report as one line of text."""
        games, files = format_count(self.games, "game"), format_count(self.skipped, "file")
        return f"Wrote {games} to {self.dataset} ({decimal(self.bytes)}); skipped {files}"


class _LoadedGame(NamedTuple):
    recording: Recording
    input_path: Path  # the given path at or below which it was found
    is_explicit: bool  # whether its file was given, rather than found in a directory or an archive
    needs_verification: bool
    older_version: str | None = None  # of the official engine, if an older one played it


def load_games(
    paths: InputPaths, *, verify: bool = True, skip: SkipCallback = log_skipped_input
) -> list[Recording]:
    """Read replays, tapes and datasets from files, directories and zip archives, in the order given.

    Args:
        paths: One path or several. A path given twice counts twice.
        verify: Whether to replay each game and require its recorded money. Games that an older release of
            the official engine played are always verified, and those of a dataset never.
        skip: Called with a message for each unusable file in a directory or an archive. An unusable file
            that is itself in `paths` raises `VerdaxError`.
    """
    input_paths = list_existing_paths(paths)
    games_by_path: dict[Path, list[Recording]] = {path: [] for path in input_paths}
    loaded_games = list(_read_games(games_by_path.keys(), verify, skip))
    for game in _require_any_game(_verify_games(loaded_games, skip), input_paths):
        games_by_path[game.input_path].append(game.recording)
    return [recording for path in input_paths for recording in games_by_path[path]]


def import_games(
    paths: InputPaths,
    out: str | os.PathLike[str],
    *,
    overwrite: bool = False,
    skip: SkipCallback = log_skipped_input,
    progress: Callable[[int], None] = lambda game_count: None,
) -> ImportReport:
    """Write the games that `load_games(paths, skip=skip)` would return to the dataset `out`.

    An existing `out` is replaced only with `overwrite`. `progress` gets the number of games written so far.
    """
    input_paths = list_existing_paths(paths)
    report = ImportReport(str(out), games=0, skipped=0, bytes=0)

    def count_and_skip(message: str) -> None:
        report.skipped += 1
        skip(message)

    def iter_verified_games() -> Iterator[Recording]:
        remaining_games = _read_games(input_paths, verify=True, skip=count_and_skip)
        while batch := list(itertools.islice(remaining_games, IMPORT_BATCH_SIZE)):
            for game in _verify_games(batch, count_and_skip):
                yield game.recording
                report.games += 1
            progress(report.games)

    with write_atomically(Path(out), overwrite) as file:
        write_dataset(file, _require_any_game(iter_verified_games(), input_paths))
        report.bytes = file.tell()
    return report


def read_tapes(
    paths: InputPaths, *, skip: SkipCallback = log_skipped_input
) -> Iterator[tuple[str, Tape[Any]]]:
    """Yield the name and the tape, with its official actions, of each game in `paths`.

    The tapes are for checking the engine itself. So a game that misses its recorded money is kept, unless an
    older release played it. `skip` is as in `load_games`.
    """
    input_paths = list_existing_paths(paths)
    if not input_paths:
        return iter(())
    tapes = (named_tape for path in input_paths for named_tape in _read_official_tapes(path, skip))
    return _require_any_game(tapes, input_paths)


def _read_official_tapes(path: Path, skip: SkipCallback) -> Iterator[tuple[str, Tape[Any]]]:
    """Yield the name and the tape of each game in `path` that the official engine can repeat."""
    for source in open_input_files(path, skip):
        decoded = _decode_file(source, path, action_type=Any, verify=False, skip=skip)
        if decoded is None:
            continue
        tape, game = decoded
        if isinstance(tape, ArenaTape):
            message = f"{source.name}: the official engine cannot repeat it, since {tape.reason}"
            reject_input(message, source.is_explicit, skip)
        elif list(_verify_games([game], skip)):
            yield source.name, tape


def _read_games(paths: Iterable[Path], verify: bool, skip: SkipCallback) -> Iterator[_LoadedGame]:
    """Yield the games of every usable file in `paths`, not yet verified."""
    for path in paths:
        for source in open_input_files(path, skip):
            if source.is_explicit and starts_with(source.file, DATASET_MAGIC):
                with reject_input_on_error(source.name, source.is_explicit, skip):
                    for recording in read_dataset(source.file):
                        yield _LoadedGame(recording, path, is_explicit=True, needs_verification=False)
            elif decoded := _decode_file(source, path, action_type=msgspec.Raw, verify=verify, skip=skip):
                tape, game = decoded
                del tape, decoded  # the raw actions keep the whole file in memory
                yield game


def _decode_file(
    source: InputFile, input_path: Path, action_type: Any, verify: bool, skip: SkipCallback
) -> tuple[Tape[Any], _LoadedGame] | None:
    """Decode the replay or tape `source`. Return None if it is skipped."""
    with reject_input_on_error(source.name, source.is_explicit, skip):
        if starts_with(source.file, DATASET_MAGIC):
            if source.is_explicit:
                raise ValueError("a dataset keeps no raw actions; give the files that it was made from")
            # Beside the files that it was made from, it would count each of their games twice.
            raise ValueError("a dataset is read only when its own path is given")
        if starts_with(source.file, ZIP_MAGIC):
            raise ValueError("an archive inside an archive; unpack the outer one")
        tape = decode_tape(read_utf8(source.file, MAX_FILE_BYTES), action_type)
        recording = Recording.from_tape(tape, source.name)
        get_price_table(recording.configuration)  # invalid prices must raise here, not for a whole batch
        return tape, _LoadedGame(
            recording,
            input_path,
            source.is_explicit,
            needs_verification=verify or tape.has_older_rules,
            older_version=tape.module_version if tape.has_older_rules else None,
        )
    return None


def _verify_games(games: list[_LoadedGame], skip: SkipCallback) -> Iterator[_LoadedGame]:
    """Yield `games`, and reject those that need verification and do not replay to their recorded money."""
    verified_indices = [index for index, game in enumerate(games) if game.needs_verification]
    errors = find_replay_errors([games[index].recording for index in verified_indices])
    error_by_index = {verified_indices[position]: message for position, message in errors.items()}
    for index, game in enumerate(games):
        if index not in error_by_index:
            yield game
            continue
        message = error_by_index[index]
        if game.older_version:
            message += (
                f"; it was played under the rules of {game.older_version}, which {ENGINE_VERSION} changed"
            )
        reject_input(message, game.is_explicit, skip)


def _require_any_game(games: Iterator[T], paths: list[Path]) -> Iterator[T]:
    """Yield `games`, or raise `VerdaxError` if `paths` gave none."""
    first_game = next(games, None)
    if first_game is None:
        raise VerdaxError(f"No usable game in {', '.join(map(str, paths)) or 'an empty list of paths'}")
    yield first_game
    yield from games
