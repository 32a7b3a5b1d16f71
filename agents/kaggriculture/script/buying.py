"""Purchases of land, animals and seeds, from the build plan and the market valuation."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool

from verdax.agents.kaggriculture.script.arithmetic import (
    FIXED_POINT_SCALE,
    divide_to_int,
    multiply_to_int,
    to_column,
    to_int,
)
from verdax.agents.kaggriculture.script.context import Context, PerGame, PerKind
from verdax.agents.kaggriculture.script.forecast import MarketForecast
from verdax.agents.kaggriculture.script.tasks import IS_VACANT, TaskPlan
from verdax.agents.kaggriculture.script.valuation import value_new_tiles
from verdax.agents.kaggriculture.script.yield_tables import FIRST_YIELD_AGES, IS_ANIMAL, KIND_COUNT, LIFESPANS
from verdax.envs.common.schedule import gather_rows
from verdax.envs.kaggriculture.array_ops import make_row_mask, max_rows, sum_rows
from verdax.envs.kaggriculture.bitfields import KIND
from verdax.envs.kaggriculture.catalog import CROPS, QUADRANTS, SPECIES_COSTS, Item, Trade
from verdax.envs.kaggriculture.observation import ORDERS, OWN

_KIND_INDEX = to_column(np.arange(KIND_COUNT))
_TYPICAL_PURCHASE_COUNT = 8


class Purchases(NamedTuple):
    """This turn's investments."""

    buys_land: Bool[Array, " batch"]
    stock: PerKind  # seeds and animals


class _AllocationState(NamedTuple):
    counts: PerKind
    is_active: Bool[Array, ""]  # some game of the batch bought in the last iteration


def plan_purchases(context: Context, forecast: MarketForecast, tasks: TaskPlan, cash: PerGame) -> Purchases:
    """Spend up to `cash`, minus a reserve, on land and on stock for the free tiles of `tasks`."""
    observation = context.observation
    cash -= _compute_cash_reserve(context, forecast, tasks)
    land_price = observation.quotes[ORDERS.index((Trade.BUY_LAND, 0))]
    buys_land = _is_land_due(context, tasks) & (cash >= land_price + to_int(context.heuristics.land_reserve))
    cash -= buys_land * land_price
    free_tile_count = tasks.free_tile_count + buys_land * (len(context.own_tiles) // len(QUADRANTS))

    # The valuation is the most expensive part of a turn, and with enough cash it rarely changes by the hour.
    is_due = context.is_low_on_cash | buys_land | (observation.hour <= 2) | (observation.hour % 4 == 0)
    is_possible = (
        (free_tile_count > 0) & (cash >= SPECIES_COSTS.min()) & (context.days_left >= FIRST_YIELD_AGES.min())
    )
    buys_stock = is_due & is_possible & context.can_use_purchase

    def choose_stock(_: PerKind) -> PerKind:
        gain, decline = _estimate_daily_gains(context, forecast, tasks)
        return _allocate_tiles(context, gain, decline, cash, buys_stock * free_tile_count)

    stock = context.rules.schedule.run_if_needed(
        buys_stock.any(), choose_stock, jnp.zeros_like(tasks.unplaced_stock)
    )
    return Purchases(buys_land, stock)


def _compute_cash_reserve(context: Context, forecast: MarketForecast, tasks: TaskPlan) -> PerGame:
    """Compute the dollars reserved for tomorrow morning, which grow linearly during the day."""
    placed_animals = sum_rows(forecast.tile_counts[len(CROPS) :, :, OWN].swapaxes(0, 1))
    animal_count = sum_rows(placed_animals + tasks.unplaced_stock[len(CROPS) :])
    feed_cost = animal_count * multiply_to_int(
        context.prices[Item.WHEAT], context.heuristics.feed_reserve
    ).clip(0)
    fixed_reserve = to_int(context.heuristics.cash_reserve)
    return fixed_reserve + feed_cost * context.observation.hour // context.rules.turns_per_day


def _is_land_due(context: Context, tasks: TaskPlan) -> Bool[Array, " batch"]:
    heuristics, quadrant_count = context.heuristics, context.observation.quadrants[OWN]
    planned_day = gather_rows(context.plan.land, jnp.minimum(quadrant_count, len(context.plan.land)) - 1)
    return (
        (quadrant_count < len(QUADRANTS))
        & (context.observation.step >= planned_day * context.rules.turns_per_day)
        & (context.days_left >= heuristics.land_min_days_left)
        & (tasks.free_tile_count <= heuristics.land_max_free_tiles)
    )


def _estimate_daily_gains(
    context: Context, forecast: MarketForecast, tasks: TaskPlan
) -> tuple[PerKind, PerKind]:
    """Return the daily gain from a tile of each kind and its decline per further tile, both fixed-point."""
    heuristics, valuation = context.heuristics, value_new_tiles(context, forecast, tasks.unplaced_stock)
    low_cash_days = multiply_to_int(FIXED_POINT_SCALE, heuristics.low_cash_end_day)
    low_cash_days = (low_cash_days - FIXED_POINT_SCALE * context.observation.day).clip(0)
    interest = multiply_to_int(to_column(SPECIES_COSTS) * low_cash_days, heuristics.interest_rate)
    cost = FIXED_POINT_SCALE * to_column(SPECIES_COSTS) + interest
    day_count = jnp.minimum(to_column(LIFESPANS), context.days_left)
    profit = multiply_to_int(valuation.revenue, heuristics.revenue_factor) + valuation.supply_value - cost
    gain = divide_to_int(profit, day_count) - multiply_to_int(FIXED_POINT_SCALE, heuristics.daily_work_cost)

    remaining_kinds = jnp.where(IS_VACANT.get(tasks.packed) == 0, KIND.get(context.own_tiles), KIND_COUNT)
    owned_count = sum_rows(remaining_kinds[:, None] == _KIND_INDEX) + tasks.unplaced_stock
    target_count = multiply_to_int(FIXED_POINT_SCALE, context.plan.stock)
    plan_deficit = target_count - FIXED_POINT_SCALE * owned_count - FIXED_POINT_SCALE // 2
    plan_weight = multiply_to_int(low_cash_days, heuristics.early_plan_weight)
    plan_weight = (plan_weight + multiply_to_int(FIXED_POINT_SCALE, heuristics.plan_weight)).clip(0)
    plan_weight = multiply_to_int(plan_weight, heuristics.plan_weight_by_kind).clip(0)
    can_still_yield = to_column(FIRST_YIELD_AGES) <= context.days_left
    gain = can_still_yield * (gain + plan_deficit * plan_weight // FIXED_POINT_SCALE)
    return gain, divide_to_int(valuation.revenue_decline, day_count) + plan_weight


def _allocate_tiles(
    context: Context, gain: PerKind, decline: PerKind, cash: PerGame, tile_count: PerGame
) -> PerKind:
    """Greedily give each tile to the kind with the highest positive marginal gain, while `cash` lasts."""
    # An animal's cost includes its first feed.
    cost = to_column(SPECIES_COSTS) + to_column(IS_ANIMAL) * context.prices[Item.WHEAT]

    def buy_next(state: _AllocationState) -> _AllocationState:
        counts = state.counts
        marginal_gain = gain - counts * decline
        is_candidate = (marginal_gain > 0) & (cost <= cash - sum_rows(counts * cost))
        is_candidate &= sum_rows(counts) < tile_count
        is_candidate &= ~IS_ANIMAL[:, None] | (sum_rows(counts[len(CROPS) :]) < context.observation.room)
        # The key holds the kind in its low digit, so that a maximum selects it.
        best_key = max_rows(is_candidate * (jnp.minimum(marginal_gain, 2**26) * KIND_COUNT + _KIND_INDEX))
        is_bought = make_row_mask(KIND_COUNT, best_key % KIND_COUNT) & (best_key > 0)
        return _AllocationState(counts + is_bought, (best_key > 0).any())

    initial = _AllocationState(jnp.zeros_like(gain), jnp.bool(True))
    final = context.rules.schedule.loop_until_done(
        lambda state: state.is_active, _TYPICAL_PURCHASE_COUNT, buy_next, initial
    )
    return final.counts
