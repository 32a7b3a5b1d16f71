"""The variance components of results: how much is due to the game's randomness, and to the players."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy import sparse

from verdax.arena.games import MatchResults
from verdax.arena.match import MatchDiagnostics
from verdax.arena.pages import BaseReport, Chart, Page
from verdax.envs.common.errors import VerdaxError
from verdax.envs.kaggriculture.replays.recordings import Recording, replay

VARIANCE_SOURCES = ("game", "agent", "opponent", "rest")
# Players are pooled into one if they are not among the most frequent, or have too few results to be
# distinguished from noise.
MAX_DISTINCT_PLAYERS = 1000
MIN_RESULTS_PER_PLAYER = 5
_MARGIN_NOTE = "What a game gives both players cancels in the margin. Luck that favours one is in the rest."

Labels = Sequence[Hashable]


class _GameSample(NamedTuple):
    seed: int
    players: tuple[str, str]
    money: Int[np.ndarray, " player"]  # in the order of `players`


class VarianceSplit(BaseReport):
    """The report of `eval.py variance`."""

    results: int  # one for each player of each game
    agents: int
    money: dict[str, float]  # the fraction of the variance for each of VARIANCE_SOURCES
    margin: dict[str, float]  # as for `money`
    troubles: MatchDiagnostics

    @classmethod
    def of(cls, matches: Mapping[tuple[str, str], MatchResults]) -> "VarianceSplit":
        """Analyze `matches`, a round robin with mirror matches keyed by pairs of names. A seed is a game."""
        games = [
            _GameSample(fixture.seed, pairing, money)
            for pairing, results in matches.items()
            for fixture, money in zip(results.fixtures, results.money, strict=True)
        ]
        diagnostics = MatchDiagnostics.from_matches(
            *((results, *pairing) for pairing, results in matches.items())
        )
        return cls._from_games(games, diagnostics)

    @classmethod
    def of_recordings(cls, recordings: Sequence[Recording]) -> "VarianceSplit":
        """Analyze the results of the players in `recordings`."""
        games = [
            _GameSample(recording.seed, recording.players, money)
            for recording, money in zip(recordings, replay(recordings).money, strict=True)
        ]
        return cls._from_games(games, MatchDiagnostics.from_matches())

    @classmethod
    def _from_games(cls, games: Sequence[_GameSample], diagnostics: MatchDiagnostics) -> "VarianceSplit":
        rows = [(game, side) for game in games for side in (0, 1)]
        seeds = [game.seed for game, _ in rows]
        agents = [game.players[side] for game, side in rows]
        opponents = [game.players[1 - side] for game, side in rows]
        money = np.array([game.money[side] for game, side in rows], float)
        margins = np.array([game.money[side] - game.money[1 - side] for game, side in rows], float)

        seed_count, result_counts = len(set(seeds)), Counter(agents)
        if seed_count < 2 or len(result_counts) < 2:
            raise VerdaxError(
                "A variance split needs at least two seeds and two players, "
                f"not {seed_count} and {len(result_counts)}"
            )
        if max(result_counts.values()) < MIN_RESULTS_PER_PLAYER:
            raise VerdaxError(
                f"A variance split needs a player with {MIN_RESULTS_PER_PLAYER} results or more, "
                f"but the maximum is {max(result_counts.values())}"
            )
        return cls(
            results=len(rows),
            agents=len(result_counts),
            money=estimate_variance_fractions(money, seeds, agents, opponents),
            margin=estimate_variance_fractions(margins, seeds, agents, opponents),
            troubles=diagnostics,
        )

    def page(self) -> Page:
        """Lay out a table and a bar chart of the variance fractions."""
        table = [["Source", "Money", "Margin"]]
        for source in VARIANCE_SOURCES:
            table.append([source.capitalize(), f"{self.money[source]:.1%}", f"{self.margin[source]:.1%}"])
        has_variance = any(self.money.values())
        chart = (
            Chart("Where results differ", self._draw_fractions) if has_variance else "All results are equal."
        )
        title = f"Variance in {self.results:,} results of {self.agents:,} players"
        return Page(title, [table, _MARGIN_NOTE, *self.troubles.format_paragraphs(), chart])

    def _draw_fractions(self, axes: Any) -> None:
        positions = np.arange(len(VARIANCE_SOURCES))
        for offset, label, fractions in ((-0.2, "Money", self.money), (0.2, "Margin", self.margin)):
            axes.bar(positions + offset, 100 * np.array(list(fractions.values())), 0.4, label=label)
        axes.set_xticks(range(len(VARIANCE_SOURCES)), VARIANCE_SOURCES)
        axes.set_ylabel("Share of the variance (%)")
        axes.legend()


def estimate_variance_fractions(
    values: Float[np.ndarray, " row"], games: Labels, agents: Labels, opponents: Labels
) -> dict[str, float]:
    """Return the fraction of the variance of `values` for each source, by Henderson's third method.

    `games`, `agents` and `opponents` label the rows. The players have fixed effects. The game has a random
    effect, whose variance follows from the correlation of the residuals within a game. Unlike R², this
    subtracts what a source explains by chance, which is half of the variance for games of two rows.
    """
    if not np.ptp(values):  # only rounding errors would be left to split
        return dict.fromkeys(VARIANCE_SOURCES, 0.0)
    row_count = len(values)
    game_design = _encode_one_hot(games, max_labels=row_count, min_count=1)
    role_designs = [
        _encode_one_hot(labels, MAX_DISTINCT_PLAYERS, MIN_RESULTS_PER_PLAYER)
        for labels in (agents, opponents)
    ]

    # Fit the players' fixed effects by least squares.
    design = sparse.hstack(role_designs, format="csr")
    gram = design.T @ design
    gram_inverse = np.linalg.pinv(gram.toarray(), rcond=1e-10, hermitian=True)
    effects = gram_inverse @ (design.T @ values)
    residuals = values - design @ effects

    # Equate two sums of squared residuals, by row and by game, with their expectations, which are linear in
    # the variances of the game and of the noise.
    design_by_game, game_sizes = game_design.T @ design, game_design.sum(axis=0)
    leakage = gram_inverse @ (design_by_game.T @ design_by_game)  # of the game effects into `effects`
    degrees_of_freedom = row_count - np.trace(gram_inverse @ gram)
    cross_coefficient = row_count - np.trace(leakage)
    game_coefficient = (
        game_sizes @ game_sizes
        - 2 * np.trace(gram_inverse @ (design_by_game.T * game_sizes @ design_by_game))
        + (leakage * leakage.T).sum()
    )
    coefficients = [[cross_coefficient, degrees_of_freedom], [game_coefficient, cross_coefficient]]
    sums_of_squares = residuals @ residuals, ((game_design.T @ residuals) ** 2).sum()
    (game_variance, noise_variance), *_ = np.linalg.lstsq(coefficients, sums_of_squares)

    # Take the variance of each role's effects over the rows, corrected for their estimation error.
    second_moments = (
        np.outer(effects, effects) - game_variance * leakage @ gram_inverse - noise_variance * gram_inverse
    )
    role_variances, start = [], 0
    for role_design in role_designs:
        weights = role_design.sum(axis=0) / row_count
        stop = start + len(weights)
        role_moments = second_moments[start:stop, start:stop]
        role_variances.append(weights @ role_moments.diagonal() - weights @ role_moments @ weights)
        start = stop

    # A negative estimate, such as the game's for the margin, counts as zero.
    variances = np.clip([game_variance, *role_variances, noise_variance + min(game_variance, 0)], 0, None)
    return dict(zip(VARIANCE_SOURCES, (variances / (variances.sum() or 1)).tolist(), strict=True))


def _encode_one_hot(labels: Labels, max_labels: int, min_count: int) -> sparse.csr_array:
    """Encode `labels`. Those past the `max_labels` most frequent, or under `min_count`, share a column."""
    frequent_labels = (
        label for label, count in Counter(labels).most_common(max_labels) if count >= min_count
    )
    column_by_label = {label: column for column, label in enumerate(frequent_labels)}
    columns = [column_by_label.get(label, len(column_by_label)) for label in labels]
    return sparse.csr_array((np.ones(len(labels)), (np.arange(len(labels)), columns)))
