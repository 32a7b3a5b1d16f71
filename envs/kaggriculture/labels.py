"""Labelling recorded games with macro actions, from which `macro.execute` reproduces each game exactly.

- A job that had an effect is labelled with its tile, and with the amount that it actually moved.
- A PASS or a wasted command is labelled (its tile, PASS).
- A move takes the label of the unit's next non-move that day. Where the executor would take another route,
  it is labelled (the next tile, PASS), because the route decides where new hands appear.
- Orders keep their slots and are reduced to the amount filled. An unfilled order leaves its slot empty.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Int

from verdax.envs.blocks import block_jit, split_into_blocks
from verdax.envs.kaggriculture.array_ops import is_member
from verdax.envs.kaggriculture.bitfields import ITEM, OP, command
from verdax.envs.kaggriculture.catalog import Op
from verdax.envs.kaggriculture.engine import board
from verdax.envs.kaggriculture.engine.faults import check
from verdax.envs.kaggriculture.engine.rules import Rules
from verdax.envs.kaggriculture.macro import MacroAction, get_move_toward
from verdax.envs.kaggriculture.masks import MOVES
from verdax.envs.kaggriculture.observation import Observation, observe
from verdax.envs.kaggriculture.replays.playback import Playback
from verdax.envs.kaggriculture.replays.recordings import Recording, group_by_rules
from verdax.envs.kaggriculture.state import Action, Report, State

_BLOCK_SIZE = 32  # games; all their steps are in memory at once

_UnitHistory = Int[Array, "step unit player game"]
_UnitLabel = tuple[Array, Array]  # a target and a job


class LabelledGame(NamedTuple):
    """One game's features and labels, on the host. The arrays have leading axes `[step, player]`."""

    game_index: int  # in the `games` given to `lessons`
    features: Any  # the result of `describe` for each observation
    labels: MacroAction


def lessons(games: Sequence[Recording], describe: Callable[[Observation], Any]) -> Iterator[LabelledGame]:
    """Replay and label `games`, and yield them grouped by their rules.

    `describe` maps one observation to its features, and runs on the device.
    """
    for rules, indices in group_by_rules(games):
        for block in split_into_blocks(indices, _BLOCK_SIZE):
            playback = Playback.from_recordings(rules, [games[index] for index in block])
            commands = np.stack([games[index].commands for index in block])
            final_state, features, labels = jax.device_get(_label_block(rules, playback, commands, describe))
            check(final_state, [games[index].name for index in block])
            leaves, structure = jax.tree.flatten((features, labels))
            # A padded block repeats games, and each is yielded once.
            batch_indices = {game_index: batch_index for batch_index, game_index in enumerate(block)}
            for game_index, batch_index in batch_indices.items():
                game_leaves = [leaf[:, batch_index] for leaf in leaves]
                yield LabelledGame(game_index, *jax.tree.unflatten(structure, game_leaves))


@block_jit(static_argnames="describe")
def _label_block(
    rules: Rules,
    playback: Playback,
    commands: Int[Array, "game step player row"],
    describe: Callable[[Observation], Any],
) -> tuple[State, Any, MacroAction]:
    """Return the final state, and the features and labels with leading axes `[step, game, player]`."""

    def step_playback(playback: Playback, step: Int[Array, ""]) -> tuple[Playback, Any]:
        action = rules.schedule.materialize_result(
            lambda: Action.from_rows(commands[:, step].T, rules.max_units)
        )
        next_playback, report = playback.step(rules, action)
        features = jax.vmap(jax.vmap(describe))(observe(rules, playback.state))
        return next_playback, (features, playback.state.positions, _get_executed_action(action, report))

    steps = jnp.arange(commands.shape[1])
    final_playback, (features, positions, executed) = lax.scan(step_playback, playback, steps)
    is_day_end = ((steps + 1) % rules.turns_per_day == 0) | (steps == steps[-1])
    targets, jobs = _label_units(rules.board_size, positions, executed.units, is_day_end)
    labels = MacroAction(targets, jobs, executed.orders)
    return final_playback.state, features, jax.tree.map(lambda array: array.swapaxes(1, 3), labels)


def _get_executed_action(action: Action, report: Report) -> Action:
    """Reduce each command in `action` to the amount that it moved or traded, or to 0 if it had no effect."""
    op, item = OP.get(action.units), ITEM.get(action.units)
    amount = jnp.where(op == Op.PLANT, 1, jnp.abs(report.carried))
    units = jnp.where(op < Op.PLANT, op, command(op, item, amount))
    orders = command(OP.get(action.orders), ITEM.get(action.orders), report.filled)
    return Action(units * ~report.wasted, orders * (report.filled > 0))


def _label_units(
    size: int, positions: _UnitHistory, commands: _UnitHistory, is_day_end: Bool[Array, " step"]
) -> tuple[_UnitHistory, _UnitHistory]:
    """Return each unit's target and job at each step, by a scan from the last step backward."""

    def label_step(
        next_label: _UnitLabel, inputs: tuple[Array, Array, Array]
    ) -> tuple[_UnitLabel, _UnitLabel]:
        next_target, next_job = next_label
        position, unit_command, ends_day = inputs
        is_move = is_member(MOVES, OP.get(unit_command))
        next_position = board.apply_move(size, position, unit_command)
        inherits_label = is_move & ~ends_day
        target = jnp.where(inherits_label, next_target, next_position)
        job = jnp.where(inherits_label, next_job, unit_command * ~is_move)
        deviates = is_move & (
            (target == position) | (get_move_toward(size, position, target) != unit_command)
        )
        return (target, job), (jnp.where(deviates, next_position, target), job * ~deviates)

    unused_label = positions[0], commands[0]  # the last step ends a day, so it inherits nothing
    _, labels = lax.scan(label_step, unused_label, (positions, commands, is_day_end), reverse=True)
    return labels
