"""A configuration in the form that compiled code reads: static sizes and traced values."""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jaxtyping import Int, UInt

from verdax.envs.common.errors import VerdaxError
from verdax.envs.common.schedule import Schedule, get_default_schedule
from verdax.envs.kaggriculture.configuration import MONEY_LIMIT, Configuration
from verdax.envs.kaggriculture.engine.prices import PriceTable, build_price_table

# Capacities are sized for this income plus the starting money. The best players earn under half of it.
INCOME_ALLOWANCE = 500_000
MAX_UNITS = 4096


class Rules(struct.PyTreeNode):
    """The parameters of a game, from `make_rules`. As a `jit` argument, only its static fields recompile."""

    board_size: int = struct.field(pytree_node=False)
    max_units: int = struct.field(pytree_node=False)  # the farmer and the hands of one farm
    max_orders: int = struct.field(pytree_node=False)  # per player and step
    schedule: Schedule = struct.field(pytree_node=False)

    last_step: Int[Array, ""]
    turns_per_day: Int[Array, ""]
    starting_money: Int[Array, ""]  # dollars
    shed_capacity: Int[Array, ""]  # items
    shop_opening_interval: Int[Array, ""]  # days
    shop_buying_interval: Int[Array, ""]  # steps
    centre_buying_interval: Int[Array, ""]  # steps
    weed_threshold: UInt[Array, " 2"]  # the probability in units of 2**-53: high 27 bits, low 26 bits
    wages: Int[Array, " unit"]  # dollars for the next hand, indexed by the hands already hired today
    market: PriceTable


def make_rules(
    configuration: Configuration | Mapping[str, Any] | None = None,
    *,
    max_units: int | None = None,
    schedule: Schedule | None = None,
) -> Rules:
    """Build the `Rules` for a configuration.

    Args:
        configuration: A `Configuration` or a dict of official keys.
        max_units: The capacity for units on one farm; a game that hires more stops with a fault. The
            default is all that the starting money plus `INCOME_ALLOWANCE` could hire in one day.
        schedule: How loops and branches are compiled. The default depends on the JAX backend.
    """
    if not isinstance(configuration, Configuration):
        configuration = Configuration.parse(configuration)
    if max_units is None:
        max_units = count_affordable_units(configuration, configuration.starting_money + INCOME_ALLOWANCE)
    if not 1 <= max_units <= MAX_UNITS:
        raise VerdaxError(f"max_units must be from 1 to {MAX_UNITS}, not {max_units}")
    weed_threshold = math.ceil(min(configuration.weed_spawn_chance, 1.0) * 2**53)
    return Rules(
        board_size=configuration.board_size,
        max_units=max_units,
        max_orders=configuration.max_market_orders_per_turn,
        schedule=schedule or get_default_schedule(),
        last_step=_to_int32(configuration.transition_count),
        turns_per_day=_to_int32(configuration.turns_per_day),
        starting_money=_to_int32(configuration.starting_money),
        shed_capacity=_to_int32(min(configuration.shed_capacity, MONEY_LIMIT)),
        shop_opening_interval=_to_int32(configuration.town_shop_unlock_interval),
        shop_buying_interval=_to_int32(configuration.town_shop_sell_interval),
        centre_buying_interval=_to_int32(configuration.town_center_sell_interval),
        weed_threshold=jnp.asarray(np.array(divmod(weed_threshold, 2**26), np.uint32)),
        wages=_to_int32(list(itertools.islice(_generate_wages(configuration), max_units))),
        market=get_price_table(configuration),
    )


@functools.lru_cache(maxsize=8)
def get_price_table(configuration: Configuration) -> PriceTable:
    """Return the cached price table for `configuration`."""
    with jax.ensure_compile_time_eval():  # a first call under `jit` must not leave tracers in the cache
        return build_price_table(configuration, configuration.starting_money + INCOME_ALLOWANCE)


def count_affordable_units(configuration: Configuration, budget: int = MONEY_LIMIT) -> int:
    """Count the farmer and the hands that `budget` dollars and one day's order slots can hire."""
    max_hires = min(configuration.turns_per_day * configuration.max_market_orders_per_turn, MAX_UNITS - 1)
    cumulative_wages = itertools.accumulate(itertools.islice(_generate_wages(configuration), max_hires))
    return 1 + sum(total <= budget for total in cumulative_wages)


def _generate_wages(configuration: Configuration) -> Iterator[int]:
    """Yield the wage of each successive hand in a day: a scaled Fibonacci sequence, capped at MONEY_LIMIT."""
    wage = next_wage = min(configuration.farm_hand_cost_mult, MONEY_LIMIT)
    while True:
        yield wage
        wage, next_wage = next_wage, min(wage + next_wage, MONEY_LIMIT)


def _to_int32(value: int | list[int]) -> Int[Array, "..."]:
    return jnp.asarray(np.asarray(value, np.int32))
