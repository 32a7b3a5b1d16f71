"""Operations on all leaves of a pytree."""

from typing import Any, TypeVar

import jax

Tree = TypeVar("Tree")


def index_tree(tree: Tree, index: Any) -> Tree:
    """Return `tree` with `leaf[index]` in place of each leaf. `index` is any NumPy index.

    JAX leaves are indexed on their device; apply `jax.device_get` first to index on the host.
    """
    return jax.tree.map(lambda leaf: leaf[index], tree)
