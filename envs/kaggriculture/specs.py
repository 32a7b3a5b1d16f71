"""The specs of one player's observation and commands."""

from typing import Any

import numpy as np

from verdax.envs.kaggriculture.bitfields import BAG_COUNT
from verdax.envs.kaggriculture.catalog import (
    CROPS,
    ITEMS,
    MAX_SHOPS,
    NO_SHOP,
    PLAYER_COUNT,
    PRODUCTS,
    QUADRANTS,
    SHOPS,
)
from verdax.envs.kaggriculture.configuration import MONEY_LIMIT
from verdax.envs.kaggriculture.engine.rules import Rules
from verdax.envs.kaggriculture.observation import ORDERS, Observation
from verdax.envs.kaggriculture.state import Commands
from verdax.envs.specs import ArraySpec


def create_observation_spec(rules: Rules) -> Observation:
    """Return an `Observation` of specs for the concrete `rules`."""
    tile_count = rules.board_size**2
    last_step, turns_per_day = int(rules.last_step), int(rules.turns_per_day)
    shed_capacity = int(rules.shed_capacity)
    return Observation(
        player=_create_spec(0, PLAYER_COUNT - 1),
        day=_create_spec(0, last_step // turns_per_day),
        hour=_create_spec(0, turns_per_day - 1),
        steps_left=_create_spec(0, last_step),
        turns_per_day=_create_spec(0, turns_per_day),
        tiles=_create_spec(0, None, PLAYER_COUNT, tile_count),
        quadrants=_create_spec(1, len(QUADRANTS), PLAYER_COUNT),
        money=_create_spec(0, MONEY_LIMIT, PLAYER_COUNT),
        units=_create_spec(1, rules.max_units, PLAYER_COUNT),
        positions=_create_spec(0, tile_count - 1, PLAYER_COUNT, rules.max_units),
        bags=_create_spec(0, BAG_COUNT.max_value, rules.max_units, len(ITEMS)),
        shed=_create_spec(0, shed_capacity, len(ITEMS)),
        room=_create_spec(0, shed_capacity),
        seeds=_create_spec(0, MONEY_LIMIT, len(CROPS)),
        surplus=_create_spec(-MONEY_LIMIT, MONEY_LIMIT, len(PRODUCTS)),
        quotes=_create_spec(0, MONEY_LIMIT, len(ORDERS)),
        shops=_create_spec(NO_SHOP, len(SHOPS) - 1, MAX_SHOPS),
    )


def create_action_spec(rules: Rules) -> Commands:
    """Return a `Commands` of specs for `rules`. The values are packed by `bitfields.command`."""
    return Commands(_create_spec(0, None, rules.max_units), _create_spec(0, None, rules.max_orders))


def _create_spec(minimum: int, maximum: int | None, *shape: int) -> Any:
    """An int32 spec, typed `Any` because it replaces a field that is annotated as an array."""
    return ArraySpec.create(shape, np.int32, minimum, maximum)
