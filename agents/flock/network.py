"""A flock member's network: the single bird's, with a head that selects the target flower."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from verdax.agents.hummingbird.network import MLP, BirdInputs, BirdPolicy
from verdax.agents.policy import CRITIC_NAME, MASKED_LOGIT, Categorical, Chooser, Policy
from verdax.envs.hummingbird.flock import CANDIDATE_COUNT, FlockAction
from verdax.envs.hummingbird.flock_observation import OFFSET_SCALE, FlockObservation, split_flock_observation
from verdax.envs.hummingbird.level import MAX_FLOWERS
from verdax.envs.hummingbird.vectors import Vector

BIRD_NAME = "bird"  # the submodule that holds a single bird's weights
_LOGIT_PER_METER = -1.0  # a prior, with which an untrained head's mode is the nearest flower
_SAME_FLOWER_DISTANCE = 1e-3  # meters


class FlockPolicy(Policy):
    """`bird` flies to the target. Whenever the targets are reset, a second head selects among the candidates.

    The critic adds a term for the flock to the value of `bird`.
    """

    freeze_flight: bool = False  # whether `bird` takes its mean action and receives no gradient

    @nn.compact
    def __call__(self, inputs: BirdInputs, choose: Chooser) -> tuple[FlockAction, Float[Array, ""]]:
        observation, critic_features = inputs
        parts = split_flock_observation(observation)
        bird, bird_inputs = BirdPolicy(extended_features=True, name=BIRD_NAME), (parts.bird, critic_features)
        if self.freeze_flight:
            move, bird_value = jax.lax.stop_gradient(bird(bird_inputs, Chooser()))
        else:
            move, bird_value = bird(bird_inputs, choose)

        features, distances = _compute_candidate_features(parts)
        _, _, _, nectar, is_target = parts.candidates.T
        logits = MLP((16, 16), 1, output_scale=0.01, name="selector")(features)[:, 0]
        logits = jnp.where(nectar > 0, 3 * logits + _LOGIT_PER_METER * distances, MASKED_LOGIT)
        is_selecting = parts.has_new_target > 0
        candidate = choose("target", Categorical(logits), is_active=is_selecting)
        preferences = is_selecting & (jnp.arange(CANDIDATE_COUNT) == candidate)

        target_features = (features * is_target[:, None]).sum(axis=0)
        scalars = jnp.stack([parts.has_new_target, bird_value / 4])
        critic_inputs = jnp.concatenate([features.ravel(), target_features, critic_features, scalars])
        flock_value = MLP((64, 32), 1, output_scale=0.1, name=CRITIC_NAME)(critic_inputs)[0]
        return jnp.concatenate([move, preferences]), bird_value + flock_value


def _compute_candidate_features(
    parts: FlockObservation,
) -> tuple[Float[Array, "candidate feature"], Float[Array, " candidate"]]:
    """Each candidate's features, which no rotation or order of the neighbors changes, and its distance."""
    candidate_columns, neighbor_columns = parts.candidates.T, parts.neighbors.T
    flowers, nectar = Vector(*candidate_columns[:3]) * OFFSET_SCALE, candidate_columns[3]
    neighbors, neighbor_nectar = Vector(*neighbor_columns[:3]) * OFFSET_SCALE, neighbor_columns[6]
    neighbor_targets = Vector(*neighbor_columns[3:6]) * OFFSET_SCALE
    is_valid, has_neighbor = nectar > 0, neighbor_nectar > 0

    def measure_distances(points: Vector) -> Float[Array, "candidate point"]:
        return (flowers[:, None] - points).norm()

    def find_minimum(values: Float[Array, "candidate point"], mask: Array) -> Float[Array, " candidate"]:
        return jnp.where(mask, values, OFFSET_SCALE).min(axis=-1)

    distances = flowers.norm()
    to_neighbors, to_neighbor_targets = measure_distances(neighbors), measure_distances(neighbor_targets)
    is_claimed_by = has_neighbor & (to_neighbor_targets < _SAME_FLOWER_DISTANCE)
    is_claimed = is_claimed_by.any(axis=-1)
    neighbor_distance = find_minimum(to_neighbors, has_neighbor)
    claimant_distance = find_minimum(to_neighbors, is_claimed_by)
    # The path of a neighbor that first empties its own target. A full flower takes as long as about 3 m.
    neighbor_delay = (neighbor_targets - neighbors).norm() + 3 * neighbor_nectar
    neighbor_path = find_minimum(neighbor_delay + to_neighbor_targets, has_neighbor)
    to_candidates = measure_distances(flowers)
    is_other_candidate = is_valid & ~jnp.eye(CANDIDATE_COUNT, dtype=bool)

    lengths = [
        distances,
        abs(distances - distances[0]),
        neighbor_distance,
        find_minimum(to_neighbor_targets, has_neighbor),
        find_minimum(to_candidates, is_other_candidate),
    ]
    features = [
        *(4 / (length + 2) - 1 for length in lengths),
        jnp.tanh((neighbor_distance - distances) / 3),
        jnp.tanh((neighbor_path - distances) / 4),
        jnp.sign(neighbor_distance - distances),  # separates birds that are at almost the same point
        2.0 * is_claimed,
        2.0 * (claimant_distance < distances),
        2 * nectar - 1,
        (is_other_candidate / (to_candidates + 1)).sum(axis=-1) - 1,
        jnp.full(CANDIDATE_COUNT, 2 * jnp.exp(-parts.flowers_left * MAX_FLOWERS / 4)),
    ]
    return jnp.stack(features, axis=-1) * is_valid[:, None], distances
