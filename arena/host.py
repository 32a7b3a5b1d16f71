"""Loading a player by the name that the command line takes. The module's name is part of the API."""

import os
from pathlib import Path

from verdax.agents.common.user_classes import ClassSources
from verdax.agents.kaggriculture.roster import is_submission_name, load_agent
from verdax.arena.games import Player, RecordedPlayer
from verdax.arena.submissions import load_submission
from verdax.envs.common.errors import VerdaxError
from verdax.envs.kaggriculture.official import OVERAGE_SECONDS

DEFAULT_TIME_BANK = float(OVERAGE_SECONDS)


def load_player(
    name: str,
    time_bank: float = DEFAULT_TIME_BANK,
    policy: ClassSources = None,
    *,
    log_directory: str | os.PathLike[str] | None = None,
) -> Player:
    """Load the player called `name`, for `play`.

    Args:
        name: `recorded`, the name of a JAX agent, a run directory, or a Kaggle submission: a `main.py`, its
            directory or its archive.
        time_bank: The seconds that a submission may use in one game beyond its time limit per turn.
        policy: The class that a run of a user's own model needs, as for `load_agent`.
        log_directory: If given, a submission writes its output and traceback to a file there for each game.
    """
    if name == RecordedPlayer.GHOST.value:
        return RecordedPlayer.GHOST
    if not is_submission_name(name):
        return load_agent(name, policy)
    if name.lower().endswith(".json"):
        raise VerdaxError(f"{name} is not an agent; for the script's parameters, give script:{name}")
    return load_submission(Path(name), time_bank, log_directory)
