"""Encoding one `Observation` as entity tokens: a row of features, each of order 1, for each entity."""

import functools

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Bool, Float, Int

from verdax.envs.common.schedule import get_default_schedule
from verdax.envs.kaggriculture.bitfields import (
    AGE,
    CARE_BONUS,
    CARED,
    FERTILE_UNTIL,
    KIND,
    MANURE,
    TENDED,
    YIELD,
)
from verdax.envs.kaggriculture.catalog import PRODUCTS, QUADRANTS, SHOPS, SPECIES, Kind
from verdax.envs.kaggriculture.configuration import DEFAULT_PRICE_CURVES
from verdax.envs.kaggriculture.engine import board, tiles, town
from verdax.envs.kaggriculture.observation import OPPONENT, OWN, Observation

# The sizes of the one-hot day and hour. Later values are encoded as the last.
ENCODED_DAYS = 30
ENCODED_HOURS = 24
_MAX_ENCODED_AGE = 1 + max(species.last_yield_age for species in SPECIES.values())
_MAX_YIELD = max(species.max_yield for species in SPECIES.values())
_BITS_PER_WORD = 32


class Tokens(struct.PyTreeNode):
    """The float32 features of one observation, by entity."""

    clock: Float[Array, " feature"]  # the time, and the shed's free capacity
    town: Float[Array, " feature"]  # the shops, in opening order
    farms: Float[Array, "farm feature"]
    tiles: Float[Array, "tile feature"]
    opponent_tiles: Float[Array, "tile feature"]
    units: Float[Array, "unit feature"]  # positions and bags
    opponent_units: Float[Array, "unit position_feature"]  # their bags are hidden
    items: Float[Array, "item feature"]  # the player's inventory, the market and both farms' tiles, by item


def tokenize(observation: Observation) -> Tokens:
    """Encode one unbatched `observation` as entity tokens."""
    return Tokens(
        clock=_encode_clock(observation),
        town=_encode_one_hot(observation.shops, len(SHOPS)).ravel(),
        farms=_encode_farms(observation),
        tiles=_encode_tiles(observation, OWN),
        opponent_tiles=_encode_tiles(observation, OPPONENT),
        units=jnp.concatenate(
            [_encode_positions(observation, OWN), *encode_count(observation.bags)], axis=-1
        ),
        opponent_units=_encode_positions(observation, OPPONENT),
        items=_encode_items(observation),
    )


def get_calendar_indices(observation: Observation) -> tuple[Int[Array, ""], Int[Array, ""]]:
    """Return the day and the hour of `observation`, clipped below ENCODED_DAYS and ENCODED_HOURS."""
    return jnp.minimum(observation.day, ENCODED_DAYS - 1), jnp.minimum(observation.hour, ENCODED_HOURS - 1)


def encode_count(count: Int[Array, "*shape"]) -> tuple[Float[Array, "*shape"], ...]:
    """Encode `count` as three features: nonzero, linear up to 16, and logarithmic."""
    return (count > 0).astype(jnp.float32), jnp.minimum(count, 16) / 8, _encode_log(count)


def encode_money(money: Int[Array, "*shape"]) -> tuple[Float[Array, "*shape"], ...]:
    """Encode `money` at four scales: a few dollars matter early in a game, and only thousands later."""
    return tuple(2 * money / (money + scale) - 1 for scale in (100.0, 500.0, 2500.0, 25_000.0))


def stack_features(*features: ArrayLike) -> Float[Array, "*shape feature"]:
    """Broadcast `features` together and stack them on a new last axis, as float32."""
    return jnp.stack(jnp.broadcast_arrays(*features), axis=-1, dtype=jnp.float32)


def get_occupied_tiles(observation: Observation, farm: int) -> Bool[Array, " tile"]:
    """Return which tiles of `farm`, OWN or OPPONENT, hold a unit in `observation`."""
    exists = jnp.arange(observation.positions.shape[1]) < observation.units[farm]
    positions = jnp.where(exists, observation.positions[farm], -1)
    return (positions[:, None] == jnp.arange(observation.tiles.shape[1])).any(axis=0)


def encode_time(observation: Observation) -> Float[Array, " feature"]:
    """Encode the hour of `observation`, and the time left at six horizons, as continuous features."""
    days_left = observation.steps_left / observation.turns_per_day
    horizons = (jnp.minimum(days_left / days, 1) for days in (0.25, 1, 3, 6, 12, 30))
    return stack_features(observation.hour / observation.turns_per_day, *horizons)


def _encode_clock(observation: Observation) -> Float[Array, " feature"]:
    day, hour = get_calendar_indices(observation)
    free_capacity = stack_features(*encode_count(observation.room))
    return jnp.concatenate(
        [
            encode_time(observation),
            free_capacity,
            _encode_one_hot(day, ENCODED_DAYS),
            _encode_one_hot(hour, ENCODED_HOURS),
        ]
    )


def _encode_farms(observation: Observation) -> Float[Array, "farm feature"]:
    # Tiles without a plant or an animal, counted by Kind.
    vacant_counts = (observation.tiles[..., None] == jnp.arange(Kind.EMPTY, len(Kind))).sum(axis=1)
    is_unlocked = observation.quadrants[:, None] > jnp.arange(1, len(QUADRANTS))
    money_and_units = stack_features(*encode_money(observation.money), observation.units / 8)
    return jnp.concatenate([money_and_units, _encode_log(vacant_counts), is_unlocked], axis=1)


def _encode_tiles(observation: Observation, farm: int) -> Float[Array, "tile feature"]:
    """Return 64 binary features. Unpacking them from two int32s is much faster than stacking 64 columns."""
    tile = observation.tiles[farm]
    is_alive, is_plant, is_animal = tiles.is_alive(tile), tiles.is_plant(tile), tiles.is_animal(tile)
    age, is_untended = AGE.get(tile), TENDED.get(tile) == 0
    days_since_first_yield = age - tiles.get_species_value("first_yield_age", tile)

    # The first int32 holds the one-hot kind and, for a plant or an animal, the one-hot age.
    kind_bit = 1 << KIND.get(tile)
    age_bit = (is_alive * 1) << (len(Kind) + jnp.minimum(age, _MAX_ENCODED_AGE))
    one_hot_bits = kind_bit | age_bit
    flags = [
        is_alive & is_untended,
        tiles.will_perish(tile),
        tiles.gains_from_water(tile) & is_untended,
        is_alive & (days_since_first_yield >= 0),
        is_plant & (age >= tiles.get_species_value("last_yield_age", tile)),
        is_alive & tiles.is_yield_due(tile + AGE.pack(1)),  # tomorrow
        is_alive & tiles.is_yield_due(tile + AGE.pack(2)),  # in two days
        is_alive & (YIELD.get(tile) == tiles.get_species_value("max_yield", tile)),
        tiles.is_fertile(tile),
        is_plant & (FERTILE_UNTIL.get(tile) > age),
        is_animal & (CARED.get(tile) == 1),
        is_animal & (MANURE.get(tile) == 1),
        *(is_animal & (CARE_BONUS.get(tile) > threshold) for threshold in range(3)),
        *(YIELD.get(tile) > threshold for threshold in range(_MAX_YIELD)),
        get_occupied_tiles(observation, farm),
    ]
    flag_bits = functools.reduce(jnp.add, ((flag * 1) << index for index, flag in enumerate(flags)))
    one_hot_bits, flag_bits = get_default_schedule().materialize_result(lambda: (one_hot_bits, flag_bits))

    feature_index = jnp.arange(2 * _BITS_PER_WORD)
    packed = jnp.where(feature_index < _BITS_PER_WORD, one_hot_bits[:, None], flag_bits[:, None])
    bit_index = feature_index & (_BITS_PER_WORD - 1)
    return ((packed >> bit_index) & 1).astype(jnp.float32)


def _encode_positions(observation: Observation, farm: int) -> Float[Array, "unit feature"]:
    size, positions = observation.board_size, observation.positions[farm]
    x, y = board.get_coordinates(size, positions)
    east, south = ((2 * coordinate + 1) / size - 1 for coordinate in (x, y))  # from the shed, within ±1
    distance = jnp.abs(east) + jnp.abs(south)
    continuous = stack_features(1, east, south, distance, board.is_at_shed(size, positions))
    exists = jnp.arange(len(positions)) < observation.units[farm]
    return exists[:, None] * jnp.concatenate(
        [continuous, _encode_one_hot(x, size), _encode_one_hot(y, size)], axis=1
    )


def _encode_items(observation: Observation) -> Float[Array, "item feature"]:
    def pad_to_items(values: Array) -> Array:
        return jnp.pad(values, (0, len(observation.shed) - len(values)))

    base_prices = jnp.array([DEFAULT_PRICE_CURVES[product].base for product in PRODUCTS])
    is_species = KIND.get(observation.tiles)[:, None] == jnp.arange(len(SPECIES))[:, None]
    tile_counts = is_species.sum(axis=2)  # [farm, species]
    unharvested = (is_species * YIELD.get(observation.tiles)[:, None]).sum(axis=2)
    # Each of these covers only the first items: the crops, the species or the products.
    partial_features = (
        *encode_count(observation.seeds),
        jnp.log(observation.prices / base_prices).clip(-2, 2),
        2 * (observation.prices / base_prices - 1).clip(max=1),
        jnp.arcsinh(observation.surplus / 50) / 2,
        town.get_shop_demand(observation.shops) / 2,
        tile_counts[OWN] / 16,
        *_encode_log(tile_counts),
        *_encode_log(unharvested),
    )
    shed_features = encode_count(observation.shed)
    _, *bag_features = encode_count(observation.bags.sum(axis=0))
    return stack_features(*shed_features, *bag_features, *map(pad_to_items, partial_features))


def _encode_log(count: Int[Array, "*shape"]) -> Float[Array, "*shape"]:
    return jnp.log(1.0 + count) / 2


def _encode_one_hot(index: Int[Array, "*shape"], size: int) -> Float[Array, "*shape size"]:
    return jax.nn.one_hot(index, size, dtype=jnp.float32)
