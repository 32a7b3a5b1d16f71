"""A player's failure in one game."""

from enum import StrEnum
from typing import NamedTuple


class Failure(NamedTuple):
    """The step at which a player failed, and a one-line description of the cause."""

    step: int
    cause: str


class FailureEffect(StrEnum):
    """The consequence of a failure for its game."""

    PASSED = "passed"  # the player passes that turn and continues
    STOPPED = "stopped"  # it passes from then on
    FORFEITED = "forfeited"  # the engine cannot continue, so the game ends
