"""The process that forks the workers of one hash seed, and kills them on request or if its parent dies."""

import contextlib
import ctypes
import faulthandler
import gc
import marshal
import os
import signal
import sys
import time
import warnings
from collections.abc import Callable
from functools import partial
from importlib.machinery import PathFinder, SourceFileLoader
from types import CodeType
from typing import Any, NoReturn

from verdax.arena.submissions import ipc, observations, worker
from verdax.arena.submissions.file_monitor import FileMonitor

_STDIN, _STDOUT, _STDERR = range(3)
_PR_SET_PDEATHSIG = 1
_STACK_DUMP_SECONDS = 0.1
_MAX_STACK_DUMP_BYTES = 2**16
_PRELOADED_PACKAGES = {"numpy", "kaggle_environments"}
# Optional imports of kaggle_environments. JAX cannot be forked, and the other spends seconds on a URL parser.
_BLOCKED_DURING_PRELOAD = ("jax", "rfc3987_syntax")


def main() -> None:
    """Serve the arena's requests on standard input.

    The first request holds the fields of a `WorkerSetup`, and for each worker its ID, its games' random seeds
    and its descriptors. Each later one holds a worker's ID and whether it is hung; that worker is
    killed, and the reply is its exit code and stack dump. None ends the server.
    """
    workers: dict[int, tuple[int, int]] = {}  # by ID: the process ID, and the descriptor of its stack dump
    request_reader, reply_writer = os.dup(_STDIN), os.dup(_STDOUT)
    # An agent that reads or prints must not reach the messages.
    null_device = os.open(os.devnull, os.O_RDWR)
    os.dup2(null_device, _STDIN)
    os.dup2(null_device, _STDOUT)
    try:
        setup_fields, assignments = ipc.receive_message(request_reader)
        setup = worker.WorkerSetup(*setup_fields)
        code, monitor = _prepare_process(setup)
        while assignments:
            worker_id, random_seeds, descriptors = assignments.pop()
            dump_reader, dump_writer = os.pipe()
            process_id = os.fork()
            if process_id == 0:
                later_descriptors = (descriptor for _, _, group in assignments for descriptor in group)
                serve = partial(worker.serve_requests, code, setup, monitor, random_seeds, *descriptors)
                _run_worker(
                    serve, descriptors, [request_reader, reply_writer, *later_descriptors], dump_writer
                )
            workers[worker_id] = process_id, dump_reader
            for descriptor in (*descriptors, dump_writer):
                os.close(descriptor)
        ipc.send_message(reply_writer, None)
        while request := ipc.receive_message(request_reader):
            worker_id, is_hung = request
            process_id, dump_reader = workers.pop(worker_id)
            ipc.send_message(reply_writer, _kill_worker(process_id, dump_reader, is_hung))
    except (EOFError, BrokenPipeError):
        pass
    finally:
        for process_id, dump_reader in workers.values():
            _kill_worker(process_id, dump_reader, is_hung=False)
    os._exit(0)


def _prepare_process(setup: worker.WorkerSetup) -> tuple[CodeType, FileMonitor]:
    """Do the work that all workers inherit. Return the agent's code and the installed file monitor."""
    root, original, *_ = setup.monitor_arguments
    # PYTHONPATH or an editable install may name the directory that the snapshot has copied.
    sys.path[:] = [root + original if os.path.realpath(path) == original else path for path in sys.path]
    os.chdir(setup.working_directory)
    # Compiled here, because marshalling changes the order of a constant set.
    with warnings.catch_warnings(action="ignore"):
        code = compile(setup.source, setup.main_path, "exec", dont_inherit=True)
    _normalize_imported_code()
    monitor = FileMonitor(*setup.monitor_arguments)
    monitor.install_hooks()
    if not setup.is_shared:
        _preload_packages({name.partition(".")[0] for name in code.co_names} & _PRELOADED_PACKAGES)
    monitor.check_imports()  # once for all workers
    agent_directory = setup.main_path.rpartition(os.sep)[0]
    if PathFinder.find_spec("verdax", [agent_directory]):  # the submission has its own module of that name
        for name in [name for name in sys.modules if name.partition(".")[0] == "verdax"]:
            if name != observations.__name__:  # `pickle` looks up the observation's class there
                del sys.modules[name]
    gc.freeze()  # otherwise the first collection in each worker would copy every page
    return code, monitor


def _normalize_imported_code() -> None:
    """Give a module's constant sets the same order whether or not its bytecode was cached."""
    compile_source = SourceFileLoader.source_to_code

    def compile_as_cached(*arguments: Any, **options: Any) -> CodeType:
        return marshal.loads(marshal.dumps(compile_source(*arguments, **options)))

    SourceFileLoader.source_to_code = compile_as_cached  # type: ignore[method-assign]


def _preload_packages(packages: set[str]) -> None:
    """Import `packages` once, since importing them costs each worker more than a fast agent's whole game."""
    sys.modules.update(dict.fromkeys(_BLOCKED_DURING_PRELOAD))  # type: ignore[arg-type]  # None blocks an import
    for package in sorted(packages):
        with contextlib.suppress(Exception), contextlib.redirect_stderr(sys.stdout):
            __import__(package)  # a failure recurs in the agent, where it is reported
    for name in _BLOCKED_DURING_PRELOAD:
        del sys.modules[name]
    if official_utilities := sys.modules.get("kaggle_environments.utils"):
        vars(official_utilities)["Struct"] = observations.Struct  # for the agent's `isinstance`


def _run_worker(
    serve: Callable[[], None], descriptors: tuple[int, ...], unused_descriptors: list[int], dump_writer: int
) -> NoReturn:
    """Set up a forked worker, and call `serve`, which uses the `descriptors` of `serve_requests`."""
    try:
        os.setpgid(0, 0)  # so that the agent's child processes are killed with it
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        for descriptor in unused_descriptors:
            os.close(descriptor)
        os.dup2(_STDOUT, _STDERR)
        # A child of the agent that held these open would hide a crash.
        reply_writer = descriptors[1]
        os.register_at_fork(after_in_child=lambda: os.dup2(_STDIN, reply_writer, inheritable=False))
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        faulthandler.enable(dump_writer, all_threads=False)
        faulthandler.register(signal.SIGUSR1, dump_writer, all_threads=False)
        serve()
    finally:
        os._exit(1)


def _kill_worker(process_id: int, dump_reader: int, is_hung: bool) -> tuple[int, str]:
    """Kill a worker and its process group. Return its exit code, and its stack dump if it crashed or hung."""
    if is_hung:
        os.kill(process_id, signal.SIGUSR1)
        time.sleep(_STACK_DUMP_SECONDS)
    os.kill(process_id, signal.SIGKILL)
    with contextlib.suppress(ProcessLookupError, PermissionError):  # it may have no group yet
        os.killpg(process_id, signal.SIGKILL)
    _, status = os.waitpid(process_id, 0)
    os.set_blocking(dump_reader, False)
    with open(dump_reader, "rb", buffering=0) as pipe:
        stack_dump = (pipe.read(_MAX_STACK_DUMP_BYTES) or b"").decode(errors="replace")
    return os.waitstatus_to_exitcode(status), stack_dump
