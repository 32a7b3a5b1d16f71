"""Collision response for the bird's three spheres."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float

from verdax.envs.common.schedule import Schedule, anywhere
from verdax.envs.hummingbird.bird import SPHERE_CENTERS, SPHERE_RADII, TICK_SECONDS, Bird
from verdax.envs.hummingbird.shapes import Capsule, Flower, SurfaceDistance
from verdax.envs.hummingbird.terrain import CEILING_HEIGHT, WALL_RADIUS, Heights, sample_ground
from verdax.envs.hummingbird.vectors import (
    EPSILON,
    Vector,
    find_first_true,
    find_k_smallest,
    gather_clipped,
    tree_where,
)

FRICTION = 0.6
NEARBY_OBSTACLE_COUNT = 3
NEARBY_FLOWER_COUNT = 2
# Even at top speed, every point of a tick's path is within half the beak's radius of a sample.
_PATH_SAMPLE_COUNT = 16
_PATH_FRACTIONS = np.linspace(0, 1, _PATH_SAMPLE_COUNT, dtype=np.float32)

DistanceFunction = Callable[[Vector], SurfaceDistance]
_Sphere = tuple[Any, Any]  # a row of SPHERE_RADII and of SPHERE_CENTERS


class _Motion(NamedTuple):
    position: Vector
    velocity: Vector


_ContactCarry = tuple[_Motion, Bool[Array, ""]]  # with whether a solid has been touched


def find_nearby_obstacles(obstacles: Capsule, point: Vector) -> list[Capsule]:
    """Return the NEARBY_OBSTACLE_COUNT `obstacles` that are nearest to `point`, nearest first."""
    indices = find_k_smallest(obstacles.measure_distance(point).distance, NEARBY_OBSTACLE_COUNT)
    return [gather_clipped(obstacles, index) for index in indices]


def resolve_contacts(
    schedule: Schedule, bird: Bird, heights: Heights, obstacles: list[Capsule], flowers: list[Flower]
) -> tuple[Bird, Bool[Array, ""]]:
    """Push each sphere of `bird` out of `flowers`, `obstacles`, the ground, the wall and the ceiling.

    Returns the bird, and whether it touched anything other than a flower.
    """
    ground = partial(_measure_ground_distance, heights)
    solids: list[DistanceFunction] = [obstacle.measure_distance for obstacle in obstacles]
    solids += [ground, _measure_wall_distance, _measure_ceiling_distance]

    def resolve_sphere(carry: _ContactCarry, sphere: _Sphere) -> tuple[_ContactCarry, None]:
        motion, has_touched = carry
        radius, center = sphere
        offset = bird.frame.to_world(*center)
        motion = _resolve_contact(partial(_measure_flower_distance, flowers), offset, radius, motion)
        for surface in solids:
            if surface is ground:  # a fused gather would recompute every earlier contact for each index
                motion, has_touched = schedule.end_kernel((motion, has_touched))
            penetrates = surface(motion.position + offset).distance < radius
            resolve = partial(_resolve_contact, surface, offset, radius)
            motion = schedule.run_if_needed(anywhere(penetrates), resolve, motion)
            has_touched |= penetrates
        return (motion, has_touched), None

    initial = _Motion(bird.position, bird.velocity), jnp.bool_(False)
    spheres = SPHERE_RADII, SPHERE_CENTERS
    (motion, has_touched), _ = lax.scan(resolve_sphere, initial, spheres, unroll=schedule.unroll)
    return bird.replace(position=motion.position, velocity=motion.velocity), has_touched


def prevent_tunneling(schedule: Schedule, previous: Bird, bird: Bird, flowers: list[Flower]) -> Bird:
    """Move `bird` back towards `previous` if its head or beak passed through one of `flowers`.

    Both spheres are small enough to cross a petal or a stem within one tick.
    """

    def sweep_sphere(motion: _Motion, sphere: _Sphere) -> tuple[_Motion, None]:
        radius, center = sphere
        start = previous.position + previous.frame.to_world(*center)
        path = motion.position + bird.frame.to_world(*center) - start
        distances = _measure_flower_distance(flowers, start + path * _PATH_FRACTIONS).distance
        hit_index = find_first_true(distances < jnp.minimum(radius / 2, distances[0]))

        def stop_before_hit(motion: _Motion) -> _Motion:
            safe_fraction = (hit_index - 1) / (_PATH_SAMPLE_COUNT - 1)
            normal = _measure_flower_distance(flowers, start + path * safe_fraction).normal
            inward, friction = _compute_velocity_losses(motion.velocity, normal)
            stopped = _Motion(
                position=motion.position - path * (1 - safe_fraction),
                velocity=motion.velocity - inward - friction,
            )
            return tree_where(hit_index < _PATH_SAMPLE_COUNT, stopped, motion)

        return schedule.run_if_needed(anywhere(hit_index < _PATH_SAMPLE_COUNT), stop_before_hit, motion), None

    initial = _Motion(bird.position, bird.velocity)
    head_and_beak = SPHERE_RADII[1:], SPHERE_CENTERS[1:]
    motion, _ = lax.scan(sweep_sphere, initial, head_and_beak, unroll=schedule.unroll)
    return bird.replace(position=motion.position, velocity=motion.velocity)


def _resolve_contact(
    surface: DistanceFunction, offset: Vector, radius: Float[Array, ""], motion: _Motion
) -> _Motion:
    """Push the sphere at `offset` from the bird out of `surface`. Without contact, nothing changes."""
    contact = surface(motion.position + offset)
    normal = tree_where(contact.distance < radius, contact.normal, Vector.from_components(0, 0, 0))
    inward, friction = _compute_velocity_losses(motion.velocity, normal)
    position = motion.position + normal * (radius - contact.distance).clip(0) - friction * TICK_SECONDS
    return _Motion(position, motion.velocity - inward - friction)


def _compute_velocity_losses(velocity: Vector, normal: Vector) -> tuple[Vector, Vector]:
    """What a contact removes from `velocity`: the component into the surface, and friction along it."""
    normal_speed = velocity.dot(normal)
    inward_speed = (-normal_speed).clip(0)
    tangential = velocity - normal * normal_speed
    inward = normal * -inward_speed
    friction = tangential * jnp.minimum(FRICTION * inward_speed / (tangential.norm() + EPSILON), 1)
    return inward, friction


def _measure_flower_distance(flowers: list[Flower], point: Vector) -> SurfaceDistance:
    return reduce(SurfaceDistance.select_nearer, (flower.measure_distance(point) for flower in flowers))


def _measure_ground_distance(heights: Heights, point: Vector) -> SurfaceDistance:
    height, normal = sample_ground(heights, point.x, point.z)
    return SurfaceDistance((point.y - height) * normal.y, normal)


def _measure_wall_distance(point: Vector) -> SurfaceDistance:
    to_center = Vector.from_components(-point.x, 0, -point.z)
    return SurfaceDistance(WALL_RADIUS - to_center.norm(), to_center.normalize())


def _measure_ceiling_distance(point: Vector) -> SurfaceDistance:
    return SurfaceDistance(CEILING_HEIGHT - point.y, Vector.from_components(0, -1, 0))
