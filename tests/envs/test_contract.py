"""The conformance tests that every environment must pass."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from verdax.agents.hummingbird.baselines import sample_random_action
from verdax.agents.kaggriculture.baselines import random_agent
from verdax.envs import ENVIRONMENTS, make
from verdax.envs.common.errors import VerdaxError
from verdax.envs.common.trees import index_tree
from verdax.envs.contract import vmap_leading_axes
from verdax.envs.hummingbird.settings import Senses
from verdax.envs.wrappers import AutoReset

EPISODE_LENGTH = 30


class Case(NamedTuple):
    options: dict  # for episodes of EPISODE_LENGTH steps
    other_options: dict  # the same static sizes, with other traced values
    agent: Callable
    step_counter: str  # the field of the state that counts steps
    nested_option: str  # one that takes a dict
    invalid_options: list[tuple]


CASES = {
    "kaggriculture": Case(
        options={
            "configuration": {"episodeSteps": EPISODE_LENGTH + 1, "weedSpawnChance": 0.3},
            "max_units": 4,
        },
        other_options={
            "configuration": {"episodeSteps": EPISODE_LENGTH + 1, "weedSpawnChance": 0.9},
            "max_units": 4,
        },
        agent=random_agent,
        step_counter="step",
        nested_option="configuration",
        invalid_options=[("configuration", 5), ("max_units", "3"), ("max_units", 2.5), ("reward", ["win"])],
    ),
    "hummingbird": Case(
        options={"max_decisions": EPISODE_LENGTH, "near_flower_starts": 0.5},
        other_options={
            "max_decisions": EPISODE_LENGTH,
            "radius": 4,
            "density": 1,
            "senses": Senses(normal=False),
        },
        agent=sample_random_action,
        step_counter="decisions",
        nested_option="senses",
        invalid_options=[("radius", "wide"), ("senses", 5)],
    ),
}
pytestmark = pytest.mark.parametrize("name", ENVIRONMENTS)

# Integers must be equal. A vector unit and a scalar one may round floats differently.
assert_trees_close = functools.partial(chex.assert_trees_all_close, rtol=0, atol=1e-4)


def create_env(name):
    return make(name, **CASES[name].options)


def sample_actions(name, env, observation, key):
    player_keys = vmap_leading_axes(lambda key: jax.random.split(key, env.players), key.ndim)(key)
    return vmap_leading_axes(CASES[name].agent, player_keys.ndim)(observation, player_keys)


def are_trees_equal(first, second):
    return jax.tree.all(jax.tree.map(np.array_equal, first, second))


def test_single_episode_batch_and_vmap_agree(name):
    @jax.jit
    def play_episode(env, key):
        def step(state, _):
            state, outcome = env.step(state, sample_actions(name, env, env.observe(state), key))
            return state, (env.observe(state), outcome)

        _, trajectory = jax.lax.scan(step, env.reset(key), length=EPISODE_LENGTH)
        return index_tree(trajectory, -1)

    env, keys = create_env(name), jax.random.split(jax.random.key(0), (2, 3))
    batched = play_episode(env, keys)
    observation, outcome = batched
    chex.assert_tree_shape_prefix((observation, outcome.reward, outcome.score), (2, 3, env.players))
    assert outcome.terminated.shape == outcome.truncated.shape == (2, 3)
    assert (outcome.terminated ^ outcome.truncated).all()
    assert_trees_close(play_episode(env, keys[1, 2]), index_tree(batched, (1, 2)))
    assert_trees_close(vmap_leading_axes(lambda key: play_episode(env, key), 2)(keys), batched)

    other_env = make(name, **CASES[name].other_options)
    with jax.no_tracing():
        other_batched = play_episode(other_env, keys)
    assert not are_trees_equal(other_batched, batched)


def test_auto_reset_keeps_final_observation_and_starts_new_episode(name):
    env = create_env(name)
    wrapper, keys = AutoReset(env), jax.random.split(jax.random.key(1), 2)
    chex.clear_trace_counter()

    @jax.jit
    @chex.assert_max_traces(1)
    def step(episodes):
        action = sample_actions(name, env, wrapper.observe(episodes), keys)
        stepped, transition = wrapper.step(episodes, action)
        unwrapped_state, _ = env.step(episodes.state, action)
        return stepped, transition, (env.observe(unwrapped_state), wrapper.observe(stepped))

    episodes = wrapper.reset(keys, first_step_limit=jnp.array([5, 99]))
    episode_ends, final_observations = [], []
    for step_count in range(1, 2 * EPISODE_LENGTH + 1):
        episodes, transition, expected_observations = step(episodes)
        assert_trees_close((transition.final_observation, transition.observation), expected_observations)
        outcome = transition.outcome
        ended_indices = np.flatnonzero(outcome.terminated | outcome.truncated).tolist()
        episode_ends += [(step_count, index) for index in ended_indices]
        if step_count == 5:
            assert (outcome.truncated[0], outcome.terminated[0]) == (True, False)
        if step_count % EPISODE_LENGTH == 0:
            final_observations.append(index_tree(transition.final_observation, 1))
    assert episode_ends == [(5, 0), (EPISODE_LENGTH, 1), (EPISODE_LENGTH + 5, 0), (2 * EPISODE_LENGTH, 1)]
    assert not are_trees_equal(*final_observations)


def test_legacy_key_equals_typed_key(name):
    env = create_env(name)
    chex.assert_trees_all_equal(env.reset(jax.random.PRNGKey(3)), env.reset(jax.random.key(3)))
    legacy_shapes, typed_shapes = (
        jax.eval_shape(AutoReset(env).reset, jax.random.split(key, 2))
        for key in (jax.random.PRNGKey(3), jax.random.key(3))
    )
    assert legacy_shapes == typed_shapes


@pytest.mark.parametrize("key", [0, None, np.zeros(2), np.zeros(3, np.uint32)], ids=str)
def test_reset_rejects_invalid_key(name, key):
    with pytest.raises(VerdaxError, match=r"key must come from jax\.random\.key"):
        create_env(name).reset(key)


def test_restart_passes_final_state_to_reset_after(name):
    env, counter = create_env(name), CASES[name].step_counter
    keys = jax.random.split(jax.random.key(1), 2)

    class Curriculum(type(env)):
        def reset_after(self, state, key):
            return state.replace(**{counter: getattr(state, counter) + 10})

    @jax.jit
    def restart_first_episode(env, state):
        return env.restart(jnp.array([True, False]), keys, state, env.observe(state))

    state = env.reset(keys).replace(**{counter: jnp.array([3, 4])})
    state, _ = restart_first_episode(Curriculum(**vars(env)), state)
    assert getattr(state, counter).tolist() == [13, 4]


def test_make_names_invalid_option(name):
    for option, value in [("typo", 1), *CASES[name].invalid_options]:
        with pytest.raises(VerdaxError, match=option):
            make(name, **{option: value})
    with pytest.raises(VerdaxError, match="typo"):
        make(name, **{CASES[name].nested_option: {"typo": 1}})


def test_make_lists_valid_names_for_unknown_name(name):
    with pytest.raises(VerdaxError, match=name):
        make("farm")
