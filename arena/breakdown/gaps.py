"""Attributing the margin between two players to categories and days."""

import msgspec
import numpy as np
from jaxtyping import Float

from verdax.arena.breakdown.figures import CATEGORIES, DailyFigures, Pair
from verdax.arena.reporting.statistics import Interval, compute_mean_interval

WINDOW_FRACTION = 0.8  # of a gap, which its `days` must contain
_MIN_GAP = 1e-9  # dollars; anything smaller is rounding error


class Gap(msgspec.Struct):
    """The part of the margin that one category explains. Amounts are the first player's minus the second's.

    `volume_effect`, `price_effect` and `cost_effect` add up to `margin`.
    """

    name: str  # a product, HIRE or BUY_LAND
    margin: float  # in revenue less costs, as a mean per game
    interval: Interval | None  # of `margin`, with one sample per seed
    days: Pair[int]  # the first and last day on which it opens, from `find_shortest_window`
    margin_in_days: float
    volume_effect: float  # the difference in items sold, at the average of both players' mean prices
    price_effect: float  # the difference in mean price, at the average of their volumes
    cost_effect: float  # positive if the first player paid less


def find_gaps(daily: DailyFigures, seed_margins: Float[np.ndarray, "seed category"]) -> list[Gap]:
    """Return the categories in which the players of `daily` differ, most favorable to the leader first.

    `seed_margins` has the mean margin of each seed, for the intervals.
    """
    gaps = []
    for name, margins, samples in zip(CATEGORIES, daily.compute_margins().T, seed_margins.T, strict=True):
        margin = float(margins.sum())
        if abs(margin) < _MIN_GAP:
            continue
        first_day, last_day = find_shortest_window(margins)
        first_costs, second_costs = daily.compute_category_costs(name).sum(axis=1).tolist()
        volume_effect, price_effect = _split_revenue_gap(daily, name) if name in daily.revenue else (0.0, 0.0)
        gaps.append(
            Gap(
                name,
                margin,
                interval=compute_mean_interval(samples),
                days=(first_day, last_day),
                margin_in_days=float(margins[first_day : last_day + 1].sum()),
                volume_effect=volume_effect,
                price_effect=price_effect,
                cost_effect=second_costs - first_costs,
            )
        )
    is_first_ahead = sum(gap.margin for gap in gaps) >= _MIN_GAP
    return sorted(gaps, key=lambda gap: gap.margin, reverse=is_first_ahead)


def find_shortest_window(margins: Float[np.ndarray, " day"]) -> Pair[int]:
    """Return the first and last of the fewest consecutive days with WINDOW_FRACTION of the sum of `margins`.

    A gain that later days reverse, such as a sale one day before the opponent's, does not count. Of several
    windows, it returns the one with the largest fraction. The sum must not be 0.
    """
    suffix_minima = np.minimum.accumulate((margins.cumsum() / margins.sum())[::-1])[::-1]
    cumulative_fractions = np.append(0, suffix_minima.clip(0))
    for length in range(1, len(margins)):
        fractions = cumulative_fractions[length:] - cumulative_fractions[:-length]
        if fractions.max() >= WINDOW_FRACTION:
            first_day = int(fractions.argmax())
            return first_day, first_day + length - 1
    return 0, len(margins) - 1


def _split_revenue_gap(daily: DailyFigures, product: str) -> tuple[float, float]:
    """Split the difference in the revenue from `product` into a volume effect and a price effect."""
    revenue, volume = np.sum(daily.revenue[product], axis=1), np.sum(daily.volume[product], axis=1)
    price_effect = 0.0
    if volume.all():  # otherwise one player has no price
        first_price, second_price = revenue / volume
        price_effect = float((first_price - second_price) * volume.mean())
    return float(revenue[0] - revenue[1]) - price_effect, price_effect
