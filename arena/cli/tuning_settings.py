"""The settings of tuning. This module does not import JAX, so that `--help` is fast."""

from dataclasses import dataclass, field
from typing import Annotated, ClassVar

from msgspec import Meta

from verdax.agents.settings.common import ConfigurationKeys, Inputs, OptionalInput, UnitInterval


@dataclass(frozen=True)
class TuningSettings:
    """CMA-ES on the script's parameters. A run directory resumes only with its stored settings."""

    environment: ClassVar[str] = "script"
    learner: ClassVar[str] = "cma"

    ghosts: Inputs = ()
    """Recorded games, to play in as well as against itself: files, directories, archives or datasets."""
    player: str | None = None
    """The recorded player whose seat is taken. By default, the first seat of every game."""
    init: OptionalInput = None
    """A file of parameters or a run directory to start from, rather than the shipped parameters."""
    generations: Annotated[int, Meta(ge=1, le=100_000)] = 300
    """Number of generations, of 32 candidates each. A larger value extends an existing run."""
    games: Annotated[int, Meta(ge=1, le=4096)] = 16
    """Games for each candidate against the search's mean, and as many against ghosts."""
    spread: Annotated[float, Meta(gt=0, le=10)] = 0.5
    """Initial standard deviation of the candidates, where 1 is a barely significant change in a parameter."""
    rivalry: UnitInterval = 0.8
    """The fraction of the opponent's money that is subtracted from a candidate's own."""
    seed: Annotated[int, Meta(ge=0, lt=2**32)] = 0
    """Seed of the candidates and their games."""
    configuration: ConfigurationKeys = field(default_factory=dict, hash=False)  # of the fresh games
