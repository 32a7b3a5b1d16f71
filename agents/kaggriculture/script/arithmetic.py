"""Integer and fixed-point arithmetic whose results do not depend on the batch size or the CPU."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int, Shaped

FIXED_POINT_SCALE = 16  # a fixed-point value counts sixteenths of an item, a turn or a dollar


def to_int(value: Float[Array, "..."]) -> Int[Array, "..."]:
    """Truncate `value` toward zero, to int32."""
    return value.astype(jnp.int32)


def multiply_to_int(amount: Any, factor: Any) -> Int[Array, "..."]:
    """Multiply the integer `amount` by `factor` in float32, and truncate the product toward zero."""
    return (jnp.float32(amount) * factor).astype(jnp.int32)


def divide_to_int(amount: Any, divisor: Any) -> Int[Array, "..."]:
    """Divide the integer `amount` by `max(divisor, 1)`, and truncate the quotient toward zero.

    The division is in float32, because SIMD units have no integer division.
    """
    # XLA may multiply by a reciprocal, which would leave an exact multiple just below its quotient.
    biased = jnp.float32(amount) + jnp.where(amount < 0, -0.5, 0.5)
    return (biased / jnp.maximum(divisor, 1)).astype(jnp.int32)


def multiply_matrices(
    weights: Shaped[np.ndarray, "out rows"], rows: Int[Array, "rows *shape"]
) -> Int[Array, "out *shape"]:
    """Compute `weights @ rows` in float32, which is exact below 2**24 and several times faster."""
    flat = rows.reshape(len(rows), -1).astype(jnp.float32)
    product = jnp.dot(weights.astype(np.float32), flat, precision=lax.Precision.HIGHEST)
    return product.astype(jnp.int32).reshape(len(weights), *rows.shape[1:])


def sum_preceding_rows(rows: Int[Array, "rows *shape"]) -> Int[Array, "rows *shape"]:
    """Compute the exclusive prefix sum of `rows` along the first axis."""
    return multiply_matrices(np.tri(len(rows), k=-1), rows)


def to_column(values: Any) -> Any:
    """Append an axis of size 1 to `values`, which broadcasts over the batch. Host values become int32."""
    array = values if isinstance(values, Array) else np.asarray(values, np.int32)
    return array[..., None]
