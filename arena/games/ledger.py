"""What each player traded, by day and kind of order. Only orders change a player's money."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Int

from verdax.envs.common.schedule import get_row, set_row
from verdax.envs.kaggriculture.array_ops import sum_rows
from verdax.envs.kaggriculture.bitfields import ITEM, OP, command
from verdax.envs.kaggriculture.catalog import PLAYER_COUNT, Trade
from verdax.envs.kaggriculture.configuration import MONEY_LIMIT
from verdax.envs.kaggriculture.observation import ORDER_ITEMS, ORDER_OPS, ORDERS
from verdax.envs.kaggriculture.state import Report

DeviceLedger = Int[Array, "day field order player batch"]  # `field` indexes the fields of `Ledger`
_ORDER_CODES = command(ORDER_OPS, ORDER_ITEMS, amount=0)


class Ledger(NamedTuple):
    """The filled orders of a match, from step 0. The `order` axis indexes `observation.ORDERS`.

    An entry saturates at `MONEY_LIMIT`.
    """

    volume: Int[np.ndarray, "game day side order"]  # items, hands or quadrants
    dollars: Int[np.ndarray, "game day side order"]  # received for a sale, and paid for any other order

    @classmethod
    def create_empty(cls, game_count: int, day_count: int) -> "Ledger":
        """Allocate a zeroed ledger for `game_count` games of at most `day_count` days."""
        shape = game_count, day_count, PLAYER_COUNT, len(ORDERS)
        return cls(np.zeros(shape, np.int32), np.zeros(shape, np.int32))


def create_device_ledger(day_count: int, batch_size: int) -> DeviceLedger:
    """Allocate the zeroed ledger of a block of `batch_size` games of `day_count` days."""
    return jnp.zeros((day_count, len(Ledger._fields), len(ORDERS), PLAYER_COUNT, batch_size), jnp.int32)


def record_orders(
    ledger: DeviceLedger, day: Int[Array, ""], orders: Int[Array, "slot player batch"], report: Report
) -> DeviceLedger:
    """Return `ledger` with what `orders` traded, according to `report`, added to row `day`."""
    op = OP.get(orders)
    codes = command(op, jnp.where(op >= Trade.HIRE, 0, ITEM.get(orders)), amount=0)  # these ignore the item
    is_kind = codes[:, None] == _ORDER_CODES[:, None, None]  # [slot, order, player, batch]
    increments = jnp.stack([sum_rows(is_kind * field[:, None]) for field in (report.filled, report.value)])
    # As unsigned integers, so that a sum of 2**31 or more saturates too.
    totals = jnp.minimum(jnp.uint32(get_row(ledger, day) + increments), MONEY_LIMIT)
    return set_row(ledger, day, jnp.int32(totals))
