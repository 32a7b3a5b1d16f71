"""Validating settings and keyword options."""

import inspect
import os
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import msgspec

from verdax.envs.common.errors import VerdaxError

T = TypeVar("T")


def validate_settings(settings: T) -> T:
    """Return a copy of the dataclass `settings`, checked against its annotated types and ranges."""
    try:
        return msgspec.convert(msgspec.to_builtins(settings, enc_hook=_to_builtin), type(settings))
    except msgspec.ValidationError as error:
        # The message ends with a JSON path, whose last component is the name of the setting.
        reason, _, path = str(error).partition(" - at ")
        name = path.strip("`").rpartition(".")[2]
        subject = f"setting `{name}`" if name else "setting"
        raise VerdaxError(f"Invalid {subject}: {reason}") from None


def check_options(options: Mapping[str, Any], *functions: Callable[..., Any]) -> None:
    """Raise `VerdaxError` if a key of `options` is not a named parameter of any of `functions`."""
    known_names = [
        parameter.name
        for function in functions
        for parameter in inspect.signature(function).parameters.values()
        if parameter.kind != parameter.VAR_KEYWORD
    ]
    for name in options:
        if name not in known_names:
            raise VerdaxError(f"There is no option {name!r}; choose from {', '.join(known_names)}")


def _to_builtin(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):  # a NumPy or JAX array
        return value.tolist()
    raise VerdaxError(f"Invalid setting: {value!r} is not a number, string or path")
