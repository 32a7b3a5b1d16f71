"""Evaluation of several hummingbirds in one level."""

from typing import TYPE_CHECKING

from verdax.envs.common.lazy_exports import create_lazy_exports

if TYPE_CHECKING:
    from verdax.arena.flock.flights import FlockResults, fly_flock
    from verdax.arena.flock.report import FlockReport, evaluate_flock
else:
    __getattr__, __dir__ = create_lazy_exports(__name__)

__all__ = ["FlockReport", "FlockResults", "evaluate_flock", "fly_flock"]
