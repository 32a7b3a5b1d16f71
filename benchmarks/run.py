"""Parity, then every benchmark, on the device that JAX finds."""

import multiprocessing
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Annotated, NamedTuple

import calibration
import farm
import gpu_costs
import hummingbird
import interfaces
import jax
import label_fidelity
import learners
import planner
import startup
import transformer
import tyro
from workload import Workload, check_workload_parity, write_expected_file

from verdax.arena.cli.console import exit_on_error
from verdax.arena.machine import divide_cpu, has_nvidia_gpu, log_device
from verdax.envs.common.errors import VerdaxError


class Section(NamedTuple):
    """A benchmark that `--only` can select."""

    benchmark: Callable[[Workload], Iterator[str]]  # yields the output rows
    single_core: bool = False  # whether it is pinned to one core, on a machine with no GPU


SECTIONS = {
    "parity": Section(check_workload_parity),
    "replay": Section(interfaces.benchmark_replay, single_core=True),
    "replay-all-cores": Section(interfaces.benchmark_replay),
    "replay-scale": Section(farm.benchmark_scaling, single_core=True),
    "kinds-of-play": Section(farm.benchmark_play_styles, single_core=True),
    "stepping": Section(farm.benchmark_step, single_core=True),
    "large-batches": Section(farm.benchmark_large_batches, single_core=True),
    "observing": Section(farm.benchmark_observations, single_core=True),
    "gpu-costs": Section(gpu_costs.report_costs),
    "interfaces": Section(interfaces.benchmark_matches, single_core=True),
    "import": Section(interfaces.benchmark_import, single_core=True),
    "submissions": Section(interfaces.benchmark_submissions, single_core=True),
    "training": Section(learners.benchmark_training),
    "training-one-core": Section(learners.benchmark_basic_training, single_core=True),
    "start-up": Section(startup.benchmark_startup),
    "ceiling": Section(label_fidelity.benchmark_label_fidelity),
    "transformer": Section(transformer.benchmark_transformer),
    "full-preset": Section(learners.benchmark_full_preset),
    "hummingbird": Section(hummingbird.benchmark_hummingbird, single_core=True),
    "calibration": Section(calibration.benchmark_calibration),
    "planner": Section(planner.benchmark_planner, single_core=True),
}


def main(
    paths: tyro.conf.Positional[tuple[Path, ...]] = (),
    only: Annotated[
        tuple[str, ...],
        tyro.conf.arg(
            help=f"The sections to run: {', '.join(SECTIONS)}.", help_behavior_hint="(default: all)"
        ),
    ] = tuple(SECTIONS),
    record: Path | None = None,
    expected: Path | None = None,
) -> None:
    """Parity, then every benchmark, on the device that JAX finds.

    Args:
        paths: Recorded games to check and to time. Without any, generated games are timed.
        record: Only write the games and the official engine's results to this file.
        expected: Take games and results from such a file, where the official engine is not installed.
    """
    if unknown := set(only) - set(SECTIONS):
        raise VerdaxError(f"There is no section {min(unknown)!r}; choose from {', '.join(SECTIONS)}")
    workload = Workload(paths, expected)
    if record:
        write_expected_file(workload, record)
        return
    for name in only:
        # A new process for each section gives cold compile times and a separate peak memory.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
            executor.submit(_run_section, name, workload).result()


def _run_section(name: str, workload: Workload) -> None:
    section = SECTIONS[name]
    if section.single_core and not has_nvidia_gpu() and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    print(f"\n## {name}", flush=True)
    if name == "training":
        divide_cpu()
    log_device()
    for row in section.benchmark(workload):
        print(row, flush=True)
    print(f"Peak host memory: {farm.get_peak_memory():.2f} GiB", flush=True)
    if peak_bytes := (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use"):
        print(f"Peak device memory: {peak_bytes / 2**30:.2f} GiB", flush=True)


if __name__ == "__main__":
    with exit_on_error():
        tyro.cli(main)
