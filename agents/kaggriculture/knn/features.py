"""The features by which a game is compared with a tape. Both go through these functions."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Int

from verdax.envs.kaggriculture.bitfields import AGE, KIND, BitField
from verdax.envs.kaggriculture.catalog import ANIMALS, Item
from verdax.envs.kaggriculture.engine import tiles
from verdax.envs.kaggriculture.observation import OWN, Observation

_SOWING_DAY = BitField(KIND.bits, 11)
_INT16_MAX = 2**15 - 1


class LayoutFeatures(NamedTuple):
    """The features that change slowly, and are compared at each day start."""

    tiles: Int[Array, "farm tile"]  # each tile's kind and, for a plant, its sowing day
    shops: Int[Array, " shop"]


class StockFeatures(NamedTuple):
    """The features that are compared on every turn."""

    items: Int[Array, " item"]  # in the shed; animals in bags count too
    seeds: Int[Array, " crop"]
    units: Int[Array, ""]
    quadrants: Int[Array, ""]
    prices: Int[Array, " product"]


def extract_layout_features(observation: Observation) -> LayoutFeatures:
    """Extract the int16 layout features of the unbatched `observation`."""
    sowing_day = tiles.is_plant(observation.tiles) * (observation.day - AGE.get(observation.tiles))
    sowing_day &= _SOWING_DAY.max_value
    packed_tiles = KIND.get(observation.tiles) | _SOWING_DAY.pack(sowing_day)
    return LayoutFeatures(_to_int16(packed_tiles), _to_int16(observation.shops))


def extract_stock_features(observation: Observation) -> StockFeatures:
    """Extract the int16 stock features of the unbatched `observation`."""
    items = observation.shed.at[Item.GOOSE :].add(observation.bags[:, -len(ANIMALS) :].sum(axis=0))
    features = (
        items,
        observation.seeds,
        observation.units[OWN],
        observation.quadrants[OWN],
        observation.prices,
    )
    return StockFeatures(*map(_to_int16, features))


def _to_int16(values: Int[Array, "*shape"]) -> Int[Array, "*shape"]:
    return jnp.minimum(values, _INT16_MAX).astype(jnp.int16)
