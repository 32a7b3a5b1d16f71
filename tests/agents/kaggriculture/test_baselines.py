"""The JAX versions of the official baseline agents."""

import jax
import jax.numpy as jnp
import pytest

from verdax.agents.kaggriculture.baselines import random_agent, starter_agent
from verdax.arena.match import play_match
from verdax.envs.common.trees import index_tree
from verdax.envs.kaggriculture import Op, Trade, command, make_rules, reset
from verdax.envs.kaggriculture.observation import observe


def test_random_agent_matches_official_probabilities():
    observation = index_tree(jax.jit(observe)(make_rules(), reset(make_rules(), 0)), 0)
    observation = observation.replace(money=jnp.array([60, 0]), seeds=jnp.array([0, 0, 0, 1, 4]))
    keys = jax.random.split(jax.random.key(0), 20_000)
    commands = jax.vmap(random_agent, (None, 0))(observation, keys)

    def measure_frequency(rows, expected_command):
        return pytest.approx(float((rows[:, 0] == expected_command).mean()), abs=0.008)

    purchases = [measure_frequency(commands.orders, command(Trade.BUY_SEED, crop, 1)) for crop in range(5)]
    plantings = [measure_frequency(commands.units, command(Op.PLANT, crop)) for crop in range(5)]
    assert purchases == [1 / 30] * 3 + [0] * 2
    assert plantings == [0] * 3 + [0.15] * 2
    assert [measure_frequency(commands.units, op) for op in range(8)] == [0.1] * 7 + [0]


def test_game_result_is_independent_of_its_match():
    long_match = play_match(random_agent, starter_agent, 7, seed=5)
    short_match = play_match(random_agent, starter_agent, 3, seed=7)
    assert [(game.seed, game.seat) for game in short_match.results] == [(7, 0), (7, 1), (8, 0)]
    assert long_match.results[4:] == short_match.results
    assert (long_match.wins, long_match.draws, long_match.losses) == (0, 0, 7)
