"""Procedural level generation. A seed determines the site, whatever radius and density are planted on it."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float, Int, Key, UInt32

from verdax.envs.hummingbird.bird import MAX_PITCH
from verdax.envs.hummingbird.level import (
    MAX_FLOWERS,
    MAX_OBSTACLES,
    Flowers,
    Level,
    Obstacles,
    Site,
    StartPose,
)
from verdax.envs.hummingbird.settings import FIRST_TRAINING_SEED
from verdax.envs.hummingbird.terrain import (
    OCTAVES,
    Heights,
    generate_heights,
    sample_ground,
    sample_ground_height,
)
from verdax.envs.hummingbird.vectors import Vector, find_first_true, find_smallest, gather_clipped

# Lengths are in meters, and a range is (minimum, maximum).
SPHERE_COUNT = 12  # the other obstacles are trunks
SPHERE_RADIUS_RANGE = (0.5, 1.0)
TRUNK_RADIUS = 0.25
TRUNK_HEIGHT = 3.0
MAX_OBSTACLE_DISTANCE = 11.0  # from the center

MIN_FLOWERS = 4
FLOWERS_PER_METER = 4  # of the radius, at density 1
FLOWER_HEIGHT_RANGE = (0.45, 0.55)
FLOWER_TILT_RANGE = (math.radians(24), math.radians(50))  # from the ground's normal
FLOWER_CLEARANCE = 0.5  # from any obstacle

START_DISTANCE_RANGE = (2.0, 7.0)  # from the center
START_HEIGHT_RANGE = (1.2, 2.5)
START_PITCH_RANGE = (-math.radians(60), math.radians(60))
START_CLEARANCE = 0.2  # from any obstacle
NEAR_FLOWER_DISTANCE_RANGE = (0.1, 0.2)

CANDIDATE_COUNT = 32  # positions sampled for each flower and for the start
_UNIT_RANGE = (0, 1)
_ANGLE_RANGE = (0.0, math.tau)
# Each part of a level has its own random stream.
_TERRAIN_STREAM, _OBSTACLE_STREAM, _START_STREAM, _FLOWER_POSITION_STREAM, _FLOWER_SHAPE_STREAM = range(5)
PILLAR_STREAM = 5


class FlowerCandidates(NamedTuple):
    """The positions among which each flower's position is selected."""

    x: Float[Array, "*flower candidate"]
    z: Float[Array, "*flower candidate"]
    clearance: Float[Array, "*flower candidate"]  # horizontal, from the nearest obstacle


def generate_level(seed: ArrayLike, radius: ArrayLike, density: ArrayLike) -> Level:
    """Generate the level of the scalars `seed`, `radius` and `density`. They are not validated."""
    return plant_flowers(generate_site(seed), radius, density)


def sample_training_seed(key: Key[Array, ""]) -> UInt32[Array, ""]:
    """Sample a level seed of at least FIRST_TRAINING_SEED from `key`."""
    return jax.random.bits(key, dtype=jnp.uint32) | jnp.uint32(FIRST_TRAINING_SEED)


def generate_site(seed: ArrayLike) -> Site:
    """Generate the terrain, obstacles and start pose of the scalar `seed`."""
    seed = jnp.asarray(seed, jnp.uint32)
    knot_count = max(count for count, _ in OCTAVES)
    lattice_shape = len(OCTAVES), knot_count, knot_count
    [lattices] = _sample_uniform(make_stream_key(seed, _TERRAIN_STREAM), lattice_shape, _UNIT_RANGE)
    heights = generate_heights(lattices)

    area_fraction, angle, sphere_radius = _sample_uniform(
        make_stream_key(seed, _OBSTACLE_STREAM),
        (MAX_OBSTACLES,),
        _UNIT_RANGE,
        _ANGLE_RANGE,
        SPHERE_RADIUS_RANGE,
    )
    is_sphere = jnp.arange(MAX_OBSTACLES) < SPHERE_COUNT
    x, z = _polar_to_cartesian(MAX_OBSTACLE_DISTANCE * jnp.sqrt(area_fraction), angle)
    obstacles = Obstacles(
        x,
        z,
        radius=jnp.where(is_sphere, sphere_radius, TRUNK_RADIUS),
        height=jnp.where(is_sphere, sphere_radius, TRUNK_HEIGHT),
    )
    start = sample_start(make_stream_key(seed, _START_STREAM), heights, obstacles)
    return Site(seed, heights, obstacles, start)


def sample_start(key: Key[Array, ""], heights: Heights, obstacles: Obstacles) -> StartPose:
    """Sample a start pose above the terrain `heights` that is clear of `obstacles`."""
    distance, angle, height, pitch, yaw = _sample_uniform(
        key,
        (CANDIDATE_COUNT,),
        START_DISTANCE_RANGE,
        _ANGLE_RANGE,
        START_HEIGHT_RANGE,
        START_PITCH_RANGE,
        _ANGLE_RANGE,
    )
    x, z = _polar_to_cartesian(distance, angle)
    candidates = StartPose(x, z, height, pitch, yaw)
    capsules = obstacles.to_world(heights)
    clearance = capsules.measure_distance(candidates.to_world(heights)[:, None]).distance.min(axis=-1)
    return gather_clipped(candidates, _select_candidate(clearance, START_CLEARANCE))


def plant_flowers(site: Site, radius: ArrayLike, density: ArrayLike) -> Level:
    """Plant about 4 * `radius` * `density` flowers on `site`, within `radius` of its center."""

    def select_position(candidates: FlowerCandidates) -> tuple[Float[Array, ""], Float[Array, ""]]:
        index = _select_candidate(candidates.clearance, FLOWER_CLEARANCE)
        return gather_clipped((candidates.x, candidates.z), index)

    x, z = jax.vmap(select_position)(sample_flower_candidates(site, radius))
    return plant_flowers_at(site, radius, density, x, z)


def sample_flower_candidates(site: Site, radius: ArrayLike) -> FlowerCandidates:
    """Sample the candidate positions of every flower slot, uniformly within `radius` of `site`'s center."""
    key = make_stream_key(site.seed, _FLOWER_POSITION_STREAM)
    area_fraction, angle = _sample_uniform(key, (MAX_FLOWERS, CANDIDATE_COUNT), _UNIT_RANGE, _ANGLE_RANGE)
    x, z = _polar_to_cartesian(jnp.asarray(radius, jnp.float32) * jnp.sqrt(area_fraction), angle)
    obstacles = site.obstacles
    distances = jnp.sqrt((x[..., None] - obstacles.x) ** 2 + (z[..., None] - obstacles.z) ** 2)
    return FlowerCandidates(x, z, clearance=(distances - obstacles.radius).min(axis=-1))


def count_flowers(radius: Float[Array, ""], density: Float[Array, ""]) -> Float[Array, ""]:
    """Return the number of flowers in a level with `radius` and `density`."""
    return jnp.clip(jnp.floor(FLOWERS_PER_METER * radius * density + 0.5), MIN_FLOWERS, MAX_FLOWERS)


def plant_flowers_at(
    site: Site,
    radius: ArrayLike,
    density: ArrayLike,
    x: Float[Array, " flower"],
    z: Float[Array, " flower"],
    extra_tilt: ArrayLike = 0.0,
) -> Level:
    """Plant the flowers of `radius` and `density` on `site`, at the first positions of (`x`, `z`).

    `extra_tilt`, in radians, is added to each flower's sampled tilt.
    """
    radius, density = jnp.asarray(radius, jnp.float32), jnp.asarray(density, jnp.float32)
    shape_key = make_stream_key(site.seed, _FLOWER_SHAPE_STREAM)
    height, tilt, azimuth = _sample_uniform(
        shape_key, (MAX_FLOWERS,), FLOWER_HEIGHT_RANGE, FLOWER_TILT_RANGE, _ANGLE_RANGE
    )
    axis = _tilt_normal(sample_ground(site.heights, x, z).normal, tilt + extra_tilt, azimuth)
    flowers = Flowers(x, z, height, axis, present=jnp.arange(MAX_FLOWERS) < count_flowers(radius, density))
    return Level(site.seed, site.heights, site.obstacles, site.start, radius, density, flowers)


def sample_start_near_flower(key: Key[Array, ""], level: Level) -> StartPose:
    """Sample a pose on the axis of a flower of `level`, facing it, so that an untrained bird gets rewards."""
    quantile, distance = _sample_uniform(key, (), _UNIT_RANGE, NEAR_FLOWER_DISTANCE_RANGE)
    flower_index = find_first_true(level.flowers.present.cumsum() > quantile * level.flower_count)
    flower = gather_clipped(level.flowers.to_world(level.heights), flower_index)
    position = flower.origin + flower.axis * distance
    return StartPose(
        position.x,
        position.z,
        height=position.y - sample_ground_height(level.heights, position.x, position.z),
        pitch=jnp.arcsin(flower.axis.y.clip(-1, 1)).clip(-MAX_PITCH, MAX_PITCH),
        yaw=jnp.arctan2(-flower.axis.x, -flower.axis.z) % math.tau,
    )


def make_stream_key(seed: UInt32[Array, ""], stream: int) -> Key[Array, ""]:
    """Return the key of the random `stream` of the level `seed`."""
    # An explicit `impl` keeps a seed's level the same under any default PRNG.
    return jax.random.wrap_key_data(jnp.stack([jnp.uint32(stream), seed]), impl="threefry2x32")


def _sample_uniform(key: Key[Array, ""], shape: tuple[int, ...], *ranges: tuple[float, float]) -> list[Array]:
    """One array of `shape` for each of `ranges`."""
    samples = jax.random.uniform(key, (len(ranges), *shape), jnp.float32)
    return [low + (high - low) * sample for (low, high), sample in zip(ranges, samples, strict=True)]


def _polar_to_cartesian(distance: Array, angle: Array) -> tuple[Array, Array]:
    """(x, z), with `angle` measured from z towards x."""
    return distance * jnp.sin(angle), distance * jnp.cos(angle)


def _select_candidate(clearance: Float[Array, " candidate"], min_clearance: float) -> Int[Array, ""]:
    """The index of the first candidate with `min_clearance`, or else of the one with the most clearance."""
    return find_smallest(-jnp.minimum(clearance, min_clearance))


def _tilt_normal(normal: Vector, tilt: Array, azimuth: Array) -> Vector:
    """Rotate `normal` by the angle `tilt`, in the direction `azimuth` of its tangent plane."""
    tangent = Vector.from_components(normal.y, -normal.x, 0).normalize()
    bitangent = Vector(
        -normal.z * tangent.y, normal.z * tangent.x, normal.x * tangent.y - normal.y * tangent.x
    )
    along_tangent, along_bitangent = _polar_to_cartesian(jnp.sin(tilt), azimuth)
    return normal * jnp.cos(tilt) + tangent * along_tangent + bitangent * along_bitangent
