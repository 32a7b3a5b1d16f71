"""The measurements of the k-NN agent in the docs, for one player's recorded games."""

import time
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path

import numpy as np
import tyro
from fidelity import measure_fidelity
from forecasts import measure_forecasts

from verdax.agents.kaggriculture.knn.agent import HybridTapeAgent
from verdax.agents.kaggriculture.knn.registry import DEFAULT_VARIANT, create_tape_agent
from verdax.agents.kaggriculture.knn.tape_index import build_tape_index
from verdax.agents.kaggriculture.roster import load_agent
from verdax.arena.cli.console import exit_on_error
from verdax.arena.compare import Comparison
from verdax.arena.fixtures import fresh_fixtures, recorded_fixtures
from verdax.arena.games import MatchResults, Player, RecordedPlayer, attach_ghosts, play
from verdax.arena.machine import log_device
from verdax.arena.pages import TableRows, dollars
from verdax.arena.reporting.statistics import format_interval, format_p_value
from verdax.arena.reporting.tables import format_text_table
from verdax.envs.common.errors import VerdaxError
from verdax.envs.kaggriculture import load_games

PLAIN_VARIANT = "0"
WINDOW_VARIANTS = ("12", "24")
SUBSET_SIZE = 192  # games, for all sections but `ghosts`
FIRST_FRESH_SEED = 1_000_000
TUNING_SEED_MODULUS = 4  # the settings were tuned on the teacher's games whose seed is a multiple of this


class KnnExperiment:
    """The tape index of `player`'s games in `path`, and the fixtures in which agents take that seat."""

    def __init__(self, path: Path, player: str, held_out: bool) -> None:
        start = time.process_time()
        recordings = load_games([path])
        self.tape_index = build_tape_index(recordings, player)
        self.loading_seconds = time.process_time() - start
        if held_out:
            recordings = [game for game in recordings if game.seed % TUNING_SEED_MODULUS != 0]
        self.fixtures = attach_ghosts(recorded_fixtures(recordings, player))
        self.fixture_subset = self.fixtures[:SUBSET_SIZE]

    def create_agent(self, variant: str) -> Player:
        """Return the agent `knn+{variant}` over the tape index."""
        return create_tape_agent(self.tape_index, variant)

    @cached_property
    def recorded_results(self) -> MatchResults:
        """The results of the fixtures with both recorded players."""
        return play(RecordedPlayer.GHOST, RecordedPlayer.GHOST, self.fixtures)


def measure_ghost_games(experiment: KnnExperiment) -> Iterator[TableRows]:
    """In the player's seat against its recorded opponents: agreement by stage, then money and wins."""
    fidelity, plain_results = measure_fidelity(experiment.create_agent(PLAIN_VARIANT), experiment.fixtures)
    yield fidelity.format_rows()

    agents = {f"knn+{variant}": experiment.create_agent(variant) for variant in (*WINDOW_VARIANTS, "script")}
    agents["script"] = load_agent("script")
    recorded_results = experiment.recorded_results
    results_by_agent = {"recorded": recorded_results, f"knn+{PLAIN_VARIANT}": plain_results}
    for name, agent in agents.items():
        results_by_agent[name] = play(agent, RecordedPlayer.GHOST, experiment.fixtures)

    rows = [
        ["Agent", "Money", "Share", "Gap", "95% interval", "Mean |gap|", "Wins", "Flips", "p", "Collapsed"]
    ]
    for name, results in results_by_agent.items():
        comparison = Comparison.of(results, plain_results)
        money_gaps = recorded_results.money[:, 0] - results.money[:, 0]
        rows.append(
            [
                name,
                *_format_money_columns(results, recorded_results),
                dollars(np.abs(money_gaps).mean()),
                f"{comparison.wins[0]} of {comparison.games}",
                f"+{comparison.gained}/-{comparison.lost}",
                format_p_value(comparison.p_value),
                str(results.collapsed.sum()),
            ]
        )
    yield rows


def measure_live_games(experiment: KnnExperiment) -> Iterator[TableRows]:
    """Against live opponents. The player's own ghost, in the same town, gives the baseline money."""
    rows = [["Opponent", "Agent", "Money", "Share", "Gap", "95% interval", "Wins"]]
    fixtures = experiment.fixture_subset
    opponents: dict[str, Player] = {name: load_agent(name) for name in ("starter", "script")}
    opponents[f"knn+{PLAIN_VARIANT}"] = experiment.create_agent(PLAIN_VARIANT)
    for opponent_name, opponent in opponents.items():
        recorded_results = play(RecordedPlayer.GHOST, opponent, fixtures)
        results_by_agent = {"recorded": recorded_results}
        for variant in (PLAIN_VARIANT, DEFAULT_VARIANT):
            results_by_agent[f"knn+{variant}"] = play(experiment.create_agent(variant), opponent, fixtures)
        for agent_name, results in results_by_agent.items():
            wins = f"{(results.outcomes > 0).sum()} of {len(fixtures)}"
            rows.append([opponent_name, agent_name, *_format_money_columns(results, recorded_results), wins])
    yield rows


def measure_forecast_quality(experiment: KnnExperiment) -> Iterator[TableRows]:
    """Against the recorded opponents, and against one whose trades no tape predicts."""
    header = ["Opponent", "Window", "Forecasts", "Cash error", "of change", "Shed error", "of change"]
    for event in ("Shortage", "Overflow"):
        header += [f"{event} alarms", f"{event} false", f"{event} missed"]
    rows = [header]
    for opponent_name, opponent in (("recorded", RecordedPlayer.GHOST), ("script", load_agent("script"))):
        for window in WINDOW_VARIANTS:
            hybrid = experiment.create_agent(window)
            assert isinstance(hybrid, HybridTapeAgent)
            quality = measure_forecasts(hybrid, opponent, experiment.fixture_subset)
            row = [opponent_name, window, f"{quality.forecasts:,}"]
            row += [dollars(quality.cash_error), dollars(quality.cash_change)]
            row += [f"{quality.shed_error:.1f}", f"{quality.shed_change:.1f}"]
            for alarms in (quality.shortage, quality.overflow):
                row += [f"{alarms.raised:,}", f"{alarms.false:,}", f"{alarms.missed:,}"]
            rows.append(row)
    yield rows


def measure_speed(experiment: KnnExperiment) -> Iterator[TableRows]:
    """Fresh games against `starter`, in CPU time after a first match that compiles."""
    rows = [["Agent", "Tapes", "Loading, s", "First match, s", "Games a second", "Money"]]
    fixtures, starter = fresh_fixtures(SUBSET_SIZE, FIRST_FRESH_SEED), load_agent("starter")

    def time_match(variant: str) -> tuple[float, float]:
        start = time.process_time()
        mean_money = play(experiment.create_agent(variant), starter, fixtures).money[:, 0].mean()
        return time.process_time() - start, mean_money

    for variant in (PLAIN_VARIANT, *WINDOW_VARIANTS):
        first_seconds, _ = time_match(variant)
        seconds, mean_money = time_match(variant)
        rows.append(
            [
                f"knn+{variant}",
                f"{experiment.tape_index.tape_count:,}",
                f"{experiment.loading_seconds:.1f}",
                f"{first_seconds:.1f}",
                f"{len(fixtures) / seconds:.1f}",
                dollars(mean_money),
            ]
        )
    yield rows


def _format_money_columns(results: MatchResults, recorded_results: MatchResults) -> list[str]:
    comparison = Comparison.of(recorded_results, results)
    recorded_money, agent_money = comparison.mean_money
    return [
        dollars(agent_money),
        f"{agent_money / recorded_money:.1%}",
        dollars(comparison.money.mean),
        format_interval(comparison.money.interval, ",.0f"),
    ]


# Each function's docstring is printed above its tables.
SECTIONS: dict[str, Callable[[KnnExperiment], Iterator[TableRows]]] = {
    "speed": measure_speed,
    "ghosts": measure_ghost_games,
    "live": measure_live_games,
    "forecasts": measure_forecast_quality,
}


def main(path: Path, player: str, /, held_out: bool = False, only: tuple[str, ...] = tuple(SECTIONS)) -> None:
    """Measure the k-NN agent and its hybrid. A tested game is always excluded from the index.

    Args:
        path: Recorded games: the tapes, and the games to test in.
        player: Whose tapes to follow and whose seat to take.
        held_out: Test only in games whose seed is not a multiple of 4. Tuning used the others.
        only: The sections to run.
    """
    if unknown := set(only) - set(SECTIONS):
        raise VerdaxError(f"There is no section {min(unknown)!r}; choose from {', '.join(SECTIONS)}")
    log_device()
    experiment = KnnExperiment(path, player, held_out)
    for name in only:
        print(f"\n## {name}\n{SECTIONS[name].__doc__}")
        for rows in SECTIONS[name](experiment):
            print(f"\n{format_text_table(rows)}", flush=True)


if __name__ == "__main__":
    with exit_on_error():
        tyro.cli(main)
