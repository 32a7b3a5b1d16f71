"""The command `eval.py breakdown`."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import tyro

from verdax.arena.cli.reports import ArenaCommand
from verdax.arena.cli.settings import RECORDED
from verdax.envs.common.errors import VerdaxError
from verdax.envs.common.formatting import format_count

if TYPE_CHECKING:
    from verdax.arena.games import MatchResults

_OUTCOME_VALUES = {"win": 1, "draw": 0, "loss": -1}


@dataclass(frozen=True)
class BreakdownCommand(ArenaCommand):
    """Report both players' revenue, volume, prices and costs by product and day, and where the gap opens."""

    agents: tyro.conf.Positional[tuple[str, ...]] = ()
    """Two agents that `match` accepts. With --ghosts, a missing one is `recorded`, so giving none breaks
    down the recorded games themselves."""
    game: int | None = None
    """Play only the game with this index, counted from 0 as in `match`."""
    outcome: Literal["win", "draw", "loss"] | None = None
    """Report only the games with this outcome for the first agent."""
    product: str | None = None
    """Also print a table of this product by day, such as CARROT."""

    def run(self) -> None:
        """Play the match and print its breakdown."""
        pairing = self._get_pairing()
        runner = self.create_runner(pairing, pinned=False)

        from verdax.arena.breakdown.report import Breakdown, check_product

        product = None if self.product is None else self.product.upper()
        if product is not None:
            check_product(product)
        if self.game is not None:
            runner.select_game(self.game)
        (results,) = runner.play_matches(pairing, record_ledger=True)

        first, second = (self._get_display_name(name, side, results) for side, name in enumerate(pairing))
        mask = None if self.outcome is None else results.outcomes == _OUTCOME_VALUES[self.outcome]
        if mask is not None and not mask.any():
            raise VerdaxError(
                f"--outcome {self.outcome} selects nothing: {first} had no {self.outcome} in "
                f"{format_count(len(mask), 'game')}"
            )
        report = Breakdown.of(results, first, second, mask)
        if self.game is not None:
            report.offset_game_indices(self.game)
        try:
            self.write_outputs(report, runner)
        finally:  # a file that cannot be written must not discard a part of the report
            if product is not None and not self.json:
                print(f"\n{report.create_product_page(product).text()}")

    def _get_pairing(self) -> tuple[str, str]:
        if len(self.agents) > 2 or (len(self.agents) < 2 and not self.match_settings.ghosts):
            raise VerdaxError(
                f"breakdown takes two agents, or with --ghosts at most two, not {list(self.agents)}"
            )
        first, second, *_ = *self.agents, RECORDED, RECORDED
        return first, second

    def _get_display_name(self, name: str, side: int, results: "MatchResults") -> str:
        """Return `name`, or for `recorded`, a description of the recorded players on `side`."""
        if name != RECORDED:
            return name
        recorded_names = {
            fixture.recording.players[fixture.seat ^ side]
            for fixture in results.fixtures
            if fixture.recording
        }
        if len(recorded_names) == 1:
            return f"{recorded_names.pop()} (recorded)"
        if self.match_settings.player is None:
            return f"seat {side} (recorded)"
        return "the recorded opponents" if side else f"{self.match_settings.player} (recorded)"
