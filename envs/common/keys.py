"""Accepting both typed and legacy JAX random keys."""

from typing import Any

import jax
import numpy as np
from jax import Array
from jaxtyping import Key

from verdax.envs.common.errors import VerdaxError


def to_typed_key(key: Any) -> Key[Array, "*batch"]:
    """Return `key` as a typed key, whose shape, unlike that of a legacy `PRNGKey`, is the batch shape."""
    if isinstance(key, Array) and jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key):
        return key
    try:
        return jax.random.wrap_key_data(key)
    except (TypeError, AttributeError, ValueError):
        actual = f"{key.dtype}{list(key.shape)}" if isinstance(key, Array | np.ndarray) else repr(key)
        raise VerdaxError(f"key must come from jax.random.key or jax.random.PRNGKey, not {actual}") from None
