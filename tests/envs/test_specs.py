"""Specs, against the arrays that the environments produce and accept."""

import jax
import numpy as np
import pytest

from verdax.agents.hummingbird.baselines import sample_random_action
from verdax.agents.kaggriculture.baselines import random_agent
from verdax.envs import ArraySpec, make
from verdax.envs.common.errors import VerdaxError
from verdax.envs.common.trees import index_tree


def test_contains_checks_shape_dtype_and_bounds():
    spec = ArraySpec.create((2,), np.int32, 0, [1, 5])
    assert spec.contains(np.int32([1, 5])) and spec.contains(np.int32([[0, 0], [1, 4]]))
    for array in (np.int32([2, 5]), np.int32([0, -1]), np.int32([0]), np.int32(0), np.float32([0, 0])):
        assert not spec.contains(array)
    assert not ArraySpec.create((), np.float32).contains(np.float32(np.nan))


@pytest.mark.parametrize(
    ("name", "agent"), [("kaggriculture", random_agent), ("hummingbird", sample_random_action)]
)
def test_specs_contain_observations_and_actions(name, agent):
    env, key = make(name), jax.random.key(3)
    observation = jax.jit(env.observe)(env.reset(key))
    action = env.complete_action(jax.jit(agent)(index_tree(observation, 0), key))
    for specs, arrays in ((env.get_observation_spec(), observation), (env.get_action_spec(), action)):
        assert jax.tree.all(jax.tree.map(ArraySpec.contains, specs, jax.device_get(arrays)))


def test_environment_without_specs_infers_observation_spec(archery):
    env = archery().unwrapped_env
    spec = env.get_observation_spec()
    assert (spec.shape, spec.dtype, spec.minimum[0], spec.maximum[0]) == ((1,), np.float32, -np.inf, np.inf)
    with pytest.raises(VerdaxError, match="Archery does not implement `get_action_spec`"):
        env.get_action_spec()
