"""Agent and policy types, the learners that train policies, and run directories."""

from typing import TYPE_CHECKING

from verdax.envs.common.lazy_exports import create_lazy_exports

if TYPE_CHECKING:
    from verdax.agents.agent import Agent, Remembering
    from verdax.agents.cloning import Cloner
    from verdax.agents.policy import Categorical, Chooser, Decision, Policy, decide
    from verdax.agents.ppo import PPO
    from verdax.agents.runs import keep_checkpoint, open_run, read_weights
    from verdax.agents.settings.common import CloningSettings, Judging, PPOSettings
    from verdax.agents.settings.farm import FINE_TUNING, FarmCloning, FarmSettings, NetworkSettings
    from verdax.agents.settings.flock import FlockSettings
    from verdax.agents.settings.hummingbird import HummingbirdCloning, HummingbirdSettings, IslandSettings
    from verdax.agents.training import train
else:
    __getattr__, __dir__ = create_lazy_exports(__name__)

__all__ = [
    "FINE_TUNING",
    "PPO",
    "Agent",
    "Categorical",
    "Chooser",
    "Cloner",
    "CloningSettings",
    "Decision",
    "FarmCloning",
    "FarmSettings",
    "FlockSettings",
    "HummingbirdCloning",
    "HummingbirdSettings",
    "IslandSettings",
    "Judging",
    "NetworkSettings",
    "PPOSettings",
    "Policy",
    "Remembering",
    "decide",
    "keep_checkpoint",
    "open_run",
    "read_weights",
    "train",
]
