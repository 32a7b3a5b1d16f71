"""The names of a breakdown's entries, and their means over games."""

from collections.abc import Sequence
from typing import Any, TypeVar

import msgspec
import numpy as np
from jaxtyping import Float

from verdax.envs.kaggriculture.catalog import PRODUCTS, Item, Trade
from verdax.envs.kaggriculture.observation import ORDERS

T = TypeVar("T")
Pair = tuple[T, T]  # the first player's value, then the second's

_ANIMAL_PRODUCTS = {Item.GOOSE: Item.EGG, Item.COW: Item.MILK, Item.SHEEP: Item.WOOL}


def _get_entry_key(trade: Trade, item: Item) -> str:
    if trade >= Trade.HIRE:
        return trade.name
    return item.name if trade == Trade.SELL else f"{trade.name} {item.name}"


def _get_category(trade: Trade, item: Item) -> str:
    return trade.name if trade >= Trade.HIRE else _ANIMAL_PRODUCTS.get(item, item).name


# An entry is one kind of order, as on a ledger's `order` axis. The sales come first.
ENTRY_KEYS = tuple(_get_entry_key(trade, Item(item)) for trade, item in ORDERS)
PRODUCT_KEYS, COST_KEYS = ENTRY_KEYS[: len(PRODUCTS)], ENTRY_KEYS[len(PRODUCTS) :]
ENTRY_SIGNS = np.array([1] * len(PRODUCT_KEYS) + [-1] * len(COST_KEYS))  # of the change in money

# A category is a product with its seeds, animals and purchases; or else hands, or land.
ENTRY_CATEGORIES = {
    key: _get_category(trade, Item(item)) for key, (trade, item) in zip(ENTRY_KEYS, ORDERS, strict=True)
}
CATEGORIES = tuple(dict.fromkeys(ENTRY_CATEGORIES.values()))
# Multiplying dollars by entry with this `[entry, category]` matrix gives net income by category.
NET_INCOME_MATRIX = ENTRY_SIGNS[:, None] * np.equal.outer(list(ENTRY_CATEGORIES.values()), CATEGORIES)


class DailyFigures(msgspec.Struct):
    """Means per game, each as a list by day for either player. The keys are those of `Breakdown`."""

    revenue: dict[str, Pair[list[float]]]
    costs: dict[str, Pair[list[float]]]
    volume: dict[str, Pair[list[float]]]
    mean_price: dict[str, Pair[list[float | None]]]
    money: Pair[list[float]]  # at the end of the day, less any debt

    def get_dollars(self) -> Float[np.ndarray, "side day entry"]:
        """Return `revenue` and `costs` as one array."""
        return np.stack([*self.revenue.values(), *self.costs.values()], axis=-1)

    def compute_category_costs(self, category: str) -> Float[np.ndarray, "side day"]:
        """Sum the `costs` that belong to `category`."""
        return np.sum([costs for key, costs in self.costs.items() if ENTRY_CATEGORIES[key] == category], 0)

    def compute_margins(self) -> Float[np.ndarray, "day category"]:
        """Return the first player's net income minus the second's."""
        first, second = self.get_dollars()
        return (first - second) @ NET_INCOME_MATRIX


def map_entries(values: np.ndarray, keys: Sequence[str] = ENTRY_KEYS) -> dict[str, Pair[Any]]:
    """Convert `values`, of shape `[side, ..., entry]`, to a pair of built-in values for each of `keys`."""
    pairs = dict(zip(ENTRY_KEYS, np.moveaxis(values, -1, 0).tolist(), strict=True))
    return {key: tuple(pairs[key]) for key in keys}


def compute_mean_prices(dollars: np.ndarray, volume: np.ndarray) -> np.ndarray:
    """Return `dollars / volume` as an array of objects, with None where `volume` is 0."""
    return np.divide(dollars, volume, out=np.full(volume.shape, None), where=volume > 0)


def format_key(key: str) -> str:
    """Format an entry's `key`, or a category, for display: "BUY_SEED MELON" becomes "Melon seeds"."""
    trade, _, item = key.rpartition(" ")
    suffix = {Trade.BUY_SEED.name: " seeds", Trade.BUY_PRODUCT.name: " bought"}.get(trade, "")
    return {Trade.HIRE.name: "Hands", Trade.BUY_LAND.name: "Land"}.get(key, item.capitalize() + suffix)
