"""A tape's market orders, with amounts that restore the farm's stocks to the tape's.

So a failed purchase is repeated on the next turn, as is the hire of a missing hand.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Int

from verdax.agents.kaggriculture.knn.features import StockFeatures, extract_stock_features
from verdax.agents.kaggriculture.knn.tape_index import TapeIndex
from verdax.envs.common.schedule import Schedule
from verdax.envs.kaggriculture.bitfields import AMOUNT, ITEM, OP, command
from verdax.envs.kaggriculture.catalog import PRODUCTS, TRADED_ITEMS, Item, Trade
from verdax.envs.kaggriculture.observation import ORDER_ITEMS, ORDER_OPS, ORDERS, Observation

Orders = Int[Array, " slot"]
OrderAmounts = Int[Array, " order"]  # for each order type in ORDERS

IS_SUPPLY = np.isin(PRODUCTS, TRADED_ITEMS[Trade.BUY_PRODUCT])  # units pick these up from the shed
_SUPPLIES = np.flatnonzero(IS_SUPPLY)
_ORDER_TYPES = command(ORDER_OPS, ORDER_ITEMS, 0)
_IS_SINGLE_UNIT = ORDER_OPS >= Trade.HIRE  # each hand and each quadrant takes an order of its own
# Lower ranks get the free slots first. Hires lead, since each turn without a hand loses work.
_SLOT_RANKS = np.where(ORDER_OPS == Trade.HIRE, -1, np.arange(len(ORDERS)))


def plan_tape_orders(
    schedule: Schedule,
    tape_index: TapeIndex,
    tape: Int[Array, ""],
    observation: Observation,
    is_behind: Bool[Array, ""],
) -> Orders:
    """Return the orders of `tape` for this step, adjusted for the stocks in `observation`.

    If `is_behind`, the units have overdue jobs, so no supplies or seeds count as excess.
    """
    step = observation.step
    orders = tape_index.actions.orders[tape, step]
    recorded = StockFeatures(*(feature[step, ..., tape] for feature in tape_index.features.stocks))
    changes = schedule.materialize_result(
        lambda: _compute_amount_changes(observation, sum_order_amounts(orders), recorded, is_behind)
    )
    return adjust_orders(schedule, orders, changes)


def sum_order_amounts(orders: Orders) -> OrderAmounts:
    """Sum the amounts of `orders` by order type."""
    return (_match_order_types(orders) * AMOUNT.get(orders)[:, None]).sum(axis=0)


def adjust_orders(schedule: Schedule, orders: Orders, changes: OrderAmounts) -> Orders:
    """Apply `changes` to `orders`: add to the first order of each type, or subtract from the last.

    A new order takes a free slot, if there is one.
    """
    type_mask = _match_order_types(orders)
    is_earlier_slot = np.tri(len(orders), k=-1, dtype=bool)

    def resize_orders() -> Orders:
        amounts, types = AMOUNT.get(orders), AMOUNT.set(orders, 0)
        slot_changes = (type_mask * changes).sum(axis=1)
        is_same_type = types[:, None] == types
        can_grow = ~(is_same_type & is_earlier_slot).any(axis=1) & (OP.get(orders) < Trade.HIRE)
        later_amounts = ((is_same_type & is_earlier_slot.T) * amounts).sum(axis=1)
        amounts += jnp.where(
            slot_changes > 0, can_grow * slot_changes, jnp.clip(slot_changes + later_amounts, -amounts, 0)
        )
        return (amounts > 0) * AMOUNT.set(orders, amounts)

    resized = schedule.materialize_result(resize_orders)
    # For each order type: how many new orders it needs, and the number of the first free slot that they get.
    new_counts = schedule.materialize_result(
        lambda: jnp.where(_IS_SINGLE_UNIT, changes.clip(0), (changes > 0) & ~type_mask.any(axis=0))
    )
    offsets = schedule.materialize_result(
        lambda: ((_SLOT_RANKS[:, None] > _SLOT_RANKS) * new_counts).sum(axis=1)
    )
    new_orders = AMOUNT.set(_ORDER_TYPES, jnp.where(_IS_SINGLE_UNIT, 1, changes.clip(0)))
    free_slot_numbers = (is_earlier_slot & (resized == 0)).sum(axis=1, keepdims=True)
    is_occupied = resized != 0
    is_assigned = (free_slot_numbers >= offsets) & (free_slot_numbers < offsets + new_counts)
    return jnp.where(is_occupied, resized, (is_assigned * new_orders).sum(axis=1))


def _match_order_types(orders: Orders) -> Bool[Array, "slot order"]:
    return command(OP.get(orders), ITEM.get(orders), 0)[:, None] == _ORDER_TYPES


def _compute_amount_changes(
    observation: Observation, planned: OrderAmounts, recorded: StockFeatures, is_behind: Bool[Array, ""]
) -> OrderAmounts:
    def discount_pending(excess: Int[Array, " item"]) -> Int[Array, " item"]:
        """Ignore a positive `excess` while a unit is behind, since that unit may still use it."""
        return jnp.where(is_behind, jnp.minimum(excess, 0), excess)

    pairs = zip(extract_stock_features(observation), recorded, strict=True)
    excess = StockFeatures(*(jnp.int32(actual) - expected for actual, expected in pairs))
    excess_products, excess_animals = jnp.split(excess.items, [len(PRODUCTS)])
    planned_sales, planned_purchases, _ = jnp.split(planned, [len(PRODUCTS), len(PRODUCTS) + len(_SUPPLIES)])

    # Excess supplies first reduce a purchase, and missing ones a sale. Only feed is worth buying back.
    excess_supplies = discount_pending(excess_products[_SUPPLIES])
    cancelled_purchases = excess_supplies.clip(0, planned_purchases)
    missing_feed = (-excess_supplies - planned_sales[_SUPPLIES]).clip(0) * (_SUPPLIES == Item.WHEAT)
    extra_sales = excess_products.clip(0).at[_SUPPLIES].set(excess_supplies - cancelled_purchases)
    changes = jnp.concatenate(
        [
            extra_sales,
            missing_feed - cancelled_purchases,
            -discount_pending(excess.seeds),
            -excess_animals,
            -jnp.stack([excess.units, excess.quadrants]),
        ]
    )
    # The last turn sells everything and buys nothing.
    final_amounts = (ORDER_OPS == Trade.SELL) * (observation.shed + observation.bags.sum(axis=0))[ORDER_ITEMS]
    return jnp.where(observation.steps_left == 1, final_amounts - planned, changes)
