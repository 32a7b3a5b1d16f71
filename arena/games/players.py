"""The kinds of player that `play` accepts."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum

import numpy as np
from jaxtyping import Int

from verdax.agents.agent import Agent, Remembering
from verdax.agents.kaggriculture.planner.agent import Planner
from verdax.arena.submissions import Submission


class RecordedPlayer(Enum):
    """The player who had the same seat in the fixture's recording."""

    GHOST = "recorded"  # repeats the commands as they were executed, and may borrow money for them
    VERBATIM = "verbatim"  # repeats the commands as they were given, without credit; used to extract ghosts


@dataclass(frozen=True, eq=False)
class CommandPlayer:
    """Repeats the commands that its seat gave in an earlier match on the same fixtures, without credit.

    `play` accepts it, but it is no `Player`, because it cannot play any other fixtures.
    """

    commands: Sequence[Int[np.ndarray, "step player row"]]  # by game index


Player = Agent | Remembering | Planner | Submission | RecordedPlayer
