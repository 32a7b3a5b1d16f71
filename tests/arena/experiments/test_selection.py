"""The error rate and the power of checkpoint selection over a whole run, on simulated margins."""

from types import SimpleNamespace

import numpy as np
import pytest
from flax import struct
from scipy import stats

from verdax.agents.common.selection import Incumbent
from verdax.agents.settings.common import Judging
from verdax.agents.settings.farm import FINE_TUNING, FarmCloning
from verdax.arena.experiments import evaluators
from verdax.arena.experiments.evaluators import (
    EvaluationScores,
    create_farm_judge,
    create_sequential_judge,
    get_promotion_alpha,
)


class SimulatedState(struct.PyTreeNode):
    weights: np.ndarray
    best: np.ndarray
    incumbent: Incumbent
    updates: int


def create_simulated_judge(judge_every=1, steps_per_update=1):
    """Return a judge of scalar weights: the mean margin, in standard deviations of a paired difference."""
    rng = np.random.default_rng(0)

    def evaluate_weights(weights, evaluation_number):
        return EvaluationScores(weights + rng.exponential(0.5**0.5, 256), {"number": evaluation_number})

    return create_sequential_judge(Judging(256, judge_every), steps_per_update, evaluate_weights)


def test_promotion_alphas_sum_to_less_than_significance_level():
    assert 0.0499 < sum(map(get_promotion_alpha, range(1, 10_000))) < 0.05


def test_false_promotion_rate_over_twenty_evaluations_is_within_significance_level():
    judge = create_simulated_judge()
    runs = [
        [judge.compare_weights(0.0, 0.0, number).is_better for number in range(1, 21)] for _ in range(500)
    ]
    promotion_count = int(np.any(runs, axis=1).sum())
    assert promotion_count > 0
    assert stats.binomtest(promotion_count, len(runs), 0.05, "greater").pvalue > 0.05


@pytest.mark.parametrize(("number", "min_power"), [(1, 0.9), (20, 0.6)])
def test_true_gain_is_promoted(number, min_power):
    judge = create_simulated_judge()
    assert np.mean([judge.compare_weights(0.25, 0.0, number).is_better for _ in range(300)]) > min_power


@pytest.mark.parametrize("judge_every", [1, 7, 10, 25, 30])
def test_scheduled_evaluations_are_numbered_from_one(judge_every):
    judge = create_simulated_judge(judge_every, steps_per_update=10)
    evaluations = [judge.get_evaluation_number(update_count) for update_count in range(1, 100)]
    numbers = [number for number, is_scheduled in evaluations if is_scheduled]
    assert numbers == list(range(1, 990 // max(judge_every, 10) + 1))


def test_unscheduled_evaluation_sets_best_and_keeps_incumbent():
    """Otherwise each extension of a run would add a test at the same significance level."""
    state = SimulatedState(np.float32(5), np.float32(0), Incumbent(np.float32(0), np.True_), updates=5)
    state, metrics = create_simulated_judge(4).evaluate_candidate(state, update_incumbent=True)
    assert (state.best, state.incumbent.weights, metrics["judged/number"]) == (5, 0, 2)

    extended_state = state.replace(updates=8)
    state, metrics = create_simulated_judge(4).evaluate_candidate(extended_state, update_incumbent=True)
    assert (state.best, state.incumbent.weights, metrics["judged/number"]) == (5, 5, 2)


def test_ppo_evaluations_use_new_seeds_and_cloning_evaluations_reuse_them(monkeypatch):
    seeds_by_match = []

    def record_seeds(first, second, fixtures):
        seeds_by_match.append([fixture.seed for fixture in fixtures])
        return SimpleNamespace(margins=np.zeros(len(fixtures)), money=np.zeros((len(fixtures), 2)))

    monkeypatch.setattr(evaluators, "play", record_seeds)
    monkeypatch.setattr(evaluators, "_compute_trading_metrics", lambda matches: {})
    judge = create_farm_judge(FINE_TUNING, ["pass", "self"])
    for number in (1, 2):
        judge.compare_weights({}, {}, number)
    # An evaluation has three matches: the candidate's, the incumbent's, and the two against each other.
    assert seeds_by_match[0] == seeds_by_match[1]
    assert seeds_by_match[3] == seeds_by_match[4]
    assert len(np.unique(seeds_by_match)) == 2 * FINE_TUNING.judging.judged_games

    judge = create_farm_judge(FarmCloning(), ["pass"])
    for _ in range(2):
        judge.compare_weights({}, None)
    assert seeds_by_match[-1] == seeds_by_match[-2]
