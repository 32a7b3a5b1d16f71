"""One `Controller` for each kind of player, so that the match loop treats all players alike."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol, cast

import jax
import numpy as np

from verdax.agents.agent import Agent, Remembering, bind_agent
from verdax.agents.kaggriculture.planner.agent import Planner
from verdax.arena.fixtures import Fixture
from verdax.arena.games import match_step
from verdax.arena.games.blocks import MatchBlock
from verdax.arena.games.match_step import CommandRows
from verdax.arena.games.players import CommandPlayer, Player, RecordedPlayer
from verdax.arena.submissions import Failure, FailureEffect, Submission, SubmissionSession, TurnTimes
from verdax.envs.blocks import put_on_device
from verdax.envs.kaggriculture.actions import EncodedAction, encode_action, stack_commands
from verdax.envs.kaggriculture.engine.rules import Rules
from verdax.envs.kaggriculture.state import State

RECORDED_CRASH_CAUSE = "it crashed in the recording"


@dataclass
class ControllerReport:
    """What a controller observed of its player in one block. The dicts are keyed by batch index."""

    failures: dict[int, tuple[Failure, FailureEffect]] = field(default_factory=dict)
    turn_times: TurnTimes | None = None
    log_paths: dict[int, str] = field(default_factory=dict)


@dataclass
class Turn:
    """The state of a block on which both players act."""

    state: State  # on the device

    @cached_property
    def host_state(self) -> State:
        """A copy in NumPy arrays, made at most once per step."""
        return jax.tree.map(np.array, self.state)


@dataclass
class DeviceAgent:
    """A JAX agent with its batched memory, both on the device."""

    agent: Remembering
    memory: Any = None


class Controller(Protocol):
    """Plays one side in every game of a block.

    The match loop calls `reset` once, then `start_day` before each day and `act` before each step, and
    `close` at the end. It skips `act` where the compiled loop obtains the commands itself: from the
    recording if `is_recorded`, or from `device_agent` in a fused day.
    """

    is_recorded: bool = False
    device_agent: DeviceAgent | None = None  # a fused day runs it, and replaces its memory

    def reset(self, state: State) -> None:
        """Take control of the games in `state`, which is at the block's takeover step."""
        return

    def start_day(self, state: State) -> None:
        """Do any host-side work for the day that starts in `state`."""
        return

    def act(self, turn: Turn) -> CommandRows:
        """Return the commands for `turn`, on the device."""
        raise NotImplementedError

    def close(self, error: BaseException | None = None) -> None:
        """Release all resources. `error` is the exception that ended the block early, if any."""
        return

    def get_report(self) -> ControllerReport:
        """Return the player's failures, turn times and log files. Call it after `close`."""
        return ControllerReport()


class AgentController(Controller):
    """Runs a JAX agent on the device."""

    device_agent: DeviceAgent

    def __init__(self, agent: Agent | Remembering, block: MatchBlock, side: int, rules: Rules) -> None:
        self.device_agent = DeviceAgent(put_on_device(bind_agent(agent, rules)))
        self._block, self._rules = block, rules
        self._seats = put_on_device(block.get_seats(side))

    def reset(self, state: State) -> None:
        """Initialize the agent's memory, and bar it from any recording of these games that it holds."""
        agent = self.device_agent.agent
        memory = match_step.init_agent_memory(self._rules, agent, state, self._seats)
        recorded_seeds = [fixture.recorded_seed for fixture in self._block.fixtures]
        self.device_agent.memory = put_on_device(agent.exclude_games(memory, recorded_seeds))

    def act(self, turn: Turn) -> CommandRows:
        """Run the agent for one step, and update its memory."""
        device_agent = self.device_agent
        device_agent.memory, commands = match_step.act(
            self._rules, device_agent.agent, device_agent.memory, turn.state, self._seats
        )
        return commands


class PlannerController(AgentController):
    """Runs the planner's follower on the device, and revises the plans in its memory on the host."""

    def __init__(self, planner: Planner, block: MatchBlock, side: int, rules: Rules) -> None:
        super().__init__(planner.follower, block, side, rules)
        self._planner = planner

    def start_day(self, state: State) -> None:
        """Revise the plans."""
        observations = match_step.observe_seats(self._rules, state, self._seats)
        plans = self._planner.revise_plans(
            self._rules, observations, self.device_agent.memory, self._block.game_count
        )
        self.device_agent.memory = put_on_device(plans)


class SubmissionController(Controller):
    """Runs a Kaggle submission in worker processes. Once `stop` is set, `act` raises."""

    def __init__(self, submission: Submission, block: MatchBlock, side: int, stop: threading.Event) -> None:
        self._block = block
        seeds = [fixture.seed for fixture in block.fixtures[: block.game_count]]
        seats = block.get_seats(side)[: block.game_count].tolist()
        match_indices = list(map(Fixture.get_display_index, block.fixtures, block.game_indices))
        self._session = SubmissionSession(submission, block.configuration, seeds, seats, match_indices, stop)

    def act(self, turn: Turn) -> CommandRows:
        """Query the workers for their actions. The padding games pass."""
        block = self._block
        actions = self._session.get_actions(turn.host_state)
        return _stack_actions([encode_action(action, block.rules.max_orders) for action in actions], block)

    def close(self, error: BaseException | None = None) -> None:
        """Stop the workers, and write any logs."""
        self._session.close(error)

    def get_report(self) -> ControllerReport:
        """Return the submission's crashes, timeouts and invalid actions, its turn times and its log files."""
        log_paths = {batch_index: str(path) for batch_index, path in self._session.log_paths.items()}
        return ControllerReport(self._session.failures, self._session.get_turn_times(), log_paths)


class CommandController(Controller):
    """Repeats the commands of a `CommandPlayer`."""

    def __init__(self, player: CommandPlayer, block: MatchBlock, side: int) -> None:
        self._block, self._step = block, block.takeover_step
        games_and_seats = zip(block.game_indices, block.get_seats(side), strict=False)
        self._commands = [player.commands[game][:, seat] for game, seat in games_and_seats]

    def act(self, turn: Turn) -> CommandRows:
        """Return the commands of the next step. They may have been stored with another `max_units`."""
        order_count = self._block.rules.max_orders
        rows = [commands[self._step].tolist() for commands in self._commands]
        self._step += 1
        return _stack_actions([(row[:-order_count], row[-order_count:]) for row in rows], self._block)


class RecordingController(Controller):
    """Stands for a recorded player, whose commands the compiled step reads from `DayInputs`."""

    is_recorded = True

    def __init__(self, player: RecordedPlayer, block: MatchBlock, side: int) -> None:
        self._player, self._block, self._side = player, block, side
        self._empty_commands = create_empty_commands(block)

    def act(self, turn: Turn) -> CommandRows:
        """Return a placeholder, which the compiled step replaces with the recorded commands."""
        return self._empty_commands

    def get_report(self) -> ControllerReport:
        """Report a failure for each game in whose recording a ghost's player crashed."""
        report = ControllerReport()
        if self._player is not RecordedPlayer.GHOST:
            return report
        for batch_index, fixture in enumerate(self._block.fixtures[: self._block.game_count]):
            if fixture.ghosts and fixture.recording:
                crash_step = fixture.recording.crashes[fixture.seat ^ self._side]
                if crash_step is not None:
                    failure = Failure(crash_step, RECORDED_CRASH_CAUSE)
                    report.failures[batch_index] = failure, FailureEffect.STOPPED
        return report


def _stack_actions(actions: list[EncodedAction], block: MatchBlock) -> CommandRows:
    """Stack `actions`, one for each game of `block`, on the device. The padding games pass."""
    padding: list[EncodedAction] = [([], [])] * (block.batch_size - block.game_count)
    commands = stack_commands(actions + padding, block.rules.max_units, block.rules.max_orders)
    return cast(CommandRows, put_on_device(commands))


def create_empty_commands(block: MatchBlock) -> CommandRows:
    """Create commands with which a player passes in every game of `block`."""
    row_count = block.rules.max_units + block.rules.max_orders
    return cast(CommandRows, put_on_device(np.zeros((block.batch_size, row_count), np.int32)))


def create_controller(
    player: Player | CommandPlayer, block: MatchBlock, side: int, rules: Rules, stop: threading.Event
) -> Controller:
    """Create the controller with which `player` plays `side` in `block`. `rules` must be on the device."""
    if isinstance(player, RecordedPlayer):
        return RecordingController(player, block, side)
    if isinstance(player, Submission):
        return SubmissionController(player, block, side, stop)
    if isinstance(player, CommandPlayer):
        return CommandController(player, block, side)
    if isinstance(player, Planner):
        return PlannerController(player, block, side, rules)
    return AgentController(player, block, side, rules)


@contextmanager
def close_on_exit(controller: Controller) -> Iterator[Controller]:
    """Yield `controller`, then close it with the exception that ended the `with` block, if any."""
    try:
        yield controller
    except BaseException as error:
        controller.close(error)
        raise
    controller.close()
