"""The farm's teachers, whose targets are macro actions: recorded players, the script and any other agent."""

import zlib
from collections import Counter
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jaxtyping import Int, Key, UInt

from verdax.agents.common.teachers import AgentTeacher, Teacher
from verdax.agents.kaggriculture.network.inputs import WIN, ConditionedObservation
from verdax.agents.kaggriculture.script.farmer import compute_script_action
from verdax.agents.kaggriculture.script.parameters import ScriptParameters
from verdax.agents.kaggriculture.training.opponent_env import SingleSeatEnv, SingleSeatState
from verdax.agents.kaggriculture.training.recorded_seats import RecordedSeats, get_outcome, rank_players
from verdax.envs.common.devices import own_numbers
from verdax.envs.contract import Outcome
from verdax.envs.kaggriculture.bitfields import AMOUNT
from verdax.envs.kaggriculture.configuration import Configuration
from verdax.envs.kaggriculture.engine.mt19937 import split_seeds
from verdax.envs.kaggriculture.engine.rules import Rules, make_rules
from verdax.envs.kaggriculture.env import Kaggriculture
from verdax.envs.kaggriculture.labels import lessons
from verdax.envs.kaggriculture.luck import Luck
from verdax.envs.kaggriculture.macro import MacroAction, execute, to_macro_action
from verdax.envs.kaggriculture.observation import Observation
from verdax.envs.kaggriculture.replays.playback import stack_recorded_luck
from verdax.envs.kaggriculture.replays.recordings import Recording, pad_unit_rows
from verdax.envs.kaggriculture.replays.sources import log_skipped_input, reject_input
from verdax.envs.kaggriculture.state import Action, Commands

HELD_OUT_PERIOD = 16  # one game in this many is held out
_WINNER_SAMPLING_WEIGHT = 3  # of a seat that won, where any other has 1
_MAX_LABEL_AMOUNT = 127  # the most that fits a label's 16 bits; the heads reach no higher, except with "all"


class FarmAgentTeacher(AgentTeacher):
    """Any farm agent. Commands do not show a walk's destination, so each move is labelled a one-tile walk."""

    def compute_targets(
        self, memory: Any, state: Any, observation: Observation, key: Key[Array, " batch"]
    ) -> tuple[Any, MacroAction, Commands]:
        memory, commands, _ = super().compute_targets(memory, state, observation, key)
        return memory, jax.vmap(to_macro_action)(observation, commands), commands


class ScriptTeacher(Teacher):
    """The script with `parameters`. It produces macro actions itself, so its labels keep the destinations."""

    is_live = True

    rules: Rules
    parameters: ScriptParameters

    def compute_targets(
        self, memory: None, state: Any, observation: Observation, key: Key[Array, " batch"]
    ) -> tuple[None, MacroAction, Commands]:
        def compute_target(observation: Observation) -> MacroAction:
            return compute_script_action(self.rules, self.parameters, observation)

        targets = jax.vmap(compute_target)(observation)
        return None, targets, jax.vmap(execute)(observation, targets)


class RerunState(SingleSeatState):
    """The games of `Reruns`, with the demonstration that each replays."""

    demonstration_index: Int[Array, " batch"]
    labels: Int[Array, "column batch"]  # for the current step


class Reruns(SingleSeatEnv):
    """An environment that replays recorded games and ignores the action.

    It stores commands, from which the engine recomputes the observations. A demonstration is one seat of one
    game. The held-out demonstrations come first, and only the first `held_out_environments` replay them.
    """

    seeds: UInt[Array, "3 game"]
    commands: Int[Array, "game step player row"]
    game_indices: Int[Array, " demonstration"]
    seats: Int[Array, " demonstration"]
    labels: Int[Array, "demonstration step column"]  # the macro action's targets, jobs and orders
    player_ranks: Int[Array, " demonstration"]
    outcomes: Int[Array, " demonstration"]  # 1 for a win, 0 for a draw and -1 for a loss
    sampling_table: Int[Array, " entry"]  # demonstration indices, each repeated by its sampling weight
    held_out_demonstrations: int = struct.field(pytree_node=False)
    held_out_environments: int = struct.field(pytree_node=False)
    luck: Luck | None = None  # with a last axis for the games, if any of them had pinned luck

    @classmethod
    def from_seats(
        cls,
        seats: RecordedSeats,
        held_out_environments: int,
        best_player: str | None = None,
        prefer_winners: bool = True,
    ) -> "Reruns":
        """Return an environment that replays `seats`, with `held_out_environments` for measuring accuracy.

        Games are held out by their seed, so both seats of a game, and any copies of it, stay together.
        `best_player` gets rank 0; by default that is the first of `rank_players`. With `prefer_winners`, the
        seats that won are sampled more often.
        """
        ranks = {label: rank for rank, label in enumerate(rank_players(seats, best_player))}
        seats = _drop_incompatible_games(_drop_games_on_credit(seats))
        held_out_count = 0
        if held_out_environments > 0:
            seats, held_out_count = _sort_held_out_first(seats)

        games = list(dict.fromkeys(game for game, _ in seats))
        rules = make_rules(games[0].configuration, max_units=max(game.max_units for game in games))
        rules = rules.replace(last_step=np.int32(len(games[0].commands)))
        index_by_game = {game: index for index, game in enumerate(games)}
        game_indices = np.array([index_by_game[game] for game, _ in seats], np.int32)
        seat_indices = np.array([seat for _, seat in seats], np.int32)
        commands = np.empty((len(games), *pad_unit_rows(games[0].commands, rules).shape), np.int32)
        for index, game in enumerate(games):
            commands[index] = pad_unit_rows(game.commands, rules)

        outcomes = np.array([get_outcome(game, seat) for game, seat in seats], np.int32)
        indices = np.arange(len(seats), dtype=np.int32)
        is_training_win = (outcomes == WIN) & (indices >= held_out_count)
        sampling_weights = np.where(is_training_win & prefer_winners, _WINNER_SAMPLING_WEIGHT, 1)
        reruns = cls(
            Kaggriculture(rules),
            seeds=split_seeds([game.seed for game in games]),
            commands=jnp.asarray(commands),
            game_indices=jnp.asarray(game_indices),
            seats=jnp.asarray(seat_indices),
            labels=jnp.asarray(_compute_labels(games, game_indices, seat_indices, rules)),
            player_ranks=jnp.array([ranks[game.players[seat]] for game, seat in seats]),
            outcomes=jnp.asarray(outcomes),
            sampling_table=jnp.asarray(np.repeat(indices, sampling_weights)),
            held_out_demonstrations=held_out_count,
            held_out_environments=held_out_environments if held_out_count else 0,
            luck=stack_recorded_luck(games) if any(game.luck for game in games) else None,
        )
        return jax.device_put(reruns)

    def reset(self, key: Key[Array, " batch"]) -> RerunState:
        """Start a demonstration drawn with each `key`, from the held-out or the training ones."""
        in_held_out_group = own_numbers(len(key)) < self.held_out_environments
        low = jnp.where(in_held_out_group, 0, self.held_out_demonstrations)
        high = jnp.where(in_held_out_group, self.held_out_demonstrations, len(self.sampling_table))
        entry = jax.vmap(lambda key, low, high: jax.random.randint(key, (), low, high))(key, low, high)
        index = self.sampling_table[entry]
        game = self.game.reset(key).replace(seed=self.seeds[:, self.game_indices[index]])
        if self.luck is not None:
            game = game.replace(shops=self.luck.shops[:, self.game_indices[index]])
        return RerunState(game, self.seats[index], index, self.labels[index, 0].T)

    def observe(self, state: RerunState) -> ConditionedObservation:  # type: ignore[override]
        return ConditionedObservation(
            **vars(super().observe(state)),
            player_rank=self.player_ranks[state.demonstration_index, None],
            outcome=self.outcomes[state.demonstration_index, None],
        )

    def step(self, state: RerunState, action: Commands) -> tuple[RerunState, Outcome]:
        """Step the games in `state` with their recorded commands. `action` is ignored."""
        rules, index = self.game.rules, state.demonstration_index
        rows = rules.schedule.materialize_result(
            lambda: self.commands[self.game_indices[index], state.game.step].T
        )
        recorded_action = Action.from_rows(rows, rules.max_units)
        if self.luck is not None:
            weeds = self.luck.weeds[state.game.day, :, :, self.game_indices[index]]
            recorded_action = recorded_action.replace(weeds=jnp.moveaxis(weeds, 0, -1))
        game, outcome = self.step_game(state.game, recorded_action, state.seat)
        labels = self.labels.at[index, game.step].get(mode="clip").T
        return state.replace(game=game, labels=labels), outcome


class RecordedTeacher(Teacher):
    """The recorded player whose seat `Reruns` exposes."""

    is_live = False

    def compute_targets(
        self, memory: None, state: RerunState, observation: Observation, key: Key[Array, " batch"]
    ) -> tuple[None, MacroAction, Commands]:
        unit_count = observation.bags.shape[1]
        labels = state.labels.T.astype(jnp.int32)
        targets = MacroAction(*jnp.split(labels, [unit_count, 2 * unit_count], axis=1))
        return None, targets, jax.vmap(execute)(observation, targets)


def is_held_out(game: Recording) -> bool:
    """Return whether `game` is held out from training, which depends only on its seed."""
    return zlib.crc32(str(game.seed).encode()) % HELD_OUT_PERIOD == 0


def _sort_held_out_first(seats: RecordedSeats) -> tuple[RecordedSeats, int]:
    """Return `seats` with the held-out ones first, and their number: 0 if either part would be empty."""
    held_out_seats = [(game, seat) for game, seat in seats if is_held_out(game)]
    training_seats = [(game, seat) for game, seat in seats if not is_held_out(game)]
    if not held_out_seats or not training_seats:
        log_skipped_input("the accuracy measurement: there are too few games to hold any out")
        return seats, 0
    return held_out_seats + training_seats, len(held_out_seats)


def _drop_games_on_credit(seats: RecordedSeats) -> RecordedSeats:
    """Drop the games in which a ghost borrowed. A clone cannot, so it must not learn those purchases."""
    kept_seats = [(game, seat) for game, seat in seats if not game.on_credit]
    for game in dict.fromkeys(game for game, _ in seats if game.on_credit):
        message = f"{game.name}: a ghost played it on credit, so it cannot be cloned"
        reject_input(message, not kept_seats, log_skipped_input)
    return kept_seats


def _drop_incompatible_games(seats: RecordedSeats) -> RecordedSeats:
    """Keep the games with the most common configuration and length, since a batch has one set of rules."""

    def get_signature(game: Recording) -> tuple[Configuration, int]:
        return game.configuration, len(game.commands)

    [(most_common, _)] = Counter(get_signature(game) for game, _ in seats).most_common(1)
    dropped_games = dict.fromkeys(game for game, _ in seats if get_signature(game) != most_common)
    for game in dropped_games:
        log_skipped_input(f"{game.name}: its configuration or its length differs from that of most games")
    return [(game, seat) for game, seat in seats if game not in dropped_games]


def _compute_labels(
    games: Sequence[Recording],
    game_indices: Int[np.ndarray, " demonstration"],
    seats: Int[np.ndarray, " demonstration"],
    rules: Rules,
) -> Int[np.ndarray, "demonstration step column"]:
    """Return each demonstration's macro actions as uint16 columns: targets, then jobs, then orders."""

    def clip_amounts(commands: Any) -> Any:
        return AMOUNT.set(commands, AMOUNT.get(commands).clip(max=_MAX_LABEL_AMOUNT))

    unit_count, step_count = rules.max_units, len(games[0].commands)
    labels = np.zeros((len(game_indices), step_count, 2 * unit_count + rules.max_orders), np.uint16)
    first_columns = 0, unit_count, 2 * unit_count
    for game_index, _, actions in lessons(games, _encode_no_features):
        parts = actions.targets, clip_amounts(actions.jobs), clip_amounts(actions.orders)
        for index in np.flatnonzero(game_indices == game_index):
            for first_column, part in zip(first_columns, parts, strict=True):
                labels[index, :, first_column : first_column + part.shape[-1]] = part[:, seats[index]]
    return labels


def _encode_no_features(observation: Observation) -> None:
    return None
