"""The farm's geometry relative to the shed, as host tables for routing."""

import functools
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from verdax.envs.common.errors import VerdaxError
from verdax.envs.kaggriculture.engine import board

MAX_BOARD_SIZE = 32


class Layout(NamedTuple):
    """Tile coordinates, and two orders of the tiles: by distance from the shed and by angle around it."""

    x: Int[np.ndarray, "tile 1"]
    y: Int[np.ndarray, "tile 1"]
    shed_distance: Int[np.ndarray, "tile 1"]  # steps from the nearest shed door
    is_nearer: Bool[np.ndarray, "tile other"]  # the other tile comes first by distance
    sweep_weights: Int[np.ndarray, "tile other"]  # 2 if the other comes first by angle; 1 on the diagonal
    door_ranks: Int[np.ndarray, " door"]  # by angle


@functools.cache
def get_layout(board_size: int) -> Layout:
    """Return the layout of a board of `board_size` by `board_size` tiles."""
    if board_size > MAX_BOARD_SIZE:
        raise VerdaxError(f"`script` requires a boardSize of at most {MAX_BOARD_SIZE}, not {board_size}")
    y, x = np.divmod(np.arange(board_size * board_size, dtype=np.int32), board_size)
    east, south = 2 * (x - board_size // 2) + 1, 2 * (y - board_size // 2) + 1
    shed_distance = np.abs(east) // 2 + np.abs(south) // 2
    # Clockwise from due south, so that the owned quadrants always form one arc.
    angle = np.arctan2(east, -south).round(9)
    distance_rank = np.lexsort((angle, shed_distance)).argsort()
    angle_rank = np.lexsort((shed_distance, angle)).argsort()
    return Layout(
        x=x[:, None],
        y=y[:, None],
        shed_distance=shed_distance[:, None],
        is_nearer=distance_rank < distance_rank[:, None],
        sweep_weights=np.sign(angle_rank[:, None] - angle_rank) + 1,
        door_ranks=angle_rank[list(board.get_shed_doors(board_size))].argsort().argsort(),
    )
