"""The report of money grouped by the first shop that opens."""

import msgspec
import numpy as np

from verdax.arena.games import MatchResults
from verdax.arena.match import MatchDiagnostics, average_by_seed
from verdax.arena.pages import BaseReport, Page, dollars, interval_chart
from verdax.arena.reporting.statistics import Interval, compute_mean_interval, format_interval
from verdax.envs.kaggriculture.catalog import NO_SHOP, SHOPS
from verdax.envs.kaggriculture.rendering import format_label


class ShopMoney(msgspec.Struct):
    """The money in the games whose first shop is `shop`."""

    shop: str
    games: int
    money: tuple[float, float]  # the first player's mean over the seeds, then the second's
    combined: float  # the sum of `money`
    interval: Interval | None  # of `combined`


class FirstShops(BaseReport):
    """The report of `eval.py shops`."""

    players: tuple[str, str]
    shops: list[ShopMoney]  # in descending order of `combined`
    troubles: MatchDiagnostics

    @classmethod
    def of(cls, results: MatchResults, first: str = "first", second: str = "second") -> "FirstShops":
        """Group the `results` of the players named `first` and `second` by first shop."""
        shops = []
        for shop_index, name in [*enumerate(SHOPS), (NO_SHOP, "NONE")]:
            game_mask = results.shops[:, 0] == shop_index
            if not game_mask.any():
                continue
            seed_means = np.array([average_by_seed(results, money, game_mask) for money in results.money.T])
            combined = seed_means.sum(axis=0)
            shops.append(
                ShopMoney(
                    shop=name,
                    games=int(game_mask.sum()),
                    money=tuple(seed_means.mean(axis=1).tolist()),
                    combined=combined.mean().item(),
                    interval=compute_mean_interval(combined),
                )
            )
        shops.sort(key=lambda shop: -shop.combined)
        return cls((first, second), shops, MatchDiagnostics.from_matches((results, first, second)))

    def page(self) -> Page:
        """Lay out a table and a chart with one row per shop."""
        labels = [format_label(shop.shop) for shop in self.shops]
        table = [["First shop", "Games", *self.players, "Combined", "95% interval"]]
        for label, shop in zip(labels, self.shops, strict=True):
            amounts = map(dollars, (*shop.money, shop.combined))
            table.append([label, f"{shop.games:,}", *amounts, format_interval(shop.interval, ",.0f")])
        means, intervals = [shop.combined for shop in self.shops], [shop.interval for shop in self.shops]
        chart = interval_chart("Both players' money", "Mean ($)", labels, means, intervals)
        title = f"Money by first shop: {' against '.join(self.players)}"
        return Page(title, [table, *self.troubles.format_paragraphs(), chart])
