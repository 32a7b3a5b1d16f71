"""Selecting and ranking the players of recorded games."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from verdax.envs.common.errors import VerdaxError
from verdax.envs.kaggriculture.catalog import PLAYER_COUNT
from verdax.envs.kaggriculture.replays.players import create_unknown_player_error, find_player_seats
from verdax.envs.kaggriculture.replays.recordings import Recording

RecordedSeats = Sequence[tuple[Recording, int]]


def select_seats(
    games: Sequence[Recording], players: Sequence[str] = (), winners: bool = False
) -> RecordedSeats:
    """Return the `(game, seat)` pairs of `players` in `games`, or of every player if `players` is empty.

    Seats that crashed are excluded, and with `winners` so are those that did not win. Raises `VerdaxError`
    if a player is unknown or no seat remains.
    """
    for player in players:
        if not any(find_player_seats(game, player) for game in games):
            raise create_unknown_player_error(games, player)

    def is_selected(game: Recording, seat: int) -> bool:
        if players and not any(seat in find_player_seats(game, player) for player in players):
            return False
        if game.crashes[seat] is not None or len(game.commands) == 0:
            return False
        return not winners or get_outcome(game, seat) > 0

    seats = [(game, seat) for game in games for seat in range(PLAYER_COUNT) if is_selected(game, seat)]
    if not seats:
        subject = ", ".join(players) or "Every player"
        reason = "crashed or did not win" if winners else "crashed"
        raise VerdaxError(f"{subject} {reason} in every game")
    return seats


def get_outcome(game: Recording, seat: int) -> int:
    """Return 1 if `seat` won `game`, 0 for a draw and -1 if it lost. A player without a reward has lost."""
    own, other = (
        -np.inf if reward is None else reward for reward in (game.rewards[seat], game.rewards[1 - seat])
    )
    return (own > other) - (own < other)


def rank_players(seats: RecordedSeats, best_player: str | None = None) -> list[str]:
    """Return the labels of the players in `seats`, best first. `best_player`, if given, is moved first.

    The order is by the lower bound of the 95% Wilson interval of the score, so that a few lucky games do not
    outrank many good ones.
    """
    scores = defaultdict(list)
    for game, seat in seats:
        scores[game.players[seat]].append((1 + get_outcome(game, seat)) / 2)
    ranking = sorted(scores, key=lambda label: (-_get_wilson_bound(scores[label]), label))
    if best_player is None:
        return ranking
    labels = [game.players[seat] for game, seat in seats if seat in find_player_seats(game, best_player)]
    if not labels:
        raise VerdaxError(
            f"play_as is {best_player!r}, which is not among the players to learn from; "
            f"the best are {', '.join(map(repr, ranking[:8]))}"
        )
    return list(dict.fromkeys([labels[0], *ranking]))


def _get_wilson_bound(scores: Sequence[float], z: float = 1.96) -> float:
    """Return the lower bound of the Wilson interval of the mean of `scores`, at `z` standard deviations."""
    mean, weight = float(np.mean(scores)), z**2 / len(scores)
    return (mean + weight / 2 - (weight * mean * (1 - mean) + weight**2 / 4) ** 0.5) / (1 + weight)
