"""Layers and array helpers that the trunks and the heads share."""

from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from verdax.agents.policy import KERNEL_NAME, MASKED_LOGIT, Categorical

# For output layers, so that their logits start near the prior.
small_init = nn.initializers.variance_scaling(0.01, "fan_in", "truncated_normal")
# For learned tables that are added to an embedding.
embedding_init = nn.initializers.normal(0.1)

_MAX_EXPONENT = 80  # float32 holds a sum of a few hundred such exponentials
_ALIGNMENT = 8  # cuBLAS needs bfloat16 dimensions to be multiples of it, or XLA copies the operands


class Embeddings(NamedTuple):
    """A trunk's outputs, which the heads read. Each may have a different width."""

    global_embedding: Float[Array, " width"]
    tiles: Float[Array, "tile width"]  # padding rows past the board are zeros
    units: Float[Array, "unit width"]
    items: Float[Array, "item width"]
    slots: Float[Array, "slot width"]  # one for each market order of a turn


class LogitScaler(NamedTuple):
    """Converts a head's logits to its distribution, at the inverse temperature `sharpness`."""

    sharpness: float

    def __call__(self, logits: Float[Array, "*shape category"]) -> Categorical:
        """Return the float32 distribution of the scaled `logits`. Scaling does not change its mode."""
        return Categorical(self.sharpness * logits.astype(jnp.float32))


# Flax names parameters after these two classes, so renaming one changes the checkpoint format.
class FeedForward(nn.Module):
    """A residual, pre-normalised MLP with a SiLU gate (Shazeer, 2020)."""

    hidden_width: int
    dtype: Any = jnp.float32

    @nn.compact
    def __call__(self, inputs: Float[Array, "*token width"]) -> Float[Array, "*token width"]:
        normalized = nn.LayerNorm(dtype=self.dtype)(inputs)
        gate = nn.Dense(self.hidden_width, use_bias=False, dtype=self.dtype)(normalized)
        value = nn.Dense(self.hidden_width, use_bias=False, dtype=self.dtype)(normalized)
        return inputs + nn.Dense(inputs.shape[-1], use_bias=False, dtype=self.dtype)(nn.silu(gate) * value)


class Residual(nn.Module):
    """A residual ReLU MLP without normalisation or a gate.

    It suits many tokens on a CPU, where an elementwise pass over them costs as much as a matrix product.
    """

    hidden_width: int
    dtype: Any = jnp.float32

    @nn.compact
    def __call__(self, inputs: Float[Array, "*token width"]) -> Float[Array, "*token width"]:
        # Flax numbers layers in order of construction, and stored weights have the output layer first.
        output_layer = nn.Dense(inputs.shape[-1], use_bias=False, dtype=self.dtype)
        return inputs + output_layer(relu(nn.Dense(self.hidden_width, dtype=self.dtype)(inputs)))


@jax.custom_jvp
def relu(values: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Return `max(values, 0)`.

    Its derivative reads the output, so `values` need not be stored and the matrix product can fuse with it.
    """
    return jnp.maximum(values, 0)


relu.defjvps(lambda tangent, output, values: jnp.where(output > 0, tangent, 0))


def apply_fused_dense(
    inputs: Float[Array, "*token width"], *widths: int, initializer: Any = small_init, scale: float = 1.0
) -> list[Array]:
    """Apply a new dense layer for each of `widths` to `scale * inputs`, and return their outputs.

    The layers share one matrix product, which is faster to run and to compile. Call it in a compact method.
    """

    def multiply_scaled(inputs: Array, kernel: Array, *arguments: Any, **options: Any) -> Array:
        return lax.dot_general(inputs, scale * kernel, *arguments, **options)

    layer = nn.Dense(sum(widths), kernel_init=initializer, dtype=inputs.dtype, dot_general=multiply_scaled)
    return jnp.split(layer(inputs), np.cumsum(widths)[:-1], axis=-1)


def create_linear(
    module: nn.Module, name: str, input_width: int, output_width: int, initializer: Any = None
) -> Callable[[Float[Array, "*row input"]], Float[Array, "*row output"]]:
    """Add the parameters `{name}_kernel` and `{name}_bias` to `module`, and return their dense layer.

    The result is a plain function, which unlike a Flax module may be called inside `Chooser.in_turn`.
    """
    initializer = initializer or nn.initializers.lecun_normal()
    kernel = module.param(f"{name}_{KERNEL_NAME}", initializer, (input_width, output_width))
    bias = module.param(f"{name}_bias", nn.initializers.zeros, (output_width,))
    kernel, bias = kernel.astype(module.dtype), bias.astype(module.dtype)
    return lambda features: features.astype(kernel.dtype) @ kernel + bias


def sum_logits(logits: Float[Array, " category"], included: Bool[Array, " category"]) -> Float[Array, ""]:
    """Return the logsumexp of the `included` entries of `logits`, or `MASKED_LOGIT` if there are none."""
    # Clipping takes two kernels fewer than subtracting the maximum.
    odds = jnp.exp(logits.astype(jnp.float32).clip(-_MAX_EXPONENT, _MAX_EXPONENT))
    total = jnp.where(included, odds, 0).sum()
    return jnp.where(total > 0, jnp.log(jnp.where(total > 0, total, 1)), MASKED_LOGIT)


def pack_bits(mask: Bool[Array, "*row column"], bits: Int[np.ndarray, " column"]) -> Int[Array, "*row"]:
    """Return an int32 for each row, with bit `bits[column]` set wherever `mask` is. Columns may share one."""
    column_bits = jnp.where(mask, (1 << bits).astype(np.int32), 0)
    return lax.reduce(column_bits, np.int32(0), lax.bitwise_or, [column_bits.ndim - 1])


def unpack_bits(packed: Int[Array, "*row"], bit_count: int) -> Bool[Array, "*row bit"]:
    """Return the lowest `bit_count` bits of each value in `packed`."""
    return (packed[..., None] >> jnp.arange(bit_count)) & 1 == 1


def align_rows(array: Array) -> Array:
    """Pad the first axis of `array` with zeros, up to a multiple of 8."""
    return jnp.pad(array, [(0, -len(array) % _ALIGNMENT)] + [(0, 0)] * (array.ndim - 1))
