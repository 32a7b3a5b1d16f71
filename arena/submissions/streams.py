"""The `sys.stdout` and `sys.stderr` that an agent has under the official runner, and logging them."""

import ctypes
import io
import os
import sys
from contextlib import suppress
from typing import Any

from verdax.arena.submissions import ipc

_FILE_ATTRIBUTES = {"buffer", "detach", "encoding", "errors", "fileno", "mode", "name", "reconfigure"}


class CapturedStream(io.StringIO):
    """Discards its input, and records any use of an attribute that works on a file but not a `StringIO`."""

    was_used_as_file = False
    write = staticmethod(str.__len__)

    def __getattribute__(self, name: str) -> Any:
        if name in _FILE_ATTRIBUTES:
            self.was_used_as_file = True
        return super().__getattribute__(name)


CapturedStream.__name__ = "StringIO"  # as it appears in the agent's error messages


class LogWriter:
    """Sends a worker's output to the pipe `descriptor` without buffering, so that a crash loses none."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._flush_c_streams = ctypes.CDLL(None).fflush
        self._flush_buffers()  # discards the output of preloaded packages
        for stream in (sys.stdout, sys.stderr):
            assert isinstance(stream, io.TextIOWrapper)
            stream.reconfigure(line_buffering=True)
            os.dup2(descriptor, stream.fileno())  # for native code and child processes

    def write_text(self, text: str) -> int:
        """Send `text` and return its length, as `StringIO.write` does."""
        length = str.__len__(text)
        ipc.write_all(self._descriptor, str.encode(text, errors="backslashreplace"))
        return length

    def end_turn(self, error: BaseException | None) -> None:
        """Send any buffered output, and then the traceback of `error`, from the agent's first frame."""
        self._flush_buffers()
        if error is None:
            return
        import traceback  # slow, and most games never get here

        frames, package_directory = error.__traceback__, __file__.rpartition(os.sep)[0]
        while frames and frames.tb_frame.f_code.co_filename.startswith(package_directory):
            frames = frames.tb_next
        self.write_text("".join(traceback.format_exception(type(error), error, frames)))

    def _flush_buffers(self) -> None:
        for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
            with suppress(Exception):  # the agent may have closed or replaced it
                stream.flush()  # type: ignore[union-attr]
        self._flush_c_streams(None)
