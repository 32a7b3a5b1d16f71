"""The yields and inputs of each crop and animal by age, assuming full care."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Int

from verdax.envs.kaggriculture.array_ops import select_row
from verdax.envs.kaggriculture.bitfields import AGE, KIND
from verdax.envs.kaggriculture.catalog import CROPS, FERTILIZER_DAYS, PRODUCTS, SPECIES, Item, Kind, Species
from verdax.envs.kaggriculture.engine import tiles

KIND_COUNT = len(SPECIES)
HORIZON = 30  # days that the script looks ahead
STAGE_COUNT = 18  # the number of ages with distinct future yields
CALENDAR_DAYS = 13  # the minimum number of days that a yield calendar covers
_YIELD_PERIOD = 6  # days after which every animal's yields repeat
_REPLANTED_KINDS = Kind.WHEAT, Kind.CARROT  # short-lived, so a forecast assumes that they are sown again


def get_harvest_age(species: Species) -> int:
    """Return the age of the last harvest of `species`. A single-harvest crop is harvested once it is full."""
    if species.interval:
        return species.last_yield_age
    full_age = (species.last_yield_age + 1) // 2 + species.max_yield - 2
    return max(species.first_yield_age, min(full_age, species.last_yield_age))


def compute_yields(kind: Kind, day_count: int) -> Int[np.ndarray, " age"]:
    """Compute the items harvested from a tile of `kind` at each age below `day_count`."""
    species, age = SPECIES[kind], np.arange(day_count)
    if not species.interval:
        return (age == get_harvest_age(species)) * species.max_yield
    is_due = (age >= species.first_yield_age) & ((age - species.first_yield_age) % species.interval == 0)
    if species.pen:
        return is_due * np.where(age == species.first_yield_age, species.max_yield, 1 + species.interval)
    return is_due * (age <= species.last_yield_age) * 2


def compute_early_yields(kind: Kind, day_count: int) -> Int[np.ndarray, " age"]:
    """Compute the yield of `kind` if the season ends before its harvest, at each age below `day_count`."""
    species, age = SPECIES[kind], np.arange(day_count)
    watering_count = age + 1 - (species.last_yield_age + 1) // 2
    is_early = (age >= species.first_yield_age) & (age < get_harvest_age(species)) & (not species.interval)
    return is_early * (1 + 2 * watering_count)


def compute_item_flows(kind: Kind, day_count: int, replanted: bool = False) -> Int[np.ndarray, "age product"]:
    """Compute the items that `kind` produces (positive) and consumes (negative) at ages below `day_count`.

    With `replanted`, a short-lived crop is sown again after each harvest.
    """
    species, flows = SPECIES[kind], np.zeros((day_count, len(PRODUCTS)), np.int32)
    flows[:, kind] = compute_yields(kind, day_count)
    if species.pen:
        flows[:, Item.WHEAT] = -1
        flows[1:, Item.FERTILIZER] = 1
    elif species.interval:
        fertilizing_period = -(-FERTILIZER_DAYS // species.interval) * species.interval
        flows[species.first_yield_age - 1 : species.last_yield_age : fertilizing_period, Item.FERTILIZER] = -1
    elif kind in _REPLANTED_KINDS:
        flows[species.first_yield_age, Item.FERTILIZER] = -1
    if replanted and kind in _REPLANTED_KINDS:
        flows[1:] = np.resize(flows[1 : get_harvest_age(species) + 1], flows[1:].shape)
    return flows


LIFESPANS = np.array(
    [HORIZON if species.pen else get_harvest_age(species) for species in SPECIES.values()], np.int32
)
FIRST_YIELD_AGES = np.array([species.first_yield_age for species in SPECIES.values()], np.int32)
IS_ANIMAL = np.arange(KIND_COUNT) >= len(CROPS)


def get_growth_stage(tile: Int[Array, "*shape"]) -> Int[Array, "*shape"]:
    """Return an age below `STAGE_COUNT` that has the same future yields as the age of `tile`."""
    age = AGE.get(tile)
    period_count = jnp.maximum(age - (STAGE_COUNT - _YIELD_PERIOD), 0).astype(jnp.uint32) // _YIELD_PERIOD
    return jnp.where(
        tiles.is_plant(tile), jnp.minimum(age, STAGE_COUNT - 1), age - _YIELD_PERIOD * jnp.int32(period_count)
    )


def get_yield_calendar(tile: Int[Array, "*shape"], days_left: Int[Array, "..."]) -> Int[Array, "*shape"]:
    """Return a bitmask of the nights within `days_left` on which `tile` yields. Bit 0 is tonight."""
    masks_by_kind = []
    for kind, species in SPECIES.items():
        yield_ages = np.flatnonzero(compute_yields(kind, STAGE_COUNT + CALENDAR_DAYS))
        masks_by_kind.append(sum(1 << int(age) for age in yield_ages) if species.interval else 0)
    calendar = lax.shift_right_logical(select_row(masks_by_kind, KIND.get(tile)), get_growth_stage(tile) + 1)
    return calendar & ((1 << jnp.minimum(days_left, HORIZON)) - 1)
