"""The commands of `train.py`. They import JAX only when they run, so that `--help` is fast.

`ppo` and `bc` run `LearnCommand.train_learner`, which calls `arena.courses.train_until`.
"""

import itertools
import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Protocol, TypeVar

import tyro

from verdax.agents.common.user_classes import ClassSources
from verdax.agents.settings.common import FieldTag, RunSettings, find_tagged_fields
from verdax.agents.settings.farm import FINE_TUNING, FarmCloning, FarmRunSettings, FarmSettings
from verdax.agents.settings.flock import FlockSettings
from verdax.agents.settings.hummingbird import HummingbirdCloning, HummingbirdSettings
from verdax.arena.cli.configuration import parse_configuration
from verdax.arena.cli.console import print_result
from verdax.arena.cli.tuning_settings import TuningSettings
from verdax.arena.common.process import compute_deadline, defer_signals
from verdax.arena.experiments.arms import StudySettings
from verdax.arena.machine import start_jax
from verdax.arena.tuning.settings import SubmissionTuning
from verdax.envs.common.formatting import format_count
from verdax.envs.common.validation import validate_settings

# The settings of every `RunCommand`.
DEFAULT_SETTINGS = (
    FarmSettings(),
    FarmCloning(),
    HummingbirdSettings(),
    HummingbirdCloning(),
    FlockSettings(),
    TuningSettings(),
    SubmissionTuning(),
)

SettingsT = TypeVar("SettingsT", RunSettings, TuningSettings, SubmissionTuning)
FarmSettingsT = TypeVar("FarmSettingsT", bound=TuningSettings | SubmissionTuning | FarmRunSettings)


class Command(Protocol):
    """A parsed command line."""

    def run(self) -> None:
        """Execute the command and print its result."""


@dataclass(frozen=True)
class RunCommand:
    """The options of a command that starts or resumes a run directory."""

    out: Path
    """The run directory. A run in it resumes, with its stored value for each option that is not given."""
    minutes: float = math.inf
    """Save and exit after this much wall time. It is not a stored setting."""
    json: bool = False
    """Print one JSON object."""
    # The settings fields that the command line sets. None means all of them.
    given_options: tyro.conf.Suppress[frozenset[str] | None] = None

    def report_status(self, step: int, budget: int, signals: Sequence[int]) -> None:
        """Print that `step` of `budget` steps are saved, and exit with the status of any of `signals`."""
        is_finished = step >= budget
        advice = "" if is_finished else "; the same command resumes it"
        result = {"run": str(self.out), "step": step, "finished": is_finished}
        print_result(result, f"Saved {self.out} at step {step:,}{advice}", self.json)
        _exit_if_signaled(signals)


@dataclass(frozen=True)
class LearnCommand(RunCommand):
    """A command that trains a policy network."""

    def train_learner(self, settings: RunSettings, **user_classes: ClassSources) -> None:
        """Start JAX, complete `settings` from the stored run or for the device, and train."""
        deadline = compute_deadline(self.minutes)
        settings = validate_settings(_strip_trailing_slashes(settings))
        start_jax(several_hosts=True, training=True)

        from verdax.arena.courses import complete_settings, train_until
        from verdax.arena.experiments.host_inputs import list_run_inputs, require_same_inputs

        settings = complete_settings(settings, self.out, self.given_options)
        require_same_inputs(list_run_inputs(settings))
        step, budget, signals = train_until(deadline, settings, self.out, **user_classes)
        self.report_status(step, budget, signals)


@dataclass(frozen=True)
class FarmCommand(RunCommand):
    """A command whose run starts farm games."""

    configuration: str = "{}"
    """Official configuration keys of the games, as a JSON object."""

    def add_configuration(self, settings: FarmSettingsT) -> FarmSettingsT:
        """Return `settings` with the keys of `--configuration`."""
        return replace(settings, configuration=parse_configuration(self.configuration))


@dataclass(frozen=True)
class FarmLearnCommand(LearnCommand, FarmCommand):
    """A command that trains the farm's network, or the user's own."""

    policy: str | None = None
    """Your own Trunk or Policy, as module:Class or path/to/file.py:Class. Give it again to resume."""
    opponent_policy: tuple[str, ...] = ()
    """Any other classes that the run directories of opponents or of the teacher need."""

    def train_farm_learner(self, settings: FarmRunSettings) -> None:
        """Train with `settings`, the configuration and the classes that the options name."""
        settings = self.add_configuration(settings)
        self.train_learner(settings, policy=self.policy, opponent_policy=self.opponent_policy)


@dataclass(frozen=True)
class FarmPPOCommand(FarmLearnCommand):
    """Train a farmer with PPO. With --init, the defaults are those for fine-tuning."""

    settings: tyro.conf.OmitArgPrefixes[FarmSettings] = FarmSettings()

    def run(self) -> None:
        """Train with the parsed settings."""
        self.train_farm_learner(self.settings)


@dataclass(frozen=True)
class FineTuneCommand(FarmPPOCommand):
    """`FarmPPOCommand` with the defaults that --init selects."""

    settings: tyro.conf.OmitArgPrefixes[FarmSettings] = FINE_TUNING


@dataclass(frozen=True)
class BirdPPOCommand(LearnCommand):
    """Train a bird with PPO, together with the island that generates its levels."""

    settings: tyro.conf.OmitArgPrefixes[HummingbirdSettings] = HummingbirdSettings()

    def run(self) -> None:
        """Train with the parsed settings."""
        # Only a class that this command names is imported, never one that the run directory stores.
        generator = self.settings.island.generator
        self.train_learner(self.settings, generator=generator if ":" in generator else None)


@dataclass(frozen=True)
class FarmCloningCommand(FarmLearnCommand):
    """Clone a farmer, from recorded games or from a live teacher."""

    settings: tyro.conf.OmitArgPrefixes[FarmCloning] = FarmCloning()

    def run(self) -> None:
        """Train with the parsed settings."""
        self.train_farm_learner(self.settings)


@dataclass(frozen=True)
class BirdCloningCommand(LearnCommand):
    """Clone a bird. The hummingbird has no recorded games, so the teacher is live."""

    settings: tyro.conf.OmitArgPrefixes[HummingbirdCloning] = HummingbirdCloning()

    def run(self) -> None:
        """Train with the parsed settings."""
        self.train_learner(self.settings)


@dataclass(frozen=True)
class ScriptCommand(FarmCommand):
    """Tune the scripted farmer with CMA-ES, against itself and ghosts. The run directory is then an agent."""

    settings: tyro.conf.OmitArgPrefixes[TuningSettings] = field(default_factory=TuningSettings)

    def run(self) -> None:
        """Tune until the last generation, the deadline or a signal."""
        deadline = compute_deadline(self.minutes)
        settings = validate_settings(_strip_trailing_slashes(self.add_configuration(self.settings)))

        from verdax.arena.experiments.resuming import inherit_settings
        from verdax.arena.experiments.tuning import tune_script

        start_jax()
        settings = inherit_settings(settings, self.out, self.given_options or ()) or settings
        with defer_signals() as signals:
            generation_count = tune_script(settings, self.out, stop=lambda: bool(signals), deadline=deadline)
        self.report_status(generation_count, settings.generations, signals)


@dataclass(frozen=True, kw_only=True)
class TuneCommand(FarmCommand):
    """Tune constants of a Kaggle submission with CMA-ES. The run directory is then the tuned agent."""

    submission: tyro.conf.Positional[Path]
    """A Python file, a directory with a main.py, or an archive. It is never edited."""
    parameter: Annotated[
        list[list[str]], tyro.conf.UseAppendAction, tyro.conf.arg(metavar="NAME=LOW:HIGH [...]")
    ] = field(default_factory=list)
    """Module-level number constants of main.py, each with its inclusive range."""
    policy: tuple[str, ...] = ()
    """Your own classes that the run directories of opponents need. Give them again to resume."""
    settings: tyro.conf.OmitArgPrefixes[SubmissionTuning] = field(default_factory=SubmissionTuning)

    def run(self) -> None:
        """Tune until the last generation, the deadline or a signal, and print the test's result."""
        deadline = compute_deadline(self.minutes)

        from verdax.arena.tuning.space import parse_bounds

        bounds = parse_bounds(itertools.chain(*self.parameter))
        settings = replace(self.add_configuration(self.settings), parameters=bounds)
        settings = validate_settings(_strip_trailing_slashes(settings))
        start_jax()

        from verdax.arena.tuning.tuner import run_tuning

        with defer_signals() as signals:
            result = run_tuning(
                self.submission,
                self.out,
                settings,
                self.given_options or (),
                deadline,
                lambda: bool(signals),
                self.policy,
            )
        print_result(result, result.format_text(), self.json)
        _exit_if_signaled(signals)


@dataclass(frozen=True)
class TemplateCommand:
    """Extract a build plan from recorded games. The agent `script:FILE` plays it."""

    paths: tyro.conf.Positional[tuple[Path, ...]]
    """Replays, tapes, datasets, or directories or zip archives of them."""
    out: Path
    """The JSON file to write."""
    player: str | None = None
    """The player whose farms to follow. By default, the winner of each game."""
    overwrite: bool = False
    """Replace the file if it exists."""
    json: bool = False
    """Print one JSON object."""

    def run(self) -> None:
        """Extract the plan and write it as a file of script parameters."""
        from verdax.agents.kaggriculture.script.files import save_parameters
        from verdax.agents.kaggriculture.script.template import extract_plan, get_template_heuristics
        from verdax.arena.fixtures import recorded_fixtures
        from verdax.envs.common.files import check_writable
        from verdax.envs.kaggriculture.replays.loading import load_games

        check_writable(self.out, self.overwrite)
        start_jax()
        fixtures = recorded_fixtures(load_games(self.paths), self.player)
        games = [fixture.recording for fixture in fixtures if fixture.recording]
        seats = None if self.player is None else [fixture.seat for fixture in fixtures]
        save_parameters(self.out, extract_plan(games, seats), get_template_heuristics(), self.overwrite)
        result = {"file": str(self.out), "games": len(games)}
        print_result(result, f"Wrote the plan of {format_count(len(games), 'game')} to {self.out}", self.json)


@dataclass(frozen=True)
class StudyCommand:
    """Train and evaluate every arm of the hummingbird study. The same command resumes it."""

    out: Path
    """The directory for the arms' runs and results."""
    settings: tyro.conf.OmitArgPrefixes[StudySettings]
    json: bool = False
    """Print one JSON object."""

    def run(self) -> None:
        """Run the study and print the table of its arms."""
        settings = validate_settings(self.settings)
        start_jax(training=True)

        from verdax.arena.experiments.study import format_study_table, run_study

        arms = run_study(settings, self.out)
        print_result(arms, format_study_table(arms), self.json)


def _exit_if_signaled(signals: Sequence[int]) -> None:
    if signals:
        sys.exit(128 + signals[0])


def _strip_trailing_slashes(settings: SettingsT) -> SettingsT:
    """Normalise the input paths in `settings`, so that `run/` and `run` are the same stored setting."""

    def strip_slashes(path: str) -> str:
        return path.rstrip("/") or path

    changes: dict[str, Any] = {}
    for name in find_tagged_fields(type(settings), FieldTag.INPUT):
        value = getattr(settings, name)
        if isinstance(value, str):
            changes[name] = strip_slashes(value)
        elif value is not None:
            changes[name] = tuple(map(strip_slashes, value))
    return replace(settings, **changes)
