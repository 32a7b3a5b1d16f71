"""The report of `eval.py breakdown`."""

from collections.abc import Sequence

import msgspec
import numpy as np
from jaxtyping import Bool, Int

from verdax.arena.breakdown import charts, layout
from verdax.arena.breakdown.figures import (
    COST_KEYS,
    ENTRY_SIGNS,
    NET_INCOME_MATRIX,
    PRODUCT_KEYS,
    DailyFigures,
    Pair,
    compute_mean_prices,
    format_key,
    map_entries,
)
from verdax.arena.breakdown.gaps import Gap, find_gaps
from verdax.arena.games import MatchResults
from verdax.arena.games.ledger import Ledger
from verdax.arena.match import MatchDiagnostics, average_by_seed
from verdax.arena.pages import BaseReport, Chart, Page, PagePart, dollars
from verdax.envs.common.errors import VerdaxError
from verdax.envs.common.formatting import format_count
from verdax.envs.kaggriculture.configuration import MONEY_LIMIT

GameSelection = int | Sequence[int] | np.ndarray | None


class GameBreakdown(msgspec.Struct):
    """The totals of one game, in dollars: `starting_money` plus `revenue` minus `costs` is `money`."""

    game: int  # the index in the match
    seed: int
    seat: int  # of the first player
    recording: str | None  # its name, for a recorded game
    starting_money: int
    money: Pair[int]
    revenue: dict[str, Pair[int]]
    costs: dict[str, Pair[int]]


class Breakdown(BaseReport):
    """Both players' revenue and costs, as means per game. Each pair is the first player's, then the second's.

    `starting_money` plus `revenue` minus `costs` is `mean_money`.
    """

    players: Pair[str]
    games: int
    starting_money: float
    mean_money: Pair[float]
    revenue: dict[str, Pair[float]]  # by product, such as "WHEAT"
    costs: dict[str, Pair[float]]  # by order, such as "BUY_SEED WHEAT" or "HIRE"; positive
    volume: dict[str, Pair[float]]  # for the keys of both: items, hands or quadrants
    mean_price: dict[str, Pair[float | None]]  # likewise; None if nothing was traded
    gaps: list[Gap]  # their margins add up to the difference in `mean_money`
    by_day: DailyFigures
    results: list[GameBreakdown]
    troubles: MatchDiagnostics

    @classmethod
    def of(
        cls, results: MatchResults, first: str = "first", second: str = "second", games: GameSelection = None
    ) -> "Breakdown":
        """Break down the `results` of `play(..., record_ledger=True)` for the players `first` and `second`.

        `games` selects an index, several indices, or a mask such as `results.outcomes < 0`; by default all.
        """
        if results.ledger is None:
            raise VerdaxError("results has no ledger; call play with record_ledger=True")
        mask = _create_game_mask(games, len(results.fixtures))
        indices = np.flatnonzero(mask).tolist()
        game_totals = results.ledger.dollars.sum(axis=1, dtype=np.int64)  # [game, side, entry]
        game_breakdowns = [_break_down_game(results, results.ledger, game, game_totals) for game in indices]
        starting_money = float(np.mean([game.starting_money for game in game_breakdowns]))

        daily_volume, daily_dollars = (
            array.sum(axis=0, dtype=np.int64, where=mask[:, None, None, None]).swapaxes(0, 1) / len(indices)
            for array in results.ledger
        )  # [side, day, entry]
        first_money, second_money = (starting_money + (daily_dollars @ ENTRY_SIGNS).cumsum(axis=1)).tolist()
        by_day = DailyFigures(
            revenue=map_entries(daily_dollars, PRODUCT_KEYS),
            costs=map_entries(daily_dollars, COST_KEYS),
            volume=map_entries(daily_volume),
            mean_price=map_entries(compute_mean_prices(daily_dollars, daily_volume)),
            money=(first_money, second_money),
        )
        mean_dollars, mean_volume = game_totals[mask].mean(axis=0), daily_volume.sum(axis=1)
        margins = (game_totals[:, 0] - game_totals[:, 1]) @ NET_INCOME_MATRIX  # [game, category]
        seed_margins = np.stack([average_by_seed(results, column, mask) for column in margins.T], axis=1)
        return cls(
            players=(first, second),
            games=len(indices),
            starting_money=starting_money,
            mean_money=tuple(results.money[mask].mean(axis=0).tolist()),
            revenue=map_entries(mean_dollars, PRODUCT_KEYS),
            costs=map_entries(mean_dollars, COST_KEYS),
            volume=map_entries(mean_volume),
            mean_price=map_entries(compute_mean_prices(mean_dollars, mean_volume)),
            gaps=find_gaps(by_day, seed_margins),
            by_day=by_day,
            results=game_breakdowns,
            troubles=_select_diagnostics(results, (first, second), mask),
        )

    def offset_game_indices(self, offset: int) -> None:
        """Add `offset` to every game index, for results that are only a part of a match."""
        for game in self.results:
            game.game += offset
        for failure in self.troubles.failures:
            failure.game += offset
        self.troubles.collapsed = [game + offset for game in self.troubles.collapsed]

    def page(self) -> Page:
        """Lay out the summary, the revenue, the costs and the days, with a chart of each product sold."""
        summary = self.create_summary_page()
        sold_products = [product for product, revenue in self.revenue.items() if any(revenue)]
        sold_products.sort(key=lambda product: -sum(self.revenue[product]))
        parts: list[PagePart] = [
            *summary.parts,
            *layout.tabulate_entries("Revenue", self.revenue, self.volume, self.mean_price),
            *layout.tabulate_entries("Costs", self.costs, self.volume, self.mean_price),
            layout.tabulate_balance(self.starting_money, self.revenue, self.costs, self.mean_money),
            *map(self.create_product_chart, sold_products),
            charts.create_cost_chart(self.by_day, self.players),
            charts.create_money_chart(self.by_day, self.players),
            layout.tabulate_days(self.by_day),
        ]
        return Page(summary.title, parts)

    def create_summary_page(self) -> Page:
        """Lay out only where the gap opens."""
        first, second = self.players
        parts: list[PagePart] = [
            f"A is {first} and B is {second}. {self._describe_games()}",
            *self.troubles.format_paragraphs(),
            *layout.describe_gaps(self.gaps, self.by_day),
        ]
        if self.gaps:
            parts += [
                layout.tabulate_gaps(self.gaps),
                charts.create_gap_chart(self.gaps),
                charts.create_cumulative_gap_chart(self.by_day, self.gaps),
            ]
        return Page(f"{first} against {second}: {' against '.join(map(dollars, self.mean_money))}", parts)

    def create_product_page(self, product: str) -> Page:
        """Lay out the revenue, volume, mean price and costs of `product`, such as "CARROT", by day."""
        chart = self.create_product_chart(product)
        return Page(f"{format_key(product)} by day", [chart, layout.tabulate_product(self.by_day, product)])

    def create_product_chart(self, product: str) -> Chart:
        """Create the chart of `create_product_page`."""
        check_product(product)
        return charts.create_product_chart(self.by_day, product, self.players)

    def _describe_games(self) -> str:
        if self.games > 1:
            return f"Figures are means over {format_count(self.games, 'game')}."
        (game,) = self.results
        source = f"{game.recording}, seed {game.seed}" if game.recording else f"seed {game.seed}"
        return f"Game {game.game}: {source}, with A in seat {game.seat}."


def check_product(product: str) -> None:
    """Raise unless `product` is the official name of a product."""
    if product not in PRODUCT_KEYS:
        raise VerdaxError(f"product must be one of {', '.join(PRODUCT_KEYS)}, not {product!r}")


def _create_game_mask(games: GameSelection, game_count: int) -> Bool[np.ndarray, " game"]:
    mask = np.zeros(game_count, bool)
    try:
        mask[slice(None) if games is None else list(np.ravel(games))] = True
    except IndexError as error:
        raise VerdaxError(f"games must select from the match's {game_count:,} games: {error}") from None
    if not mask.any():
        raise VerdaxError(f"games selects none of the match's {game_count:,} games")
    return mask


def _break_down_game(
    results: MatchResults, ledger: Ledger, game: int, game_totals: Int[np.ndarray, "game side entry"]
) -> GameBreakdown:
    """Return the totals of `game`, or raise if they do not add up to its final money."""
    fixture, totals, money = results.fixtures[game], game_totals[game], results.money[game]
    starting_money = fixture.configuration.starting_money
    if ledger.dollars[game].max() >= MONEY_LIMIT or (starting_money + totals @ ENTRY_SIGNS != money).any():
        raise VerdaxError(
            f"Cannot break down game {game} ({fixture.name}): a player's money, or one day's total for one "
            f"kind of order, reached the limit of {dollars(MONEY_LIMIT)}"
        )
    return GameBreakdown(
        game=game,
        seed=fixture.seed,
        seat=fixture.seat,
        recording=fixture.recording.name if fixture.recording else None,
        starting_money=starting_money,
        money=tuple(money.tolist()),
        revenue=map_entries(totals, PRODUCT_KEYS),
        costs=map_entries(totals, COST_KEYS),
    )


def _select_diagnostics(
    results: MatchResults, players: Pair[str], mask: Bool[np.ndarray, " game"]
) -> MatchDiagnostics:
    """Return the diagnostics of the games in `mask`."""
    diagnostics = MatchDiagnostics.from_matches((results, *players))
    return msgspec.structs.replace(
        diagnostics,
        failures=[failure for failure in diagnostics.failures if mask[failure.game]],
        ghosts=int(mask.sum()) if diagnostics.ghosts else 0,
        collapsed=[game for game in diagnostics.collapsed if mask[game]],
        most_lent=int(results.peak_debt[mask].max()),
    )
