"""Building a flock's training run from its settings."""

from pathlib import Path

from verdax.agents.flock.factory import prepare_flock_ppo
from verdax.agents.settings.flock import FlockSettings
from verdax.arena.experiments.training_setup import TrainingSetup


def build_ppo_setup(settings: FlockSettings, resumed_directory: Path | None) -> TrainingSetup:
    """Build the run of `train.py ppo flock`. `resumed_directory` is None for a new run."""
    learner, initial_state = prepare_flock_ppo(settings, resumed_directory is not None)
    return TrainingSetup(settings, learner, initial_state, judge=None)
