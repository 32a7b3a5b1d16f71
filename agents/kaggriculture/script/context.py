"""The inputs that all stages of the script share, with the batch on the last axis."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Int

from verdax.agents.kaggriculture.script.arithmetic import to_column
from verdax.agents.kaggriculture.script.layout import get_layout
from verdax.agents.kaggriculture.script.parameters import BuildPlan, Heuristics
from verdax.envs.kaggriculture.array_ops import sum_rows
from verdax.envs.kaggriculture.catalog import PRODUCTS
from verdax.envs.kaggriculture.engine.rules import Rules
from verdax.envs.kaggriculture.observation import OWN, Observation

MAX_UNITS = 16  # that the script commands; a 16th hand would cost $987 per day

PerGame = Int[Array, " batch"]
PerProduct = Int[Array, "product batch"]
PerKind = Int[Array, "kind batch"]
PerTile = Int[Array, "tile batch"]
PerUnit = Int[Array, "unit batch"]
UnitMask = Bool[Array, "unit batch"]


class BatchLastObservation(NamedTuple):
    """The fields of `Observation` for a flat batch of games, with the batch on the last axis."""

    player: PerGame
    day: PerGame
    hour: PerGame
    steps_left: PerGame
    turns_per_day: PerGame
    tiles: Int[Array, "farm tile batch"]
    quadrants: Int[Array, "farm batch"]
    money: Int[Array, "farm batch"]
    units: Int[Array, "farm batch"]
    positions: Int[Array, "farm unit batch"]
    bags: Int[Array, "unit item batch"]
    shed: Int[Array, "item batch"]
    room: PerGame  # the shed's free capacity
    seeds: Int[Array, "crop batch"]
    surplus: PerProduct
    quotes: Int[Array, "order batch"]
    shops: Int[Array, "shop batch"]

    @classmethod
    def from_observation(
        cls, observation: Observation, move_batch_last: Callable[[Array], Array]
    ) -> "BatchLastObservation":
        """Convert the batch-first `observation` by applying `move_batch_last` to each field."""
        return cls._make(move_batch_last(getattr(observation, name)) for name in cls._fields)

    @property
    def step(self) -> PerGame:
        """The number of turns played so far."""
        return self.day * self.turns_per_day + self.hour

    @property
    def turns_left(self) -> PerGame:
        """The turns left today, including this one."""
        return jnp.minimum(self.turns_per_day - self.hour, self.steps_left)

    @property
    def prices(self) -> PerProduct:
        """The sale price of the next item of each product, in dollars."""
        return self.quotes[: len(PRODUCTS)]


class Context(NamedTuple):
    """One turn's rules, parameters and observation, and the quantities derived from them."""

    rules: Rules
    plan: BuildPlan  # today's row
    heuristics: Heuristics
    observation: BatchLastObservation  # truncated to MAX_UNITS
    days_left: PerGame  # after today
    turns_left: PerGame  # today, including this one
    is_low_on_cash: Bool[Array, " batch"]  # cash still limits the farm's growth
    carried: Int[Array, "item batch"]  # summed over all bags
    shed_distances: PerUnit  # steps to the nearest shed door

    @classmethod
    def create(
        cls, rules: Rules, plan: BuildPlan, heuristics: Heuristics, observation: BatchLastObservation
    ) -> "Context":
        """Compute the derived fields from `rules`, `heuristics` and `observation`."""

        def derive_fields() -> tuple[PerGame, PerGame, Array, Array, PerUnit]:
            days_left = (observation.steps_left + observation.hour - 1) // rules.turns_per_day
            turns_left = observation.turns_left
            is_early = observation.day < heuristics.low_cash_end_day
            is_low_on_cash = is_early & (observation.money[OWN] < heuristics.low_cash_threshold)
            carried = sum_rows(observation.bags)
            tile_distances = jnp.asarray(get_layout(rules.board_size).shed_distance[:, 0])
            return days_left, turns_left, is_low_on_cash, carried, tile_distances[observation.positions[OWN]]

        return cls(rules, plan, heuristics, observation, *rules.schedule.materialize_result(derive_fields))

    @property
    def prices(self) -> PerProduct:
        """The sale price of the next item of each product, in dollars."""
        return self.observation.prices

    @property
    def own_tiles(self) -> PerTile:
        """The packed tiles of the script's farm."""
        return self.observation.tiles[OWN]

    @property
    def can_use_purchase(self) -> Bool[Array, " batch"]:
        """Whether an item that is bought now could still reach a tile today."""
        return self.turns_left > 3

    @property
    def unit_mask(self) -> UnitMask:
        """Whether each unit exists."""
        return to_column(np.arange(len(self.shed_distances))) < self.observation.units[OWN]

    @property
    def bag_counts(self) -> Int[Array, "item unit batch"]:
        """The bags, indexed by item first."""
        return self.observation.bags.swapaxes(0, 1)

    @property
    def product_stock(self) -> PerProduct:
        """The products in the shed and in all bags."""
        return (self.observation.shed + self.carried)[: len(PRODUCTS)]
