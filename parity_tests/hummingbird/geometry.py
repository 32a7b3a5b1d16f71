"""Exact segment-surface intersection tests, and exact distances from points to solids."""

from itertools import pairwise

import numpy as np

from . import reference
from .reference import (
    CEILING_HEIGHT,
    CELL_SIZE,
    PETAL_PROFILE,
    STEM_GAP,
    STEM_RADIUS,
    UP,
    WALL_RADIUS,
    Capsule,
    norm,
    normalize,
)


def crosses_petals(start, end, origin, axis):
    """Each band of the petals is part of a cone, which a line intersects at the roots of a quadratic."""
    offset, displacement = start - origin, end - start
    axial, axial_rate = offset @ axis, displacement @ axis
    radial, radial_rate = offset - axial * axis, displacement - axial_rate * axis
    for (inner_radius, low), (outer_radius, high) in pairwise(PETAL_PROFILE):
        slope = (outer_radius - inner_radius) / (high - low)
        cone_radius, cone_rate = inner_radius + slope * (axial - low), slope * axial_rate
        times = reference.solve_quadratic(
            radial_rate @ radial_rate - cone_rate**2,
            radial @ radial_rate - cone_radius * cone_rate,
            radial @ radial - cone_radius**2,
        )
        if any(0 <= time <= 1 and low <= axial + time * axial_rate <= high for time in times):
            return True
    return False


def enters_stem(start, end, origin):
    stem = Capsule(origin - (1 + STEM_GAP + STEM_RADIUS) * UP, 1, STEM_RADIUS)
    if reference.measure_capsule_distance(start, *stem).distance <= 0:
        return True
    if (start == end).all():
        return False
    return reference.intersect_capsules(start, normalize(end - start), [stem]) <= norm(end - start)


def measure_solid_distances(level, points):
    """Return the signed distances of `points` by kind of solid. The ground's include edges and vertices."""
    base, length, radius = map(np.array, zip(*level.obstacles, strict=True))
    offsets = points[:, None] - base
    offsets[..., 1] -= offsets[..., 1].clip(0, length)
    obstacle_distances = norm(offsets) - radius
    return {
        "ground": _measure_mesh_distances(level, points),
        "sphere": obstacle_distances[:, length == 0].min(axis=1),
        "capsule": obstacle_distances[:, length > 0].min(axis=1),
        "wall": WALL_RADIUS - norm(points[:, ::2]),
        "ceiling": CEILING_HEIGHT - points[:, 1],
    }


def _measure_mesh_distances(level, points):
    """Exact within half a cell of the ground, since it tests the four cells around the nearest vertex."""
    vertex_x, vertex_z = np.rint((points[:, ::2].T[..., None] + WALL_RADIUS) / CELL_SIZE).astype(int)
    cells = np.clip(vertex_x - (0, 0, 1, 1), 0, 31), np.clip(vertex_z - (0, 1, 0, 1), 0, 31)
    corners = level.triangles[cells].reshape(-1, 8, 3, 3)
    normals = level.normals[cells].reshape(-1, 8, 1, 3)
    edges, offsets = np.roll(corners, -1, axis=2) - corners, points[:, None, None] - corners

    edge_fractions = ((offsets * edges).sum(axis=-1) / norm(edges) ** 2).clip(0, 1)
    edge_distances = norm(offsets - edge_fractions[..., None] * edges).min(axis=-1)
    plane_distances = np.abs((offsets * normals).sum(axis=-1)[..., 0])
    edge_sides = (np.cross(edges, offsets) * normals).sum(axis=-1) * np.sign(normals[..., 1])
    is_over_face = (edge_sides >= 0).all(axis=-1)
    distances = np.where(is_over_face, plane_distances, edge_distances).min(axis=1)
    return distances * np.sign([reference.measure_ground_distance(point, level).distance for point in points])
