"""Recording which files an agent opens or imports."""

# Importing pathlib would slow the start of every process.
# ruff: noqa: PTH100, PTH116

import builtins
import io
import os
import sys
from contextlib import suppress
from typing import Any

from verdax.arena.submissions import events
from verdax.arena.submissions.events import record_event

_LIBRARY_DIRECTORIES = (f"{sys.prefix}/lib", f"{sys.base_prefix}/lib")


class FileMonitor:
    """Records events for the agent's writes, and for reads that would fail on Kaggle or find a changed file.

    It wraps `open`, because an audit hook would also run on each `id()` and so slow `copy.deepcopy`.

    `root`, `original` and `created_ns` are those of the agent's `DirectorySnapshot`. With `relies_on_cwd`,
    even an absolute path into the snapshot counts as derived from the working directory.
    """

    def __init__(self, root: str, original: str, created_ns: int, relies_on_cwd: bool) -> None:
        self._root, self._original, self._created_ns = root, original, created_ns
        self._relies_on_cwd, self._has_changed_directory = relies_on_cwd, False
        self._open, self._chdir = io.open, os.chdir
        self._module_names = set(sys.modules)
        self._module_count = len(sys.modules)

    def install_hooks(self) -> None:
        """Replace `open` and `os.chdir` in this process."""
        builtins.open = io.open = self._open_file
        os.chdir = self._change_directory

    def check_imports(self) -> None:
        """Record an event for each module imported since the last call whose original file has changed."""
        if len(sys.modules) == self._module_count:
            return
        modules = sys.modules.copy()
        for name in modules.keys() - self._module_names:
            with suppress(AttributeError, KeyError, OSError, TypeError):
                # Ordinary attribute access would make a lazy module load.
                self._record_read(object.__getattribute__(modules[name], "__dict__")["__file__"])
        self._module_names, self._module_count = set(modules), len(modules)

    def _change_directory(self, path: Any) -> None:
        self._chdir(path)
        self._has_changed_directory = True

    def _open_file(self, file: Any, mode: str = "r", *arguments: Any, **options: Any) -> Any:
        handle = self._open(file, mode, *arguments, **options)
        if not isinstance(file, int):
            with suppress(OSError):
                self._record_access(os.fsdecode(file), mode)
        return handle

    def _record_access(self, name: str, mode: str) -> None:
        if name.startswith(_LIBRARY_DIRECTORIES):
            return
        real_path = os.path.realpath(name)
        if set(mode) & set("wax+"):
            record_event(events.WRITE, real_path)
            return
        if not name.startswith(os.sep) or (self._relies_on_cwd and _is_inside(name, self._root)):
            if not self._has_changed_directory:
                record_event(events.RELATIVE_READ, real_path)
        elif _is_inside(name, self._original) and not _is_inside(name, self._root):
            record_event(events.ABSOLUTE_READ, real_path)
        self._record_read(name)

    def _record_read(self, name: str) -> None:
        """Record a read, and whether it reached a changed original through a link or by its own path."""
        if name.startswith(_LIBRARY_DIRECTORIES):
            return
        path, real_path = os.path.abspath(name), os.path.realpath(name)
        if _is_inside(path, self._root) or _is_inside(path, self._original):
            record_event(events.READ, path)
        if _is_inside(real_path, self._root):
            return
        if not _is_inside(path, self._root):
            if not _is_inside(real_path, self._original):
                return
            path = self._root + real_path
        if os.path.realpath(path) == real_path:
            has_changed = os.stat(real_path).st_ctime_ns > self._created_ns
        else:
            has_other_mtime = os.stat(path).st_mtime_ns != os.stat(real_path).st_mtime_ns
            has_changed = has_other_mtime and self._read_bytes(path) != self._read_bytes(real_path)
        if has_changed:
            record_event(events.CHANGED_READ, real_path)

    def _read_bytes(self, path: str) -> bytes:
        with self._open(path, "rb") as file:
            return file.read()


def _is_inside(path: str, directory: str) -> bool:
    return path.startswith(directory.rstrip(os.sep) + os.sep)
