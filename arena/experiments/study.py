"""The hummingbird study: the paper's stages and ablations, and a comparison of level generators."""

import json
import statistics
import time
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np

from verdax.agents import runs
from verdax.agents.hummingbird.factory import prepare_ppo
from verdax.agents.hummingbird.roster import load_birds
from verdax.agents.training import Learner, LearnerState, train
from verdax.arena.common.process import defer_signals
from verdax.arena.common.progress import show_progress
from verdax.arena.curves import read_metrics
from verdax.arena.experiments.arms import ARMS, BASELINE_ARM, CURRICULUM_ARMS, StudySettings
from verdax.arena.hummingbird.curriculum_evaluation import (
    SeedValues,
    TrainingStage,
    evaluate_held_out,
    format_held_out_table,
    format_stage_table,
    read_training_stages,
)
from verdax.arena.hummingbird.flights import check_layout_seeds, generate_uniform_layouts, layouts
from verdax.arena.hummingbird.summary import METRICS, Summary
from verdax.arena.hummingbird.surveys import evaluate_birds
from verdax.arena.reporting.tables import format_text_table
from verdax.envs.common.errors import VerdaxError
from verdax.envs.common.files import (
    VersionedDocument,
    convert_known_keys,
    read_json,
    wrap_file_errors,
    write_atomically,
)
from verdax.envs.hummingbird.level import Level
from verdax.envs.hummingbird.settings import (
    DEFAULT_DENSITY,
    DEFAULT_RADIUS,
    DENSITIES,
    MAX_DENSITY,
    MIN_DENSITY,
    RADII,
)

RESULT_VERSION = 1
MAX_RESULT_BYTES = 2**24
EARLY_FRACTION = 1 / 8  # of the training steps, after which the early evaluation runs
WINDOW_COUNT = 24  # a run's metrics are averaged over this many windows to track (r, c)


class ArmResult(msgspec.Struct):
    """The evaluations of one arm. The fields are JSON keys."""

    steps: int
    early: Summary | None  # at r = 7, c = 0.5; None if the run resumed after the early evaluation was due
    headline: Summary  # at r = 7, c = 0.5
    uniform: Summary  # with uniform r and c
    sparse: Summary  # at r = 7 and the lowest c
    dense: Summary  # at r = 7 and the highest c
    # For each seed and window, the mean (r, c) of the training levels.
    parameter_history: list[list[tuple[float, float]]] = msgspec.field(name="course")
    minutes: float  # wall time of the call that finished the arm, including compilation and evaluation

    @property
    def swing(self) -> float:
        """The mean change of (r, c) between windows in the run's second half, relative to their ranges."""
        second_half = np.array(self.parameter_history)[:, WINDOW_COUNT // 2 :]
        normalized = second_half / np.ptp([RADII, DENSITIES], axis=1)
        return float(np.abs(np.diff(normalized, axis=1)).mean())


class CurriculumResult(msgspec.Struct):
    """The evaluation of one arm in the full design space. The fields are JSON keys."""

    steps: int
    held_out: SeedValues
    stages: list[TrainingStage]


_Result = TypeVar("_Result", ArmResult, CurriculumResult, Summary)


def run_study(study: StudySettings, output_directory: Path) -> dict[str, ArmResult | CurriculumResult]:
    """Train and evaluate each arm of `study`, or resume it. Returns the results by arm name.

    Each arm has a run directory in `output_directory`, which also holds its result files.
    """
    if not study.arms or not set(study.arms) <= set(ARMS):
        raise VerdaxError(f"`arms` is {list(study.arms)}; expected one or more of {', '.join(ARMS)}")
    check_layout_seeds(study.seed, study.layouts)
    results: dict[str, ArmResult | CurriculumResult] = {}
    for name in study.arms:
        run_arm = _run_curriculum_arm if name in CURRICULUM_ARMS else _run_paper_arm
        results[name] = run_arm(study, name, output_directory / name)
    return results


def format_study_table(results: dict[str, ArmResult | CurriculumResult]) -> str:
    """Format `results` as tables: those of the paper's arms, then those of the full design space."""
    paper_results = {name: result for name, result in results.items() if isinstance(result, ArmResult)}
    curricula = {name: result for name, result in results.items() if isinstance(result, CurriculumResult)}
    tables = [_format_paper_tables(paper_results)] if paper_results else []
    if curricula:
        held_out = {name: result.held_out for name, result in curricula.items()}
        tables.append(format_held_out_table(held_out, BASELINE_ARM))
    tables += [f"{name}\n{format_stage_table(arm.stages)}" for name, arm in curricula.items() if arm.stages]
    return "\n\n".join(tables)


def _format_paper_tables(results: dict[str, ArmResult]) -> str:
    """A table of outcomes and a table of behavior, with one row for each arm."""
    outcomes = [["Arm", "Success", "Flowers", "Collisions", "First sip", "Success, any (r, c)"]]
    behavior = [
        [
            "Arm",
            "Early success",
            "Hovering: early",
            "at the end",
            "Height: sparse",
            "dense",
            "Last (r, c)",
            "Swing",
        ]
    ]
    for name, result in results.items():
        outcomes.append(
            [
                name,
                _format_with_interval(result.headline, "success"),
                result.headline.format_mean("flowers"),
                _format_with_interval(result.headline, "collisions"),
                _format_with_interval(result.headline, "first"),
                _format_with_interval(result.uniform, "success"),
            ]
        )
        last_radius, last_density = np.mean(result.parameter_history, axis=0)[-1]
        behavior.append(
            [
                name,
                "-" if result.early is None else result.early.format_mean("success"),
                "-" if result.early is None else result.early.format_mean("hovering"),
                result.headline.format_mean("hovering"),
                result.sparse.format_mean("height"),
                result.dense.format_mean("height"),
                f"{last_radius:.1f}, {last_density:.2f}",
                f"{result.swing:.1%}",
            ]
        )
    return f"{format_text_table(outcomes)}\n\n{format_text_table(behavior)}"


def _format_with_interval(summary: Summary, metric_name: str) -> str:
    mean, interval = summary.format_mean(metric_name), summary.format_interval(metric_name)
    return f"{mean} ({interval})" if interval else mean


def _run_curriculum_arm(study: StudySettings, arm_name: str, run_directory: Path) -> CurriculumResult:
    settings = study.make_run_settings(arm_name)
    result_path = run_directory / f"curriculum-{study.layouts}.json"
    with runs.open_run(run_directory, settings, can_extend=False) as run:
        if result_path.exists():
            return _read_result(result_path, CurriculumResult)
        _train_until(study.steps, *prepare_ppo(settings), run, arm_name)
        result = CurriculumResult(
            steps=run.saved_step or 0,
            held_out=evaluate_held_out(load_birds(str(run_directory)), study.layouts, study.seed),
            stages=read_training_stages(run_directory, study.seeds),
        )
        _write_result(result_path, result)
    return result


def _run_paper_arm(study: StudySettings, arm_name: str, run_directory: Path) -> ArmResult:
    start_time = time.monotonic()
    settings = study.make_run_settings(arm_name)
    all_seeds = range(study.seed, study.seed + study.layouts)
    quarter_seeds = all_seeds[: max(study.layouts // 4, 1)]
    early_path = run_directory / f"early-{study.layouts}.json"
    result_path = run_directory / f"result-{study.layouts}.json"

    def evaluate_checkpoint(levels: Level) -> Summary:
        return evaluate_birds(load_birds(str(run_directory)), levels)

    with runs.open_run(run_directory, settings, can_extend=False) as run:
        if result_path.exists():
            return _read_result(result_path, ArmResult)
        learner, initial_state = prepare_ppo(settings)
        early_step = EARLY_FRACTION * study.steps
        if (run.saved_step or 0) < early_step + learner.steps_per_update:
            _train_until(early_step, learner, initial_state, run, arm_name)
            early = evaluate_checkpoint(layouts(quarter_seeds, DEFAULT_RADIUS, DEFAULT_DENSITY))
            _write_result(early_path, early)
        _train_until(study.steps, learner, initial_state, run, arm_name)
        result = ArmResult(
            steps=run.saved_step or 0,
            early=_read_result(early_path, Summary) if early_path.exists() else None,
            headline=evaluate_checkpoint(layouts(all_seeds, DEFAULT_RADIUS, DEFAULT_DENSITY)),
            uniform=evaluate_checkpoint(generate_uniform_layouts(quarter_seeds)),
            sparse=evaluate_checkpoint(layouts(quarter_seeds, DEFAULT_RADIUS, MIN_DENSITY)),
            dense=evaluate_checkpoint(layouts(quarter_seeds, DEFAULT_RADIUS, MAX_DENSITY)),
            parameter_history=_read_parameter_history(run_directory, study.seeds),
            minutes=(time.monotonic() - start_time) / 60,
        )
        _write_result(result_path, result)
    return result


def _train_until(
    last_step: float, learner: Learner[Any], initial_state: LearnerState, run: runs.Run, arm_name: str
) -> None:
    """Train `run` until `last_step`. A signal saves it and raises `KeyboardInterrupt`."""
    current_step = run.saved_step or 0
    with defer_signals() as signals, show_progress(arm_name, learner.settings.steps, "step") as progress:

        def report_step(step: int, _metrics: dict[str, float]) -> None:
            nonlocal current_step
            current_step = step
            progress.update(step)

        train(
            learner,
            initial_state,
            run,
            stop=lambda: bool(signals) or current_step >= last_step,
            report=report_step,
            experiment={},
        )
    if signals:
        raise KeyboardInterrupt


def _read_parameter_history(run_directory: Path, seed_count: int) -> list[list[tuple[float, float]]]:
    """For each seed and window, the mean (r, c). A window in which no episode ended is interpolated."""
    records = read_metrics(run_directory)

    def compute_window_means(metric_name: str) -> list[float]:
        values_by_window: dict[int, list[float]] = {}
        for index, record in enumerate(records):
            if metric_name in record:
                window = index * WINDOW_COUNT // len(records)
                values_by_window.setdefault(window, []).append(record[metric_name])
        if not values_by_window:
            return [0.0] * WINDOW_COUNT
        means = [statistics.mean(values) for values in values_by_window.values()]
        return np.interp(range(WINDOW_COUNT), list(values_by_window), means).tolist()

    history = []
    for seed_index in range(seed_count):
        suffix = f"/{seed_index}" if seed_count > 1 else ""
        radii, densities = compute_window_means(f"radius{suffix}"), compute_window_means(f"density{suffix}")
        history.append(list(zip(radii, densities, strict=True)))
    return history


def _write_result(path: Path, result: ArmResult | CurriculumResult | Summary) -> None:
    with write_atomically(path, overwrite=True) as file:
        file.write(msgspec.json.encode({"version": RESULT_VERSION} | msgspec.to_builtins(result)))


def _read_result(path: Path, result_type: type[_Result]) -> _Result:
    with wrap_file_errors(path, "result of the study"):
        document = read_json(path, MAX_RESULT_BYTES)
        msgspec.convert(document, VersionedDocument).check_version(RESULT_VERSION)
        json.dumps(document, allow_nan=False)  # raises for NaN and infinity
        del document["version"]
        result: _Result = convert_known_keys(document, result_type)
        for value in (result, *msgspec.structs.astuple(result)):
            if isinstance(value, Summary) and (names := value.intervals.keys() ^ METRICS.keys()):
                raise ValueError(f"`intervals` has unknown or missing keys: {', '.join(sorted(names))}")
        return result
