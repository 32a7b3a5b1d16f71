"""The hummingbird study end to end, and the use of its runs as initial and shipped weights."""

import json
from dataclasses import replace

import chex
import jax
import numpy as np
import pytest

from verdax.agents.hummingbird import roster
from verdax.agents.hummingbird.factory import prepare_ppo
from verdax.agents.hummingbird.roster import load_trained_weights, ship
from verdax.agents.settings.hummingbird import HummingbirdSettings
from verdax.arena.experiments.arms import ARMS, StudySettings
from verdax.arena.experiments.study import format_study_table, run_study
from verdax.envs.common.errors import VerdaxError
from verdax.envs.common.trees import index_tree
from verdax.envs.hummingbird.settings import Senses


def test_study_trains_seeds_as_one_batch_and_resumes(command_line, tmp_path, monkeypatch):
    sizes = {"environments": 8, "rollout": 500, "minibatches": 2, "stagger": 0}
    monkeypatch.setattr(HummingbirdSettings, "ppo", replace(HummingbirdSettings.ppo, **sizes))
    study = StudySettings(steps=16_000, seeds=2, layouts=4, arms=("no-rays",))
    run_directory = tmp_path / "no-rays"

    results = run_study(study, tmp_path)
    [result] = results.values()
    assert (result.steps, result.headline.birds, result.early.layouts) == (16_000, 2, 1)
    resumed_output = command_line("train", "study --out . --steps 16000 --seeds 2 --layouts 4 --arms no-rays")
    assert resumed_output.strip() == format_study_table(results).strip()
    assert format_study_table(results).count("no-rays") == 2

    records = [json.loads(line) for line in (run_directory / "metrics.jsonl").read_text().splitlines()]
    assert [(record["episodes/0"], "radius/1" in record) for record in records] == [(0, False), (8, True)] * 2
    assert records[1]["radius"] == pytest.approx((records[1]["radius/0"] + records[1]["radius/1"]) / 2)
    trained = load_trained_weights(str(run_directory))
    assert (len(trained.islands), trained.senses) == (2, ARMS["no-rays"].senses)
    assert not jax.tree.all(jax.tree.map(np.array_equal, *trained.birds))

    # `init` gives each seed the bird and the island of the same index.
    settings = replace(study.make_run_settings("stage-4"), init=str(run_directory))
    _, initial_state = prepare_ppo(settings)
    second_seed = index_tree(initial_state, 1)
    chex.assert_trees_all_equal(
        (second_seed.weights, second_seed.generator.weights), (trained.birds[1], trained.islands[1])
    )
    with pytest.raises(VerdaxError, match="holds 2 birds, but --seeds is 3"):
        prepare_ppo(replace(settings, seeds=3))

    output_path = tmp_path / "shipped.npz"
    with pytest.raises(VerdaxError, match="default senses"):
        ship(str(run_directory), output_path)
    monkeypatch.setattr(roster, "load_trained_weights", lambda _: trained._replace(senses=Senses()))
    ship("stub", output_path)
    monkeypatch.setitem(roster._PACKAGED_PATHS, "neural", output_path)
    shipped = load_trained_weights("neural")
    chex.assert_trees_all_equal(shipped[:2], (trained.birds[:1], trained.islands[:1]))
    assert shipped.island_settings == trained.island_settings
