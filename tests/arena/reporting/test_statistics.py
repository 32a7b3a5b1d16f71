"""Intervals and tests on paired samples, against SciPy and simulations."""

import numpy as np
import pytest
from scipy import stats

from verdax.arena.reporting.statistics import compute_paired_difference, compute_sign_test


def test_p_values_and_intervals_match_scipy():
    values = np.random.default_rng(0).normal(0.2, 1, 40).round()
    difference, expected = compute_paired_difference(values), stats.ttest_1samp(values, 0)
    assert difference.p_value == pytest.approx(expected.pvalue)
    assert difference.interval == pytest.approx(tuple(expected.confidence_interval()))
    signs = compute_sign_test(values)
    assert signs.p_value == pytest.approx(stats.binomtest(signs.gained, np.count_nonzero(values)).pvalue)
    assert compute_sign_test(np.repeat([1, -1, 0], [23, 12, 100])).p_value == pytest.approx(0.0895, abs=1e-4)


@pytest.mark.parametrize("values", [[0, 0, 0], [1, -1], [0], [5]])
def test_degenerate_samples_are_not_significant(values):
    assert compute_sign_test(np.array(values)).p_value == 1
    assert compute_paired_difference(np.array(values)).p_value == 1


@pytest.mark.parametrize("compute_test", [compute_sign_test, compute_paired_difference])
def test_estimated_sample_size_reaches_target_power(compute_test):
    rng, observed = np.random.default_rng(2), np.repeat([1, -1, 0], [12, 7, 41])
    sample_size = len(observed) + compute_test(observed).more_needed
    power = np.mean([compute_test(rng.choice(observed, sample_size)).p_value < 0.05 for _ in range(1000)])
    assert 0.73 < power < 0.87
