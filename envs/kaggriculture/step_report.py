"""The engine's `Report` of one step of one game, with official names and requests in place of arrays."""

from copy import copy
from itertools import zip_longest
from typing import Any

import msgspec
import numpy as np

from verdax.envs.kaggriculture.actions import EncodedAction
from verdax.envs.kaggriculture.catalog import ITEMS, Op
from verdax.envs.kaggriculture.state import Report


class UnitReport(msgspec.Struct, frozen=True):
    """The effect of the command for the farmer or a hand."""

    command: Any  # as given, such as ["PLANT", "WHEAT"]
    wasted: bool  # it changed nothing, and was neither PASS nor omitted
    carried: int  # items that entered the bag, or left it if negative


class OrderReport(msgspec.Struct, frozen=True):
    """The effect of a market order."""

    order: Any  # as given, such as ["SELL", "WHEAT", 5]
    filled: int = 0  # items, hands or quadrants traded
    dollars: int = 0  # received for a sale, and paid for any other order
    first_price: int | None = None  # None if nothing was filled
    last_price: int | None = None


class PlayerReport(msgspec.Struct, frozen=True):
    """The effects of one step on one player."""

    units: list[UnitReport]  # the farmer, then each entry of the action's `hands`
    orders: list[OrderReport]  # each entry of the action's `market`
    dumped: int  # items sold at $5 or less
    destroyed: dict[str, int]  # by name, the items that exceeded the shed's capacity
    rotted: int  # yield that overripe plants lost
    withered: int  # plants that died unwatered
    escaped: int  # animals that left unfed
    sprouted: list[tuple[int, int]]  # the (x, y) of each empty tile that grew a weed


def create_player_report(
    report: Report, action: Any, encoded: EncodedAction, board_size: int
) -> PlayerReport:
    """Convert `report`, in NumPy arrays without a player axis, for a player's official `action`.

    `encoded` is that action from `encode_action`, which drops malformed and surplus requests.
    """
    requests = action if isinstance(action, dict) else {}
    hands, market = (
        value if isinstance(value := requests.get(key), list) else [] for key in ("hands", "market")
    )
    packed_commands, _ = encoded

    units = []
    for index, (command, packed) in enumerate(zip_longest([requests.get("farmer"), *hands], packed_commands)):
        if packed and index < len(report.wasted):
            units.append(UnitReport(copy(command), bool(report.wasted[index]), int(report.carried[index])))
        else:  # the engine did not receive it
            is_pass = command is None or (isinstance(command, list) and command[:1] in ([], [Op.PASS.name]))
            units.append(UnitReport(copy(command), wasted=not is_pass, carried=0))

    trades = np.transpose([report.filled, report.value, report.first_price, report.last_price]).tolist()
    orders = [
        OrderReport(order, *trades[slot])
        if slot < len(trades) and report.filled[slot]
        else OrderReport(order)
        for slot, order in enumerate(map(copy, market))
    ]
    return PlayerReport(
        units,
        orders,
        dumped=int(report.dumped),
        destroyed={item.name: int(report.destroyed[item]) for item in ITEMS if report.destroyed[item]},
        rotted=int(report.rotted),
        withered=int(report.withered),
        escaped=int(report.escaped),
        sprouted=[
            (tile % board_size, tile // board_size) for tile in np.flatnonzero(report.sprouted).tolist()
        ],
    )
