"""JAX versions of the three agents that come with the official game."""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Int, Key

from verdax.envs.kaggriculture.bitfields import AGE, KIND, TENDED, command
from verdax.envs.kaggriculture.catalog import CROPS, SPECIES, SPECIES_COSTS, Item, Kind, Op, Trade
from verdax.envs.kaggriculture.macro import compact_orders
from verdax.envs.kaggriculture.masks import MOVES, get_existing_units
from verdax.envs.kaggriculture.observation import OWN, Observation
from verdax.envs.kaggriculture.state import Commands

# Of the official random agent, per turn.
_BUY_PROBABILITY = 0.1
_PLANT_PROBABILITY = 0.3


def pass_agent(observation: Observation, key: Key[Array, ""]) -> Commands:
    """Return commands that do nothing."""
    return Commands(units=jnp.zeros(1, jnp.int32), orders=jnp.zeros(1, jnp.int32))


def random_agent(observation: Observation, key: Key[Array, ""]) -> Commands:
    """Sample moves, field work, seed purchases and plantings from `key`, with the official probabilities."""
    op_key, buy_key, plant_key = jax.random.split(key, 3)
    ops = jnp.array([*MOVES, Op.WATER, Op.HARVEST, Op.PASS], jnp.int32)
    units = jax.random.choice(op_key, ops, observation.bags.shape[:1]) * get_existing_units(observation)

    is_affordable = observation.money[OWN] >= SPECIES_COSTS[: len(CROPS)]
    buys, crop_to_buy = _sample_crop(buy_key, _BUY_PROBABILITY, is_affordable)
    plants, crop_to_plant = _sample_crop(plant_key, _PLANT_PROBABILITY, observation.seeds > 0)
    return Commands(
        units=units.at[0].set(jnp.where(plants, command(Op.PLANT, crop_to_plant), units[0])),
        orders=(buys * command(Trade.BUY_SEED, crop_to_buy, 1))[None],
    )


def starter_agent(observation: Observation, key: Key[Array, ""]) -> Commands:
    """Grow and sell one carrot after another, on the tile where the farmer of `observation` stands."""
    carrot = SPECIES[Kind.CARROT]
    seed_count, shed_count = observation.seeds[Item.CARROT], observation.shed[Item.CARROT]
    tile = observation.tiles[OWN, observation.positions[OWN, 0]]
    is_growing = KIND.get(tile) == Kind.CARROT
    farmer_command = jnp.select(
        [
            (tile == Kind.EMPTY) & (seed_count > 0),
            is_growing & (AGE.get(tile) >= carrot.last_yield_age),
            is_growing & (TENDED.get(tile) == 0),
        ],
        [command(Op.PLANT, Item.CARROT), command(Op.HARVEST), command(Op.WATER)],
    )
    sale = (shed_count > 0) * command(Trade.SELL, Item.CARROT, shed_count)
    buys_seed = (seed_count == 0) & (observation.money[OWN] >= carrot.cost)
    purchase = buys_seed * command(Trade.BUY_SEED, Item.CARROT, 1)
    return Commands(units=farmer_command[None], orders=compact_orders(jnp.stack([sale, purchase]), 2))


def _sample_crop(
    key: Key[Array, ""], probability: float, crop_mask: Bool[Array, " crop"]
) -> tuple[Bool[Array, ""], Int[Array, ""]]:
    """Return whether to act, with `probability` if `crop_mask` allows any crop, and a random allowed one."""
    draws = jax.random.uniform(key, (1 + len(CROPS),))
    return crop_mask.any() & (draws[0] < probability), jnp.argmax(jnp.where(crop_mask, draws[1:], -1))


BASELINES = {"pass": pass_agent, "random": random_agent, "starter": starter_agent}
