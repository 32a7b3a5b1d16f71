"""A tile's daily yields, inputs and work, derived from the script's yield tables."""

import functools
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from verdax.agents.kaggriculture.script.yield_tables import (
    HORIZON,
    KIND_COUNT,
    LIFESPANS,
    compute_early_yields,
    compute_item_flows,
)
from verdax.envs.kaggriculture.bitfields import AGE, KIND, MANURE, TENDED, YIELD
from verdax.envs.kaggriculture.catalog import PRODUCTS, SPECIES, Item, Kind

# The fraction of a full yield that the script harvests, by kind.
_YIELD_FRACTIONS = np.array([0.66, 0.7, 0.85, 0.9, 0.97, 0.9, 0.92, 0.92])
_WALK_TURNS = 1.8  # per visit to a tile, including its share of the trips to the shed
ITEM_RESOLUTION = 10  # yields are rounded to tenths of an item


class YieldProfile(NamedTuple):
    """The daily item flows, work and land use of one tile, or their sums over several tiles."""

    flows: Float[np.ndarray, "*lead day product"]  # items produced; negative for feed and fertilizer consumed
    work: Float[np.ndarray, "*lead day"]  # turns
    tiles: Float[np.ndarray, "*lead day kind"]  # in use at day end

    @property
    def harvest_count(self) -> Float[np.ndarray, "*lead day"]:
        """The total of the items produced on each day."""
        return self.flows.clip(0).sum(axis=-1)


@functools.lru_cache(maxsize=2 * HORIZON)
def get_planting_profiles(day_count: int, replanted: bool = False) -> YieldProfile:
    """Return the profile of a tile of each kind started on each of `day_count` days, as `[start, kind]`.

    With `replanted`, short-lived crops yield as if they were sown again after each harvest.
    """
    profiles = [
        _get_tile_profile(kind, -start, day_count, replanted)
        for start in range(day_count)
        for kind in SPECIES
    ]
    fields = zip(*profiles, strict=True)
    return YieldProfile(*(np.reshape(rows, (day_count, KIND_COUNT, *rows[0].shape)) for rows in fields))


def compute_farm_profile(
    tiles: Int[np.ndarray, " tile"], day_count: int, replanted: bool = False
) -> YieldProfile:
    """Sum the profiles of all living `tiles` over `day_count` days. Today's flows are read from the tiles."""
    farm = YieldProfile(
        np.zeros((day_count, len(PRODUCTS))), np.zeros(day_count), np.zeros((day_count, KIND_COUNT))
    )
    distinct_tiles, counts = np.unique(tiles[KIND.get(tiles) < Kind.EMPTY], return_counts=True)
    for tile, count in zip(distinct_tiles.tolist(), counts.tolist(), strict=True):
        kind, age = Kind(KIND.get(tile)), AGE.get(tile)
        profile = _get_tile_profile(kind, age, day_count, replanted)
        flows = profile.flows.copy()
        if SPECIES[kind].interval or age > LIFESPANS[kind]:
            flows[0, kind] = YIELD.get(tile)
        if SPECIES[kind].pen:
            flows[0, Item.WHEAT] *= 1 - TENDED.get(tile)
            flows[0, Item.FERTILIZER] = MANURE.get(tile)
        for total, values in zip(farm, profile._replace(flows=flows), strict=True):
            total += count * values
    return farm


@functools.lru_cache(maxsize=1 << 14)
def _get_tile_profile(kind: Kind, age_today: int, day_count: int, replanted: bool = False) -> YieldProfile:
    """Return one tile's profile. `age_today` is negative for a tile that is started later."""
    species, age_count = SPECIES[kind], max(age_today + day_count, HORIZON)
    age = np.arange(age_count)
    flows = compute_item_flows(kind, age_count, replanted).astype(float)
    last_age = age_today + day_count - 1
    if not replanted:
        flows[last_age, kind] += compute_early_yields(kind, age_count)[last_age]
    flows[:, kind] = (flows[:, kind] * _YIELD_FRACTIONS[kind] * ITEM_RESOLUTION).round() / ITEM_RESOLUTION

    if species.pen:
        flows[last_age, Item.WHEAT] = 0  # the last day has no night
        is_alive = np.ones(age_count, bool)
        # Each flow is a task, as is the daily care. Building and filling the pen are two more.
        task_count = (flows != 0).sum(axis=1) + 1 + 2 * (age == 0)
    else:
        is_alive = age < LIFESPANS[kind]
        if not (species.interval or replanted):
            is_alive[last_age] &= not flows[last_age, kind]  # harvested early
            flows[:, Item.FERTILIZER] = 0  # it costs about what it adds, so `_YIELD_FRACTIONS` omits both
        # A plant needs water every other day to survive, and water adds yield in the second half of its life.
        gains_from_water = (2 * age >= species.last_yield_age) & (species.interval < 2)
        is_watered = ((age % 2 == 0) | gains_from_water) & (age <= LIFESPANS[kind])
        task_count = (flows != 0).sum(axis=1) + is_watered + (age == 0)

    age_by_day = age_today + np.arange(day_count)

    def index_by_day(by_age: np.ndarray) -> np.ndarray:
        return (by_age[age_by_day.clip(0)].T * (age_by_day >= 0)).T.astype(float)

    return YieldProfile(
        flows=index_by_day(flows),
        work=index_by_day(task_count + _WALK_TURNS * (task_count > 0)),
        tiles=index_by_day(np.outer(is_alive, np.arange(KIND_COUNT) == kind)),
    )
