"""The farm's policy, which combines a trunk, the action heads, the memory and the critic."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Bool, Float, Int

from verdax.agents.kaggriculture.network import opponent_stock
from verdax.agents.kaggriculture.network.critic import Critic
from verdax.agents.kaggriculture.network.inputs import (
    CONDITION_SIZE,
    PLAYED_RANK,
    PrivilegedObservation,
    encode_condition,
    encode_supply,
)
from verdax.agents.kaggriculture.network.jobs import JobHeads, JobRules
from verdax.agents.kaggriculture.network.layers import Embeddings, LogitScaler
from verdax.agents.kaggriculture.network.market import MarketHeads, OrderRules
from verdax.agents.kaggriculture.network.pointer import PointerHead
from verdax.agents.kaggriculture.network.trunk import Trunk
from verdax.agents.policy import KERNEL_NAME, Choices, Chooser, Policy, Weights
from verdax.envs.common.devices import get_memory_limit
from verdax.envs.common.errors import VerdaxError
from verdax.envs.kaggriculture.macro import MacroAction, execute, resize_rows
from verdax.envs.kaggriculture.masks import get_existing_units, get_losing_orders, get_maturing_crops
from verdax.envs.kaggriculture.observation import OWN, Observation
from verdax.envs.kaggriculture.state import Commands
from verdax.envs.kaggriculture.tokens import Tokens, tokenize

BOARD_SIZE = 10


class FarmPolicy(Policy):
    """The farm's network; `presets.create_policy` builds it. Its memory estimates the opponent's stock."""

    trunk: Trunk
    unit_count: int  # units with a token; it hires no more, and any others are idle
    raw: bool = False  # whether units choose each move, in which case there is no pointer head
    sharpness: float = 1.0  # multiplies all logits
    reward: str | None = None  # the reward whose sum the critic predicts; None for no critic
    dtype: DTypeLike = jnp.float32  # of the hidden layers; weights and distributions are float32

    def setup(self) -> None:
        to_distribution = LogitScaler(self.sharpness)
        self.pointer = PointerHead(to_distribution)
        self.jobs = JobHeads(self.raw, to_distribution)
        self.market = MarketHeads(to_distribution, self.dtype)
        self.critic = self.create_critic()  # the attribute's name must be CRITIC_NAME

    def __call__(  # type: ignore[override]
        self, observation: Observation, choose: Chooser, memory: Float[Array, " memory"]
    ) -> tuple[Commands, Float[Array, ""]]:
        """Choose the units' target tiles, then their jobs, then the orders; return commands and a value."""
        max_units = len(observation.bags)
        observation = self.resize_units(observation)
        tokens = tokenize(observation)
        embeddings = self.encode_tokens(observation, tokens, memory)
        value = self.estimate_value(observation, tokens, embeddings) if self.reward else jnp.zeros(())

        observation, losing_orders = self.mask_losing_actions(observation)
        targets = observation.positions[OWN] if self.raw else self.pointer(observation, embeddings, choose)
        has_arrived = _get_arrived_units(observation, targets)
        job_state, jobs = self.jobs(observation, embeddings.units, has_arrived, choose)
        order_rules = OrderRules(observation, job_state, max_units, losing_orders)
        orders = self.market(order_rules, embeddings, job_state, choose)
        return execute(observation, MacroAction(targets[:max_units], jobs[:max_units], orders)), value

    @nn.nowrap
    def create_critic(self) -> nn.Module:
        """Return the module that `estimate_value` calls."""
        return Critic(str(self.reward), dtype=self.dtype)

    def encode_tokens(
        self, observation: Observation, tokens: Tokens, memory: Float[Array, " memory"]
    ) -> Embeddings:
        """Run the trunk on `tokens`, with the supply features from `memory` and `observation` added."""
        supply = encode_supply(observation, opponent_stock.estimate_stock(memory, observation))
        tokens = tokens.replace(items=jnp.concatenate([tokens.items, supply], axis=1))
        return self.run_trunk(observation, tokens, encode_condition(observation))

    def run_trunk(
        self, observation: Observation, tokens: Tokens, condition: Float[Array, " feature"]
    ) -> Embeddings:
        """Return the trunk's embeddings of `observation` and `tokens`, with `condition` as its context."""
        return self.trunk(observation, tokens, condition)

    def estimate_value(
        self, observation: Observation, tokens: Tokens, embeddings: Embeddings
    ) -> Float[Array, ""]:
        """Return the critic's value, or 0 unless `observation` has the hidden state.

        Only PPO supplies that state, so a clone has no critic weights.
        """
        if isinstance(observation, PrivilegedObservation):
            return self.critic(observation, tokens)
        return jnp.zeros(())

    @nn.nowrap
    def mask_losing_actions(
        self, observation: Observation
    ) -> tuple[Observation, Bool[Array, " order"] | None]:
        """Return `observation` without the seeds that cannot mature, and the orders that cannot repay."""
        usable_seeds = observation.seeds * get_maturing_crops(observation)
        return observation.replace(seeds=usable_seeds), get_losing_orders(observation)

    @nn.nowrap
    def resize_units(self, observation: Observation) -> Observation:
        """Return `observation` with `unit_count` unit rows. Raises `VerdaxError` for another board size."""
        if observation.board_size != BOARD_SIZE:
            raise VerdaxError(
                f"The network needs a board of size {BOARD_SIZE}, not {observation.board_size} (boardSize)"
            )
        return resize_unit_rows(observation, self.unit_count)

    @nn.nowrap
    def blank_memory(self) -> Float[Array, " memory"]:
        return jnp.zeros(opponent_stock.get_memory_size(BOARD_SIZE**2))

    def remember(self, memory: Float[Array, " memory"], observation: Observation, action: Commands) -> Array:
        return opponent_stock.update_memory(memory, observation, action.orders)

    @nn.nowrap
    def imitate(self, observation: Observation, target: MacroAction) -> Choices:
        """Return the choices for `target`, restricted to the legal actions at `observation`."""
        observation, losing_orders = self.mask_losing_actions(self.resize_units(observation))
        target = resize_macro_action(observation, target)
        target_tiles, jobs = target.targets, target.jobs
        if self.raw:  # a walk becomes its first move, which is a job on the current tile
            jobs = execute(observation, target).units
            target_tiles = observation.positions[OWN]

        job_rules = JobRules(observation, self.raw)
        job_state, choices = job_rules.encode_jobs(_get_arrived_units(observation, target_tiles), jobs)
        order_rules = OrderRules(observation, job_state, self.unit_count, losing_orders)
        choices |= order_rules.encode_orders(target.orders)
        if not self.raw:
            choices["tile"] = target_tiles
        return choices

    @nn.nowrap
    def select_player(self, weights: Weights, rank: int) -> Weights:
        """Return a copy of a clone's `weights` that plays as the recorded player of `rank`.

        That player's embedding is swapped with the one of `PLAYED_RANK`.
        """
        weights = jax.tree.map(np.array, weights)
        player_embeddings = self.get_condition_kernel(weights)[-CONDITION_SIZE:]
        player_embeddings[[PLAYED_RANK, rank]] = player_embeddings[[rank, PLAYED_RANK]]
        return weights

    @nn.nowrap
    def get_condition_kernel(self, weights: Weights) -> Float[np.ndarray, "input output"]:
        """Return the kernel in `weights` whose last inputs are the result of `encode_condition`."""
        return weights["params"]["trunk"][self.trunk.context_layer][KERNEL_NAME]

    @nn.nowrap
    def get_max_microbatch_size(self) -> int:
        """Return the number of samples that fit a CPU core's cache, or a third of an accelerator's memory."""
        if memory_limit := get_memory_limit():
            return max(memory_limit // 3 // self.trunk.estimate_sample_bytes(), 1)
        return self.trunk.cpu_batch_size

    @nn.nowrap
    def cast_weights(self, weights: Weights) -> Weights:
        return optax.tree.cast(weights, self.dtype)


def resize_unit_rows(observation: Observation, unit_count: int) -> Observation:
    """Return `observation` with its unit rows truncated or zero-padded to `unit_count`."""
    return observation.replace(
        bags=resize_rows(observation.bags.T, unit_count).T,
        positions=resize_rows(observation.positions, unit_count),
    )


def resize_macro_action(observation: Observation, action: MacroAction) -> MacroAction:
    """Return `action` with a row for each unit row of `observation`. An added unit stays on its tile."""
    positions = observation.positions[OWN]
    has_target = jnp.arange(len(positions)) < len(action.targets)
    targets = jnp.where(has_target, resize_rows(action.targets, len(positions)), positions)
    return MacroAction(targets, resize_rows(action.jobs, len(positions)), action.orders)


def _get_arrived_units(observation: Observation, targets: Int[Array, " unit"]) -> Bool[Array, " unit"]:
    """Return which units exist and are on their tile in `targets`."""
    return get_existing_units(observation) & (targets == observation.positions[OWN])
