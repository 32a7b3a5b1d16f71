"""The market heads: up to ten orders in a turn, each conditioned on the earlier ones.

Whether to place another order is a separate head. If stopping were one category beside the orders, it would
be the mode whenever several orders share the probability.
"""

import functools
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Bool, Float, Int

from verdax.agents.kaggriculture.network import amounts
from verdax.agents.kaggriculture.network.jobs import JobState, get_free_shed_capacity
from verdax.agents.kaggriculture.network.layers import (
    Embeddings,
    LogitScaler,
    Residual,
    create_linear,
    embedding_init,
    relu,
    small_init,
    sum_logits,
)
from verdax.agents.policy import KERNEL_NAME, MASKED_LOGIT, Choices, Chooser
from verdax.envs.kaggriculture.array_ops import is_member, select_row
from verdax.envs.kaggriculture.bitfields import AMOUNT, ITEM, OP, command
from verdax.envs.kaggriculture.catalog import CROPS, ITEMS, Trade
from verdax.envs.kaggriculture.macro import compact_orders
from verdax.envs.kaggriculture.masks import order_limits
from verdax.envs.kaggriculture.observation import ORDER_ITEMS, ORDER_OPS, ORDERS, OWN, Observation
from verdax.envs.kaggriculture.tokens import encode_count, encode_money, stack_features

ORDER_SLOT_COUNT = 10
MARKET_HEADS = ("another", "order", "volume")
_ORDER_WIDTH, _SLOT_WIDTH = 64, 128
# Logit offsets, where stopping has 0. With uniform probabilities, all money would be spent on day 0.
_OP_OFFSETS = {
    Trade.SELL: -1,
    Trade.BUY_PRODUCT: -6,
    Trade.BUY_SEED: -4,
    Trade.BUY_ANIMAL: -8,
    Trade.HIRE: -2,
}
_ORDER_PRIOR = np.array([_OP_OFFSETS.get(op, -8) for op in ORDER_OPS], np.float32)
_VOLUME_PRIOR = -2 * np.log(amounts.AMOUNTS.clip(max=32)).astype(np.float32)
# Indices into ORDERS.
_SALES = np.flatnonzero(ORDER_OPS == Trade.SELL).tolist()
_SHED_PURCHASES = np.flatnonzero(np.isin(ORDER_OPS, (Trade.BUY_PRODUCT, Trade.BUY_ANIMAL))).tolist()
_HIRE, _BUY_LAND = ORDERS.index((Trade.HIRE, 0)), ORDERS.index((Trade.BUY_LAND, 0))


class OrderState(NamedTuple):
    """The farm after the turn's orders so far.

    Orders are priced at the turn's opening quotes, which never masks an affordable order.
    """

    is_open: Bool[Array, ""]  # whether every slot so far holds an order
    money: Int[Array, ""]
    shed: Int[Array, " item"]
    volumes: Int[Array, " order"]  # the total ordered, for each of ORDERS


class OrderRules:
    """The action masks and the effects of one turn's orders, after the jobs that led to `job_state`."""

    def __init__(
        self,
        observation: Observation,
        job_state: JobState,
        max_units: int,
        excluded_orders: Bool[Array, " order"] | None,
    ) -> None:
        """`max_units` limits hiring, and may be less than the number of unit tokens."""
        self._observation = observation
        self._max_units = max_units
        self._excluded_orders = excluded_orders
        self.initial_state = OrderState(
            is_open=jnp.bool(True),
            money=observation.money[OWN],
            shed=job_state.shed,
            volumes=jnp.zeros(len(ORDERS), jnp.int32),
        )

    def get_volume_limits(self, state: OrderState) -> Int[Array, " order"]:
        """Return the largest volume of each of `ORDERS` in `state`; 0 masks the order."""
        initial = self._observation
        observation = initial.replace(
            money=state.money[None],
            bags=initial.bags[: self._max_units],
            shed=state.shed,
            room=get_free_shed_capacity(initial, state.shed),
            units=self._count_units(state)[None],
            quadrants=initial.quadrants + state.volumes[_BUY_LAND],
        )
        limits = order_limits(observation)
        return limits if self._excluded_orders is None else limits * ~self._excluded_orders

    def encode_state(self, state: OrderState) -> Float[Array, " feature"]:
        """Return the features of `state`: money, shed capacity, units, orders placed and orders possible."""
        unit_exists = self._count_units(state) > jnp.arange(len(self._observation.bags))
        money_features = encode_money(state.money)
        capacity_features = encode_count(get_free_shed_capacity(self._observation, state.shed))
        resources = jnp.stack([*money_features, *capacity_features])
        return jnp.concatenate([resources, unit_exists, state.volumes > 0, self.get_volume_limits(state) > 0])

    def apply_choices(self, state: OrderState, choices: Choices) -> tuple[OrderState, Int[Array, ""]]:
        """Return `state` after the order in `choices`, and that order's command, or 0 for no order."""
        has_order, order = state.is_open & (choices["another"] == 1), choices["order"]
        limit = _take_order(self.get_volume_limits(state), order)
        volume = has_order * amounts.decode_amount(choices["volume"], limit)
        volumes = volume * (order == jnp.arange(len(ORDERS)))
        item = select_row(ORDER_ITEMS.tolist(), order)
        is_sale, is_shed_purchase = is_member(_SALES, order), is_member(_SHED_PURCHASES, order)
        shed_change = volume * (is_shed_purchase * 1 - is_sale) * (item == jnp.arange(len(ITEMS)))
        money_change = volume * _take_order(self._observation.quotes, order) * (2 * is_sale - 1)
        order_command = command(select_row(ORDER_OPS.tolist(), order), item, volume)
        next_state = OrderState(
            is_open=has_order,
            money=state.money + money_change,
            shed=state.shed + shed_change,
            volumes=state.volumes + volumes,
        )
        return next_state, has_order * order_command

    def encode_orders(self, orders: Int[Array, " slot"]) -> Choices:
        """Return the choices for the commands `orders`, clipped to their limits and without empty slots."""

        def encode_order(state: OrderState, order_command: Array) -> tuple[OrderState, Int[Array, ""]]:
            requested_volumes = get_requested_volumes(order_command)
            order = requested_volumes.argmax()
            limit = ((requested_volumes > 0) * self.get_volume_limits(state)).sum()
            volume = amounts.encode_amount(requested_volumes.sum(), limit)
            is_legal = limit > 0
            state, _ = self.apply_choices(state, {"another": is_legal, "order": order, "volume": volume})
            # Both choices in one integer, with 0 for an empty slot, as `compact_orders` needs.
            return state._replace(is_open=jnp.bool(True)), is_legal * (1 + order + len(ORDERS) * volume)

        _, packed_choices = lax.scan(encode_order, self.initial_state, orders)
        packed_choices = compact_orders(packed_choices, ORDER_SLOT_COUNT)
        volume, order = jnp.divmod(jnp.maximum(packed_choices - 1, 0), len(ORDERS))
        return {"another": (packed_choices > 0) * 1, "order": order, "volume": volume}

    def _count_units(self, state: OrderState) -> Int[Array, ""]:
        return self._observation.units[OWN] + state.volumes[_HIRE]


class MarketHeads(nn.Module):
    """The heads `another`, `order` and `volume`."""

    to_distribution: LogitScaler
    dtype: DTypeLike

    @nn.compact
    def __call__(
        self, rules: OrderRules, embeddings: Embeddings, job_state: JobState, choose: Chooser
    ) -> Int[Array, " slot"]:
        """Choose the turn's orders under `rules`, and return a command for each slot; 0 for an empty one."""
        initial_state = rules.initial_state
        order_embeddings = self._embed_orders(embeddings, job_state, rules.get_volume_limits(initial_state))
        base_logits, repeat_logits = nn.Dense(2, kernel_init=small_init, dtype=self.dtype)(order_embeddings).T
        state_layer = create_linear(self, "state", len(rules.encode_state(initial_state)), _SLOT_WIDTH)
        hidden_layer = create_linear(self, "slot_hidden", _SLOT_WIDTH, _SLOT_WIDTH)
        query_layer = create_linear(self, "query", _SLOT_WIDTH, _ORDER_WIDTH, small_init)
        rank_layer = create_linear(self, "rank", _SLOT_WIDTH, len(ORDERS), small_init)
        order_layer = create_linear(self, "order", _ORDER_WIDTH + 3, _SLOT_WIDTH)
        volume_layer = create_linear(self, "volume", _SLOT_WIDTH, len(amounts.AMOUNTS), small_init)

        def choose_order(state: OrderState, slot: Float[Array, " width"], choose: Chooser) -> None:
            limits = rules.get_volume_limits(state)
            slot += state_layer(rules.encode_state(state))
            slot += hidden_layer(relu(slot))
            hidden = relu(slot)
            logits = _ORDER_PRIOR + 2 * base_logits + 4 * repeat_logits * (state.volumes > 0)
            logits = logits + rank_layer(hidden) + order_embeddings @ query_layer(hidden)
            logits = jnp.where(limits > 0, logits, MASKED_LOGIT)

            # Stopping has the logit 0, and continuing has that of all legal orders together.
            another_logits = jnp.where(np.arange(2) == 1, sum_logits(logits, limits > 0), 0)
            another = choose("another", self.to_distribution(another_logits), state.is_open)
            has_order = state.is_open & (another == 1)
            order = choose("order", self.to_distribution(logits), has_order)

            limit = _take_order(limits, order)
            order_embedding = jax.nn.one_hot(order, len(ORDERS), dtype=self.dtype) @ order_embeddings
            order_features = jnp.concatenate([order_embedding, jnp.stack(encode_count(limit))])
            volume_logits = _VOLUME_PRIOR + volume_layer(relu(slot + order_layer(order_features)))
            volume_distribution = self.to_distribution(amounts.limit_logits(volume_logits, limit))
            choose("volume", volume_distribution, has_order & (limit > 1))

        def apply_order(state: OrderState, slot: Array, choices: Choices) -> tuple[OrderState, Array]:
            return rules.apply_choices(state, choices)

        slots = nn.Dense(_SLOT_WIDTH, dtype=self.dtype)(embeddings.slots)
        _, commands = choose.in_turn(MARKET_HEADS, choose_order, apply_order, initial_state, slots)
        return commands

    @nn.nowrap
    def _embed_orders(
        self, embeddings: Embeddings, job_state: JobState, limits: Int[Array, " order"]
    ) -> Float[Array, "order width"]:
        """Return an embedding for each of `ORDERS`, from its limit, its item and the global embedding."""
        dtype, dense = self.dtype, functools.partial(nn.Dense, dtype=self.dtype)
        seeds = jnp.pad(job_state.seeds, (0, len(ITEMS) - len(CROPS)))
        stock_features = stack_features(
            *encode_count(limits),
            *encode_count(job_state.shed[ORDER_ITEMS]),
            *encode_count(seeds[ORDER_ITEMS]),
        )
        # The global embedding gives each order a quarter-width vector, which one shared kernel expands.
        expansion_kernel = self.param(
            f"shared_expansion_{KERNEL_NAME}",
            nn.initializers.lecun_normal(),
            (_ORDER_WIDTH // 4, _ORDER_WIDTH),
        )
        orders = self.param("order_type_embedding", embedding_init, (len(ORDERS), _ORDER_WIDTH)).astype(dtype)
        orders += dense(_ORDER_WIDTH)(stock_features)
        orders += np.eye(len(ITEMS), dtype=dtype)[ORDER_ITEMS] @ dense(_ORDER_WIDTH)(embeddings.items)
        global_features = dense(len(ORDERS) * _ORDER_WIDTH // 4)(embeddings.global_embedding)
        orders += global_features.reshape(len(ORDERS), -1) @ expansion_kernel.astype(dtype)
        return nn.LayerNorm(dtype=dtype)(Residual(_ORDER_WIDTH, dtype)(orders))


def get_requested_volumes(orders: Int[Array, "*slot"]) -> Int[Array, "*slot order"]:
    """Return, for each command in `orders`, its amount at its index in `ORDERS` and 0 at every other."""
    op, item, amount = (field.get(orders)[..., None] for field in (OP, ITEM, AMOUNT))
    return (op == ORDER_OPS) * jnp.where(op >= Trade.HIRE, 1, (item == ORDER_ITEMS) * amount)


def _take_order(values: Int[Array, " order"], order: Int[Array, ""]) -> Int[Array, ""]:
    """Return `values[order]`, without bounds checks."""
    return values.at[order].get(mode="promise_in_bounds", wrap_negative_indices=False)
