"""From a command's options and player names to calls of `games.play`."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

from verdax.arena.cli.configuration import parse_configuration
from verdax.arena.cli.game_saver import GameSaver, check_save_settings
from verdax.arena.cli.settings import DEFAULT_GAME_COUNT, RECORDED, MatchSettings
from verdax.arena.common.progress import show_progress
from verdax.arena.experiments.host_inputs import require_same_inputs
from verdax.arena.fixtures import (
    Fixture,
    check_game_source,
    check_takeover,
    fresh_fixtures,
    recorded_fixtures,
)
from verdax.arena.games import MatchResults, attach_ghosts
from verdax.arena.host import load_player
from verdax.arena.replay_files import PlayerNames
from verdax.arena.submissions import Submission
from verdax.arena.submissions.logs import LOG_FILE_PATTERN
from verdax.envs.common.devices import gather_from_hosts
from verdax.envs.common.errors import VerdaxError
from verdax.envs.common.validation import validate_settings
from verdax.envs.kaggriculture.configuration import Configuration
from verdax.envs.kaggriculture.replays.loading import load_games
from verdax.envs.kaggriculture.replays.recordings import Recording, describe_players

Pairing = tuple[str, str]  # the names of the first and the second player


class MatchRunner:
    """Plays matches between named players, all on the same fixtures."""

    def __init__(self, settings: MatchSettings, names: Sequence[str], pinned: bool) -> None:
        """Validate `settings` and load the players in `names`, so that errors are raised before any game.

        `pinned` says whether fresh games have pinned luck if `settings.luck` is None.
        """
        _check_match_settings(settings, names)
        if len(set(gather_from_hosts(ascii((settings, tuple(names), pinned)), str))) > 1:
            raise VerdaxError(
                "The hosts were given different agents or options; start the same command on each"
            )
        require_same_inputs([*names, *settings.ghosts])
        self._settings = settings
        self.configuration = parse_configuration(settings.configuration)
        self._savers: list[GameSaver] = []  # one for each call of `play_matches`
        if settings.luck is None:
            self._pinned = pinned or bool(settings.ghosts)
        else:
            self._pinned = settings.luck == "pinned"
        self.players = {
            name: load_player(name, settings.time_bank, settings.policy, log_directory=settings.logs)
            for name in dict.fromkeys(names)
        }
        if settings.logs and not any(isinstance(player, Submission) for player in self.players.values()):
            raise VerdaxError(
                f"--logs {settings.logs} has nothing to write, because no agent is a submission"
            )

    @cached_property
    def recordings(self) -> list[Recording]:
        """The selected games of `--ghosts`."""
        return [fixture.recording for fixture in self._fixtures_without_ghosts if fixture.recording]

    @cached_property
    def fixtures(self) -> list[Fixture]:
        """The games of every match. Their ghosts are extracted once, for all matches."""
        return attach_ghosts(self._fixtures_without_ghosts)

    def select_game(self, index: int) -> None:
        """Play only the game `index` of each match. Call it before `fixtures` or `play_matches`."""
        settings = self._settings
        if settings.save_games == (index,):
            self._settings = replace(settings, save_games=(0,))  # its index among the games that are played
        elif settings.save_games not in (MatchSettings.save_games, ("losses",), ("flips",)):
            raise VerdaxError(f"--game {index} plays only that game, which --save writes; drop --save-games")
        if not settings.ghosts and settings.games is None:
            self._settings = replace(self._settings, games=max(index + 1, DEFAULT_GAME_COUNT))
        fixtures = self._fixtures_without_ghosts
        if index not in range(len(fixtures)):
            raise VerdaxError(f"There is no game {index}; the indices are 0 to {len(fixtures) - 1}")
        self._fixtures_without_ghosts = [replace(fixtures[index], original_index=index)]

    def play_matches(
        self,
        *pairings: Pairing,
        comparisons: Sequence[tuple[int, int]] = (),
        record_ledger: bool = False,
        on_match_end: Callable[[Pairing, MatchResults], None] | None = None,
    ) -> list[MatchResults]:
        """Play one match for each of `pairings`, under one progress bar, and return the results in order.

        Args:
            pairings: The matches.
            comparisons: The indices in `pairings` of each candidate and its baseline, for saving flips.
            record_ledger: As for `play`.
            on_match_end: Receives each pairing and its results, before the next match starts.
        """
        if not pairings:
            return []
        # All output paths are checked before the first match.
        log_directories = [self._get_log_directory(index, len(pairings)) for index in range(len(pairings))]
        saver = GameSaver(self._settings, self.fixtures, list(map(_get_replay_names, pairings)), comparisons)
        results: list[MatchResults] = []
        with show_progress("Playing", len(pairings) * len(self.fixtures)) as progress:

            def update_progress(pairing: Pairing, played_count: int, game_count: int) -> None:
                progress.update(len(results) * game_count + played_count, " against ".join(pairing))

            for index, pairing in enumerate(pairings):
                first, second = (self.players[name] for name in pairing)
                for player in (first, second):
                    if isinstance(player, Submission):
                        player.log_directory = log_directories[index]
                on_progress = partial(update_progress, pairing)
                results.append(saver.play_match(index, first, second, on_progress, record_ledger))
                if on_match_end:
                    on_match_end(pairing, results[-1])
        self._savers.append(saver)
        return results

    def save_games(self) -> list[Path]:
        """Finish `--save`, and return the saved paths. It raises if a write failed, so report first."""
        return [path for saver in self._savers for path in saver.save_games()]

    def play_round_robin(self, include_mirrors: bool) -> dict[Pairing, MatchResults]:
        """Play every pair of players, and with `include_mirrors` each player against itself."""
        if len(self.players) < 2:
            raise VerdaxError(f"A round robin needs at least two different agents, not {list(self.players)}")
        if self._settings.ghosts:
            raise VerdaxError("A round robin uses fresh seeds; drop --ghosts")
        combine = itertools.combinations_with_replacement if include_mirrors else itertools.combinations
        pairings = list(combine(self.players, 2))
        return dict(zip(pairings, self.play_matches(*pairings), strict=True))

    def _get_log_directory(self, match_index: int, match_count: int) -> Path | None:
        """Return the directory for one match's logs. Raise if earlier logs there could pass for new ones."""
        if self._settings.logs is None:
            return None
        directory = self._settings.logs / (f"match-{match_index}" if match_count > 1 else "")
        for path in directory.glob(LOG_FILE_PATTERN):
            raise VerdaxError(
                f"{path}: this log exists; give --logs another directory, or remove the old logs"
            )
        return directory

    @cached_property
    def _fixtures_without_ghosts(self) -> list[Fixture]:
        settings = self._settings
        if settings.ghosts:
            recordings = load_games(settings.ghosts)
            fixtures = recorded_fixtures(
                recordings,
                settings.player,
                self._pinned,
                settings.from_day,
                from_step=settings.from_step,
                configuration=self.configuration,
            )
            return fixtures[: settings.games]
        game_count = DEFAULT_GAME_COUNT if settings.games is None else settings.games
        return fresh_fixtures(game_count, settings.seed or 0, self._pinned, self.configuration)


def _get_replay_names(pairing: Pairing) -> PlayerNames:
    first_name, second_name = (None if name == RECORDED else name for name in pairing)
    return first_name, second_name


def _check_match_settings(settings: MatchSettings, names: Sequence[str]) -> None:
    """Raise if an option is out of range, or conflicts with another option or with the player `names`."""
    validate_settings(replace(settings, ghosts=(), save=None, logs=None))
    Configuration.parse(parse_configuration(settings.configuration))
    check_takeover(settings.from_day, settings.from_step)
    if settings.ghosts:
        check_game_source(recorded=True, seed=settings.seed)
        if settings.player is None and set(names) - {RECORDED}:
            players = describe_players(load_games(settings.ghosts, verify=False))
            raise VerdaxError(f"--ghosts needs --player, the recorded player whose seat to take; {players}")
        if settings.games is not None and settings.games < 1:
            raise VerdaxError(f"--games must select at least one game, not {settings.games}")
    elif settings.player is not None or settings.from_day or settings.from_step or RECORDED in names:
        raise VerdaxError(
            "--player, --from-day, --from-step and `recorded` need recorded games; give them with --ghosts"
        )
    check_save_settings(settings)
    if settings.save and not names:
        raise VerdaxError(f"--save {settings.save} has nothing to write, because this command plays no games")
