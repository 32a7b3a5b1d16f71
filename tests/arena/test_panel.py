"""Comparisons of several candidates on a panel, against worked examples, SciPy and simulation."""

import itertools
import json
import sys
from dataclasses import replace

import numpy as np
import pytest
import tyro
from scipy import stats

from verdax.arena.cli import game_saver, match_runner
from verdax.arena.cli.reports import CompareCommand
from verdax.arena.compare import Comparison
from verdax.arena.fixtures import fresh_fixtures
from verdax.arena.games.results import create_empty_results
from verdax.arena.panel import PanelComparison
from verdax.arena.reporting.statistics import adjust_p_values
from verdax.envs.common.errors import VerdaxError


def create_results(seed_margins):
    """Create results in which both games of each seed have its margin."""
    results = create_empty_results((None, None), fresh_fixtures(2 * len(seed_margins)))
    results.money[:, 0] = np.repeat(seed_margins, 2)
    return results


def create_panel(margins_by_pairing):
    matches = {tuple(pairing): create_results(margins) for pairing, margins in margins_by_pairing.items()}
    return PanelComparison.of(matches, baseline="o")


def test_adjusted_p_values_equal_closed_testing_with_bonferroni():
    """Holm's method is a shortcut for this: the largest Bonferroni p of any subset with the hypothesis."""
    rng = np.random.default_rng(0)
    for count in [*range(1, 7)] * 10:
        p_values = rng.choice([0.001, 0.01, 0.02, 0.04, 0.3, 1], count)
        subsets = [np.array(mask) for mask in itertools.product([False, True], repeat=count) if any(mask)]
        expected = [
            max(min(mask.sum() * p_values[mask].min(), 1) for mask in subsets if mask[index])
            for index in range(count)
        ]
        assert adjust_p_values(p_values.tolist()) == pytest.approx(expected)


def test_correction_removes_marginal_verdict_and_keeps_strong_ones():
    baseline = [-1] * 10 + [1] * 10
    candidates = {"ax": [1] * 20, "bx": [1] * 6 + baseline[6:], "cx": [-1] * 20, "dx": baseline}
    report = create_panel(candidates | {"ox": baseline})
    assert [test.uncorrected.verdict for test in report.candidates] == [
        "better",
        "better",
        "worse",
        "unclear",
    ]
    assert [test.verdict for test in report.candidates] == ["better", "unclear", "worse", "unclear"]
    assert [test.adjusted_p_value for test in report.candidates] == pytest.approx(
        [4 / 512, 2 / 32, 4 / 512, 1]
    )
    assert report.page().title == "4 candidates compared with o: 1 better, 1 worse, 2 unclear"


def test_repeated_opponent_adds_no_evidence():
    candidate, baseline = [5] * 5 + [-1, 2], [-5] * 5 + [1, 2]
    report = create_panel(
        {f"a{name}": candidate for name in "xyz"} | {f"o{name}": baseline for name in "xyz"}
    )
    pooled, single = (
        report.candidates[0].uncorrected,
        Comparison.of(*map(create_results, (candidate, baseline))),
    )
    assert (pooled.pairs, pooled.games, pooled.wins) == (7, 42, (36, 12))
    assert pooled.p_value == pytest.approx(stats.binomtest(5, 6).pvalue)
    assert pooled.margin.p_value == pytest.approx(stats.ttest_rel(candidate, baseline).pvalue)
    assert pooled.results == single.results


def test_opposite_results_by_opponent_cancel_on_whole_panel():
    report = create_panel({"ax": [1] * 8, "ay": [-1] * 8, "ox": [-1] * 8, "oy": [1] * 8})
    (candidate,) = report.candidates
    assert (candidate.verdict, candidate.uncorrected.gained, candidate.uncorrected.lost) == ("unclear", 0, 0)
    assert {name: test.verdict for name, test in candidate.by_opponent.items()} == {
        "x": "better",
        "y": "worse",
    }
    assert "a against y" in report.page().text() and "<img" in report.page().render_html()


def test_family_wise_error_rate_is_within_level_for_correlated_games():
    rng, trial_count, false_positives = np.random.default_rng(0), 300, []
    for _ in range(trial_count):
        # A player's luck on a seed is shared by both seats and nearly by both opponents.
        margins = rng.normal(0, 1000, (7, 1, 48)) + rng.normal(0, 100, (7, 2, 48))
        pairings = itertools.product("abcdefo", "xy")
        tests = create_panel(dict(zip(pairings, margins.reshape(14, -1), strict=True))).candidates
        opponent_tests = [test for candidate in tests for test in candidate.by_opponent.values()]
        families = tests, opponent_tests, [test.uncorrected for test in tests]
        false_positives.append([any(test.verdict != "unclear" for test in family) for family in families])
    panel_rate, opponent_rate, uncorrected_rate = np.mean(false_positives, axis=0)
    assert max(panel_rate, opponent_rate) <= 0.05 and uncorrected_rate > 0.08


def test_incomplete_or_unpaired_matches_raise():
    results = create_results([1])
    with pytest.raises(VerdaxError, match=r"lacks \('o', 'y'\)"):
        create_panel({"ax": [1], "ay": [1], "ox": [1]})
    with pytest.raises(VerdaxError, match="needs the baseline 'o'"):
        create_panel({"ax": [1], "bx": [1]})
    other_rules = replace(results, fixtures=fresh_fixtures(2, configuration={"startingMoney": 1}))
    with pytest.raises(VerdaxError, match="same fixtures"):
        PanelComparison.of({("a", "x"): results, ("o", "x"): other_rules}, "o")


@pytest.fixture
def run_compare(monkeypatch, capsys):
    """Run the command with names for players. Return its JSON and the pairings that it played."""
    pairings = []

    def record_match(first, second, *_, **__):
        pairings.append(first + second)
        return create_results([1])

    monkeypatch.setattr(match_runner, "load_player", lambda name, *_, **__: name)
    monkeypatch.setattr(game_saver, "play", record_match)

    def run_command(arguments):
        monkeypatch.setattr(sys, "argv", ["compare", *arguments.split(), "--json"])
        tyro.cli(CompareCommand).run()
        return json.loads(capsys.readouterr().out), pairings

    return run_command


@pytest.mark.parametrize("arguments", ["a b o --opponent x y", "a b o --opponent x --opponent y"])
def test_baseline_plays_each_opponent_once(run_compare, arguments):
    report, pairings = run_compare(arguments)
    assert pairings == ["ax", "ay", "bx", "by", "ox", "oy"]
    assert [(test["name"], list(test["by_opponent"])) for test in report["candidates"]] == [
        (name, ["x", "y"]) for name in "ab"
    ]


@pytest.mark.parametrize(
    "arguments",
    [
        "a o --opponent x",
        "--opponent x a o",
        "a --seed 0 o --opponent x",
        "a --opponent x o",
        "--opponent=x a --seed 0 o",
    ],
)
def test_single_comparison_accepts_options_before_agents(run_compare, arguments):
    assert run_compare(arguments)[0]["players"] == ["a", "o", "x"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("a", "a candidate and a baseline"),
        ("--opponent x y a o", "before any option"),
        ("a --opponent x y o", "before any option"),
        ("a a o", "a is given twice"),
        ("a o --opponent x x", "x is given twice"),
        ("a o --opponent", "at least one agent"),
    ],
)
def test_invalid_names_raise(run_compare, arguments, cause):
    with pytest.raises(VerdaxError, match=cause):
        run_compare(arguments)
