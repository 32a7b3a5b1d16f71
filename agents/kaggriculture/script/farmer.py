"""The script's entry points: its agents, and its decision for one turn."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jaxtyping import Key

from verdax.agents.agent import GAME_AXIS, Agent
from verdax.agents.kaggriculture.script.context import MAX_UNITS, BatchLastObservation, Context
from verdax.agents.kaggriculture.script.files import load_shipped_parameters
from verdax.agents.kaggriculture.script.hiring import plan_workload
from verdax.agents.kaggriculture.script.knobs import KNOBS, turned
from verdax.agents.kaggriculture.script.orders import plan_orders
from verdax.agents.kaggriculture.script.parameters import BuildPlan, Heuristics, ScriptParameters
from verdax.agents.kaggriculture.script.routes import plan_routes
from verdax.agents.kaggriculture.script.tasks import plan_tasks
from verdax.envs.common.binding import create_rules_partial
from verdax.envs.common.errors import VerdaxError
from verdax.envs.kaggriculture.engine.rules import Rules, make_rules
from verdax.envs.kaggriculture.macro import MacroAction, execute
from verdax.envs.kaggriculture.observation import Observation
from verdax.envs.kaggriculture.state import Commands


def script_agent(parameters: ScriptParameters, rules: Rules | None = None) -> Agent:
    """Create the script agent with `parameters`.

    The arena binds the rules of each game. Elsewhere the agent assumes `rules`, or the default rules.
    """
    return create_rules_partial(
        _compute_commands, jax.device_put(parameters), default_rules=rules or make_rules()
    )


def create_script_variant(seed: int, std: float = 0.5, parameters: ScriptParameters | None = None) -> Agent:
    """Create a script agent whose `parameters`, by default the shipped ones, are perturbed at random.

    The noise is Gaussian with standard deviation `std`, in tuning steps, and is determined by `seed`.
    """
    if seed < 0:
        raise VerdaxError(f"seed ({seed}) must not be negative")
    if not 0 <= std < math.inf:
        raise VerdaxError(f"std ({std}) must be finite and not negative")
    offsets = np.random.default_rng(seed).normal(0, std, KNOBS)
    return script_agent(turned(parameters or load_shipped_parameters(), offsets))


def create_team_agent(members: list[ScriptParameters]) -> Agent:
    """Create an agent that plays game `i` of each block with `members[i % len(members)]`.

    It reads `GAME_AXIS`, so it works only in the arena.
    """
    team = jax.tree.map(lambda *leaves: jnp.array(leaves), *members)
    return create_rules_partial(_compute_team_commands, team, default_rules=make_rules())


def compute_script_action(
    rules: Rules, parameters: ScriptParameters, observation: Observation
) -> MacroAction:
    """Compute the macro action for one `observation`. Under `vmap`, `parameters` may differ between games."""
    plan = parameters.plan
    day = jnp.minimum(observation.day, len(plan.hands) - 1)
    day_plan = BuildPlan(plan.land, jnp.asarray(plan.hands)[day], jnp.asarray(plan.stock)[day])
    observation = observation.replace(
        bags=observation.bags[:MAX_UNITS], positions=observation.positions[:, :MAX_UNITS]
    )
    return _compute_batch_actions(rules, day_plan, parameters.heuristics, observation)


def _compute_commands(
    parameters: ScriptParameters, observation: Observation, key: Key[Array, ""], *, rules: Rules
) -> Commands:
    return execute(observation, compute_script_action(rules, parameters, observation))


def _compute_team_commands(
    team: ScriptParameters, observation: Observation, key: Key[Array, ""], *, rules: Rules
) -> Commands:
    member_index = lax.axis_index(GAME_AXIS) % len(team.plan.land)
    parameters = jax.tree.map(lambda leaf: leaf[member_index], team)
    return _compute_commands(parameters, observation, key, rules=rules)


@custom_vmap
@jax.jit  # so that each level of `vmap` does not trace it again
def _compute_batch_actions(
    rules: Rules, day_plan: BuildPlan, heuristics: Heuristics, observation: Observation
) -> MacroAction:
    """Compute the actions of a batch. All arguments but `rules` have the same leading batch axes, or none."""
    batch_shape = observation.day.shape

    def move_batch_last(array: Array) -> Array:
        return jnp.moveaxis(array.reshape(-1, *array.shape[len(batch_shape) :]), 0, -1)

    def transpose_inputs() -> tuple[BuildPlan, Heuristics, BatchLastObservation]:
        return (
            jax.tree.map(move_batch_last, day_plan),
            jax.tree.map(move_batch_last, heuristics),
            BatchLastObservation.from_observation(observation, move_batch_last),
        )

    with jax.enable_x64(False):
        context = Context.create(rules, *rules.schedule.materialize_result(transpose_inputs))
        workload = plan_workload(context, plan_tasks(context))
        routes = plan_routes(context, workload)
        action = MacroAction(routes.targets, routes.jobs, plan_orders(context, workload, routes))
    return jax.tree.map(lambda array: array.T.reshape(*batch_shape, -1), action)


@_compute_batch_actions.def_vmap
def _compute_mapped_actions(
    axis_size: int, is_mapped: list[Any], rules: Rules, *arguments: Any
) -> tuple[MacroAction, Any]:
    """Treat the mapped axis as one more batch axis. A plain `vmap` would run both sides of every branch."""

    def broadcast_unmapped(array: Array, is_array_mapped: bool) -> Array:
        return array if is_array_mapped else lax.broadcast(array, (axis_size,))

    rules_mapped, *arguments_mapped = is_mapped
    arguments = jax.tree.map(broadcast_unmapped, arguments, tuple(arguments_mapped))
    if any(jax.tree.leaves(rules_mapped)):  # games with different rules cannot share a batch
        rules = jax.tree.map(broadcast_unmapped, rules, rules_mapped)
        action = lax.map(lambda inputs: _compute_batch_actions(*inputs), (rules, *arguments))
    else:
        action = _compute_batch_actions(rules, *arguments)
    return action, jax.tree.map(lambda _: True, action)
