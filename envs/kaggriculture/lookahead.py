"""States that are consistent with one player's observation. The true state is not an input, so none leaks."""

import functools

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int, Key

from verdax.envs.common.errors import VerdaxError
from verdax.envs.kaggriculture import engine
from verdax.envs.kaggriculture.bitfields import ENTRY_HOUR
from verdax.envs.kaggriculture.catalog import ITEMS, MAX_SHOPS, NO_SHOP, PRODUCTS, SHOPS
from verdax.envs.kaggriculture.engine.rules import Rules
from verdax.envs.kaggriculture.env import Kaggriculture
from verdax.envs.kaggriculture.observation import Observation
from verdax.envs.kaggriculture.state import State


def build_visible_state(rules: Rules, observation: Observation) -> State:
    """Return the unbatched state of `observation`, with seed 0 and an opponent that holds nothing."""
    expected_shapes = (2, rules.board_size**2), (2, rules.max_units)
    if (observation.tiles.shape, observation.positions.shape) != expected_shapes:
        raise VerdaxError(
            f"observation has tiles of shape {observation.tiles.shape} and positions of shape "
            f"{observation.positions.shape}, but one player's observation under these rules has "
            f"{expected_shapes[0]} and {expected_shapes[1]}; index or vmap a batch, and pass the game's rules"
        )

    def order_by_seat(farms: Int[Array, "farm ..."]) -> Int[Array, "... player"]:
        return jnp.moveaxis(jnp.where(observation.player == 0, farms, farms[::-1]), 0, -1)

    def add_empty_opponent(own: Array) -> Array:
        return order_by_seat(jnp.stack([own, jnp.zeros_like(own)]))

    # An `Observation` omits the order in which items entered a bag, so they are ranked in the order of ITEMS.
    is_held = observation.bags > 0
    bags = observation.bags + is_held * ENTRY_HOUR.pack(is_held.cumsum(axis=-1, dtype=jnp.int32) - 1)
    return engine.reset(rules, 0).replace(
        step=observation.step,
        day=observation.day,
        hour=observation.hour,
        tiles=order_by_seat(observation.tiles),
        quadrants=order_by_seat(observation.quadrants),
        money=order_by_seat(observation.money),
        shed=add_empty_opponent(observation.shed),
        seeds=add_empty_opponent(observation.seeds),
        units=order_by_seat(observation.units),
        positions=order_by_seat(observation.positions),
        bags=add_empty_opponent(bags),
        surplus=observation.surplus,
        shops=observation.shops,
    )


@functools.partial(jax.jit, static_argnames="count")
def sample_states(
    rules: Rules,
    observation: Observation,
    key: Key[Array, ""],
    count: int,
    opponent_stock: Float[Array, " product"] | None = None,
) -> State:
    """Return `count` states, on the last axis, in each of which the player would observe `observation`.

    Each has its own seed, future shops and opponent's shed. The shops are pinned, so candidates that are
    compared on these states meet the same towns. The opponent's bags and seeds are empty.

    Args:
        rules: The rules of the observed game.
        observation: One player's unbatched observation.
        key: The source of all sampled values.
        count: The number of states.
        opponent_stock: An estimate of the opponent's items, such as a `StockTracker`'s. Its shed gets these
            counts, rounded at random and scaled down to its capacity. By default, it is assumed to hold
            as much as the player does.
    """
    if count < 1:
        raise VerdaxError(f"count must be at least 1, not {count}")
    visible_state = build_visible_state(rules, observation)
    stock = count_own_products(observation) if opponent_stock is None else jnp.asarray(opponent_stock)
    if stock.shape != (len(PRODUCTS),):
        raise VerdaxError(
            f"opponent_stock has shape {stock.shape}, not ({len(PRODUCTS)},), one for each product"
        )

    def sample_state(state_key: Key[Array, ""]) -> State:
        seed_key, shop_key, shed_key = jax.random.split(state_key, 3)
        future_shops = jax.random.randint(shop_key, (MAX_SHOPS,), 0, len(SHOPS), jnp.int32)
        return visible_state.replace(
            seed=Kaggriculture(rules).reset(seed_key).seed,
            shops=jnp.where(observation.shops == NO_SHOP, future_shops, observation.shops),
            shed=visible_state.shed.at[:, 1 - observation.player].set(_sample_shed(rules, stock, shed_key)),
        )

    return jax.vmap(sample_state, out_axes=-1)(jax.random.split(key, count))


def count_own_products(observation: Observation) -> Int[Array, "*batch product"]:
    """Count the products in the shed and the bags of `observation`."""
    return (observation.shed + observation.bags.sum(axis=-2))[..., : len(PRODUCTS)]


def _sample_shed(rules: Rules, stock: Float[Array, " product"], key: Key[Array, ""]) -> Int[Array, " item"]:
    """Round `stock` without bias. Rounding the cumulative sum keeps the total within the shed's capacity."""
    cumulative = stock.astype(jnp.float32).clip(0).cumsum()
    cumulative *= jnp.minimum(1, rules.shed_capacity / cumulative[-1])
    rounded = (cumulative + jax.random.uniform(key)).astype(jnp.int32).clip(max=rules.shed_capacity)
    return jnp.pad(jnp.diff(rounded, prepend=0), (0, len(ITEMS) - len(PRODUCTS)))
