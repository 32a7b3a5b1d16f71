"""The hummingbird's task, for one bird or a flock."""

from collections.abc import Mapping
from typing import Any, cast

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, UInt8

from verdax.envs.adapters.task import Info, Task, validate_integer
from verdax.envs.common.errors import VerdaxError
from verdax.envs.common.trees import index_tree
from verdax.envs.contract import Environment
from verdax.envs.hummingbird.engine import State
from verdax.envs.hummingbird.env import Hummingbird
from verdax.envs.hummingbird.factory import FixedLevelHummingbird, create_environment, select_levels
from verdax.envs.hummingbird.flock import FlockState
from verdax.envs.hummingbird.flock_env import Flock
from verdax.envs.hummingbird.level import Level
from verdax.envs.hummingbird.rendering import DECISION_SECONDS


class HummingbirdTask(Task):
    """The hummingbird, with the environment's own observations and actions."""

    agent_prefix = "bird"
    render_fps = round(1 / DECISION_SECONDS)  # real time
    reset_options = ("radius", "density", "levels", "level")

    env: Hummingbird | Flock

    @staticmethod
    def convert_observation(
        env: Environment, state: State | FlockState, observation: Float[Array, "*env player value"]
    ) -> tuple[Float[Array, "*env player value"], Info]:
        """Return `observation` clipped to its spec, and each bird's score in `state`."""
        spec = env.get_observation_spec()
        clipped = jnp.clip(observation, spec.minimum, spec.maximum)  # a unit vector can round past 1
        score = (
            state.collected[..., None] if isinstance(state, State) else cast(Flock, env).compute_score(state)
        )
        return clipped.astype(jnp.float32), {"score": score.astype(jnp.float32)}

    def apply_reset_options(self, options: Mapping[str, Any]) -> Environment:
        """Return `env` on the levels that `options` select. `level` is a `Level`, or an index of its own."""
        task = self.env.task if isinstance(self.env, Flock) else self.env
        options = {name: value for name, value in options.items() if value is not None}
        if not options:
            return self.env
        if "level" in options:
            if "levels" in options:
                raise VerdaxError("`reset` takes the option `level` or `levels`, not both")
            options["levels"] = _resolve_level(task, options.pop("level"))
        task = select_levels(task, **options)
        return self.env.replace(task=task) if isinstance(self.env, Flock) else task

    def render_frame(self, state: State | FlockState) -> UInt8[np.ndarray, "row column 3"]:
        """Draw the level of `state` from above."""
        from verdax.envs.hummingbird.frames import render_frame

        return render_frame(state)


def create_hummingbird_task(**options: Any) -> HummingbirdTask:
    """Return the task of `make("hummingbird", **options)`, in which the caller controls every bird."""
    env = create_environment(**options)
    return HummingbirdTask(env, jnp.arange(env.players))


def _resolve_level(task: Hummingbird, level: Any) -> Level:
    if isinstance(level, Level):
        return level
    if not isinstance(task, FixedLevelHummingbird):
        raise VerdaxError(f"`level` must be a Level, not {level!r}; an index needs `levels` in `make`")
    return index_tree(task.levels, validate_integer("level", level, 0, len(task.levels.seed) - 1))
