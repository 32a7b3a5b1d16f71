"""The design space: the parameters that a level generator sets, and the level that they give on a site."""

import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Bool, Float, Int, Key

from verdax.envs.hummingbird.generation import (
    CANDIDATE_COUNT,
    FLOWER_CLEARANCE,
    PILLAR_STREAM,
    TRUNK_HEIGHT,
    count_flowers,
    generate_site,
    make_stream_key,
    plant_flowers_at,
    sample_flower_candidates,
)
from verdax.envs.hummingbird.level import (
    MAX_FLOWERS,
    MAX_OBSTACLES,
    STEEP_SLOPE,
    Flowers,
    Level,
    Obstacles,
    Site,
    StartPose,
)
from verdax.envs.hummingbird.settings import (
    DEFAULT_DENSITY,
    DEFAULT_RADIUS,
    DEFAULT_TILT,
    DESIGN_RANGES,
    MIN_PILLAR_RADIUS,
)
from verdax.envs.hummingbird.terrain import sample_ground
from verdax.envs.hummingbird.vectors import Vector, find_smallest, gather_clipped, tree_where

DESIGN_SIZE = len(DESIGN_RANGES)
SPACING_FACTOR = 0.75  # the even spacing, relative to the square root of the area per flower
PILLAR_CLEARANCE = 0.4  # horizontal meters from a pillar to the flowers, the start and the other obstacles
_STEEP_COST = 0.5  # of a candidate on a steep slope; a spacing error of 100% costs 1
_EXCLUDED_COST = 1e3  # exceeds the cost of any eligible candidate
_UNPLANTED_X = 1e3  # meters; far from every candidate
_MINIMUMS, _MAXIMUMS = np.array(list(DESIGN_RANGES.values()), np.float32).T

Parameter = Float[Array, "*batch"] | float


class Design(struct.PyTreeNode):
    """A point of the design space, whose bounds are DESIGN_RANGES.

    With only `radius` and `density` set, it gives the level of `generate_level`.
    """

    radius: Parameter = DEFAULT_RADIUS  # r
    density: Parameter = DEFAULT_DENSITY  # c
    evenness: Parameter = 0.0  # each flower takes the best of CANDIDATE_COUNT ** evenness positions
    tilt: Parameter = DEFAULT_TILT  # the mean angle in degrees between a flower's axis and the ground normal
    blocking: Parameter = 0.0  # the probability that a leg of the route gets a pillar
    pillar_radius: Parameter = MIN_PILLAR_RADIUS  # meters; less where PILLAR_CLEARANCE requires it

    @classmethod
    def from_unit(cls, unit: Float[Array, "*batch 6"]) -> Self:
        """Map the last axis of `unit` linearly from [0, 1] to the fields' ranges, clipping it first."""
        values = jnp.clip(_MINIMUMS + unit * (_MAXIMUMS - _MINIMUMS), _MINIMUMS, _MAXIMUMS)
        return cls(*jnp.moveaxis(values, -1, 0))

    def to_unit(self) -> Float[Array, "*batch 6"]:
        """Return the inverse of `from_unit`."""
        values = jnp.stack(jnp.broadcast_arrays(*jax.tree.leaves(self)), axis=-1)
        return (values - _MINIMUMS) / (_MAXIMUMS - _MINIMUMS)


class _RouteCarry(NamedTuple):
    position: Vector
    is_remaining: Bool[Array, " flower"]
    obstacles: Obstacles


def sample_uniform_design(key: Key[Array, ""]) -> Design:
    """Sample one design uniformly from the design space."""
    return Design.from_unit(jax.random.uniform(key, (DESIGN_SIZE,)))


def generate_designed_level(seed: ArrayLike, design: Design) -> Level:
    """Generate the level of the scalar `seed` and one unbatched `design`. They are not validated."""
    return apply_design(generate_site(seed), design)


def apply_design(site: Site, design: Design) -> Level:
    """Plant flowers on `site` and move its obstacles as one unbatched `design` specifies."""
    design = jax.tree.map(lambda value: jnp.asarray(value, jnp.float32), design)
    x, z = _select_flower_positions(site, design)
    extra_tilt = jnp.radians(design.tilt - DEFAULT_TILT)
    level = plant_flowers_at(site, design.radius, design.density, x, z, extra_tilt)
    return level.replace(obstacles=_block_route(level, design))


def _select_flower_positions(site: Site, design: Design) -> tuple[Array, Array]:
    """(x, z) of each flower slot. In turn, each takes its eligible candidate of least cost.

    The cost is the relative error of the distance to the nearest earlier flower, plus a term for slope.
    """
    radius, density = jnp.asarray(design.radius), jnp.asarray(design.density)
    candidates = sample_flower_candidates(site, radius)
    is_clear = candidates.clearance >= FLOWER_CLEARANCE
    # A product with a triangular matrix is a cumulative sum that vectorizes.
    clear_count = is_clear.astype(jnp.float32) @ np.tri(CANDIDATE_COUNT, dtype=np.float32).T
    is_eligible = is_clear & (clear_count <= jnp.round(CANDIDATE_COUNT**design.evenness))
    is_steep = sample_ground(site.heights, candidates.x, candidates.z).normal.y < math.cos(STEEP_SLOPE)
    spacing = SPACING_FACTOR * radius * jnp.sqrt(math.pi / count_flowers(radius, density))
    # Without an eligible candidate, the one with the most clearance has the least cost.
    fixed_costs = jnp.where(is_eligible, _STEEP_COST * is_steep, _EXCLUDED_COST - candidates.clearance)

    def select_position(index: Int[Array, ""], planted: tuple[Array, Array]) -> tuple[Array, Array]:
        planted_x, planted_z = planted
        x, z, fixed_cost, has_spacing_cost = gather_clipped(
            (candidates.x, candidates.z, fixed_costs, is_eligible), index
        )
        distance = jnp.sqrt(((x - planted_x[:, None]) ** 2 + (z - planted_z[:, None]) ** 2).min(axis=0))
        cost = fixed_cost + jnp.where(has_spacing_cost & (index > 0), abs(distance / spacing - 1), 0)
        position = gather_clipped((x, z), find_smallest(cost))
        return tree_where(jnp.arange(MAX_FLOWERS) == index, position, planted)

    unplanted = jnp.full(MAX_FLOWERS, _UNPLANTED_X, jnp.float32), jnp.zeros(MAX_FLOWERS, jnp.float32)
    return lax.fori_loop(0, MAX_FLOWERS, select_position, unplanted)


def _block_route(level: Level, design: Design) -> Obstacles:
    """The obstacles of `level`, with obstacle i moved to the middle of leg i where that leg is blocked.

    The route goes from the start to the nearest remaining flower each time, as the bird's target does.
    A pillar shrinks to keep PILLAR_CLEARANCE, and is omitted if its radius would be below MIN_PILLAR_RADIUS.
    """
    flowers, start = level.flowers, level.start
    origins = flowers.to_world(level.heights).origin
    quantiles = jax.random.uniform(make_stream_key(level.seed, PILLAR_STREAM), (MAX_OBSTACLES,), jnp.float32)

    def block_leg(leg_index: Int[Array, ""], carry: _RouteCarry) -> _RouteCarry:
        position, is_remaining, obstacles = carry
        offsets = origins - position
        flower_index = find_smallest(jnp.where(is_remaining, offsets.dot(offsets), jnp.inf))
        destination = gather_clipped(origins, flower_index)
        midpoint = (position + destination) * 0.5

        def measure_distance(objects: Flowers | Obstacles | StartPose) -> Array:
            return jnp.sqrt((objects.x - midpoint.x) ** 2 + (objects.z - midpoint.z) ** 2)

        is_moved = jnp.arange(MAX_OBSTACLES) == leg_index
        clearance = measure_distance(flowers).min(where=flowers.present, initial=jnp.inf)
        obstacle_clearances = jnp.where(is_moved, jnp.inf, measure_distance(obstacles) - obstacles.radius)
        clearance = jnp.minimum(clearance, jnp.minimum(obstacle_clearances.min(), measure_distance(start)))
        radius = jnp.minimum(design.pillar_radius, clearance - PILLAR_CLEARANCE)
        is_moved &= (quantiles < design.blocking) & is_remaining.any() & (radius >= MIN_PILLAR_RADIUS)
        pillar = Obstacles(midpoint.x, midpoint.z, radius, jnp.float32(TRUNK_HEIGHT))
        is_remaining &= jnp.arange(MAX_FLOWERS) != flower_index
        return _RouteCarry(destination, is_remaining, tree_where(is_moved, pillar, obstacles))

    initial = _RouteCarry(start.to_world(level.heights), flowers.present, level.obstacles)
    return lax.fori_loop(0, MAX_OBSTACLES, block_leg, initial).obstacles
