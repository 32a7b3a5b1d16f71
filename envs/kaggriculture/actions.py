"""Conversion between official action dicts and packed commands. Exported agents include this module."""

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from verdax.envs.kaggriculture.bitfields import AMOUNT, ITEM, OP, UNREADABLE_AMOUNT, UNREADABLE_OP, command
from verdax.envs.kaggriculture.catalog import (
    CROPS,
    ITEMS,
    MAX_ORDER_AMOUNT,
    NO_ITEM,
    TRADED_ITEMS,
    Item,
    Op,
    Trade,
)

if TYPE_CHECKING:  # jaxtyping is not installed on Kaggle
    from jaxtyping import Int

EncodedAction = tuple[list[int], list[int]]  # unit commands and orders

_OPS_BY_NAME = {op.name: int(op) for op in Op}
_TRADES_BY_NAME = {trade.name: int(trade) for trade in Trade if trade != Trade.NONE}
_ITEMS_BY_NAME = {item.name: int(item) for item in Item}
_PLANT, _PLACE = int(Op.PLANT), int(Op.PLACE)  # operations below PLANT take no item


def encode_action(action: Any, max_orders: int) -> EncodedAction:
    """Pack one player's official `action` into unpadded unit commands and at most `max_orders` orders.

    A malformed part has the effect that it has in the official engine.
    """
    if not isinstance(action, dict):
        return [], []
    hands, market = action.get("hands"), action.get("market")
    requests = [action.get("farmer"), *hands] if isinstance(hands, list) else [action.get("farmer")]
    try:
        units = [_encode_unit_command(request) for request in requests]
        orders = [_encode_order(order) for order in market[:max_orders]] if isinstance(market, list) else []
    except (TypeError, OverflowError):
        return [UNREADABLE_OP], []  # the farmer always exists, so this always stops the game
    return units, orders


def stack_commands(
    encoded: Sequence[EncodedAction], max_units: int, max_orders: int
) -> "Int[np.ndarray, 'action row']":
    """Stack the `encoded` actions, each padded to `max_units` unit commands and then `max_orders` orders."""
    commands: list[int] = []
    for units, orders in encoded:
        commands += units if len(units) <= max_units else _truncate_unit_commands(units, max_units)
        commands += [0] * (max_units - len(units))
        commands += orders
        commands += [0] * (max_orders - len(orders))
    return np.array(commands, np.int32).reshape(len(encoded), max_units + max_orders)


def decode_action(units: Sequence[int], orders: Sequence[int]) -> dict[str, Any]:
    """Return the official action dict for one player's packed `units` and `orders`.

    Trailing PASS commands and empty slots are omitted. An empty slot before a used one stays as `[]`.
    """
    farmer, *hands = (_decode_unit_command(int(packed)) for packed in units)
    market = [_decode_order(int(packed)) for packed in orders]
    while hands and hands[-1] == ["PASS"]:
        hands.pop()
    while market and not market[-1]:
        market.pop()
    return {"farmer": farmer, "hands": hands, "market": market}


def _truncate_unit_commands(units: list[int], max_units: int) -> list[int]:
    """Drop the commands past `max_units`. Their PLANT requests still count against the seeds."""
    kept = units[:max_units]
    for packed, request_count in Counter(units[max_units:]).items():
        if OP.get(packed) == _PLANT and packed in kept:
            kept[kept.index(packed)] += AMOUNT.pack(min(request_count, AMOUNT.max_value - 1))
    return kept


def _encode_unit_command(request: Any) -> int:
    if not isinstance(request, list) or not request:
        return 0
    try:
        op = _OPS_BY_NAME.get(request[0], 0)
    except TypeError:
        return UNREADABLE_OP
    if op < _PLANT:
        return op
    if len(request) < 2:
        return 0
    if op == _PLANT:
        # An unhashable crop raises here, as it does officially, whether or not the hand exists.
        crop = _ITEMS_BY_NAME.get(request[1], NO_ITEM)
        return command(op, crop) if crop < len(CROPS) else 0

    try:
        amount = min(max(int(request[2]), 0), UNREADABLE_AMOUNT - 1) if len(request) > 2 else 1
    except (TypeError, ValueError, OverflowError):
        amount = UNREADABLE_AMOUNT
    try:
        return command(op, _ITEMS_BY_NAME.get(request[1], NO_ITEM), amount)
    except TypeError:
        # The item is unhashable. A PLACE then always faults; a PICKUP only at the shed, for a nonzero amount.
        if op == _PLACE:
            return UNREADABLE_OP
        return command(op, NO_ITEM, UNREADABLE_AMOUNT if amount else 0)


def _encode_order(order: Any) -> int:
    if not isinstance(order, list) or not order or not isinstance(order[0], str):
        return 0
    op = _TRADES_BY_NAME.get(order[0], 0)
    if op not in TRADED_ITEMS:
        return op
    try:
        name, amount = order[1], int(order[2])
    except (IndexError, TypeError, ValueError):
        return 0
    # The official engine hashes only the names of seeds and animals, so only those raise if unhashable.
    if amount <= 0 or (op <= Trade.BUY_PRODUCT and not isinstance(name, str)):
        return 0
    return command(op, _ITEMS_BY_NAME.get(name, NO_ITEM), min(amount, MAX_ORDER_AMOUNT))


def _decode_unit_command(packed: int) -> list[Any]:
    op, item = OP.get(packed), ITEM.get(packed)
    if op < _PLANT:
        return [Op(op).name]
    if op > _PLACE or item >= len(ITEMS):
        return ["PASS"]
    if op == _PLANT:
        return [Op(op).name, Item(item).name]
    return [Op(op).name, Item(item).name, AMOUNT.get(packed)]


def _decode_order(packed: int) -> list[Any]:
    op, item = OP.get(packed), ITEM.get(packed)
    if op in (Trade.HIRE, Trade.BUY_LAND):
        return [Trade(op).name]
    if item in TRADED_ITEMS.get(op, ()):
        return [Trade(op).name, Item(item).name, AMOUNT.get(packed)]
    return []
