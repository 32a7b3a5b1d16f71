"""What the processes of gpu.py share: the options, the result files and the lock on the device."""

import fcntl
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec


class Result(msgspec.Struct):
    """One row of the table and of results.json."""

    stage: str
    name: str
    value: float | None = None
    unit: str = ""
    target: float | None = None  # the minimum `value` to aim for
    compile_seconds: float | None = None  # tracing included; short if the compile cache has the program
    peak_gib: float | None = None  # of device memory, in the stage's process so far
    passed: bool = True
    summary: str = ""
    details: dict[str, Any] = {}


@dataclass(frozen=True)
class Job:
    """The options of gpu.py, and the files in `output_directory` through which workers report."""

    output_directory: Path
    games: tuple[Path, ...]
    held_out: tuple[Path, ...]
    player: str | None
    small: bool

    def get_path(self, stage: str, suffix: str) -> Path:
        """Return the path of the file or directory of `stage` that ends in `suffix`."""
        return self.output_directory / f"{stage}.{suffix}"

    def append_result(self, result: Result) -> None:
        """Append `result` to its stage's file."""
        with self.get_path(result.stage, "jsonl").open("ab") as file:
            file.write(msgspec.json.encode(result) + b"\n")

    def read_results(self, stage: str) -> list[Result]:
        """Return the results of `stage` so far, without a line that is still being written."""
        path = self.get_path(stage, "jsonl")
        lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
        return [msgspec.json.decode(line, type=Result) for line in lines]


class DeviceLock:
    """A readers-writer lock among processes: shared to compile or check, exclusive to time.

    Each call first releases what this process holds, and so does its exit, which also frees its memory.
    Exclusive requests have priority, or a chain of commands would delay every timing until its end.
    """

    def __init__(self, directory: Path) -> None:
        self._device, self._pending = (
            os.open(directory / f".{name}.lock", os.O_CREAT | os.O_RDWR, 0o600)
            for name in ("device", "pending")
        )

    def acquire_shared(self) -> None:
        """Wait until no exclusive request is pending, and take the shared lock."""
        fcntl.flock(self._device, fcntl.LOCK_UN)
        fcntl.flock(self._pending, fcntl.LOCK_UN)
        fcntl.flock(self._pending, fcntl.LOCK_EX)  # waits for every exclusive request
        fcntl.flock(self._device, fcntl.LOCK_SH)
        fcntl.flock(self._pending, fcntl.LOCK_UN)

    def acquire_exclusive(self) -> None:
        """Register as pending, and wait for all other holders to release the lock."""
        fcntl.flock(self._device, fcntl.LOCK_UN)
        fcntl.flock(self._pending, fcntl.LOCK_SH)
        fcntl.flock(self._device, fcntl.LOCK_EX)
