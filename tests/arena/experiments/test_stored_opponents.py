"""Resuming a run executes no submission that only its stored settings name."""

from pathlib import Path

import pytest

from verdax.agents.runs import open_run
from verdax.agents.settings.farm import FarmCloning, FarmSettings
from verdax.arena.experiments.resuming import inherit_settings
from verdax.arena.tuning.settings import SubmissionTuning


@pytest.mark.parametrize(
    ("command", "settings_type", "option"),
    [
        ("ppo kaggriculture", FarmSettings, "judge-opponent"),
        ("bc kaggriculture", FarmCloning, "opponent"),
        ("tune bot.py", SubmissionTuning, "opponent"),
    ],
)
def test_stored_submission_must_be_named_again(command_line, command, settings_type, option):
    Path("bot.py").write_text("def agent(observation):\n    return {}")
    field_name = option.replace("-", "_")
    settings = settings_type(**{field_name: ("starter", "bot.py")})
    with open_run("run", settings):
        pass
    with pytest.raises(SystemExit, match=rf"only if you name it; give --{option} starter bot\.py$"):
        command_line("train", f"{command} --out run")
    assert inherit_settings(settings, Path("run"), {field_name}) == settings
