"""The report of `Game.step`, against the official engine's observations."""

import pytest

from verdax.arena.parity.reference import OfficialGame
from verdax.envs.common.errors import VerdaxError
from verdax.envs.kaggriculture import Game
from verdax.envs.kaggriculture.step_report import OrderReport, UnitReport


def test_order_reports_match_official_prices():
    official, prices = OfficialGame(7, {}), []
    for _ in range(3):
        single_purchase = OfficialGame(7, {})
        single_purchase.step([{}, {"market": [["BUY_PRODUCT", "FERTILIZER", len(prices) + 1]]}])
        prices.append(3000 - single_purchase.observation(1)["farms"][1]["money"] - sum(prices))
    orders = [
        ["BUY_PRODUCT", "FERTILIZER", 3],
        ["SELL", "GOLD", 1],
        ["BUY_ANIMAL", "SHEEP", 9],
        *[["HIRE"]] * 8,
    ]
    actions = [None, {"market": orders}]
    official.step(actions)

    game = Game({"seed": 7})
    idle_report, report = game.step(actions, with_report=True)
    assert game.observation(1) == official.observation(1)
    assert (idle_report.orders, idle_report.units) == ([], [UnitReport(None, wasted=False, carried=0)])
    assert report.orders[:3] == [
        OrderReport(orders[0], 3, sum(prices), prices[0], prices[2]),
        OrderReport(orders[1]),
        OrderReport(orders[2], 5, 2500, 500, 500),
    ]
    assert [order.filled for order in report.orders[3:]] == [1] * 7 + [0]  # the 11th order has no slot
    assert sum(order.dollars for order in report.orders) == 3000 - game.money[1]


def test_unit_reports_flag_ineffective_and_malformed_commands():
    game = Game({"seed": 7})
    assert game.step([{"market": [["BUY_PRODUCT", "WHEAT", 2], *[["HIRE"]] * 3]}, {}]) is None
    action = {"farmer": ["PICKUP", "WHEAT", 5], "hands": [["WATER"], ["WATR"], ["PASS"], *[["NORTH"]] * 99]}
    report, _ = game.step([action, {}], with_report=True)
    assert report.units[0] == UnitReport(["PICKUP", "WHEAT", 5], wasted=False, carried=2)
    assert [unit.wasted for unit in report.units[1:]] == [True, True, False] + [True] * 99


def test_night_report_names_destroyed_items_and_weeds():
    configuration = {"shedCapacity": 4, "weedSpawnChance": 0.2}
    purchase = {"market": [["BUY_PRODUCT", "WHEAT", 4]]}
    actions = [purchase, {"farmer": ["PICKUP", "WHEAT", 3]} | purchase, *[{}] * 22]
    game, official = Game(configuration | {"seed": 7}), OfficialGame(7, configuration)
    for action in actions:
        report, _ = game.step([action, {}], with_report=True)
        official.step([action, {}])
    assert report.destroyed == {"WHEAT": 3}
    tiles = official.observation(0)["farms"][0]["tiles"]
    weeds = [(x, y) for y, row in enumerate(tiles) for x, tile in enumerate(row) if "WEED" in str(tile)]
    assert weeds
    assert report.sprouted == weeds


def test_fault_leaves_game_unchanged():
    game = Game({"seed": 7})
    expected = game.observation(0)
    with pytest.raises(VerdaxError, match="seed 7"):
        game.step([{"farmer": [["WATER"]], "market": [["HIRE"]]}, {}], with_report=True)
    assert game.observation(0) == expected
