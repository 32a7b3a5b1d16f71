"""The game's enumerations and constants. Exported agents include this module."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

ENGINE_VERSION = "1.32.7"
PLAYER_COUNT = 2


class Item(IntEnum):
    """The contents of a shed or a bag: crops, then other products, then animals."""

    WHEAT = 0
    CARROT = 1
    TOMATO = 2
    STRAWBERRY = 3
    MELON = 4
    EGG = 5
    MILK = 6
    WOOL = 7
    FERTILIZER = 8
    GOOSE = 9
    COW = 10
    SHEEP = 11


ITEMS = tuple(Item)
CROPS = ITEMS[: Item.EGG]
PRODUCTS = ITEMS[: Item.GOOSE]
ANIMALS = ITEMS[Item.GOOSE :]
NO_ITEM = 15


class Kind(IntEnum):
    """The content of a tile. A crop or an animal has the value of the `Item` that it yields."""

    WHEAT = 0
    CARROT = 1
    TOMATO = 2
    STRAWBERRY = 3
    MELON = 4
    GOOSE = 5
    COW = 6
    SHEEP = 7
    EMPTY = 8
    LOCKED = 9
    WEED = 10
    COOP = 11
    PASTURE = 12


class Op(IntEnum):
    """The operation of a command for a unit (the farmer or a hand)."""

    PASS = 0
    NORTH = 1
    SOUTH = 2
    EAST = 3
    WEST = 4
    WATER = 5
    HARVEST = 6
    FERTILIZE = 7
    DIG = 8
    BUILD_COOP = 9
    BUILD_PASTURE = 10
    FEED = 11
    COLLECT_FERTILIZER = 12
    CARE = 13
    DROP = 14
    PLANT = 15
    PICKUP = 16
    PLACE = 17


class Trade(IntEnum):
    """The operation of a market order."""

    NONE = 0
    SELL = 1
    BUY_PRODUCT = 2
    BUY_SEED = 3
    BUY_ANIMAL = 4
    HIRE = 5
    BUY_LAND = 6


TRADED_ITEMS = {
    Trade.SELL: PRODUCTS,
    Trade.BUY_PRODUCT: (Item.WHEAT, Item.FERTILIZER),
    Trade.BUY_SEED: CROPS,
    Trade.BUY_ANIMAL: ANIMALS,
}
MAX_ORDER_AMOUNT = 99_999


class Species(NamedTuple):
    """The constants of a crop or an animal. Ages are in days."""

    cost: int  # dollars for a seed or an animal
    first_yield_age: int
    max_yield: int  # the maximum unharvested yield on a tile
    interval: int = 0  # days between yields; 0 for a crop that is harvested once
    last_yield_age: int = 0  # crops only; they rot from the next day on
    pen: int = 0  # animals only: the Kind of tile on which they are placed


SPECIES = {
    Kind.WHEAT: Species(cost=10, first_yield_age=2, max_yield=6, last_yield_age=4),
    Kind.CARROT: Species(cost=20, first_yield_age=2, max_yield=4, last_yield_age=3),
    Kind.TOMATO: Species(cost=50, first_yield_age=8, max_yield=4, interval=1, last_yield_age=11),
    Kind.STRAWBERRY: Species(cost=100, first_yield_age=10, max_yield=4, interval=2, last_yield_age=16),
    Kind.MELON: Species(cost=80, first_yield_age=10, max_yield=6, last_yield_age=12),
    Kind.GOOSE: Species(cost=300, first_yield_age=4, max_yield=4, interval=1, pen=Kind.COOP),
    Kind.COW: Species(cost=400, first_yield_age=8, max_yield=6, interval=2, pen=Kind.PASTURE),
    Kind.SHEEP: Species(cost=500, first_yield_age=6, max_yield=6, interval=3, pen=Kind.PASTURE),
}
SPECIES_COSTS = np.array([species.cost for species in SPECIES.values()], np.int32)
FERTILIZER_DAYS = 3  # the duration of one application, including its first day

QUADRANTS = ("NW", "NE", "SW", "SE")  # in the order of purchase
LAND_COSTS = (0, 1000, 2000, 4000)  # dollars for each of QUADRANTS

# The items that each shop removes from the market per purchase. Shop indices and draws use this order.
SHOPS = {
    "BAKERY": {Item.WHEAT: 1, Item.EGG: 1},
    "BRUNCH_SPOT": {Item.WHEAT: 1, Item.STRAWBERRY: 1, Item.EGG: 1},
    "FARMERS_MARKET": {Item.WHEAT: 1, Item.CARROT: 1, Item.TOMATO: 1, Item.STRAWBERRY: 1},
    "ICE_CREAM_SHOP": {Item.WHEAT: 1, Item.STRAWBERRY: 1, Item.MILK: 1},
    "PET_CAFE": {Item.CARROT: 2},
    "PIZZA_SHOP": {Item.WHEAT: 1, Item.TOMATO: 1, Item.MILK: 1},
    "SMOOTHIE_SHOP": {Item.STRAWBERRY: 1, Item.MILK: 1},
    "YARN_STORE": {Item.WOOL: 2},
}
MAX_SHOPS = 8
NO_SHOP = -1
