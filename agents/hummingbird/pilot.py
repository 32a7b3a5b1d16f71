"""The agent `pilot`: a controller that reads the whole state, to show that a level can be cleared."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Key

from verdax.agents.hummingbird.baselines import (
    Vector3,
    compute_dot,
    compute_force,
    compute_norm,
    normalize_vector,
    scale_into_limits,
    wrap_angle,
)
from verdax.envs.hummingbird.bird import Action
from verdax.envs.hummingbird.engine import State
from verdax.envs.hummingbird.terrain import sample_ground_height
from verdax.envs.hummingbird.vectors import EPSILON, find_smallest, gather_clipped

# Chosen on layouts with seeds from 1,000,000,000 up, which are in no suite. Lengths are in meters.
FEEDING_OFFSET = 0.012  # of the beak's tip from the flower's origin, along the axis
STANDOFF_GAIN = 1.0  # the waypoint moves out along the axis by this multiple of the radial error
MISALIGNMENT_STANDOFF = 0.15  # and by this distance for each unit of alignment below MIN_ALIGNMENT
MIN_ALIGNMENT = 0.6
MAX_STANDOFF = 0.11
BYPASS_RADIUS = 0.16  # from the axis, at which the bird passes a flower that faces away
BYPASS_FADE_DISTANCE = 0.05
POSITION_GAIN = 4.0  # the desired speed per meter to the waypoint
MIN_APPROACH_SPEED = 0.1
TURN_GAIN = 2.0  # the turn command per radian of error
OBSTACLE_MARGIN = 0.15
NEXT_LEG_COST = 100.0  # per meter of penetration, before the path reaches its obstacle
LATER_LEG_COST = 10.0  # and after
GROUND_MARGIN = 0.25
_GROUND_LOOKAHEADS = np.array([0.3, 0.6, 1.0, 1.5], np.float32)
_SIDES = np.array([[1], [-1]], np.float32)  # the two senses of rotation around an obstacle


def compute_pilot_action(state: State, key: Key[Array, ""]) -> Action:
    """Compute the action for one unbatched `state`. `key` is unused.

    The bird turns to face the target flower while it flies around the obstacles, and enters along the axis.
    """
    bird = state.bird
    flower = gather_clipped(state.flowers, state.target_index)
    axis = flower.axis.to_array()
    alignment = -bird.frame.forward.dot(flower.axis)
    offset = _compute_waypoint_offset((bird.beak_tip - flower.origin).to_array(), axis, alignment)
    offset = _avoid_terrain(state, _avoid_obstacles(state, offset))
    velocity = scale_into_limits(POSITION_GAIN * offset + MIN_APPROACH_SPEED * normalize_vector(offset))

    pitch_error = jnp.arcsin(axis[1].clip(-1, 1)) - bird.pitch
    yaw_error = wrap_angle(jnp.arctan2(-axis[0], -axis[2]) - bird.yaw)
    turn = (TURN_GAIN * jnp.stack([pitch_error, yaw_error])).clip(-1, 1)
    return jnp.concatenate([compute_force(velocity, bird.velocity.to_array()), turn])


def _compute_waypoint_offset(tip: Vector3, axis: Vector3, alignment: Float[Array, ""]) -> Vector3:
    """The offset from `tip`, which is relative to the flower's origin, to the next point of the approach."""
    axial = compute_dot(tip, axis)
    radial_offset = tip - axis * axial
    radial = compute_norm(radial_offset)
    standoff = STANDOFF_GAIN * radial + MISALIGNMENT_STANDOFF * (MIN_ALIGNMENT - alignment).clip(0)
    bypass_weight = ((radial.clip(max=BYPASS_RADIUS) / 2 - axial) / BYPASS_FADE_DISTANCE).clip(0, 1)
    waypoint = axis * (FEEDING_OFFSET + standoff.clip(max=MAX_STANDOFF))
    return waypoint + radial_offset / radial * BYPASS_RADIUS * bypass_weight - tip


def _avoid_obstacles(state: State, offset: Vector3) -> Vector3:
    """Turn `offset` along the best horizontal path: straight, or around either side of one obstacle.

    Points are complex numbers x + iz relative to the bird. A path costs its length, plus its penetration
    of the other obstacles.
    """
    position, obstacles = state.bird.position, state.level.obstacles
    goal = lax.complex(offset[0], offset[2])
    centers = lax.complex(obstacles.x - position.x, obstacles.z - position.z)
    bird_distances, goal_distances = abs(centers), abs(goal - centers)
    radii = jnp.where(obstacles.radius > 0, obstacles.radius + OBSTACLE_MARGIN, 0).clip(max=goal_distances)

    def measure_penetration(start: Array, end: Array) -> Array:
        segment, relative = (end - start)[..., None], centers - start[..., None]
        fraction = (relative * segment.conj()).real / ((segment * segment.conj()).real + EPSILON)
        gap = relative - segment * fraction.clip(0, 1)
        return (radii.clip(max=bird_distances) - jnp.sqrt(gap.real**2 + gap.imag**2)).clip(0).sum(axis=-1)

    def compute_tangent_rotation(distances: Array) -> Array:
        cosine = (radii / distances).clip(max=1)
        return cosine + 1j * _SIDES * jnp.sqrt(1 - cosine**2)

    # The unit normals at which each path [side, obstacle] joins and leaves the obstacle's outline.
    entry_normal = -centers / bird_distances * compute_tangent_rotation(bird_distances)
    exit_normal = (goal - centers) / goal_distances * compute_tangent_rotation(goal_distances).conj()
    arc = (_SIDES * jnp.angle(exit_normal * entry_normal.conj())) % math.tau
    entry, exit_point = centers + radii * entry_normal, centers + radii * exit_normal
    lengths = abs(entry) + radii * arc + abs(goal - exit_point)
    origin = jnp.zeros_like(goal)
    later_penetration = measure_penetration(entry, exit_point) - radii * (1 - abs(jnp.cos(arc / 2)))
    later_penetration = later_penetration.clip(0) + measure_penetration(exit_point, goal)
    costs = lengths + NEXT_LEG_COST * measure_penetration(origin, entry) + LATER_LEG_COST * later_penetration
    costs = jnp.where(obstacles.radius > 0, costs, jnp.inf).ravel()

    detour = (1j * _SIDES * entry_normal * lengths).ravel()[find_smallest(costs)]
    is_straight = abs(goal) + NEXT_LEG_COST * measure_penetration(origin, goal) <= costs.min()
    return jnp.where(is_straight, offset, jnp.stack([detour.real, offset[1], detour.imag]))


def _avoid_terrain(state: State, offset: Vector3) -> Vector3:
    """Raise `offset` until the line along it passes GROUND_MARGIN above the terrain ahead."""
    position = state.bird.position
    fractions = _GROUND_LOOKAHEADS / compute_norm(offset[::2])
    x, z = position.x + offset[0] * fractions.clip(max=1), position.z + offset[2] * fractions.clip(max=1)
    rises = (sample_ground_height(state.level.heights, x, z) + GROUND_MARGIN - position.y) / fractions
    return offset.at[1].max(rises.max(where=fractions < 1, initial=-math.inf))
