"""The hummingbird's baselines, networks and level generators, and their loaders."""

from typing import TYPE_CHECKING

from verdax.envs.common.lazy_exports import create_lazy_exports

if TYPE_CHECKING:
    from verdax.agents.hummingbird.baselines import compute_scripted_action, sample_random_action
    from verdax.agents.hummingbird.designer import Designer
    from verdax.agents.hummingbird.generators import FinishedEpisode, LevelGenerator
    from verdax.agents.hummingbird.island import IslandPolicy
    from verdax.agents.hummingbird.network import BirdPolicy
    from verdax.agents.hummingbird.roster import (
        Birds,
        load_birds,
        load_trained_weights,
        make_bird_agent,
        ship,
    )
else:
    __getattr__, __dir__ = create_lazy_exports(__name__)

__all__ = [
    "BirdPolicy",
    "Birds",
    "Designer",
    "FinishedEpisode",
    "IslandPolicy",
    "LevelGenerator",
    "compute_scripted_action",
    "load_birds",
    "load_trained_weights",
    "make_bird_agent",
    "sample_random_action",
    "ship",
]
