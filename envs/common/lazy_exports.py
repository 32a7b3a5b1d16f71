"""Package attributes that are imported on first use (PEP 562).

`--help` and the submissions' fork server import Verdax's packages, and must not import JAX with them.
"""

import ast
import sys
from collections.abc import Callable
from functools import cache
from importlib import import_module
from inspect import getsource
from typing import Any


def create_lazy_exports(package_name: str) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """Return `__getattr__` and `__dir__` for the package `package_name`.

    They serve the names that the package imports under `if TYPE_CHECKING:`, so that editors, type checkers
    and the interpreter read one list.
    """
    package = sys.modules[package_name]

    @cache
    def find_source_modules() -> dict[str, str]:
        nodes = ast.walk(ast.parse(getsource(package)))
        imports = (node for node in nodes if isinstance(node, ast.ImportFrom))
        return {alias.name: str(node.module) for node in imports for alias in node.names}

    def get_attribute(name: str) -> Any:
        if name not in package.__all__:
            raise AttributeError(f"module {package_name!r} has no attribute {name!r}")
        return getattr(import_module(find_source_modules()[name]), name)

    def list_attributes() -> list[str]:
        return sorted({*vars(package), *package.__all__})

    return get_attribute, list_attributes
