"""The running estimate of the critic's R²."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from verdax.agents.common.explained_variance import ExplainedVariance


def test_r_squared_matches_worked_example():
    """Returns of 1 + 2/2, 3 + 2/2 and 5 + 2/2 have a variance of 8/3, and each prediction has error 1."""
    rewards = jnp.array([[1.0, 3, 5, 50], [2, 2, 2, 2], [9, 9, 9, 9]])[..., None]
    ended = jnp.array([[False] * 4, [True] * 4, [False] * 4])
    terminated = ended.at[:, 3].set(False)  # a truncated episode has no complete return
    variance = ExplainedVariance.create((4, 1))
    assert np.isnan(variance.r_squared)
    predictions = jnp.array([[3.0], [3], [7], [0]])
    variance = variance.add_rollout(predictions, rewards, ended, terminated, 0.5, jax.random.key(0))
    assert variance.r_squared == pytest.approx(1 - 3 / 8)


def test_returns_accumulate_across_rollouts():
    scale = jnp.arange(1.0, 65)[:, None]
    variance = ExplainedVariance.create((64, 1))
    for index, value in enumerate([1 + 1 / 2 + 1 / 4, 1 + 1 / 2, 1]):
        ended = jnp.full((1, 64), index == 2)
        variance = variance.add_rollout(value * scale, scale[None], ended, ended, 0.5, jax.random.key(index))
    assert variance.r_squared == pytest.approx(1)
