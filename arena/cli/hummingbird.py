"""The commands `hummingbird` and `design`. Each imports JAX only when it runs."""

from dataclasses import dataclass
from pathlib import Path

import tyro

from verdax.arena.cli.console import print_result
from verdax.arena.common.progress import print_status
from verdax.arena.hummingbird.settings import DesignSettings, EvaluationFiles, EvaluationSettings
from verdax.arena.machine import start_jax
from verdax.envs.common.validation import validate_settings


@dataclass(frozen=True)
class HummingbirdCommand:
    """Evaluate a bird on unseen layouts, a suite or a level file, and report per-episode means."""

    policy: tyro.conf.Positional[str]
    """random, script, pilot, neural, neural-v1 or a run directory."""
    settings: tyro.conf.OmitArgPrefixes[EvaluationSettings]
    files: tyro.conf.OmitArgPrefixes[EvaluationFiles]
    json: bool = False
    """Print one JSON object."""

    def run(self) -> None:
        """Run the evaluation and print its report."""
        settings = validate_settings(self.settings)

        from verdax.agents.hummingbird.roster import load_birds
        from verdax.arena.hummingbird.evaluation import run_evaluation

        start_jax()
        report = run_evaluation(load_birds(self.policy), settings, self.files, print_status)
        print_result(report.to_json(), report.format_text(), self.json)


@dataclass(frozen=True)
class DesignCommand:
    """Find hummingbird levels that a bird clears at a target rate, and write them as a level file."""

    policy: tyro.conf.Positional[str]
    """The bird that plays the tests: random, script, pilot, neural, neural-v1 or a run directory."""
    out: Path
    """The level file to write."""
    settings: tyro.conf.OmitArgPrefixes[DesignSettings]
    overwrite: bool = False
    """Replace the file if it exists."""
    json: bool = False
    """Print one JSON object."""

    def run(self) -> None:
        """Search for the levels, write them and print their play tests."""
        settings = validate_settings(self.settings)

        from verdax.agents.hummingbird.roster import load_birds
        from verdax.arena.hummingbird.level_design import design_levels

        start_jax()
        result = design_levels(load_birds(self.policy), settings, self.out, self.overwrite)
        print_result(result, result.format_summary(self.out), self.json)
