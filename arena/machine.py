"""Starting JAX: the compilation cache, the other hosts and the devices.

JAX is imported inside the functions, so that `--help` is fast.
"""

import gc
import os
import shutil
import subprocess
import sys
import warnings
from contextlib import suppress
from dataclasses import fields, is_dataclass
from pathlib import Path

import msgspec

from verdax.arena.common.process import COORDINATOR_VARIABLE
from verdax.arena.common.progress import print_status
from verdax.envs.common.errors import VerdaxError
from verdax.envs.common.threads import get_core_count

MAX_CACHE_BYTES = 2**30
MAX_CPU_DEVICES = 4  # a default minibatch has no more microbatches than this
HOST_COUNT_VARIABLE = "VERDAX_HOSTS"
HOST_INDEX_VARIABLE = "VERDAX_HOST"
_GC_THRESHOLD = 50_000  # allocations between collections; imports and tracing make millions that all survive
# The options that determine a command's memory use, in the order in which to lower them.
_SIZE_OPTIONS = ("--at-once", "--environments", "--games", "--layouts", "--starts", "--seeds")


def start_jax(*, several_hosts: bool = False, training: bool = False, quiet: bool = False) -> None:
    """Configure JAX as the commands do, with a persistent compilation cache. Call it before making an array.

    Args:
        several_hosts: Whether the job can be shared among the hosts that `VERDAX_COORDINATOR` connects.
        training: Whether to split a single host's CPU into several devices, on which learners run faster.
        quiet: Whether to omit the description of the device on stderr, as in a notebook.
    """
    gc.set_threshold(_GC_THRESHOLD)
    keep_compiled_programs()
    if COORDINATOR_VARIABLE in os.environ:
        if not several_hosts:
            raise VerdaxError(f"This command runs on one host; unset {COORDINATOR_VARIABLE}")
        _join_hosts(os.environ[COORDINATOR_VARIABLE])
    elif training:
        divide_cpu()
    if not quiet:
        log_device()


def log_device() -> None:
    """Print the kind and the number of JAX's devices, and how to enable an NVIDIA GPU that JAX cannot use."""
    import jax

    device = jax.local_devices()[0]
    description = f"Device: {device.device_kind}"
    if jax.device_count() > 1:
        description += f", {jax.device_count()} of them"
    if jax.process_count() > 1:
        description += f" on {jax.process_count()} hosts"
    print_status(description)
    if device.platform == "cpu" and "JAX_PLATFORMS" not in os.environ and has_nvidia_gpu():
        print_status(
            "An NVIDIA GPU is present, but JAX cannot use it. Install the CUDA extra: "
            "`uv run --extra cuda13 ...` in a checkout, or `pip install 'jax[cuda13]'`. "
            "For a driver older than 580, use cuda12."
        )


def has_nvidia_gpu() -> bool:
    """Return whether `nvidia-smi` lists a GPU."""
    executable = shutil.which("nvidia-smi")
    if executable is None:
        return False
    return b"GPU" in subprocess.run([executable, "-L"], capture_output=True, check=False).stdout


def get_memory_advice(command: object) -> str:
    """Return advice on which options to lower if `command`, a parsed command line, runs out of memory."""
    integer_options = _find_integer_options(command)
    options = [option for option in _SIZE_OPTIONS if option in integer_options]
    if not options:
        return ""
    advice = f"Lower {' or '.join(options)}."
    if "--at-once" in options:
        advice += " A run can resume with another --at-once."
    return advice


def _find_integer_options(settings: object) -> set[str]:
    """Return the options whose value is an integer or None. `--games` takes paths in some commands."""
    options: set[str] = set()
    if is_dataclass(settings):
        for field in fields(settings):
            value = getattr(settings, field.name)
            if isinstance(value, int | None):
                options.add(f"--{field.name.replace('_', '-')}")
            options |= _find_integer_options(value)
    return options


def keep_compiled_programs() -> None:
    """Enable JAX's persistent compilation cache in the user's cache directory, unless it is configured."""
    import jax
    import platformdirs

    # A cache on a full disk only costs time, and JAX would warn once for each program.
    warnings.filterwarnings("ignore", "Error writing persistent compilation cache entry")
    has_cache_directory = jax.config.values["jax_compilation_cache_dir"] is not None
    if has_cache_directory or not jax.config.values["jax_enable_compilation_cache"]:
        return
    cache_directory: Path = platformdirs.user_cache_path("verdax")
    with suppress(OSError):  # a read-only home directory only costs time
        cache_directory.mkdir(mode=0o700, parents=True, exist_ok=True)  # its entries are run as code
        # An entry that a killed process left without its access time would make every write fail.
        for entry in cache_directory.glob("*-cache"):
            if not entry.with_name(entry.name.removesuffix("cache") + "atime").exists():
                entry.unlink()
        if os.access(cache_directory, os.W_OK):
            jax.config.update("jax_compilation_cache_dir", str(cache_directory))
            jax.config.update("jax_compilation_cache_max_size", MAX_CACHE_BYTES)
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


def divide_cpu() -> None:
    """Split the CPU into several JAX devices, unless their number is configured.

    Most of a learner's kernels are too small for one device to parallelise over cores.
    """
    import jax

    has_xla_flag = "device_count" in os.environ.get("XLA_FLAGS", "")
    if jax.config.values["jax_num_cpu_devices"] > 0 or has_xla_flag:
        return
    with suppress(RuntimeError):  # JAX's backend is initialised already
        jax.config.update("jax_num_cpu_devices", min(get_core_count(), MAX_CPU_DEVICES))


def _join_hosts(address: str) -> None:
    """Connect to the coordinator at `address`. Without the host variables, JAX asks the scheduler."""
    import jax

    from verdax.envs.common.devices import gather_from_hosts

    if jax.distributed.is_initialized():
        return
    try:
        host_count = msgspec.convert(os.getenv(HOST_COUNT_VARIABLE), int | None, strict=False)
        host_index = msgspec.convert(os.getenv(HOST_INDEX_VARIABLE), int | None, strict=False)
        _, _, port = address.rpartition(":")
        if not port.isdecimal():
            raise ValueError(f"{address!r} has no port")
        jax.config.update("jax_enable_preemption_service", False)  # it would intercept SIGTERM
        # By default the coordinator would listen on all of its host's addresses.
        jax.distributed.initialize(
            address, host_count, host_index, _select_local_devices(), coordinator_bind_address=address
        )
    except ValueError as error:
        raise VerdaxError(
            f"Set {COORDINATOR_VARIABLE} to the first host's ADDRESS:PORT, {HOST_COUNT_VARIABLE} to the "
            f"number of hosts and {HOST_INDEX_VARIABLE} to this host's index, from 0: {error}"
        ) from None

    _redirect_native_stdout()
    device_counts = [len(jax.local_devices(host)) for host in range(jax.process_count())]
    if len(set(device_counts)) > 1:
        raise VerdaxError(f"Every host must have the same number of devices, but they have {device_counts}")
    # Connect now: Gloo's timeout for connecting is 30 seconds, and hosts soon drift further apart.
    gather_from_hosts(None, None)


def _redirect_native_stdout() -> None:
    """Send file descriptor 1, where Gloo logs each connection, to stderr. `sys.stdout` keeps its target."""
    sys.stdout.flush()
    sys.stdout = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding, errors=sys.stdout.errors)
    os.dup2(2, 1)


def _select_local_devices() -> list[int] | None:
    """Return JAX's `local_device_ids`. An empty list hides no device.

    With None, JAX reads JAX_LOCAL_DEVICE_IDS, or else takes the one GPU at the process's local rank.
    """
    task_count = os.getenv("SLURM_NTASKS", "1")
    has_more_tasks_than_nodes = int(task_count) > int(os.getenv("SLURM_STEP_NUM_NODES", task_count))
    shares_host = has_more_tasks_than_nodes or int(os.getenv("OMPI_COMM_WORLD_LOCAL_SIZE", "1")) > 1
    return None if shares_host or os.getenv("JAX_LOCAL_DEVICE_IDS") else []
