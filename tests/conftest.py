"""Fixtures that tests of several packages share."""

import json
import sys
from importlib import import_module
from pathlib import Path

import distrax
import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from flax import struct

from verdax.agents.policy import Policy
from verdax.agents.ppo import PPO
from verdax.agents.settings.common import PPOSettings
from verdax.envs.contract import Environment, Outcome, vmap_leading_axes


class Archery(Environment):
    """One player observes a target and earns 1 - (action - target)² on each of an episode's four steps."""

    truncates: bool = struct.field(pytree_node=False, default=False)

    @property
    def players(self):
        return 1

    def reset(self, key):
        target = 2 * vmap_leading_axes(jax.random.uniform, key.ndim)(key) - 1
        return {"target": target, "step": jnp.zeros(key.shape, int)}

    def observe(self, state):
        return state["target"][..., None, None]

    def step(self, state, action):
        state = state | {"step": state["step"] + 1}
        reward = 1 - (action - state["target"][..., None]) ** 2
        ended = state["step"] == 4
        return state, Outcome(reward, reward, ended & (not self.truncates), ended & self.truncates)


class Archer(Policy):
    """A Gaussian policy with a linear mean and a linear critic."""

    @nn.compact
    def __call__(self, observation, choose):
        std = jnp.exp(self.param("log_spread", nn.initializers.zeros, ()))
        mean = nn.Dense(1)(observation)[0]
        return choose("aim", distrax.Normal(mean, std)), nn.Dense(1)(observation)[0]


@pytest.fixture
def archery():
    """Return a factory of PPO learners for `Archery`, whose optimal policy and values are known."""

    def create_learner(truncates=False, **changes):
        sizes = {"steps": 256 * 200, "environments": 32, "rollout": 8, "minibatches": 4, "stagger": 0}
        hyperparameters = {"learning_rate": 0.02, "discount": 0.5, "entropy_weight": 0.3}
        settings = PPOSettings(**sizes | hyperparameters | changes)
        return PPO.create(Archery(truncates), Archer(), settings)

    return create_learner


@pytest.fixture
def command_line(monkeypatch, capsys, tmp_path):
    """Return a function that runs `train` or `eval` and returns its output. Compiled programs are reused."""
    monkeypatch.chdir(tmp_path)

    def run_command(script, arguments):
        monkeypatch.setattr(sys, "argv", [script, *arguments.split()])
        import_module(f"verdax.{script}").main()
        output = capsys.readouterr().out
        return json.loads(output) if "--json" in arguments else output

    return run_command


@pytest.fixture(autouse=True, scope="module")
def release_compiled_programs():
    """Each compiled kernel holds memory mappings, and XLA crashes at Linux's default limit of 65,530."""
    yield
    maps_path = Path("/proc/self/maps")
    if maps_path.exists() and maps_path.read_bytes().count(b"\n") > 25_000:
        jax.clear_caches()
