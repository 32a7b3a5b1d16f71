"""Evaluation of birds and islands: rollouts, reports, pictures and play-tested level design."""

from typing import TYPE_CHECKING

from verdax.envs.common.lazy_exports import create_lazy_exports

if TYPE_CHECKING:
    from verdax.arena.hummingbird.flights import (
        FlightResults,
        fly,
        generate_designed_layouts,
        generate_layout,
        generate_uniform_layouts,
        layouts,
        record,
    )
    from verdax.arena.hummingbird.island_evaluation import evaluate_island
    from verdax.arena.hummingbird.pictures import flight_picture, heat_map, render_flight
    from verdax.arena.hummingbird.suites import SUITES, generate_suite
    from verdax.arena.hummingbird.summary import Summary, summarise
    from verdax.arena.hummingbird.surveys import evaluate_birds, survey_grid
else:
    __getattr__, __dir__ = create_lazy_exports(__name__)

__all__ = [
    "SUITES",
    "FlightResults",
    "Summary",
    "evaluate_birds",
    "evaluate_island",
    "flight_picture",
    "fly",
    "generate_designed_layouts",
    "generate_layout",
    "generate_suite",
    "generate_uniform_layouts",
    "heat_map",
    "layouts",
    "record",
    "render_flight",
    "summarise",
    "survey_grid",
]
