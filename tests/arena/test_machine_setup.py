"""Process setup: multi-host launches, memory errors and the compilation cache."""

import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from jax._src import distributed

from verdax.agents.settings.farm import FarmSettings
from verdax.arena import machine
from verdax.arena.cli import match_runner
from verdax.arena.cli.console import exit_on_error
from verdax.arena.cli.settings import MatchSettings
from verdax.arena.common.process import COORDINATOR_VARIABLE
from verdax.arena.experiments import host_inputs
from verdax.envs.common.errors import VerdaxError


@pytest.mark.parametrize(("address", "host_count"), [("127.0.0.1", "2"), ("127.0.0.1:1", "two")])
def test_invalid_host_variables_report_expected_format(monkeypatch, address, host_count):
    monkeypatch.setenv(COORDINATOR_VARIABLE, address)
    monkeypatch.setenv(machine.HOST_COUNT_VARIABLE, host_count)
    with pytest.raises(VerdaxError, match="ADDRESS:PORT"):
        machine.start_jax(several_hosts=True)
    with pytest.raises(VerdaxError, match="one host"):
        machine.start_jax()


def test_hosts_with_different_commands_are_rejected(monkeypatch):
    def gather_from_two_hosts(value, value_type):
        return [value, value.replace("seed=4", "seed=5")]

    monkeypatch.setattr(match_runner, "gather_from_hosts", gather_from_two_hosts)
    match_runner.MatchRunner(MatchSettings(seed=3), ["pass"], pinned=False)
    with pytest.raises(VerdaxError, match="same command"):
        match_runner.MatchRunner(MatchSettings(seed=4), ["pass"], pinned=False)


@pytest.mark.parametrize(
    ("argument", "changed_file"),
    [
        ("agent", "agent/data/weights.bin"),
        ("agent/main.py", "agent/params.py"),
        ("script:agent/data/weights.bin", "agent/data/weights.bin"),
        ("knn:agent/data:Team: A", "agent/data/weights.bin"),
    ],
)
def test_hosts_with_different_files_under_one_path_are_rejected(
    argument, changed_file, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    for name in ("agent/main.py", "agent/params.py", "agent/data/weights.bin", "agent/__pycache__/main.pyc"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text("1")
    host_values = []

    def gather_from_one_more_host(value, value_type):
        host_values.append(value)
        return host_values

    monkeypatch.setattr(jax, "process_count", lambda: 2)
    monkeypatch.setattr(host_inputs, "gather_from_hosts", gather_from_one_more_host)
    inputs = host_inputs.list_run_inputs(FarmSettings(opponent=("starter", argument)))
    host_inputs.require_same_inputs(inputs)
    Path("agent/__pycache__/main.pyc").write_text("2")
    host_inputs.require_same_inputs(inputs)
    Path(changed_file).write_text("2")
    with pytest.raises(VerdaxError, match=f"The files of {argument} differ between hosts"):
        host_inputs.require_same_inputs(inputs)


def test_lost_host_is_reported_without_traceback(monkeypatch, capsys):
    monkeypatch.setenv(COORDINATOR_VARIABLE, "127.0.0.1:1")
    monkeypatch.setattr(os, "_exit", sys.exit)
    with pytest.raises(SystemExit), exit_on_error():
        raise ValueError("UNKNOWN: Gloo AllGather failed: Connection closed by peer")
    assert "Another host has stopped" in capsys.readouterr().err


SLURM = {"SLURM_JOB_ID": "1", "SLURM_STEP_NODELIST": "node", "SLURM_PROCID": "1", "SLURM_NTASKS": "2"}
OPEN_MPI = {"OMPI_MCA_orte_hnp_uri": "unused", "OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_RANK": "1"}


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (SLURM | {"SLURM_STEP_NUM_NODES": "2", "SLURM_LOCALID": "0"}, "all"),
        (SLURM | {"SLURM_STEP_NUM_NODES": "1", "SLURM_LOCALID": "1"}, "1"),
        (SLURM | {"SLURM_STEP_NUM_NODES": "2", "SLURM_LOCALID": "0", "JAX_LOCAL_DEVICE_IDS": "2,3"}, "2,3"),
        (OPEN_MPI | {"OMPI_COMM_WORLD_LOCAL_SIZE": "1", "OMPI_COMM_WORLD_LOCAL_RANK": "0"}, "all"),
        (OPEN_MPI | {"OMPI_COMM_WORLD_LOCAL_SIZE": "2", "OMPI_COMM_WORLD_LOCAL_RANK": "1"}, "1"),
    ],
)
def test_only_scheduled_process_on_a_host_sees_all_gpus(variables, expected, monkeypatch):
    """JAX's own initialization runs, until it calls the mocked client."""
    options = {"jax_cuda_visible_devices": "all"}
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr("jax._src.distributed.config.update", options.__setitem__)
    monkeypatch.setattr(jax.config, "update", options.__setitem__)
    monkeypatch.setattr(jax.distributed, "initialize", distributed.State().initialize)
    connect = mock.Mock(side_effect=ConnectionAbortedError)
    monkeypatch.setattr(distributed._jax, "get_distributed_runtime_client", connect)
    with pytest.raises(ConnectionAbortedError):
        machine._join_hosts("127.0.0.1:1")
    assert options["jax_cuda_visible_devices"] == expected


def test_out_of_memory_error_includes_advice():
    with pytest.raises(SystemExit, match=r"Out of memory\. Lower it"), exit_on_error("Lower it"):
        jnp.zeros((2**25, 2**25)).block_until_ready()


CACHE_JOB = """
from verdax.arena.machine import keep_compiled_programs
keep_compiled_programs()
import jax
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.monitoring.register_event_listener(lambda event, **_: print(event))
jax.jit(lambda number: number + 1)(1)
"""


def test_compilation_cache_is_private_and_recovers_from_partial_write(tmp_path):
    variables = {
        name: value for name, value in os.environ.items() if not name.startswith(("JAX_COMP", "XDG_"))
    }
    variables["HOME"] = str(tmp_path)

    def has_cache_hit():
        return b"cache_hits" in subprocess.check_output([sys.executable, "-c", CACHE_JOB], env=variables)

    assert [has_cache_hit(), has_cache_hit()] == [False, True]
    (access_time_file,) = tmp_path.rglob("*-atime")
    assert access_time_file.parent.stat().st_mode & 0o077 == 0
    access_time_file.unlink()
    assert [has_cache_hit(), has_cache_hit()] == [False, True]


def test_run_inputs_include_checkpoint_selection_ghosts():
    assert "held-out.games" in host_inputs.list_run_inputs(FarmSettings(judge_ghosts=("held-out.games",)))
