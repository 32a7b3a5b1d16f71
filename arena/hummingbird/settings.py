"""Settings for evaluation and level design. This module does not import JAX, so that `--help` is fast."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta

from verdax.envs.hummingbird.settings import (
    DEFAULT_DENSITY,
    DEFAULT_RADIUS,
    FIRST_TRAINING_SEED,
    Density,
    Radius,
)

MAX_LAYOUTS = 100_000  # a level takes 5.5 kB of memory
MAX_STARTS = 4096

LayoutCount = Annotated[int, Meta(ge=1, le=MAX_LAYOUTS)]
LayoutSeed = Annotated[int, Meta(ge=0, lt=FIRST_TRAINING_SEED)]


@dataclass(frozen=True)
class EvaluationSettings:
    """The levels to evaluate on, and the reports to produce."""

    layouts: LayoutCount = 1000
    """The number of unseen layouts."""
    seed: LayoutSeed = 0
    """The first layout's seed; the others are consecutive."""
    radius: Radius = DEFAULT_RADIUS
    """r, from 3 to 11: the flowers stand within this many meters of the center."""
    density: Density = DEFAULT_DENSITY
    """c, from 0.1 to 1: a layout has about 4rc flowers."""
    starts: Annotated[int, Meta(ge=0, le=MAX_STARTS)] = 0
    """Also play-test each level from this many resampled starts."""
    grid: bool = False
    """Also evaluate a 5 x 5 grid of r and c."""
    grid_layouts: LayoutCount = 100
    """The number of layouts in each cell of the grid."""
    worst_tenth: bool = False
    """Also find the worst tenth of layouts with uniform r and c, and evaluate it from resampled starts."""
    worst_of: Annotated[int, Meta(ge=10, le=MAX_LAYOUTS)] = 10_000
    """The number of layouts to search for the worst tenth."""
    shown: Annotated[int, Meta(ge=0)] = 0
    """The index of the level in the picture and the animation."""
    suite: Literal["blocked", "tilted"] | None = None
    """Evaluate on this hard held-out suite of 512 fixed levels, or on its first `layouts` levels."""


@dataclass(frozen=True)
class EvaluationFiles:
    """Input and output files. Pictures need the `plots` extra."""

    levels: Path | None = None
    """Evaluate on this level file instead of unseen layouts."""
    heat_map: Path | None = None
    """Evaluate the grid, and write its heat map as .png, .svg or .pdf."""
    picture: Path | None = None
    """Write a picture of one flight as .png, .svg or .pdf."""
    animation: Path | None = None
    """Write an animation of that flight as .gif."""


@dataclass(frozen=True)
class DesignSettings:
    """The levels to search for."""

    success: Annotated[float, Meta(ge=0, le=1)]
    """The target success rate: the fraction of starts from which the bird should clear each level."""
    count: Annotated[int, Meta(ge=1, le=1000)] = 10
    """The number of levels."""
    tolerance: Annotated[float, Meta(ge=0, le=1)] = 0.1
    """The maximum distance of a level's success rate from the target when it is selected."""
    starts: Annotated[int, Meta(ge=1, le=MAX_STARTS)] = 64
    """Each level is selected on this many resampled starts, and then evaluated on as many others."""
    tries: LayoutCount = 500
    """The maximum number of candidate layouts for each requested level."""
    seed: LayoutSeed = 0
    """The first candidate's seed; the others are consecutive."""
    space: Literal["full", "paper"] = "full"
    """Where the candidates come from. `full` is the design space, and a level must also meet the target with
    twice the time limit. `paper` varies only r and c, so its levels are hard mostly for lack of time."""
