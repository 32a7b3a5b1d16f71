"""Detecting a change in the Python state that a traced function can read.

JAX traces the leaves of a pytree. Everything else is static: node classes and auxiliary data, and through
them the globals, closures and attributes of user code. A trace holds those values as constants.
"""

import array
import dis
import functools
import gc
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import PyTreeDef

# The globals and class attributes of these packages count as constant.
_LIBRARY_PACKAGES = sys.stdlib_module_names | {
    "chex",
    "distrax",
    "flax",
    "jax",
    "jaxlib",
    "jaxtyping",
    "ml_dtypes",
    "msgspec",
    "numpy",
    "optax",
    "scipy",
    "tensorflow_probability",
    "verdax",
}
_HEAP_TYPE_FLAG = 1 << 9  # Py_TPFLAGS_HEAPTYPE
_BUFFER_TYPES = np.ndarray, bytearray, array.array
# Past these limits, tracing again costs about as much as a snapshot.
_MAX_REFERENCES = 200_000
_MAX_BUFFER_BYTES = 2**28


class Snapshot:
    """The objects reachable from `roots`, and the contents of the mutable buffers among them.

    It holds the objects, so their `id`s are not reused.
    """

    def __init__(self, roots: Sequence[Any]) -> None:
        self._roots = roots
        self.has_user_state = False  # whether it reached user code or an array
        self.numpy_arrays: list[np.ndarray] = []
        self._references: list[Any] = []
        self._buffers: list[bytes] = []
        self._buffer_bytes = 0
        self._visited_ids: set[int] = set()
        self._user_modules: list[ModuleType] = []
        self._attribute_names: dict[str, None] = {}  # an ordered set of those that user code mentions

        pending = list(roots)
        while pending and len(self._references) <= _MAX_REFERENCES:
            self._visit_objects(deque(pending))
            pending = self._find_module_attributes()
        self._references += self._get_module_attributes()
        self._is_complete = (
            len(self._references) <= _MAX_REFERENCES and self._buffer_bytes <= _MAX_BUFFER_BYTES
        )
        self.has_user_state |= not self._is_complete

    @classmethod
    def from_structure(cls, structure: PyTreeDef) -> "Snapshot":
        """Return the snapshot of the node classes and auxiliary data of the pytree `structure`."""
        return cls(list(_iterate_static_data(structure)))

    def is_current(self) -> bool:
        """Return whether the same objects, by identity, hold the same data. False past the size limits."""
        if not self._is_complete:
            return False
        current = Snapshot(self._roots)
        has_same_objects = list(map(id, self._references)) == list(map(id, current._references))
        return has_same_objects and self._buffers == current._buffers

    def _visit_objects(self, pending: deque[Any]) -> None:
        while pending and len(self._references) <= _MAX_REFERENCES:
            value = pending.popleft()
            if id(value) not in self._visited_ids:
                self._visited_ids.add(id(value))
                referents = list(self._get_referents(value))
                self._references += referents
                pending += referents

    def _get_referents(self, value: Any) -> Iterable[Any]:
        value_type = type(value)  # `isinstance` would evaluate a proxy's `__class__`
        if issubclass(value_type, ModuleType):
            if _is_user_module(value.__name__):
                self._user_modules.append(value)
            return ()
        if issubclass(value_type, type):
            return self._get_class_referents(value)
        if value_type is FunctionType:
            return self._get_function_referents(value)
        if issubclass(value_type, _BUFFER_TYPES):
            self.has_user_state = True
            buffer = np.asarray(value)
            self.numpy_arrays.append(buffer)
            self._buffer_bytes += buffer.nbytes
            if self._buffer_bytes <= _MAX_BUFFER_BYTES:
                self._buffers.append(buffer.tobytes())
            return buffer.ravel() if buffer.dtype == object else ()
        if issubclass(value_type, jax.Array):  # immutable
            self.has_user_state = True
            return ()
        # The garbage collector omits the keys of a dict if all are strings.
        return (*gc.get_referents(value), *(dict.keys(value) if issubclass(value_type, dict) else ()))

    def _get_class_referents(self, value_type: type) -> Iterator[Any]:
        yield from value_type.__bases__
        # A class that `exec` defines without a `__name__` has the module `builtins`.
        is_from_exec = value_type.__module__ == "builtins" and value_type.__flags__ & _HEAP_TYPE_FLAG
        if _is_user_module(value_type.__module__) or is_from_exec:
            self.has_user_state = True
            # `_abc_impl` caches `isinstance` checks.
            yield from (value for name, value in vars(value_type).items() if name != "_abc_impl")

    def _get_function_referents(self, function: FunctionType) -> Iterator[Any]:
        # A library's function can wrap user code, as the result of `jax.vmap` does.
        yield from (function.__closure__, function.__defaults__, function.__kwdefaults__)
        if _is_user_module(function.__globals__.get("__name__")):
            self.has_user_state = True
            yield from (function.__code__, vars(function))
            names = _find_names(function.__code__)
            self._attribute_names |= dict.fromkeys(names.attributes)
            yield from map(function.__globals__.get, names.globals)
            yield from map(sys.modules.get, names.imports)

    def _get_module_attributes(self) -> list[Any]:
        return [
            vars(module)[name]
            for module in self._user_modules
            for name in self._attribute_names
            if name in vars(module)
        ]

    def _find_module_attributes(self) -> list[Any]:
        return [value for value in self._get_module_attributes() if id(value) not in self._visited_ids]


def _is_user_module(name: Any) -> bool:
    return str(name).partition(".")[0] not in _LIBRARY_PACKAGES


def _iterate_static_data(structure: PyTreeDef) -> Iterator[Any]:
    yield from structure.node_data() or ()
    for child in structure.children():
        yield from _iterate_static_data(child)


class _CodeNames(NamedTuple):
    """The names that a code object mentions.

    Attributes are separate from globals, or a call of `env.step` would track a global loop variable `step`.
    """

    globals: tuple[str, ...]
    imports: tuple[str, ...]
    attributes: tuple[str, ...]  # with string literals, which may go to `getattr`


@functools.lru_cache(maxsize=1024)
def _find_names(code: CodeType) -> _CodeNames:
    instructions = list(_iterate_instructions(code))

    def select_arguments(*opnames: str) -> tuple[str, ...]:
        return tuple(instruction.argval for instruction in instructions if instruction.opname in opnames)

    strings = tuple(instruction.argval for instruction in instructions if isinstance(instruction.argval, str))
    global_names = select_arguments("LOAD_GLOBAL", "LOAD_NAME")
    if "globals" in global_names:  # `globals()[name]` can read a global by any string
        global_names = strings
    return _CodeNames(globals=global_names, imports=select_arguments("IMPORT_NAME"), attributes=strings)


def _iterate_instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_instructions(constant)
