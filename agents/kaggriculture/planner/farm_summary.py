"""The farm's current resources, and its future yields if nothing more is built."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from verdax.agents.kaggriculture.planner.yields import (
    YieldProfile,
    compute_farm_profile,
    get_planting_profiles,
)
from verdax.agents.kaggriculture.script.context import MAX_UNITS
from verdax.agents.kaggriculture.script.yield_tables import FIRST_YIELD_AGES, HORIZON
from verdax.envs.kaggriculture.catalog import LAND_COSTS, PRODUCTS, QUADRANTS, Item, Kind
from verdax.envs.kaggriculture.engine.rules import Rules
from verdax.envs.kaggriculture.observation import OWN, Observation

_WORKING_FRACTION = 5 / 6  # of a unit's turns; the rest are spent leaving the shed and waiting


class FarmSummary(NamedTuple):
    """The planner's inputs from its own farm."""

    profile: YieldProfile  # today's flows include the products in the shed and the bags
    day_fractions: Float[np.ndarray, " day"]  # of each day that is still to be played
    money: int
    tile_count: int  # owned
    tiles_per_quadrant: int
    land_costs: Int[np.ndarray, " purchase"]  # dollars for each quadrant that is still for sale
    wages: Int[np.ndarray, " hand"]  # dollars for each hire of a day
    turns_per_unit: float  # of work, in a full day
    shed_capacity: int

    @classmethod
    def from_observation(cls, rules: Rules, observation: Observation) -> "FarmSummary":
        """Summarize the own farm of the unbatched `observation`, for at most `HORIZON` days."""
        turns_per_day, hour = int(rules.turns_per_day), int(observation.hour)
        end_step = hour + int(observation.steps_left)  # counted from the start of today
        day_count = min(-(-end_step // turns_per_day), HORIZON)
        day_boundaries = (np.arange(day_count + 1) * turns_per_day).clip(hour, end_step)
        day_fractions = np.diff(day_boundaries) / turns_per_day

        items = np.asarray(observation.shed + observation.bags.sum(axis=0))
        unplaced = np.concatenate([observation.seeds, items[Item.GOOSE :]]) * (day_count > FIRST_YIELD_AGES)
        profile = compute_farm_profile(np.asarray(observation.tiles[OWN]), day_count)
        tile_count = int((observation.tiles[OWN] != Kind.LOCKED).sum())
        # The script assigns the free tiles to the stock that is already bought, animals first.
        free_tile_count = max(tile_count - int(profile.tiles[0].sum()), 0)
        placed = np.diff(unplaced[::-1].cumsum().clip(max=free_tile_count), prepend=0)[::-1]
        for total, by_start in zip(profile, get_planting_profiles(day_count), strict=True):
            total += np.einsum("k,k...", placed, by_start[0])
        profile.flows[0] += items[: len(PRODUCTS)]
        profile.work[0] *= day_fractions[0]
        return cls(
            profile=profile,
            day_fractions=day_fractions,
            money=int(observation.money[OWN]),
            tile_count=tile_count,
            tiles_per_quadrant=observation.tiles.shape[1] // len(QUADRANTS),
            land_costs=np.array(LAND_COSTS[int(observation.quadrants[OWN]) :], int),
            wages=np.asarray(rules.wages, int)[: min(MAX_UNITS, rules.max_units) - 1],
            turns_per_unit=turns_per_day * _WORKING_FRACTION,
            shed_capacity=int(rules.shed_capacity),
        )

    @property
    def day_count(self) -> int:
        """The number of days that the plan covers, including today."""
        return len(self.day_fractions)

    def project_profile(self, new_tiles: Float[np.ndarray, "day kind"]) -> YieldProfile:
        """Return the farm's profile if `new_tiles` are started."""
        added = (np.einsum("sk,sk...", new_tiles, field) for field in get_planting_profiles(self.day_count))
        return YieldProfile(*map(np.add, self.profile, added))
