"""The command lines, as a user runs them."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
SHORT_RUN = "bc hummingbird --steps 409600 --environments 128 --rollout 32 --judged-games 0 --json"
STEPS_PER_UPDATE = 128 * 32


@pytest.fixture
def start_script(tmp_path):
    """Start a script in `tmp_path`. An empty value unsets an environment variable."""

    def start_script(script, arguments, **variables):
        environment = os.environ | variables
        return subprocess.Popen(
            [sys.executable, ROOT / script, *arguments.split()],
            cwd=tmp_path,
            env={name: value for name, value in environment.items() if value},
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )

    return start_script


def read_json_result(process):
    stdout, stderr = process.communicate()
    assert process.returncode == 0, stderr
    return json.loads(stdout)


def signal_after_updates(process, metrics_file, update_count, signal_number):
    """Send the signal once `metrics_file` has `update_count` lines, and return the process's output."""
    while not (metrics_file.exists() and metrics_file.read_text().count("\n") >= update_count):
        assert process.poll() is None, process.communicate()
        time.sleep(0.005)
    process.send_signal(signal_number)
    return process.communicate()


def test_interrupted_and_killed_run_equals_uninterrupted_run(start_script, tmp_path):
    def start_training(run_directory):
        return start_script("train.py", f"{SHORT_RUN} --out {run_directory}")

    result = read_json_result(start_training("uninterrupted"))
    assert result == {"run": "uninterrupted", "step": 409_600, "finished": True}

    metrics_file = tmp_path / "resumed/metrics.jsonl"
    stdout, stderr = signal_after_updates(start_training("resumed"), metrics_file, 10, signal.SIGINT)
    saved_step = json.loads(stdout)["step"]
    assert 10 * STEPS_PER_UPDATE <= saved_step < 409_600
    assert "Traceback" not in stderr
    update_count = saved_step // STEPS_PER_UPDATE + 5
    signal_after_updates(start_training("resumed"), metrics_file, update_count, signal.SIGKILL)
    assert read_json_result(start_training("resumed"))["finished"]
    assert metrics_file.read_text() == (tmp_path / "uninterrupted/metrics.jsonl").read_text()

    assert read_json_result(start_script("eval.py", "hummingbird resumed --layouts 64 --json"))["flowers"] > 1


def test_second_interrupt_exits_while_main_thread_is_blocked(start_script, tmp_path):
    (tmp_path / "blocked.py").write_text(
        "import hashlib\n"
        "from verdax.arena.cli.console import start_interrupt_listener\n"
        "from verdax.arena.common.process import defer_signals\n"
        "from verdax.arena.common.progress import print_status\n"
        "start_interrupt_listener()\n"
        "with defer_signals():\n"
        "    print_status('ready')\n"
        "    hashlib.pbkdf2_hmac('sha256', b'', b'', 10**9)\n"  # delays signal handlers, as compilation does
    )
    process = start_script(tmp_path / "blocked.py", "")
    try:
        for expected in ("ready", "Ctrl-C again"):
            assert expected in process.stderr.readline()
            time.sleep(0.3)
            process.send_signal(signal.SIGINT)
        assert process.wait(timeout=10) == 130
    finally:
        process.kill()


@pytest.mark.parametrize(
    ("script", "arguments", "command", "expected"),
    [
        ("train", "bc kaggriculture --out a", "training.FarmCloningCommand", ["--at-once", "--environments"]),
        ("train", "script --out a", "training.ScriptCommand", ["--games"]),
        ("train", "study --out a", "training.StudyCommand", ["--layouts", "--seeds"]),
        ("train", "template a --out b", "training.TemplateCommand", []),
        ("eval", "match pass pass", "reports.MatchCommand", ["--games"]),
        ("eval", "island neural", "island.IslandCommand", ["--layouts"]),
        ("eval", "export pass --out a", "files.ExportCommand", []),
    ],
)
def test_memory_advice_names_size_options(command_line, monkeypatch, script, arguments, command, expected):
    monkeypatch.setattr(f"verdax.arena.cli.{command}.run", lambda _: bytearray(2**60))
    with pytest.raises(SystemExit, match="Out of memory") as exit_info:
        command_line(script, arguments)
    assert sorted(set(re.findall(r"--[\w-]+", str(exit_info.value)))) == expected


@pytest.mark.parametrize(("options", "default_steps"), [("", "10000000"), ("--init neural", "2000000")])
def test_training_help_shows_defaults_without_importing_jax(start_script, options, default_steps):
    process = start_script("train.py", f"ppo kaggriculture {options} --help", PYTHONPROFILEIMPORTTIME="1")
    stdout, import_log = process.communicate()
    assert re.search(rf"\b{default_steps}\)", stdout)
    imported_modules = {line.rpartition("|")[2].strip() for line in import_log.splitlines()}
    assert "tyro" in imported_modules
    assert "jax" not in imported_modules


def test_benchmark_help_lists_sections(start_script):
    stdout, _ = start_script("benchmarks/run.py", "--help").communicate()
    assert "calibration," in stdout


def test_parity_prints_one_json_object(start_script, tmp_path):
    tape = {"seed": 1, "actions": [[{"market": [["HIRE"]]}, {}]] * 30}
    (tmp_path / "game.json").write_text(json.dumps(tape))
    result = read_json_result(start_script("eval.py", "parity game.json --json"))
    assert result == {"games": 1, "transitions": 30, "mismatches": 0, "details": []}


@pytest.mark.parametrize(
    ("script", "arguments", "cause"),
    [
        ("train.py", "ppo kaggriculture --out run --minutes -1", "--minutes"),
        ("train.py", "ppo kaggriculture --out run --learning-rate 0", "`learning_rate`: Expected"),
        ("train.py", "ppo kaggriculture --out run --opponent nobody", "no agent 'nobody'"),
        ("train.py", "bc kaggriculture --out run", "--games"),
        ("train.py", "ppo hummingbird --out run --radius 12", "radius"),
        ("train.py", "script --out run --init absent.json", "absent.json: No such file"),
        ("train.py", "study --out run --arms stage-5", "stage-4"),
        ("eval.py", "parity absent.json", "absent.json: No such file"),
    ],
)
def test_invalid_arguments_report_cause_without_traceback(start_script, tmp_path, script, arguments, cause):
    process = start_script(script, arguments)
    stdout, stderr = process.communicate()
    assert (process.returncode, stdout) == (1, "")
    assert cause in stderr.splitlines()[-1]
    assert "Traceback" not in stderr
    assert not (tmp_path / "run").exists()


def test_unused_nvidia_gpu_is_reported(start_script, tmp_path):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: a mock'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    process = start_script(
        "eval.py", "parity absent.json", PATH=str(tmp_path), JAX_PLATFORMS="", CUDA_VISIBLE_DEVICES="-1"
    )
    _, stderr = process.communicate()
    assert "--extra cuda13" in stderr
