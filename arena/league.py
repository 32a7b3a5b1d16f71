"""The report of a round robin, with Bradley-Terry ratings on the Elo scale."""

import itertools
import math
from collections.abc import Mapping

import msgspec
import numpy as np
from jaxtyping import Float, Int
from scipy import optimize, special

from verdax.arena.games import MatchResults
from verdax.arena.match import MatchDiagnostics, average_by_seed, count_outcomes
from verdax.arena.pages import BaseReport, Page, dollars, interval_chart
from verdax.arena.reporting.statistics import SIGNIFICANCE_LEVEL, Interval, format_interval
from verdax.envs.common.formatting import format_count

BOOTSTRAP_SAMPLE_COUNT = 1000
_ELO_PER_LOG_ODDS = 400 / math.log(10)


class Standing(msgspec.Struct):
    """One player's rating and totals."""

    name: str
    rating: float  # the mean rating is 0, and a gap of 400 points means odds of 10 to 1
    interval: Interval
    wins: int
    draws: int
    losses: int
    mean_money: float
    scores: dict[str, float]  # by opponent, with a draw as one half


class League(BaseReport):
    """The report of `eval.py league`."""

    seeds: int
    standings: list[Standing]  # in descending order of rating
    troubles: MatchDiagnostics
    missing: list[tuple[str, str]]  # the matches that a stored league has yet to play

    @classmethod
    def of(cls, matches: Mapping[tuple[str, str], MatchResults]) -> "League":
        """Rate the players of `matches`, which are keyed by pairs of names and share their fixtures."""
        names = list(dict.fromkeys(itertools.chain(*matches)))
        pairs = np.array([[names.index(name) for name in pairing] for pairing in matches])
        scores = np.array(
            [average_by_seed(results, (results.outcomes + 1) / 2) for results in matches.values()]
        )
        ratings, bootstrap_ratings = _estimate_ratings(pairs, scores)
        intervals = np.quantile(
            bootstrap_ratings, [SIGNIFICANCE_LEVEL / 2, 1 - SIGNIFICANCE_LEVEL / 2], axis=0
        ).T
        standings = [
            _create_standing(name, rating, tuple(interval), matches)
            for name, rating, interval in zip(names, ratings.tolist(), intervals.tolist(), strict=True)
        ]
        return cls(
            seeds=scores.shape[1],
            standings=sorted(standings, key=lambda standing: -standing.rating),
            troubles=MatchDiagnostics.from_matches(
                *((results, *pairing) for pairing, results in matches.items())
            ),
            missing=[],
        )

    def page(self) -> Page:
        """Lay out the standings, the cross table and a chart of the ratings."""
        names = [standing.name for standing in self.standings]
        rating_table = [["Player", "Rating", "95% interval", "Wins", "Draws", "Losses", "Mean money"]]
        cross_table = [["Score against", *(f"#{rank}" for rank in range(1, len(names) + 1))]]
        for rank, standing in enumerate(self.standings, 1):
            label = f"#{rank} {standing.name}"
            rating, interval = f"{standing.rating:+z.0f}", format_interval(standing.interval, "+z.0f")
            counts = (f"{count:,}" for count in (standing.wins, standing.draws, standing.losses))
            rating_table.append([label, rating, interval, *counts, dollars(standing.mean_money)])
            scores = (f"{standing.scores[name]:.0%}" if name in standing.scores else "-" for name in names)
            cross_table.append([label, *scores])
        ratings = [standing.rating for standing in self.standings]
        intervals = [standing.interval for standing in self.standings]
        chart = interval_chart("Ratings", "Elo", names, ratings, intervals)
        notes = self.troubles.format_paragraphs()
        if self.missing:
            notes.insert(0, f"Not played yet: {', '.join(map(' against '.join, self.missing))}.")
        return Page(
            f"League of {len(names)} players on {format_count(self.seeds, 'seed')}",
            [rating_table, cross_table, *notes, chart],
        )


def _create_standing(
    name: str, rating: float, interval: Interval, matches: Mapping[tuple[str, str], MatchResults]
) -> Standing:
    outcomes_by_opponent, money_by_opponent = {}, {}
    for pairing, results in matches.items():
        for side, sign in ((0, 1), (1, -1)):
            if pairing[side] == name:
                opponent = pairing[1 - side]
                outcomes_by_opponent[opponent] = sign * results.outcomes
                money_by_opponent[opponent] = results.money[:, side]
    outcomes = np.array(list(outcomes_by_opponent.values()))  # [opponent, game]
    wins, draws, losses = count_outcomes(outcomes)
    mean_money = float(np.mean(list(money_by_opponent.values())))
    scores = dict(zip(outcomes_by_opponent, ((outcomes.mean(axis=1) + 1) / 2).tolist(), strict=True))
    return Standing(name, rating, interval, wins, draws, losses, mean_money, scores)


def _estimate_ratings(
    pairs: Int[np.ndarray, "pair 2"], scores: Float[np.ndarray, "pair seed"]
) -> tuple[Float[np.ndarray, " player"], Float[np.ndarray, "sample player"]]:
    """Return the ratings, and a Bayesian bootstrap of them over seeds.

    As a prior, each pair gets one pseudo-win and one pseudo-loss, so an unbeaten player's rating is finite.
    """
    player_count, (pair_count, seed_count) = pairs.max() + 1, scores.shape
    identity = np.eye(player_count)
    design = identity[pairs[:, 0]] - identity[pairs[:, 1]]  # [pair, player]

    def fit_ratings(
        seed_weights: Float[np.ndarray, " seed"], prior_weights: Float[np.ndarray, "2 pair"]
    ) -> Float[np.ndarray, " player"]:
        prior_wins = prior_weights[0]
        win_rates = (scores @ seed_weights + prior_wins) / (seed_weights.sum() + prior_weights.sum(axis=0))

        def compute_loss_and_gradient(strengths: np.ndarray) -> tuple[float, np.ndarray]:
            log_odds = design @ strengths
            loss = (np.logaddexp(0, log_odds) - win_rates * log_odds).sum()
            return loss, (special.expit(log_odds) - win_rates) @ design

        solution = optimize.minimize(
            compute_loss_and_gradient, np.zeros(player_count), jac=True, options={"gtol": 1e-9}
        )
        return _ELO_PER_LOG_ODDS * (solution.x - solution.x.mean())

    rng = np.random.default_rng(0)
    bootstrap_ratings = [
        fit_ratings(rng.standard_exponential((seed_count,)), rng.standard_exponential((2, pair_count)))
        for _ in range(BOOTSTRAP_SAMPLE_COUNT)
    ]
    return fit_ratings(np.ones(seed_count), np.ones((2, pair_count))), np.array(bootstrap_ratings)
