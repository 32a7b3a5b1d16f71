"""Jobs at the shed: picking up supplies, and delivering goods before the end of the day."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Int

from verdax.agents.kaggriculture.script.arithmetic import (
    divide_to_int,
    multiply_to_int,
    sum_preceding_rows,
    to_column,
    to_int,
)
from verdax.agents.kaggriculture.script.context import Context, PerGame, PerUnit, UnitMask
from verdax.envs.kaggriculture.array_ops import make_row_mask, max_rows, select_row, sum_rows
from verdax.envs.kaggriculture.bitfields import AMOUNT, ITEM, OP, BitField, command
from verdax.envs.kaggriculture.catalog import ANIMALS, ITEMS, PRODUCTS, Item, Op

# The score is packed above the product, so that a maximum selects the best product.
_PRODUCT, _SCORE = BitField(0, 4), BitField(4, 26)
_SCORE_PER_ITEM = 8  # dollars for the shed capacity that an item takes, when choosing what to deliver first


class SectorTaskCounts(NamedTuple):
    """The number of tasks that use or produce supplies, in each unit's sector."""

    feed: PerUnit
    fertilize: PerUnit
    collect: PerUnit
    place_animal: PerUnit


class ShedJobs(NamedTuple):
    """Each unit's job at the shed, and the supplies that the shed must still provide today."""

    jobs: PerUnit  # 0 for none
    is_urgent: UnitMask  # the job takes priority over tasks on tiles
    required_feed: PerGame
    required_fertilizer: PerGame


class _Shortfall(NamedTuple):
    animals: PerUnit
    feed: PerUnit
    fertilizer: PerUnit


class _Delivery(NamedTuple):
    jobs: PerUnit
    item_count: PerUnit
    gain: PerUnit  # dollars, from selling the items earlier


def plan_shed_jobs(
    context: Context, task_counts: SectorTaskCounts, night_inflow: PerGame, is_working: UnitMask
) -> ShedJobs:
    """Choose each unit's pickup or delivery.

    Args:
        context: The turn's inputs.
        task_counts: The tasks for which each unit needs supplies.
        night_inflow: The items that the bags will add to the shed tonight, unless delivered earlier.
        is_working: Whether each unit has a task on its current tile.
    """
    materialize = context.rules.schedule.materialize_result
    shortfall = materialize(lambda: _compute_shortfall(context, task_counts))
    delivery = materialize(lambda: _plan_deliveries(context, task_counts))
    pickups = _plan_pickups(context, shortfall)
    is_profitable = materialize(lambda: _is_delivery_profitable(context, delivery, night_inflow))
    is_deadline = (context.days_left == 0) & (context.shed_distances + 1 >= context.turns_left)
    is_urgent = (pickups > 0) | ((delivery.jobs > 0) & (is_deadline | (is_profitable & ~is_working)))
    jobs, is_urgent = materialize(lambda: (jnp.where(pickups > 0, pickups, delivery.jobs), is_urgent))
    return ShedJobs(jobs, is_urgent, sum_rows(shortfall.feed), sum_rows(shortfall.fertilizer))


def compute_shed_change(context: Context, jobs: PerUnit) -> Int[Array, "item batch"]:
    """Compute the net change of the shed's contents when units at its doors execute `jobs`."""
    op, amount = OP.get(jobs), AMOUNT.get(jobs)
    item_mask = make_row_mask(len(ITEMS), ITEM.get(jobs))
    transferred = item_mask * ((op == Op.PLACE) * amount - (op == Op.PICKUP) * amount)
    return sum_rows(transferred.swapaxes(0, 1) + (op == Op.DROP)[:, None] * context.observation.bags)


def _compute_shortfall(context: Context, task_counts: SectorTaskCounts) -> _Shortfall:
    manure = multiply_to_int(task_counts.collect, context.heuristics.manure_collection_fraction)
    return _Shortfall(
        animals=(task_counts.place_animal - sum_rows(context.bag_counts[Item.GOOSE :])).clip(0),
        feed=(task_counts.feed - context.bag_counts[Item.WHEAT]).clip(0),
        fertilizer=(task_counts.fertilize - manure - context.bag_counts[Item.FERTILIZER]).clip(0),
    )


def _plan_pickups(context: Context, shortfall: _Shortfall) -> PerUnit:
    """Return a PICKUP, or 0, for each unit at a door. Scarce supplies go to the lowest unit indices."""
    shed = context.observation.shed
    is_at_door = context.unit_mask & (context.shed_distances == 0)
    requests = jnp.stack(
        [shortfall.fertilizer, _add_spare_feed(context, shortfall.feed), shortfall.animals], axis=1
    )
    requests *= is_at_door[:, None]
    # Each is a pair: a unit's request, and the sum of the preceding units' requests.
    fertilizer, feed, (animal_request, animals_preceding) = zip(
        requests.swapaxes(0, 1), sum_preceding_rows(requests).swapaxes(0, 1), strict=True
    )
    queues = {Item.FERTILIZER: fertilizer, Item.WHEAT: feed}
    for animal in ANIMALS:  # one queue serves all animals, the most expensive first
        queues[animal] = animal_request, animals_preceding - shed[animal + 1 :].sum(axis=0)
    jobs = jnp.zeros_like(shortfall.feed)
    for item, (requested, preceding) in queues.items():
        amount = jnp.minimum(requested, shed[item] - preceding).clip(0, shed[item])
        jobs = jnp.where(amount > 0, command(Op.PICKUP, item, amount), jobs)
    return jobs


def _add_spare_feed(context: Context, feed: PerUnit) -> PerUnit:
    """Add a margin to `feed`, because sectors change from turn to turn."""
    return feed + ((feed > 0) & ~context.is_low_on_cash) * to_int(context.heuristics.spare_feed).clip(0)


def _plan_deliveries(context: Context, task_counts: SectorTaskCounts) -> _Delivery:
    heuristics, free_capacity = context.heuristics, context.observation.room
    is_last_day = context.days_left == 0
    reserved_feed = _add_spare_feed(context, task_counts.feed)
    spare_fertilizer = ~context.is_low_on_cash * to_int(heuristics.spare_fertilizer).clip(0)
    reserved = {Item.WHEAT: reserved_feed, Item.FERTILIZER: task_counts.fertilize + spare_fertilizer}
    deliverable = jnp.stack(
        [(context.bag_counts[item] - ~is_last_day * reserved.get(item, 0)).clip(0) for item in PRODUCTS]
    )
    gain_rate = jnp.where(
        context.is_low_on_cash, heuristics.low_cash_early_delivery_gain, heuristics.early_delivery_gain
    )
    gain_rate = jnp.where(is_last_day, heuristics.last_day_early_delivery_gain, gain_rate)
    gains = multiply_to_int(deliverable * context.prices[:, None], gain_rate[:, None]).clip(0)

    scores = (gains + _SCORE_PER_ITEM * deliverable).clip(0, _SCORE.max_value)
    best_product = _PRODUCT.get(max_rows(_SCORE.pack(scores) | to_column(PRODUCTS)[:, None]))
    item_count = sum_rows(deliverable)
    # A DROP unloads everything in one turn, but includes the supplies, and destroys what does not fit.
    can_drop = (item_count == sum_rows(context.bag_counts)) & (item_count <= free_capacity)
    amount = jnp.minimum(select_row(deliverable, best_product), free_capacity)
    jobs = jnp.where(can_drop, command(Op.DROP), command(Op.PLACE, best_product, amount))
    is_feasible = (amount > 0) & (context.shed_distances < context.turns_left)
    return _Delivery(jnp.where(is_feasible, jobs, 0), item_count, sum_rows(gains))


def _is_delivery_profitable(context: Context, delivery: _Delivery, night_inflow: PerGame) -> UnitMask:
    """Return whether each delivery is worth its turns.

    Preventing an overflow is credited first to the units that deliver the most items per turn.
    """
    heuristics, distances = context.heuristics, context.shed_distances
    return_turns = multiply_to_int(distances, heuristics.return_walk_fraction)
    return_turns = jnp.minimum(return_turns, (context.turns_left - distances - 1).clip(0))
    turns = distances + 1 + return_turns
    efficiency = (delivery.jobs > 0) * divide_to_int(delivery.item_count * 64, turns)
    priority = efficiency * len(distances) - to_column(np.arange(len(distances)))  # the index breaks ties
    delivered_by_others = sum_rows((priority[:, None] > priority) * delivery.item_count[:, None])
    overflow_count = night_inflow - context.rules.shed_capacity + to_int(heuristics.overflow_margin)
    saved_count = jnp.clip(overflow_count - delivered_by_others, 0, delivery.item_count)
    saved_value = multiply_to_int(
        saved_count * context.observation.hour, heuristics.overflow_cost / context.rules.turns_per_day
    )

    turn_cost = jnp.where(
        context.is_low_on_cash, heuristics.low_cash_delivery_turn_cost, heuristics.delivery_turn_cost
    )
    gain = delivery.gain + saved_value
    cost = multiply_to_int(turns, turn_cost).clip(1)
    cost += ~context.is_low_on_cash * to_int(heuristics.delivery_fixed_cost)
    return gain > cost
