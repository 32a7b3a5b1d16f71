"""The stages of a run's training, and the comparison of birds on held-out levels."""

import json

import pytest

from verdax.arena.hummingbird.curriculum_evaluation import (
    compare_held_out,
    format_held_out_table,
    format_stage_table,
    read_training_stages,
)
from verdax.arena.hummingbird.island_evaluation import evaluate_island
from verdax.envs.common.errors import VerdaxError


def test_stages_average_each_seed_and_skip_updates_without_episodes(tmp_path):
    records = [{"step": 10 * (index + 1)} for index in range(12)]
    records[0] |= {"success/0": 1.0}  # the second seed has no episode in the first stage
    records[2] |= {"success/0": 0.2, "success/1": 0.8, "tilt/0": 40, "tilt/1": 60}
    records[3] |= {"success/0": 0.4, "tilt/0": 80}
    (tmp_path / "metrics.jsonl").write_text("".join(f"{json.dumps(record)}\n" for record in records))
    [stage] = read_training_stages(tmp_path, seed_count=2)
    assert (stage.step, stage.means) == (40, {"success": pytest.approx([0.3, 0.8]), "tilt": [60, 60]})
    assert "55% (" in format_stage_table([stage])


def test_birds_are_compared_by_seed():
    results = {"designer": {"suites": [0.9, 0.7, 0.8]}, "uniform": {"suites": [0.8, 0.5, 0.5]}}
    difference = compare_held_out(*results.values())["suites"]
    # The differences have a standard deviation of 0.1, and Student's quantile for 3 samples is 4.303.
    assert difference.interval == pytest.approx((0.2 - 0.2484, 0.2 + 0.2484), abs=1e-3)
    assert "+20.0% (-4.8% to +44.8%)" in format_held_out_table(results, "uniform")


def test_baseline_without_suites_is_rejected():
    with pytest.raises(VerdaxError, match="needs `suites`"):
        evaluate_island("neural", baseline="neural-v1", suites=False)
