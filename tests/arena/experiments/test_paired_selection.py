"""Selecting weights and recorded players by their scores in the same games."""

import numpy as np
import pytest

from verdax.agents.settings.common import Judging
from verdax.arena.experiments.evaluators import EvaluationScores, create_paired_judge, find_best_rank


def test_best_rank_is_selected_from_shortlist_by_larger_evaluation():
    """Rank 9 scores higher in the first few games, rank 6 is better, and rank 20 is not on the shortlist."""
    scores = {1 / 8: {9: 5, 6: 4, 20: 9}, 1 / 2: {9: 1, 6: 3, 20: 9}}
    assert find_best_rank(30, lambda rank, game_fraction: scores[game_fraction].get(rank, 0)) == 6


@pytest.mark.parametrize(
    ("gains", "significance_level", "is_better"),
    [
        ([9, -8, 1, 0], 0.05, False),
        ([9, -8, 1, 0], 1.0, True),
        ([3, 2, 3, 2], 0.05, True),
        ([-3, -2, -3, -2], 1.0, False),
    ],
)
def test_candidate_needs_significant_paired_gain(gains, significance_level, is_better):
    game_offsets = np.array([1000.0, -500, 30, 7000])
    judge = create_paired_judge(
        Judging(), lambda weights: EvaluationScores(game_offsets + weights, {}), significance_level
    )
    assert judge.compare_weights(np.array(gains), np.zeros(4)).is_better == is_better
