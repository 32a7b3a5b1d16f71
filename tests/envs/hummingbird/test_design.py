"""The design space, checked against NumPy geometry."""

import jax
import numpy as np
import pytest

from verdax.envs.common.trees import index_tree
from verdax.envs.hummingbird.design import Design, generate_designed_level, sample_uniform_design
from verdax.envs.hummingbird.generation import generate_level
from verdax.envs.hummingbird.level import compute_layout_penalties
from verdax.envs.hummingbird.level_file import load_levels, save_levels
from verdax.envs.hummingbird.settings import DESIGN_RANGES
from verdax.envs.hummingbird.terrain import sample_ground

SEEDS = np.arange(64, dtype=np.uint32)
generate_batch = jax.jit(jax.vmap(generate_designed_level))


def generate_levels(design):
    batch = jax.tree.map(lambda value: np.broadcast_to(np.float32(value), SEEDS.shape), design)
    return jax.device_get(generate_batch(SEEDS, batch))


def compute_route_midpoints(level):
    def to_world(objects):
        ground = jax.jit(sample_ground)(level.heights, objects.x, objects.z)
        return np.transpose([objects.x, ground.height + objects.height, objects.z])

    position, remaining = to_world(level.start), list(to_world(level.flowers)[level.flowers.present])
    midpoints = []
    while remaining:
        destination = remaining.pop(np.linalg.norm(remaining - position, axis=1).argmin())
        midpoints.append((position + destination)[::2] / 2)
        position = destination
    return np.array(midpoints)


def test_design_with_only_radius_and_density_gives_the_default_level():
    radius, density = np.float32([np.linspace(3, 11, 64), np.linspace(1, 0.1, 64)])
    expected = jax.jit(jax.vmap(generate_level))(SEEDS, radius, density)
    for actual_leaf, expected_leaf in zip(
        *map(jax.tree.leaves, (generate_levels(Design(radius, density)), expected)), strict=True
    ):
        np.testing.assert_allclose(actual_leaf, expected_leaf, atol=1e-5)


def test_unit_coordinates_map_to_the_ranges_and_are_clipped():
    design = Design.from_unit(np.float32([[-1] * 6, [0.5] * 6, [2] * 6]))
    assert list(vars(design)) == list(DESIGN_RANGES)
    for name, (low, high) in DESIGN_RANGES.items():
        np.testing.assert_allclose(getattr(design, name), [low, (low + high) / 2, high], rtol=1e-6)
    np.testing.assert_allclose(design.to_unit(), [[0] * 6, [0.5] * 6, [1] * 6], atol=1e-6)


def test_evenness_lowers_the_layout_penalty():
    compute_penalties = jax.jit(jax.vmap(compute_layout_penalties))
    penalties = [
        compute_penalties(generate_levels(Design(evenness=value))).total.mean() for value in (0, 0.5, 1)
    ]
    assert penalties[0] > 0.6 > 0.45 > penalties[1] > penalties[2]


@pytest.mark.parametrize(("tilt", "expected_range"), [(0, (0, 13)), (90, (77, 103)), (180, (167, 180))])
def test_flowers_tilt_from_the_ground_normal_by_the_designed_angle(tilt, expected_range):
    levels = generate_levels(Design(tilt=tilt))
    normal = jax.jit(jax.vmap(sample_ground))(levels.heights, levels.flowers.x, levels.flowers.z).normal
    angles = np.degrees(np.arccos(np.clip(normal.dot(levels.flowers.axis), -1, 1)))
    assert (angles.min(), angles.max()) == pytest.approx(expected_range, abs=0.2)


def test_pillars_are_on_the_route_and_clear_of_other_objects():
    design = Design(evenness=1, blocking=1, pillar_radius=1)
    levels, unblocked = generate_levels(design), generate_levels(design.replace(blocking=0))
    is_moved = levels.obstacles.x != unblocked.obstacles.x
    half_blocked = generate_levels(design.replace(blocking=0.5))
    assert is_moved.sum(axis=1).mean() > 9
    assert (half_blocked.obstacles.x != unblocked.obstacles.x).sum() / is_moved.sum() == pytest.approx(
        0.5, abs=0.1
    )
    for level_index in range(8):
        level = index_tree(levels, level_index)
        obstacles, flowers, midpoints = level.obstacles, level.flowers, compute_route_midpoints(level)
        for index in np.flatnonzero(is_moved[level_index]):
            x, z, radius = obstacles.x[index], obstacles.z[index], obstacles.radius[index]
            assert (x, z) == pytest.approx(midpoints[index], abs=1e-4)
            assert 0.25 <= radius <= 1
            distances = [
                *np.hypot(flowers.x - x, flowers.z - z)[flowers.present],
                *np.delete(np.hypot(obstacles.x - x, obstacles.z - z) - obstacles.radius, index),
                np.hypot(level.start.x - x, level.start.z - z),
            ]
            assert min(distances) - radius > 0.4 - 1e-4


def test_uniform_designs_give_valid_level_files(tmp_path):
    levels = generate_levels(jax.vmap(sample_uniform_design)(jax.random.split(jax.random.key(0), 64)))
    save_levels(tmp_path / "levels.json", levels)
    loaded = load_levels(tmp_path / "levels.json")
    jax.tree.map(np.testing.assert_array_equal, loaded.obstacles, levels.obstacles)
