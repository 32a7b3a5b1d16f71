"""Conversion between the engine's batched states and lists of reference states."""

import jax
import numpy as np

from verdax.envs.hummingbird.bird import Bird
from verdax.envs.hummingbird.vectors import Vector

from . import reference

_create_birds_at_rest = jax.jit(jax.vmap(Bird.create_at_rest))
# The scalar fields that both kinds of state have.
_SCALAR_FIELDS = "target_index", "is_touching", "decisions", "collisions", "first_sip"


def stack_columns(*columns):
    return np.stack(columns, axis=-1).astype(float)


def to_points(vector):
    return stack_columns(vector.x, vector.y, vector.z)


def to_vector(points):
    return Vector(*np.moveaxis(np.float32(points), -1, 0))


def to_reference_levels(levels):
    levels = jax.device_get(levels)
    obstacles, flowers = levels.obstacles, levels.flowers
    obstacle_rows = stack_columns(obstacles.x, obstacles.z, obstacles.radius, obstacles.height)
    flower_rows, flower_axes = stack_columns(flowers.x, flowers.z, flowers.height), to_points(flowers.axis)
    return [
        reference.Level(
            heights=levels.heights[index].astype(float),
            obstacle_rows=obstacle_rows[index][obstacles.radius[index] > 0],
            flower_rows=flower_rows[index][present],
            flower_axes=flower_axes[index][present],
            radius=float(levels.radius[index]),
            density=float(levels.density[index]),
        )
        for index, present in enumerate(flowers.present)
    ]


def to_reference_states(batch, reference_levels):
    batch = jax.device_get(batch)
    bird = batch.bird
    motions = zip(
        to_points(bird.position),
        to_points(bird.velocity),
        stack_columns(bird.pitch, bird.yaw),
        stack_columns(bird.pitch_rate, bird.yaw_rate),
        strict=True,
    )
    return [
        reference.State(
            level,
            *motion,
            nectar=batch.nectar[index, : level.flower_count].copy(),
            **{name: getattr(batch, name)[index].item() for name in _SCALAR_FIELDS},
        )
        for index, (level, motion) in enumerate(zip(reference_levels, motions, strict=True))
    ]


def to_engine_batch(states, initial_batch):
    """Convert reference `states` to one batch. `initial_batch` holds the initial states of their levels."""

    def stack_field(name):
        return np.array([getattr(state, name) for state in states])

    pitch, yaw = np.float32(stack_field("angles")).T
    pitch_rate, yaw_rate = np.float32(stack_field("rates")).T
    bird = _create_birds_at_rest(to_vector(stack_field("position")), pitch, yaw)
    bird = bird.replace(velocity=to_vector(stack_field("velocity")), pitch_rate=pitch_rate, yaw_rate=yaw_rate)
    nectar = np.zeros_like(initial_batch.nectar)
    for row, state in zip(nectar, states, strict=True):
        row[: len(state.nectar)] = state.nectar
    scalars = {name: stack_field(name).astype(getattr(initial_batch, name).dtype) for name in _SCALAR_FIELDS}
    return initial_batch.replace(bird=bird, nectar=nectar, **scalars)
