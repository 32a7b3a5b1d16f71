"""The official engine, called without its runner, which spends most of its time copying the state."""

import contextlib
import functools
import io
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from types import ModuleType
from typing import Any

from verdax.envs.common.errors import VerdaxError
from verdax.envs.kaggriculture.catalog import ENGINE_VERSION

OFFICIAL_INSTALL_COMMAND = f"pip install kaggle-environments=={ENGINE_VERSION}"


@functools.cache
def import_official_package() -> ModuleType:
    """Import `kaggle_environments`, or raise a `VerdaxError` that says how to install it."""
    try:
        # The import prints a line for each of its other games that lacks a dependency.
        with contextlib.redirect_stdout(io.StringIO()):
            return import_module("kaggle_environments")
    except ModuleNotFoundError:
        raise VerdaxError(f"This needs the official engine: {OFFICIAL_INSTALL_COMMAND}") from None


def import_official_rules() -> ModuleType:
    """Import the module that implements Kaggriculture in `kaggle_environments`."""
    return import_module(f"{import_official_package().__name__}.envs.kaggriculture.kaggriculture")


class OfficialGame:
    """One game on the official `interpreter`, or on a substitute, which mutates one state in place."""

    def __init__(
        self, seed: int, configuration: Mapping[str, Any], interpreter: Callable[..., Any] | None = None
    ) -> None:
        self._env = import_official_package().make("kaggriculture", {**configuration, "seed": seed})
        self._interpreter = interpreter or import_official_rules().interpreter
        # The runner's copies have separated the fields that both players share. Initializing the
        # observations again makes them the same objects.
        self._player_states = self._env.state
        for player_state in self._player_states:
            time_bank = player_state.observation.remainingOverageTime
            player_state.observation = type(player_state.observation)(remainingOverageTime=time_bank, step=0)
        self._interpreter(self._player_states, self._env)

    @property
    def done(self) -> bool:
        """Whether the game has ended."""
        return self._env.done

    def get_reward(self, player: int) -> float:
        """Return the current reward of `player`."""
        return float(self._player_states[player].reward)

    def step(self, actions: Sequence[Any]) -> None:
        """Apply `actions`, one official action per player."""
        for player_state, action in zip(self._player_states, actions, strict=True):
            player_state.action = action
        self._interpreter(self._player_states, self._env)
        self._player_states[0].observation.step += 1

    def observation(self, player: int) -> dict[str, Any]:
        """Return the observation of `player`, like `Game.observation`. The next step mutates its values."""
        return {**self._player_states[player].observation, "step": self._player_states[0].observation.step}
