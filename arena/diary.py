"""The full state history of one game, with plots of it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int

from verdax.arena.fixtures import Fixture
from verdax.arena.games import MatchResults, Player, play
from verdax.arena.games.match_step import StepRecord
from verdax.arena.match import MatchDiagnostics
from verdax.arena.pages import Chart, Page, TableRows, dollars
from verdax.envs.common.errors import VerdaxError
from verdax.envs.common.rendering import Picture
from verdax.envs.kaggriculture.catalog import PRODUCTS, SHOPS
from verdax.envs.kaggriculture.engine.rules import make_rules
from verdax.envs.kaggriculture.rendering import (
    PRODUCT_COLORS,
    add_legend,
    draw_farm,
    format_label,
    get_shop_names,
    render_farm_state,
)
from verdax.envs.kaggriculture.state import State

_FARMS_PER_ROW = 3


@dataclass(repr=False)
class Diary:
    """Every state of one game. Players are indexed by seat, as in a `State`."""

    results: MatchResults
    states: list[State]  # by step, unbatched and on the host

    @classmethod
    def of(cls, first: Player, second: Player, fixture: Fixture) -> "Diary":
        """Play `first` against `second` in `fixture`, and record every state."""
        recorder = _StateRecorder()
        results = play(first, second, [fixture], lambda rules, game_indices: recorder)
        return cls(results, recorder.states)

    @property
    def prices(self) -> Int[np.ndarray, "step product"]:
        """The market prices, in dollars."""
        market = make_rules(self._fixture.configuration).market
        surplus: Any = np.stack([state.surplus for state in self.states])
        return np.asarray(market.get_price(jnp.arange(len(PRODUCTS)), surplus))

    def noon(self, day: int) -> State:
        """Return the state at noon on `day`, when the hands are at work; or the final state, if earlier."""
        configuration = self._fixture.configuration
        if day not in range(configuration.day_count):
            raise VerdaxError(
                f"`day` must be in the game's days 0 to {configuration.day_count - 1}, not {day}"
            )
        noon_step = day * configuration.turns_per_day + configuration.turns_per_day // 2
        return self.states[min(noon_step, len(self.states) - 1)]

    def picture(self, day: int) -> Picture:
        """Render both farms and the town at noon on `day`."""
        return render_farm_state(self.noon(day), make_rules(self._fixture.configuration))

    def farms(self, days: Sequence[int], player: int = 0) -> Picture:
        """Render the farm of `player` at noon on each of `days`."""
        states = [self.noon(day) for day in days]
        row_count, column_count = math.ceil(len(days) / _FARMS_PER_ROW), min(len(days), _FARMS_PER_ROW)

        def draw_farms(figure: Any) -> None:
            for index, state in enumerate(states):
                axes = figure.add_subplot(row_count, column_count, index + 1)
                draw_farm(axes, state, player, f"Day {state.day}")
                axes.label_outer()
            add_legend(figure)

        return Picture((9.8, 1 + 3.4 * row_count), draw_farms)

    def page(self) -> Page:
        """Lay out the shops, and charts of the prices and the money."""
        final_money = " against ".join(map(dollars, self.states[-1].money.tolist()))
        return Page(
            f"Seed {self._fixture.seed}: {final_money}",
            [
                self._tabulate_shops(),
                *MatchDiagnostics.from_matches((self.results, "first", "second")).format_paragraphs(),
                Chart("Prices", self._draw_prices),
                Chart("Money", self._draw_money, height=3),
            ],
        )

    def _ipython_display_(self) -> None:
        self.page()._ipython_display_()

    @property
    def _fixture(self) -> Fixture:
        return self.results.fixtures[0]

    @property
    def _step_times(self) -> np.ndarray:
        """The time of each state, in days."""
        return np.arange(len(self.states)) / self._fixture.configuration.turns_per_day

    @property
    def _opening_days(self) -> Int[np.ndarray, " shop"]:
        shop_count = len(get_shop_names(self.results.shops[0]))
        return self._fixture.configuration.town_shop_unlock_interval * (1 + np.arange(shop_count))

    def _tabulate_shops(self) -> TableRows:
        shop_indices, products_by_shop = self.results.shops[0], list(SHOPS.values())
        rows = [["Shop", "Opens on day", "Buys"]]
        for name, day, shop in zip(
            get_shop_names(shop_indices), self._opening_days, shop_indices, strict=False
        ):
            rows.append([name, str(day), ", ".join(item.name.lower() for item in products_by_shop[shop])])
        return rows

    def _draw_prices(self, axes: Any) -> None:
        for product, color, prices in zip(PRODUCTS, PRODUCT_COLORS, self.prices.T, strict=True):
            axes.plot(self._step_times, prices, color=color, label=format_label(product.name))
        axes.set(xlabel="Day (a dotted line is a new shop)", ylabel="Price ($)", ylim=(0, None))
        for day in self._opening_days:
            axes.axvline(day, color="0.6", ls=":", lw=1)
        axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))

    def _draw_money(self, axes: Any) -> None:
        for player, money in enumerate(np.transpose([state.money for state in self.states])):
            axes.plot(self._step_times, money, label=f"Player {player}")
        axes.set(xlabel="Day", ylabel="Money ($)")
        axes.yaxis.set_major_formatter("{x:,.0f}")
        axes.legend()


class _StateRecorder:
    """A `BlockCallback` that copies every state of a block's first game."""

    def __init__(self) -> None:
        self.states: list[State] = []

    def on_step(self, step: int, state: State, record: StepRecord | None) -> None:
        self.states.append(jax.tree.map(lambda leaf: np.asarray(leaf)[..., 0].copy(), state))

    def on_block_end(self, results: MatchResults) -> None:
        pass
