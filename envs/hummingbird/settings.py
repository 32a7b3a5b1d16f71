"""The environment's options and their ranges. This module does not import JAX, so that `--help` is fast."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from msgspec import Meta

MIN_RADIUS, MAX_RADIUS = 3.0, 11.0
MIN_DENSITY, MAX_DENSITY = 0.1, 1.0
RADII = (MIN_RADIUS, MAX_RADIUS)
DENSITIES = (MIN_DENSITY, MAX_DENSITY)
DEFAULT_RADIUS = 7.0
DEFAULT_DENSITY = 0.5
DEFAULT_TILT = 37.0  # degrees; the middle of a default level's range
MIN_PILLAR_RADIUS = 0.25  # meters
# The minimum and maximum of each field of `Design`, in the order of the fields.
DESIGN_RANGES = {
    "radius": RADII,
    "density": DENSITIES,
    "evenness": (0.0, 1.0),
    "tilt": (0.0, 180.0),
    "blocking": (0.0, 1.0),
    "pillar_radius": (MIN_PILLAR_RADIUS, 1.5),
}
MAX_DECISIONS = 1000
# `reset` samples only level seeds from this one up, so every smaller seed is unseen in training.
FIRST_TRAINING_SEED = 2**31

Radius = Annotated[float, Meta(ge=MIN_RADIUS, le=MAX_RADIUS)]
Density = Annotated[float, Meta(ge=MIN_DENSITY, le=MAX_DENSITY)]
Evenness = Annotated[float, Meta(ge=0, le=1)]
Tilt = Annotated[float, Meta(ge=0, le=DESIGN_RANGES["tilt"][1])]
Blocking = Annotated[float, Meta(ge=0, le=1)]
PillarRadius = Annotated[float, Meta(ge=MIN_PILLAR_RADIUS, le=DESIGN_RANGES["pillar_radius"][1])]


# The switches of the blocks are traced under `jit`, so an ablation does not recompile. `occlusion` is static,
# so that its ray costs nothing when it is off.
@dataclass(frozen=True)
class Senses:
    """The layout of the bird's observation, and its switches. A block that is switched off is zero."""

    layout: Literal["obs53", "obs24", "course46"] = field(default="obs53", metadata={"static": True})
    """The paper's 53 or 24 values, or the 46 of Unity's course."""
    rays: bool = True
    """Observe the nine ray sensors."""
    normal: bool = True
    """Observe the normal of the ground beneath the bird."""
    orientation: bool = True
    """Observe the orientation quaternion."""
    parameters: bool = True
    """Observe the level's radius r and density c."""
    occlusion: bool = field(default=False, metadata={"static": True})
    """Observe the target only while no obstacle or terrain lies between it and the bird."""


@dataclass(frozen=True)
class HummingbirdOptions:
    """The keyword arguments of `make("hummingbird")`."""

    radius: Radius = DEFAULT_RADIUS  # r: the flowers stand within this many meters of the center
    density: Density = DEFAULT_DENSITY  # c: a level has about 4rc flowers
    senses: Senses = Senses()
    near_flower_starts: Annotated[float, Meta(ge=0, le=1)] = 0.0  # the probability of starting at a flower
    max_decisions: Annotated[int, Meta(ge=1, lt=2**31)] = MAX_DECISIONS  # the episode is truncated here
