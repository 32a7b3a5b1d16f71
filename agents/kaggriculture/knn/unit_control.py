"""A tape's unit jobs, adapted to the actual farm.

Each unit executes its own jobs in order, never before their step in the tape. A repair delays it, and it
catches up where the tape is idle or has a job that this farm does not need.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Int

from verdax.agents.kaggriculture.knn.tape_index import CURRENT_KIND, TARGET_TILE, TURNS_TO_JOB, TapeIndex
from verdax.envs.common.schedule import Schedule
from verdax.envs.kaggriculture.array_ops import is_member, select_row
from verdax.envs.kaggriculture.bitfields import ITEM, KIND, OP
from verdax.envs.kaggriculture.catalog import Kind, Op
from verdax.envs.kaggriculture.engine import tiles, units
from verdax.envs.kaggriculture.masks import get_existing_units, get_seeded_crop_bits
from verdax.envs.kaggriculture.observation import OWN, Observation

_LOOKAHEAD_JOBS = 2  # that a unit considers in one turn
_TIMEOUT_TURNS = 2  # for which a unit waits for a purchase

PerUnit = Int[Array, " unit"]
UnitMask = Bool[Array, " unit"]


class UnitPlan(NamedTuple):
    """The units' part of a macro action, and their progress through the tape."""

    targets: PerUnit
    jobs: PerUnit
    cursors: PerUnit  # the step of the tape from which each unit's jobs are still to be done
    is_behind: Bool[Array, ""]  # some job is overdue after this turn
    is_finished: UnitMask  # the unit has no more jobs today


class _SelectionState(NamedTuple):
    targets: PerUnit
    jobs: PerUnit
    cursors: PerUnit
    is_undecided: UnitMask


def init_cursors(tape_index: TapeIndex, observation: Observation) -> PerUnit:
    """Return a cursor at the step of `observation` for each unit that `tape_index` can command."""
    return jnp.full(min(len(observation.bags), tape_index.actions.jobs.shape[-1]), observation.step)


def plan_unit_jobs(
    schedule: Schedule,
    tape_index: TapeIndex,
    tape: Int[Array, ""],
    cursors: PerUnit,
    observation: Observation,
) -> UnitPlan:
    """Select each unit's next applicable job in `tape`, from `cursors` on, for the farm in `observation`."""
    step, actions, unit_indices = observation.step, tape_index.actions, jnp.arange(len(cursors))
    recorded_items = tape_index.features.stocks.items[step, :, tape]

    def read_at(table: Int[Array, "tape step unit"], steps: PerUnit) -> PerUnit:
        return table.at[tape, steps, unit_indices].get(mode="clip", wrap_negative_indices=False)

    def find_job_steps(cursors: PerUnit) -> PerUnit:
        return cursors + TURNS_TO_JOB.get(read_at(actions.waypoints, cursors))

    def try_next_job(state: _SelectionState, _: None) -> tuple[_SelectionState, None]:
        job_steps = find_job_steps(state.cursors)
        waypoints, recorded_jobs = schedule.materialize_result(
            lambda: (read_at(actions.waypoints, job_steps), read_at(actions.jobs, job_steps))
        )
        jobs, is_applicable, completes = schedule.materialize_result(
            lambda: _adapt_jobs(observation, waypoints, recorded_jobs, step - job_steps, recorded_items)
        )
        is_due = state.is_undecided & (job_steps <= step)
        is_at_target = observation.positions[OWN, : len(unit_indices)] == TARGET_TILE.get(waypoints)
        next_state = _SelectionState(
            targets=jnp.where(is_due & is_applicable, TARGET_TILE.get(waypoints), state.targets),
            jobs=jnp.where(is_due & is_applicable, jobs, state.jobs),
            cursors=jnp.where(
                is_due & (~is_applicable | (is_at_target & completes)), job_steps + 1, state.cursors
            ),
            is_undecided=is_due & ~is_applicable,
        )
        return next_state, None

    # With no job due, a unit goes to the tape's target for this step.
    default_targets = TARGET_TILE.get(read_at(actions.waypoints, jnp.full_like(unit_indices, step)))
    cursors = jnp.where(observation.hour == 0, step, cursors)
    unit_mask = get_existing_units(observation)[: len(unit_indices)]
    initial = _SelectionState(default_targets, jnp.zeros_like(unit_indices), cursors, unit_mask)
    final, _ = lax.scan(try_next_job, initial, length=_LOOKAHEAD_JOBS)
    turns_to_job = find_job_steps(final.cursors) - step
    return UnitPlan(
        targets=final.targets,
        jobs=final.jobs,
        cursors=final.cursors,
        is_behind=(turns_to_job <= 0).any(),
        is_finished=(final.jobs == 0) & (turns_to_job >= observation.turns_left),
    )


def _adapt_jobs(
    observation: Observation,
    waypoints: PerUnit,
    jobs: PerUnit,
    delays: PerUnit,
    recorded_items: Int[Array, " item"],
) -> tuple[PerUnit, UnitMask, UnitMask]:
    """Return what to do on each job's tile, whether to go there, and whether that completes the job."""
    op, item, tile = OP.get(jobs), ITEM.get(jobs), observation.tiles[OWN, TARGET_TILE.get(waypoints)]
    matches_tape = KIND.get(tile) == CURRENT_KIND.get(waypoints)
    places_animal = (op == Op.PLACE) & tiles.is_pen_for(item, CURRENT_KIND.get(waypoints))
    is_shed_job = is_member((Op.DROP, Op.PICKUP, Op.PLACE), op) & ~places_animal
    repairs = _get_repair_jobs(tile, op, item, places_animal) * ~matches_tape

    digs_wrong_plant = (op == Op.DIG) & tiles.is_plant(tile) & ~matches_tape
    # Without a delay, another unit may prepare the tile or stock the shed earlier in the same turn.
    is_possible = (
        (tiles.allows_op(tile, op, item) & ~digs_wrong_plant) | (matches_tape & (delays == 0)) | is_shed_job
    )
    has_supplies = units.has_supplies(
        op, item, observation.bags[: len(jobs)], get_seeded_crop_bits(observation)
    )
    is_out_of_stock = (select_row(observation.shed, item) == 0) & (
        (delays > 0) | (select_row(recorded_items, item) > 0)
    )
    awaits_purchase = ((op == Op.PLANT) & ~has_supplies) | ((op == Op.PICKUP) & is_out_of_stock)
    is_applicable = (is_possible | (repairs != 0)) & jnp.where(
        awaits_purchase, delays < _TIMEOUT_TURNS, has_supplies
    )
    return jnp.where(repairs != 0, repairs, jobs), is_applicable, (repairs == 0) & ~awaits_purchase


def _get_repair_jobs(tile: PerUnit, op: PerUnit, item: PerUnit, places_animal: UnitMask) -> PerUnit:
    """Return the job that prepares `tile` for `op`, or PASS."""
    needs_empty_tile = is_member((Op.PLANT, Op.BUILD_COOP, Op.BUILD_PASTURE), op)
    is_blocked = (needs_empty_tile | places_animal) & (tile == Kind.WEED)
    is_blocked |= (op == Op.PLANT) & is_member((Kind.COOP, Kind.PASTURE), KIND.get(tile))
    is_single_harvest = tiles.get_species_value("interval", tile) == 0
    is_ripe = is_single_harvest & tiles.allows_op(tile, jnp.int32(Op.HARVEST), item)
    build_op = tiles.get_build_op(item)
    return (
        is_blocked * Op.DIG
        + (needs_empty_tile & is_ripe) * Op.HARVEST
        + (places_animal & (tile == Kind.EMPTY)) * build_op
    )
