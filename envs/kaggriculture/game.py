"""A single game with official action and observation dicts, for Python agents."""

import functools
import random
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, Literal, overload

import jax
import jax.numpy as jnp
import msgspec
import numpy as np
from jax import Array
from jaxtyping import Int

from verdax.envs.common.errors import VerdaxError
from verdax.envs.common.trees import index_tree
from verdax.envs.kaggriculture import engine
from verdax.envs.kaggriculture.actions import encode_action, stack_commands
from verdax.envs.kaggriculture.catalog import PLAYER_COUNT
from verdax.envs.kaggriculture.configuration import Configuration
from verdax.envs.kaggriculture.engine.faults import check
from verdax.envs.kaggriculture.engine.rules import Rules, count_affordable_units, make_rules
from verdax.envs.kaggriculture.engine.state_layout import StateLayout
from verdax.envs.kaggriculture.official import ObservationDict, from_observations, to_observation
from verdax.envs.kaggriculture.rendering import render_farm_state
from verdax.envs.kaggriculture.replays.recordings import Recording, pad_unit_rows, replay_until
from verdax.envs.kaggriculture.state import Action, Report, State
from verdax.envs.kaggriculture.step_report import PlayerReport, create_player_report


class Game:
    """One game that takes and returns the official dicts.

    Args:
        configuration: Any official keys. Without a `seed`, a random one is drawn.
        observations: Both players' observations of one step, from which the game then continues.
    """

    def __init__(
        self,
        configuration: Mapping[str, Any] | None = None,
        observations: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        self.configuration = Configuration.parse(configuration)
        seed = (configuration or {}).get("seed")
        self.seed: int = random.randrange(2**31) if seed is None else seed
        self.rules = make_rules(self.configuration, max_units=count_affordable_units(self.configuration))
        if observations is None:
            self.state = engine.reset(self.rules, self.seed)
        else:
            self.state = from_observations(observations, self.seed, self.configuration, self.rules)

    @classmethod
    def from_recording(cls, recording: Recording, step: int) -> "Game":
        """Replay `recording` up to `step`, and return a game that continues from there."""
        if not 0 <= step <= len(recording.commands):
            raise VerdaxError(
                f"step must be from 0 to {len(recording.commands)} for {recording.name}, not {step}"
            )
        game = cls(msgspec.to_builtins(recording.configuration) | {"seed": recording.seed})
        game.rules = make_rules(game.configuration, max_units=max(game.rules.max_units, recording.max_units))
        if not recording.is_official:
            game.state = replay_until(game.rules, recording, step)
            return game
        game.state = engine.reset(game.rules, game.seed)
        for commands in pad_unit_rows(recording.commands[:step], game.rules):
            game._step_commands(commands)
        return game

    @property
    def state(self) -> State:
        """The engine's state, without batch axes. It can be replaced by an edited one."""
        return jax.device_put(self._host_state)

    @state.setter
    def state(self, state: State) -> None:
        given = jax.device_get(state)
        converted = jax.tree.map(lambda leaf: np.asarray(leaf).astype(np.int32), given)
        converted = converted.replace(seed=converted.seed.view(np.uint32))
        for name, value in vars(converted).items():
            if not np.array_equal(value, getattr(given, name)):
                raise VerdaxError(f"state.{name} must hold only 32-bit integers")
        self._layout = StateLayout.from_state(converted)
        self._set_packed_state(self._layout.pack_state(converted, np))

    @property
    def done(self) -> bool:
        """Whether the game has reached its last step."""
        return int(self._host_state.step) >= self.configuration.transition_count

    @property
    def money(self) -> list[int]:
        """Each player's money, in dollars."""
        return self._host_state.money.tolist()

    def observation(self, player: int) -> ObservationDict:
        """Return the dict that an official agent would receive as `player`."""
        if player not in range(PLAYER_COUNT):
            raise VerdaxError(f"player must be 0 or 1, not {player!r}")
        return to_observation(self._host_state, player, self.configuration)

    @overload
    def step(self, actions: Sequence[Any], *, with_report: Literal[False] = False) -> None: ...

    @overload
    def step(self, actions: Sequence[Any], *, with_report: Literal[True]) -> list[PlayerReport]: ...

    def step(self, actions: Sequence[Any], *, with_report: bool = False) -> list[PlayerReport] | None:
        """Play `actions`, both players' official action dicts. If it raises, the game is unchanged.

        If `with_report` is true, it returns the step's effects on each player.
        """
        if self.done:
            raise VerdaxError(f"The game is over: it ended at step {int(self._host_state.step)}")
        if not isinstance(actions, list | tuple) or len(actions) != PLAYER_COUNT:
            raise VerdaxError(
                f"actions must be a list of two actions, one for each player, not {reprlib.repr(actions)}"
            )
        encoded = [encode_action(action, self.rules.max_orders) for action in actions]
        commands = stack_commands(encoded, self.rules.max_units, self.rules.max_orders)
        if not with_report:
            self._step_commands(commands)
            return None
        packed_state, report = _step_with_report(self._layout, self.rules, self._packed_state, commands)
        self._set_packed_state(packed_state)
        report, board_size = jax.device_get(report), self.configuration.board_size
        return [
            create_player_report(
                index_tree(report, (..., player)), actions[player], encoded[player], board_size
            )
            for player in range(PLAYER_COUNT)
        ]

    def _repr_png_(self) -> bytes | None:
        return render_farm_state(self.state, self.rules)._repr_png_()

    def _step_commands(self, commands: Int[np.ndarray, "player row"]) -> None:
        self._set_packed_state(_step_packed_state(self._layout, self.rules, self._packed_state, commands))

    def _set_packed_state(self, packed_state: Int[Array | np.ndarray, " word"]) -> None:
        """Make `packed_state` the current state, or raise without a change if it has a fault."""
        host_state = self._layout.unpack_state(np.asarray(packed_state))
        if any(host_state.fault.tolist()):
            check(host_state, [f"Game with seed {self.seed}"])
        self._packed_state, self._host_state = packed_state, host_state


@functools.partial(jax.jit, static_argnums=0)
def _step_packed_state(
    layout: StateLayout, rules: Rules, packed_state: Int[Array, " word"], commands: Int[Array, "player row"]
) -> Int[Array, " word"]:
    """Step a state that is packed into one array, so that a step needs one transfer to the host."""
    action = Action.from_rows(commands.T, rules.max_units)
    return layout.pack_state(engine.step(rules, layout.unpack_state(packed_state), action), jnp)


@functools.partial(jax.jit, static_argnums=0)
def _step_with_report(
    layout: StateLayout, rules: Rules, packed_state: Int[Array, " word"], commands: Int[Array, "player row"]
) -> tuple[Int[Array, " word"], Report]:
    """Like `_step_packed_state`, but in a separate program that also computes the report."""
    action = Action.from_rows(commands.T, rules.max_units)
    state, report = engine.step_with_report(rules, layout.unpack_state(packed_state), action)
    return layout.pack_state(state, jnp), report
