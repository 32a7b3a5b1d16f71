"""Planning the rest of the season from one observation."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from verdax.agents.kaggriculture.planner.farm_summary import FarmSummary
from verdax.agents.kaggriculture.planner.labour import LabourSupply, compute_total_work
from verdax.agents.kaggriculture.planner.market import MarketModel, PerPeriod
from verdax.agents.kaggriculture.planner.model import Investments, SeasonModel
from verdax.agents.kaggriculture.planner.selling import plan_sales
from verdax.agents.kaggriculture.planner.solver import require_solvers
from verdax.agents.kaggriculture.script.parameters import NEVER
from verdax.agents.kaggriculture.script.yield_tables import HORIZON, KIND_COUNT
from verdax.envs.common.errors import VerdaxError
from verdax.envs.kaggriculture.catalog import PRODUCTS, QUADRANTS, SPECIES_COSTS
from verdax.envs.kaggriculture.engine.rules import Rules
from verdax.envs.kaggriculture.observation import Observation

_LAND_PURCHASE_COUNT = len(QUADRANTS) - 1


class SolverBudget(NamedTuple):
    """The limits of one planning call. They involve no wall-clock time, so a plan is reproducible."""

    relaxation_count: int  # solves of the relaxed model, each with prices from the previous one
    time_limit: float  # CP-SAT's deterministic seconds


INITIAL_BUDGET = SolverBudget(relaxation_count=8, time_limit=1.0)
REPLANNING_BUDGET = SolverBudget(relaxation_count=2, time_limit=0.25)


class PlannedSeason(NamedTuple):
    """A plan and its forecasts, in `HORIZON` rows from `first_day`. Rows past `day_count` repeat the last."""

    first_day: Int[Any, ""]
    day_count: Int[Any, ""]  # 0 if there is no plan yet
    shop_count: Int[Any, ""]  # open when the plan was made
    land_days: Int[Any, " purchase"]  # for each quadrant; -1 if it is owned, and past the end if never bought
    new_tiles: Int[Any, "day kind"]  # to start, beyond the seeds and animals that were already bought
    stock: Int[Any, "day kind"]  # tiles at day end
    max_hands: Int[Any, " day"]
    sales: Float[Any, "day product"]  # items; negative for purchases
    prices: Float[Any, "day product"]  # their mean, in dollars
    money: Float[Any, " day"]  # dollars at day end
    net_worth: Float[Any, " day"]  # the same if no goods were kept overnight

    @classmethod
    def create_empty(cls) -> "PlannedSeason":
        """Create the all-zero value that stands for no plan."""
        return cls(
            first_day=np.zeros((), np.int32),
            day_count=np.zeros((), np.int32),
            shop_count=np.zeros((), np.int32),
            land_days=np.zeros(_LAND_PURCHASE_COUNT, np.int32),
            new_tiles=np.zeros((HORIZON, KIND_COUNT), np.int32),
            stock=np.zeros((HORIZON, KIND_COUNT), np.int32),
            max_hands=np.zeros(HORIZON, np.int32),
            sales=np.zeros((HORIZON, len(PRODUCTS)), np.float32),
            prices=np.zeros((HORIZON, len(PRODUCTS)), np.float32),
            money=np.zeros(HORIZON, np.float32),
            net_worth=np.zeros(HORIZON, np.float32),
        )

    @property
    def forecast(self) -> float:
        """The money at the end of the plan, in dollars."""
        return float(self.money[-1])


def plan_season(
    rules: Rules,
    observation: Observation,
    previous: PlannedSeason | None = None,
    budget: SolverBudget | None = None,
) -> PlannedSeason:
    """Plan the rest of the season from the unbatched `observation`, starting from the `previous` plan.

    If the solver finds no solution within `budget`, the result is `previous`, or without one, a plan that
    builds nothing.
    """
    require_solvers()
    rules, observation = jax.tree.map(np.asarray, (rules, observation))
    if observation.day.ndim:
        raise VerdaxError(
            f"observation must be one player's, of one game, but has the batch shape {observation.day.shape}"
        )
    if observation.steps_left <= 0:
        raise VerdaxError(f"A plan needs a game that is not over, but steps_left is {observation.steps_left}")
    if previous and previous.first_day > observation.day:
        raise VerdaxError(
            f"previous.first_day ({previous.first_day}) must not be after observation.day ({observation.day})"
        )
    if budget is None:
        budget = REPLANNING_BUDGET if previous else INITIAL_BUDGET
    farm = FarmSummary.from_observation(rules, observation)
    market = MarketModel.from_observation(rules, observation, farm.day_fractions)

    expected_tiles = np.zeros((farm.day_count, KIND_COUNT))
    if previous:
        remaining_tiles = previous.new_tiles[observation.day - previous.first_day :][: farm.day_count]
        expected_tiles[: len(remaining_tiles)] = remaining_tiles
    for _ in range(budget.relaxation_count):
        if (relaxed_tiles := SeasonModel(farm, market, expected_tiles).solve_relaxed()) is not None:
            expected_tiles = relaxed_tiles
    investments = SeasonModel(farm, market, expected_tiles).solve_integer(budget.time_limit)
    if investments is None:
        if previous:
            return previous
        investments = Investments(
            new_tiles=np.zeros((farm.day_count, KIND_COUNT), int),
            land=np.zeros((farm.day_count, len(farm.land_costs)), int),
        )
    return _complete_plan(observation, farm, market, investments)


def count_open_shops(observation: Observation) -> int:
    """Count the open shops in the unbatched `observation`."""
    return int((observation.shops >= 0).sum())


def _complete_plan(
    observation: Observation, farm: FarmSummary, market: MarketModel, investments: Investments
) -> PlannedSeason:
    """Derive the hands, sales and money that follow from `investments`."""
    profile, labour = farm.project_profile(investments.new_tiles), LabourSupply.from_farm(farm)
    work = compute_total_work(farm, profile)
    daily_costs = investments.new_tiles @ SPECIES_COSTS + labour.compute_payroll(work)
    total_costs = daily_costs.cumsum() + investments.land @ farm.land_costs

    def forecast_money(sales: PerPeriod) -> Float[np.ndarray, " day"]:
        return farm.money - total_costs + (sales * market.compute_prices(sales)).sum(axis=1).cumsum()

    net_worth = forecast_money(profile.flows)
    sales = plan_sales(market, profile.flows, farm.shed_capacity, net_worth)
    land_days = int(observation.day) + np.where(investments.land[-1], investments.land.argmax(axis=0), NEVER)
    rows = np.arange(HORIZON).clip(max=farm.day_count - 1)
    plan = PlannedSeason(
        first_day=observation.day,
        day_count=farm.day_count,
        shop_count=count_open_shops(observation),
        land_days=np.pad(land_days, (_LAND_PURCHASE_COUNT - len(land_days), 0), constant_values=-1),
        new_tiles=investments.new_tiles[rows],
        stock=profile.tiles[rows],
        max_hands=labour.compute_max_hands(work)[rows],
        sales=sales[rows],
        prices=market.compute_prices(sales)[rows],
        money=forecast_money(sales)[rows],
        net_worth=net_worth[rows],
    )
    return jax.tree.map(
        lambda value, empty: np.asarray(value, empty.dtype), plan, PlannedSeason.create_empty()
    )
