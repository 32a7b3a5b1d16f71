"""Signed distances and ray intersections for obstacles and flowers."""

import itertools
from typing import NamedTuple

import jax.numpy as jnp
from flax import struct
from jax import Array
from jaxtyping import Bool, Float

from verdax.envs.hummingbird.vectors import EPSILON, Vector, tree_where

Polyline = tuple[tuple[float, float], ...]

# Profiles in (radial, axial) coordinates, revolved about the flower's axis. Lengths are in meters.
PETAL_PROFILE: Polyline = ((0.0, -0.014), (0.009, 0.0), (0.015, 0.023), (0.04, 0.028))
NECTAR_PROFILE: Polyline = ((0.0, 0.0), (0.0037, 0.0), (0.0116, 0.024), (0.0, 0.024))
STEM_RADIUS = 0.01
STEM_GAP = 0.05  # from the top of the stem up to the flower's origin


class SurfaceDistance(struct.PyTreeNode):
    """The signed distance from a surface to a point, and the surface's outward normal."""

    distance: Float[Array, "*shape"]  # negative inside a solid
    normal: Vector

    def select_nearer(self, other: "SurfaceDistance") -> "SurfaceDistance":
        """Return this or `other` elementwise, whichever has the smaller distance."""
        return tree_where(self.distance <= other.distance, self, other)


class Capsule(struct.PyTreeNode):
    """A vertical capsule. `length` 0 makes a sphere, and `radius` 0 marks an unused slot."""

    base: Vector  # the center of the lower cap
    length: Float[Array, "*shape"]  # from `base` up to the center of the upper cap
    radius: Float[Array, "*shape"]

    def measure_distance(self, point: Vector) -> SurfaceDistance:
        """Return the signed distance to `point`, which is infinite for an unused slot."""
        offset = point - self._get_axis_point(point.y)
        distance = jnp.where(self.radius > 0, offset.norm() - self.radius, jnp.inf)
        return SurfaceDistance(distance, offset.normalize())

    def intersect_ray(self, origin: Vector, direction: Vector) -> Float[Array, "*shape"]:
        """Return the distance from `origin` along the unit `direction` to the capsule; infinite for a miss.

        The ray enters the capsule where it enters one sphere: the one centered on the axis, at the height
        at which the ray enters the infinite cylinder.
        """
        x, z = self.base.x - origin.x, self.base.z - origin.z
        horizontal_squared = direction.x**2 + direction.z**2 + EPSILON
        discriminant = horizontal_squared * self.radius**2 - (x * direction.z - z * direction.x) ** 2
        half_chord = jnp.sqrt(discriminant.clip(0))
        cylinder_entry = ((x * direction.x + z * direction.z - half_chord) / horizontal_squared).clip(0)
        center = self._get_axis_point(origin.y + direction.y * cylinder_entry)
        return intersect_sphere(center, self.radius, origin, direction)

    def _get_axis_point(self, y: Float[Array, "*shape"]) -> Vector:
        """The point of the axis segment that is nearest to height `y`."""
        return self.base.replace(y=jnp.clip(y, self.base.y, self.base.y + self.length))


class Flower(struct.PyTreeNode):
    """A flower in world coordinates."""

    origin: Vector
    axis: Vector  # a unit vector that points out of the cup

    def measure_distance(self, point: Vector) -> SurfaceDistance:
        """Return the distance to `point` from the petals or the stem, whichever is nearer.

        Petals have no thickness, and nectar is not solid.
        """
        radial_direction, radial, axial = self._to_cylindrical(point)
        offset = _find_polyline_offset(PETAL_PROFILE, radial, axial)
        petal_distance = jnp.sqrt(offset.radial**2 + offset.axial**2)
        petal_offset = radial_direction * offset.radial + self.axis * offset.axial
        petals = SurfaceDistance(petal_distance, petal_offset * (1 / (petal_distance + EPSILON)))

        stem_offset = point - self.origin
        stem_offset = stem_offset.replace(y=(stem_offset.y + STEM_GAP + STEM_RADIUS).clip(0))
        stem = SurfaceDistance(stem_offset.norm() - STEM_RADIUS, stem_offset.normalize())
        return petals.select_nearer(stem)

    def is_nectar_within(self, distance: float, point: Vector) -> Bool[Array, "*shape"]:
        """Return whether `point` is inside the cone of nectar, or within `distance` of it."""
        _, radial, axial = self._to_cylindrical(point)
        (bottom_radius, bottom), (top_radius, top) = NECTAR_PROFILE[1:3]
        is_inside = (axial >= bottom) & (axial <= top)
        is_inside &= radial <= bottom_radius + (top_radius - bottom_radius) * axial / top
        offset = _find_polyline_offset(NECTAR_PROFILE, radial, axial)
        return is_inside | (offset.radial**2 + offset.axial**2 <= distance**2)

    def _to_cylindrical(self, point: Vector) -> tuple[Vector, Float[Array, "*shape"], Float[Array, "*shape"]]:
        """The unit radial direction of `point`, and its radial and axial coordinates."""
        offset = point - self.origin
        axial = offset.dot(self.axis)
        radial_offset = offset - self.axis * axial
        return radial_offset.normalize(), radial_offset.norm(), axial


def intersect_sphere(
    center: Vector, radius: Float[Array, "*shape"] | float, origin: Vector, direction: Vector
) -> Float[Array, "*shape"]:
    """Return the distance from `origin` along the unit `direction` to the sphere (`center`, `radius`).

    It is infinite for a miss and, as in Unity, for a ray that starts inside the sphere.
    """
    offset = center - origin
    projection = offset.dot(direction)
    perpendicular = offset - direction * projection
    discriminant = radius**2 - perpendicular.dot(perpendicular)
    entry = projection - jnp.sqrt(discriminant.clip(0))
    return jnp.where((discriminant > 0) & (entry > 0), entry, jnp.inf)


class _ProfileOffset(NamedTuple):
    squared_distance: Float[Array, "*shape"]
    radial: Float[Array, "*shape"]
    axial: Float[Array, "*shape"]


def _find_polyline_offset(
    polyline: Polyline, radial: Float[Array, "*shape"], axial: Float[Array, "*shape"]
) -> _ProfileOffset:
    """The offset of the point (`radial`, `axial`) from the nearest point of `polyline`."""
    nearest = None
    for (start_radial, start_axial), (end_radial, end_axial) in itertools.pairwise(polyline):
        run, rise = end_radial - start_radial, end_axial - start_axial
        radial_offset, axial_offset = radial - start_radial, axial - start_axial
        fraction = jnp.clip((radial_offset * run + axial_offset * rise) / (run**2 + rise**2), 0, 1)
        radial_offset, axial_offset = radial_offset - fraction * run, axial_offset - fraction * rise
        offset = _ProfileOffset(radial_offset**2 + axial_offset**2, radial_offset, axial_offset)
        if nearest is None:
            nearest = offset
        else:
            nearest = tree_where(offset.squared_distance < nearest.squared_distance, offset, nearest)
    assert nearest is not None
    return nearest
