"""The components of a training run."""

from typing import Any, NamedTuple

from verdax.agents.common.selection import Judge
from verdax.agents.settings.common import RunSettings
from verdax.agents.training import Learner, LearnerState


class TrainingSetup(NamedTuple):
    """What `agents.training.train` needs to start or resume a run."""

    settings: RunSettings  # to be stored, including the fields that `init` and the recorded games determine
    learner: Learner[Any]
    initial_state: LearnerState
    judge: Judge | None  # None if the latest weights always play
