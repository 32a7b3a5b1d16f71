"""Price tables. They are computed on the host in float64, because float32 rounds a few prices wrongly."""

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jaxtyping import Bool, Float, Int

from verdax.envs.common.errors import VerdaxError
from verdax.envs.kaggriculture.catalog import MAX_SHOPS, PLAYER_COUNT, TRADED_ITEMS, Trade
from verdax.envs.kaggriculture.configuration import MONEY_LIMIT, Configuration, PriceCurve

PRICE_FLOOR = 1  # dollars
DUMP_PRICE = 5  # dollars; a sale at this price or less counts in `Report.dumped`
MAX_SURPLUS = 2**19  # in either direction
_PADDING = 2  # columns; `sum_prices` reads this far past the ends of a run


class PriceTable(struct.PyTreeNode):
    """Each product's price at each surplus, which is the market's stock minus its opening stock."""

    prices: Int[Array, "product width"]  # dollars, clipped to MONEY_LIMIT
    # prefix_sums[s - 1, product, i] sums the prices at i - s, i - 2s, ... It wraps; differences are exact.
    prefix_sums: Int[Array, "2 product width"]
    origin: Int[Array, ""]  # the column of surplus 0
    floor_surplus: Int[Array, " product"]  # the lowest surplus at which a monotonic price is PRICE_FLOOR
    dump_surplus: Int[Array, " product"]  # the lowest at which it is DUMP_PRICE or less
    is_monotonic: Bool[Array, ""]  # whether no price ever rises with the stock

    def is_in_range(self, surplus: Int[Array, "*shape"]) -> Bool[Array, "*shape"]:
        """Return whether the table covers `surplus`."""
        column = surplus + self.origin
        return (column >= _PADDING) & (column < self.prices.shape[1] - _PADDING)

    def get_price(self, product: Int[Array, "*shape"], surplus: Int[Array, "*shape"]) -> Int[Array, "*shape"]:
        """Return the price of `product` at `surplus`, which is clipped to the table's range."""
        return _take_flat(self.prices, self._get_flat_index(product, surplus))

    def sum_prices(
        self,
        product: Int[Array, "*shape"],
        surplus: Int[Array, "*shape"],
        stride: Int[Array, "*shape"],
        count: Int[Array, "*shape"],
    ) -> Int[Array, "*shape"]:
        """Sum `count` prices of `product`, from `surplus` in steps of `stride`, which is ±1 or ±2."""
        start = self._get_flat_index(product, surplus) + jnp.where(jnp.abs(stride) == 2, self.prices.size, 0)
        start -= jnp.minimum(stride, 0)
        return jnp.sign(stride) * (
            _take_flat(self.prefix_sums, start + stride * count) - _take_flat(self.prefix_sums, start)
        )

    def _get_flat_index(
        self, product: Int[Array, "*shape"], surplus: Int[Array, "*shape"]
    ) -> Int[Array, "*shape"]:
        width = self.prices.shape[1]
        return product * width + jnp.clip(self.origin + surplus, 0, width - 1)


def _take_flat(table: Int[Array, "..."], flat_index: Int[Array, "*shape"]) -> Int[Array, "*shape"]:
    return table.ravel().at[flat_index].get(mode="clip", wrap_negative_indices=False)


def build_price_table(configuration: Configuration, budget: int) -> PriceTable:
    """Tabulate the prices under `configuration`, up to MAX_SURPLUS in either direction.

    The table covers all that the town can consume, the farms can produce and `budget` dollars each can buy.
    """
    curves = configuration.get_price_curves()
    max_shortage = _get_max_town_demand(configuration) + _get_max_purchase(configuration, budget)
    # No tile averages more than 2 items a day.
    max_production = 2 * PLAYER_COUNT * configuration.board_size**2 * configuration.day_count
    origin = min(max_shortage, MAX_SURPLUS) + _PADDING
    # A power of two lets similar configurations share one compiled program.
    width = 1 << (origin + min(max_production, MAX_SURPLUS) + _PADDING).bit_length()
    prices = np.stack([_compute_prices(curve, np.arange(width) - origin) for curve in curves])

    prefix_sums = np.zeros((2, *prices.shape), np.int32)
    for stride in (1, 2):
        for phase in range(stride):
            earlier = prices[:, phase:-stride:stride]
            prefix_sums[stride - 1, :, phase + stride :: stride] = earlier.cumsum(axis=1, dtype=np.int32)
    return PriceTable(
        prices=jnp.asarray(prices),
        prefix_sums=jnp.asarray(prefix_sums),
        origin=jnp.asarray(np.int32(origin)),
        floor_surplus=jnp.asarray((prices > PRICE_FLOOR).sum(axis=1, dtype=np.int32) - origin),
        dump_surplus=jnp.asarray((prices > DUMP_PRICE).sum(axis=1, dtype=np.int32) - origin),
        is_monotonic=jnp.asarray((np.diff(prices) <= 0).all()),
    )


def _get_max_town_demand(configuration: Configuration) -> int:
    """Return an upper bound on the amount of one product that the town consumes in a game."""
    shop_purchases = configuration.transition_count // configuration.town_shop_sell_interval + 1
    centre_purchases = configuration.transition_count // configuration.town_center_sell_interval + 1
    return 2 * MAX_SHOPS * shop_purchases + centre_purchases


def _get_max_purchase(configuration: Configuration, budget: int) -> int:
    """Return an upper bound on the amount of one product that both players can buy with `budget` each."""
    max_stored = min(PLAYER_COUNT * configuration.shed_capacity * configuration.transition_count, MAX_SURPLUS)
    curves = configuration.get_price_curves()
    affordable_counts = []
    for item in TRADED_ITEMS[Trade.BUY_PRODUCT]:
        cumulative_cost = _compute_prices(curves[item], -np.arange(max_stored)).cumsum(dtype=np.int64)
        affordable_counts.append(int(np.searchsorted(cumulative_cost, PLAYER_COUNT * budget)))
    return max(affordable_counts) + 1


def _compute_prices(curve: PriceCurve, surplus: Int[np.ndarray, " n"]) -> Int[np.ndarray, " n"]:
    """Evaluate `curve` at each `surplus`.

    On each side of surplus 0, the price deviates from `base` by that side's shape function, scaled so that
    the deviation is `target * base` at a distance of `T`.
    """
    prices = np.empty(surplus.shape)
    for side_mask, sign, shape_name, target in (
        (surplus < 0, 1, curve.below_func, curve.below_target),
        (surplus >= 0, -1, curve.above_func, curve.above_target),
    ):
        distance = np.abs(surplus[side_mask]) * 1.0
        with np.errstate(all="ignore"):
            scale = target * curve.base / _evaluate_shape(shape_name, np.array([float(curve.T)]), curve.T)
            prices[side_mask] = curve.base + sign * scale * _evaluate_shape(shape_name, distance, curve.T)
    if not np.isfinite(prices).all():
        raise VerdaxError(f"Invalid configuration: marketParams give a non-finite price for {curve}")
    return np.rint(prices).clip(PRICE_FLOOR, MONEY_LIMIT).astype(np.int32)


def _evaluate_shape(name: str, distance: Float[np.ndarray, " n"], knee: float) -> Float[np.ndarray, " n"]:
    match name:
        case "sq":
            return distance * distance
        case "sqrt":
            return np.sqrt(distance)
        case "log":
            return _map_scalar_function(math.log, 1.0 + distance)
        case "log10":
            return _map_scalar_function(math.log10, 1.0 + distance)
        case "hinge":
            past_knee = np.maximum(distance / knee - 1.0, 0.0)
            return distance / knee + 8.0 * _map_scalar_function(lambda x: x**2, past_knee)
        case _:  # the official engine treats any other name as "linear"
            return distance


def _map_scalar_function(
    function: Callable[[float], float], values: Float[np.ndarray, " n"]
) -> Float[np.ndarray, " n"]:
    # NumPy's own functions can differ from Python's in the last bit, which decides a tie in rounding.
    return np.fromiter(map(function, values.tolist()), float, len(values))
