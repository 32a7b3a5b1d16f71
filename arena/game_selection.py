"""Ranking the losses of a match or the flips of a comparison, and saving the worst as replays."""

import itertools
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np

from verdax.arena.games import MatchResults
from verdax.arena.recorded_matches import RecordedMatch
from verdax.arena.replay_files import ReplayFiles
from verdax.arena.submissions import FailureEffect
from verdax.envs.common.errors import VerdaxError

DEFAULT_SAVE_LIMIT = 10  # games, or pairs of games; a replay takes up to 32 MB

SortKey = tuple[int, int]  # the worst game has the lowest
MatchAndGame = tuple[int, int]  # a match index and a game index


def find_losses(results: MatchResults) -> list[int]:
    """Return the indices of the games that the first player lost: forfeits, then from the lowest margin."""
    return [game for ((_, game),) in rank_losses([results])]


def find_flips(candidate: MatchResults, baseline: MatchResults) -> list[int]:
    """Return the indices of the games whose outcomes differ, from the worst change for `candidate`.

    They are ordered by the change in outcome, and then by the change in margin.
    """
    return [game for (_, game), _ in rank_flips([candidate, baseline], [(0, 1)])]


def save_losses(
    match: RecordedMatch,
    directory: str | os.PathLike[str],
    limit: int = DEFAULT_SAVE_LIMIT,
    *,
    overwrite: bool = False,
) -> list[Path]:
    """Save the first `limit` games of `find_losses` as replays in `directory`, and return their paths."""
    _check_arguments([match], limit)
    return save_selected_games([match], rank_losses([match.results])[:limit], directory, overwrite)


def save_flips(
    candidate: RecordedMatch,
    baseline: RecordedMatch,
    directory: str | os.PathLike[str],
    limit: int = DEFAULT_SAVE_LIMIT,
    *,
    overwrite: bool = False,
) -> list[Path]:
    """Save both versions of the first `limit` games of `find_flips` as replays in `directory`.

    The returned paths alternate between the candidate's version and the baseline's.
    """
    _check_arguments([candidate, baseline], limit)
    flips = rank_flips([candidate.results, baseline.results], [(0, 1)])
    return save_selected_games([candidate, baseline], flips[:limit], directory, overwrite)


def rank_losses(matches: Sequence[MatchResults]) -> list[tuple[MatchAndGame, ...]]:
    """Return the first player's losses in all `matches`, worst first, each as a group of one game."""
    losses: list[tuple[SortKey, tuple[MatchAndGame, ...]]] = []
    for match_index, results in enumerate(matches):
        margins = results.margins.tolist()
        for game in np.flatnonzero(results.outcomes < 0).tolist():
            is_played_out = results.get_effect(game, 0) is not FailureEffect.FORFEITED
            losses.append(((is_played_out, margins[game]), ((match_index, game),)))
    return [group for _, group in sorted(losses)]


def rank_flips(
    matches: Sequence[MatchResults], comparisons: Iterable[tuple[int, int]]
) -> list[tuple[MatchAndGame, ...]]:
    """Return the flips, worst first, each as the candidate's game and the baseline's.

    Each of `comparisons` holds the indices in `matches` of a candidate and its baseline.
    """
    flips: list[tuple[SortKey, tuple[MatchAndGame, ...]]] = []
    for candidate_index, baseline_index in comparisons:
        candidate, baseline = matches[candidate_index], matches[baseline_index]
        if _list_seatings(candidate) != _list_seatings(baseline):
            raise VerdaxError("Flips need `candidate` and `baseline` to be played on the same fixtures")
        outcome_changes = (candidate.outcomes - baseline.outcomes).tolist()
        margin_changes = (candidate.margins - baseline.margins).tolist()
        for game in np.flatnonzero(outcome_changes).tolist():
            group = (candidate_index, game), (baseline_index, game)
            flips.append(((outcome_changes[game], margin_changes[game]), group))
    return [group for _, group in sorted(flips)]


def save_selected_games(
    matches: Sequence[RecordedMatch],
    groups: Iterable[tuple[MatchAndGame, ...]],
    directory: str | os.PathLike[str],
    overwrite: bool = False,
    on_progress: Callable[[int], None] = lambda saved_count: None,
) -> list[Path]:
    """Save each game in `groups` once, from `matches`, and return the paths in the order of `groups`.

    `on_progress` receives the number of games saved so far.
    """
    selected = dict.fromkeys(match_and_game for group in groups for match_and_game in group)
    games_by_match = defaultdict(list)
    for match_index, game in selected:
        games_by_match[match_index].append(game)
    # All paths are checked before the first is written.
    replay_files = {
        index: ReplayFiles(
            directory,
            matches[index].results.fixtures,
            matches[index].names,
            games,
            prefix=get_file_prefix(index, len(matches)),
            overwrite=overwrite,
        )
        for index, games in games_by_match.items()
    }
    saved_counts = itertools.count(1)
    for index, match_files in replay_files.items():
        matches[index].write_replays(match_files, on_save=lambda: on_progress(next(saved_counts)))
    return [replay_files[index].paths[game] for index, game in selected if game in replay_files[index].paths]


def get_file_prefix(match_index: int, match_count: int) -> str:
    """Return the start of the names of the replay files of one of `match_count` matches."""
    return f"match-{match_index}-game" if match_count > 1 else "game"


def _list_seatings(results: MatchResults) -> list[tuple[int, int]]:
    return [(fixture.seed, fixture.seat) for fixture in results.fixtures]


def _check_arguments(matches: Sequence[RecordedMatch], limit: int) -> None:
    if any(isinstance(match, MatchResults) for match in matches):
        raise VerdaxError("The result of `play` holds no commands to save; call `record_match` instead")
    if limit < 1:
        raise VerdaxError(f"limit must be at least 1, not {limit}")
