"""Tape agents by name: `knn:PATH:LABEL`, or `knn+VARIANT:PATH:LABEL`."""

import os
import re
from pathlib import Path

import jax

from verdax.agents.kaggriculture.knn.agent import HybridTapeAgent, ScriptedUnitsTapeAgent, TapeAgent
from verdax.agents.kaggriculture.knn.tape_index import TapeIndex, build_tape_index
from verdax.agents.kaggriculture.script.files import load_shipped_parameters
from verdax.envs.common.errors import VerdaxError
from verdax.envs.kaggriculture.engine.rules import make_rules
from verdax.envs.kaggriculture.replays.loading import load_games
from verdax.envs.kaggriculture.replays.recordings import describe_players

DEFAULT_VARIANT = "12"
MAX_WINDOW = 48
_PLAIN_VARIANT = "0"
_SCRIPT_VARIANT = "script"
_VARIANTS = (_PLAIN_VARIANT, *map(str, range(2, MAX_WINDOW + 1)), _SCRIPT_VARIANT)
_NAME_PATTERN = re.compile(r"knn(?:\+(?P<variant>[^:/]*))?(?::(?P<source>.*))?", re.DOTALL)


def create_tape_agent(tape_index: TapeIndex, variant: str = DEFAULT_VARIANT) -> TapeAgent:
    """Create an agent for `tape_index`. `variant` is "0" for plain k-NN, the hybrid's window, or "script"."""
    _check_variant(variant)
    if variant == _PLAIN_VARIANT:
        return TapeAgent(tape_index, make_rules())
    if variant == _SCRIPT_VARIANT:
        return ScriptedUnitsTapeAgent(tape_index, make_rules(), jax.device_put(load_shipped_parameters()))
    return HybridTapeAgent(tape_index, make_rules(), int(variant))


def is_tape_agent_name(name: str) -> bool:
    """Return whether `name` denotes a tape agent. Without a colon, an existing path takes precedence."""
    return bool(_NAME_PATTERN.fullmatch(name)) and (":" in name or not _path_exists(name))


def load_tape_agent(name: str) -> TapeAgent:
    """Load the recorded games that `name` specifies, and create the agent that follows its player."""
    match = _NAME_PATTERN.fullmatch(name)
    source = (match["source"] or "") if match else ""
    if not match or ":" not in source:
        message = f"{name}: give knn:PATH:LABEL, with the recorded games and the player to follow"
        if _path_exists(games_path := _expand_user(source)):
            message += f"; {describe_players(load_games([games_path], verify=False))}"
        raise VerdaxError(message)
    variant = DEFAULT_VARIANT if match["variant"] is None else match["variant"]
    _check_variant(variant)
    path, label = _split_source(source)
    return create_tape_agent(build_tape_index(load_games([path]), label), variant)


def _check_variant(variant: str) -> None:
    if variant not in _VARIANTS:
        raise VerdaxError(
            f"There is no variant knn+{variant}; after the plus, give {_PLAIN_VARIANT} for plain k-NN, "
            f"a window of 2 to {MAX_WINDOW} turns, or {_SCRIPT_VARIANT}"
        )


def _split_source(source: str) -> tuple[Path, str]:
    """Split `PATH:LABEL`. Both may contain colons, so the path is the longest prefix that exists."""
    for colon in reversed(list(re.finditer(":", source))):
        path = _expand_user(source[: colon.start()])
        if _path_exists(path):
            return Path(path), source[colon.end() :]
    raise VerdaxError(f"There is no file or directory {source.rpartition(':')[0]!r} to load tapes from")


def _path_exists(path: str) -> bool:
    # `Path.exists` raises for a name that is too long, and treats "" as the working directory.
    return os.path.exists(path)  # noqa: PTH110


def _expand_user(path: str) -> str:
    # `Path.expanduser` raises for an unknown user.
    return os.path.expanduser(path)  # noqa: PTH111
