"""Running a large batch of games in equal blocks, which fit the cache and share one compiled program."""

import functools
import math
import queue
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from verdax.envs.common.errors import VerdaxError
from verdax.envs.common.retracing import view_numpy_leaves
from verdax.envs.common.schedule import Schedule
from verdax.envs.common.threads import get_core_count, run_in_threads
from verdax.envs.common.trees import index_tree

T = TypeVar("T")

MIN_BLOCK_SIZE = 8
_MIN_GAMES_PER_THREAD = 64  # a smaller block takes almost as long

# Compiler options, which only an outermost `jit` accepts.
# By default XLA uses half of a 512-bit vector unit.
_WIDE_VECTOR_OPTIONS = {"xla_cpu_prefer_vector_width": 512}
# XLA splits one kernel across cores, which for a block costs more than it saves.
_SERIAL_KERNEL_OPTIONS = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
_SINGLE_THREAD_OPTIONS = {
    "xla_cpu_multi_thread_eigen": False,
    "xla_cpu_enable_concurrency_optimized_scheduler": False,
}
# XLA terminates the process if one CPU device waits 40 seconds for another, as after Ctrl-Z.
_NO_COLLECTIVE_TIMEOUT_OPTIONS = {"xla_cpu_collective_call_terminate_timeout_seconds": 2**30}
# On a GPU, autotuning selects kernels by their timings and some kernels sum in any order, so two processes
# would round differently. Triton's matrix products are slow unless they are autotuned.
DETERMINISTIC_GPU_OPTIONS = {
    "xla_gpu_autotune_level": 0,
    "xla_gpu_enable_triton_gemm": False,
    "xla_gpu_exclude_nondeterministic_ops": True,
}

# `jax.jit` for a program that runs one block on one core or accelerator.
block_jit = functools.partial(
    jax.jit, compiler_options=_WIDE_VECTOR_OPTIONS | _SERIAL_KERNEL_OPTIONS | DETERMINISTIC_GPU_OPTIONS
)


def get_learner_compiler_options() -> dict[str, Any]:
    """Return the options of a program on all devices. A CPU device with under two cores uses one thread."""
    options = _WIDE_VECTOR_OPTIONS | _NO_COLLECTIVE_TIMEOUT_OPTIONS | DETERMINISTIC_GPU_OPTIONS
    if get_core_count() >= 2 * jax.local_device_count():
        return options
    return options | _SERIAL_KERNEL_OPTIONS | _SINGLE_THREAD_OPTIONS


def split_into_blocks(game_indices: Sequence[int], max_size: int, thread_count: int = 1) -> list[list[int]]:
    """Split `game_indices` into few equal blocks of at most `max_size`, balanced over `thread_count` threads.

    The last index is repeated to pad the last block.
    """
    game_count = len(game_indices)
    thread_count = max(1, min(thread_count, game_count // _MIN_GAMES_PER_THREAD))
    block_count = thread_count * math.ceil(game_count / max_size / thread_count)
    min_size = max(MIN_BLOCK_SIZE, math.ceil(game_count / block_count))

    # Each size needs its own compilation, so round up to one of a few.
    granularity = max(MIN_BLOCK_SIZE, max_size // 8)
    next_power_of_two = 1 << (min_size - 1).bit_length()
    next_multiple = min_size + -min_size % granularity
    size = min(next_power_of_two, next_multiple, max_size)

    padding = [game_indices[-1]] * (-game_count % size)
    padded = [*game_indices, *padding]
    return [padded[start : start + size] for start in range(0, len(padded), size)]


def get_worker_devices() -> list[jax.Device]:
    """Return the device of each thread that runs blocks. All CPU cores share one device and its programs."""
    devices = jax.local_devices()
    return devices[:1] * get_core_count() if jax.default_backend() == "cpu" else devices


def run_blocks_in_parallel(
    run_block: Callable[[T], None], blocks: Iterable[T], stop: threading.Event | None = None
) -> None:
    """Call `run_block` on each of `blocks`, with a free core or accelerator as the default device.

    Threads suffice because a compiled call releases the GIL. An error or Ctrl-C sets `stop`, which a long
    `run_block` should poll.
    """
    devices = get_worker_devices()
    free_devices: queue.SimpleQueue[jax.Device] = queue.SimpleQueue()
    for device in devices:
        free_devices.put(device)

    def run_on_free_device(block: T) -> None:
        device = free_devices.get()
        try:
            with jax.default_device(device):
                run_block(block)
        finally:
            free_devices.put(device)

    run_in_threads(run_on_free_device, blocks, len(devices), stop, prefetch_count=len(devices))


def in_blocks(play: Callable[..., T], size: int = Schedule.block_size) -> Callable[..., T]:
    """Compile `play`, in place of an outermost `jit`. A CPU runs it in blocks of `size` games, on all cores.

    Every block receives the whole first argument. In the other arguments and in the results, the games are
    the last axis of each array.
    """

    @block_jit(static_argnames="width")
    def play_block(shared: Any, batch: Any, start: int, width: int) -> T:
        block = jax.tree.map(lambda leaf: jax.lax.dynamic_slice_in_dim(leaf, start, width, -1), batch)
        results = play(shared, *block)
        _check_batch_last(results, width, "results")
        return results

    def play_batch(shared: Any, *batch: Any) -> T:
        game_count = max((np.shape(leaf)[-1] for leaf in jax.tree.leaves(batch) if np.ndim(leaf)), default=0)
        _check_batch_last(batch, game_count, "arguments after the first")
        if game_count <= size or jax.default_backend() != "cpu":
            return play_block(shared, batch, 0, game_count)
        inputs = put_on_device((shared, batch))
        results_by_start = {}

        def run_block(start: int) -> None:
            results_by_start[start] = jax.block_until_ready(play_block(*inputs, start, size))

        # The last block ends with the batch, so it may overlap the previous block.
        starts = [*range(0, game_count - size, size), game_count - size]
        run_blocks_in_parallel(run_block, starts)
        *leading_results, last_results = (results_by_start[start] for start in starts)
        overlap = -game_count % size
        last_results = index_tree(last_results, np.s_[..., overlap:])
        return jax.tree.map(lambda *leaves: jnp.concatenate(leaves, axis=-1), *leading_results, last_results)

    return play_batch


def _check_batch_last(tree: Any, game_count: int, description: str) -> None:
    for shape in map(np.shape, jax.tree.leaves(tree)):
        if shape[-1:] != (game_count,):
            raise VerdaxError(
                f"The {description} must have {game_count} games on the last axis, but one has shape {shape}"
            )


def put_on_device(tree: T) -> T:
    """Commit `tree` to this thread's default device. Committed and uncommitted arrays compile separately."""
    device = jax.config.values["jax_default_device"] or jax.local_devices()[0]
    if isinstance(device, str):  # the name of a platform
        device = jax.local_devices(backend=device)[0]
    return jax.device_put(view_numpy_leaves(tree), jax.sharding.SingleDeviceSharding(device))
