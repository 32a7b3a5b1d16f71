"""The process in which an agent plays its seat: in one game, or in several if it can share a process."""

import os
import reprlib
import sys
from collections.abc import Callable, Iterable
from time import perf_counter
from types import CodeType
from typing import Any, NamedTuple

from verdax.arena.submissions import agent_loader, ipc
from verdax.arena.submissions.events import STREAM_ERROR, Event, drain_events, record_event
from verdax.arena.submissions.file_monitor import FileMonitor
from verdax.arena.submissions.isolation import create_isolated_builtins
from verdax.arena.submissions.observations import ObservationCache, ObservationPatches, copy_as_struct
from verdax.arena.submissions.randomness import seed_process
from verdax.arena.submissions.streams import CapturedStream, LogWriter

_MAX_MESSAGE_LENGTH = 300
_MAXRSS_UNIT_BYTES = 1 if sys.platform == "darwin" else 1024
# The agent's directory may be a home directory that contains this package and the standard library.
_NON_AGENT_DIRECTORIES = tuple(file.rpartition(os.sep)[0] + os.sep for file in (__file__, os.__file__))

# These are plain tuples, because `marshal` cannot encode a subclass.
# The seconds taken, the action and any error message. An agent that gave no action stops playing.
TurnResult = tuple[float, dict[str, Any] | None, str | None]
# A result for each game of the request, the process's peak memory in bytes, and the new events.
WorkerReply = tuple[list[TurnResult], int, list[Event]]


class WorkerSetup(NamedTuple):
    """The parameters that all of a submission's workers in a block have in common."""

    source: str
    main_path: str  # in the snapshot
    working_directory: str
    monitor_arguments: tuple[str, str, int, bool]  # of `FileMonitor`
    configuration: dict[str, Any]
    is_shared: bool
    needs_file_streams: bool


class _AgentInstance:
    """The agent of one game, with its own globals and observation."""

    def __init__(self, code: CodeType, setup: WorkerSetup, random_seed: str, stream: CapturedStream) -> None:
        self._code, self._configuration, self._stream = code, setup.configuration, stream
        self._directory = code.co_filename.rpartition(os.sep)[0]
        self._globals: dict[str, Any] = {}
        if setup.is_shared:
            self._globals["__builtins__"] = create_isolated_builtins(random_seed)
        else:
            seed_process(random_seed)
        self._observation = ObservationCache()
        self._agent: Callable[..., Any] | None = None
        self._argument_count = 0
        self.error: BaseException | None = None  # the exception that stopped the agent

    def play_turn(self, patches: ObservationPatches) -> TurnResult:
        self._observation.apply_patches(patches)
        arguments = [self._observation.copy_observation()]
        self._stream.was_used_as_file = False
        start_time = perf_counter()  # loading counts toward the first turn
        try:
            if self._agent is None:
                self._agent = agent_loader.load_agent(self._code, self._directory, self._globals)
                self._argument_count = agent_loader.get_argument_count(self._agent)
            if self._argument_count > 1:
                configuration = copy_as_struct(self._configuration)
                configuration["__raw_path__"] = self._code.co_filename  # officially a key, not an attribute
                arguments.append(configuration)
            action, error_message = _parse_return_value(self._agent(*arguments[: self._argument_count]))
        except BaseException as error:
            self.error = error
            action, error_message = None, _format_error(error, self._directory)
            if self._stream.was_used_as_file:
                record_event(STREAM_ERROR, error_message)
        return perf_counter() - start_time, action, error_message


def serve_requests(
    code: CodeType,
    setup: WorkerSetup,
    monitor: FileMonitor,
    random_seeds: dict[int, str],
    request_reader: int,
    reply_writer: int,
    output_writer: int | None = None,
) -> None:
    """Play the agent `code` in the games that are the keys of `random_seeds`, until the process is killed.

    Each request on the descriptor `request_reader` maps game indices to observation patches, and gets a
    `WorkerReply` on `reply_writer`. A worker with one game can send the agent's output to `output_writer`.
    """
    import resource  # Windows lacks it, and imports this module even to play JAX agents

    stream = CapturedStream()
    log_writer = None if output_writer is None else LogWriter(output_writer)
    if log_writer:
        vars(stream)["write"] = log_writer.write_text
    if not setup.needs_file_streams:
        sys.stdout = sys.stderr = stream
    agents = {index: _AgentInstance(code, setup, seed, stream) for index, seed in random_seeds.items()}
    while True:
        request = ipc.receive_message(request_reader)
        results = [agents[game_index].play_turn(patches) for game_index, patches in request.items()]
        monitor.check_imports()
        peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _MAXRSS_UNIT_BYTES
        events = drain_events()  # before a traceback reads source files, which would count as the agent's
        if log_writer:
            (agent,) = agents.values()
            log_writer.end_turn(agent.error)
        ipc.send_message(reply_writer, (results, peak_bytes, events))


def format_agent_location(frames: Iterable[tuple[str, Any]], directory: str) -> str:
    """Return ` (FILE, line N)` for the first of `frames` in the agent's `directory`, or an empty string.

    `frames` holds pairs of a path and a line number, innermost first.
    """
    for path, line_number in frames:
        name = path.removeprefix(directory + os.sep)
        if name != path and "site-packages" not in name and not path.startswith(_NON_AGENT_DIRECTORIES):
            return f" ({name}, line {line_number})"
    return ""


def _parse_return_value(value: Any) -> tuple[dict[str, Any], str | None]:
    """Return the action that the agent's return `value` stands for, and an error message if it is invalid."""
    if isinstance(value, dict):
        return agent_loader.normalize_action(value), None
    if isinstance(value, BaseException):
        raise value
    # The official schema replaces any other value with a pass.
    if value is None:
        return {}, None
    return {}, f"returned {reprlib.repr(value)}, which is no action dict"


def _format_error(error: BaseException, directory: str) -> str:
    frames, traceback = [], error.__traceback__
    while traceback:  # importing the `traceback` module would be a fifth of the startup time
        frames.append((traceback.tb_frame.f_code.co_filename, traceback.tb_lineno))
        traceback = traceback.tb_next
    message = " ".join(str(error).split())[:_MAX_MESSAGE_LENGTH].encode(errors="replace").decode()
    summary = f"{type(error).__name__}: {message}".removesuffix(": ")
    return summary + format_agent_location(reversed(frames), directory)
