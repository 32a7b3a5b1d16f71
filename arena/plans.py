"""The report of the planner's plan for one state of a game."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jax
import msgspec
import numpy as np

from verdax.agents.kaggriculture.planner.agent import create_planner
from verdax.agents.kaggriculture.planner.season import PlannedSeason, plan_season
from verdax.arena.fixtures import Fixture, check_game_source, fresh_fixtures, recorded_fixtures
from verdax.arena.games import MatchResults, Player, play
from verdax.arena.games.match_step import StepRecord, observe_seats
from verdax.arena.pages import BaseReport, Chart, Page, TableRows, dollars
from verdax.envs.common.errors import VerdaxError
from verdax.envs.common.trees import index_tree
from verdax.envs.kaggriculture.catalog import PLAYER_COUNT, PRODUCTS, QUADRANTS, SPECIES
from verdax.envs.kaggriculture.engine.rules import Rules
from verdax.envs.kaggriculture.game import Game
from verdax.envs.kaggriculture.observation import observe_player
from verdax.envs.kaggriculture.rendering import PRODUCT_COLORS
from verdax.envs.kaggriculture.replays.loading import load_games
from verdax.envs.kaggriculture.state import State

_SPECIES_NAMES = [species.name for species in SPECIES]
_PRODUCT_NAMES = [product.name for product in PRODUCTS]


def plan_game(game: Game, player: int) -> PlannedSeason:
    """Plan the rest of the season for `player`, from the current state of `game`."""
    if player not in range(PLAYER_COUNT):
        raise VerdaxError(f"player={player!r} is out of range; the players are 0 and 1")
    return plan_season(game.rules, jax.jit(observe_player)(game.rules, game.state, np.int32(player)))


def select_fixture(
    seed: int | None,
    ghost_paths: Sequence[Path],
    player: str | None,
    game_index: int,
    day: int,
    configuration: Mapping[str, Any] | None = None,
) -> Fixture:
    """Return game `game_index` of the match that `eval.py match` would play with these options.

    Without `ghost_paths` it is a fresh game from `seed`; with them, a game of `player` taken over on `day`.
    """
    check_game_source(bool(ghost_paths), seed, player)
    if game_index < 0:
        raise VerdaxError(f"--game counts from 0, so there is no game {game_index}")
    if not ghost_paths:
        return fresh_fixtures(game_index + 1, seed or 0, configuration=configuration)[game_index]
    fixtures = recorded_fixtures(load_games(ghost_paths), player, from_day=day, configuration=configuration)
    if game_index >= len(fixtures):
        raise VerdaxError(f"--game must be in the recorded games 0 to {len(fixtures) - 1}, not {game_index}")
    return fixtures[game_index]


def plan_fixture(opponent: Player, fixture: Fixture, day: int) -> tuple[PlannedSeason, int]:
    """Play the planner against `opponent` in `fixture`.

    Returns a plan made from scratch at the start of `day`, and the planner's final money.
    """
    configuration = fixture.configuration
    planning_step = day * configuration.turns_per_day
    if not 0 <= planning_step < configuration.transition_count:
        last_day = (configuration.transition_count - 1) // configuration.turns_per_day
        raise VerdaxError(f"`day` must be in the game's days 0 to {last_day}, not {day}")
    plans: list[PlannedSeason] = []

    def create_callback(rules: Rules, game_indices: list[int]) -> _PlanningCallback:
        return _PlanningCallback(rules, planning_step, fixture.seat, plans)

    results = play(create_planner(), opponent, [fixture], create_callback)
    for side, role in enumerate(("planner", "opponent")):
        if failure := results.failures.get((0, side)):
            raise VerdaxError(f"The {role} failed at step {failure.step}: {failure.cause}")
    return plans[0], int(results.money[0, 0])


class _PlanningCallback:
    """A `BlockCallback` that appends to `plans` a plan for `seat` at `planning_step` of the first game."""

    def __init__(self, rules: Rules, planning_step: int, seat: int, plans: list[PlannedSeason]) -> None:
        self._rules, self._planning_step, self._seat, self._plans = rules, planning_step, seat, plans

    def on_step(self, step: int, state: State, record: StepRecord | None) -> None:
        if step == self._planning_step:
            observations = observe_seats(self._rules, state, np.full(state.step.shape, self._seat, np.int32))
            self._plans.append(plan_season(self._rules, index_tree(jax.device_get(observations), 0)))

    def on_block_end(self, results: MatchResults) -> None:
        pass


class PlannedDay(msgspec.Struct):
    """One day of a plan."""

    day: int
    money: int  # dollars at the end of the day
    hands: int  # the maximum to hire
    new: dict[str, int]  # tiles to start, by species
    stock: dict[str, int]  # tiles at the end of the day, by species
    sales: dict[str, float]  # items by product; negative for purchases
    prices: dict[str, float]

    @property
    def revenue(self) -> dict[str, float]:
        """The dollars from sales, by product."""
        return {name: max(amount, 0) * self.prices[name] for name, amount in self.sales.items()}


class SeasonPlan(BaseReport):
    """The report of `eval.py plan`."""

    forecast: int  # dollars at the end of the plan
    earned: int | None  # the planner's final money, if the game was played to its end
    land: dict[str, int]  # the day of purchase for each quadrant that is to be bought
    days: list[PlannedDay]

    @classmethod
    def of(cls, season: PlannedSeason, earned: int | None = None) -> "SeasonPlan":
        """Summarize `season`. `earned` is the money with which the planner ended the game, if known."""
        days = [
            PlannedDay(
                day=int(season.first_day) + row,
                money=round(float(season.money[row])),
                hands=int(season.max_hands[row]),
                new=_label_values(_SPECIES_NAMES, season.new_tiles[row]),
                stock=_label_values(_SPECIES_NAMES, season.stock[row]),
                sales=_label_values(_PRODUCT_NAMES, season.sales[row]),
                prices=_label_values(_PRODUCT_NAMES, season.prices[row]),
            )
            for row in range(season.day_count)
        ]
        land_days = _label_values(QUADRANTS[1:], season.land_days)
        land = {quadrant: day for quadrant, day in land_days.items() if 0 <= day <= days[-1].day}
        return cls(round(season.forecast), earned, land, days)

    def page(self) -> Page:
        """Lay out the forecast, tables of tiles and sales, and charts by day."""
        land = ", ".join(f"{quadrant} on day {day}" for quadrant, day in self.land.items()) or "none"
        earned = "" if self.earned is None else f" Replanning as it went, it earned {dollars(self.earned)}."
        return Page(
            f"Plan from day {self.days[0].day}",
            [
                f"It forecasts {dollars(self.forecast)} by the end of day {self.days[-1].day}.{earned}\n"
                f"Land to buy: {land}. Below are the tiles at nightfall, and after a +, those to start.",
                self._tabulate_tiles(),
                self._tabulate_sales(),
                self._create_chart("Tiles", "Tiles at nightfall", [day.stock for day in self.days]),
                self._create_chart("Sales", "Dollars", [day.revenue for day in self.days]),
                Chart("Money", self._draw_money),
            ],
        )

    def _tabulate_tiles(self) -> TableRows:
        def format_tiles(stock: int, new: int) -> str:
            return f"{stock} +{new}" if new else str(stock or "-")

        rows = [["Day", *(name.capitalize() for name in _SPECIES_NAMES), "Most hands", "Money"]]
        for day in self.days:
            tiles = map(format_tiles, day.stock.values(), day.new.values())
            rows.append([str(day.day), *tiles, str(day.hands), dollars(day.money)])
        return rows

    def _tabulate_sales(self) -> TableRows:
        rows = [["Product", "Sold", "Mean price", "Revenue", "Bought"]]
        for name in _PRODUCT_NAMES:
            amounts = np.array([day.sales[name] for day in self.days])
            sold, bought = amounts.clip(0).sum(), (-amounts).clip(0).sum()
            revenue = sum(day.revenue[name] for day in self.days)
            mean_price = dollars(revenue / sold) if sold else "-"
            rows.append([name.capitalize(), f"{sold:,.0f}", mean_price, dollars(revenue), f"{bought:,.0f}"])
        return rows

    def _create_chart(
        self, title: str, unit: str, daily_amounts: Sequence[Mapping[str, float]]
    ) -> Chart | str:
        """Return a stacked bar chart of `daily_amounts`, or a sentence if they are all zero."""
        if not any(any(amounts.values()) for amounts in daily_amounts):
            return f"{title}: none planned."
        return Chart(title, partial(self._draw_stacked_bars, unit, daily_amounts))

    def _draw_stacked_bars(self, unit: str, daily_amounts: Sequence[Mapping[str, float]], axes: Any) -> None:
        day_indices, bottoms = [day.day for day in self.days], np.zeros(len(self.days))
        # A species has the color of its product.
        for name, color in zip(daily_amounts[0], PRODUCT_COLORS, strict=False):
            heights = [amounts[name] for amounts in daily_amounts]
            axes.bar(day_indices, heights, bottom=bottoms, color=color, label=name.capitalize())
            bottoms = bottoms + heights
        axes.set(xlabel="Day", ylabel=unit, ylim=(0, 1.05 * max(bottoms.max(), 1)))
        axes.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)
        axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, reverse=True)

    def _draw_money(self, axes: Any) -> None:
        axes.plot([day.day for day in self.days], [day.money for day in self.days], ".-", label="Planned")
        if self.earned is not None:
            axes.axhline(self.earned, color="C1", linestyle="--", label="Earned by the season's end")
        axes.set(xlabel="Day", ylabel="Dollars at nightfall")
        axes.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)
        axes.legend()


def _label_values(names: Sequence[str], values: np.ndarray) -> dict[str, Any]:
    """Map `names` to `values`, rounded to one decimal. Adding 0 turns -0.0 into 0.0."""
    return {name: round(value, 1) + 0 for name, value in zip(names, values.tolist(), strict=True)}
