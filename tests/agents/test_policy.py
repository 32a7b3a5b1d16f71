"""The categorical distribution and autoregressive choices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from verdax.agents.policy import Categorical, Chooser


def test_categorical_sample_frequencies_match_probabilities():
    probs = jnp.array([[0, 0.2, 0, 0.8, 0], [0.5, 0, 0.25, 0, 0.25]])
    samples = Categorical(jnp.log(probs) + 3).sample(seed=jax.random.key(0), sample_shape=40_000)
    frequencies = jax.nn.one_hot(samples, 5).mean(axis=0)
    np.testing.assert_allclose(frequencies, probs, rtol=0.03)


def test_in_turn_implements_sampling_without_replacement():
    weights = jnp.array([1.0, 2, 5])

    def choose_ball(is_available, row, choose):
        choose("ball", Categorical(jnp.log(weights * is_available)))

    def remove_ball(is_available, row, choices):
        return is_available.at[choices["ball"]].set(0), None

    def draw_two_balls(choose):
        choose.in_turn(["ball"], choose_ball, remove_ball, jnp.ones(3), jnp.arange(2))
        return choose.heads["ball"]

    assert draw_two_balls(Chooser()).choice.tolist() == [2, 1]

    replayed = draw_two_balls(Chooser(recorded={"ball": jnp.array([1, 0])}))
    assert np.exp(replayed.log_prob) == pytest.approx([2 / 8, 1 / 6])

    keys = jax.random.split(jax.random.key(0), 20_000)
    samples = jax.vmap(lambda key: draw_two_balls(Chooser(key)).choice)(keys)
    assert (samples == jnp.array([1, 0])).all(axis=1).mean() == pytest.approx(2 / 8 / 6, rel=0.1)
    assert (samples[:, 0] != samples[:, 1]).all()
