"""The bird's nine ray sensors."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jaxtyping import Bool, Float, Int

from verdax.envs.hummingbird.engine import State
from verdax.envs.hummingbird.shapes import intersect_sphere
from verdax.envs.hummingbird.terrain import CEILING_HEIGHT, WALL_RADIUS, intersect_terrain
from verdax.envs.hummingbird.vectors import EPSILON, Vector

RAY_LENGTH = 20.0  # meters
FLOWER_RADIUS = 0.04  # rays treat a flower as a sphere
# HIT_SOLID is the ground or an obstacle, and HIT_BOUNDARY the wall or the ceiling.
HIT_FLOWER, HIT_SOLID, HIT_BOUNDARY, HIT_NOTHING = range(4)

# In body coordinates, ordered as in Unity's course: down, the fan from its center (right before left), up.
_FAN_ANGLES = np.radians([0, 20, -20, 40, -40, 60, -60])
_FAN_DIRECTIONS = [(np.sin(angle), 0, np.cos(angle)) for angle in _FAN_ANGLES]
RAY_DIRECTIONS = np.array([(0, -1, 0), *_FAN_DIRECTIONS, (0, 1, 0)])
RAY_ORIGINS = np.array([(0, -0.005, 0.02), *[(0, 0.005, 0.02)] * 8])


class RayHits(struct.PyTreeNode):
    """The first surface that each ray hits."""

    kind: Int[Array, "*ray"]  # one of the HIT_ constants
    distance: Float[Array, "*ray"]  # RAY_LENGTH for a miss


def cast_sensor_rays(state: State) -> RayHits:
    """Cast the nine rays of the bird in one unbatched `state`."""
    bird = state.bird
    origins = bird.position + bird.frame.to_world(*RAY_ORIGINS.T)
    directions = bird.frame.to_world(*RAY_DIRECTIONS.T)
    return jax.vmap(cast_ray, in_axes=(None, 0, 0))(state, origins, directions)


def cast_ray(state: State, origin: Vector, direction: Vector) -> RayHits:
    """Cast one ray in `state` along the unit `direction`, from an `origin` above the island."""
    flower_distances = intersect_sphere(state.flowers.origin, FLOWER_RADIUS, origin, direction)
    flower_distance = jnp.where(state.nectar > 0, flower_distances, jnp.inf).min()
    boundary_distance = _intersect_boundary(origin, direction)
    max_distance = jnp.minimum(boundary_distance, RAY_LENGTH)
    solid_distance = _intersect_solids(state, origin, direction, max_distance, RAY_LENGTH)
    distance = jnp.minimum(jnp.minimum(flower_distance, solid_distance), max_distance)

    kind = jnp.where(boundary_distance <= distance, HIT_BOUNDARY, HIT_NOTHING)
    hits_flower, hits_solid = flower_distance <= distance, solid_distance <= distance
    kind = jnp.where(hits_solid, HIT_SOLID, kind)
    kind = jnp.where(hits_flower, HIT_FLOWER, kind)
    return RayHits(kind, distance)


def is_in_sight(state: State, point: Vector) -> Bool[Array, ""]:
    """Return whether no obstacle or terrain lies between `point` and the bird in one unbatched `state`."""
    offset = point - state.bird.position
    distance = offset.norm()
    hit_distance = _intersect_solids(
        state, state.bird.position, offset.normalize(), distance, 2 * WALL_RADIUS
    )
    return hit_distance >= distance


def _intersect_solids(
    state: State, origin: Vector, direction: Vector, max_distance: Float[Array, ""], ray_length: float
) -> Float[Array, ""]:
    """The distance to the first obstacle, or to the terrain within `max_distance`; infinite for a miss."""
    return jnp.minimum(
        state.obstacles.intersect_ray(origin, direction).min(),
        intersect_terrain(state.level.heights, origin, direction, max_distance, ray_length),
    )


def _intersect_boundary(origin: Vector, direction: Vector) -> Float[Array, ""]:
    """The distance to the wall or the ceiling, whichever the ray hits first."""
    horizontal_squared = direction.x**2 + direction.z**2 + EPSILON
    projection = origin.x * direction.x + origin.z * direction.z
    squared_margin = (WALL_RADIUS**2 - origin.x**2 - origin.z**2).clip(0)
    wall = (jnp.sqrt(projection**2 + horizontal_squared * squared_margin) - projection) / horizontal_squared
    ceiling = jnp.where(direction.y > 0, (CEILING_HEIGHT - origin.y).clip(0) / direction.y, jnp.inf)
    return jnp.minimum(wall, ceiling)
