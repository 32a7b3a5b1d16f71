"""Packing a state into one array, since a transfer from the device costs about the same at any size."""

from types import ModuleType
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Int

from verdax.envs.kaggriculture.state import State


class _FieldSlice(NamedTuple):
    start: int
    stop: int
    shape: tuple[int, ...]


class StateLayout(NamedTuple):
    """The position of each field of a `State` in a vector of int32. It can be a static argument."""

    fields: tuple[_FieldSlice, ...]

    @classmethod
    def from_state(cls, state: State) -> "StateLayout":
        """Return the layout of states with the shapes of `state`."""
        fields = []
        start = 0
        for leaf in jax.tree.leaves(state):
            fields.append(_FieldSlice(start, start + leaf.size, leaf.shape))
            start += leaf.size
        return cls(tuple(fields))

    def pack_state(self, state: State, array_module: ModuleType) -> Int[Any, " word"]:
        """Concatenate the fields of `state` with `array_module`, which is `numpy` or `jax.numpy`."""
        return array_module.concatenate([leaf.ravel().view(np.int32) for leaf in jax.tree.leaves(state)])

    def unpack_state(self, packed_state: Int[Any, " word"]) -> State:
        """Return the state that `pack_state` packed into `packed_state`, a NumPy or a JAX array."""
        seed, *other_fields = [packed_state[start:stop].reshape(shape) for start, stop, shape in self.fields]
        return State(seed.view(np.uint32), *other_fields)
