"""Conversion of one player's official dicts to the arrays that JAX agents take and return."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from verdax.envs.kaggriculture import engine
from verdax.envs.kaggriculture.actions import encode_action, stack_commands
from verdax.envs.kaggriculture.catalog import PLAYER_COUNT
from verdax.envs.kaggriculture.configuration import Configuration
from verdax.envs.kaggriculture.engine.rules import Rules
from verdax.envs.kaggriculture.observation import Observation, observe_player
from verdax.envs.kaggriculture.observation_parser import parse_private_state, parse_public_state
from verdax.envs.kaggriculture.official import wrap_parse_errors
from verdax.envs.kaggriculture.state import Commands, State

_observe_player = jax.jit(observe_player)


def parse_observation(official: Mapping[str, Any], configuration: Configuration, rules: Rules) -> Observation:
    """Return the `official` observation dict as an `Observation`, for the `rules` of `configuration`."""
    state = parse_visible_state(official, configuration, rules)
    return _observe_player(rules, state, np.int32(official["player"]))


def parse_visible_state(
    official: Mapping[str, Any], configuration: Configuration, rules: Rules, seed: int = 0
) -> State:
    """Return a host state of the game `seed` with what `official` shows. The rest is as at step 0."""
    state = jax.tree.map(np.array, engine.reset(rules, seed))
    with wrap_parse_errors("observation"):
        player = official["player"]
        if player not in range(PLAYER_COUNT):
            raise ValueError(f"player must be 0 or 1, not {player!r}")
        opening_stock = configuration.get_opening_stock()
        parse_public_state(state, official, rules.board_size, configuration.turns_per_day, opening_stock)
        parse_private_state(state, player, official["private"])
    return state


def parse_action(official: Any, rules: Rules) -> Commands:
    """Return the `official` action dict as `Commands`. A malformed part has its official effect."""
    (rows,) = stack_commands([encode_action(official, rules.max_orders)], rules.max_units, rules.max_orders)
    return Commands(*map(jnp.asarray, np.split(rows, [rules.max_units])))
