"""Macro actions: each unit has a target tile and a job, and the executor moves it there and does the job."""

import jax.numpy as jnp
from flax import struct
from jax import Array
from jaxtyping import Int

from verdax.envs.kaggriculture.array_ops import is_member
from verdax.envs.kaggriculture.bitfields import ITEM, OP
from verdax.envs.kaggriculture.catalog import CROPS, Op
from verdax.envs.kaggriculture.engine import board
from verdax.envs.kaggriculture.masks import MOVES, get_existing_units
from verdax.envs.kaggriculture.observation import OWN, Observation
from verdax.envs.kaggriculture.state import Commands


class MacroAction(struct.PyTreeNode):
    """One player's macro action, for its first units. The executor is stateless, so give one every step."""

    targets: Int[Array, " unit"]  # tile indices
    jobs: Int[Array, " unit"]  # each unit's packed command once it is on its target
    orders: Int[Array, " slot"]


def execute(observation: Observation, action: MacroAction) -> Commands:
    """Return this step's commands for the macro `action`, given one player's `observation`.

    Units move along x first, and never request more seeds than the player has.
    """
    unit_count = len(action.targets)
    positions = observation.positions[OWN, :unit_count]
    moves = get_move_toward(observation.board_size, positions, action.targets)
    commands = jnp.where(positions == action.targets, action.jobs, moves)
    commands *= get_existing_units(observation)[:unit_count]

    # One PLANT too many would cancel all requests for its crop, so the units past the seed count PASS.
    is_planting = (OP.get(commands) == Op.PLANT) & (ITEM.get(commands) < len(CROPS))
    crop = jnp.where(is_planting, ITEM.get(commands), -1)
    earlier_requests = jnp.tril(crop[:, None] == crop, -1).sum(axis=1)
    lacks_seed = is_planting & (earlier_requests >= observation.seeds[crop])
    return Commands(jnp.where(lacks_seed, int(Op.PASS), commands), action.orders)


def get_move_toward(
    size: int, position: Int[Array, "*shape"], target: Int[Array, "*shape"]
) -> Int[Array, "*shape"]:
    """Return the executor's move from `position` toward a different tile `target`, on a board of `size`."""
    x, y = board.get_coordinates(size, position)
    target_x, target_y = board.get_coordinates(size, target)
    is_horizontal = x != target_x
    horizontal_move = jnp.where(x < target_x, Op.EAST, Op.WEST)
    vertical_move = jnp.where(y < target_y, Op.SOUTH, Op.NORTH)
    return jnp.where(is_horizontal, horizontal_move, vertical_move)


def resize_rows(rows: Int[Array, "*batch row"], length: int) -> Int[Array, "*batch length"]:
    """Truncate or zero-pad the last axis of `rows` to `length`, as int32."""
    padding = [(0, 0)] * (rows.ndim - 1) + [(0, max(length - rows.shape[-1], 0))]
    return jnp.pad(rows[..., :length], padding).astype(jnp.int32)


def to_macro_action(observation: Observation, commands: Commands) -> MacroAction:
    """Convert raw `commands` for `observation`. A move becomes a PASS whose target is the next tile."""
    positions = observation.positions[OWN, : len(commands.units)]
    op = OP.get(commands.units)
    targets = board.apply_move(observation.board_size, positions, op)
    return MacroAction(targets, jnp.where(is_member(MOVES, op), 0, commands.units), commands.orders)


def compact_orders(orders: Int[Array, " order"], slots: int) -> Int[Array, " slot"]:
    """Return the first `slots` nonzero `orders`, padded with zeros."""
    slot_index = jnp.tril(jnp.broadcast_to(orders != 0, (len(orders), len(orders))), -1).sum(axis=1)
    return jnp.where(slot_index == jnp.arange(slots)[:, None], orders, 0).sum(axis=1)
