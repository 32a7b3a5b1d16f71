"""Saving played games as Kaggle replay files, for the official viewer and for `load_games`."""

import json
import logging
import os
import uuid
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import jax
import msgspec
import numpy as np
from jaxtyping import Int

from verdax.arena.fixtures import Fixture
from verdax.arena.games import BlockCallback, MatchResults
from verdax.arena.games.match_step import StepRecord
from verdax.arena.parity.reference import import_official_package
from verdax.arena.submissions import FailureEffect
from verdax.envs.common.errors import VerdaxError
from verdax.envs.common.files import check_writable, wrap_file_errors, write_atomically
from verdax.envs.common.trees import index_tree
from verdax.envs.kaggriculture.actions import decode_action
from verdax.envs.kaggriculture.bitfields import AMOUNT, OP
from verdax.envs.kaggriculture.catalog import ENGINE_VERSION, PLAYER_COUNT, Op
from verdax.envs.kaggriculture.configuration import Configuration
from verdax.envs.kaggriculture.engine.rules import Rules
from verdax.envs.kaggriculture.official import to_observation
from verdax.envs.kaggriculture.replays.recordings import Recording, find_replay_errors
from verdax.envs.kaggriculture.replays.tapes import CrashSteps
from verdax.envs.kaggriculture.state import State

JsonObject = dict[str, Any]
GameCommands = Int[np.ndarray, "step player row"]
PlayerNames = tuple[str | None, str | None]  # by side; None stands for the recorded player in that seat

_logger = logging.getLogger(__name__)


class Trajectory(NamedTuple):
    """The steps of one game, as `ReplayFiles.save_game` takes them."""

    states: list[State]
    commands: GameCommands
    executed: GameCommands


class ReplayFiles:
    """A `callback_factory` for `play` that saves games as replay files. `paths` maps game indices to files.

    The constructor raises any error that would prevent a write, so that it comes before the games.

    Args:
        directory: The output directory, which is created if needed.
        fixtures: The fixtures that `play` will receive.
        names: The names of the first and the second player. None stands for the recorded player in that seat.
        games: The indices of the games to save; by default all.
        prefix: The start of each file name.
        overwrite: Whether to replace existing files.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        fixtures: Sequence[Fixture],
        names: PlayerNames,
        games: Iterable[int] | None = None,
        *,
        prefix: str = "game",
        overwrite: bool = False,
    ) -> None:
        directory, all_games = Path(directory), range(len(fixtures))
        self.paths: dict[int, Path] = {}
        for game in all_games if games is None else games:
            if game not in all_games:
                raise VerdaxError(
                    f"There is no game {game} to save; the indices are 0 to {len(fixtures) - 1}"
                )
            fixture = fixtures[game]
            name = f"{prefix}-{fixture.get_display_index(game)}-seed-{fixture.seed}-seat-{fixture.seat}.json"
            self.paths[game] = directory / name
        self._names, self._overwrite = names, overwrite
        # Created here, because the official package redirects stdout, which is not thread-safe.
        configurations = {fixtures[game].configuration for game in self.paths}
        self._templates = {configuration: create_template(configuration) for configuration in configurations}
        with wrap_file_errors(directory, "directory"):
            directory.mkdir(parents=True, exist_ok=True)
        for path in self.paths.values():
            check_writable(path, overwrite)

    def __call__(self, rules: Rules, game_indices: list[int]) -> BlockCallback | None:
        """Return a recorder for the block of `game_indices`, or None if none of them is to be saved."""
        batch_indices = {game: index for index, game in enumerate(game_indices) if game in self.paths}

        def save_trajectory(results: MatchResults, game: int, trajectory: Trajectory) -> None:
            self.save_game(results, game, *trajectory)

        return TrajectoryRecorder(batch_indices, save_trajectory) if batch_indices else None

    def save_game(
        self,
        results: MatchResults,
        game: int,
        states: list[State],
        commands: GameCommands,
        executed: GameCommands | None = None,
    ) -> None:
        """Write the file of game index `game` in `results`, from its unbatched `states` and its `commands`.

        `executed` holds the orders reduced to the amounts that they traded. It is saved in place of
        `commands` if a ghost played on credit.
        """
        fixture = results.fixtures[game]
        if not len(commands):
            path = self.paths.pop(game)
            _logger.warning("Did not save %s: the game stopped with a fault on its first step", path)
            return
        is_on_credit = False
        if executed is not None and _was_on_credit(results, game, states[-1], commands):
            # Credit cannot increase a reduced order, so the loader can grant it to both players.
            is_on_credit, commands = True, executed

        replay = create_replay(
            self._templates[fixture.configuration],
            fixture.configuration,
            states,
            commands,
            (_get_crash_step(results, game, seat=0), _get_crash_step(results, game, seat=1)),
            self._create_info(fixture, is_on_credit),
        )
        with write_atomically(self.paths[game], self._overwrite) as file:
            file.write(json.dumps(replay).encode())

    def _create_info(self, fixture: Fixture, is_on_credit: bool) -> JsonObject:
        recorded_names = fixture.recording.players if fixture.recording else ("player 0", "player 1")
        team_names = [
            self._names[seat ^ fixture.seat] or recorded_names[seat] for seat in range(PLAYER_COUNT)
        ]
        # The key `Agents` is omitted, because the viewer shows no names if it is present.
        info: JsonObject = {"seed": fixture.seed, "TeamNames": team_names, "savedBy": "verdax"}
        unrepeatable_reasons = []
        if fixture.pinned:
            unrepeatable_reasons.append("its shops and weeds were pinned")
        if is_on_credit:
            info["onCredit"] = True
            unrepeatable_reasons.append("a ghost played on credit")
        if unrepeatable_reasons:
            info["unrepeatable"] = " and ".join(unrepeatable_reasons)
        return info


class TrajectoryRecorder:
    """A `BlockCallback` that records the games in `batch_indices`, a map from game index to batch index.

    When the block ends, `on_game` receives the match's results with each game's index and trajectory.
    """

    def __init__(
        self, batch_indices: dict[int, int], on_game: Callable[[MatchResults, int, Trajectory], None]
    ) -> None:
        self._on_game = on_game
        self._game_indices, self._batch_indices = list(batch_indices), list(batch_indices.values())
        self._states: list[State] = []
        self._commands: list[Int[np.ndarray, "row player game"]] = []
        self._executed: list[Int[np.ndarray, "row player game"]] = []

    def on_step(self, step: int, state: State, record: StepRecord | None) -> None:
        """Copy the recorded games' part of `state` and `record`."""

        def copy_games(array: jax.Array) -> np.ndarray:
            return np.asarray(array)[..., self._batch_indices]

        self._states.append(jax.tree.map(copy_games, state))
        if record is not None:
            self._commands.append(copy_games(record.commands))
            self._executed.append(copy_games(record.executed))

    def on_block_end(self, results: MatchResults) -> None:
        """Pass each recorded game to `on_game`."""
        commands = np.stack(self._commands).transpose(3, 0, 2, 1)  # [game, step, player, row]
        executed = np.stack(self._executed).transpose(3, 0, 2, 1)
        for index, game in enumerate(self._game_indices):
            # The official engine has no state after a fault, so the replay ends before it.
            states = [
                index_tree(state, (..., index)) for state in self._states if not state.fault[:, index].any()
            ]
            step_count = len(states) - 1
            trajectory = Trajectory(states, commands[index, :step_count], executed[index, :step_count])
            self._on_game(results, game, trajectory)


def create_template(configuration: Configuration) -> JsonObject:
    """Return an official replay before its first step, which supplies the specification and the key order."""
    defaults = msgspec.to_builtins(Configuration())
    overrides = {
        key: value for key, value in msgspec.to_builtins(configuration).items() if value != defaults[key]
    }
    return import_official_package().make("kaggriculture", overrides | {"seed": 0}).toJSON()


def create_replay(
    template: JsonObject,
    configuration: Configuration,
    states: list[State],
    commands: GameCommands,
    crash_steps: CrashSteps,
    info: JsonObject,
) -> JsonObject:
    """Return the official replay of a game's unbatched `states`, with the `template` of `configuration`."""
    steps = _encode_steps(template, configuration, states, commands, crash_steps)
    return template | {
        "id": str(uuid.uuid4()),
        "module_version": ENGINE_VERSION,
        "steps": steps,
        "rewards": [entry["reward"] for entry in steps[-1]],
        "statuses": [entry["status"] for entry in steps[-1]],
        "info": info,
    }


def _get_crash_step(results: MatchResults, game: int, seat: int) -> int | None:
    side = seat ^ results.fixtures[game].seat
    has_stopped = results.get_effect(game, side) is FailureEffect.STOPPED
    return results.failures[game, side].step if has_stopped else None


def _encode_steps(
    template: JsonObject,
    configuration: Configuration,
    states: list[State],
    commands: GameCommands,
    crash_steps: CrashSteps,
) -> list[list[JsonObject]]:
    """Return the replay's `steps`: for each step and seat, the observation, action, reward and status."""
    steps = []
    for step, state in enumerate(states):
        entries = []
        for seat, initial_entry in enumerate(template["steps"][0]):
            observation = to_observation(state, seat, configuration)
            entry = {
                **initial_entry,
                "observation": {key: observation[key] for key in initial_entry["observation"]},
            }
            crash_step = crash_steps[seat]
            if crash_step is not None and step > crash_step:
                action = None if step == crash_step + 1 else entry["action"]
                entry |= {"action": action, "reward": None, "status": "ERROR"}
            elif step > 0:
                entry["action"] = decode_commands(commands[step - 1, seat], len(state.positions))
            if step == configuration.transition_count:  # officially, this also hides a crash
                entry |= {"reward": float(state.money[seat]), "status": "DONE"}
            entries.append(entry)
        steps.append(entries)
        if all(entry["status"] != "ACTIVE" for entry in entries):
            break
    return steps


def decode_commands(commands: Int[np.ndarray, " row"], max_units: int) -> JsonObject:
    """Return the official action for one player's `commands` in one step."""
    units, orders = commands[:max_units].tolist(), commands[max_units:].tolist()
    # A PLANT's amount also counts requests by hands past the last row, which count against the seeds too.
    extra_plants = [
        command for command in units if OP.get(command) == Op.PLANT for _ in range(AMOUNT.get(command) - 1)
    ]
    return decode_action(units + extra_plants, orders)


def _was_on_credit(results: MatchResults, game: int, final_state: State, commands: GameCommands) -> bool:
    """Return whether a ghost borrowed money in `game`."""
    fixture = results.fixtures[game]
    if results.peak_debt[game].any():
        return True
    if not fixture.ghosts:
        return False
    # A loan that is repaid within its step leaves no debt, so only a replay without credit can detect it.
    money, unit_count = tuple(final_state.money.tolist()), len(final_state.positions)
    recording = Recording(
        fixture.name, fixture.seed, fixture.configuration, ("", ""), money, unit_count, commands
    )
    luck = fixture.get_luck() if fixture.pinned else None
    return bool(find_replay_errors([replace(recording, luck=luck)]))
