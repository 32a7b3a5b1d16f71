"""A `jit` for functions whose arguments can hold user code: agents, policies, teachers and environments.

`jax.jit` traces such code once, and keeps the values of its globals, closure and attributes as constants.
"""

import functools
import hashlib
import threading
import weakref
from collections.abc import Callable, Hashable
from types import MethodType
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from verdax.envs.common.snapshots import Snapshot

T = TypeVar("T")
_MAX_PROGRAMS = 32  # for each function; each holds an executable with the user's constants
# A part of the key of all of JAX's caches, so it also reaches a `jit` or a `scan` inside the user's code.
_version_context = jax.make_user_context()


class _Program(NamedTuple):
    """A jitted function whose traces belong to one version of the user's values."""

    version: object  # its value of `_version_context`
    jitted: Any  # JAX frees the executables with it


class _Selection(NamedTuple):
    """The program for one signature of arguments, valid for as long as `snapshot` is current."""

    program: _Program
    snapshot: Snapshot | None  # None if changes are not detected


class RetracingJit:
    """`jit(function)`, as a function or a method. For arguments without user code it is exactly that.

    Arguments with user code are traced again after `expire_traces`, and with `detects_changes` whenever their
    `Snapshot` differs. A trace is compiled only if its StableHLO, which includes the constants, is new.
    """

    def __init__(
        self, function: Callable[..., Any], jit: Callable[..., Any] = jax.jit, *, detects_changes: bool = True
    ) -> None:
        functools.update_wrapper(self, function)
        self._function = function
        self._jit = jit
        self._detects_changes = detects_changes
        self._jitted = jit(function)
        self._selections: dict[Hashable, _Selection] = {}  # by the arguments' structure and types
        self._programs: dict[Hashable, _Program] = {}  # by their structure and the StableHLO's digest
        self._lock = threading.RLock()

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._call_jitted("__call__", *arguments, **keywords)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        if name in ("eval_shape", "lower", "trace"):
            return functools.partial(self._call_jitted, name)
        return getattr(self._jitted, name)

    def expire_traces(self) -> None:
        """Trace user code again in the next call."""
        with self._lock:
            self._selections.clear()

    def _call_jitted(self, method_name: str, /, *arguments: Any, **keywords: Any) -> Any:
        leaves, structure = jax.tree.flatten((arguments, keywords))
        # Inside another `RetracingJit`, the caller's version is in the cache key already.
        if _version_context.value is not None or not _has_user_state(structure):
            return getattr(self._jitted, method_name)(*arguments, **keywords)
        with self._lock:
            program = self._select_program(leaves, structure)
        with _version_context(program.version):
            return getattr(program.jitted, method_name)(*arguments, **keywords)

    def _select_program(self, leaves: list[Any], structure: PyTreeDef) -> _Program:
        is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in leaves)
        key = structure, is_traced, *map(jax.typeof, leaves)
        selection = self._selections.get(key)
        if selection and (selection.snapshot is None or selection.snapshot.is_current()):
            return selection.program

        for array in Snapshot.from_structure(structure).numpy_arrays:
            _refresh_converted_copy(array)
        # A new function object, since JAX keys its caches by a weak reference to the function.
        function_copy = functools.wraps(self._function)(functools.partial(self._function))
        program = _Program(version=object(), jitted=self._jit(function_copy))
        if not is_traced:  # otherwise the caller's transformation compiles it
            arguments, keywords = jax.tree.unflatten(structure, leaves)
            with _version_context(program.version):
                text = program.jitted.lower(*arguments, **keywords).as_text()
            program_key = structure, hashlib.sha256(text.encode()).digest()
            program = self._programs.get(program_key, program)
            _store_newest(self._programs, program_key, program)
        # After tracing, so that the trace's own side effects do not count as a change.
        snapshot = Snapshot.from_structure(structure) if self._detects_changes else None
        _store_newest(self._selections, key, _Selection(program, snapshot))
        return program


@functools.lru_cache(maxsize=256)
def _has_user_state(structure: PyTreeDef) -> bool:
    return Snapshot.from_structure(structure).has_user_state


def _refresh_converted_copy(array: np.ndarray) -> None:
    """Update JAX's 32-bit copy of the 64-bit `array`, which it reuses for as long as any trace holds it."""
    is_converted = array.dtype.kind in "iufc" and jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype
    if is_converted and weakref.getweakrefcount(array):  # the key of that cache is a weak reference
        traced: Any = jax.make_jaxpr(lambda: array)()
        (copy,) = traced.consts or [traced.jaxpr.outvars[0].val]  # a scalar is a literal
        np.asarray(copy)[...] = array


def view_numpy_leaves(tree: T) -> T:
    """Return `tree` with a new view of each NumPy leaf, so `device_put` cannot reuse a stale 32-bit copy."""
    return jax.tree.map(lambda leaf: leaf.view() if isinstance(leaf, np.ndarray) else leaf, tree)


def _store_newest(cache: dict[Hashable, Any], key: Hashable, value: Any) -> None:
    """Insert `value` as the newest entry of `cache`, and evict the oldest past `_MAX_PROGRAMS`."""
    cache.pop(key, None)
    cache[key] = value
    if len(cache) > _MAX_PROGRAMS:
        del cache[next(iter(cache))]
