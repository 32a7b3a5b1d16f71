"""Matches between agents, their reports, export to Kaggle, and the training entry point."""

from typing import TYPE_CHECKING

from verdax.envs.common.lazy_exports import create_lazy_exports

if TYPE_CHECKING:
    from verdax.arena.audit import Audit
    from verdax.arena.bound_players import BoundPlayer, bind_player
    from verdax.arena.breakdown.report import Breakdown
    from verdax.arena.compare import Comparison
    from verdax.arena.courses import learn
    from verdax.arena.diary import Diary
    from verdax.arena.export.checker import check_submission
    from verdax.arena.export.exporter import export_agent
    from verdax.arena.fixtures import Fixture, fresh_fixtures, recorded_fixtures
    from verdax.arena.flips import flips_chart
    from verdax.arena.game_selection import find_flips, find_losses, save_flips, save_losses
    from verdax.arena.games import MatchResults, play
    from verdax.arena.host import load_player
    from verdax.arena.league import League
    from verdax.arena.leagues.store import load_league, play_league
    from verdax.arena.machine import start_jax
    from verdax.arena.match import Match, tabulate_mean_money
    from verdax.arena.pages import Page, create_table_page, interval_chart
    from verdax.arena.panel import PanelComparison
    from verdax.arena.plans import SeasonPlan, plan_game
    from verdax.arena.recorded_matches import RecordedMatch, record_match
    from verdax.arena.replay_files import ReplayFiles
    from verdax.arena.shops import FirstShops
    from verdax.arena.submissions import load_submission
    from verdax.arena.towns import explained_by_shops, pinned_seeds, seeds_that_gave, towns_page
    from verdax.arena.tuning.report import TuningResult
    from verdax.arena.tuning.settings import SubmissionTuning
    from verdax.arena.tuning.tuner import tune_submission
    from verdax.arena.variance import VarianceSplit
    from verdax.arena.viewer import write_viewer_page
else:
    __getattr__, __dir__ = create_lazy_exports(__name__)

__all__ = [
    "Audit",
    "BoundPlayer",
    "Breakdown",
    "Comparison",
    "Diary",
    "FirstShops",
    "Fixture",
    "League",
    "Match",
    "MatchResults",
    "Page",
    "PanelComparison",
    "RecordedMatch",
    "ReplayFiles",
    "SeasonPlan",
    "SubmissionTuning",
    "TuningResult",
    "VarianceSplit",
    "bind_player",
    "check_submission",
    "create_table_page",
    "explained_by_shops",
    "export_agent",
    "find_flips",
    "find_losses",
    "flips_chart",
    "fresh_fixtures",
    "interval_chart",
    "learn",
    "load_league",
    "load_player",
    "load_submission",
    "pinned_seeds",
    "plan_game",
    "play",
    "play_league",
    "record_match",
    "recorded_fixtures",
    "save_flips",
    "save_losses",
    "seeds_that_gave",
    "start_jax",
    "tabulate_mean_money",
    "towns_page",
    "tune_submission",
    "write_viewer_page",
]
