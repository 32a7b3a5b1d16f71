"""A trunk without attention, which is cheap enough to train on a CPU.

Tiles exchange information through a few channels. A global embedding pools all tokens and is added to each,
and each unit reads the tiles through sigmoid gates.

Flax numbers the dense layers in order of construction, so reordering them changes the checkpoint format.
"""

from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Float, Int

from verdax.agents.kaggriculture.network.layers import (
    Embeddings,
    FeedForward,
    Residual,
    align_rows,
    apply_fused_dense,
    embedding_init,
    relu,
)
from verdax.agents.kaggriculture.network.market import ORDER_SLOT_COUNT
from verdax.agents.kaggriculture.network.pointer import get_tile_distances
from verdax.agents.kaggriculture.network.trunk import Trunk
from verdax.envs.kaggriculture.masks import get_existing_units
from verdax.envs.kaggriculture.observation import OWN, Observation
from verdax.envs.kaggriculture.tokens import ENCODED_DAYS, ENCODED_HOURS, Tokens, get_calendar_indices

_MIXED_CHANNEL_COUNT = 8


class SmallTrunk(Trunk):
    """The trunk of the preset `small`."""

    context_layer: ClassVar[str] = "Dense_0"  # the layer whose last inputs are `context`

    width: int = 128  # of a unit; the global embedding has 3/2 of it, an item 1/2 and a tile 1/4
    depth: int = 2  # residual layers, for the global embedding and for the units
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(
        self, observation: Observation, tokens: Tokens, context: Float[Array, " feature"]
    ) -> Embeddings:
        """Embed the `tokens` of `observation`. `context` is a further input to the global embedding."""
        width, dtype, dense = self.width, self.dtype, self._create_dense
        global_width = width * 3 // 2
        day, hour = get_calendar_indices(observation)
        unit_exists = get_existing_units(observation).astype(dtype)

        global_features = jnp.concatenate([concatenate_global_features(tokens), unit_exists, context])
        global_embedding = dense(global_width)(global_features)
        step_index = day * ENCODED_HOURS + hour
        step_table = self.param(
            "step_embedding", embedding_init, (ENCODED_DAYS * ENCODED_HOURS, global_width)
        )
        global_embedding += self._embed_index(step_index, step_table)

        tiles, pooled_tiles = self._embed_tiles(tokens, global_embedding)

        units = dense(width)(tokens.units)
        unit_table = self.param("unit_embedding", embedding_init, (len(unit_exists), width))
        schedule_table = self.param("schedule_embedding", embedding_init, (ENCODED_DAYS, *unit_table.shape))
        units += self._embed_index(day, unit_table + schedule_table)
        units += dense(width)(jax.nn.one_hot(observation.positions[OWN], len(tiles), dtype=dtype) @ tiles)

        pooled_units = (unit_exists[:, None] * relu(units)).sum(axis=0) / 8
        global_embedding += dense(global_width)(jnp.concatenate([pooled_tiles, pooled_units]))
        # Stored weights number these layers from the last to the first.
        layers = [FeedForward(global_width * min(1 + index, 2), dtype) for index in range(self.depth)]
        for layer in reversed(layers):
            global_embedding = layer(global_embedding)
        global_embedding = nn.LayerNorm(dtype=dtype)(global_embedding)

        units = Residual(global_width, dtype)(units + dense(width)(global_embedding))
        for _ in range(self.depth - 1):
            units = Residual(global_width, dtype)(units + self._read_tiles(observation, units, tiles))
        items = relu(dense(width // 2)(tokens.items) + dense(width // 2)(global_embedding))
        slots = dense(width)(global_embedding) + self._create_table("slot_embedding", ORDER_SLOT_COUNT, width)
        return Embeddings(global_embedding, tiles, nn.LayerNorm(dtype=dtype)(units), items, slots)

    @nn.nowrap
    def estimate_sample_bytes(self) -> int:
        """Return an upper bound on the device memory that one sample's gradient needs."""
        return 2**18 + 2**9 * self.width * self.depth * jnp.dtype(self.dtype).itemsize // 2

    @nn.nowrap
    def _embed_tiles(
        self, tokens: Tokens, global_embedding: Float[Array, " width"]
    ) -> tuple[Float[Array, "tile width"], Float[Array, " feature"]]:
        """Return the tile embeddings, padded by `align_rows`, and their pooled features."""
        tile_count, width, dense = len(tokens.tiles), self.width // 4, self._create_dense
        # Without the barriers, XLA writes each broadcast addend to memory for cuBLAS to read.
        hidden = lax.optimization_barrier(dense(width, use_bias=False)(align_rows(tokens.tiles)))
        hidden += align_rows(self._create_table("position_embedding", tile_count, width))
        hidden = relu(hidden + dense(width)(global_embedding))

        # A dense layer over the tile axis mixes the first channels between tiles.
        channels = hidden[:tile_count, :_MIXED_CHANNEL_COUNT].T
        padding = (0, len(hidden) - tile_count), (0, width - _MIXED_CHANNEL_COUNT)
        mixed = jnp.pad(dense(tile_count)(channels).T, padding)

        tiles = lax.optimization_barrier(dense(width, use_bias=False)(hidden)) + mixed
        positions = align_rows(self._create_table("output_position_embedding", tile_count, width))
        tiles += positions + dense(width)(global_embedding)
        tiles = relu(jnp.where(jnp.arange(len(tiles))[:, None] < tile_count, tiles, 0))
        return tiles, jnp.concatenate([channels[:3].ravel(), tiles.sum(axis=0) * (4 / tile_count)])

    @nn.nowrap
    def _read_tiles(
        self, observation: Observation, units: Float[Array, "unit width"], tiles: Float[Array, "tile width"]
    ) -> Float[Array, "unit width"]:
        """Return each unit's gated sum of `tiles`. Unlike a softmax, sigmoid gates can count tiles."""
        queries, distance_weights = apply_fused_dense(
            units, tiles.shape[1], 1, scale=0.5, initializer=nn.initializers.lecun_normal()
        )
        gate_logits = queries @ tiles.T / 8
        distance_weights -= 1  # initially, near tiles count for more
        distances = align_rows(get_tile_distances(observation).T).T.astype(self.dtype)
        gate_logits += distance_weights * distances / 2
        return self._create_dense(self.width)(nn.sigmoid(gate_logits) @ tiles / 4)

    @nn.nowrap
    def _create_dense(self, width: int, use_bias: bool = True) -> nn.Dense:
        return nn.Dense(width, use_bias, self.dtype)

    @nn.nowrap
    def _create_table(self, name: str, *shape: int) -> Float[Array, "*shape"]:
        return self.param(name, embedding_init, shape).astype(self.dtype)

    @nn.nowrap
    def _embed_index(self, index: Int[Array, ""], table: Float[Array, "index *row"]) -> Float[Array, "*row"]:
        """Return `table[index]` by a matrix product: a gather's gradient is nondeterministic on a GPU."""
        rows = table.reshape(len(table), -1).astype(self.dtype)
        return (jax.nn.one_hot(index, len(table), dtype=self.dtype) @ rows).reshape(table.shape[1:])


def concatenate_global_features(tokens: Tokens) -> Float[Array, " feature"]:
    """Return all of `tokens` except the tiles and the units, as one vector."""
    return jnp.concatenate([tokens.clock, tokens.town, tokens.farms.ravel(), tokens.items.ravel()])
