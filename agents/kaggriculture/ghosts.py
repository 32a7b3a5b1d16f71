"""Ghosts: recorded players that repeat their commands, however the other player now moves the prices.

Three measures keep a ghost's farm as recorded: the random draws are pinned, its orders are clipped to the
amounts that they traded, and any money that it lacks for them is lent.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Int

from verdax.envs.kaggriculture.bitfields import AMOUNT, ITEM, OP, command
from verdax.envs.kaggriculture.catalog import NO_ITEM, Kind, Op, Trade
from verdax.envs.kaggriculture.engine.rules import Rules
from verdax.envs.kaggriculture.luck import Luck
from verdax.envs.kaggriculture.state import UNPINNED, Action, Report, State

COLLAPSE_THRESHOLD = 0.95  # a ghost that repeats a smaller fraction of its recorded work has collapsed
_FAILED_ORDER = command(Trade.SELL, NO_ITEM, 0)  # occupies its slot and trades nothing


class Ghosts(NamedTuple):
    """Both players of one recording. The rows are the units and then the orders."""

    commands: Int[np.ndarray, "step player row"]
    work: Bool[np.ndarray, "step player row"]  # whether the command had an effect and was not a move
    luck: Luck  # the random draws that the recording determines


def count_units(commands: Int[np.ndarray, "step ... row"], rules: Rules) -> int:
    """Count the unit rows that executed `commands` need: one for each unit that exists or gets a command."""
    units, orders = np.split(commands, [-rules.max_orders], axis=-1)
    hires = (OP.get(orders) == Trade.HIRE).sum(axis=-1)
    daily_hires = np.add.reduceat(hires, np.arange(0, len(hires), int(rules.turns_per_day)))
    commanded_rows = np.flatnonzero(units.reshape(-1, units.shape[-1]).any(axis=0))
    return 1 + int(max(daily_hires.max(), commanded_rows.max(initial=0)))


def trim_units(commands: Int[np.ndarray, "*step row"], rules: Rules) -> Int[np.ndarray, "*step row"]:
    """Return `commands` without the unit rows past `rules.max_units`, which must be empty."""
    return np.delete(commands, np.s_[rules.max_units : -rules.max_orders], axis=-1)


def get_executed_commands(action: Action, report: Report) -> Int[Array, "row player batch"]:
    """Return the rows of `action`, with each order's amount replaced by what `report` says was filled."""
    orders = command(OP.get(action.orders), ITEM.get(action.orders), report.filled)
    failed_orders = jnp.where(action.orders == 0, 0, _FAILED_ORDER)
    return jnp.concatenate([action.units, jnp.where(report.filled > 0, orders, failed_orders)])


def get_work_mask(action: Action, report: Report, require_full_fill: bool) -> Bool[Array, "row player batch"]:
    """Return which rows of `action` had an effect according to `report`, moves excluded.

    With `require_full_fill`, an order counts only if its whole amount was traded.
    """
    min_filled = jnp.maximum(AMOUNT.get(action.orders), 1) if require_full_fill else 1
    return jnp.concatenate([(OP.get(action.units) > Op.WEST) & ~report.wasted, report.filled >= min_filled])


def infer_weed_draws(day_start: State, report: Report) -> Int[Array, "tile player batch"]:
    """Return each tile's weed draw, from the `report` of the night that led to `day_start`.

    The draw is 1 if a weed sprouted, 0 if the tile stayed empty, and otherwise unknown: `UNPINNED`.
    """
    return jnp.where(report.sprouted, 1, jnp.where(day_start.tiles == Kind.EMPTY, 0, UNPINNED)).astype(
        jnp.int8
    )
