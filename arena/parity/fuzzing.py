"""Seeded random play that exercises the edge cases of the rules. It uses only the official engine."""

import random
from collections.abc import Iterator
from typing import Any

from verdax.arena.parity.reference import OfficialGame
from verdax.envs.kaggriculture import Item, Op, Trade
from verdax.envs.kaggriculture.catalog import ANIMALS, CROPS, PLAYER_COUNT, PRODUCTS, TRADED_ITEMS
from verdax.envs.kaggriculture.masks import MOVES
from verdax.envs.kaggriculture.replays.tapes import Tape

_STEEP_CURVE = {"base": 12, "T": 6, "above_func": "linear", "above_target": 1.0}
_FLOOR_CURVE = {"base": 1, "below_func": "linear", "below_target": 1.0}  # at $1 until half of T is bought
FUZZING_CONFIGURATIONS: dict[str, dict[str, Any]] = {
    "default": {},
    "rich": {"startingMoney": 200_000},
    "small shed": {"startingMoney": 50_000, "shedCapacity": 12, "weedSpawnChance": 0.1},
    "near the floor": {
        "startingMoney": 20_000,
        "marketParams": {
            "WHEAT": _FLOOR_CURVE,
            "FERTILIZER": _FLOOR_CURVE | {"T": 5},
            "CARROT": _STEEP_CURVE,
            "EGG": _STEEP_CURVE,
        },
    },
    "short odd days": {
        "startingMoney": 100_000,
        "turnsPerDay": 5,
        "farmHandCostMult": 3,
        "townShopUnlockInterval": 7,
        "townShopSellInterval": 5,
        "townCenterSellInterval": 2,
    },
    "odd curves": {
        "startingMoney": 50_000,
        "marketParams": {
            "WHEAT": {
                "base": 7.5,
                "I0": 3,
                "T": 20,
                "below_target": -0.9,
                "above_target": -2,
                "above_func": "hinge",
            },
            "FERTILIZER": {"I0": -40, "below_func": "log10", "above_func": "unheard of", "above_target": 9.0},
            "CARROT": {"base": 0.4, "below_func": "sq", "note": "kept as given"},
            "MILK": "no dict",
            "GOLD": {"base": 1},
        },
    },
    "tiny board": {
        "boardSize": 5,
        "episodeSteps": 400,
        "turnsPerDay": 9,
        "startingMoney": 60_000,
        "maxMarketOrdersPerTurn": 4,
        "farmHandCostMult": 0,
        "weedSpawnChance": 1.5,
        "townShopUnlockInterval": 1,
    },
    "wide board": {
        "boardSize": 16,
        "episodeSteps": 100,
        "turnsPerDay": 1,
        "startingMoney": 30_000,
        "weedSpawnChance": 0.02,
    },
}
_GAMES_PER_CONFIGURATION = 8
_MOVE_OFFSETS = (0, -1), (0, 1), (1, 0), (-1, 0)  # (x, y), in the order of MOVES

# The official engine accepts or ignores these values where they are used below; none makes it raise.
_INVALID_NAMES = ("GOLD", "wheat", "", None, 3, True)
_UNUSUAL_AMOUNTS = (0, -2, "3", " 2 ", 2.9, True, 10**12)
_INVALID_AMOUNTS: tuple[Any, ...] = (None, "many", "2.5", [], {})
_MALFORMED_VALUES: tuple[Any, ...] = (None, 7, "NORTH", [], {}, {"op": "WATER"}, ["DANCE"], [None], [3, 4])


def generate_named_tapes(count: int, seed: int = 0) -> Iterator[tuple[str, Tape]]:
    """Yield `count` generated tapes with their names, starting at game index `seed`.

    They cycle through `FUZZING_CONFIGURATIONS`, with eight consecutive games under each.
    """
    names = list(FUZZING_CONFIGURATIONS)
    for game_index in range(seed, seed + count):
        name = names[game_index // _GAMES_PER_CONFIGURATION % len(names)]
        yield f"generated game {game_index} ({name})", generate_tape(game_index, FUZZING_CONFIGURATIONS[name])


def generate_tape(game_index: int, configuration: dict[str, Any]) -> Tape:
    """Play one game under `configuration`. `game_index` determines its seed and all of its actions."""
    rng = random.Random(game_index)
    seed = rng.getrandbits(rng.choice((8, 31, 31, 63))) * rng.choice((1, 1, 1, -1))
    game = OfficialGame(seed, configuration)
    players = [_FuzzingPlayer(rng) for _ in range(PLAYER_COUNT)]
    actions = []
    while not game.done:
        first, second = (player.choose_action(game.observation(seat)) for seat, player in enumerate(players))
        if rng.random() < 0.25:
            _insert_competing_orders(rng, first["market"], second["market"])
        actions.append((_corrupt_action(rng, first), _corrupt_action(rng, second)))
        game.step(actions[-1])
    return Tape(seed=seed, configuration=configuration, actions=actions)


class _FuzzingPlayer:
    """A random policy with random parameters, competent enough for crops to ripen and animals to survive."""

    def __init__(self, rng: random.Random) -> None:
        self._rng = rng
        self._noise_rate = rng.choice((0.01, 0.05, 0.3))  # the probability of an arbitrary command
        self._harvest_rate = rng.choice((0.02, 0.3, 0.9))  # scales the probabilities to harvest and to sell
        self._target_hand_count = rng.choice((3, 6, 11))

    def choose_action(self, observation: dict[str, Any]) -> dict[str, Any]:
        rng = self._rng
        farm, private = observation["farms"][observation["player"]], observation["private"]
        positions = [farm["farmer"], *farm["hands"]]
        commands = [
            self._choose_unit_command(farm, private, position, bag)
            for position, bag in zip(positions, private["inventories"], strict=True)
        ]
        if rng.random() < self._noise_rate:  # commands for hands that do not exist
            commands += [rng.choice([*commands, ["PASS"]]) for _ in range(rng.choice((1, 3, 70)))]
        return {"farmer": commands[0], "hands": commands[1:], "market": self._choose_orders(farm, private)}

    def _choose_unit_command(
        self, farm: dict[str, Any], private: dict[str, Any], position: list[int], bag: dict[str, int]
    ) -> list[Any]:
        rng, tiles = self._rng, farm["tiles"]
        (x, y), half_size = position, len(tiles) // 2
        if rng.random() < self._noise_rate:
            name = rng.choice([*Item.__members__, *bag, *bag, rng.choice(_INVALID_NAMES)])
            op = rng.choice([*Op.__members__, "PICKUP", "PLACE", "PLANT"])
            command = [op, name, rng.choice((1, 2, 50, *_UNUSUAL_AMOUNTS))]
            return command[: rng.choice((1, 2, 3, 3))]
        is_at_shed = x in (half_size - 1, half_size) and y in (half_size - 1, half_size)
        if is_at_shed and (shed_command := self._choose_shed_command(private["shed"], bag)):
            return shed_command
        if tile_commands := self._list_tile_commands(tiles[y][x], bag, private["seeds"]):
            return rng.choice(tile_commands)
        useful_moves = [
            move.name
            for move, (dx, dy) in zip(MOVES, _MOVE_OFFSETS, strict=True)
            if 0 <= x + dx < 2 * half_size
            and 0 <= y + dy < 2 * half_size
            and _needs_care(tiles[y + dy][x + dx])
        ]
        return [rng.choice(useful_moves or [move.name for move in MOVES])]

    def _choose_shed_command(self, shed: dict[str, int], bag: dict[str, int]) -> list[Any] | None:
        rng = self._rng
        available_items = [name for name, count in shed.items() if count and name not in bag]
        if "WHEAT" in available_items and rng.random() < 0.7:
            return ["PICKUP", "WHEAT", 3]
        if available_items and rng.random() < 0.4:
            return ["PICKUP", rng.choice(available_items), rng.choice((1, 1, 4))]
        if bag and rng.random() < 0.1:
            return rng.choice((["DROP"], ["PLACE", rng.choice(list(bag)), rng.choice((1, 2, 99))]))
        return None

    def _list_tile_commands(self, tile: Any, bag: dict[str, int], seeds: dict[str, int]) -> list[list[Any]]:
        """Return a random subset of the commands that would have an effect on `tile`."""
        rng = self._rng
        carried_animals = [animal.name for animal in ANIMALS if animal.name in bag]
        if tile == "LOCKED":
            return []
        if tile is None:
            if carried_animals:
                return [["BUILD_COOP" if carried_animals[0] == "GOOSE" else "BUILD_PASTURE"]]
            return [["PLANT", crop] for crop, count in seeds.items() if count and rng.random() < 0.2]
        is_vacant = len(tile) == 1  # a weed or an empty pen, which has only its `kind`
        is_selected = {
            "WATER": tile.get("watered_today") is False and rng.random() < 0.9,
            "FERTILIZE": "crop" in tile and "FERTILIZER" in bag and rng.random() < 0.3,
            "HARVEST": tile.get("yield_units") and rng.random() < self._harvest_rate / 2,
            "FEED": tile.get("fed_today") is False and "WHEAT" in bag,
            "CARE": tile.get("cared_today") is False and rng.random() < 0.7,
            "COLLECT_FERTILIZER": tile.get("fertilizer_available") and rng.random() < 0.5,
            "DIG": is_vacant and rng.random() < (0.8 if tile["kind"] == "WEED" else 0.05),
        }
        commands = [[op] for op, selected in is_selected.items() if selected]
        if is_vacant:
            commands += [["PLACE", animal] for animal in carried_animals]
        return commands

    def _choose_orders(self, farm: dict[str, Any], private: dict[str, Any]) -> list[Any]:
        rng, shed = self._rng, private["shed"]
        hire_count = min(self._target_hand_count - len(farm["hands"]), 4)
        candidates = [  # each with its probability
            *((0.8, ["HIRE"]) for _ in range(hire_count)),
            (0.01, ["BUY_LAND"]),
            (0.1, ["BUY_SEED", rng.choice(CROPS).name, rng.choice((1, 2, 3))]),
            (0.03, ["BUY_ANIMAL", rng.choice(ANIMALS).name, rng.choice((1, 1, 3))]),
            (0.3 if shed["WHEAT"] < 5 else 0.01, ["BUY_PRODUCT", "WHEAT", rng.choice((3, 8, 200))]),
            (0.04, ["BUY_PRODUCT", "FERTILIZER", rng.choice((1, 4, 60))]),
            *(
                (self._harvest_rate / 4, ["SELL", item.name, rng.choice((1, 3, 200))])
                for item in PRODUCTS
                if shed[item.name]
            ),
            *((self._noise_rate / 3, _generate_arbitrary_order(rng)) for _ in range(3)),
        ]
        orders = [order for probability, order in candidates if rng.random() < probability]
        if rng.random() < 0.02:
            orders = [[]] * rng.randrange(12) + orders
        rng.shuffle(orders)
        return orders


def _needs_care(tile: Any) -> bool:
    return isinstance(tile, dict) and False in (tile.get("watered_today"), tile.get("fed_today"))


def _generate_arbitrary_order(rng: random.Random) -> list[Any]:
    op = rng.choice([*Trade.__members__, "STEAL", ["SELL"]])
    name = rng.choice([*Item.__members__, *_INVALID_NAMES])
    amount = rng.choice((*_UNUSUAL_AMOUNTS[:-1], *_INVALID_AMOUNTS, 40))
    return [op, name, amount, "spare"][: rng.choice((1, 2, 3, 3, 3, 4))]


def _insert_competing_orders(rng: random.Random, first_orders: list[Any], second_orders: list[Any]) -> None:
    """Make both players trade one product in the same order slot."""
    product = rng.choice((*TRADED_ITEMS[Trade.BUY_PRODUCT] * 6, *PRODUCTS))
    slot = rng.randint(0, min(len(first_orders), len(second_orders)))
    for orders in (first_orders, second_orders):
        op = rng.choice(("SELL", "SELL", "BUY_PRODUCT"))
        orders.insert(slot, [op, product.name, rng.choice((1, 2, 7, 30, 500))])


def _corrupt_action(rng: random.Random, action: dict[str, Any]) -> Any:
    """Return `action`, or with a probability of 3% a version of it that is malformed in one part."""
    if rng.random() < 0.97:
        return action
    corrupted_key, malformed_value = rng.choice(list(action)), rng.choice(_MALFORMED_VALUES[:-1])
    return rng.choice(
        (
            malformed_value,
            action | {corrupted_key: malformed_value},
            {key: value for key, value in action.items() if key != corrupted_key},
            action | {key: [rng.choice(_MALFORMED_VALUES), *action[key][1:]] for key in ("hands", "market")},
        )
    )
