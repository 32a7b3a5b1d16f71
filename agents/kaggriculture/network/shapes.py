"""Tracing the farm policy without compiling it, for its weight shapes and to check a user's class."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import jax
import jax.numpy as jnp

from verdax.agents.common.user_classes import report_user_errors
from verdax.agents.kaggriculture.network.adapters import PolicyAdapter
from verdax.agents.kaggriculture.network.presets import CLONE_REWARD, create_policy, has_privileged_critic
from verdax.agents.kaggriculture.network.privileged_game import PrivilegedGame
from verdax.agents.policy import Policy, Weights, decide, init_weights
from verdax.agents.settings.farm import NetworkSettings
from verdax.envs.common.errors import VerdaxError
from verdax.envs.common.trees import index_tree
from verdax.envs.kaggriculture.engine.rules import make_rules
from verdax.envs.kaggriculture.env import Kaggriculture
from verdax.envs.kaggriculture.macro import to_macro_action
from verdax.envs.kaggriculture.observation import Observation


def get_weight_shapes(
    network: NetworkSettings,
    reward: str | None = None,
    policy_class: type | None = None,
    configuration: Mapping[str, Any] | None = None,
) -> Weights:
    """Return the shapes of the weights of `network`, for PPO with `reward` or, if None, for a clone.

    `policy_class` is as in `create_policy`, and `configuration` has the official keys of the run's games.
    """
    return _trace_policy(_create_weights, network, reward, policy_class, configuration)


def check_policy_class(
    network: NetworkSettings, reward: str | None, policy_class: type, configuration: Mapping[str, Any]
) -> None:
    """Raise `VerdaxError` unless `policy_class` can be trained. The arguments are `get_weight_shapes`'s."""

    def run_turn(policy: Policy, observation: Observation) -> None:
        weights = _create_weights(policy, observation)
        if list(weights) != ["params"]:
            raise VerdaxError(
                f"{policy_class.__name__} must have the Flax collection `params` and no other, "
                f"not {list(weights)}"
            )
        decision = decide(policy, weights, observation, jax.random.key(0))
        if reward is None and isinstance(policy, PolicyAdapter):
            if policy_class.imitate is Policy.imitate:  # type: ignore[attr-defined]
                raise VerdaxError(f"{policy_class.__name__} must implement `imitate` to be cloned")
            choices = policy.imitate(observation, to_macro_action(observation, decision.action))
            shapes, expected_shapes = jax.tree.map(jnp.shape, (choices, decision.choices))
            if shapes != expected_shapes:
                raise VerdaxError(
                    f"{policy_class.__name__}.imitate returns choices of the shapes {shapes}; "
                    f"expected {expected_shapes}"
                )
            decide(policy, weights, observation, recorded=choices)

    _trace_policy(run_turn, network, reward, policy_class, configuration)


def _create_weights(policy: Policy, observation: Observation) -> Weights:
    return init_weights(policy, observation, jax.random.key(0))


def _trace_policy(
    function: Callable[[Policy, Observation], Any],
    network: NetworkSettings,
    reward: str | None,
    policy_class: type | None,
    configuration: Mapping[str, Any] | None,
) -> Any:
    """Return the shapes of `function(policy, observation)`. An exception in a user's class is one line."""
    is_privileged = reward is not None and has_privileged_critic(network, reward)
    env = (PrivilegedGame if is_privileged else Kaggriculture)(make_rules(configuration))

    def run_function(key: jax.Array) -> Any:
        policy = create_policy(network, policy_class, reward=reward or CLONE_REWARD)
        return function(policy, index_tree(env.observe(env.reset(key[None])), (0, 0)))

    subject = f"--policy {network.policy_class}"
    with report_user_errors(subject, policy_class.__module__) if policy_class else nullcontext():
        return jax.eval_shape(run_function, jax.random.key(0))
