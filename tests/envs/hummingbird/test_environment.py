"""Generated levels against the documented ranges, input validation, and the schedules."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from verdax.arena.hummingbird.flights import layouts
from verdax.envs import make
from verdax.envs.common.errors import VerdaxError
from verdax.envs.common.schedule import Schedule, StaticSchedule
from verdax.envs.hummingbird.env import Hummingbird
from verdax.envs.hummingbird.generation import sample_start_near_flower
from verdax.envs.hummingbird.terrain import sample_ground
from verdax.envs.hummingbird.vectors import gather_clipped


@pytest.fixture(scope="module")
def levels():
    return layouts(range(256), 7, 0.5)


def assert_covers_range(values, low, high):
    """`values` lie within [`low`, `high`], and come within 3% of each bound."""
    margin = 0.03 * (high - low)
    assert low - 1e-4 <= np.min(values) < low + margin
    assert high - margin < np.max(values) <= high + 1e-4


def test_flower_count_is_rounded_and_clipped():
    expected = {(7, 0.5): 14, (3, 0.1): 4, (11, 1): 32, (3, 0.875): 11, (3, 0.87): 10, (9, 0.3): 11}
    radius, density = np.transpose(list(expected))
    assert layouts(range(6), radius, density).flower_count.tolist() == list(expected.values())


def test_site_depends_only_on_the_seed(levels):
    replanted = layouts(range(256), 4, 1)
    jax.tree.map(
        np.testing.assert_array_equal,
        (replanted.heights, replanted.obstacles, replanted.start),
        (levels.heights, levels.obstacles, levels.start),
    )
    assert not np.array_equal(levels.heights[0], levels.heights[1])


def test_terrain_and_obstacles_match_the_documented_ranges(levels):
    np.testing.assert_allclose([levels.heights.min((1, 2)), levels.heights.max((1, 2)) - 3], 0, atol=1e-6)
    obstacles = levels.obstacles
    assert_covers_range(obstacles.radius[:, :12], 0.5, 1)
    assert (obstacles.height[:, :12] == obstacles.radius[:, :12]).all()
    assert (set(obstacles.radius[:, 12:].flat), set(obstacles.height[:, 12:].flat)) == ({0.25}, {3})
    assert stats.kstest((obstacles.x**2 + obstacles.z**2).ravel() / 11**2, "uniform").pvalue > 0.01


def test_flowers_match_the_documented_ranges(levels):
    flowers, obstacles = levels.flowers, levels.obstacles
    assert_covers_range(np.hypot(flowers.x, flowers.z), 0, 7)
    assert_covers_range(flowers.height, 0.45, 0.55)
    normal = jax.vmap(sample_ground)(levels.heights, flowers.x, flowers.z).normal
    assert_covers_range(np.degrees(np.arccos(normal.dot(flowers.axis))), 24, 50)
    np.testing.assert_allclose(flowers.axis.norm(), 1, atol=1e-5)
    assert abs(np.mean([flowers.axis.x, flowers.axis.z], axis=(1, 2))).max() < 0.02
    distances = np.hypot(
        flowers.x[..., None] - obstacles.x[:, None], flowers.z[..., None] - obstacles.z[:, None]
    )
    assert (distances - obstacles.radius[:, None]).min() == pytest.approx(0.5, abs=0.005)


def test_starts_match_the_documented_ranges(levels):
    start = levels.start
    assert_covers_range(np.hypot(start.x, start.z), 2, 7)
    assert_covers_range(start.height, 1.2, 2.5)
    assert_covers_range(np.degrees(start.pitch), -60, 60)
    state = make("hummingbird").reset_to(levels)
    assert state.obstacles.measure_distance(state.bird.position[:, None]).distance.min() >= 0.2


def test_near_flower_start_faces_a_flower_along_its_axis(levels):
    start = jax.jit(jax.vmap(sample_start_near_flower))(jax.random.split(jax.random.key(0), 256), levels)
    state = make("hummingbird").reset_to(levels.replace(start=start))
    offset = state.bird.position[:, None] - state.flowers.origin
    is_on_axis = offset.normalize().dot(state.flowers.axis) > 0.9999
    is_start_flower = is_on_axis & (offset.norm() < 0.3) & levels.flowers.present
    assert is_start_flower.any(axis=1).all()
    assert_covers_range(offset.norm()[is_start_flower], 0.1, 0.2)
    alignment = -state.bird.frame.forward[:, None].dot(state.flowers.axis)
    assert alignment[is_start_flower].min() > np.cos(np.radians(10.1))


@pytest.mark.parametrize(
    ("option", "value"), [("radius", 12), ("density", 0), ("radius", np.nan), ("max_decisions", 0)]
)
def test_invalid_option_is_named_in_the_error(option, value):
    with pytest.raises(VerdaxError, match=option):
        make("hummingbird", **{option: value})


def test_invalid_actions_are_rejected(levels):
    env = make("hummingbird")
    state = env.reset_to(levels)
    with pytest.raises(VerdaxError, match=r"\(256, 1, 5\)"):
        env.step(state, jnp.zeros((256, 5)))
    env.check(state)
    with pytest.raises(VerdaxError, match="NaN"):
        env.check(state.replace(bird=state.bird.replace(yaw=state.bird.yaw * jnp.nan)))


def test_observing_in_blocks_matches_observing_the_whole_batch(levels):
    env = make("hummingbird")
    state = env.reset_to(levels)
    blockwise = env.replace(schedule=Schedule(block_size=64)).observe(state)
    np.testing.assert_allclose(blockwise, env.observe(state), atol=1e-5)


def test_gpu_schedule_lowers_for_cuda_without_branches(levels):
    def step_and_observe(env, state, action):
        next_state, _ = Hummingbird.step(env, state, action)
        return env.observe(next_state)

    env = make("hummingbird").replace(schedule=StaticSchedule())
    traced = jax.jit(step_and_observe).trace(env, env.reset_to(levels), jnp.zeros((256, 1, 5)))
    assert "while[" not in str(traced.jaxpr)  # a loop of fixed length is a scan
    assert "stablehlo.case" not in traced.lower(lowering_platforms=("cuda",)).as_text()


def test_gpu_schedule_matches_cpu_schedule():
    env = make("hummingbird", near_flower_starts=1.0)
    gpu_env = env.replace(schedule=StaticSchedule())
    state = env.reset(jax.random.split(jax.random.key(0), 32))
    for _ in range(30):
        target = jax.vmap(gather_clipped)(state.flowers.origin, state.target_index)
        force = (target - state.bird.beak_tip).normalize().to_array()
        action = jnp.pad(force, ((0, 0), (0, 2)))[:, None]
        actual, expected = gpu_env.step(state, action), env.step(state, action)
        for actual_leaf, expected_leaf in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
            np.testing.assert_allclose(actual_leaf, expected_leaf, atol=1e-4)
        state, _ = expected
    assert state.first_sip.any()
