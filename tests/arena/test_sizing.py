"""The settings that `train.py` derives from its options, the device and a stored run."""

from dataclasses import replace

import pytest

from verdax.agents.runs import open_run
from verdax.agents.settings.farm import FINE_TUNING, FarmCloning
from verdax.agents.settings.hummingbird import HummingbirdSettings
from verdax.arena import courses
from verdax.arena.experiments.host_inputs import list_run_inputs


@pytest.fixture
def resolve_settings(command_line, monkeypatch):
    """Return the settings that a command would train with on a backend, without training."""
    captured_settings = []

    def capture_settings(deadline, settings, run_directory, **user_classes):
        captured_settings.append(settings)
        return courses.TrainingStatus(step=0, budget=1, signals=())

    def resolve_settings(backend, arguments, memory_gib=24):
        memory_limit = None if backend == "cpu" else memory_gib * 2**30 * 3 // 4  # JAX's default fraction
        monkeypatch.setattr("verdax.arena.sizing.get_memory_limit", lambda: memory_limit)
        command_line("train", f"{arguments} --out run")
        return captured_settings.pop()

    monkeypatch.setattr(courses, "train_until", capture_settings)
    return resolve_settings


def test_cpu_keeps_default_sizes(resolve_settings):
    assert resolve_settings("cpu", "ppo hummingbird") == HummingbirdSettings()


def test_accelerator_keeps_update_count_with_more_environments(resolve_settings):
    def get_steps_per_environment(settings):
        step_counts = settings.ppo.steps, settings.ppo.warm_up, settings.judging.judge_every
        return [step_count / settings.ppo.environments for step_count in step_counts]

    scaled = resolve_settings("gpu", "ppo kaggriculture --init neural")
    assert scaled.ppo.environments * 5 / 6 >= 4096  # games; self-play's third has two environments for each
    larger = resolve_settings("gpu", "ppo kaggriculture --init neural", memory_gib=80)
    assert larger.ppo.environments > 2 * scaled.ppo.environments
    assert get_steps_per_environment(scaled) == get_steps_per_environment(FINE_TUNING)


@pytest.mark.parametrize(
    ("options", "steps", "environments"),
    [
        ("--environments 512", 200_000_000, 512),
        ("--steps=1000000", 1_000_000, 512),
        ("--steps 10000000", 10_000_000, 1024),
        ("--steps 200000000", 200_000_000, 8192),
        ("--seeds 8", 400_000_000, 1024),
    ],
)
def test_given_options_are_not_scaled(resolve_settings, options, steps, environments):
    ppo = resolve_settings("gpu", f"ppo hummingbird {options}").ppo
    assert (ppo.steps, ppo.environments) == (steps, environments)


def test_default_warm_up_is_limited_in_short_run(resolve_settings):
    assert resolve_settings("cpu", "ppo kaggriculture --init neural --steps 100000").ppo.warm_up == 25_000


def test_resumed_run_keeps_sizes_on_another_device(resolve_settings, tmp_path):
    scaled = resolve_settings("gpu", "ppo hummingbird")
    with open_run(tmp_path / "run", scaled):
        assert resolve_settings("cpu", "ppo hummingbird") == scaled
        assert resolve_settings("gpu", "ppo hummingbird") == scaled
    shortened = replace(scaled, ppo=replace(scaled.ppo, steps=5))
    assert resolve_settings("cpu", "ppo hummingbird --steps 5") == shortened  # for `open_run` to reject


def test_resumed_run_inherits_omitted_options(resolve_settings, tmp_path):
    stored = resolve_settings(
        "cpu", "bc kaggriculture --games a b --player x y --winners --width 64 --learning-rate 0.5"
    )
    with open_run(tmp_path / "run", stored):
        assert resolve_settings("gpu", "bc kaggriculture") == stored
        assert resolve_settings("cpu", "bc kaggriculture --no-winners") == replace(stored, winners=False)
    from_python = FarmCloning(games=("a", "b"))
    assert courses.complete_settings(from_python, tmp_path / "run") == from_python  # for `open_run` to reject


@pytest.mark.parametrize(
    ("options", "discount"),
    [
        ("--reward margin", 1),
        ("--reward win", 1),
        ("--init neural --reward work", 0.95),
        ("--reward win --discount 0.5", 0.5),
    ],
)
def test_default_discount_depends_on_reward(resolve_settings, options, discount):
    assert resolve_settings("cpu", f"ppo kaggriculture {options}").ppo.discount == discount


def test_only_input_paths_lose_trailing_slashes(resolve_settings):
    inputs = (
        "--init a/ --opponent b/ --ghosts c/ --judge-opponent d/ --judge-ghosts e/ --games f// / --teacher g/"
    )
    settings = resolve_settings("cpu", f"bc kaggriculture {inputs} --player h/")
    assert list_run_inputs(settings) == ["a", "b", "c", "d", "e", "f", "/", "g"]
    assert settings.player == ("h/",)
