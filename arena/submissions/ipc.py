"""Length-prefixed messages of built-in values, sent over pipes."""

import marshal
import os
from collections.abc import Callable
from typing import Any

_HEADER_BYTES = 8
_CHUNK_BYTES = 2**16


def send_message(descriptor: int, message: Any) -> None:
    """Write `message`, which `marshal` must be able to encode, to the pipe `descriptor`."""
    body = marshal.dumps(message)
    write_all(descriptor, len(body).to_bytes(_HEADER_BYTES) + body)


def write_all(descriptor: int, data: bytes) -> None:
    """Write the whole of `data` to the pipe `descriptor`."""
    while data:
        data = data[os.write(descriptor, data) :]


def receive_message(descriptor: int, wait_until_readable: Callable[[], None] | None = None) -> Any:
    """Read one message from the pipe `descriptor`, calling `wait_until_readable` before each read.

    Requests and replies alternate, so a pipe never holds a second message. Raises `EOFError` if the writer
    has closed it.
    """
    data = bytearray()
    while True:
        if wait_until_readable:
            wait_until_readable()
        if not (chunk := os.read(descriptor, _CHUNK_BYTES)):
            raise EOFError
        data += chunk
        if len(data) == _HEADER_BYTES + int.from_bytes(data[:_HEADER_BYTES]):
            return marshal.loads(data[_HEADER_BYTES:])
