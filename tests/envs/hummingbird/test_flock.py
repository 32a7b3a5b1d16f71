"""Several birds: against the single bird's environment, worked examples and permutations of the seats."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from verdax.envs import AutoReset, make
from verdax.envs.common.errors import VerdaxError
from verdax.envs.common.trees import index_tree
from verdax.envs.hummingbird import Senses, generate_level
from verdax.envs.hummingbird.flock import allocate_nectar, init_flock
from verdax.envs.hummingbird.flock_observation import OFFSET_SCALE, split_flock_observation
from verdax.envs.hummingbird.level import StartPose
from verdax.envs.hummingbird.terrain import sample_ground_height

COMPETING, COOPERATING = make("hummingbird", birds=3, mode="compete"), make("hummingbird", birds=3)
NO_ACTION = jnp.zeros((3, 11))
TIME_REWARD = -0.002 - 0.001 * 0.5 * 7 / 11

assert_trees_close = functools.partial(chex.assert_trees_all_close, rtol=0, atol=1e-5)


@pytest.fixture(scope="module")
def level():
    return jax.jit(generate_level)(12, 7.0, 0.5)


@jax.jit
def create_feeding_state(level, distances):
    """Birds at rest that face flower 0, at `distances` along its axis. At 0.06 the tip is in the nectar."""
    flower = index_tree(level.flowers.to_world(level.heights), 0)
    position = flower.origin + flower.axis * distances
    height = position.y - sample_ground_height(level.heights, position.x, position.z)
    pitch, yaw = jnp.arcsin(flower.axis.y), jnp.arctan2(-flower.axis.x, -flower.axis.z)
    return init_flock(level, StartPose(position.x, position.z, height, jnp.full(3, pitch), jnp.full(3, yaw)))


def test_nectar_is_split_in_proportion_to_requests():
    nectar, sips = allocate_nectar(jnp.array([4, 9, 0]), jnp.array([[4, 0, 0], [2, 3, 0], [0, 5, 0]]))
    assert nectar.tolist() == [0, 1, 0]
    assert sips.tolist() == pytest.approx([8 / 3, 4 / 3 + 3, 5])


def test_birds_at_one_flower_conserve_nectar_and_split_the_last_sips(level):
    state = create_feeding_state(level, jnp.array([0.07, 0.5, 0.07]))
    state = state.replace(nectar=state.nectar.at[0].set(13))
    state, outcome = COMPETING.step(state, NO_ACTION)
    assert state.nectar[0] == 3 and state.sips.tolist() == [5, 0, 5] and not state.has_new_targets

    _, shared_outcome = COOPERATING.step(state, NO_ACTION)
    state, outcome = COMPETING.step(state, NO_ACTION)
    assert state.nectar[0] == 0 and state.sips.tolist() == [6.5, 0, 6.5]
    assert state.has_new_targets and (state.birds.target_index != 0).all()
    assert outcome.score.tolist() == pytest.approx([0.065, 0, 0.065])
    assert (outcome.reward - TIME_REWARD).tolist() == pytest.approx([0.045, 0, 0.045], abs=1e-3)
    assert shared_outcome.reward.tolist() == pytest.approx([outcome.reward.mean().item()] * 3)
    assert shared_outcome.score.tolist() == [1, 1, 1]


def test_last_flower_terminates_episode(level):
    state = create_feeding_state(level, jnp.array([0.07, 0.07, 0.07]))
    state, outcome = COMPETING.step(state.replace(nectar=(0 * state.nectar).at[0].set(1)), NO_ACTION)
    assert outcome.terminated and not outcome.truncated
    assert state.sips.tolist() == pytest.approx([1 / 3] * 3)
    assert not split_flock_observation(COMPETING.observe(state)).candidates.any()


def test_each_bird_follows_the_single_bird_environment(level):
    single, state = make("hummingbird"), COMPETING.reset_to(level)
    shared_fields = {name: getattr(state, name) for name in ("level", "obstacles", "flowers", "nectar")}
    single_state = index_tree(state.birds, 1).replace(**shared_fields)
    actions = np.random.default_rng(0).uniform(-1, 1, (60, 3, 5)).astype(np.float32)
    actions[..., 1] = -1  # into the ground
    for action in actions:
        state, outcome = COMPETING.step(state, np.pad(action, ((0, 0), (0, 6))))
        single_state, single_outcome = single.step(single_state, action[1:2])
        assert outcome.reward[1] == pytest.approx(single_outcome.reward[0])
    assert state.birds.collisions[1] == single_state.collisions > 0
    observation = split_flock_observation(COMPETING.observe(state)).bird[1]
    assert_trees_close(observation, single.observe(single_state)[0], atol=1e-3)


def test_permuting_seats_permutes_observations_and_outcomes(level):
    distances, order = np.array([0.07, 0.3, 0.068], np.float32), np.array([2, 0, 1])
    states = [create_feeding_state(level, distances), create_feeding_state(level, distances[order])]
    state, permuted = (state.replace(nectar=state.nectar.at[0].set(5)) for state in states)
    for action in np.random.default_rng(1).uniform(-1, 1, (8, 3, 11)).astype(np.float32):
        state, outcome = COMPETING.step(state, action)
        permuted, permuted_outcome = COMPETING.step(permuted, action[order])
        assert_trees_close(permuted_outcome.reward, outcome.reward[order])
        assert_trees_close(COMPETING.observe(permuted), COMPETING.observe(state)[order])
    assert state.nectar[0] == 0 and state.sips.sum().item() == pytest.approx(5)


def test_level_start_goes_to_every_seat_equally(level):
    seeds = np.arange(300, dtype=np.uint32)
    states = [COMPETING.reset_to(level.replace(seed=seed)) for seed in seeds]
    has_level_start = np.array([state.birds.bird.position.x for state in states]) == level.start.x
    assert (has_level_start.sum(axis=1) == 1).all()
    assert has_level_start.sum(axis=0) == pytest.approx([100] * 3, abs=25)  # three standard deviations


def test_observation_lists_nearest_flowers_and_birds(level):
    state = COMPETING.reset_to(level)
    observation = COMPETING.observe(state)
    assert COMPETING.get_observation_spec().contains(observation) and observation.shape == (3, 106)
    parts = index_tree(split_flock_observation(observation), 0)
    tips, flowers = np.array(state.birds.bird.beak_tip.to_array()), np.array(state.flowers.origin.to_array())

    def sort_offsets(points):
        return np.array(sorted(points - tips[0], key=np.linalg.norm)) / OFFSET_SCALE

    assert_trees_close(parts.candidates[:, :3], sort_offsets(flowers[:14])[:6])
    assert parts.candidates[:, 3:].tolist() == [[1, 1]] + [[1, 0]] * 5
    assert_trees_close(parts.neighbors[:2, :3], sort_offsets(tips[1:]))
    assert not parts.neighbors[2].any() and (parts.flowers_left, parts.has_new_target) == (14 / 32, 1)


def test_positive_preference_selects_a_valid_candidate(level):
    state = COMPETING.reset_to(level.replace(flowers=level.flowers.replace(present=jnp.arange(32) < 3)))
    preferences = [[0.1, 0, 0.5, 0, 0, 0], [-1, -0.1, -1, -1, -1, -1], [0, 0.2, 0, 0, 1, 0]]
    expected = state.candidate_indices[jnp.arange(3), jnp.array([2, 0, 1])].tolist()
    state, _ = COMPETING.step(state, NO_ACTION.at[:, 5:].set(jnp.array(preferences)))
    assert state.birds.target_index.tolist() == expected
    state, _ = COMPETING.step(state, NO_ACTION)
    assert state.birds.target_index.tolist() == expected


@pytest.mark.parametrize("bird_count", [2, 4])
def test_batch_shapes_follow_the_contract(bird_count):
    env = AutoReset(make("hummingbird", birds=bird_count, senses=Senses("obs24")))
    episodes = jax.eval_shape(env.reset, jax.random.split(jax.random.key(0), (2, 3)))
    stepped, transition = jax.eval_shape(env.step, episodes, jnp.zeros((2, 3, bird_count, 11)))
    chex.assert_trees_all_equal_shapes_and_dtypes(stepped, episodes)
    assert transition.observation.shape == (2, 3, bird_count, 77)
    assert transition.outcome.reward.shape == transition.outcome.score.shape == (2, 3, bird_count)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"birds": 5}, "birds"),
        ({"birds": 2.5}, "birds"),
        ({"birds": 2, "mode": "race"}, "mode"),
        ({"mode": "compete"}, "`birds` is 1"),
        ({"birds": 2, "senses": Senses(occlusion=True)}, "occlusion"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(VerdaxError, match=message):
        make("hummingbird", **options)


def test_invalid_actions_are_reported(level):
    state = COMPETING.reset_to(level)
    with pytest.raises(VerdaxError, match=r"\(3, 11\)"):
        COMPETING.step(state, jnp.zeros((3, 5)))
    with pytest.raises(VerdaxError, match="NaN"):
        COMPETING.check(COMPETING.step(state, NO_ACTION.at[2, 0].set(jnp.nan))[0])
