"""A privileged critic: it reads the hidden state, and shares no weights with the actor."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float

from verdax.agents.kaggriculture.network.inputs import PrivilegedObservation
from verdax.agents.kaggriculture.network.layers import relu
from verdax.envs.kaggriculture.engine import town
from verdax.envs.kaggriculture.env import REWARD_UNIT, ZERO_SUM_REWARDS
from verdax.envs.kaggriculture.observation import OPPONENT, OWN
from verdax.envs.kaggriculture.tokens import Tokens, encode_time
from verdax.envs.kaggriculture.valuation import INITIAL_HOLDING_WEIGHTS

_OPPONENT_CAPACITY = 8  # the number of league opponents that it distinguishes
_CORRECTION_SCALE = 0.2  # of the learned corrections, which multiply holdings of up to tens of thousands
_MARGIN_STD = 10.0  # thousands of dollars; roughly that of a whole game


class Critic(nn.Module):
    """Values each farm as a weighted sum of its holdings, with weights from an MLP that both farms share.

    For a zero-sum reward, the value comes from the difference between the farms, and the weights start at
    `INITIAL_HOLDING_WEIGHTS`. So the first advantages already credit a job when it is done, which has the
    effect of potential-based shaping without changing the rewards.
    """

    reward: str  # the environment's reward, whose sum it predicts
    width: int = 256
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, observation: PrivilegedObservation, tokens: Tokens) -> Float[Array, ""]:
        """Return the expected sum of the rewards from `observation` on. `tokens` are its features."""
        return (observation.steps_left > 0) * self._predict_return(observation, tokens)

    @nn.nowrap
    def _predict_return(self, observation: PrivilegedObservation, tokens: Tokens) -> Float[Array, ""]:
        hidden = _encode_farms(observation, tokens)
        for _ in range(2):
            hidden = relu(nn.Dense(self.width, dtype=self.dtype)(hidden))
        outputs = nn.Dense(len(INITIAL_HOLDING_WEIGHTS) + 2, kernel_init=nn.initializers.zeros)(hidden)
        corrections = _CORRECTION_SCALE * outputs[:, 2:]
        offsets, log_std = outputs[:, 0], outputs[:, 1].mean()

        is_zero_sum = self.reward in ZERO_SUM_REWARDS
        holding_weights = is_zero_sum * INITIAL_HOLDING_WEIGHTS + corrections
        farm_values = offsets + (holding_weights * observation.holdings).sum(axis=1)
        if not is_zero_sum:
            return farm_values[OWN]
        if self.reward == "margin":
            return farm_values[OWN] - farm_values[OPPONENT]

        # For "win", squash the predicted final margin. Its spread shrinks as the season runs out.
        final_money = farm_values + observation.money / REWARD_UNIT
        remaining_fraction = (observation.steps_left + 1) / (observation.step + observation.steps_left)
        std = _MARGIN_STD * jnp.sqrt(remaining_fraction) * jnp.exp(_CORRECTION_SCALE * log_std)
        return jnp.tanh((final_money[OWN] - final_money[OPPONENT]) / std)


def _encode_farms(observation: PrivilegedObservation, tokens: Tokens) -> Float[Array, "farm feature"]:
    """Return a row for each farm, with its own features, the other farm's and the shared ones."""
    # Index 0 is self-play and encodes as zeros, as do the groups beyond `_OPPONENT_CAPACITY`.
    opponent_one_hot = jax.nn.one_hot(observation.opponent_index - 1, _OPPONENT_CAPACITY)
    farms = jnp.concatenate(
        [
            tokens.farms,
            jnp.arcsinh(observation.holdings) / 2,
            jnp.log1p(observation.stocks) / 3,
            jnp.stack([jnp.zeros_like(opponent_one_hot), opponent_one_hot]),
        ],
        axis=1,
    )
    shared = jnp.concatenate(
        [
            encode_time(observation),
            town.get_shop_demand(observation.shops) / 3,
            jnp.arcsinh(observation.surplus / 50) / 2,
            jnp.log(observation.prices) / 2 - 2,
        ]
    )
    return jnp.concatenate([farms, farms[::-1], jnp.stack([shared, shared])], axis=1)
