"""The pointer head: each unit chooses the tile to walk to."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from verdax.agents.kaggriculture.network.jobs import JOB_OP_BITS, OP_PRIOR, WORK_OPS
from verdax.agents.kaggriculture.network.layers import (
    Embeddings,
    LogitScaler,
    align_rows,
    apply_fused_dense,
    pack_bits,
    unpack_bits,
)
from verdax.agents.policy import Choices, Chooser
from verdax.envs.kaggriculture.engine import board
from verdax.envs.kaggriculture.masks import get_existing_units, job_mask
from verdax.envs.kaggriculture.observation import OWN, Observation

_HINGE_COUNT = 6


class PointerHead(nn.Module):
    """The head `tile`. Units choose in order, with a learned penalty on tiles that are already taken.

    A tile's logit is the dot product of the unit's query with the tile's embedding, plus a score for the
    operations that are legal there and a score for its distance.
    """

    to_distribution: LogitScaler

    @nn.compact
    def __call__(
        self, observation: Observation, embeddings: Embeddings, choose: Chooser
    ) -> Int[Array, " unit"]:
        """Return each unit's target tile, chosen through `choose`."""
        queries, op_logits, distance_terms, unit_penalties = apply_fused_dense(
            embeddings.units, embeddings.tiles.shape[1], len(WORK_OPS), 3 + 3 * _HINGE_COUNT, 1
        )
        hinge_inputs, tile_penalties = apply_fused_dense(
            embeddings.tiles, _HINGE_COUNT, 1, initializer=nn.initializers.lecun_normal()
        )
        tile_count = observation.board_size**2
        tile_indices = jnp.arange(tile_count)
        hinge_inputs, tile_penalties = hinge_inputs[:tile_count], tile_penalties[:tile_count]
        scores = (queries @ embeddings.tiles.T)[:, :tile_count]
        scores += _score_legal_ops(observation, op_logits)
        scores += _score_distances(observation, distance_terms, hinge_inputs)

        def choose_tile(is_taken: Bool[Array, " tile"], row: tuple[Array, ...], choose: Chooser) -> None:
            unit_scores, unit_penalty, unit_exists = row
            logits = unit_scores - is_taken * (2 + unit_penalty + tile_penalties[:, 0])
            choose("tile", self.to_distribution(logits), unit_exists)

        def mark_taken(is_taken: Bool[Array, " tile"], row: object, choices: Choices) -> tuple[Array, Array]:
            return is_taken | (tile_indices == choices["tile"]), choices["tile"]

        rows = scores, unit_penalties, get_existing_units(observation)
        _, targets = choose.in_turn(["tile"], choose_tile, mark_taken, jnp.zeros(tile_count, bool), rows)
        return targets


def get_tile_distances(observation: Observation) -> Float[Array, "unit tile"]:
    """Return the Manhattan distance from each of the player's units in `observation` to each tile."""
    size = observation.board_size
    tile_x, tile_y = board.get_coordinates(size, jnp.arange(size * size))
    unit_x, unit_y = board.get_coordinates(size, observation.positions[OWN, :, None])
    return (jnp.abs(tile_x - unit_x) + jnp.abs(tile_y - unit_y)).astype(jnp.float32)


def _score_legal_ops(
    observation: Observation, op_logits: Float[Array, "unit op"]
) -> Float[Array, "unit tile"]:
    """Return the logsumexp of `op_logits` over the operations that each unit could do on each tile now."""
    unit_mask, tile_mask = (
        unpack_bits(pack_bits(mask, JOB_OP_BITS), len(WORK_OPS)) for mask in job_mask(observation)
    )
    dtype = op_logits.dtype
    odds = (unit_mask * jnp.exp((op_logits + OP_PRIOR[: len(WORK_OPS)]).clip(-20, 20))).astype(dtype)
    total_odds = odds @ align_rows(tile_mask).T.astype(dtype)
    return jnp.log(total_odds[:, : len(tile_mask)].astype(jnp.float32))


def _score_distances(
    observation: Observation, terms: Float[Array, "unit term"], hinge_inputs: Float[Array, "tile hinge"]
) -> Float[Array, "unit tile"]:
    """Return a learned function of the distance, which initially prefers near tiles.

    A unit's first three `terms` weight the distance, distance 0 and distance 1. The others are the offset,
    slope and weight of each hinge, a ReLU that combines the tile, the unit and the distance.
    """
    distances = get_tile_distances(observation)
    distance_weight, current_bonus, adjacent_bonus = terms.T[:3, :, None]
    hinges = zip(hinge_inputs.T, terms.T[3:].reshape(_HINGE_COUNT, 3, -1, 1), strict=True)
    hinge_sum = sum(
        weight * nn.relu(tile_input + 2 * offset + slope * distances / 4)
        for tile_input, (offset, slope, weight) in hinges
    )
    return (
        (distance_weight - 1) * distances
        + (2 * current_bonus + 1) * (distances == 0)
        + adjacent_bonus * (distances == 1)
        + hinge_sum
    )
