"""The gymnax adapter, through gymnax's own registry and wrappers."""

import chex
import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnax.wrappers import FlattenObservationWrapper, LegacyStepAPIWrapper, LogWrapper

from verdax.agents.kaggriculture.baselines import starter_agent
from verdax.envs import ArraySpec, Environment, Outcome, make
from verdax.envs.adapters.gymnax import GymnaxEnv
from verdax.envs.common.errors import VerdaxError
from verdax.envs.common.trees import index_tree

RESET_CALLS = []


class Countdown(Environment):
    """Counts down from `start`, and records each reset that is computed."""

    start: int

    @property
    def players(self):
        return 1

    def get_action_spec(self):
        return ArraySpec.create((), np.int32, 0, 2)

    def reset(self, key):
        jax.debug.callback(lambda _: RESET_CALLS.append(1), jax.random.key_data(key))
        return jnp.full(key.shape, self.start)

    def observe(self, state):
        return state[..., None]

    def step(self, state, action):
        state -= action[..., 0]
        return state, Outcome(1.0 * action, 1.0 * action, state <= 0, jnp.zeros(state.shape, bool))


def test_vmap_resets_only_the_episodes_that_end():
    env, keys = GymnaxEnv(Countdown(0)), jax.random.split(jax.random.key(0), 8)
    params = jax.vmap(lambda start: env.default_params.replace(env=Countdown(start)))(jnp.arange(8) + 2)
    _, state = jax.vmap(env.reset)(keys, params)
    step = jax.jit(jax.vmap(env.step))
    for expected_observation, reset_count in (([1, 2, 3], 0), ([2, 1, 2], 1), ([1, 3, 1], 1), ([2, 2, 4], 2)):
        jax.effects_barrier()
        RESET_CALLS.clear()
        observation, state, _, terminated, _, info = step(keys, state, jnp.ones(8, int), params)
        jax.effects_barrier()
        assert observation[:3].tolist() == expected_observation
        assert len(RESET_CALLS) == terminated.sum() == reset_count
        assert (terminated == (info["final_observation"] == 0)).all()


def test_nested_vmap_and_single_call_agree():
    env, keys = GymnaxEnv(Countdown(3)), jax.random.split(jax.random.PRNGKey(0), (2, 3))
    actions = jnp.array([[0, 1, 2], [2, 9, 1]])  # 9 is clipped to 2

    def step_twice(key, action):
        _, state = env.reset(key)
        return env.step(key, env.step(key, state, action)[1], action)

    results = jax.jit(jax.vmap(jax.vmap(step_twice)))(keys, actions)
    assert results[0].tolist() == [[3, 1, 3], [3, 3, 1]] and results[2][1, 1] == 2
    chex.assert_trees_all_equal(step_twice(keys[0, 2], actions[0, 2]), index_tree(results, (0, 2)))


def test_integer_space_samples_both_bounds():
    samples = jax.vmap(GymnaxEnv(Countdown(3)).action_space().sample)(jax.random.split(jax.random.key(0), 64))
    assert set(samples.tolist()) == {0, 1, 2}


def test_wrapped_hummingbird_follows_the_environment():
    base_env, params = gymnax.make("verdax/Hummingbird-v0", max_decisions=2)
    env = LegacyStepAPIWrapper(LogWrapper(FlattenObservationWrapper(base_env)))
    params = params.replace(max_steps_in_episode=3, env=params.env.replace(radius=5.0))
    keys, action = jax.random.split(jax.random.PRNGKey(0), (4, 2)), jnp.ones((2, 5))
    observation, state = jax.vmap(env.reset, (0, None))(keys[0], params)
    step = jax.jit(jax.vmap(env.step, (0, 0, 0, None)))

    reference = make("hummingbird", radius=5)
    expected_state, expected_return = reference.reset(keys[0, 1]), 0
    for step_count in (1, 2, 3):
        observation, state, _, done, info = step(keys[step_count], state, action, params)
        expected_state, outcome = reference.step(expected_state, action[:1])
        expected_return += outcome.reward[0]
        assert done.tolist() == info["truncated"].tolist() == [step_count == 3] * 2
    for actual, expected in (
        (info["final_observation"], expected_state),
        (observation, reference.reset(keys[3, 1])),
    ):
        np.testing.assert_allclose(actual[1], reference.observe(expected)[0], atol=1e-4)
    assert info["returned_episode_returns"][1] == pytest.approx(expected_return)
    assert env.observation_space(params).contains(observation) and env.action_space(params).shape == (5,)


def test_farm_plays_its_opponent_and_restarts():
    options = {"configuration": {"episodeSteps": 3}, "opponent": starter_agent, "seat": 1, "max_units": 4}
    env, params = gymnax.make("verdax/Kaggriculture-v0", **options)
    keys, action = jax.random.split(jax.random.key(0), 2), jnp.zeros((2, *env.action_space().shape), int)
    _, state = jax.vmap(env.reset, (0, None))(keys, params)
    step = jax.jit(jax.vmap(env.step, (0, 0, 0, None)))
    for step_count in (1, 2):
        observation, state, _, terminated, truncated, info = step(keys, state, action, params)
        assert terminated.tolist() == [step_count == 2] * 2 and not truncated.any()
    env.check(state)
    assert (info["final_observation"]["money"] == np.array([3000, 2980])).all()  # it bought a carrot seed
    assert (observation["money"] == 3000).all() and (observation["player"] == 1).all()
    assert env.observation_space(params).contains(observation)

    flat_env = FlattenObservationWrapper(GymnaxEnv("kaggriculture", flatten=True, **options))
    flat_observation, _ = jax.eval_shape(flat_env.reset, keys[0])
    size = sum(leaf[0].size for leaf in observation.values())
    assert flat_observation.shape == flat_env.observation_space(params).shape == (size,)


def test_invalid_arguments_are_rejected():
    with pytest.raises(VerdaxError, match="use PettingZoo"):
        GymnaxEnv("hummingbird", birds=2)
    with pytest.raises(VerdaxError, match="1 player"):
        GymnaxEnv(make("kaggriculture"))
    env, key = GymnaxEnv(Countdown(3)), jax.random.key(0)
    with pytest.raises(VerdaxError, match=r"shape \(\), not \(2,\)"):
        env.step(key, env.reset(key)[1], jnp.zeros(2))
