"""A forecast of the opponent's supply, from its visible tiles and from those that it may still start."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from verdax.agents.kaggriculture.planner.yields import compute_farm_profile, get_planting_profiles
from verdax.agents.kaggriculture.script.yield_tables import KIND_COUNT
from verdax.envs.kaggriculture.catalog import SPECIES_COSTS, Kind
from verdax.envs.kaggriculture.engine.prices import PriceTable
from verdax.envs.kaggriculture.observation import OPPONENT, OWN, Observation

# For each kind: the market share of a strong opponent, and the days from and until which it starts those
# tiles. A market's size is the town's demand plus the surplus that halves the price.
_STRONG_OPPONENT = {
    Kind.WHEAT: (0.35, 0, 12),
    Kind.CARROT: (0.2, 0, 12),
    Kind.TOMATO: (0.1, 8, 14),
    Kind.STRAWBERRY: (0.62, 5, 13),
    Kind.MELON: (0.65, 0, 3),
    Kind.GOOSE: (0.25, 6, 12),
    Kind.COW: (0.55, 0, 5),
    Kind.SHEEP: (0.65, 0, 8),
}
_MARKET_SHARES, _FIRST_START_DAYS, _END_START_DAYS = np.array(list(_STRONG_OPPONENT.values())).T
_MIN_START_DAYS = 3  # over which it fills a market that opens later
_MAX_SURPLUS = 130  # items; some prices never halve
_FULL_YIELD_DAYS = 20  # with this many days left, any tile is worth starting


class OpponentForecast(NamedTuple):
    """The opponent's expected supply, and how much of its investment can still be deterred."""

    supply: Float[np.ndarray, "day product"]
    uncommitted: Float[np.ndarray, "day kind"]  # the fraction of its tiles that it starts after each day

    @classmethod
    def from_observation(
        cls, price_table: PriceTable, observation: Observation, demand: Float[np.ndarray, "day product"]
    ) -> "OpponentForecast":
        """Forecast the opponent in `observation`, assuming that it fills its share of the town's `demand`."""
        day_count, today = len(demand), int(observation.day)
        day = np.arange(day_count)[:, None]
        own = compute_farm_profile(np.asarray(observation.tiles[OWN]), day_count, replanted=True)
        opponent = compute_farm_profile(np.asarray(observation.tiles[OPPONENT]), day_count, replanted=True)
        # An opponent that has invested less is assumed to continue at that ratio, which is 1 at the start.
        own_investment = own.tiles[0] @ SPECIES_COSTS + SPECIES_COSTS.max()
        opponent_investment = opponent.tiles[0] @ SPECIES_COSTS + SPECIES_COSTS.max()
        investment_ratio = min(opponent_investment / own_investment, 1)

        prices = np.asarray(price_table.prices)[:KIND_COUNT, int(price_table.origin) :][:, :_MAX_SURPLUS]
        halving_surplus = (2 * prices > prices[:, :1]).sum(axis=1)
        market_size = halving_surplus + (demand.sum(axis=0) - observation.surplus)[:KIND_COUNT]
        unmet_share = (_MARKET_SHARES * market_size - opponent.flows.sum(axis=0)[:KIND_COUNT].clip(0)).clip(0)

        first_day, end_day = (_FIRST_START_DAYS - today).clip(max=day_count - 1), _END_START_DAYS - today
        is_start_day = (day >= first_day) & (day < end_day.clip(_MIN_START_DAYS))
        planting_flows = get_planting_profiles(day_count, replanted=True).flows
        mean_tile_flows = np.einsum("sk,skdp->kdp", is_start_day / is_start_day.sum(axis=0), planting_flows)
        tile_yield = mean_tile_flows.sum(axis=1).diagonal()
        full_yield = get_planting_profiles(_FULL_YIELD_DAYS, replanted=True).flows[0].sum(axis=1).diagonal()
        # It starts fewer tiles of a kind whose yield the end of the season reduces.
        new_tile_counts = (
            investment_ratio * unmet_share * tile_yield / np.maximum(tile_yield, full_yield) ** 2
        )
        return cls(
            supply=opponent.flows + np.einsum("k,kdp->dp", new_tile_counts, mean_tile_flows),
            uncommitted=investment_ratio * (unmet_share > 0) * (end_day - day).clip(0) / _END_START_DAYS,
        )
