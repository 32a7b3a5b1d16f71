"""Building and running a training setup from its settings."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import jax
import pytest

from verdax.agents.settings.common import RunSettings
from verdax.agents.settings.hummingbird import HummingbirdSettings
from verdax.arena import courses
from verdax.arena.experiments.training_setup import TrainingSetup
from verdax.envs.common.errors import VerdaxError


def test_learn_runs_outside_main_thread(archery, tmp_path, monkeypatch):
    learner = archery(steps=512)
    setup = TrainingSetup(HummingbirdSettings(), learner, learner.start(jax.random.key(0)), judge=None)
    monkeypatch.setattr(courses, "build_training_setup", lambda *_: setup)
    with ThreadPoolExecutor(1) as executor:
        assert executor.submit(courses.learn, setup.settings, tmp_path).result() == (512, 512, [])


def test_settings_subclass_uses_builder_of_its_base(tmp_path, monkeypatch):
    @dataclass(frozen=True)
    class CustomSettings(HummingbirdSettings):
        label: str = "custom"

    monkeypatch.setitem(courses.SETUP_BUILDERS, HummingbirdSettings, lambda *arguments: arguments)
    assert courses.build_training_setup(CustomSettings(), tmp_path) == (CustomSettings(), None)


def test_settings_without_builder_are_rejected(tmp_path):
    with pytest.raises(VerdaxError, match="settings has the type RunSettings; expected one of FarmSettings"):
        courses.build_training_setup(RunSettings(), tmp_path)
