"""The games to benchmark on, and their parity check, with or without the official engine installed."""

import functools
import gzip
import itertools
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from verdax.arena.parity import ParityReport, check_parity
from verdax.arena.parity.fuzzing import FUZZING_CONFIGURATIONS, generate_named_tapes
from verdax.arena.parity.reference import OfficialGame
from verdax.envs.common.errors import VerdaxError
from verdax.envs.common.files import check_writable, write_atomically
from verdax.envs.kaggriculture import Recording, to_observation
from verdax.envs.kaggriculture.replays.loading import read_tapes
from verdax.envs.kaggriculture.replays.recordings import replay_states
from verdax.envs.kaggriculture.replays.tapes import Tape

_GENERATED_GAME_COUNT = 8 * len(FUZZING_CONFIGURATIONS)  # for the parity check
_DEFAULT_TIMED_GAME_COUNT = 8


class ExpectedGame(msgspec.Struct):
    """A game with the official engine's results, as `--record` stores it."""

    name: str
    tape: Tape
    checksums: list[int]  # of both official observations, after each step


@dataclass(frozen=True)
class Workload:
    """The games that the command line selects."""

    paths: tuple[Path, ...]  # of recorded games
    expected_file: Path | None  # replaces `paths` and the official engine

    def read_expected_games(self) -> list[ExpectedGame]:
        """Return the games in `expected_file`."""
        assert self.expected_file
        return msgspec.json.decode(gzip.decompress(self.expected_file.read_bytes()), type=list[ExpectedGame])

    def iterate_parity_tapes(self) -> Iterator[tuple[str, Tape]]:
        """Yield the name and tape of each game in `paths`, then of the generated games."""
        yield from read_tapes(self.paths)
        yield from generate_named_tapes(_GENERATED_GAME_COUNT)

    def load_tapes(self) -> list[Tape]:
        """Return the games to time: the recorded ones, or without any, a few generated ones."""
        if self.expected_file:
            tapes = [game.tape for game in self.read_expected_games()]
            return tapes[:-_GENERATED_GAME_COUNT] or tapes[:_DEFAULT_TIMED_GAME_COUNT]
        if self.paths:
            return [tape for _, tape in read_tapes(self.paths)]
        return [tape for _, tape in generate_named_tapes(_DEFAULT_TIMED_GAME_COUNT)]

    def measure_reference_rate(self, tapes: list[Tape]) -> float | None:
        """Return the official interpreter's steps a second on `tapes`, or None with `expected_file`."""
        if self.expected_file:
            return None
        seconds = 0.0
        for tape in tapes:
            game = OfficialGame(tape.seed, tape.configuration)
            start = time.perf_counter()
            for actions in tape.actions:
                game.step(actions)
            seconds += time.perf_counter() - start
        return sum(len(tape.actions) for tape in tapes) / seconds


def encode_tapes(tapes: Sequence[Tape]) -> list[Recording]:
    """Return `tapes` as recordings for the batched engine."""
    return [Recording.from_tape(tape, "game") for tape in tapes]


def repeat_recordings(recordings: Sequence[Recording], game_count: int) -> list[Recording]:
    """Return a batch of `game_count` games that cycles through `recordings`."""
    return list(itertools.islice(itertools.cycle(recordings), game_count))


def count_steps(recordings: Sequence[Recording]) -> int:
    """Return the total number of steps in `recordings`."""
    return sum(len(recording.commands) for recording in recordings)


def write_expected_file(workload: Workload, path: Path) -> None:
    """Write the parity games of `workload`, with the official engine's checksums, to the new file `path`."""
    check_writable(path, overwrite=False)
    expected_games = []
    for name, tape in workload.iterate_parity_tapes():
        official = OfficialGame(tape.seed, tape.configuration)
        checksums = []
        for actions in tape.actions:
            official.step(actions)
            checksums.append(_compute_checksum(official.observation))
        expected_games.append(ExpectedGame(name, tape, checksums))
    with write_atomically(path, overwrite=False) as file:
        file.write(gzip.compress(msgspec.json.encode(expected_games)))


def check_workload_parity(workload: Workload) -> Iterator[str]:
    """Compare `workload` with the official engine or its stored checksums, and raise on a mismatch."""
    if not workload.expected_file:
        report = check_parity(workload.iterate_parity_tapes())
        if report.mismatches:
            raise VerdaxError(report.format_summary())
        yield report.format_summary()
        return
    games = workload.read_expected_games()
    for index, states in replay_states([Recording.from_tape(game.tape, game.name) for game in games]):
        game = games[index]
        configuration = game.tape.parse_configuration()
        for step, (state, checksum) in enumerate(zip(states[1:], game.checksums, strict=True), start=1):
            observe_player = functools.partial(to_observation, state, configuration=configuration)
            if _compute_checksum(observe_player) != checksum:
                raise VerdaxError(f"{game.name}, step {step}: an observation differs from the official one")
    yield ParityReport(len(games), sum(len(game.checksums) for game in games)).format_summary()


def _compute_checksum(observe_player: Callable[[int], dict[str, Any]]) -> int:
    return zlib.crc32(msgspec.json.encode([sorted(observe_player(player).items()) for player in (0, 1)]))
