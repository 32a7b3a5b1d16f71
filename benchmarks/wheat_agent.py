"""A cheap Kaggle agent, which grows wheat on two tiles."""

from typing import Any

HARVEST_AGE = 3  # days
SEED_ORDER_SIZE = 1


def agent(observation: Any) -> dict[str, Any]:
    """Return the official action for the official `observation`."""
    farm, private = observation["farms"][observation["player"]], observation["private"]
    x, y = farm["farmer"]
    tile = farm["tiles"][y][x]
    if tile is None:
        unit_action = ["PLANT", "WHEAT"]
    elif tile["kind"] != "PLANT":
        unit_action = ["DIG"]
    elif not tile["watered_today"]:
        unit_action = ["WATER"]
    elif observation["day"] - tile["planted_day"] >= HARVEST_AGE:
        unit_action = ["HARVEST"]
    else:
        unit_action = ["NORTH" if y == 4 else "SOUTH"]
    orders = [["SELL", "WHEAT", private["shed"]["WHEAT"]]]
    if not private["seeds"]["WHEAT"]:
        orders.append(["BUY_SEED", "WHEAT", SEED_ORDER_SIZE])
    return {"farmer": unit_action, "market": orders}
