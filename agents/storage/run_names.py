"""Agent names that select weights of a run directory: `RUN`, `RUN@best`, `RUN@latest` and `RUN@STEP`."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from verdax.agents.storage.run_settings import SETTINGS_FILE, is_tuning_run
from verdax.envs.common.errors import VerdaxError

_STEP_PATTERN = re.compile(r"[0-9][0-9,_]{0,30}")  # messages print steps with commas


class RunSelection(NamedTuple):
    """A run directory, and the weights in it that a name selects."""

    directory: Path
    step: int | None = None  # of the checkpoint; None for the newest intact one
    # The field of a state that has both: `best` won the evaluations, and `weights` are the latest.
    weights_field: str = "best"


def parse_run_name(name: str | os.PathLike[str]) -> RunSelection | None:
    """Return what `name` selects, or None if it is neither a directory nor a run directory with a selector.

    An existing path has priority, so a directory's own name may contain `@`.
    """
    name = os.fspath(name)
    if os.path.exists(name):  # noqa: PTH110, because `Path.exists` raises for an invalid name
        return RunSelection(Path(name)) if Path(name).is_dir() else None
    prefix, _, selector = name.rpartition("@")
    directory = Path(prefix)
    if not (prefix and os.path.exists(directory / SETTINGS_FILE)):  # noqa: PTH110
        return None
    if is_tuning_run(directory):
        raise VerdaxError(f"{name}: a tuning run plays only its latest parameters; give {prefix}")
    if selector == "best":
        return RunSelection(directory)
    if selector == "latest":
        return RunSelection(directory, weights_field="weights")
    if _STEP_PATTERN.fullmatch(selector):
        return RunSelection(directory, int(re.sub("[,_]", "", selector)), "weights")
    raise VerdaxError(f"{name}: expected best, latest or a checkpoint's step after @, not {selector!r}")
