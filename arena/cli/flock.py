"""The commands `train.py ppo flock` and `eval.py flock`. Each imports JAX only when it runs."""

from dataclasses import dataclass
from pathlib import Path

import tyro

from verdax.agents.settings.flock import FlockSettings
from verdax.arena.cli.console import print_result
from verdax.arena.cli.training import LearnCommand
from verdax.arena.common.progress import print_status
from verdax.arena.hummingbird.settings import EvaluationSettings, LayoutCount, LayoutSeed
from verdax.arena.machine import start_jax
from verdax.envs.common.formatting import format_count
from verdax.envs.common.validation import validate_settings
from verdax.envs.hummingbird.flock_settings import BirdCount
from verdax.envs.hummingbird.settings import DEFAULT_DENSITY, DEFAULT_RADIUS, Density, Radius


@dataclass(frozen=True)
class FlockPPOCommand(LearnCommand):
    """Train 2 to 4 birds in one level with PPO, cooperating or competing for nectar."""

    settings: tyro.conf.OmitArgPrefixes[FlockSettings] = FlockSettings()

    def run(self) -> None:
        """Train with the parsed settings."""
        self.train_learner(self.settings)


@dataclass(frozen=True)
class FlockCommand:
    """Evaluate 2 to 4 birds in one level, and compare their time with a single bird's on the same levels."""

    policy: tyro.conf.Positional[str]
    """A flock's run directory, or a single bird: random, script, neural or a run directory."""
    birds: BirdCount | None = None
    """The number of birds. By default, as many as the policy was trained with, or 2."""
    opponent: str | None = None
    """The policy of every seat but the first. By default, the same policy."""
    baseline: str | None = "neural"
    """The single bird that flies the same levels alone. None skips it."""
    layouts: LayoutCount = EvaluationSettings.layouts
    """The number of unseen layouts."""
    seed: LayoutSeed = 0
    """The first layout's seed; the others are consecutive."""
    radius: Radius = DEFAULT_RADIUS
    """r, from 3 to 11: the flowers stand within this many meters of the center."""
    density: Density = DEFAULT_DENSITY
    """c, from 0.1 to 1: a layout has about 4rc flowers."""
    levels: Path | None = None
    """Evaluate on this level file instead of unseen layouts."""
    json: bool = False
    """Print one JSON object."""

    def run(self) -> None:
        """Run the evaluation and print its report."""
        validate_settings(self)

        from verdax.agents.flock.roster import load_flock_agent
        from verdax.agents.hummingbird.roster import load_birds
        from verdax.arena.flock.report import evaluate_flock
        from verdax.arena.hummingbird.evaluation import prepare_levels

        start_jax()
        agent = load_flock_agent(self.policy)
        opponent = None if self.opponent is None else load_flock_agent(self.opponent)
        baseline = None if self.baseline is None else load_birds(self.baseline)
        settings = EvaluationSettings(
            layouts=self.layouts, seed=self.seed, radius=self.radius, density=self.density
        )
        levels = prepare_levels(settings, self.levels)
        print_status(f"Evaluating {format_count(len(levels.seed), 'layout')}")
        report = evaluate_flock(agent, levels, self.birds, opponent, baseline, self.seed)
        print_result(report, report.format_text(), self.json)
