"""Optional inputs of the bird's network, for tilted flowers and blocked routes.

They are functions of the observation, so they give the bird no further information.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from verdax.envs.hummingbird.rays import RAY_DIRECTIONS
from verdax.envs.hummingbird.vectors import Vector

_MIN_SINE = 0.01  # of the angle between the beak and the target, below which they span no plane
_FAN = slice(1, 8)  # the rays in the plane of the beak
_FAN_SINES, _, _FAN_COSINES = RAY_DIRECTIONS[_FAN].T.astype(np.float32)


def estimate_inward_axis(
    forward: Vector, direction: Vector, alignments: Float[Array, "2"]
) -> tuple[Vector, Vector]:
    """Solve for the unit vector into the target flower, whose dot products `alignments` are observed.

    They are with the unit vectors `direction` and `forward`, so there are two solutions, mirrored in the
    plane of those. Returns their common component in the plane, and the normal component of the lower one.
    """
    cosine = forward.dot(direction)
    perpendicular = direction - forward * cosine
    sine = perpendicular.norm().clip(_MIN_SINE)
    second_basis = perpendicular * (1 / sine)
    second_coordinate = ((alignments[0] - cosine * alignments[1]) / sine).clip(-1, 1)
    normal = Vector(
        forward.y * second_basis.z - forward.z * second_basis.y,
        forward.z * second_basis.x - forward.x * second_basis.z,
        forward.x * second_basis.y - forward.y * second_basis.x,
    )
    normal_coordinate = jnp.sqrt((1 - alignments[1] ** 2 - second_coordinate**2).clip(0))
    in_plane = forward * alignments[1] + second_basis * second_coordinate
    return in_plane, normal * jnp.where(normal.y > 0, -normal_coordinate, normal_coordinate)


def compute_axis_features(
    forward: Vector, direction: Vector, distance: Float[Array, ""], alignments: Float[Array, "2"]
) -> Float[Array, " feature"]:
    """Encode the target flower's estimated axis, and the beak's offset from it, in the heading frame."""
    in_plane, out_of_plane = estimate_inward_axis(forward, direction, alignments)
    axis = in_plane + out_of_plane
    offset = direction * distance
    # The offset to a point in front of the flower, which moves into the cup as the beak nears the axis.
    radial_distance = distance * jnp.sqrt((1 - alignments[0].clip(0) ** 2).clip(0))
    waypoint = offset - axis * radial_distance.clip(max=0.12)
    lateral = offset - in_plane * (distance * alignments[0])
    proximity = 0.5 / (distance + 0.5)
    vectors = [
        in_plane * 2,
        out_of_plane * 2,
        waypoint * (2 / (waypoint.norm() + 0.04)),
        lateral * (2 * proximity / (lateral.norm() + 0.03)),
    ]
    scalars = [component for vector in vectors for component in (vector.x, vector.y, vector.z)]
    scalars += [2 * axis.x / (jnp.hypot(axis.x, axis.z) + 0.2), 2 * proximity * alignments[0]]
    return jnp.stack(scalars)


def compute_obstacle_features(
    ray_distances: Float[Array, "9"], distance: Float[Array, ""], cos_pitch: Float[Array, ""]
) -> Float[Array, " feature"]:
    """Encode the hits of the fan of rays that are nearer than the target, which is at `distance`."""
    fan_distances = ray_distances[_FAN]
    blockage = 2 * jax.nn.sigmoid((distance - fan_distances - 0.3) / 0.15) * jnp.exp(-fan_distances)
    # The bird's right and forward components of the direction to the blockage.
    moments = [(blockage * _FAN_SINES).sum(), (blockage * _FAN_COSINES).sum() * cos_pitch / 2]
    return jnp.concatenate([blockage, jnp.stack(moments)])
