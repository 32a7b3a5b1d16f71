"""The wall time of whole commands, with an empty compilation cache and then with a filled one."""

import functools
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator

from timing import time_call
from workload import Workload

COMMANDS = (
    "train --help",
    "eval --help",
    "eval match starter random --games 8",
    "eval match script starter --games 8",
    "eval match neural script --games 8",
)


def benchmark_startup(_: Workload) -> Iterator[str]:
    """Run each of `COMMANDS` twice in a subprocess."""
    for command in COMMANDS:
        with tempfile.TemporaryDirectory() as cache_directory:
            arguments = [sys.executable, "-m", *f"verdax.{command}".split()]
            variables = os.environ | {"XDG_CACHE_HOME": cache_directory}
            run = functools.partial(subprocess.run, arguments, env=variables, capture_output=True, check=True)
            cold_seconds, warm_seconds = (time_call(run) for _ in range(2))
        yield f"{command}: {cold_seconds:.2f} s, then {warm_seconds:.2f} s"
