"""Run directories of release 0.1.0 load, play and resume as they did in that release."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import chex
import jax
import numpy as np
import pytest

from verdax.agents import runs
from verdax.agents.cloning import Cloner
from verdax.agents.hummingbird import roster
from verdax.agents.hummingbird.curriculum import JointPPO
from verdax.agents.kaggriculture.network import farmer
from verdax.agents.kaggriculture.network.presets import create_policy
from verdax.agents.kaggriculture.script.files import load_parameters
from verdax.agents.kaggriculture.training.league import LeaguePPO
from verdax.agents.policy import decide
from verdax.agents.settings.farm import FINE_TUNING, FarmCloning, FarmSettings
from verdax.agents.settings.hummingbird import HummingbirdCloning, HummingbirdSettings
from verdax.agents.storage.migration import ADDED_STATE_FIELDS
from verdax.agents.storage.state_arrays import flatten_state, get_named_leaves, is_in_fields
from verdax.agents.storage.version_1_names import NameTranslator
from verdax.agents.training import compiled_update
from verdax.arena.cli.tuning_settings import TuningSettings
from verdax.arena.courses import build_training_setup, complete_settings
from verdax.arena.experiments.tuning import tune_script
from verdax.envs import make
from verdax.envs.common.devices import replicate_for_donation, replicate_tree
from verdax.envs.common.errors import VerdaxError
from verdax.envs.kaggriculture import Game, from_observations, load_games

FARM_RUNS = ["farm-ppo", "farm-bc-games", "farm-bc-teacher"]
BIRD_RUNS = ["bird-ppo", "bird-bc", "bird-hill", "bird-plr", "bird-sfl"]
# The next update of these differs from the release's on purpose: PPO samples other farm actions and has other
# targets for its critic, and the cloning sample has a label whose log-probability of -109 is now clipped at
# -80. So their expected changes come from resuming the sample with the later commit that `generate.py` names.
CHANGED_UPDATES = {"farm-ppo", "farm-bc-games"}
OBSERVED_STEP = 300
CHANGE_TOLERANCE = 0.02  # of the norm of an array's change, for rounding that differs between processors
ROUNDING_TOLERANCE = 1e-6  # of the norm of the array itself


def build_setup(directory, monkeypatch):
    """Build the learner of a stored run, with only the shapes of its initial state, which saves compiling."""
    settings = runs.read_settings(
        directory, FarmSettings, FarmCloning, HummingbirdSettings, HummingbirdCloning
    )

    def trace_only(start):
        return lambda *arguments: jax.eval_shape(lambda: start(*arguments))

    with monkeypatch.context() as patch:
        if getattr(settings, "seeds", 1) == 1:  # an ensemble maps `start`, which must then return arrays
            for learner_class in Cloner, JointPPO, LeaguePPO:
                patch.setattr(learner_class, "start", trace_only(learner_class.start))
        return build_training_setup(settings, directory)


def restore_run(name, monkeypatch):
    """Return the learner and the restored state of the stored run `name`."""
    setup = build_setup(Path(name), monkeypatch)
    with runs.open_run(name, setup.settings) as run:
        return setup.learner, run.restore(setup.initial_state)


def match_stored_names(stored_names, state):
    """Return the current name of each of `stored_names`, after checking that `state` has the same order.

    Adam's moments are one flat vector, which is valid only while the parameters keep their order.
    """
    leaves = get_named_leaves(state)
    names = list(map(NameTranslator(leaves).translate_name, stored_names))
    assert names == [name for name in leaves if not is_in_fields(name, ADDED_STATE_FIELDS)]
    return names


def assert_birds_match(directory, expected):
    observation = np.sin(np.arange(53, dtype=np.float32)) / 4
    actions = [agent(observation, jax.random.key(0)) for agent in roster.load_birds(str(directory)).agents]
    np.testing.assert_allclose(actions, expected, atol=1e-5)


@pytest.mark.parametrize("name", BIRD_RUNS)
def test_stored_bird_takes_same_action(samples, name):
    assert_birds_match(name, samples.read_expected("play")[name])


def test_stored_farm_networks_make_same_decisions(samples):
    recording = load_games(["games.verdax"], verify=False)[0]
    game = Game.from_recording(recording, OBSERVED_STEP)
    state = from_observations([game.observation(0), game.observation(1)], 0, recording.configuration)
    observation = jax.tree.map(lambda leaf: leaf[0], make("kaggriculture").observe(state))

    @jax.jit
    def play_turn(agent, memory):
        policy = create_policy(agent.network, reward="work")  # a reward enables the critic
        decision = decide(policy, agent.weights, observation, memory=memory)
        memory, commands = agent.act(memory, observation, jax.random.key(0))
        return memory, (commands, decision.value, decision.log_probs, decision.entropies, memory)

    for name in FARM_RUNS:
        agent = farmer.load_neural_agent(name)
        memory, outputs = agent.begin(observation), []
        for _ in range(2):
            memory, output = play_turn(agent, memory)
            outputs += jax.tree.leaves(output)
        samples.assert_arrays_match(outputs, samples.read_expected("play")[name], tolerance=1e-3)


@pytest.mark.parametrize("name", [*FARM_RUNS, *BIRD_RUNS])
def test_stored_run_restores_same_state(samples, name, monkeypatch):
    expected = samples.read_expected(name)["state"]
    _, state = restore_run(name, monkeypatch)
    names, arrays = match_stored_names(expected, state), flatten_state(state)
    samples.assert_arrays_match([arrays[array_name] for array_name in names], expected.values())
    assert not any(arrays[added_name].any() for added_name in arrays.keys() - names)


# One run of each learner in each environment, because compiling an update takes up to two minutes.
@pytest.mark.parametrize("name", ["farm-ppo", "farm-bc-games", "bird-ppo", "bird-bc"])
def test_stored_run_resumes_with_same_next_update(samples, name, monkeypatch):
    expected = samples.read_expected(f"{name}-later" if name in CHANGED_UPDATES else name)
    learner, state = restore_run(name, monkeypatch)
    names = match_stored_names(expected["state"], state)
    before = jax.tree.map(np.copy, flatten_state(state))  # the update overwrites the state
    state, _ = compiled_update(replicate_tree(learner), replicate_for_donation(state))
    after = flatten_state(state)

    for array_name, stored_name in zip(names, expected["state"], strict=True):
        array_norm, *_ = expected["state"][stored_name]
        change_norm, *_ = expected_change = expected["change"][stored_name]
        is_float = after[array_name].dtype.kind == "f"
        tolerance = CHANGE_TOLERANCE * change_norm + ROUNDING_TOLERANCE * array_norm if is_float else 0
        change = samples.summarize_change(before[array_name], after[array_name])
        np.testing.assert_allclose(change, expected_change, atol=tolerance, err_msg=array_name)


def test_other_configurations_have_same_arrays(samples, monkeypatch):
    """Covers the opponents, teachers, networks and generators that no stored run has."""
    for name, layout in samples.read_expected("layouts").items():
        (directory := Path(name)).mkdir()
        (directory / runs.SETTINGS_FILE).write_text(json.dumps(layout["settings"]))
        state = build_setup(directory, monkeypatch).initial_state
        leaves = get_named_leaves(state)
        matched = [leaves[array_name] for array_name in match_stored_names(layout["arrays"], state)]
        assert [f"{leaf.dtype}{list(leaf.shape)}" for leaf in matched] == list(layout["arrays"].values())


def test_resumed_run_saves_checkpoint_that_loads(samples, monkeypatch):
    setup = build_setup(Path("bird-bc"), monkeypatch)
    with runs.open_run("bird-bc", setup.settings) as run:
        run.save(run.saved_step + 1, run.restore(setup.initial_state))
    assert_birds_match("bird-bc", samples.read_expected("play")["bird-bc"])


def test_stored_tuning_resumes_with_same_next_generation(samples):
    expected, directory, reports = samples.read_expected("script-cma"), Path("script-cma"), []
    settings = runs.read_settings(directory, TuningSettings)
    assert tune_script(settings, directory, report=lambda _, metrics: reports.append(metrics)) == 2
    assert reports == [pytest.approx(expected["metrics"])]

    Path("expected.json").write_text(json.dumps(expected["script"]))
    actual_parameters, expected_parameters = map(
        load_parameters, (directory / "script.json", Path("expected.json"))
    )
    chex.assert_trees_all_close(actual_parameters, expected_parameters, atol=1e-3)


def test_stored_run_keeps_version_1_defaults(samples):
    settings = complete_settings(replace(FINE_TUNING, init="neural"), Path("farm-ppo"), ["init"])
    assert (settings.reward, settings.anchor, settings.network.version) == ("work", "init", 1)
    assert settings.judge_opponent == ("starter", "script")


def test_program_that_used_version_1_defaults_resumes_its_run(tmp_path):
    defaults_path = Path(runs.__file__).with_name("storage") / "defaults-v1.json"
    stored = json.loads(defaults_path.read_text())["FINE_TUNING"] | {
        "version": 1,
        "init": "neural",
        "seed": 3,
    }
    (tmp_path / runs.SETTINGS_FILE).write_text(json.dumps(stored))
    expected = runs.read_settings(tmp_path, FarmSettings)
    assert (expected.reward, expected.ppo.steps) == ("work", 1_000_000)
    assert complete_settings(replace(FINE_TUNING, init="neural", seed=3), tmp_path) == expected
    assert complete_settings(replace(FINE_TUNING, init="neural"), tmp_path) == replace(expected, seed=0)


def test_checkpoint_that_orbax_left_unmerged_is_recovered(samples):
    directory = Path("bird-ppo").rename("Kaggle [2026]")
    checkpoint = runs.find_latest_checkpoint(directory)
    shutil.rmtree(checkpoint / "state/d")
    (checkpoint / "state/manifest.ocdbt").unlink()
    paths_before = sorted(directory.rglob("*"))
    assert_birds_match(directory, samples.read_expected("play")["bird-ppo"])
    assert sorted(directory.rglob("*")) == paths_before


@pytest.mark.parametrize("file_name", ["_METADATA", "manifest.ocdbt"])
def test_damaged_version_1_checkpoint_is_skipped(samples, file_name, caplog):
    shutil.copytree(runs.find_latest_checkpoint(Path("bird-ppo")), "bird-ppo/checkpoints/999999")
    Path("bird-ppo/checkpoints/999999/state", file_name).write_text("damaged")
    assert_birds_match("bird-ppo", samples.read_expected("play")["bird-ppo"])
    assert "checkpoints/999999 is damaged" in caplog.text


def test_ship_replaces_file_only_with_overwrite(samples, monkeypatch):
    weights = {"params": {"bias": np.ones(2)}}
    monkeypatch.setattr(farmer, "load_neural_agent", lambda _: farmer.NeuralAgent(weights))
    for module, prefix in (roster, "bird/params"), (farmer, "params/bias"):
        packaged = module.SHIPPED_WEIGHTS_PATH.read_bytes()
        with pytest.raises(VerdaxError, match="overwrite=True"):
            module.ship("bird-ppo")
        assert module.SHIPPED_WEIGHTS_PATH.read_bytes() == packaged
        Path("weights.npz").write_text("earlier")
        module.ship("bird-ppo", "weights.npz", overwrite=True)
        with np.load("weights.npz") as arrays:
            assert any(name.startswith(prefix) for name in arrays)
