"""The executor of macro actions."""

import jax
import jax.numpy as jnp

from verdax.envs.common.trees import index_tree
from verdax.envs.kaggriculture import Item, Op, command, make_rules, reset
from verdax.envs.kaggriculture.actions import decode_action
from verdax.envs.kaggriculture.macro import MacroAction, compact_orders, execute
from verdax.envs.kaggriculture.observation import observe


def create_observation(**fields):
    """Return player 0's initial observation, with `fields` replaced."""
    observation = index_tree(jax.jit(observe)(make_rules(), reset(make_rules(), 0)), 0)
    return observation.replace(**{name: jnp.array(value) for name, value in fields.items()})


def execute_to_official(observation, targets, jobs):
    commands = execute(observation, MacroAction(jnp.array(targets), jnp.array(jobs), jnp.zeros(1, int)))
    action = decode_action(commands.units, commands.orders)
    return [" ".join(request) for request in (action["farmer"], *action["hands"])]


def test_executor_moves_along_x_first_and_runs_job_on_arrival():
    targets = [44, 0, 99, 4, 94, 44]  # all units stand on tile 44, and the last does not exist
    commands = execute_to_official(create_observation(units=[5, 1]), targets, [Op.DIG] * 6)
    assert commands == ["DIG", "WEST", "EAST", "NORTH", "SOUTH"]


def test_executor_limits_planting_to_seed_count():
    wheat, melon = command(Op.PLANT, Item.WHEAT), command(Op.PLANT, Item.MELON)
    observation = create_observation(units=[5, 1], seeds=[2, 0, 0, 0, 1])
    commands = execute_to_official(observation, [0, 44, 44, 44, 44], [wheat, wheat, wheat, wheat, melon])
    assert commands == ["WEST", "PLANT WHEAT", "PLANT WHEAT", "PASS", "PLANT MELON"]


def test_compact_orders_preserves_order():
    assert compact_orders(jnp.array([0, 7, 0, 5, 9, 0]), 2).tolist() == [7, 5]
    assert compact_orders(jnp.array([0, 7]), 3).tolist() == [7, 0, 0]
