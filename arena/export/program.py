"""An agent's turn as a StableHLO program, which needs neither the agent's source nor its libraries."""

import functools
import inspect
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.mlir import ir, serialize_portable_artifact
from jax.interpreters.mlir import make_ir_context
from jaxtyping import Bool, Int, PyTree

from verdax.agents.agent import Agent, Remembering, bind_agent
from verdax.arena.games.match_step import act, init_agent_memory
from verdax.envs.common.retracing import RetracingJit, view_numpy_leaves
from verdax.envs.kaggriculture.engine import reset
from verdax.envs.kaggriculture.engine.rules import Rules
from verdax.envs.kaggriculture.state import State

# `jax.export` writes a version that only a month of older releases can read, and Kaggle's JAX may be older.
STABLEHLO_VERSION = "1.0.0"


class ExportedProgram(NamedTuple):
    """One turn of an agent, and the arrays that it reads."""

    code: bytes  # a portable StableHLO artifact
    arguments: list[str]  # each is `seat`, `first`, or the name of one of the arrays below
    constants: dict[str, np.ndarray]  # the agent's weights and the rules' tables
    initial_state: dict[str, np.ndarray]  # a `State` by field; its seed determines the agent's random numbers
    memory: dict[str, np.ndarray]  # zeros, in the order in which the program returns the memory


@functools.partial(RetracingJit, detects_changes=False)
def play_turn(
    rules: Rules,
    agent: Remembering,
    memory: PyTree,
    is_first_turn: Bool[Array, ""],
    state: State,
    seat: Int[Array, ""],
) -> tuple[Int[Array, " unit"], Int[Array, " slot"], PyTree]:
    """Run the arena's `act` for `seat` in one game. Return the unit commands, the orders and the next memory.

    If `is_first_turn`, the agent's initial memory replaces `memory`.
    """
    # Call the functions without their jit, since only an outermost jit may have compiler options.
    initial_memory = inspect.unwrap(init_agent_memory)(rules, agent, *_add_batch_axis(state, seat))
    memory = jax.tree.map(
        lambda initial, kept: jnp.where(is_first_turn, initial, kept), initial_memory, memory
    )
    memory, commands = inspect.unwrap(act)(rules, agent, memory, *_add_batch_axis(state, seat))
    return commands[0, : rules.max_units], commands[0, rules.max_units :], memory


def create_zero_memory(rules: Rules, agent: Remembering, state: State) -> PyTree:
    """Return NumPy zeros with the structure of the memory that `play_turn` takes for `agent` and `state`."""
    # A new function object, since JAX caches the result shapes of each function.
    init_memory = functools.partial(inspect.unwrap(init_agent_memory))
    shapes = jax.eval_shape(init_memory, rules, agent, *_add_batch_axis(state, jnp.int32(0)))
    return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)


def lower_agent(agent: Agent | Remembering, rules: Rules, seed: int) -> ExportedProgram:
    """Lower `play_turn` for `agent` under `rules`, with the random numbers of the game `seed`.

    This reads the agent's current globals, closure and attributes, and so does the next call of `play_turn`.
    """
    play_turn.expire_traces()
    agent = bind_agent(agent, rules)
    initial_state = reset(rules, seed)
    state_fields = vars(initial_state)
    constant_leaves, constant_structure = jax.tree.flatten(view_numpy_leaves((rules, agent)))
    constants = {f"constant_{index}": jnp.asarray(leaf) for index, leaf in enumerate(constant_leaves)}
    memory_leaves, memory_structure = jax.tree.flatten(create_zero_memory(rules, agent, initial_state))
    memory = {f"memory_{index}": leaf for index, leaf in enumerate(memory_leaves)}

    def play_turn_by_name(inputs: dict[str, Any]) -> tuple[Array, Array, PyTree]:
        traced_rules, traced_agent = jax.tree.unflatten(
            constant_structure, [inputs[name] for name in constants]
        )
        traced_memory = jax.tree.unflatten(memory_structure, [inputs[name] for name in memory])
        state = State(**{name: inputs[name] for name in state_fields})
        return play_turn(traced_rules, traced_agent, traced_memory, inputs["first"], state, inputs["seat"])

    example_inputs = constants | state_fields | memory | {"seat": np.int32(0), "first": np.True_}
    exported = jax.export.export(jax.jit(play_turn_by_name), platforms=["cpu"])(example_inputs)
    input_names = sorted(example_inputs)  # the order in which a dict flattens
    arguments = [input_names[index] for index in exported.module_kept_var_idx]
    with make_ir_context():
        module_text = str(ir.Module.parse(exported.mlir_module()))  # this drops the source files' paths
    return ExportedProgram(
        code=serialize_portable_artifact(module_text, STABLEHLO_VERSION),
        arguments=arguments,
        constants=jax.device_get({name: array for name, array in constants.items() if name in arguments}),
        initial_state=jax.device_get(state_fields),
        memory=memory,
    )


def _add_batch_axis(state: State, seat: Int[Array, ""]) -> tuple[State, Int[Array, "1"]]:
    return jax.tree.map(lambda leaf: leaf[..., None], (state, seat))
