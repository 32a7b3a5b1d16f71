"""The agents `random` and `script`. Both take an observation in the `obs53` layout, and nothing else."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.spatial.transform import Rotation
from jaxtyping import Float, Key

from verdax.envs.hummingbird.bird import ACTION_SIZE, Action
from verdax.envs.hummingbird.observation import TARGET_SOFTENING, split
from verdax.envs.hummingbird.rays import RAY_DIRECTIONS, RAY_LENGTH
from verdax.envs.hummingbird.vectors import EPSILON

# Tuned by random search on layouts with seeds from 1,000,000,000 up. Lengths are in meters.
AXIS_VERTICAL_BIAS = 0.32  # how far a flower's estimated axis leans from the ground's normal to the vertical
STANDOFF_GAIN = 0.86  # the waypoint moves out along the axis by this fraction of the lateral error
MAX_STANDOFF = 0.11
GLIDE_SLOPE = 0.15  # the waypoint rises by this fraction of the horizontal distance
MAX_GLIDE_HEIGHT = 0.65
POSITION_GAIN = 2.7  # the desired speed per meter to the waypoint
MIN_APPROACH_SPEED = 0.14
VELOCITY_GAIN = 3.3  # the force per m/s of velocity error
AVOIDANCE_DISTANCE = 0.75  # ray hits nearer than this are avoided
AVOIDANCE_SPEED = 0.64
AVOIDANCE_REPULSION = 0.3  # the weight of moving away from a hit, relative to climbing
AVOIDANCE_FADE_DISTANCE = 0.64  # avoidance fades out within this distance of the target
CRUISE_PITCH = math.radians(33)
FEEDING_PITCH = math.radians(88)
ALIGNMENT_DISTANCE = 0.3  # within this horizontal distance the bird turns to its feeding orientation
TURN_GAIN = 1.3  # the turn command per radian of error
_UP = np.array([0, 1, 0], np.float32)

Vector3 = Float[Array, "3"]


def sample_random_action(observation: Float[Array, " 53"], key: Key[Array, ""]) -> Action:
    """Sample a uniform action from `key`, ignoring `observation`."""
    return jax.random.uniform(key, (ACTION_SIZE,), minval=-1, maxval=1)


def compute_scripted_action(observation: Float[Array, " 53"], key: Key[Array, ""]) -> Action:
    """Compute a proportional controller's action for `observation`. `key` is unused.

    The bird descends to the mouth of the target flower, climbs over what its rays hit, and enters beak down.
    """
    blocks = split(observation)
    rotation = Rotation.from_quat(blocks["orientation"]).as_matrix()
    forward, bearing = rotation[:, 2], normalize_vector(blocks["target"])
    distance = TARGET_SOFTENING * compute_norm(blocks["target"]) / (1 - compute_norm(blocks["target"]))
    offset = bearing * distance
    horizontal_distance = compute_norm(offset[::2])
    axis = _estimate_flower_axis(blocks["normal"], bearing, forward, blocks["alignments"])

    lateral_error = compute_norm(offset + axis * distance * blocks["alignments"][0].clip(0))
    waypoint = offset + axis * (STANDOFF_GAIN * lateral_error).clip(max=MAX_STANDOFF)
    waypoint += _UP * (GLIDE_SLOPE * horizontal_distance).clip(max=MAX_GLIDE_HEIGHT)
    velocity = scale_into_limits(POSITION_GAIN * waypoint + MIN_APPROACH_SPEED * normalize_vector(waypoint))
    avoidance = _compute_avoidance_velocity(blocks["rays"], rotation)
    velocity += avoidance * (distance / AVOIDANCE_FADE_DISTANCE).clip(max=1)
    force = compute_force(velocity, blocks["velocity"])

    cruise_weight = (horizontal_distance / ALIGNMENT_DISTANCE).clip(max=1)
    heading = cruise_weight * offset / horizontal_distance - (1 - cruise_weight) * axis
    yaw_error = jnp.arctan2(heading[0], heading[2]) - jnp.arctan2(forward[0], forward[2])
    pitch_error = FEEDING_PITCH + cruise_weight * (CRUISE_PITCH - FEEDING_PITCH) + jnp.arcsin(forward[1])
    turn = TURN_GAIN * jnp.stack([pitch_error, wrap_angle(yaw_error)])
    return jnp.concatenate([force, turn.clip(-1, 1)])


def _estimate_flower_axis(
    normal: Vector3, bearing: Vector3, forward: Vector3, alignments: Float[Array, "2"]
) -> Vector3:
    """Estimate the unobserved axis from the ground's `normal`, then correct it by each of `alignments`."""
    axis = normalize_vector(normal + AXIS_VERTICAL_BIAS * _UP)
    axis -= forward * (alignments[1] + compute_dot(forward, axis))
    axis -= bearing * (alignments[0] + compute_dot(bearing, axis))
    return normalize_vector(axis)


def _compute_avoidance_velocity(ray_readings: Float[Array, "36"], rotation: Float[Array, "3 3"]) -> Vector3:
    """A velocity upwards and away from every nearby hit other than a flower."""
    _, is_solid, _, distance_fraction = ray_readings.reshape(-1, 4).T
    proximity = is_solid * (1 - distance_fraction * RAY_LENGTH / AVOIDANCE_DISTANCE).clip(0)
    climb = _UP * proximity.max()
    towards_hits = compute_dot(rotation, compute_dot(RAY_DIRECTIONS.T, proximity))
    return AVOIDANCE_SPEED * (climb - AVOIDANCE_REPULSION * towards_hits)


def compute_force(desired_velocity: Vector3, velocity: Vector3) -> Vector3:
    """Compute the force command that brings `velocity` to `desired_velocity`."""
    return scale_into_limits(desired_velocity + VELOCITY_GAIN * (desired_velocity - velocity))


def wrap_angle(angle: Float[Array, ""]) -> Float[Array, ""]:
    """Return the angle in [-π, π) that is equivalent to `angle`."""
    return (angle + math.pi) % math.tau - math.pi


def scale_into_limits(vector: Vector3) -> Vector3:
    """Scale `vector` down into [-1, 1] on each axis. The limit is per axis, so a diagonal is faster."""
    return vector / abs(vector).max().clip(1)


def compute_dot(vectors: Float[Array | np.ndarray, "*shape size"], other: Float[Array, " size"]) -> Array:
    """Compute the dot product of each of `vectors` with `other`."""
    # Not a matrix product, which a GPU would round to ten mantissa bits.
    return (other * vectors).sum(axis=-1)


def compute_norm(vector: Float[Array, " size"]) -> Float[Array, ""]:
    """Compute the length of `vector`, plus EPSILON so that it can be a divisor."""
    return jnp.linalg.norm(vector) + EPSILON


def normalize_vector(vector: Vector3) -> Vector3:
    """Scale `vector` to unit length."""
    return vector / compute_norm(vector)
