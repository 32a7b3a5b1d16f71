"""An entity transformer as the trunk: every token attends to every other."""

from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float

from verdax.agents.kaggriculture.network.layers import Embeddings, FeedForward, embedding_init
from verdax.agents.kaggriculture.network.market import ORDER_SLOT_COUNT
from verdax.agents.kaggriculture.network.trunk import Trunk
from verdax.envs.kaggriculture.observation import Observation
from verdax.envs.kaggriculture.tokens import Tokens

CONTEXT_TOKENS = 4
_HEAD_COUNT = 8
_TOKEN_COUNT = 198  # with padding


class Transformer(Trunk):
    """The trunk of the preset `full`."""

    unit_count: ClassVar[int] = 34
    cpu_batch_size: ClassVar[int] = 8
    context_layer: ClassVar[str] = "Dense_6"  # the layer whose last inputs are `context`

    width: int = 384
    depth: int = 8  # blocks
    dtype: DTypeLike = jnp.float32  # bfloat16 also selects cuDNN's fused attention

    @nn.compact
    def __call__(
        self, observation: Observation, tokens: Tokens, context: Float[Array, " feature"]
    ) -> Embeddings:
        """Embed the `tokens` of `observation`. `context` is projected to `CONTEXT_TOKENS` further tokens."""

        def embed_tokens(features: Float[Array, "token feature"]) -> Float[Array, "token width"]:
            return nn.Dense(self.width, dtype=self.dtype)(features)

        # The row of a unit that does not exist is all zeros. It needs no mask, which keeps attention fused.
        groups = {
            "global": embed_tokens(jnp.concatenate([tokens.clock, tokens.town])[None]),
            "farms": embed_tokens(tokens.farms),
            "tiles": embed_tokens(jnp.concatenate([tokens.tiles, tokens.opponent_tiles], axis=1)),
            "units": embed_tokens(tokens.units),
            "opponent_units": embed_tokens(tokens.opponent_units),
            "items": embed_tokens(tokens.items),
            "slots": jnp.zeros((ORDER_SLOT_COUNT, self.width)),
            "context": nn.Dense(CONTEXT_TOKENS * self.width)(context).reshape(CONTEXT_TOKENS, -1),
        }
        hidden = jnp.concatenate(list(groups.values()))
        hidden += self.param("position_embedding", embedding_init, hidden.shape)
        hidden = jnp.pad(hidden, ((0, len(hidden) % 2), (0, 0)))  # JAX's cuDNN gradient needs an even length
        for index in range(self.depth):
            hidden = TransformerBlock(self.dtype, name=f"block_{index}")(hidden)
        hidden = nn.LayerNorm(dtype=self.dtype)(hidden)

        *group_outputs, _padding = jnp.split(hidden, np.cumsum([len(group) for group in groups.values()]))
        outputs = dict(zip(groups, group_outputs, strict=True))
        return Embeddings(
            outputs["global"][0], outputs["tiles"], outputs["units"], outputs["items"], outputs["slots"]
        )

    @nn.nowrap
    def estimate_sample_bytes(self) -> int:
        """Return an upper bound on the device memory that one sample's gradient needs."""
        return 32 * _TOKEN_COUNT * self.width * (self.depth + 1) * jnp.dtype(self.dtype).itemsize


class TransformerBlock(nn.Module):
    """Pre-normalised self-attention with QK normalisation, then an MLP. The residual stream stays float32."""

    dtype: DTypeLike

    @nn.compact
    def __call__(self, hidden: Float[Array, "token width"]) -> Float[Array, "token width"]:
        token_count, width = hidden.shape
        dtype = self.dtype
        projected = nn.Dense(3 * width, use_bias=False, dtype=dtype)(nn.LayerNorm(dtype=dtype)(hidden))
        query, key, value = jnp.unstack(projected.reshape(token_count, 3, _HEAD_COUNT, -1), axis=1)
        attended = jax.nn.dot_product_attention(
            nn.RMSNorm(dtype=dtype)(query),
            nn.RMSNorm(dtype=dtype)(key),
            value,
            implementation="cudnn" if dtype == jnp.bfloat16 else "xla",
        )
        hidden += nn.Dense(width, use_bias=False, dtype=dtype)(attended.reshape(token_count, width))
        return FeedForward(4 * width, dtype)(hidden)
