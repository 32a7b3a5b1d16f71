"""A submission in one block of games: its turns, its time banks, its failures and its logs."""

import logging
import threading
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

import msgspec

from verdax.arena.submissions.events import STREAM_ERROR, Event
from verdax.arena.submissions.failures import Failure, FailureEffect
from verdax.arena.submissions.logs import GameLog
from verdax.arena.submissions.observations import ObservationPatches
from verdax.arena.submissions.patches import compute_patches
from verdax.arena.submissions.scheduler import MAX_SESSION_BYTES, BlockRestartError, get_max_game_count
from verdax.arena.submissions.source import Submission
from verdax.arena.submissions.turn_times import TurnTimes, merge_turn_times
from verdax.arena.submissions.worker import TurnResult
from verdax.arena.submissions.worker_pool import WorkerExit, WorkerPool
from verdax.envs.common.errors import VerdaxError
from verdax.envs.kaggriculture.configuration import Configuration
from verdax.envs.kaggriculture.state import State

GRACE_SECONDS = 0.5  # a worker times its own turn, and counts as hung this long after the limit
SHARED_PROCESS_SECONDS = 3.0  # for all turns of a block; a slower agent gains little from sharing a process

_logger = logging.getLogger(__name__)


class SubmissionSession:
    """One submission that plays a block of games: game i has the seed `seeds[i]`, and it takes `seats[i]`.

    `failures` maps the index of each game in which it has failed to that failure and its effect. Once `stop`
    is set, a turn raises `CancelledError`. `match_indices[i]` identifies game i in logs and turn times.

    With `keep_logs`, or if the submission has a `log_directory`, `logs` holds each game's log. `close` writes
    them to that directory, and lists the files in `log_paths`.
    """

    def __init__(
        self,
        submission: Submission,
        configuration: Configuration,
        seeds: Sequence[int],
        seats: Sequence[int],
        match_indices: Sequence[int],
        stop: threading.Event,
        keep_logs: bool = False,
    ) -> None:
        self.failures: dict[int, tuple[Failure, FailureEffect]] = {}
        self._submission, self._configuration, self._seats = submission, configuration, seats
        self._seeds, self._match_indices = seeds, match_indices
        self.logs: dict[int, GameLog] = {}
        self.log_paths: dict[int, Path] = {}
        if keep_logs or submission.log_directory:
            for game_index, (seed, seat) in enumerate(zip(seeds, seats, strict=True)):
                title = f"{submission.path}, seed {seed}, seat {seat}"
                self.logs[game_index] = GameLog(title, submission.snapshot)
        self._step = 0  # of the current turn
        self._turn_seconds: list[dict[int, float]] = [{} for _ in seats]  # for each game, by step
        # In seconds, for each game in which the agent is still active.
        self._time_banks = dict.fromkeys(range(len(seats)), submission.time_bank)
        self._previous_state: State | None = None
        self._peak_bytes, self._shared_seconds = 0, 0.0
        with ExitStack() as exit_stack:
            agent_configuration = _create_agent_configuration(configuration)
            on_output = self._log_output if self.logs else None
            self._workers = WorkerPool(
                submission, agent_configuration, seeds, seats, stop, exit_stack, on_output
            )
            self._cleanup = exit_stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        self.close(error)

    def close(self, error: BaseException | None = None) -> None:
        """Terminate the workers and write the logs. Without an `error`, raise if a changed file was read."""
        self._cleanup.close()
        directory = self._submission.log_directory
        if directory and not isinstance(error, BlockRestartError):  # a restarted block logs its games again
            try:
                for index, log in self.logs.items():
                    self.log_paths[index] = log.write_file(
                        directory, self._match_indices[index], self._seeds[index], self._seats[index]
                    )
            except (VerdaxError, OSError) as write_error:  # a full disk must not discard the match's results
                _logger.warning("Some logs were not written: %s", write_error)
        if error is None:
            self._submission.require_unchanged_reads()

    def get_turn_times(self) -> TurnTimes | None:
        """Return the statistics of the turns so far, or None if none has been timed."""
        game_times = []
        for match_index, seconds_by_step in zip(self._match_indices, self._turn_seconds, strict=True):
            if seconds_by_step:
                timeout = self._configuration.act_timeout
                overage = sum(seconds - timeout for seconds in seconds_by_step.values() if seconds > timeout)
                bank_seconds = float(min(overage, self._submission.time_bank))
                game_times.append(TurnTimes.from_game(match_index, seconds_by_step, bank_seconds))
        return merge_turn_times(game_times)

    def get_actions(self, state: State) -> list[dict[str, Any] | None]:
        """Return the agent's official action in each game, or None where it has stopped.

        Call it for each step in order. `state` is a batch on the host, and games past `seats` are padding.
        The workers run one after another, so that each has the block's core to itself.

        Raises:
            BlockRestartError: The block must be split and played again.
        """
        actions: list[dict[str, Any] | None] = [None] * len(self._seats)
        if state.fault.any():
            for game_index in [index for index in self._time_banks if state.fault[:, index].any()]:
                self._stop_agent(game_index)  # the engine has frozen its game
        if game_indices := list(self._time_banks):
            self._step = int(state.step[game_indices[0]])
            patches = self._create_patches(state, game_indices)
            if self._workers.is_shared:
                results = self._call_shared_workers(patches)
            else:
                results = self._call_separate_workers(patches)
            for game_index, result in results:
                actions[game_index] = self._process_turn(game_index, result)
        self._previous_state = state
        return actions

    def _create_patches(self, state: State, game_indices: list[int]) -> dict[int, ObservationPatches]:
        """Return each game's patches in built-in types, with the agent's remaining time bank."""
        patches = compute_patches(self._previous_state, state, self._seats, game_indices, self._configuration)
        for game_index, game_patches in patches.items():
            _, root_changes = game_patches[0]
            root_changes["remainingOverageTime"] = self._time_banks[game_index]
        return msgspec.to_builtins(patches)

    def _call_shared_workers(
        self, patches: dict[int, ObservationPatches]
    ) -> Iterable[tuple[int, TurnResult]]:
        """Play one turn. If a worker exits, is slow or is too large, restart with separate processes."""
        with suppress(EOFError, TimeoutError):
            results: dict[int, TurnResult] = {}
            total_bytes = 0
            for worker_id, game_indices in self._workers.game_indices.items():
                request = {index: patches[index] for index in game_indices if index in patches}
                turn_results, peak_bytes, events = self._workers.call_worker(
                    worker_id, request, SHARED_PROCESS_SECONDS
                )
                self._record_events(events)
                results.update(zip(request, turn_results, strict=True))
                total_bytes += peak_bytes
            self._shared_seconds += sum(seconds for seconds, _, _ in results.values())
            if self._shared_seconds < SHARED_PROCESS_SECONDS and total_bytes < MAX_SESSION_BYTES:
                return results.items()
        self._submission.can_share_process = False
        raise BlockRestartError

    def _call_separate_workers(
        self, patches: dict[int, ObservationPatches]
    ) -> Iterable[tuple[int, TurnResult]]:
        """Play one turn. A worker that exits or hangs gives a failure and no result."""
        for game_index, game_patches in patches.items():
            timeout = self._get_time_limit(game_index) + GRACE_SECONDS
            try:
                (result,), peak_bytes, events = self._workers.call_worker(
                    game_index, {game_index: game_patches}, timeout
                )
            except EOFError:
                worker_exit = self._stop_agent(game_index)
                cause = worker_exit.status + worker_exit.location
                self._record_failure(game_index, cause, FailureEffect.STOPPED)
            except TimeoutError:
                self._turn_seconds[game_index][self._step] = timeout
                self._record_timeout(game_index, is_hung=True)
            else:
                self._record_events(events)
                if peak_bytes > self._peak_bytes:
                    self._record_peak_memory(peak_bytes)
                yield game_index, result

    def _record_events(self, events: list[Event]) -> None:
        self._submission.events.update(events)
        if any(kind == STREAM_ERROR for kind, _ in events):
            self._submission.needs_file_streams = True
            raise BlockRestartError

    def _process_turn(self, game_index: int, result: TurnResult) -> dict[str, Any] | None:
        """Charge the turn to the time bank and record any failure. Return the action, or None for a pass."""
        seconds, action, error_message = result
        self._turn_seconds[game_index][self._step] = seconds
        if seconds > self._get_time_limit(game_index):
            self._record_timeout(game_index, is_hung=False)
            return None
        self._time_banks[game_index] -= max(0, seconds - self._configuration.act_timeout)
        if action is None:
            assert error_message is not None
            self._stop_agent(game_index)
            self._record_failure(game_index, error_message, FailureEffect.STOPPED)
            # A failure that recurs with file streams had another cause.
            self._submission.events.discard((STREAM_ERROR, error_message))
        elif error_message:
            self._record_failure(game_index, error_message, FailureEffect.PASSED)
        return action

    def _record_failure(self, game_index: int, cause: str, effect: FailureEffect) -> None:
        """Log a failure in this turn. `failures` keeps the one that stopped the agent, or else its first."""
        if effect is FailureEffect.STOPPED or game_index not in self.failures:
            self.failures[game_index] = Failure(self._step, cause), effect
        if self.logs:
            self.logs[game_index].append_message(self._step, f"Failure: {cause}")

    def _log_output(self, game_index: int, data: bytes) -> None:
        self.logs[game_index].append_output(self._step, data)

    def _get_time_limit(self, game_index: int) -> float:
        return self._configuration.act_timeout + self._time_banks[game_index]

    def _record_peak_memory(self, peak_bytes: int) -> None:
        self._peak_bytes = peak_bytes
        self._submission.peak_bytes = max(self._submission.peak_bytes, peak_bytes)
        # The margin keeps a block that was split to fit from restarting over a few more pages.
        if len(self._time_banks) > get_max_game_count(self._submission) * 3 // 2:
            raise BlockRestartError

    def _record_timeout(self, game_index: int, is_hung: bool) -> None:
        time_limit = self._get_time_limit(game_index)
        location = self._stop_agent(game_index, is_hung).location
        cause = f"timed out with {time_limit:.1f} s for the turn, bank included{location}"
        self._record_failure(game_index, cause, FailureEffect.STOPPED)

    def _stop_agent(self, game_index: int, is_hung: bool = False) -> WorkerExit:
        """Stop calling the agent in one game, and terminate its worker unless other games share it."""
        del self._time_banks[game_index]
        if self._workers.is_shared:
            return WorkerExit(status="", location="", stack_dump="")
        worker_exit = self._workers.terminate_worker(game_index, is_hung)
        if self.logs and worker_exit.stack_dump:
            self.logs[game_index].append_message(self._step, worker_exit.stack_dump.rstrip())
        return worker_exit


def _create_agent_configuration(configuration: Configuration) -> dict[str, Any]:
    """Return `configuration` as an agent receives it. The official engine also sets the seed to None."""
    values = configuration.to_official()
    integer_timeouts = {key: int(values[key]) for key in ("actTimeout", "runTimeout") if values[key] % 1 == 0}
    return {"seed": None} | values | integer_timeouts
