"""Running an archive's program. This module runs on Kaggle, with whichever JAX and NumPy are installed."""

import json
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np
from jax.extend.backend import get_backend

from verdax.envs.common.errors import VerdaxError
from verdax.envs.kaggriculture.actions import decode_action
from verdax.envs.kaggriculture.observation_parser import parse_private_state, parse_public_state

MANIFEST_FILE = "manifest.json"
PROGRAM_FILE = "program.stablehlo"
ARRAYS_FILE = "arrays.npz"


class ArchivePlayer:
    """The agent in the archive that is unpacked in `directory`. It keeps a memory for each seat."""

    def __init__(self, directory: Path) -> None:
        self._manifest = json.loads((directory / MANIFEST_FILE).read_bytes())
        program = (directory / PROGRAM_FILE).read_bytes()
        backend = get_backend("cpu")
        self._device = backend.local_devices()[0]
        # `jax.export.deserialize` would need flatbuffers, which Kaggle lacks.
        if hasattr(backend, "compile_and_load"):
            self._executable = backend.compile_and_load(program, [self._device])
        else:
            self._executable = backend.compile(program)  # the method's name in older releases of JAX
        with np.load(directory / ARRAYS_FILE) as arrays:
            self._initial_state = {name: arrays[name] for name in self._manifest["state"]}
            self._constants = {
                name: jax.device_put(arrays[name], self._device)
                for name in arrays
                if name not in self._initial_state
            }
        self._memories: dict[int, tuple[int, dict[str, Any]]] = {}  # by seat, with the expected next step

    def act(self, observation: Mapping[str, Any], configuration: Mapping[str, Any]) -> dict[str, Any]:
        """Return the official action for the official `observation` and `configuration`."""
        self._require_same_rules(configuration)
        seat = observation["player"]
        # The opponent's private fields keep their initial values. The agent's observation omits them.
        state = SimpleNamespace(**{name: array.copy() for name, array in self._initial_state.items()})
        board_size, turns_per_day = configuration["boardSize"], configuration["turnsPerDay"]
        parse_public_state(state, observation, board_size, turns_per_day, self._manifest["opening_stock"])
        parse_private_state(state, seat, observation["private"])

        step = int(state.step)
        expected_step, memory = self._memories.get(seat, (None, {}))
        # Any other step belongs to another game, for which the agent starts a new memory.
        is_first_turn = np.bool_(step != expected_step)
        inputs = self._constants | vars(state) | memory | {"seat": np.int32(seat), "first": is_first_turn}
        arguments = jax.device_put([inputs[name] for name in self._manifest["arguments"]], self._device)
        unit_commands, orders, *next_memory = self._executable.execute(arguments)
        self._memories[seat] = step + 1, dict(zip(self._manifest["memory"], next_memory, strict=True))
        return decode_action(np.asarray(unit_commands).tolist(), np.asarray(orders).tolist())

    def _require_same_rules(self, configuration: Mapping[str, Any]) -> None:
        for key, exported_value in self._manifest["configuration"].items():
            if configuration.get(key) != exported_value:
                raise VerdaxError(
                    f"This agent was exported for {key} {exported_value!r}, not {configuration.get(key)!r}; "
                    "export it again with --configuration"
                )
