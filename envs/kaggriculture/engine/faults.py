"""The errors that stop a game early. Compiled code cannot raise, so it sets a flag and freezes the game."""

from collections.abc import Iterator, Sequence
from enum import IntFlag
from typing import SupportsInt

import numpy as np

from verdax.envs.common.errors import VerdaxError
from verdax.envs.kaggriculture.catalog import PLAYER_COUNT
from verdax.envs.kaggriculture.configuration import MONEY_LIMIT
from verdax.envs.kaggriculture.state import BAG_LIMIT, State


class Fault(IntFlag):
    """The flags in `State.fault`."""

    UNREADABLE_ACTION = 1
    TOO_MANY_UNITS = 2
    TOO_MUCH_MONEY = 4
    TOO_MANY_GOODS = 8
    PRICE_UNKNOWN = 16
    OUT_OF_RANDOM_WORDS = 32


_DESCRIPTIONS = {
    Fault.UNREADABLE_ACTION: "the official engine raises on this action: a quantity is not a number, "
    "or a name is a list or dict",
    Fault.TOO_MANY_UNITS: "more hands were hired than the state can hold; raise max_units",
    Fault.TOO_MUCH_MONEY: f"money reached the limit of ${MONEY_LIMIT:,}",
    Fault.TOO_MANY_GOODS: f"a bag exceeded {BAG_LIMIT:,} of one item, or seeds reached {MONEY_LIMIT:,}",
    Fault.PRICE_UNKNOWN: "the market's stock left the range of the price table",
    Fault.OUT_OF_RANDOM_WORDS: "the draw of a shop ran out of random words",
}


def describe_faults(flags: SupportsInt) -> str:
    """Return a one-line description of the `Fault` bits set in `flags`."""
    return "; ".join(_DESCRIPTIONS[fault] for fault in Fault(int(flags)))


def iter_fault_messages(state: State, names: Sequence[str] | None = None) -> Iterator[tuple[int, str]]:
    """Yield the flat index and an error message for each faulted game in `state`. Call it outside `jit`.

    `names` labels the games in the messages; the default is their index.
    """
    faults = np.moveaxis(np.asarray(state.fault), state.player_axis, -1).reshape(-1, PLAYER_COUNT)
    for game_index in np.flatnonzero(faults.any(axis=1)).tolist():
        name = names[game_index] if names else f"Game {game_index}"
        step = np.ravel(state.step)[game_index]
        player = np.flatnonzero(faults[game_index])[0]
        description = describe_faults(faults[game_index, player])
        yield game_index, f"{name}, step {step}, player {player}: {description}"


def check(state: State, names: Sequence[str] | None = None) -> None:
    """Raise `VerdaxError` for the first faulted game in `state`, labelled by `names`. Not for `jit`."""
    for _, message in iter_fault_messages(state, names):
        raise VerdaxError(message)
