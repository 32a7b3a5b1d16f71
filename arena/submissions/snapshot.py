"""A private copy of a submission's files, so that later edits do not affect its games."""

import heapq
import itertools
import os
import shutil
import time
import warnings
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from verdax.envs.common.errors import VerdaxError
from verdax.envs.common.files import write_atomically

TEMPORARY_PREFIX = "verdax-submission-"
_BYTECODE_DIRECTORY = "__pycache__"  # never copied: it can be stale after two edits within a second
_TOOL_DIRECTORIES = {".git", ".hg", ".mypy_cache", ".pytest_cache", ".ruff_cache", "node_modules"}
_ENVIRONMENT_MARKERS = ("pyvenv.cfg", "conda-meta")
_MAX_SIBLING_COUNT = 2_000  # linked in each parent directory

FileSignature = tuple[int, int] | None  # a file's size and modification time; None if it does not exist


class CopyLimit(NamedTuple):
    """The most that a snapshot copies. It links to the rest."""

    entry_count: int  # files and directories
    byte_count: int


class CopyPlan(NamedTuple):
    """The original paths that a snapshot creates, copies and links to."""

    directories: list[Path]  # parents come first
    copies: list[Path]
    links: list[Path]
    is_complete: bool  # false if anything is linked because of the limit


def plan_copy(directory: Path, limit: CopyLimit) -> CopyPlan:
    """Choose what to copy from `directory` within `limit`.

    Shallow and small directories have priority, and among their files Python source and small ones.
    """
    directories, files, links = [], [], []
    entry_count, is_complete = 0, True
    visited = {directory}
    queue = [(0, 0, directory, _list_directory(directory, None))]
    while queue:
        depth, child_count, parent, paths = heapq.heappop(queue)
        if depth and entry_count + child_count > limit.entry_count:
            links.append(parent)
            is_complete = False
            continue
        directories.append(parent)
        entry_count += len(paths)
        for path in paths:
            with suppress(OSError):  # unreadable, or just deleted by another program
                if path.is_file() and os.access(path, os.R_OK):
                    files.append((path.suffix != ".py", path.stat().st_size, path))
                    continue
                if _is_submission_directory(path) and (target := path.resolve()) not in visited:
                    visited.add(target)
                    children = _list_directory(path, max(limit.entry_count - entry_count, 0) + 1)
                    heapq.heappush(queue, (depth + 1, len(children), path, children))
                    continue
            links.append(path)
    files.sort()
    cumulative_sizes = itertools.accumulate(size for _, size, _ in files[: limit.entry_count])
    copy_count = sum(size <= limit.byte_count for size in cumulative_sizes)
    file_paths = [path for _, _, path in files]
    return CopyPlan(
        directories,
        copies=file_paths[:copy_count],
        links=links + file_paths[copy_count:],
        is_complete=is_complete and copy_count == len(files),
    )


class DirectorySnapshot:
    """A copy of the directory `original`, at the same absolute path under `root`.

    Its parents hold links to their other entries, so that a path such as `../data` still resolves.
    For an unpacked archive, `original` is `root` itself.
    """

    def __init__(self, root: Path, original: Path) -> None:
        self.root, self.original, self.created_ns = root, original, time.time_ns()
        # By original path: the signatures of the original and of its copy.
        self._signatures: dict[Path, tuple[FileSignature, FileSignature]] = {}

    def map_path(self, path: Path) -> Path:
        """Return the path in the snapshot that corresponds to the absolute `path`."""
        return self.root / path.relative_to(path.anchor)

    def copy_files(self, plan: CopyPlan) -> None:
        """Fill the snapshot according to `plan`."""
        for directory in plan.directories:
            self.map_path(directory).mkdir(parents=True, exist_ok=True)
        for path in plan.copies:
            with suppress(FileNotFoundError):  # another program's temporary file
                signature = _get_signature(path)
                shutil.copy2(path, self.map_path(path))
                self._signatures[path] = signature, _get_signature(self.map_path(path))
        links = list(plan.links)
        for parent in self.original.parents:
            with suppress(PermissionError):
                siblings = _list_directory(parent, _MAX_SIBLING_COUNT)
                links += [path for path in siblings if not self.original.is_relative_to(path)]
        for path in links:
            self.map_path(path).symlink_to(path)

    def save_outputs(self) -> None:
        """Copy the files that the agent wrote in the snapshot to the original directory."""
        if self.original == self.root:
            return
        for directory, _, names in os.walk(self.root):
            for copy in (Path(directory, name) for name in names):
                if copy.parent.name != _BYTECODE_DIRECTORY and not copy.is_symlink() and copy.is_file():
                    try:
                        self._save_output(copy)
                    except (OSError, VerdaxError) as error:
                        warnings.warn(f"Cannot save the agent's output {copy.name}: {error}", stacklevel=2)

    def _save_output(self, copy: Path) -> None:
        path = Path(os.sep, copy.relative_to(self.root))
        original_signature, copy_signature = self._signatures.get(path, (None, None))
        if _get_signature(copy) == copy_signature:
            return
        has_conflict = _get_signature(path) != original_signature  # never overwrite another writer's edit
        suffix = self.root.name.removeprefix(TEMPORARY_PREFIX)
        target = path.with_name(f"{path.stem}.{suffix}{path.suffix}") if has_conflict else path.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        with copy.open("rb") as content, write_atomically(target, overwrite=True) as file:
            shutil.copyfileobj(content, file)
        shutil.copymode(copy, target)
        saved_signature = original_signature if has_conflict else _get_signature(path)
        self._signatures[path] = saved_signature, _get_signature(copy)


def _list_directory(directory: Path, max_count: int | None) -> list[Path]:
    with os.scandir(directory) as entries:
        paths = (
            Path(entry)
            for entry in entries
            if entry.name != _BYTECODE_DIRECTORY and not entry.name.startswith(TEMPORARY_PREFIX)
        )
        return list(itertools.islice(paths, max_count))


def _is_submission_directory(path: Path) -> bool:
    """Return whether `path` is a directory, and not a repository, cache, virtual environment or mount."""
    if not path.is_dir() or path.name in _TOOL_DIRECTORIES or path.is_mount():
        return False
    return not any((path / marker).exists() for marker in _ENVIRONMENT_MARKERS)


def _get_signature(path: Path) -> FileSignature:
    with suppress(FileNotFoundError):
        status = path.stat()
        return status.st_size, status.st_mtime_ns
    return None
