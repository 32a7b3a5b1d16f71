"""Sampled states fit the observation and hold nothing hidden, and rollouts follow the game's rules."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from verdax.agents.kaggriculture import StockTracker, pass_agent, play_rollouts, starter_agent
from verdax.envs import VerdaxError
from verdax.envs.common.trees import index_tree
from verdax.envs.kaggriculture import (
    Game,
    Item,
    parse_action,
    parse_observation,
    sample_states,
    to_observation,
)
from verdax.envs.kaggriculture.actions import decode_action
from verdax.envs.kaggriculture.catalog import PRODUCTS, SHOPS
from verdax.envs.kaggriculture.observation import observe_player

KEY = jax.random.key(0)
SAMPLE_COUNT = 512


def observe(game, seat):
    return parse_observation(game.observation(seat), game.configuration, game.rules)


def choose_starter_action(game, seat):
    commands = jax.jit(starter_agent)(observe(game, seat), KEY)
    return decode_action(commands.units.tolist(), commands.orders.tolist())


def create_game():
    """Return a game on day 4 whose players differ in money, hands, land, sheds, seeds and bags."""
    game = Game({"seed": 11})
    for _ in range(4 * 24):
        game.step([choose_starter_action(game, 0), {}])
    game.step(
        [
            {"market": [["BUY_PRODUCT", "WHEAT", 9], ["BUY_LAND"]]},
            {"market": [["BUY_PRODUCT", "FERTILIZER", 4], ["BUY_SEED", "MELON", 2], ["HIRE"]]},
        ]
    )
    game.step([{"farmer": ["PICKUP", "WHEAT", 2]}, {"farmer": ["PICKUP", "FERTILIZER", 1]}])
    return game


@pytest.mark.parametrize("seat", [0, 1])
def test_each_sample_gives_the_same_official_observation(seat):
    game = create_game()
    assert all(game.observation(seat)["private"]["inventories"][:1])
    states = jax.device_get(sample_states(game.rules, observe(game, seat), KEY, SAMPLE_COUNT))
    for index in range(4):
        assert to_observation(
            index_tree(states, np.s_[..., index]), seat, game.configuration
        ) == game.observation(seat)


@pytest.mark.parametrize("seat", [0, 1])
def test_samples_do_not_depend_on_hidden_state(seat):
    game = create_game()
    state, opponent = game.state, 1 - seat
    other_state = state.replace(
        seed=state.seed + 1,
        shops=state.shops.at[1:].set(3),
        shed=state.shed.at[:, opponent].add(2),
        seeds=state.seeds.at[:, opponent].add(5),
        bags=state.bags.at[0, Item.WOOL, opponent].add(7),
    )

    def sample_from(true_state):
        game.state = true_state
        observations = observe(game, seat), jax.jit(observe_player)(game.rules, true_state, np.int32(seat))
        tracker = StockTracker.create(game.rules).record_turn(
            game.rules, observations[0], parse_action({}, game.rules)
        )
        return [
            sample_states(game.rules, observation, KEY, SAMPLE_COUNT, stock)
            for observation in observations
            for stock in (None, tracker.estimate_stock(game.rules, observation))
        ]

    jax.tree.map(np.testing.assert_array_equal, sample_from(state), sample_from(other_state))


def test_hidden_parts_follow_their_distributions():
    game = create_game()
    stock = jnp.zeros(len(PRODUCTS)).at[Item.MILK].set(150.5).at[Item.EGG].set(49.5)  # twice the capacity
    states = sample_states(game.rules, observe(game, 1), KEY, SAMPLE_COUNT, stock)
    assert len(set(states.seed[0].tolist())) == SAMPLE_COUNT
    assert (states.shops[0] == game.state.shops[0]).all()
    assert stats.chisquare(np.bincount(states.shops[1:].ravel(), minlength=len(SHOPS))).pvalue > 0.01
    assert (states.shed[:, 0].sum(axis=0) == 100).all()
    assert states.shed[Item.MILK, 0].mean() == pytest.approx(75.25, abs=0.06)


def test_tracker_follows_the_opponents_stock_despite_oversized_orders_and_other_town_intervals():
    game = Game({"seed": 3, "townCenterSellInterval": 5})
    tracker, peak_count = StockTracker.create(game.rules), 0
    for step in range(6 * 24):
        observation, private = observe(game, 0), game.observation(1)["private"]
        expected = [
            sum(items.get(product.name, 0) for items in (private["shed"], *private["inventories"]))
            for product in PRODUCTS
        ]
        assert tracker.estimate_stock(game.rules, observation).tolist() == expected, step
        peak_count = max(peak_count, expected[Item.CARROT])
        action = choose_starter_action(game, 0)
        action["market"].append(["SELL", "CARROT", 999])
        tracker = tracker.record_turn(game.rules, observation, parse_action(action, game.rules))
        game.step([action, choose_starter_action(game, 1)])
    assert peak_count > 0


def test_rollout_equals_stepping_the_sample_with_official_actions():
    game = create_game()
    states = sample_states(game.rules, observe(game, 1), KEY, 2)
    first_action = {"market": [["BUY_SEED", "TOMATO", 3]]}
    first_commands = {1: parse_action(first_action, game.rules)}
    agents = [pass_agent, starter_agent]
    end_states = play_rollouts(game.rules, states, agents, KEY, 60, first_commands)

    game.state = index_tree(states, np.s_[..., 1])
    for step in range(60):
        game.step([{}, choose_starter_action(game, 1) if step else first_action])
    jax.tree.map(np.testing.assert_array_equal, index_tree(end_states, np.s_[..., 1]), game.state)
    assert (play_rollouts(game.rules, states, agents, KEY, None, first_commands).step == 719).all()


def test_lookahead_traces_inside_a_batched_agent():
    game = Game({"seed": 0})

    def estimate_money(observation, key):
        states = sample_states(game.rules, observation, key, 4)
        return play_rollouts(game.rules, states, [pass_agent] * 2, key, 3).money[observation.player]

    observations = jax.tree.map(lambda *leaves: jnp.stack(leaves), observe(game, 0), observe(game, 1))
    assert jax.eval_shape(jax.vmap(estimate_money), observations, jax.random.split(KEY)).shape == (2, 4)


def test_invalid_input_names_the_cause():
    game = Game({"seed": 0})
    observation = observe(game, 0)
    with pytest.raises(VerdaxError, match="'private' is missing"):
        parse_observation(
            {key: value for key, value in game.observation(0).items() if key != "private"},
            game.configuration,
            game.rules,
        )
    with pytest.raises(VerdaxError, match="index or vmap a batch"):
        sample_states(game.rules, index_tree(observation, None), KEY, 2)
    with pytest.raises(VerdaxError, match=r"opponent_stock has shape \(2,\)"):
        sample_states(game.rules, observation, KEY, 2, jnp.ones(2))
    with pytest.raises(VerdaxError, match="two JAX agents"):
        play_rollouts(game.rules, sample_states(game.rules, observation, KEY, 2), ["script", pass_agent], KEY)
