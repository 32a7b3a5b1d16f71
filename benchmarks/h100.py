"""Compile a JAX function for an H100 without a GPU, and count what one call executes.

This needs the CUDA plugin of the installed JAX version and `ptxas`: the dependency group `h100`.
"""

import contextlib
import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple
from unittest import mock

import jax
from jax.experimental import topologies

from verdax.envs.blocks import DETERMINISTIC_GPU_OPTIONS

TARGET_CONFIG = """
gpu_device_info {
  cuda_compute_capability { major: 9 } core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  memory_bandwidth: 3352320000000 l2_cache_size: 52428800 device_memory_size: 85000000000
}
platform_name: "CUDA" dnn_version_info { major: 9 minor: 22 } runtime_version { major: 13 }
device_description_str: "NVIDIA H100 80GB HBM3"
"""
# The options of learners and matches, which need no GPU. Optimising machine code changes no count.
DEFAULT_OPTIONS: dict[str, Any] = DETERMINISTIC_GPU_OPTIONS | {
    "xla_backend_optimization_level": 0,
    "xla_gpu_disable_gpuasm_optimizations": True,
}

_KERNEL_OPCODES = {"fusion", "custom-call", "copy", "sort", "fusion-start", "async-start", "copy-start"}
_HEADER = re.compile(r"(ENTRY )?%([\w.\-]+) \(.*\{$")
_INSTRUCTION = re.compile(r"\s*(?:ROOT )?%([\w.\-]+) = (.*?) ([a-z][\w\-]*)\((.*)$")
_ARRAY_TYPE = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")


@dataclass(frozen=True)
class Costs:
    """The costs of one call, for the whole batch."""

    kernels: int = 0
    bytes_written: int = 0
    host_syncs: int = 0  # device-to-host reads of a predicate

    def __add__(self, other: "Costs") -> "Costs":
        return Costs(
            self.kernels + other.kernels,
            self.bytes_written + other.bytes_written,
            self.host_syncs + other.host_syncs,
        )

    def __mul__(self, factor: int) -> "Costs":
        return Costs(self.kernels * factor, self.bytes_written * factor, self.host_syncs * factor)


class Instruction(NamedTuple):
    """One line of an HLO computation."""

    name: str
    result_type: str
    opcode: str
    attributes: str  # the operands and all that follows them


@contextlib.contextmanager
def assume_gpu_backend() -> Iterator[None]:
    """Make code that branches on `jax.default_backend()`, like the schedule, take its GPU path."""
    with mock.patch("jax.default_backend", lambda: "gpu"):
        yield


def get_device() -> Any:
    """Return a compile-only H100. Raises `RuntimeError` if the CUDA plugin is not installed."""
    jax.devices()  # registers the installed plugins
    topology = topologies.get_topology_desc("h100", "cuda", target_config=TARGET_CONFIG, topology="1x1x1")
    return topology.devices[0]


def compile_for_h100(
    function: Callable[..., Any],
    *arguments: Any,
    options: Mapping[str, Any] | None = None,
    donate_argnums: tuple[int, ...] = (),
) -> jax.stages.Compiled:
    """Compile `function(*arguments)`. The result cannot run, but has `as_text()` and `memory_analysis()`.

    Args:
        function: Traced under `assume_gpu_backend`.
        arguments: Pytrees of arrays or of `jax.ShapeDtypeStruct`.
        options: XLA compiler options, which extend and override `DEFAULT_OPTIONS`.
        donate_argnums: As for `jax.jit`.
    """
    sharding = jax.sharding.SingleDeviceSharding(get_device())
    shapes = jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding),
        jax.eval_shape(lambda *values: values, *arguments),
    )
    with assume_gpu_backend():
        lowered = jax.jit(function, donate_argnums=donate_argnums).lower(*shapes)
    return lowered.compile({**DEFAULT_OPTIONS, **(options or {})})


def count_costs(compiled: jax.stages.Compiled, trip_counts: Mapping[str, int] | None = None) -> Costs:
    """Count the kernel launches, bytes written and host synchronisations in one call.

    A loop with a static trip count is multiplied out, and a conditional counts the branch with most kernels.
    An in-place update of a slice counts no bytes.

    Args:
        compiled: From `compile_for_h100`.
        trip_counts: The iterations to count for a data-dependent loop, by the name of the `jax.named_scope`
            directly around it. Any other such loop counts one iteration.
    """
    computations = parse_computations(compiled.as_text() or "")

    def count_computation(name: str) -> Costs:
        return sum(map(count_instruction, computations[name]), Costs())

    def count_instruction(instruction: Instruction) -> Costs:
        name, result_type, opcode, attributes = instruction
        if opcode in _KERNEL_OPCODES:
            is_in_place = re.search("update.slice|scatter", name)
            results = re.sub(r"s8\[\d+\]", "", result_type)  # a cuBLAS workspace is not a result
            return Costs(kernels=1, bytes_written=0 if is_in_place else count_bytes(results))
        if opcode == "while":
            body = count_computation(re.findall(r"body=%([\w.\-]+)", attributes)[0])
            if static_trip_count := re.search(r'known_trip_count":\{"n":"(\d+)"', attributes):
                return body * int(static_trip_count[1])
            scope = re.search(r'op_name="[^"]*?(\w+)/while"', attributes)
            trip_count = (trip_counts or {}).get(scope[1] if scope else "", 1)
            return body * trip_count + Costs(host_syncs=trip_count + 1)
        if opcode in ("conditional", "call"):
            callees = [callee for callee in re.findall(r"%([\w.\-]+)", attributes) if callee in computations]
            branch = max(map(count_computation, callees), key=lambda costs: costs.kernels)
            return branch + Costs(host_syncs=int(opcode == "conditional"))
        return Costs()

    return count_computation("ENTRY")


def parse_computations(hlo_text: str) -> dict[str, list[Instruction]]:
    """Return the instructions of each computation in `hlo_text` by name. The entry computation is ENTRY."""
    computations: dict[str, list[Instruction]] = {}
    for line in hlo_text.splitlines():
        if header := _HEADER.match(line):
            instructions = computations.setdefault("ENTRY" if header[1] else header[2], [])
        elif instruction := _INSTRUCTION.match(line):
            instructions.append(Instruction(*instruction.groups()))
    return computations


def count_bytes(result_type: str) -> int:
    """Return the size of all arrays in the HLO type `result_type`, such as `(s32[2,8]{1,0}, pred[])`."""
    return sum(
        math.prod(int(size) for size in dimensions.split(",") if size) * max(int(bits or 8) // 8, 1)
        for bits, dimensions in _ARRAY_TYPE.findall(result_type)
    )
