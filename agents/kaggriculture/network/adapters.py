"""Adapters that run a user's trunk or policy in the farm's learners and agents.

Both pass on only the player's own observation, with a fixed number of unit rows. So the user's class has the
same inputs in cloning, in PPO and in a match. Output shapes are checked while tracing, at no run-time cost.
"""

from dataclasses import fields
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from verdax.agents.kaggriculture.network.layers import Embeddings
from verdax.agents.kaggriculture.network.market import ORDER_SLOT_COUNT
from verdax.agents.kaggriculture.network.policy import FarmPolicy, resize_macro_action, resize_unit_rows
from verdax.agents.policy import KERNEL_NAME, Choices, Chooser, Policy, Weights
from verdax.envs.common.errors import VerdaxError
from verdax.envs.kaggriculture.bitfields import OP
from verdax.envs.kaggriculture.catalog import Trade
from verdax.envs.kaggriculture.macro import MacroAction, resize_rows
from verdax.envs.kaggriculture.observation import OWN, Observation
from verdax.envs.kaggriculture.state import Commands
from verdax.envs.kaggriculture.tokens import Tokens

_CONTEXT_WIDTH = 32


class TrunkAdapter(FarmPolicy):
    """The built-in heads, memory and critic on a user's trunk."""

    def setup(self) -> None:
        super().setup()
        # The condition is embedded outside the trunk, so that `select_player` works with any trunk.
        self.condition = nn.Dense(_CONTEXT_WIDTH, use_bias=False)

    def run_trunk(
        self, observation: Observation, tokens: Tokens, condition: Float[Array, " feature"]
    ) -> Embeddings:
        embeddings = self.trunk(_remove_training_fields(observation), tokens, self.condition(condition))
        method = f"{type(self.trunk).__name__}.__call__"
        if not isinstance(embeddings, Embeddings):
            raise VerdaxError(f"{method} must return Embeddings, not {type(embeddings).__name__}")
        tile_count = len(tokens.tiles)
        if jnp.ndim(embeddings.tiles) == 2:  # the heads ignore padding rows
            tile_count = max(tile_count, len(embeddings.tiles))
        leading_shapes = (), (tile_count,), (self.unit_count,), (len(tokens.items),), (ORDER_SLOT_COUNT,)
        for name, array, leading_shape in zip(Embeddings._fields, embeddings, leading_shapes, strict=True):
            _check_array(f"Embeddings.{name} from {method}", array, (*leading_shape, "width"), jnp.floating)
        return embeddings

    @nn.nowrap
    def get_condition_kernel(self, weights: Weights) -> Float[np.ndarray, "input output"]:
        return weights["params"]["condition"][KERNEL_NAME]


class PolicyAdapter(Policy):
    """A user's whole policy, whose weights are under the name `user_policy`."""

    user_policy: Policy
    unit_count: int  # unit rows of the observations; it hires no more, and any others are idle

    def __call__(
        self, observation: Observation, choose: Chooser, *memory: Float[Array, " memory"]
    ) -> tuple[Commands, Float[Array, ""]]:
        """Return the checked commands and value of the user's policy. A recurrent one takes `memory`."""
        output: Any = self.user_policy(self._prepare_observation(observation), choose, *memory)
        method = f"{type(self.user_policy).__name__}.__call__"
        if not (isinstance(output, tuple) and len(output) == 2 and isinstance(output[0], Commands)):
            raise VerdaxError(f"{method} must return a pair of Commands and a value")
        commands, value = output
        if isinstance(value, int | float):  # a policy that is only cloned needs no critic
            value = jnp.float32(value)
        _check_array(f"Commands.units from {method}", commands.units, ("unit",), jnp.integer)
        _check_array(f"Commands.orders from {method}", commands.orders, ("slot",), jnp.integer)
        _check_array(f"The value from {method}", value, (), jnp.floating)
        if not choose.heads:
            raise VerdaxError(f"{method} never calls `choose`, so it has no choice to learn")

        unit_limit = min(self.unit_count, len(observation.bags))
        orders = _drop_excess_hires(commands.orders, unit_limit - observation.units[OWN])
        # The idle last step of `PrivilegedGame` has no reward to predict.
        value = (observation.steps_left > 0) * jnp.float32(value)
        return Commands(resize_rows(commands.units, unit_limit), orders), value

    @nn.nowrap
    def blank_memory(self) -> Float[Array, " memory"] | None:
        memory = self.user_policy.blank_memory()
        if memory is not None:
            subject = f"The result of {type(self.user_policy).__name__}.blank_memory"
            _check_array(subject, memory, ("memory",), jnp.floating)
        return memory

    def remember(self, memory: Float[Array, " memory"], observation: Observation, action: Commands) -> Array:
        # Cloning passes an action that the environment has padded, and PPO the policy's own.
        action = Commands(
            resize_rows(action.units, self.unit_count), resize_rows(action.orders, ORDER_SLOT_COUNT)
        )
        next_memory = self.user_policy.remember(memory, self._prepare_observation(observation), action)
        subject = f"The result of {type(self.user_policy).__name__}.remember"
        _check_array(subject, next_memory, memory.shape, jnp.floating)
        return next_memory

    @nn.nowrap
    def imitate(self, observation: Observation, target: MacroAction) -> Choices:
        observation = self._prepare_observation(observation)
        return self.user_policy.imitate(observation, resize_macro_action(observation, target))

    @nn.nowrap
    def get_max_microbatch_size(self) -> int:
        return self.user_policy.get_max_microbatch_size()

    @nn.nowrap
    def cast_weights(self, weights: Weights) -> Weights:
        return self.user_policy.cast_weights(weights)

    @nn.nowrap
    def _prepare_observation(self, observation: Observation) -> Observation:
        return resize_unit_rows(_remove_training_fields(observation), self.unit_count)


def _remove_training_fields(observation: Observation) -> Observation:
    """Return `observation` without the critic's hidden state or a recorded game's outcome."""
    return Observation(**{field.name: getattr(observation, field.name) for field in fields(Observation)})


def _drop_excess_hires(orders: Int[Array, " slot"], max_hires: Int[Array, ""]) -> Int[Array, " slot"]:
    """Return `orders` with the hires after the first `max_hires` empty. They would be engine faults."""
    orders = jnp.asarray(orders, jnp.int32)
    is_hire = OP.get(orders) == Trade.HIRE
    return jnp.where(is_hire & (is_hire.cumsum() > max_hires), 0, orders)


def _check_array(subject: str, array: Any, shape: tuple[int | str, ...], dtype: type) -> None:
    """Raise unless `array` has `shape`, in which a name matches any size, and a subtype of `dtype`."""
    if not hasattr(array, "dtype"):
        raise VerdaxError(f"{subject} must be an array, not {type(array).__name__}")
    has_shape = array.ndim == len(shape) and all(
        isinstance(expected, str) or expected == size
        for expected, size in zip(shape, array.shape, strict=True)
    )
    if not has_shape:
        expected_shape = str(shape).replace("'", "")
        raise VerdaxError(f"{subject} has the shape {array.shape}; expected {expected_shape}")
    if not jnp.issubdtype(array.dtype, dtype):
        raise VerdaxError(f"{subject} has the dtype {array.dtype}; expected {dtype.__name__}")
