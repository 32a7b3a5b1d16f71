"""Timing of the sales from the shed, by dynamic programming on the engine's price table."""

import itertools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Int

from verdax.agents.kaggriculture.script.arithmetic import (
    FIXED_POINT_SCALE,
    divide_to_int,
    multiply_to_int,
    sum_preceding_rows,
    to_column,
    to_int,
)
from verdax.agents.kaggriculture.script.context import Context, PerGame, PerProduct
from verdax.agents.kaggriculture.script.forecast import (
    CENTRE_DEMAND_COLUMN,
    MarketForecast,
    forecast_daily_demand,
)
from verdax.envs.kaggriculture.array_ops import max_rows, sum_rows
from verdax.envs.kaggriculture.bitfields import BitField
from verdax.envs.kaggriculture.catalog import PRODUCTS
from verdax.envs.kaggriculture.engine.rules import Rules
from verdax.envs.kaggriculture.observation import OPPONENT, OWN

PerLot = Int[Array, "lot product batch"]
PerInterval = Int[Array, "interval product batch"]

LOT_COUNT = 7  # a stock is divided into this many lots; the error is small, as it is solved on every turn
CAPACITY_PRICES = 0, 2, 5, 10, 20, 50, 2000  # candidate dollars per item of shed capacity tonight
_SALE_DAYS = 1, 2, 3, 5  # days ahead; their first turns, this turn and today's last are the sale times
_MEAN_SUPPLY_DAYS = 6  # over which the opponent's supply is averaged
_MAX_CHARGED_ITEMS = 512  # per product; the capacity cost of more could overflow
_LOT_INDEX = to_column(np.arange(LOT_COUNT + 1))[:, None]
# A sales schedule is one packed integer with its value above its lots, so ties go to earlier sales.
_LOTS_NOW, _LOTS_BY_TONIGHT, _VALUE = BitField(0, 3), BitField(3, 3), BitField(6, 26)


class SaleOpportunities(NamedTuple):
    """The market at each sale time, and in the intervals between them.

    The first time is now, and the second is the last before the night. All stock is sold by the last.
    """

    surplus: Int[Array, "time product batch"]  # if none of the stock has been sold
    # Fixed-point items that are sold during the interval, and whose price each earlier sale lowers: the
    # farm's own later harvests, minus the opponent's as far as its loss counts as a gain.
    exposure: PerInterval
    holding_cost: PerInterval  # fixed-point dollars for keeping an item through the interval


def optimize_sales(
    rules: Rules, stock: PerProduct, opportunities: SaleOpportunities, capacity: PerGame
) -> PerProduct:
    """Return how much of `stock` to sell now, to maximize its value over `opportunities`.

    Items kept tonight pay the lowest of `CAPACITY_PRICES` at which at most `capacity` items are kept.

    A sale raises the surplus permanently. So with R[t](c) for the revenue of c items at time t, selling
    from c to c' there earns R[t](c') - R[t](c), and the total revenue is the sum over t of
    R[t](c[t]) - R[t + 1](c[t]): one term for each time, with the only constraint that c never decreases.
    """
    materialize, market = rules.schedule.materialize_result, rules.market
    products, surplus = to_column(PRODUCTS), opportunities.surplus

    def count_items(lot_count: Array) -> Array:
        return lax.div(lot_count * stock + LOT_COUNT - 1, LOT_COUNT)

    sold = materialize(lambda: count_items(_LOT_INDEX))

    def look_up_prices() -> tuple[Array, Array]:
        revenue = market.sum_prices(products, surplus[:, None], jnp.int32(1), sold)
        interval_surplus = (surplus[:-1] + surplus[1:]) >> 1
        return revenue, market.get_price(products, interval_surplus[:, None] + sold)

    revenue, interval_prices = materialize(look_up_prices)
    direct_terms = (
        FIXED_POINT_SCALE * (revenue[:-1] - revenue[1:]) + opportunities.holding_cost[:, None] * sold
    )
    terms = materialize(
        lambda: direct_terms + opportunities.exposure[:, None] * (interval_prices - interval_prices[:, :1])
    )

    def step_backward(future_value: PerLot, term: PerLot) -> tuple[PerLot, None]:
        return _accumulate_max((term + future_value)[::-1])[::-1], None

    value_from_tomorrow, _ = lax.scan(step_backward, jnp.zeros_like(sold), terms[2:], reverse=True)

    best_now = materialize(lambda: _accumulate_max(_VALUE.pack(terms[0]) | _LOTS_NOW.pack(_LOT_INDEX)))
    schedules = materialize(
        lambda: best_now + _VALUE.pack(terms[1] + value_from_tomorrow) + _LOTS_BY_TONIGHT.pack(_LOT_INDEX)
    )
    capacity_prices = _VALUE.pack(FIXED_POINT_SCALE * to_column(CAPACITY_PRICES)[:, None])
    kept = jnp.minimum(stock - sold, _MAX_CHARGED_ITEMS)
    best_by_price = materialize(lambda: max_rows(schedules[:, None] - capacity_prices * kept[:, None]))

    kept_by_price = stock - count_items(_LOTS_BY_TONIGHT.get(best_by_price))
    fits = sum_rows(kept_by_price.swapaxes(0, 1)) <= capacity
    best = best_by_price[-1]
    for price_index in reversed(range(len(CAPACITY_PRICES) - 1)):
        best = jnp.where(fits[price_index], best_by_price[price_index], best)
    return count_items(_LOTS_NOW.get(best))


def _accumulate_max(values: PerLot) -> PerLot:
    return jnp.stack(list(itertools.accumulate(values, jnp.maximum)))


def plan_sales(
    context: Context, forecast: MarketForecast, stock: PerProduct, night_inflow: PerGame
) -> PerProduct:
    """Return how much of `stock` to sell on this turn, leaving shed capacity for `night_inflow` items."""
    rules, observation = context.rules, context.observation
    materialize, is_last_day = rules.schedule.materialize_result, context.days_left == 0

    def compute_limits() -> tuple[PerProduct, PerProduct, PerGame]:
        # Goods that would sell at the dump price are kept until the last day, or until the shed overflows.
        headroom = (to_column(rules.market.dump_surplus) - observation.surplus).clip(0)
        saleable = jnp.where(is_last_day, stock, jnp.minimum(stock, headroom))
        capacity = rules.shed_capacity - night_inflow - sum_rows(stock - saleable)
        # The opponent may be selling the same product, item for item.
        max_amount = jnp.where(is_last_day | (context.turns_left == 1), stock, headroom >> 1)
        return saleable, max_amount, capacity

    saleable, max_amount, capacity = materialize(compute_limits)
    usable_capacity = jnp.where(is_last_day, 0, capacity - to_int(context.heuristics.shed_capacity_margin))
    opportunities = _forecast_opportunities(context, forecast)
    amount = jnp.minimum(optimize_sales(rules, saleable, opportunities, usable_capacity), max_amount)
    unsaleable = stock - saleable
    dumped = (context.turns_left == 1) * jnp.clip(-capacity - sum_preceding_rows(unsaleable), 0, unsaleable)
    return materialize(lambda: jnp.where(observation.steps_left == 1, stock, amount + dumped))


def _forecast_opportunities(context: Context, forecast: MarketForecast) -> SaleOpportunities:
    heuristics, materialize = context.heuristics, context.rules.schedule.materialize_result
    day_ranges = [range(start, stop) for start, stop in itertools.pairwise(_SALE_DAYS)]
    # The last row is the total over `_MEAN_SUPPLY_DAYS`.
    supply = FIXED_POINT_SCALE * forecast.sum_supply([*day_ranges, range(1, 1 + _MEAN_SUPPLY_DAYS)])

    def forecast_intervals() -> tuple[PerInterval, PerInterval, PerInterval]:
        mean_opponent_supply = divide_to_int(supply[-1, :, OPPONENT], _MEAN_SUPPLY_DAYS)
        own_sales = jnp.stack([*_forecast_own_sales(context, forecast), *supply[:-1, :, OWN]])
        opponent_sales = jnp.stack(
            [*_forecast_opponent_sales(context, forecast, mean_opponent_supply), *supply[:-1, :, OPPONENT]]
        )
        demand = _forecast_interval_demand(context, forecast, day_ranges)
        holding_costs = _compute_holding_costs(context, day_ranges)

        is_in_season = to_column([-1, 0, *_SALE_DAYS[:-1]])[:, None] < context.days_left
        exposure = multiply_to_int(own_sales, heuristics.own_future_sales_weight)
        exposure -= multiply_to_int(opponent_sales, heuristics.selling_opponent_loss_weight)
        surplus_changes = is_in_season * (own_sales + opponent_sales - jnp.stack(demand))
        return surplus_changes, is_in_season * exposure, jnp.stack(holding_costs)

    surplus_changes, exposure, holding_cost = materialize(forecast_intervals)
    max_surplus = FIXED_POINT_SCALE * to_column(
        context.rules.market.floor_surplus
    )  # a sale at the floor adds no surplus

    def accumulate_surplus() -> Int[Array, "time product batch"]:
        surplus = [FIXED_POINT_SCALE * context.observation.surplus]
        for change in surplus_changes:
            surplus.append(jnp.minimum(surplus[-1] + change, max_surplus))
        return jnp.stack(surplus) // FIXED_POINT_SCALE

    return SaleOpportunities(materialize(accumulate_surplus), exposure, holding_cost)


def _forecast_own_sales(context: Context, forecast: MarketForecast) -> tuple[PerProduct, PerProduct]:
    """Return the fixed-point sales of items not yet in the shed: by tonight, and at the next day start."""
    incoming = FIXED_POINT_SCALE * (context.carried[: len(PRODUCTS)] + forecast.ripe[:, OWN])
    by_tonight = jnp.where(
        context.days_left == 0,
        incoming,
        multiply_to_int(incoming, context.heuristics.own_same_day_sale_fraction),
    )
    return by_tonight, incoming - by_tonight


def _forecast_opponent_sales(
    context: Context, forecast: MarketForecast, mean_supply: PerProduct
) -> tuple[PerProduct, PerProduct]:
    """Return the opponent's fixed-point sales: by tonight, and overnight.

    Its shed is hidden, so the daily `mean_supply` of its tiles serves as a proxy.
    """
    heuristics, mean_supply = context.heuristics, mean_supply.clip(0)
    full_day = multiply_to_int(mean_supply, heuristics.opponent_daytime_sales)
    full_day += multiply_to_int(
        FIXED_POINT_SCALE * forecast.ripe[:, OPPONENT], heuristics.opponent_same_day_sale_fraction
    )
    rest_of_day = divide_to_int((context.turns_left - 1) * full_day, context.rules.turns_per_day)
    day_start = multiply_to_int(
        (context.observation.hour == 0) * mean_supply, heuristics.opponent_day_start_sales
    )
    return rest_of_day + day_start, multiply_to_int(mean_supply, heuristics.opponent_overnight_sales)


def _forecast_interval_demand(
    context: Context, forecast: MarketForecast, day_ranges: list[range]
) -> list[PerProduct]:
    """Return the fixed-point demand until today's last turn, on that turn, and in each of `day_ranges`."""
    daytime = _sum_town_demand(context, forecast, context.turns_left - 1)
    daily = jnp.add(*forecast_daily_demand(context, forecast, 2))
    last_turn = _sum_town_demand(context, forecast, context.turns_left) - daytime
    return [daytime, last_turn, *(len(days) * daily for days in day_ranges)]


def _compute_holding_costs(context: Context, day_ranges: list[range]) -> list[PerProduct]:
    """Return the fixed-point cost of keeping an item until tonight, overnight, and over each `day_ranges`."""
    heuristics = context.heuristics

    def discount_prices(rate: Array) -> PerProduct:
        return multiply_to_int(FIXED_POINT_SCALE * context.prices, rate)

    overnight = multiply_to_int(FIXED_POINT_SCALE, heuristics.holding_cost)
    overnight += discount_prices(heuristics.overnight_discount_rate)
    overnight = jnp.where(
        context.is_low_on_cash, discount_prices(heuristics.low_cash_discount_rate), overnight
    ).clip(0)
    full_day = jnp.where(context.is_low_on_cash, overnight, discount_prices(heuristics.daytime_discount_rate))
    rest_of_day = divide_to_int((context.turns_left - 1) * full_day, context.rules.turns_per_day)
    return [rest_of_day, overnight, *(len(days) * overnight for days in day_ranges)]


def _sum_town_demand(context: Context, forecast: MarketForecast, turn_count: PerGame) -> PerProduct:
    """Return the fixed-point items that the town takes in the next `turn_count` turns."""
    observation = context.observation

    def count_purchases(interval: Int[Array, ""]) -> PerGame:
        return (observation.step + turn_count - 1) // interval - (observation.step - 1) // interval

    shop_purchases = count_purchases(context.rules.shop_buying_interval)
    centre_purchases = count_purchases(context.rules.centre_buying_interval)
    return FIXED_POINT_SCALE * (
        shop_purchases * forecast.shop_demand + centre_purchases * CENTRE_DEMAND_COLUMN
    )
