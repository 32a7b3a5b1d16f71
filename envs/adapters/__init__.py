"""Adapters to other libraries' interfaces, in the submodules `gymnasium`, `pettingzoo` and `gymnax`."""

from collections.abc import Iterator
from contextlib import contextmanager

ENVIRONMENT_IDS = {"kaggriculture": "verdax/Kaggriculture-v0", "hummingbird": "verdax/Hummingbird-v0"}


@contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """If an import in the block misses one of those libraries, raise an error that names `extra`."""
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name not in ("gymnasium", "pettingzoo", "gymnax"):
            raise
        message = f"This adapter needs Verdax's extra `{extra}`, or: pip install {extra}"
        raise ModuleNotFoundError(message, name=error.name) from None
