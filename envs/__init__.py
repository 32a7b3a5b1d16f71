"""Environments, and the contract that they all implement."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from verdax.envs.common.errors import VerdaxError
from verdax.envs.common.lazy_exports import create_lazy_exports

if TYPE_CHECKING:
    from verdax.envs.blocks import block_jit, in_blocks
    from verdax.envs.contract import Environment, Outcome
    from verdax.envs.specs import ArraySpec
    from verdax.envs.wrappers import AutoReset
else:
    __getattr__, __dir__ = create_lazy_exports(__name__)

__all__ = [
    "ENVIRONMENTS",
    "ArraySpec",
    "AutoReset",
    "Environment",
    "Outcome",
    "VerdaxError",
    "block_jit",
    "in_blocks",
    "make",
]

# By name: the module and the function that create the environment.
_FACTORIES = {
    "kaggriculture": ("verdax.envs.kaggriculture.env", "make_environment"),
    "hummingbird": ("verdax.envs.hummingbird.factory", "create_environment"),
}
ENVIRONMENTS = tuple(_FACTORIES)


def make(name: str, **options: Any) -> "Environment":
    """Create the environment `name`. `options` are those of its function in `_FACTORIES`."""
    if name not in ENVIRONMENTS:
        raise VerdaxError(f"Unknown environment name {name!r}; choose from {', '.join(ENVIRONMENTS)}")
    module_name, function_name = _FACTORIES[name]
    return getattr(import_module(module_name), function_name)(**options)
