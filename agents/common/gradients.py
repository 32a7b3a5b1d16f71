"""Gradient accumulation and pytree helpers that the learners share."""

from collections.abc import Callable
from dataclasses import fields
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Bool, Float, Int, PyTree

from verdax.agents.policy import Weights
from verdax.agents.settings.common import FieldTag, find_tagged_fields
from verdax.envs.common.devices import get_shard_count, own_numbers, share, sum_over_devices

_CHUNK_OVERHEAD = 4  # the fixed cost of processing one chunk, in items

AuxT = TypeVar("AuxT")


def register_settings_pytree(settings_type: type) -> None:
    """Register the dataclass `settings_type` as a pytree whose leaves are its fields not tagged `STATIC`.

    Leaves are traced, so changing one, such as the learning rate, causes no recompilation.
    """
    static_names = find_tagged_fields(settings_type, FieldTag.STATIC)
    traced_names = [field.name for field in fields(settings_type) if field.name not in static_names]
    jax.tree_util.register_dataclass(settings_type, data_fields=traced_names, meta_fields=static_names)


def compute_mean_gradient(
    loss: Callable[[Weights, Int[Array, " sample"]], tuple[Array, AuxT]],
    weights: Weights,
    sample_indices: Int[Array, " sample"],
    sequence_length: int,
    max_microbatch_size: int | None,
) -> tuple[Weights, AuxT]:
    """Differentiate a minibatch's mean loss, in equal microbatches that are sharded over the devices.

    Args:
        loss: Maps weights and sample indices to their mean loss and auxiliary values, also means.
        weights: The point at which to differentiate.
        sample_indices: The minibatch, as consecutive sequences.
        sequence_length: Samples in a sequence, which is never split between microbatches.
        max_microbatch_size: The most samples to differentiate at once, or None for no limit.

    Returns:
        The gradient and the auxiliary values, both averaged over the minibatch.
    """
    compute_gradient = jax.grad(loss, has_aux=True)
    sequence_count = len(sample_indices) // sequence_length
    max_sequence_count = (max_microbatch_size or len(sample_indices)) // sequence_length
    microbatch_count = choose_chunk_count(sequence_count, max_sequence_count, get_shard_count())
    if microbatch_count == 1:
        return compute_gradient(weights, sample_indices)

    local_microbatches = share(sample_indices.reshape(microbatch_count, -1))
    # Microbatches that only pad a device's shard get a coefficient of zero.
    coefficients = (own_numbers(len(local_microbatches)) < microbatch_count) / microbatch_count

    def accumulate_gradient(
        gradient_sum: Array, microbatch: tuple[Int[Array, " sample"], Float[Array, ""]]
    ) -> tuple[Array, AuxT]:
        indices, coefficient = microbatch
        gradient, aux = compute_gradient(weights, indices)
        return gradient_sum + ravel_tree(gradient) * coefficient, aux

    flat_weights, unravel = ravel_pytree(weights)
    local_gradient, stacked_aux = lax.scan(
        accumulate_gradient, jnp.zeros_like(flat_weights), (local_microbatches, coefficients)
    )
    local_aux = jax.tree.map(lambda leaf: (leaf * coefficients).sum(), stacked_aux)
    mean_gradient, mean_aux = sum_over_devices((local_gradient, local_aux))
    return unravel(mean_gradient), mean_aux


def map_in_chunks(function: Callable[..., Any], max_size: int) -> Callable[..., Any]:
    """Return `vmap(function)`, run on equal chunks of at most `max_size` items in turn to bound memory."""

    def map_batch(*arguments: Any) -> Any:
        batch_size = len(jax.tree.leaves(arguments)[0])
        if batch_size <= max_size:
            return jax.vmap(function)(*arguments)
        chunk_size = batch_size // choose_chunk_count(batch_size, max_size, device_count=1)
        return lax.map(lambda item: function(*item), arguments, batch_size=chunk_size)

    return map_batch


def choose_chunk_count(item_count: int, max_size: int, device_count: int) -> int:
    """Return the number of equal chunks of `item_count` items that `device_count` devices finish soonest.

    A chunk has at most `max_size` items, or one item if `max_size` is below 1.
    """

    def estimate_duration(chunk_count: int) -> int:
        chunks_per_device = -(-chunk_count // device_count)
        return chunks_per_device * (item_count // chunk_count + _CHUNK_OVERHEAD)

    divisors = (count for count in range(1, item_count + 1) if item_count % count == 0)
    valid_counts = (count for count in divisors if item_count // count <= max(max_size, 1))
    return min(valid_counts, key=estimate_duration)


def ravel_tree(tree: PyTree) -> Float[Array, " element"]:
    """Concatenate the leaves of `tree`, so that an operation compiles to one kernel, not one per leaf."""
    return ravel_pytree(tree)[0]


def is_tree_finite(tree: PyTree) -> Bool[Array, ""]:
    """Return whether no element of `tree` is NaN or infinite."""
    return jnp.isfinite(ravel_tree(tree)).all()
