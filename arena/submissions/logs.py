"""The log of a submission in one game: its output, its traceback and its failure."""

import itertools
import os
from pathlib import Path

from verdax.arena.submissions.snapshot import DirectorySnapshot
from verdax.envs.common.files import wrap_file_errors, write_atomically

MAX_LOG_BYTES = 2**20
LOG_FILE_PATTERN = "game-*-seed-*-seat-*.log"
_HEAD_BYTES = MAX_LOG_BYTES // 2
_TAIL_BYTES = MAX_LOG_BYTES - _HEAD_BYTES - 100  # the remainder is for the line that marks the omission


class GameLog:
    """Lines that each start with their step. Over `MAX_LOG_BYTES`, the middle is omitted.

    `title` is the first line. Paths into `snapshot` are logged as those of the original files.
    """

    def __init__(self, title: str, snapshot: DirectorySnapshot) -> None:
        self._buffer = bytearray(f"{title}\n".encode(errors="replace"))
        self._omitted_bytes = 0
        self._last_step: int | None = None
        # An archive has no original directory, so its paths become relative.
        is_archive = snapshot.original == snapshot.root
        self._snapshot_prefix = os.fsencode(snapshot.root) + (b"/" if is_archive else b"")

    def append_output(self, step: int, data: bytes) -> None:
        """Append `data`, which the agent wrote in `step`. It may start or end in the middle of a line."""
        if step != self._last_step:
            self._end_line()
            self._last_step = step
        prefix = b"[step %d] " % step
        if data and self._buffer.endswith(b"\n"):
            self._buffer += prefix
        data = data.replace(self._snapshot_prefix, b"")
        self._buffer += data[:-1].replace(b"\n", b"\n" + prefix) + data[-1:]
        if len(self._buffer) > 2 * MAX_LOG_BYTES:  # the slack amortizes the copy
            self._omit_middle()

    def append_message(self, step: int, message: str) -> None:
        """Append `message`, which is about `step`, starting on a new line."""
        self._end_line()
        self.append_output(step, f"{message}\n".encode(errors="replace"))

    def render_text(self) -> str:
        """Return the log. Each byte that is not valid UTF-8 becomes a question mark."""
        self._omit_middle()
        marker = b"\n[%d bytes omitted]\n" % self._omitted_bytes if self._omitted_bytes else b""
        data = self._buffer[:_HEAD_BYTES] + marker + self._buffer[_HEAD_BYTES:]
        return data.decode(errors="surrogateescape").encode(errors="replace").decode()

    def write_file(self, directory: Path, game: int, seed: int, seat: int) -> Path:
        """Write the log to a new file in `directory`, with a numbered name if its first name exists."""
        with wrap_file_errors(directory, "directory"):
            directory.mkdir(parents=True, exist_ok=True)
        stem = f"game-{game}-seed-{seed}-seat-{seat}"
        names = itertools.chain([f"{stem}.log"], (f"{stem}.{number}.log" for number in itertools.count(2)))
        path = next(directory / name for name in names if not (directory / name).exists())
        with write_atomically(path, overwrite=False) as file:
            file.write(self.render_text().encode())
        return path

    def _end_line(self) -> None:
        if not self._buffer.endswith(b"\n"):
            self._buffer += b"\n"

    def _omit_middle(self) -> None:
        excess_bytes = max(len(self._buffer) - _HEAD_BYTES - _TAIL_BYTES, 0)
        del self._buffer[_HEAD_BYTES : _HEAD_BYTES + excess_bytes]
        self._omitted_bytes += excess_bytes
