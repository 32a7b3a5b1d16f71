"""The conditions under which a game needs a new plan."""

import numpy as np

from verdax.agents.kaggriculture.planner.season import PlannedSeason, count_open_shops
from verdax.agents.kaggriculture.script.yield_tables import HORIZON, IS_ANIMAL, KIND_COUNT, LIFESPANS
from verdax.envs.kaggriculture.bitfields import AGE, KIND
from verdax.envs.kaggriculture.catalog import PRODUCTS
from verdax.envs.kaggriculture.observation import OWN, Observation

_OFF_PLAN_TILE_THRESHOLD = 2
# The tolerance for the value of money and goods is the sum of these two.
_ABSOLUTE_TOLERANCE = 300  # dollars
_RELATIVE_TOLERANCE = 0.15
_MAX_PLAN_AGE = HORIZON // 3  # days, for a plan that ends before the season does


def needs_plan(observation: Observation, plan: PlannedSeason) -> bool:
    """Return whether the game of the unbatched `observation` needs a successor to `plan`.

    An empty plan is replaced at once. Any other is replaced only at a day start: if a shop has opened, the
    farm has deviated from it, or it is old and ends before the season does.
    """
    if observation.steps_left <= 0:
        return False
    if not plan.day_count:
        return True
    age = int(observation.day - plan.first_day)
    if observation.hour != 0 or age == 0:
        return False
    ends_early = observation.steps_left > (plan.day_count - age) * observation.turns_per_day
    if (age >= _MAX_PLAN_AGE and ends_early) or count_open_shops(observation) != plan.shop_count:
        return True
    shed_value = np.dot(observation.shed[: len(PRODUCTS)].astype(float), observation.prices)
    net_worth = float(observation.money[OWN]) + shed_value
    error = abs(net_worth - plan.net_worth[_get_previous_day_row(observation, plan)])
    if error > _ABSOLUTE_TOLERANCE + _RELATIVE_TOLERANCE * net_worth:
        return True
    return count_off_plan_tiles(observation, plan) >= _OFF_PLAN_TILE_THRESHOLD


def count_off_plan_tiles(observation: Observation, plan: PlannedSeason) -> int:
    """Sum over kinds the absolute difference between the tiles in `observation` and yesterday's in `plan`.

    `observation` must be at a day start. Crops past their last harvest do not count.
    """
    tiles = np.asarray(observation.tiles[OWN])
    living_tiles = tiles[KIND.get(tiles) < KIND_COUNT]
    kinds, ages = KIND.get(living_tiles), AGE.get(living_tiles)
    counts = np.bincount(kinds[IS_ANIMAL[kinds] | (ages <= LIFESPANS[kinds])], minlength=KIND_COUNT)
    return int(np.abs(counts - plan.stock[_get_previous_day_row(observation, plan)]).sum())


def _get_previous_day_row(observation: Observation, plan: PlannedSeason) -> int:
    return min(int(observation.day - plan.first_day), HORIZON) - 1
