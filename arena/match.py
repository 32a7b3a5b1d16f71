"""The report of one match, from the first player's side, and the parts that other reports share with it."""

from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np
from jaxtyping import Bool, Float, Int

from verdax.arena.fixtures import fresh_fixtures
from verdax.arena.games import MatchResults, Player, play
from verdax.arena.games.controllers import RECORDED_CRASH_CAUSE
from verdax.arena.pages import BaseReport, Page, create_histogram, create_table_page, dollars
from verdax.arena.reporting.statistics import PairedDifference, compute_paired_difference, format_interval
from verdax.arena.submissions import FailureEffect, TurnTimes
from verdax.envs.common.formatting import format_count
from verdax.envs.kaggriculture.catalog import NO_SHOP, SHOPS

_MAX_LISTED_FAILURES = 10
_OUTCOME_NAMES = {1: "win", 0: "draw", -1: "loss"}
_EFFECT_DESCRIPTIONS = {
    FailureEffect.PASSED: "It passed that turn and played on",
    FailureEffect.STOPPED: "It passed from then on",
    FailureEffect.FORFEITED: "The game ended there",
}


class GameResult(msgspec.Struct):
    """The result of one game."""

    seed: int
    seat: int  # of the first player
    money: tuple[int, int]  # the first player's, then the second's
    shops: list[str]  # in order of opening
    recording: str | None  # its name, for a recorded game
    outcome: str  # for the first player: win, draw or loss


class FailedGame(msgspec.Struct):
    """A failure of one player in one game."""

    game: int  # the index, counted from 0 across all matches of a command
    seed: int
    seat: int  # of the player that failed
    player: str
    step: int
    cause: str
    effect: FailureEffect
    outcome: str  # for the player that failed: win, draw or loss
    log: str | None = None  # the path of its log file, if logs were kept

    @property
    def has_unlogged_traceback(self) -> bool:
        """Whether a submission stopped, and a log file would have shown where."""
        return not self.log and self.effect is FailureEffect.STOPPED and self.cause != RECORDED_CRASH_CAUSE


class TurnTimeSummary(msgspec.Struct):
    """The wall-clock time of one submission's turns in a match. Its first turn includes loading."""

    turns: int
    mean_seconds: float
    p99_seconds: float  # the 99th percentile
    max_seconds: float
    slowest_game: int  # the index of the game with the turn that took `max_seconds`
    slowest_step: int
    max_bank_seconds: float  # the most of its time bank that it used in one game

    @classmethod
    def from_turn_times(cls, times: TurnTimes) -> "TurnTimeSummary":
        """Reduce the histogram of `times` to a percentile."""
        return cls(
            turns=times.turn_count,
            mean_seconds=times.mean_seconds,
            p99_seconds=times.compute_quantile(0.99),
            max_seconds=times.max_seconds,
            slowest_game=times.slowest_game,
            slowest_step=times.slowest_step,
            max_bank_seconds=times.max_bank_seconds,
        )

    def format_line(self, player: str) -> str:
        """Return the summary as one line about `player`."""
        mean, percentile, maximum = (
            f"{1000 * seconds:,.2f} ms" for seconds in (self.mean_seconds, self.p99_seconds, self.max_seconds)
        )
        return (
            f"Turn times of {player}: mean {mean}, 99th percentile {percentile}, maximum {maximum} "
            f"(game {self.slowest_game}, step {self.slowest_step}); "
            f"time bank used in a game: at most {self.max_bank_seconds:.1f} s"
        )


class PlayerNotice(msgspec.Struct):
    """A reason why a submission would play differently on Kaggle, or be rejected there."""

    player: str
    kind: str
    message: str


class MatchDiagnostics(msgspec.Struct):
    """Failures, collapsed ghosts and notices, which limit how far a report's figures can be trusted."""

    failures: list[FailedGame]
    ghosts: int  # the number that met a live player
    collapsed: list[int]  # the games in which a ghost repeated under 95% of its recorded work
    most_lent: int  # the largest debt of any ghost at any step, in dollars
    notices: list[PlayerNotice] = []

    @classmethod
    def from_matches(cls, *matches: tuple[MatchResults, str, str]) -> "MatchDiagnostics":
        """Collect the diagnostics of `matches`, each given as its results and the names of its two players.

        Game indices continue from one match to the next.
        """
        diagnostics = cls(failures=[], ghosts=0, collapsed=[], most_lent=0)
        game_offset = 0
        for results, *names in matches:
            diagnostics.failures += _list_failed_games(results, names, game_offset)
            for side, notice in sorted(results.notices):
                player_notice = PlayerNotice(names[side], *notice)
                if player_notice not in diagnostics.notices:
                    diagnostics.notices.append(player_notice)
            diagnostics.ghosts += results.ghost_count
            diagnostics.collapsed += (game_offset + np.flatnonzero(results.collapsed.any(axis=1))).tolist()
            diagnostics.most_lent = max(diagnostics.most_lent, int(results.peak_debt.max()))
            game_offset += len(results.fixtures)
        return diagnostics

    def format_paragraphs(self) -> list[str]:
        """Return the parts for a `Page`: one paragraph, or none if there is nothing to report."""
        lines = []
        if self.ghosts:
            lines.append(
                f"{len(self.collapsed):,} of {format_count(self.ghosts, 'ghost')} collapsed; "
                f"the largest loan was {dollars(self.most_lent)}."
            )
        if self.failures:
            lines.append(f"Failures, with the outcomes that the official rules give: {len(self.failures):,}")
            lines += [
                f"{failure.player}, seed {failure.seed}, seat {failure.seat}, "
                f"step {failure.step}: {failure.cause}. "
                f"{_EFFECT_DESCRIPTIONS[failure.effect]}: a {failure.outcome}."
                + (f" Log: {failure.log}" if failure.log else "")
                for failure in self.failures[:_MAX_LISTED_FAILURES]
            ]
            if len(self.failures) > _MAX_LISTED_FAILURES:
                lines.append("The JSON lists the rest.")
            if any(failure.has_unlogged_traceback for failure in self.failures):
                lines.append(
                    "For the tracebacks and the agent's output, play again with --logs DIRECTORY "
                    "(in Python, load the player with `log_directory`)."
                )
        lines += [f"{notice.player}: {notice.message}" for notice in self.notices]
        return ["\n".join(lines)] if lines else []


def _list_failed_games(results: MatchResults, names: list[str], game_offset: int) -> list[FailedGame]:
    outcomes = results.outcomes.tolist()
    failed_games = []
    for (game, side), failure in sorted(results.failures.items()):
        fixture, effect = results.fixtures[game], results.get_effect(game, side)
        assert effect is not None
        outcome = outcomes[game] if side == 0 else -outcomes[game]
        failed_games.append(
            FailedGame(
                game=game_offset + game,
                seed=fixture.seed,
                seat=fixture.seat ^ side,
                player=names[side],
                step=failure.step,
                cause=failure.cause,
                effect=effect,
                outcome=_OUTCOME_NAMES[outcome],
                log=results.log_paths.get((game, side)),
            )
        )
    return failed_games


class Match(BaseReport):
    """The report of `eval.py match`. Wins, losses and the margin are the first player's."""

    players: tuple[str, str]
    wins: int
    draws: int
    losses: int
    mean_money: tuple[float, float]
    margin: PairedDifference  # with one sample per seed
    results: list[GameResult]
    troubles: MatchDiagnostics
    turn_times: list[TurnTimeSummary | None]  # the first player's, then the second's; None if no submission

    @classmethod
    def of(cls, results: MatchResults, first: str = "first", second: str = "second") -> "Match":
        """Summarize the `results` of the players named `first` and `second`."""
        shop_names, outcomes = list(SHOPS), results.outcomes
        rows = zip(
            results.fixtures, results.money.tolist(), results.shops.tolist(), outcomes.tolist(), strict=True
        )
        games = [
            GameResult(
                seed=fixture.seed,
                seat=fixture.seat,
                money=tuple(money),
                shops=[shop_names[shop] for shop in shops if shop != NO_SHOP],
                recording=fixture.recording.name if fixture.recording else None,
                outcome=_OUTCOME_NAMES[outcome],
            )
            for fixture, money, shops, outcome in rows
        ]
        wins, draws, losses = count_outcomes(outcomes)
        return cls(
            players=(first, second),
            wins=wins,
            draws=draws,
            losses=losses,
            mean_money=tuple(results.money.mean(axis=0).tolist()),
            margin=compute_paired_difference(average_by_seed(results, results.margins)),
            results=games,
            troubles=MatchDiagnostics.from_matches((results, first, second)),
            turn_times=[
                TurnTimeSummary.from_turn_times(times) if times else None for times in results.turn_times
            ],
        )

    def page(self) -> Page:
        """Lay out the score, the mean money and a histogram of the margins."""
        title = (
            f"{' against '.join(self.players)}: {format_count(self.wins, 'win')}, "
            f"{format_count(self.draws, 'draw')}, {format_count(self.losses, 'loss', 'losses')}"
        )
        summary = (
            f"Mean money: {' against '.join(map(dollars, self.mean_money))}\n"
            f"Margin: {self.margin.mean:+,.0f} "
            f"(95% interval over seeds: {format_interval(self.margin.interval, '+,.0f')})"
        )
        for player, times in zip(self.players, self.turn_times, strict=True):
            if times:
                summary += f"\n{times.format_line(player)}"
        margins = [game.money[0] - game.money[1] for game in self.results]
        x_label = f"Money of {self.players[0]} less its opponent's ($)"
        histogram = create_histogram("Margins", x_label, "Games", margins)
        return Page(title, [summary, *self.troubles.format_paragraphs(), histogram])


def play_match(
    first: Player, second: Player, games: int, seed: int = 0, configuration: Mapping[str, Any] | None = None
) -> Match:
    """Play `first` against `second` on `fresh_fixtures` with official luck, and return the report."""
    return Match.of(play(first, second, fresh_fixtures(games, seed, configuration=configuration)))


def tabulate_mean_money(title: str, matches: Mapping[str, MatchResults]) -> Page:
    """Create a page with the first player's mean money in each of `matches`, which are keyed by its name."""
    rows = [(name, results.money[:, 0].mean()) for name, results in matches.items()]
    return create_table_page(title, [("Agent", "Mean money"), *rows])


def count_outcomes(outcomes: Int[np.ndarray, "..."]) -> tuple[int, int, int]:
    """Count the wins, draws and losses in `outcomes`."""
    return int((outcomes > 0).sum()), int((outcomes == 0).sum()), int((outcomes < 0).sum())


def average_by_seed(
    results: MatchResults,
    values: Float[np.ndarray, " game"],
    games: Bool[np.ndarray, " game"] | slice = slice(None),
) -> Float[np.ndarray, " seed"]:
    """Average `values` over the games of each seed in `results`, using only those that `games` selects.

    The games of one seed are strongly correlated, so only seeds are independent samples.
    """
    seed_indices = np.unique_inverse(results.seed_indices[games]).inverse_indices
    return np.bincount(seed_indices, values[games]) / np.bincount(seed_indices)
