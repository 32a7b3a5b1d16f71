"""Run directories of release 0.1.0 accept a larger budget, and stay in their format."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from verdax.agents import runs
from verdax.agents.settings import FarmCloning, FarmSettings, HummingbirdCloning, HummingbirdSettings
from verdax.arena.courses import complete_settings


@pytest.mark.parametrize(
    ("name", "defaults"),
    [
        ("farm-ppo", FarmSettings()),
        ("farm-bc-games", FarmCloning()),
        ("bird-ppo", HummingbirdSettings()),
        ("bird-bc", HummingbirdCloning()),
    ],
)
def test_extension_changes_only_steps(samples, name, defaults):
    settings_path, group = Path(name, runs.SETTINGS_FILE), defaults.learner
    expected = json.loads(settings_path.read_text())
    expected[group]["steps"] *= 3
    given = replace(defaults, **{group: replace(getattr(defaults, group), steps=expected[group]["steps"])})
    with runs.open_run(name, complete_settings(given, Path(name), {"steps"})) as run:
        run.log(run.saved_step + 1, {})
    assert json.loads(settings_path.read_text()) == expected
    assert Path(name, f"checkpoints/{run.saved_step}.keep").exists()


def test_stored_tuning_accepts_more_generations(samples, command_line):
    stored = json.loads(Path("script-cma", runs.SETTINGS_FILE).read_text())
    result = command_line("train", "script --out script-cma --generations 5 --minutes 1e-9 --json")
    assert (result["step"], result["finished"]) == (1, False)
    assert json.loads(Path("script-cma", runs.SETTINGS_FILE).read_text()) == stored | {"generations": 5}
