"""Commands that write or check the farm's files: submissions, datasets and recorded games."""

import itertools
import sys
from dataclasses import dataclass
from pathlib import Path

import tyro

from verdax.arena.cli.configuration import parse_configuration
from verdax.arena.cli.console import print_result
from verdax.arena.cli.settings import MatchSettings
from verdax.arena.common.progress import print_status, show_progress
from verdax.arena.machine import start_jax
from verdax.envs.common.errors import VerdaxError


@dataclass(frozen=True)
class ExportCommand:
    """Package a farm agent as a Kaggle submission, and check it. A failed check gives exit status 1."""

    agent: tyro.conf.Positional[str]
    """pass, random, starter, script[:FILE], neural, knn:PATH:LABEL or a run directory."""
    out: Path
    """The .tar.gz to write."""
    policy: str | None = None
    """The class that a run of your own model needs, as module:Class or path/to/file.py:Class."""
    python: Path | None = None
    """Run the checks in this interpreter, which must have kaggle-environments. By default they run in the
    current one, with Verdax hidden."""
    seed: int = 0
    """The seed of the checked game. In every game, the archive draws the random numbers of this seed."""
    configuration: str = "{}"
    """Official keys as a JSON object, for rules other than the defaults. The archive plays only those."""
    keep_failed: bool = False
    """Write the archive even if a check fails."""
    overwrite: bool = False
    """Replace the file if it exists."""
    json: bool = False
    """Print one JSON object."""

    def run(self) -> None:
        """Export the agent and print the result of each check."""
        configuration = parse_configuration(self.configuration)

        import jax

        jax.config.update("jax_platforms", "cpu")  # the archive targets a CPU, so do not initialize a GPU

        from verdax.arena.export.exporter import export_agent
        from verdax.arena.games.players import CommandPlayer, RecordedPlayer
        from verdax.arena.host import load_player
        from verdax.arena.submissions import Submission

        agent = load_player(self.agent, policy=self.policy)
        if isinstance(agent, RecordedPlayer | CommandPlayer | Submission):
            raise VerdaxError(
                f"{self.agent} is a submission or a recording already; "
                "export takes the name of a JAX agent, or a run directory"
            )
        report = export_agent(
            agent,
            self.out,
            configuration=configuration,
            seed=self.seed,
            python=self.python,
            overwrite=self.overwrite,
            keep_failed=self.keep_failed,
            progress=print_status,
        )
        print_result(report, report.summary(), self.json)
        if report.failed:
            raise VerdaxError(report.format_error_message())


@dataclass(frozen=True)
class CheckCommand:
    """Test a submission under the official runner and over HTTP. A failed check gives exit status 1."""

    submission: tyro.conf.Positional[Path]
    """An archive, a directory with a main.py, or a Python file, which is checked without its neighbors."""
    python: Path | None = None
    """Run the checks in this interpreter, which must have kaggle-environments. By default they run in the
    current one, with Verdax hidden."""
    seed: int = 0
    """The seed of the checked game."""
    configuration: str = "{}"
    """Official keys as a JSON object, for rules other than the defaults."""
    time_bank: float = MatchSettings.time_bank
    """Seconds that the agent may use in a game beyond 1 per turn, at most 60. Less detects a hang sooner."""
    json: bool = False
    """Print one JSON object."""

    def run(self) -> None:
        """Check the submission and print the result of each check."""
        from verdax.arena.export.checker import check_submission

        report = check_submission(
            self.submission,
            configuration=parse_configuration(self.configuration),
            seed=self.seed,
            python=self.python,
            time_bank=self.time_bank,
            progress=print_status,
        )
        print_result(report, report.summary(), self.json)
        if report.failed:
            raise VerdaxError(report.format_error_message())


@dataclass(frozen=True)
class ImportCommand:
    """Verify recorded games once, and write them as one compact dataset for --ghosts and `load_games`."""

    paths: tyro.conf.Positional[tuple[Path, ...]]
    """Replays, tapes, datasets, or directories or zip archives of them."""
    out: Path
    """The dataset to write."""
    overwrite: bool = False
    """Replace the file if it exists."""
    json: bool = False
    """Print one JSON object."""

    def run(self) -> None:
        """Write the dataset and print a summary of it."""
        from verdax.envs.kaggriculture.replays.loading import import_games

        start_jax()
        with show_progress("Importing", total=None) as progress:
            report = import_games(self.paths, self.out, overwrite=self.overwrite, progress=progress.update)
        print_result(report, report.summary(), self.json)


@dataclass(frozen=True)
class ParityCommand:
    """Compare every observation with the official engine's. A mismatch gives exit status 1."""

    paths: tyro.conf.Positional[tuple[Path, ...]] = ()
    """Replays, tapes, or directories or zip archives of them."""
    generated: int = 0
    """Also play this many generated games, under several configurations."""
    seed: int = 0
    """The index of the first generated game."""
    json: bool = False
    """Print one JSON object."""

    def run(self) -> None:
        """Play the games on both engines and print the mismatches."""
        if self.generated < 0 or not (self.paths or self.generated):
            raise VerdaxError(
                f"Give files or directories of games, or a positive --generated, not {self.generated}"
            )

        from verdax.arena.parity import check_parity
        from verdax.arena.parity.fuzzing import generate_named_tapes
        from verdax.envs.kaggriculture.replays.loading import read_tapes

        start_jax()
        tapes = itertools.chain(read_tapes(self.paths), generate_named_tapes(self.generated, self.seed))
        # Files are read lazily, so the number of their games is unknown.
        with show_progress("Checking", total=None if self.paths else self.generated) as progress:
            report = check_parity(
                tapes, on_progress=lambda partial_report: progress.update(partial_report.games)
            )
        print_result(report, report.format_summary(), self.json)
        if report.mismatches:
            sys.exit(1)
