"""How many hands to hire for today's tasks, and which tasks to drop if the units are too few."""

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
)
from verdax.agents.kaggriculture.script.context import Context, PerGame, PerTile
from verdax.agents.kaggriculture.script.task_values import TileTask
from verdax.agents.kaggriculture.script.tasks import HARVEST_COUNT, TASK_TURNS, TASK_VALUE, TaskPlan, has_task
from verdax.agents.kaggriculture.script.yield_tables import FIRST_YIELD_AGES
from verdax.envs.kaggriculture.array_ops import select_row, sum_rows
from verdax.envs.kaggriculture.catalog import PRODUCTS, Item
from verdax.envs.kaggriculture.observation import OWN

_VALUE_THRESHOLDS = to_column([0, 4, 8, 13, 20, 32])  # dollars that a turn must earn, as turns get scarcer
_TYPICAL_SEED_COST = 64  # dollars


class Workload(NamedTuple):
    """The tasks that fit into today, and the hires that they require."""

    tasks: TaskPlan
    work: PerTile  # fixed-point turns, including walking
    night_inflow: PerGame  # items that the bags will add to the shed tonight, unless delivered earlier
    hire_count: PerGame
    hire_cost: PerGame  # dollars


def plan_workload(context: Context, tasks: TaskPlan) -> Workload:
    """Choose the hires for `tasks`, and drop the tiles for which there is still no time."""
    materialize, packed = context.rules.schedule.materialize_result, tasks.packed
    turns = TASK_TURNS.get(packed)
    work = FIXED_POINT_SCALE * turns + (turns > 0) * multiply_to_int(
        FIXED_POINT_SCALE, context.heuristics.walk_turns
    ).clip(0)
    total_work, night_inflow = sum_rows(work), _estimate_night_inflow(context, packed)
    hire_count, hire_cost = materialize(
        lambda: _choose_hires(context, total_work, night_inflow, tasks.free_tile_count)
    )
    is_kept = _select_tiles(context, packed, work, context.observation.units[OWN] + hire_count)
    kept_tasks, kept_work = materialize(
        lambda: (jnp.where(is_kept, packed, TASK_TURNS.set(packed, 0)), is_kept * work)
    )
    return Workload(tasks._replace(packed=kept_tasks), kept_work, night_inflow, hire_count, hire_cost)


def _estimate_night_inflow(context: Context, packed: PerTile) -> PerGame:
    is_due = TASK_TURNS.get(packed) > 0
    gathered = sum_rows(is_due * (HARVEST_COUNT.get(packed) + has_task(packed, TileTask.COLLECT)))
    consumed = sum_rows(is_due * (has_task(packed, TileTask.FEED) * 1 + has_task(packed, TileTask.FERTILIZE)))
    # Most supplies that are not yet in a bag will come from the shed, so they do not reduce the inflow.
    carried_supplies = context.carried[Item.WHEAT] + context.carried[Item.FERTILIZER]
    return sum_rows(context.carried) + gathered - jnp.minimum(consumed, carried_supplies + consumed // 4)


def _choose_hires(
    context: Context, work: PerGame, night_inflow: PerGame, free_tile_count: PerGame
) -> tuple[PerGame, PerGame]:
    """Return the number and the total wage of the hands whose useful turns are worth more than their wage."""
    heuristics, observation = context.heuristics, context.observation
    unit_count = observation.units[OWN]
    budget = observation.money[OWN] + sum_rows(observation.shed[: len(PRODUCTS)] * context.prices) // 2
    can_still_yield = context.days_left > FIRST_YIELD_AGES.min()
    sowing_count = can_still_yield * jnp.minimum(free_tile_count, budget // _TYPICAL_SEED_COST)
    delivery_count = jnp.maximum(night_inflow - context.rules.shed_capacity, 0)
    sowing_work = multiply_to_int(FIXED_POINT_SCALE * sowing_count, heuristics.sowing_turns)
    work += sowing_work + multiply_to_int(FIXED_POINT_SCALE * delivery_count, heuristics.delivery_turns)

    # All turn counts below are fixed-point.
    overhead = jnp.where(
        context.days_left == 0, heuristics.last_day_overhead_turns, heuristics.overhead_turns
    )
    overhead = jnp.where(context.is_low_on_cash, heuristics.low_cash_overhead_turns, overhead)
    overhead = multiply_to_int(FIXED_POINT_SCALE, overhead)
    turns_per_hire = FIXED_POINT_SCALE * (context.turns_left - 1) - overhead
    turns_per_unit = FIXED_POINT_SCALE * context.turns_left
    turns_per_unit -= (overhead - FIXED_POINT_SCALE * (observation.hour - 1).clip(0)).clip(0)
    uncovered_work = work - unit_count * turns_per_unit

    hand_index = np.arange(len(observation.bags))  # counted from the day's first hire
    wages = to_column(context.rules.wages.at[hand_index].get(mode="clip"))
    hire_index = to_column(hand_index) - (unit_count - 1)  # counted from this turn's first hire
    useful_turns = jnp.minimum(uncovered_work - hire_index * turns_per_hire, turns_per_hire)
    turn_value = jnp.where(observation.hour <= 1, heuristics.turn_value, heuristics.late_turn_value)
    is_allowed = (hire_index >= 0) & (to_column(hand_index) < jnp.minimum(context.plan.hands, hand_index[-1]))
    is_hired = is_allowed & (multiply_to_int(useful_turns, turn_value / FIXED_POINT_SCALE) > wages)
    is_hired &= wages <= budget // 2  # the preceding wages sum to more than this one
    return sum_rows(is_hired), sum_rows(is_hired * wages)


def _select_tiles(
    context: Context, packed: PerTile, work: PerTile, unit_count: PerGame
) -> Bool[Array, "tile batch"]:
    """Select the tiles that reach the lowest value threshold at which `unit_count` units can do them all."""
    heuristics = context.heuristics
    value_per_turn = context.rules.schedule.materialize_result(
        lambda: divide_to_int(FIXED_POINT_SCALE * TASK_VALUE.get(packed), work)
    )
    work_by_threshold = sum_rows((value_per_turn[:, None] >= _VALUE_THRESHOLDS) * work[:, None])
    overhead = multiply_to_int(FIXED_POINT_SCALE, heuristics.utilization_overhead_turns)
    overhead = (overhead - FIXED_POINT_SCALE * context.observation.hour // 2).clip(0)
    available_turns = unit_count * (FIXED_POINT_SCALE * context.turns_left - overhead)
    capacity = multiply_to_int(available_turns, heuristics.max_utilization)
    return value_per_turn >= select_row(_VALUE_THRESHOLDS, sum_rows(work_by_threshold[:-1] > capacity))
