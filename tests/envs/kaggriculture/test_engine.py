"""The engine's guarantees beyond the official rules: limits, validation and JAX transformations."""

import random

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from verdax.envs.common.errors import VerdaxError
from verdax.envs.common.schedule import Schedule, StaticSchedule
from verdax.envs.kaggriculture import (
    Action,
    Configuration,
    Game,
    Item,
    Op,
    Trade,
    check,
    command,
    done,
    from_observations,
    make_rules,
    masks,
    reset,
    step,
    step_with_report,
    to_observation,
)
from verdax.envs.kaggriculture.catalog import NO_SHOP, SHOPS
from verdax.envs.kaggriculture.engine.mt19937 import generate_night_words, split_seeds
from verdax.envs.kaggriculture.macro import MacroAction, execute
from verdax.envs.kaggriculture.observation import observe

MAX_UNITS = 3
GAME_COUNT = 2
HIRE = command(Trade.HIRE)


def make_small_rules(**configuration):
    return make_rules(configuration, max_units=MAX_UNITS)


def make_action(farmer=0, orders=()):
    """Return an action in which only player 1 of game 1 acts."""
    action = Action(np.zeros((MAX_UNITS, 2, GAME_COUNT), np.int32), np.zeros((10, 2, GAME_COUNT), np.int32))
    action.units[0, 1, 1] = farmer
    action.orders[: len(orders), 1, 1] = orders
    return action


def select_game(state, batch_index):
    return jax.tree.map(lambda leaf: leaf[..., batch_index], state)


@pytest.mark.parametrize("schedule", [Schedule(), StaticSchedule()], ids=["cpu", "gpu"])
def test_mt19937_matches_cpython(schedule):
    seeds = [0, 1, -1, 4294, 4295, 2**31 - 1, -(2**32), 2**44, 2**45, 2**64 - 1, 1 - 2**64, 0]
    days = [0, 1, 0, 7, 29, 3, 0, 5, 5, 30_000, 2, 9]
    words = generate_night_words(split_seeds(seeds), jnp.array(days), 1400, schedule)
    for seed, day, actual in zip(seeds, days, words.T.tolist(), strict=True):
        rng = random.Random(seed * 1_000_003 ^ day)
        assert actual == [rng.getrandbits(32) for _ in actual]
    np.testing.assert_array_equal(jax.jit(split_seeds)(jnp.array([5, -5])), split_seeds([5, -5]))


def test_state_size_is_at_most_4_kb():
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(reset(make_rules(), 0))) <= 4000


@pytest.mark.parametrize(
    ("field_values", "action", "cause"),
    [
        ({}, make_action(orders=[HIRE] * 3), "raise max_units"),
        (
            {"money": 2**30 - 5, "shed": 1},
            make_action(orders=[command(Trade.SELL, Item.EGG, 1)]),
            "money reached",
        ),
        ({"seeds": 2**30 - 1}, make_action(orders=[command(Trade.BUY_SEED, Item.WHEAT, 1)]), "seeds reached"),
        ({"shed": 2 * 10**6}, make_action(command(Op.PICKUP, Item.EGG, 10**6 + 1)), "a bag exceeded"),
        ({"shed": 10**5}, make_action(orders=[command(Trade.SELL, Item.EGG, 30_000)]), "price table"),
        (
            {"money": 10**9},
            make_action(orders=[command(Trade.BUY_PRODUCT, Item.WHEAT, 99_999)]),
            "price table",
        ),
    ],
)
def test_exceeding_a_capacity_freezes_only_that_game_and_reports_the_cause(field_values, action, cause):
    rules = make_small_rules(shedCapacity=10**8)
    state = step(rules, reset(rules, [0, 1]), make_action())
    state = state.replace(
        **{name: jnp.full_like(getattr(state, name), value) for name, value in field_values.items()}
    )
    faulted = step(rules, state, action)
    later = step(rules, faulted, action)
    assert done(rules, later).tolist() == [False, True]
    chex.assert_trees_all_equal(select_game(faulted, 1), select_game(later, 1))
    batch_first = jax.vmap(lambda game: game, -1)(later)
    for checked_state in (later, batch_first):
        with pytest.raises(VerdaxError, match=f"Game 1, step 1, player 1: .*{cause}"):
            check(checked_state)


def test_step_does_not_change_a_finished_game():
    rules = make_small_rules(episodeSteps=2, turnsPerDay=1)
    finished = step(rules, reset(rules, [0, 1]), make_action(command(Op.NORTH)))
    chex.assert_trees_all_equal(step(rules, finished, make_action(command(Op.BUILD_COOP), [HIRE])), finished)


def test_planned_shops_open_in_order_and_change_no_other_draw():
    rules = make_small_rules(turnsPerDay=1, weedSpawnChance=0.02)
    plan = [7, 7, NO_SHOP, 0, 1, 2, 3, NO_SHOP]
    planned, drawn = reset(rules, [3, 4], plan), reset(rules, [3, 4])
    assert to_observation(select_game(planned, 0), 0, Configuration()).town.unlocked_shops == []
    for _ in range(30):
        planned, drawn = (step(rules, state, make_action()) for state in (planned, drawn))
    for game in range(GAME_COUNT):
        expected = [drawn.shops[index, game] if shop == NO_SHOP else shop for index, shop in enumerate(plan)]
        assert planned.shops[:, game].tolist() == expected
    np.testing.assert_array_equal(planned.tiles, drawn.tiles)
    assert list(SHOPS)[7] == "YARN_STORE"
    assert (planned.surplus[Item.WOOL] < drawn.surplus[Item.WOOL]).all()


@pytest.mark.parametrize(
    ("shops", "message"),
    [
        ([1, 2, 3], r"shops has shape \(3,\)"),
        ([8] * 8, "shops .* not 8"),
        (["BAKERY"] * 8, "shops .* not 'BAKERY'"),
    ],
)
def test_invalid_shops_are_rejected(shops, message):
    with pytest.raises(VerdaxError, match=message):
        reset(make_small_rules(), [0, 1], shops)


def test_unread_report_is_not_computed():
    rules = make_small_rules()
    inputs = rules, reset(rules, [0, 1]), make_action()

    def count_order_row_updates(function):
        program = function.lower(*inputs).compile().as_text()
        return sum(
            " = s32[10,2,2]" in line and (" add(" in line or " select(" in line)
            for line in program.splitlines()
        )

    assert count_order_row_updates(step) == 0
    assert count_order_row_updates(step_with_report) > 0


def test_step_supports_vmap_over_rules():
    all_rules = [make_small_rules(farmHandCostMult=cost) for cost in (1, 7)]
    stacked_rules = jax.tree.map(lambda *leaves: jnp.stack(leaves), *all_rules)
    state, action = reset(all_rules[0], [0, 1]), make_action(orders=[HIRE, HIRE])
    after = jax.vmap(step, (0, None, None))(stacked_rules, state, action)
    assert after.money[:, 1, 1].tolist() == [2998, 2986]


def test_64_bit_mode_gives_the_same_state():
    action = make_action(command(Op.BUILD_COOP), [HIRE, command(Trade.BUY_PRODUCT, Item.WHEAT, 9)])

    def reset_and_step():
        rules = make_small_rules(turnsPerDay=1, weedSpawnChance=0.5)
        return jax.device_get(step(rules, jax.jit(reset)(rules, jnp.array([5, -5])), action))

    with jax.enable_x64():
        x64_state = reset_and_step()
    chex.assert_trees_all_equal(x64_state, reset_and_step(), strict=True)


def test_step_observation_and_masks_lower_for_cuda(monkeypatch):
    rules = make_rules(max_units=MAX_UNITS, schedule=StaticSchedule(static_iterations=2))
    inputs = rules, reset(rules, [0, 1]), make_action()
    monkeypatch.setattr(masks, "get_default_schedule", StaticSchedule)

    def compute_policy_arrays(observation):
        orders = masks.order_limits(observation)
        commands = execute(
            observation, MacroAction(observation.positions[1], observation.positions[0], orders)
        )
        return observation, masks.job_mask(observation), masks.raw_mask(observation), commands

    def step_and_observe(rules, state, action):
        state, report = step_with_report(rules, state, action)
        return state, report, jax.vmap(jax.vmap(compute_policy_arrays))(observe(rules, state))

    traced = jax.jit(step_and_observe).trace(*inputs)
    # One loop each for the units past `static_iterations`, the shed, the market and the end of the day.
    assert str(traced.jaxpr).count("while[") == 4
    program = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "stablehlo.scatter" in program
    assert "stablehlo.case" not in program
    assert "callback" not in program


def test_make_rules_under_jit_caches_no_tracers():
    configuration = {"startingMoney": 3001}
    jax.eval_shape(lambda: make_rules(configuration))
    assert Game(configuration).money == [3001, 3001]


def test_game_accepts_an_edited_state_only_with_32_bit_integers():
    game = Game({"seed": -1})
    game.state = game.state.replace(money=np.array([5000, 7000]) * 1.5)
    with pytest.raises(VerdaxError, match=r"state\.money must hold only 32-bit integers"):
        game.state = game.state.replace(money=np.array([0.5, 2**40]))
    assert game.money == [7500, 10500]


def test_observation_attributes_set_keys():
    observation = Game().observation(0)
    observation.step = 3
    assert observation["step"] == 3


def test_observations_share_no_mutable_objects():
    def iter_container_ids(value):
        if isinstance(value, dict | list):
            yield id(value)
            for child in value.values() if isinstance(value, dict) else value:
                yield from iter_container_ids(child)

    game = Game({"seed": 0})
    for _ in range(2):
        game.step([{"farmer": ["BUILD_COOP"], "market": [["HIRE"]]}] * 2)
    observations = [game.observation(player) for player in (0, 0, 1)]
    container_ids = list(iter_container_ids(observations))
    assert len(container_ids) == len(set(container_ids))


@pytest.mark.parametrize(
    ("configuration", "message"),
    [
        ({"boardsize": 8}, "boardsize"),
        ({"boardSize": 3}, "boardSize"),
        ({"turnsPerDay": 2.5}, "turnsPerDay"),
        ({"startingMoney": 2**30}, "startingMoney"),
        ({"episodeSteps": 10**6, "turnsPerDay": 1}, "days"),
        ({"weedSpawnChance": float("nan")}, "weedSpawnChance"),
        ({"marketParams": {"EGG": {"T": 0}}}, "EGG: T"),
        ({"marketParams": {"EGG": {"base": "high"}}}, "EGG.*base"),
        ({"marketParams": {"EGG": {"base": float("inf")}}}, "finite"),
        ({"episodeSteps": "30"}, "episodeSteps"),
        ({"marketParams": {"EGG": {"I0": 0.5}}}, "EGG: I0"),
        ({"seed": 1.5}, "seed"),
        ({"seed": 2**64}, "seed"),
    ],
)
def test_invalid_configuration_reports_its_key(configuration, message):
    with pytest.raises(VerdaxError, match=message):
        Game(configuration)


def test_invalid_action_shape_reports_its_field():
    with pytest.raises(VerdaxError, match=r"action\.units"):
        step(make_rules(), reset(make_rules(), [0, 1]), make_action())


@pytest.mark.parametrize(
    ("corrupt_pair", "cause"),
    [
        (lambda pair: pair.reverse(), "in that order"),
        (lambda pair: pair[1].update(hour=1), "'hour' of player 1"),
        (lambda pair: pair[1].pop("private"), "'private' is missing"),
        (lambda pair: pair[0].farms[1].tiles.pop(), "boardSize"),
        (lambda pair: pair[0].farms[0].update(money=0.5), "'farms'"),
        (lambda pair: pair[0].market.prices.update(EGG=1), "'market'"),
        (lambda pair: pair[0].market.inventory.update(EGG=10**8), "price table"),
        (lambda pair: pair[1].private.shed.update(EGG=101), "shed"),
    ],
)
def test_impossible_observations_are_rejected(corrupt_pair, cause):
    pair = [to_observation(reset(make_rules(), 0), player, Configuration()) for player in (0, 1)]
    corrupt_pair(pair)
    with pytest.raises(VerdaxError, match=cause):
        from_observations(pair, 0, Configuration())
