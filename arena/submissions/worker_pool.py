"""Starting, calling and terminating the fork servers and workers of one block, from the arena's process."""

import os
import re
import select
import signal
import subprocess
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

from verdax.arena.submissions import ipc
from verdax.arena.submissions.observations import ObservationPatches
from verdax.arena.submissions.source import Submission
from verdax.arena.submissions.worker import WorkerReply, format_agent_location
from verdax.envs.common.errors import VerdaxError

_POLL_SECONDS = 0.1
_HASH_SEED_COUNT = 2**32
_MAX_PIPE_BYTES = 2**20  # one read of this size empties a pipe
# Imports the fork server from the directory in `argv`, and leaves `sys.path` unchanged for the agent.
# Empty packages replace its parents, whose `__init__` modules import JAX or are slow to import.
# They are then removed, so that an agent that imports them gets the real ones.
_BOOTSTRAP_SOURCE = """
import os, sys
from importlib import machinery, util
root, packages = sys.argv.pop(), ("verdax", "verdax.arena", "verdax.arena.submissions")
for name in packages:
    sys.modules[name] = util.module_from_spec(machinery.ModuleSpec(name, None, is_package=True))
    sys.modules[name].__path__.append(os.path.join(root, *name.split(".")[1:]))
from verdax.arena.submissions.fork_server import main
for name in packages[1:]:
    del sys.modules[name]
main()
"""
_THREAD_COUNT_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "PJRT_NPROC")
_WORKER_ENVIRONMENT = dict.fromkeys(_THREAD_COUNT_VARIABLES, "1") | {
    "JAX_PLATFORMS": "cpu",
    "CUDA_VISIBLE_DEVICES": "",
    "PYTHONIOENCODING": "utf-8:replace",
    "PYTHONUNBUFFERED": "",
}


class WorkerExit(NamedTuple):
    """How a worker's process ended, as parts of a failure's cause."""

    status: str  # its exit code or signal
    location: str  # the agent's file and line, if it crashed or hung there
    stack_dump: str  # empty unless it crashed or hung


class _Connection(NamedTuple):
    """The arena's file descriptors for one worker."""

    request_writer: int
    reply_reader: int
    poller: "select.poll"  # of both readers
    output_reader: int | None  # non-blocking; None if output is discarded


class WorkerPool:
    """New worker processes for the games of a block. They all end when `exit_stack` closes.

    A worker's ID is the index of its first game, and `game_indices` maps each ID to all of that worker's
    games. A worker has several games only if `is_shared`. If there is an `on_output`, each game has its own
    worker, and it receives a game's index and each chunk of that game's output.
    """

    def __init__(
        self,
        submission: Submission,
        configuration: dict[str, Any],
        seeds: Sequence[int],
        seats: Sequence[int],
        stop: threading.Event,
        exit_stack: ExitStack,
        on_output: Callable[[int, bytes], None] | None = None,
    ) -> None:
        self._submission, self._stop, self._on_output = submission, stop, on_output
        self.is_shared = submission.can_share_process and len(seeds) > 1 and on_output is None
        self.game_indices: dict[int, list[int]] = {}
        self._connections: dict[int, _Connection] = {}  # by worker ID
        self._fork_servers: dict[int, subprocess.Popen[bytes]] = {}  # by worker ID
        setup = submission.create_setup(configuration, self.is_shared)
        random_seeds = [f"{seed}/{seat}" for seed, seat in zip(seeds, seats, strict=True)]

        # A hash seed is fixed when an interpreter starts, so each needs its own fork server.
        needs_hash_seeds = submission.can_observe_hash_seed or not self.is_shared
        indices_by_hash_seed = defaultdict(list)
        for game_index, seed in enumerate(seeds):
            hash_seed = seed % _HASH_SEED_COUNT if needs_hash_seeds else 0
            indices_by_hash_seed[hash_seed].append(game_index)

        for hash_seed, indices in indices_by_hash_seed.items():
            workers = {indices[0]: indices} if self.is_shared else {index: [index] for index in indices}
            self.game_indices |= workers
            descriptors = self._start_fork_server(hash_seed, list(workers), exit_stack)
            assignments = [
                (worker_id, {index: random_seeds[index] for index in worker_games}, descriptors[worker_id])
                for worker_id, worker_games in workers.items()
            ]
            self._call_fork_server(indices[0], (tuple(setup), assignments))

    def call_worker(
        self, worker_id: int, request: dict[int, ObservationPatches], timeout: float
    ) -> WorkerReply:
        """Play one turn in each game of `request`, and return the worker's reply.

        Raises:
            TimeoutError: The worker sent no reply for `timeout` seconds.
            EOFError: The worker has exited.
            CancelledError: `stop` was set.
        """
        request_writer, reply_reader, poller, _ = self._connections[worker_id]

        def wait_until_readable() -> None:
            waited_seconds = 0.0  # counted in polls, so that time suspended by Ctrl-Z is free
            while not self._stop.is_set():
                start_time = time.monotonic()
                ready_descriptors = dict(poller.poll(_POLL_SECONDS * 1000))
                self._forward_output(worker_id)
                if reply_reader in ready_descriptors:
                    return
                waited_seconds += min(time.monotonic() - start_time, _POLL_SECONDS)
                if waited_seconds > timeout:
                    raise TimeoutError
            raise CancelledError

        try:
            ipc.send_message(request_writer, request)
        except BrokenPipeError:
            raise EOFError from None
        return ipc.receive_message(reply_reader, wait_until_readable)

    def terminate_worker(self, worker_id: int, is_hung: bool = False) -> WorkerExit:
        """Kill a worker and return how it ended. With `is_hung`, its stack is dumped first."""
        exit_code, stack_dump = self._call_fork_server(worker_id, (worker_id, is_hung))
        self._forward_output(worker_id)
        if exit_code >= 0:
            status = f"exited with code {exit_code}"
        else:
            status = f"died of signal {-exit_code}, {signal.strsignal(-exit_code)}"
        frames = re.findall(r'File "(.*)", line (\d+)', stack_dump)
        # `faulthandler` escapes all characters but ASCII.
        directory = str(self._submission.main.parent).encode("ascii", "backslashreplace").decode()
        return WorkerExit(status, format_agent_location(frames, directory), stack_dump)

    def _forward_output(self, worker_id: int) -> None:
        output_reader = self._connections[worker_id].output_reader
        if self._on_output and output_reader is not None:
            with suppress(BlockingIOError):
                self._on_output(worker_id, os.read(output_reader, _MAX_PIPE_BYTES))

    def _start_fork_server(
        self, hash_seed: int, worker_ids: list[int], exit_stack: ExitStack
    ) -> dict[int, tuple[int, ...]]:
        """Start a fork server. Return the descriptors that each worker passes to `serve_requests`."""
        worker_descriptors: dict[int, tuple[int, ...]] = {}
        with ExitStack() as inherited_stack:  # closes this process's copies of the workers' descriptors
            for worker_id in worker_ids:
                request_reader, request_writer = _open_pipe(inherited_stack, exit_stack)
                reply_reader, reply_writer = _open_pipe(exit_stack, inherited_stack)
                poller, output_reader = select.poll(), None
                poller.register(reply_reader, select.POLLIN)
                worker_descriptors[worker_id] = request_reader, reply_writer
                if self._on_output:
                    # This process keeps the write end open too, so the reader never polls as closed.
                    output_reader, output_writer = _open_pipe(exit_stack, exit_stack)
                    os.set_blocking(output_reader, False)
                    poller.register(output_reader, select.POLLIN)
                    worker_descriptors[worker_id] += (output_writer,)
                self._connections[worker_id] = _Connection(
                    request_writer, reply_reader, poller, output_reader
                )
            fork_server = subprocess.Popen(
                [sys.executable, "-P", "-c", _BOOTSTRAP_SOURCE, str(Path(__file__).parents[2])],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                pass_fds=[descriptor for group in worker_descriptors.values() for descriptor in group],
                env=os.environ | _WORKER_ENVIRONMENT | {"PYTHONHASHSEED": str(hash_seed)},
                process_group=0,  # Ctrl-C must not kill it before it has killed the workers
            )
            exit_stack.enter_context(fork_server)
            exit_stack.callback(_stop_fork_server, fork_server)
        self._fork_servers |= dict.fromkeys(worker_ids, fork_server)
        return worker_descriptors

    def _call_fork_server(self, worker_id: int, request: Any) -> Any:
        fork_server = self._fork_servers[worker_id]
        assert fork_server.stdin and fork_server.stdout
        try:
            ipc.send_message(fork_server.stdin.fileno(), request)
            return ipc.receive_message(fork_server.stdout.fileno())
        except (BrokenPipeError, EOFError):
            raise VerdaxError(f"The process that runs {self._submission.path} ended unexpectedly") from None


def _stop_fork_server(fork_server: subprocess.Popen[bytes]) -> None:
    """Request an exit. Closing its input is not enough if a fork of this process holds a copy of it."""
    assert fork_server.stdin
    with suppress(BrokenPipeError):
        ipc.send_message(fork_server.stdin.fileno(), None)


def _open_pipe(reader_stack: ExitStack, writer_stack: ExitStack) -> tuple[int, int]:
    """Return the read and write ends of a new pipe, each of which closes with its stack."""
    reader, writer = os.pipe()
    reader_stack.callback(os.close, reader)
    writer_stack.callback(os.close, writer)
    return reader, writer
