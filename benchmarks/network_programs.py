"""The farm network's calls, as cases of gpu_costs.py."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from verdax.agents.common.gradients import ravel_tree
from verdax.agents.kaggriculture.network.farmer import load_neural_agent
from verdax.agents.kaggriculture.network.presets import create_policy
from verdax.agents.policy import Choices, Weights, decide
from verdax.agents.settings.farm import NetworkSettings

Program = tuple[Callable[..., Any], tuple[Any, ...]]  # a function, and arrays or shapes as its arguments
_POLICY = create_policy(NetworkSettings(), accelerated=True)


def build_sampled_turn(observations: Any, keys: jax.Array) -> Program:
    """Return a sampled turn on `observations` with `keys`, as in a rollout, which casts the weights once."""
    weights = jax.eval_shape(_POLICY.cast_weights, load_neural_agent("neural").weights)
    return _sample_actions, (weights, observations, keys, _create_memories(len(keys)))


def build_greedy_turn(observations: Any, keys: jax.Array) -> Program:
    """Return a turn of `neural` on `observations` with `keys`, in float32 as in a match."""

    def play_turn(agent: Any, *arguments: Any) -> Any:
        return jax.vmap(agent.act)(*arguments)

    return play_turn, (load_neural_agent("neural"), _create_memories(len(keys)), observations, keys)


def build_gradient(observations: Any, keys: jax.Array) -> Program:
    """Return the gradient of the log-probability of choices sampled for `observations` with `keys`.

    It maps float32 weights to the optimiser's flat vector.
    """
    weights, memories = load_neural_agent("neural").weights, _create_memories(len(keys))

    def compute_loss(weights: Weights, observations: Any, choices: Choices, memories: jax.Array) -> jax.Array:
        evaluate = jax.vmap(functools.partial(decide, _POLICY, _POLICY.cast_weights(weights)))
        return -evaluate(observations, recorded=choices, memory=memories).log_probs.sum()

    def compute_flat_gradient(*arguments: Any) -> jax.Array:
        return ravel_tree(jax.grad(compute_loss)(*arguments))

    _, choices, _ = jax.eval_shape(_sample_actions, weights, observations, keys, memories)
    return compute_flat_gradient, (weights, observations, choices, memories)


def _sample_actions(weights: Weights, observations: Any, keys: jax.Array, memories: jax.Array) -> Any:
    decision = jax.vmap(functools.partial(decide, _POLICY, weights))(observations, keys, memory=memories)
    return decision.action, decision.choices, decision.log_probs


def _create_memories(count: int) -> jax.Array:
    return jnp.tile(_POLICY.blank_memory(), (count, 1))
