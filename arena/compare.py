"""A paired test of whether a candidate is better than a baseline, from results on the same fixtures."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, Self

import msgspec
import numpy as np
from jaxtyping import Float, Int

from verdax.arena.fixtures import Fixture
from verdax.arena.games import MatchResults
from verdax.arena.match import MatchDiagnostics, average_by_seed, count_outcomes
from verdax.arena.pages import BaseReport, Chart, Page, TableRows, create_histogram, dollars
from verdax.arena.reporting.statistics import (
    MIN_FLIPS,
    SIGNIFICANCE_LEVEL,
    PairedDifference,
    SignTestResult,
    compute_paired_difference,
    compute_sign_test,
    format_p_value,
)
from verdax.envs.common.errors import VerdaxError
from verdax.envs.common.formatting import format_count
from verdax.envs.kaggriculture.configuration import Configuration

_SIGN_TEST_LABELS = {"wins": "Wins, as flips", "margin": "Margin, seeds up/down"}


class SeedPair(msgspec.Struct):
    """Means over the games of one seed. Each pair holds the candidate's, then the baseline's."""

    seed: int
    wins: tuple[float, float]
    money: tuple[float, float]
    margin: tuple[float, float]
    score: tuple[float, float]  # 1 for a win, 0.5 for a draw and 0 for a loss


class _SeedMeans(NamedTuple):
    """The measures of a `SeedPair`, for one version on all seeds."""

    wins: Float[np.ndarray, " seed"]
    money: Float[np.ndarray, " seed"]
    margin: Float[np.ndarray, " seed"]
    score: Float[np.ndarray, " seed"]

    @classmethod
    def from_matches(cls, matches: Sequence[MatchResults], outcomes: Int[np.ndarray, "match game"]) -> Self:
        money = np.array([results.money for results in matches])  # [match, game, side]
        measures = outcomes > 0, money[..., 0], money[..., 0] - money[..., 1], (outcomes + 1) / 2
        # The sums are exact, so equal totals on a seed remain a tie after the divisions.
        return cls(*(average_by_seed(matches[0], values.sum(axis=0)) / len(matches) for values in measures))


class Comparison(BaseReport):
    """The report of `eval.py compare`. Each pair holds the candidate's value, then the baseline's."""

    players: tuple[str, str, str]  # candidate, baseline and opponent
    pinned: bool  # whether both met the same shops and weeds
    games: int  # per version
    pairs: int  # the number of seeds
    gained: int  # seeds on which the candidate scored more than the baseline, with a draw as one half
    lost: int  # seeds on which it scored less
    p_value: float  # of the two-sided sign test on `gained` and `lost`
    verdict: str  # better, worse or unclear, by the sign test that `decided_by` names
    decided_by: Literal["wins", "margin"]
    more_seeds: int | None  # that the test of wins needs at the observed rates; None if they are equal
    margin_signs: SignTestResult  # on the seeds where the candidate's margin was higher or lower
    wins: tuple[int, int]
    draws: tuple[int, int]
    losses: tuple[int, int]
    mean_money: tuple[float, float]
    money: PairedDifference  # candidate minus baseline
    margin: PairedDifference  # candidate minus baseline
    results: list[SeedPair]
    troubles: MatchDiagnostics

    @classmethod
    def of(
        cls,
        candidate: MatchResults,
        baseline: MatchResults,
        names: tuple[str, str, str] = ("candidate", "baseline", "opponent"),
    ) -> "Comparison":
        """Compare `candidate` with `baseline`, played against one opponent. `names` labels all three."""
        candidate_name, baseline_name, opponent = names
        return cls.pool_opponents({opponent: candidate}, {opponent: baseline}, candidate_name, baseline_name)

    @classmethod
    def pool_opponents(
        cls,
        candidate: Mapping[str, MatchResults],
        baseline: Mapping[str, MatchResults],
        candidate_name: str,
        baseline_name: str,
    ) -> "Comparison":
        """Compare the matches of `candidate` and `baseline`, both keyed by the same opponents' names.

        One sample is the mean over all seats and opponents of a seed, since those games are correlated.
        """
        candidate_matches, baseline_matches = list(candidate.values()), list(baseline.values())
        fixtures = candidate_matches[0].fixtures
        fixture_keys = _get_fixture_keys(fixtures)
        all_matches = *candidate_matches, *baseline_matches
        if any(_get_fixture_keys(results.fixtures) != fixture_keys for results in all_matches):
            raise VerdaxError(
                "A comparison is paired, so `candidate` and `baseline` must be played on the same fixtures"
            )
        candidate_outcomes = np.array([results.outcomes for results in candidate_matches])
        baseline_outcomes = np.array([results.outcomes for results in baseline_matches])
        candidate_means = _SeedMeans.from_matches(candidate_matches, candidate_outcomes)
        baseline_means = _SeedMeans.from_matches(baseline_matches, baseline_outcomes)
        margin_changes = candidate_means.margin - baseline_means.margin
        flips = compute_sign_test(candidate_means.score - baseline_means.score)
        margin_signs = compute_sign_test(margin_changes)
        wins, draws, losses = zip(
            count_outcomes(candidate_outcomes), count_outcomes(baseline_outcomes), strict=True
        )

        total_score_change = int(candidate_outcomes.sum() - baseline_outcomes.sum()) / 2
        # Exchanging the versions on any subset of seeds leaves the number of flips unchanged, so choosing
        # the test by that number preserves its significance level.
        is_decided_by_wins = flips.gained + flips.lost >= MIN_FLIPS
        if is_decided_by_wins:
            verdict = _get_sign_test_verdict(flips, [total_score_change])
        else:
            candidate_losses, baseline_losses = losses
            total_gains = [total_score_change, baseline_losses - candidate_losses, margin_changes.sum()]
            verdict = _get_sign_test_verdict(margin_signs, total_gains)

        seeds = list(dict.fromkeys(fixture.seed for fixture in fixtures))
        return cls(
            players=(candidate_name, baseline_name, ", ".join(candidate)),
            pinned=fixtures[0].pinned,
            games=candidate_outcomes.size,
            pairs=len(seeds),
            gained=flips.gained,
            lost=flips.lost,
            p_value=flips.p_value,
            verdict=verdict,
            decided_by="wins" if is_decided_by_wins else "margin",
            more_seeds=flips.more_needed,
            margin_signs=margin_signs,
            wins=wins,
            draws=draws,
            losses=losses,
            mean_money=(_compute_mean_money(candidate_matches), _compute_mean_money(baseline_matches)),
            money=compute_paired_difference(candidate_means.money - baseline_means.money),
            margin=compute_paired_difference(margin_changes),
            results=_create_seed_pairs(seeds, candidate_means, baseline_means),
            troubles=MatchDiagnostics.from_matches(
                *((results, candidate_name, opponent) for opponent, results in candidate.items()),
                *((results, baseline_name, opponent) for opponent, results in baseline.items()),
            ),
        )

    def get_deciding_test(self) -> SignTestResult:
        """Return the sign test that `decided_by` names."""
        return self.margin_signs if self.decided_by == "margin" else self._get_flip_test()

    def _get_flip_test(self) -> SignTestResult:
        return SignTestResult(self.gained, self.lost, self.p_value, self.more_seeds)

    def page(self) -> Page:
        """Lay out the totals, the tests and histograms of the paired changes."""
        candidate, baseline, opponent = self.players
        notes = []
        if self.decided_by == "margin":
            notes.append(
                f"{format_count(self.gained + self.lost, 'seed')} flipped and a test of wins needs "
                f"{MIN_FLIPS}, so the verdict is by the margin against {opponent}."
            )
        if self.more_seeds or self.money.more_needed or self.margin.more_needed:
            unit = "games" if self.games > self.pairs else "game"
            notes.append(f"Each seed takes {self.games / self.pairs:.3g} {unit}.")
        return Page(
            f"{candidate} compared with {baseline}: {self.verdict} in {self.decided_by}",
            [
                f"Each played {format_count(self.games, 'game')} on {format_count(self.pairs, 'seed')} "
                f"against {opponent}, with {describe_luck(self.pinned)}.",
                self._tabulate_totals(),
                self._tabulate_tests(),
                *notes,
                *self.troubles.format_paragraphs(),
                _create_change_histogram("own money", [pair.money for pair in self.results]),
                _create_change_histogram("margin", [pair.margin for pair in self.results]),
            ],
        )

    def _tabulate_totals(self) -> TableRows:
        rows = [["", "Wins", "Draws", "Losses", "Mean money"]]
        for index, role in enumerate(("Candidate", "Baseline")):
            counts = (f"{pair[index]:,}" for pair in (self.wins, self.draws, self.losses))
            rows.append([f"{role}: {self.players[index]}", *counts, dollars(self.mean_money[index])])
        return rows

    def _tabulate_tests(self) -> TableRows:
        sign_tests = {"wins": self._get_flip_test()}
        if self.decided_by == "margin":
            sign_tests["margin"] = self.margin_signs
        rows = [["Candidate less baseline", "Change", "95% interval", "p", "Verdict"]]
        for measure, test in sign_tests.items():
            verdict = self.verdict if measure == self.decided_by else "unclear"
            change, p_value = f"+{test.gained}/-{test.lost}", format_p_value(test.p_value)
            rows.append(
                [_SIGN_TEST_LABELS[measure], change, "", p_value, _format_verdict(verdict, test.more_needed)]
            )
        for label, difference in (("Own money", self.money), ("Margin", self.margin)):
            verdict = _get_verdict(difference.mean, difference.p_value)
            rows.append(
                [label, *difference.format_cells("+,.0f"), _format_verdict(verdict, difference.more_needed)]
            )
        return rows


def describe_luck(pinned: bool) -> str:
    """Return the phrase for the luck of a comparison that is `pinned`, or official."""
    return "the same towns and weed luck" if pinned else "the official draw of shops and weeds"


def _get_fixture_keys(fixtures: Sequence[Fixture]) -> list[tuple[int, int, bool, Configuration]]:
    return [(fixture.seed, fixture.seat, fixture.pinned, fixture.configuration) for fixture in fixtures]


def _compute_mean_money(matches: Sequence[MatchResults]) -> float:
    return float(np.mean([results.money[:, 0] for results in matches]))


def _create_seed_pairs(seeds: Sequence[int], candidate: _SeedMeans, baseline: _SeedMeans) -> list[SeedPair]:
    means = np.transpose([candidate, baseline]).tolist()  # [seed, measure, version]
    return [
        SeedPair(seed, tuple(wins), tuple(money), tuple(margin), tuple(score))
        for seed, (wins, money, margin, score) in zip(seeds, means, strict=True)
    ]


def _create_change_histogram(measure: str, pairs: Sequence[tuple[float, float]]) -> Chart:
    changes = [candidate - baseline for candidate, baseline in pairs]
    return create_histogram(f"Change in {measure}", "Candidate less baseline ($)", "Seeds", changes)


def _get_sign_test_verdict(test: SignTestResult, total_gains: Sequence[float]) -> str:
    """A sign test ignores magnitudes, so its verdict is unclear if any of `total_gains` contradicts it."""
    direction = test.gained - test.lost
    is_contradicted = any(direction * gain < 0 for gain in total_gains)
    return "unclear" if is_contradicted else _get_verdict(direction, test.p_value)


def _get_verdict(change: float, p_value: float) -> str:
    if p_value >= SIGNIFICANCE_LEVEL:
        return "unclear"
    return "better" if change > 0 else "worse"


def _format_verdict(verdict: str, more_seeds: int | None) -> str:
    if more_seeds is None:
        return "no difference seen"
    if more_seeds:
        return f"{verdict}: needs about {format_count(more_seeds, 'more seed')}"
    return "unclear: the totals disagree" if verdict == "unclear" else verdict
