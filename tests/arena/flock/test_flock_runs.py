"""Training and evaluating a flock, from the command line and from Python."""

import jax
import numpy as np
import pytest
from scipy import stats

from verdax.agents.flock.roster import load_flock_agent, read_flock_weights
from verdax.agents.hummingbird.roster import load_trained_weights
from verdax.agents.settings.flock import FlockSettings
from verdax.arena.courses import learn
from verdax.arena.flock import fly_flock
from verdax.arena.flock.report import _linearize_ratio
from verdax.arena.reporting.statistics import compute_mean_interval
from verdax.envs import make
from verdax.envs.common.errors import VerdaxError
from verdax.envs.hummingbird import Senses


def test_run_trains_target_selection_and_keeps_the_flight(command_line):
    sizes = "--steps 256 --environments 4 --rollout 32 --minibatches 1 --stagger 1 --keep-every 128"
    assert command_line("train", f"ppo flock --out run --birds 3 --mode compete {sizes} --json")["finished"]
    initial, trained = (read_flock_weights(name, Senses())["params"] for name in ("run@128", "run"))
    for name, has_changed in (("bird", False), ("selector", True), ("critic", True)):
        assert jax.tree.all(jax.tree.map(np.array_equal, initial[name], trained[name])) != has_changed
    assert (trained["bird"]["spread"] == load_trained_weights("neural").birds[0]["params"]["spread"]).all()

    env, key = make("hummingbird", birds=3), jax.random.key(0)
    observation = env.observe(env.reset(key))[0]
    flock, single = load_flock_agent("run"), load_flock_agent("neural")
    action, single_action = (jax.jit(agent.agent)(observation, key) for agent in (flock, single))
    np.testing.assert_allclose(action[:5], single_action[:5], atol=1e-4)
    assert flock.birds == 3 and action[5:].tolist() == [1, 0, 0, 0, 0, 0]


def test_idle_opponent_takes_no_nectar_and_saves_no_time(command_line):
    arguments = "flock script --opponent random --baseline script --layouts 256 --radius 3 --density 0.1"
    report = command_line("eval", f"{arguments} --json")
    assert (report["birds"], report["layouts"]) == (2, 256) and report["success"] > 0.9
    assert report["share"] > 0.99 and report["flowers"] <= sum(report["nectar"]) + 1e-6 <= 4.001
    assert report["time_ratio"] == pytest.approx(report["decisions"] / report["baseline_decisions"])
    assert report["time_ratio"] == pytest.approx(1, abs=0.15)


def test_ratio_interval_matches_bootstrap():
    generator = np.random.default_rng(0)
    single = generator.normal(700, 60, 500)
    pair = single / 2 + generator.normal(50, 40, 500)
    expected = stats.bootstrap(
        (pair, single), lambda a, b, axis: a.mean(axis) / b.mean(axis), paired=True, rng=generator
    ).confidence_interval
    assert compute_mean_interval(_linearize_ratio(pair, single)) == pytest.approx(expected, abs=5e-4)


def test_invalid_arguments_are_rejected(tmp_path):
    with pytest.raises(VerdaxError, match="cannot fly in a flock"):
        load_flock_agent("pilot")
    script = load_flock_agent("script")
    with pytest.raises(VerdaxError, match="from 2 to 4, not 1"):
        fly_flock(script, None, birds=1)
    with pytest.raises(VerdaxError, match="one set of senses"):
        fly_flock(script, None, opponent=script._replace(senses=Senses(rays=False)))
    for settings, message in (
        (FlockSettings(init=None), "--no-freeze-flight"),
        (FlockSettings(senses=Senses("obs24")), "layout obs53"),
        (FlockSettings(birds=5), "birds"),
    ):
        with pytest.raises(VerdaxError, match=message):
            learn(settings, tmp_path / "run")
    assert not (tmp_path / "run").exists()
