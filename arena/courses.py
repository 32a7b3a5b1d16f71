"""Training runs of the built-in learners, from their settings to a run directory.

`train_until` builds the learner through `SETUP_BUILDERS`, and passes it to the loop `agents.training.train`.
"""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import jax

from verdax.agents.common.user_classes import ClassSources
from verdax.agents.kaggriculture.roster import FARM_AGENT_NAMES
from verdax.agents.kaggriculture.training.league import MAX_WARM_UP_FRACTION
from verdax.agents.runs import find_latest_checkpoint, open_run
from verdax.agents.settings.common import RunSettings
from verdax.agents.settings.farm import (
    DEFAULT_DISCOUNTS,
    FINE_TUNING,
    FarmCloning,
    FarmRunSettings,
    FarmSettings,
)
from verdax.agents.settings.flock import FlockSettings
from verdax.agents.settings.hummingbird import HummingbirdCloning, HummingbirdSettings
from verdax.agents.storage.experiments import PORTABLE_SCOPE, ExperimentDescription
from verdax.agents.storage.run_settings import SETTINGS_FILE, check_budget, read_settings
from verdax.agents.training import train
from verdax.arena.common.process import compute_deadline, defer_signals
from verdax.arena.common.progress import print_status, show_progress
from verdax.arena.experiments import bird_setup, farm_setup, flock_setup
from verdax.arena.experiments.progress import ProgressLogger
from verdax.arena.experiments.resuming import find_changed_fields, inherit_settings, restore_old_defaults
from verdax.arena.experiments.training_setup import TrainingSetup
from verdax.arena.sizing import widened
from verdax.envs.common.errors import VerdaxError
from verdax.envs.common.validation import check_options, validate_settings

# A builder takes settings of its type, the directory of the run to resume or None, and the user's classes.
SETUP_BUILDERS: dict[type[RunSettings], Callable[..., TrainingSetup]] = {
    FarmSettings: farm_setup.build_ppo_setup,
    FarmCloning: farm_setup.build_cloning_setup,
    HummingbirdSettings: bird_setup.build_ppo_setup,
    HummingbirdCloning: bird_setup.build_cloning_setup,
    FlockSettings: flock_setup.build_ppo_setup,
}


class TrainingStatus(NamedTuple):
    """The progress of a run when training returned."""

    step: int  # of the last checkpoint
    budget: int  # steps in the whole run
    signals: Sequence[int]  # the numbers of those that stopped the run


def learn(
    settings: RunSettings, folder: Path | str, minutes: float = math.inf, **user_classes: ClassSources
) -> TrainingStatus:
    """Train with `settings` in the run directory `folder`, or resume there, for at most `minutes`.

    This is `train.py` for Python callers. Ctrl-C and SIGTERM save the run first. The directory is then an
    agent. To fine-tune a farmer as the command does, give `dataclasses.replace(FINE_TUNING, init=...)`.

    `user_classes` are the options that name your own classes: on the farm `policy` and `opponent_policy`,
    and for the hummingbird's PPO `generator`. Each takes the class itself or its name, and must be given
    again to resume.
    """
    deadline = compute_deadline(minutes)
    run_directory = Path(folder)
    settings = complete_settings(validate_settings(settings), run_directory)
    return train_until(deadline, settings, run_directory, **user_classes)


def train_until(
    deadline: float, settings: RunSettings, run_directory: Path, **user_classes: ClassSources
) -> TrainingStatus:
    """Train in `run_directory` until the last step of `settings`, a signal, or the monotonic `deadline`."""
    check_budget(run_directory, settings)  # before the setup, which loads games and compiles
    setup = build_training_setup(settings, run_directory, **user_classes)
    _warn_of_slow_preset(setup.settings)
    total_steps = setup.learner.settings.steps
    with (
        open_run(run_directory, setup.settings) as run,
        defer_signals() as signals,
        show_progress("Training", total_steps, "step", deadline) as progress,
    ):
        progress_logger = ProgressLogger(progress)
        print_status(f"Training {run_directory} from step {run.saved_step or 0:,}; compiling first")
        train(
            setup.learner,
            setup.initial_state,
            run,
            judge=setup.judge,
            deadline=deadline,
            stop=lambda: bool(signals),
            report=progress_logger,
            experiment=describe_teacher(setup.settings, **user_classes),
            keep_every=setup.settings.keep_every,
        )
    progress_logger.log_accuracy_table()
    return TrainingStatus(run.saved_step or 0, total_steps, signals)


def build_training_setup(
    settings: RunSettings, run_directory: Path, **user_classes: ClassSources
) -> TrainingSetup:
    """Build the learner, its initial state and its judge, with the builder for the type of `settings`.

    A checkpoint holds all weights, so a run that resumes in `run_directory` does not read `init` again.
    """
    resumed_directory = None if find_latest_checkpoint(run_directory) is None else run_directory
    for settings_type in type(settings).__mro__:
        if settings_type in SETUP_BUILDERS:
            check_options(user_classes, SETUP_BUILDERS[settings_type])
            return SETUP_BUILDERS[settings_type](settings, resumed_directory, **user_classes)
    expected = ", ".join(settings_type.__name__ for settings_type in SETUP_BUILDERS)
    raise VerdaxError(f"settings has the type {type(settings).__name__}; expected one of {expected}")


def complete_settings(
    settings: RunSettings, run_directory: Path, given_options: Collection[str] | None = None
) -> RunSettings:
    """Return `settings` with the values that depend on a stored run, on other fields or on the device.

    The fields not in `given_options` come from the run in `run_directory`, or else are sized for the device.
    If `given_options` is None, as from Python, every field counts as given, and no size changes.
    """
    if given_options is None:
        is_fine_tuning = isinstance(settings, FarmSettings) and settings.init
        changed_fields = find_changed_fields(settings, FINE_TUNING if is_fine_tuning else type(settings)())
        old_settings = restore_old_defaults(settings, run_directory)
        return old_settings or _limit_warm_up(settings, changed_fields, run_directory)
    if resumed_settings := inherit_settings(settings, run_directory, given_options):
        return resumed_settings
    if isinstance(settings, FarmSettings) and "discount" not in given_options:
        settings = replace(settings, ppo=replace(settings.ppo, discount=DEFAULT_DISCOUNTS[settings.reward]))
    return _limit_warm_up(widened(settings, given_options), given_options, run_directory)


def describe_teacher(settings: RunSettings, **user_classes: Any) -> ExperimentDescription:
    """Return the checksum of a teacher that is a file or a run, since `settings` holds only its path."""
    if not isinstance(settings, FarmCloning | HummingbirdCloning):
        return {}
    teacher = settings.teacher
    if teacher is None or teacher in FARM_AGENT_NAMES:
        return {}
    setup_module = farm_setup if isinstance(settings, FarmCloning) else bird_setup
    checksum = setup_module.checksum_teacher(teacher, **user_classes)
    return {} if checksum is None else {PORTABLE_SCOPE: {f"the checksum of the teacher {teacher}": checksum}}


def _limit_warm_up(settings: RunSettings, given_options: Collection[str], run_directory: Path) -> RunSettings:
    """Limit a default `warm_up` to `MAX_WARM_UP_FRACTION` of the steps that the run was started with."""
    if not isinstance(settings, FarmSettings) or "warm_up" in given_options:
        return settings
    warm_up = min(settings.ppo.warm_up, int(settings.ppo.steps * MAX_WARM_UP_FRACTION))
    if (run_directory / SETTINGS_FILE).exists():
        warm_up = min(warm_up, read_settings(run_directory, type(settings)).ppo.warm_up)
    return replace(settings, ppo=replace(settings.ppo, warm_up=warm_up))


def _warn_of_slow_preset(settings: RunSettings) -> None:
    has_full_preset = isinstance(settings, FarmRunSettings) and settings.network.preset == "full"
    if has_full_preset and jax.default_backend() == "cpu":
        print_status("--preset full trains only a few steps per second on a CPU; lower --environments")
