"""Compact summaries of arrays, shared by `generate.py` and the tests."""

import numpy as np

_PROJECTION_COUNT = 2


def summarize_array(array):
    """Return the L2 norm of `array` and its projections on fixed vectors of signs.

    Unlike a sum, the projections change when elements are permuted. Integers are reduced modulo 65,521,
    so that their low bits count.
    """
    values = np.ravel(array)
    if values.dtype.kind != "f":
        values = values.astype(np.int64) % 65_521
    values = np.nan_to_num(values.astype(np.float64), posinf=1e9, neginf=-1e9)
    # The stream of the legacy generator is the same in every version of NumPy.
    signs = np.random.RandomState(0).choice([-1.0, 1.0], (_PROJECTION_COUNT, values.size))
    return [float(f"{value:.7g}") for value in (np.linalg.norm(values), *(signs * values).sum(axis=1))]


def summarize_change(before, after):
    """Summarize `after - before` for floats, whose change is small beside their values, or else `after`."""
    if np.asarray(after).dtype.kind != "f":
        return summarize_array(after)
    return summarize_array(np.nan_to_num(after).astype(np.float64) - np.nan_to_num(before))
