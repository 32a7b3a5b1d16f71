"""benchmarks/gpu.py on the CPU, so that it works the first time on a GPU."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait

import gpu
import numpy as np
import pytest
from gpu_job import DeviceLock
from gpu_training import find_differing_arrays


def run_benchmark(output_directory, *options):
    command = [sys.executable, gpu.__file__, "--out", output_directory, *options]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def read_results(output_directory):
    return json.loads((output_directory / "results.json").read_text())["results"]


def test_every_stage_passes_with_small_sizes(tmp_path):
    process = run_benchmark(tmp_path, "--small", "--timeout", "3000")
    assert process.returncode == 0, process.stdout + process.stderr
    results = read_results(tmp_path)
    assert {result["stage"] for result in results} == set(gpu.STAGES)
    assert all(result["passed"] and result["value"] > 0 for result in results)
    assert "PPO against clone" in process.stdout.splitlines()[-2]


def test_failed_stage_is_reported_and_next_stage_runs(tmp_path):
    games_path = tmp_path / "games.json"
    games_path.write_text("{}")
    process = run_benchmark(tmp_path / "out", "--small", "--games", games_path, "--only", "engine", "cloning")
    assert process.returncode == 1
    results = read_results(tmp_path / "out")
    assert [(result["stage"], result["name"]) for result in results] == [
        ("engine", "error"),
        ("cloning", "error"),
    ]
    assert "games.json" in results[0]["summary"]


def test_stages_are_killed_at_the_timeout(tmp_path):
    assert run_benchmark(tmp_path, "--only", "engine", "ppo", "--timeout", "0.5").returncode == 1
    assert [result["summary"] for result in read_results(tmp_path)] == ["timeout after 0.5 s"] * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [("--only typo", "no stage 'typo'"), ("--player a", "together"), ("--games missing", "does not exist")],
)
def test_invalid_options_are_rejected(tmp_path, options, message):
    assert message in run_benchmark(tmp_path, *options.split()).stderr


def test_exclusive_lock_waits_for_shared_holders_and_precedes_new_ones(tmp_path):
    compile_lock, timing_lock = (DeviceLock(tmp_path) for _ in range(2))
    compile_lock.acquire_shared()
    with ThreadPoolExecutor(2) as pool:
        exclusive = pool.submit(timing_lock.acquire_exclusive)
        assert not wait([exclusive], timeout=0.5).done
        shared = pool.submit(compile_lock.acquire_shared)
        exclusive.result(timeout=30)
        assert not wait([shared], timeout=0.2).done
        timing_lock.acquire_shared()
        shared.result(timeout=30)


def test_checkpoints_are_compared_bitwise():
    first = {"nan": np.float32("nan"), "zero": np.float32(0.0), "extra": np.int32(1)}
    second = {"nan": np.float32("nan"), "zero": np.float32(-0.0)}
    assert find_differing_arrays(first, second) == ["extra", "zero"]
