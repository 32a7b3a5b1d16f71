"""A rollout of the exact engine that follows a tape for a window of turns.

It assumes that the opponent trades as the tape's opponent did, and that no weeds grow.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Int

from verdax.agents.kaggriculture.knn.trading import Orders
from verdax.agents.kaggriculture.knn.unit_control import PerUnit, UnitPlan
from verdax.envs.kaggriculture import engine
from verdax.envs.kaggriculture.array_ops import sum_rows
from verdax.envs.kaggriculture.bitfields import AMOUNT, ENTRY_HOUR, ITEM, OP
from verdax.envs.kaggriculture.catalog import ITEMS, PLAYER_COUNT, PRODUCTS, Kind, Op, Trade
from verdax.envs.kaggriculture.engine import board
from verdax.envs.kaggriculture.engine.rules import Rules
from verdax.envs.kaggriculture.macro import MacroAction, execute
from verdax.envs.kaggriculture.observation import OWN, Observation, observe_player
from verdax.envs.kaggriculture.state import Action, State

TurnPlanner = Callable[[PerUnit, Observation], tuple[UnitPlan, Orders]]  # from the cursors and an observation


class ForecastSummary(NamedTuple):
    """The farm at the end of a window, and whether any turn of it has a shortage or an overflow."""

    money: Int[Array, ""]  # dollars
    shed: Int[Array, " item"]
    shortage: Bool[Array, ""]
    overflow: Bool[Array, ""]


class Forecast(NamedTuple):
    """A trajectory whose first turn is the current one."""

    unit_plans: UnitPlan
    orders: Int[Array, "turn slot"]
    surplus: Int[Array, "turn product"]  # before the turn
    sales: Int[Array, "turn product"]
    opponent_sales: Int[Array, "turn product"]
    dropped: Int[Array, " turn"]  # items that units DROP at the shed, whether or not they fit
    money: Int[Array, " turn"]  # dollars, after the turn
    shed: Int[Array, "turn item"]  # after the turn
    unfilled: Bool[Array, " turn"]  # a purchase is not fully filled
    destroyed: Int[Array, " turn"]  # items that overflow the shed

    def summarize_window(self) -> ForecastSummary:
        """Reduce the trajectory over its turns."""
        return ForecastSummary(self.money[-1], self.shed[-1], self.unfilled.any(), self.destroyed.any())


def simulate_window(
    rules: Rules,
    plan_turn: TurnPlanner,
    cursors: PerUnit,
    observation: Observation,
    opponent_sales: Int[Array, "turn product"],
) -> Forecast:
    """Roll `plan_turn` out from `observation` and `cursors`, for one turn per row of `opponent_sales`."""
    rules = rules.replace(max_units=len(cursors))
    floor_surplus = rules.market.floor_surplus

    def apply_opponent_sales(state: State, sales: Int[Array, " product"]) -> State:
        return state.replace(
            surplus=jnp.minimum(state.surplus + sales, jnp.maximum(floor_surplus, state.surplus))
        )

    def simulate_turn(
        carry: tuple[State, PerUnit], turn_opponent_sales: Int[Array, " product"]
    ) -> tuple[tuple[State, PerUnit], Forecast]:
        state, cursors = carry
        observation = rules.schedule.materialize_result(lambda: observe_player(rules, state, jnp.int32(OWN)))
        unit_plan, orders = plan_turn(cursors, observation)
        commands = execute(observation, MacroAction(unit_plan.targets, unit_plan.jobs, orders))
        action = Action(_add_opponent(commands.units), _add_opponent(orders), jnp.zeros_like(state.tiles))
        # Both players' sales in a turn alternate item by item, so about half of the opponent's come first.
        next_state = apply_opponent_sales(state, turn_opponent_sales >> 1)
        next_state, report = engine.step_with_report(rules, next_state, action)
        next_state = apply_opponent_sales(next_state, turn_opponent_sales - (turn_opponent_sales >> 1))
        filled = report.filled[:, OWN]
        sold = (OP.get(orders) == Trade.SELL) * filled
        is_running = observation.steps_left > 0
        turn = Forecast(
            unit_plans=unit_plan,
            orders=orders,
            surplus=state.surplus,
            sales=sum_rows((ITEM.get(orders)[:, None] == np.array(PRODUCTS)) * sold[:, None]),
            opponent_sales=turn_opponent_sales * is_running,
            dropped=sum_rows((OP.get(commands.units) == Op.DROP) * -report.carried[:, OWN]),
            money=next_state.money[OWN],
            shed=next_state.shed[:, OWN],
            unfilled=has_unfilled_purchase(orders, filled) & is_running,
            destroyed=sum_rows(report.destroyed[:, OWN]),
        )
        return (next_state, unit_plan.cursors), turn

    _, forecast = lax.scan(simulate_turn, (_reconstruct_state(rules, observation), cursors), opponent_sales)
    return forecast


def has_unfilled_purchase(
    orders: Int[Array, "slot *batch"], filled: Int[Array, "slot *batch"]
) -> Bool[Array, "*batch"]:
    """Return whether any purchase in `orders` has a `filled` amount below the requested one."""
    return ((OP.get(orders) > Trade.SELL) & (filled < AMOUNT.get(orders))).any(axis=0)


def _reconstruct_state(rules: Rules, observation: Observation) -> State:
    """Build a state with the observed farm in seat 0. A bag's order is hidden, so it is that of `ITEMS`."""
    bags = observation.bags[: rules.max_units]
    return State(
        seed=jnp.zeros(3, jnp.uint32),
        step=observation.step,
        day=observation.day,
        hour=observation.hour,
        tiles=_add_opponent(observation.tiles[OWN], Kind.LOCKED),
        quadrants=observation.quadrants,
        money=observation.money,
        shed=_add_opponent(observation.shed),
        seeds=_add_opponent(observation.seeds),
        units=_add_opponent(jnp.minimum(observation.units[OWN], rules.max_units), 1),
        positions=_add_opponent(
            observation.positions[OWN, : rules.max_units], board.get_start_position(rules.board_size)
        ),
        bags=_add_opponent((bags > 0) * (bags + ENTRY_HOUR.pack(jnp.arange(len(ITEMS))))),
        surplus=observation.surplus,
        shops=observation.shops,
        fault=jnp.zeros(PLAYER_COUNT, jnp.int32),
    )


def _add_opponent(own: Int[Array, "*shape"], fill_value: int = 0) -> Int[Array, "*shape player"]:
    return jnp.stack([own, jnp.full_like(own, fill_value)], axis=-1)
