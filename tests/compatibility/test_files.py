"""Settings, datasets, levels, script parameters and study results of release 0.1.0 are read unchanged."""

import json
import shutil
from dataclasses import asdict
from pathlib import Path

import jax
import pytest

from verdax.agents import runs
from verdax.agents.kaggriculture.script.files import load_parameters
from verdax.agents.settings.farm import FarmCloning, FarmSettings
from verdax.agents.settings.hummingbird import HummingbirdCloning, HummingbirdSettings
from verdax.arena import fresh_fixtures, load_player, play
from verdax.arena.cli.tuning_settings import TuningSettings
from verdax.arena.experiments.arms import StudySettings
from verdax.arena.experiments.study import run_study
from verdax.envs import VerdaxError, make
from verdax.envs.hummingbird.level_file import load_levels
from verdax.envs.kaggriculture import Kind, load_games, replay

SAMPLES = Path(__file__).parents[1] / "samples"


def assert_settings_preserved(stored, loaded):
    for name, value in stored.items():
        if isinstance(value, dict):
            assert_settings_preserved(value, loaded[name])
        elif name in ("player", "ghost_player") and isinstance(loaded[name], tuple):
            assert loaded[name] == (() if value is None else (value,))
        else:
            assert loaded[name] == (tuple(value) if isinstance(value, list) else value)


@pytest.mark.parametrize(
    "settings_class", [FarmSettings, FarmCloning, HummingbirdSettings, HummingbirdCloning, TuningSettings]
)
def test_every_stored_setting_is_read(settings_class, tmp_path):
    environment, learner = settings_class.environment, settings_class.learner
    sample = SAMPLES / "settings" / f"{learner}-{environment}.json"
    shutil.copy(sample, tmp_path / runs.SETTINGS_FILE)
    header = {"version": 1, "environment": environment, "learner": learner}
    loaded = header | asdict(runs.read_settings(tmp_path, settings_class))
    assert_settings_preserved(json.loads(sample.read_text()), loaded)


def test_stored_dataset_replays_to_same_money(samples):
    expected, games = samples.read_expected("files")["dataset"], load_games(["games.verdax"])
    assert [game.seed for game in games] == expected["seeds"]
    samples.assert_arrays_match([game.commands for game in games], expected["commands"], tolerance=0)
    assert replay(games).money.tolist() == expected["money"]


def test_stored_levels_give_same_observations(samples):
    expected, levels = samples.read_expected("files")["levels"], load_levels("levels.json")
    samples.assert_arrays_match(jax.tree.leaves(levels), expected["leaves"])
    env = make("hummingbird")
    observations = jax.jit(jax.vmap(lambda level: env.observe(env.reset_to(level))))(levels)
    samples.assert_arrays_match([observations], [expected["observations"]], tolerance=1e-4)


def test_stored_script_parameters_earn_same_money(samples):
    expected, path = samples.read_expected("files")["script"], Path("script-cma/script.json")
    samples.assert_arrays_match(jax.tree.leaves(load_parameters(path)), expected["leaves"])
    results = play(load_player(f"script:{path}"), load_player("starter"), fresh_fixtures(2, seed=7))
    assert results.money.tolist() == expected["money"]


def test_partial_script_plan_is_completed():
    plan, heuristics = load_parameters(SAMPLES / "script.json")
    assert (plan.land.tolist(), plan.hands[-1], plan.stock[0, Kind.COW]) == ([6, 8.5, 1000], 8, 2)
    assert heuristics.buying_opponent_loss_weight == pytest.approx(0.8782)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"pull"', '"pull": 1, "pull"', "`pull` is given twice"),
        ('"COW"', '"COW": [1], "COW"', "`COW` is given twice"),
        ('"hands"', '"hand": [1], "hands"', "unknown field `hand`"),
        ('"nearness": {', '"nearness": {"RICE": 1,', "unknown key 'RICE'"),
        ("0.8782", "NaN", "spite must be between"),
    ],
)
def test_invalid_script_parameter_is_reported(tmp_path, old, new, cause):
    (tmp_path / "script.json").write_text((SAMPLES / "script.json").read_text().replace(old, new))
    with pytest.raises(VerdaxError, match=cause):
        load_parameters(tmp_path / "script.json")


def test_stored_study_result_is_read_and_invalid_ones_are_rejected(tmp_path):
    study, result_path = StudySettings(layouts=4, arms=("fixed",)), tmp_path / "fixed/result-4.json"
    with runs.open_run(result_path.parent, study.make_run_settings("fixed")):
        shutil.copy(SAMPLES / "study-result.json", result_path)
    arm = run_study(study, tmp_path)["fixed"]
    assert (arm.steps, arm.headline.intervals["success"], arm.swing) == (16_000, (0.25, 0.75), 0)

    sample = result_path.read_text()
    for old, new, cause in [
        ('"steps"', '"steps": 1, "steps"', "`steps` is given twice"),
        ('"flowers":12.0', '"flowers":NaN', "Out of range float"),
        ('"birds"', '"bird": 1, "birds"', r"\.bird` is an unknown key"),
        ('"intervals":{', '"intervals":{"sucess": null,', "unknown or missing keys: sucess"),
    ]:
        result_path.write_text(sample.replace(old, new))
        with pytest.raises(VerdaxError, match=cause):
            run_study(study, tmp_path)

    result_path.write_text('{"version": 2}')
    with pytest.raises(VerdaxError, match=r"result-4\.json: it has version 2"):
        run_study(study, tmp_path)
