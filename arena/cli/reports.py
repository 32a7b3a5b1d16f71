"""Commands that play farm games and report on them."""

import itertools
import json
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import tyro

from verdax.arena.cli.configuration import parse_configuration
from verdax.arena.cli.console import print_result
from verdax.arena.cli.settings import DEFAULT_GAME_COUNT, RECORDED, MatchSettings
from verdax.arena.common.progress import print_status
from verdax.arena.machine import start_jax
from verdax.envs.common.errors import VerdaxError
from verdax.envs.common.files import check_writable, write_atomically

if TYPE_CHECKING:
    from verdax.arena.cli.match_runner import MatchRunner
    from verdax.arena.pages import BaseReport

HTML_SUFFIXES = ".html", ".htm"


@dataclass(frozen=True, kw_only=True)
class ArenaCommand:
    """The options and steps that the commands that play matches share."""

    match_settings: tyro.conf.OmitArgPrefixes[MatchSettings]
    json: bool = False
    """Print one JSON object."""
    html: Path | None = None
    """Also write the report, with plots, as one .html file."""

    def create_runner(self, names: Sequence[str], pinned: bool, several_hosts: bool = True) -> "MatchRunner":
        """Start JAX, validate the options and load the players in `names`. `pinned` is the default luck."""
        start_jax(several_hosts=several_hosts and self.match_settings.save is None)

        from verdax.arena.cli.match_runner import MatchRunner
        from verdax.arena.pages import check_figure_path

        if self.html:
            check_figure_path(self.html, HTML_SUFFIXES)
        return MatchRunner(self.match_settings, names, pinned)

    def write_outputs(self, report: "BaseReport", runner: "MatchRunner") -> None:
        """Print `report`, write it to `--html`, and then save and list the replay files of `runner`."""
        _write_report(report, self.json, self.html)
        _print_saved_paths(runner.save_games(), self.json)


@dataclass(frozen=True)
class MatchCommand(ArenaCommand):
    """Play two farm agents against each other, by default under the official rules."""

    first: tyro.conf.Positional[str]
    """pass, random, starter, script[:FILE], planner, neural, knn:PATH:LABEL, a run directory,
    a main.py or archive, or with --ghosts, `recorded`. Wins and losses are this agent's."""
    second: tyro.conf.Positional[str]
    """Its opponent."""

    def run(self) -> None:
        """Play the match and print its report."""
        from verdax.arena.match import Match

        pairing = self.first, self.second
        runner = self.create_runner(pairing, pinned=False)
        (results,) = runner.play_matches(pairing)
        self.write_outputs(Match.of(results, *pairing), runner)


@dataclass(frozen=True)
class CompareCommand(ArenaCommand):
    """Test whether farm agents are better than a baseline: all play the same seeds and seats."""

    candidates: tyro.conf.Positional[tuple[str, ...]] = ()
    """One or more agents that `match` accepts. Several tests get Holm's correction."""
    baseline: tyro.conf.Positional[str | None] = None
    """The last agent, which is required."""
    opponent: tyro.conf.UseAppendAction[tuple[tuple[str, ...], ...]] = ()
    """The opponent of them all, or a panel of several: by default the baseline itself, or with --ghosts, the
    recorded opponents."""

    def run(self) -> None:
        """Play the candidates and the baseline against each opponent, and print the comparison."""
        from verdax.arena.compare import Comparison
        from verdax.arena.panel import PanelComparison

        players, opponents = self._resolve_names()
        runner = self.create_runner([*players, *opponents], pinned=True)
        pairings = list(itertools.product(players, opponents))
        baseline_start = len(pairings) - len(opponents)
        comparisons = [(index, baseline_start + index % len(opponents)) for index in range(baseline_start)]
        matches = runner.play_matches(*pairings, comparisons=comparisons)
        report: BaseReport
        if len(comparisons) == 1:
            report = Comparison.of(matches[0], matches[1], (players[0], players[1], opponents[0]))
        else:
            report = PanelComparison.of(dict(zip(pairings, matches, strict=True)), baseline=players[-1])
        self.write_outputs(report, runner)

    def _resolve_names(self) -> tuple[list[str], list[str]]:
        """Return the candidates followed by the baseline, and the opponents."""
        # The parser fills `baseline` only if an option precedes it.
        players = [*self.candidates, *([] if self.baseline is None else [self.baseline])]
        opponents = list(itertools.chain(*self.opponent))
        if len(players) < 2 and len(players) + len(opponents) == 3 and len(self.opponent) == 1:
            # In a single comparison, `--opponent X` has also consumed the agents that directly follow it.
            # The parser does not report on which side of the option the remaining agent is.
            leading_arguments = set(itertools.takewhile(lambda text: "--opponent" not in text, sys.argv))
            is_candidate = leading_arguments.issuperset(players)
            players = players + opponents[1:] if is_candidate else opponents[1:] + players
            opponents = opponents[:1]
        if len(players) < 2:
            raise VerdaxError(f"Give at least a candidate and a baseline, before any option, not {players}")
        if not all(self.opponent):
            raise VerdaxError("--opponent needs at least one agent")
        if len(players) > 2 or len(opponents) > 1:
            for names in (players, opponents):
                if duplicates := [name for name, count in Counter(names).items() if count > 1]:
                    raise VerdaxError(f"{duplicates[0]} is given twice in {names}")
        # The baseline scores one half against itself, so at any strength there are games to gain and lose.
        return players, opponents or [_get_default_opponent(self.match_settings.ghosts, players[-1])]


@dataclass(frozen=True)
class LeagueCommand(ArenaCommand):
    """Rate farm agents in a round robin. Each pair plays --games games, on the same seeds."""

    agents: tyro.conf.Positional[tuple[str, ...]] = ()
    """Two or more agents. With --store, those to add; or none, to show the league without playing."""
    store: Path | None = None
    """A JSON file that keeps the league, so that only missing matches are played. If it exists, it sets
    --games, --seed, --luck and --configuration."""
    drop: tuple[str, ...] = ()
    """Stored agents to remove with their matches. One that is also among the agents plays them again."""
    keep: tuple[str, ...] = ()
    """Stored agents whose matches stay valid although their files or weights have changed."""

    def run(self) -> None:
        """Play the round robin, or what a stored one lacks, and print the ratings."""
        from verdax.arena.league import League

        if self.store:
            self._run_stored(self.store)
            return
        if self.drop or self.keep:
            raise VerdaxError("--drop and --keep need a stored league; give it with --store")
        runner = self.create_runner(self.agents, pinned=True)
        self.write_outputs(League.of(runner.play_round_robin(include_mirrors=False)), runner)

    def _run_stored(self, path: Path) -> None:
        from verdax.arena.leagues.store import LeagueStore, lock_league

        settings, names = self.match_settings, [*self.agents, *self.keep]
        if settings.ghosts:
            raise VerdaxError("A round robin uses fresh seeds; drop --ghosts")
        if self.html and self.html.resolve() == path.resolve():
            raise VerdaxError(f"--html {self.html} would replace the league of --store")
        with lock_league(path) if names or self.drop else nullcontext():
            store = LeagueStore(
                path,
                DEFAULT_GAME_COUNT if settings.games is None and not path.exists() else settings.games,
                settings.seed,
                None if settings.luck is None else settings.luck == "pinned",
                parse_configuration(settings.configuration),
                must_exist=not names,
            )
            store.drop_players(self.drop)
            document = store.document
            settings = replace(
                settings,
                games=document.games,
                seed=document.seed,
                configuration=json.dumps(document.configuration),
            )
            command = replace(self, match_settings=settings)
            required_names = store.list_required_names(names) if names else []
            with _suggest_drop(path, [name for name in required_names if name not in names], settings.policy):
                runner = command.create_runner(required_names, document.pinned, several_hosts=False)
            if names:
                store.add_players(runner.players, self.keep)
                if pairings := store.list_missing_pairings():
                    runner.play_matches(*pairings, on_match_end=store.add_match)
            report = store.create_report()
            if self.drop:
                store.write_file()
        self.write_outputs(report, runner)


@dataclass(frozen=True)
class VarianceCommand(ArenaCommand):
    """Split the variance of money and margin between the game, the agent and its opponent."""

    agents: tyro.conf.Positional[tuple[str, ...]] = ()
    """Two or more agents for a round robin; or none, for the recorded players of --ghosts."""

    def run(self) -> None:
        """Play the round robin or read the recordings, and print the variance components."""
        from verdax.arena.variance import VarianceSplit

        runner = self.create_runner(self.agents, pinned=True)
        if self.match_settings.ghosts and not self.agents:
            report = VarianceSplit.of_recordings(runner.recordings)
        else:
            report = VarianceSplit.of(runner.play_round_robin(include_mirrors=True))
        self.write_outputs(report, runner)


@dataclass(frozen=True)
class ShopsCommand(ArenaCommand):
    """Report both players' money, grouped by the first shop that opens."""

    agent: tyro.conf.Positional[str]
    """Any agent that `match` accepts."""
    opponent: str | None = None
    """By default the agent itself, or with --ghosts, the recorded opponents."""

    def run(self) -> None:
        """Play the match and print the money by first shop."""
        from verdax.arena.shops import FirstShops

        pairing = self.agent, self.opponent or _get_default_opponent(self.match_settings.ghosts, self.agent)
        runner = self.create_runner(pairing, pinned=False)
        (results,) = runner.play_matches(pairing)
        self.write_outputs(FirstShops.of(results, *pairing), runner)


@dataclass(frozen=True)
class AuditCommand(ArenaCommand):
    """Count a farm agent's wasted actions, idle hands, lost goods, dead plants and sales at $5 or less."""

    agent: tyro.conf.Positional[str]
    """Any agent that `match` accepts."""
    opponent: str | None = None
    """By default `starter`, or with --ghosts, the recorded opponents."""

    def run(self) -> None:
        """Play the match and print the agent's losses."""
        from verdax.arena.audit import Audit

        pairing = self.agent, self.opponent or _get_default_opponent(self.match_settings.ghosts)
        runner = self.create_runner(pairing, pinned=False)
        (results,) = runner.play_matches(pairing)
        self.write_outputs(Audit.of(results, *pairing), runner)


@dataclass(frozen=True)
class PlanCommand:
    """Show the planner's plan on one day of a game, beside the money that it then earns."""

    day: int = 0
    """Plan at the start of this day. Until then, the planner plays a fresh game, and a recorded game
    follows its recording."""
    opponent: str | None = None
    """By default `starter`, or with --ghosts, the recorded opponent."""
    policy: str | None = None
    """The class that a run of your own model needs, as module:Class or path/to/file.py:Class."""
    seed: int | None = None
    """The seed of a fresh game, 0 by default."""
    ghosts: tuple[Path, ...] = ()
    """Use a recorded game instead: files, directories, archives or datasets."""
    player: str | None = None
    """The recorded player whose farm is planned; by default the one in the first seat."""
    game: int = 0
    """The index of the game, counted from 0 as in `match`."""
    configuration: str = "{}"
    """Official keys as a JSON object, for rules other than the defaults. A recorded game keeps its own."""
    json: bool = False
    """Print one JSON object."""
    html: Path | None = None
    """Also write the report, with plots, as one .html file."""
    save: Path | None = None
    """Also write the plan as a file that `script:FILE` plays."""
    overwrite: bool = False
    """Replace the file of --save if it exists."""

    def run(self) -> None:
        """Play the game, print the plan and optionally save it."""
        start_jax()

        from verdax.agents.kaggriculture.planner.agent import save_season
        from verdax.arena.host import load_player
        from verdax.arena.pages import check_figure_path
        from verdax.arena.plans import SeasonPlan, plan_fixture, select_fixture

        if self.html:
            check_figure_path(self.html, HTML_SUFFIXES)
        if self.save:
            check_writable(self.save, self.overwrite)
        configuration = parse_configuration(self.configuration)
        fixture = select_fixture(self.seed, self.ghosts, self.player, self.game, self.day, configuration)
        opponent = load_player(self.opponent or _get_default_opponent(self.ghosts), policy=self.policy)
        season, final_money = plan_fixture(opponent, fixture, self.day)
        _write_report(SeasonPlan.of(season, final_money), self.json, self.html)
        if self.save:
            save_season(self.save, season, self.overwrite)
            _print_saved_paths([self.save], self.json)


@contextmanager
def _suggest_drop(league_path: Path, stored_names: Sequence[str], policy: Sequence[str]) -> Iterator[None]:
    """Extend an error that comes from loading one of `stored_names`, which the user did not name."""
    from verdax.arena.host import load_player

    try:
        yield
    except VerdaxError as error:
        for name in stored_names:
            try:
                load_player(name, policy=policy)
            except VerdaxError as load_error:
                if load_error.args == error.args:
                    raise VerdaxError(
                        f"{error}. That agent is in {league_path}; to continue without it, add --drop {name}"
                    ) from None
        raise


def _get_default_opponent(ghost_paths: Sequence[Path], fresh_game_opponent: str = "starter") -> str:
    return RECORDED if ghost_paths else fresh_game_opponent


def _write_report(report: "BaseReport", as_json: bool, html_path: Path | None) -> None:
    """Print `report`, and on the first host also write it to `html_path`."""
    import jax

    page = report.page()
    print_result(report, page.text(), as_json)
    if html_path and jax.process_index() == 0:
        with write_atomically(html_path, overwrite=True) as file:
            file.write(page.render_html().encode(errors="replace"))


def _print_saved_paths(paths: Sequence[Path], as_json: bool) -> None:
    """List `paths`: on stderr with `as_json`, because stdout must then hold only the JSON object."""
    print_line = print_status if as_json else print
    for path in paths:
        print_line(f"Saved {path}")
