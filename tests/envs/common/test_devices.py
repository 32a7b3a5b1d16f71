"""Several devices and several hosts must give the results of one device. Each job runs in a subprocess."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

JOB_SCRIPT = Path(__file__).with_name("distributed_job.py")
STEPS_PER_UPDATE = 160  # as in the job
TIMEOUT_SECONDS = 600


def start_job(directory, stages, **variables):
    command = [sys.executable, JOB_SCRIPT, directory, *stages.split()]
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    return subprocess.Popen(
        command, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )


def start_two_hosts(directory, stages):
    with socket.create_server(("127.0.0.1", 0)) as server:  # only to find a free port
        address = f"127.0.0.1:{server.getsockname()[1]}"
    return [
        start_job(directory, stages, VERDAX_COORDINATOR=address, VERDAX_HOSTS=2, VERDAX_HOST=host_index)
        for host_index in range(2)
    ]


def wait_for_results(job):
    try:
        stdout, stderr = job.communicate(timeout=TIMEOUT_SECONDS)
    finally:
        job.kill()
    assert job.returncode == 0, stderr
    return json.loads(stdout)


@pytest.fixture(scope="module")
def single_device_results(tmp_path_factory):
    return wait_for_results(start_job(tmp_path_factory.mktemp("single"), "ppo cloning match opponent_env"))


def assert_resumed_results_equal(actual, expected):
    assert actual["ppo"]["resumed_step"] == 3 * STEPS_PER_UPDATE
    for learner in ("ppo", "cloning"):
        np.testing.assert_allclose(actual[learner]["weights"], expected[learner]["weights"], atol=1e-5)
    assert actual["match"] == expected["match"]


def test_three_devices_equal_one_and_resume_killed_two_host_run(single_device_results, tmp_path):
    for job in start_two_hosts(tmp_path, "killed_ppo"):
        job.communicate(timeout=TIMEOUT_SECONDS)
        assert job.returncode in (-signal.SIGKILL, -signal.SIGABRT)
    results = wait_for_results(start_job(tmp_path, "ppo cloning match opponent_env", JAX_NUM_CPU_DEVICES=3))
    assert_resumed_results_equal(results, single_device_results)

    final_money = results["opponent_env"]
    assert final_money == single_device_results["opponent_env"]
    # Only the passing opponent keeps its starting money.
    assert [3000 in money for money in final_money] == [index % 6 in (2, 3) for index in range(14)]
    assert final_money[4:6] == [[2700, 2400]] * 2


def test_two_hosts_equal_one_device_and_resume_its_killed_run(single_device_results, tmp_path):
    start_job(tmp_path, "killed_ppo").communicate(timeout=TIMEOUT_SECONDS)
    for job in start_two_hosts(tmp_path, "ppo cloning match"):
        assert_resumed_results_equal(wait_for_results(job), single_device_results)
    steps = [json.loads(line)["step"] for line in (tmp_path / "ppo/metrics.jsonl").read_text().splitlines()]
    assert steps == [update * STEPS_PER_UPDATE for update in range(1, 9)]
