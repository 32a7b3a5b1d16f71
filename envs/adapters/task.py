"""What an adapter needs from an environment beyond the contract: its specs, conversions and frames."""

from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import numpy as np
from flax import struct
from jax import Array
from jaxtyping import Int, Key, Shaped, UInt, UInt8

from verdax.envs.common.errors import VerdaxError
from verdax.envs.contract import Environment

Info = dict[str, Any]


class Task(struct.PyTreeNode):
    """An environment, and the seats (player indices) that the caller controls.

    By default the caller exchanges the environment's own observations and actions.
    """

    agent_prefix: ClassVar[str] = "player"  # of PettingZoo's agent names
    render_fps: ClassVar[int]
    reset_options: ClassVar[tuple[str, ...]] = ()  # the names that `apply_reset_options` accepts

    env: Environment
    seats: Int[Array, " seat"]

    def get_observation_spec(self) -> Any:
        """Return the spec of one seat's observation, as `convert_observation` returns it."""
        return self.env.get_observation_spec()

    def get_action_spec(self) -> Any:
        """Return the spec of one seat's action, as `build_joint_action` takes it."""
        return self.env.get_action_spec()

    def validate_action(
        self, action: Shaped[np.ndarray, "env seat value"]
    ) -> Shaped[np.ndarray, "env seat value"]:
        """Return `action` in the dtype of its spec, or raise `VerdaxError`. Runs on the host."""
        if not np.isfinite(action).all():
            raise VerdaxError("action must be finite, but contains NaN or infinity")
        return action.astype(np.float32)

    @staticmethod
    def convert_observation(env: Environment, state: Any, observation: Any) -> tuple[Any, Info]:
        """Return the adapter's observation and info for the `state` of `env` and its native `observation`.

        All arrays of the result start with the axes `[env, player]`.
        """
        return observation, {}

    def apply_reset_options(self, options: Mapping[str, Any]) -> Environment:
        """Return the environment that starts the episodes of a `reset` with `options`."""
        return self.env

    def render_frame(self, state: Any) -> UInt8[np.ndarray, "row column 3"]:
        """Draw one unbatched `state` of NumPy arrays as an RGB image."""
        raise NotImplementedError

    def build_joint_action(self, state: Any, observation: Any, action: Shaped[Any, "env seat value"]) -> Any:
        """Return the argument of `env.step` for the caller's `action`, given `state` and `observation`."""
        return action

    def add_action_mask(self, info: Info) -> Info:
        """Return one seat's `info`, with a mask for the action space's `sample` if the task has one."""
        return info


def seeds_to_keys(seed_words: UInt[Any, "env 2"]) -> Key[Array, " env"]:
    """Return `jax.random.key` of each 64-bit seed in `seed_words`, whose high 32 bits come first."""
    return jax.random.wrap_key_data(seed_words, impl="threefry2x32")


def validate_integer(name: str, value: Any, minimum: int, maximum: int = 2**31 - 1) -> int:
    """Return `value` of the parameter `name` as an `int` from `minimum` to `maximum`, or raise an error."""
    is_integer = isinstance(value, int | np.integer) and not isinstance(value, bool)
    if not is_integer or not minimum <= value <= maximum:
        raise VerdaxError(f"{name} must be an integer from {minimum} to {maximum:,}, not {value!r}")
    return int(value)
