"""The farm's built-in agents, its network, and their loaders."""

from typing import TYPE_CHECKING

from verdax.envs.common.lazy_exports import create_lazy_exports

if TYPE_CHECKING:
    from verdax.agents.kaggriculture.baselines import pass_agent, random_agent, starter_agent
    from verdax.agents.kaggriculture.lookahead import StockTracker, play_rollouts
    from verdax.agents.kaggriculture.network.farmer import load_neural_agent, ship
    from verdax.agents.kaggriculture.network.layers import Embeddings
    from verdax.agents.kaggriculture.network.policy import FarmPolicy
    from verdax.agents.kaggriculture.network.trunk import Trunk
    from verdax.agents.kaggriculture.roster import load_agent
    from verdax.agents.kaggriculture.script.farmer import create_script_variant, script_agent
    from verdax.agents.kaggriculture.script.files import (
        load_parameters,
        load_shipped_parameters,
        save_parameters,
    )
else:
    __getattr__, __dir__ = create_lazy_exports(__name__)

__all__ = [
    "Embeddings",
    "FarmPolicy",
    "StockTracker",
    "Trunk",
    "create_script_variant",
    "load_agent",
    "load_neural_agent",
    "load_parameters",
    "load_shipped_parameters",
    "pass_agent",
    "play_rollouts",
    "random_agent",
    "save_parameters",
    "script_agent",
    "ship",
    "starter_agent",
]
