"""The rules of the game: `reset` and `step` as pure functions over any number of trailing batch axes.

`_step_flat_batch` lists the phases of a step in the official order.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_batching import custom_vmap
from jaxtyping import Bool, Int, UInt

from verdax.envs.common.errors import VerdaxError
from verdax.envs.common.schedule import branch_if
from verdax.envs.kaggriculture.array_ops import sum_rows
from verdax.envs.kaggriculture.bitfields import YIELD
from verdax.envs.kaggriculture.catalog import (
    CROPS,
    ITEMS,
    MAX_SHOPS,
    NO_SHOP,
    PLAYER_COUNT,
    PRODUCTS,
    SHOPS,
    Kind,
)
from verdax.envs.kaggriculture.engine import board, end_of_day, market, tiles, town, units
from verdax.envs.kaggriculture.engine.mt19937 import split_seeds
from verdax.envs.kaggriculture.engine.rules import Rules
from verdax.envs.kaggriculture.state import Action, Report, State


def reset(
    rules: Rules,
    seeds: int | Sequence[int] | np.ndarray | Array,
    shops: Sequence[int] | Int[Array | np.ndarray, "shop *batch"] = (NO_SHOP,) * MAX_SHOPS,
) -> State:
    """Create one new game for each of `seeds`, whose shape is the batch shape.

    `shops` fixes which shops open, for each game or, without batch axes, for all. A NO_SHOP is drawn.
    """
    seed_words = split_seeds(seeds)
    planned_shops = shops if isinstance(shops, Array) else np.asarray(shops)
    if planned_shops.shape not in ((MAX_SHOPS,), (MAX_SHOPS, *seed_words.shape[1:])):
        raise VerdaxError(
            f"shops has shape {planned_shops.shape}; give {MAX_SHOPS} for each game, or {MAX_SHOPS} for all"
        )
    if not isinstance(planned_shops, jax.core.Tracer):
        is_valid = np.isin(planned_shops, range(NO_SHOP, len(SHOPS)))
        if not is_valid.all():
            invalid = np.asarray(planned_shops)[~is_valid].tolist()[0]
            raise VerdaxError(
                f"shops must be indices from 0 to {len(SHOPS) - 1}, or {NO_SHOP} to draw one, not {invalid!r}"
            )
    return _create_games(rules, seed_words, planned_shops)


@jax.jit
def _create_games(rules: Rules, seed: UInt[Array, "3 *batch"], shops: Int[Array, "shop *batch"]) -> State:
    batch_shape = seed.shape[1:]

    def fill_batch(value: Any, *shape: int) -> Array:
        return jnp.full((*shape, *batch_shape), value, jnp.int32)

    def add_batch_axes(array: Any) -> Any:
        return array.reshape(*array.shape, *[1] * len(batch_shape))

    initial_tiles = np.where(board.get_tile_quadrants(rules.board_size) == 0, Kind.EMPTY, Kind.LOCKED)
    return State(
        seed=seed,
        step=fill_batch(0),
        day=fill_batch(0),
        hour=fill_batch(0),
        tiles=fill_batch(add_batch_axes(initial_tiles[:, None]), len(initial_tiles), PLAYER_COUNT),
        quadrants=fill_batch(1, PLAYER_COUNT),
        money=fill_batch(rules.starting_money, PLAYER_COUNT),
        shed=fill_batch(0, len(ITEMS), PLAYER_COUNT),
        seeds=fill_batch(0, len(CROPS), PLAYER_COUNT),
        units=fill_batch(1, PLAYER_COUNT),
        positions=fill_batch(board.get_start_position(rules.board_size), rules.max_units, PLAYER_COUNT),
        bags=fill_batch(0, rules.max_units, len(ITEMS), PLAYER_COUNT),
        surplus=fill_batch(0, len(PRODUCTS)),
        shops=fill_batch(add_batch_axes(shops) if shops.ndim == 1 else shops, MAX_SHOPS),
        fault=fill_batch(0, PLAYER_COUNT),
    )


@jax.jit
def step(rules: Rules, state: State, action: Action) -> State:
    """Return `state` after one turn of `action`. A game that is `done` does not change."""
    next_state, _ = step_with_report(rules, state, action)
    return next_state


@jax.jit
def step_with_report(rules: Rules, state: State, action: Action) -> tuple[State, Report]:
    """Return the result of `step` and a report of its effects. Under `jit`, unread fields cost nothing."""
    state.require_batch_last()
    for name, commands, row_count in (
        ("units", action.units, rules.max_units),
        ("orders", action.orders, rules.max_orders),
    ):
        expected_shape = (row_count, *state.money.shape)
        if commands.shape != expected_shape:
            raise VerdaxError(f"action.{name} has shape {commands.shape}, not {expected_shape}")
    action = action.replace(units=jnp.int32(action.units), orders=jnp.int32(action.orders))
    return _step_with_vmap_rule(rules, state, action)


def done(rules: Rules, state: State) -> Bool[Array, "*batch"]:
    """Return whether each game in `state` has reached its last step or has been stopped by a fault."""
    is_finished = state.step >= rules.last_step
    has_fault = sum_rows(jnp.moveaxis(state.fault, state.player_axis, 0)) != 0
    return is_finished | has_fault


def _step_flat_batch(rules: Rules, state: State, action: Action) -> tuple[State, Report]:
    """Run the phases of one step on exactly one batch axis."""
    is_playing = ~done(rules, state)
    report = _make_empty_report(state, action)

    state, report = units.apply_unit_commands(rules, state, report, action.units, is_playing)
    state, report = market.settle_orders(rules, state, report, action.orders, is_playing)
    state = town.apply_town_demand(rules, state, is_playing)
    state, report = _rot_plants(rules, state, report, is_playing)

    is_day_end = is_playing & (state.hour + 1 == rules.turns_per_day)
    with jax.named_scope("night"):
        state, report = branch_if(
            is_day_end.any(),
            lambda carry: end_of_day.end_day(rules, *carry, action.weeds, is_day_end),
            (state, report),
        )
    return _advance_clock(rules, state, is_day_end), report


def _rot_plants(
    rules: Rules, state: State, report: Report, is_playing: Bool[Array, " batch"]
) -> tuple[State, Report]:
    # Rot acts on every second step from hour 0, so with an even `turns_per_day` it skips all odd hours.
    is_in_phase = (state.hour % 2 == 0) | (rules.turns_per_day % 2 == 1)
    can_rot = is_playing & is_in_phase & (state.hour <= tiles.LAST_ROTTING_HOUR)

    def rot_tiles(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        before, _ = carry
        after = jnp.where(can_rot, tiles.apply_rot(before, state.hour, rules.turns_per_day), before)
        return after, (YIELD.get(before) - YIELD.get(after)).sum(axis=0, dtype=jnp.int32)

    next_tiles, rotted = rules.schedule.run_if_needed(can_rot.any(), rot_tiles, (state.tiles, report.rotted))
    return state.replace(tiles=next_tiles), report.replace(rotted=rotted)


def _advance_clock(rules: Rules, state: State, is_day_end: Bool[Array, " batch"]) -> State:
    # Evaluated again, so that a game that faulted in this step stays at this step.
    advances = ~done(rules, state)
    starts_day = advances & is_day_end
    return state.replace(
        step=state.step + advances,
        day=state.day + starts_day,
        hour=jnp.where(starts_day, 0, state.hour + advances),
    )


def _make_empty_report(state: State, action: Action) -> Report:
    player_zeros, slot_zeros = jnp.zeros_like(action.units[0]), jnp.zeros_like(action.orders)
    return Report(
        wasted=jnp.zeros(action.units.shape, bool),
        carried=jnp.zeros_like(action.units),
        filled=slot_zeros,
        value=slot_zeros,
        first_price=slot_zeros,
        last_price=slot_zeros,
        dumped=player_zeros,
        destroyed=jnp.zeros((len(ITEMS), *player_zeros.shape), jnp.int32),
        rotted=player_zeros,
        withered=player_zeros,
        escaped=player_zeros,
        sprouted=jnp.zeros(state.tiles.shape, bool),
    )


def _step_any_batch(rules: Rules, state: State, action: Action) -> tuple[State, Report]:
    """Flatten the batch axes into one, step, and restore them."""
    batch_shape = state.step.shape

    def flatten_batch(array: Array) -> Array:
        return array.reshape(*array.shape[: array.ndim - len(batch_shape)], math.prod(batch_shape))

    with jax.enable_x64(False):  # the rules rely on 32-bit integers, whatever the caller has enabled
        results = _step_flat_batch(rules, *jax.tree.map(flatten_batch, (state, action)))
    return jax.tree.map(lambda array: array.reshape((*array.shape[:-1], *batch_shape)), results)


_step_with_vmap_rule = custom_vmap(_step_any_batch)


@_step_with_vmap_rule.def_vmap
def _step_under_vmap(
    axis_size: int, in_batched: list[Any], rules: Rules, state: State, action: Action
) -> tuple[Any, Any]:
    """Turn the mapped axis into one more batch axis. A plain `vmap` would run both sides of every branch."""
    rules_batched, state_batched, action_batched = in_batched

    def move_mapped_axis_last(array: Array, is_batched: bool) -> Array:
        array = array if is_batched else jax.lax.broadcast(array, (axis_size,))
        return rules.schedule.fence_transpose(jnp.moveaxis(array, 0, -1))

    if any(jax.tree.leaves(rules_batched)):  # games under different rules cannot share a batch
        in_axes = jax.tree.map(lambda is_batched: 0 if is_batched else None, tuple(in_batched))
        results = jax.vmap(_step_any_batch, in_axes)(rules, state, action)
    else:
        state, action = jax.tree.map(move_mapped_axis_last, (state, action), (state_batched, action_batched))
        results = _step_with_vmap_rule(rules, state, action)
        results = jax.tree.map(lambda array: jnp.moveaxis(array, -1, 0), results)
    return results, jax.tree.map(lambda _: True, results)
