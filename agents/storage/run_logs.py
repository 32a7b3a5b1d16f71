"""The metrics of a run, as JSON lines and as TensorBoard events."""

import time
from collections.abc import Mapping
from pathlib import Path

import msgspec
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.summary import scalar

from verdax.envs.common.files import sync_to_disk, wrap_file_errors

METRICS_FILE, TENSORBOARD_DIRECTORY = "metrics.jsonl", "tensorboard"


class _MetricsLine(msgspec.Struct):
    step: int


class RunLog:
    """Appends to the logs in `directory`, after discarding their entries past `saved_step`."""

    def __init__(self, directory: Path, saved_step: int) -> None:
        self._metrics_path = directory / METRICS_FILE
        self._truncate_metrics(saved_step)
        (directory / TENSORBOARD_DIRECTORY).mkdir(exist_ok=True)
        # SummaryWriter writes from a thread, which a full disk would kill, blocking every later event.
        # A relative `s3:...` would be parsed as a URL, and two starts in one second would share a file name.
        self._events = EventsWriter(
            str(directory.absolute() / TENSORBOARD_DIRECTORY / "events"), f".{saved_step:015}"
        )
        start = SessionLog(status=SessionLog.START)  # TensorBoard discards the events from this step on
        self._events.write_event(Event(wall_time=time.time(), step=saved_step + 1, session_log=start))

    def append(self, step: int, metrics: Mapping[str, float]) -> None:
        """Write the `metrics` of `step` to both logs."""
        with self._metrics_path.open("ab") as file:
            file.write(msgspec.json.encode({"step": step, **metrics}) + b"\n")
        for name, value in metrics.items():
            self._events.write_event(Event(wall_time=time.time(), step=step, summary=scalar(name, value)))

    def flush(self) -> None:
        """Write both logs to disk. Call it before saving a checkpoint, so that they never end before it."""
        self._events.flush()
        sync_to_disk(self._metrics_path)

    def close(self) -> None:
        """Close the file of TensorBoard events."""
        self._events.close()

    def _truncate_metrics(self, step: int) -> None:
        """Delete the lines that a killed run wrote after `step`, including an incomplete one."""
        with self._metrics_path.open("a+b") as file, wrap_file_errors(self._metrics_path, "file of metrics"):
            file.seek(0)
            retained_bytes = 0
            for line in file:
                if not line.endswith(b"\n") or msgspec.json.decode(line, type=_MetricsLine).step > step:
                    break
                retained_bytes += len(line)
            file.truncate(retained_bytes)
