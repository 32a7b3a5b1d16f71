"""The stages of gpu.py that go through train.py and eval.py: resuming, and a short run with its evaluation.

They use the same sizes, so they share compiled programs, and need little enough memory to run together.
"""

import contextlib
import io
import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path
from typing import Any

import jax
import msgspec
import numpy as np
from gpu_job import DeviceLock, Job, Result
from orbax.checkpoint import v1 as ocp

from verdax.agents import runs
from verdax.agents.settings.farm import NetworkSettings
from verdax.agents.storage.run_logs import METRICS_FILE
from verdax.arena.parity.fuzzing import generate_tape

# All stages use one network, so that they share compiled programs.
SMALL_NETWORK = NetworkSettings("small", width=64, depth=1)
SMALL_SIZES: dict[str, Any] = {"environments": 2, "rollout": 4, "minibatches": 1, "stagger": 1}
_CLONING_SIZES = {"environments": 2048, "rollout": 24}
_PPO_SIZES = {"environments": 2048, "rollout": 48}
_CLONING_UPDATES = 120
_PPO_UPDATES = 48
_RESUMED_UPDATES = 12
_SMALL_UPDATES = 8
_GENERATED_PLAYERS = "first", "second"
_POLL_SECONDS = 0.002


def find_games(job: Job, stage: str) -> tuple[Path, ...]:
    """Return `job.games`, or else a directory of generated tapes that belongs to `stage`."""
    if job.games:
        return job.games
    directory = job.get_path(stage, "games")
    if not directory.exists():
        directory.mkdir()
        for index in range(1 if job.small else 8):
            tape = msgspec.structs.replace(generate_tape(index, {}), players=_GENERATED_PLAYERS)
            (directory / f"{index}.json").write_bytes(msgspec.json.encode(tape))
    return (directory,)


def create_untrained_clone(job: Job, stage: str) -> Path:
    """Create a cloning run at step 0 for `stage` of `job`, and return its directory.

    As `--init`, it gives the same PPO program as the pipeline's trained clone.
    """
    directory = job.get_path(stage, "init")
    _run_in_process("train", [*_build_cloning_command(job, stage, 1), "--out", directory, "--minutes", 1e-9])
    return directory


def check_cloning_resumes(job: Job, lock: DeviceLock) -> Iterator[Result]:
    """Check that an interrupted and resumed cloning run equals an uninterrupted one, bit for bit."""
    yield _check_resuming("resume-bc", _build_cloning_command(job, "resume-bc", _RESUMED_UPDATES), job, lock)


def check_ppo_resumes(job: Job, lock: DeviceLock) -> Iterator[Result]:
    """Check that an interrupted and resumed PPO run equals an uninterrupted one, bit for bit."""
    command = _build_ppo_command(job, create_untrained_clone(job, "resume-ppo"), _RESUMED_UPDATES)
    yield _check_resuming("resume-ppo", command, job, lock)


def run_pipeline(job: Job, lock: DeviceLock) -> Iterator[Result]:
    """Train a clone, fine-tune it by self-play, and compare the two agents."""
    clone, tuned = job.get_path("pipeline", "clone"), job.get_path("pipeline", "tuned")
    for command, directory in (
        (_build_cloning_command(job, "pipeline", _CLONING_UPDATES), clone),
        (_build_ppo_command(job, clone, _PPO_UPDATES), tuned),
    ):
        start_time = time.monotonic()
        report = _run_in_process("train", [*command, "--out", directory])
        last_metrics = json.loads((directory / METRICS_FILE).read_bytes().splitlines()[-1])
        yield Result(
            "pipeline",
            f"train.py {command[0]}",
            report["step"],
            "steps",
            passed=report["finished"],
            summary=f"{time.monotonic() - start_time:.0f} s with compilation",
            details={"last_metrics": last_metrics},
        )
        lock.acquire_shared()

    game_count = 8 if job.small else 512
    opponents: list[Any] = ["--opponent", "script", "--games", game_count]
    if job.held_out:
        opponents = ["--ghosts", *job.held_out, "--player", job.player]
    elif job.small:
        opponents = ["--ghosts", *find_games(job, "pipeline"), "--player", _GENERATED_PLAYERS[0]]
    match_command = ["match", tuned, clone, "--games", game_count]
    with ThreadPoolExecutor(1) as pool:
        # On a GPU each command compiles its own program, so they run in parallel.
        pending_match = None if job.small else pool.submit(_run_in_subprocess, "eval", match_command)
        report = _run_in_process("eval", ["compare", tuned, clone, *opponents])
        wins, money = report["wins"], report["mean_money"]
        yield Result(
            "pipeline",
            f"PPO and clone against {'ghosts' if '--ghosts' in opponents else 'script'}",
            report["games"],
            "games",
            summary=f"wins {wins[0]} and {wins[1]}, money {money[0]:,.0f} and {money[1]:,.0f}, "
            f"p = {report['p_value']:.2g}",
            details=report | {"results": None},
        )
        report = pending_match.result() if pending_match else _run_in_process("eval", match_command)
    money = report["mean_money"]
    yield Result(
        "pipeline",
        "PPO against clone",
        game_count,
        "games",
        summary=f"{report['wins']} wins, {report['draws']} draws, {report['losses']} losses, "
        f"money {money[0]:,.0f} and {money[1]:,.0f}",
        details=report | {"results": None},
    )


def find_differing_arrays(first: dict[str, Any], second: dict[str, Any]) -> list[str]:
    """Return the names of the arrays that only one of `first` and `second` has, or that differ in any bit."""

    def read_bytes(array: Any) -> bytes:
        is_key = jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
        return np.asarray(jax.random.key_data(array) if is_key else array).tobytes()

    differing = {
        name for name in first.keys() & second.keys() if read_bytes(first[name]) != read_bytes(second[name])
    }
    return sorted(differing | (first.keys() ^ second.keys()))


def _check_resuming(stage: str, command: list[Any], job: Job, lock: DeviceLock) -> Result:
    uninterrupted, resumed = job.get_path(stage, "uninterrupted"), job.get_path(stage, "resumed")
    last_step = _run_in_process("train", [*command, "--out", uninterrupted])["step"]
    with _terminate_after_first_update(resumed):
        stop_step = _run_in_process("train", [*command, "--out", resumed])["step"]
    if not 0 < stop_step < last_step:
        raise RuntimeError(f"SIGTERM stopped the run at step {stop_step}, not between 0 and {last_step}")
    lock.acquire_shared()
    _run_in_subprocess("train", [*command, "--out", resumed])

    expected, actual = map(_load_checkpoint, (uninterrupted, resumed))
    differing = find_differing_arrays(expected, actual)
    return Result(
        stage,
        "bit for bit",
        last_step,
        "steps",
        passed=bool(expected) and not differing,
        summary=f"stopped at step {stop_step:,}; {len(differing)} of {len(expected)} arrays differ",
        details={"differing": differing},
    )


def _load_checkpoint(directory: Path) -> dict[str, Any]:
    checkpoint = runs.find_latest_checkpoint(directory)
    if checkpoint is None:
        raise FileNotFoundError(f"{directory} has no checkpoint")
    return ocp.load(checkpoint.resolve(), checkpointable_name="state")


@contextlib.contextmanager
def _terminate_after_first_update(directory: Path) -> Iterator[None]:
    """Send this process SIGTERM once the run in `directory` has logged a step."""
    metrics_path, cancelled = directory / METRICS_FILE, threading.Event()

    def watch_metrics() -> None:
        while not cancelled.wait(_POLL_SECONDS):
            if metrics_path.exists() and metrics_path.stat().st_size:
                os.kill(os.getpid(), signal.SIGTERM)
                return

    previous_handler = signal.signal(signal.SIGTERM, lambda *_: None)  # in case the run has ended by then
    thread = threading.Thread(target=watch_metrics)
    thread.start()
    try:
        yield
    finally:
        cancelled.set()
        thread.join()
        signal.signal(signal.SIGTERM, previous_handler)


def _build_cloning_command(job: Job, stage: str, update_count: int) -> list[Any]:
    command: list[Any] = ["bc", "kaggriculture", *_build_size_options(job, _CLONING_SIZES, update_count)]
    if job.small:
        command += ["--held-out", 0, "--preset", SMALL_NETWORK.preset]
        command += ["--width", SMALL_NETWORK.width, "--depth", SMALL_NETWORK.depth]
    if job.games or job.small:
        return [*command, "--games", *find_games(job, stage)]
    return [*command, "--teacher", "script"]


def _build_ppo_command(job: Job, init: Path, update_count: int) -> list[Any]:
    command = ["ppo", "kaggriculture", "--init", init, "--opponent", "self"]
    if job.small:  # the `ppo` stage's program
        command += ["--warm-up", 0]
    return [*command, *_build_size_options(job, _PPO_SIZES, update_count)]


def _build_size_options(job: Job, sizes: dict[str, int], update_count: int) -> list[Any]:
    if job.small:
        sizes, update_count = SMALL_SIZES, _SMALL_UPDATES
    options = sizes | {"steps": update_count * sizes["environments"] * sizes["rollout"], "judged-games": 0}
    return [argument for name, value in options.items() for argument in (f"--{name}", value)]


def _run_in_process(script: str, arguments: Sequence[Any]) -> dict[str, Any]:
    """Run `script` (train or eval) in this process, which reuses its traces, and return its JSON output."""
    sys.argv = [f"{script}.py", *map(str, arguments), "--json"]
    print(*sys.argv, flush=True)
    with contextlib.redirect_stdout(io.StringIO()) as output:
        try:
            import_module(f"verdax.{script}").main()
        except SystemExit as error:
            if error.code != 128 + signal.SIGTERM:
                raise
    return json.loads(output.getvalue())


def _run_in_subprocess(script: str, arguments: Sequence[Any]) -> dict[str, Any]:
    command = [sys.executable, "-m", f"verdax.{script}", *map(str, arguments), "--json"]
    print(*command, file=sys.stderr, flush=True)
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
