"""Zero-sum rewards, self-play, the critic's inputs and the sampling of snapshots."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from verdax.agents.agent import bind_agent
from verdax.agents.kaggriculture.baselines import pass_agent, random_agent
from verdax.agents.kaggriculture.network.privileged_game import PrivilegedGame
from verdax.agents.kaggriculture.training.opponent_env import Sparring
from verdax.agents.kaggriculture.training.snapshots import SnapshotRecord
from verdax.envs.contract import vmap_leading_axes
from verdax.envs.kaggriculture import Item, Kind, make_rules, reset
from verdax.envs.kaggriculture.bitfields import AGE, YIELD
from verdax.envs.kaggriculture.valuation import HOLDINGS, value_holdings
from verdax.envs.wrappers import AutoReset

RULES = make_rules({"episodeSteps": 48}, max_units=2)


@functools.cache
def collect_random_rollout(reward):
    """Return the observations and outcomes of two episodes of random play.

    Batch indices 0, 1, 4 and 5 play against `pass`, and the others hold two self-play games.
    """
    sparring = Sparring(PrivilegedGame(RULES, reward), (bind_agent(pass_agent, RULES),), self_play=True)
    env = AutoReset(sparring)

    def step(episodes, key):
        observation = env.observe(episodes)
        action = vmap_leading_axes(random_agent, 2)(observation, jax.random.split(key, (8, 1)))
        episodes, transition = env.step(episodes, action)
        return episodes, (observation, transition.outcome)

    keys = jax.random.split(jax.random.key(0), 8)[sparring.get_source_indices(8)]
    _, rollout = jax.lax.scan(step, env.reset(keys), jax.random.split(keys[0], 96))
    return jax.device_get(rollout)


@pytest.mark.parametrize("reward", ["margin", "win"])
def test_zero_sum_rewards_sum_to_game_result(reward):
    observation, outcome = collect_random_rollout(reward)
    margins = -np.diff(observation.money[47, :, 0])[:, 0]
    assert margins.all()
    expected = margins / 1000 if reward == "margin" else np.sign(margins)
    assert outcome.reward[:48, :, 0].sum(axis=0) == pytest.approx(expected, abs=1e-5)
    assert outcome.margin[47].tolist() == margins.tolist()
    assert (outcome.reward[:, 2] == -outcome.reward[:, 3]).all()


def test_self_play_pair_shares_game_across_resets():
    observation, outcome = collect_random_rollout("margin")
    assert np.flatnonzero(outcome.terminated.all(axis=1)).tolist() == [47, 95]  # whole days
    assert (observation.tiles[:, 2, 0] == observation.tiles[:, 3, 0, ::-1]).all()
    assert (observation.tiles[95, 2] != observation.tiles[95, 6]).any()
    assert (observation.player[:, 2:4, 0] == [0, 1]).all()
    assert (observation.money[:, np.array([0, 1, 4, 5]), 0, 1] == 3000).all()
    assert observation.opponent_index[0, :, 0].tolist() == [1, 1, 0, 0] * 2


def test_privileged_observation_contains_opponent_seeds():
    observation, _ = collect_random_rollout("margin")
    assert observation.seeds[:, 3].any()
    assert (observation.stocks[:, 2, 0, 1, -5:] == observation.seeds[:, 3, 0]).all()


def test_holdings_match_worked_example():
    rules = make_rules(max_units=2)
    state = reset(rules, [0])
    ripe_melon = Kind.MELON | AGE.pack(12) | YIELD.pack(6)
    state = state.replace(
        tiles=state.tiles.at[0, 1].set(ripe_melon), seeds=state.seeds.at[Item.TOMATO, 0].set(3)
    )
    group_ends = np.cumsum([size for size, _ in HOLDINGS.values()])
    groups = np.split(value_holdings(rules, state)[..., 0], group_ends)
    totals = {name: rows.sum(axis=0).tolist() for name, rows in zip(HOLDINGS, groups, strict=False)}
    assert (totals["seeds"], totals["assured"], totals["expected"]) == ([150, 0], [0, 6 * 250], [0, 0])


def test_snapshots_are_sampled_by_score_and_weakest_is_replaced():
    record = SnapshotRecord.create(4).replace(added=jnp.int32(3))
    for index, learner_wins in enumerate([1000, 200, 900, 600]):
        margins = jnp.where(jnp.arange(1000) < learner_wins, 5, -5)
        record = record.replace(active=jnp.int32(index)).add_results(margins, jnp.ones(1000, bool))
    records, replaced_indices = jax.vmap(record.start_period)(jax.random.split(jax.random.key(0), 4000))
    assert set(replaced_indices.tolist()) == {2}  # snapshot 0 is kept, however weak
    expected = np.array([0, 0.8, 0.5, 0.4]) ** 2
    assert np.bincount(records.active) / 4000 == pytest.approx(expected / expected.sum(), abs=0.03)


def test_replicas_share_town_seat_and_baseline():
    """Indices 0 to 3 hold two replicas of two games against `pass`, and 4 to 7 of one self-play game."""
    env = Sparring(PrivilegedGame(RULES), (bind_agent(pass_agent, RULES),), self_play=True, replicas=2)
    source_indices = env.get_source_indices(8)
    assert source_indices.tolist() == [0, 1, 0, 1, 4, 4, 4, 4]
    state = jax.jit(env.reset)(jax.random.split(jax.random.key(0), 8)[source_indices])
    towns = np.asarray(state.game.shops.T)
    assert (towns == towns[source_indices]).all()
    assert (towns >= 0).all()
    assert len(np.unique(towns, axis=0)) == 3
    assert state.seat.tolist() == [*state.seat[:2].tolist() * 2, 0, 1, 0, 1]
    means = env.average_replicas(jnp.arange(8.0)[None, :, None])
    assert means.ravel().tolist() == [1, 2, 1, 2, 5, 6, 5, 6]
