"""Splitting a minibatch into chunks for gradient accumulation."""

import pytest

from verdax.agents.common.gradients import choose_chunk_count


@pytest.mark.parametrize(
    ("item_count", "max_size", "device_count", "expected"),
    [(64, 16, 1, 4), (240, 16, 2, 16), (64, 999, 1, 1), (64, 999, 8, 8), (7, 2, 2, 7), (4, 0, 1, 4)],
)
def test_chunks_respect_max_size_and_use_all_devices(item_count, max_size, device_count, expected):
    assert choose_chunk_count(item_count, max_size, device_count) == expected
