"""Calling any player on official observations, one turn at a time, as the agent of a `Game`."""

import logging
import threading
import weakref
from collections.abc import Mapping
from copy import deepcopy
from typing import Any, Protocol, Self

import jax
import numpy as np

from verdax.arena.fixtures import Fixture
from verdax.arena.games import Player, RecordedPlayer
from verdax.arena.games.blocks import MatchBlock
from verdax.arena.games.controllers import Turn, create_controller
from verdax.arena.games.match_step import reload_agents
from verdax.arena.replay_files import decode_commands
from verdax.arena.submissions import BlockRestartError, Submission, SubmissionSession
from verdax.envs.blocks import put_on_device
from verdax.envs.common.errors import VerdaxError
from verdax.envs.kaggriculture.engine.rules import make_rules
from verdax.envs.kaggriculture.game import Game
from verdax.envs.kaggriculture.official_observation import parse_visible_state
from verdax.envs.kaggriculture.replays.recordings import Recording
from verdax.envs.kaggriculture.state import State

ActionDict = dict[str, Any]

_logger = logging.getLogger(__name__)


class _SeatDriver(Protocol):
    """Plays one seat from a first step on. `state` is a batch of one game, on the host."""

    def choose_action(self, state: State) -> ActionDict | None: ...

    def close(self) -> None: ...


class BoundPlayer:
    """A player as a function from an official observation to an official action. See `bind_player`."""

    def __init__(self, player: Player, game: Game, recording: Recording | None) -> None:
        self._player, self._recording = player, recording
        self._seed, self._configuration = game.seed, game.configuration
        # The sizes are those of a match and not of `game`, because an agent's random draws depend on them.
        self._rules = make_rules(game.configuration)
        if recording and recording.max_units > self._rules.max_units:
            self._rules = make_rules(game.configuration, max_units=recording.max_units)
        self._drivers: dict[int, _SeatDriver] = {}  # by seat
        self._submission_drivers: dict[int, _SubmissionDriver] = {}  # by seat; their logs outlast `close`
        self._last_turns: dict[int, tuple[State, ActionDict]] = {}  # by seat
        weakref.finalize(self, _close_drivers, self._drivers)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __call__(self, observation: Mapping[str, Any], configuration: object = None) -> ActionDict:
        """Return the player's action for `observation`. The official runner's `configuration` is ignored."""
        unbatched_state = parse_visible_state(observation, self._configuration, self._rules, self._seed)
        state = jax.tree.map(lambda leaf: leaf[..., None], unbatched_state)
        seat, step = int(observation["player"]), int(unbatched_state.step)
        if step >= self._configuration.transition_count:
            raise VerdaxError(f"The game is over: step {step} takes no action")
        last_state, last_action = self._last_turns.pop(seat, (None, {}))
        if last_state is not None and jax.tree.all(jax.tree.map(np.array_equal, last_state, state)):
            action = last_action
        else:
            if last_state is None or step != last_state.step[0] + 1:
                self._start_seat(seat, step)
            action = self._drivers[seat].choose_action(state) or {}
        self._last_turns[seat] = state, action
        defaults: ActionDict = {"farmer": ["PASS"], "hands": [], "market": []}
        return defaults | {key: deepcopy(value) for key, value in action.items() if value is not None}

    def get_log(self, seat: int) -> str:
        """Return the output and any traceback of a submission in its latest game in `seat`, if it has one."""
        driver = self._submission_drivers.get(seat)
        return driver.session.logs[0].render_text() if driver else ""

    def close(self) -> None:
        """End a submission's processes, as garbage collection also does. A later call starts a new game."""
        self._last_turns.clear()
        _close_drivers(self._drivers)

    def _start_seat(self, seat: int, step: int) -> None:
        if seat in self._drivers:
            self._drivers.pop(seat).close()
        fixture = Fixture(self._seed, seat, self._configuration, False, self._recording, takeover_step=step)
        if isinstance(self._player, RecordedPlayer):
            assert self._recording is not None
            self._drivers[seat] = _RecordingDriver(self._recording, seat)
        elif isinstance(self._player, Submission):
            self._drivers[seat] = self._submission_drivers[seat] = _SubmissionDriver(self._player, fixture)
        else:
            self._drivers[seat] = _AgentDriver(self._player, MatchBlock(self._rules, [0], [fixture]))


def bind_player(player: Player, game: Game, recording: Recording | None = None) -> BoundPlayer:
    """Return `player` as a function of an official observation, which acts as it does in a match.

    It keeps a memory for each seat. An observation that repeats the previous one gets the same action. Any
    other that is not of the next step starts a new memory, as a takeover at that step does.

    Args:
        player: Any player that `play` accepts.
        game: Supplies the configuration, and the seed of the player's random numbers. Its state is not read.
        recording: The recording that `game` continues. The player `recorded` repeats its actions, and a
            k-NN agent excludes it from its neighbors.
    """
    if isinstance(player, str):
        raise VerdaxError(f"player={player!r} is a name; `verdax.arena.load_player` returns its player")
    if isinstance(player, RecordedPlayer) and recording is None:
        raise VerdaxError("The player `recorded` needs a `recording`, whose actions it repeats")
    reload_agents()
    return BoundPlayer(player, game, recording)


def _close_drivers(drivers: dict[int, _SeatDriver]) -> None:
    while drivers:
        _, driver = drivers.popitem()
        driver.close()


class _AgentDriver:
    """Calls the controller of a JAX agent or the planner in the order that the match loop does."""

    def __init__(self, player: Player, block: MatchBlock) -> None:
        self._block = block
        self._controller = create_controller(player, block, 0, put_on_device(block.rules), threading.Event())

    def choose_action(self, state: State) -> ActionDict:
        device_state = put_on_device(state)
        is_first_turn = state.step[0] == self._block.takeover_step
        if is_first_turn:
            self._controller.reset(device_state)
        if is_first_turn or state.hour[0] == 0:
            self._controller.start_day(device_state)
        (commands,) = np.asarray(self._controller.act(Turn(device_state)))
        return decode_commands(commands, self._block.rules.max_units)

    def close(self) -> None:
        self._controller.close()


class _RecordingDriver:
    """Repeats the actions of `seat` in `recording`, and passes after its end."""

    def __init__(self, recording: Recording, seat: int) -> None:
        self._commands, self._max_units = recording.commands[:, seat], recording.max_units

    def choose_action(self, state: State) -> ActionDict | None:
        step = state.step[0]
        return decode_commands(self._commands[step], self._max_units) if step < len(self._commands) else None

    def close(self) -> None:
        pass


class _SubmissionDriver:
    """Runs a submission in a worker process, and logs a warning when it fails."""

    def __init__(self, submission: Submission, fixture: Fixture) -> None:
        self._submission, self._fixture = submission, fixture
        self._states: list[State] = []  # of the earlier turns, which a restarted worker plays again
        self.session = self._start_session()

    def choose_action(self, state: State) -> ActionDict | None:
        previous_failure = self.session.failures.get(0)
        try:
            (action,) = self.session.get_actions(state)
        except BlockRestartError as error:
            self.session.close(error)
            self.session = self._start_session()
            earlier_states, self._states = self._states, []
            for earlier_state in earlier_states:
                self.choose_action(earlier_state)
            return self.choose_action(state)
        self._states.append(state)
        if self.session.failures.get(0) != previous_failure:
            (step, cause), _ = self.session.failures[0]
            _logger.warning(
                "%s failed in step %d: %s. `get_log(%d)` returns its output and any traceback.",
                self._submission.path,
                step,
                cause,
                self._fixture.seat,
            )
        return action

    def close(self) -> None:
        self.session.close()
        self._submission.snapshot.save_outputs()

    def _start_session(self) -> SubmissionSession:
        fixture = self._fixture
        return SubmissionSession(
            self._submission,
            fixture.configuration,
            seeds=[fixture.seed],
            seats=[fixture.seat],
            match_indices=[0],
            stop=threading.Event(),
            keep_logs=True,
        )
