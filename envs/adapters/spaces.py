"""Gymnasium spaces from specs. PettingZoo uses the same spaces."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from verdax.envs.specs import ArraySpec


def create_observation_space(spec: ArraySpec | Mapping[str, Any]) -> spaces.Space:
    """Return a new `Box` for `spec`, or a `Dict` of them."""
    if isinstance(spec, Mapping):
        return spaces.Dict({name: create_observation_space(child) for name, child in spec.items()})
    maximum = spec.maximum + (spec.maximum == spec.minimum)  # Gymnasium warns of equal bounds
    return spaces.Box(spec.minimum, maximum, spec.shape, spec.dtype.type)


def create_action_space(spec: ArraySpec) -> spaces.Space:
    """Return a new `MultiDiscrete` for an integer `spec`, and a `Box` for any other."""
    if np.issubdtype(spec.dtype, np.integer):
        return spaces.MultiDiscrete(spec.maximum - spec.minimum + 1, start=spec.minimum)
    return create_observation_space(spec)
