"""The specs of one bird's observation and action."""

import numpy as np

from verdax.envs.hummingbird.bird import ACTION_SIZE
from verdax.envs.hummingbird.observation import OBSERVATION_LAYOUTS
from verdax.envs.specs import ArraySpec, concatenate_specs

# Other blocks lie in ±1. Top speed is 1.7 m/s, and the island's diagonal is 1.25 ray lengths.
_BLOCK_BOUNDS = {"rays": (0, 1), "parameters": (0, 1), "velocity": (-2, 2), "distance": (0, 2)}


def create_observation_spec(layout: str) -> ArraySpec:
    """Return the spec of an observation in `layout`. Rounding can exceed a bound by 1e-6."""
    return concatenate_specs(
        *(
            ArraySpec.create((size,), np.float32, *_BLOCK_BOUNDS.get(name, (-1, 1)))
            for name, size in OBSERVATION_LAYOUTS[layout].items()
        )
    )


def create_action_spec() -> ArraySpec:
    """Return the spec of an action."""
    return ArraySpec.create((ACTION_SIZE,), np.float32, -1, 1)
