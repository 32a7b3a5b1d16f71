"""The generators and networks that a bird's run gets. Learners are only traced, never compiled."""

import sys
from dataclasses import replace
from pathlib import Path

import jax
import pytest

from verdax.agents.hummingbird.curriculum import JointPPO
from verdax.agents.hummingbird.factory import make_learner
from verdax.agents.settings.hummingbird import HummingbirdSettings, IslandSettings
from verdax.agents.storage.run_settings import write_settings
from verdax.arena.experiments import bird_setup
from verdax.arena.experiments.bird_setup import build_ppo_setup
from verdax.envs.common.errors import VerdaxError

GENERATOR_SOURCE = """
import jax.numpy as jnp
from verdax.agents.hummingbird import LevelGenerator
from verdax.envs.hummingbird.generation import generate_level, sample_training_seed

class Growing(LevelGenerator):
    radius: jnp.ndarray

    @classmethod
    def create(cls, settings, key):
        return cls(jnp.float32(3))

    def propose_level(self, feedback, key):
        return generate_level(sample_training_seed(key), self.radius, 0.5), None

class WithoutMetadata(Growing):
    def propose_level(self, feedback, key):
        return super().propose_level(feedback, key)[0]

class Reshaping(Growing):
    def update(self, settings, episodes, progress, key):
        return self.replace(radius=self.radius + episodes.result.success)

class Failing(Growing):
    def update(self, settings, episodes, progress, key):
        return episodes.sucess
"""


@pytest.fixture(autouse=True)
def write_generators(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("own_generators.py").write_text(GENERATOR_SOURCE)
    yield
    sys.modules.pop("own_generators", None)


@pytest.fixture
def skip_initial_state(monkeypatch):
    def prepare_learner(settings, resuming, generator_class):
        return make_learner(settings, generator_class), None

    monkeypatch.setattr(bird_setup, "prepare_ppo", prepare_learner)


def test_own_generator_is_recorded_and_imported_only_when_named(tmp_path, skip_initial_state):
    setup = build_ppo_setup(HummingbirdSettings(), None, "own_generators:Growing")
    assert setup.settings.island.generator == "own_generators:Growing"
    assert setup.learner.generator_class is sys.modules.pop("own_generators").Growing

    write_settings(tmp_path, setup.settings)
    with pytest.raises(VerdaxError, match="give --generator own_generators:Growing"):
        build_ppo_setup(setup.settings, tmp_path)
    assert "own_generators" not in sys.modules
    assert build_ppo_setup(setup.settings, tmp_path, "own_generators.py:Growing").settings == setup.settings


@pytest.mark.parametrize(
    ("class_name", "cause"),
    [
        ("WithoutMetadata", r"must return \(level, metadata\)"),
        ("Reshaping", "same shapes and dtypes"),
        ("Failing", r"AttributeError in .*own_generators.py, line 26"),
    ],
)
def test_faulty_generator_is_reported(class_name, cause):
    with pytest.raises(VerdaxError, match=cause):
        build_ppo_setup(HummingbirdSettings(), None, f"own_generators:{class_name}")


@pytest.mark.parametrize(
    ("island", "cause"),
    [
        (IslandSettings("designr"), "expected ppo, designer"),
        (IslandSettings("hill", space="full"), r"sets only \(r, c\)"),
        (IslandSettings("fixed", tilt=80), "--tilt needs --generator fixed --space full"),
        (IslandSettings(target_success=0.8), "--target-success needs --generator designer"),
    ],
)
def test_option_that_the_generator_would_ignore_is_rejected(island, cause):
    with pytest.raises(VerdaxError, match=cause):
        make_learner(HummingbirdSettings(island=island))


@pytest.mark.parametrize(("init", "expected"), [(None, False), ("neural-v1", False), ("neural", True)])
def test_network_has_the_features_of_init(tmp_path, skip_initial_state, init, expected):
    settings = HummingbirdSettings(init=init)
    setup = build_ppo_setup(settings, None)
    assert setup.learner.policy.extended_features == expected
    write_settings(tmp_path, setup.settings)
    assert build_ppo_setup(settings, tmp_path).settings == setup.settings


@pytest.mark.parametrize("generator", ["designer", "sfl"])
def test_update_in_the_full_space_preserves_the_state_type(generator):
    ppo = replace(HummingbirdSettings.ppo, environments=4, rollout=4, minibatches=1)
    learner = make_learner(HummingbirdSettings(ppo=ppo, island=IslandSettings(generator, space="full")))
    state = jax.eval_shape(JointPPO.start, learner, jax.random.key(0))
    next_state, metrics = jax.eval_shape(JointPPO.update, learner, state)
    shapes, next_shapes = (
        [(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(tree)] for tree in (state, next_state)
    )
    assert next_shapes == shapes
    assert ("tilt" in metrics.task) == (generator == "designer")
