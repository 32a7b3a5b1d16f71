"""The terrain: a height map whose cells are split into two triangles along the diagonal x = z."""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from verdax.envs.hummingbird.vectors import EPSILON, Vector, gather_clipped

# Lengths are in meters.
WALL_RADIUS = 12.0
CEILING_HEIGHT = 6.7
GRID_SIZE = 33  # vertices along each side
CELL_SIZE = 2 * WALL_RADIUS / (GRID_SIZE - 1)
MAX_TERRAIN_HEIGHT = 3.0
OCTAVES = ((5, 1.0), (9, 0.5), (17, 0.25))  # knots along each side (6, 3 and 1.5 m apart), and weight
_RAY_TOLERANCE = 1e-4  # meters; well above the float32 rounding error along a ray
_LINE_TOLERANCE = 1e-5  # cells; well above the rounding error across a grid line that a ray grazes

Heights = Float[Array, "x=33 z=33"]


class GroundSample(NamedTuple):
    """The terrain beneath a point."""

    height: Float[Array, "*point"]
    normal: Vector


def generate_heights(lattices: Float[Array, "octave knot knot"]) -> Heights:
    """Sum octaves of value noise from the random `lattices`, scaled to [0, MAX_TERRAIN_HEIGHT].

    A coarse octave uses only a corner of its lattice.
    """
    noise = jnp.zeros((GRID_SIZE, GRID_SIZE))
    for lattice, (knot_count, weight) in zip(lattices, OCTAVES, strict=True):
        knot_distance = abs(np.linspace(0, knot_count - 1, GRID_SIZE)[:, None] - np.arange(knot_count))
        linear = np.maximum(1 - knot_distance, 0)
        smoothstep = linear**2 * (3 - 2 * linear)
        knots = lattice[:knot_count, :knot_count]
        noise += weight * jnp.einsum("xi,ij,zj->xz", smoothstep, knots, smoothstep, precision="highest")
    return jnp.clip(MAX_TERRAIN_HEIGHT * (noise - noise.min()) / jnp.ptp(noise), 0, MAX_TERRAIN_HEIGHT)


def sample_ground(heights: Heights, x: Float[Array, "*point"], z: Float[Array, "*point"]) -> GroundSample:
    """Return the height and the unit normal of the triangle of `heights` beneath each point (`x`, `z`)."""
    u, w = _to_grid(x), _to_grid(z)
    column, row = (jnp.clip(jnp.floor(coordinate), 0, GRID_SIZE - 2) for coordinate in (u, w))
    u, w = u - column, w - row
    corner_index = (column * GRID_SIZE + row).astype(jnp.int32)
    is_x_major = u >= w  # selects the triangle, and so its middle vertex
    near, middle, far = (
        gather_clipped(heights.ravel(), corner_index + offset)
        for offset in (0, jnp.where(is_x_major, GRID_SIZE, 1), GRID_SIZE + 1)
    )
    rise_x = jnp.where(is_x_major, middle - near, far - middle)
    rise_z = jnp.where(is_x_major, far - middle, middle - near)
    return GroundSample(
        height=near + rise_x * u + rise_z * w,
        normal=Vector.from_components(-rise_x, CELL_SIZE, -rise_z).normalize(),
    )


def sample_ground_height(
    heights: Heights, x: Float[Array, "*point"], z: Float[Array, "*point"]
) -> Float[Array, "*point"]:
    """Return the height of the terrain `heights` beneath each point (`x`, `z`)."""
    return sample_ground(heights, x, z).height


def intersect_terrain(
    heights: Heights, origin: Vector, direction: Vector, max_distance: Float[Array, ""], ray_length: float
) -> Float[Array, ""]:
    """Return the distance from `origin` along the unit `direction` to the terrain; infinite for a miss.

    All edges lie on three families of parallel lines, and between two such lines the ray's height above
    the ground is linear. So the first line at which the ray is underground ends the segment that contains
    the hit. All lines are tested at once, with no loop whose length depends on the ray.

    Args:
        max_distance: Hits beyond it are misses. It must not extend past the wall.
        ray_length: A static upper bound of `max_distance`, which sets the number of lines tested.
    """
    u, w = _to_grid(origin.x), _to_grid(origin.z)
    du, dw = direction.x / CELL_SIZE, direction.z / CELL_SIZE
    axis_line_count = math.ceil(ray_length / CELL_SIZE)
    diagonal_line_count = math.ceil(ray_length * math.sqrt(2) / CELL_SIZE)

    # `across` and `along` are the origin's grid coordinates across and along one family of lines,
    # and each rate is that coordinate's change per meter of the ray.
    def find_underground_crossing(
        across: Array,
        across_rate: Array,
        along: Array,
        along_rate: Array,
        strides: tuple[int, int],
        line_count: int,
    ) -> Array:
        """The distance to the first line of a family at which the ray is underground."""
        across_stride, along_stride = strides
        line = jnp.floor(across) + jnp.where(
            across_rate >= 0, 1 + np.arange(line_count), -np.arange(line_count)
        )
        distance = abs(line - across) * (1 / (abs(across_rate) + EPSILON))
        crossing = along + along_rate * distance
        vertex = (line * across_stride + jnp.floor(crossing) * along_stride).astype(jnp.int32)
        start_height = gather_clipped(heights.ravel(), vertex)
        end_height = gather_clipped(heights.ravel(), vertex + along_stride)
        edge_height = start_height + (end_height - start_height) * (crossing - jnp.floor(crossing))
        return jnp.where(origin.y + direction.y * distance < edge_height, distance, jnp.inf).min()

    def find_previous_crossing(across: Array, across_rate: Array, distance: Array) -> Array:
        """The distance to the last line of a family that the ray crosses before `distance`."""
        position = jnp.sign(across_rate) * (across + across_rate * distance) - _LINE_TOLERANCE
        return distance - (position - jnp.floor(position) + _LINE_TOLERANCE) / (abs(across_rate) + EPSILON)

    def compute_clearance(distance: Array) -> Array:
        point = origin + direction * distance
        return point.y - sample_ground_height(heights, point.x, point.z)

    underground = jnp.minimum(
        find_underground_crossing(u, du, w, dw, (GRID_SIZE, 1), axis_line_count),
        find_underground_crossing(w, dw, u, du, (1, GRID_SIZE), axis_line_count),
    )
    underground = jnp.minimum(
        underground,
        find_underground_crossing(u - w, du - dw, w, dw, (GRID_SIZE, GRID_SIZE + 1), diagonal_line_count),
    )

    # The segment from `start` to `end` lies over one triangle, so linear interpolation is exact.
    end = jnp.maximum(jnp.minimum(underground, max_distance) - _RAY_TOLERANCE, 0)
    start = jnp.maximum(find_previous_crossing(u, du, end), find_previous_crossing(w, dw, end))
    start = jnp.maximum(start, find_previous_crossing(u - w, du - dw, end)).clip(0)
    start_clearance, end_clearance = compute_clearance(start).clip(0), compute_clearance(end)
    edge_hit = jnp.where(underground < max_distance, underground, jnp.inf)
    ends_underground = end_clearance < 0
    face_hit = start + (end - start) * start_clearance / (start_clearance - end_clearance)
    return jnp.where(ends_underground, face_hit, edge_hit)


def _to_grid(coordinate: Float[Array, "*point"]) -> Float[Array, "*point"]:
    """Convert a world coordinate to cells from the grid's corner."""
    return coordinate / CELL_SIZE + (GRID_SIZE - 1) / 2
