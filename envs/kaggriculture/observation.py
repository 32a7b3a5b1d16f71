"""A player's observation: the official one, and values derived from it and the configuration."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jaxtyping import Int

from verdax.envs.kaggriculture.array_ops import sum_rows
from verdax.envs.kaggriculture.bitfields import BAG_COUNT
from verdax.envs.kaggriculture.catalog import PLAYER_COUNT, PRODUCTS, TRADED_ITEMS, Trade
from verdax.envs.kaggriculture.engine import market, town
from verdax.envs.kaggriculture.engine.rules import Rules
from verdax.envs.kaggriculture.state import State

# Every (trade, item) pair that can be a valid order. The sales come first, in the order of PRODUCTS.
ORDERS = (
    *((trade, int(item)) for trade, items in TRADED_ITEMS.items() for item in items),
    (Trade.HIRE, 0),
    (Trade.BUY_LAND, 0),
)
ORDER_OPS, ORDER_ITEMS = np.array(ORDERS, np.int32).T
OWN, OPPONENT = 0, 1  # indices on the `farm` axis


class Observation(struct.PyTreeNode):
    """One player's observation. Unlike in `State`, any batch axes precede the axes shown here."""

    player: Int[Array, ""]
    day: Int[Array, ""]
    hour: Int[Array, ""]
    steps_left: Int[Array, ""]
    turns_per_day: Int[Array, ""]
    tiles: Int[Array, "farm tile"]  # packed as in `bitfields.py`; `farm` is OWN, then OPPONENT
    quadrants: Int[Array, " farm"]  # the number of unlocked quadrants
    money: Int[Array, " farm"]  # dollars
    units: Int[Array, " farm"]  # the number of units
    positions: Int[Array, "farm unit"]  # tile indices
    bags: Int[Array, "unit item"]  # counts; this and the next three are the player's own
    shed: Int[Array, " item"]
    room: Int[Array, ""]  # the shed's free capacity, in items
    seeds: Int[Array, " crop"]
    surplus: Int[Array, " product"]  # market stock minus opening stock
    quotes: Int[Array, " order"]  # dollars for the next item of each of ORDERS
    shops: Int[Array, " shop"]  # the open shops, then NO_SHOP

    @property
    def board_size(self) -> int:
        """The number of tiles along a side of a farm."""
        return round(self.tiles.shape[-1] ** 0.5)

    @property
    def step(self) -> Int[Array, ""]:
        """The number of steps played."""
        return self.day * self.turns_per_day + self.hour

    @property
    def turns_left(self) -> Int[Array, ""]:
        """The number of turns left today, including this one."""
        return jnp.minimum(self.turns_per_day - self.hour, self.steps_left)

    @property
    def prices(self) -> Int[Array, " product"]:
        """Each product's selling price, in dollars."""
        return self.quotes[..., : len(PRODUCTS)]


def observe(rules: Rules, state: State) -> Observation:
    """Return both players' observations of the batch-last `state`, with leading axes `[*batch, player]`."""
    state.require_batch_last()
    schedule = rules.schedule

    def observe_players(game: State) -> Observation:
        # This moves the batch axes to the front in one pass, so that both players read memory in order.
        tiles, bags = schedule.materialize_result(
            lambda: [schedule.fence_transpose(game.tiles), schedule.fence_transpose(game.bags)]
        )
        game = game.replace(tiles=tiles, bags=bags)
        players = jnp.arange(PLAYER_COUNT, dtype=jnp.int32)
        return jax.vmap(lambda player: observe_player(rules, game, player))(players)

    observe_batch = observe_players
    for axis in range(state.step.ndim):  # from the innermost batch axis outward
        observe_batch = jax.vmap(observe_batch, in_axes=-1 - axis)
    return observe_batch(state)


def observe_seat_batch(rules: Rules, state: State, seat: Int[Array, " game"]) -> Observation:
    """Return, for each game of `state`, which has one batch axis, the observation of the player in `seat`."""
    return jax.vmap(observe_player, (None, -1, 0))(rules, state, seat)


def observe_player(rules: Rules, state: State, player: Int[Array, ""]) -> Observation:
    """Return the observation of `player` in the unbatched `state`."""

    def select_own(array: Array) -> Array:
        return jnp.where(player == 0, array[..., 0], array[..., 1])

    def order_own_first(array: Array) -> Array:
        return jnp.where(player == 0, array.T, array.T[::-1])

    ops, items = jnp.asarray(ORDER_OPS), jnp.asarray(ORDER_ITEMS)
    products = np.minimum(ORDER_ITEMS, len(PRODUCTS) - 1)  # an animal's price ignores the surplus
    quoted_surplus = market.get_quoted_surplus(ops, state.surplus[products])
    return Observation(
        player=player,
        day=state.day,
        hour=state.hour,
        steps_left=rules.last_step - state.step,
        turns_per_day=rules.turns_per_day,
        tiles=order_own_first(state.tiles),
        quadrants=order_own_first(state.quadrants),
        money=order_own_first(state.money),
        units=order_own_first(state.units),
        positions=order_own_first(state.positions),
        bags=BAG_COUNT.get(select_own(state.bags)),
        shed=select_own(state.shed),
        room=rules.shed_capacity - sum_rows(select_own(state.shed)),
        seeds=select_own(state.seeds),
        surplus=state.surplus,
        quotes=market.get_next_price(
            rules, ops, items, quoted_surplus, select_own(state.units), select_own(state.quadrants)
        ),
        shops=town.get_open_shops(rules, state),
    )
