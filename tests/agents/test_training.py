"""The training loop's interface to a custom learner, and the settings' tags that it relies on."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import pytest
from flax import struct

from verdax.agents import open_run, train
from verdax.agents.settings.common import CloningSettings, FieldTag, PPOSettings, find_tagged_fields


@dataclass(frozen=True)
class CountingSettings:
    environment, learner = "none", "counting"
    steps: int = 6


class CountingState(struct.PyTreeNode):
    weights: jax.Array
    updates: jax.Array


class CountingStateWithBest(CountingState):
    best: jax.Array


class CountingMetrics(NamedTuple):
    finite: jax.Array
    task: dict


class CountingLearner(struct.PyTreeNode):
    """A learner that inherits from no class of Verdax. Each update adds 1 to its weights."""

    settings: CountingSettings = struct.field(pytree_node=False, default=CountingSettings())
    steps_per_update = 2

    def update(self, state):
        state = state.replace(weights=state.weights + 1, updates=state.updates + 1)
        return state, CountingMetrics(jnp.isfinite(state.weights), {"weight": state.weights})

    def check(self, state):
        pass


@pytest.mark.parametrize("has_best", [False, True])
def test_custom_learner_needs_only_the_protocol(tmp_path, has_best):
    state = CountingState(jnp.float32(0), jnp.int32(0))
    if has_best:
        state = CountingStateWithBest(state.weights, state.updates, best=jnp.float32(-1))
    reports = []
    with open_run(tmp_path, CountingSettings()) as run:
        state = train(CountingLearner(), state, run, report=lambda *report: reports.append(report))
    assert reports == [(2, {"weight": 1}), (4, {"weight": 2}), (6, {"weight": 3})]
    assert not has_best or state.best == state.weights


@pytest.mark.parametrize("settings_type", [PPOSettings, CloningSettings])
def test_exactly_the_float_settings_are_traced(settings_type):
    non_float_fields = [name for name, value in vars(settings_type()).items() if not isinstance(value, float)]
    assert find_tagged_fields(settings_type, FieldTag.STATIC) == non_float_fields
