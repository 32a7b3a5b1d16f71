"""The script agent: its games, its yield tables, its sales optimizer, and its tuning."""

import itertools
import json
from dataclasses import fields, replace
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from verdax.agents.kaggriculture.baselines import pass_agent, starter_agent
from verdax.agents.kaggriculture.roster import load_agent
from verdax.agents.kaggriculture.script.arithmetic import FIXED_POINT_SCALE, divide_to_int
from verdax.agents.kaggriculture.script.context import BatchLastObservation
from verdax.agents.kaggriculture.script.farmer import create_team_agent
from verdax.agents.kaggriculture.script.files import load_parameters, load_shipped_parameters
from verdax.agents.kaggriculture.script.parameters import NEVER
from verdax.agents.kaggriculture.script.selling import (
    CAPACITY_PRICES,
    LOT_COUNT,
    SaleOpportunities,
    optimize_sales,
)
from verdax.agents.kaggriculture.script.template import extract_plan
from verdax.agents.kaggriculture.script.yield_tables import LIFESPANS, compute_item_flows
from verdax.arena.cli.tuning_settings import TuningSettings
from verdax.arena.experiments import tuning
from verdax.arena.fixtures import fresh_fixtures, recorded_fixtures
from verdax.arena.games import RecordedPlayer, play
from verdax.envs.common.trees import index_tree
from verdax.envs.kaggriculture import Game, Item, Kind, Op, load_games, make_rules, reset
from verdax.envs.kaggriculture.bitfields import KIND, YIELD
from verdax.envs.kaggriculture.catalog import PRODUCTS, SPECIES
from verdax.envs.kaggriculture.engine import tiles
from verdax.envs.kaggriculture.observation import observe

FIXTURES = fresh_fixtures(8, seed=900_000)


def play_script(opponent, fixtures=FIXTURES, members=None):
    """Play the script as a team of two, so that all these games share one compiled program."""
    return play(create_team_agent(members or [load_shipped_parameters()] * 2), opponent, fixtures)


@pytest.fixture(scope="module")
def results_against_starter():
    return play_script(starter_agent)


def test_script_earns_money_with_little_waste(results_against_starter):
    totals = jax.tree.map(lambda counter: counter[:, 0].sum(), results_against_starter.counters)
    assert results_against_starter.money[:, 0].mean() > 150_000
    assert totals.wasted < 0.005 * totals.commands
    assert totals.dumped < 0.02 * totals.sold
    assert totals.destroyed < 0.02 * totals.sold


def test_game_is_independent_of_its_batch(results_against_starter):
    results = play_script(starter_agent, [*fresh_fixtures(6, seed=5), *FIXTURES[:2]])
    assert results.money[-2:].tolist() == results_against_starter.money[:2].tolist()


def test_each_team_member_follows_its_own_plan(results_against_starter):
    shipped = load_shipped_parameters()
    without_hands = shipped._replace(plan=shipped.plan._replace(hands=0 * shipped.plan.hands))
    results = play_script(starter_agent, members=[shipped, without_hands])
    assert results.money[::2].tolist() == results_against_starter.money[::2].tolist()
    assert not results.counters.hand_turns[1::2, 0].any()


def count_carrots_on_day_15(configuration):
    """Return the mean number of carrot tiles per game."""
    counts = []

    def on_step(step, state, record):
        if step == 15 * 24:
            counts.append(int((KIND.get(state.tiles) == Kind.CARROT).sum()))

    callback = SimpleNamespace(on_step=on_step, on_block_end=lambda results: None)
    fixtures = fresh_fixtures(8, configuration=configuration)
    play(
        create_team_agent([load_shipped_parameters()] * 2),
        pass_agent,
        fixtures,
        lambda rules, games: callback,
    )
    return counts[0] / len(fixtures)


def test_high_price_overrides_build_plan():
    expensive_carrots = {"marketParams": {"CARROT": {"base": 350}}}
    assert count_carrots_on_day_15(expensive_carrots) > count_carrots_on_day_15({}) + 15


def test_batch_last_observation_matches_observation():
    rules = make_rules()
    observations = index_tree(jax.device_get(jax.jit(observe)(rules, reset(rules, range(3)))), np.s_[:, 0])
    observations = observations.replace(day=np.arange(3), hour=np.arange(3) + 4)
    batch_last = BatchLastObservation.from_observation(observations, lambda array: np.moveaxis(array, 0, -1))
    assert batch_last._fields == tuple(field.name for field in fields(observations))
    for name in "prices", "step", "turns_left":
        np.testing.assert_array_equal(getattr(batch_last, name), getattr(observations, name).T)


@pytest.fixture(scope="module")
def idle_farm_recordings(tmp_path_factory):
    """Player b hires two hands a day, sows a carrot on day 0, buys land at noon on day 2, and then idles."""
    orders = {0: [["BUY_SEED", "CARROT", 1], ["BUY_ANIMAL", "COW", 1]], 60: [["BUY_LAND"]]}
    orders |= {step: [["HIRE"]] * 2 for step in range(2, 719, 24)}
    farmer_jobs = {1: ["PLANT", "CARROT"], 2: ["WATER"]}
    actions = [
        [{}, {"market": orders.get(step, []), "farmer": farmer_jobs.get(step, ["PASS"])}]
        for step in range(719)
    ]
    game = Game(configuration={"seed": 3})
    for action in actions:
        game.step(action)
    rewards = [farm["money"] for farm in game.observation(0)["farms"]]
    path = tmp_path_factory.mktemp("tapes") / "tape.json"
    tape = {"episode_id": 1, "seed": 3, "configuration": {}, "players": ["a", "b"]}
    path.write_text(json.dumps(tape | {"rewards": rewards, "actions": actions}))
    return load_games([path])


def test_script_takes_over_recorded_farm(idle_farm_recordings):
    results = play_script(RecordedPlayer.GHOST, recorded_fixtures(idle_farm_recordings, "b", from_day=12))
    assert results.money[0, 0] > 10 * idle_farm_recordings[0].rewards[1]


def test_template_matches_recorded_farm(idle_farm_recordings, command_line):
    command_line("train", f"template {idle_farm_recordings[0].name} --player b --out plan.json")
    plan = load_parameters("plan.json").plan
    assert plan.land.tolist() == [2.5, NEVER, NEVER]
    assert plan.hands.tolist() == [2] * 30
    assert plan.stock[:, Kind.CARROT].tolist() == [1, 1, 1] + [0] * 27  # it dies on its second dry night
    assert plan.stock.sum() == 3
    assert not extract_plan(idle_farm_recordings).hands.any()  # player a, which only passes, won


@jax.jit
def apply_allowed_op(tile, op, item):
    return jnp.where(tiles.allows_op(tile, op, item), tiles.apply_op(tile, op, item), tile)


@pytest.mark.parametrize("kind", SPECIES)
def test_yield_tables_match_engine_with_full_care(kind):
    flows, is_animal = compute_item_flows(kind, 20), kind >= Kind.GOOSE
    item = kind + (Item.GOOSE - Kind.GOOSE) * is_animal
    tile = apply_allowed_op(
        int(SPECIES[kind].pen or Kind.EMPTY), int(Op.PLACE if is_animal else Op.PLANT), item
    )
    harvests = []
    for age, flow in enumerate(flows):
        if flow[Item.FERTILIZER] < 0:
            tile = apply_allowed_op(tile, int(Op.FERTILIZE), 0)
        for op in Op.WATER, Op.FEED, Op.CARE:
            tile = apply_allowed_op(tile, int(op), 0)
        is_harvest_day = SPECIES[kind].interval or age == LIFESPANS[kind]
        harvested = apply_allowed_op(tile, int(Op.HARVEST if is_harvest_day else Op.PASS), 0)
        harvests.append(int(YIELD.get(tile) - YIELD.get(harvested)))
        tile = jax.jit(tiles.apply_night)(harvested)
    assert harvests == flows[:, kind].tolist()


@pytest.mark.parametrize("divisor", [1, 41, 47, 82])
def test_float_division_matches_integer_division(divisor):
    amounts = np.arange(-50_000, 50_000)
    np.testing.assert_array_equal(jax.jit(divide_to_int)(amounts, divisor), np.trunc(amounts / divisor))


def enumerate_schedules(get_price, stock, surplus, exposure, holding_cost, capacity_price):
    """Yield each way to sell `stock` over the sale times, as (value, sold by tonight, sold now)."""
    for cumulative_sales in itertools.combinations_with_replacement(range(stock + 1), len(surplus) - 1):
        value = 0
        for time, (start, stop) in enumerate(itertools.pairwise((0, *cumulative_sales, stock))):
            value += FIXED_POINT_SCALE * sum(get_price(surplus[time] + index) for index in range(start, stop))
        for interval, sold in enumerate(cumulative_sales):
            value += exposure[interval] * get_price((surplus[interval] + surplus[interval + 1]) // 2 + sold)
            value -= (holding_cost[interval] + FIXED_POINT_SCALE * capacity_price * (interval == 1)) * (
                stock - sold
            )
        yield value, cumulative_sales[1], cumulative_sales[0]


def test_sales_optimizer_agrees_with_brute_force():
    rules, rng, game_count = make_rules(), np.random.default_rng(0), 12
    shape = len(PRODUCTS), game_count
    stock = rng.integers(0, LOT_COUNT + 1, shape) * (rng.random(shape) < 0.5)
    capacity = rng.integers(0, 16, game_count)
    opportunities = SaleOpportunities(
        surplus=rng.integers(-40, 50, shape) + rng.integers(-8, 5, (4, *shape)).cumsum(axis=0),
        exposure=rng.integers(-40, 40, (3, *shape)),
        holding_cost=rng.integers(0, 20, (3, *shape)),
    )
    amounts = np.asarray(jax.jit(optimize_sales)(rules, stock, opportunities, capacity))
    prices, origin = np.asarray(rules.market.prices).tolist(), int(rules.market.origin)

    def find_best_schedule(product, game, capacity_price):
        def get_price(surplus):
            return prices[product][origin + surplus]

        inputs = [field[:, product, game].tolist() for field in opportunities]
        return max(enumerate_schedules(get_price, stock[product, game], *inputs, capacity_price))

    used_capacity_prices = set()
    for game in range(game_count):
        for capacity_price in CAPACITY_PRICES:
            best = [find_best_schedule(product, game, capacity_price) for product in PRODUCTS]
            _, sold_by_tonight, sold_now = zip(*best, strict=True)
            if stock[:, game].sum() - sum(sold_by_tonight) <= capacity[game]:
                break
        used_capacity_prices.add(capacity_price)
        assert amounts[:, game].tolist() == list(sold_now)
    assert len(used_capacity_prices) > 2
    assert ((amounts > 0) & (amounts < stock)).any()


def test_tuning_plays_and_stores_configuration(command_line, monkeypatch):
    episode_steps = []

    def record_configuration(team, opponent, fixtures):
        episode_steps.append({fixture.configuration.episode_steps for fixture in fixtures})
        return SimpleNamespace(money=np.arange(2 * len(fixtures)).reshape(-1, 2) ** 2)

    monkeypatch.setattr(tuning, "play", record_configuration)
    command_line("train", 'script --out run --generations 1 --games 1 --configuration {"episodeSteps":50}')
    command_line("train", "script --out run --generations 2")
    assert episode_steps == [{50}, {50}]
    with pytest.raises(SystemExit, match="episodeSteps is 50 there, not 60"):
        command_line("train", 'script --out run --configuration {"episodeSteps":60}')


def test_tuning_improves_objective_and_resumes_exactly(command_line, tmp_path, monkeypatch):
    def reward_turn_cost(team, opponent, fixtures):
        turn_costs = np.resize([member.heuristics.turn_cost for member in team], len(fixtures))
        return SimpleNamespace(money=np.stack([1000 * turn_costs, 0 * turn_costs], axis=1))

    monkeypatch.setattr(tuning, "create_team_agent", list)
    monkeypatch.setattr(tuning, "play", reward_turn_cost)
    settings, calls = TuningSettings(generations=4, games=2), itertools.count()
    assert command_line("train", "script --out uninterrupted --generations 4 --games 2 --json")["step"] == 4
    assert tuning.tune_script(replace(settings, generations=1), tmp_path / "resumed") == 1
    assert tuning.tune_script(settings, tmp_path / "resumed", stop=lambda: next(calls) == 1) == 2
    assert tuning.tune_script(settings, tmp_path / "resumed") == 4
    for name in ("script.json", "metrics.jsonl"):
        assert (tmp_path / "uninterrupted" / name).read_text() == (tmp_path / "resumed" / name).read_text()
    [tuned] = load_agent(str(tmp_path / "uninterrupted")).args
    assert tuned.heuristics.turn_cost > load_shipped_parameters().heuristics.turn_cost + 2
