"""The match loop: the host-side loop that plays one block with the compiled functions of `match_step`."""

import threading
from collections.abc import Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int

from verdax.arena.games.blocks import MatchBlock
from verdax.arena.games.callbacks import BlockHooks
from verdax.arena.games.controllers import (
    Controller,
    ControllerReport,
    Turn,
    close_on_exit,
    create_controller,
    create_empty_commands,
)
from verdax.arena.games.day_inputs import stack_luck, stream_day_inputs
from verdax.arena.games.ledger import create_device_ledger
from verdax.arena.games.match_step import (
    CommandRows,
    DayInputs,
    DayRecord,
    MatchState,
    play_steps_with_agents,
    play_steps_with_commands,
)
from verdax.arena.games.players import Player, RecordedPlayer
from verdax.envs.blocks import put_on_device
from verdax.envs.kaggriculture import engine
from verdax.envs.kaggriculture.engine.rules import Rules


def play_block(
    players: tuple[Player, Player],
    block: MatchBlock,
    hooks: BlockHooks,
    stop: threading.Event,
    fuse_agents: bool,
    record_ledger: bool,
) -> tuple[MatchState, list[ControllerReport]]:
    """Play `block` to its end, and return the final state, on the host, and the report of each side.

    Once `stop` is set, it raises `CancelledError` before the next day.
    """
    rules = put_on_device(block.rules)
    shops, weeds = stack_luck(block.fixtures)
    match_state = _create_initial_state(rules, block, shops, record_ledger)

    with ExitStack() as exit_stack:
        controllers = [
            exit_stack.enter_context(close_on_exit(create_controller(player, block, side, rules, stop)))
            for side, player in enumerate(players)
        ]
        daily_inputs = stream_day_inputs(
            block,
            weeds,
            is_recorded=[controller.is_recorded for controller in controllers],
            grant_credit=RecordedPlayer.VERBATIM not in players,
        )
        rollout = _Rollout(rules, block, match_state, controllers, hooks, fuse_agents)
        if hooks.on_step:
            hooks.on_step(0, match_state.state, None)
        step_count, turns_per_day = block.configuration.transition_count, block.configuration.turns_per_day
        for first_step in range(0, step_count, turns_per_day):
            if stop.is_set():
                raise CancelledError
            day_steps = range(first_step, min(first_step + turns_per_day, step_count))
            rollout.play_day(day_steps, next(daily_inputs))
    return jax.device_get(rollout.match_state), [controller.get_report() for controller in controllers]


def _create_initial_state(
    rules: Rules, block: MatchBlock, shops: Int[np.ndarray, "batch shop"], record_ledger: bool
) -> MatchState:
    state = engine.reset(rules, [fixture.seed for fixture in block.fixtures], shops.T)
    first_seats = jnp.array(block.get_seats(side=0))
    day_count = block.configuration.day_count
    match_state = MatchState.create_initial(state, first_seats, day_count)
    if record_ledger:
        match_state = match_state.replace(ledger=create_device_ledger(day_count, block.batch_size))
    return put_on_device(match_state)


class _Rollout:
    """Advances `match_state` a day at a time, in as few device calls as the controllers and hooks allow.

    A day takes one call if only recordings play, or if it is fused: the JAX agents then run inside the
    compiled loop. Otherwise it takes one call per step, before which the host asks each controller to act.
    """

    def __init__(
        self,
        rules: Rules,
        block: MatchBlock,
        match_state: MatchState,
        controllers: Sequence[Controller],
        hooks: BlockHooks,
        fuse_agents: bool,
    ) -> None:
        self.match_state = match_state
        self._rules, self._takeover_step = rules, block.takeover_step
        self._controllers, self._hooks = controllers, hooks
        self._empty_commands = create_empty_commands(block)
        self._day_record: DayRecord | None = None  # allocated on first use; fused days need none

        self._device_agents = {
            side: controller.device_agent
            for side, controller in enumerate(controllers)
            if controller.device_agent is not None
        }
        live_sides = {side for side, controller in enumerate(controllers) if not controller.is_recorded}
        self._has_live_player = bool(live_sides)
        self._is_fused = fuse_agents and hooks.on_step is None and live_sides == set(self._device_agents)
        # JAX agents act first: their calls are asynchronous, so they overlap the other side's host work.
        self._acting_order = sorted(range(len(controllers)), key=lambda side: side not in self._device_agents)

    def play_day(self, day_steps: range, inputs: DayInputs) -> None:
        """Play `day_steps`: from the recordings until the takeover step, and by the controllers from then."""
        recorded_steps = range(day_steps.start, min(day_steps.stop, self._takeover_step))
        controlled_steps = range(max(day_steps.start, self._takeover_step), day_steps.stop)
        if recorded_steps:
            both_recorded = jnp.ones_like(inputs.is_recorded)
            self._play_recorded_steps(recorded_steps, day_steps, inputs._replace(is_recorded=both_recorded))
        if not controlled_steps:
            return
        if controlled_steps.start == self._takeover_step:
            self._reset_controllers()
        for controller in self._controllers:  # after a takeover, for the remainder of the day
            controller.start_day(self.match_state.state)

        if not self._has_live_player:
            self._play_recorded_steps(controlled_steps, day_steps, inputs)
        elif self._is_fused:
            self._play_fused_steps(len(controlled_steps), inputs)
        else:
            for step in controlled_steps:
                self._apply_commands(self._collect_commands(), range(step, step + 1), day_steps, inputs)

    def _reset_controllers(self) -> None:
        # What the recordings did before the takeover counts for neither player.
        self.match_state = self.match_state.replace(counters=jnp.zeros_like(self.match_state.counters))
        for controller in self._controllers:
            controller.reset(self.match_state.state)

    def _collect_commands(self) -> tuple[CommandRows, CommandRows]:
        turn = Turn(self.match_state.state)
        commands = {side: self._controllers[side].act(turn) for side in self._acting_order}
        return commands[0], commands[1]

    def _play_recorded_steps(self, steps: range, day_steps: range, inputs: DayInputs) -> None:
        chunks = [range(step, step + 1) for step in steps] if self._hooks.on_step else [steps]
        for chunk in chunks:
            self._apply_commands((self._empty_commands, self._empty_commands), chunk, day_steps, inputs)

    def _play_fused_steps(self, step_count: int, inputs: DayInputs) -> None:
        agents = {side: device_agent.agent for side, device_agent in self._device_agents.items()}
        memories = {side: device_agent.memory for side, device_agent in self._device_agents.items()}
        self.match_state, memories = play_steps_with_agents(
            self._rules, self.match_state, agents, memories, inputs, np.int32(step_count)
        )
        for side, memory in memories.items():
            self._device_agents[side].memory = memory

    def _apply_commands(
        self, commands: tuple[CommandRows, CommandRows], steps: range, day_steps: range, inputs: DayInputs
    ) -> None:
        """Play `steps`, which are part of `day_steps`, in one device call, and then call the hooks."""
        if self._day_record is None:
            self._day_record = put_on_device(DayRecord.create_empty(inputs))
        hour_range = np.array([steps.start - day_steps.start, steps.stop - day_steps.start], np.int32)
        self.match_state, self._day_record, step_record = play_steps_with_commands(
            self._rules, self.match_state, self._day_record, commands, inputs, hour_range
        )
        if self._hooks.on_step:
            self._hooks.on_step(steps.stop, self.match_state.state, step_record)
        if self._hooks.on_day_end and steps.stop == day_steps.stop:
            self._hooks.on_day_end(day_steps, self._day_record, step_record)
