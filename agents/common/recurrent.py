"""Carrying a recurrent policy's memory through a rollout, and backpropagating through short sequences.

Every function also accepts a policy without a memory, for which all memories are None.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from verdax.agents.policy import Choices, Decision, Policy, Weights, decide
from verdax.envs.contract import vmap_leading_axes

Memories = Float[Array, "*batch memory"] | None


class RecurrentInput(NamedTuple):
    """What a step stores, beside its observation, so that the next memory can be recomputed."""

    memory: Memories  # before the step
    action: Any  # taken at the step
    ended: Bool[Array, "*batch"]  # whether the step ended the episode


def create_memories(policy: Policy, shape: tuple[int, ...]) -> Memories:
    """Return the initial memory of `policy`, broadcast to `[*shape, memory]`."""
    return jax.tree.map(
        lambda initial: jnp.broadcast_to(initial, (*shape, len(initial))), policy.blank_memory()
    )


def reset_memories(policy: Policy, memories: Memories, ended: Bool[Array, "*batch"]) -> Memories:
    """Return `memories` with the initial memory of `policy` wherever `ended` is true."""
    return jax.tree.map(
        lambda current, initial: jnp.where(ended[..., None], initial, current),
        memories,
        policy.blank_memory(),
    )


def advance_memories(
    policy: Policy, weights: Weights, observation: Any, recurrent_input: RecurrentInput
) -> Memories:
    """Return the memories after a batch of `observation` and `recurrent_input`, reset at episode ends."""
    memory, action, ended = recurrent_input
    if memory is None:
        return None
    remember = vmap_leading_axes(functools.partial(policy.apply, weights, method="remember"), ended.ndim)
    return reset_memories(policy, remember(memory, observation, action), ended)


def evaluate_choices(
    policy: Policy,
    weights: Weights,
    observation: Any,
    choices: Choices,
    recurrent_input: RecurrentInput | None,
    sequence_length: int,
) -> Decision:
    """Evaluate the recorded `choices` under `weights`, and return a `Decision` with a leading sample axis.

    `observation`, `choices` and `recurrent_input` have that axis too, which holds one sequence of
    `sequence_length` steps after another. Each sequence starts from its stored memory. The later memories
    are recomputed, so that gradients flow through them.
    """
    weights = policy.cast_weights(weights)
    memories = None
    if recurrent_input is not None and recurrent_input.memory is not None:
        memories = _unroll_memories(policy, weights, observation, recurrent_input, sequence_length)
    decide_batch = jax.vmap(functools.partial(decide, policy, weights))
    return decide_batch(observation, recorded=choices, memory=memories)


def _unroll_memories(
    policy: Policy, weights: Weights, observation: Any, recurrent_input: RecurrentInput, sequence_length: int
) -> Float[Array, "sample memory"]:
    """Return the memory before each sample, recomputed from the first one of its sequence."""

    def to_time_major(leaf: Array) -> Array:
        return leaf.reshape(-1, sequence_length, *leaf.shape[1:]).swapaxes(0, 1)

    def step(memory: Array, inputs: tuple[Any, RecurrentInput]) -> tuple[Any, Array]:
        observation, recurrent_input = inputs
        return advance_memories(policy, weights, observation, recurrent_input._replace(memory=memory)), memory

    observations, recurrent_inputs = jax.tree.map(to_time_major, (observation, recurrent_input))
    _, memories = lax.scan(step, recurrent_inputs.memory[0], (observations, recurrent_inputs))
    return lax.collapse(memories.swapaxes(0, 1), 0, 2)
