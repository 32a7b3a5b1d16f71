"""Isolating the games that share a worker, which saves a context switch that costs more than a fast turn.

Each game gets its own built-ins and its own copies of a few standard modules. Any other import, or `open`,
ends the process before it has a side effect, and the block restarts with a process for each game.
"""

import builtins
import os
from types import ModuleType
from typing import Any, NoReturn

from verdax.arena.submissions.randomness import SeededEntropy

# Each either keeps no state that a result depends on, or is `random`.
SHAREABLE_MODULES = {
    *("__future__", "abc", "array", "base64", "bisect", "collections", "copy", "dataclasses", "enum"),
    *("functools", "hashlib", "heapq", "itertools", "json", "math", "operator", "random", "re", "string"),
    *("struct", "time", "typing", "zlib"),
}


def create_isolated_builtins(random_seed: str) -> dict[str, Any]:
    """Return the `__builtins__` of one game, whose copy of `random` is seeded with `random_seed`."""
    module_copies: dict[str, ModuleType] = {}

    def import_copy(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        if level or name.partition(".")[0] not in SHAREABLE_MODULES:
            _exit_process()
        module = __import__(name, fromlist=fromlist)
        if module.__name__ not in module_copies:
            module_copies[module.__name__] = _create_module_copy(module, random_seed)
        # This fills a new copy, and adds to an existing one any submodule imported since.
        attributes = vars(module_copies[module.__name__])
        attributes.update({key: vars(module)[key] for key in vars(module).keys() - attributes.keys()})
        return module_copies[module.__name__]

    return vars(builtins) | {"__import__": import_copy, "open": _exit_process}


def _create_module_copy(module: ModuleType, random_seed: str) -> ModuleType:
    """Return an empty module of the same name, or for `random` a new instance with its own generator."""
    module_copy = ModuleType(module.__name__)
    if module.__name__ == "random":
        assert module.__spec__ and module.__spec__.loader
        module.__spec__.loader.exec_module(module_copy)
        SeededEntropy(module_copy, random_seed)
    return module_copy


def _exit_process(*_: Any, **__: Any) -> NoReturn:
    os._exit(0)  # the agent could catch an exception
