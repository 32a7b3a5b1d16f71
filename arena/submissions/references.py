"""Finding the files that a Python agent refers to, without running it."""

import ast
import os
import warnings
from pathlib import Path

_MAX_PATH_LENGTH = 255  # a longer string literal is data


def find_referenced_files(main_file: Path) -> set[str]:
    """Return `main_file` and the files that it imports or names in a string, also through its modules.

    The paths are relative to the directory of `main_file`.
    """
    directory = main_file.parent
    visited, pending = {main_file}, [main_file]
    while pending:
        file = pending.pop()
        for name in _list_referenced_paths(file):
            paths = {Path(os.path.normpath(parent / name)) for parent in (directory, file.parent)}
            new_files = set(filter(os.path.isfile, paths - visited))  # `Path.is_file` can raise
            visited |= new_files
            pending += [path for path in new_files if path.suffix == ".py"]
    return {os.path.relpath(file, directory) for file in visited}


def _list_referenced_paths(source_file: Path) -> set[str]:
    """Return the relative paths that the imports and the string literals of `source_file` could denote."""
    try:
        with warnings.catch_warnings(action="ignore"):
            nodes = ast.walk(ast.parse(source_file.read_bytes()))
    except (SyntaxError, ValueError):
        return set()
    paths, modules = set(), set()
    for node in nodes:
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            if len(node.value) <= _MAX_PATH_LENGTH:
                paths.add(node.value.lstrip("/"))
        elif isinstance(node, ast.Import):
            modules |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            package = node.module or ""
            modules |= {package, *(f"{package}.{alias.name}" for alias in node.names)}
    stems = {module.strip(".").replace(".", "/") for module in modules if module}
    return paths | {stem + suffix for stem in stems for suffix in (".py", "/__init__.py")}
