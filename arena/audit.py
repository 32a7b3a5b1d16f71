"""The report of one player's wasted actions and lost goods."""

from functools import partial
from typing import Any, NamedTuple

import msgspec

from verdax.arena.games import MatchResults
from verdax.arena.games.match_step import PlayerCounters
from verdax.arena.match import MatchDiagnostics, average_by_seed
from verdax.arena.pages import BaseReport, Chart, Page, TableRows, dollars
from verdax.arena.reporting.statistics import Interval, compute_nonnegative_interval, format_interval
from verdax.envs.common.formatting import format_count


class LossCounter(NamedTuple):
    """How to present a field of `PlayerCounters` that counts a loss."""

    label: str
    denominator: str | None = None  # the counter of which it is a fraction


LOSS_COUNTERS = {
    "wasted": LossCounter("Unit actions that did nothing", "commands"),
    "failed": LossCounter("Orders that traded nothing", "orders"),
    "idle": LossCounter("Turns that hands passed", "hand_turns"),
    "dumped": LossCounter("Items sold at $5 or less", "sold"),
    "destroyed": LossCounter("Items destroyed at a full shed"),
    "rotted": LossCounter("Yield that rotted on the tile"),
    "withered": LossCounter("Plants that died of thirst"),
    "escaped": LossCounter("Animals that left hungry"),
}
_COUNTERS_BY_CHART = {
    "Lost effort": ("wasted", "failed", "idle"),
    "Lost goods": ("dumped", "destroyed", "rotted"),
    "Lost plants and animals": ("withered", "escaped"),
}


class LossSummary(msgspec.Struct):
    """The statistics of one of `LOSS_COUNTERS`."""

    mean: float  # per game
    interval: Interval | None  # with one sample per seed
    share: float | None  # the fraction of its denominator, if it has a non-zero one


class Audit(BaseReport):
    """The report of `eval.py audit`."""

    players: tuple[str, str]  # the audited player and its opponent
    games: int
    mean_money: float
    losses: dict[str, LossSummary]
    by_day: dict[str, list[float]]  # the counters, including the denominators, as means per game
    troubles: MatchDiagnostics

    @classmethod
    def of(cls, results: MatchResults, player: str = "first", opponent: str = "second") -> "Audit":
        """Audit the first player of `results`. `player` and `opponent` are the names to show."""
        totals = {name: counts[:, 0] for name, counts in results.counters._asdict().items()}
        losses = {}
        for name, counter in LOSS_COUNTERS.items():
            seed_means = average_by_seed(results, totals[name])
            fraction = None
            if counter.denominator and totals[counter.denominator].any():
                fraction = float(totals[name].sum() / totals[counter.denominator].sum())
            losses[name] = LossSummary(
                seed_means.mean().item(), compute_nonnegative_interval(seed_means), fraction
            )
        game_count = len(results.fixtures)
        daily_means = results.daily_counters[:, 0] / game_count  # [day, counter]
        by_day = dict(zip(PlayerCounters._fields, daily_means.T.tolist(), strict=True))
        del by_day["repeated"]  # it concerns only ghosts
        return cls(
            players=(player, opponent),
            games=game_count,
            mean_money=results.money[:, 0].mean().item(),
            losses=losses,
            by_day=by_day,
            troubles=MatchDiagnostics.from_matches((results, player, opponent)),
        )

    def page(self) -> Page:
        """Lay out a table of the losses, and charts of them by day."""
        player, opponent = self.players
        summary = (
            f"{format_count(self.games, 'game')} against {opponent}; mean money {dollars(self.mean_money)}."
        )
        charts = [self._create_chart(title, names) for title, names in _COUNTERS_BY_CHART.items()]
        return Page(
            f"Audit of {player}",
            [summary, self._tabulate_losses(), *self.troubles.format_paragraphs(), *charts],
        )

    def _tabulate_losses(self) -> TableRows:
        rows = [["For a game", "Mean", "95% interval", "Share", "On the last day"]]
        for name, loss in self.losses.items():
            interval = format_interval(loss.interval, ",.1f")
            fraction = "-" if loss.share is None else f"{loss.share:.1%}"
            last_day = f"{self.by_day[name][-1]:,.1f}"
            rows.append([LOSS_COUNTERS[name].label, f"{loss.mean:,.1f}", interval, fraction, last_day])
        return rows

    def _create_chart(self, title: str, counter_names: tuple[str, ...]) -> Chart | str:
        """Return a chart of `counter_names`, or a sentence if they are all zero."""
        if not any(self.losses[name].mean for name in counter_names):
            return f"{title}: none."
        return Chart(title, partial(self._draw_counters, counter_names))

    def _draw_counters(self, counter_names: tuple[str, ...], axes: Any) -> None:
        for name in counter_names:
            axes.plot(self.by_day[name], ".-", label=LOSS_COUNTERS[name].label)
        axes.set(xlabel="Day", ylabel="Mean for a game", ylim=(0, None))
        axes.legend()
