"""Kaggriculture, equal to kaggle-environments 1.32.7 in every field at every step."""

from typing import TYPE_CHECKING

from verdax.envs.common.lazy_exports import create_lazy_exports

if TYPE_CHECKING:
    from verdax.envs.kaggriculture.bitfields import command
    from verdax.envs.kaggriculture.catalog import Item, Kind, Op, Trade
    from verdax.envs.kaggriculture.configuration import Configuration
    from verdax.envs.kaggriculture.engine import done, reset, step, step_with_report
    from verdax.envs.kaggriculture.engine.faults import check
    from verdax.envs.kaggriculture.engine.rules import Rules, make_rules
    from verdax.envs.kaggriculture.game import Game
    from verdax.envs.kaggriculture.lookahead import sample_states
    from verdax.envs.kaggriculture.macro import MacroAction, execute
    from verdax.envs.kaggriculture.masks import RAW_ACTIONS, job_mask, order_limits, raw_mask
    from verdax.envs.kaggriculture.observation import Observation
    from verdax.envs.kaggriculture.official import from_observations, to_observation
    from verdax.envs.kaggriculture.official_observation import parse_action, parse_observation
    from verdax.envs.kaggriculture.replays.loading import import_games, load_games
    from verdax.envs.kaggriculture.replays.recordings import Recording, replay
    from verdax.envs.kaggriculture.state import Action, Commands, Report, State
    from verdax.envs.kaggriculture.step_report import PlayerReport
    from verdax.envs.kaggriculture.tokens import Tokens, tokenize
else:
    __getattr__, __dir__ = create_lazy_exports(__name__)

__all__ = [
    "RAW_ACTIONS",
    "Action",
    "Commands",
    "Configuration",
    "Game",
    "Item",
    "Kind",
    "MacroAction",
    "Observation",
    "Op",
    "PlayerReport",
    "Recording",
    "Report",
    "Rules",
    "State",
    "Tokens",
    "Trade",
    "check",
    "command",
    "done",
    "execute",
    "from_observations",
    "import_games",
    "job_mask",
    "load_games",
    "make_rules",
    "order_limits",
    "parse_action",
    "parse_observation",
    "raw_mask",
    "replay",
    "reset",
    "sample_states",
    "step",
    "step_with_report",
    "to_observation",
    "tokenize",
]
