"""Most of the tests' time is compilation. So it optimises less, and the processes of a run share it."""

import os
import tempfile

os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=1")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "1")  # the two workers fill both cores
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or the first worker takes 75% of a GPU
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.2")
if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
    _cache = tempfile.TemporaryDirectory(prefix="verdax-tests-")
    os.environ["JAX_COMPILATION_CACHE_DIR"] = _cache.name
