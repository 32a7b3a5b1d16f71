"""Building the hummingbird's training runs from their settings."""

from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from verdax.agents.common.user_classes import (
    ClassSource,
    create_missing_class_error,
    find_class,
    import_class,
)
from verdax.agents.hummingbird.factory import prepare_cloning, prepare_ppo
from verdax.agents.hummingbird.generator_checks import check_generator
from verdax.agents.hummingbird.generators import LevelGenerator
from verdax.agents.hummingbird.network import has_extended_features
from verdax.agents.hummingbird.roster import SHIPPED_NAME, VERSION_1_NAME, load_trained_weights
from verdax.agents.settings.hummingbird import HummingbirdCloning, HummingbirdSettings
from verdax.agents.storage.experiments import checksum_arrays
from verdax.agents.storage.run_settings import read_run_version, read_settings
from verdax.arena.experiments.evaluators import create_bird_judge
from verdax.arena.experiments.training_setup import TrainingSetup
from verdax.envs.hummingbird.observation import get_observation_size

SettingsT = TypeVar("SettingsT", HummingbirdSettings, HummingbirdCloning)


def build_ppo_setup(
    settings: HummingbirdSettings, resumed_directory: Path | None, generator: ClassSource | None = None
) -> TrainingSetup:
    """Build the run of `train.py ppo hummingbird`. `resumed_directory` is None for a new run.

    `generator` is the user's own subclass of `LevelGenerator`. A name in `settings` is never imported,
    because it may come from a run directory.
    """
    generator_class = None
    if generator is not None:
        user_class = import_class(generator, LevelGenerator, "--generator")
        name, generator_class = user_class.name, user_class.value
        if resumed_directory is not None:
            stored_name = read_settings(resumed_directory, HummingbirdSettings).island.generator
            name = stored_name if find_class(stored_name, [user_class]) else name
        settings = replace(settings, island=replace(settings.island, generator=name))
        check_generator(user_class, settings.island)
    elif ":" in settings.island.generator:
        run = resumed_directory or "The run"
        raise create_missing_class_error(run, settings.island.generator, "--generator")

    settings = _inherit_features(settings, resumed_directory)
    learner, initial_state = prepare_ppo(settings, resumed_directory is not None, generator_class)
    return TrainingSetup(settings, learner, initial_state, judge=None)


def build_cloning_setup(settings: HummingbirdCloning, resumed_directory: Path | None) -> TrainingSetup:
    """Build the run of `train.py bc hummingbird`. `resumed_directory` is None for a new run."""
    settings = _inherit_features(settings, resumed_directory)
    teacher = settings.teacher
    if teacher == SHIPPED_NAME and resumed_directory is not None and read_run_version(resumed_directory) == 1:
        teacher = VERSION_1_NAME  # the weights that the name had when the run began
    learner, initial_state = prepare_cloning(
        replace(settings, teacher=teacher), resumed_directory is not None
    )
    return TrainingSetup(settings, learner, initial_state, create_bird_judge(settings))


def checksum_teacher(teacher: str) -> str:
    """Return the checksum of the weights of the first bird in the run directory `teacher`."""
    return checksum_arrays(load_trained_weights(teacher).birds[0])


def _inherit_features(settings: SettingsT, resumed_directory: Path | None) -> SettingsT:
    """Turn `extended_features` on if it is unset and `init` has them. A resumed run stores the outcome."""
    if settings.extended_features is not None or not settings.init:
        return settings
    if resumed_directory is not None:
        stored = read_settings(resumed_directory, type(settings))
        return replace(settings, extended_features=stored.extended_features)
    initial = load_trained_weights(settings.init)
    is_extended = has_extended_features(initial.birds[0], get_observation_size(initial.senses.layout))
    return replace(settings, extended_features=is_extended or None)
