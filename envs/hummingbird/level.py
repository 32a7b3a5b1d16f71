"""A level: terrain, obstacles, flowers and a start pose.

Heights are measured from the ground, so an object stays on the terrain when either is edited.
"""

import math

import jax.numpy as jnp
from flax import struct
from jax import Array
from jaxtyping import Bool, Float, Int, UInt32

from verdax.envs.hummingbird.shapes import Capsule, Flower
from verdax.envs.hummingbird.terrain import Heights, sample_ground, sample_ground_height
from verdax.envs.hummingbird.vectors import EPSILON, Vector

MAX_OBSTACLES = 16
MAX_FLOWERS = 32
OVERLAP_DISTANCE = 0.5  # meters to the nearest neighbor, below which a flower counts as overlapping
STEEP_SLOPE = math.radians(30)


class Obstacles(struct.PyTreeNode):
    """Vertical capsules whose lower cap is centered on the ground."""

    x: Float[Array, " obstacle"]
    z: Float[Array, " obstacle"]
    radius: Float[Array, " obstacle"]  # 0 in an unused slot
    height: Float[Array, " obstacle"]  # of the top; equal to `radius` for a sphere

    def to_world(self, heights: Heights) -> Capsule:
        """Return the capsules in world coordinates on the terrain `heights`."""
        base = Vector(self.x, sample_ground_height(heights, self.x, self.z), self.z)
        return Capsule(base, self.height - self.radius, self.radius)


class Flowers(struct.PyTreeNode):
    """A level's flowers, in MAX_FLOWERS slots."""

    x: Float[Array, " flower"]
    z: Float[Array, " flower"]
    height: Float[Array, " flower"]
    axis: Vector  # unit vectors that point out of the cups
    present: Bool[Array, " flower"]  # false in an unused slot

    def to_world(self, heights: Heights) -> Flower:
        """Return the flowers in world coordinates on the terrain `heights`."""
        y = sample_ground_height(heights, self.x, self.z) + self.height
        return Flower(Vector(self.x, y, self.z), self.axis)


class StartPose(struct.PyTreeNode):
    """The bird's initial position and orientation."""

    x: Float[Array, ""]
    z: Float[Array, ""]
    height: Float[Array, ""]
    pitch: Float[Array, ""]  # radians; positive looks down
    yaw: Float[Array, ""]  # radians from z towards x

    def to_world(self, heights: Heights) -> Vector:
        """Return the position in world coordinates on the terrain `heights`."""
        return Vector(self.x, sample_ground_height(heights, self.x, self.z) + self.height, self.z)


class Site(struct.PyTreeNode):
    """A level without its flowers: the part that the seed alone determines."""

    seed: UInt32[Array, ""]
    heights: Heights
    obstacles: Obstacles
    start: StartPose


class Level(Site):
    """A site with the flowers planted for one radius and density."""

    radius: Float[Array, ""]  # r
    density: Float[Array, ""]  # c
    flowers: Flowers

    @property
    def flower_count(self) -> Int[Array, "*batch"]:
        """The number of flowers planted."""
        return self.flowers.present.sum(axis=-1)


class LayoutPenalties(struct.PyTreeNode):
    """The terms of the layout penalty, each in [0, 1]."""

    overlap: Float[Array, "*batch"]  # the fraction of flowers with a neighbor within OVERLAP_DISTANCE
    steep: Float[Array, "*batch"]  # the fraction of flowers on ground steeper than STEEP_SLOPE
    uneven: Float[Array, "*batch"]  # the coefficient of variation of the nearest-neighbor distances

    @property
    def total(self) -> Float[Array, "*batch"]:
        """The sum of the three terms."""
        return self.overlap + self.steep + self.uneven


def compute_layout_penalties(level: Level) -> LayoutPenalties:
    """Compute the penalties of one unbatched `level`. Distances between flowers are horizontal."""
    flowers, present = level.flowers, level.flowers.present
    distances = jnp.hypot(flowers.x[:, None] - flowers.x, flowers.z[:, None] - flowers.z)
    is_neighbor = present & ~jnp.eye(MAX_FLOWERS, dtype=bool)
    spacing = distances.min(axis=1, where=is_neighbor, initial=1e3)
    normal = sample_ground(level.heights, flowers.x, flowers.z).normal
    return LayoutPenalties(
        overlap=(spacing < OVERLAP_DISTANCE).mean(where=present),
        steep=(normal.y < math.cos(STEEP_SLOPE)).mean(where=present),
        uneven=jnp.minimum(spacing.std(where=present) / (spacing.mean(where=present) + EPSILON), 1),
    )
