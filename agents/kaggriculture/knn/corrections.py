"""The hybrid's local corrections to a tape's turn, from a forecast of the money and the shed."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Int

from verdax.agents.kaggriculture.knn.forecast import Forecast
from verdax.agents.kaggriculture.knn.trading import (
    IS_SUPPLY,
    OrderAmounts,
    Orders,
    adjust_orders,
    sum_order_amounts,
)
from verdax.agents.kaggriculture.knn.unit_control import PerUnit, UnitPlan
from verdax.agents.kaggriculture.script.arithmetic import FIXED_POINT_SCALE
from verdax.agents.kaggriculture.script.selling import SaleOpportunities, optimize_sales
from verdax.envs.kaggriculture.bitfields import AMOUNT, ITEM, OP, command
from verdax.envs.kaggriculture.catalog import PRODUCTS, Item, Op, Trade
from verdax.envs.kaggriculture.engine import board
from verdax.envs.kaggriculture.engine.rules import Rules
from verdax.envs.kaggriculture.macro import MacroAction
from verdax.envs.kaggriculture.observation import ORDERS, OWN, Observation

PerProduct = Int[Array, " product"]

# Wheat is both bought and sold, so its trades keep the tape's turns and slots.
_IS_FEED = np.array(PRODUCTS) == Item.WHEAT
_BUY_FEED_INDEX = ORDERS.index((Trade.BUY_PRODUCT, Item.WHEAT))


def correct_action(rules: Rules, observation: Observation, forecast: Forecast) -> MacroAction:
    """Return the first turn of `forecast`, with its trades retimed and its idle units sent to the shed."""
    materialize, planned_orders = rules.schedule.materialize_result, forecast.orders[0]
    changes = materialize(
        lambda: _choose_trade_amounts(rules, observation, forecast) - sum_order_amounts(planned_orders)
    )
    orders = materialize(lambda: adjust_orders(rules.schedule, planned_orders, changes))
    targets, jobs = _add_deliveries(observation, forecast)
    return MacroAction(targets, jobs, _sort_sales_first(rules, observation, orders))


def _choose_trade_amounts(rules: Rules, observation: Observation, forecast: Forecast) -> OrderAmounts:
    planned = sum_order_amounts(forecast.orders[0])
    is_day_end = observation.hour + 1 == observation.turns_per_day
    sold, shed = jnp.cumsum(forecast.sales, axis=0), forecast.shed[:, : len(PRODUCTS)]
    # At the day end, the shed after the turn also holds the contents of the bags, which cannot be sold now.
    saleable = jnp.where(
        is_day_end, jnp.maximum(sold[0], observation.shed[: len(PRODUCTS)]), sold[0] + shed[0]
    )
    unreserved = jnp.minimum((sold + shed).min(axis=0), saleable)  # no unit will pick these up
    stock = rules.schedule.materialize_result(lambda: jnp.minimum(unreserved, sold[-1]) * ~_IS_FEED)
    sales = jnp.where(_IS_FEED, sold[0], _retime_sales(rules, forecast, stock, sold))

    # Raise money for an upcoming purchase: postpone no sales, and buy no feed that would stay unused.
    has_shortage = forecast.unfilled.any()
    needs_revenue = (forecast.money.min() < (stock * observation.prices).sum()) | (
        observation.steps_left == 1
    )
    sales = jnp.maximum(sales, jnp.where(has_shortage, stock, needs_revenue * sold[0]))
    unused_feed = has_shortage * shed[:, Item.WHEAT].min()

    # Free shed capacity for what this turn would destroy, selling feed last.
    spare = (unreserved - sales).clip(0)
    sales += jnp.clip(forecast.destroyed[0] - (spare.sum() - jnp.cumsum(spare)), 0, spare)
    return planned.at[: len(PRODUCTS)].set(sales).at[_BUY_FEED_INDEX].add(-unused_feed)


def _retime_sales(
    rules: Rules, forecast: Forecast, stock: PerProduct, sold: Int[Array, "turn product"]
) -> PerProduct:
    """Return the part of `stock`, which the tape would sell within the window, that is best sold now."""
    stock_sold = jnp.minimum(sold, stock)  # cumulative, like `sold`
    free_capacity = rules.shed_capacity - forecast.shed[0].sum() - forecast.destroyed[0] - forecast.dropped[1]

    def build_opportunities() -> SaleOpportunities:
        stock_sales, opponent_sales = jnp.diff(stock_sold, axis=0, prepend=0), forecast.opponent_sales
        surplus = forecast.surplus - (stock_sold - stock_sales) + (opponent_sales >> 1)
        exposure = FIXED_POINT_SCALE * (forecast.sales - stock_sales)[:-1]
        exposure -= FIXED_POINT_SCALE // 2 * (opponent_sales[:-1] + opponent_sales[1:])
        # `optimize_sales` limits what is kept after its second sale time, so this turn is its first two.
        exposure = jnp.pad(exposure, ((1, 0), (0, 0)))
        return SaleOpportunities(jnp.concatenate([surplus[:1], surplus]), exposure, jnp.zeros_like(exposure))

    opportunities = rules.schedule.materialize_result(build_opportunities)
    capacity = free_capacity + (stock - stock_sold[0]).sum()
    batch_of_one = jax.tree.map(lambda array: array[..., None], (stock, opportunities, capacity))
    return optimize_sales(rules, *batch_of_one)[:, 0]


def _sort_sales_first(rules: Rules, observation: Observation, orders: Orders) -> Orders:
    """Sort the sales to the front, by what each would lose if the opponent sold as much before it."""
    item, amount, slot = ITEM.get(orders), AMOUNT.get(orders), np.arange(len(orders))
    loss = amount * (
        observation.prices[item] - rules.market.get_price(item, observation.surplus[item] + amount)
    )
    is_movable = (OP.get(orders) == Trade.SELL) & (item != Item.WHEAT)
    priority = rules.schedule.materialize_result(lambda: jnp.where(is_movable, loss.clip(0), -1))
    follows = (priority[:, None] < priority) | ((priority[:, None] == priority) & (slot[:, None] > slot))
    sorted_slot = follows.sum(axis=1)
    return ((sorted_slot == slot[:, None]) * orders).sum(axis=1)


def _add_deliveries(observation: Observation, forecast: Forecast) -> tuple[PerUnit, PerUnit]:
    """Return targets and jobs in which finished units deliver their goods, for sale before the night."""
    plan = UnitPlan(*(field[0] for field in forecast.unit_plans))
    size, unit_count, turns_left = observation.board_size, len(plan.jobs), observation.turns_left
    positions = observation.positions[OWN, :unit_count]
    doors = board.get_nearest_door(size, positions)
    x, y = board.get_coordinates(size, positions)
    door_x, door_y = board.get_coordinates(size, doors)
    can_reach_shed = jnp.abs(x - door_x) + jnp.abs(y - door_y) < turns_left

    overflows_today = (forecast.destroyed * (jnp.arange(len(forecast.destroyed)) < turns_left)).any()
    bags = observation.bags[:unit_count, : len(PRODUCTS)]
    values = bags * observation.prices * (~IS_SUPPLY | overflows_today)
    delivers = plan.is_finished & can_reach_shed & values.any(axis=1)
    delivery_jobs = command(Op.PLACE, values.argmax(axis=1), bags.max(axis=1))
    return jnp.where(delivers, doors, plan.targets), jnp.where(delivers, delivery_jobs, plan.jobs)
