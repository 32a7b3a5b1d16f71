"""The hands that each day's work requires, and their wages."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from verdax.agents.kaggriculture.planner.farm_summary import FarmSummary
from verdax.agents.kaggriculture.planner.yields import YieldProfile

PerDay = Float[np.ndarray, " day"]

DELIVERY_TURNS = 0.35  # to deliver and sell an item that would overflow the shed at night
_OVERTIME_WAGE = 40  # dollars per turn beyond the capacity of all units; it models tasks left undone
_MAX_OVERTIME_TURNS = 200  # that new tiles may add
_SPARE_HANDS = 3  # the work is only an estimate, and the script hires no more hands than it can use


class LabourSupply(NamedTuple):
    """The available turns by wage tier: the farmer, each hand, and then overtime."""

    wages: Float[np.ndarray, "day tier"]  # dollars per turn
    turns: Float[np.ndarray, "day tier"]  # integer values

    @classmethod
    def from_farm(cls, farm: FarmSummary) -> "LabourSupply":
        """Compute the tiers of `farm` for each day of its plan."""
        turns_per_unit = np.ceil(farm.turns_per_unit * farm.day_fractions)[:, None]
        wages = np.concatenate([[0], farm.wages]) / turns_per_unit
        overtime_turns = _MAX_OVERTIME_TURNS + np.ceil(compute_total_work(farm, farm.profile))[:, None]
        return cls(
            wages=np.hstack([wages, wages[:, -1:].clip(_OVERTIME_WAGE)]),
            turns=np.hstack([np.broadcast_to(turns_per_unit, wages.shape), overtime_turns]),
        )

    def compute_payroll(self, work: PerDay) -> PerDay:
        """Compute each day's wages in dollars for `work` turns, filling the tiers in order."""
        turns_worked = np.diff(np.minimum(work[:, None], self.turns.cumsum(axis=1)), prepend=0)
        return (turns_worked * self.wages).sum(axis=1)

    def compute_max_hands(self, work: PerDay) -> Int[np.ndarray, " day"]:
        """Compute each day's hiring limit: the hands that `work` turns require, plus a margin."""
        is_tier_full = self.turns[:, :-2].cumsum(axis=1) < work[:, None]
        return (is_tier_full.sum(axis=1) + _SPARE_HANDS).clip(max=is_tier_full.shape[1])


def compute_total_work(farm: FarmSummary, profile: YieldProfile) -> PerDay:
    """Compute each day's turns for `profile`, including deliveries of what exceeds the shed of `farm`."""
    return profile.work + DELIVERY_TURNS * (profile.harvest_count - farm.shed_capacity).clip(0)
