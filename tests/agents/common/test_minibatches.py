"""Splitting a rollout into sequences."""

import jax
import numpy as np

from verdax.agents.common.minibatches import shuffle_sequences


def test_sequences_are_consecutive_steps_of_one_environment_and_cover_rollout():
    indices = np.asarray(shuffle_sequences(jax.random.key(0), 6 * 5, batch_size=5, sequence_length=3))
    time_indices, batch_indices = np.divmod(indices, 5)
    assert (np.diff(time_indices) == 1).all()
    assert (np.diff(batch_indices) == 0).all()
    assert sorted(indices.ravel()) == list(range(30))
