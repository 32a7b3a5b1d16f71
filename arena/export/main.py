"""A Kaggriculture agent, exported by Verdax."""

import functools
import gc
import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from verdax.arena.export.player import ArchivePlayer


@functools.cache
def _load_player() -> ArchivePlayer:
    return ArchivePlayer(Path(inspect.getfile(agent)).parent)  # the official loader sets no __file__


# The official loader calls the last callable in this file.
def agent(observation: Mapping[str, Any], configuration: Mapping[str, Any]) -> dict[str, Any]:
    """Return the official action for `observation`."""
    # `env.run` keeps every step in this process, so a garbage collection would take longer than any turn.
    was_gc_enabled = gc.isenabled()
    gc.disable()
    try:
        return _load_player().act(observation, configuration)
    finally:
        if was_gc_enabled:
            gc.enable()
