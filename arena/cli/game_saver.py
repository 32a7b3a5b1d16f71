"""The options `--save`, `--save-games` and `--save-limit`, for all matches of one command."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from verdax.arena.cli.settings import MatchSettings
from verdax.arena.common.progress import print_status, show_progress
from verdax.arena.fixtures import Fixture
from verdax.arena.game_selection import (
    DEFAULT_SAVE_LIMIT,
    get_file_prefix,
    rank_flips,
    rank_losses,
    save_selected_games,
)
from verdax.arena.games import MatchResults, Player, play
from verdax.arena.games.callbacks import ProgressCallback
from verdax.arena.recorded_matches import RecordedMatch, record_match
from verdax.arena.replay_files import PlayerNames, ReplayFiles
from verdax.envs.common.errors import VerdaxError


class _DeferredErrorReplayFiles(ReplayFiles):
    """Stores the first error of a write in `write_error`, so that the match can finish."""

    write_error: VerdaxError | OSError | None = None

    def save_game(self, *arguments: Any, **options: Any) -> None:
        if self.write_error is None:
            try:
                super().save_game(*arguments, **options)
            except (VerdaxError, OSError) as error:
                self.write_error = error


class GameSaver:
    """Plays the matches of a command so that the games that `settings` selects can be saved.

    Games that are selected by index are written during play. Losses and flips are written by `save_games`.
    The constructor raises any error that it can predict, and `save_games` any other, such as a full disk.

    Args:
        settings: The command's options, checked by `check_save_settings`.
        fixtures: The games of every match.
        match_names: The players' names in each match.
        comparisons: The match indices of each candidate and its baseline, for `flips`.
    """

    def __init__(
        self,
        settings: MatchSettings,
        fixtures: Sequence[Fixture],
        match_names: Sequence[PlayerNames],
        comparisons: Sequence[tuple[int, int]],
    ) -> None:
        self._settings, self._fixtures = settings, fixtures
        self._match_names, self._comparisons = match_names, comparisons
        self._criterion = _get_criterion(settings)
        if self._criterion == "flips" and not comparisons:
            raise VerdaxError("--save-games flips needs a candidate and a baseline; use `compare`")
        self._replay_files: dict[int, _DeferredErrorReplayFiles] = {}  # by match index
        self._recorded_matches: list[RecordedMatch] = []
        if settings.save is None:
            return
        # A criterion may select any game, so the paths of all are checked.
        games = None if self._criterion else list(map(int, settings.save_games))
        for index, names in enumerate(match_names):
            prefix = get_file_prefix(index, len(match_names))
            replay_files = _DeferredErrorReplayFiles(settings.save, fixtures, names, games, prefix=prefix)
            if not self._criterion:
                self._replay_files[index] = replay_files

    def play_match(
        self, index: int, first: Player, second: Player, on_progress: ProgressCallback, record_ledger: bool
    ) -> MatchResults:
        """Play the match `index`. Call it for each match in order."""
        if not self._criterion:
            replay_files = self._replay_files.get(index)
            return play(first, second, self._fixtures, replay_files, on_progress, record_ledger=record_ledger)
        match = record_match(
            first, second, self._fixtures, self._match_names[index], on_progress, record_ledger=record_ledger
        )
        self._recorded_matches.append(match)
        return match.results

    def save_games(self) -> list[Path]:
        """Write the selected losses or flips after the last match, and return all saved paths."""
        if self._settings.save is None or not self._criterion:
            for files in self._replay_files.values():
                if files.write_error:
                    raise files.write_error
            return [path for files in self._replay_files.values() for path in files.paths.values()]
        results = [match.results for match in self._recorded_matches]
        groups = (
            rank_flips(results, self._comparisons) if self._criterion == "flips" else rank_losses(results)
        )
        limit = self._settings.save_limit or DEFAULT_SAVE_LIMIT
        if not groups:
            print_status(f"There are no {self._criterion} to save")
        elif len(groups) > limit:
            print_status(f"Saving the worst {limit:,} of {len(groups):,} {self._criterion}; see --save-limit")
        file_count = len({game for group in groups[:limit] for game in group})
        with show_progress("Saving", file_count, "replay") as progress:
            return save_selected_games(
                self._recorded_matches, groups[:limit], self._settings.save, on_progress=progress.update
            )


def check_save_settings(settings: MatchSettings) -> None:
    """Raise if the options of `settings` that save games conflict."""
    criterion, selection = _get_criterion(settings), " ".join(map(str, settings.save_games))
    if settings.save is None and settings.save_games != MatchSettings.save_games:
        raise VerdaxError(f"--save-games {selection} needs an output directory; give it with --save")
    if criterion and len(settings.save_games) > 1:
        raise VerdaxError(f"--save-games takes indices, or `losses`, or `flips`, not {selection}")
    if settings.save_limit is not None and not criterion:
        raise VerdaxError(f"--save-limit {settings.save_limit} needs --save-games losses or flips")


def _get_criterion(settings: MatchSettings) -> str | None:
    return next((value for value in settings.save_games if isinstance(value, str)), None)
