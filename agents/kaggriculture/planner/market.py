"""A model of future prices, from the town's demand and the opponent's supply."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from verdax.agents.kaggriculture.planner.opponent import OpponentForecast
from verdax.envs.kaggriculture.catalog import MAX_SHOPS, PRODUCTS
from verdax.envs.kaggriculture.engine.rules import Rules
from verdax.envs.kaggriculture.engine.town import CENTRE_DEMAND, SHOP_DEMANDS
from verdax.envs.kaggriculture.observation import Observation

PerPeriod = Float[np.ndarray, "period product"]
Columns = Float[np.ndarray, "*lead period product"]  # fractional column indices of the price table

_SCENARIO_DEVIATIONS = np.sqrt(1.5) * np.array(
    [-1, 0, 1]
)  # low, mean and high demand, in standard deviations


class MarketModel(NamedTuple):
    """The market in each period, which is a day until `merge_periods`. The farm sells one lot mid-period."""

    price_sums: Float[np.ndarray, "product width"]  # prefix sums of the engine's price table
    start_columns: Int[np.ndarray, " product"]  # of today's surplus
    floor_columns: Int[np.ndarray, " product"]  # beyond which sales add no surplus
    demand: Float[np.ndarray, "scenario period product"]
    opponent: OpponentForecast

    @classmethod
    def from_observation(
        cls, rules: Rules, observation: Observation, day_fractions: Float[np.ndarray, " day"]
    ) -> "MarketModel":
        """Model the market of `observation`, over days of which `day_fractions` are still to be played."""
        table, demand = rules.market, _forecast_demand(rules, observation, day_fractions)
        return cls(
            price_sums=np.pad(np.asarray(table.prices).cumsum(axis=1, dtype=float), ((0, 0), (1, 0))),
            start_columns=np.asarray(table.origin + observation.surplus),
            floor_columns=np.asarray(table.origin + table.floor_surplus),
            demand=demand,
            opponent=OpponentForecast.from_observation(table, observation, demand.mean(axis=0)),
        )

    def merge_periods(self, first_days: Int[np.ndarray, " period"]) -> "MarketModel":
        """Return the model with longer periods, which begin on `first_days`."""
        demand = np.add.reduceat(self.demand, first_days, -2)
        supply = np.add.reduceat(self.opponent.supply, first_days, -2)
        return self._replace(demand=demand, opponent=self.opponent._replace(supply=supply))

    def compute_prices(self, sales: PerPeriod) -> PerPeriod:
        """Compute the mean price in dollars of each lot of `sales`. A negative lot is a purchase."""
        first_columns = self._compute_base_columns(sales) + sales.cumsum(axis=0) - sales
        lot_sizes = np.where(np.abs(sales) < 0.01, 1, sales)
        revenue = self._sum_prices(first_columns + lot_sizes) - self._sum_prices(first_columns)
        return revenue.mean(axis=0) / lot_sizes

    def compute_slopes(
        self, sales: PerPeriod, knots: Int[np.ndarray, " knot"]
    ) -> Float[np.ndarray, "period product segment"]:
        """Compute the gain in margin per further item sold by each period's end, between adjacent `knots`.

        `knots` are item counts relative to `sales`. A sale raises the surplus permanently. So with S for the
        prefix sum of prices and c for the items sold so far, a period at column b earns
        S(b + c) - S(b + c_before). Regrouped by c, the season's revenue is one curve per period, and a
        linear program can treat the curves separately. The opponent sells half of its supply before each
        lot and half after it.
        """

        def compute_margin(columns: Columns, opponent_supply: PerPeriod, sign: int) -> Columns:
            price_sum = self._sum_prices(columns)
            return sign * price_sum - opponent_supply / 2 * (self._sum_prices(columns + 1) - price_sum)

        sold = sales.cumsum(axis=0) + knots[:, None, None, None]
        base_columns = self._compute_base_columns(sales)
        curves = compute_margin(
            base_columns + sold, self.opponent.supply, 1
        )  # [knot, scenario, period, product]
        curves[:, :, :-1] += compute_margin(
            base_columns[:, 1:] + sold[:, :, :-1], self.opponent.supply[1:], -1
        )
        slopes = np.diff(np.moveaxis(curves.mean(axis=1), 0, -1)) / np.diff(knots)
        return _enforce_concavity(*np.split(slopes, [np.searchsorted(knots, 0)], axis=-1))

    def _compute_base_columns(self, sales: PerPeriod) -> Columns:
        """Compute where each lot would start without the farm's earlier lots, less what the floor absorbs."""
        net_supply = self.opponent.supply - self.demand
        end_columns = self.start_columns + net_supply.cumsum(axis=1)
        beyond_floor = (end_columns + sales.cumsum(axis=0) - self.floor_columns).clip(0)
        absorbed = np.maximum.accumulate(beyond_floor, axis=1)
        return end_columns - net_supply / 2 - np.pad(absorbed[:, :-1], ((0, 0), (1, 0), (0, 0)))

    def _sum_prices(self, columns: Columns) -> Columns:
        """Interpolate `price_sums` linearly at `columns`."""
        indices = columns.astype(int).clip(0, self.price_sums.shape[1] - 2)
        products = np.arange(len(PRODUCTS))
        low, high = self.price_sums[products, indices], self.price_sums[products, indices + 1]
        return low + (columns - indices) * (high - low)


def _enforce_concavity(
    left: Float[np.ndarray, "*lead left"], right: Float[np.ndarray, "*lead right"]
) -> Float[np.ndarray, "*lead segment"]:
    """Make the slopes `left` and `right` of the knot at 0 non-increasing, as a linear program requires."""
    if right.size:
        middle = (left[..., -1:] + right[..., :1]) / 2
        left, right = np.maximum(left, middle), np.minimum(right, middle)
    left = np.maximum.accumulate(left[..., ::-1], axis=-1)[..., ::-1]
    return np.concatenate([left, np.minimum.accumulate(right, axis=-1)], axis=-1)


def _forecast_demand(
    rules: Rules, observation: Observation, day_fractions: Float[np.ndarray, " day"]
) -> Float[np.ndarray, "scenario day product"]:
    """Forecast the town's demand in scenarios that differ in the shops not yet open."""
    turns = day_fractions[:, None] * int(rules.turns_per_day)
    purchase_counts, shops = turns / int(rules.shop_buying_interval), np.asarray(observation.shops)
    centre_demand = turns / int(rules.centre_buying_interval) * CENTRE_DEMAND
    days = int(observation.day) + np.arange(len(day_fractions))
    shop_counts = (days[:, None] // int(rules.shop_opening_interval)).clip(max=MAX_SHOPS)
    unknown_counts = shop_counts - (shops >= 0).sum()
    mean = SHOP_DEMANDS[shops[shops >= 0]].sum(axis=0) + unknown_counts * SHOP_DEMANDS.mean(axis=0)
    std = np.sqrt(unknown_counts) * SHOP_DEMANDS.std(axis=0)
    return centre_demand + purchase_counts * (mean + _SCENARIO_DEVIATIONS[:, None, None] * std).clip(0)
