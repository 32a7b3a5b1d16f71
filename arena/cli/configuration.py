"""The `--configuration` option of the farm's commands."""

from typing import Any

import msgspec

from verdax.envs.common.errors import VerdaxError
from verdax.envs.common.files import parse_json


def parse_configuration(text: str) -> dict[str, Any]:
    """Parse `text` as a JSON object. The engine validates its keys and values."""
    try:
        return msgspec.convert(parse_json(text), dict[str, Any])
    except RecursionError:
        raise VerdaxError("--configuration takes a JSON object, and its JSON is nested too deeply") from None
    except ValueError as error:
        raise VerdaxError(f"--configuration takes a JSON object, not {text!r}: {error}") from None
