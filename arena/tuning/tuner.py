"""Tuning named constants of a Kaggle submission with CMA-ES, and testing the result on other seeds."""

import hashlib
import logging
import math
import os
import tempfile
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from jaxtyping import Float, Int

from verdax.agents.common.user_classes import ClassSources
from verdax.agents.runs import find_latest_checkpoint, open_run
from verdax.agents.storage.run_settings import SETTINGS_FILE, check_settings
from verdax.arena.common.process import compute_deadline, defer_signals
from verdax.arena.common.progress import print_status, show_progress
from verdax.arena.compare import Comparison
from verdax.arena.experiments.resuming import inherit_settings
from verdax.arena.experiments.search import Losses, Population, Search, check_search_configuration
from verdax.arena.fixtures import check_game_source
from verdax.arena.games import MatchResults, play
from verdax.arena.match import average_by_seed
from verdax.arena.reporting.statistics import SIGNIFICANCE_LEVEL, compute_paired_difference
from verdax.arena.submissions import Submission, load_submission
from verdax.arena.tuning import directory
from verdax.arena.tuning.constants import TunableSource
from verdax.arena.tuning.directory import MAIN_FILE, RESULT_FILE
from verdax.arena.tuning.matches import (
    MatchPlanner,
    PlannedMatch,
    compute_scores,
    count_games,
    list_failure_causes,
)
from verdax.arena.tuning.report import TuningResult
from verdax.arena.tuning.settings import ORIGINAL, SubmissionTuning
from verdax.arena.tuning.space import Bounds, SearchSpace
from verdax.envs.common.errors import VerdaxError
from verdax.envs.common.files import write_atomically, write_json
from verdax.envs.common.formatting import format_count
from verdax.envs.common.validation import check_options, validate_settings

RESULT_VERSION = 1

_logger = logging.getLogger(__name__)


def tune_submission(
    submission: str | os.PathLike[str],
    parameters: Bounds,
    output_directory: str | os.PathLike[str],
    minutes: float = math.inf,
    policy: ClassSources = None,
    **options: Any,
) -> TuningResult:
    """Tune constants of `submission`, write a tuned copy, and test it. This is `train.py tune`.

    Ctrl-C and SIGTERM end it after the current match, and the same call resumes it.

    Args:
        submission: A Python file, a directory with a `main.py`, or an archive. It is never edited.
        parameters: The inclusive lower and upper bound of each module-level constant, by name.
        output_directory: A new or empty directory, or a run to resume. It then is an agent.
        minutes: The limit on this call's wall time.
        policy: The user's classes that the run directories of opponents need. It is not stored.
        options: Fields of `SubmissionTuning`. A resumed run has its stored value for each omitted one.
    """
    deadline = compute_deadline(minutes)
    check_options(options, SubmissionTuning)
    for name in "opponent", "ghosts":
        if isinstance(options.get(name), str | os.PathLike):
            options[name] = (options[name],)
    settings = validate_settings(SubmissionTuning(parameters=dict(parameters), **options))
    with defer_signals() as signals:
        return run_tuning(
            Path(submission),
            Path(output_directory),
            settings,
            options.keys(),
            deadline,
            lambda: bool(signals),
            policy,
        )


def run_tuning(
    submission_path: Path,
    output_directory: Path,
    settings: SubmissionTuning,
    given_options: Collection[str],
    deadline: float,
    stop: Callable[[], bool],
    policy: ClassSources = None,
) -> TuningResult:
    """Tune until the last generation, the monotonic `deadline`, or `stop()`, which precedes each match.

    A resumed run takes only `given_options`, and any `parameters`, from `settings`.
    """
    original = load_submission(submission_path)
    run_directory = directory.find_run_directory(output_directory, original)
    settings = _complete_settings(settings, given_options, run_directory, original)
    source = TunableSource(original.main.read_bytes(), settings.parameters, str(submission_path))
    space = SearchSpace(settings.parameters, source.values)

    is_new = find_latest_checkpoint(run_directory) is None
    if is_new:
        sibling_directory, siblings = original.main.parent, directory.list_original_files(original)
    else:
        directory.check_tuned_copy(output_directory, original, source)
        sibling_directory, siblings = output_directory, directory.list_sibling_files(output_directory)

    def load_version(values: Mapping[str, float], parent: Path) -> Submission:
        """Load a temporary copy with `values`, so that the files that it writes reach no user's directory."""
        copy_directory = Path(tempfile.mkdtemp(dir=parent))
        directory.copy_files(sibling_directory, siblings, copy_directory)
        (copy_directory / MAIN_FILE).write_bytes(source.render_file(values))
        version = load_submission(copy_directory, settings.time_bank)
        version.path = submission_path
        return version

    with tempfile.TemporaryDirectory(prefix="verdax-tune-") as temporary_name:
        baseline = load_version(source.values, Path(temporary_name))
        planner = MatchPlanner(settings, baseline, policy)
        tuner = _Tuner(settings, source, space, baseline, planner, stop)
        tuner.check_original()
        with open_run(run_directory, settings) as run:
            if run.saved_step is None:
                directory.copy_files(sibling_directory, siblings, output_directory)
            initial_mean = space.encode_values(source.values)
            search = Search(
                run, settings, initial_mean, settings.population, planner.ghost_fixtures, is_bounded=True
            )
            tuner.run_search(search, output_directory / MAIN_FILE, run_directory / RESULT_FILE, deadline)

            values, is_last = tuner.get_values(search), search.generation >= settings.generations
            result = TuningResult(str(output_directory), search.generation, False, values, source.values)
            if search.generation and settings.test_games:
                # Unlike a candidate, it is loaded from files, exactly as the output directory will be.
                tuner.run_test(result, load_version(values, Path(temporary_name)), deadline)
            result.finished = is_last and bool(result.verdict or not settings.test_games)
            if result.verdict:
                document = {"version": RESULT_VERSION} | msgspec.to_builtins(result)
                write_json(run_directory / RESULT_FILE, document)
    return result


def _complete_settings(
    settings: SubmissionTuning, given_options: Collection[str], run_directory: Path, original: Submission
) -> SubmissionTuning:
    """Return the validated `settings`, with a resumed run's stored values and the original's checksum."""
    checksum = hashlib.sha256(original.main.read_bytes()).hexdigest()
    given_fields = {*given_options, *(["parameters"] if settings.parameters else [])}
    settings = inherit_settings(settings, run_directory, given_fields) or settings
    if not settings.parameters:
        raise VerdaxError("There are no constants to tune; give --parameter NAME=LOW:HIGH")
    check_game_source(bool(settings.ghosts), player=settings.player)
    check_search_configuration(settings.configuration)
    if not (run_directory / SETTINGS_FILE).exists():
        return replace(settings, source_checksum=checksum)
    if settings.source_checksum != checksum:
        raise VerdaxError(
            f"{original.path} has changed since the run in {run_directory} started, or is another agent; "
            "restore it or choose another directory"
        )
    check_settings(run_directory, settings)
    return settings


class _Tuner:
    """Plays the games of the search and of the test. `original` has the values of `source`."""

    def __init__(
        self,
        settings: SubmissionTuning,
        source: TunableSource,
        space: SearchSpace,
        original: Submission,
        planner: MatchPlanner,
        stop: Callable[[], bool],
    ) -> None:
        self._settings, self._source, self._space = settings, source, space
        self._original, self._planner, self._stop = original, planner, stop
        self._played_count, self._played_seconds = 0, 0.0  # of this call's candidates
        self._has_reported_failure = False

    def get_values(self, search: Search) -> dict[str, float]:
        """Return the values at the mean of `search`, or the original ones before its first generation."""
        tuned_values = self._space.decode_point(search.mean) if search.generation else {}
        return self._source.values | tuned_values

    def check_original(self) -> None:
        """Raise if the original fails in every game. This also finds the isolation that candidates need."""
        print_status(f"Playing {self._original.path} with its own values; compiling first")
        matches = self._planner.plan_generation(0)
        all_results = [play(self._original, match.opponent, match.fixtures) for match in matches]
        causes = list_failure_causes(all_results)
        if len(causes) == count_games(matches):
            raise VerdaxError(f"{self._original.path} fails in every game with its own values: {causes[0]}")

    def run_search(self, search: Search, main_path: Path, result_path: Path, deadline: float) -> None:
        """Run generations, and write the mean to `main_path` after each. Time is reserved for the test."""
        settings, available_seconds = self._settings, deadline - time.monotonic()
        test_game_count = 2 * count_games(self._planner.plan_test(0))

        def is_interrupted() -> bool:
            test_seconds = test_game_count * self._played_seconds / max(self._played_count, 1)
            reserved_seconds = 1.2 * test_seconds if test_seconds < available_seconds / 2 else 0
            return self._stop() or time.monotonic() + reserved_seconds >= deadline

        def describe_mean(mean: Float[np.ndarray, " parameter"]) -> dict[str, float]:
            return {f"value/{name}": value for name, value in self._space.decode_point(mean).items()}

        total_count = settings.generations * settings.population
        with show_progress("Tuning", total_count, "candidate", deadline) as progress:

            def report_candidate(index: int) -> None:
                detail = f"generation {search.generation + 1}, {_format_values(self.get_values(search))}"
                progress.update(search.generation * settings.population + index + 1, detail)

            while True:
                with write_atomically(main_path, overwrite=True) as file:
                    file.write(self._source.render_file(self.get_values(search)))
                if search.generation >= settings.generations:
                    return
                population, matches = (
                    search.sample_population(),
                    self._planner.plan_generation(search.generation),
                )
                all_results = self._play_population(population, matches, is_interrupted, report_candidate)
                if all_results is None:
                    return
                scores, failure_counts, metrics = _summarize_generation(all_results, settings.rivalry)
                ranks = rank_candidates(population, search.mean, scores, failure_counts)
                result_path.unlink(missing_ok=True)  # it describes the values that are now replaced
                search.finish_generation(population, ranks, metrics, describe_mean)

    def run_test(self, result: TuningResult, tuned: Submission, deadline: float) -> None:
        """Fill the test's fields of `result`, unless `deadline` or a stop comes before the last match."""
        matches = self._planner.plan_test(result.step)
        tuned_results: list[MatchResults] = []
        original_results: list[MatchResults] = []
        finished_count = 0
        with show_progress("Testing", 2 * count_games(matches)) as progress:

            def report_games(played_count: int, _game_count: int) -> None:
                progress.update(finished_count + played_count)

            for match in matches:
                for version, all_results in (tuned, tuned_results), (self._original, original_results):
                    if self._stop() or time.monotonic() >= deadline:
                        return
                    all_results.append(
                        play(version, match.opponent, match.fixtures, on_progress=report_games)
                    )
                    finished_count += len(match.fixtures)

        def compute_seed_scores(all_results: list[MatchResults]) -> Float[np.ndarray, " seed"]:
            rivalry = self._settings.rivalry
            return np.concatenate([average_by_seed(one, compute_scores(one, rivalry)) for one in all_results])

        gains = compute_seed_scores(tuned_results) - compute_seed_scores(original_results)
        result.gain, result.pairs = compute_paired_difference(gains), len(gains)
        result.failures = len(list_failure_causes(tuned_results)), len(list_failure_causes(original_results))
        has_more_failures = result.failures[0] > result.failures[1]
        if result.gain.p_value >= SIGNIFICANCE_LEVEL or (result.gain.mean > 0 and has_more_failures):
            result.verdict = "unclear"
        else:
            result.verdict = "better" if result.gain.mean > 0 else "worse"
        result.comparisons = tuple(
            Comparison.of(candidate, baseline, ("tuned", ORIGINAL, match.name))
            for candidate, baseline, match in zip(tuned_results, original_results, matches, strict=True)
        )

    def _play_population(
        self,
        population: Population,
        matches: list[PlannedMatch],
        is_interrupted: Callable[[], bool],
        report_candidate: Callable[[int], None],
    ) -> list[list[MatchResults]] | None:
        """Return the results of each candidate in each of `matches`, or None if it is interrupted."""
        results_by_values: dict[str, list[MatchResults]] = {}  # candidates often round to the same integers
        all_results = []
        for index, point in enumerate(population):
            values = self._space.decode_point(point)
            if (key := _format_values(values)) not in results_by_values:
                if is_interrupted():
                    return None
                results_by_values[key] = self._play_candidate(values, matches)
            all_results.append(results_by_values[key])
            report_candidate(index)
        return all_results

    def _play_candidate(self, values: dict[str, float], matches: list[PlannedMatch]) -> list[MatchResults]:
        start_time = time.monotonic()
        # It shares the original's copy of the files. Its failures change only its own isolation.
        source, events = self._source.render_source(values), self._original.events.copy()
        candidate = replace(self._original, source=source, events=events)
        all_results = [play(candidate, match.opponent, match.fixtures) for match in matches]
        self._played_count += count_games(matches)
        self._played_seconds += time.monotonic() - start_time
        if (causes := list_failure_causes(all_results)) and not self._has_reported_failure:
            self._has_reported_failure = True
            _logger.warning(
                "warning: the candidate %s failed in %s: %s. Candidates that fail rank last",
                _format_values(values),
                format_count(len(causes), "game"),
                causes[0],
            )
        return all_results


def rank_candidates(
    population: Population,
    mean: Float[np.ndarray, " parameter"],
    scores: Float[np.ndarray, " candidate"],
    failure_counts: Int[np.ndarray, " candidate"],
) -> Losses:
    """Return each candidate's rank from 0: by fewer `failure_counts`, and then by higher `scores`.

    A threshold often has no effect over much of its range, so ties are common. Among the best candidates, the
    farthest from `mean` is first, which widens a search that sees no difference. Among the others it is the
    nearest to the best, so that one improved candidate attracts the search.
    """
    best_index = np.lexsort((-scores, failure_counts))[0]
    is_best = (scores == scores[best_index]) & (failure_counts == failure_counts[best_index])
    tie_breakers = np.where(
        is_best,
        -np.linalg.norm(population - mean, axis=1),
        np.linalg.norm(population - population[is_best].mean(axis=0), axis=1),
    )
    return np.lexsort((tie_breakers, -scores, failure_counts)).argsort().astype(float)


def _summarize_generation(
    all_results: list[list[MatchResults]], rivalry: float
) -> tuple[Float[np.ndarray, " candidate"], Int[np.ndarray, " candidate"], dict[str, float]]:
    """Return each candidate's mean score and number of failed games, and the generation's metrics."""
    scores = np.array(
        [np.mean([compute_scores(results, rivalry).mean() for results in row]) for row in all_results]
    )
    failure_counts = np.array([len(list_failure_causes(row)) for row in all_results])
    money, opponent_money = np.concatenate([results.money for row in all_results for results in row]).T
    metrics = {
        "money": float(money.mean()),
        "margin": float((money - opponent_money).mean()),
        "best_score": float(scores.max()),
        "failed_candidates": int(np.count_nonzero(failure_counts)),
    }
    return scores, failure_counts, metrics


def _format_values(values: Mapping[str, float]) -> str:
    return " ".join(f"{name}={value}" for name, value in values.items())
