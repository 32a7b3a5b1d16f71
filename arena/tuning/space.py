"""The search space of a submission's constants, which is the unit cube."""

import math
from collections.abc import Iterable, Mapping

import numpy as np
from jaxtyping import Float

from verdax.envs.common.errors import VerdaxError

MAX_BOUND = 1e15  # a float holds every integer up to this magnitude
_RESOLUTION_DIGITS = 4  # a float is rounded to this many digits of its range, so that it is readable

Bounds = Mapping[str, tuple[float, float]]  # the lower and upper bound, both inclusive, by name


def parse_bounds(arguments: Iterable[str]) -> dict[str, tuple[float, float]]:
    """Parse the `NAME=LOW:HIGH` values of `--parameter`."""
    bounds = {}
    for argument in arguments:
        name, _, range_text = (part.strip() for part in argument.partition("="))
        if name in bounds:
            raise VerdaxError(f"--parameter names {name} twice")
        try:
            low, high = map(float, range_text.split(":"))
        except ValueError:
            raise VerdaxError(f"--parameter takes NAME=LOW:HIGH with two numbers, not {argument!r}") from None
        bounds[name] = low, high
    return bounds


class SearchSpace:
    """Maps the unit cube to values within `bounds`. A constant whose original value is an `int` stays one."""

    def __init__(self, bounds: Bounds, original_values: Mapping[str, float]) -> None:
        # Sorted, so that a run resumes with its parameters in any order.
        self._bounds = dict(sorted(bounds.items()))
        self._integer_names = {name for name in bounds if isinstance(original_values[name], int)}
        for name, (low, high) in bounds.items():
            if not -MAX_BOUND <= low < high <= MAX_BOUND:
                raise VerdaxError(
                    f"{name} has the range {low:g}:{high:g}; expected LOW below HIGH, within ±{MAX_BOUND:g}"
                )
            if name in self._integer_names and (low % 1 or high % 1):
                raise VerdaxError(
                    f"{name} is an integer, but its range is {low:g}:{high:g}; give integer bounds, "
                    f"or write {name} = {original_values[name]}.0 to tune it as a float"
                )

    def encode_values(self, values: Mapping[str, float]) -> Float[np.ndarray, " parameter"]:
        """Return the point of `values`, or the nearest one if they are out of bounds."""
        coordinates = []
        for name, (low, high) in self._bounds.items():
            offset = min(max(values[name], low), high) - low
            is_integer = name in self._integer_names
            coordinates.append((offset + 0.5) / (high - low + 1) if is_integer else offset / (high - low))
        return np.array(coordinates)

    def decode_point(self, point: Float[np.ndarray, " parameter"]) -> dict[str, float]:
        """Return the values at `point`. The integers of a range have intervals of equal length."""
        values: dict[str, float] = {}
        for coordinate, (name, (low, high)) in zip(point.tolist(), self._bounds.items(), strict=True):
            if name in self._integer_names:
                values[name] = int(min(max(low + math.floor(coordinate * (high - low + 1)), low), high))
            else:
                digit_count = _RESOLUTION_DIGITS - 1 - math.floor(math.log10(high - low))
                value = round(low + coordinate * (high - low), digit_count) + 0.0  # never -0.0
                values[name] = min(max(value, low), high)
        return values
