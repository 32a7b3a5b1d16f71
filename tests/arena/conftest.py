"""Games recorded on the official engine, for the tests of the match loop and of the commands."""

from typing import NamedTuple

import numpy as np
import pytest

from verdax.arena.parity.reference import OfficialGame
from verdax.envs.kaggriculture.replays.tapes import Tape

FREQUENT_WEEDS = {"weedSpawnChance": 0.2}
STEP_COUNT = 719
UNIT_COMMANDS = [
    ["PLANT", "WHEAT"],
    ["PLANT", "CARROT"],
    *([op] for op in ("NORTH", "SOUTH", "EAST", "WEST", "WATER", "WATER", "HARVEST", "PASS")),
]
ORDERS = [
    ["BUY_SEED", "WHEAT", 1],
    ["HIRE"],
    ["SELL", "WHEAT", 9],
    ["BUY_PRODUCT", "WHEAT", 2],
    ["SELL", "EGG", 1],
]


class RecordedGame(NamedTuple):
    tape: Tape
    final_observation: dict


def sample_action(rng):
    farmer, *hands = (UNIT_COMMANDS[rng.integers(len(UNIT_COMMANDS))] for _ in range(3))
    return {"farmer": farmer, "hands": hands, "market": [order for order in ORDERS if rng.random() < 0.2]}


@pytest.fixture(scope="session")
def record_game():
    """A function that plays `actions` on the official engine, between the players Ana and Zoë."""

    def record_game(seed, actions, configuration=FREQUENT_WEEDS):
        game = OfficialGame(seed, configuration)
        for joint_action in actions:
            game.step(joint_action)
        observation = game.observation(0)
        rewards = tuple(farm["money"] for farm in observation["farms"])
        tape = Tape(
            seed=seed, configuration=configuration, players=("Ana", "Zoë"), rewards=rewards, actions=actions
        )
        return RecordedGame(tape, observation)

    return record_game


@pytest.fixture(scope="session")
def recorded_games(record_game):
    """Three games of random actions, with many weeds."""
    rng = np.random.default_rng(0)
    return [
        record_game(seed, [(sample_action(rng), sample_action(rng)) for _ in range(STEP_COUNT)])
        for seed in range(3)
    ]
