"""The command `island`. It imports JAX only when it runs."""

from dataclasses import dataclass

import tyro

from verdax.arena.cli.console import print_result
from verdax.arena.hummingbird.settings import LayoutCount, LayoutSeed
from verdax.arena.machine import start_jax
from verdax.envs.common.validation import validate_settings


@dataclass(frozen=True)
class IslandCommand:
    """Compare a trained island's levels with those of its baselines, and report what its bird has learned."""

    policy: tyro.conf.Positional[str]
    """neural, neural-v1 or a run directory. Its own bird flies the levels."""
    layouts: LayoutCount | None = None
    """The number of terrains. By default, 256 for the generator `designer` and 4,000 for `ppo`."""
    seed: LayoutSeed = 0
    """The first terrain's seed; the others are consecutive."""
    suites: bool = True
    """Also evaluate the bird on the held-out suites, and on 1,000 layouts at r = 7, c = 0.5."""
    baseline: str | None = None
    """A run with as many seeds, such as one of --generator uniform, whose bird is compared on those."""
    json: bool = False
    """Print one JSON object."""

    def run(self) -> None:
        """Run the comparison and print its report."""
        validate_settings(self)

        from verdax.arena.hummingbird.island_evaluation import evaluate_island

        start_jax()
        report = evaluate_island(self.policy, self.layouts, self.seed, self.baseline, self.suites)
        print_result(report, report.format_text(), self.json)
