"""The thread pool: laziness, errors and cancellation."""

import subprocess
import sys
import threading

import pytest

from verdax.envs.common.threads import run_in_threads


@pytest.mark.parametrize("prefetch_count", [0, 2])
def test_each_item_is_processed_once(prefetch_count):
    processed = []
    run_in_threads(processed.append, range(20), 3, prefetch_count=prefetch_count)
    assert sorted(processed) == list(range(20))


def test_item_is_taken_only_when_a_thread_is_free():
    processed = []
    run_in_threads(processed.append, (len(processed) for _ in range(5)), 1)
    assert processed == [0, 1, 2, 3, 4]


def test_first_error_sets_stop_and_skips_remaining_items():
    stop, started = threading.Event(), []

    def process_item(index):
        started.append(index)
        if index == 1:
            raise ValueError("first error")
        assert stop.wait(timeout=30)
        raise RuntimeError("cancelled")

    with pytest.raises(ValueError, match="first error"):
        run_in_threads(process_item, range(10), 2, stop)
    assert stop.is_set()
    assert sorted(started) == [0, 1]


def test_import_does_not_load_jax():
    code = "import sys, verdax.envs.common.threads; assert 'jax' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
