"""The sentences and tables of a breakdown, in which the first player is A and the second is B."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from verdax.arena.breakdown.figures import CATEGORIES, PRODUCT_KEYS, DailyFigures, Pair, format_key
from verdax.arena.breakdown.gaps import Gap
from verdax.arena.pages import TableRows, dollars
from verdax.arena.reporting.statistics import format_interval

SIDE_LABELS = "A", "B"
_MAX_DESCRIBED_GAPS = 2  # in the leader's favor; one in the other player's may follow
_MIN_DESCRIBED_FRACTION = 0.25  # of the first gap


def describe_gaps(gaps: Sequence[Gap], daily: DailyFigures) -> list[str]:
    """Return paragraphs on the margin and on the largest of `gaps`."""
    if not gaps:
        return ["There is no gap: both players have the same net income from every product and cost."]
    margins = np.subtract(*daily.money)  # by day
    leader = SIDE_LABELS[gaps[0].margin < 0]
    paragraphs = ["The players end level."]
    if round(margins[-1]):
        lead_day = np.flatnonzero(margins * margins[-1] <= 0).max(initial=-1) + 1
        paragraphs = [
            f"{leader} ends {dollars(abs(margins[-1]))} ahead, and leads in money from day {lead_day} on."
        ]

    paragraphs.append(_describe_gap(gaps[0], daily, "The gap opens in"))
    fractions = [gap.margin / gaps[0].margin for gap in gaps]
    for gap, fraction in zip(gaps[1:_MAX_DESCRIBED_GAPS], fractions[1:], strict=False):
        if fraction >= _MIN_DESCRIBED_FRACTION:
            paragraphs.append(_describe_gap(gap, daily, "It widens in"))
    if fractions[-1] <= -_MIN_DESCRIBED_FRACTION:
        paragraphs.append(_describe_gap(gaps[-1], daily, "It narrows in"))
    return paragraphs


def _describe_gap(gap: Gap, daily: DailyFigures, prefix: str) -> str:
    first_day, last_day = gap.days
    days = f"day {first_day}" if first_day == last_day else f"days {first_day} to {last_day}"
    summary = (
        f"{prefix} {format_key(gap.name).lower()}, on {days}: "
        f"{SIDE_LABELS[gap.margin < 0]} nets {dollars(abs(gap.margin))} more over the game"
    )
    if gap.interval and gap.interval[0] <= 0 <= gap.interval[1]:
        summary += ", which may be chance"
    details = []
    for side, label in enumerate(SIDE_LABELS):
        detail = f"spent {dollars(daily.compute_category_costs(gap.name)[side].sum())}"
        if gap.name in PRODUCT_KEYS:
            revenue, volume = sum(daily.revenue[gap.name][side]), sum(daily.volume[gap.name][side])
            sales = "none"
            if volume:
                item_count = _create_volume_formatter(volume)(volume)
                sales = f"{item_count} at {_format_price(revenue / volume)} for {dollars(revenue)}"
            detail = f"sold {sales} and {detail}"
        details.append(f"{label} {detail}")
    return f"{summary}.\n{'; '.join(details)}."


def tabulate_gaps(gaps: Sequence[Gap]) -> TableRows:
    """Tabulate `gaps`, with their total."""
    amounts = np.array([(gap.margin, gap.volume_effect, gap.price_effect, gap.cost_effect) for gap in gaps])
    rows = [["A minus B ($)", "Net", "By volume", "By price", "By costs", "Days", "95% interval"]]
    for gap, gap_amounts in zip(gaps, amounts, strict=True):
        days = " to ".join(map(str, dict.fromkeys(gap.days)))
        interval = format_interval(gap.interval, "+z,.0f")
        rows.append([format_key(gap.name), *map(_format_difference, gap_amounts), days, interval])
    rows.append(["Total", *map(_format_difference, amounts.sum(axis=0)), "", ""])
    return rows if gaps[0].interval else [row[:-1] for row in rows]


def tabulate_entries(
    title: str,
    amounts: Mapping[str, Pair[float]],
    volume: Mapping[str, Pair[float]],
    mean_price: Mapping[str, Pair[float | None]],
) -> list[TableRows | str]:
    """Return the page parts for the revenue or costs in `amounts`: a table of those that are not 0."""
    format_volume = _create_volume_formatter([volume[key] for key in amounts])
    rows = [
        [
            format_key(key),
            *map(dollars, pair),
            *map(format_volume, volume[key]),
            *map(_format_price, mean_price[key]),
        ]
        for key, pair in amounts.items()
        if any(volume[key])
    ]
    if not rows:
        return [f"{title}: none."]
    return [[[title, *SIDE_LABELS, *_create_headers("volume", "price")], *rows]]


def tabulate_balance(
    starting_money: float,
    revenue: Mapping[str, Pair[float]],
    costs: Mapping[str, Pair[float]],
    final_money: Pair[float],
) -> TableRows:
    """Tabulate how `starting_money`, `revenue` and `costs` add up to `final_money`."""
    return [
        ["Balance", *SIDE_LABELS],
        ["Starting money", dollars(starting_money), dollars(starting_money)],
        ["Revenue", *map(dollars, np.sum(list(revenue.values()), axis=0))],
        ["Costs", *map(dollars, -np.sum(list(costs.values()), axis=0))],
        ["Final money", *map(dollars, final_money)],
    ]


def tabulate_days(daily: DailyFigures) -> TableRows:
    """Tabulate each day's totals, and the category with that day's largest gap."""
    revenue, costs = (np.sum(list(amounts.values()), axis=0) for amounts in (daily.revenue, daily.costs))
    totals = np.concatenate([revenue, costs, daily.money]).T  # [day, column]
    rows = [["Day", *_create_headers("revenue", "costs", "money"), "Largest A - B"]]
    for day, margins in enumerate(daily.compute_margins()):
        index = np.abs(margins).argmax()
        largest = f"{format_key(CATEGORIES[index])} {margins[index]:+,.0f}" if round(margins[index]) else "-"
        rows.append([str(day), *map(dollars, totals[day]), largest])
    return rows


def tabulate_product(daily: DailyFigures, product: str) -> TableRows | str:
    """Tabulate `product` on each day on which either player sold it or spent money on it."""
    costs = daily.compute_category_costs(product)
    format_volume = _create_volume_formatter(daily.volume[product])
    rows = [
        [
            str(day),
            *(dollars(revenue[day]) for revenue in daily.revenue[product]),
            *(format_volume(volume[day]) for volume in daily.volume[product]),
            *(_format_price(prices[day]) for prices in daily.mean_price[product]),
            *map(dollars, costs[:, day]),
        ]
        for day in np.flatnonzero((costs + daily.volume[product]).any(axis=0))
    ]
    if not rows:
        return "Neither player traded it."
    return [["Day", *_create_headers("revenue", "volume", "price", "costs")], *rows]


def _create_headers(*names: str) -> list[str]:
    return [f"{label} {name}" for name in names for label in SIDE_LABELS]


def _format_difference(amount: float) -> str:
    return f"{amount:+,.0f}" if round(amount) else "0"


def _create_volume_formatter(volumes: ArrayLike) -> Callable[[float], str]:
    """Return a function that formats any of `volumes`, with decimals only if one of them needs some."""
    return ("{:,.2f}" if np.mod(volumes, 1).any() else "{:,.0f}").format


def _format_price(price: float | None) -> str:
    return "-" if price is None else f"${price:,.2f}"
