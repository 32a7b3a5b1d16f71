"""Loading a submission from a file, a directory or an archive."""

import ast
import codecs
import os
import re
import shutil
import tempfile
import warnings
import weakref
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from verdax.arena.submissions import archive, events, notices
from verdax.arena.submissions.events import Event
from verdax.arena.submissions.hash_order import can_observe_hash_seed
from verdax.arena.submissions.notices import Notice
from verdax.arena.submissions.snapshot import TEMPORARY_PREFIX, CopyLimit, DirectorySnapshot, plan_copy
from verdax.arena.submissions.worker import WorkerSetup
from verdax.envs.common.errors import VerdaxError
from verdax.envs.common.files import wrap_file_errors
from verdax.envs.kaggriculture.official import OVERAGE_SECONDS

# For the directory of a single Python file, which may be a whole project or a home directory.
NEIGHBOR_LIMIT = CopyLimit(entry_count=2_000, byte_count=notices.KAGGLE_ARCHIVE_BYTES)
_UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_KAGGLE_DIRECTORY = "/kaggle_simulations/agent"
_USES_CWD = re.compile(r"\b(getcwd|cwd|abspath|realpath|resolve|absolute)\(")
_FINDS_OWN_DIRECTORY = re.compile(r"__raw_path__|__file__|co_filename|inspect|sys\.path")


@dataclass(eq=False)
class Submission:
    """A Python agent from `load_submission`, which `play` accepts as a player."""

    path: Path  # as the user gave it
    source: str = field(repr=False)
    snapshot: DirectorySnapshot = field(repr=False)
    main: Path  # in the snapshot
    directory: Path  # the agent's working directory
    time_bank: float  # seconds, for each game
    can_observe_hash_seed: bool  # valid while `can_share_process`; otherwise assumed true
    log_directory: Path | None = None  # if set, each game writes a log file there
    # What loading and play have shown so far:
    events: set[Event] = field(repr=False, default_factory=set)
    peak_bytes: int = 0  # for one game
    can_share_process: bool = True  # between games; see `isolation`
    needs_file_streams: bool = False  # it fails with the official `sys.stdout` or `sys.stderr`

    def create_setup(self, configuration: dict[str, Any], is_shared: bool) -> WorkerSetup:
        """Return the setup of workers that play under the official `configuration`."""
        relies_on_cwd = bool(_USES_CWD.search(self.source) and not _FINDS_OWN_DIRECTORY.search(self.source))
        return WorkerSetup(
            self.source,
            str(self.main),
            str(self.directory),
            (str(self.snapshot.root), str(self.snapshot.original), self.snapshot.created_ns, relies_on_cwd),
            configuration,
            is_shared,
            self.needs_file_streams,
        )

    def list_notices(self) -> list[Notice]:
        """Return the ways found so far in which Kaggle would reject it or play it differently."""
        all_notices = notices.create_notices(self.events.copy())
        if _KAGGLE_DIRECTORY in self.source:  # the paths that it uses here are its fallback
            return [notice for notice in all_notices if notice.kind not in notices.READ_EVENT_KINDS]
        return all_notices

    def require_unchanged_reads(self) -> None:
        """Raise if the agent has read a file that the snapshot does not hold and that has changed since."""
        recorded_events = self.events.copy()  # other blocks add to it
        for kind, path in sorted(recorded_events):
            if kind == events.CHANGED_READ and (events.WRITE, path) not in recorded_events:
                raise VerdaxError(
                    f"{self.path} read {path}, which changed after the submission was loaded, so its games "
                    "would mix two versions. Load it again, and leave that file unchanged while it plays."
                )


def load_submission(
    path: str | os.PathLike[str],
    time_bank: float = OVERAGE_SECONDS,
    log_directory: str | os.PathLike[str] | None = None,
) -> Submission:
    """Load a Kaggle submission from a private copy of its files, without running its code.

    Args:
        path: A Python file, which is copied with its neighbors; a directory with a `main.py`; or an archive.
        time_bank: The seconds that the agent may take in each game beyond `actTimeout` for each turn.
        log_directory: If given, each game writes the agent's output and traceback to a new file there.
    """
    if not hasattr(os, "fork"):
        raise VerdaxError("Python submissions need Linux or macOS; on Windows, use WSL")
    path = Path(path)
    with wrap_file_errors(path, "submission"), ExitStack() as cleanup:
        root = Path(tempfile.mkdtemp(prefix=TEMPORARY_PREFIX)).resolve()
        cleanup.callback(shutil.rmtree, root, ignore_errors=True)
        recorded_events: set[Event] = set()
        if not path.is_dir() and archive.is_archive(path):
            snapshot, directory = DirectorySnapshot(root, root), archive.unpack_archive(path, root)
            main = directory / "main.py"
            source, syntax_tree = _read_source(main, recorded_events)
            if directory != root:
                recorded_events.add((notices.ARCHIVE_LAYOUT, directory.name))
            if path.stat().st_size > notices.KAGGLE_ARCHIVE_BYTES:
                recorded_events.add((notices.ARCHIVE_SIZE, path.name))
        else:
            main = path / "main.py" if path.is_dir() else path
            if not main.is_file():
                raise ValueError("there is no such file" if main == path else "it holds no main.py")
            source, syntax_tree = _read_source(main, recorded_events)
            snapshot = _copy_directory(main, root, must_be_complete=path.is_dir())
            main = snapshot.map_path(snapshot.original / main.name)
            directory = snapshot.original if path.is_dir() else Path.cwd()
            if directory.is_relative_to(snapshot.original):
                directory = snapshot.map_path(directory)
        submission = Submission(
            path,
            source,
            snapshot,
            main,
            directory,
            time_bank,
            can_observe_hash_seed(syntax_tree),
            events=recorded_events,
        )
        weakref.finalize(submission, cleanup.pop_all().close)
    if log_directory is not None:
        submission.log_directory = Path(log_directory)
        with wrap_file_errors(submission.log_directory, "directory"):
            submission.log_directory.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=log_directory).close()  # raises before any game if it is read-only
    return submission


def _copy_directory(main: Path, root: Path, must_be_complete: bool) -> DirectorySnapshot:
    snapshot = DirectorySnapshot(root, main.parent.resolve())
    limit = (
        CopyLimit(archive.MAX_MEMBER_COUNT, archive.MAX_UNPACKED_BYTES)
        if must_be_complete
        else NEIGHBOR_LIMIT
    )
    plan = plan_copy(snapshot.original, limit)
    if must_be_complete and not plan.is_complete:
        raise ValueError(
            f"the directory holds over {limit.entry_count:,} files or {limit.byte_count >> 20:,} MiB; "
            f"give {main} instead, or move the submission to a directory of its own"
        )
    snapshot.copy_files(plan)
    return snapshot


def _read_source(main: Path, recorded_events: set[Event]) -> tuple[str, ast.Module]:
    """Return the source of `main` and its syntax tree. A byte-order mark is added to `recorded_events`."""
    data = main.read_bytes()
    if data.startswith((codecs.BOM_UTF8, *_UTF16_MARKS)):
        recorded_events.add((notices.BYTE_ORDER_MARK, main.name))
    try:
        with warnings.catch_warnings(action="ignore"):
            source = data.decode("utf-16" if data.startswith(_UTF16_MARKS) else "utf-8-sig")
            compile(source, main.name, "exec", dont_inherit=True)
            return source, ast.parse(source)
    except UnicodeDecodeError:
        raise ValueError(f"{main.name} is not Python source in UTF-8") from None
    except SyntaxError as error:
        raise ValueError(f"{type(error).__name__}: {error.msg} ({main.name}, line {error.lineno})") from None
