"""Parity, rates, resuming and a short training run on one GPU. It prints a table and writes results.json."""

import multiprocessing
import os
import signal
import sys
import time
import traceback
from contextlib import suppress
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Annotated

import msgspec
import tyro
from gpu_job import DeviceLock, Job, Result

from verdax.arena.cli.console import exit_on_error
from verdax.arena.reporting.tables import format_text_table
from verdax.envs.common.errors import VerdaxError

STAGES = ("parity", "engine", "hummingbird", "ppo", "cloning", "match", "resume-bc", "resume-ppo", "pipeline")
RESULTS_FILE = "results.json"
_POLL_SECONDS = 0.2


def main(
    out: Path,
    games: tuple[Path, ...] = (),
    held_out: tuple[Path, ...] = (),
    player: str | None = None,
    only: Annotated[
        tuple[str, ...],
        tyro.conf.arg(help=f"The stages to run: {', '.join(STAGES)}.", help_behavior_hint="(default: all)"),
    ] = STAGES,
    small: bool = False,
    timeout: float = 570.0,
) -> None:
    """Parity, rates, resuming and a short training run on one GPU.

    The exit status is 1 if a stage failed. A rate below its target is reported, but is not a failure.

    Args:
        out: A new or empty directory for results.json, each stage's log, and the runs.
        games: Recorded games to check, time and clone. By default, generated games and the `script` teacher.
        held_out: Other recorded games, whose ghosts evaluate the trained agents. By default, `script` does.
        player: The player whose seat the agents take in the held-out games.
        only: The stages to run.
        small: Tiny sizes and one process, to check the command on a CPU. The rates are then meaningless.
        timeout: Seconds after which unfinished stages are killed and reported as failed.
    """
    if unknown := set(only) - set(STAGES):
        raise VerdaxError(f"There is no stage {min(unknown)!r}; choose from {', '.join(STAGES)}")
    if bool(held_out) != (player is not None):
        raise VerdaxError("Give --held-out and --player together")
    if missing := [path for path in (*games, *held_out) if not path.exists()]:
        raise VerdaxError(f"{missing[0]} does not exist")
    if not only:
        raise VerdaxError("--only needs at least one stage")
    if not timeout > 0:
        raise VerdaxError(f"--timeout must be above 0, not {timeout:g}")
    if out.exists() and any(out.iterdir()):
        raise VerdaxError(f"--out must be a new or empty directory, but {out} holds files")
    out.mkdir(parents=True, exist_ok=True)

    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the stages share the GPU
    os.environ.setdefault("JAX_NUM_CPU_DEVICES", "1")  # equal in all processes, as exact resuming requires
    job = Job(out, games, held_out, player, small)
    results = run_stages(job, [stage for stage in STAGES if stage in only], timeout)
    print(f"\n{format_table(results)}\nWrote {out / RESULTS_FILE}")
    if not all(result.passed for result in results):
        sys.exit(1)


def run_stages(job: Job, stages: list[str], timeout: float) -> list[Result]:
    """Run `stages` of `job` for at most `timeout` seconds, and return their results in order.

    Each stage has its own process, so they compile in parallel. A small job has one, which reuses its traces.
    """
    context = multiprocessing.get_context("spawn")
    start_time = time.monotonic()
    groups = [stages] if job.small else [[stage] for stage in stages]
    running = {context.Process(target=_run_worker, args=(job, group)): group for group in groups}
    results: dict[str, list[Result]] = {stage: [] for stage in stages}
    finished: set[str] = set()

    def add_result(result: Result) -> None:
        results[result.stage].append(result)
        seconds = time.monotonic() - start_time
        print(f"[{seconds:3.0f} s] {'  '.join(filter(None, _format_row(result)))}", flush=True)
        report = {"seconds": seconds, "small": job.small, "results": list_results()}
        (job.output_directory / RESULTS_FILE).write_bytes(msgspec.json.format(msgspec.json.encode(report)))

    def list_results() -> list[Result]:
        return [result for stage in stages for result in results[stage]]

    for process in running:
        process.start()
    try:
        while running:
            time.sleep(_POLL_SECONDS)
            timed_out = time.monotonic() - start_time > timeout
            for process, group in list(running.items()):
                if timed_out:
                    _kill_worker(process)
                exit_code = process.exitcode  # read first, so that no result is written after the last read
                for stage in group:
                    for result in job.read_results(stage)[len(results[stage]) :]:
                        add_result(result)
                    if job.get_path(stage, "done").exists():
                        finished.add(stage)
                if exit_code is not None:
                    del running[process]
                    cause = f"timeout after {timeout:g} s" if timed_out else f"exit code {exit_code}"
                    for stage in group:
                        if stage not in finished:
                            add_result(Result(stage, "unfinished", passed=False, summary=cause))
    finally:
        for process in running:
            _kill_worker(process)
    return list_results()


def format_table(results: list[Result]) -> str:
    """Return `results` as a text table. The summaries, which can be long, follow unaligned."""
    header = ("Stage", "Value", "Target", "Compile", "Memory", "Status", "")
    rows = [header, *map(_format_row, results)]
    lines = format_text_table([row[:-1] for row in rows]).splitlines()
    return "\n".join(f"{line}  {row[-1]}".rstrip() for line, row in zip(lines, rows, strict=True))


def _format_row(result: Result) -> tuple[str, ...]:
    def format_number(number: float | None, template: str) -> str:
        return "" if number is None else template.format(number)

    template = "{:.1%}" if result.unit == "share" else "{:,.0f}"
    return (
        f"{result.stage}: {result.name}",
        format_number(result.value, template if result.unit == "share" else f"{template} {result.unit}"),
        format_number(result.target, template),
        format_number(result.compile_seconds, "{:.0f} s"),
        format_number(result.peak_gib, "{:.1f} GiB"),
        _get_status(result),
        result.summary,
    )


def _get_status(result: Result) -> str:
    if not result.passed:
        return "FAILED"
    if result.target is not None and result.value is not None and result.value < result.target:
        return "below target"
    return "ok"


def _run_worker(job: Job, stages: list[str]) -> None:
    os.setpgid(0, 0)  # for `_kill_worker`
    lock = DeviceLock(job.output_directory)
    for stage in stages:
        with job.get_path(stage, "log").open("a") as log:
            for stream in (sys.stdout, sys.stderr):
                stream.flush()
                os.dup2(log.fileno(), stream.fileno())
        lock.acquire_shared()
        try:
            import gpu_stages  # only workers start JAX

            for result in gpu_stages.run_stage(stage, job, lock):
                job.append_result(result)
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            message = f"{type(error).__name__}: {error}".splitlines()[0][:200]
            job.append_result(Result(stage, "error", passed=False, summary=f"{message}; see {stage}.log"))
        job.get_path(stage, "done").touch()


def _kill_worker(process: BaseProcess) -> None:
    """Kill `process` and the subprocesses in its process group."""
    if process.pid and process.is_alive():
        with suppress(ProcessLookupError):  # it has not created its process group yet
            os.killpg(process.pid, signal.SIGKILL)
        process.kill()
        process.join()


if __name__ == "__main__":
    with exit_on_error():
        tyro.cli(main)
