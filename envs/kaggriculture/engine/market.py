"""The second phase of a step: both players' market orders, slot by slot.

Officially an order trades one item per round, and both players are quoted before either trades. Here a
whole run is settled at once: consecutive rounds in which the stock changes by a constant stride and
neither player's order ends. Each game in a batch advances through its slots independently.
"""

import functools
from itertools import accumulate, combinations
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Int

from verdax.envs.common.schedule import gather_rows
from verdax.envs.kaggriculture.array_ops import (
    expand_one_hot,
    is_member,
    lookup_constant,
    make_row_mask,
    max_rows,
    select_row,
    sum_by_index,
    sum_rows,
)
from verdax.envs.kaggriculture.bitfields import AMOUNT, ITEM, OP
from verdax.envs.kaggriculture.catalog import (
    CROPS,
    ITEMS,
    LAND_COSTS,
    MAX_ORDER_AMOUNT,
    PRODUCTS,
    QUADRANTS,
    TRADED_ITEMS,
    Kind,
    Trade,
)
from verdax.envs.kaggriculture.configuration import MONEY_LIMIT
from verdax.envs.kaggriculture.engine import board
from verdax.envs.kaggriculture.engine.faults import Fault
from verdax.envs.kaggriculture.engine.prices import DUMP_PRICE, PRICE_FLOOR
from verdax.envs.kaggriculture.engine.rules import Rules
from verdax.envs.kaggriculture.engine.tiles import get_animal_kind, get_species_value
from verdax.envs.kaggriculture.state import Report, State

PerPlayer = Int[Array, "player batch"]
IntArray = Int[Array, "*shape"]


class _MarketPhaseState(NamedTuple):
    """The carry of the loop over runs."""

    state: State
    report: Report
    slot: Int[Array, " batch"]  # the order slot in progress
    filled: PerPlayer  # the amount that its order has traded; MAX_ORDER_AMOUNT once the order has ended


class _Quote(NamedTuple):
    """An order's terms at the start of a run."""

    price: PerPlayer  # of the next item
    surplus: PerPlayer  # at which `price` is quoted
    remaining: PerPlayer  # the amount still to trade if money lasts; 0 once the order has ended


def settle_orders(
    rules: Rules,
    state: State,
    report: Report,
    orders: Int[Array, "slot player batch"],
    is_playing: Bool[Array, " batch"],
) -> tuple[State, Report]:
    """Execute `orders` in the games where `is_playing`, and return the updated `state` and `report`."""
    is_slot_used = is_playing & ((orders[:, 0] | orders[:, 1]) != 0)
    slot_count = max_rows(is_slot_used * jnp.arange(1, len(orders) + 1)[:, None])
    settled = rules.schedule.loop_until_done(
        lambda phase: (phase.slot < slot_count).any(),
        rules.max_orders,
        lambda phase: _settle_run(rules, orders, slot_count, phase),
        _MarketPhaseState(state, report, slot=jnp.zeros_like(state.step), filled=jnp.zeros_like(state.money)),
    )
    has_too_many_seeds = max_rows(settled.state.seeds) >= MONEY_LIMIT
    after = settled.state.replace(fault=settled.state.fault | has_too_many_seeds * int(Fault.TOO_MANY_GOODS))
    after = _place_new_hands(rules, after, state.units)
    return _unlock_land(rules, after, state.quadrants), settled.report


def get_quoted_surplus(op: IntArray, surplus: IntArray) -> IntArray:
    """Return the surplus at which `op` is priced. A purchase is priced as if the item had left the market."""
    return surplus - (op == Trade.BUY_PRODUCT)


def get_next_price(
    rules: Rules, op: IntArray, item: IntArray, surplus: IntArray, units: IntArray, quadrants: IntArray
) -> IntArray:
    """Return the price of the next item, hand or quadrant in an order of `op` and `item`.

    `surplus` comes from `get_quoted_surplus`. `units` and `quadrants` are the player's current counts.
    """
    product_price = rules.market.get_price(item, surplus)
    wage = rules.wages.at[units - 1].get(mode="clip", wrap_negative_indices=False)
    species_cost = get_species_value("cost", get_purchased_kind(op, item))
    price = jnp.where(is_member((Trade.SELL, Trade.BUY_PRODUCT), op), product_price, species_cost)
    price = jnp.where(op == Trade.BUY_LAND, lookup_constant(LAND_COSTS, quadrants), price)
    return jnp.where(op == Trade.HIRE, wage, price)


def get_purchased_kind(op: IntArray, item: IntArray) -> IntArray:
    """Return the `Kind` of the seed or animal that an order of `op` and `item` buys."""
    return jnp.where(op == Trade.BUY_ANIMAL, get_animal_kind(item), item)


def get_trade_limit(
    op: IntArray, item: IntArray, shed_count: IntArray, free_capacity: IntArray, quadrants: IntArray
) -> IntArray:
    """Return the maximum amount that an order of `op` and `item` can trade, given enough money.

    The shed holds `shed_count` of `item` and has `free_capacity`, and `quadrants` are unlocked.
    """
    limits: dict[Trade, IntArray | int] = {
        Trade.SELL: shed_count,
        Trade.BUY_PRODUCT: free_capacity,
        Trade.BUY_ANIMAL: free_capacity,
        Trade.BUY_SEED: MAX_ORDER_AMOUNT,
    }
    limit = ((op == Trade.HIRE) | ((op == Trade.BUY_LAND) & (quadrants < len(QUADRANTS)))) * 1
    for trade, items in TRADED_ITEMS.items():
        limit = jnp.where((op == trade) & is_member(items, item), limits[trade], limit)
    return limit


def _settle_run(
    rules: Rules,
    orders: Int[Array, "slot player batch"],
    slot_count: Int[Array, " batch"],
    phase: _MarketPhaseState,
) -> _MarketPhaseState:
    """Settle the next run of each game's current slot, and advance the slot if both orders end."""
    state, report, slot, filled = phase
    materialize = rules.schedule.materialize_result

    # Quote both orders.
    slots = jnp.broadcast_to(slot, filled.shape)
    order = jnp.where(slots < slot_count, gather_rows(orders, jnp.minimum(slots, len(orders) - 1)), 0)
    op, item = OP.get(order), ITEM.get(order)
    quote = _quote_order(rules, state, order, filled)

    # Per round, an order changes its product's stock by `own_stride`, and both together by `stride`.
    # A sale at the price floor adds no stock.
    is_sale, is_product_purchase = op == Trade.SELL, op == Trade.BUY_PRODUCT
    is_active = quote.remaining > 0
    own_stride = is_active * ((is_sale & (quote.price > PRICE_FLOOR)) * 1 - is_product_purchase)
    product = jnp.where(is_active & (is_sale | is_product_purchase), item, len(PRODUCTS))
    is_same_product = (product[0] == product[1]) & (product[0] < len(PRODUCTS))
    stride = own_stride + is_same_product * own_stride[::-1]

    # The run trades `count` items for `value` dollars.
    count = materialize(lambda: _get_run_length(rules, state.money, order, quote, stride))
    count = jnp.where(is_same_product, jnp.minimum(count[0], count[1]), count)
    value = materialize(
        lambda: jnp.where(
            stride == 0, count * quote.price, rules.market.sum_prices(item, quote.surplus, stride, count)
        )
    )

    # Exchange the money and the goods.
    money = state.money + jnp.where(is_sale, value, -value)
    hired_count = count * (op == Trade.HIRE)
    shed_sign = is_member((Trade.BUY_PRODUCT, Trade.BUY_ANIMAL), op) * 1 - is_sale
    shed_change, seed_change, stock_change = materialize(
        lambda: (count * shed_sign, count * (op == Trade.BUY_SEED), count * own_stride)
    )
    fault = (
        (money >= MONEY_LIMIT) * int(Fault.TOO_MUCH_MONEY)
        | (state.units + hired_count > rules.max_units) * int(Fault.TOO_MANY_UNITS)
        | ~rules.market.is_in_range(quote.surplus + stride * count) * int(Fault.PRICE_UNKNOWN)
    )
    state = state.replace(
        money=jnp.minimum(money, MONEY_LIMIT),
        shed=state.shed + expand_one_hot(len(ITEMS), item, shed_change),
        seeds=state.seeds + expand_one_hot(len(CROPS), item, seed_change),
        surplus=state.surplus + sum_by_index(len(PRODUCTS), item, stock_change),
        units=jnp.minimum(state.units + hired_count, rules.max_units),
        quadrants=state.quadrants + count * (op == Trade.BUY_LAND),
        fault=state.fault | fault,
    )

    # Add the run to its slot in the report.
    slot_mask = make_row_mask(len(orders), slots) & (count > 0)
    last_price = jnp.where(
        stride == 0, quote.price, rules.market.get_price(item, quote.surplus + stride * (count - 1))
    )
    report = report.replace(
        filled=report.filled + slot_mask * count,
        value=report.value + slot_mask * value,
        first_price=jnp.where(slot_mask & (filled == 0), quote.price, report.first_price),
        last_price=jnp.where(slot_mask, last_price, report.last_price),
        dumped=report.dumped + is_sale * _count_dumped_items(rules, item, quote, stride, count),
    )

    # An order that has ended is marked as filled, so that it does not resume if its price falls.
    has_ended = count == quote.remaining
    is_slot_done = has_ended[0] & has_ended[1]
    next_slot = slot + is_slot_done
    filled = jnp.where(has_ended, MAX_ORDER_AMOUNT, filled + count)
    return _MarketPhaseState(state, report, next_slot, jnp.where(is_slot_done, 0, filled))


def _quote_order(rules: Rules, state: State, order: PerPlayer, filled: PerPlayer) -> _Quote:
    op, item = OP.get(order), ITEM.get(order)
    surplus = get_quoted_surplus(op, select_row(state.surplus, item))
    price = get_next_price(rules, op, item, surplus, state.units, state.quadrants)
    # HIRE and BUY_LAND ignore the amount and buy one.
    unfilled = jnp.where(op >= Trade.HIRE, 1, jnp.minimum(AMOUNT.get(order), MAX_ORDER_AMOUNT)) - filled
    shed_count = select_row(state.shed, item)
    free_capacity = rules.shed_capacity - sum_rows(state.shed)
    limit = get_trade_limit(op, item, shed_count, free_capacity, state.quadrants)
    is_affordable = (op == Trade.SELL) | (price <= state.money)
    return _Quote(price, surplus, remaining=is_affordable * jnp.clip(unfilled, 0, limit))


def _get_run_length(
    rules: Rules, money: PerPlayer, order: PerPlayer, quote: _Quote, stride: PerPlayer
) -> PerPlayer:
    """Return a number of rounds in which `order` is certain neither to end early nor to change its stride."""
    is_sale, item = OP.get(order) == Trade.SELL, ITEM.get(order)
    rounds_to_floor = _count_rounds_until(select_row(rules.market.floor_surplus, item), quote, stride)
    # A buyer lifts a seller's price above the floor in one round, and a non-monotonic curve can reach
    # or leave the floor anywhere. Both cases are settled one round at a time.
    is_single_round = (stride != 0) & ((is_sale & (stride < 0)) | ~rules.market.is_monotonic)
    count = jnp.where(is_single_round, 1, jnp.where(stride > 0, rounds_to_floor, MAX_ORDER_AMOUNT))
    count = jnp.minimum(count, quote.remaining)

    max_price = jnp.where(
        stride < 0, rules.market.get_price(item, quote.surplus + stride * (count - 1)), quote.price
    )
    budget = jnp.where(is_sale, MONEY_LIMIT, money)  # for a sale, this keeps the run's value within an int32
    affordable_count = lax.div(budget, jnp.maximum(max_price, 1))
    return jnp.minimum(count, jnp.maximum(affordable_count, 1))


def _count_rounds_until(surplus: PerPlayer, quote: _Quote, stride: PerPlayer) -> PerPlayer:
    """Return the rounds, at least one, in which a positive `stride` takes `quote.surplus` to `surplus`."""
    distance = jnp.maximum(surplus - quote.surplus, 1)
    return jnp.where(stride == 2, (distance + 1) >> 1, distance)


def _count_dumped_items(
    rules: Rules, item: PerPlayer, quote: _Quote, stride: PerPlayer, count: PerPlayer
) -> PerPlayer:
    """Return how many of a run's `count` sales are at DUMP_PRICE or less."""
    rounds_above = _count_rounds_until(select_row(rules.market.dump_surplus, item), quote, stride)
    return jnp.where(quote.price <= DUMP_PRICE, count, (stride > 0) * jnp.maximum(count - rounds_above, 0))


def _place_new_hands(rules: Rules, state: State, units_before: PerPlayer) -> State:
    """Set the positions of the hands hired in this step."""
    doors = board.get_shed_doors(rules.board_size)
    hire_index = jnp.arange(rules.max_units)[:, None, None] - units_before  # negative for earlier units

    def assign_doors(positions: Int[Array, "unit player batch"]) -> Array:
        occupied = jnp.where(hire_index < 0, positions, -1)
        occupancy = rules.schedule.materialize_result(lambda: [sum_rows(occupied == door) for door in doors])
        is_new = (hire_index >= 0) & (hire_index < state.units - units_before)
        return jnp.where(is_new, lookup_constant(doors, _choose_door(occupancy, hire_index)), positions)

    has_hired = (state.units != units_before).any()
    return state.replace(positions=rules.schedule.run_if_needed(has_hired, assign_doors, state.positions))


def _choose_door(occupancy: list[PerPlayer], hire_index: IntArray) -> IntArray:
    """Return the index of a new hand's door, given each door's `occupancy` and `hire_index` earlier hires.

    Each new hand takes the first door with the fewest units. That is water-filling, whose level has a closed
    form: the minimum, over subsets of doors, of the subset's mean occupancy with all earlier hires added.
    """

    def get_min_mean(subset_size: int) -> IntArray:
        subset_totals = map(sum, combinations(occupancy, subset_size))
        return lax.div(hire_index + functools.reduce(jnp.minimum, subset_totals), subset_size)

    level = functools.reduce(jnp.minimum, map(get_min_mean, range(1, len(occupancy) + 1)))
    # The hires left over after filling every door to `level` take the doors at that level in order.
    rank_on_level = hire_index - sum(jnp.maximum(level - count, 0) for count in occupancy)
    cumulative_doors = accumulate((count <= level) * 1 for count in occupancy)
    return sum(((door_count <= rank_on_level) * 1 for door_count in cumulative_doors), jnp.int32(0))


def _unlock_land(rules: Rules, state: State, quadrants_before: PerPlayer) -> State:
    """Turn the locked tiles of the quadrants bought in this step into empty ones."""
    quadrant = board.get_tile_quadrants(rules.board_size)[:, None, None]

    def unlock_tiles(tiles: Int[Array, "tile player batch"]) -> Array:
        return jnp.where((tiles == Kind.LOCKED) & (quadrant < state.quadrants), int(Kind.EMPTY), tiles)

    has_bought_land = (state.quadrants != quadrants_before).any()
    return state.replace(tiles=rules.schedule.run_if_needed(has_bought_land, unlock_tiles, state.tiles))
