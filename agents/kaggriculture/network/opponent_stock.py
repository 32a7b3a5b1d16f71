"""An estimate of the opponent's hidden stock, from changes to its farm and to the market.

Items that its units collect from tiles are added. Items that they apply to tiles are subtracted, as is any
rise in the market's surplus that the player's own orders and the town's demand (at the default intervals) do
not explain.

The memory vector holds a flag that is 1 after the first turn, the expected surplus, the fields of
`StockEstimate`, and the opponent's tiles.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from verdax.agents.kaggriculture.network.market import get_requested_volumes
from verdax.envs.kaggriculture.bitfields import BitField
from verdax.envs.kaggriculture.catalog import PRODUCTS, TRADED_ITEMS, Item, Kind, Trade
from verdax.envs.kaggriculture.configuration import Configuration
from verdax.envs.kaggriculture.engine import tiles, town
from verdax.envs.kaggriculture.engine.prices import PRICE_FLOOR
from verdax.envs.kaggriculture.observation import OPPONENT, ORDER_ITEMS, ORDER_OPS, Observation
from verdax.envs.kaggriculture.tokens import get_occupied_tiles

_SALES_DECAY = 0.9  # per step
_TILE_BITS = 2**tiles.AGE.shift - 1  # all fields but the age, which float32 holds exactly
_DEFAULTS = Configuration()
_PURCHASABLE = np.isin(PRODUCTS, TRADED_ITEMS[Trade.BUY_PRODUCT])
# [product, order]: the change in surplus for each item traded
_SURPLUS_CHANGE = (np.array(PRODUCTS)[:, None] == ORDER_ITEMS) * (
    (ORDER_OPS == Trade.SELL) * 1 - (ORDER_OPS == Trade.BUY_PRODUCT)
)


class StockEstimate(NamedTuple):
    """Item counts of the opponent."""

    total: Float[Array, " product"]  # in its shed and its bags
    harvested_today: Float[Array, " product"]  # the part of `total` that may not have reached the shed
    recent_sales: Float[Array, " product"]  # an exponentially decaying sum


def get_memory_size(tile_count: int) -> int:
    """Return the length of the memory vector for `tile_count` tiles. The initial memory is all zeros."""
    return 1 + (1 + len(StockEstimate._fields)) * len(PRODUCTS) + tile_count


def estimate_stock(
    memory: Float[Array, " memory"],
    observation: Observation,
    shed_capacity: int | Array = _DEFAULTS.shed_capacity,
) -> StockEstimate:
    """Return the estimate at `observation`, given the previous turn's `memory` from `update_memory`."""
    field_starts = 1 + len(PRODUCTS) * np.arange(5)
    has_previous, expected_surplus, *stock_fields, previous_tiles = jnp.split(memory, field_starts)
    previous = StockEstimate(*stock_fields)
    collected = has_previous * _count_collected(previous_tiles.astype(jnp.int32), observation.tiles[OPPONENT])
    sold = has_previous * (observation.surplus - expected_surplus)
    sold = jnp.where(_PURCHASABLE, sold, jnp.maximum(sold, 0))

    harvested = jnp.where(observation.hour == 0, 0, previous.harvested_today + collected)
    total = (previous.total + collected - sold).clip(0, shed_capacity)
    # A sale at the price floor does not change the surplus, so assume that the shed's part was sold.
    total = jnp.where(observation.prices == PRICE_FLOOR, jnp.minimum(total, harvested).clip(0), total)
    return StockEstimate(
        total=total,
        harvested_today=harvested.clip(0, total),
        recent_sales=_SALES_DECAY * previous.recent_sales + sold.clip(0),
    )


def update_memory(
    memory: Float[Array, " memory"], observation: Observation, orders: Int[Array, " slot"]
) -> Float[Array, " memory"]:
    """Return the memory that follows `memory` after the player places `orders` at `observation`."""
    shops_buy = observation.step % _DEFAULTS.town_shop_sell_interval == 0
    centre_buys = observation.step % _DEFAULTS.town_center_sell_interval == 0
    demand = shops_buy * town.get_shop_demand(observation.shops) + centre_buys * town.CENTRE_DEMAND
    own_sales = (_SURPLUS_CHANGE[:, None] * get_requested_volumes(orders)).sum(axis=(1, 2))
    expected_surplus = observation.surplus + own_sales - demand
    return pack_memory(estimate_stock(memory, observation), observation, expected_surplus)


def pack_memory(
    estimate: StockEstimate, observation: Observation, expected_surplus: Int[Array, " product"]
) -> Float[Array, " memory"]:
    """Return the memory after `observation`. `expected_surplus` assumes a passive opponent."""
    opponent_tiles = jnp.where(
        get_occupied_tiles(observation, OPPONENT), observation.tiles[OPPONENT] & _TILE_BITS, int(Kind.EMPTY)
    )
    return jnp.concatenate((jnp.ones(1), expected_surplus, *estimate, opponent_tiles), dtype=jnp.float32)


def _count_collected(before: Int[Array, " tile"], after: Int[Array, " tile"]) -> Int[Array, " product"]:
    """Count the products collected between the tiles `before` and `after`, minus feed and fertiliser used."""

    def get_change(field: BitField) -> Int[Array, " tile"]:
        return field.get(after) - field.get(before)

    has_same_kind = get_change(tiles.KIND) == 0
    is_animal = has_same_kind & tiles.is_animal(before)
    is_plant = has_same_kind & tiles.is_plant(before)
    harvest = tiles.YIELD.get(before) * ((get_change(tiles.YIELD) < 0) & (after != Kind.WEED))
    feed = is_animal & (get_change(tiles.TENDED) > 0)
    collected_fertilizer = (is_animal & (get_change(tiles.MANURE) < 0)) * 1
    applied_fertilizer = is_plant & (get_change(tiles.FERTILE_UNTIL) > 0)
    fertilizer = collected_fertilizer - applied_fertilizer
    product = np.array(PRODUCTS)[:, None]
    return (
        (product == tiles.KIND.get(before)) * harvest
        - (product == Item.WHEAT) * feed
        + (product == Item.FERTILIZER) * fertilizer
    ).sum(axis=1)
