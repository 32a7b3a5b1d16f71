"""Both farm learners through the command line, in one process so that each is traced once."""

import json
import shutil
from functools import partial

import chex
import msgspec
import pytest

from verdax.agents.kaggriculture.network.farmer import load_neural_agent
from verdax.arena.parity.fuzzing import generate_tape

SIZE_OPTIONS = "--environments 8 --rollout 24 --minibatches 2 --at-once 48 --json"
FINE_TUNING_COMMAND = (
    "ppo kaggriculture --init neural --opponent self past --ghosts game.json --steps 768 --warm-up 192 "
    f"--learning-rate 0.01 --judged-games 16 {SIZE_OPTIONS}"
)
CLONING_COMMAND = (
    "bc kaggriculture --games game.json --init tuned --steps 19200 "
    f"--held-out 0 --judged-games 0 {SIZE_OPTIONS}"
)


@pytest.fixture
def run_training(command_line):
    return partial(command_line, "train")


def read_metrics(run_directory):
    return [json.loads(line) for line in (run_directory / "metrics.jsonl").read_text().splitlines()]


def test_fine_tuning_rejects_worse_checkpoint_and_cloning_resumes(run_training, tmp_path):
    (tmp_path / "game.json").write_bytes(msgspec.json.encode(generate_tape(0, {})))
    assert run_training(f"{FINE_TUNING_COMMAND} --out tuned") == {
        "run": "tuned",
        "step": 768,
        "finished": True,
    }
    first_metrics, *_, last_metrics = read_metrics(tmp_path / "tuned")
    assert first_metrics["drift"] < 1e-6 < last_metrics["drift"]
    # The learning rate is far too high, so the candidate is worse.
    assert last_metrics["judged/gain"] < 0 == last_metrics["judged/promoted"]
    assert "judged/money/ghosts" in last_metrics
    selected_weights = load_neural_agent("tuned").weights["params"]
    del selected_weights["critic"]
    chex.assert_trees_all_equal(selected_weights, load_neural_agent("neural").weights["params"])

    # A run resumes without its options or the source of its weights, but not with other games.
    assert run_training(f"{CLONING_COMMAND} --out clone --minutes 0.0001")["step"] == 0
    shutil.rmtree(tmp_path / "tuned")
    assert run_training("bc kaggriculture --out clone --at-once 48 --json") == {
        "run": "clone",
        "step": 19_200,
        "finished": True,
    }
    first_metrics, *_, last_metrics = read_metrics(tmp_path / "clone")
    assert last_metrics["loss"] < first_metrics["loss"] / 2
    (tmp_path / "game.json").write_bytes(msgspec.json.encode(generate_tape(1, {})))
    with pytest.raises(SystemExit, match="other recorded games"):
        run_training(f"{CLONING_COMMAND} --out clone")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("bc kaggriculture --teacher script --games game.json", "either"),
        ("bc kaggriculture --teacher planner", "solver"),
        ("bc kaggriculture --teacher script --opponent past", "PPO alone"),
        ("bc kaggriculture --teacher script --player me", "--player"),
        ("bc kaggriculture --teacher script --sequence 5", "sequence must divide"),
        ("ppo kaggriculture --opponent self script --environments 7", "must be a multiple of 2"),
        ("ppo kaggriculture --ghost-player me", "--ghost-player needs"),
        ("ppo kaggriculture --judge-opponent nobody", "no agent 'nobody'"),
        ("bc kaggriculture --teacher script --width 100", "multiple of 64"),
        ("ppo kaggriculture --init neural --preset full", "another network"),
        ("ppo kaggriculture --init neural --steps 1000 --warm-up 1000", "must be less than steps"),
        ("ppo kaggriculture --reward work", "cannot teach trading"),
        ("ppo kaggriculture --anchor-weight 0.1", "needs a farmer"),
        ("ppo hummingbird --anchor-weight 0.1", "no anchor"),
        ("ppo kaggriculture --init nowhere", "no trained farmer"),
    ],
)
def test_invalid_arguments_report_cause_and_create_no_directory(run_training, tmp_path, arguments, cause):
    with pytest.raises(SystemExit, match=cause):
        run_training(f"{arguments} --out run")
    assert not (tmp_path / "run").exists()
