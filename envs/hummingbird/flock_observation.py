"""A flock member's observation: a single bird's, followed by its candidate targets and the other birds."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from verdax.envs.common.schedule import Schedule
from verdax.envs.hummingbird.engine import SIPS_PER_FLOWER, State
from verdax.envs.hummingbird.flock import CANDIDATE_COUNT, FlockState, map_birds
from verdax.envs.hummingbird.flock_settings import MAX_BIRDS
from verdax.envs.hummingbird.level import MAX_FLOWERS
from verdax.envs.hummingbird.observation import compute_observation
from verdax.envs.hummingbird.settings import Senses
from verdax.envs.hummingbird.vectors import find_k_smallest, gather_clipped

OFFSET_SCALE = 25.0  # meters: the island's diagonal, so that every offset lies in ±1
_CANDIDATE_SHAPE = (CANDIDATE_COUNT, 5)
_NEIGHBOR_SHAPE = (MAX_BIRDS - 1, 7)
_BLOCK_ENDS = np.cumsum([np.prod(_CANDIDATE_SHAPE), np.prod(_NEIGHBOR_SHAPE), 2]).tolist()
FLOCK_BLOCK_SIZE = _BLOCK_ENDS[-1]


class FlockObservation(NamedTuple):
    """The parts of an observation. Offsets are from the beak's tip, in world axes, over OFFSET_SCALE.

    Rows are ordered by distance, so nothing depends on the seat. An unused row is zero.
    """

    bird: Float[Array, "*batch value"]  # a single bird's observation
    candidates: Float[Array, "*batch candidate 5"]  # offset, nectar fraction, whether it is the target
    neighbors: Float[Array, "*batch neighbor 7"]  # offset, its target's offset and nectar fraction
    flowers_left: Float[Array, "*batch"]  # over MAX_FLOWERS
    has_new_target: Float[Array, "*batch"]  # 1 if the target has just been reset to the nearest flower


def compute_flock_observation(
    schedule: Schedule, senses: Senses, state: FlockState
) -> Float[Array, "bird value"]:
    """Compute every bird's observation of one unbatched `state`."""
    tips, target_indices = state.birds.bird.beak_tip, state.birds.target_index
    bird_count = len(target_indices)
    status = jnp.stack([(state.nectar > 0).sum() / MAX_FLOWERS, state.has_new_targets], dtype=jnp.float32)

    def compute_flock_block(
        view: State, seat: Int[Array, ""], indices: Int[Array, " candidate"]
    ) -> Float[Array, " value"]:
        tip = view.bird.beak_tip

        def encode_flowers(flower_indices: Int[Array, " row"]) -> Float[Array, "row 4"]:
            origins, nectar = gather_clipped((state.flowers.origin, state.nectar), flower_indices)
            return jnp.column_stack([(origins - tip).to_array() / OFFSET_SCALE, nectar / SIPS_PER_FLOWER])

        candidates = jnp.column_stack([encode_flowers(indices), indices == view.target_index])
        candidates *= state.candidate_mask[:, None]

        offsets = tips - tip
        distances = jnp.where(jnp.arange(bird_count) == seat, jnp.inf, offsets.dot(offsets))
        seats = jnp.stack(find_k_smallest(distances, bird_count - 1))
        offsets, neighbor_targets = gather_clipped((offsets, target_indices), seats)
        neighbors = jnp.column_stack([offsets.to_array() / OFFSET_SCALE, encode_flowers(neighbor_targets)])
        neighbors = jnp.pad(neighbors, ((0, MAX_BIRDS - bird_count), (0, 0)))
        return jnp.concatenate([candidates.ravel(), neighbors.ravel(), status])

    bird_blocks = map_birds(lambda view: compute_observation(schedule, senses, view), state)
    flock_blocks = schedule.materialize_result(
        lambda: map_birds(compute_flock_block, state, jnp.arange(bird_count), state.candidate_indices)
    )
    return jnp.concatenate([bird_blocks, flock_blocks], axis=-1)


def split_flock_observation(observation: Float[Array, "*batch value"]) -> FlockObservation:
    """Split `observation`, in any layout, into its parts."""
    batch_shape, flock_block = observation.shape[:-1], observation[..., -FLOCK_BLOCK_SIZE:]
    candidates_end, neighbors_end, _ = _BLOCK_ENDS
    return FlockObservation(
        bird=observation[..., :-FLOCK_BLOCK_SIZE],
        candidates=flock_block[..., :candidates_end].reshape(*batch_shape, *_CANDIDATE_SHAPE),
        neighbors=flock_block[..., candidates_end:neighbors_end].reshape(*batch_shape, *_NEIGHBOR_SHAPE),
        flowers_left=flock_block[..., -2],
        has_new_target=flock_block[..., -1],
    )
