"""The hard held-out suites. Their levels are frozen: tests/arena/hummingbird/test_suites.py pins them."""

from typing import NamedTuple

from verdax.arena.hummingbird.flights import generate_designed_layouts
from verdax.envs.common.errors import VerdaxError
from verdax.envs.hummingbird.design import Design
from verdax.envs.hummingbird.level import Level

SUITE_SIZE = 512


class Suite(NamedTuple):
    """The levels of one design on SUITE_SIZE consecutive seeds, which training never samples."""

    design: Design
    first_seed: int


# Both have 14 flowers within a smaller radius than the default, which leaves time for detours.
SUITES = {
    "blocked": Suite(Design(6.0, 0.6, evenness=1.0, blocking=1.0, pillar_radius=1.0), 2_000_000_000),
    "tilted": Suite(Design(5.0, 0.7, evenness=1.0, tilt=80.0), 2_000_001_000),
}


def generate_suite(name: str) -> Level:
    """Generate the batch of levels of the suite `name`: `blocked` or `tilted`."""
    if name not in SUITES:
        raise VerdaxError(f"Unknown suite {name!r}; expected {' or '.join(SUITES)}")
    design, first_seed = SUITES[name]
    return generate_designed_layouts(range(first_seed, first_seed + SUITE_SIZE), design)
