"""The interface between a trunk and the built-in heads."""

from typing import ClassVar

import flax.linen as nn
from jax import Array
from jaxtyping import Float

from verdax.agents.kaggriculture.network.layers import Embeddings
from verdax.envs.kaggriculture.observation import Observation
from verdax.envs.kaggriculture.tokens import Tokens

DEFAULT_UNIT_COUNT = 16


class Trunk(nn.Module):
    """The part of the farm's network that embeds one player's unbatched observation for the heads.

    Subclasses implement `__call__`, and give every field a default. Fields named `width` and `depth` receive
    those options. A field named `dtype` receives bfloat16 in training on a GPU that supports it.
    """

    unit_count: ClassVar[int] = DEFAULT_UNIT_COUNT  # units with a token; the policy hires no more
    cpu_batch_size: ClassVar[int] = 64  # samples whose gradient fits a core's cache

    def __call__(
        self, observation: Observation, tokens: Tokens, context: Float[Array, " feature"]
    ) -> Embeddings:
        """Embed the `tokens` of `observation`. `context` encodes which recorded player to imitate."""
        raise NotImplementedError(f"{type(self).__name__} does not implement __call__")

    @nn.nowrap
    def estimate_sample_bytes(self) -> int:
        """Return an upper bound on the device memory that one sample's gradient needs."""
        return 2**22
