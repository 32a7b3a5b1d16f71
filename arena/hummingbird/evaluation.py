"""A complete evaluation, as `eval.py hummingbird` runs it: the report and the pictures."""

from pathlib import Path
from typing import Any

import msgspec

from verdax.agents.hummingbird.roster import Birds
from verdax.arena.hummingbird.flights import check_layout_seeds, layouts, record, rows
from verdax.arena.hummingbird.level_design import PlayTestedLevel, format_levels_table, run_play_tests
from verdax.arena.hummingbird.pictures import animate_flight, check_picture_paths, flight_picture, heat_map
from verdax.arena.hummingbird.settings import EvaluationFiles, EvaluationSettings
from verdax.arena.hummingbird.suites import SUITE_SIZE, generate_suite
from verdax.arena.hummingbird.summary import Summary
from verdax.arena.hummingbird.surveys import (
    ProgressCallback,
    WorstTenthReport,
    evaluate_birds,
    evaluate_worst_tenth,
    format_grid_table,
    ignore_progress,
    survey_grid,
)
from verdax.arena.pages import BaseReport, Page
from verdax.envs.common.errors import VerdaxError
from verdax.envs.common.formatting import format_count
from verdax.envs.common.validation import validate_settings
from verdax.envs.hummingbird.level import Level
from verdax.envs.hummingbird.level_file import load_levels


class EvaluationReport(BaseReport):
    """The summary over the evaluated levels, and the optional sections. Their fields are JSON keys."""

    summary: Summary
    levels: list[PlayTestedLevel] | None = None
    grid: list[Summary] | None = None
    worst_tenth: WorstTenthReport | None = None

    def to_json(self) -> dict[str, Any]:
        """Return the keys of `summary`, and one key for each optional section that is present."""
        sections = {"levels": self.levels, "grid": self.grid, "worst_tenth": self.worst_tenth}
        present = {key: section for key, section in sections.items() if section is not None}
        return msgspec.structs.asdict(self.summary) | present

    def page(self) -> Page:
        """Return the table of each section that is present."""
        tables = [self.summary.format_text()]
        if self.levels:
            tables.append(format_levels_table(self.levels))
        if self.grid:
            tables.append(format_grid_table(self.grid))
        if self.worst_tenth:
            tables.append(self.worst_tenth.format_text())
        return Page.from_text("\n\n".join(tables))


def run_evaluation(
    birds: Birds,
    settings: EvaluationSettings,
    files: EvaluationFiles,
    progress: ProgressCallback = ignore_progress,
) -> EvaluationReport:
    """Evaluate `birds` as `settings` specifies, and write the pictures in `files`.

    All arguments are validated before the first episode runs.
    """
    settings = validate_settings(settings)
    seed = settings.seed
    needs_grid = settings.grid or files.heat_map is not None
    grid_layout_count = settings.grid_layouts if needs_grid else 0
    worst_tenth_layout_count = settings.worst_of if settings.worst_tenth else 0
    check_layout_seeds(seed, max(grid_layout_count, worst_tenth_layout_count))
    check_picture_paths([files.heat_map, files.picture], files.animation)
    levels = prepare_levels(settings, files.levels)
    if settings.shown >= (level_count := len(levels.seed)):
        raise VerdaxError(
            f"`shown` is {settings.shown}, but the level indices are from 0 to {level_count - 1}"
        )

    progress(f"Evaluating {format_count(level_count, 'layout')}")
    report = EvaluationReport(evaluate_birds(birds, levels, seed))
    if files.picture or files.animation:
        trajectory = record(birds.agents[0], birds.senses, rows(levels, settings.shown), seed)
        if files.picture:
            flight_picture(trajectory).save(files.picture)
        if files.animation:
            animate_flight(trajectory, files.animation)
    if settings.starts:
        report.levels = run_play_tests(birds, levels, settings.starts)
    if needs_grid:
        report.grid = survey_grid(birds, settings.grid_layouts, seed, progress)
        if files.heat_map:
            heat_map(report.grid).save(files.heat_map)
    if settings.worst_tenth:
        progress(f"Searching for the worst tenth of {format_count(settings.worst_of, 'layout')}")
        report.worst_tenth = evaluate_worst_tenth(birds, settings.worst_of, seed)
    return report


def prepare_levels(settings: EvaluationSettings, path: Path | None) -> Level:
    """Load the level file `path`, or else generate `settings.suite` or the layouts of consecutive seeds."""
    if path is not None:
        _check_defaults(settings, ("layouts", "radius", "density", "suite"), f"the level file {path}")
        return load_levels(path)
    if settings.suite is not None:
        _check_defaults(settings, ("radius", "density"), f"the suite {settings.suite}")
        if settings.layouts > SUITE_SIZE and settings.layouts != EvaluationSettings.layouts:
            raise VerdaxError(f"`layouts` is {settings.layouts}, but a suite has {SUITE_SIZE} levels")
        return rows(generate_suite(settings.suite), slice(settings.layouts))
    check_layout_seeds(settings.seed, settings.layouts)
    seeds = range(settings.seed, settings.seed + settings.layouts)
    return layouts(seeds, settings.radius, settings.density)


def _check_defaults(settings: EvaluationSettings, names: tuple[str, ...], source: str) -> None:
    for name in names:
        if (value := getattr(settings, name)) != getattr(EvaluationSettings, name):
            text = value if isinstance(value, str) else f"{value:g}"
            raise VerdaxError(f"`{name}` is {text}, but it cannot be set for {source}")
