"""The gain from each task on a living tile, in dollars, before the cost of its turn."""

from enum import IntFlag, auto
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool

from verdax.agents.kaggriculture.script.arithmetic import multiply_to_int, to_column, to_int
from verdax.agents.kaggriculture.script.context import Context, PerGame, PerProduct, PerTile
from verdax.agents.kaggriculture.script.yield_tables import CALENDAR_DAYS, KIND_COUNT, get_yield_calendar
from verdax.envs.kaggriculture.array_ops import select_row
from verdax.envs.kaggriculture.bitfields import AGE, CARE_BONUS, CARED, KIND, MANURE, TENDED, YIELD
from verdax.envs.kaggriculture.catalog import FERTILIZER_DAYS, PRODUCTS, Item, Kind
from verdax.envs.kaggriculture.engine import tiles

_MIN_VALUE_DAYS = 10  # the maximum number of days that `min_item_value_per_day` counts


class TileTask(IntFlag):
    """The tasks on a tile, in execution order."""

    FEED = auto()
    FERTILIZE = auto()
    WATER = auto()
    CARE = auto()
    HARVEST = auto()
    COLLECT = auto()
    PLACE_ANIMAL = auto()  # clear the tile, build a pen and place an animal
    SOW = auto()  # clear the tile and plant it


class ItemValues(NamedTuple):
    """The value of one item of each product, in dollars."""

    harvested: PerProduct  # if harvested now, and sold after the farm's stock
    growing: PerProduct  # has a lower bound, since a surplus may clear before the item is ripe


class TaskValues(NamedTuple):
    """The gain from each task, and the outcome of a harvest today."""

    gains: dict[TileTask, PerTile]
    harvest_count: PerTile
    is_exhausted: Bool[Array, "tile batch"]  # nothing more will grow after today's harvest


def estimate_item_values(context: Context) -> ItemValues:
    """Estimate the value of one more item of each product in `context`."""
    heuristics = context.heuristics
    backlog = multiply_to_int(context.product_stock, heuristics.backlog_fraction)
    price = context.rules.market.get_price(to_column(PRODUCTS), context.observation.surplus + backlog)
    min_value = multiply_to_int(
        jnp.minimum(context.days_left, _MIN_VALUE_DAYS), heuristics.min_item_value_per_day
    )
    return ItemValues(harvested=price, growing=jnp.maximum(price, min_value))


def estimate_task_values(context: Context, item_values: ItemValues) -> TaskValues:
    """Estimate the gain from each task on each tile of `context`, at the prices `item_values`."""
    tile, heuristics = context.own_tiles, context.heuristics
    harvested_price = select_row(item_values.harvested[:KIND_COUNT], KIND.get(tile))
    growing_price = select_row(item_values.growing[:KIND_COUNT], KIND.get(tile))
    calendar, is_plant = get_yield_calendar(tile, context.days_left), tiles.is_plant(tile)
    plant, plant_loss = _evaluate_plants(context, growing_price, calendar)
    animal, animal_loss = _evaluate_animals(
        context, growing_price, calendar, item_values.growing[Item.FERTILIZER]
    )
    harvest_count = jnp.where(is_plant, plant.harvest_count, animal.harvest_count)
    lost_count = jnp.where(is_plant, plant_loss, animal_loss)

    gains = {task: is_plant * gain for task, gain in plant.gains.items()}
    gains |= {task: tiles.is_animal(tile) * gain for task, gain in animal.gains.items()}
    # Items that waiting would lose count in full, and the others by the gain from an earlier sale.
    early_gain = jnp.where(
        context.is_low_on_cash, heuristics.low_cash_early_harvest_gain, heuristics.early_harvest_gain
    )
    lost_value = lost_count * harvested_price
    gains[TileTask.HARVEST] = lost_value + multiply_to_int(
        (harvest_count - lost_count) * harvested_price, early_gain
    )
    return TaskValues(gains, harvest_count, is_plant & plant.is_exhausted)


def _evaluate_animals(
    context: Context, price: PerTile, calendar: PerTile, manure_value: PerGame
) -> tuple[TaskValues, PerTile]:
    """Return the task values of animal tiles, and the items that are lost without a harvest today."""
    tile, heuristics, feed_price = context.own_tiles, context.heuristics, context.prices[Item.WHEAT]
    ripe_count, care_bonus = YIELD.get(tile), CARE_BONUS.get(tile)
    max_yield = tiles.get_species_value("max_yield", tile)
    yields_tonight, is_fed, is_starving = calendar & 1, TENDED.get(tile) == 1, tiles.will_perish(tile)

    # Care pays at the first yield after tonight's, if the tile can hold the bonus.
    care_pays = (calendar > 1) & ((yields_tonight == 1) | (care_bonus < max_yield - 1))
    future_revenue = lax.population_count(calendar) * (1 + tiles.get_species_value("interval", tile)) * price
    daily_cost = (
        multiply_to_int(feed_price, heuristics.upkeep_feed)
        + to_int(heuristics.upkeep_work_cost)
        - manure_value
    )
    survival_value = future_revenue - jnp.minimum(context.days_left, CALENDAR_DAYS) * daily_cost
    survival_value += (context.days_left > 0) * feed_price
    feeding_credit = (calendar > 1) * multiply_to_int(feed_price, heuristics.feeding_credit)
    feeding_gain = jnp.where(is_starving, survival_value, feeding_credit)
    feeding_gain += (yields_tonight * care_bonus + care_pays) * price - feed_price
    will_be_fed = is_fed | (feeding_gain > to_int(heuristics.turn_cost))

    gains = {
        TileTask.FEED: ~is_fed * feeding_gain,
        TileTask.CARE: (will_be_fed & care_pays & (CARED.get(tile) == 0)) * price,
        TileTask.COLLECT: MANURE.get(tile) * manure_value,
    }
    is_last_harvest = (calendar == 0) | (is_starving & ~will_be_fed)
    overflow_count = (ripe_count + yields_tonight * (1 + care_bonus) - max_yield).clip(0, ripe_count)
    lost_count = jnp.where(is_last_harvest, ripe_count, overflow_count)
    return TaskValues(gains, ripe_count, jnp.zeros_like(is_fed)), lost_count


def _evaluate_plants(context: Context, price: PerTile, calendar: PerTile) -> tuple[TaskValues, PerTile]:
    """Return the task values of plant tiles, and the items that are lost without a harvest today."""
    tile, heuristics = context.own_tiles, context.heuristics
    age, ripe_count = AGE.get(tile), YIELD.get(tile)
    max_yield = tiles.get_species_value("max_yield", tile)
    first_yield_age = tiles.get_species_value("first_yield_age", tile)
    last_yield_age = tiles.get_species_value("last_yield_age", tile)
    is_single_harvest, is_dry = tiles.get_species_value("interval", tile) == 0, TENDED.get(tile) == 0
    yields_tonight, grows_if_watered = calendar & 1, is_dry & tiles.gains_from_water(tile)

    waterings_left = jnp.minimum(last_yield_age - age, context.days_left) + 1
    unreached_yield = max_yield - ripe_count - waterings_left
    fertilizer_yield = jnp.where(
        is_single_harvest,
        grows_if_watered * jnp.clip(unreached_yield, 0, jnp.minimum(waterings_left, FERTILIZER_DAYS)),
        yields_tonight * lax.population_count(calendar & ((1 << FERTILIZER_DAYS) - 1)),
    )
    fertilizer_cost = multiply_to_int(context.prices[Item.FERTILIZER], heuristics.fertilizer_cost_factor)
    fertilizing_gain = ~tiles.is_fertile(tile) * (fertilizer_yield * price - fertilizer_cost)
    will_be_fertile = tiles.is_fertile(tile) | (fertilizing_gain > to_int(heuristics.turn_cost))

    growth = jnp.minimum(grows_if_watered * (1 + will_be_fertile), max_yield - ripe_count)
    harvest_count = (age >= first_yield_age) * (ripe_count + growth)
    never_ripens = age + context.days_left < first_yield_age
    wheat_target = jnp.where(
        context.is_low_on_cash, heuristics.low_cash_wheat_harvest_yield, heuristics.wheat_harvest_yield
    )
    wheat_target = to_int(wheat_target).clip(2, max_yield)
    reaches_target = harvest_count >= jnp.where(KIND.get(tile) == Kind.WHEAT, wheat_target, max_yield)
    is_exhausted = jnp.where(
        is_single_harvest,
        reaches_target | (age >= last_yield_age) | (context.days_left == 0) | never_ripens,
        calendar == 0,
    )

    future_yield = jnp.where(
        is_single_harvest, max_yield - 1, 2 * lax.population_count(calendar) + ripe_count
    )
    watering_yield = growth + (is_dry & will_be_fertile) * yields_tonight
    watering_yield += (tiles.will_perish(tile) & ~is_exhausted) * future_yield
    gains = {TileTask.FERTILIZE: fertilizing_gain, TileTask.WATER: ~never_ripens * watering_yield * price}
    overflow_count = (ripe_count + yields_tonight * (1 + will_be_fertile) - max_yield).clip(0, ripe_count)
    lost_count = jnp.where(is_exhausted, harvest_count, overflow_count)
    return TaskValues(gains, (is_exhausted | ~is_single_harvest) * harvest_count, is_exhausted), lost_count
