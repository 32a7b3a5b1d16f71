"""Selection of today's profitable tasks on each tile."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Int

from verdax.agents.kaggriculture.script.arithmetic import (
    multiply_matrices,
    multiply_to_int,
    to_column,
    to_int,
)
from verdax.agents.kaggriculture.script.context import Context, PerGame, PerKind, PerTile
from verdax.agents.kaggriculture.script.layout import get_layout
from verdax.agents.kaggriculture.script.task_values import (
    ItemValues,
    TileTask,
    estimate_item_values,
    estimate_task_values,
)
from verdax.agents.kaggriculture.script.yield_tables import FIRST_YIELD_AGES
from verdax.envs.kaggriculture.array_ops import select_row, sum_rows
from verdax.envs.kaggriculture.bitfields import KIND, BitField
from verdax.envs.kaggriculture.catalog import CROPS, Item, Kind
from verdax.envs.kaggriculture.engine import tiles

# A tile's tasks are packed into one integer, so that one kernel computes them.
TASK_FLAGS = BitField(0, len(TileTask))
IS_VACANT = BitField(8, 1)  # the tile is free, or will be after its harvest
HARVEST_COUNT = BitField(9, 3)
CROP_TO_SOW = BitField(12, 3)
TASK_TURNS = BitField(15, 4)  # 0 if the tasks are not worth the walk
TASK_VALUE = BitField(19, 12)  # dollars, net of the cost of those turns


class TaskPlan(NamedTuple):
    """Today's tasks, and the allocation of vacant tiles."""

    packed: PerTile  # the bit fields above
    unplaced_stock: PerKind  # seeds and animals that are bought and will get a tile
    free_tile_count: PerGame  # vacant tiles beyond those


def has_task(packed: Int[Array, "*shape"], tasks: TileTask) -> Bool[Array, "*shape"]:
    """Return whether `packed` has any of the flags in `tasks`."""
    return (packed & int(tasks)) != 0


def plan_tasks(context: Context) -> TaskPlan:
    """Select the tasks on each tile of `context` whose gain exceeds the cost of their turns."""
    materialize = context.rules.schedule.materialize_result
    item_values, unplaced = materialize(
        lambda: (estimate_item_values(context), _count_unplaced_stock(context))
    )
    upkeep = materialize(lambda: _select_upkeep_tasks(context, item_values))
    vacancy_rank = multiply_matrices(get_layout(context.rules.board_size).is_nearer, IS_VACANT.get(upkeep))
    packed = materialize(lambda: _add_planting_tasks(context, upkeep, vacancy_rank, unplaced))
    return TaskPlan(packed, unplaced, (sum_rows(IS_VACANT.get(upkeep)) - sum_rows(unplaced)).clip(0))


def _count_unplaced_stock(context: Context) -> PerKind:
    """Count the owned seeds and unplaced animals that can still yield this season."""
    animals = (context.observation.shed + context.carried)[Item.GOOSE :]
    owned = jnp.concatenate([context.observation.seeds, animals])
    return jnp.where(to_column(FIRST_YIELD_AGES) <= context.days_left, owned, 0)


def _select_upkeep_tasks(context: Context, item_values: ItemValues) -> PerTile:
    tile, task_values = context.own_tiles, estimate_task_values(context, item_values)
    flags = value = jnp.zeros_like(tile)
    for task, gain in task_values.gains.items():
        profit = tiles.is_alive(tile) * (gain - to_int(context.heuristics.turn_cost).clip(0)).clip(0)
        flags |= (profit > 0) * int(task)
        value += profit
    is_vacant = task_values.is_exhausted | (tile == Kind.EMPTY) | (KIND.get(tile) >= Kind.WEED)
    return (
        flags
        | IS_VACANT.pack(is_vacant)
        | HARVEST_COUNT.pack(has_task(flags, TileTask.HARVEST) * task_values.harvest_count)
        | TASK_VALUE.pack(jnp.minimum(value, TASK_VALUE.max_value))
    )


def _add_planting_tasks(
    context: Context, upkeep: PerTile, vacancy_rank: PerTile, unplaced: PerKind
) -> PerTile:
    """Assign the `unplaced` animals and then the seeds to vacant tiles, in the order of `vacancy_rank`."""
    tile, heuristics = context.own_tiles, context.heuristics
    is_vacant = IS_VACANT.get(upkeep) == 1
    animal_count = sum_rows(unplaced[len(CROPS) :])
    places_animal = is_vacant & (vacancy_rank < animal_count)
    crop_to_sow = jnp.zeros_like(tile)
    seeds = unplaced[: len(CROPS)]
    priority = multiply_to_int(1024, heuristics.crop_placement_priority) * len(CROPS) + to_column(CROPS)
    first_ranks = animal_count + sum_rows((priority[:, None] > priority) * seeds[:, None])
    for crop in CROPS:
        gets_crop = (vacancy_rank >= first_ranks[crop]) & (vacancy_rank < first_ranks[crop] + seeds[crop])
        crop_to_sow = jnp.where(gets_crop, int(crop), crop_to_sow)
    unplaced_count = animal_count + sum_rows(seeds)

    harvest_clears_tile = has_task(upkeep, TileTask.HARVEST) & (
        tiles.get_species_value("interval", tile) == 0
    )
    needs_digging = (tile != Kind.EMPTY) & ~harvest_clears_tile
    # A seedling dies unless it is watered on its first day.
    sows = (
        is_vacant
        & ~places_animal
        & (vacancy_rank < unplaced_count)
        & (context.turns_left >= 2 + needs_digging)
    )
    flags = TASK_FLAGS.get(upkeep) | places_animal * int(TileTask.PLACE_ANIMAL) | sows * int(TileTask.SOW)
    value = TASK_VALUE.get(upkeep)
    value += sows * select_row(
        multiply_to_int(1 + context.is_low_on_cash, heuristics.sowing_value), crop_to_sow
    )
    value = jnp.minimum(
        value + places_animal * to_int(heuristics.animal_placement_value), TASK_VALUE.max_value
    )
    turns = lax.population_count(flags) + sows * (1 + needs_digging) + places_animal * (3 + needs_digging)
    is_worth_visit = value > to_int(heuristics.visit_cost)
    return (
        TASK_VALUE.set(upkeep, value)
        | flags
        | CROP_TO_SOW.pack(crop_to_sow)
        | TASK_TURNS.pack(is_worth_visit * turns)
    )
