"""Each farm's holdings other than money, in dollars, by category. A critic learns a weight for each row."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from verdax.envs.kaggriculture.array_ops import sum_rows
from verdax.envs.kaggriculture.bitfields import BAG_COUNT, KIND, MANURE, TENDED, YIELD
from verdax.envs.kaggriculture.catalog import CROPS, PRODUCTS, SPECIES, SPECIES_COSTS, Item, Kind
from verdax.envs.kaggriculture.engine import tiles
from verdax.envs.kaggriculture.engine.rules import Rules
from verdax.envs.kaggriculture.reward import (
    QUADRANT_VALUE,
    count_days_left,
    forecast_yields,
    get_maturity,
    value_sales,
)
from verdax.envs.kaggriculture.state import State


class Holding(NamedTuple):
    """One category of `value_holdings`."""

    row_count: int
    initial_weight: float  # an estimate of the fraction of its value that becomes money


HOLDINGS = {
    "stock": Holding(len(PRODUCTS), 1.0),  # in the shed and in bags, if it were sold now
    "carried": Holding(1, -0.03),  # the part in bags
    "stranded": Holding(1, -1.0),  # the part in bags, in the game's last hours
    "overflow": Holding(1, -0.8),  # the part that would exceed the shed's capacity tonight
    "assured": Holding(len(SPECIES), 0.85),  # yield on a tile, or due to fertiliser or care
    "expected": Holding(len(SPECIES), 0.35),  # further yield, if the tile is tended
    "maturing": Holding(len(SPECIES), 0.5),  # that yield, times the tile's maturity
    "expected_care": Holding(1, 0.4),  # the further yield of animals that are cared for every day
    "feed_today": Holding(1, -1.0),  # without it, feeding would seem to cost wheat that waiting saves
    "expected_feed": Holding(1, -0.6),
    "manure": Holding(1, 0.5),
    "expected_manure": Holding(1, 0.4),
    "at_risk": Holding(1, -0.03),  # on tiles that perish tonight unless they are tended
    "perishing": Holding(1, -0.6),  # the same, weighted towards the end of the day
    "untended": Holding(1, -0.03),  # on tiles not yet tended, weighted towards the end of the day
    "seeds": Holding(1, 1.0),
    "animals": Holding(1, 1.0),  # not yet placed
    "land": Holding(1, 1.0),
    "labour": Holding(1, 1.0),  # the hands' remaining turns today
    "weeds": Holding(1, -1.0),
}
INITIAL_HOLDING_WEIGHTS = np.concatenate(
    [np.full(holding.row_count, holding.initial_weight, np.float32) for holding in HOLDINGS.values()]
)
_HAND_TURN_VALUE = 3  # dollars
_WEED_COST = 30  # dollars
_WRITE_OFF_DAYS = 5  # supplies lose their value over the game's last days


def value_holdings(rules: Rules, state: State) -> Float[Array, "holding player batch"]:
    """Return the rows of HOLDINGS, in dollars, for a `state` with one batch axis."""
    carried = sum_rows(BAG_COUNT.get(state.bags))
    stock = state.shed + carried
    goods = stock[: len(PRODUCTS)]
    days_left = count_days_left(rules, state)
    day_end_weight = ((state.hour + 1) / rules.turns_per_day) ** 4

    stock_value = value_sales(rules, state, goods)
    mean_price = stock_value / jnp.maximum(goods, 1)
    carried_value = (mean_price * carried[: len(PRODUCTS)]).sum(axis=0)
    overflow_fraction = (sum_rows(stock) - rules.shed_capacity).clip(0) / jnp.maximum(sum_rows(carried), 1)

    # Tiles are priced as if both farms had sold their stock, so that no sale changes their value.
    product = jnp.arange(len(PRODUCTS))[:, None]
    post_sale_prices = rules.market.get_price(product, state.surplus + goods.sum(axis=1))
    prices = (2 * post_sale_prices + rules.market.get_price(product, jnp.zeros_like(product)))[:, None] / 3
    prices *= jnp.minimum(3 * days_left, 1)

    tile, forecast = state.tiles, forecast_yields(rules, state)
    is_species = KIND.get(tile) == jnp.arange(len(SPECIES))[:, None, None, None]
    assured = forecast.matures * (forecast.fertilised + forecast.cared + YIELD.get(tile))
    expected = forecast.matures * forecast.yields
    manure_price = tiles.is_animal(tile) * prices[Item.FERTILIZER]
    produce_price = sum(is_species[kind] * prices[kind] for kind in SPECIES)
    care_value = (tiles.is_animal(tile) & (expected > 0)) * forecast.days * produce_price
    feed_price = tiles.is_animal(tile) * post_sale_prices[Item.WHEAT] * (days_left > 1)
    tile_value = produce_price * (assured + expected) + care_value + manure_price * forecast.days
    at_risk = (tiles.will_perish(tile) * tile_value).sum(axis=0)

    def value_by_species(amounts: Float[Array, "tile player batch"]) -> Float[Array, "species player batch"]:
        return (is_species * amounts).sum(axis=1) * prices[: len(SPECIES)]

    write_off_factor = jnp.minimum(days_left / _WRITE_OFF_DAYS, 1)
    seed_costs, animal_costs = (
        SPECIES_COSTS[: len(CROPS), None, None],
        SPECIES_COSTS[len(CROPS) :, None, None],
    )
    rows = {
        "stock": stock_value,
        "carried": carried_value,
        "stranded": carried_value * (1 - 4 * days_left).clip(0),
        "overflow": carried_value * overflow_fraction * day_end_weight,
        "assured": value_by_species(assured),
        "expected": value_by_species(expected),
        "maturing": value_by_species(expected * get_maturity(tile)),
        "expected_care": care_value.sum(axis=0),
        "feed_today": (feed_price * (TENDED.get(tile) == 0)).sum(axis=0),
        "expected_feed": (feed_price * (forecast.days - 1).clip(0)).sum(axis=0),
        "manure": (manure_price * MANURE.get(tile)).sum(axis=0),
        "expected_manure": (manure_price * forecast.days).sum(axis=0),
        "at_risk": at_risk,
        "perishing": at_risk * day_end_weight,
        "untended": ((TENDED.get(tile) == 0) * tile_value).sum(axis=0) * day_end_weight,
        "seeds": write_off_factor * sum_rows(state.seeds * seed_costs),
        "animals": write_off_factor * sum_rows(stock[Item.GOOSE :] * animal_costs),
        "land": QUADRANT_VALUE * (1 - state.step / rules.last_step) * (state.quadrants - 1),
        "labour": _HAND_TURN_VALUE * (state.units - 1) * (rules.turns_per_day - state.hour),
        "weeds": write_off_factor * _WEED_COST * (tile == Kind.WEED).sum(axis=0),
    }
    return jnp.concatenate(
        [rows[name].reshape(-1, *state.money.shape) for name in HOLDINGS], dtype=jnp.float32
    )
