"""Opening the files at the paths that a user gives, including those in directories and zip archives."""

import logging
import os
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from typing import NamedTuple, cast

from verdax.envs.common.errors import VerdaxError
from verdax.envs.common.files import PeekableStream, starts_with, wrap_file_errors

ZIP_MAGIC = b"PK"
_ZIP_ENCRYPTED_FLAG = 1
_IGNORED_NAMES = ("__macosx", "thumbs.db", "desktop.ini")

InputPaths = Iterable[str | os.PathLike[str]] | str | os.PathLike[str]
SkipCallback = Callable[[str], None]  # takes a message with a skipped file's name and the reason

_logger = logging.getLogger(__name__)


class InputFile(NamedTuple):
    """A file that stays open until the iterator that yielded it advances."""

    name: str
    file: PeekableStream
    is_explicit: bool  # whether the user gave its path, rather than that of a directory or an archive


def log_skipped_input(message: str) -> None:
    """Log `message`, which names a skipped input and the reason, as a warning."""
    _logger.warning("Skipped %s", message)


def list_existing_paths(paths: InputPaths) -> list[Path]:
    """Return `paths` as a list. Raise `VerdaxError` for a missing one, before any file is read."""
    if isinstance(paths, str | os.PathLike):
        paths = [paths]
    input_paths = [Path(path) for path in paths]
    for path in input_paths:
        with wrap_file_errors(path, "file"):
            path.stat()
    return input_paths


def reject_input(message: str, is_explicit: bool, skip: SkipCallback) -> None:
    """Raise `message` as a `VerdaxError` if the input `is_explicit`, and otherwise pass it to `skip`."""
    if is_explicit:
        raise VerdaxError(message) from None
    skip(message)


@contextmanager
def reject_input_on_error(name: str, is_explicit: bool, skip: SkipCallback) -> Iterator[None]:
    """Pass any error in reading the file `name` to `reject_input`."""
    try:
        with wrap_file_errors(name, "Kaggriculture replay or tape"):
            yield
    except VerdaxError as error:
        reject_input(str(error), is_explicit, skip)
    except MemoryError:
        reject_input(f"{name}: it does not fit in memory", is_explicit, skip)


def open_input_files(
    path: Path, skip: SkipCallback, parent_directories: tuple[Path, ...] = ()
) -> Iterator[InputFile]:
    """Yield every file at or below `path`, sorted by name. Unreadable ones below it go to `skip`.

    `parent_directories` are the resolved directories through which the recursion has reached `path`.
    """
    is_explicit = not parent_directories
    with reject_input_on_error(str(path), is_explicit, skip):
        if path.is_dir():
            if path.resolve() in parent_directories:
                raise ValueError("a link back to a directory that contains it")
            for name in sorted(entry.name for entry in path.iterdir() if not _is_ignored(entry.name)):
                yield from open_input_files(path / name, skip, (*parent_directories, path.resolve()))
        elif is_explicit or path.is_file():
            with path.open("rb") as file:
                if starts_with(file, ZIP_MAGIC):
                    yield from _open_zip_members(path, file, skip)
                else:
                    yield InputFile(str(path), file, is_explicit)
        else:
            raise ValueError("a broken link, or not a regular file")


def _open_zip_members(path: Path, file: PeekableStream, skip: SkipCallback) -> Iterator[InputFile]:
    try:
        archive = zipfile.ZipFile(file)
    except zipfile.BadZipFile:
        raise ValueError("the zip archive is truncated or damaged") from None
    for member in sorted(archive.infolist(), key=_split_member_path):
        is_directory = member.filename.endswith(("/", "\\"))
        if is_directory or any(map(_is_ignored, _split_member_path(member))):
            continue
        name = f"{path}/{member.filename}"
        with reject_input_on_error(name, is_explicit=False, skip=skip):
            if member.flag_bits & _ZIP_ENCRYPTED_FLAG:
                raise ValueError("it needs a password")
            with archive.open(member) as member_file:
                yield InputFile(name, cast(PeekableStream, member_file), is_explicit=False)


def _split_member_path(member: zipfile.ZipInfo) -> tuple[str, ...]:
    return PureWindowsPath(member.filename).parts  # splits at both kinds of slash


def _is_ignored(name: str) -> bool:
    """Return whether `name` is that of a hidden file, or of an operating system's metadata."""
    return (name.startswith(".") and name != "..") or name.lower() in _IGNORED_NAMES
