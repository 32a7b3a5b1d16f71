"""Shaped rewards, in dollars, which credit an action before it has turned into money."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from verdax.envs.common.schedule import anywhere, branch_if
from verdax.envs.kaggriculture.array_ops import sum_rows
from verdax.envs.kaggriculture.bitfields import (
    AGE,
    BAG_COUNT,
    CARE_BONUS,
    CARED,
    FERTILE_UNTIL,
    ITEM,
    KIND,
    MANURE,
    OP,
    TENDED,
    YIELD,
)
from verdax.envs.kaggriculture.catalog import (
    CROPS,
    ITEMS,
    PRODUCTS,
    SPECIES,
    SPECIES_COSTS,
    TRADED_ITEMS,
    Item,
    Kind,
    Op,
    Trade,
)
from verdax.envs.kaggriculture.engine import tiles
from verdax.envs.kaggriculture.engine.rules import Rules
from verdax.envs.kaggriculture.state import State

# In `value_assets`: the fraction of an item that counts, by its location.
_FUTURE_WEIGHT = 0.6  # not yet grown; `value_work` uses it too, for manure
_ON_TILE_WEIGHT = 0.8
_IN_BAG_WEIGHT = 0.9
_IN_SHED_WEIGHT = 0.92
# Further factors for the future yield of a tile that is not yet tended today, or would perish tonight.
_UNTENDED_FACTOR = 0.9
_PERISHING_FACTOR = 0.6
QUADRANT_VALUE = 3000  # dollars on the first day, falling linearly to 0 on the last
_WEED_VALUE = -30  # dollars

# In `value_work`: the fraction of an item that counts.
_PLANTED_WEIGHT = 0.35
_MATURE_WEIGHT = 0.85
_CARRIED_WEIGHT = 0.93
_MANURE_WEIGHT = 0.5
_LAST_HOUR_RISK = 0.8  # the probability that a tile that would perish tonight is not tended in time

_ANIMAL_HORIZON = 14  # days of an animal's future yield that count
_WRITE_OFF_DAYS = 10  # supplies (seeds and unplaced animals) lose their value over the game's last days

FarmValues = Float[Array, "player *batch"]
TileValues = Float[Array, "tile player *batch"]
PackedTiles = Int[Array, "tile player *batch"]


class YieldForecast(NamedTuple):
    """Each tile's future yield, in items, if it is tended."""

    matures: Bool[Array, "tile player *batch"]  # it can be harvested before the game ends
    days: TileValues  # the length of the forecast
    yields: TileValues
    fertilised: TileValues  # additional yield from fertiliser already applied
    cared: TileValues  # additional yield from care already given


def value_assets(rules: Rules, state: State) -> FarmValues:
    """Return the value of each farm in `state`, excluding money. It is 0 at the end, so its gains sum to 0.

    An item's weight increases as it nears the market, so each useful job is rewarded at once.
    """
    tile = state.tiles
    days_left = count_days_left(rules, state)
    forecast = forecast_yields(rules, state)

    # The weighted items on the tiles, by product.
    is_perishing = tiles.will_perish(tile)
    health = jnp.where(is_perishing, _PERISHING_FACTOR, jnp.where(TENDED.get(tile) == 1, 1, _UNTENDED_FACTOR))
    is_unripe = AGE.get(tile) < tiles.get_species_value("first_yield_age", tile)
    unharvested = _ON_TILE_WEIGHT * YIELD.get(tile) * jnp.where(is_unripe, health, 1)
    produce = forecast.matures * (_FUTURE_WEIGHT * health * (forecast.yields + forecast.cared) + unharvested)
    manure = tiles.is_animal(tile) * (
        _FUTURE_WEIGHT * health * forecast.days + _ON_TILE_WEIGHT * MANURE.get(tile)
    )
    produce_by_species = [jnp.where(KIND.get(tile) == kind, produce, 0) for kind in SPECIES]
    on_tiles = jnp.stack([amounts.sum(axis=0) for amounts in (*produce_by_species, manure)])

    in_bags = sum_rows(BAG_COUNT.get(state.bags))
    goods = (_IN_SHED_WEIGHT * state.shed + _IN_BAG_WEIGHT * in_bags)[: len(PRODUCTS)] + on_tiles

    # Supplies, weeds and land cannot be sold.
    supplies = _count_supplies(state, in_bags)
    supply_value = sum(cost * count for cost, count in zip(SPECIES_COSTS, supplies, strict=True))
    write_off_factor = jnp.minimum(days_left / _WRITE_OFF_DAYS, 1)
    capital_value = write_off_factor * (supply_value + _WEED_VALUE * (tile == Kind.WEED).sum(axis=0))
    capital_value += QUADRANT_VALUE * (1 - state.step / rules.last_step) * (state.quadrants - 1)
    return (value_sales(rules, state, goods).sum(axis=0) + capital_value) * jnp.minimum(2 * days_left, 1)


def value_work(
    rules: Rules,
    before: State,
    after: State,
    orders: Int[Array, "slot player *batch"],
    filled: Int[Array, "slot player *batch"],
) -> FarmValues:
    """Return the value that the units added to each farm between `before` and `after`, at the earlier prices.

    The step's trades (`orders` and their `filled` amounts), price changes and overnight growth are excluded,
    because they would dominate the effect of the units' jobs.
    """
    product = jnp.arange(len(PRODUCTS)).reshape(-1, *[1] * before.step.ndim)
    # A product counts for at least half its opening price: oversupply is temporary, and a sale into it
    # still lowers the opponent's prices.
    product_prices = jnp.maximum(
        rules.market.get_price(product, before.surplus), rules.market.get_price(product, 0 * product) / 2
    )
    write_off_factor = jnp.minimum(count_days_left(rules, before) / _WRITE_OFF_DAYS, 1)
    supply_prices = SPECIES_COSTS.reshape(-1, *[1] * write_off_factor.ndim) * write_off_factor
    prices = jnp.concatenate([product_prices, supply_prices])[:, None]

    # Across a night, the baseline is the earlier farm after it was fully tended and then passed the night.
    is_night = after.day > before.day
    baseline_tiles = branch_if(
        anywhere(is_night),
        lambda tile: jnp.where(is_night, tiles.apply_night(_tend_tiles(tile)), tile),
        before.tiles,
    )
    baseline = before.replace(tiles=baseline_tiles, day=before.day + is_night, hour=before.hour * ~is_night)
    tile_gain = _value_tiles(rules, after, product_prices) - _value_tiles(rules, baseline, product_prices)
    inventory_after = _count_inventory(rules, after, _CARRIED_WEIGHT)
    inventory_before = _count_inventory(rules, before, jnp.where(is_night, 1, _CARRIED_WEIGHT))
    inventory_gain = inventory_after - inventory_before
    total_tile_gain = tile_gain.sum(axis=0)
    untraded_gain = inventory_gain - _count_net_purchases(orders, filled)
    return total_tile_gain + (prices * untraded_gain).sum(axis=0)


def forecast_yields(rules: Rules, state: State) -> YieldForecast:
    """Forecast the yield of each tile in `state`, up to the end of its life, its horizon or the game."""
    tile = state.tiles
    age = AGE.get(tile)
    interval = tiles.get_species_value("interval", tile)
    tended = TENDED.get(tile)
    first_yield_age = tiles.get_species_value("first_yield_age", tile)
    last_yield_age = tiles.get_species_value("last_yield_age", tile)
    age_at_game_end = age + rules.last_step // rules.turns_per_day - state.day
    horizon_age = jnp.where(tiles.is_plant(tile), last_yield_age, age + _ANIMAL_HORIZON)
    end_age = jnp.minimum(horizon_age, age_at_game_end)

    def get_yield_index(at_age: Array) -> Array:
        """Return the index of the latest periodic yield at `at_age`, or -1 before the first."""
        return jnp.floor((at_age - first_yield_age + 0.5) / jnp.maximum(interval, 1)).clip(-1)

    def count_yields_until(until_age: Array) -> TileValues:
        # A single-harvest crop gains one item per watering in the second half of its life.
        waterings = until_age - jnp.maximum(age + tended, (last_yield_age + 1) // 2) + 1
        return jnp.where(interval == 0, waterings, get_yield_index(until_age) - get_yield_index(age)).clip(0)

    free_capacity = jnp.where(
        interval == 0, tiles.get_species_value("max_yield", tile) - YIELD.get(tile), jnp.inf
    )
    yields = jnp.minimum(count_yields_until(end_age), free_capacity)
    is_fertile = tiles.is_fertile(tile)
    fertile_end_age = jnp.minimum(end_age, FERTILE_UNTIL.get(tile) + (interval > 0))
    fertile_yields = is_fertile * count_yields_until(fertile_end_age)
    care_bonus = CARE_BONUS.get(tile) + CARED.get(tile) * tended
    return YieldForecast(
        matures=first_yield_age <= age_at_game_end,
        days=end_age - age,
        yields=yields,
        fertilised=jnp.minimum(fertile_yields, free_capacity - yields),
        cared=jnp.where(tiles.is_animal(tile) & (yields > 0), care_bonus, 0),
    )


def get_maturity(tile: PackedTiles) -> TileValues:
    """Return the maturity of `tile`, from 0 when planted or placed to 1 at the first full harvest."""
    is_single_harvest = tiles.get_species_value("interval", tile) == 0
    mature_age = jnp.where(
        is_single_harvest,
        tiles.get_species_value("last_yield_age", tile),
        tiles.get_species_value("first_yield_age", tile),
    )
    return jnp.minimum(AGE.get(tile) / jnp.maximum(mature_age, 1), 1)


def count_days_left(rules: Rules, state: State) -> Float[Array, "*batch"]:
    """Return the time from `state` to the end of the game, in fractional days."""
    return (rules.last_step - state.step) / rules.turns_per_day


def value_sales(
    rules: Rules, state: State, goods: Float[Array, "product player *batch"]
) -> Float[Array, "product player *batch"]:
    """Return the revenue from selling `goods` in `state`, with each sale lowering the price of the next."""
    integer_count = goods.astype(jnp.int32)
    product = jnp.arange(len(PRODUCTS)).reshape(-1, *[1] * state.money.ndim)
    surplus = state.surplus[:, None]
    revenue = rules.market.sum_prices(product, surplus, jnp.int32(1), integer_count)
    return revenue + (goods - integer_count) * rules.market.get_price(product, surplus + integer_count)


def _tend_tiles(tile: PackedTiles) -> PackedTiles:
    """Water every plant and feed every animal."""
    op = jnp.where(tiles.is_plant(tile), int(Op.WATER), int(Op.FEED))
    return jnp.where(tiles.allows_op(tile, op, jnp.int32(0)), tiles.apply_op(tile, op, jnp.int32(0)), tile)


def _value_tiles(rules: Rules, state: State, prices: Float[Array, "product *batch"]) -> TileValues:
    """Return each tile's value in dollars. It grows with age, so replanting early gains nothing."""
    tile, forecast = state.tiles, forecast_yields(rules, state)
    future_weight = _PLANTED_WEIGHT + (_MATURE_WEIGHT - _PLANTED_WEIGHT) * get_maturity(tile)
    # Most tiles are tended in time, so the risk is small until the end of the day.
    health = 1 - tiles.will_perish(tile) * _LAST_HOUR_RISK * ((state.hour + 1) / rules.turns_per_day) ** 4
    assured = forecast.fertilised + forecast.cared + YIELD.get(tile)
    produce = forecast.matures * health * (future_weight * forecast.yields + _MATURE_WEIGHT * assured)
    manure = tiles.is_animal(tile) * (
        _FUTURE_WEIGHT * health * forecast.days + _MANURE_WEIGHT * MANURE.get(tile)
    )
    produce_price = sum(jnp.where(KIND.get(tile) == kind, prices[kind], 0) for kind in SPECIES)
    value = produce * produce_price + manure * prices[Item.FERTILIZER]
    return value * jnp.minimum(1.5 * count_days_left(rules, state), 1)


def _count_inventory(
    rules: Rules, state: State, carried_weight: Float[Array, "*batch"] | float
) -> Float[Array, "inventory player *batch"]:
    """Count the products and then the supplies. Products in bags lose their value in the last hours."""
    in_bags = sum_rows(BAG_COUNT.get(state.bags))
    # Wheat and fertiliser are carried in order to be used, so they keep their full weight in a bag.
    is_input = np.isin(ITEMS, TRADED_ITEMS[Trade.BUY_PRODUCT]).reshape(-1, *[1] * state.money.ndim)
    weighted_bags = in_bags * jnp.where(is_input, 1, carried_weight)
    goods = state.shed + weighted_bags * jnp.minimum(3 * count_days_left(rules, state), 1)
    return jnp.concatenate([goods[: len(PRODUCTS)], _count_supplies(state, in_bags)])


def _count_supplies(
    state: State, in_bags: Int[Array, "item player *batch"]
) -> Int[Array, "species player *batch"]:
    """Count the seeds and then the unplaced animals."""
    return jnp.concatenate([state.seeds, (state.shed + in_bags)[Item.GOOSE :]])


def _count_net_purchases(
    orders: Int[Array, "slot player *batch"], filled: Int[Array, "slot player *batch"]
) -> Int[Array, "inventory player *batch"]:
    """Count the items bought minus those sold, in the rows of `_count_inventory`."""
    op = OP.get(orders)
    order_row = (
        ITEM.get(orders) + len(PRODUCTS) * (op == Trade.BUY_SEED) + len(CROPS) * (op == Trade.BUY_ANIMAL)
    )
    signed_count = filled * jnp.where(op == Trade.SELL, -1, op < Trade.HIRE)
    row_count = len(PRODUCTS) + len(SPECIES)
    return jnp.stack([sum_rows(jnp.where(order_row == row, signed_count, 0)) for row in range(row_count)])
