"""Conversion between a pytree and the named host arrays that a checkpoint stores."""

from collections import Counter
from collections.abc import Collection
from typing import Any, TypeVar

import jax
import numpy as np
from jax.tree_util import DictKey, GetAttrKey, keystr
from jaxtyping import Shaped

from verdax.agents.storage.version_1_names import NameTranslator

NamedArrays = dict[str, Shaped[np.ndarray, "..."]]
StateT = TypeVar("StateT")  # any pytree of arrays


def flatten_state(state: Any) -> NamedArrays:
    """Return the leaves of the pytree `state` as host arrays, named as by `get_named_leaves`."""
    return {name: to_numpy(leaf) for name, leaf in get_named_leaves(state).items()}


def unflatten_state(arrays: NamedArrays, like: StateT, optional_fields: Collection[str] = ()) -> StateT:
    """Return `arrays` in the structure and dtypes of the pytree `like`, translating version 1 names.

    A missing array within `optional_fields` is zeros. Any other missing array, an array that `like` does
    not have, and a different shape raise `ValueError`.
    """
    leaves = get_named_leaves(like)
    translator = NameTranslator(leaves)
    stored_names: dict[str, str] = {}  # by current name
    for stored_name in arrays:
        name = translator.translate_name(stored_name)
        if stored_names.setdefault(name, stored_name) != stored_name:
            raise ValueError(f"its arrays {stored_names[name]} and {stored_name} are both read as {name}")

    for name in sorted(stored_names.keys() ^ leaves.keys()):
        if name in stored_names:
            raise ValueError(f"it has the unexpected array {stored_names[name]}")
        if not is_in_fields(name, optional_fields):
            raise ValueError(f"it lacks the array {name}")

    def restore_leaf(name: str, leaf: Any) -> Any:
        if name not in stored_names:
            return np.zeros(leaf.shape, leaf.dtype)
        array: Any = arrays[stored_names[name]]
        if _is_key(leaf):
            array = jax.random.wrap_key_data(array, dtype=leaf.dtype)
        else:
            array = array.astype(leaf.dtype, copy=False)
        if array.shape != leaf.shape:
            raise ValueError(f"its array {stored_names[name]} has the shape {array.shape}, not {leaf.shape}")
        return array

    restored_leaves = [restore_leaf(name, leaf) for name, leaf in leaves.items()]
    return jax.tree.unflatten(jax.tree.structure(like), restored_leaves)


def get_named_leaves(tree: Any) -> dict[str, Any]:
    """Return the leaves of `tree` by their paths of fields, joined with dots.

    Tuple indices are omitted, because optax rearranges its chains of states between releases. Leaves that
    then share a name get the suffixes `#1`, `#2` and so on, after the first.
    """
    leaves, name_counts = {}, Counter[str]()
    for path, leaf in jax.tree.leaves_with_path(tree):
        fields = tuple(key for key in path if isinstance(key, DictKey | GetAttrKey))
        name = keystr(fields, simple=True, separator=".")
        leaves[f"{name}#{name_counts[name]}" if name_counts[name] else name] = leaf
        name_counts[name] += 1
    return leaves


def is_in_fields(name: str, fields: Collection[str]) -> bool:
    """Return whether the array `name` is one of `fields`, or is nested in one."""
    return any(f"{name}.".startswith((f"{field}.", f"{field}#")) for field in fields)


def to_numpy(leaf: Any) -> Shaped[np.ndarray, "..."]:
    """Return `leaf` as a host array. A PRNG key becomes its integer key data."""
    return np.asarray(jax.random.key_data(leaf) if _is_key(leaf) else leaf)


def _is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
