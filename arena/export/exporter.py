"""From an agent to a validated submission archive."""

import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from verdax.agents.agent import Agent, Remembering, bind_agent
from verdax.agents.kaggriculture.planner.agent import Planner, require_jax_agent
from verdax.arena.export.packing import write_submission_archive
from verdax.arena.export.program import create_zero_memory, lower_agent, play_turn
from verdax.arena.export.report import ExportReport
from verdax.arena.export.validator import find_interpreter, validate_archive
from verdax.envs.common.errors import VerdaxError
from verdax.envs.common.files import check_writable, write_atomically
from verdax.envs.common.schedule import Schedule
from verdax.envs.kaggriculture.catalog import PLAYER_COUNT
from verdax.envs.kaggriculture.configuration import Configuration
from verdax.envs.kaggriculture.engine import reset, step
from verdax.envs.kaggriculture.engine.faults import check
from verdax.envs.kaggriculture.engine.rules import Rules, make_rules
from verdax.envs.kaggriculture.state import Action


def export_agent(
    agent: Agent | Remembering | Planner,
    out: str | os.PathLike[str],
    *,
    configuration: Mapping[str, Any] | None = None,
    seed: int = 0,
    python: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    keep_failed: bool = False,
    progress: Callable[[str], None] = lambda text: None,
) -> ExportReport:
    """Pack `agent` as a Kaggle submission, validate it in one game, and write it if every check passes.

    Args:
        agent: A JAX farm agent. The planner is rejected, since its solver cannot be exported.
        out: The `.tar.gz` file to write.
        configuration: The official configuration keys of the rules to export for, without `seed`.
        seed: The archive cannot see a game's seed, so it always draws the agent's random numbers for this
            one. It is also the seed of the validation game, which makes that exact for any agent.
        python: The interpreter that validates the archive. By default, the current one.
        overwrite: Whether to replace an existing `out`.
        keep_failed: Whether to write `out` even if a check fails.
        progress: Called with a message before each long stage.

    Returns:
        The result of each check. A failed check does not raise.
    """
    agent = require_jax_agent(agent)
    output_path = Path(out)
    parsed_configuration = Configuration.parse(configuration)
    if not output_path.name.endswith(".tar.gz"):
        raise VerdaxError(f"{output_path}: the name of a submission archive must end in .tar.gz")
    if configuration and configuration.get("seed") is not None:
        raise VerdaxError(
            f"configuration has the seed {configuration['seed']!r}, but an archive plays any seed; see --seed"
        )
    check_writable(output_path, overwrite)
    interpreter = find_interpreter(python or sys.executable)

    with tempfile.TemporaryDirectory(prefix="verdax-export-") as temporary_directory:
        archive = Path(temporary_directory, "submission.tar.gz")
        with jax.default_device(jax.devices("cpu")[0]):  # as on Kaggle; a GPU rounds differently
            rules = make_rules(parsed_configuration, schedule=Schedule())
            write_submission_archive(lower_agent(agent, rules, seed), parsed_configuration, archive)
            progress("Playing the agent against itself here")
            expected_money = _play_reference_game(agent, rules, seed)
        validation, http_validation = validate_archive(
            interpreter, archive, parsed_configuration, seed, progress=progress
        )
        report = ExportReport(
            out=str(output_path),
            written=False,
            size_bytes=archive.stat().st_size,
            money_here=expected_money,
            trial=validation,
            http_trial=http_validation,
        )
        if keep_failed or not report.failed:
            with archive.open("rb") as source, write_atomically(output_path, overwrite) as target:
                shutil.copyfileobj(source, target)
            report.written = True
    return report


def _play_reference_game(agent: Agent | Remembering, rules: Rules, seed: int) -> list[int]:
    """Play `agent` against itself on the JAX engine, and return the final money by seat.

    The game is not batched, since the arena's blocks of games could round a network's sums differently.
    """
    agent = bind_agent(agent, rules)
    state = reset(rules, seed)
    memories = [create_zero_memory(rules, agent, state)] * PLAYER_COUNT
    for step_index in range(int(rules.last_step)):
        is_first_turn = np.bool_(step_index == 0)
        unit_commands, orders = [], []
        for seat in range(PLAYER_COUNT):
            seat_commands, seat_orders, memories[seat] = play_turn(
                rules, agent, memories[seat], is_first_turn, state, np.int32(seat)
            )
            unit_commands.append(seat_commands)
            orders.append(seat_orders)
        action = Action(*jax.device_put((np.stack(unit_commands, axis=1), np.stack(orders, axis=1))))
        state = step(rules, state, action)
    check(state, [f"The agent's game against itself with seed {seed}"])
    return state.money.tolist()
