"""Kernel launches, memory traffic and host synchronisations of one call, compiled for an H100 without a GPU.

To add a case, write a builder that returns a function and its arguments, and add a row to `CASES`.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import h100
import jax
import jax.numpy as jnp
import numpy as np
import tyro
from network_programs import Program, build_gradient, build_greedy_turn, build_sampled_turn

from verdax.agents.kaggriculture.roster import load_agent
from verdax.arena.cli.console import exit_on_error
from verdax.envs import make
from verdax.envs.common.errors import VerdaxError
from verdax.envs.common.trees import index_tree
from verdax.envs.hummingbird.bird import ACTION_SIZE
from verdax.envs.kaggriculture import Action, State, make_rules, reset, step
from verdax.envs.kaggriculture.engine.rules import Rules
from verdax.envs.kaggriculture.observation import observe

BATCH_SIZE = 4096
MAX_UNITS = 16
# XLA's fusion decisions differ between JAX versions, so a count may exceed its record by this fraction.
TOLERANCE = 0.05


class Counts(NamedTuple):
    """The costs of one call. None in a budget means no limit."""

    kernels: int | None = None
    kilobytes: float | None = None  # written for each of BATCH_SIZE samples
    host_syncs: int | None = None


@dataclass(frozen=True)
class Case:
    """A program to compile, and its expected costs."""

    name: str
    build: Callable[[], Program]  # called under `h100.assume_gpu_backend`
    budget: Counts  # the target
    recorded: Counts  # the highest of the supported JAX versions, which `--check` enforces
    trip_counts: Mapping[str, int] = field(default_factory=dict)  # as for `h100.count_costs`
    donate_argnums: tuple[int, ...] = ()  # arguments that the call may overwrite, as a loop does its carry


def build_farm_state() -> tuple[Rules, State]:
    """Return the farm's rules, and the shapes of a batch of states."""
    rules = make_rules(max_units=MAX_UNITS)
    return rules, jax.eval_shape(reset, rules, jnp.arange(BATCH_SIZE))


def build_engine_step() -> Program:
    """Return one step of the farm's engine."""
    rules, state = build_farm_state()
    shapes = ((rows, *state.money.shape) for rows in (rules.max_units, rules.max_orders))
    return step, (rules, state, Action(*(jnp.zeros(shape, jnp.int32) for shape in shapes)))


def build_observations() -> tuple[Any, jax.Array]:
    """Return the shapes of one player's observations, and a key for each."""
    rules, state = build_farm_state()
    both_players = jax.eval_shape(observe, rules, state)
    observations = jax.eval_shape(lambda tree: index_tree(tree, np.s_[:, 0]), both_players)
    return observations, jax.random.split(jax.random.key(0), BATCH_SIZE)


def build_script_turn() -> Program:
    """Return one turn of `script`."""

    def play_turn(agent: Any, observations: Any, keys: jax.Array) -> Any:
        return jax.vmap(agent)(observations, keys)

    return play_turn, (load_agent("script"), *build_observations())


def build_hummingbird_step() -> Program:
    """Return one step of the hummingbird, with its observation."""
    env = make("hummingbird")
    state = jax.eval_shape(env.reset, jax.random.split(jax.random.key(0), BATCH_SIZE))

    def step_and_observe(env: Any, state: Any, action: jax.Array) -> Any:
        state, outcome = env.step(state, action)
        return state, outcome, env.observe(state)

    return step_and_observe, (env, state, jnp.zeros((BATCH_SIZE, 1, ACTION_SIZE)))


CASES = (
    Case("engine-day", build_engine_step, Counts(120, 15), Counts(113, 7.3, 5), {"night": 0}),
    Case("engine-night", build_engine_step, Counts(954, 53), Counts(354, 32.9, 6)),
    Case("script", build_script_turn, Counts(), Counts(493, 78.7, 2)),
    Case(
        "network-turn",
        lambda: build_sampled_turn(*build_observations()),
        Counts(450, 200),
        Counts(650, 235.1, 0),
    ),
    Case(
        "neural-turn",
        lambda: build_greedy_turn(*build_observations()),
        Counts(350, 200),
        Counts(558, 419.5, 0),
    ),
    Case(
        "network-gradient",
        lambda: build_gradient(*build_observations()),
        Counts(500, 450),
        Counts(580, 604, 0),
    ),
    # Without donation, each unchanged array of the level would count as a copy.
    Case("hummingbird", build_hummingbird_step, Counts(120), Counts(129, 8.4, 0), donate_argnums=(1,)),
)
_CASES_BY_NAME = {case.name: case for case in CASES}


@functools.cache
def compile_program(build: Callable[[], Program], donate_argnums: tuple[int, ...]) -> jax.stages.Compiled:
    """Compile the program that `build` returns, with `donate_argnums` as for `jax.jit`."""
    with h100.assume_gpu_backend():
        function, arguments = build()
    return h100.compile_for_h100(function, *arguments, donate_argnums=donate_argnums)


def measure_case(case: Case) -> Counts:
    """Compile `case` and count its costs."""
    costs = h100.count_costs(compile_program(case.build, case.donate_argnums), case.trip_counts)
    return Counts(costs.kernels, round(costs.bytes_written / BATCH_SIZE / 1000, 1), costs.host_syncs)


def format_counts(case: Case, counts: Counts) -> str:
    """Return the output row that compares `counts` with the budget of `case`."""
    units = "kernels", "kB written a sample", "host syncs"
    columns = (
        f"{count:,} {unit}" + ("" if budget is None else f" (budget {budget:,})")
        for count, unit, budget in zip(counts, units, case.budget, strict=True)
    )
    return f"{case.name}: {', '.join(columns)}"


def find_regressions(case: Case, counts: Counts) -> Iterator[str]:
    """Yield a message for each of `counts` that exceeds the record of `case` by over `TOLERANCE`."""
    for name, count, recorded in zip(Counts._fields, counts, case.recorded, strict=True):
        limit = math.inf if recorded is None else recorded * (1 + TOLERANCE)
        if count is not None and count > limit:
            yield f"{case.name}: {name} is {count:,}, over {TOLERANCE:.0%} above the recorded {recorded:,}"


def check_plugin() -> None:
    """Raise `VerdaxError` if JAX's CUDA plugin is not installed."""
    try:
        h100.get_device()
    except RuntimeError as error:
        raise VerdaxError(
            f"Compiling for an H100 needs JAX's CUDA plugin; use `uv run --group h100`. JAX reported: {error}"
        ) from error


def report_costs(_: object) -> Iterator[str]:
    """Yield the rows of the section `gpu-costs` of run.py."""
    try:
        check_plugin()
    except VerdaxError as error:
        yield f"Skipped. {error}"
        return
    for case in CASES:
        yield format_counts(case, measure_case(case))


def main(only: tuple[str, ...] = tuple(_CASES_BY_NAME), check: bool = False) -> None:
    """Count what each case executes on an H100. No GPU is needed.

    Args:
        only: The names of the cases to compile.
        check: Exit with an error if a count exceeds its recorded value by over 5%.
    """
    if unknown := set(only) - set(_CASES_BY_NAME):
        raise VerdaxError(f"There is no case {min(unknown)!r}; choose from {', '.join(_CASES_BY_NAME)}")
    jax.config.update("jax_platforms", "cpu")  # the plugin only compiles, so it needs no driver
    check_plugin()
    regressions: list[str] = []
    for name in only:
        case = _CASES_BY_NAME[name]
        counts = measure_case(case)
        print(format_counts(case, counts), flush=True)
        regressions += find_regressions(case, counts)
    if check and regressions:
        raise VerdaxError("\n".join(regressions))


if __name__ == "__main__":
    with exit_on_error():
        tyro.cli(main)
