"""Small lookups and reductions over the first axis that compile to elementwise vector arithmetic."""

import functools
from collections.abc import Iterable, Sequence

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Bool, Int, Shaped

# A reduction over at most this many rows is unrolled, because XLA then vectorises and fuses it.
_MAX_UNROLLED_ROWS = 32


def lookup_constant(values: Sequence[int], index: Int[Array, "*shape"]) -> Int[Array, "*shape"]:
    """Return `values[index]` for a few constant `values`, or 0 past their end, without a gather."""
    bit_count = int(max(values)).bit_length()
    if bit_count * len(values) <= 32:
        packed = sum(int(value) << (bit_count * position) for position, value in enumerate(values))
        shifted = jnp.uint32(packed) >> (index * bit_count).astype(jnp.uint32)
        return shifted.astype(jnp.int32) & ((1 << bit_count) - 1)
    return select_row([int(value) for value in values], index)


def is_member(members: Iterable[int], index: Int[Array, "*shape"]) -> Bool[Array, "*shape"]:
    """Return `index in members` elementwise, for constant `members` below 31."""
    bitset = sum(1 << member for member in members)
    return ((bitset >> index) & 1) == 1


def select_row(rows: Sequence[ArrayLike] | Array, index: Int[Array, "*shape"]) -> Int[Array, "*shape"]:
    """Return, elementwise, the value in row `index` of `rows`, or 0 where `index` is out of range."""
    selected = jnp.zeros_like(index)
    for row_index, row in enumerate(rows):
        selected = jnp.where(index == row_index, row, selected)
    return selected


def sum_rows(rows: Shaped[Array, "rows *shape"]) -> Int[Array, "*shape"]:
    """Sum `rows` over the first axis, as int32."""
    rows = rows.astype(jnp.int32)
    return functools.reduce(jnp.add, rows) if len(rows) <= _MAX_UNROLLED_ROWS else rows.sum(axis=0)


def max_rows(rows: Int[Array, "rows *shape"]) -> Int[Array, "*shape"]:
    """Return the maximum of `rows` over the first axis."""
    return functools.reduce(jnp.maximum, rows) if len(rows) <= _MAX_UNROLLED_ROWS else rows.max(axis=0)


def expand_one_hot(count: int, index: Int[Array, "*shape"], amount: ArrayLike) -> Int[Array, "count *shape"]:
    """Return `count` rows that hold `amount` in row `index` and 0 in the others."""
    return jnp.where(make_row_mask(count, index), amount, 0)


def sum_by_index(
    count: int, indices: Int[Array, "rows *shape"], amounts: ArrayLike = 1
) -> Int[Array, "count *shape"]:
    """Sum `amounts` over the first axis into `count` bins by `indices`. Other indices are ignored."""
    if len(indices) > _MAX_UNROLLED_ROWS:
        return expand_one_hot(count, indices, amounts).sum(axis=1)
    pairs = zip(indices, jnp.broadcast_to(amounts, indices.shape), strict=True)
    return functools.reduce(jnp.add, (expand_one_hot(count, index, amount) for index, amount in pairs))


def make_row_mask(count: int, index: Int[Array, "*shape"]) -> Bool[Array, "count *shape"]:
    """One-hot encode `index` along a new first axis of length `count`."""
    return lax.broadcasted_iota(jnp.int32, (count, *index.shape), 0) == index
