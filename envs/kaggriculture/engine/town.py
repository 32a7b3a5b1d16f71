"""The third phase of a step: the town's shops and its centre remove products from the market."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Int

from verdax.envs.kaggriculture.array_ops import lookup_constant, sum_rows
from verdax.envs.kaggriculture.catalog import MAX_SHOPS, NO_SHOP, PRODUCTS, SHOPS, Item
from verdax.envs.kaggriculture.engine.faults import Fault
from verdax.envs.kaggriculture.engine.rules import Rules
from verdax.envs.kaggriculture.state import State

# Items per purchase: [shop, product] for the shops, and [product], as booleans, for the centre.
SHOP_DEMANDS = np.array([[demand.get(item, 0) for item in PRODUCTS] for demand in SHOPS.values()])
CENTRE_DEMAND = np.array([item != Item.FERTILIZER for item in PRODUCTS])


def get_open_shops(rules: Rules, state: State) -> Int[Array, "shop *batch"]:
    """Return `state.shops` with NO_SHOP for the shops that are planned but not yet open."""
    # The divisors are constants, which SIMD integer division needs.
    open_masks = (state.day // (index + 1) >= rules.shop_opening_interval for index in range(MAX_SHOPS))
    return jnp.stack(
        [jnp.where(is_open, shop, NO_SHOP) for is_open, shop in zip(open_masks, state.shops, strict=True)]
    )


def get_shop_demand(shops: Int[Array, "shop *batch"]) -> Int[Array, "product *batch"]:
    """Return the amount of each product that `shops` together buy in one purchase."""
    return jnp.stack([sum_rows(lookup_constant(amounts, shops)) for amounts in SHOP_DEMANDS.T.tolist()])


def apply_town_demand(rules: Rules, state: State, is_playing: Bool[Array, " batch"]) -> State:
    """Return `state` after the town's purchases of this step, in the games where `is_playing`."""
    is_shop_step = is_playing & (state.step % rules.shop_buying_interval == 0)
    is_centre_step = is_playing & (state.step % rules.centre_buying_interval == 0)
    centre_demand = CENTRE_DEMAND[:, None]

    def remove_stock(state: State) -> State:
        surplus = state.surplus - is_shop_step * get_shop_demand(get_open_shops(rules, state))
        surplus -= is_centre_step & centre_demand
        is_out_of_range = ~rules.market.is_in_range(surplus).all(axis=0)
        return state.replace(surplus=surplus, fault=state.fault | is_out_of_range * int(Fault.PRICE_UNKNOWN))

    return rules.schedule.run_if_needed((is_shop_step | is_centre_step).any(), remove_stock, state)
