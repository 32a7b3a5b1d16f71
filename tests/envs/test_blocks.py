"""Splitting a batch into blocks, and running a function block by block."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from verdax.envs.blocks import in_blocks, split_into_blocks
from verdax.envs.common.errors import VerdaxError


@pytest.mark.parametrize(
    ("game_count", "thread_count", "expected_sizes"),
    [
        (1, 2, [8]),
        (100, 2, [128]),
        (128, 1, [128]),
        (128, 2, [64] * 2),
        (300, 1, [160] * 2),
        (768, 2, [192] * 4),
        (1024, 2, [256] * 4),
        (1024, 64, [64] * 16),
    ],
)
def test_blocks_are_balanced_over_threads_with_little_padding(game_count, thread_count, expected_sizes):
    blocks = split_into_blocks(range(game_count), 256, thread_count)
    assert [len(block) for block in blocks] == expected_sizes
    expected_indices = np.arange(sum(expected_sizes)).clip(max=game_count - 1)
    np.testing.assert_array_equal(np.concatenate(blocks), expected_indices)


@pytest.mark.parametrize("game_count", [3, 8, 11])
def test_in_blocks_equals_call_on_whole_batch(game_count):
    def compute_results(weights, batch, offsets):
        return {"sum": weights @ batch["rows"] + offsets, "rows": batch["rows"][::-1]}

    batch = {"rows": np.arange(2 * game_count).reshape(2, game_count)}
    inputs = jnp.array([2, 3]), batch, jnp.arange(game_count)
    actual = in_blocks(compute_results, 4)(*inputs)
    np.testing.assert_equal(jax.device_get(actual), jax.device_get(compute_results(*inputs)))


def test_in_blocks_rejects_arrays_that_are_not_batch_last():
    with pytest.raises(VerdaxError, match=r"arguments.*\(9, 2\)"):
        in_blocks(lambda _, first, second: first, 4)(None, np.zeros(9), np.zeros((9, 2)))
    for game_count in (3, 9):
        with pytest.raises(VerdaxError, match="results"):
            in_blocks(lambda _, batch: batch.sum(), 4)(None, np.zeros(game_count))
