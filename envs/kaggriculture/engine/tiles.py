"""The rules for one packed tile, whose fields `bitfields.py` defines. Every function is elementwise."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Int

from verdax.envs.kaggriculture.array_ops import is_member, lookup_constant
from verdax.envs.kaggriculture.bitfields import (
    AGE,
    CARE_BONUS,
    CARED,
    FERTILE_UNTIL,
    KIND,
    MANURE,
    NEGLECTED,
    TENDED,
    YIELD,
)
from verdax.envs.kaggriculture.catalog import ANIMALS, FERTILIZER_DAYS, SPECIES, Item, Kind, Op

Tile = Int[Array, "*shape"]
IntArray = Int[Array, "*shape"]
Mask = Bool[Array, "*shape"]

# An overripe plant loses one yield every second step, so none survives past this hour.
LAST_ROTTING_HOUR = 2 * (max(species.max_yield for species in SPECIES.values()) - 1)

_SINGLE_HARVEST_KINDS = tuple(kind for kind, species in SPECIES.items() if species.interval == 0)
_YIELD_INTERVALS = sorted({species.interval for species in SPECIES.values()} - {0})


def is_plant(tile: Tile) -> Mask:
    """Return whether `tile` holds a crop."""
    return KIND.get(tile) < Kind.GOOSE


def is_alive(tile: Tile) -> Mask:
    """Return whether `tile` holds a crop or an animal."""
    return KIND.get(tile) < Kind.EMPTY


def is_animal(tile: Tile) -> Mask:
    """Return whether `tile` holds an animal."""
    return is_alive(tile) & ~is_plant(tile)


def is_fertile(tile: Tile) -> Mask:
    """Return whether `tile` holds a crop on which fertiliser works today."""
    return is_plant(tile) & (FERTILE_UNTIL.get(tile) >= jnp.maximum(AGE.get(tile), 1))


def get_species_value(name: str, tile: Tile) -> IntArray:
    """Return the field `name` of the `Species` on `tile`, or 0 if there is none. A `Kind` is a valid tile."""
    return lookup_constant([getattr(species, name) for species in SPECIES.values()], KIND.get(tile))


def get_animal_kind(item: Any) -> Any:
    """Convert an animal's `Item` value, an integer or an array, to its `Kind` value."""
    return item + (Kind.GOOSE - Item.GOOSE)


def is_pen_for(item: IntArray, tile: Tile) -> Mask:
    """Return whether `item` is an animal and `tile` is an empty pen for it."""
    return is_member(ANIMALS, item) & (tile == get_species_value("pen", get_animal_kind(item)))


def get_build_op(animal: IntArray) -> IntArray:
    """Return the `Op` that builds a pen for the item `animal`."""
    return jnp.where(is_pen_for(animal, jnp.int32(Kind.COOP)), int(Op.BUILD_COOP), int(Op.BUILD_PASTURE))


def allows_op(tile: Tile, op: IntArray, item: IntArray) -> Mask:
    """Return whether `op` with `item` applies to `tile`, provided that the unit has the supplies for it."""
    is_untended = TENDED.get(tile) == 0
    is_ripe = (YIELD.get(tile) > 0) & (AGE.get(tile) >= get_species_value("first_yield_age", tile))
    return (
        (is_member((Op.PLANT, Op.BUILD_COOP, Op.BUILD_PASTURE), op) & (tile == Kind.EMPTY))
        | ((op == Op.WATER) & is_plant(tile) & is_untended)
        | ((op == Op.FERTILIZE) & is_plant(tile))
        | ((op == Op.HARVEST) & is_ripe)
        | ((op == Op.DIG) & (is_plant(tile) | (KIND.get(tile) >= Kind.WEED)))  # weeds and empty pens
        | ((op == Op.PLACE) & is_pen_for(item, tile))
        | ((op == Op.FEED) & is_animal(tile) & is_untended)
        | ((op == Op.CARE) & is_animal(tile) & (CARED.get(tile) == 0))
        | ((op == Op.COLLECT_FERTILIZER) & is_animal(tile) & (MANURE.get(tile) == 1))
    )


def apply_op(tile: Tile, op: IntArray, item: IntArray) -> Tile:
    """Return `tile` after `op` with `item`. The result is valid only where `allows_op` is true."""
    results = {
        Op.PLANT: item | NEGLECTED.pack(1) | YIELD.pack(_is_single_harvest(item)),
        Op.WATER: _apply_water(tile),
        Op.FERTILIZE: FERTILE_UNTIL.set(tile, AGE.get(tile) + FERTILIZER_DAYS - 1),
        Op.HARVEST: jnp.where(_is_single_harvest(tile), int(Kind.EMPTY), YIELD.set(tile, 0)),
        Op.DIG: int(Kind.EMPTY),
        Op.BUILD_COOP: int(Kind.COOP),
        Op.BUILD_PASTURE: int(Kind.PASTURE),
        Op.PLACE: get_animal_kind(item),
        Op.FEED: TENDED.set(tile, 1),
        Op.CARE: CARED.set(tile, 1),
        Op.COLLECT_FERTILIZER: MANURE.set(tile, 0),
    }
    for candidate_op, result in results.items():
        tile = jnp.where(op == candidate_op, result, tile)
    return tile


def gains_from_water(tile: Tile) -> Mask:
    """Return whether watering adds yield to `tile`: a single-harvest crop in the second half of its life."""
    age, last_age = AGE.get(tile), get_species_value("last_yield_age", tile)
    return _is_single_harvest(tile) & (2 * age >= last_age) & (age <= last_age)


def apply_rot(tile: Tile, hour: IntArray, turns_per_day: IntArray) -> Tile:
    """Return `tile` after the rot at `hour`.

    An overripe plant loses one yield every second step, and becomes a weed when it has none left.
    """
    days_overripe = AGE.get(tile) - get_species_value("last_yield_age", tile) - 1
    is_overripe = is_plant(tile) & (days_overripe >= 0)
    is_even_step = ((days_overripe * turns_per_day + hour) & 1) == 0
    rots_now = is_overripe & is_even_step
    rotted = jnp.where(YIELD.get(tile) > 1, tile - YIELD.pack(1), int(Kind.WEED))
    return jnp.where(rots_now, rotted, tile)


def will_perish(tile: Tile) -> Mask:
    """Return whether `tile` would be lost tonight, at its second night in a row without water or feed."""
    return (NEGLECTED.get(tile) == 1) & (TENDED.get(tile) == 0)


def apply_night(tile: Tile) -> Tile:
    """Return `tile` at the start of the next day, before any weeds are drawn."""
    tended = TENDED.get(tile)
    aged = TENDED.set(NEGLECTED.set(tile + AGE.pack(1), 1 - tended), 0)
    is_due = is_yield_due(aged)

    # A plant yields one item, or two if it was watered and fertile.
    is_in_season = AGE.get(aged) <= get_species_value("last_yield_age", tile)
    plant = _add_yield(aged, (is_due & is_in_season) * (1 + tended * is_fertile(tile)))

    # An animal yields one item, plus its bonus if it was fed. Feed and care together add to the next bonus.
    bonus = CARE_BONUS.get(tile)
    animal = _add_yield(aged, is_due * (1 + tended * bonus))
    animal = CARE_BONUS.set(animal, jnp.where(is_due, 0, bonus) + tended * CARED.get(tile))
    animal = MANURE.set(CARED.set(animal, 0), 1)

    # A plant that perishes leaves a weed, and an animal its pen.
    survived = jnp.where(is_plant(tile), plant, animal)
    perished = jnp.where(is_plant(tile), int(Kind.WEED), get_species_value("pen", tile))
    return jnp.where(is_alive(tile), jnp.where(will_perish(tile), perished, survived), tile)


def is_yield_due(tile: Tile) -> Mask:
    """Return whether the age of `tile` is its first yield age plus a multiple of a nonzero yield interval."""
    days_since_first = AGE.get(tile) - get_species_value("first_yield_age", tile)
    interval = get_species_value("interval", tile)
    is_due = jnp.zeros(tile.shape, bool)
    # One test for each constant interval, because SIMD integer division needs a constant divisor.
    for days in _YIELD_INTERVALS:
        is_due |= (interval == days) & (days_since_first.astype(jnp.uint32) % days == 0)
    return is_due & (days_since_first >= 0)


def _is_single_harvest(tile: Tile) -> Mask:
    return is_member(_SINGLE_HARVEST_KINDS, KIND.get(tile))


def _apply_water(tile: Tile) -> Tile:
    return TENDED.set(_add_yield(tile, gains_from_water(tile) * (1 + is_fertile(tile))), 1)


def _add_yield(tile: Tile, gain: IntArray) -> Tile:
    return YIELD.set(tile, jnp.minimum(YIELD.get(tile) + gain, get_species_value("max_yield", tile)))
