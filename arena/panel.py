"""Several candidates against one baseline on a panel of opponents, with a correction for multiple tests."""

import itertools
from collections.abc import Mapping, Sequence

import msgspec

from verdax.arena.compare import Comparison, describe_luck
from verdax.arena.games import MatchResults
from verdax.arena.match import MatchDiagnostics
from verdax.arena.pages import BaseReport, Chart, Page, PagePart, TableRows, dollars, interval_chart
from verdax.arena.reporting.statistics import (
    MIN_FLIPS,
    SIGNIFICANCE_LEVEL,
    adjust_p_values,
    format_interval,
    format_p_value,
)
from verdax.envs.common.errors import VerdaxError
from verdax.envs.common.formatting import format_count

_TEST_COLUMNS = "Seeds up/down", "p", "Adjusted p", "Verdict"


class CorrectedTest(msgspec.Struct):
    """One comparison of a family, after Holm's correction."""

    verdict: str  # better, worse or unclear
    adjusted_p_value: float  # of the sign test that `uncorrected.decided_by` names
    uncorrected: Comparison

    def format_cells(self) -> list[str]:
        """Format the test as table cells under `_TEST_COLUMNS`."""
        test = self.uncorrected.get_deciding_test()
        verdict = self.verdict
        if verdict == "unclear" and self.adjusted_p_value < SIGNIFICANCE_LEVEL:
            verdict = "unclear: the totals disagree"
        return [
            f"+{test.gained}/-{test.lost} in {self.uncorrected.decided_by}",
            format_p_value(test.p_value),
            format_p_value(self.adjusted_p_value),
            verdict,
        ]


class CandidateResult(CorrectedTest):
    """One candidate's test on the whole panel, and its tests against each opponent."""

    name: str
    by_opponent: dict[str, CorrectedTest]


class PanelComparison(BaseReport):
    """The report of `eval.py compare` for several candidates or several opponents."""

    baseline: str
    opponents: list[str]
    pinned: bool  # whether all players met the same shops and weeds
    games: int  # per player and opponent
    pairs: int  # the number of seeds
    candidates: list[CandidateResult]  # in the order given
    troubles: MatchDiagnostics

    @classmethod
    def of(cls, matches: Mapping[tuple[str, str], MatchResults], baseline: str) -> "PanelComparison":
        """Compare every other player of `matches` with the one named `baseline`.

        `matches` is keyed by (player, opponent), and has every combination of them on the same fixtures.
        The candidates' tests on the whole panel are one family, and all tests by opponent are another.
        """
        players = list(dict.fromkeys(player for player, _ in matches))
        opponents = list(dict.fromkeys(opponent for _, opponent in matches))
        if baseline not in players or len(players) < 2:
            raise VerdaxError(
                f"`matches` needs the baseline {baseline!r} and a candidate, but its players are {players}"
            )
        for pairing in itertools.product(players, opponents):
            if pairing not in matches:
                raise VerdaxError(f"`matches` lacks {pairing}; every player must play every opponent")
        candidates = [player for player in players if player != baseline]

        def compare_candidate(candidate: str, panel: Sequence[str]) -> Comparison:
            candidate_matches = {opponent: matches[candidate, opponent] for opponent in panel}
            baseline_matches = {opponent: matches[baseline, opponent] for opponent in panel}
            return Comparison.pool_opponents(candidate_matches, baseline_matches, candidate, baseline)

        panel_tests = _correct_family([compare_candidate(candidate, opponents) for candidate in candidates])
        pairings = list(itertools.product(candidates, opponents))
        comparisons = [compare_candidate(candidate, [opponent]) for candidate, opponent in pairings]
        tests_by_pairing = dict(zip(pairings, _correct_family(comparisons), strict=True))
        return cls(
            baseline=baseline,
            opponents=opponents,
            pinned=comparisons[0].pinned,
            games=comparisons[0].games,
            pairs=comparisons[0].pairs,
            candidates=[
                CandidateResult(
                    **msgspec.structs.asdict(test),
                    name=candidate,
                    by_opponent={opponent: tests_by_pairing[candidate, opponent] for opponent in opponents},
                )
                for candidate, test in zip(candidates, panel_tests, strict=True)
            ],
            troubles=MatchDiagnostics.from_matches(
                *((results, *pairing) for pairing, results in matches.items())
            ),
        )

    def page(self) -> Page:
        """Lay out the totals, the tests on the whole panel and by opponent, and the changes in margin."""
        verdicts = [candidate.verdict for candidate in self.candidates]
        counts = (f"{verdicts.count(name)} {name}" for name in ("better", "worse", "unclear"))
        parts: list[PagePart] = [
            f"Each played {format_count(self.games, 'game')} on {format_count(self.pairs, 'seed')} against "
            f"{'each of ' if len(self.opponents) > 1 else ''}{', '.join(self.opponents)}, "
            f"with {describe_luck(self.pinned)}.",
            self._tabulate_totals(),
            self._tabulate_panel_tests(),
        ]
        if len(self.opponents) > 1:
            parts.append(self._tabulate_opponent_tests())
        parts.append(
            f"The verdicts of a table follow Holm's adjusted p, so the chance that any is false is at most "
            f"{SIGNIFICANCE_LEVEL:.0%}. A test counts margins if under {MIN_FLIPS} seeds flipped. "
            "The intervals are not adjusted."
        )
        return Page(
            f"{format_count(len(verdicts), 'candidate')} compared with {self.baseline}: {', '.join(counts)}",
            [*parts, *self.troubles.format_paragraphs(), self._create_margin_chart()],
        )

    def _tabulate_totals(self) -> TableRows:
        def format_totals(comparison: Comparison, index: int) -> list[str]:
            counts = (f"{pair[index]:,}" for pair in (comparison.wins, comparison.draws, comparison.losses))
            return [*counts, dollars(comparison.mean_money[index])]

        rows = [["", "Wins", "Draws", "Losses", "Mean money", "Change in margin", "95% interval"]]
        for candidate in self.candidates:
            margin = candidate.uncorrected.margin
            margin_cells = f"{margin.mean:+z,.0f}", format_interval(margin.interval, "+z,.0f")
            rows.append([candidate.name, *format_totals(candidate.uncorrected, 0), *margin_cells])
        rows.append([f"Baseline: {self.baseline}", *format_totals(self.candidates[0].uncorrected, 1), "", ""])
        return rows

    def _tabulate_panel_tests(self) -> TableRows:
        rows = ([candidate.name, *candidate.format_cells()] for candidate in self.candidates)
        return [["On the whole panel" if len(self.opponents) > 1 else "Candidate", *_TEST_COLUMNS], *rows]

    def _tabulate_opponent_tests(self) -> TableRows:
        rows = [["By opponent", "Score", "Baseline's", "Change in margin", *_TEST_COLUMNS]]
        for candidate in self.candidates:
            for opponent, test in candidate.by_opponent.items():
                comparison = test.uncorrected
                scores = (
                    f"{(wins + draws / 2) / comparison.games:.0%}"
                    for wins, draws in zip(comparison.wins, comparison.draws, strict=True)
                )
                margin_change = f"{comparison.margin.mean:+z,.0f}"
                rows.append(
                    [f"{candidate.name} against {opponent}", *scores, margin_change, *test.format_cells()]
                )
        return rows

    def _create_margin_chart(self) -> Chart:
        names, margins = [], []
        for candidate in self.candidates:
            names.append(candidate.name)
            margins.append(candidate.uncorrected.margin)
            if len(self.opponents) > 1:
                names += [f"{candidate.name} against {opponent}" for opponent in candidate.by_opponent]
                margins += [test.uncorrected.margin for test in candidate.by_opponent.values()]
        means, intervals = [margin.mean for margin in margins], [margin.interval for margin in margins]
        return interval_chart("Change in margin", "Candidate less baseline ($)", names, means, intervals)


def _correct_family(comparisons: Sequence[Comparison]) -> list[CorrectedTest]:
    """Keep the verdict of each of `comparisons` only if its deciding test is significant after adjustment."""
    p_values = adjust_p_values([comparison.get_deciding_test().p_value for comparison in comparisons])
    return [
        CorrectedTest(comparison.verdict if p_value < SIGNIFICANCE_LEVEL else "unclear", p_value, comparison)
        for comparison, p_value in zip(comparisons, p_values, strict=True)
    ]
