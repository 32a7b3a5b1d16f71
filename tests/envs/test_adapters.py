"""The adapters against their libraries' conformance tests, `SyncVectorEnv` and the official engine.

Compilation dominates the run time, so these tests and the docs use few distinct shapes.
"""

import functools
import importlib
import subprocess
import sys

import gymnasium
import jax
import numpy as np
import pettingzoo
import pytest
from gymnasium.utils.env_checker import check_env
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from jax.tree_util import Partial
from pettingzoo.test import parallel_api_test, parallel_seed_test

from verdax.agents.kaggriculture.baselines import random_agent
from verdax.arena.parity import reference
from verdax.envs.adapters import batch
from verdax.envs.adapters.farm import ORDER_CHOICES, TILE_COLUMNS, UNIT_CHOICES
from verdax.envs.adapters.gymnasium import ENVIRONMENT_IDS, SingleEnv, VectorEnv
from verdax.envs.adapters.pettingzoo import parallel_env
from verdax.envs.common.errors import VerdaxError
from verdax.envs.hummingbird.observation import split
from verdax.envs.hummingbird.settings import Senses
from verdax.envs.kaggriculture import Item, Kind, Op, Trade, command, make_rules
from verdax.envs.kaggriculture.catalog import SHOPS, TRADED_ITEMS
from verdax.envs.kaggriculture.state import Commands

pytestmark = pytest.mark.filterwarnings("error:.*WARN")  # Gymnasium's checks mostly warn

AGENT_IDS = ("player_0", "player_1")
SHORT_GAME = {"episodeSteps": 25, "turnsPerDay": 4, "townShopUnlockInterval": 1, "weedSpawnChance": 0.1}
OPTIONS = {
    "kaggriculture": {"configuration": SHORT_GAME, "opponent": random_agent},
    "hummingbird": {"max_decisions": 6},
}


def make_single(name, **options):
    return gymnasium.make(ENVIRONMENT_IDS[name], **OPTIONS[name] | options)


def make_vector(name, num_envs, **options):
    return gymnasium.make_vec(ENVIRONMENT_IDS[name], num_envs, **OPTIONS[name] | options)


def assert_trees_close(actual, expected):
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5, rtol=0), actual, expected)


def to_official_action(parts):
    """Convert `parts` as the docs specify, independently of the adapter's packed commands."""
    units, market = [], []
    for choice, amount in zip(parts.units, parts.unit_amounts.tolist(), strict=True):
        op, item = UNIT_CHOICES[choice]
        argument_count = {Op.PLANT: 1, Op.PICKUP: 2, Op.PLACE: 2}.get(op, 0)
        units.append([op.name, *[Item(item).name, amount + 1][:argument_count]])
    for choice, amount in zip(parts.orders, parts.order_amounts.tolist(), strict=True):
        trade, item = ORDER_CHOICES[choice]
        arguments = [Item(item).name, amount + 1] if trade in TRADED_ITEMS else []
        market.append([trade.name, *arguments] if choice else [])
    return {"farmer": units[0], "hands": units[1:], "market": market}


@pytest.mark.parametrize("name", ENVIRONMENT_IDS)
def test_gymnasium_checker_passes(name):
    check_env(make_single(name, render_mode="rgb_array").unwrapped)


def test_pettingzoo_checks_pass(recwarn):
    parallel_api_test(parallel_env(configuration=SHORT_GAME))
    parallel_seed_test(lambda: parallel_env(configuration=SHORT_GAME))
    assert not [warning for warning in recwarn if "pettingzoo" in warning.filename]
    if hasattr(pettingzoo, "make"):
        env = pettingzoo.make("parallel", ENVIRONMENT_IDS["kaggriculture"], configuration=SHORT_GAME)
        assert env.possible_agents == list(AGENT_IDS)


@pytest.mark.parametrize("seed", [7, 2**40 + 7])
def test_seed_reproduces_official_game(seed):
    official = reference.import_official_package().make(
        "kaggriculture", configuration=SHORT_GAME | {"seed": seed}
    )
    official.reset()
    env = parallel_env(configuration=SHORT_GAME)
    observations, infos = env.reset(seed=seed)
    returns = np.zeros(2)
    for seat, agent in enumerate(AGENT_IDS):
        env.action_space(agent).seed(seat)
    while env.agents:
        actions = {agent: env.action_space(agent).sample(infos[agent]["action_mask"]) for agent in AGENT_IDS}
        parts = [env.task.split(action) for action in actions.values()]
        for part in parts:  # small orders, so that the money lasts
            part.orders[2:] = 0
            part.order_amounts[:] %= 3
            part.unit_amounts[:] %= 3
        observations, rewards, terminated, truncated, infos = env.step(actions)
        states = official.step([to_official_action(part) for part in parts])
        returns += list(rewards.values())
        for seat, agent in enumerate(AGENT_IDS):
            observation, shared = observations[agent], states[0].observation
            farm, private = shared["farms"][seat], states[seat].observation["private"]
            assert observation in env.observation_space(agent)
            assert observation["money"][0] == infos[agent]["score"] == farm["money"]
            assert observation["shed"].tolist() == [private["shed"].get(item.name, 0) for item in Item]
            shops = [list(SHOPS)[shop] for shop in observation["shops"] if shop >= 0]
            assert shops == shared["town"]["unlocked_shops"]
            weeds = [
                isinstance(tile, dict) and tile["kind"] == "WEED" for row in farm["tiles"] for tile in row
            ]
            assert (observation["tiles"][0, :, TILE_COLUMNS.index("kind")] == Kind.WEED).tolist() == weeds
            assert terminated[agent] is official.done and truncated[agent] is False
    assert shops and any(weeds)
    assert 3000 + 1000 * returns == pytest.approx([state.reward for state in states], abs=0.01)


def test_action_masks_track_game_state():
    env = make_single("kaggriculture")
    _, info = env.reset(seed=0)
    plant, buy = UNIT_CHOICES.index((Op.PLANT, Item.MELON)), ORDER_CHOICES.index((Trade.BUY_SEED, Item.MELON))
    action = np.zeros(env.action_space.shape, int)
    parts = env.unwrapped.task.split(action)
    assert not info["unit_mask"][0, plant] and info["order_limits"][buy - 1] == 3000 // 80
    parts.orders[0], parts.order_amounts[0] = buy, 36
    observation, reward, _, _, info = env.step(action)
    assert observation["seeds"][Item.MELON] == 37 and reward == pytest.approx(-2.96)
    assert info["action_mask"][0][plant] and not info["action_mask"][2 * len(parts.units)][buy]
    parts.units[0], parts.unit_amounts[0] = plant, 99  # PLANT takes no amount
    observation, *_ = env.step(action)
    assert observation["tiles"][0, observation["positions"][0, 0], 0] == Kind.MELON


@pytest.mark.parametrize("seat", [0, 1])
def test_opponent_plays_other_seat(seat):
    env = make_single("kaggriculture", seat=seat)
    env.reset(seed=3)
    transitions = [env.step(np.zeros(env.action_space.shape, int)) for _ in range(24)]
    observations, rewards, terminated, truncated, _ = zip(*transitions, strict=True)
    last = observations[-1]
    assert last["player"] == seat and last["money"][0] == 3000 > last["money"][1]
    assert len({observation["positions"][1, 0] for observation in observations}) > 2
    assert rewards == (0,) * 24
    assert terminated == (False,) * 23 + (True,)
    assert truncated == (False,) * 24


def test_other_seat_passes_without_opponent():
    env = make_single("kaggriculture", seat=1, opponent=None)
    initial, _ = env.reset(seed=3)
    action = np.zeros(env.action_space.shape, int)
    action[0] = UNIT_CHOICES.index((Op.NORTH, 0))
    observation, *_ = env.step(action)
    has_moved = observation["positions"][:, 0] != initial["positions"][:, 0]
    assert has_moved.tolist() == [True, False]


def test_opponent_is_bound_to_game_rules():
    opponent = Partial(lambda observation, key, rules: None, rules=make_rules())
    task = make_single("kaggriculture", opponent=opponent).unwrapped.task
    assert task.opponent.keywords["rules"].last_step == 24


def test_hummingbird_follows_actions_until_truncation():
    env = make_single("hummingbird", max_decisions=10)
    env.reset(seed=5)
    for step in range(10):
        observation, reward, terminated, truncated, _ = env.step([0, 3, 0, 0, 0])  # clipped to 1
        assert observation in env.observation_space and not terminated and truncated == (step == 9)
        assert reward == pytest.approx(-0.002 - 0.001 * 0.5 * 7 / 11)
        assert_trees_close(
            split(observation)["velocity"], np.array([0, 0.96 * (1 - 0.96 ** (5 * step + 5)), 0])
        )


@pytest.mark.parametrize(("layout", "size"), [("obs24", 24), ("course46", 46)])
def test_hummingbird_observation_space_matches_layout(layout, size):
    assert make_single("hummingbird", senses=Senses(layout)).observation_space.shape == (size,)


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize(
    ("name", "num_envs", "step_limit"),
    [("kaggriculture", 2, None), ("kaggriculture", 2, 5), ("hummingbird", 1, None)],
)
def test_vector_env_equals_sync_vector_env(name, num_envs, step_limit, mode):
    vector_env = make_vector(name, num_envs, autoreset_mode=mode, max_episode_steps=step_limit)
    sync_env = SyncVectorEnv(
        [lambda: make_single(name, max_episode_steps=step_limit)] * num_envs, autoreset_mode=mode
    )
    assert isinstance(vector_env, VectorEnv) and vector_env.metadata["autoreset_mode"] is mode
    assert vector_env.observation_space == sync_env.observation_space
    assert vector_env.action_space == sync_env.action_space

    def call_and_compare(call):
        *results, info = call(vector_env)
        *expected_results, expected_info = call(sync_env)
        assert_trees_close(results, expected_results)
        assert results[0] in vector_env.observation_space
        assert_infos_close(info, expected_info)
        return results

    def assert_infos_close(info, expected):
        assert set(info) == set(expected) - {"action_mask", "_action_mask"}
        for key in (key for key in info if not key.startswith("_")):
            is_present = info[f"_{key}"]
            assert (is_present == expected[f"_{key}"]).all()
            if key == "final_info":
                assert_infos_close(info[key], expected[key])
            else:
                assert_trees_close(list(info[key][is_present]), list(expected[key][is_present]))

    def reset_subset(reset_mask):
        call_and_compare(lambda env: env.reset(options={"reset_mask": reset_mask.copy()}))

    call_and_compare(lambda env: env.reset(seed=11))
    vector_env.action_space.seed(0)
    episode_count = 0
    for step in range(30):
        action = vector_env.action_space.sample()
        _, _, terminated, truncated = call_and_compare(lambda env, action=action: env.step(action))
        ended = terminated | truncated
        episode_count += ended.sum()
        if mode == AutoresetMode.DISABLED and ended.any():
            with pytest.raises(VerdaxError, match="has ended"):
                vector_env.step(action)
            reset_subset(ended)
        if step == 1:  # so that the episodes end on different steps
            reset_subset(np.arange(num_envs) == 0)
    assert episode_count >= num_envs


def test_new_traced_values_and_episodes_do_not_recompile():
    def run_episodes(seed, **options):
        env = make_vector("kaggriculture", 2, max_episode_steps=1, **options)
        env.reset(seed=seed)
        for _ in range(3):
            env.step(np.zeros(env.action_space.shape, np.uint8))

    def get_cache_sizes():
        return batch._step_episodes._cache_size(), batch._restart_episodes._cache_size()

    run_episodes(0)
    cache_sizes = get_cache_sizes()
    run_episodes([2**63, None], seat=1, configuration=SHORT_GAME | {"startingMoney": 2000})
    assert get_cache_sizes() == cache_sizes


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("chess", {}, "no environment 'chess'"),
        ("hummingbird", {"radius": 99}, "radius"),
        ("hummingbird", {"opponent": None}, "no option 'opponent'.*radius"),
        ("hummingbird", {"render_mode": "human"}, "render_mode must be"),
        ("hummingbird", {"num_envs": 0}, "num_envs"),
        ("hummingbird", {"autoreset_mode": "never"}, "NextStep"),
        ("hummingbird", {"max_episode_steps": 0}, "max_episode_steps"),
        ("kaggriculture", {"typo": None}, "no option 'typo'.*opponent"),
        ("kaggriculture", {"opponent": "starter"}, "must be a function"),
        ("kaggriculture", {"seat": 2}, "seat"),
        ("kaggriculture", {"max_amount": 0}, "max_amount"),
        ("kaggriculture", {"max_units": 2.5}, "max_units"),
        ("kaggriculture", {"configuration": 7}, "must be a dict"),
        ("kaggriculture", {"configuration": {"seed": 7}}, "Give the seed to `reset`"),
    ],
)
def test_invalid_options_are_rejected(name, options, message):
    with pytest.raises(VerdaxError, match=message):
        VectorEnv(name, **options)


def test_invalid_calls_are_rejected_without_changing_state():
    farm, bird = (SingleEnv(name, **OPTIONS[name]) for name in ENVIRONMENT_IDS)
    vector_env, parallel = make_vector("kaggriculture", 2), parallel_env(configuration=SHORT_GAME)
    no_op = np.zeros(farm.action_space.shape, int)

    def assert_rejected(message, call, *arguments, **keywords):
        with pytest.raises(VerdaxError, match=message):
            call(*arguments, **keywords)

    assert_rejected("before `step`", farm.step, no_op)
    assert_rejected("before `step`", parallel.step, dict.fromkeys(AGENT_IDS, no_op))
    assert_rejected("first reset", vector_env.reset, options={"reset_mask": np.array([True, False])})
    for env in (farm, bird, vector_env, parallel):
        assert_rejected("seed must be an integer", env.reset, seed=-1)
        env.reset(seed=np.int64(1))
    assert_rejected("no option 'radius'", farm.reset, options={"radius": 3})
    assert_rejected(r"length num_envs \(2\), not 3", vector_env.reset, seed=[1, 2, 3])
    assert_rejected("2 booleans", vector_env.reset, options={"reset_mask": [0, 1]})
    assert_rejected("must have shape", vector_env.step, no_op)
    assert_rejected("unequal length", vector_env.step, [no_op, no_op[1:]])
    assert_rejected("array of numbers", farm.step, {"farmer": ["NORTH"]})
    assert_rejected("integers", farm.step, no_op + 0.5)
    assert_rejected(r"action\[0\].*`units`, must be from 0 to 43, not 44", farm.step, no_op + 44)
    assert_rejected("not -1", farm.step, no_op - 1)
    assert_rejected("NaN", bird.step, [0, 0, np.nan, 0, 0])
    assert_rejected("one action for each", parallel.step, {"player_0": no_op})
    assert_rejected("no agent 'farmer'", parallel.action_space, "farmer")
    assert farm.step(no_op)[0]["steps_left"] == 23
    for _ in range(6):
        bird.step(np.zeros(5))
    assert_rejected("has ended", bird.step, np.zeros(5))


def test_engine_limit_raises_without_changing_state():
    env = parallel_env(configuration=SHORT_GAME | {"farmHandCostMult": 0}, max_units=27)
    env.reset(seed=0)
    no_op, hire = np.zeros((2, *env.action_space("player_0").shape), int)
    env.task.split(hire).orders[:] = ORDER_CHOICES.index((Trade.HIRE, 0))
    for _ in range(2):
        env.step({"player_0": no_op, "player_1": hire})
    with pytest.raises(VerdaxError, match=r"player 1.*raise max_units"):
        env.step({"player_0": no_op, "player_1": hire})
    observations, *_ = env.step(dict.fromkeys(AGENT_IDS, no_op))
    assert observations["player_0"]["units"].tolist() == [1, 21]


@pytest.mark.parametrize(
    ("opponent", "message"),
    [
        (lambda observation, key: {"farmer": ["PASS"]}, "return Commands"),
        (lambda observation, key: int(observation.day), "trace"),
    ],
)
def test_invalid_opponent_reports_cause(opponent, message):
    env = make_single("kaggriculture", opponent=opponent).unwrapped
    env.reset()
    with pytest.raises(VerdaxError, match=message):
        env.step(env.action_space.sample())


def test_opponent_uses_current_values_at_each_step():
    amount = np.array(5)

    def opponent(observation, key):
        order = command(Trade.BUY_SEED, Item.WHEAT, jax.numpy.asarray(amount))
        return Commands(np.zeros(1, int), order[None])

    def step_and_get_opponent_money():
        observation, *_ = env.step(np.zeros(env.action_space.shape, int))
        return observation["money"][1]

    env = make_single("kaggriculture", opponent=opponent).unwrapped
    env.reset(seed=0)
    assert step_and_get_opponent_money() == 2950
    with jax.no_tracing():
        assert step_and_get_opponent_money() == 2900
    amount[...] = 20
    assert step_and_get_opponent_money() == 2700


# Runs in a subprocess, so that a deadlock ends at the timeout. It deliberately has no `__main__` guard.
ASYNC_JOB = """
import sys
import gymnasium, jax
from gymnasium.utils.env_checker import data_equivalence
from verdax.envs.adapters.gymnasium import ENVIRONMENT_IDS
from verdax.envs.common.errors import VerdaxError
from verdax.envs.kaggriculture.state import Commands

name, options = sys.argv[1], eval(sys.argv[2])
orders = jax.numpy.zeros(1, int)  # JAX has started before the fork
if name == "kaggriculture":
    opponent = lambda units, observation, key: Commands(units, orders)
    options["opponent"] = jax.tree_util.Partial(opponent, orders)
results = []
for mode, keywords in ("sync", {}), ("async", {"context": "fork"}):
    envs = gymnasium.make_vec(ENVIRONMENT_IDS[name], 1, mode, keywords, **options)
    envs.action_space.seed(0)
    results.append([envs.reset(seed=7), *(envs.step(envs.action_space.sample()) for _ in range(8))])
    results[-1].append(envs.np_random_seed)
assert data_equivalence(*results, exact=True)
try:
    envs.reset(options={"typo": 1})
except VerdaxError as error:
    print(error)
"""


@pytest.mark.parametrize(
    ("name", "options"),
    [("kaggriculture", {"configuration": SHORT_GAME}), ("hummingbird", OPTIONS["hummingbird"])],
)
def test_forked_workers_equal_sync_vector_env(name, options):
    output = subprocess.check_output([sys.executable, "-c", ASYNC_JOB, name, repr(options)], timeout=600)
    assert b"`reset` has no option 'typo'" in output


@pytest.mark.parametrize("library", ["gymnasium", "pettingzoo", "gymnax"])
def test_missing_library_reports_install_command(library, monkeypatch):
    monkeypatch.setitem(sys.modules, library, None)
    monkeypatch.delitem(sys.modules, f"verdax.envs.adapters.{library}", raising=False)
    with pytest.raises(ModuleNotFoundError, match=f"pip install {library}"):
        importlib.import_module(f"verdax.envs.adapters.{library}")
