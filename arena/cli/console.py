"""Error handling, interrupts and output for both command lines."""

import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import msgspec

from verdax.arena.common.process import COORDINATOR_VARIABLE
from verdax.arena.common.progress import print_status
from verdax.envs.common.errors import VerdaxError

_INTERRUPTED_STATUS = 128 + signal.SIGINT
_DUPLICATE_SIGNAL_SECONDS = 0.1


@contextmanager
def exit_on_error(memory_advice: str = "") -> Iterator[None]:
    """Turn a user error into one line on stderr and a non-zero exit status, without a traceback.

    `memory_advice` is appended to the message of an out-of-memory error.
    """
    try:
        yield
    except (VerdaxError, OSError) as error:
        _exit_process(f"error: {error}")
    except (MemoryError, RuntimeError, ValueError) as error:  # JAX raises either of the last two
        if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error):
            _exit_process(f"error: Out of memory. {memory_advice}".strip())
        if COORDINATOR_VARIABLE in os.environ and "Gloo" in str(error):
            _exit_process("error: Another host has stopped or cannot be reached; see its output")
        raise
    except KeyboardInterrupt:
        _exit_process(_INTERRUPTED_STATUS)


def _exit_process(status: str | int) -> NoReturn:
    """Exit with `status`, which is an error message or an exit code, as for `sys.exit`."""
    if COORDINATOR_VARIABLE not in os.environ:
        sys.exit(status)
    # A normal shutdown would deadlock: it waits for the other hosts, which wait for this one.
    print_status(status if isinstance(status, str) else "Interrupted")
    os._exit(1 if isinstance(status, str) else status)


def start_interrupt_listener() -> None:
    """Start a thread that acknowledges a first Ctrl-C and exits on a second, even while XLA compiles.

    Python's signal handlers run on the main thread, which a compilation can block for over a minute.
    """
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    signal.set_wakeup_fd(writer.detach())

    def wait_for_interrupt() -> float:
        while reader.recv(1)[0] != signal.SIGINT:
            pass
        return time.monotonic()

    def handle_interrupts() -> None:
        wait_for_interrupt()
        print_status("Stopping; press Ctrl-C again to exit without saving")
        acknowledged_at = time.monotonic()
        # A wrapper such as `timeout` may deliver one signal twice.
        while wait_for_interrupt() - acknowledged_at < _DUPLICATE_SIGNAL_SECONDS:
            pass
        os._exit(_INTERRUPTED_STATUS)

    threading.Thread(target=handle_interrupts, daemon=True).start()


def print_result(result: Any, text: str, as_json: bool) -> None:
    """Print `result` as one JSON object if `as_json`, and `text` otherwise."""
    print(msgspec.json.encode(result).decode() if as_json else text)
