"""Extending a run with more steps, keeping its checkpoints, and selecting them by name."""

import itertools
import json
from dataclasses import replace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct

from verdax.agents import runs
from verdax.agents.common.selection import Incumbent, Judge, SelectionResult
from verdax.agents.ppo import TrainState
from verdax.agents.runs import keep_checkpoint, open_run, read_settings, read_weights
from verdax.agents.settings.farm import FINE_TUNING, FarmSettings
from verdax.agents.storage.run_names import RunSelection, parse_run_name
from verdax.agents.training import compiled_update, train
from verdax.arena.cli.tuning_settings import TuningSettings
from verdax.arena.courses import complete_settings, learn
from verdax.envs.common.devices import replicate_for_donation, replicate_tree
from verdax.envs.common.errors import VerdaxError

UPDATE_STEPS = 256


def with_steps(settings, steps):
    return replace(settings, ppo=replace(settings.ppo, steps=steps))


@pytest.fixture
def train_run(archery):
    """Return a function that trains a run of `total_updates`, and stops after `update_limit` in this call."""

    def train_run(directory, total_updates, update_limit=None, create_state=lambda state: state, **options):
        learner, stop_calls = archery(steps=total_updates * UPDATE_STEPS), itertools.count()
        initial_state = create_state(archery().start(jax.random.key(0)))
        with open_run(directory, FarmSettings(ppo=learner.settings)) as run:
            return train(
                learner, initial_state, run, stop=lambda: next(stop_calls) == update_limit, **options
            )

    return train_run


def read_logged_updates(directory):
    lines = (directory / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line)["step"] // UPDATE_STEPS for line in lines]


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("[!.]*") if path.is_file()}


@pytest.mark.parametrize("update_limit", [None, 1], ids=["finished", "unfinished"])
def test_extension_continues_on_schedule_of_longer_run(archery, train_run, tmp_path, update_limit):
    short_state = jax.device_get(train_run(tmp_path, 2, update_limit))
    expected, learner = replicate_for_donation(short_state), replicate_tree(archery(steps=5 * UPDATE_STEPS))
    while expected.updates < 5:
        expected, _ = compiled_update(learner, expected)

    chex.assert_trees_all_equal(train_run(tmp_path, 5), expected)
    assert read_logged_updates(tmp_path) == [1, 2, 3, 4, 5]
    assert read_settings(tmp_path, FarmSettings).ppo.steps == 5 * UPDATE_STEPS


def test_extension_keeps_checkpoint_that_it_started_from(train_run, tmp_path):
    short_weights = train_run(tmp_path, 2).weights
    for update_limit in 1, 1, 1:
        train_run(tmp_path, 5, update_limit)
    chex.assert_trees_all_equal(read_weights(f"{tmp_path}@512", short_weights), short_weights)


@pytest.mark.parametrize(
    "function", ["mark_checkpoint_kept", "update_settings", "write_experiment", "write_checkpoint"]
)
def test_extension_survives_interrupt_before_each_write(train_run, tmp_path, monkeypatch, function):
    def interrupt(*_):
        raise KeyboardInterrupt

    for name in "uninterrupted", "interrupted":
        train_run(tmp_path / name, 2)
    expected = train_run(tmp_path / "uninterrupted", 5)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(runs, function, interrupt)
        train_run(tmp_path / "interrupted", 5)
    chex.assert_trees_all_equal(train_run(tmp_path / "interrupted", 5), expected)
    assert read_logged_updates(tmp_path / "interrupted") == [1, 2, 3, 4, 5]


def test_fewer_steps_and_other_changes_are_rejected_without_changing_files(archery, train_run, tmp_path):
    train_run(tmp_path, 5, 1)
    before, settings = read_files(tmp_path), FarmSettings(ppo=archery(steps=9999).settings)
    with pytest.raises(VerdaxError, match="1,280 steps, which cannot be shortened to 512; give --steps 1280"):
        learn(with_steps(settings, 512), tmp_path)
    with (
        pytest.raises(VerdaxError, match=r"\(seed is 0 there"),
        open_run(tmp_path, replace(settings, seed=1)),
    ):
        pass
    with pytest.raises(VerdaxError, match="steps is 1280"), open_run(tmp_path, settings, can_extend=False):
        pass
    with pytest.raises(VerdaxError, match=r"clip is 0\.2 there"), open_run(tmp_path, settings) as run:
        train(archery(steps=9999, clip=0.5), archery().start(jax.random.key(0)), run)
    assert read_files(tmp_path) == before


class SelectedState(TrainState):
    best: dict = struct.field(default=None)
    incumbent: Incumbent = None


def add_incumbent(state):
    incumbent = Incumbent(state.weights, jnp.bool(True))
    return SelectedState(**vars(state), best=state.weights, incumbent=incumbent)


def create_judge(is_better):
    result = SelectionResult(is_better, {})
    return Judge(3 * UPDATE_STEPS, lambda *_, **__: result, steps_per_update=UPDATE_STEPS)


def test_kept_checkpoint_has_winner_of_evaluation_after_stop(train_run, tmp_path):
    state = train_run(tmp_path, 5, 1, add_incumbent, judge=create_judge(True), keep_every=UPDATE_STEPS)
    chex.assert_trees_all_equal(read_weights(tmp_path, state.weights, "best"), state.weights)
    assert (tmp_path / "checkpoints/256.keep").exists()


def test_winner_of_final_evaluation_stays_best_unless_beaten(train_run, tmp_path):
    winner = train_run(tmp_path, 2, create_state=add_incumbent, judge=create_judge(True)).weights
    extended = train_run(tmp_path, 5, create_state=add_incumbent, judge=create_judge(False))
    chex.assert_trees_all_equal(extended.best, winner)
    assert not np.allclose(extended.weights["params"]["log_spread"], winner["params"]["log_spread"])


def test_default_warm_up_does_not_grow_with_extension(tmp_path):
    settings = replace(FINE_TUNING, init="neural")
    started = complete_settings(with_steps(settings, 1000), tmp_path)
    with open_run(tmp_path, started):
        assert started.ppo.warm_up == 250
    assert complete_settings(with_steps(settings, 9000), tmp_path) == with_steps(started, 9000)


def test_kept_checkpoints_are_selected_by_step(train_run, tmp_path):
    expected = train_run(tmp_path / "stopped", 5, 2).weights
    directory = tmp_path / "run@home"
    train_run(directory, 5, 1)
    assert keep_checkpoint(directory) == 256
    for _ in range(4):
        latest = train_run(directory, 5, 1, keep_every=500).weights

    chex.assert_trees_all_equal(read_weights(f"{directory}@512", expected), expected)
    chex.assert_trees_all_equal(read_weights(f"{directory}/@1,280", latest), latest)
    with pytest.raises(VerdaxError, match=r"no checkpoint of step 768; .* are: 256, 512, 1024, 1280\."):
        read_weights(f"{directory}@768", latest)
    (directory / "checkpoints/512/state/manifest.ocdbt").write_text("damaged")
    with pytest.raises(VerdaxError, match="no intact checkpoint of step 512"):
        read_weights(f"{directory}@512", latest)


def test_keep_every_is_stored_and_may_change(tmp_path):
    for keep_every in None, 100, 50:
        with open_run(tmp_path, FarmSettings(keep_every=keep_every)) as run:
            run.save(0, {"weights": 0})
        assert complete_settings(FarmSettings(), tmp_path, given_options=()).keep_every == keep_every


def test_existing_directory_has_priority_over_selector(tmp_path):
    for name, settings in ("run", FarmSettings()), ("run@7", FarmSettings()), ("script", TuningSettings()):
        with open_run(tmp_path / name, settings):
            pass
    assert parse_run_name(tmp_path / "run@7") == RunSelection(tmp_path / "run@7", None, "best")
    assert parse_run_name(tmp_path / "run@7@8") == RunSelection(tmp_path / "run@7", 8, "weights")
    assert parse_run_name(tmp_path / "run@latest") == RunSelection(tmp_path / "run", None, "weights")
    assert parse_run_name(tmp_path / "missing@latest") is None
    assert parse_run_name("knn:games:" + "label" * 100) is None
    with pytest.raises(VerdaxError, match="expected best, latest or a checkpoint's step after @, not 'last'"):
        parse_run_name(tmp_path / "run@last")
    with pytest.raises(VerdaxError, match="a tuning run plays only its latest"):
        parse_run_name(tmp_path / "script@3")
