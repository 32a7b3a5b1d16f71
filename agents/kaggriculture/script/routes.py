"""Assignment of a target tile and a job to each unit.

The remaining work is divided into equal angular sectors around the shed, one per unit. A unit picks up the
supplies for its sector and works outward. The sectors are recomputed on every turn, so a unit that is ahead
takes over work from its neighbour, and no route has to be stored.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Int

from verdax.agents.kaggriculture.script.arithmetic import (
    FIXED_POINT_SCALE,
    divide_to_int,
    multiply_matrices,
    multiply_to_int,
    to_column,
    to_int,
)
from verdax.agents.kaggriculture.script.context import Context, PerGame, PerTile, PerUnit, UnitMask
from verdax.agents.kaggriculture.script.hiring import Workload
from verdax.agents.kaggriculture.script.layout import get_layout
from verdax.agents.kaggriculture.script.logistics import (
    SectorTaskCounts,
    ShedJobs,
    compute_shed_change,
    plan_shed_jobs,
)
from verdax.agents.kaggriculture.script.task_values import TileTask
from verdax.agents.kaggriculture.script.tasks import CROP_TO_SOW, TASK_FLAGS, TASK_TURNS, TASK_VALUE, has_task
from verdax.envs.kaggriculture.array_ops import sum_rows
from verdax.envs.kaggriculture.bitfields import BitField, command
from verdax.envs.kaggriculture.catalog import ANIMALS, Item, Kind, Op
from verdax.envs.kaggriculture.engine import board, tiles
from verdax.envs.kaggriculture.observation import OWN

_STEP_SCORE = 64  # the score that one step of walking costs
_HIGH_VALUE = 512  # dollars; `high_value_weight` applies above this
# A bid is one packed integer, so that a maximum selects the best. 0 is no bid.
_TILE, _VIA_SHED, _SCORE = BitField(0, 10), BitField(10, 1), BitField(11, 20)
# Four counters in one integer, so that one sum counts all four tasks.
_FEED_COUNT, _FERTILIZE_COUNT, _COLLECT_COUNT, _ANIMAL_COUNT = (BitField(8 * index, 7) for index in range(4))


class Routes(NamedTuple):
    """The units' part of the macro action, and its consequences for the shed."""

    targets: PerUnit
    jobs: PerUnit
    required_feed: PerGame  # that the shed must still provide today
    required_fertilizer: PerGame
    shed_change: Int[Array, "item batch"]  # from this turn's jobs


def plan_routes(context: Context, workload: Workload) -> Routes:
    """Assign each unit of `context` to a tile of `workload`, or to a job at the shed."""
    materialize, packed = context.rules.schedule.materialize_result, workload.tasks.packed
    positions = context.observation.positions[OWN]
    # Twice the work that precedes the middle of each tile, by angle.
    swept_work = multiply_matrices(get_layout(context.rules.board_size).sweep_weights, workload.work)
    unit_count = jnp.minimum(context.observation.units[OWN] + workload.hire_count, len(positions))
    # Each tile's angular position, in fixed-point sectors.
    tile_sectors = materialize(
        lambda: divide_to_int(swept_work * unit_count * (FIXED_POINT_SCALE // 2), sum_rows(workload.work) + 1)
    )
    unit_sectors, blocked = materialize(
        lambda: (_assign_sectors(context, unit_count), _get_blocked_tasks(context.bag_counts))
    )

    is_working = (TASK_FLAGS.get(_gather_tiles(packed, positions)) & ~blocked) != 0
    task_counts = _count_sector_tasks(packed, tile_sectors, unit_sectors)
    shed_jobs = plan_shed_jobs(context, task_counts, workload.night_inflow, is_working)
    bids = _run_auction(context, packed, tile_sectors, unit_sectors, blocked, shed_jobs.is_urgent)
    targets, jobs, shed_change = materialize(lambda: _resolve_bids(context, packed, bids, blocked, shed_jobs))
    return Routes(targets, jobs, shed_jobs.required_feed, shed_jobs.required_fertilizer, shed_change)


def _assign_sectors(context: Context, unit_count: PerGame) -> PerUnit:
    """Return each unit's sector, or -1. Hands spawn at the four doors in turn, and get the sectors there."""
    unit_index = np.arange(len(context.observation.bags))
    door_ranks = get_layout(context.rules.board_size).door_ranks
    sort_key = door_ranks[unit_index % len(door_ranks)] * len(unit_index) + unit_index
    precedes = to_column(sort_key[:, None] < sort_key) & (to_column(unit_index)[:, None] < unit_count)
    return jnp.where(to_column(unit_index) < unit_count, sum_rows(precedes), -1)


def _get_blocked_tasks(item_counts: Int[Array, "item *shape"]) -> Int[Array, "*shape"]:
    """Return the flags of the tasks whose supply is missing from `item_counts`."""
    return (
        (item_counts[Item.WHEAT] == 0) * int(TileTask.FEED)
        | (item_counts[Item.FERTILIZER] == 0) * int(TileTask.FERTILIZE)
        | (sum_rows(item_counts[Item.GOOSE :]) == 0) * int(TileTask.PLACE_ANIMAL)
    )


def _count_sector_tasks(packed: PerTile, tile_sectors: PerTile, unit_sectors: PerUnit) -> SectorTaskCounts:
    tile_counts = (TASK_TURNS.get(packed) > 0) * (
        _FEED_COUNT.pack(has_task(packed, TileTask.FEED | TileTask.PLACE_ANIMAL))
        | _FERTILIZE_COUNT.pack(has_task(packed, TileTask.FERTILIZE))
        | _COLLECT_COUNT.pack(has_task(packed, TileTask.COLLECT))
        | _ANIMAL_COUNT.pack(has_task(packed, TileTask.PLACE_ANIMAL))
    )
    sector_index = tile_sectors // FIXED_POINT_SCALE
    counts = sum_rows(jnp.where(sector_index[:, None] == unit_sectors, tile_counts[:, None], 0))
    return SectorTaskCounts(
        feed=_FEED_COUNT.get(counts),
        fertilize=_FERTILIZE_COUNT.get(counts),
        collect=_COLLECT_COUNT.get(counts),
        place_animal=_ANIMAL_COUNT.get(counts),
    )


def _score_tiles(context: Context, packed: PerTile) -> PerTile:
    """Compute the part of each tile's score that is the same for all units."""
    heuristics, size = context.heuristics, context.rules.board_size
    is_due = TASK_TURNS.get(packed) > 0
    grid = jnp.pad(is_due.reshape(size, size, -1).astype(jnp.int32), ((1, 1), (1, 1), (0, 0)))
    adjacent_count = (grid[2:, 1:-1] + grid[:-2, 1:-1] + grid[1:-1, 2:] + grid[1:-1, :-2]).reshape(
        is_due.shape
    )
    tile_index = to_column(np.arange(len(packed)))
    is_occupied = (tile_index == context.observation.positions[OWN][:, None]).any(axis=0)

    hours_late = (context.observation.hour - to_int(heuristics.late_hour)).clip(0)
    capped_value = jnp.minimum(TASK_VALUE.get(packed), to_int(heuristics.value_cap))
    distance_penalty = jnp.where(
        context.days_left == 0, heuristics.last_day_shed_distance_penalty, heuristics.shed_distance_penalty
    )
    score = multiply_to_int(capped_value, heuristics.value_weight * _STEP_SCORE / 100)
    score += multiply_to_int(capped_value * hours_late, heuristics.late_value_weight * _STEP_SCORE / 100)
    excess_value = jnp.maximum(TASK_VALUE.get(packed) - _HIGH_VALUE, 0)
    score += multiply_to_int(excess_value, heuristics.high_value_weight * _STEP_SCORE / 1000)
    score -= _to_score(get_layout(size).shed_distance, distance_penalty)
    score -= _to_score(adjacent_count, heuristics.adjacent_task_penalty)
    score -= _to_score(is_occupied, heuristics.occupied_tile_penalty)
    score += _to_score(has_task(packed, TileTask.FEED), heuristics.feeding_bonus)
    score += _to_score(has_task(packed, TileTask.COLLECT), heuristics.collecting_bonus)
    score += _to_score(has_task(packed, TileTask.PLACE_ANIMAL), heuristics.animal_placement_bonus)
    return score


def _to_score(count: Array | np.ndarray, steps: Array) -> PerTile:
    """Convert `count` times a weight in `steps` of walking to a score."""
    return multiply_to_int(count, steps * _STEP_SCORE)


def _compute_max_walks(context: Context, packed: PerTile) -> PerTile:
    """Compute the longest walk to each tile that leaves time for it and, on the last day, for the return."""
    sowing_turns = (TASK_FLAGS.get(packed) == TileTask.SOW) * (1 + (context.own_tiles != Kind.EMPTY))
    round_trip_turns = TASK_TURNS.get(packed) + get_layout(context.rules.board_size).shed_distance
    max_walks = context.turns_left - 1 - jnp.where(context.days_left == 0, round_trip_turns, sowing_turns)
    return jnp.where(TASK_TURNS.get(packed) > 0, max_walks, jnp.minimum(max_walks, 0))


def _run_auction(
    context: Context,
    packed: PerTile,
    tile_sectors: PerTile,
    unit_sectors: PerUnit,
    blocked: PerUnit,
    is_busy: UnitMask,
) -> PerUnit:
    """Return each unit's winning bid. In index order, each unit takes the best remaining tile."""
    heuristics, size, schedule = context.heuristics, context.rules.board_size, context.rules.schedule
    layout = get_layout(size)
    tile_scores, max_walks = schedule.materialize_result(
        lambda: (_score_tiles(context, packed), _compute_max_walks(context, packed))
    )
    unit_x, unit_y = board.get_coordinates(size, context.observation.positions[OWN])
    supplied_by_shed = ~_get_blocked_tasks(context.observation.shed)
    can_bid = context.unit_mask & ~is_busy
    tile_index = to_column(np.arange(len(packed)))

    def place_bid(unit: Int[Array, ""], carry: tuple[PerTile, PerUnit]) -> tuple[PerTile, PerUnit]:
        open_tasks, bids = carry
        walk = jnp.abs(layout.x - unit_x[unit]) + jnp.abs(layout.y - unit_y[unit])
        detour = jnp.maximum(layout.shed_distance + context.shed_distances[unit], walk) + 1
        sector_distance = jnp.abs(
            tile_sectors - FIXED_POINT_SCALE * unit_sectors[unit] - FIXED_POINT_SCALE // 2
        )
        sector_distance = (
            sector_distance - multiply_to_int(FIXED_POINT_SCALE, heuristics.sector_tolerance)
        ).clip(0)
        sector_penalty = jnp.minimum(
            multiply_to_int(
                sector_distance, heuristics.sector_distance_penalty * _STEP_SCORE / FIXED_POINT_SCALE
            ),
            multiply_to_int(_STEP_SCORE, heuristics.sector_penalty_cap),
        )
        base_score = _SCORE.max_value // 2 + tile_scores - sector_penalty

        # A unit that lacks a supply for a tile may do the other tasks there, or go by way of the shed.
        missing = open_tasks & blocked[unit]
        direct_score = base_score - _STEP_SCORE * walk + _to_score(walk == 0, heuristics.current_tile_bonus)
        direct_score -= _to_score(has_task(missing, TileTask.FEED), heuristics.missing_feed_penalty)
        direct_score -= _to_score(
            has_task(missing, TileTask.FERTILIZE), heuristics.missing_fertilizer_penalty
        )
        direct_bids = jnp.where((open_tasks != missing) & (walk <= max_walks), _SCORE.pack(direct_score), 0)
        detour_score = (
            base_score - _STEP_SCORE * detour - multiply_to_int(_STEP_SCORE, heuristics.detour_penalty)
        )
        detour_bids = _SCORE.pack(detour_score) | _VIA_SHED.pack(1)
        detour_bids = jnp.where(((missing & supplied_by_shed) != 0) & (detour <= max_walks), detour_bids, 0)
        best_bid = (jnp.maximum(direct_bids, detour_bids) | tile_index).max(axis=0)
        best_bid = jnp.where(can_bid[unit] & (_SCORE.get(best_bid) > 0), best_bid, 0)
        is_taken = (tile_index == _TILE.get(best_bid)) & (best_bid > 0)
        return jnp.where(is_taken, 0, open_tasks), bids.at[unit].set(best_bid)

    max_unit_count = jnp.minimum(context.observation.units[OWN].max(), len(unit_sectors))
    initial = TASK_FLAGS.get(packed), jnp.zeros_like(unit_sectors)
    _, bids = schedule.loop_indices(max_unit_count, len(unit_sectors), place_bid, initial)
    return bids


def _resolve_bids(
    context: Context, packed: PerTile, bids: PerUnit, blocked: PerUnit, shed_jobs: ShedJobs
) -> tuple[PerUnit, PerUnit, Int[Array, "item batch"]]:
    """Return each unit's target and job, and the change that this turn's jobs make to the shed."""
    shed, positions = context.observation.shed, context.observation.positions[OWN]
    bid_targets = _TILE.get(bids)
    target_tasks, target_tiles = (
        _gather_tiles(packed, bid_targets),
        _gather_tiles(context.own_tiles, bid_targets),
    )
    tile_jobs = _get_next_jobs(context, target_tasks, target_tiles, blocked)

    missing = target_tasks & blocked & ~_get_blocked_tasks(shed)
    supply = jnp.where(has_task(missing, TileTask.FEED), int(Item.WHEAT), int(Item.FERTILIZER))
    supply = jnp.where(has_task(missing, TileTask.PLACE_ANIMAL), _select_animal(shed), supply)
    jobs_at_shed = jnp.where(_VIA_SHED.get(bids) == 1, command(Op.PICKUP, supply, 1), shed_jobs.jobs)
    goes_to_shed = (_VIA_SHED.get(bids) == 1) | ((bids == 0) & (jobs_at_shed != 0))

    doors = board.get_nearest_door(context.rules.board_size, positions)
    tile_targets = jnp.where(bids == 0, positions, bid_targets)
    targets = jnp.where(goes_to_shed, doors, tile_targets)
    jobs = jnp.where(goes_to_shed, jobs_at_shed, (bids > 0) * tile_jobs)
    return (
        targets,
        jobs,
        compute_shed_change(context, jnp.where(goes_to_shed & (doors == positions), jobs, 0)),
    )


def _get_next_jobs(context: Context, packed: PerUnit, tile: PerUnit, blocked: PerUnit) -> PerUnit:
    """Return the command for the first task on each unit's target `tile` that is not `blocked`."""
    flags = TASK_FLAGS.get(packed) & ~blocked
    animal = _select_animal(context.bag_counts)
    build_pen = command(tiles.get_build_op(animal))
    place_or_dig = jnp.where(tiles.is_pen_for(animal, tile), command(Op.PLACE, animal), command(Op.DIG))
    commands = {
        TileTask.FEED: command(Op.FEED),
        TileTask.FERTILIZE: command(Op.FERTILIZE),
        TileTask.WATER: command(Op.WATER),
        TileTask.CARE: command(Op.CARE),
        TileTask.HARVEST: command(Op.HARVEST),
        TileTask.COLLECT: command(Op.COLLECT_FERTILIZER),
        TileTask.PLACE_ANIMAL: jnp.where(tile == Kind.EMPTY, build_pen, place_or_dig),
        TileTask.SOW: jnp.where(
            tile == Kind.EMPTY, command(Op.PLANT, CROP_TO_SOW.get(packed)), command(Op.DIG)
        ),
    }
    jobs = jnp.zeros_like(flags)
    for task, task_command in reversed(commands.items()):
        jobs = jnp.where(has_task(flags, task), task_command, jobs)
    return jobs


def _gather_tiles(values: PerTile, tile_indices: PerUnit) -> PerUnit:
    return jnp.take_along_axis(values, tile_indices, axis=0, mode="promise_in_bounds")


def _select_animal(item_counts: Int[Array, "item *shape"]) -> Int[Array, "*shape"]:
    """Return the most expensive animal in `item_counts`, or 0."""
    selected = jnp.zeros_like(item_counts[0])
    for animal in ANIMALS:
        selected = jnp.where(item_counts[animal] > 0, int(animal), selected)
    return selected
