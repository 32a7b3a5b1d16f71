"""Train an agent. With no arguments: clone the scripted farmer, fine-tune it and compare the two."""

import sys
from dataclasses import replace
from typing import Annotated, Any

import tyro

from verdax.arena.cli import flock, training
from verdax.arena.cli.config_file import CommandLine, create_subcommand
from verdax.arena.cli.console import exit_on_error, start_interrupt_listener
from verdax.arena.cli.given_options import find_given_options
from verdax.arena.cli.quickstart import run_quickstart
from verdax.arena.common.progress import log_to_stderr
from verdax.arena.machine import get_memory_advice


def _create_group(name: str, subcommands: Any, description: str) -> Any:
    return Annotated[subcommands, tyro.conf.subcommand(name, description=description)]


def parse_command() -> training.Command:
    """Parse the command line into one of the commands of `arena.cli.training`."""
    command_line = CommandLine.from_arguments(sys.argv[1:])
    given_options = find_given_options(training.DEFAULT_SETTINGS, command_line.arguments)
    farm_ppo = training.FineTuneCommand if "init" in given_options else training.FarmPPOCommand
    ppo_commands = (
        create_subcommand("kaggriculture", farm_ppo, training.FarmPPOCommand.__doc__)
        | create_subcommand("hummingbird", training.BirdPPOCommand)
        | create_subcommand("flock", flock.FlockPPOCommand)
    )  # fmt: skip
    cloning_commands = (
        create_subcommand("kaggriculture", training.FarmCloningCommand)
        | create_subcommand("hummingbird", training.BirdCloningCommand)
    )  # fmt: skip
    commands = (
        _create_group("bc", cloning_commands, "Clone a player.")
        | _create_group("ppo", ppo_commands, "Train or fine-tune with PPO.")
        | create_subcommand("script", training.ScriptCommand)
        | create_subcommand("tune", training.TuneCommand)
        | create_subcommand("template", training.TemplateCommand)
        | create_subcommand("study", training.StudyCommand)
    )
    command = command_line.parse_command(commands, __doc__)
    if isinstance(command, training.RunCommand):
        command = replace(command, given_options=given_options)
    return command


def main() -> None:
    """Run the command that the command line names, or the quick start if it has no arguments."""
    start_interrupt_listener()
    with log_to_stderr(), exit_on_error():
        if len(sys.argv) == 1:
            run_quickstart()
            return
        command = parse_command()
        with exit_on_error(get_memory_advice(command)):
            command.run()


if __name__ == "__main__":
    main()
