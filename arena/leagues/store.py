"""Adding players and matches to a stored league."""

import itertools
import math
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import filelock

from verdax.arena.games import MatchResults, Player, play
from verdax.arena.league import League
from verdax.arena.leagues.document import (
    FORMAT_VERSION,
    LeagueDocument,
    StoredMatch,
    StoredPlayer,
    read_league_document,
    write_league_document,
)
from verdax.arena.leagues.fingerprints import (
    FileFingerprint,
    add_accessed_files,
    compute_fingerprint,
    describe_change,
)
from verdax.arena.submissions import Submission
from verdax.envs.common.errors import VerdaxError
from verdax.envs.common.files import check_writable
from verdax.envs.kaggriculture.configuration import Configuration

MAX_STORED_GAMES = 10_000_000  # over all matches; their money fits the file's size limit

Pairing = tuple[str, str]


def load_league(path: str | os.PathLike[str]) -> League:
    """Return the report of the league stored in `path`, without loading any player."""
    return LeagueStore(Path(path), must_exist=True).create_report()


def play_league(
    path: str | os.PathLike[str],
    players: Mapping[str, Player],
    *,
    games: int | None = None,
    seed: int | None = None,
    pinned: bool | None = None,
    configuration: Mapping[str, Any] | None = None,
    drop: Collection[str] = (),
    keep: Collection[str] = (),
) -> League:
    """Create, resume or add to the league stored in `path`, which is written after each match.

    Args:
        path: The league's JSON file.
        players: By name, the new players and each stored one that has a match left to play.
        games: The games of each match, which a new league needs. In an existing one, this and the next three
            default to the stored values, and raise if they differ from those.
        seed: The first seed, 0 in a new league.
        pinned: Whether luck is pinned, as it is in a new league.
        configuration: Official configuration keys.
        drop: Stored players to remove with their matches. One that is also in `players` plays them again.
        keep: Players whose matches stay valid although their fingerprint has changed, which otherwise raises.

    Returns:
        The report, which equals that of playing all the matches at once.
    """
    with lock_league(Path(path)):
        store = LeagueStore(Path(path), games, seed, pinned, configuration)
        store.drop_players(drop)
        store.add_players(players, keep)
        for first, second in store.list_missing_pairings():
            store.add_match((first, second), play(players[first], players[second], store.fixtures))
    return store.create_report()


@contextmanager
def lock_league(path: Path) -> Iterator[None]:
    """Hold the right to write the league `path`, since two writers would discard each other's matches."""
    check_writable(path, overwrite=True)
    target = path.resolve()
    with ExitStack() as exit_stack:
        try:
            exit_stack.enter_context(
                filelock.FileLock(target.with_name(f".{target.name}.lock"), blocking=False)
            )
        except filelock.Timeout:
            raise VerdaxError(f"{path}: another process is adding to this league") from None
        yield


class LeagueStore:
    """The league in the file `path`. Call the methods that write it inside `lock_league`."""

    def __init__(
        self,
        path: Path,
        games: int | None = None,
        seed: int | None = None,
        pinned: bool | None = None,
        configuration: Mapping[str, Any] | None = None,
        must_exist: bool = False,
    ) -> None:
        """Read `path`, or begin a league if it does not exist. `play_league` describes the parameters."""
        self._path = path
        self._players: Mapping[str, Player] = {}
        if must_exist or path.exists():
            self.document = read_league_document(path)
        elif games is None:
            raise VerdaxError(f"{path} does not exist, and a new league needs `games`")
        else:
            self.document = LeagueDocument(
                FORMAT_VERSION,
                games=games,
                seed=seed or 0,
                pinned=pinned is None or pinned,
                configuration=Configuration.parse(configuration).to_official(),
                players=[],
                matches=[],
            )
        self.fixtures = self.document.create_fixtures()
        self._require_same_games(games, seed, pinned, configuration)

    def list_missing_pairings(self, new_names: Iterable[str] = ()) -> list[Pairing]:
        """Return the matches that are not stored, once `new_names` have joined.

        In this order the stored matches always connect their players, so any prefix has valid ratings.
        """
        stored_pairings = {match.players for match in self.document.matches}
        pairings = itertools.combinations(self._list_names(new_names), 2)
        return [pairing for pairing in pairings if pairing not in stored_pairings]

    def list_required_names(self, names: Collection[str]) -> list[str]:
        """Return `names`, and the stored players that have a match to play once those have joined."""
        return list(dict.fromkeys(itertools.chain(names, *self.list_missing_pairings(names))))

    def drop_players(self, names: Collection[str]) -> None:
        """Remove the players `names` and their matches. The file changes with the next write."""
        self._require_stored(names, "drop")
        document = self.document
        document.players = [player for player in document.players if player.name not in names]
        document.matches = [match for match in document.matches if set(match.players).isdisjoint(names)]

    def add_players(self, players: Mapping[str, Player], keep: Collection[str] = ()) -> None:
        """Add the new `players`, verify the stored ones except those in `keep`, and write the file."""
        self._require_stored(keep, "keep")
        names = self._list_names(players)
        if len(names) < 2:
            raise VerdaxError(f"A round robin needs at least two different agents, not {names}")
        if (game_count := math.comb(len(names), 2) * self.document.games) > MAX_STORED_GAMES:
            raise VerdaxError(f"A stored league holds at most {MAX_STORED_GAMES:,} games, not {game_count:,}")
        if absent_names := [
            name for name in [*self.list_required_names(players), *keep] if name not in players
        ]:
            raise VerdaxError(f"`players` lacks {absent_names}, which the league in {self._path} needs")
        fingerprints = {player.name: player.fingerprint for player in self.document.players}
        names_with_matches = {name for match in self.document.matches for name in match.players}
        for name, player in players.items():
            stored = fingerprints[name] if name in names_with_matches else None
            fingerprints[name] = compute_fingerprint(
                player, self.fixtures[0].configuration, stored, self._path
            )
            if stored and name not in keep and (change := describe_change(stored, fingerprints[name])):
                raise VerdaxError(
                    f"{name} has changed since its matches in {self._path}: {change}. To play them again, "
                    f"name it and add --drop {name}; if it plays the same, add --keep {name}"
                )
        self.document.players = [StoredPlayer(*item) for item in fingerprints.items()]
        self._players = players
        self.write_file()

    def add_match(self, pairing: Pairing, results: MatchResults) -> None:
        """Store the `results` of a missing `pairing` of players from `add_players`, and write the file."""
        for stored in self.document.players:
            player = self._players[stored.name] if stored.name in pairing else None
            if isinstance(player, Submission) and isinstance(stored.fingerprint, FileFingerprint):
                add_accessed_files(stored.fingerprint, player)
        self.document.matches.append(StoredMatch.from_results(pairing, results))
        self.write_file()

    def write_file(self) -> None:
        """Replace the file atomically."""
        write_league_document(self._path, self.document)

    def create_report(self) -> League:
        """Rate the players by the stored matches."""
        matches = {match.players: match for match in self.document.matches}
        if not matches:
            raise VerdaxError(f"{self._path}: the league has no match to show; name its agents to play one")
        # The bootstrap's samples depend on the order of the matches, so use that of a single round robin.
        pairings = [
            pairing for pairing in itertools.combinations(self._list_names(), 2) if pairing in matches
        ]
        report = League.of({pairing: matches[pairing].to_results(self.fixtures) for pairing in pairings})
        report.missing = self.list_missing_pairings()
        return report

    def _list_names(self, new_names: Iterable[str] = ()) -> list[str]:
        return list(dict.fromkeys([*(player.name for player in self.document.players), *new_names]))

    def _require_stored(self, names: Collection[str], action: str) -> None:
        stored_names = self._list_names()
        for name in names:
            if name not in stored_names:
                raise VerdaxError(f"{self._path} has no player {name!r} to {action}; it has {stored_names}")

    def _require_same_games(
        self,
        games: int | None,
        seed: int | None,
        pinned: bool | None,
        configuration: Mapping[str, Any] | None,
    ) -> None:
        document = self.document
        luck_names = {None: None, True: "pinned", False: "official"}
        stored_and_given: dict[str, tuple[Any, Any]] = {
            "--games": (document.games, games),
            "--seed": (document.seed, seed),
            "--luck": (luck_names[document.pinned], luck_names[pinned]),
        }
        if configuration:
            stored_keys = self.fixtures[0].configuration.to_official() | {"seed": document.seed}
            given_keys = Configuration.parse(configuration).to_official() | {
                "seed": configuration.get("seed")
            }
            for key, value in given_keys.items():
                stored_and_given[f"--configuration's {key}"] = stored_keys.get(key), value
        for option, (stored, given) in stored_and_given.items():
            if given is not None and given != stored:
                raise VerdaxError(
                    f"{self._path}: this league has {option} {stored}, not {given}; "
                    "omit the option, or use another file"
                )
