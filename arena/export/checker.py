"""Checking a user's submission with the validation of exported ones."""

import os
import re
import sys
import tarfile
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from verdax.arena.export.report import CheckReport
from verdax.arena.export.validator import find_interpreter, validate_archive
from verdax.arena.fixtures import fresh_fixtures
from verdax.arena.submissions import load_submission, notices
from verdax.arena.submissions.archive import MAX_MEMBER_COUNT, MAX_UNPACKED_BYTES, is_archive
from verdax.arena.submissions.snapshot import CopyLimit, plan_copy
from verdax.envs.common.errors import VerdaxError
from verdax.envs.kaggriculture.official import OVERAGE_SECONDS

_MISSING_FILE_ERROR = re.compile("ModuleNotFoundError|FileNotFoundError")


def check_submission(
    path: str | os.PathLike[str],
    *,
    configuration: Mapping[str, Any] | None = None,
    seed: int = 0,
    python: str | os.PathLike[str] | None = None,
    time_bank: float = OVERAGE_SECONDS,
    progress: Callable[[str], None] = lambda text: None,
) -> CheckReport:
    """Play a copy of a submission against itself under the official runner, in one process and over HTTP.

    Args:
        path: An archive, a directory with a `main.py`, or a Python file, which is checked without its
            neighbors, as Kaggle would get it.
        configuration: The official configuration keys of the game.
        seed: The seed of the game.
        python: The interpreter that plays it. By default, the current one.
        time_bank: The seconds that the agent may use beyond `actTimeout`, up to the official 60.
        progress: Called with a message before each game.

    Returns:
        The result of each check. A failed check does not raise.
    """
    path = Path(path)
    if not (path.is_file() or path.is_dir()):
        raise VerdaxError(
            f"{path}: there is no such file or directory; give a main.py, its directory or its archive"
        )
    if not 0 <= time_bank <= OVERAGE_SECONDS:
        raise VerdaxError(f"time_bank must be from 0 to the official {OVERAGE_SECONDS} s, not {time_bank}")
    (fixture,) = fresh_fixtures(1, seed, configuration=configuration)
    interpreter = find_interpreter(python or sys.executable, needs_jax=False)
    if path.is_dir() and not (path / "main.py").is_file():
        return CheckReport(str(path), 0, "the directory has no main.py")

    with tempfile.TemporaryDirectory(prefix="verdax-check-") as temporary_directory:
        is_packed = path.is_file() and is_archive(path)
        archive = path if is_packed else Path(temporary_directory, "submission.tar.gz")
        if not is_packed and (size_error := _pack_submission(path, archive)):
            return CheckReport(str(path), None, size_error)
        size_bytes = archive.stat().st_size
        if file_error := _find_file_error(archive):
            return CheckReport(str(path), size_bytes, file_error)
        trial, http_trial = validate_archive(
            interpreter,
            archive,
            fixture.configuration,
            seed,
            time_bank=time_bank,
            local_directory=(path if path.is_dir() else path.parent).resolve(),
            progress=progress,
        )
    if path.is_file() and not is_packed and _MISSING_FILE_ERROR.search(trial.error or ""):
        trial.error = f"{trial.error}. A Python file is checked alone; if it needs others, give its directory"
    return CheckReport(str(path), size_bytes, None, trial, http_trial)


def _pack_submission(path: Path, archive: Path) -> str | None:
    """Write the Python file or the directory `path` to `archive`, or return why it is too large."""
    if path.is_dir():
        directory = path.resolve()
        plan = plan_copy(directory, CopyLimit(MAX_MEMBER_COUNT, MAX_UNPACKED_BYTES))
        if not plan.is_complete:
            return f"the directory holds over {MAX_MEMBER_COUNT:,} files or {MAX_UNPACKED_BYTES >> 20:,} MiB"
        members = {str(member.relative_to(directory)): member for member in (*plan.directories, *plan.copies)}
    else:
        members = {"main.py": path}
    with tarfile.open(archive, "w:gz", compresslevel=6, dereference=True) as tar:  # gzip's default level
        for name, member in members.items():
            tar.add(member, name, recursive=False)
    return None


def _find_file_error(archive: Path) -> str | None:
    """Return why Kaggle could not unpack `archive` or compile its `main.py`, if there is a reason."""
    try:
        submission = load_submission(archive)
    except VerdaxError as error:
        return str(error).removeprefix(f"{archive}: ")
    messages = (notice.message for notice in submission.list_notices() if notice.kind != notices.ARCHIVE_SIZE)
    return " ".join(messages) or None
