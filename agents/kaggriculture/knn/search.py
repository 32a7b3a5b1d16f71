"""Nearest-neighbour search for the tape to continue.

The farm's tiles have the largest weight, then the shops, then stocks and prices. So among tapes with the
same farm, the town and the market decide. If there is no such tape, a few different tiles are accepted.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Int

from verdax.agents.kaggriculture.knn.features import (
    StockFeatures,
    extract_layout_features,
    extract_stock_features,
)
from verdax.agents.kaggriculture.knn.tape_index import TapeFeatures
from verdax.envs.common.schedule import anywhere, branch_if
from verdax.envs.kaggriculture.array_ops import is_member, sum_rows
from verdax.envs.kaggriculture.bitfields import KIND
from verdax.envs.kaggriculture.catalog import Item, Kind
from verdax.envs.kaggriculture.engine import town
from verdax.envs.kaggriculture.observation import OPPONENT, OWN, Observation

_PRICE_HISTORY_TURNS = 4  # over which the price trend is measured
_UNUSED_KINDS = Kind.EMPTY, Kind.WEED
_NO_TAPE = -1
_MASKED_DISTANCE = 2**31 - 1

# What one difference adds to a tape's distance. A dollar of price adds 1.
_TILE_KIND_WEIGHT = 2000
_SOWING_DAY_WEIGHT = 1000
_DEMAND_WEIGHT = 300  # an item that the shops take at each purchase
_ANIMAL_WEIGHT = 300  # bought and not yet placed
_WEED_WEIGHT = 100
_SHOP_WEIGHT = 100
_HAND_WEIGHT = 100
_TAPE_SWITCH_WEIGHT = 50  # for any tape but the current one
_SEED_WEIGHT = 20
_OPPONENT_TILE_WEIGHT = 10
_PRODUCT_WEIGHT = 5
_PRICE_TREND_WEIGHT = 2  # per dollar


class SearchState(NamedTuple):
    """What the search carries from turn to turn."""

    tape: Int[Array, ""]  # the index of the current tape
    tape_mask: Bool[Array, " tape"]  # the tapes that may be selected
    layout_distances: Int[Array, " tape"]  # as of the day start
    recent_prices: Int[Array, "turn product"]  # oldest first


def init_search_state(observation: Observation, tape_count: int) -> SearchState:
    """Return the state before the first turn, at `observation`, with all `tape_count` tapes allowed."""
    recent_prices = jnp.tile(extract_stock_features(observation).prices, (_PRICE_HISTORY_TURNS, 1))
    return SearchState(
        jnp.int32(_NO_TAPE), jnp.ones(tape_count, bool), jnp.zeros(tape_count, jnp.int32), recent_prices
    )


def find_nearest_tape(tapes: TapeFeatures, state: SearchState, observation: Observation) -> SearchState:
    """Return the successor of `state`, whose `tape` is the nearest of `tapes` to `observation`.

    After a day's first turn, only a tape whose units have done the same so far can replace the current one.
    """
    is_unconstrained = (observation.hour == 0) | (state.tape == _NO_TAPE)
    layout_distances = branch_if(
        anywhere(is_unconstrained),
        lambda cached: jnp.where(is_unconstrained, _compute_layout_distances(tapes, observation), cached),
        state.layout_distances,
    )
    stock, step = extract_stock_features(observation), observation.step
    tape_indices = jnp.arange(len(state.tape_mask))
    history_hashes = tapes.history_hashes[step]
    distances = layout_distances + _compute_stock_distances(tapes, step, stock, state.recent_prices[0])
    distances += _TAPE_SWITCH_WEIGHT * (tape_indices != state.tape)
    is_candidate = state.tape_mask & (is_unconstrained | (history_hashes == history_hashes[state.tape]))
    distances = jnp.where(is_candidate, distances, _MASKED_DISTANCE)
    tape = jnp.where(
        distances == distances.min(), tape_indices, len(tape_indices)
    ).min()  # faster than argmin
    recent_prices = jnp.concatenate([state.recent_prices[1:], stock.prices[None]])
    return SearchState(tape, state.tape_mask, layout_distances, recent_prices)


def _compute_layout_distances(tapes: TapeFeatures, observation: Observation) -> Int[Array, " tape"]:
    layout = extract_layout_features(observation)

    # One tile at a time, as all tiles of all tapes for a block of games would take hundreds of megabytes.
    def add_tile_distance(index: Int[Array, ""], distances: Int[Array, " tape"]) -> Int[Array, " tape"]:
        actual, recorded = layout.tiles[:, index, None], tapes.layouts.tiles[observation.day, :, index]
        actual_kind, recorded_kind = KIND.get(actual[OWN]), KIND.get(recorded[OWN])
        differs = actual != recorded
        both_unused = is_member(_UNUSED_KINDS, jnp.int32(actual_kind))
        both_unused &= is_member(_UNUSED_KINDS, jnp.int32(recorded_kind))
        weight = jnp.where(actual_kind == recorded_kind, _SOWING_DAY_WEIGHT, _TILE_KIND_WEIGHT)
        weight = jnp.where(both_unused, _WEED_WEIGHT, weight)
        return distances + differs[OWN] * weight + differs[OPPONENT] * _OPPONENT_TILE_WEIGHT

    shops, recorded_shops = jnp.int32(layout.shops[:, None]), jnp.int32(tapes.layouts.shops[observation.day])
    town_distances = _DEMAND_WEIGHT * _compute_l1_distances(
        town.get_shop_demand(shops), town.get_shop_demand(recorded_shops)
    )
    town_distances += _SHOP_WEIGHT * sum_rows(shops != recorded_shops)
    return lax.fori_loop(0, layout.tiles.shape[-1], add_tile_distance, town_distances)


def _compute_stock_distances(
    tapes: TapeFeatures, step: Int[Array, ""], stock: StockFeatures, earlier_prices: Int[Array, " product"]
) -> Int[Array, " tape"]:
    actual = StockFeatures(*(feature[..., None] for feature in stock))
    recorded = StockFeatures(*(feature[step] for feature in tapes.stocks))
    recorded_trend = recorded.prices - tapes.stocks.prices[jnp.maximum(step - _PRICE_HISTORY_TURNS, 0)]
    return (
        _PRODUCT_WEIGHT * _compute_l1_distances(actual.items[: Item.GOOSE], recorded.items[: Item.GOOSE])
        + _ANIMAL_WEIGHT * _compute_l1_distances(actual.items[Item.GOOSE :], recorded.items[Item.GOOSE :])
        + _SEED_WEIGHT * _compute_l1_distances(actual.seeds, recorded.seeds)
        + _HAND_WEIGHT * jnp.abs(jnp.int32(actual.units) - recorded.units)
        + _compute_l1_distances(actual.prices, recorded.prices)
        + _PRICE_TREND_WEIGHT * _compute_l1_distances(actual.prices - earlier_prices[:, None], recorded_trend)
    )


def _compute_l1_distances(
    actual: Int[Array, "feature 1"], recorded: Int[Array, "feature tape"]
) -> Int[Array, " tape"]:
    return sum_rows(jnp.abs(jnp.int32(actual) - recorded))
