"""The first phase of a step: the commands of the farmer and the hands.

Officially the units act in sequence, but they interact only through a shared tile and through the shed. So
tiles and the shed are updated in unit order, and everything else for all units at once.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Int

from verdax.envs.common.schedule import get_row, set_row
from verdax.envs.kaggriculture.array_ops import (
    expand_one_hot,
    is_member,
    max_rows,
    select_row,
    sum_by_index,
    sum_rows,
)
from verdax.envs.kaggriculture.bitfields import (
    AMOUNT,
    BAG_COUNT,
    ITEM,
    KIND,
    OP,
    UNREADABLE_AMOUNT,
    UNREADABLE_OP,
    YIELD,
    BitField,
)
from verdax.envs.kaggriculture.catalog import ANIMALS, CROPS, ITEMS, Item, Op
from verdax.envs.kaggriculture.engine import bags, board, tiles
from verdax.envs.kaggriculture.engine.faults import Fault
from verdax.envs.kaggriculture.engine.rules import Rules
from verdax.envs.kaggriculture.state import BAG_LIMIT, Report, State

PerUnit = Int[Array, "unit player batch"]
PerPlayer = Int[Array, "player batch"]  # one unit's row of a PerUnit

# The effect of a unit's command is packed into one int32, so that one kernel computes it.
_CHANGES_TILE = BitField(0, 1)
_USES_SHED = BitField(1, 1)  # the command is a shed transfer, and the unit stands at a door
_DROPS_BAG = BitField(2, 1)
_EXCEEDS_BAG_LIMIT = BitField(3, 1)
_BAG_ITEM = BitField(4, 4)  # the item that enters or leaves the bag
_BAG_CHANGE_SHIFT = 8  # the bits from here up hold the signed change in that item's count


class _ShedPhaseState(NamedTuple):
    """The carry of the loop over the units that use the shed."""

    shed: bags.ItemCounts
    destroyed: bags.ItemCounts
    effects: PerUnit


def apply_unit_commands(
    rules: Rules, state: State, report: Report, requests: PerUnit, is_playing: Bool[Array, " batch"]
) -> tuple[State, Report]:
    """Execute the unit commands `requests` where `is_playing`, and return the new `state` and `report`."""
    schedule = rules.schedule

    # Only units that exist act.
    unit_count = is_playing * state.units
    exists = jnp.arange(len(requests))[:, None, None] < unit_count
    commands = schedule.materialize_result(lambda: jnp.where(exists, requests, int(Op.PASS)))
    op, item = OP.get(commands), ITEM.get(commands)
    max_unit_count = unit_count.max()

    # Each unit that has the supplies for its command works on its tile.
    seeded_crop_bits = _get_plantable_crop_bits(rules, state.seeds, requests)
    supplied_commands = jnp.where(
        has_supplies(op, item, state.bags, seeded_crop_bits), commands, int(Op.PASS)
    )
    next_tiles, effects = schedule.update_cells(
        max_unit_count,
        functools.partial(_update_tile, rules),
        state.tiles,
        state.positions,  # selects each unit's tile; the remaining arguments go to `_update_tile`
        state.positions,
        commands,
        supplied_commands,
    )

    # Each unit at a door transfers items to or from the shed.
    shed, destroyed, effects = schedule.loop_marked_rows(
        max_unit_count,
        _USES_SHED.get(effects) == 1,
        functools.partial(_transfer_at_shed, rules, state, commands),
        _ShedPhaseState(state.shed, report.destroyed, effects),
    )

    # Positions, bags and seeds follow from the effects, in any order of units.
    changes_tile = _CHANGES_TILE.get(effects) == 1
    drops_bag = _DROPS_BAG.get(effects) == 1
    bag_change = effects >> _BAG_CHANGE_SHIFT
    planted_crop = schedule.materialize_result(
        lambda: jnp.where(changes_tile & (op == Op.PLANT), item, len(CROPS))
    )
    positions = board.apply_move(rules.board_size, state.positions, op)
    carried = jnp.where(drops_bag, -sum_rows(BAG_COUNT.get(state.bags).swapaxes(0, 1)), bag_change)
    after = state.replace(
        tiles=next_tiles,
        positions=positions,
        bags=schedule.map_rows(
            max_unit_count, functools.partial(_update_bag, state.hour), state.bags, effects
        ),
        shed=shed,
        seeds=state.seeds - sum_by_index(len(CROPS), planted_crop),
        fault=state.fault | max_rows(_get_fault_flags(commands, effects)),
    )
    has_effect = changes_tile | (carried != 0) | (positions != state.positions)
    wasted = is_playing & (OP.get(requests) != Op.PASS) & ~has_effect
    return after, report.replace(wasted=wasted, carried=carried, destroyed=destroyed)


def has_supplies(
    op: Int[Array, "..."],
    item: Int[Array, "..."],
    bag_contents: Int[Array, "unit item ..."],
    seeded_crop_bits: Int[Array, "..."],
) -> Bool[Array, "unit ..."]:
    """Return whether each unit has what `op` with `item` would consume on a tile.

    `bag_contents` is nonzero for each item that a unit holds, and `seeded_crop_bits` has a bit set for each
    crop that can be planted.
    """
    is_missing = (op == Op.PLANT) & (((seeded_crop_bits >> item) & 1) == 0)
    is_missing |= (op == Op.FEED) & (bag_contents[:, Item.WHEAT] == 0)
    is_missing |= (op == Op.FERTILIZE) & (bag_contents[:, Item.FERTILIZER] == 0)
    for animal in ANIMALS:
        is_missing |= (op == Op.PLACE) & (item == animal) & (bag_contents[:, animal] == 0)
    return ~is_missing


def _get_plantable_crop_bits(
    rules: Rules, seeds: Int[Array, "crop player batch"], requests: PerUnit
) -> PerPlayer:
    """Set a bit for each crop whose `seeds` cover all its PLANT `requests`, even those of absent hands."""
    materialize = rules.schedule.materialize_result
    crop = jnp.where(OP.get(requests) == Op.PLANT, ITEM.get(requests), len(CROPS))
    requested = materialize(lambda: sum_by_index(len(CROPS), crop, jnp.maximum(AMOUNT.get(requests), 1)))
    return materialize(lambda: sum_rows((requested <= seeds) << jnp.arange(len(CROPS))[:, None, None]))


def _update_tile(
    rules: Rules, tile: PerPlayer, position: PerPlayer, command: PerPlayer, supplied_command: PerPlayer
) -> tuple[PerPlayer, PerPlayer]:
    """Return `tile` after one unit's command, and the command's effect without any amount for the shed.

    `supplied_command` is `command`, or PASS if the unit lacks the supplies.
    """
    op, item = OP.get(supplied_command), ITEM.get(supplied_command)
    next_tile = jnp.where(tiles.allows_op(tile, op, item), tiles.apply_op(tile, op, item), tile)
    return next_tile, _compute_effect(rules, command, supplied_command != 0, position, tile)


def _compute_effect(
    rules: Rules,
    command: PerPlayer,
    is_supplied: Bool[Array, "player batch"],
    position: PerPlayer,
    tile: PerPlayer,
) -> PerPlayer:
    """Return the packed effect of `command`, given `tile` as it was before the command."""
    op, item = OP.get(command), ITEM.get(command)
    is_allowed = tiles.allows_op(tile, op, item)
    changes_tile = is_allowed & is_supplied
    # On an empty pen, a PLACE of its animal is never a shed transfer, even if the unit holds no such animal.
    is_transfer = is_member((Op.DROP, Op.PICKUP, Op.PLACE), op) & ~is_allowed
    uses_shed = is_transfer & board.is_at_shed(rules.board_size, position)

    bag_item = jnp.where(is_member((Op.FERTILIZE, Op.COLLECT_FERTILIZER), op), int(Item.FERTILIZER), item)
    bag_item = jnp.where(op == Op.FEED, int(Item.WHEAT), bag_item)
    bag_item = jnp.where(op == Op.HARVEST, KIND.get(tile), bag_item)
    bag_change = (op == Op.COLLECT_FERTILIZER) * 1 - is_member((Op.FEED, Op.FERTILIZE, Op.PLACE), op)
    bag_change = jnp.where(op == Op.HARVEST, YIELD.get(tile), bag_change)
    return (
        _CHANGES_TILE.pack(changes_tile)
        | _USES_SHED.pack(uses_shed)
        | _DROPS_BAG.pack(uses_shed & (op == Op.DROP))
        | _BAG_ITEM.pack(bag_item)
        | (jnp.where(changes_tile, bag_change, 0) << _BAG_CHANGE_SHIFT)
    )


def _transfer_at_shed(
    rules: Rules, state: State, commands: PerUnit, unit: Int[Array, "*farm"], phase: _ShedPhaseState
) -> _ShedPhaseState:
    """Apply the PICKUP, PLACE or DROP of the unit with index `unit`, and add the amount to its effect."""
    command, effect, bag = get_row(commands, unit), get_row(phase.effects, unit), get_row(state.bags, unit)
    op, item, amount = OP.get(command), ITEM.get(command), AMOUNT.get(command)

    def complete_effect() -> PerPlayer:
        bag_count = BAG_COUNT.get(select_row(bag, item))
        picked_up = jnp.minimum(amount, select_row(phase.shed, item))
        placed = jnp.minimum(jnp.minimum(amount, bag_count), rules.shed_capacity - sum_rows(phase.shed))
        bag_change = _USES_SHED.get(effect) * ((op == Op.PICKUP) * picked_up - (op == Op.PLACE) * placed)
        exceeds_limit = bag_count + bag_change > BAG_LIMIT
        return effect | _EXCEEDS_BAG_LIMIT.pack(exceeds_limit) | (bag_change << _BAG_CHANGE_SHIFT)

    completed = rules.schedule.materialize_result(complete_effect)
    withdrawn = expand_one_hot(len(ITEMS), item, _USES_SHED.get(completed) * (completed >> _BAG_CHANGE_SHIFT))
    shed = phase.shed + jnp.where(_DROPS_BAG.get(completed) == 1, BAG_COUNT.get(bag), -withdrawn)
    shed, destroyed = bags.discard_overflow(rules, bag, shed, phase.destroyed)
    return _ShedPhaseState(shed, destroyed, set_row(phase.effects, unit, completed))


def _update_bag(hour: Int[Array, " batch"], bag: bags.Bag, effect: PerPlayer) -> bags.Bag:
    changes = expand_one_hot(len(ITEMS), _BAG_ITEM.get(effect), effect >> _BAG_CHANGE_SHIFT)
    return jnp.where(_DROPS_BAG.get(effect) == 1, 0, bags.add_items(bag, changes, hour))


def _get_fault_flags(commands: PerUnit, effects: PerUnit) -> PerUnit:
    is_unreadable = OP.get(commands) == UNREADABLE_OP
    is_unreadable |= (_USES_SHED.get(effects) == 1) & (AMOUNT.get(commands) == UNREADABLE_AMOUNT)
    bag_fault = _EXCEEDS_BAG_LIMIT.get(effects) * int(Fault.TOO_MANY_GOODS)
    return jnp.where(is_unreadable, int(Fault.UNREADABLE_ACTION), bag_fault)
