"""Finding which settings the command line gives, since a parsed value may equal its default."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import fields, is_dataclass
from typing import Any, TypedDict

import tyro


def find_given_options(default_settings: Iterable[object], arguments: Sequence[str]) -> frozenset[str]:
    """Return the fields, at any depth, of the dataclasses `default_settings` that `arguments` set.

    tyro omits the optional keys of a `TypedDict` that are not given. So this parses the command line into
    one whose keys take any values, and leaves validation and `--help` to the command's own parser.
    """
    field_by_option = dict(pair for settings in default_settings for pair in _iter_options(settings))
    value_types = dict.fromkeys(field_by_option, tuple[str, ...])
    options_type = TypedDict("options_type", value_types, total=False)  # type: ignore[misc]
    # With a positional in front, tyro leaves its shell-completion options to that parser too.
    options, _ = tyro.cli(
        options_type, args=["program", *arguments], return_unknown_args=True, add_help=False
    )
    return frozenset(field_by_option[option] for option in options)


def _iter_options(settings: Any) -> Iterator[tuple[str, str]]:
    """Yield the name of each option of the dataclass `settings`, with that of the field that it sets."""
    for field in fields(settings):
        value = getattr(settings, field.name)
        if is_dataclass(value):
            yield from _iter_options(value)
            continue
        yield field.name, field.name
        if isinstance(value, bool):
            yield f"no_{field.name}", field.name
