"""The switch `Senses.occlusion`, on levels whose line of sight is known."""

import jax
import numpy as np
import pytest

from verdax.envs import make
from verdax.envs.hummingbird.level import Flowers, Level, Obstacles, StartPose
from verdax.envs.hummingbird.observation import split
from verdax.envs.hummingbird.settings import Senses
from verdax.envs.hummingbird.vectors import Vector


def create_level(pillar_x=0.0, pillar_height=0.0, ridge_height=0.0, yaw=0.0):
    """The bird is at z = -11 and the flower at z = 11, both 1 m high. Pillar and ridge are at z = 0."""
    heights = np.zeros((33, 33))
    heights[:, 16] = ridge_height
    is_first_obstacle, flower_ones = np.arange(16) == 0, np.ones(32)
    radius = 0.5 * (pillar_height > 0)
    obstacles = Obstacles(*(value * is_first_obstacle for value in (pillar_x, 0, radius, pillar_height)))
    axis = Vector(*np.outer([0, 0.6, -0.8], flower_ones))
    flowers = Flowers(0 * flower_ones, 11 * flower_ones, flower_ones, axis, present=None)
    level = Level(None, heights, obstacles, StartPose(0, -11, 1, 0, yaw), 7, 0.5, flowers)
    level = jax.tree.map(np.float32, level)
    return level.replace(seed=np.uint32(0), flowers=level.flowers.replace(present=np.arange(32) == 0))


@pytest.mark.parametrize("layout", ["obs53", "course46"])
def test_target_blocks_are_zero_only_behind_an_obstacle_or_terrain(layout):
    cases = [
        (create_level(), True),
        (create_level(yaw=np.pi), True),
        (create_level(pillar_height=3), False),
        (create_level(pillar_height=3, pillar_x=0.45), False),
        (create_level(pillar_height=3, pillar_x=0.55), True),
        (create_level(pillar_height=0.95), True),
        (create_level(ridge_height=1.05), False),
        (create_level(ridge_height=0.95), True),
    ]
    levels, is_visible = zip(*cases, strict=True)
    env = make("hummingbird", senses=Senses(layout))
    state = env.reset_to(jax.tree.map(lambda *leaves: np.stack(leaves), *levels))
    occluded_env = make("hummingbird", senses=Senses(layout, occlusion=True))
    actual, unoccluded = (split(np.asarray(each.observe(state))[:, 0]) for each in (occluded_env, env))
    for name, expected in unoccluded.items():
        if name in ("target", "direction", "distance", "alignments"):
            assert expected.any(axis=1).all()
            expected = expected * np.array(is_visible)[:, None]
        np.testing.assert_allclose(actual[name], expected, atol=1e-6)
