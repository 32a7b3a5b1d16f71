"""The bird's actor-critic network and its input features."""

from typing import NamedTuple

import distrax
import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from verdax.agents.hummingbird.extended_features import compute_axis_features, compute_obstacle_features
from verdax.agents.policy import Choices, Chooser, Policy, Weights
from verdax.agents.settings.hummingbird import MIN_ACTION_STD
from verdax.envs.hummingbird.bird import ACTION_SIZE, Action
from verdax.envs.hummingbird.engine import SIPS_PER_FLOWER, State
from verdax.envs.hummingbird.observation import TARGET_SOFTENING, split
from verdax.envs.hummingbird.rays import RAY_DIRECTIONS, RAY_LENGTH
from verdax.envs.hummingbird.terrain import sample_ground_height
from verdax.envs.hummingbird.vectors import EPSILON, Vector, gather_clipped

CRITIC_FEATURE_SIZE = 9
_STD_RANGE = 1.5  # of the actions' standard deviation, above MIN_ACTION_STD
_SPREAD_GAIN = 3  # lets the parameter `spread` cross that range in few updates

# The observation, and the privileged features that only the critic reads.
BirdInputs = tuple[Float[Array, " value"], Float[Array, " critic_feature"]]


class MLP(nn.Module):
    """A multilayer perceptron with swish activations and a linear output layer."""

    widths: tuple[int, ...]  # of the hidden layers
    output_size: int
    output_scale: float = 1.0  # of the output layer's initial weights

    @nn.compact
    def __call__(self, features: Float[Array, " feature"]) -> Float[Array, " output"]:
        for width in self.widths:
            features = nn.swish(nn.Dense(width, kernel_init=nn.initializers.he_uniform())(features))
        output_init = nn.initializers.variance_scaling(self.output_scale**2, "fan_in", "uniform")
        return nn.Dense(self.output_size, kernel_init=output_init)(features)


class BirdPolicy(Policy):
    """A Gaussian actor and a critic.

    Features and forces are in the heading frame (the world frame rotated by the yaw), so that what the bird
    learns for one heading generalizes to the others.
    """

    widths: tuple[int, ...] = (128, 128)
    extended_features: bool = False  # whether both also read the flower's estimated axis and nearby blockage

    @nn.compact
    def __call__(self, inputs: BirdInputs, choose: Chooser) -> tuple[Action, Float[Array, ""]]:
        observation, critic_features = inputs
        features, heading = _compute_features(observation, self.extended_features)
        mean = MLP(self.widths, ACTION_SIZE, output_scale=0.01, name="actor")(features)
        spread = self.param("spread", nn.initializers.zeros, (ACTION_SIZE,))
        # State-independent: a bird that could raise the std when stuck would not learn how to escape.
        std = MIN_ACTION_STD + _STD_RANGE * nn.sigmoid(_SPREAD_GAIN * spread)
        move = choose("move", distrax.Normal(mean, std))
        action = jnp.stack([*heading.to_world(move[:3]), move[3], move[4]])
        value = MLP(self.widths, 1, name="critic")(jnp.concatenate([features, critic_features]))[0]
        return action, value

    @nn.nowrap
    def imitate(self, inputs: BirdInputs, target: Action) -> Choices:
        """Return the choices that produce the world-frame action `target` for `inputs`."""
        observation, _ = inputs
        _, heading = _compute_features(observation)
        return {"move": jnp.stack([*heading.from_world(target[:3]), target[3], target[4]])}


def has_extended_features(weights: Weights, observation_size: int) -> bool:
    """Return `extended_features` of the `BirdPolicy` with `weights`, for observations of that size."""
    return len(weights["params"]["actor"]["Dense_0"]["kernel"]) > _count_features(observation_size, False)


def extend_features(weights: Weights, observation_size: int) -> Weights:
    """Convert `weights` to a `BirdPolicy` with `extended_features` that computes the same outputs."""
    basic_count = _count_features(observation_size, False)
    added_count = _count_features(observation_size, True) - basic_count
    params = dict(weights["params"])
    for name in ("actor", "critic"):
        layer = params[name]["Dense_0"]
        kernel = jnp.insert(layer["kernel"], jnp.full(added_count, basic_count), 0, axis=0)
        params[name] = params[name] | {"Dense_0": layer | {"kernel": kernel}}
    return weights | {"params": params}


def set_action_std(weights: Weights, std: float) -> Weights:
    """Return `weights` of a `BirdPolicy` that samples each action component with the deviation `std`."""
    spread = jax.scipy.special.logit((std - MIN_ACTION_STD) / _STD_RANGE) / _SPREAD_GAIN
    return weights | {"params": weights["params"] | {"spread": jnp.full(ACTION_SIZE, spread, jnp.float32)}}


def compute_critic_features(state: State) -> Float[Array, " critic_feature"]:
    """Compute the features of one unbatched `state` that affect the return but that the bird cannot observe.

    Only the critic reads them, and only in training.
    """
    bird, target = state.bird, gather_clipped(state.flowers, state.target_index)
    is_remaining = (state.nectar > 0) & (jnp.arange(len(state.nectar)) != state.target_index)
    next_distance = jnp.where(is_remaining, (state.flowers.origin - target.origin).norm(), jnp.inf).min()
    height = bird.position.y - sample_ground_height(state.level.heights, bird.position.x, bird.position.z)
    return jnp.stack(
        [
            2 * gather_clipped(state.nectar, state.target_index) / SIPS_PER_FLOWER - 1,
            2 * jnp.exp(-next_distance / 4),
            jnp.exp(-is_remaining.sum() / 2),
            2 * jnp.exp(-2 * height),
            target.axis.y,
            target.axis.dot(bird.frame.right),
            target.axis.dot(bird.frame.up),
            bird.pitch_rate,
            bird.yaw_rate,
        ]
    )


class _Heading(NamedTuple):
    """The rotation about the vertical between the world frame and the heading frame."""

    sin_yaw: Float[Array, ""]
    cos_yaw: Float[Array, ""]

    def from_world(self, vector: Float[Array, "3"]) -> tuple[Array, Array, Array]:
        x, y, z = vector
        return self.cos_yaw * x - self.sin_yaw * z, y, self.sin_yaw * x + self.cos_yaw * z

    def to_world(self, vector: Float[Array, "3"]) -> tuple[Array, Array, Array]:
        return _Heading(-self.sin_yaw, self.cos_yaw).from_world(vector)


def _count_features(observation_size: int, is_extended: bool) -> int:
    features, _ = jax.eval_shape(lambda: _compute_features(jnp.zeros(observation_size), is_extended))
    return len(features)


def _compute_features(
    observation: Float[Array, " value"], is_extended: bool = False
) -> tuple[Float[Array, " feature"], _Heading]:
    """The network's input features and the heading, from nothing but an `observation` in any layout."""
    blocks = split(observation)
    x, y, z, w = blocks["orientation"]
    heading = _Heading(sin_yaw=2 * (w * y - x * z), cos_yaw=1 - 2 * (y * y + z * z))
    sin_pitch, cos_pitch = 2 * (w * x - y * z), 1 - 2 * (x * x + z * z)

    if "target" in blocks:
        target = Vector(*heading.from_world(blocks["target"]))
        softened_distance = target.norm()
        direction = target.normalize()
        distance = TARGET_SOFTENING * softened_distance / (1 - softened_distance + EPSILON)
    else:
        direction = Vector(*heading.from_world(blocks["direction"]))
        distance = RAY_LENGTH * blocks["distance"][0]
    distance = jnp.where(direction.norm() > 0, distance, RAY_LENGTH)  # a hidden target is zero

    # Centimeters matter at a flower and meters between flowers, so the distance is encoded at three scales.
    fine, medium, coarse = (scale / (distance + scale) for scale in (0.03, 0.3, 3.0))
    scalars = [sin_pitch, cos_pitch, heading.sin_yaw, heading.cos_yaw]
    scalars += [2 * proximity - 1 for proximity in (fine, medium, coarse)]
    for offset in (direction, direction * (4 * medium * (1 - fine))):
        scalars += [2 * offset.x, 2 * offset.y, 2 * offset.z]
    # The direction's components along the body's up and forward axes.
    scalars.append(2 * (direction.y * cos_pitch + direction.z * sin_pitch))
    scalars.append(direction.z * cos_pitch - direction.y * sin_pitch)
    for name in ("velocity", "normal"):
        if name in blocks:
            scalars += [2 * component for component in heading.from_world(blocks[name])]
    if "velocity" in blocks:
        scalars.append(0.1 / (Vector(*blocks["velocity"]).norm() + 0.05))
    if "alignments" in blocks:
        # The tip's cylindrical coordinates about the flower's axis show whether it is inside the cup.
        axial = distance * blocks["alignments"][0]
        radial = jnp.sqrt((distance**2 - axial**2).clip(0))
        scalars += [2 * jnp.tanh(axial / 0.04), 4 * jnp.exp(-radial / 0.02)]

    ray_readings = blocks["rays"].reshape(len(RAY_DIRECTIONS), -1)
    ray_distances = RAY_LENGTH * ray_readings[:, -1]
    features = [jnp.stack(scalars), 0.6 / (ray_distances + 0.2), 4 / (ray_distances + 1.5) - 1]
    if ray_readings.shape[1] > 1:  # the layout has hit categories
        features.append(ray_readings[:, 0])
    features += [blocks[name] for name in ("alignments", "parameters") if name in blocks]
    if is_extended:
        features.append(compute_obstacle_features(ray_distances, distance, cos_pitch))
        if "alignments" in blocks:
            forward = Vector.from_components(0, -sin_pitch, cos_pitch)
            features.append(compute_axis_features(forward, direction, distance, blocks["alignments"]))
    return jnp.concatenate(features), heading
