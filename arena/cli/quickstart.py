"""`train.py` without arguments: the full pipeline, with small budgets."""

from dataclasses import replace
from pathlib import Path

from verdax.agents.settings.common import CloningSettings, Judging
from verdax.agents.settings.farm import FINE_TUNING, FarmCloning
from verdax.arena.cli.reports import CompareCommand
from verdax.arena.cli.settings import MatchSettings
from verdax.arena.cli.training import FarmCloningCommand, FarmPPOCommand
from verdax.arena.common.progress import print_status

_RUNS_DIRECTORY = Path("runs/quickstart")
_GAME_COUNT = 16
_CLONING_SETTINGS = FarmCloning(
    teacher="script",
    opponent=("starter",),
    bc=CloningSettings(steps=100_000, held_out=0, sequence=1),
    judging=Judging(judged_games=0),
)
_FINE_TUNING_SETTINGS = replace(
    FINE_TUNING,
    opponent=("starter",),
    ppo=replace(FINE_TUNING.ppo, steps=40_000, warm_up=10_000),
    judging=Judging(judged_games=0),
)


def run_quickstart() -> None:
    """Clone the scripted farmer, fine-tune the clone with PPO, and print a comparison of the two."""
    clone_directory, tuned_directory = _RUNS_DIRECTORY / "clone", _RUNS_DIRECTORY / "tuned"
    print_status("1 of 3: cloning the scripted farmer")
    FarmCloningCommand(clone_directory, settings=_CLONING_SETTINGS).run()
    print_status("2 of 3: fine-tuning the clone with PPO")
    FarmPPOCommand(tuned_directory, settings=replace(_FINE_TUNING_SETTINGS, init=str(clone_directory))).run()
    print_status(f"3 of 3: comparing the two in {_GAME_COUNT} fresh games against the clone")
    CompareCommand(
        (str(tuned_directory),), str(clone_directory), match_settings=MatchSettings(_GAME_COUNT)
    ).run()
