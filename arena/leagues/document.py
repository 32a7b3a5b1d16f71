"""The file of a stored league. docs/formats.md describes it."""

import json
from pathlib import Path
from typing import Annotated, Any, Self

import msgspec
from msgspec import Meta

from verdax.arena.fixtures import Fixture, fresh_fixtures
from verdax.arena.games import MatchResults, RecordedPlayer
from verdax.arena.games.results import create_empty_results
from verdax.arena.leagues.fingerprints import Fingerprint
from verdax.arena.submissions import Failure, FailureEffect, Notice
from verdax.envs.common.errors import VerdaxError
from verdax.envs.common.files import (
    VersionedDocument,
    convert_known_keys,
    read_json,
    wrap_file_errors,
    write_atomically,
)

FORMAT_VERSION = 1
MAX_FILE_BYTES = 2**28

_Money = Annotated[int, Meta(gt=-(2**62), lt=2**62)]
_Side = Annotated[int, Meta(ge=0, le=1)]


class StoredFailure(msgspec.Struct):
    """A failure of the player at index `side` of its match."""

    game: int
    side: _Side
    step: int
    cause: str
    effect: FailureEffect


class StoredNotice(msgspec.Struct):
    """A notice about the player at index `side` of its match."""

    side: _Side
    kind: str
    message: str


class StoredMatch(msgspec.Struct):
    """What a league's report needs of one match."""

    players: tuple[str, str]
    money: list[tuple[_Money, _Money]]  # by game
    failures: list[StoredFailure]
    notices: list[StoredNotice]

    @classmethod
    def from_results(cls, players: tuple[str, str], results: MatchResults) -> Self:
        """Extract the stored fields from the `results` of the named `players`."""
        failures = [
            StoredFailure(game, side, failure.step, failure.cause, results.effects[game, side])
            for (game, side), failure in sorted(results.failures.items())
        ]
        notices = [StoredNotice(side, *notice) for side, notice in sorted(results.notices)]
        return cls(players, list(map(tuple, results.money.tolist())), failures, notices)

    def to_results(self, fixtures: list[Fixture]) -> MatchResults:
        """Return results on `fixtures` in which the arrays that are not stored are zero."""
        results = create_empty_results((RecordedPlayer.VERBATIM, RecordedPlayer.VERBATIM), fixtures)
        results.money[:] = self.money
        for failure in self.failures:
            results.failures[failure.game, failure.side] = Failure(failure.step, failure.cause)
            results.effects[failure.game, failure.side] = failure.effect
        results.notices = {(notice.side, Notice(notice.kind, notice.message)) for notice in self.notices}
        return results


class StoredPlayer(msgspec.Struct):
    """A player of a league."""

    name: str
    fingerprint: Fingerprint


class LeagueDocument(VersionedDocument):
    """A stored league. Every match is played on the same fixtures."""

    games: int
    seed: int
    pinned: bool
    configuration: dict[str, Any]
    players: list[StoredPlayer]  # in order of addition, which is also their order within a match
    matches: list[StoredMatch]

    def create_fixtures(self) -> list[Fixture]:
        """Create the games of each match."""
        return fresh_fixtures(self.games, self.seed, self.pinned, self.configuration)


def read_league_document(path: Path) -> LeagueDocument:
    """Read and validate the league file `path`."""
    with wrap_file_errors(path, "stored league"):
        content = read_json(path, MAX_FILE_BYTES)
        msgspec.convert(content, VersionedDocument).check_version(FORMAT_VERSION)
        document: LeagueDocument = convert_known_keys(content, LeagueDocument)
        document.version = FORMAT_VERSION
        document.create_fixtures()
        _check_matches(document)
    return document


def write_league_document(path: Path, document: LeagueDocument) -> None:
    """Create or replace the league file `path` atomically."""
    content = json.dumps(msgspec.to_builtins(document), separators=(",", ":")).encode() + b"\n"
    if len(content) > MAX_FILE_BYTES:
        raise VerdaxError(f"{path}: the league would exceed the limit of {MAX_FILE_BYTES >> 20} MiB")
    with write_atomically(path, overwrite=True) as file:
        file.write(content)


def _check_matches(document: LeagueDocument) -> None:
    indices = {player.name: index for index, player in enumerate(document.players)}
    if len(indices) < len(document.players):
        raise ValueError("`players` has a name twice")
    pairings = set()
    for match in document.matches:
        first, second = match.players
        label = f"the match of {first} against {second}"
        if not (first in indices and second in indices and indices[first] < indices[second]):
            raise ValueError(f"{label} must name two of `players`, in their order")
        if match.players in pairings:
            raise ValueError(f"{label} is stored twice")
        pairings.add(match.players)
        if len(match.money) != document.games:
            raise ValueError(f"{label} has the money of {len(match.money):,} games, not {document.games:,}")
        if any(failure.game not in range(document.games) for failure in match.failures):
            raise ValueError(f"{label} has a failure outside games 0 to {document.games - 1}")
