"""The settings of a training run. This package does not import JAX, so that `--help` is fast.

A field's name is its command-line option and its key in `settings.json`. Its docstring is its help text.
"""

from verdax.agents.settings.common import CloningSettings, Judging, PPOSettings
from verdax.agents.settings.farm import FINE_TUNING, FarmCloning, FarmSettings, NetworkSettings
from verdax.agents.settings.hummingbird import HummingbirdCloning, HummingbirdSettings, IslandSettings

__all__ = [
    "FINE_TUNING",
    "CloningSettings",
    "FarmCloning",
    "FarmSettings",
    "HummingbirdCloning",
    "HummingbirdSettings",
    "IslandSettings",
    "Judging",
    "NetworkSettings",
    "PPOSettings",
]
