"""The `.npz` files of weights that ship with the package."""

from pathlib import Path

import numpy as np
from flax.traverse_util import flatten_dict

from verdax.agents.policy import Weights
from verdax.envs.common.errors import VerdaxError
from verdax.envs.common.files import write_atomically


def write_weights(path: Path, weights: Weights, overwrite: bool) -> None:
    """Write `weights` to `path` atomically, naming each array by its keys joined with `/`."""
    if path.exists() and not overwrite:
        raise VerdaxError(f"{path} exists; give another `path`, or `overwrite=True` to replace it")
    with write_atomically(path, overwrite) as file:
        np.savez(file, **flatten_dict(weights, sep="/"))
