"""The option `--config FILE`, which reads a command's other options from TOML."""

import json
import os
import re
import tomllib
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field, make_dataclass
from pathlib import Path
from typing import Annotated, Any

import tyro

from verdax.envs.common.errors import VerdaxError
from verdax.envs.common.files import read_text, wrap_file_errors

MAX_CONFIG_BYTES = 2**20
_OPTION = "--config"
_HELP = "A TOML file of options, such as `seed = 7`. An option on the command line takes precedence."
_JSON_KEY = "configuration"  # the only option whose value is a table
_OPTION_PATTERN = re.compile(r"-[^\d.]")  # a dash that does not start a negative number


def create_subcommand(name: str, command_type: type, description: str | None = None) -> Any:
    """Return the dataclass `command_type` as the tyro subcommand `name`, with the option `--config`."""
    annotation = Annotated[Path | None, tyro.conf.arg(help=_HELP, metavar="FILE")]
    subclass = make_dataclass(
        command_type.__name__,
        [("config", annotation, field(default=None, kw_only=True))],
        bases=(command_type,),
        namespace={"__doc__": command_type.__doc__},
        frozen=True,
    )
    return Annotated[subclass, tyro.conf.subcommand(name, description=description)]


@dataclass(frozen=True)
class CommandLine:
    """A program's arguments, with the options of its `--config` file appended."""

    arguments: list[str]
    config_path: Path | None = None
    key_by_option: dict[str, str] = field(default_factory=dict)  # of the options that came from the file

    @classmethod
    def from_arguments(cls, arguments: Sequence[str]) -> "CommandLine":
        """Read the file that `--config` names in `arguments`, if any."""
        paths = [
            argument.partition("=")[2] or next_argument
            for argument, next_argument in zip(arguments, [*arguments[1:], ""], strict=False)
            if _get_option(argument) == _OPTION
        ]
        if not paths:
            return cls(list(arguments))
        if len(paths) > 1 or not paths[0]:
            raise VerdaxError(f"{_OPTION} takes exactly one TOML file")
        path = Path(paths[0])
        given_names = {_get_option_name(argument) for argument in arguments if argument.startswith("--")}
        file_arguments, key_by_option = [], {}
        for key, key_arguments in _read_options(path).items():
            if _get_option_name(key_arguments[0]) not in given_names:
                file_arguments += key_arguments
                key_by_option[_get_option(key_arguments[0])] = key
        end = arguments.index("--") if "--" in arguments else len(arguments)
        return cls([*arguments[:end], *file_arguments, *arguments[end:]], path, key_by_option)

    def parse_command(self, commands: Any, description: str | None) -> Any:
        """Parse the arguments into one of `commands`, a union of tyro subcommands."""
        if self.key_by_option:
            _, unknown = tyro.cli(
                commands, args=self.arguments, description=description, return_unknown_args=True
            )
            for option in map(_get_option, unknown):
                if key := self.key_by_option.get(option):
                    raise VerdaxError(f"{self.config_path}: `{key}` is not an option of this command")
        return tyro.cli(commands, args=self.arguments, description=description)


def _get_option(argument: str) -> str:
    return argument.partition("=")[0].replace("_", "-")


def _get_option_name(argument: str) -> str:
    """Return the name that `--a-b`, `--a_b=1` and `--no-a-b` share."""
    return _get_option(argument).removeprefix("--").removeprefix("no-")


def _read_options(path: Path) -> dict[str, list[str]]:
    """Return the command-line arguments for each key of the TOML file `path`."""
    with wrap_file_errors(path, "TOML file"):
        try:
            document = tomllib.loads(read_text(path, MAX_CONFIG_BYTES))
            options = {key: _format_option(key, value) for key, value in document.items()}
        except RecursionError:
            raise ValueError("its TOML is nested too deeply") from None
        except (tomllib.TOMLDecodeError, UnicodeError) as error:
            raise ValueError(f"not a TOML file ({error})") from None
    key_by_name: dict[str, str] = {}
    for key, arguments in options.items():
        if (other_key := key_by_name.setdefault(_get_option_name(arguments[0]), key)) != key:
            raise VerdaxError(f"{path}: `{other_key}` and `{key}` set the same option")
    return options


def _format_option(key: str, value: Any) -> list[str]:
    name = key.replace("_", "-")
    if f"--{name}" == _OPTION:
        raise ValueError(f"`{key}` cannot name another file")
    if isinstance(value, bool):
        return [f"--{name}" if value else f"--no-{name}"]
    if isinstance(value, list):
        items = [_format_value(key, item) for item in value]
        for item in filter(_OPTION_PATTERN.match, items):
            raise ValueError(
                f"`{key}` has the item {item!r}, which parses as an option; for a path, prefix ./"
            )
        return [f"--{name}", *items]
    if isinstance(value, dict) and key == _JSON_KEY:
        return [f"--{name}={json.dumps(value, default=str)}"]
    return [f"--{name}={_format_value(key, value)}"]


def _format_value(key: str, value: Any) -> str:
    if isinstance(value, dict):
        raise ValueError(f"`{key}` is a table; write options at the top level, above any [{_JSON_KEY}]")
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        raise ValueError(f"`{key}` has the value {value!r}; expected a string, a number or a list of those")
    if isinstance(value, float) and value.is_integer():  # so that `steps = 1e6` is an integer
        return str(int(value))
    text = str(value)
    if key != _JSON_KEY and any(unicodedata.category(character) == "Cc" for character in text):
        raise ValueError(
            f"`{key}` has a control character in {text!r}; put a path with backslashes in single quotes"
        )
    return os.path.expanduser(text)  # noqa: PTH111  (as a shell would; `Path` would also normalise it)
