"""Conversion between one game's state and official observation dicts, on the host."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Int

from verdax.envs.common.errors import VerdaxError
from verdax.envs.kaggriculture import engine
from verdax.envs.kaggriculture.bitfields import (
    AGE,
    BAG_COUNT,
    CARE_BONUS,
    CARED,
    FERTILE_UNTIL,
    KIND,
    MANURE,
    NEGLECTED,
    TENDED,
    YIELD,
)
from verdax.envs.kaggriculture.catalog import (
    ITEMS,
    MAX_SHOPS,
    PLAYER_COUNT,
    PRODUCTS,
    QUADRANTS,
    SHOPS,
    SPECIES,
    Kind,
)
from verdax.envs.kaggriculture.configuration import MONEY_LIMIT, Configuration
from verdax.envs.kaggriculture.engine.rules import Rules, get_price_table, make_rules
from verdax.envs.kaggriculture.observation_parser import parse_private_state, parse_public_state
from verdax.envs.kaggriculture.state import State

OVERAGE_SECONDS = 60  # an agent's initial overage time, which only Kaggle's runner decreases
_ITEM_NAMES = [item.name for item in ITEMS]
_SHOP_NAMES = list(SHOPS)
_NON_DICT_TILES = {int(Kind.EMPTY): None, int(Kind.LOCKED): "LOCKED"}

OfficialTile = dict[str, Any] | str | None


class ObservationDict(dict[str, Any]):
    """A dict whose keys are also attributes, like those that official agents receive."""

    __slots__ = ()

    def __getattr__(self, key: str) -> Any:
        try:
            return self[key]
        except KeyError:
            raise AttributeError(key) from None

    def __setattr__(self, key: str, value: Any) -> None:
        self[key] = value


def to_observation(state: State, player: int, configuration: Configuration) -> ObservationDict:
    """Return the official observation of `player` in the unbatched `state`, a game under `configuration`.

    The result shares no mutable object with that of another call.
    """
    if not isinstance(state.tiles, np.ndarray):
        state = jax.tree.map(np.asarray, state)
    day = int(state.day)
    open_shops = state.shops[: min(day // configuration.town_shop_unlock_interval, MAX_SHOPS)]
    return ObservationDict(
        remainingOverageTime=OVERAGE_SECONDS,
        step=int(state.step),
        player=player,
        farms=[_to_official_farm(state, owner, configuration) for owner in range(PLAYER_COUNT)],
        private=to_official_private(state, player),
        market=to_official_market(state, configuration),
        town=ObservationDict(unlocked_shops=[_SHOP_NAMES[shop] for shop in open_shops.tolist()]),
        day=day,
        hour=int(state.hour),
    )


@contextmanager
def wrap_parse_errors(description: str) -> Iterator[None]:
    """Convert an error in parsing the official dicts that `description` names to a `VerdaxError`."""
    try:
        yield
    except (AttributeError, LookupError, OverflowError, TypeError, ValueError) as error:
        cause = f"{error} is missing or unknown" if isinstance(error, KeyError) else error
        raise VerdaxError(f"Invalid {description}: {cause}") from None


def from_observations(
    observations: Sequence[Mapping[str, Any]],
    seed: int,
    configuration: Configuration,
    rules: Rules | None = None,
) -> State:
    """Reconstruct an unbatched state, or raise `VerdaxError` if no game could have these observations.

    Args:
        observations: The official observations of player 0 and player 1 at one step.
        seed: The game's seed, which decides future weeds and shops.
        configuration: The game's configuration.
        rules: The rules that size the state; by default, `make_rules(configuration)`.
    """
    rules = rules or make_rules(configuration)
    state = jax.tree.map(np.array, engine.reset(rules, seed))
    with wrap_parse_errors("observations"):
        players = [observation["player"] for observation in observations]
        if players != list(range(PLAYER_COUNT)):
            raise ValueError(f"expected those of players 0 and 1, in that order, not of {players}")
        size, turns_per_day = configuration.board_size, configuration.turns_per_day
        parse_public_state(state, observations[0], size, turns_per_day, configuration.get_opening_stock())
        for player, observation in enumerate(observations):
            _check_bag_order(observation["private"], int(state.hour))
            parse_private_state(state, player, observation["private"])
        _check_value_ranges(state, rules)
        _check_round_trip(state, observations, configuration)
    return jax.tree.map(jnp.asarray, state)


def _to_official_farm(state: State, player: int, configuration: Configuration) -> ObservationDict:
    size = configuration.board_size
    convert_tile = _get_tile_converter(int(state.day), configuration.turns_per_day)
    cached_tiles = map(convert_tile, state.tiles[:, player].tolist())
    tiles = [ObservationDict(tile) if type(tile) is dict else tile for tile in cached_tiles]  # copies
    positions = state.positions[: state.units[player], player].tolist()
    holdings = to_official_holdings(int(state.money[player]), int(state.quadrants[player]), positions, size)
    rows = [tiles[start : start + size] for start in range(0, len(tiles), size)]
    return ObservationDict(money=holdings.pop("money"), tiles=rows, **holdings)  # in the official key order


def to_official_holdings(money: int, quadrants: int, positions: list[int], size: int) -> dict[str, Any]:
    """Return an official farm dict without its tiles, for units at `positions` on a board of `size`."""
    farmer, *hands = [[position % size, position // size] for position in positions]
    return {
        "money": float(money),
        "farmer": farmer,
        "hands": hands,
        "unlocked_quadrants": list(QUADRANTS[:quadrants]),
        "hires_today": len(hands),
    }


def to_official_tile(tile: int, day: int, turns_per_day: int) -> OfficialTile:
    """Return the official form of the packed `tile` on `day`. The result is cached, so do not modify it."""
    return _get_tile_converter(day, turns_per_day)(tile)


@functools.lru_cache(maxsize=64)
def _get_tile_converter(day: int, turns_per_day: int) -> Callable[[int], OfficialTile]:
    return functools.cache(lambda tile: _convert_tile(tile, day, turns_per_day))


def _convert_tile(tile: int, day: int, turns_per_day: int) -> OfficialTile:
    if tile in _NON_DICT_TILES:
        return _NON_DICT_TILES[tile]
    kind = Kind(KIND.get(tile))
    if kind not in SPECIES:
        return {"kind": kind.name}
    species = SPECIES[kind]
    first_day = day - AGE.get(tile)
    if species.pen:
        return {
            "kind": Kind(species.pen).name,
            "animal": kind.name,
            "placed_day": first_day,
            "yield_units": YIELD.get(tile),
            "consecutive_unfed": NEGLECTED.get(tile),
            "fed_today": bool(TENDED.get(tile)),
            "cared_today": bool(CARED.get(tile)),
            "fertilizer_available": bool(MANURE.get(tile)),
            "pending_care_bonus": CARE_BONUS.get(tile),
        }
    last_yield_day = first_day + species.last_yield_age
    # A crop with repeated yields shows its lifespan only from the day of its last yield.
    is_lifespan_hidden = species.interval and day < last_yield_day
    fertile_until = FERTILE_UNTIL.get(tile)
    return {
        "kind": "PLANT",
        "crop": kind.name,
        "planted_day": first_day,
        "watered_today": bool(TENDED.get(tile)),
        "consecutive_unwatered": NEGLECTED.get(tile),
        "yield_units": YIELD.get(tile),
        "max_lifespan_step": -1 if is_lifespan_hidden else (last_yield_day + 1) * turns_per_day,
        "fertilized_until_day": first_day + fertile_until if fertile_until else -1,
    }


def to_official_private(state: State, player: int) -> ObservationDict:
    """Return the official "private" dict of `player` in the unbatched `state`."""
    bags = state.bags[: state.units[player], :, player].tolist()
    return ObservationDict(
        shed=ObservationDict(zip(_ITEM_NAMES, state.shed[:, player].tolist(), strict=True)),
        seeds=ObservationDict(zip(_ITEM_NAMES, state.seeds[:, player].tolist(), strict=False)),
        inventories=[ObservationDict(_convert_bag(*bag)) for bag in bags],
    )


@functools.lru_cache(maxsize=2**12)
def _convert_bag(*entries: int) -> dict[str, int]:
    # ENTRY_HOUR is in the high bits, so the packed entries sort by it.
    ordered = sorted(zip(entries, _ITEM_NAMES, strict=True))
    return {name: BAG_COUNT.get(entry) for entry, name in ordered if entry}


def to_official_market(state: State, configuration: Configuration) -> ObservationDict:
    """Return the official "market" dict of the unbatched `state`, a game under `configuration`."""
    curves, price_table, origin = _get_host_market(configuration)
    prices = price_table[np.arange(len(PRODUCTS)), origin + state.surplus].tolist()
    if max(prices) >= MONEY_LIMIT:
        raise VerdaxError(f"Step {state.step}: a price reached the limit of ${MONEY_LIMIT:,}")
    if state.step == 0:
        prices = [curve["base"] for curve in curves.values()]  # the opening prices are not rounded
    stock = [
        curve["I0"] + surplus for curve, surplus in zip(curves.values(), state.surplus.tolist(), strict=True)
    ]
    market = ObservationDict(
        inventory=ObservationDict(zip(curves, stock, strict=True)),
        prices=ObservationDict(zip(curves, prices, strict=True)),
    )
    if configuration.market_params:
        market["params"] = ObservationDict({name: ObservationDict(curve) for name, curve in curves.items()})
    return market


class _HostMarket(NamedTuple):
    curves: dict[str, dict[str, Any]]  # the resolved `marketParams`
    prices: Int[np.ndarray, "product width"]  # as in `PriceTable`, like `origin`
    origin: int


@functools.lru_cache(maxsize=8)
def _get_host_market(configuration: Configuration) -> _HostMarket:
    table = get_price_table(configuration)
    return _HostMarket(configuration.resolve_market_params(), np.asarray(table.prices), int(table.origin))


def _check_bag_order(private: Mapping[str, Any], hour: int) -> None:
    """Raise `ValueError` unless the order of each bag's keys in `private` can stand for their entry hours."""
    has_sorted_keys = list(private["shed"]) == sorted(private["shed"])  # the official order is not sorted
    for bag in private["inventories"]:
        if has_sorted_keys and len(bag) > 1:
            raise ValueError(
                "their keys were sorted, as in Kaggle's files, which loses the order in which bags empty; "
                "use Game.from_recording"
            )
        if len(bag) > hour:  # at most one item enters per hour, so a rank is a valid entry hour
            raise ValueError(f"no bag can hold {len(bag)} kinds of item at hour {hour}")


def _check_value_ranges(state: State, rules: Rules) -> None:
    limits: dict[str, tuple[Array, Any]] = {
        "hour": (state.hour, rules.turns_per_day - 1),
        "step": (state.step, rules.last_step),
        "money": (state.money, MONEY_LIMIT - 1),
        "a count in the shed": (state.shed, rules.shed_capacity),
        "the shed's total": (state.shed.sum(axis=0), rules.shed_capacity),
        "a count of seeds": (state.seeds, MONEY_LIMIT - 1),
        "a position": (state.positions, len(state.tiles) - 1),
    }
    for name, (values, limit) in limits.items():
        for value in (int(values.min()), int(values.max())):
            if not 0 <= value <= int(limit):
                raise ValueError(f"{name} must be from 0 to {int(limit):,}, not {value:,}")
    if not rules.market.is_in_range(state.surplus).all():
        raise ValueError("the market's stock is outside the range of the price table")


def _check_round_trip(
    state: State, observations: Sequence[Mapping[str, Any]], configuration: Configuration
) -> None:
    """Raise `ValueError` if `observations` hold a value that `state` could not represent."""
    for player, observation in enumerate(observations):
        rebuilt = to_observation(state, player, configuration)
        for key in ("private", "farms", "market", "town", "step", "day", "hour"):
            if observation.get(key, rebuilt[key]) != rebuilt[key]:
                raise ValueError(f"no game under this configuration has the {key!r} of player {player}")
