"""Run directories: opening one for training, and reading its weights."""

import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock
import jax

from verdax.agents.policy import Weights
from verdax.agents.storage.checkpoints import (
    Checkpoint,
    find_checkpoint,
    list_checkpoints,
    mark_checkpoint_kept,
    quarantine_checkpoint,
    read_checkpoint,
    write_checkpoint,
)
from verdax.agents.storage.experiments import ExperimentDescription, merge_experiment, write_experiment
from verdax.agents.storage.migration import ADDED_STATE_FIELDS
from verdax.agents.storage.run_logs import METRICS_FILE as METRICS_FILE
from verdax.agents.storage.run_logs import RunLog
from verdax.agents.storage.run_names import RunSelection, parse_run_name
from verdax.agents.storage.run_settings import (
    SETTINGS_FILE,
    SettingChange,
    StorableSettings,
    check_settings,
    update_settings,
    write_settings,
)
from verdax.agents.storage.run_settings import read_settings as read_settings
from verdax.agents.storage.state_arrays import (
    StateT,
    flatten_state,
    get_named_leaves,
    is_in_fields,
    unflatten_state,
)
from verdax.agents.storage.version_1_names import NameTranslator
from verdax.envs.common.devices import gather_from_hosts
from verdax.envs.common.errors import VerdaxError
from verdax.envs.common.files import PARTIAL_FILE_SUFFIX, report_full_disk

LOCK_FILE = ".lock"


class Run:
    """A run directory that `open_run` has opened for training. It is unchanged until `save` or `log`.

    `saved_step` is the step of its newest intact checkpoint, or None if it has none.
    """

    def __init__(self, directory: Path, exit_stack: ExitStack, changes: Sequence[SettingChange]) -> None:
        self._directory, self._exit_stack, self._changes = directory, exit_stack, changes
        self._is_writer = jax.process_index() == 0  # every host holds the whole state
        self._log: RunLog | None = None
        self._unsaved_experiment: ExperimentDescription = {}
        with _synchronize_hosts():
            self._checkpoint = read_checkpoint(directory)
            metrics_path = directory / METRICS_FILE
            if not self._checkpoint and metrics_path.exists() and metrics_path.stat().st_size:
                raise VerdaxError(
                    f"{directory} has metrics but no checkpoint; restore it or choose another directory"
                )
        self.saved_step = self._checkpoint.step if self._checkpoint else None

    def check_experiment(self, experiment: ExperimentDescription) -> None:
        """Raise if the checkpoints are not of `experiment`, which is then stored with the next checkpoint."""
        with _synchronize_hosts():
            is_new = self.saved_step is None
            self._unsaved_experiment = experiment if is_new else merge_experiment(self._directory, experiment)

    def get_stored_shape(self, name: str) -> tuple[int, ...]:
        """Return the shape of the array `name` in the checkpoint of `saved_step`."""
        checkpoint = self._checkpoint or _require_checkpoint(self._directory)
        if name not in checkpoint.arrays:
            raise VerdaxError(f"{checkpoint.path} is of another experiment: it lacks the array {name}")
        return checkpoint.arrays[name].shape

    def restore(self, like: StateT) -> StateT:
        """Return the state of `saved_step` on the host, with the structure, shapes and dtypes of `like`."""
        with _synchronize_hosts():
            checkpoint = self._checkpoint or _require_checkpoint(self._directory)
            self._checkpoint = None  # frees its memory
            with _report_mismatch(checkpoint):
                state = unflatten_state(checkpoint.arrays, like, ADDED_STATE_FIELDS)
        return state

    def save(self, step: int, state: Any, keep: bool = False) -> None:
        """Write the pytree `state` as the checkpoint of `step`, unless it has one. Call it on every host.

        With `keep`, later checkpoints do not replace this one.
        """
        arrays = flatten_state(state) if step != self.saved_step else None
        with _synchronize_hosts(), self._report_full_disk():
            if self._is_writer:
                self._open_log().flush()
                if keep:
                    mark_checkpoint_kept(self._directory, step)
                if arrays is not None:
                    if self._unsaved_experiment:
                        write_experiment(self._directory, self._unsaved_experiment)
                    write_checkpoint(self._directory, step, arrays)
                    self._unsaved_experiment = {}
        self.saved_step, self._checkpoint = step, None

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        """Append the `metrics` of `step` to `metrics.jsonl` and to TensorBoard's events."""
        if self._is_writer:
            with self._report_full_disk():
                self._open_log().append(step, metrics)

    def _open_log(self) -> RunLog:
        """Return the log. The first call stores changed settings, and rolls the run back to `saved_step`."""
        if self._log is None:
            self._store_changed_settings()
            metrics_path = self._directory / METRICS_FILE
            for path in list_checkpoints(self._directory):
                if int(path.name) > (self.saved_step or 0):
                    quarantined = quarantine_checkpoint(path)
                    if quarantined.is_dir() and metrics_path.exists():
                        shutil.copy(metrics_path, quarantined)  # keeps the lines that `RunLog` truncates
            self._log = RunLog(self._directory, self.saved_step or 0)
            self._exit_stack.push(self._close_log)
        return self._log

    def _store_changed_settings(self) -> None:
        # The weights from before an extension stay playable. The marker precedes the new settings, after
        # which a resumed run is no longer an extension.
        if self.saved_step and any(change.is_budget for change in self._changes):
            mark_checkpoint_kept(self._directory, self.saved_step)
        if self._changes:
            update_settings(self._directory, self._changes)

    def _close_log(self, error_type: type[BaseException] | None, *_: object) -> None:
        assert self._log
        # A second failure must not replace the error that ended the run.
        with suppress(OSError) if error_type else self._report_full_disk():
            self._log.close()

    def _report_full_disk(self) -> AbstractContextManager[None]:
        hint = f"Free some space, and the same command resumes from step {self.saved_step or 0:,}."
        return report_full_disk(self._directory, hint)


@contextmanager
def open_run(directory: Path | str, settings: StorableSettings, can_extend: bool = True) -> Iterator[Run]:
    """Start a run in `directory` if it is new or empty, or reopen the run there if it has these `settings`.

    With `can_extend`, `settings` may have more steps than the run, which then adopts them. The directory is
    locked against other trainers until the context exits.
    """
    directory = Path(directory)
    with ExitStack() as exit_stack:
        with _synchronize_hosts(), report_full_disk(directory):
            if jax.process_index() == 0:
                _acquire_directory(directory, settings, exit_stack)
        with _synchronize_hosts():
            if not (directory / SETTINGS_FILE).exists():
                raise VerdaxError(f"{directory} must be on a file system that all hosts share")
            changes = check_settings(directory, settings, can_extend)
        yield Run(directory, exit_stack, changes)


def check_run_directory(directory: Path) -> None:
    """Raise if the existing `directory` is not empty and holds no run."""
    names = {path.name for path in directory.iterdir() if not path.match(f".*{PARTIAL_FILE_SUFFIX}")}
    if names - {LOCK_FILE} and SETTINGS_FILE not in names:
        raise VerdaxError(f"{directory} holds other files and no run; choose a new or empty directory")


def find_latest_checkpoint(directory: Path) -> Path | None:
    """Return the newest complete checkpoint of the run in `directory`, if any, without verifying it."""
    return next(iter(list_checkpoints(directory)), None)


def keep_checkpoint(name: Path | str) -> int:
    """Exempt a checkpoint from deletion, and return its step.

    `name` is `RUN@STEP`, or a run directory for its newest checkpoint. Training may continue meanwhile.
    """
    directory, step, _ = _select_run(name)
    path = find_latest_checkpoint(directory) if step is None else find_checkpoint(directory, step)
    if path is None:
        raise VerdaxError(f"{directory} has no checkpoint yet")
    mark_checkpoint_kept(directory, int(path.name))
    return int(path.name)


def read_weights(directory: Path | str, like: Weights, part: str = "weights") -> Weights:
    """Read the field `part` of the newest intact checkpoint in `directory` onto the first local device.

    `RUN@STEP` as `directory` selects that step's checkpoint. `like` is a pytree with the shapes and dtypes of
    the result. Nothing is written, so training may continue meanwhile.
    """
    return read_fields(directory, {part: like})[part]


def read_fields(directory: Path | str, like: dict[str, Any]) -> dict[str, Any]:
    """Read several fields of one checkpoint as `read_weights` does. `like` maps each field to its shapes."""
    selection = _select_run(directory)
    translator = NameTranslator(get_named_leaves(like))
    checkpoint = _require_checkpoint(
        selection.directory,
        lambda stored_name: is_in_fields(translator.translate_name(stored_name), like),
        selection.step,
    )
    with _report_mismatch(checkpoint):
        return jax.device_put(unflatten_state(checkpoint.arrays, like), jax.local_devices()[0])


def _select_run(name: Path | str) -> RunSelection:
    return parse_run_name(name) or RunSelection(Path(name))


def _require_checkpoint(
    directory: Path, is_selected: Callable[[str], bool] = lambda name: True, step: int | None = None
) -> Checkpoint:
    if not (checkpoint := read_checkpoint(directory, is_selected, step)):
        raise VerdaxError(f"{directory} has no checkpoint yet")
    return checkpoint


def _acquire_directory(directory: Path, settings: StorableSettings, exit_stack: ExitStack) -> None:
    """Create and lock `directory`, and write `settings` if it is new."""
    directory.mkdir(parents=True, exist_ok=True)
    check_run_directory(directory)
    try:
        exit_stack.enter_context(filelock.FileLock(directory / LOCK_FILE, blocking=False))
    except filelock.Timeout:
        raise VerdaxError(f"Another process is training in {directory}") from None
    if not (directory / SETTINGS_FILE).exists():
        write_settings(directory, settings)


@contextmanager
def _report_mismatch(checkpoint: Checkpoint) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise VerdaxError(f"{checkpoint.path} is of another policy or experiment: {error}") from None


@contextmanager
def _synchronize_hosts() -> Iterator[None]:
    """Wait for all hosts on exit. An error on one host is raised on each, so that none is left waiting."""
    local_message = None
    try:
        yield
    except (VerdaxError, OSError) as error:
        local_message = str(error)
    for message in gather_from_hosts(local_message, str | None):
        if message:
            raise VerdaxError(message)
