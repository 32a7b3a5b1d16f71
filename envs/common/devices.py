"""Running one program on all devices of all hosts.

Inside `map_over_devices`, every array is replicated. To divide a computation, each device selects its shard
with `share`, and `gather_shards` reassembles the results. Outside, both are the identity, so the same code
runs on any number of devices.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import msgspec
import numpy as np
from jax import Array, lax
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Int

from verdax.envs.common.retracing import view_numpy_leaves

T = TypeVar("T")
_MESH_AXIS = "devices"
_MAX_COPIED_BYTES = 2**24  # CPU devices share the memory of a larger array, such as recorded games


def map_over_devices(function: Callable[..., T]) -> Callable[..., T]:
    """Wrap `function` in a `shard_map` with replicated arguments and results, for use inside `jit`.

    `function` must return the same values on every device.
    """
    if jax.device_count() == 1:
        return function
    replicated = PartitionSpec()
    return jax.shard_map(
        function, mesh=_create_mesh(), in_specs=replicated, out_specs=replicated, check_vma=False
    )


def replicate_tree(tree: T) -> T:
    """Return `tree` with each array replicated on every device. All hosts must pass the same values."""
    sharding = get_replicated_sharding()
    has_several_cpu_devices = jax.default_backend() == "cpu" and jax.device_count() > 1

    def replicate_leaf(leaf: Any) -> Any:
        # An array that spans hosts is replicated already, by an earlier call or by a checkpoint's restore.
        if not hasattr(leaf, "shape") or not getattr(leaf, "is_fully_addressable", True):
            return leaf
        if has_several_cpu_devices and getattr(leaf, "nbytes", 0) > _MAX_COPIED_BYTES:
            leaf = np.asarray(leaf)  # CPU devices alias a NumPy array's buffer
        if jax.process_count() == 1:
            return jax.device_put(leaf, sharding)
        copies = [jax.device_put(leaf, device) for device in jax.local_devices()]
        return jax.make_array_from_single_device_arrays(leaf.shape, sharding, copies)

    return jax.tree.map(replicate_leaf, view_numpy_leaves(tree))


def replicate_for_donation(tree: T) -> T:
    """Replicate `tree` into new buffers, which can be donated to a jitted function."""
    return _copy_tree(replicate_tree(tree))


@jax.jit
def _copy_tree(tree: T) -> T:
    return jax.tree.map(jnp.copy, tree)


def get_replicated_sharding() -> NamedSharding:
    """Return the sharding that puts a whole array on every device."""
    return NamedSharding(_create_mesh(), PartitionSpec())


def get_shard_count() -> int:
    """Return the number of devices that divide the computation being traced: 1 outside `map_over_devices`."""
    return jax.sharding.get_abstract_mesh().shape.get(_MESH_AXIS, 1)


def own_numbers(size: int) -> Int[Array, " size"]:
    """Return the global indices of this device's shard of length `size`. Those past the end are padding."""
    local_indices = jnp.arange(size)
    offset = size * lax.axis_index(_MESH_AXIS) if get_shard_count() > 1 else 0
    return local_indices + offset


def share(tree: T, axis: int = 0) -> T:
    """Return this device's shard of `tree` along `axis`. The last entry is repeated to equalize shards."""
    shard_count = get_shard_count()
    if shard_count == 1:
        return tree

    def take_shard(leaf: Array) -> Array:
        shard_size = -(-leaf.shape[axis] // shard_count)
        return jnp.take(leaf, own_numbers(shard_size), axis, mode="clip")

    return jax.tree.map(take_shard, tree)


def gather_shards(tree: T, size: int, axis: int = 0) -> T:
    """All-gather `tree` along `axis` and trim it to `size`. This is the inverse of `share`."""
    if get_shard_count() == 1:
        return tree

    def gather_leaf(leaf: Array) -> Array:
        padded = lax.all_gather(leaf, _MESH_AXIS, axis=axis % leaf.ndim, tiled=True)
        return lax.slice_in_dim(padded, 0, size, axis=axis % leaf.ndim)

    return jax.tree.map(gather_leaf, tree)


def sum_over_devices(tree: T) -> T:
    """Return the sum of all devices' values of `tree`."""
    return lax.psum(tree, _MESH_AXIS) if get_shard_count() > 1 else tree


def gather_from_hosts(value: T, value_type: Any) -> list[T]:
    """Return each host's `value`, which msgspec serializes as `value_type`.

    Every host must call this, outside `jit`.
    """
    if jax.process_count() == 1:
        return [value]
    message = msgspec.msgpack.encode(value)
    sizes = process_allgather(np.int32(len(message)))
    # Each length compiles separately, so pad to a power of two.
    padded = message.ljust(1 << int(sizes.max()).bit_length())
    messages = process_allgather(np.frombuffer(padded, np.uint8))
    return [
        msgspec.msgpack.decode(received[:size].data, type=value_type)
        for received, size in zip(messages, sizes, strict=True)
    ]


def get_memory_limit() -> int | None:
    """Return the number of bytes that JAX may allocate on one accelerator, or None on a CPU."""
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")


def _create_mesh() -> Mesh:
    return Mesh(jax.devices(), (_MESH_AXIS,))
