"""Amounts as categories, for the quantity of a job and the volume of an order."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from verdax.agents.kaggriculture.network.layers import sum_logits
from verdax.agents.policy import MASKED_LOGIT
from verdax.envs.kaggriculture.catalog import MAX_ORDER_AMOUNT

AMOUNTS = np.array([*range(1, 25), 26, 28, 30, 33, 36, 40, 45, MAX_ORDER_AMOUNT], np.int32)  # by category
ALL_INDEX = len(AMOUNTS) - 1  # the category for "as many as possible"


def limit_logits(logits: Float[Array, " amount"], limit: Int[Array, ""]) -> Float[Array, " amount"]:
    """Return `logits` with the probability of every amount from `limit` up moved to `ALL_INDEX`.

    Those amounts all have the same effect.
    """
    is_all = np.arange(len(AMOUNTS)) == ALL_INDEX
    is_below_limit = (limit > AMOUNTS) & ~is_all
    merged_logit = sum_logits(logits, ~is_below_limit)
    return jnp.where(is_below_limit, logits, jnp.where(is_all, merged_logit, MASKED_LOGIT))


def decode_amount(choice: Int[Array, ""], limit: Int[Array, ""]) -> Int[Array, ""]:
    """Return the amount of the category `choice`, clipped to `limit`."""
    return jnp.minimum(jnp.asarray(AMOUNTS)[choice], limit)


def encode_amount(amount: Int[Array, ""], limit: Int[Array, ""]) -> Int[Array, ""]:
    """Return the category that is nearest to `amount` under `limit`. The higher category wins a tie."""
    return ALL_INDEX - jnp.abs(jnp.minimum(AMOUNTS[::-1], limit) - amount).argmin()
