"""The bird's body and its flight dynamics, without collisions."""

import math

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float

from verdax.envs.hummingbird.vectors import Vector

TICKS_PER_DECISION = 5
TICK_SECONDS = 0.02
ACTION_SIZE = 5
MAX_FORCE = 2.0  # along each axis, on a mass of 1
DRAG = 2.0  # per second
MAX_TURN_SPEED = math.radians(100)  # per second
MAX_RATE_CHANGE = 0.04  # of the pitch and yaw rates, per tick
MAX_PITCH = math.radians(80)
# The collision spheres (body, head and beak), with their centers in body coordinates.
SPHERE_RADII = np.array([0.04, 0.02, 0.004], np.float32)
SPHERE_CENTERS = np.array([(0, -0.04, -0.04), (0, -0.01, -0.005), (0, 0, 0.038)], np.float32)
BEAK_TIP_OFFSET = 0.04  # meters along the forward axis

Action = Float[Array, "5"]  # the force along x, y and z, the pitch rate and the yaw rate, each in [-1, 1]


class BodyFrame(struct.PyTreeNode):
    """The body's unit axes in world coordinates."""

    right: Vector
    up: Vector
    forward: Vector

    @classmethod
    def from_angles(cls, pitch: Float[Array, ""], yaw: Float[Array, ""]) -> "BodyFrame":
        """Build the frame for `pitch` and `yaw`, in radians."""
        sin_pitch, cos_pitch = jnp.sin(pitch), jnp.cos(pitch)
        sin_yaw, cos_yaw = jnp.sin(yaw), jnp.cos(yaw)
        return cls(
            right=Vector.from_components(cos_yaw, 0, -sin_yaw),
            up=Vector(sin_pitch * sin_yaw, cos_pitch, sin_pitch * cos_yaw),
            forward=Vector(cos_pitch * sin_yaw, -sin_pitch, cos_pitch * cos_yaw),
        )

    def to_world(self, x: ArrayLike, y: ArrayLike, z: ArrayLike) -> Vector:
        """Rotate the vector (`x`, `y`, `z`) from body to world coordinates."""
        return self.right * x + self.up * y + self.forward * z


class Bird(struct.PyTreeNode):
    """The bird's kinematic state."""

    position: Vector  # meters
    velocity: Vector  # meters per second
    pitch: Float[Array, ""]  # radians; positive looks down
    yaw: Float[Array, ""]  # radians from z towards x, in [0, 2π)
    pitch_rate: Float[Array, ""]  # smoothed, as a fraction of MAX_TURN_SPEED
    yaw_rate: Float[Array, ""]  # smoothed, as a fraction of MAX_TURN_SPEED
    frame: BodyFrame  # derived from pitch and yaw; cached because sines are slow

    @classmethod
    def create_at_rest(cls, position: Vector, pitch: Float[Array, ""], yaw: Float[Array, ""]) -> "Bird":
        """Create a bird with zero velocity and turn rates at `position`, oriented by `pitch` and `yaw`."""
        zero = jnp.zeros_like(pitch)
        return cls(
            position=position,
            velocity=Vector(zero, zero, zero),
            pitch=pitch,
            yaw=yaw,
            pitch_rate=zero,
            yaw_rate=zero,
            frame=BodyFrame.from_angles(pitch, yaw),
        )

    @property
    def beak_tip(self) -> Vector:
        """The tip of the beak in world coordinates."""
        return self.position + self.frame.forward * BEAK_TIP_OFFSET


def integrate_flight(bird: Bird, action: Action) -> Bird:
    """Advance `bird` by one tick under `action`, ignoring collisions."""
    pitch_rate = _smooth_rate(bird.pitch_rate, action[3])
    yaw_rate = _smooth_rate(bird.yaw_rate, action[4])
    max_turn = MAX_TURN_SPEED * TICK_SECONDS
    pitch = jnp.clip(bird.pitch + pitch_rate * max_turn, -MAX_PITCH, MAX_PITCH)
    yaw = bird.yaw + yaw_rate * max_turn
    yaw -= math.tau * jnp.floor(yaw / math.tau)

    impulse = Vector(*action[:3]) * (MAX_FORCE * TICK_SECONDS)
    velocity = (bird.velocity + impulse) * (1 - DRAG * TICK_SECONDS)
    position = bird.position + velocity * TICK_SECONDS
    return Bird(position, velocity, pitch, yaw, pitch_rate, yaw_rate, BodyFrame.from_angles(pitch, yaw))


def _smooth_rate(rate: Float[Array, ""], command: Float[Array, ""]) -> Float[Array, ""]:
    return rate + jnp.clip(command - rate, -MAX_RATE_CHANGE, MAX_RATE_CHANGE)
