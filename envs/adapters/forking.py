"""Adapters in a forked process, such as a worker of Gymnasium's `AsyncVectorEnv`.

JAX's threads do not survive a fork, so a compiled call in the child would deadlock. There an adapter is a
proxy for a copy of itself in a new interpreter, which runs this module.
"""

import contextlib
import functools
import multiprocessing
import os
import signal
import subprocess
import sys
import weakref
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, TypeVar, cast

import cloudpickle
import jax

from verdax.envs.adapters.batch import EpisodeBatch
from verdax.envs.common.errors import VerdaxError

Method = TypeVar("Method", bound=Callable[..., Any])
_IMPORTING_PID = os.getpid()
# The state that `reset` and `step` change, and that callers read from the proxy.
_MIRRORED_ATTRIBUTES = ("agents", "_np_random", "_np_random_seed")


def fork_safe(method: Method) -> Method:
    """Decorate `method`, an adapter's `__init__` or a public method, to run in a worker after a fork."""

    @functools.wraps(method)
    def call_method(adapter: Any, *arguments: Any, **keywords: Any) -> Any:
        if os.getpid() == _IMPORTING_PID:
            return method(adapter, *arguments, **keywords)
        if "_worker" not in vars(adapter):
            adapter._worker = _Worker(adapter)
        result, attributes = adapter._worker.run_method(call_method, arguments, keywords)
        vars(adapter).update(attributes)
        return result

    return cast(Method, call_method)


class _Worker:
    """A new interpreter with a copy of `adapter`. It exits when this object or this process does."""

    def __init__(self, adapter: Any) -> None:
        self._connection, worker_connection = multiprocessing.Pipe()
        # The parent may have preallocated most of a GPU's memory.
        extra_environment = {
            "PYTHONPATH": os.pathsep.join(sys.path),
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        }
        with worker_connection:
            # `multiprocessing` cannot start a child of a daemon, which a vector environment's worker is.
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(worker_connection.fileno())],
                env=os.environ | extra_environment,
                pass_fds=[worker_connection.fileno()],
            )
        weakref.finalize(self, _stop_process, process)
        self._connection.send_bytes(cloudpickle.dumps(adapter))

    def run_method(
        self, method: Callable[..., Any], arguments: Any, keywords: Any
    ) -> tuple[Any, dict[str, Any]]:
        """Call `method` in the worker, and return its result and the attributes to copy to the proxy."""
        try:
            self._connection.send_bytes(cloudpickle.dumps((method, arguments, keywords)))
            reply = self._connection.recv()
        except (EOFError, ConnectionError):
            raise VerdaxError("The process that ran this environment has exited") from None
        if isinstance(reply, Exception):
            raise reply
        return reply


def _stop_process(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    process.wait()


def _get_proxy_attributes(adapter: Any, method: Callable[..., Any]) -> dict[str, Any]:
    """Return the attributes of `adapter` that its proxy needs after a call of `method`."""
    attributes = vars(adapter).items()
    if method.__name__ == "__init__":
        return {name: value for name, value in attributes if not isinstance(value, EpisodeBatch)}
    return {name: value for name, value in attributes if name in _MIRRORED_ATTRIBUTES}


def _serve_calls(connection: Connection) -> None:
    adapter = connection.recv()
    while True:
        method, arguments, keywords = connection.recv()
        reply: Any
        try:
            result = method(adapter, *arguments, **keywords)
        except Exception as error:
            reply = error
        else:
            reply = result, jax.device_get(_get_proxy_attributes(adapter, method))
        connection.send_bytes(cloudpickle.dumps(reply))


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the proxy's process reports it
    with contextlib.suppress(EOFError, ConnectionError):
        _serve_calls(Connection(int(sys.argv[1])))
