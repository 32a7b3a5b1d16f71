"""The season planner: its solvers, its market model, its games and its command."""

import itertools
import sys
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import numpy as np
import pytest

from verdax.agents.kaggriculture.baselines import starter_agent
from verdax.agents.kaggriculture.planner.agent import Planner, create_planner
from verdax.agents.kaggriculture.planner.market import MarketModel
from verdax.agents.kaggriculture.planner.replanning import count_off_plan_tiles, needs_plan
from verdax.agents.kaggriculture.planner.season import PlannedSeason, SolverBudget, plan_season
from verdax.agents.kaggriculture.planner.selling import plan_sales
from verdax.agents.kaggriculture.planner.solver import LinearProgram
from verdax.agents.kaggriculture.roster import load_agent
from verdax.agents.kaggriculture.script.files import load_parameters
from verdax.arena.export.exporter import export_agent
from verdax.arena.fixtures import fresh_fixtures
from verdax.arena.games import play
from verdax.arena.plans import SeasonPlan, plan_game
from verdax.envs.common.errors import VerdaxError
from verdax.envs.kaggriculture import Game, Item, make_rules, reset
from verdax.envs.kaggriculture.bitfields import KIND
from verdax.envs.kaggriculture.catalog import LAND_COSTS, SPECIES, Kind
from verdax.envs.kaggriculture.observation import Observation, observe_player

RULES = make_rules()


class Solve(NamedTuple):
    observation: Observation
    previous: PlannedSeason | None
    plan: PlannedSeason


class PlayedGame(NamedTuple):
    money: int
    solves: list[Solve]


@dataclass(frozen=True)
class RecordingPlanner(Planner):
    solves: list[Solve] = field(default_factory=list)

    def solve_plan(self, rules, observation, previous):
        plan = super().solve_plan(rules, observation, previous)
        self.solves.append(Solve(observation, previous, plan))
        return plan


def play_and_record_solves(fixtures):
    planner = RecordingPlanner(create_planner().follower)
    return play(planner, starter_agent, fixtures).money[:, 0], planner.solves


@pytest.fixture(scope="module")
def played_game():
    money, solves = play_and_record_solves(fresh_fixtures(1, seed=3))
    return PlayedGame(money[0], solves)


@pytest.fixture(scope="module")
def day_12_solve(played_game):
    return next(solve for solve in played_game.solves if solve.observation.day == 12)


@pytest.fixture(scope="module")
def initial_observation():
    return jax.device_get(jax.jit(observe_player)(RULES, reset(RULES, 0), np.int32(0)))


def remove_opponent_supply(market):
    return market._replace(opponent=market.opponent._replace(supply=0 * market.opponent.supply))


def get_price(product, surplus):
    return int(np.asarray(RULES.market.prices)[product, int(RULES.market.origin) + surplus])


def test_both_solvers_agree_with_brute_force():
    rng = np.random.default_rng(0)
    objective, weights, limits = rng.integers(1, 30, 5), rng.uniform(0.5, 6, (3, 5)), np.array([14.0, 17, 11])
    program = LinearProgram()
    variables = program.add_variables(np.array([3, 3, 0, 3, 3]), objective)
    program.add_constraints((weights, variables), upper=limits)
    candidates = np.array([values for values in itertools.product(range(4), repeat=5) if values[2] == 0])
    optimum = (candidates @ objective)[(candidates @ weights.T <= limits).all(axis=1)].max()
    assert program.solve_integer(1, 0) @ objective == optimum <= program.solve_relaxed() @ objective
    program.add_constraints((-1, variables[0]), upper=np.array(-4))
    assert program.solve_integer(1, 0) is None
    assert program.solve_relaxed() is None


def test_lot_revenue_matches_engine():
    game = Game({"seed": 0})
    game.step([{"market": [["BUY_PRODUCT", "FERTILIZER", 20]]}, {}])  # the town has no demand for it
    money_before = game.money[0]
    observation = jax.device_get(jax.jit(observe_player)(game.rules, game.state, np.int32(0)))
    game.step([{"market": [["SELL", "FERTILIZER", 20]]}, {}])
    sales = np.eye(9)[Item.FERTILIZER][None] * 20
    market = remove_opponent_supply(MarketModel.from_observation(game.rules, observation, np.ones(1)))
    assert (market.compute_prices(sales) * sales).sum() == pytest.approx(game.money[0] - money_before)


@pytest.mark.parametrize("shed_capacity", [100, 10])
def test_planned_sales_are_near_brute_force_optimum(initial_observation, shed_capacity):
    stock, demand, day_count = 40, 12, 3
    market = remove_opponent_supply(
        MarketModel.from_observation(RULES, initial_observation, np.ones(day_count))
    )
    market = market._replace(demand=np.full_like(market.demand, demand))
    flows = np.zeros((day_count, 9))
    flows[0, Item.MILK] = stock
    prices = {surplus: get_price(Item.MILK, surplus) for surplus in range(-50, 50)}

    def compute_revenue(lots):
        sale_days = np.repeat(range(day_count), lots)
        return sum(prices[index - demand * day - demand // 2] for index, day in enumerate(sale_days))

    candidates = [
        lots for lots in itertools.product(range(stock + 1), repeat=day_count) if sum(lots) == stock
    ]
    optimum = max(compute_revenue(lots) for lots in candidates if stock - lots[0] <= shed_capacity)
    lots = plan_sales(market, flows, shed_capacity, np.full(day_count, 1e6))[:, Item.MILK].round().astype(int)
    assert lots.sum() == stock
    assert stock - lots[0] <= shed_capacity
    assert compute_revenue([stock, 0, 0]) < 0.99 * optimum <= compute_revenue(lots)


def test_opponent_cows_lower_milk_price_and_raise_wheat_price(initial_observation):
    tiles = initial_observation.tiles.copy()
    tiles[1, :20] = Kind.COW
    without_cows, with_cows = (
        MarketModel.from_observation(RULES, observation, np.ones(20)).compute_prices(np.zeros((20, 9)))[-1]
        for observation in (initial_observation, initial_observation.replace(tiles=tiles))
    )
    assert with_cows[Item.MILK] < without_cows[Item.MILK]
    assert with_cows[Item.WHEAT] > without_cows[Item.WHEAT]


def test_money_and_tiles_are_close_to_plan(played_game):
    assert played_game.money > 120_000
    plan = next(solve.plan for solve in played_game.solves if solve.plan.shop_count == 8)
    assert plan.first_day == 24
    assert plan.forecast == pytest.approx(played_game.money, rel=0.15)
    off_plan_count = planned_count = 0
    for observation, previous, _ in played_game.solves[1:]:
        off_plan_count += count_off_plan_tiles(observation, previous)
        planned_count += previous.stock[observation.day - previous.first_day - 1].sum()
    assert off_plan_count < 0.15 * planned_count


def test_plans_respect_land_and_starting_money(played_game):
    for _, _, plan in played_game.solves:
        days = plan.first_day + np.arange(plan.day_count)
        quadrant_counts = 1 + (plan.land_days <= days[:, None]).sum(axis=1)
        assert (plan.stock[: plan.day_count].sum(axis=1) <= 25 * quadrant_counts).all()
    first_plan = played_game.solves[0].plan
    land_cost = np.dot(first_plan.land_days == 0, LAND_COSTS[1:])
    assert 2000 < first_plan.new_tiles[0] @ [species.cost for species in SPECIES.values()] + land_cost <= 3000


def test_each_new_shop_triggers_solve_and_padding_does_not(played_game):
    days = [int(solve.observation.day) for solve in played_game.solves]
    assert set(range(0, 25, 3)) <= set(days)
    assert len(days) == len(set(days)) < 30


def test_batch_shares_first_solve_without_changing_results(played_game):
    money, solves = play_and_record_solves([*fresh_fixtures(1, seed=4), *fresh_fixtures(1, seed=3)])
    assert money[1] == played_game.money != money[0]
    assert sum(solve.previous is None for solve in solves) == 1


def test_replanning_conditions(day_12_solve):
    observation, _, plan = day_12_solve
    tile_counts = np.bincount(KIND.get(observation.tiles[0]), minlength=16)[:8]
    plan = plan._replace(stock=np.tile(tile_counts, (30, 1)), net_worth=np.full(30, observation.money[0]))
    next_day = observation.replace(
        day=observation.day + 1, tiles=KIND.get(observation.tiles), shed=0 * observation.shed
    )
    plan_before_new_shop = plan._replace(shop_count=plan.shop_count - 1)
    assert not needs_plan(next_day, plan)
    assert needs_plan(next_day, plan_before_new_shop)
    assert needs_plan(next_day.replace(money=2 * next_day.money + 1000), plan)
    assert needs_plan(next_day.replace(tiles=np.full_like(next_day.tiles, Kind.WEED)), plan)
    assert not needs_plan(next_day.replace(hour=np.int32(5)), plan_before_new_shop)
    assert needs_plan(next_day.replace(hour=np.int32(5)), PlannedSeason.create_empty())


def test_solver_failure_keeps_previous_plan(played_game):
    observation, previous, _ = played_game.solves[1]
    assert plan_season(RULES, observation, previous, SolverBudget(0, 0)) is previous
    assert not plan_season(RULES, observation, None, SolverBudget(0, 0)).new_tiles.any()


def test_planning_works_from_any_step_and_farm(day_12_solve):
    observation, budget = day_12_solve.observation, SolverBudget(1, 1.0)
    no_money = observation.replace(
        money=0 * observation.money, hour=np.int32(23), steps_left=observation.steps_left - 23
    )
    last_turn = observation.replace(day=np.int32(29), hour=np.int32(22), steps_left=np.int32(1))
    assert plan_season(RULES, no_money, None, budget).new_tiles[1:].any()
    assert plan_season(RULES, last_turn, None, budget).day_count == 1
    assert plan_season(RULES, observation.replace(steps_left=np.int32(5000)), None, budget).day_count == 30
    with pytest.raises(VerdaxError, match="not over"):
        plan_season(RULES, observation.replace(steps_left=np.int32(0)))


def test_game_plan_renders_as_page():
    game = Game({"seed": 0})
    page = SeasonPlan.of(plan_game(game, 1)).page()
    assert "by the end of day 29" in page.text()
    assert page.render_html().count("<img") == 3
    with pytest.raises(VerdaxError, match="players are 0 and 1"):
        plan_game(game, 2)


def test_plan_command_prints_and_saves_plan(played_game, command_line, tmp_path):
    report = command_line("eval", "plan --seed 3 --day 12 --json --save plan.json")
    assert report["earned"] == played_game.money
    assert [day["day"] for day in report["days"]] == list(range(12, 30))
    saved = load_parameters(tmp_path / "plan.json").plan
    assert saved.stock[12:].tolist() == [list(day["stock"].values()) for day in report["days"]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--day 30", "days 0 to 29"),
        ("--player a", "needs recorded"),
        ("--game -1", "counts from 0"),
    ],
)
def test_plan_command_rejects_invalid_arguments(command_line, arguments, message):
    with pytest.raises(SystemExit, match=message):
        command_line("eval", f"plan {arguments}")


def test_export_rejects_planner(tmp_path):
    with pytest.raises(VerdaxError, match=r"runs outside JAX.*script:FILE"):
        export_agent(load_agent("planner"), tmp_path / "planner.tar.gz")


def test_missing_solver_is_reported_on_load(monkeypatch):
    monkeypatch.setitem(sys.modules, "ortools", None)
    with pytest.raises(VerdaxError, match="--extra planner"):
        load_agent("planner")
