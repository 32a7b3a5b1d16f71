"""The network's inputs beyond the tokens of the official observation."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from verdax.agents.kaggriculture.network.opponent_stock import StockEstimate
from verdax.envs.kaggriculture.catalog import ITEMS, SPECIES
from verdax.envs.kaggriculture.engine import tiles
from verdax.envs.kaggriculture.observation import Observation
from verdax.envs.kaggriculture.tokens import encode_count, stack_features

PLAYER_CAPACITY = 63  # recorded players with an embedding; any further ones share the last
CONDITION_SIZE = PLAYER_CAPACITY + 1
PLAYED_RANK, WIN = 0, 1  # the player rank and the outcome on which a playing network is conditioned


class ConditionedObservation(Observation):
    """An observation from a recorded game, with its player and that player's outcome."""

    player_rank: Int[Array, ""]  # from `rank_players`
    outcome: Int[Array, ""]  # WIN, 0 for a draw or -1 for a loss


class PrivilegedObservation(Observation):
    """An observation with the hidden state, which only the critic reads."""

    holdings: Float[Array, "farm holding"]  # thousands of dollars; see `valuation.value_holdings`
    stocks: Int[Array, "farm stock"]  # item counts: in the shed, in bags, then seeds
    opponent_index: Int[Array, ""]  # in the league; 0 for self-play


def encode_condition(observation: Observation) -> Float[Array, " feature"]:
    """Return the one-hot player rank and the outcome of `observation`; by default `PLAYED_RANK` and `WIN`."""
    rank, outcome = jnp.int32(PLAYED_RANK), jnp.int32(WIN)
    if isinstance(observation, ConditionedObservation):
        rank, outcome = observation.player_rank, observation.outcome
    player_one_hot = jax.nn.one_hot(jnp.minimum(rank, PLAYER_CAPACITY - 1), PLAYER_CAPACITY)
    return jnp.append(4 * player_one_hot, outcome)


def encode_supply(observation: Observation, opponent_stock: StockEstimate) -> Float[Array, "item feature"]:
    """Return each item's supply features: `opponent_stock`, and the growth stages in `observation`."""
    tile_counts = _count_tiles_by_stage(observation.tiles)
    stock_features = stack_features(
        *encode_count(opponent_stock.total),
        encode_count(opponent_stock.harvested_today)[2],
        encode_count(opponent_stock.recent_sales)[2],
    )
    parts = stock_features, jnp.sqrt(tile_counts) / 3
    return jnp.concatenate([jnp.pad(part, ((0, len(ITEMS) - len(part)), (0, 0))) for part in parts], axis=1)


def _count_tiles_by_stage(farm_tiles: Int[Array, "farm tile"]) -> Int[Array, "species feature"]:
    """Count each species' tiles on each farm that meet each of eight conditions."""
    age = tiles.AGE.get(farm_tiles)
    days_to_yield = tiles.get_species_value("first_yield_age", farm_tiles) - age
    is_near_end = age + 2 > tiles.get_species_value("last_yield_age", farm_tiles)
    conditions = [
        tiles.TENDED.get(farm_tiles) == 0,
        tiles.will_perish(farm_tiles),
        (days_to_yield <= 0) & (tiles.YIELD.get(farm_tiles) > 0),
        tiles.is_yield_due(farm_tiles + tiles.AGE.pack(1)),
        days_to_yield > 0,
        days_to_yield > 2,
        days_to_yield > 5,
        jnp.where(tiles.is_plant(farm_tiles), is_near_end, tiles.MANURE.get(farm_tiles)),
    ]
    # Each condition is counted in one byte of an int32, which takes a quarter of the additions.
    shifts = range(0, 32, 8)
    packed_conditions = [
        sum(condition * (1 << shift) for condition, shift in zip(group, shifts, strict=True))
        for group in (conditions[:4], conditions[4:])
    ]
    is_species = tiles.KIND.get(farm_tiles) == jnp.arange(len(SPECIES))[:, None, None]
    packed_counts = jnp.stack(
        [jnp.where(is_species, packed, 0).sum(axis=-1) for packed in packed_conditions], axis=1
    )
    return ((packed_counts[:, :, None] >> np.array(shifts)[:, None]) & 0xFF).reshape(len(SPECIES), -1)
