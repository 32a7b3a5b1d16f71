"""The settings of `train.py tune`. This module does not import JAX, so that `--help` is fast."""

from dataclasses import dataclass, field
from typing import Annotated, ClassVar

from msgspec import Meta
from tyro.conf import Suppress

from verdax.agents.settings.common import ConfigurationKeys, Inputs, UnitInterval

ORIGINAL = "original"  # the name of the opponent that is the submission with its own values


@dataclass(frozen=True)
class SubmissionTuning:
    """CMA-ES on a submission's constants. A run directory resumes only with its stored settings."""

    environment: ClassVar[str] = "submission"
    learner: ClassVar[str] = "cma"

    opponent: Inputs = ()
    """Agents or submissions to play against. By default `original`, the untuned submission, unless there are
    ghosts."""
    ghosts: Inputs = ()
    """Recorded games to play in: files, directories, archives or datasets. The test gets a third of them."""
    player: str | None = None
    """The recorded player whose seat is taken. By default, the first seat of every game."""
    generations: Annotated[int, Meta(ge=1, le=100_000)] = 10
    """Number of generations. A larger value extends an existing run."""
    population: Annotated[int, Meta(ge=4, le=1024)] = 8
    """Candidates in each generation."""
    games: Annotated[int, Meta(ge=1, le=4096)] = 8
    """Games for each candidate against each opponent, and as many against ghosts."""
    test_games: Annotated[int, Meta(ge=0, le=65_536)] = 64
    """Games of the final test, for each version against each opponent. 0 skips the test."""
    spread: Annotated[float, Meta(gt=0, le=1)] = 0.3
    """Initial standard deviation of the candidates, as a fraction of each constant's range."""
    rivalry: UnitInterval = 1.0
    """The fraction of the opponent's money that is subtracted from a candidate's own."""
    time_bank: Annotated[float, Meta(ge=0, le=1e6)] = 60.0
    """Seconds that a Python agent may use in a game beyond 1 per turn. Less detects a hang sooner."""
    seed: Annotated[int, Meta(ge=0, lt=2**32)] = 0
    """Seed of the candidates and their games."""
    configuration: ConfigurationKeys = field(default_factory=dict, hash=False)  # of the fresh games
    # The lower and upper bound of each constant, by name.
    parameters: Annotated[dict[str, tuple[float, float]], Suppress] = field(default_factory=dict, hash=False)
    source_checksum: Annotated[str, Suppress] = ""  # of the original `main.py`
