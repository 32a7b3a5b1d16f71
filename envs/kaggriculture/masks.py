"""Action masks: which commands would have an effect, and which purchases cannot repay their cost.

Each function takes one unbatched `Observation`, and evaluates each command as if it were the only one sent.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Int

from verdax.envs.common.schedule import get_default_schedule
from verdax.envs.kaggriculture.catalog import CROPS, ITEMS, Item, Op, Trade
from verdax.envs.kaggriculture.engine import board, market, tiles, units
from verdax.envs.kaggriculture.observation import ORDER_ITEMS, ORDER_OPS, OWN, Observation

MOVES = (Op.NORTH, Op.SOUTH, Op.EAST, Op.WEST)
# Every command that is not a move, as (operation, item).
JOBS = (
    *((op, 0) for op in Op if op < Op.PLANT and op not in MOVES),
    *((Op.PLANT, int(crop)) for crop in CROPS),
    *((op, int(item)) for op in (Op.PICKUP, Op.PLACE) for item in ITEMS),
)
RAW_ACTIONS = (*JOBS, *((move, 0) for move in MOVES))

Jobs = tuple[tuple[Op, int], ...]


class JobMask(NamedTuple):
    """A factored mask: a unit can do a job on a tile if both factors are true. PASS is always allowed."""

    unit: Bool[Array, "unit job"]
    tile: Bool[Array, "tile job"]


def get_existing_units(observation: Observation) -> Bool[Array, " unit"]:
    """Return which of the player's unit rows in `observation` are in use."""
    return jnp.arange(len(observation.bags)) < observation.units[OWN]


def get_seeded_crop_bits(observation: Observation) -> Int[Array, ""]:
    """Return an integer with a bit set for each crop of which the player has a seed in `observation`."""
    return _pack_nonzero_bits(observation.seeds)


def _pack_nonzero_bits(counts: Int[Array, "item *shape"]) -> Int[Array, "*shape"]:
    return sum((jnp.where(count > 0, 1 << item, 0) for item, count in enumerate(counts)), jnp.int32(0))


def job_mask(
    observation: Observation,
    jobs: Jobs = JOBS,
    unit_indices: Int[Array, " unit"] | slice = slice(None),
    tile_subset: tuple[Int[Array, " tile"], Int[Array, " tile"]] | None = None,
) -> JobMask:
    """Return the action mask for macro actions.

    Args:
        observation: One player's observation.
        jobs: The (operation, item) pair for each column of the mask.
        unit_indices: The units for the rows of `JobMask.unit`.
        tile_subset: The positions and packed tiles for the rows of `JobMask.tile`; by default, all tiles.
    """
    op, item = (jnp.asarray(column) for column in np.array(jobs, np.int32).T)
    # One bit for each item, so that no job needs a gather for its item.
    bag_bits, shed_bits, seed_bits = get_default_schedule().materialize_result(
        lambda: (
            _pack_nonzero_bits(observation.bags[unit_indices].T)[:, None],
            _pack_nonzero_bits(observation.shed),
            get_seeded_crop_bits(observation),
        )
    )
    bag_contents = (bag_bits[:, None] >> jnp.arange(len(ITEMS))[:, None]) & 1
    if tile_subset is None:
        positions, packed_tiles = jnp.arange(observation.board_size**2), observation.tiles[OWN]
    else:
        positions, packed_tiles = tile_subset
    has_items = (
        units.has_supplies(op, item, bag_contents, seed_bits)
        & ((op != Op.PLACE) | (((bag_bits >> item) & 1) == 1))
        & ((op != Op.PICKUP) | (((shed_bits >> item) & 1) == 1))
        & ((op != Op.DROP) | (bag_bits != 0))
    )
    is_door = board.is_at_shed(observation.board_size, positions)[:, None]
    is_shed_transfer = is_door & (
        (op == Op.DROP) | (op == Op.PICKUP) | ((op == Op.PLACE) & (observation.room > 0))
    )
    return JobMask(
        unit=(op == Op.PASS) | (has_items & get_existing_units(observation)[unit_indices, None]),
        tile=(op == Op.PASS) | tiles.allows_op(packed_tiles[:, None], op, item) | is_shed_transfer,
    )


def raw_mask(observation: Observation) -> Bool[Array, "unit action"]:
    """Return, for each unit in `observation`, which of RAW_ACTIONS would have an effect."""
    materialize = get_default_schedule().materialize_result
    positions = observation.positions[OWN]
    mask = job_mask(
        observation, tile_subset=materialize(lambda: (positions, observation.tiles[OWN][positions]))
    )
    next_positions = board.apply_move(observation.board_size, positions[:, None], jnp.array(MOVES))
    can_move = next_positions != positions[:, None]
    # If XLA fused these with the concatenation, the kernel would not be vectorised.
    parts = materialize(lambda: [mask.unit & mask.tile, can_move & get_existing_units(observation)[:, None]])
    return jnp.concatenate(parts, axis=1)


def order_limits(observation: Observation) -> Int[Array, " order"]:
    """Return the maximum amount that each of ORDERS could trade at its quote in `observation`.

    An order is legal if its limit is above 0.
    """
    op, item = jnp.asarray(ORDER_OPS), jnp.asarray(ORDER_ITEMS)
    limit = market.get_trade_limit(
        op, item, observation.shed[ORDER_ITEMS], observation.room, observation.quadrants[OWN]
    )
    is_free = (op == Trade.SELL) | (observation.quotes == 0)
    affordable_count = observation.money[OWN] // jnp.maximum(observation.quotes, 1)
    limit = jnp.where(is_free, limit, jnp.minimum(limit, affordable_count))
    exceeds_max_units = (op == Trade.HIRE) & (observation.units[OWN] >= len(observation.bags))
    return jnp.where(exceeds_max_units, 0, limit)


def get_maturing_crops(observation: Observation) -> Bool[Array, " crop"]:
    """Return which crops, if planted at `observation`, can be harvested before the game ends."""
    first_yield_age = tiles.get_species_value("first_yield_age", jnp.arange(len(CROPS)))
    return first_yield_age <= _count_nights_left(observation)


def get_losing_orders(observation: Observation) -> Bool[Array, " order"]:
    """Return which of ORDERS, at `observation`, buy something that cannot repay its cost before the end.

    These are seeds that cannot mature, an animal that has no time to yield and whose manure is worth no more
    than its cost at today's price, land on which nothing can mature, and a hand that would never get a turn.
    """
    op, nights_left = jnp.asarray(ORDER_OPS), _count_nights_left(observation)
    kind = market.get_purchased_kind(op, jnp.asarray(ORDER_ITEMS))
    is_too_late = tiles.get_species_value("first_yield_age", kind) > nights_left
    manure_value = nights_left * observation.prices[Item.FERTILIZER]
    return (
        ((op == Trade.BUY_SEED) & is_too_late)
        | ((op == Trade.BUY_ANIMAL) & is_too_late & (manure_value <= tiles.get_species_value("cost", kind)))
        | ((op == Trade.BUY_LAND) & ~get_maturing_crops(observation).any())
        | ((op == Trade.HIRE) & (observation.turns_left <= 1))
    )


def _count_nights_left(observation: Observation) -> Int[Array, ""]:
    """Count the remaining nights that are followed by at least one turn."""
    return (observation.hour + observation.steps_left - 1) // observation.turns_per_day
