"""The farm's task: its unpacked observations and actions, masks and a single player's opponent."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.tree_util import Partial
from jaxtyping import Int, Key, Shaped, UInt8

from verdax.envs.adapters.task import Info, Task, seeds_to_keys, validate_integer
from verdax.envs.common.binding import bind_rules, to_partial
from verdax.envs.common.errors import VerdaxError
from verdax.envs.common.retracing import RetracingJit
from verdax.envs.common.trees import index_tree
from verdax.envs.common.validation import check_options
from verdax.envs.contract import Environment, vmap_leading_axes
from verdax.envs.kaggriculture import bitfields, engine
from verdax.envs.kaggriculture.bitfields import command
from verdax.envs.kaggriculture.catalog import MAX_ORDER_AMOUNT, PLAYER_COUNT, Op
from verdax.envs.kaggriculture.engine import tiles
from verdax.envs.kaggriculture.env import Kaggriculture, make_environment
from verdax.envs.kaggriculture.masks import RAW_ACTIONS, order_limits, raw_mask
from verdax.envs.kaggriculture.observation import ORDERS, OWN, Observation
from verdax.envs.kaggriculture.state import Commands, State
from verdax.envs.specs import ArraySpec

Opponent = Callable[[Observation, Key[Array, ""]], Commands]

UNIT_CHOICES = RAW_ACTIONS
ORDER_CHOICES = ((0, 0), *ORDERS)  # the first leaves the slot empty
# Each column of an observed tile: its bit field, and a predicate for the tiles on which that is valid, since
# plants and animals reuse the same bits.
_TILE_FIELDS = {
    "kind": (bitfields.KIND, None),
    "yield": (bitfields.YIELD, None),
    "tended": (bitfields.TENDED, None),
    "neglected": (bitfields.NEGLECTED, None),
    "age": (bitfields.AGE, None),
    "fertile_until": (bitfields.FERTILE_UNTIL, tiles.is_plant),
    "cared": (bitfields.CARED, tiles.is_animal),
    "manure": (bitfields.MANURE, tiles.is_animal),
    "care_bonus": (bitfields.CARE_BONUS, tiles.is_animal),
}
TILE_COLUMNS = tuple(_TILE_FIELDS)


class ActionParts(NamedTuple):
    """The consecutive slices of an action vector. An amount of n encodes n + 1 items."""

    units: Int[Any, "*batch unit"]  # indices into UNIT_CHOICES
    unit_amounts: Int[Any, "*batch unit"]  # for PICKUP and PLACE
    orders: Int[Any, "*batch slot"]  # indices into ORDER_CHOICES
    order_amounts: Int[Any, "*batch slot"]


class _DirectlySeededFarm(Kaggriculture):
    """Uses the 64 bits of a key as the official game's seed, where `Kaggriculture` samples one."""

    def reset(self, key: Key[Array, "*batch"]) -> State:
        high, low = jnp.moveaxis(jax.random.key_data(key), -1, 0)
        state = engine.reset(self.rules, low)
        return state.replace(seed=state.seed.at[1].set(high))


class FarmTask(Task):
    """The farm, with a dict of observations and one integer vector as the action."""

    render_fps = 24  # a default game's day lasts a second

    env: Kaggriculture
    max_amount: int = struct.field(pytree_node=False)  # the most items that one command can name
    opponent: Partial | None = None  # plays the other seat of a single-player task; None passes

    def get_observation_spec(self) -> dict[str, ArraySpec]:
        """Return the environment's specs by field, with unpacked tiles. Scalars have shape `(1,)`."""
        specs = vars(self.env.get_observation_spec())
        tile_maxima = [field.max_value for field, _ in _TILE_FIELDS.values()]
        tile_spec = ArraySpec.create((*specs["tiles"].shape, len(TILE_COLUMNS)), np.int32, 0, tile_maxima)
        return {
            name: ArraySpec.create(spec.shape or (1,), spec.dtype, spec.minimum, spec.maximum)
            for name, spec in (specs | {"tiles": tile_spec}).items()
        }

    def get_action_spec(self) -> ArraySpec:
        """Return the spec of an action vector, laid out as `ActionParts`."""
        choice_counts = self._get_choice_counts()
        return ArraySpec.create(choice_counts.shape, np.int32, 0, choice_counts - 1)

    def split(self, action: Int[Any, "*batch value"]) -> ActionParts:
        """Split `action` into its named parts. For a NumPy array they are writable views."""
        offsets = itertools.accumulate(self._get_part_sizes(), initial=0)
        return ActionParts(*(action[..., start:end] for start, end in itertools.pairwise(offsets)))

    def validate_action(
        self, action: Shaped[np.ndarray, "env seat value"]
    ) -> Int[np.ndarray, "env seat value"]:
        """Return `action` as int32. Its values must be integers within the action space."""
        if action.dtype.kind == "f":
            raise VerdaxError(f"The farm's action must hold integers, not {action.dtype}")
        choice_counts = self._get_choice_counts()
        is_invalid = (action < 0) | (action >= choice_counts)
        if is_invalid.any():
            index = np.argwhere(is_invalid)[0, -1]
            part_name = np.repeat(ActionParts._fields, self._get_part_sizes())[index]
            raise VerdaxError(
                f"action[{index}], in the part `{part_name}`, must be from 0 to {choice_counts[index] - 1}, "
                f"not {action[is_invalid][0]}"
            )
        return action.astype(np.int32)

    @staticmethod
    def convert_observation(
        env: Environment, state: State, observation: Observation
    ) -> tuple[dict[str, Array], Info]:
        """Return `observation` as a dict with unpacked tiles, and an info with the score and the masks."""
        return vmap_leading_axes(_convert_player_observation, 2)(observation)

    @RetracingJit  # separate from the step, so that a new opponent does not recompile the engine
    def build_joint_action(
        self, state: State, observation: Observation, action: Int[Array, "env seat value"]
    ) -> Commands:
        """Decode `action`, and add the commands that `opponent` returns for its part of `observation`."""
        commands = self._decode_action(action)
        is_caller = (jnp.arange(PLAYER_COUNT) == self.seats)[:, None]
        if self.opponent is None:
            return jax.tree.map(lambda leaf: leaf * is_caller, commands)

        # Keys derived from the game's seed and step make a game independent of its batch.
        seed_keys = seeds_to_keys(state.seed[1::-1].T)
        opponent_observation = index_tree(observation, np.s_[:, 1 - self.seats[0]])
        step_keys = jax.vmap(jax.random.fold_in)(seed_keys, state.step)
        opponent_commands = jax.vmap(self._call_opponent)(opponent_observation, step_keys)
        return jax.tree.map(
            lambda caller, opponent: jnp.where(is_caller, caller, opponent[:, None]),
            commands,
            opponent_commands,
        )

    def add_action_mask(self, info: Info) -> Info:
        """Return `info` with `action_mask`: one int8 array for each value of the action vector."""
        unit_count, _, slot_count, _ = self._get_part_sizes()
        unit_masks = info["unit_mask"].astype(np.int8)
        order_mask = np.append(True, info["order_limits"] > 0).astype(np.int8)  # an empty slot is legal
        order_masks = np.tile(order_mask, (slot_count, 1))
        amount_masks = np.ones((unit_count + slot_count, self.max_amount), np.int8)
        action_mask = (*unit_masks, *amount_masks[:unit_count], *order_masks, *amount_masks[unit_count:])
        return info | {"action_mask": action_mask}

    def render_frame(self, state: State) -> UInt8[np.ndarray, "row column 3"]:
        """Draw both farms of `state`."""
        from verdax.envs.kaggriculture.frames import render_frame

        return render_frame(self.env.rules, state)

    def _get_part_sizes(self) -> list[int]:
        return [self.env.rules.max_units] * 2 + [self.env.rules.max_orders] * 2

    def _get_choice_counts(self) -> Int[np.ndarray, " value"]:
        part_choice_counts = [len(UNIT_CHOICES), self.max_amount, len(ORDER_CHOICES), self.max_amount]
        return np.repeat(part_choice_counts, self._get_part_sizes())

    def _decode_action(self, action: Int[Array, "*batch value"]) -> Commands:
        parts = self.split(action)
        op, unit_item = jnp.array(UNIT_CHOICES, jnp.int32).T[:, parts.units]
        trade, order_item = jnp.array(ORDER_CHOICES, jnp.int32).T[:, parts.orders]
        has_amount = (op == Op.PICKUP) | (op == Op.PLACE)
        return Commands(
            units=command(op, unit_item, 1 + parts.unit_amounts * has_amount) * (op != Op.PASS),
            orders=command(trade, order_item, 1 + parts.order_amounts) * (trade != 0),
        )

    def _call_opponent(self, observation: Observation, key: Key[Array, ""]) -> Commands:
        assert self.opponent is not None
        try:
            commands = self.opponent(observation, key)
        except jax.errors.JAXTypeError as error:
            raise VerdaxError("opponent must be a function that JAX can trace") from error
        if not isinstance(commands, Commands):
            raise VerdaxError(f"opponent must return Commands, not {type(commands).__name__}")
        return self.env.complete_action(jax.tree.map(jnp.asarray, commands))


def create_two_player_task(**options: Any) -> FarmTask:
    """Return the task in which the caller controls both seats. `options` are those of `_create_task`."""
    check_options(options, _create_task)
    return _create_task(**options)


def create_single_player_task(opponent: Opponent | None = None, seat: int = 0, **options: Any) -> FarmTask:
    """Return the task of playing `seat` against `opponent`. `options` are those of `_create_task`."""
    check_options(options, _create_task, create_single_player_task)
    task = _create_task(**options)
    seat = validate_integer("seat", seat, 0, PLAYER_COUNT - 1)
    task = task.replace(seats=jnp.array([seat]))
    if opponent is None:
        return task
    if not callable(opponent):
        raise VerdaxError(
            f"opponent must be a function (observation, key) -> Commands, not a {type(opponent).__name__}"
        )
    FarmTask.build_joint_action.expire_traces()  # the opponent may read a file, which no snapshot covers
    return task.replace(opponent=bind_rules(to_partial(opponent), task.env.rules))


def _create_task(
    configuration: Mapping[str, Any] | None = None,
    reward: str = "money",
    max_units: int | None = None,
    max_amount: int = 100,
) -> FarmTask:
    env = _DirectlySeededFarm(**vars(make_environment(configuration, reward=reward, max_units=max_units)))
    seed = (configuration or {}).get("seed")
    if seed is not None:
        raise VerdaxError(f"Give the seed to `reset`, not in the configuration, which has seed {seed!r}")
    max_amount = validate_integer("max_amount", max_amount, 1, MAX_ORDER_AMOUNT)
    return FarmTask(env, jnp.arange(PLAYER_COUNT), max_amount)


def _convert_player_observation(observation: Observation) -> tuple[dict[str, Array], Info]:
    fields = vars(observation) | {"tiles": _unpack_tiles(observation.tiles)}
    arrays = {name: jnp.atleast_1d(array).astype(jnp.int32) for name, array in fields.items()}
    info = {
        "score": observation.money[OWN].astype(jnp.float32),
        "unit_mask": raw_mask(observation),
        "order_limits": order_limits(observation),
    }
    return arrays, info


def _unpack_tiles(packed_tiles: Int[Array, "farm tile"]) -> Int[Array, "farm tile column"]:
    columns = [
        field.get(packed_tiles) * (is_valid(packed_tiles) if is_valid else 1)
        for field, is_valid in _TILE_FIELDS.values()
    ]
    return jnp.stack(columns, axis=-1)
