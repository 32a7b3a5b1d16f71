"""The checkpoints of a run: named host arrays in Orbax's format, with a checksum for each file."""

import hashlib
import itertools
import logging
import os
import shutil
import textwrap
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import msgspec

from verdax.agents.storage.orbax_io import load_arrays, save_arrays
from verdax.agents.storage.state_arrays import NamedArrays
from verdax.envs.common.errors import VerdaxError
from verdax.envs.common.files import (
    PARTIAL_FILE_SUFFIX,
    FullDiskError,
    report_full_disk,
    sync_to_disk,
    write_json,
)

CHECKPOINTS_DIRECTORY = "checkpoints"
CHECKSUMS_FILE = "checksums.json"
_RETAINED_COUNT = 2
_KEEP_SUFFIX = ".keep"  # of an empty file that exempts the checkpoint of that step from deletion

_logger = logging.getLogger(__name__)


class Checkpoint(NamedTuple):
    """The directory of a checkpoint, and the arrays that were read from it, by their stored names."""

    path: Path
    arrays: NamedArrays

    @property
    def step(self) -> int:
        """The training step at which it was saved."""
        return int(self.path.name)


class _Checksums(msgspec.Struct, forbid_unknown_fields=True):
    step: int
    sha256: dict[str, str]  # by path within the checkpoint


def list_checkpoints(run_directory: Path) -> list[Path]:
    """Return the complete checkpoints in `run_directory`, newest first. Only those are named by a step."""
    paths = (path for path in (run_directory / CHECKPOINTS_DIRECTORY).glob("*") if path.name.isdecimal())
    return sorted(paths, key=lambda path: int(path.name), reverse=True)


def write_checkpoint(run_directory: Path, step: int, arrays: NamedArrays) -> None:
    """Save `arrays` atomically as the checkpoint of `step`, then delete old ones. Call it on one host."""
    parent = run_directory / CHECKPOINTS_DIRECTORY
    parent.mkdir(exist_ok=True)
    _delete_partial_checkpoints(parent)
    partial = parent / f"{uuid.uuid4().hex}{PARTIAL_FILE_SUFFIX}"
    try:
        save_arrays(partial, arrays, {CHECKSUMS_FILE: True})
        files = sorted(path for path in partial.rglob("*") if path.is_file())
        hashes = {path.relative_to(partial).as_posix(): _hash_file(path) for path in files}
        write_json(partial / CHECKSUMS_FILE, msgspec.to_builtins(_Checksums(step, hashes)))
        for path in (*partial.rglob("*"), partial):
            sync_to_disk(path)
        partial.rename(parent / str(step))
        sync_to_disk(parent)
        for path in list_checkpoints(run_directory)[_RETAINED_COUNT:]:
            if not path.with_suffix(_KEEP_SUFFIX).exists():
                path.rename(path.with_suffix(PARTIAL_FILE_SUFFIX))  # so that no reader finds it half deleted
    finally:
        _delete_partial_checkpoints(parent)


def mark_checkpoint_kept(run_directory: Path, step: int) -> None:
    """Exempt the checkpoint of `step` from deletion. It need not exist yet."""
    parent = run_directory / CHECKPOINTS_DIRECTORY
    parent.mkdir(exist_ok=True)
    (parent / f"{step}{_KEEP_SUFFIX}").touch()
    sync_to_disk(parent)


def find_checkpoint(run_directory: Path, step: int) -> Path:
    """Return the checkpoint of `step`, or raise `VerdaxError` with the steps that have one."""
    paths = {int(path.name): path for path in reversed(list_checkpoints(run_directory))}
    if step not in paths:
        raise VerdaxError(
            f"{run_directory} has no checkpoint of step {step}; its checkpoints are: "
            f"{', '.join(map(str, paths)) or 'none'}. Train with --keep-every to keep more"
        )
    return paths[step]


def read_checkpoint(
    run_directory: Path, is_selected: Callable[[str], bool] = lambda name: True, step: int | None = None
) -> Checkpoint | None:
    """Read the arrays whose stored names `is_selected` accepts from the checkpoint of `step`.

    Without `step` it reads the newest intact checkpoint, logs a warning for each damaged one that is skipped,
    and returns None if there is none yet. It writes nothing, so training may continue meanwhile.
    """
    damage_messages: dict[Path, str] = {}

    def find_next_path() -> Path | None:
        paths = list_checkpoints(run_directory) if step is None else [find_checkpoint(run_directory, step)]
        return next((path for path in paths if path not in damage_messages), None)

    # The directory is listed again after each failure, because a trainer may have added a checkpoint.
    while path := find_next_path():
        try:
            with report_full_disk("A temporary directory"):
                checkpoint = Checkpoint(path, _read_arrays(path, is_selected))
        except (FullDiskError, MemoryError):
            raise
        except Exception as error:  # Orbax raises many types, including `Exception` itself
            if os.path.lexists(path):  # otherwise a trainer has replaced it with a newer one
                damage_messages[path] = f"{path} is damaged ({textwrap.shorten(str(error), 200)})"
        else:
            for message in damage_messages.values():
                _logger.warning("warning: %s; using %s", message, path)
            return checkpoint
    if damage_messages:
        subject = "checkpoint" if step is None else f"checkpoint of step {step}"
        raise VerdaxError(f"{run_directory} has no intact {subject}: {'; '.join(damage_messages.values())}")
    return None


def quarantine_checkpoint(path: Path) -> Path:
    """Rename the damaged checkpoint at `path`, and return its new path.

    Its step can then be saved again, and no cleanup deletes it.
    """
    candidates = (path.with_name(f"{path.name}-damaged-{number}") for number in itertools.count(1))
    return path.rename(next(candidate for candidate in candidates if not candidate.exists()))


def _read_arrays(path: Path, is_selected: Callable[[str], bool]) -> NamedArrays:
    has_checksums = (path / CHECKSUMS_FILE).exists()
    if has_checksums:
        _verify_checksums(path)
    # Without checksums, only decoding every array detects damage.
    arrays, metadata = load_arrays(path, lambda name: is_selected(name) or not has_checksums)
    if CHECKSUMS_FILE in metadata and not has_checksums:
        raise ValueError(f"{CHECKSUMS_FILE} is missing")
    return {name: array for name, array in arrays.items() if is_selected(name)}


def _verify_checksums(path: Path) -> None:
    try:
        checksums = msgspec.json.decode((path / CHECKSUMS_FILE).read_bytes(), type=_Checksums)
    except ValueError as error:
        raise ValueError(f"{CHECKSUMS_FILE} is invalid: {error}") from None
    if checksums.step != int(path.name):
        raise ValueError(f"it holds step {checksums.step}")
    for name, expected in checksums.sha256.items():
        if not (path / name).is_file():
            raise ValueError(f"{name} is missing")
        if _hash_file(path / name) != expected:
            raise ValueError(f"{name} fails its checksum")


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _delete_partial_checkpoints(parent: Path) -> None:
    for path in parent.iterdir():
        if path.name.endswith((PARTIAL_FILE_SUFFIX, ".orbax-checkpoint-tmp")):
            shutil.rmtree(path, ignore_errors=True)
