"""The statistics of the reports, against SciPy, closed forms and simulations with known parameters."""

import base64
import itertools
import re
from xml.etree import ElementTree

import numpy as np
import pytest
from scipy import special, stats

from verdax.arena.audit import LOSS_COUNTERS, Audit, LossSummary
from verdax.arena.compare import Comparison
from verdax.arena.fixtures import fresh_fixtures
from verdax.arena.games import MatchResults
from verdax.arena.league import League
from verdax.arena.match import MatchDiagnostics, tabulate_mean_money
from verdax.arena.pages import Chart
from verdax.arena.shops import FirstShops
from verdax.arena.variance import VarianceSplit, estimate_variance_fractions

ROUND_ROBIN = ("a", "a"), ("a", "b"), ("b", "b")


def create_results(money, shops=0):
    """Create results with `money` of shape [game, side], and two games per seed."""
    game_count = len(money)
    return MatchResults(
        fresh_fixtures(game_count),
        money=np.array(money),
        shops=np.broadcast_to(shops, (8, game_count)).T,
        counter_totals=None,
        daily_counters=None,
        peak_debt=np.zeros((game_count, 2), int),
        collapsed=np.zeros((game_count, 2), bool),
        ghost_count=0,
        failures={},
    )


def create_margin_results(margins):
    return create_results(np.transpose([margins, np.zeros_like(margins)]))


def simulate_results(rng, seed_effects):
    """Simulate skewed money that depends mostly on the seed, with both seatings close, as in real games."""
    money = seed_effects[:, None] * rng.lognormal(0, 0.1, (len(seed_effects), 2))
    return create_results(np.repeat(money, 2, axis=0) + rng.normal(0, 100, (2 * len(seed_effects), 2)))


def test_false_positive_rate_is_within_significance_level():
    rng, rejections = np.random.default_rng(1), []
    for _ in range(2000):
        seed_effects = rng.lognormal(11, 0.3, 32)
        report = Comparison.of(simulate_results(rng, seed_effects), simulate_results(rng, seed_effects))
        rejections.append(
            [report.verdict != "unclear", report.money.p_value < 0.05, report.margin.p_value < 0.05]
        )
    for rejection_count in np.sum(rejections, axis=0):
        assert stats.binomtest(int(rejection_count), 2000, 0.05, "greater").pvalue > 0.01
    assert np.min(np.mean(rejections, axis=0)) > 0.01


def test_mostly_losing_candidate_is_worse_than_drawing_baseline():
    margins = [10, -10] * 8 + [-10, -10] * 8
    report = Comparison.of(create_margin_results(margins), create_margin_results([0] * 32))
    assert (report.gained, report.lost, report.verdict, report.decided_by) == (0, 8, "worse", "wins")
    assert report.p_value == pytest.approx(stats.binomtest(0, 8).pvalue)
    assert (report.wins, report.draws, report.losses) == ((8, 0), (0, 32), (24, 0))
    assert (report.results[0].score, report.results[0].wins) == ((0.5, 0.5), (0.5, 0))


@pytest.mark.parametrize(
    ("candidate_margins", "baseline_margins", "decided_by", "verdict"),
    [
        ([900] * 12, [800] * 12, "margin", "better"),
        ([-900] * 12, [-800] * 12, "margin", "worse"),
        ([900] * 10, [800] * 10, "margin", "unclear"),  # five seeds
        ([5] * 12, [5] * 12, "margin", "unclear"),
        ([900] * 39 + [-1], [800] * 39 + [1], "margin", "unclear"),  # a higher margin, but one more loss
        ([801] * 38 + [1, 1], [800] * 40, "margin", "unclear"),  # a lower mean margin
        ([1, 0] * 20 + [-1] * 14, [0, 0] * 20 + [1] * 14, "wins", "unclear"),  # +20/-7, but a lower score
        ([1] * 12 + [1] * 40, [-1] * 12 + [900] * 40, "wins", "better"),  # regardless of the margin
    ],
)
def test_verdict_uses_margin_for_few_flips_and_agrees_with_totals(
    candidate_margins, baseline_margins, decided_by, verdict
):
    candidate, baseline = create_margin_results(candidate_margins), create_margin_results(baseline_margins)
    title = Comparison.of(candidate, baseline).page().title
    assert title == f"candidate compared with baseline: {verdict} in {decided_by}"
    opposite_verdict = {"better": "worse", "worse": "better"}.get(verdict, verdict)
    assert Comparison.of(baseline, candidate).verdict == opposite_verdict


@pytest.mark.parametrize("flip_count", [0, 3, 5, 6, 9])
def test_verdict_holds_significance_level_under_all_permutations(flip_count):
    first_margins = np.arange(1, 10) * 100
    second_margins = np.where(np.arange(9) < flip_count, -first_margins, first_margins - 50)
    versions = np.stack([first_margins, second_margins])
    verdicts = []
    for is_unswapped in itertools.product([False, True], repeat=9):
        margins = np.where(is_unswapped, versions, versions[::-1]).repeat(2, axis=1)
        verdicts.append(Comparison.of(*map(create_margin_results, margins)).verdict)
    assert 0 < verdicts.count("better") == verdicts.count("worse") <= 0.025 * len(verdicts)


def test_counts_of_one_are_singular():
    win, loss = create_margin_results([1]), create_margin_results([-1])
    text = Comparison.of(win, loss).page().text()
    assert "1 game on 1 seed " in text and "takes 1 game." in text
    assert not re.search(r"\b1 (more )?\w+s\b", text)
    assert League.of({("a", "b"): win}).page().title.endswith("on 1 seed")


def test_empty_chart_is_replaced_by_sentence():
    losses = {name: LossSummary(float(name == "rotted"), None, None) for name in LOSS_COUNTERS}
    by_day = {name: [loss.mean] for name, loss in losses.items()}
    page = Audit(("a", "b"), 1, 0, losses, by_day, MatchDiagnostics.from_matches()).page()
    assert [part.title for part in page.parts if isinstance(part, Chart)] == ["Lost goods"]
    assert "Lost effort: none." in page.parts and page.parts[0].startswith("1 game against")
    split = VarianceSplit.of({pairing: create_results([[3000, 3000]] * 8) for pairing in ROUND_ROBIN})
    assert split.page().parts[-1] == "All results are equal."


def test_league_recovers_known_ratings():
    rng, true_ratings = np.random.default_rng(3), {"a": -150, "b": 0, "c": 150}

    def simulate_match(first, second):
        win_probability = special.expit((true_ratings[first] - true_ratings[second]) * np.log(10) / 400)
        is_win = rng.random(1000) < win_probability
        return create_results(np.repeat(np.stack([is_win, ~is_win], axis=1).astype(int), 2, axis=0))

    league = League.of(
        {pairing: simulate_match(*pairing) for pairing in (("a", "b"), ("c", "a"), ("b", "c"))}
    )
    assert [standing.name for standing in league.standings] == ["c", "b", "a"]
    for standing in league.standings:
        lower, upper = standing.interval
        assert lower < true_ratings[standing.name] < upper < lower + 35
        assert standing.wins + standing.losses == 4000
    assert league.standings[0].scores["a"] == pytest.approx(0.85, abs=0.03)


def test_unbeaten_player_has_finite_rating_and_wide_interval():
    winner = League.of({("a", "b"): create_results([[1, 0]] * 18)}).standings[0]
    assert winner.rating == pytest.approx(200 * np.log10(10))  # 10 of 11 seeds, with the prior
    lower, upper = winner.interval
    assert lower < winner.rating - 50 < winner.rating + 50 < upper
    assert League.of({("a", "b"): create_results([[1, 0]] * 6)}).standings[0].interval[0] < 0


def test_variance_fractions_are_recovered_with_two_rows_per_game():
    rng, expected = np.random.default_rng(4), [0.2, 0.3, 0.1, 0.4]
    games, teams = np.repeat(np.arange(4000), 2), rng.integers(300, size=(4000, 2))
    factors = games, teams.ravel(), teams[:, ::-1].ravel()
    values = sum(
        rng.normal(0, variance**0.5, labels.max() + 1)[labels]
        for variance, labels in zip(expected, (*factors, np.arange(8000)), strict=True)
    )
    assert list(estimate_variance_fractions(values, *factors).values()) == pytest.approx(expected, abs=0.04)


def test_many_players_without_effect_explain_no_variance():
    rng, games = np.random.default_rng(5), np.repeat(np.arange(2000), 2)
    teams = rng.integers(200, size=(2000, 2))
    values = rng.normal(0, 3, 2000)[games] + rng.normal(size=4000)
    fractions = estimate_variance_fractions(values, games, teams.ravel(), teams[:, ::-1].ravel())
    assert list(fractions.values()) == pytest.approx([0.9, 0, 0, 0.1], abs=0.025)


def test_single_game_opponents_do_not_absorb_game_variance():
    rng, games = np.random.default_rng(6), np.repeat(np.arange(200), 2)
    teams = np.stack([np.zeros(200, int), 1 + np.arange(200)], axis=1)
    values = rng.normal(0, 3, 200)[games] + rng.normal(size=400)
    fractions = estimate_variance_fractions(values, games, teams.ravel(), teams[:, ::-1].ravel())
    assert fractions["game"] == pytest.approx(0.9, abs=0.04)


def test_game_explains_money_and_players_explain_margin():
    seed_effects, skill = np.repeat(np.arange(20) * 1000, 2)[:, None], {"a": 0, "b": 100}
    matches = {
        (first, second): create_results(seed_effects + np.array([skill[first], skill[second]]))
        for first, second in ROUND_ROBIN
    }
    split = VarianceSplit.of(matches)
    assert split.money["game"] > 0.99
    assert split.margin == pytest.approx({"game": 0, "agent": 0.5, "opponent": 0.5, "rest": 0}, abs=0.02)


def test_money_is_grouped_by_first_shop():
    report = FirstShops.of(create_results([[1, 2], [3, 4], [50, 60], [5, 6]], shops=[0, 0, 7, 0]))
    assert [(shop.shop, shop.games, shop.money) for shop in report.shops] == [
        ("YARN_STORE", 1, (50, 60)),
        ("BAKERY", 3, (3.5, 4.5)),
    ]


def test_mean_money_table_shows_first_player():
    page = tabulate_mean_money("Title", {"clone": create_results([[1000, 7], [3000, 9]])})
    assert page.parts == [[["Agent", "Mean money"], ["clone", "$2,000"]]]


def test_player_names_are_escaped_in_html_and_charts():
    name = "<script>$\\frac{农场}$&"
    html = League.of({(name, "b"): create_results([[1, 0]] * 2)}).page().render_html()
    assert "<script>" not in html
    assert "&lt;script&gt;$\\frac{农场}$&amp;" in html
    svg = ElementTree.fromstring(base64.b64decode(re.search(r'base64,([^"]*)', html)[1]))
    assert name in [element.text for element in svg.iter()]
