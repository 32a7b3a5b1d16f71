"""Assembly of the turn's market orders, in order of priority."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Int

from verdax.agents.kaggriculture.script.arithmetic import (
    multiply_to_int,
    sum_preceding_rows,
    to_column,
    to_int,
)
from verdax.agents.kaggriculture.script.buying import plan_purchases
from verdax.agents.kaggriculture.script.context import Context, PerProduct
from verdax.agents.kaggriculture.script.forecast import forecast_market
from verdax.agents.kaggriculture.script.hiring import Workload
from verdax.agents.kaggriculture.script.routes import Routes
from verdax.agents.kaggriculture.script.selling import plan_sales
from verdax.envs.kaggriculture.array_ops import sum_rows
from verdax.envs.kaggriculture.bitfields import command
from verdax.envs.kaggriculture.catalog import ANIMALS, CROPS, PRODUCTS, Item, Trade
from verdax.envs.kaggriculture.observation import OWN

Orders = Int[Array, "order batch"]  # 0 for no order


def plan_orders(context: Context, workload: Workload, routes: Routes) -> Int[Array, "slot batch"]:
    """Return the sales, the supplies for `routes`, the hires of `workload` and the investments, as orders."""
    rules, observation, heuristics = context.rules, context.observation, context.heuristics
    materialize, forecast = rules.schedule.materialize_result, forecast_market(context)
    spare_stock, shortfall = materialize(lambda: _compute_shed_balance(context, routes))
    sales = plan_sales(context, forecast, spare_stock, workload.night_inflow - sum_rows(routes.shed_change))
    revenue = materialize(
        lambda: rules.market.sum_prices(to_column(PRODUCTS), observation.surplus, jnp.int32(1), sales)
    )

    buys_fertilizer = (observation.hour < 2) & (
        context.prices[Item.FERTILIZER] < heuristics.max_fertilizer_price
    )
    feed, fertilizer = shortfall[Item.WHEAT], buys_fertilizer * shortfall[Item.FERTILIZER]
    cash = observation.money[OWN] + sum_rows(revenue) - workload.hire_cost - feed * context.prices[Item.WHEAT]
    purchases = plan_purchases(context, forecast, workload.tasks, cash)

    sale_orders = materialize(lambda: _sort_sales(context, sales, revenue))
    precedes_hires = _get_row_indices(sale_orders) < heuristics.sales_before_hires
    groups = [
        precedes_hires * sale_orders,
        _create_orders(
            Trade.BUY_PRODUCT, to_column([Item.WHEAT, Item.FERTILIZER]), jnp.stack([feed, fertilizer])
        ),
        _create_orders(Trade.HIRE, 0, (_get_row_indices(observation.bags) < workload.hire_count) * 1),
        ~precedes_hires * sale_orders,
        _create_orders(Trade.BUY_LAND, 0, purchases.buys_land[None] * 1),
        _create_orders(Trade.BUY_ANIMAL, to_column(ANIMALS), purchases.stock[len(CROPS) :]),
        _create_orders(Trade.BUY_SEED, to_column(CROPS), purchases.stock[: len(CROPS)]),
    ]
    orders = materialize(lambda: jnp.concatenate(groups))
    return _scatter_orders(orders, sum_preceding_rows(orders != 0), min(rules.max_orders, len(orders)))


def _compute_shed_balance(context: Context, routes: Routes) -> tuple[PerProduct, PerProduct]:
    """Return the shed's spare stock after this turn's jobs, and its shortfall for today's tasks."""
    change = routes.shed_change[: len(PRODUCTS)]
    shed = (context.observation.shed[: len(PRODUCTS)] + change).clip(0)
    adds_margin = (context.observation.hour < 2) & ~context.is_low_on_cash & (routes.required_feed > 0)
    feed = routes.required_feed + adds_margin * to_int(context.heuristics.morning_feed_margin).clip(0)
    required = (
        jnp.zeros_like(shed).at[Item.WHEAT].set(feed).at[Item.FERTILIZER].set(routes.required_fertilizer)
    )
    required = context.can_use_purchase * (required + change.clip(max=0)).clip(0)
    return (shed - required).clip(0), (required - shed).clip(0)


def _sort_sales(context: Context, sales: PerProduct, revenue: PerProduct) -> Orders:
    """Return SELL orders by descending weighted `revenue`, since an earlier slot precedes the opponent."""
    priority = multiply_to_int(revenue, context.heuristics.sale_priority).clip(0, 2**24)
    priority = priority * len(PRODUCTS) + to_column(PRODUCTS)  # the product breaks ties
    priority = jnp.where(sales > 0, priority, -1)
    orders = _create_orders(Trade.SELL, to_column(PRODUCTS), sales)
    return _scatter_orders(orders, sum_rows(priority[:, None] > priority), len(sales))


def _create_orders(trade: Trade, item: Any, amount: Int[Array, "order batch"]) -> Orders:
    return (amount > 0) * command(trade, item, amount)


def _scatter_orders(orders: Orders, slots: Int[Array, "order batch"], slot_count: int) -> Orders:
    return sum_rows((slots[:, None] == to_column(np.arange(slot_count))) * orders[:, None])


def _get_row_indices(rows: Array) -> Int[Array, "row 1"]:
    return to_column(jnp.arange(len(rows)))
