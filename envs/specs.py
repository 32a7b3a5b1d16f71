"""Specs: the shapes, dtypes and bounds of one player's observations and actions."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Shaped
from numpy.typing import ArrayLike, DTypeLike


@dataclass(frozen=True, eq=False)
class ArraySpec:
    """An array's inclusive bounds, which have its shape and dtype. Build one with `create`.

    It is a pytree leaf, so the spec of a pytree of arrays is the same pytree of `ArraySpec`.
    """

    minimum: Shaped[np.ndarray, "*shape"]
    maximum: Shaped[np.ndarray, "*shape"]

    @classmethod
    def create(
        cls,
        shape: tuple[int, ...],
        dtype: DTypeLike,
        minimum: ArrayLike | None = None,
        maximum: ArrayLike | None = None,
    ) -> "ArraySpec":
        """Broadcast `minimum` and `maximum` to `shape`. An omitted bound is the limit of `dtype`."""
        lowest, highest = _get_dtype_limits(np.dtype(dtype))
        return cls(
            np.full(shape, lowest if minimum is None else minimum, dtype),
            np.full(shape, highest if maximum is None else maximum, dtype),
        )

    @property
    def shape(self) -> tuple[int, ...]:
        """The array's shape, without batch and player axes."""
        return self.minimum.shape

    @property
    def dtype(self) -> np.dtype:
        """The array's dtype."""
        return self.minimum.dtype

    def contains(self, array: Shaped[Any, "..."]) -> Bool[Array, ""]:
        """Return whether `array` has this dtype and shape, after any batch axes, and is within the bounds."""
        trailing_shape = array.shape[max(array.ndim - len(self.shape), 0) :]
        if (trailing_shape, array.dtype) != (self.shape, self.dtype):
            return jnp.bool(False)
        return jnp.all((array >= self.minimum) & (array <= self.maximum))


def concatenate_specs(*specs: ArraySpec) -> ArraySpec:
    """Return the spec of the flattened and concatenated arrays of `specs`."""
    return ArraySpec(
        np.concatenate([spec.minimum.ravel() for spec in specs]),
        np.concatenate([spec.maximum.ravel() for spec in specs]),
    )


def _get_dtype_limits(dtype: np.dtype) -> tuple[float, float]:
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (False, True) if dtype.kind == "b" else (-np.inf, np.inf)
