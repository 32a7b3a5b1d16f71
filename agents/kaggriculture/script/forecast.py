"""Forecasts of both farms' supply and of the town's demand."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Int

from verdax.agents.kaggriculture.script.arithmetic import (
    FIXED_POINT_SCALE,
    divide_to_int,
    multiply_matrices,
    to_column,
)
from verdax.agents.kaggriculture.script.context import Context, PerGame, PerProduct
from verdax.agents.kaggriculture.script.yield_tables import (
    HORIZON,
    KIND_COUNT,
    LIFESPANS,
    STAGE_COUNT,
    compute_item_flows,
    get_growth_stage,
)
from verdax.envs.kaggriculture.array_ops import sum_rows
from verdax.envs.kaggriculture.bitfields import KIND, YIELD, BitField
from verdax.envs.kaggriculture.catalog import MAX_SHOPS, SPECIES
from verdax.envs.kaggriculture.engine import tiles, town

# Two counters in one integer, so that one scatter accumulates both.
_TILE_COUNT, _RIPE_COUNT = BitField(0, 12), BitField(12, 16)
_BIN_COUNT = KIND_COUNT * STAGE_COUNT
_ITEM_FLOWS = np.stack([compute_item_flows(kind, STAGE_COUNT + HORIZON, replanted=True) for kind in SPECIES])
CENTRE_DEMAND_COLUMN = to_column(town.CENTRE_DEMAND)


class MarketForecast(NamedTuple):
    """The statistics of both farms and of the town that determine future supply and demand."""

    tile_counts: Int[Array, "kind stage farm batch"]
    ripe: Int[Array, "product farm batch"]  # unharvested items on the tiles
    shop_demand: PerProduct  # items that the open shops take at each purchase

    def sum_supply(self, day_ranges: Sequence[range]) -> Int[Array, "range product farm batch"]:
        """Sum the supply over each of `day_ranges`. Day 0 is excluded, as today's supply is `ripe`."""

        def sum_flows(days: range, stage: int) -> Int[np.ndarray, "kind product"]:
            return _ITEM_FLOWS[:, [stage + day for day in days if day]].sum(axis=1)

        weights = np.array([[sum_flows(days, stage) for stage in range(STAGE_COUNT)] for days in day_ranges])
        weights = weights.transpose(0, 3, 2, 1).reshape(-1, _BIN_COUNT)  # [range * product, kind * stage]
        supply = multiply_matrices(weights, self.tile_counts.reshape(_BIN_COUNT, *self.tile_counts.shape[2:]))
        return supply.reshape(len(day_ranges), *self.ripe.shape)


def forecast_market(context: Context) -> MarketForecast:
    """Count both farms' tiles in `context` by kind and growth stage, and read the open shops' demand."""
    farm_tiles = context.observation.tiles
    farm_count, _, batch_size = farm_tiles.shape
    column_count = farm_count * batch_size

    def compute_histogram_entries() -> tuple[Array, Array]:
        kind, stage = KIND.get(farm_tiles), get_growth_stage(farm_tiles)
        is_ripe = (tiles.get_species_value("interval", farm_tiles) > 0) | (
            stage >= jnp.asarray(LIFESPANS)[kind]
        )
        # One extra bin takes the tiles on which nothing lives.
        bin_index = jnp.where(tiles.is_alive(farm_tiles), kind * STAGE_COUNT + stage, _BIN_COUNT)
        column_index = np.arange(column_count, dtype=np.int32).reshape(farm_count, 1, batch_size)
        indices = (bin_index * column_count + column_index).ravel()
        return indices, (_TILE_COUNT.pack(1) | _RIPE_COUNT.pack(is_ripe * YIELD.get(farm_tiles))).ravel()

    indices, increments = context.rules.schedule.materialize_result(compute_histogram_entries)
    histogram = jnp.zeros((_BIN_COUNT + 1) * column_count, jnp.int32)
    histogram = histogram.at[indices].add(increments, mode="promise_in_bounds", wrap_negative_indices=False)
    histogram = histogram[: _BIN_COUNT * column_count].reshape(
        KIND_COUNT, STAGE_COUNT, farm_count, batch_size
    )
    ripe = sum_rows(_RIPE_COUNT.get(histogram).swapaxes(0, 1))
    return MarketForecast(
        tile_counts=_TILE_COUNT.get(histogram),
        ripe=jnp.pad(ripe, ((0, 1), (0, 0), (0, 0))),  # no kind has fertilizer as its product
        shop_demand=town.get_shop_demand(context.observation.shops),
    )


def forecast_daily_demand(
    context: Context, forecast: MarketForecast, days_ahead: PerGame | int
) -> tuple[Array, Array]:
    """Return the daily demand in `days_ahead` days, in fixed-point items per product and game.

    The first array is the demand of today's town, and the second the mean demand of the shops not yet open.
    """
    rules, observation = context.rules, context.observation
    known = divide_to_int(
        FIXED_POINT_SCALE * rules.turns_per_day * forecast.shop_demand, rules.shop_buying_interval
    )
    known += CENTRE_DEMAND_COLUMN * divide_to_int(
        FIXED_POINT_SCALE * rules.turns_per_day, rules.centre_buying_interval
    )
    shop_count = jnp.minimum((observation.day + days_ahead) // rules.shop_opening_interval, MAX_SHOPS)
    unopened_count = shop_count - sum_rows(observation.shops >= 0)
    mean_shop_demand = to_column(FIXED_POINT_SCALE * town.SHOP_DEMANDS.mean(axis=0))
    unopened = divide_to_int(
        unopened_count * rules.turns_per_day * mean_shop_demand, rules.shop_buying_interval
    )
    return known, unopened
