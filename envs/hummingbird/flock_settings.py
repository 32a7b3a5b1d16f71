"""The options of a flock. This module does not import JAX, so that `--help` is fast."""

from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta

MAX_BIRDS = 4

BirdCount = Annotated[int, Meta(ge=2, le=MAX_BIRDS)]
FlockMode = Literal["cooperate", "compete"]


@dataclass(frozen=True)
class FlockOptions:
    """The keyword arguments of `make("hummingbird")` for several birds."""

    birds: Annotated[int, Meta(ge=1, le=MAX_BIRDS)] = 1
    mode: FlockMode = "cooperate"  # whether the birds share their rewards and their score
