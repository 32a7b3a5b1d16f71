"""The bird's observation, in each of its three layouts."""

import itertools

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float

from verdax.envs.common.schedule import Schedule
from verdax.envs.hummingbird.engine import State
from verdax.envs.hummingbird.rays import (
    HIT_FLOWER,
    HIT_NOTHING,
    HIT_SOLID,
    RAY_LENGTH,
    RayHits,
    cast_sensor_rays,
    is_in_sight,
)
from verdax.envs.hummingbird.settings import MAX_RADIUS, Senses
from verdax.envs.hummingbird.terrain import sample_ground
from verdax.envs.hummingbird.vectors import gather_clipped

TARGET_SOFTENING = 0.25  # meters; the block `target` is offset / (length + TARGET_SOFTENING)
# For each layout, the names and sizes of its blocks in order.
OBSERVATION_LAYOUTS = {
    "obs53": {
        "rays": 36,
        "target": 3,
        "velocity": 3,
        "orientation": 4,
        "normal": 3,
        "parameters": 2,
        "alignments": 2,
    },
    "obs24": {"rays": 9, "target": 3, "velocity": 3, "orientation": 4, "normal": 3, "parameters": 2},
    "course46": {"rays": 36, "orientation": 4, "direction": 3, "alignments": 2, "distance": 1},
}
_TARGET_BLOCKS = ("target", "direction", "distance", "alignments")

# Registered here, because the settings module must not import JAX.
jax.tree_util.register_dataclass(Senses)


def compute_observation(schedule: Schedule, senses: Senses, state: State) -> Float[Array, " value"]:
    """Compute the observation of one unbatched `state`. Blocks that `senses` switches off are zero."""
    bird, level = state.bird, state.level
    target = gather_clipped(state.flowers, state.target_index)
    offset = target.origin - bird.beak_tip
    quaternion = _compute_quaternion(bird.pitch, bird.yaw)

    blocks = {}
    blocks["rays"] = _encode_ray_hits(
        senses.layout, schedule.materialize_result(lambda: cast_sensor_rays(state))
    )
    blocks["target"] = (offset * (1 / (offset.norm() + TARGET_SOFTENING))).to_array()
    blocks["direction"] = offset.normalize().to_array()
    blocks["distance"] = offset.norm()[None] / RAY_LENGTH
    blocks["velocity"] = bird.velocity.to_array()
    if senses.layout == "course46":
        blocks["orientation"] = quaternion
    else:
        blocks["orientation"] = jnp.where(quaternion[3] < 0, -quaternion, quaternion)  # makes w >= 0
    blocks["normal"] = sample_ground(level.heights, bird.position.x, bird.position.z).normal.to_array()
    blocks["parameters"] = jnp.stack([level.radius / MAX_RADIUS, level.density])
    blocks["alignments"] = -jnp.stack(
        [offset.normalize().dot(target.axis), bird.frame.forward.dot(target.axis)]
    )

    switches: dict[str, ArrayLike] = {
        "rays": senses.rays,
        "normal": senses.normal,
        "orientation": senses.orientation,
        "parameters": senses.parameters,
    }
    if senses.occlusion:
        is_visible = schedule.materialize_result(lambda: is_in_sight(state, target.origin))
        switches |= dict.fromkeys(_TARGET_BLOCKS, is_visible)
    for name, is_enabled in switches.items():
        blocks[name] = jnp.where(is_enabled, blocks[name], 0)
    layout = OBSERVATION_LAYOUTS[senses.layout]
    return jnp.concatenate(schedule.materialize_result(lambda: [blocks[name] for name in layout]))


def get_observation_size(layout: str) -> int:
    """Return the length of an observation in `layout`."""
    return sum(OBSERVATION_LAYOUTS[layout].values())


def split(observation: Float[Array, "*batch value"]) -> dict[str, Float[Array, "*batch _"]]:
    """Split `observation` into its named blocks. The length of its last axis identifies the layout."""
    layouts_by_size = {get_observation_size(name): sizes for name, sizes in OBSERVATION_LAYOUTS.items()}
    sizes = layouts_by_size[observation.shape[-1]]
    ends = itertools.accumulate(sizes.values())
    return {name: observation[..., end - sizes[name] : end] for name, end in zip(sizes, ends, strict=True)}


def _encode_ray_hits(layout: str, hits: RayHits) -> Float[Array, " value"]:
    """For each ray, a one-hot category (except in `obs24`) and the distance as a fraction of RAY_LENGTH."""
    fraction = hits.distance / RAY_LENGTH
    if layout == "obs24":
        return fraction
    is_miss = hits.kind == HIT_NOTHING
    # The first category is a flower, or in `course46` anything but the boundary.
    is_first_category = hits.kind <= (HIT_SOLID if layout == "course46" else HIT_FLOWER)
    return jnp.stack([is_first_category, ~is_first_category & ~is_miss, is_miss, fraction], axis=-1).ravel()


def _compute_quaternion(pitch: Float[Array, ""], yaw: Float[Array, ""]) -> Float[Array, "4"]:
    """(x, y, z, w) of the rotation by `pitch` about x, then by `yaw` about y."""
    sin_pitch, cos_pitch = jnp.sin(pitch / 2), jnp.cos(pitch / 2)
    sin_yaw, cos_yaw = jnp.sin(yaw / 2), jnp.cos(yaw / 2)
    return jnp.stack([cos_yaw * sin_pitch, sin_yaw * cos_pitch, -sin_yaw * sin_pitch, cos_yaw * cos_pitch])
