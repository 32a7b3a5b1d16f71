"""The integer program of a season: plantings, animals, land, hands, feed and shed capacity."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from verdax.agents.kaggriculture.planner.farm_summary import FarmSummary
from verdax.agents.kaggriculture.planner.labour import DELIVERY_TURNS, LabourSupply, compute_total_work
from verdax.agents.kaggriculture.planner.market import MarketModel, PerPeriod
from verdax.agents.kaggriculture.planner.solver import LinearProgram, Variables
from verdax.agents.kaggriculture.planner.yields import ITEM_RESOLUTION, YieldProfile, get_planting_profiles
from verdax.agents.kaggriculture.script.yield_tables import FIRST_YIELD_AGES, KIND_COUNT
from verdax.envs.kaggriculture.catalog import SPECIES_COSTS

_PERIOD_DAYS = 2  # whose sales are priced as one lot
# Breakpoints of the piecewise-linear revenue curves, in items relative to the expected sales.
_KNOTS = np.array([-2000, -150, -50, -16, -5, 0, 5, 16, 50, 150, 2000])
# The fraction of each product's revenue that can be spent on the same day. Animals are next to the shed.
_SAME_DAY_FRACTIONS = np.array([0, 0, 0, 0, 0.6, 0.9, 0.9, 0.9, 0.9])
_MAX_LOAN_FRACTION = 0.3  # of the farm's available cash
_LOAN_COST = 5  # dollars per borrowed dollar and day
_DETERRENCE_FRACTION = 0.3  # of a tile's profit, which the opponent forgoes if it sees that tile first
_GAP_LIMIT = 12_000  # dollars from the bound at which the search stops; it rarely gains after its first dive


class Investments(NamedTuple):
    """The integer decisions of a plan."""

    new_tiles: Int[np.ndarray, "day kind"]  # started on each day
    land: Int[np.ndarray, "day purchase"]  # 1 from the day on which that quadrant is bought


class SeasonModel:
    """A program that maximizes the final margin over the opponent, with prices around `expected_tiles`."""

    def __init__(
        self, farm: FarmSummary, market: MarketModel, expected_tiles: Float[np.ndarray, "day kind"]
    ) -> None:
        self._farm = farm
        self._program = LinearProgram()
        self._profiles = get_planting_profiles(farm.day_count)
        expected_sales = farm.project_profile(expected_tiles).flows
        prices, labour = market.compute_prices(expected_sales), LabourSupply.from_farm(farm)
        self._new_tiles = self._add_plantings(market, prices)
        self._land = self._add_land()
        turns_worked = self._add_labour(labour)
        self._add_cash_constraints(labour, turns_worked, prices)
        self._add_revenue(market, expected_sales)

    def solve_relaxed(self) -> Float[np.ndarray, "day kind"] | None:
        """Return the best tiles to start if tiles and land were continuous, or None without an optimum."""
        solution = self._program.solve_relaxed()
        return None if solution is None else solution[self._new_tiles].clip(0)

    def solve_integer(self, time_limit: float) -> Investments | None:
        """Return the best investments that CP-SAT finds in `time_limit` deterministic seconds, or None."""
        solution = self._program.solve_integer(time_limit, _GAP_LIMIT)
        if solution is None:
            return None
        counts = solution.round().astype(int)
        return Investments(counts[self._new_tiles], counts[self._land])

    def _sum_over_new_tiles(
        self, table: Float[np.ndarray, "start kind *rest"]
    ) -> tuple[np.ndarray, Variables]:
        """Return the constraint term that sums `table`, a value per tile, over the tiles started."""
        return np.moveaxis(table, (0, 1), (-2, -1)), self._new_tiles

    def _add_plantings(self, market: MarketModel, prices: PerPeriod) -> Variables:
        farm = self._farm
        can_still_yield = np.arange(farm.day_count)[::-1, None] >= FIRST_YIELD_AGES
        max_tiles = can_still_yield * (farm.tile_count + farm.tiles_per_quadrant * len(farm.land_costs))
        revenue = np.einsum("skdk,dk->sk", self._profiles.flows[..., :KIND_COUNT], prices[:, :KIND_COUNT])
        profit = revenue - SPECIES_COSTS
        objective = _DETERRENCE_FRACTION * market.opponent.uncommitted * profit.clip(0) - SPECIES_COSTS
        # CP-SAT rounds variables in index order, so a day's animals come first and seeds take the remainder.
        return self._program.add_variables(max_tiles[:, ::-1], objective[:, ::-1])[:, ::-1]

    def _add_land(self) -> Variables:
        farm, program = self._farm, self._program
        is_last_day = np.arange(farm.day_count)[:, None] == farm.day_count - 1
        land = program.add_variables(1, is_last_day * -farm.land_costs)
        stays_owned, bought_in_order = (land[:-1], land[1:]), (land[:, 1:], land[:, :-1])
        for lesser, greater in stays_owned, bought_in_order:
            program.add_constraints((1, lesser), (-1, greater), upper=np.zeros(lesser.shape))
        free_tiles = (farm.tile_count - farm.profile.tiles.sum(axis=1)).clip(0)
        used_tiles = self._sum_over_new_tiles(self._profiles.tiles.sum(axis=-1))
        program.add_constraints(used_tiles, (-farm.tiles_per_quadrant, land), upper=free_tiles)
        return land

    def _add_labour(self, labour: LabourSupply) -> Variables:
        """Add the turns worked in each tier. They cover the tasks, and deliveries of the shed's overflow."""
        farm, program = self._farm, self._program
        turns_worked = program.add_variables(labour.turns, -labour.wages)
        for turns_per_item in 0, DELIVERY_TURNS:  # the two linear pieces of `compute_total_work`
            new_work = self._profiles.work + turns_per_item * self._profiles.harvest_count
            existing_work = farm.profile.work + turns_per_item * farm.profile.harvest_count
            program.add_constraints(
                self._sum_over_new_tiles(new_work),
                (-1, turns_worked),
                upper=turns_per_item * farm.shed_capacity - existing_work,
            )
        return turns_worked

    def _add_cash_constraints(self, labour: LabourSupply, turns_worked: Variables, prices: PerPeriod) -> None:
        """Require that the cash and income up to each day cover the purchases, wages and feed."""
        farm, program = self._farm, self._program

        def accumulate_income(profile: YieldProfile) -> Float[np.ndarray, "*lead day"]:
            revenue = profile.flows * prices
            return revenue.sum(axis=-1).cumsum(axis=-1) - revenue.clip(0) @ (1 - _SAME_DAY_FRACTIONS)

        cash = farm.money + accumulate_income(farm.profile)
        # An expensive loan keeps the search out of dead ends, and keeps an insolvent farm feasible.
        existing_payroll = labour.compute_payroll(np.ceil(compute_total_work(farm, farm.profile)))
        deficit = np.ceil(existing_payroll).cumsum() - cash
        loan = program.add_variables(
            np.ceil(deficit.clip(0) + _MAX_LOAN_FRACTION * cash.clip(0)), -_LOAN_COST
        )
        payroll = program.add_variables(np.ceil((labour.wages * labour.turns).sum(axis=1)))
        program.add_constraints((labour.wages, turns_worked), (-1, payroll), upper=np.zeros(farm.day_count))
        cumulative = np.tri(farm.day_count)
        net_tile_costs = cumulative.T[:, None] * SPECIES_COSTS[:, None] - accumulate_income(self._profiles)
        program.add_constraints(
            self._sum_over_new_tiles(net_tile_costs),
            (cumulative, payroll),
            (farm.land_costs, self._land),
            (-1, loan),
            upper=cash,
        )

    def _add_revenue(self, market: MarketModel, expected_sales: PerPeriod) -> None:
        """Add the revenue, assuming that goods are sold when harvested and missing supplies are bought."""
        farm, program = self._farm, self._program
        first_days = np.unique(np.arange(farm.day_count - _PERIOD_DAYS, -_PERIOD_DAYS, -_PERIOD_DAYS).clip(0))
        new_flows = np.add.reduceat(self._profiles.flows, first_days, -2).cumsum(axis=-2)
        existing_flows = np.add.reduceat(farm.profile.flows, first_days, -2)
        expected_sales = np.add.reduceat(expected_sales, first_days, -2)
        slopes = market.merge_periods(first_days).compute_slopes(expected_sales, _KNOTS)

        # One variable per curve segment holds the deviation from the expected sales, in fractions of an item.
        is_adjustable = np.expand_dims(new_flows.any(axis=(0, 1)), -1)
        widths, is_below = ITEM_RESOLUTION * np.diff(_KNOTS) * is_adjustable, _KNOTS[1:] <= 0
        deviations = program.add_variables(
            widths * ~is_below, slopes / ITEM_RESOLUTION, lower=-widths * is_below
        )
        expected_new_sales = (ITEM_RESOLUTION * (expected_sales - existing_flows).cumsum(axis=0)).round()
        program.add_constraints(
            self._sum_over_new_tiles((ITEM_RESOLUTION * new_flows).round()),
            (-1, deviations),
            lower=expected_new_sales,
            upper=expected_new_sales,
        )
