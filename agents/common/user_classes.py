"""Importing the classes that a user names. This module does not import JAX.

A run directory stores only the name of its class. That name is compared with the classes that the user has
named, by `find_class`, and is never passed to `import_class`.
"""

import importlib
import importlib.util
import inspect
import os
import sys
import sysconfig
import traceback
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from verdax.envs.common.errors import VerdaxError

_MAIN_MODULE = "__main__"  # of a notebook or a script, which no other process can import by that name
_LIBRARY_PREFIXES = ("<frozen", *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))


@dataclass(frozen=True)
class UserClass:
    """A class that the user has named."""

    name: str  # `module:Class` or `path/to/file.py:Class`, as a run directory stores it
    value: type[Any]


ClassSource = str | type | UserClass  # a string is `module:Class` or `path/to/file.py:Class`
ClassSources = ClassSource | Sequence[ClassSource] | None


class MissingClassError(VerdaxError):
    """A run directory needs a class that the user has not named."""


def import_class(source: ClassSource, base: type | tuple[type, ...], option: str) -> UserClass:
    """Return the subclass of `base` that `source` names. Error messages refer to `source` as `option`.

    A module is searched for in the working directory first. As with `import`, it is executed only once.
    """
    if isinstance(source, UserClass):
        name, value = source.name, source.value
    elif isinstance(source, type):
        name, value = f"{source.__module__}:{source.__name__}", source
    elif isinstance(source, str):
        name, value = source, _import_attribute(source, f"{option} {source}")
    else:
        raise VerdaxError(f"{option} takes a class or module:Class, not a {type(source).__name__} instance")
    if not (isinstance(value, type) and issubclass(value, base)):
        base_names = " or ".join(each.__name__ for each in (base if isinstance(base, tuple) else [base]))
        raise VerdaxError(f"{option} {name} is not a subclass of Verdax's {base_names}")
    return UserClass(name, value)


def find_class(stored_name: str, user_classes: Iterable[UserClass]) -> UserClass | None:
    """Return the one of `user_classes` that a run's `stored_name` refers to, if any. Nothing is imported."""
    candidates = [user_class for user_class in user_classes if _is_same_class(stored_name, user_class)]
    candidates = [candidate for candidate in candidates if candidate.name == stored_name] or candidates
    if len({candidate.value for candidate in candidates}) > 1:
        names = " and ".join(candidate.name for candidate in candidates)
        raise VerdaxError(f"The stored class name {stored_name!r} is ambiguous: it matches {names}")
    return next(iter(candidates), None)


def create_missing_class_error(run: object, stored_name: str, option: str) -> MissingClassError:
    """Return the error for opening `run` without giving its class `stored_name` with `option`."""
    argument = stored_name.replace(f"{_MAIN_MODULE}:", "MODULE:")
    # `repr` keeps the message on one line, whatever the run directory stores.
    return MissingClassError(
        f"{run} needs the class {stored_name!r}, which is imported only if you name it; "
        f"give {option} {argument if argument.isprintable() else 'MODULE:CLASS'}"
    )


@contextmanager
def report_user_errors(subject: str, module_name: str) -> Iterator[None]:
    """Convert an exception into a one-line `VerdaxError` about `subject`, with the user's file and line.

    The user's code is the package of `module_name`, and any file outside Verdax and the installed libraries.
    """
    try:
        yield
    except VerdaxError:
        raise
    except (Exception, SystemExit) as error:
        locations = [
            (frame.f_code.co_filename, line_number)
            for frame, line_number in traceback.walk_tb(error.__traceback__)
            if _is_user_frame(frame, module_name)
        ]
        message = str(error)
        if isinstance(error, SyntaxError) and error.filename and error.lineno:
            locations.append((error.filename, error.lineno))
            message = error.msg
        location = " in {}, line {}".format(*locations[-1]) if locations else ""
        first_line = message.strip().partition("\n")[0]
        raise VerdaxError(f"{subject}: {type(error).__name__}{location}: {first_line}") from error


def _is_user_frame(frame: FrameType, module_name: str) -> bool:
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    if package == module_name.partition(".")[0]:
        return True
    return package != "verdax" and not frame.f_code.co_filename.startswith(_LIBRARY_PREFIXES)


def _import_attribute(name: str, subject: str) -> Any:
    location, _, class_name = name.rpartition(":")
    if not location or not class_name.isidentifier():
        raise VerdaxError(f"{subject}: expected module:Class or path/to/file.py:Class")
    # With --json, stdout holds only the result.
    with redirect_stdout(sys.stderr), report_user_errors(subject, location):
        module = _import_file(location, subject) if _is_file(location) else _import_module(location, subject)
    if not hasattr(module, class_name):
        classes = inspect.getmembers(module, inspect.isclass)
        defined = ", ".join(name for name, value in classes if value.__module__ == module.__name__)
        module_file = getattr(module, "__file__", None) or location
        raise VerdaxError(f"{subject}: {module_file} has no {class_name}; its classes: {defined or 'none'}")
    return getattr(module, class_name)


def _import_module(module_name: str, subject: str) -> ModuleType:
    if os.sep in module_name or module_name.startswith("."):
        raise VerdaxError(f"{subject}: {module_name} is neither a module name nor a path that ends in .py")
    try:
        with _search_first(Path.cwd()):
            return importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):  # one of the module's own imports failed
            raise
        raise VerdaxError(f"{subject}: no module {module_name!r} is in {Path.cwd()} or installed") from None


def _import_file(location: str, subject: str) -> ModuleType:
    path = _resolve_path(location)
    if not path.is_file():
        raise VerdaxError(f"{subject}: there is no file {path}")
    # Files in different directories may have the same name.
    module_name = f"user_module_{zlib.crc32(os.fsencode(path)):08x}"
    if module_name not in sys.modules:
        spec = importlib.util.spec_from_file_location(module_name, path)
        assert spec and spec.loader
        sys.modules[module_name] = module = importlib.util.module_from_spec(spec)  # dataclasses look it up
        try:
            with _search_first(path.parent):
                spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[module_name]
            raise
    return sys.modules[module_name]


@contextmanager
def _search_first(directory: Path) -> Iterator[None]:
    """Put `directory` first on `sys.path`. It then stays last, for imports inside the user's functions."""
    importlib.invalidate_caches()  # the file may have been written since the last import
    sys.path.insert(0, str(directory))
    try:
        yield
    finally:
        sys.path.remove(str(directory))
        if str(directory) not in sys.path:
            sys.path.append(str(directory))


def _is_same_class(stored_name: str, user_class: UserClass) -> bool:
    """Return whether `stored_name` is `user_class`, whose file may have moved or be named in another form."""
    stored_location, _, stored_class_name = stored_name.rpartition(":")
    location, _, class_name = user_class.name.rpartition(":")
    if class_name != stored_class_name:
        return False
    if stored_location == location or _MAIN_MODULE in (stored_location, location):
        return True
    if not _is_file(stored_location) and not _is_file(location):
        return False
    stored_path = _resolve_path(stored_location)
    module_file = getattr(sys.modules.get(location), "__file__", None)
    path = _resolve_path(module_file or location)
    # While the stored file exists, another file of the same name is another model.
    return path == stored_path if os.path.exists(stored_path) else path.name == stored_path.name  # noqa: PTH110


def _is_file(location: str) -> bool:
    return location.endswith(".py")


def _resolve_path(location: str) -> Path:
    """Return the absolute path of a file, or of a module if it is in the working directory."""
    path = location if _is_file(location) else f"{location.replace('.', os.sep)}.py"
    return Path(os.path.realpath(os.path.expanduser(path)))  # noqa: PTH111
