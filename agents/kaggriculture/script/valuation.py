"""The marginal value of one more crop or animal, by simulating the markets to the end of the season."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Int

from verdax.agents.kaggriculture.script.arithmetic import (
    FIXED_POINT_SCALE,
    divide_to_int,
    multiply_to_int,
    to_column,
    to_int,
)
from verdax.agents.kaggriculture.script.context import Context, PerKind
from verdax.agents.kaggriculture.script.forecast import MarketForecast, forecast_daily_demand
from verdax.agents.kaggriculture.script.yield_tables import (
    FIRST_YIELD_AGES,
    HORIZON,
    IS_ANIMAL,
    KIND_COUNT,
    compute_early_yields,
    compute_item_flows,
    compute_yields,
)
from verdax.envs.kaggriculture.catalog import PRODUCTS, SPECIES, Item, Kind
from verdax.envs.kaggriculture.observation import OPPONENT, OWN

PerDay = Int[Array, "day product batch"]


def _tabulate_yields(get_yields: Callable[[Kind, int], np.ndarray]) -> Int[np.ndarray, "day product"]:
    columns = [*(get_yields(kind, HORIZON) for kind in SPECIES), np.zeros(HORIZON)]
    return np.stack(columns, axis=1).astype(np.int32)


# Each probe simulates this many additional tiles of each kind. The two finite differences between the
# three probes define a linear model of marginal revenue.
_PROBE_TILES = np.array([[0] * KIND_COUNT, np.where(IS_ANIMAL, 1, 4), np.where(IS_ANIMAL, 4, 14)], np.int32)
_ITEM_FLOWS = np.stack([compute_item_flows(kind, HORIZON) for kind in SPECIES], axis=1)
_YIELDS = _tabulate_yields(compute_yields)
_EARLY_YIELDS = _tabulate_yields(compute_early_yields)


class TileValuation(NamedTuple):
    """The value of a tile that is stocked today, in fixed-point dollars."""

    revenue: PerKind  # net of its effect on later prices, for the farm and for its opponent
    revenue_decline: PerKind  # per further tile
    supply_value: PerKind  # the manure that it produces, minus the feed and fertilizer that it consumes


class _SimulationState(NamedTuple):
    """All fields are fixed-point."""

    surplus: Int[Array, "scenario probe product batch"]  # with high and with low demand
    revenue: Int[Array, "probe product batch"]
    supply_value: PerKind


def value_new_tiles(context: Context, forecast: MarketForecast, unplaced_stock: PerKind) -> TileValuation:
    """Value one more tile of each kind under `forecast`, after the already bought `unplaced_stock`."""
    final = _simulate_markets(context, forecast)
    base_revenue, small_revenue, large_revenue = final.revenue[:, :KIND_COUNT]
    _, small_count, large_count = to_column(_PROBE_TILES)
    first_slope = divide_to_int(small_revenue - base_revenue, small_count)
    second_slope = divide_to_int(large_revenue - small_revenue, large_count - small_count)
    decline = divide_to_int(2 * (first_slope - second_slope), large_count).clip(0)
    revenue = first_slope - ((decline * (2 * unplaced_stock + 1 - small_count)) >> 1)
    return TileValuation(revenue, decline, final.supply_value)


def _simulate_markets(context: Context, forecast: MarketForecast) -> _SimulationState:
    market, schedule = context.rules.market, context.rules.schedule
    materialize, days_left = schedule.materialize_result, context.days_left
    surplus_change, deviation, exposure = materialize(lambda: _forecast_baseline(context, forecast))
    probe_tiles = to_column(np.pad(_PROBE_TILES, ((0, 0), (0, 1))))
    scenario_signs = to_column([-1, 1])[:, None, None]
    max_surplus = FIXED_POINT_SCALE * to_column(market.floor_surplus)

    def simulate_day(day: Int[Array, ""], state: _SimulationState) -> _SimulationState:
        yields, early_yields, flows = (
            jnp.asarray(table)[day] for table in (_YIELDS, _EARLY_YIELDS, _ITEM_FLOWS)
        )
        probe_supply = (
            FIXED_POINT_SCALE
            * probe_tiles
            * (to_column(yields) + (day == days_left) * to_column(early_yields))
        )
        end_surplus = state.surplus + surplus_change[day] + probe_supply + scenario_signs * deviation[day]
        end_surplus = jnp.minimum(end_surplus, max_surplus)
        end_surplus, mean_surplus = materialize(
            lambda: (end_surplus, (state.surplus + end_surplus) // (2 * FIXED_POINT_SCALE))
        )
        high_demand_price, low_demand_price = materialize(
            lambda: market.get_price(to_column(PRODUCTS), mean_surplus)
        )
        price = ((day <= days_left) * (high_demand_price + low_demand_price)) >> 1

        feed_value = to_column(flows[:, Item.WHEAT] * IS_ANIMAL) * (day < days_left) * price[0, Item.WHEAT]
        fertilizer_flow = to_column(flows[:, Item.FERTILIZER])
        manure_value = fertilizer_flow * multiply_to_int(
            price[0, Item.FERTILIZER], context.heuristics.manure_value_factor
        )
        return _SimulationState(
            surplus=end_surplus,
            revenue=state.revenue + (exposure[day] + probe_supply) * price,
            supply_value=state.supply_value + FIXED_POINT_SCALE * (feed_value + manure_value),
        )

    shape = len(scenario_signs), len(probe_tiles), *context.observation.surplus.shape
    surplus = jnp.broadcast_to(FIXED_POINT_SCALE * context.observation.surplus, shape)
    initial = _SimulationState(
        surplus, jnp.zeros_like(surplus[0]), jnp.zeros_like(surplus[0, 0, :KIND_COUNT])
    )
    return schedule.loop_indices(jnp.minimum(days_left.max() + 1, HORIZON), HORIZON, simulate_day, initial)


def _forecast_baseline(context: Context, forecast: MarketForecast) -> tuple[PerDay, PerDay, PerDay]:
    """Forecast each day without new tiles, in fixed-point items.

    Returns the change of the surplus, its deviation in the two scenarios, and the exposure: the farm's sales
    minus the weighted sales of its opponent.
    """
    heuristics, day = context.heuristics, to_column(np.arange(HORIZON))[:, None]
    supply = forecast.sum_supply([range(offset, offset + 1) for offset in range(HORIZON)])
    supply = FIXED_POINT_SCALE * supply.at[0].set(forecast.ripe).at[0, :, OWN].add(context.product_stock)
    own_supply = supply[:, :, OWN]
    opponent_supply = multiply_to_int(supply[:, :, OPPONENT], heuristics.opponent_yield_fraction)
    known_demand, unopened_demand = forecast_daily_demand(context, forecast, day)

    # Both farms will stock more tiles than they have today.
    sowing_days = (to_int(heuristics.sowing_end_day) - context.observation.day).clip(0)
    demand_days = (known_demand + unopened_demand + FIXED_POINT_SCALE) * sowing_days
    future_supply = multiply_to_int(demand_days, heuristics.future_supply_fraction / 20)
    future_supply *= day > to_column([*FIRST_YIELD_AGES, 1])
    deviation = multiply_to_int(unopened_demand, heuristics.unopened_demand_deviation)
    deviation += multiply_to_int(known_demand, heuristics.demand_deviation)
    surplus_change = own_supply + opponent_supply + future_supply - known_demand - unopened_demand
    exposure = own_supply - multiply_to_int(opponent_supply, heuristics.buying_opponent_loss_weight)
    return surplus_change, deviation, exposure
