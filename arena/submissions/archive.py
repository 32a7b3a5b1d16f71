"""Unpacking a submission archive, within limits on its size."""

import lzma
import tarfile
import zipfile
import zlib
from pathlib import Path

MAX_UNPACKED_BYTES = 2**30  # Kaggle takes 100 MiB, packed
MAX_MEMBER_COUNT = 20_000
_ARCHIVE_SUFFIXES = (".tar.gz", ".tgz", ".tar", ".zip")


def is_archive(path: Path) -> bool:
    """Return whether `path` is an archive by its name or, since browsers rename downloads, its content."""
    name = path.name.lower()
    if name.endswith(".py"):
        return False
    return name.endswith(_ARCHIVE_SUFFIXES) or tarfile.is_tarfile(path) or zipfile.is_zipfile(path)


def unpack_archive(archive: Path, target: Path) -> Path:
    """Unpack `archive` into `target`, and return the directory of its `main.py`.

    That is `target`, or the only subdirectory of it that has such a file. An archive that is damaged, unsafe
    or too large raises `ValueError`.
    """
    try:
        if tarfile.is_tarfile(archive):
            _unpack_tar(archive, target)
        else:
            _unpack_zip(archive, target)
    except tarfile.FilterError as error:
        raise ValueError(f"the archive is not safe to unpack: {error}") from None
    except (
        EOFError,
        KeyError,  # a hard link to a missing member
        RuntimeError,  # a password, or an unknown compression
        lzma.LZMAError,
        tarfile.TarError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        raise ValueError(f"not a complete tar or zip archive ({error})") from None
    main_paths = list(target.glob("main.py")) or list(target.glob("*/main.py"))
    if len(main_paths) != 1:
        raise ValueError("the archive needs a main.py at its root or inside one top-level directory")
    return main_paths[0].parent


def _unpack_tar(archive: Path, target: Path) -> None:
    if not hasattr(tarfile, "data_filter"):
        raise ValueError("unpacking a tar archive safely needs Python 3.11.4 or later")
    with tarfile.open(archive) as tar:
        byte_count = 0
        for member_count, member in enumerate(tar, 1):
            byte_count += member.size
            _check_limits(member_count, byte_count)
        tar.extractall(target, filter="data")


def _unpack_zip(archive: Path, target: Path) -> None:
    # `zipfile` creates no links, keeps paths inside the target, and reads no more than the declared sizes.
    with zipfile.ZipFile(archive) as zip_file:
        members = zip_file.infolist()
        _check_limits(len(members), sum(member.file_size for member in members))
        for member in members:
            path = Path(zip_file.extract(member, target))
            if member.external_attr >> 16 & 0o100:  # executable: an agent may run a bundled program
                path.chmod(0o700)


def _check_limits(member_count: int, byte_count: int) -> None:
    if member_count > MAX_MEMBER_COUNT:
        raise ValueError(f"the archive holds over {MAX_MEMBER_COUNT:,} files")
    if byte_count > MAX_UNPACKED_BYTES:
        raise ValueError(f"the archive unpacks to over {MAX_UNPACKED_BYTES >> 20:,} MiB")
