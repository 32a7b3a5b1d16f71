"""The job heads: each unit that has reached its tile chooses an operation, an item and a quantity.

Units act in order, so each unit's action mask accounts for the jobs of the units before it: no tile is
watered twice, and no seed or item is used twice.
"""

from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from verdax.agents.kaggriculture.network import amounts
from verdax.agents.kaggriculture.network.layers import LogitScaler, apply_fused_dense, pack_bits, unpack_bits
from verdax.agents.policy import MASKED_LOGIT, Categorical, Choices, Chooser
from verdax.envs.kaggriculture.array_ops import is_member, select_row, sum_rows
from verdax.envs.kaggriculture.bitfields import AMOUNT, ITEM, OP, command
from verdax.envs.kaggriculture.catalog import CROPS, ITEMS, Op
from verdax.envs.kaggriculture.engine import board, tiles
from verdax.envs.kaggriculture.masks import JOBS, MOVES, job_mask
from verdax.envs.kaggriculture.observation import OWN, Observation

WORK_OPS = np.array([op for op in Op if op not in MOVES], np.int32)
HEAD_OPS = np.array([*WORK_OPS, *MOVES], np.int32)  # the categories of `operation`; moves need `raw`
OPS_WITH_ITEM = (Op.PLANT, Op.PICKUP, Op.PLACE)
# Logit offsets. With uniform probabilities, PPO from random weights would dig up everything that it plants.
_OP_OFFSETS = {
    Op.PASS: -8,
    Op.WATER: 2,
    Op.FEED: 2,
    Op.PLACE: -1,
    Op.PICKUP: -3,
    Op.DIG: -6,
    Op.BUILD_COOP: -6,
    Op.BUILD_PASTURE: -6,
}
OP_PRIOR = np.array([_OP_OFFSETS.get(op, 0) for op in HEAD_OPS], np.float32)
_QUANTITY_PRIOR = -np.log(amounts.AMOUNTS.clip(max=8), dtype=np.float32)

_JOB_HEADS = ("operation", "item", "quantity")
# Masks are packed into int32s. In one, each of JOBS sets the bit of its operation's index in HEAD_OPS.
JOB_OP_BITS = np.searchsorted(WORK_OPS, [op for op, _ in JOBS])
# In another, each of OPS_WITH_ITEM has a range of bits for its items.
_FIRST_ITEM_BITS = {Op.PLANT: 0, Op.PICKUP: len(CROPS), Op.PLACE: len(CROPS) + len(ITEMS)}
_UNUSED_BIT = 30
_JOB_ITEM_BITS = np.array(
    [_FIRST_ITEM_BITS[op] + item if op in OPS_WITH_ITEM else _UNUSED_BIT for op, item in JOBS]
)


class JobState(NamedTuple):
    """The farm after the jobs of the units so far."""

    unit_tiles: Int[Array, " unit"]  # the tile at each unit's position
    seeds: Int[Array, " crop"]
    shed: Int[Array, " item"]


class _Unit(NamedTuple):
    unit_index: Int[Array, ""]
    is_active: Bool[Array, ""]  # it exists, and is not walking


class _JobLogits(NamedTuple):
    operation: Float[Array, " op"]
    item: Float[Array, "op_with_item item"]
    quantity: Float[Array, " amount"]


class JobHeads(nn.Module):
    """The heads `operation`, `item` and `quantity`."""

    raw: bool  # whether moves are operations too
    to_distribution: LogitScaler

    @nn.compact
    def __call__(
        self,
        observation: Observation,
        unit_embeddings: Float[Array, "unit width"],
        is_active: Bool[Array, " unit"],
        choose: Chooser,
    ) -> tuple[JobState, Int[Array, " unit"]]:
        """Choose a job for each unit that `is_active`; return the farm after all jobs, and the commands."""
        rules, unit_count = JobRules(observation, self.raw), len(unit_embeddings)
        op_outputs, item_outputs, quantity_outputs = apply_fused_dense(
            unit_embeddings, len(HEAD_OPS), len(OPS_WITH_ITEM) * len(ITEMS), len(amounts.AMOUNTS)
        )
        all_logits = _JobLogits(
            operation=op_outputs + OP_PRIOR,
            item=item_outputs.reshape(unit_count, -1, len(ITEMS)),
            quantity=quantity_outputs + _QUANTITY_PRIOR,
        )

        def apply_mask(logits: Array, mask: Array) -> Categorical:
            return self.to_distribution(jnp.where(mask, logits, MASKED_LOGIT))

        def choose_job(state: JobState, row: tuple[_Unit, _JobLogits], choose: Chooser) -> None:
            unit, logits = row
            op_mask, item_bits = rules.get_masks(state, unit)
            op = _decode_op(choose("operation", apply_mask(logits.operation, op_mask), unit.is_active))

            item_distribution = apply_mask(_select_by_op(logits.item, op), _get_item_mask(item_bits, op))
            item = choose("item", item_distribution, unit.is_active & is_member(OPS_WITH_ITEM, op))

            limit = rules.get_quantity_limit(state, unit, op, item)
            quantity_distribution = self.to_distribution(amounts.limit_logits(logits.quantity, limit))
            choose("quantity", quantity_distribution, unit.is_active & (limit > 1))

        def apply_job(
            state: JobState, row: tuple[_Unit, _JobLogits], choices: Choices
        ) -> tuple[JobState, Int[Array, ""]]:
            unit, _ = row
            return rules.apply_choices(state, unit, choices)

        units = _Unit(jnp.arange(unit_count), is_active)
        return choose.in_turn(_JOB_HEADS, choose_job, apply_job, rules.initial_state, (units, all_logits))


class JobRules:
    """The action masks and the effects of one turn's jobs, starting from `observation`."""

    def __init__(self, observation: Observation, raw: bool) -> None:
        self._observation = observation
        self._raw = raw
        self._positions = observation.positions[OWN]
        self.initial_state = JobState(
            observation.tiles[OWN, self._positions], observation.seeds, observation.shed
        )

    def get_masks(self, state: JobState, unit: _Unit) -> tuple[Bool[Array, " op"], Int[Array, ""]]:
        """Return the action mask over `HEAD_OPS` of `unit` in `state`, and its packed item masks."""
        index = unit.unit_index
        position = self._positions[index]
        observation = self._observation.replace(
            seeds=state.seeds, shed=state.shed, room=get_free_shed_capacity(self._observation, state.shed)
        )
        mask = job_mask(observation, JOBS, index[None], (position[None], state.unit_tiles[index, None]))
        is_legal = (mask.unit & mask.tile)[0]
        op_bits = pack_bits(is_legal, JOB_OP_BITS)
        if self._raw:
            can_move = board.apply_move(observation.board_size, position, jnp.array(MOVES)) != position
            op_bits |= pack_bits(can_move, np.arange(len(WORK_OPS), len(HEAD_OPS)))
        return unpack_bits(op_bits, len(HEAD_OPS)), pack_bits(is_legal, _JOB_ITEM_BITS)

    def get_quantity_limit(
        self, state: JobState, unit: _Unit, op: Int[Array, ""], item: Int[Array, ""]
    ) -> Int[Array, ""]:
        """Return the most of `item` that `unit` can transfer by `op` in `state`; 1 for any other job."""
        places_in_shed = (op == Op.PLACE) & ~tiles.is_pen_for(item, state.unit_tiles[unit.unit_index])
        carried_count = select_row(self._observation.bags[unit.unit_index], item)
        storable_count = jnp.minimum(carried_count, get_free_shed_capacity(self._observation, state.shed))
        return jnp.where(
            op == Op.PICKUP, select_row(state.shed, item), jnp.where(places_in_shed, storable_count, 1)
        )

    def apply_choices(
        self, state: JobState, unit: _Unit, choices: Choices
    ) -> tuple[JobState, Int[Array, ""]]:
        """Return `state` after `unit` does the job in `choices`, and that job's command."""
        op = jnp.where(unit.is_active, _decode_op(choices["operation"]), int(Op.PASS))
        item = choices["item"] * is_member(OPS_WITH_ITEM, op)
        amount = amounts.decode_amount(choices["quantity"], self.get_quantity_limit(state, unit, op, item))
        tile, bag = state.unit_tiles[unit.unit_index], self._observation.bags[unit.unit_index]
        changes_tile = tiles.allows_op(tile, op, item)
        shed_change = amount * (((op == Op.PLACE) & ~changes_tile) * 1 - (op == Op.PICKUP))
        is_on_changed_tile = changes_tile & (self._positions == self._positions[unit.unit_index])
        next_state = JobState(
            unit_tiles=jnp.where(is_on_changed_tile, tiles.apply_op(tile, op, item), state.unit_tiles),
            seeds=state.seeds - ((op == Op.PLANT) & (item == jnp.arange(len(CROPS)))),
            shed=state.shed + jnp.where(op == Op.DROP, bag, shed_change * (item == jnp.arange(len(ITEMS)))),
        )
        return next_state, command(op, item, amount)

    def encode_jobs(
        self, is_active: Bool[Array, " unit"], jobs: Int[Array, " unit"]
    ) -> tuple[JobState, Choices]:
        """Return the farm after the commands `jobs`, and their choices. An illegal job becomes a `PASS`."""

        def encode_job(state: JobState, row: tuple[_Unit, Array]) -> tuple[JobState, Choices]:
            unit, job = row
            op, item = OP.get(job), jnp.minimum(ITEM.get(job), len(ITEMS) - 1)
            op_mask, item_bits = self.get_masks(state, unit)
            is_item_legal = ~is_member(OPS_WITH_ITEM, op) | _get_item_mask(item_bits, op)[item]
            op_choice = ((op == HEAD_OPS) & op_mask & is_item_legal).argmax()
            quantity = amounts.encode_amount(AMOUNT.get(job), self.get_quantity_limit(state, unit, op, item))
            choices = {"operation": op_choice, "item": item, "quantity": quantity}
            next_state, _ = self.apply_choices(state, unit, choices)
            return next_state, choices

        units = _Unit(jnp.arange(len(is_active)), is_active)
        return lax.scan(encode_job, self.initial_state, (units, jobs))


def get_free_shed_capacity(observation: Observation, shed: Int[Array, " item"]) -> Int[Array, ""]:
    """Return the free capacity of the shed in `observation` if its contents were `shed`."""
    return jnp.maximum(observation.room + sum_rows(observation.shed) - sum_rows(shed), 0)


def _decode_op(choice: Int[Array, ""]) -> Int[Array, ""]:
    """Return `HEAD_OPS[choice]`, without a gather."""
    return select_row(HEAD_OPS.tolist(), choice)


def _get_item_mask(item_bits: Int[Array, ""], op: Int[Array, ""]) -> Bool[Array, " item"]:
    """Unpack the item mask of `op` from the `item_bits` that `JobRules.get_masks` returned."""
    shift = _select_by_op(list(_FIRST_ITEM_BITS.values()), op)
    op_item_bits = jnp.where(op == Op.PLANT, item_bits & (2 ** len(CROPS) - 1), item_bits >> shift)
    return unpack_bits(op_item_bits, len(ITEMS))


def _select_by_op(rows: Array | list[int], op: Int[Array, ""]) -> Array:
    """Select the row of `op` from `rows`, which has one for each of `OPS_WITH_ITEM`; by default the last."""
    return jnp.where(op == OPS_WITH_ITEM[0], rows[0], jnp.where(op == OPS_WITH_ITEM[1], rows[1], rows[2]))
