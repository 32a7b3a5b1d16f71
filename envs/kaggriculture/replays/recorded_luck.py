"""The shops and weeds of a game whose seed does not determine them: read from a replay, and serialised."""

import math
from collections.abc import Sequence

import msgspec
import numpy as np

from verdax.envs.kaggriculture.catalog import MAX_SHOPS, PLAYER_COUNT, SHOPS, Kind
from verdax.envs.kaggriculture.configuration import Configuration
from verdax.envs.kaggriculture.luck import Luck, make_unpinned_luck

_MAX_WEED_COUNT = 2**25  # days x tiles x players; a replay with that many would exceed the file size limit


# The parts of a Kaggle replay that show its luck.
class _Tile(msgspec.Struct):
    kind: str


class _Farm(msgspec.Struct):
    tiles: list[list[_Tile | str | None]]


class _Town(msgspec.Struct):
    unlocked_shops: list[str]


class _Observation(msgspec.Struct):
    farms: tuple[_Farm, _Farm]
    town: _Town


class _Seat(msgspec.Struct):
    observation: _Observation


class _Replay(msgspec.Struct):
    steps: list[tuple[msgspec.Raw, msgspec.Raw]]  # each is a `_Seat`, decoded only where needed


class StoredLuck(msgspec.Struct):
    """A `Luck` as a dataset stores it."""

    shops: list[str]  # in order of opening
    weeds: str  # in hexadecimal, a bit for each day, tile and player: whether a weed grows if it is empty

    @classmethod
    def from_luck(cls, luck: Luck) -> "StoredLuck":
        """Serialise the `luck` of one game."""
        shop_names = list(SHOPS)
        shops = [shop_names[shop] for shop in luck.shops if shop >= 0]
        return cls(shops, np.packbits(luck.weeds == 1).tobytes().hex())

    def to_luck(self, configuration: Configuration) -> Luck:
        """Deserialise the luck of a game with `configuration`."""
        luck = _create_weedless_luck(configuration, self.shops)
        bits = np.unpackbits(np.frombuffer(bytes.fromhex(self.weeds), np.uint8))
        luck.weeds[...] = bits[: luck.weeds.size].reshape(luck.weeds.shape)
        return luck


def read_replay_luck(data: bytes, configuration: Configuration) -> Luck:
    """Return the luck of the JSON replay `data`: its last step's shops, and the weeds at each day's start.

    Those include older weeds and dead plants, which is harmless, since luck acts only on empty tiles.
    """
    steps = msgspec.json.decode(data, type=_Replay).steps

    def decode_observation(step: int) -> _Observation:
        first_seat, _ = steps[step]
        return msgspec.json.decode(first_seat, type=_Seat).observation

    luck = _create_weedless_luck(configuration, decode_observation(-1).town.unlocked_shops)
    next_day_starts = range(configuration.turns_per_day, len(steps), configuration.turns_per_day)
    for day, step in enumerate(next_day_starts):
        for player, farm in enumerate(decode_observation(step).farms):
            is_weed = [tile == _Tile(Kind.WEED.name) for row in farm.tiles for tile in row]
            if len(is_weed) != configuration.board_size**2:
                raise ValueError(f"a farm of step {step} does not match boardSize {configuration.board_size}")
            luck.weeds[day, :, player] = is_weed
    return luck


def _create_weedless_luck(configuration: Configuration, shop_names: Sequence[str]) -> Luck:
    """Return luck in which `shop_names` open first and no weed grows."""
    if len(shop_names) > MAX_SHOPS or not set(shop_names) <= set(SHOPS):
        raise ValueError(f"a town has at most {MAX_SHOPS} shops, each one of {', '.join(SHOPS)}")
    if math.prod((configuration.day_count, configuration.board_size**2, PLAYER_COUNT)) > _MAX_WEED_COUNT:
        raise ValueError(
            f"its {configuration.day_count:,} days with boardSize {configuration.board_size} "
            "are too large for pinned luck"
        )
    luck = make_unpinned_luck(configuration)
    luck.shops[: len(shop_names)] = [list(SHOPS).index(name) for name in shop_names]
    luck.weeds[...] = 0
    return luck
