"""Version 1 of the network, for the runs that store its weights.

Its memory is a GRU's state, and it has no conditioning or masks on losing actions. Unless the reward is
zero-sum, its critic reads the trunk and not the hidden state.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from verdax.agents.kaggriculture.network.layers import Embeddings
from verdax.agents.kaggriculture.network.market import get_requested_volumes
from verdax.agents.kaggriculture.network.policy import FarmPolicy
from verdax.agents.kaggriculture.network.small_trunk import concatenate_global_features
from verdax.envs.kaggriculture.bitfields import OP
from verdax.envs.kaggriculture.catalog import Op
from verdax.envs.kaggriculture.env import ZERO_SUM_REWARDS
from verdax.envs.kaggriculture.observation import Observation
from verdax.envs.kaggriculture.state import Commands
from verdax.envs.kaggriculture.tokens import Tokens, encode_count, tokenize

_CRITIC_WIDTH = 128


class RecurrentFarmPolicy(FarmPolicy):
    """`FarmPolicy` with a GRU of `memory_width` units, whose state is the trunk's context."""

    memory_width: int = 32

    def setup(self) -> None:
        super().setup()
        self.input_projection = nn.Dense(self.memory_width)
        self.cell = nn.GRUCell(self.memory_width)

    @nn.nowrap
    def create_critic(self) -> nn.Module:
        if self.reward in ZERO_SUM_REWARDS:
            return super().create_critic()
        return nn.Sequential(
            [nn.Dense(_CRITIC_WIDTH), nn.relu, nn.Dense(_CRITIC_WIDTH), nn.relu, nn.Dense(1)]
        )

    def encode_tokens(
        self, observation: Observation, tokens: Tokens, memory: Float[Array, " memory"]
    ) -> Embeddings:
        return self.trunk(observation, tokens, memory)

    def estimate_value(
        self, observation: Observation, tokens: Tokens, embeddings: Embeddings
    ) -> Float[Array, ""]:
        if self.reward in ZERO_SUM_REWARDS:
            return super().estimate_value(observation, tokens, embeddings)
        # The value loss must not train the trunk, or it could undo what was cloned.
        global_embedding = lax.stop_gradient(embeddings.global_embedding)
        return self.critic(jnp.concatenate([global_embedding, concatenate_global_features(tokens)]))[0]

    @nn.nowrap
    def mask_losing_actions(self, observation: Observation) -> tuple[Observation, None]:
        return observation, None

    @nn.nowrap
    def blank_memory(self) -> Float[Array, " memory"]:
        return jnp.zeros(self.memory_width)

    def remember(self, memory: Float[Array, " memory"], observation: Observation, action: Commands) -> Array:
        # The GRU reads tokens and not embeddings, so that the trunk can process all steps in parallel.
        tokens = tokenize(self.resize_units(observation))
        op_counts = jax.nn.one_hot(OP.get(action.units), len(Op))[:, 1:].sum(axis=0)
        volumes = get_requested_volumes(action.orders).sum(axis=0)
        features = jnp.concatenate(
            [tokens.farms.ravel(), tokens.items.ravel(), op_counts / 4, encode_count(volumes)[2]]
        )
        next_memory, _ = self.cell(memory, self.input_projection(features))
        return next_memory
