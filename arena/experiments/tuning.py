"""Tuning the script's parameters with CMA-ES, against itself and ghosts."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float

from verdax.agents.kaggriculture.script.farmer import create_team_agent, script_agent
from verdax.agents.kaggriculture.script.files import (
    SHIPPED,
    TUNED_PARAMETERS_FILE,
    load_parameters,
    save_parameters,
)
from verdax.agents.kaggriculture.script.knobs import KNOBS, turned
from verdax.agents.kaggriculture.script.parameters import ScriptParameters
from verdax.agents.runs import open_run
from verdax.agents.storage.experiments import PORTABLE_SCOPE, checksum_json
from verdax.agents.storage.run_settings import check_budget
from verdax.arena.common.progress import show_progress
from verdax.arena.experiments.search import Search, check_search_configuration, sample_fixtures
from verdax.arena.fixtures import Fixture, check_game_source, recorded_fixtures
from verdax.arena.games import Player, RecordedPlayer, attach_ghosts, play
from verdax.envs.kaggriculture.catalog import PLAYER_COUNT
from verdax.envs.kaggriculture.replays.loading import load_games

if TYPE_CHECKING:
    from verdax.arena.cli.tuning_settings import TuningSettings

POPULATION_SIZE = 32  # divides the size of every block of games, as `create_team_agent` requires
START_PARAMETERS_FILE = "start.json"


def tune_script(
    settings: TuningSettings,
    run_directory: Path,
    stop: Callable[[], bool] = lambda: False,
    report: Callable[[int, dict[str, float]], None] = lambda generation, metrics: None,
    deadline: float = math.inf,
) -> int:
    """Start or resume tuning in `run_directory`, and return the number of generations that it then has.

    `stop` is called before each generation, and `report` after it with its number and metrics. No generation
    starts after the monotonic `deadline`.
    """
    check_game_source(bool(settings.ghosts), player=settings.player)
    check_search_configuration(settings.configuration)
    check_budget(run_directory, settings)
    start_file = run_directory / START_PARAMETERS_FILE
    initial_parameters = None if start_file.is_file() else _load_initial_parameters(settings.init)
    ghost_fixtures: list[Fixture] = []
    if settings.ghosts:
        ghost_fixtures = attach_ghosts(recorded_fixtures(load_games(settings.ghosts), settings.player))

    with open_run(run_directory, settings) as run:
        if initial_parameters:
            save_parameters(start_file, *initial_parameters)
        start_parameters = load_parameters(start_file)
        start_checksum = {f"the checksum of {START_PARAMETERS_FILE}": checksum_json(start_file)}
        run.check_experiment({PORTABLE_SCOPE: start_checksum})
        search = Search(run, settings, np.zeros(KNOBS), POPULATION_SIZE, ghost_fixtures)

        with show_progress("Tuning", settings.generations, "generation", deadline) as progress:
            while True:
                mean_parameters = turned(start_parameters, search.mean)
                save_parameters(run_directory / TUNED_PARAMETERS_FILE, *mean_parameters, overwrite=True)
                if search.generation >= settings.generations or time.monotonic() >= deadline or stop():
                    return search.generation

                population = search.sample_population()
                candidates = [turned(start_parameters, vector) for vector in population]
                losses, metrics = _evaluate_generation(
                    settings, search.generation, candidates, mean_parameters, ghost_fixtures
                )
                detail = ", ".join(
                    f"{name.replace('_', ' ')} {value:,.0f}" for name, value in metrics.items()
                )
                metrics = search.finish_generation(population, losses, metrics)
                progress.update(search.generation, detail)
                report(search.generation, metrics)


def _load_initial_parameters(init: str | None) -> ScriptParameters:
    path = Path(init or SHIPPED)
    return load_parameters(path / TUNED_PARAMETERS_FILE if path.is_dir() else path)


def _evaluate_generation(
    settings: TuningSettings,
    generation: int,
    candidates: list[ScriptParameters],
    mean_parameters: ScriptParameters,
    ghost_fixtures: Sequence[Fixture],
) -> tuple[Float[np.ndarray, " candidate"], dict[str, float]]:
    """Return the losses of `candidates`, and metrics. All play the same games, new in each generation."""
    rng = np.random.default_rng([settings.seed, generation])
    mirror_fixtures = sample_fixtures(rng, settings.games, settings.configuration)
    matches: dict[str, tuple[Player, list[Fixture]]] = {
        "mirror": (script_agent(mean_parameters), mirror_fixtures)
    }
    if ghost_fixtures:
        indices = rng.choice(len(ghost_fixtures), settings.games)
        matches["ghosts"] = RecordedPlayer.GHOST, [ghost_fixtures[index] for index in indices]

    team_agent = create_team_agent(candidates)
    scores = []
    metrics: dict[str, float] = {}
    for name, (opponent, fixtures) in matches.items():
        results = play(team_agent, opponent, [fixture for fixture in fixtures for _ in candidates])
        money, opponent_money = results.money.reshape(
            -1, POPULATION_SIZE, PLAYER_COUNT
        ).T  # [candidate, game]
        scores.append((money - settings.rivalry * opponent_money).mean(axis=1))
        metrics[f"{name}_money"] = float(money.mean())
        metrics[f"{name}_margin"] = float((money - opponent_money).mean())
    return -np.mean(scores, axis=0), metrics
