"""User code runs with the values that it holds at each call, and compiles only when they change."""

import dataclasses
import functools
import sys
import types

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct

from verdax.agents.agent import Remembering, bind_agent
from verdax.agents.cloning import Cloner
from verdax.agents.common.teachers import AgentTeacher
from verdax.agents.hummingbird.factory import make_learner
from verdax.agents.hummingbird.roster import BASELINE_AGENTS
from verdax.agents.kaggriculture.roster import FARM_AGENT_NAMES, load_agent
from verdax.agents.kaggriculture.training import factory
from verdax.agents.kaggriculture.training.league import LeaguePPO
from verdax.agents.settings.common import CloningSettings
from verdax.agents.settings.farm import FarmSettings
from verdax.agents.settings.hummingbird import HummingbirdSettings
from verdax.agents.training import compiled_update
from verdax.arena.fixtures import fresh_fixtures
from verdax.arena.games import play
from verdax.arena.hummingbird import flights
from verdax.envs.blocks import put_on_device
from verdax.envs.common import snapshots
from verdax.envs.common.binding import to_partial
from verdax.envs.common.devices import replicate_for_donation, replicate_tree
from verdax.envs.common.retracing import RetracingJit
from verdax.envs.common.snapshots import Snapshot
from verdax.envs.hummingbird.settings import Senses
from verdax.envs.kaggriculture import Item, Trade, command, make_rules
from verdax.envs.kaggriculture.state import Commands

WEIGHT = 5


@pytest.fixture
def compilations():
    """The names of the programs that are compiled, or read from the persistent cache, during a test."""
    names = []

    def record_event(event, duration, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            names.append(details["fun_name"])

    jax.monitoring.register_event_duration_secs_listener(record_event)
    yield names
    jax.monitoring.unregister_event_duration_listener(record_event)


# Each of these returns a function that multiplies by a weight of 5, and a setter of that weight.
def store_in_global(monkeypatch):
    return lambda value: WEIGHT * value, functools.partial(monkeypatch.setitem, globals(), "WEIGHT")


def store_in_closure(monkeypatch):
    weight = jnp.array(5)

    def set_weight(value):
        nonlocal weight
        weight = jnp.array(value)

    return lambda value: weight * value, set_weight


def store_in_numpy_array(monkeypatch):
    weights = {"layers": [np.full(5000, 5)]}

    def set_weight(value):
        weights["layers"][0][2500] = value

    return lambda value: (weights["layers"][0] * value)[2500], set_weight


def store_in_dataclass(monkeypatch):
    @dataclasses.dataclass(slots=True)
    class Scaler:
        weights: np.ndarray

        def __call__(self, value):
            return self.weights[0] * value

    scaler = Scaler(np.array([5, 0]))
    return scaler, lambda value: setattr(scaler, "weights", np.array([value, 0]))


def store_in_class_attribute(monkeypatch):
    class Scaler(nn.Module):
        weight = 5

        def __call__(self, value):
            return self.weight * value

    return functools.partial(Scaler().apply, {}), functools.partial(setattr, Scaler, "weight")


def store_in_imported_module(monkeypatch):
    module = types.ModuleType("user_parameters")
    module.weight = 5
    monkeypatch.setitem(sys.modules, "user_parameters", module)

    def scale_value(value):
        import user_parameters

        return user_parameters.weight * value

    return scale_value, functools.partial(setattr, module, "weight")


def call_under_jit(monkeypatch):
    function, set_weight = store_in_global(monkeypatch)
    return jax.jit(function), set_weight


def call_under_cond(monkeypatch):
    function, set_weight = store_in_closure(monkeypatch)
    return lambda value: jax.lax.cond(value > 0, function, function, value), set_weight


def store_past_snapshot_limit(monkeypatch):
    monkeypatch.setattr(snapshots, "_MAX_REFERENCES", 1)
    return store_in_closure(monkeypatch)


@pytest.mark.parametrize(
    "create_function",
    [
        store_in_global,
        store_in_closure,
        store_in_numpy_array,
        store_in_dataclass,
        store_in_class_attribute,
        store_in_imported_module,
        call_under_jit,
        call_under_cond,
        store_past_snapshot_limit,
    ],
)
def test_call_uses_current_values_and_compiles_once_for_each(create_function, monkeypatch, compilations):
    @RetracingJit
    def apply_function(function, value):
        return function(value)

    function, set_weight = create_function(monkeypatch)
    for weight in (5, 5, 20, 20, 5):
        set_weight(weight)
        assert apply_function(to_partial(function), 2) == 2 * weight
    assert compilations.count("jit(apply_function)") == 2
    set_weight(9)
    lowered = apply_function.trace(to_partial(function), jax.ShapeDtypeStruct((), jnp.int32)).lower()
    assert lowered.compile()(to_partial(function), jnp.int32(2)) == 18
    for weight in (20, 7):
        set_weight(weight)
        assert jax.vmap(functools.partial(apply_function, to_partial(function)))(jnp.ones(1, int)) == weight


def test_global_with_name_of_attribute_is_not_tracked(monkeypatch):
    snapshot = Snapshot([lambda observation: observation.WEIGHT])
    monkeypatch.setitem(globals(), "WEIGHT", 20)
    assert snapshot.is_current()


@pytest.mark.parametrize("transfer", [put_on_device, replicate_tree])
def test_numpy_leaf_is_transferred_with_current_values(transfer):
    weights = np.full(3, 5.0)
    jitted = jax.jit(lambda value: weights * value)  # its trace holds JAX's float32 copy
    assert jitted(1).tolist() == transfer(weights).tolist() == [5, 5, 5]
    weights[:] = 20
    assert transfer(weights).tolist() == [20, 20, 20]


def test_built_in_agents_and_learners_are_never_retraced(monkeypatch):
    monkeypatch.setattr(LeaguePPO, "start", lambda *_: None)
    agents = [bind_agent(load_agent(name), make_rules()) for name in FARM_AGENT_NAMES if name != "planner"]
    learners = [factory.create_farm_ppo(FarmSettings())[0], make_learner(HummingbirdSettings())]
    agents += [load_agent("planner").follower, *map(to_partial, BASELINE_AGENTS.values())]
    for built_in in (*agents, *learners):
        assert not Snapshot.from_structure(jax.tree.structure(built_in)).has_user_state


def buy_wheat_seeds(observation, count):
    order = jnp.where(observation.seeds[Item.WHEAT] < count, command(Trade.BUY_SEED, Item.WHEAT), 0)
    return Commands(units=jnp.zeros(1, int), orders=order[None])


def play_against_pass(agent):
    return play(agent, load_agent("pass"), fresh_fixtures(2)).money[:, 0].tolist()


def test_play_uses_current_values_and_compiles_only_changed_agents(tmp_path, compilations):
    def agent(observation, key):
        return buy_wheat_seeds(observation, int((tmp_path / "count").read_text()))

    (tmp_path / "count").write_text("5")
    assert play_against_pass(agent) == [2950, 2950]
    compilations.clear()
    assert play_against_pass(agent) == [2950, 2950]
    assert not compilations
    (tmp_path / "count").write_text("20")
    assert play_against_pass(agent) == [2800, 2800]


def test_play_uses_current_static_fields_of_stateful_agent():
    class Buyer(Remembering):
        counts: list = struct.field(pytree_node=False)

        def begin(self, observation):
            return jnp.int32(self.counts[0])

        def act(self, memory, observation, key):
            return memory, buy_wheat_seeds(observation, memory)

    buyer = Buyer([5])
    assert play_against_pass(buyer) == [2950, 2950]
    buyer.counts[0] = 20
    assert play_against_pass(buyer) == [2800, 2800]


def test_fly_uses_current_values(monkeypatch):
    monkeypatch.setattr(flights, "BLOCK_SIZE", 8)
    action, levels = np.zeros(5, np.float32), flights.layouts(0, 3, 0.1)

    def constant_agent(observation, key):
        return action

    assert flights.fly(constant_agent, Senses(), levels).height < 3
    action[1] = 1
    assert flights.fly(constant_agent, Senses(), levels).height > 3  # at the ceiling


@pytest.mark.parametrize("update", [lambda learner, state: learner.update(state), compiled_update])
def test_ppo_uses_current_reward(archery, update):
    learner, rewards = archery(), {"step": 1.0}

    class ConstantRewardEnv(type(learner.env.env)):
        def step(self, state, action):
            state, outcome = super().step(state, action)
            return state, outcome.replace(reward=jnp.full_like(outcome.reward, rewards["step"]))

    learner = learner.create(ConstantRewardEnv(), learner.policy, learner.settings)
    state, metrics = update(learner, replicate_for_donation(learner.start(jax.random.key(0))))
    assert metrics.reward == 1
    with jax.no_tracing():
        state, _ = update(learner, state)
    rewards["step"] = 3.0
    _, metrics = update(learner, state)
    assert metrics.reward == 3


def test_learner_accepts_legacy_key(archery):
    learner = archery()
    chex.assert_trees_all_equal(learner.start(jax.random.PRNGKey(0)), learner.start(jax.random.key(0)))


def test_cloning_uses_current_teacher(archery):
    learner, teacher_action = archery(), np.zeros((), np.float32)

    class StudentPolicy(type(learner.policy)):
        @nn.nowrap
        def imitate(self, observation, target):
            return {"aim": target}

    teacher = AgentTeacher(bind_agent(lambda observation, key: teacher_action, None))
    settings = CloningSettings(environments=4, rollout=4, minibatches=1, sequence=1, held_out=0, stagger=1)
    cloner = Cloner.create(learner.env.env, teacher, StudentPolicy(), settings)
    state = cloner.start(jax.random.key(0))
    _, metrics = cloner.update(state)
    assert metrics.loss < 5
    teacher_action[...] = 100
    _, metrics = cloner.update(state)
    assert metrics.loss > 4000  # about 100² / 2 nats
