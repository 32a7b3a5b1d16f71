"""`make("hummingbird")`: one bird or several, on generated levels or on given ones."""

import os
from dataclasses import fields
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jaxtyping import Key

from verdax.envs.common.errors import VerdaxError
from verdax.envs.common.keys import to_typed_key
from verdax.envs.common.validation import check_options, validate_settings
from verdax.envs.contract import vmap_leading_axes
from verdax.envs.hummingbird.engine import State
from verdax.envs.hummingbird.env import Hummingbird, make_environment
from verdax.envs.hummingbird.flock_env import Flock
from verdax.envs.hummingbird.flock_settings import FlockMode, FlockOptions
from verdax.envs.hummingbird.generation import generate_level
from verdax.envs.hummingbird.level import Level
from verdax.envs.hummingbird.level_file import load_levels
from verdax.envs.hummingbird.settings import DEFAULT_DENSITY, DEFAULT_RADIUS, HummingbirdOptions
from verdax.envs.hummingbird.vectors import gather_clipped

LevelSource = Level | str | os.PathLike[str]  # one level, a batch, or the path of a level file
_GENERATION_OPTIONS = ("radius", "density")


class FixedLevelHummingbird(Hummingbird):
    """The single bird's environment, whose `reset` samples uniformly from the batch `levels`."""

    levels: Level = struct.field(kw_only=True)

    @jax.jit
    def reset(self, key: Key[Array, "*batch"]) -> State:
        """Return the initial state of one of `levels` for each `key`."""

        def sample_level(key: Key[Array, ""]) -> Level:
            index_key, choice_key, start_key = jax.random.split(key, 3)
            level = gather_clipped(self.levels, jax.random.randint(index_key, (), 0, len(self.levels.seed)))
            level, _ = self.randomize_start(level, choice_key, start_key)
            return level

        key = to_typed_key(key)
        return self.reset_to(vmap_leading_axes(sample_level, key.ndim)(key))


def create_environment(
    birds: int = 1, mode: FlockMode | None = None, levels: LevelSource | None = None, **options: Any
) -> Hummingbird | Flock:
    """Create the environment of `birds` birds, which by default cooperate. `mode` may also be "compete".

    With `levels`, every episode plays one of them. `options` are the fields of `HummingbirdOptions`.
    """
    check_options(options, HummingbirdOptions, create_environment)
    flock = validate_settings(FlockOptions(birds) if mode is None else FlockOptions(birds, mode))
    if flock.birds == 1 and mode is not None:
        raise VerdaxError(f"`mode` is {mode!r}, but `birds` is 1; it needs at least 2")
    task = make_environment(**options)
    if flock.birds > 1 and task.senses.occlusion:
        raise VerdaxError(
            f"`occlusion` needs a single bird, but `birds` is {birds}: a flock observes flowers"
        )
    if levels is not None:
        task = select_levels(task, levels, **{name: options.get(name) for name in _GENERATION_OPTIONS})
    return task if flock.birds == 1 else Flock(task, flock.mode == "cooperate", flock.birds)


def select_levels(
    task: Hummingbird,
    levels: LevelSource | None = None,
    radius: float | None = None,
    density: float | None = None,
) -> Hummingbird:
    """Return `task` on `levels`, or on levels generated with `radius` and `density`, by default its own."""
    values = {field.name: getattr(task, field.name) for field in fields(Hummingbird)}
    changes: dict[str, Any] = {"radius": radius, "density": density}
    changes = {name: value for name, value in changes.items() if value is not None}
    if levels is None:
        validated = validate_settings(HummingbirdOptions(**changes))
        return Hummingbird(**values | {name: getattr(validated, name) for name in changes})
    if changes:
        raise VerdaxError(f"`{next(iter(changes))}` cannot be set with `levels`, which have their own")
    return FixedLevelHummingbird(**values, levels=_to_level_batch(levels))


def _to_level_batch(levels: LevelSource) -> Level:
    """`levels` on the device, with one batch axis. Unlike a file's, a `Level`'s placement is not checked."""
    if isinstance(levels, str | os.PathLike):
        return jax.device_put(load_levels(levels))
    if not isinstance(levels, Level):
        raise VerdaxError(
            f"`levels` must be a Level, a batch of them or a level file's path, not {type(levels).__name__}"
        )
    batch_shape = np.shape(levels.seed)
    if 0 in batch_shape:
        raise VerdaxError("`levels` is an empty batch")

    def flatten_batch(path: Any, leaf: Any, expected: jax.ShapeDtypeStruct) -> Array:
        array, name = np.asarray(leaf), f"levels{jax.tree_util.keystr(path)}"
        if array.shape != (*batch_shape, *expected.shape):
            raise VerdaxError(f"`{name}` has shape {array.shape}, expected {(*batch_shape, *expected.shape)}")
        if not np.isfinite(array).all():
            raise VerdaxError(f"`{name}` contains NaN or infinity")
        return jnp.asarray(array.reshape(-1, *expected.shape).astype(expected.dtype))

    expected_shapes = jax.eval_shape(generate_level, 0, DEFAULT_RADIUS, DEFAULT_DENSITY)
    batch = jax.tree.map_with_path(flatten_batch, levels, expected_shapes)
    if not np.any(levels.flowers.present, axis=-1).all():
        raise VerdaxError("`levels` has a level without flowers")
    return batch
