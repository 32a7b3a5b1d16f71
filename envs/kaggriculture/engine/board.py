"""The geometry of a farm of `size` x `size` tiles. A position is `y * size + x`, and y increases southward.

A door is one of the four central tiles, from which a unit can access the shed.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Int

from verdax.envs.kaggriculture.catalog import Op


def get_coordinates(size: int, position: Int[Array, "*shape"]) -> tuple[Int[Array, "*shape"], ...]:
    """Return the x and y of `position`."""
    y = lax.div(position, jnp.asarray(size, position.dtype))
    return position - y * size, y


def get_shed_doors(size: int) -> tuple[int, int, int, int]:
    """Return the positions of the four doors, in the order that breaks ties for new hands."""
    north_west = (size // 2 - 1) * (size + 1)
    return north_west, north_west + 1, north_west + size, north_west + size + 1


def get_start_position(size: int) -> int:
    """Return the position at which the farmer starts each day."""
    return get_shed_doors(size)[0]


def is_at_shed(size: int, position: Int[Array, "*shape"]) -> Bool[Array, "*shape"]:
    """Return whether `position` is a door."""
    first, second, third, fourth = get_shed_doors(size)
    return (position == first) | (position == second) | (position == third) | (position == fourth)


def get_nearest_door(size: int, position: Int[Array, "*shape"]) -> Int[Array, "*shape"]:
    """Return the position of the door nearest to `position`."""
    x, y = (coordinate.clip(size // 2 - 1, size // 2) for coordinate in get_coordinates(size, position))
    return y * size + x


def get_tile_quadrants(size: int) -> Int[np.ndarray, " tile"]:
    """Return each tile's index into QUADRANTS."""
    y, x = np.divmod(np.arange(size * size, dtype=np.int32), size)
    return (2 * (y >= size // 2) + (x >= size // 2)).astype(np.int32)


def apply_move(size: int, position: Int[Array, "*shape"], op: Int[Array, "*shape"]) -> Int[Array, "*shape"]:
    """Return a unit's position after `op`. Only the edge of the board blocks a move."""
    x, y = get_coordinates(size, position)
    x += (op == Op.EAST) * 1 - (op == Op.WEST)
    y += (op == Op.SOUTH) * 1 - (op == Op.NORTH)
    return y.clip(0, size - 1) * size + x.clip(0, size - 1)
