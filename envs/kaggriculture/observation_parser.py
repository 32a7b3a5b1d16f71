"""Writing an official observation into the arrays of a state. Exported agents include this module.

`state` has the fields of a new, unbatched `State` as NumPy arrays, which the functions modify in place.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from verdax.envs.kaggriculture.bitfields import (
    AGE,
    CARE_BONUS,
    CARED,
    ENTRY_HOUR,
    FERTILE_UNTIL,
    KIND,
    MANURE,
    NEGLECTED,
    TENDED,
    YIELD,
    BitField,
)
from verdax.envs.kaggriculture.catalog import CROPS, ITEMS, PRODUCTS, SHOPS, Item, Kind


def parse_public_state(
    state: Any, observation: Mapping[str, Any], size: int, turns_per_day: int, opening_stock: Sequence[float]
) -> None:
    """Write the clock, market, town and farms of `observation` into `state`.

    The board's `size`, `turns_per_day` and each product's `opening_stock` come from the configuration.
    """
    state.day[...], state.hour[...] = observation["day"], observation["hour"]
    state.step[...] = observation["day"] * turns_per_day + observation["hour"]
    for product, stock in zip(PRODUCTS, opening_stock, strict=True):
        state.surplus[product] = observation["market"]["inventory"][product.name] - stock
    shops = [list(SHOPS).index(name) for name in observation["town"]["unlocked_shops"]]
    state.shops[: len(shops)] = shops
    for player, farm in enumerate(observation["farms"]):
        _parse_farm(state, player, farm, size)


def parse_private_state(state: Any, player: int, private: Mapping[str, Any]) -> None:
    """Write the shed, seeds and bags in `private`, the official dict of `player`, into `state`.

    Observations omit ENTRY_HOUR, so an item's rank among its bag's keys is stored instead.
    """
    state.shed[:, player] = [private["shed"][item.name] for item in ITEMS]
    state.seeds[:, player] = [private["seeds"][crop.name] for crop in CROPS]
    for unit, bag in enumerate(private["inventories"]):
        for rank, (name, count) in enumerate(bag.items()):
            state.bags[unit, Item[name], player] = ENTRY_HOUR.pack(rank) + count


def _parse_farm(state: Any, player: int, farm: Mapping[str, Any], size: int) -> None:
    positions = [y * size + x for x, y in (farm["farmer"], *farm["hands"])]
    if len(positions) > len(state.positions):
        raise ValueError(
            f"player {player} has {len(positions)} units; raise max_units from {len(state.positions)}"
        )
    tiles = [_parse_tile(tile, int(state.day)) for row in farm["tiles"] for tile in row]
    if len(tiles) != len(state.tiles):
        raise ValueError(f"the farm of player {player} has {len(tiles)} tiles, but boardSize is {size}")
    state.tiles[:, player] = tiles
    state.units[player] = len(positions)
    state.positions[: len(positions), player] = positions
    state.money[player] = farm["money"]
    state.quadrants[player] = len(farm["unlocked_quadrants"])


def _parse_tile(tile: Any, day: int) -> int:
    """Pack the official `tile`, as observed on `day`."""
    fields: dict[BitField, int]
    if tile is None or tile == "LOCKED":
        return Kind[tile or "EMPTY"]
    if "animal" in tile:
        fields = {
            KIND: Kind[tile["animal"]],
            AGE: day - tile["placed_day"],
            TENDED: tile["fed_today"],
            NEGLECTED: tile["consecutive_unfed"],
            CARED: tile["cared_today"],
            MANURE: tile["fertilizer_available"],
            CARE_BONUS: tile["pending_care_bonus"],
        }
    elif "crop" in tile:
        fields = {
            KIND: Kind[tile["crop"]],
            AGE: day - tile["planted_day"],
            TENDED: tile["watered_today"],
            NEGLECTED: tile["consecutive_unwatered"],
            FERTILE_UNTIL: max(tile["fertilized_until_day"] - tile["planted_day"], 0),
        }
    else:
        return Kind[tile["kind"]]
    return YIELD.pack(tile["yield_units"]) + sum(field.pack(value) for field, value in fields.items())
