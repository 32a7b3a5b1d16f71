"""What the designer observes: features of a design, and of the level that the design gives on a terrain."""

import math

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from verdax.envs.hummingbird.design import Design
from verdax.envs.hummingbird.generation import count_flowers
from verdax.envs.hummingbird.level import MAX_FLOWERS, Level, Site
from verdax.envs.hummingbird.settings import MAX_DECISIONS
from verdax.envs.hummingbird.terrain import WALL_RADIUS, sample_ground

DESIGN_FEATURE_SIZE = 9
LEVEL_FEATURE_SIZE = 7
# A regression of the length of `neural-v1`'s cleared episodes on levels of uniform (r, c).
DECISIONS_PER_FLOWER = 26.3
DECISIONS_PER_METER = 9.2
ROUTE_FACTOR = 0.95  # a route's length, relative to the square root of the flower count times the area
DETOUR_FACTOR = 1.15  # a route's length, relative to a lower bound from each flower's two nearest neighbors


def compute_design_features(
    design: Design,
) -> tuple[Float[Array, "*batch design_feature"], Float[Array, "*batch"]]:
    """Return the features of `design`, each about zero-mean, and `estimate_decisions` for a typical site."""
    _, _, evenness, _, blocking, pillar_radius = jnp.moveaxis(design.to_unit(), -1, 0)
    radius = jnp.asarray(design.radius)
    flower_count = count_flowers(radius, jnp.asarray(design.density))
    spacing = radius * jnp.sqrt(math.pi / flower_count)
    decisions = flower_count * (DECISIONS_PER_FLOWER + DECISIONS_PER_METER * ROUTE_FACTOR * spacing)
    features = [
        design.tilt / 45 - 1.5,  # a few degrees matter, so it has the largest scale
        blocking - 0.5,
        pillar_radius - 0.5,
        blocking * pillar_radius - 0.25,
        jnp.log(flower_count / 10),
        jnp.log(spacing / 3.5),
        2 * decisions / MAX_DECISIONS - 1,
        evenness - 0.5,
        jnp.exp(-3 * evenness) - 0.3,
    ]
    return jnp.stack(features, axis=-1), decisions


def compute_level_features(site: Site, level: Level) -> Float[Array, " level_feature"]:
    """Return features of one unbatched `level` that depend on the terrain of its `site`."""
    flowers, present = level.flowers, level.flowers.present
    is_pillar = level.obstacles.x != site.obstacles.x
    normal = sample_ground(level.heights, flowers.x, flowers.z).normal
    return jnp.stack(
        [
            2 * estimate_decisions(level) / MAX_DECISIONS - 1,
            jnp.log1p(is_pillar.sum()) / 2 - 0.5,
            jnp.where(is_pillar, level.obstacles.radius, 0).max() - 0.5,
            jnp.log1p(level.obstacles.radius.sum(where=is_pillar)) / 2 - 0.5,
            flowers.axis.y.mean(where=present),
            flowers.axis.y.min(where=present, initial=1),  # one unreachable flower fails the level
            2 * (normal.y.min(where=present, initial=1) - 0.85),
        ]
    )


def estimate_decisions(level: Level) -> Float[Array, ""]:
    """Estimate the decisions that an expert needs for one unbatched `level`, ignoring tilt and obstacles."""
    flowers, present, start = level.flowers, level.flowers.present, level.start
    distances = jnp.sqrt((flowers.x[:, None] - flowers.x) ** 2 + (flowers.z[:, None] - flowers.z) ** 2)
    distances = jnp.where(present & ~jnp.eye(MAX_FLOWERS, dtype=bool), distances, jnp.inf)
    nearest = distances.min(axis=1)
    second_nearest = distances.min(axis=1, where=distances > nearest[:, None], initial=2 * WALL_RADIUS)
    # Two legs meet at each flower, so this is a lower bound of a closed tour.
    min_tour_length = ((nearest + second_nearest) / 2).sum(where=present)
    first_leg_length = jnp.hypot(flowers.x - start.x, flowers.z - start.z).min(where=present, initial=jnp.inf)
    route_length = first_leg_length + DETOUR_FACTOR * min_tour_length
    return DECISIONS_PER_FLOWER * level.flower_count + DECISIONS_PER_METER * route_length
