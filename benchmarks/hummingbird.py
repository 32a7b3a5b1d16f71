"""The hummingbird's throughput. A step is one decision of one bird: five ticks and an observation."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
from timing import report_throughput
from workload import Workload

from verdax.agents.agent import Agent
from verdax.agents.hummingbird.baselines import compute_scripted_action, sample_random_action
from verdax.agents.hummingbird.roster import load_birds
from verdax.arena.hummingbird.flights import fly, layouts
from verdax.envs import make
from verdax.envs.blocks import block_jit
from verdax.envs.wrappers import AutoReset, AutoResetState

ROLLOUT_LENGTH = 200
# The names in the output rows.
_AGENTS: dict[str, Agent] = {"scripted_pilot": compute_scripted_action, "random_pilot": sample_random_action}
_JITS: dict[str, Any] = {"block_jit": block_jit, "plain jit": jax.jit}


def run_rollout(agent: Agent, env: AutoReset, episodes: AutoResetState) -> tuple[AutoResetState, Any]:
    """Return `episodes` and their observation after `agent` has acted in `env` for `ROLLOUT_LENGTH` steps."""

    def step_batch(carry: Any, key: jax.Array) -> tuple[Any, None]:
        episodes, observation = carry
        action = jax.vmap(jax.vmap(agent))(observation, jax.random.split(key, observation.shape[:2]))
        episodes, transition = env.step(episodes, action)
        return (episodes, transition.observation), None

    keys = jax.random.split(jax.random.key(1), ROLLOUT_LENGTH)
    final_carry, _ = jax.lax.scan(step_batch, (episodes, env.observe(episodes)), keys)
    return final_carry


def reset_birds(env: AutoReset, bird_count: int) -> AutoResetState:
    """Start `bird_count` episodes of `env` whose ends are staggered, as in training."""
    keys = jax.random.split(jax.random.key(2), bird_count)
    return env.reset(keys, jax.random.randint(keys[0], (bird_count,), 1, 800))


def benchmark_hummingbird(_: Workload) -> Iterator[str]:
    """Time rollouts that include rays, an agent and resets, and then an evaluation of the shipped policy."""
    env = AutoReset(make("hummingbird"))
    large_count = 4096 if jax.default_backend() == "cpu" else 65_536
    for agent_name, bird_count, jit_name in (
        ("scripted_pilot", 16, "block_jit"),
        ("scripted_pilot", 512, "block_jit"),
        ("scripted_pilot", large_count, "block_jit"),
        ("random_pilot", 512, "block_jit"),
        ("scripted_pilot", 512, "plain jit"),
    ):
        jitted_rollout = _JITS[jit_name](functools.partial(run_rollout, _AGENTS[agent_name]))
        run = functools.partial(jitted_rollout, env, reset_birds(env, bird_count))
        row_name = f"{agent_name}, {bird_count:,} birds, {jit_name}"
        yield report_throughput(row_name, run, bird_count * ROLLOUT_LENGTH)

    birds, levels = load_birds("neural"), layouts(range(1000), 7, 0.5)
    evaluate = functools.partial(fly, birds.agents[0], birds.senses, levels)
    step_count = int(evaluate().decisions.sum())
    yield report_throughput("The shipped bird on 1,000 layouts, compiled", evaluate, step_count)
