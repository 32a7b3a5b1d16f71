"""Reading JSON files in any encoding, and writing files atomically."""

import errno
import gzip
import json
import lzma
import os
import shutil
import uuid
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from verdax.envs.common.errors import VerdaxError

PARTIAL_FILE_SUFFIX = ".part"  # of a file that is still being written
# zipfile raises RuntimeError for an encrypted member, and for an unsupported compression method.
READ_ERRORS = EOFError, OSError, RuntimeError, ValueError, lzma.LZMAError, zipfile.BadZipFile, zlib.error
_GZIP_MAGIC = b"\x1f\x8b"
_FULL_DISK_ERRORS = errno.ENOSPC, errno.EDQUOT, errno.EFBIG

PeekableStream = BufferedReader | zipfile.ZipExtFile


class FullDiskError(VerdaxError, OSError):
    """A write exceeded the free space, a quota or the file size limit."""


class VersionedDocument(msgspec.Struct):
    """The field that all versions of a JSON format share, so that it can be decoded before the others."""

    version: float  # an editor may have written 1.0

    def check_version(self, version: int) -> None:
        """Raise `ValueError` unless the document has `version`. Call it inside `wrap_file_errors`."""
        if self.version != version:
            raise ValueError(f"it has version {self.version:g}, and this release reads {version}")


def starts_with(file: PeekableStream, magic: bytes) -> bool:
    """Return whether the next bytes of `file` are `magic`, without consuming them."""
    return file.peek(len(magic)).startswith(magic)


def read_utf8(file: PeekableStream, max_bytes: int) -> bytes:
    """Read JSON in any Unicode encoding, plain or gzipped, from `file` as UTF-8 without a byte-order mark.

    Raises `ValueError` if the decompressed size exceeds `max_bytes`.
    """
    stream = gzip.GzipFile(fileobj=file) if starts_with(file, _GZIP_MAGIC) else file
    data = stream.read(max_bytes + 1)
    if len(data) > max_bytes:
        raise ValueError(f"it unpacks to over {max_bytes >> 20} MiB")
    encoding = json.detect_encoding(data)
    return data if encoding == "utf-8" else data.decode(encoding).encode()


def read_text(path: Path, max_bytes: int) -> str:
    """Return the text of the JSON file `path`, decoded and limited to `max_bytes` as by `read_utf8`."""
    with path.open("rb") as file:
        return read_utf8(file, max_bytes).decode()


def read_json(path: Path, max_bytes: int) -> Any:
    """Parse the JSON file `path`, of at most `max_bytes`. Call it inside `wrap_file_errors`."""
    return parse_json(read_text(path, max_bytes))


def parse_json(text: str) -> Any:
    """Parse `text`. Raise `ValueError` for a duplicate key, whose first value msgspec and `json` drop."""

    def create_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        for key, count in Counter(key for key, _ in pairs).items():
            if count > 1:
                raise ValueError(f"`{key}` is given twice in one object")
        return dict(pairs)

    return json.loads(text, object_pairs_hook=create_object)


def convert_known_keys(document: Any, target_type: Any) -> Any:
    """Convert `document` to `target_type`, and raise `ValueError` for an unknown key at any depth.

    `msgspec.convert` alone cannot reject the unknown keys of a dataclass.
    """
    converted = msgspec.convert(document, target_type, str_keys=True)
    _check_keys(document, msgspec.to_builtins(converted, str_keys=True), prefix="")
    return converted


def _check_keys(original: Any, converted: Any, prefix: str) -> None:
    if isinstance(original, dict) and isinstance(converted, dict):
        for key, value in original.items():
            if key not in converted:
                raise ValueError(f"`{prefix}{key}` is an unknown key; expected one of {', '.join(converted)}")
            _check_keys(value, converted[key], f"{prefix}{key}.")
    elif isinstance(original, list) and isinstance(converted, list | tuple):
        for index, (original_item, converted_item) in enumerate(zip(original, converted, strict=False)):
            _check_keys(original_item, converted_item, f"{prefix}{index}.")


@contextmanager
def wrap_file_errors(path: Path | str, format_name: str) -> Iterator[None]:
    """Convert any error in reading `path`, expected to be a `format_name`, to a `VerdaxError` naming it."""
    try:
        yield
    except msgspec.DecodeError as error:
        raise VerdaxError(f"{path}: not a {format_name} ({error})") from None
    except RecursionError:
        raise VerdaxError(f"{path}: its JSON is nested too deeply") from None
    except READ_ERRORS as error:
        raise VerdaxError(f"{path}: {getattr(error, 'strerror', None) or error}") from None


def check_writable(path: Path, overwrite: bool) -> None:
    """Raise `VerdaxError` if `path` cannot be written, or exists without `overwrite`.

    Call it before a long computation, so that the result is not lost.
    """
    if path.is_dir():
        raise VerdaxError(f"{path}: this is a directory")
    if path.exists() and not overwrite:
        raise VerdaxError(f"{path}: this file exists; choose another name, or ask to overwrite it")
    if not (path.parent.is_dir() and os.access(path if path.exists() else path.parent, os.W_OK)):
        raise VerdaxError(f"{path}: its directory is missing, or write permission is denied")


@contextmanager
def write_atomically(path: Path, overwrite: bool) -> Iterator[BinaryIO]:
    """Yield a temporary file that is renamed to `path` if the block succeeds.

    With `overwrite`, an existing file is replaced, and keeps its permissions and the symbolic links to it.
    """
    check_writable(path, overwrite)
    with report_full_disk(path):
        if path.exists() and not path.is_file():  # a rename would destroy a device or a pipe
            with path.open("wb") as stream:
                yield stream
            return
        target = Path(os.path.realpath(path))
        temporary = target.with_name(f".{uuid.uuid4().hex}{PARTIAL_FILE_SUFFIX}")
        try:
            with temporary.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            check_writable(path, overwrite)  # the block may have run for hours
            if target.exists():
                shutil.copymode(target, temporary)
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)


def write_json(path: Path, document: Any) -> None:
    """Create or replace `path` atomically, with `document` as indented JSON."""
    with write_atomically(path, overwrite=True) as file:
        file.write(json.dumps(document, indent=2).encode() + b"\n")


def sync_to_disk(path: Path) -> None:
    """Call `fsync` on the file or directory `path`."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def report_full_disk(path: Path | str, hint: str = "Free some space and try again.") -> Iterator[None]:
    """Convert an out-of-space error to a `FullDiskError` that names `path` and ends with `hint`."""
    try:
        yield
    except (OSError, ValueError) as error:  # TensorStore raises ValueError, with the system's message in it
        for reason in map(os.strerror, _FULL_DISK_ERRORS):
            if reason in str(error):
                raise FullDiskError(f"{path} cannot be written: {reason}. {hint}") from None
        raise
