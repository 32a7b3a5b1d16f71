"""The fraction of the variance of the Monte Carlo returns that a critic explains.

PPO's value targets are bootstrapped from the critic, so comparing with them would overstate its accuracy.
Instead, one prediction is sampled from each episode and compared with the return that followed it.
"""

from typing import Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jaxtyping import Bool, Float, Key


class ExplainedVariance(struct.PyTreeNode):
    """A running estimate of the critic's R², which `add_rollout` updates."""

    # For each episode in progress:
    prediction: Float[Array, "batch seat"]  # the sampled value
    partial_return: Float[Array, "batch seat"]  # discounted rewards since the prediction
    reward_weight: Float[Array, "batch seat"]  # the discount factor of the next reward
    rollout_count: Float[Array, "batch seat"]
    # Decaying sums over about one batch of terminated episodes: 1, return, return² and error².
    sums: Float[Array, " 4"]

    @classmethod
    def create(cls, shape: tuple[int, int]) -> Self:
        """Return an empty estimate for episodes of `shape`, `(batch, seat)`."""
        return cls(
            prediction=jnp.zeros(shape),
            partial_return=jnp.zeros(shape),
            reward_weight=jnp.zeros(shape),
            rollout_count=jnp.zeros(shape),
            sums=jnp.zeros(4),
        )

    @property
    def r_squared(self) -> Float[Array, ""]:
        """1 - (mean squared error) / (variance of the returns); NaN until a quarter of a batch has ended."""
        count, return_sum, squared_return_sum, squared_error_sum = self.sums
        has_enough_episodes = 4 * count >= self.prediction.size
        r_squared = 1 - squared_error_sum / (squared_return_sum - return_sum**2 / count)
        return jnp.where(has_enough_episodes, r_squared, jnp.nan)

    def add_rollout(
        self,
        first_value: Float[Array, "batch seat"],
        rewards: Float[Array, "time batch seat"],
        ended: Bool[Array, "time batch"],
        terminated: Bool[Array, "time batch"],
        discount: float,
        key: Key[Array, ""],
    ) -> Self:
        """Return the estimate updated with one rollout, at whose first step the critic gave `first_value`.

        Only `rewards` up to the first `ended` step count. An episode that ended but was not `terminated` has
        no complete return, and is discarded.
        """
        # Reservoir sampling makes each of an episode's rollouts equally likely to give the prediction.
        is_resampled = jax.random.uniform(key, first_value.shape) * (self.rollout_count + 1) < 1
        prediction = jnp.where(is_resampled, first_value, self.prediction)
        weight = jnp.where(is_resampled, 1, self.reward_weight)

        in_first_episode = ended.cumsum(axis=0) == ended
        discounts = in_first_episode * discount ** jnp.arange(len(rewards))[:, None]
        earlier_return = ~is_resampled * self.partial_return
        returns = earlier_return + weight * (discounts[..., None] * rewards).sum(axis=0)

        is_complete = jnp.broadcast_to((terminated & in_first_episode).any(axis=0)[:, None], returns.shape)
        terms = jnp.stack([jnp.ones_like(returns), returns, returns**2, (returns - prediction) ** 2])
        return self.replace(
            prediction=prediction,
            partial_return=returns,
            reward_weight=weight * discount ** len(rewards),
            rollout_count=(self.rollout_count + 1) * ~ended.any(axis=0)[:, None],
            sums=self.sums * jnp.exp(-is_complete.mean()) + (terms * is_complete).sum(axis=(1, 2)),
        )
