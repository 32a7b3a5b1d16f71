"""Evaluate agents and engines."""

import functools
import operator
import sys

from verdax.arena.cli import breakdown, files, flock, hummingbird, island, reports, viewer
from verdax.arena.cli.config_file import CommandLine, create_subcommand
from verdax.arena.cli.console import exit_on_error
from verdax.arena.common.progress import log_to_stderr
from verdax.arena.machine import get_memory_advice

COMMANDS: dict[str, type] = {
    "match": reports.MatchCommand,
    "compare": reports.CompareCommand,
    "league": reports.LeagueCommand,
    "variance": reports.VarianceCommand,
    "shops": reports.ShopsCommand,
    "breakdown": breakdown.BreakdownCommand,
    "audit": reports.AuditCommand,
    "plan": reports.PlanCommand,
    "view": viewer.ViewCommand,
    "export": files.ExportCommand,
    "check": files.CheckCommand,
    "import": files.ImportCommand,
    "parity": files.ParityCommand,
    "hummingbird": hummingbird.HummingbirdCommand,
    "flock": flock.FlockCommand,
    "design": hummingbird.DesignCommand,
    "island": island.IslandCommand,
}


def main() -> None:
    """Parse `sys.argv` into one of `COMMANDS` and call its `run` method."""
    with exit_on_error():
        commands = functools.reduce(operator.or_, map(create_subcommand, COMMANDS, COMMANDS.values()))
        command = CommandLine.from_arguments(sys.argv[1:]).parse_command(commands, __doc__)
    with exit_on_error(get_memory_advice(command)), log_to_stderr():
        command.run()


if __name__ == "__main__":
    main()
