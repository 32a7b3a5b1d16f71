"""Loading an agent, calling it and reading its action as Kaggle's runner does."""

import sys
from collections.abc import Callable, Hashable
from types import CodeType
from typing import Any

from verdax.arena.submissions.events import NON_JSON_ACTION, TUPLE_IN_ACTION, record_event

_ACTION_KEYS = ("farmer", "hands", "market")
_ACTION_KEY_SET = set(_ACTION_KEYS)
_ACTION_DEPTH = 2  # a list of commands, each a list of arguments
_SCALAR_TYPES = {str, int, float, bool, type(None)}
# The HTTP runner encodes with Flask, which adds these classes and dataclasses to those of `json`.
_FLASK_CLASSES = {("datetime", "date"), ("decimal", "Decimal"), ("uuid", "UUID")}


def load_agent(code: CodeType, directory: str, namespace: dict[str, Any]) -> Callable[..., Any]:
    """Execute `code` in `namespace`, and return the last callable that it defines.

    `directory` is on `sys.path` only while the code loads.
    """
    sys.path.append(directory)
    exec(code, namespace)
    sys.path.pop()
    for value in reversed(namespace.values()):
        if callable(value):
            return value
    raise TypeError("the file defines nothing to call")


def get_argument_count(agent: Callable[..., Any]) -> int:
    """Return how many arguments `agent` gets. A method's `self` counts, and other callables get two."""
    return getattr(getattr(agent, "__code__", None), "co_argcount", 2)


def normalize_action(action: dict[Any, Any]) -> dict[str, Any]:
    """Convert `action` to built-in types that the engine reads as the official engine reads the original."""
    if not action.keys() <= _ACTION_KEY_SET:
        _check_json(action)
    return {key: _normalize_value(action.get(key), _ACTION_DEPTH) for key in _ACTION_KEYS}


def _normalize_value(value: Any, depth: int) -> Any:
    if type(value) in _SCALAR_TYPES:
        return value
    if isinstance(value, list) and depth:
        return [item if type(item) in _SCALAR_TYPES else _normalize_value(item, depth - 1) for item in value]
    if isinstance(value, str):
        return str.__str__(value)  # for an enumeration, its value rather than its name
    if isinstance(value, tuple) and value:
        record_event(TUPLE_IN_ACTION, "tuple")
    _check_json(value)
    try:
        return int(value)
    except OverflowError:
        return float("inf")
    except (TypeError, ValueError):
        # A tuple or an array is not a command. As a name it is unknown if hashable, and otherwise raises.
        return None if isinstance(value, Hashable) else {}


def _check_json(value: Any) -> None:
    """Record an event if the HTTP runner could not encode `value`."""
    import json  # most agents never get here

    try:
        json.dumps(value, default=_record_unknown_type)
    except (TypeError, ValueError, RecursionError):  # an invalid key, or a cycle
        record_event(NON_JSON_ACTION, type(value).__name__)


def _record_unknown_type(value: Any) -> None:
    classes = [(base.__module__, base.__name__) for base in type(value).__mro__]
    if _FLASK_CLASSES.isdisjoint(classes) and not hasattr(value, "__dataclass_fields__"):
        record_event(NON_JSON_ACTION, ".".join(classes[0]).removeprefix("builtins."))
