"""The script's search space: offsets to its parameters as one vector, in units of tuning steps.

Stored tuning runs resume by this vector, so the order of its entries must not change.
"""

from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from verdax.agents.kaggriculture.script.parameters import (
    HEURISTIC_SPECS,
    MAX_STEPS,
    NEVER,
    PLAN_DAYS,
    BuildPlan,
    Heuristics,
    ScriptParameters,
)
from verdax.envs.kaggriculture.catalog import QUADRANTS

# The plan's daily values are offset at these days, and interpolated linearly between them.
_KNOT_DAYS = 0, 2, 4, 6, 9, 12, 18, 28
_INTERPOLATION_WEIGHTS = np.stack(
    [np.interp(range(PLAN_DAYS), _KNOT_DAYS, one_hot) for one_hot in np.eye(len(_KNOT_DAYS))], axis=1
)

_PLAN_STEPS: Any = [
    np.full(len(QUADRANTS) - 1, 0.6),  # land
    np.full(len(_KNOT_DAYS), 0.6),  # hands
    np.outer(np.interp(_KNOT_DAYS, (4, 12), (1, 2)), [2, 1.5, 1.5, 2, 1.5, 0.7, 0.6, 0.6]),  # stock
]
_HEURISTIC_STEPS: Any = [np.full(len(spec.entry_names) or (), spec.step) for spec in HEURISTIC_SPECS.values()]
_LEAF_STEPS, _TREE_STRUCTURE = jax.tree.flatten(
    ScriptParameters(BuildPlan(*_PLAN_STEPS), Heuristics(*_HEURISTIC_STEPS))
)
_LEAF_ENDS = np.cumsum([step.size for step in _LEAF_STEPS])
KNOBS = int(_LEAF_ENDS[-1])  # the length of the search vector


def turned(start: ScriptParameters, knobs: Float[np.ndarray, " knob"]) -> ScriptParameters:
    """Offset `start` by the search vector `knobs`, and clip the result to the limits of a parameter file."""
    segments = zip(np.split(knobs, _LEAF_ENDS[:-1]), _LEAF_STEPS, strict=True)
    leaves = [segment.reshape(step.shape) * step for segment, step in segments]
    knot_offsets, heuristic_offsets = jax.tree.unflatten(_TREE_STRUCTURE, leaves)
    plan = BuildPlan(
        land=_add_clipped(start.plan.land, knot_offsets.land, NEVER),
        hands=_add_clipped(start.plan.hands, _INTERPOLATION_WEIGHTS @ knot_offsets.hands, NEVER),
        stock=_add_clipped(start.plan.stock, _INTERPOLATION_WEIGHTS @ knot_offsets.stock, NEVER),
    )
    limits = [(MAX_STEPS - 1) * step for step in _HEURISTIC_STEPS]
    return ScriptParameters(plan, Heuristics(*map(_add_clipped, start.heuristics, heuristic_offsets, limits)))


def _add_clipped(value: Any, offset: Any, limit: Any) -> Any:
    return np.float32(np.clip(value + offset, -limit, limit))
