"""Training in a run directory: resuming, and rejecting other settings and experiments."""

import itertools
import json
from dataclasses import dataclass, field, replace

import chex
import distrax
import flax.linen as nn
import jax
import pytest

from verdax.agents.hummingbird.roster import load_birds
from verdax.agents.kaggriculture.roster import load_agent
from verdax.agents.policy import Policy
from verdax.agents.runs import open_run, read_settings, read_weights
from verdax.agents.settings.farm import FarmCloning, FarmSettings, NetworkSettings
from verdax.agents.training import compiled_update, train
from verdax.arena.courses import complete_settings, describe_teacher
from verdax.envs.common.devices import replicate_for_donation, replicate_tree
from verdax.envs.common.errors import VerdaxError
from verdax.envs.common.validation import validate_settings

SETTINGS = FarmSettings()


def train_for_updates(learner, directory, update_count, seed=0, **options):
    stop_calls, initial_state = itertools.count(), learner.start(jax.random.key(seed))
    with open_run(directory, SETTINGS) as run:
        return train(learner, initial_state, run, stop=lambda: next(stop_calls) == update_count, **options)


def test_resumed_run_equals_uninterrupted_run(archery, tmp_path):
    uninterrupted = train_for_updates(archery(), tmp_path / "uninterrupted", 6)
    train_for_updates(archery(), tmp_path / "resumed", 2)
    with (tmp_path / "resumed/metrics.jsonl").open("a") as metrics:  # as a kill would leave it
        metrics.write('{"step": 768, "reward": 9}\n{"step": 10')
    resumed = train_for_updates(archery(), tmp_path / "resumed", 4)

    chex.assert_trees_all_equal(uninterrupted, resumed)
    lines = (tmp_path / "resumed/metrics.jsonl").read_text()
    assert lines == (tmp_path / "uninterrupted/metrics.jsonl").read_text()
    assert [json.loads(line)["step"] for line in lines.splitlines()] == list(range(256, 7 * 256, 256))
    assert any(b"value_loss" in file.read_bytes() for file in (tmp_path / "resumed/tensorboard").iterdir())


def test_update_donates_state_and_makes_no_host_transfer(archery):
    learner = replicate_tree(jax.device_put(archery()))
    state = replicate_for_donation(learner.start(jax.random.key(0)))
    with jax.transfer_guard("disallow"):
        updated = compiled_update(learner, state)[0]
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves((state.weights, state.optimizer_state)))
    assert updated.updates == 1


def test_run_resumes_after_optax_chain_is_extended(archery, tmp_path):
    state = train_for_updates(archery(), tmp_path, 1)
    extended = state.replace(optimizer_state=((), state.optimizer_state))
    with open_run(tmp_path, SETTINGS) as run:
        chex.assert_trees_all_equal(run.restore(jax.eval_shape(lambda: extended)), extended)


def test_weights_of_another_policy_are_rejected(archery, tmp_path):
    weights = train_for_updates(archery(), tmp_path, 0).weights
    subset = {"params": {"log_spread": weights["params"]["log_spread"]}}
    for other in (subset, weights | {"more": weights}, jax.tree.map(lambda leaf: leaf[None], weights)):
        with pytest.raises(VerdaxError, match="another policy"):
            read_weights(tmp_path, other)


def test_stored_array_that_state_lacks_is_rejected(archery, tmp_path):
    state = train_for_updates(archery(), tmp_path, 0)
    with open_run(tmp_path, SETTINGS) as run, pytest.raises(VerdaxError, match="unexpected array key"):
        run.restore(state.replace(key=None))


def test_settings_accept_path_objects(tmp_path):
    assert validate_settings(FarmSettings(ghosts=(tmp_path,))).ghosts == (str(tmp_path),)


def test_run_resumes_with_smaller_at_once(archery, tmp_path):
    train_for_updates(archery(), tmp_path, 1)
    with open_run(tmp_path, replace(SETTINGS, ppo=replace(SETTINGS.ppo, at_once=8))) as run:
        assert run.saved_step == 256


def test_run_stops_at_step_budget(archery, tmp_path):
    for _ in range(2):
        assert train_for_updates(archery(steps=700), tmp_path, 99).updates == 3


def test_nan_stops_run_and_keeps_last_finite_weights(archery, tmp_path):
    last_finite = train_for_updates(archery(), tmp_path, 2)
    with pytest.raises(VerdaxError, match=r"good checkpoint of step 512.*NaN"):
        train_for_updates(archery(learning_rate=1e30), tmp_path, 5, experiment={})
    chex.assert_trees_all_equal(read_weights(tmp_path, last_finite.weights), last_finite.weights)
    assert len((tmp_path / "metrics.jsonl").read_text().splitlines()) == 2


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("[!.]*") if path.is_file()}


def test_other_settings_are_rejected_without_changing_files(archery, tmp_path):
    train_for_updates(archery(), tmp_path, 1)
    before, other = read_files(tmp_path), replace(SETTINGS, ppo=replace(SETTINGS.ppo, clip=0.5))
    with pytest.raises(VerdaxError, match=r"clip is 0\.2 there, not 0\.5"), open_run(tmp_path, other):
        pass
    assert read_files(tmp_path) == before


def test_directory_with_other_files_is_rejected(tmp_path):
    (tmp_path / "metrics.jsonl").write_text("mine")
    with pytest.raises(VerdaxError, match="other files"), open_run(tmp_path, SETTINGS):
        pass
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_second_trainer_cannot_open_directory(tmp_path):
    with (
        open_run(tmp_path, SETTINGS),
        pytest.raises(VerdaxError, match="Another process"),
        open_run(tmp_path, SETTINGS),
    ):
        pass


@pytest.mark.parametrize(
    ("text", "cause"), [('{"version": 3}', "version 3"), ("{", "line 1"), ("[]", "Expected `object`")]
)
def test_invalid_settings_file_is_rejected(tmp_path, text, cause):
    (tmp_path / "settings.json").write_text(text)
    with pytest.raises(VerdaxError, match=cause), open_run(tmp_path, SETTINGS):
        pass


def test_metrics_without_checkpoint_are_preserved(archery, tmp_path):
    train_for_updates(archery(), tmp_path, 2)
    (tmp_path / "checkpoints").rename(tmp_path / "elsewhere")
    with pytest.raises(VerdaxError, match="no checkpoint"):
        train_for_updates(archery(), tmp_path, 1)
    assert len((tmp_path / "metrics.jsonl").read_text().splitlines()) == 2


def test_training_resumes_before_damaged_checkpoint_and_quarantines_it(archery, tmp_path, caplog):
    expected = train_for_updates(archery(), tmp_path / "uninterrupted", 3)
    directory = tmp_path / "Kaggle [2026]"
    train_for_updates(archery(), directory, 1)
    train_for_updates(archery(), directory, 1)
    (directory / "checkpoints/512/state/manifest.ocdbt").write_bytes(b"damaged")

    chex.assert_trees_all_equal(train_for_updates(archery(), directory, 2), expected)
    assert "512 is damaged" in caplog.text
    assert (directory / "metrics.jsonl").read_text() == (tmp_path / "uninterrupted/metrics.jsonl").read_text()
    quarantined = directory / "checkpoints/512-damaged-1"
    assert (quarantined / "state/manifest.ocdbt").read_bytes() == b"damaged"
    assert len((quarantined / "metrics.jsonl").read_text().splitlines()) == 2


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"clip"', '"clipp"', r"`ppo\.clipp` is an unknown key"),
        ('"init"', '"innit"', "`innit` is an unknown key"),
        ('"seed": 0', '"seed": 1, "seed": 0', "`seed` is given twice"),
        ('"learner"', '"lerner"', "missing required field `learner`"),
    ],
)
def test_invalid_settings_key_is_reported(tmp_path, old, new, cause):
    with open_run(tmp_path, SETTINGS):
        path = tmp_path / "settings.json"
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(VerdaxError, match=cause):
        read_settings(tmp_path, FarmSettings)


@dataclass(frozen=True)
class CustomSettings:
    environment, learner = "kaggriculture", "mine"
    configuration: dict = field(default_factory=dict)


class CustomPPOSettings(CustomSettings):
    learner = "ppo"


def test_mapping_in_settings_is_compared_in_both_directions(tmp_path):
    for _ in range(2):
        with open_run(tmp_path, CustomSettings({"a": (1, 2)})) as run:
            assert run.saved_step is None
    for configuration, cause in ({}, "a is .* there, not None"), ({"a": (1, 2), "b": 3}, "b is None there"):
        with pytest.raises(VerdaxError, match=cause), open_run(tmp_path, CustomSettings(configuration)):
            pass


@pytest.mark.parametrize("settings", [CustomSettings(), CustomPPOSettings()])
@pytest.mark.parametrize("load", [load_agent, load_birds])
def test_loading_custom_run_as_agent_reports_alternative(tmp_path, settings, load):
    with open_run(tmp_path, settings), pytest.raises(VerdaxError, match=r"custom learner.*read_weights"):
        load(str(tmp_path))


@pytest.mark.parametrize(
    "changes", [{"seed": 1}, {"reward": "money"}, {"network": NetworkSettings(width=64)}]
)
def test_learn_does_not_replace_default_with_stored_value(tmp_path, changes):
    with open_run(tmp_path, replace(SETTINGS, **changes)):
        assert complete_settings(SETTINGS, tmp_path) == SETTINGS  # for `open_run` to reject


class TanhPolicy(Policy):
    scale: float = 1.0
    depth: int = 1

    @nn.compact
    def __call__(self, observation, choose):
        for _ in range(self.depth):
            observation = self.apply_activation(self.scale * nn.Dense(2)(observation))
        mean, value = nn.Dense(2)(observation)
        return choose("aim", distrax.Normal(mean, 1.0)), value

    @nn.nowrap
    def apply_activation(self, values):
        return nn.tanh(values)


def test_another_experiment_is_rejected_without_changing_files(archery, tmp_path):
    learner = archery(steps=256).replace(policy=TanhPolicy())
    state = train_for_updates(learner, tmp_path, 9)
    before = read_files(tmp_path)
    edited = type(
        "TanhPolicy", (TanhPolicy,), {"apply_activation": nn.nowrap(lambda _, values: nn.relu(values))}
    )
    for other, seed, cause in [
        (learner, 1, "random key"),
        (learner.replace(policy=TanhPolicy(scale=2.0)), 0, r"policy\.scale is 1\.0 there, not 2\.0"),
        (learner.replace(policy=edited()), 0, "code of the policy"),
        (learner.replace(env=archery(truncates=True).env), 0, "truncates is False there"),
        (learner.replace(settings=replace(learner.settings, clip=0.5)), 0, r"clip is 0\.2 there"),
    ]:
        with pytest.raises(VerdaxError, match=f"another experiment.*{cause}"):
            train_for_updates(other, tmp_path, 9, seed)
    assert read_files(tmp_path) == before

    smaller_microbatches = learner.replace(settings=replace(learner.settings, at_once=8))
    for equivalent in (jax.device_put(learner), smaller_microbatches):
        chex.assert_trees_all_equal(train_for_updates(equivalent, tmp_path, 9), state)
    with open_run(tmp_path, SETTINGS) as run:
        chex.assert_trees_all_equal(train(learner, state, run), state)


def test_run_without_description_resumes_but_rejects_another_network(archery, tmp_path):
    learner = archery().replace(policy=TanhPolicy())
    train_for_updates(learner, tmp_path, 0)
    (tmp_path / "experiment.json").unlink()
    with pytest.raises(VerdaxError, match="another policy or experiment: it lacks the array"):
        train_for_updates(learner.replace(policy=TanhPolicy(depth=2)), tmp_path, 0)
    assert train_for_updates(archery().replace(policy=TanhPolicy()), tmp_path, 1).updates == 1
    with pytest.raises(VerdaxError, match="random key"):
        train_for_updates(learner, tmp_path, 0, seed=1)


def test_edited_teacher_counts_as_another_experiment(tmp_path):
    path, parameters = tmp_path / "teacher.json", {"version": 1, "plan": {"hands": [5]}}
    settings = FarmCloning(teacher=f"script:{path}")
    with open_run(tmp_path / "run", settings) as run:
        path.write_text(json.dumps(parameters))
        run.check_experiment(describe_teacher(settings))
        run.save(0, {"weights": 0})
        path.write_text(json.dumps(parameters, indent=2))
        run.check_experiment(describe_teacher(settings))
        path.write_text(json.dumps(parameters | {"habits": {"pull": 1}}))
        with pytest.raises(VerdaxError, match="checksum of the teacher"):
            run.check_experiment(describe_teacher(settings))
