"""A hummingbird feeds on a hilly island, whose flowers a second agent plants (arXiv 2510.15120)."""

from typing import TYPE_CHECKING

from verdax.envs.common.lazy_exports import create_lazy_exports

if TYPE_CHECKING:
    from verdax.envs.hummingbird.design import (
        Design,
        apply_design,
        generate_designed_level,
        sample_uniform_design,
    )
    from verdax.envs.hummingbird.engine import State
    from verdax.envs.hummingbird.flock import FlockState
    from verdax.envs.hummingbird.flock_observation import split_flock_observation
    from verdax.envs.hummingbird.generation import generate_level, generate_site
    from verdax.envs.hummingbird.level import Level
    from verdax.envs.hummingbird.level_file import load_levels, save_levels
    from verdax.envs.hummingbird.settings import DENSITIES, DESIGN_RANGES, FIRST_TRAINING_SEED, RADII, Senses
else:
    __getattr__, __dir__ = create_lazy_exports(__name__)

__all__ = [
    "DENSITIES",
    "DESIGN_RANGES",
    "FIRST_TRAINING_SEED",
    "RADII",
    "Design",
    "FlockState",
    "Level",
    "Senses",
    "State",
    "apply_design",
    "generate_designed_level",
    "generate_level",
    "generate_site",
    "load_levels",
    "sample_uniform_design",
    "save_levels",
    "split_flock_observation",
]
