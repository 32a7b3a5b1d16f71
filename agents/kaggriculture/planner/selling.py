"""The linear program for sales: what to keep in the shed each night, for a better price."""

import numpy as np
from jaxtyping import Float

from verdax.agents.kaggriculture.planner.market import MarketModel, PerPeriod
from verdax.agents.kaggriculture.planner.solver import LinearProgram

_HOLDING_COST_RATE = 0.01  # the fraction of its price that keeping an item for a night must gain
_KNOTS = np.array([-100, -40, -20, -10, -4, 0])  # breakpoints of the price curves, in items not yet sold


def plan_sales(
    market: MarketModel, flows: PerPeriod, shed_capacity: int, spare_cash: Float[np.ndarray, " day"]
) -> PerPeriod:
    """Return the items to sell (positive) or buy (negative) on each day, given the farm's item `flows`.

    The items kept each night fit into `shed_capacity`, and their value into `spare_cash`, which is the
    money if nothing were kept.
    """
    program, prices = LinearProgram(), market.compute_prices(flows)
    has_night = np.arange(len(flows))[:, None, None] < len(flows) - 1
    holding_costs = market.compute_slopes(flows, _KNOTS) + _HOLDING_COST_RATE * prices[..., None]
    kept = program.add_variables(has_night * np.diff(_KNOTS), -holding_costs)  # [day, product, segment]
    program.add_constraints((1, kept[0]), upper=flows[0].clip(0))
    program.add_constraints((1, kept[1:]), (-1, kept[:-1]), upper=flows[1:].clip(0))
    program.add_constraints((1, kept), upper=np.full(len(flows), shed_capacity))
    program.add_constraints((prices[..., None], kept), upper=spare_cash.clip(0))
    solution = program.solve_relaxed()
    if solution is None:
        return flows
    return flows - np.diff(solution[kept].sum(axis=-1), axis=0, prepend=0)
