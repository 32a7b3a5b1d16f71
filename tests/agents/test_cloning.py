"""Cloning, fine-tuning and checkpoint selection for a recurrent policy, on a task with a known solution."""

import json
from dataclasses import replace
from types import SimpleNamespace

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from verdax.agents.agent import Remembering
from verdax.agents.cloning import Cloner
from verdax.agents.common.selection import Judge, SelectionResult
from verdax.agents.common.teachers import AgentTeacher
from verdax.agents.kaggriculture.training.league import LeaguePPO
from verdax.agents.policy import Categorical, Policy, decide
from verdax.agents.ppo import PPO, ReferencePolicy
from verdax.agents.runs import open_run, read_weights
from verdax.agents.settings.common import CloningSettings, PPOSettings
from verdax.agents.settings.farm import FarmCloning
from verdax.agents.training import train
from verdax.envs.contract import Environment, Outcome

SIZES = {"environments": 32, "rollout": 8, "sequence": 4, "minibatches": 2, "at_once": 64}
STEPS_PER_UPDATE = 256
CLONING_SETTINGS = CloningSettings(
    **SIZES, steps=100 * STEPS_PER_UPDATE, held_out=8, stagger=1, learning_rate=0.03
)


class RecallEnv(Environment):
    """One of three symbols is visible on the first of four steps. Choosing it earns 1 on each step."""

    @property
    def players(self):
        return 1

    def reset(self, key):
        symbol = jax.vmap(lambda key: jax.random.randint(key, (), 0, 3))(key)
        return {"symbol": symbol, "step": jnp.zeros_like(symbol), "errors": jnp.zeros_like(symbol)}

    def observe(self, state):
        return (jax.nn.one_hot(state["symbol"], 3) * (state["step"] == 0)[:, None])[:, None]

    def step(self, state, action):
        is_correct = action == state["symbol"][:, None]
        state = state | {"step": state["step"] + 1, "errors": state["errors"] + ~is_correct[:, 0]}
        reward = is_correct * 1.0
        return state, Outcome(reward, reward, state["step"] == 4, jnp.zeros(len(reward), bool))


class GRUPolicy(Policy):
    def setup(self):
        self.cell, self.actor, self.critic = nn.GRUCell(8), nn.Dense(3), nn.Dense(1)

    def __call__(self, observation, choose, memory):
        features = jnp.concatenate([observation, memory])
        value = self.critic(jax.lax.stop_gradient(features))[0]
        return choose("symbol", Categorical(self.actor(features))), value

    @nn.nowrap
    def blank_memory(self):
        return jnp.zeros(8)

    def remember(self, memory, observation, action):
        return self.cell(memory, observation)[0]

    @nn.nowrap
    def imitate(self, observation, target):
        return {"symbol": target}


class OffByOneAgent(Remembering):
    """Stores the visible symbol and always chooses the next one, so it never earns a reward."""

    def begin(self, observation):
        return observation.argmax()

    def act(self, memory, observation, key):
        return memory, (memory + 1) % 3


def create_cloner(**changes):
    stages = ("visible", 0), ("hidden", 1)
    settings = replace(CLONING_SETTINGS, **changes)
    return Cloner.create(RecallEnv(), AgentTeacher(OffByOneAgent()), GRUPolicy(), settings, stages)


def create_league():
    settings = PPOSettings(
        **SIZES, steps=40 * STEPS_PER_UPDATE, warm_up=STEPS_PER_UPDATE, stagger=0, anchor_weight=0.1
    )
    return LeaguePPO.create(RecallEnv(), GRUPolicy(), settings).replace(anchor_follows_incumbent=True)


def run_updates(learner, state, update_count):
    for _ in range(update_count):
        state, metrics = learner.update(state)
    return state, metrics


@jax.jit
def get_final_actions(weights):
    """Return the action at an episode's last step, for each of the three symbols."""
    policy = GRUPolicy()

    def get_final_action(first_observation):
        memory = policy.blank_memory()
        for observation in (first_observation, jnp.zeros(3), jnp.zeros(3)):
            memory = policy.apply(weights, memory, observation, None, method="remember")
        return decide(policy, weights, jnp.zeros(3), memory=memory).action

    return jax.vmap(get_final_action)(jnp.eye(3))


@pytest.fixture(scope="module")
def cloning_result():
    learner = create_cloner()
    return run_updates(learner, learner.start(jax.random.key(0)), 40)


@pytest.fixture
def cloned_weights(cloning_result):
    state, _ = cloning_result
    return state.weights


def test_clone_learns_targets_that_require_memory(cloning_result):
    state, metrics = cloning_result
    assert get_final_actions(state.weights).tolist() == [1, 2, 0]
    assert metrics.task["accuracy/symbol/hidden"] > 0.95
    _, (visible_count, hidden_count) = state.accuracy_counts["symbol"]
    assert hidden_count == pytest.approx(3 * visible_count)


@pytest.mark.parametrize(("dagger", "student_acts"), [(0.0, False), (1.0, True)])
def test_student_acts_only_with_dagger(dagger, student_acts):
    """The teacher is always wrong, so fewer errors than steps show that the untrained student acted."""
    learner = create_cloner(dagger=dagger, learning_rate=1e-9)
    state = learner.start(jax.random.key(0)).replace(updates=jnp.int32(60))
    episodes = state.actor_state.episodes
    # Episodes past their last step never end, so their error counts cover the whole rollout.
    episodes = episodes.replace(
        state=episodes.state | {"step": episodes.state["step"] + 5}, steps_left=episodes.steps_left + 99
    )
    state, _ = learner.update(state.replace(actor_state=state.actor_state._replace(episodes=episodes)))
    assert (state.actor_state.episodes.state["errors"] < 8).any() == student_acts


def test_held_out_episodes_do_not_affect_weights():
    learner = create_cloner()
    state = learner.start(jax.random.key(0)).replace(updates=jnp.int32(1))

    def train_with_wrong_targets(episode_count):
        teacher_memories = state.actor_state.teacher_memories.at[:episode_count].add(1)
        actor_state = state.actor_state._replace(teacher_memories=teacher_memories)
        next_state, _ = learner.update(state.replace(actor_state=actor_state))
        return np.concatenate(jax.tree.leaves(next_state.weights), axis=None)

    expected = train_with_wrong_targets(0)
    assert np.array_equal(train_with_wrong_targets(8), expected)
    assert not np.array_equal(train_with_wrong_targets(9), expected)


def test_warm_up_trains_only_critic_and_anchor_limits_fine_tuning(cloned_weights):
    def fine_tune(update_count, **changes):
        settings = PPOSettings(**SIZES, stagger=0, learning_rate=0.02, discount=0.5, entropy_weight=0.1)
        learner = PPO.create(RecallEnv(), GRUPolicy(), replace(settings, **changes))
        state = learner.start(jax.random.key(1))
        state = state.replace(weights=cloned_weights, anchor=ReferencePolicy(cloned_weights, state.memories))
        return run_updates(learner, state, update_count)

    state, metrics = fine_tune(3, warm_up=3 * STEPS_PER_UPDATE)
    assert metrics.value_loss > 0
    for name, params in state.weights["params"].items():
        is_unchanged = jax.tree.all(jax.tree.map(np.array_equal, params, cloned_weights["params"][name]))
        assert is_unchanged == (name != "critic")

    _, metrics = fine_tune(3, learning_rate=1e-12)
    assert metrics.divergence < 1e-9  # so the recomputed memories equal those of the rollout
    assert metrics.task["drift"] < 1e-9

    unanchored_state, _ = fine_tune(120)
    assert get_final_actions(unanchored_state.weights).tolist() == [0, 1, 2]
    anchored_state, _ = fine_tune(120, anchor_weight=10.0)
    assert get_final_actions(anchored_state.weights).tolist() == [1, 2, 0]


@pytest.mark.parametrize(("min_explained_variance", "warm_up_updates"), [(0.0, 1), (1.0, 10)])
def test_warm_up_ends_at_min_explained_variance_or_quarter_of_run(
    cloned_weights, min_explained_variance, warm_up_updates
):
    learner = create_league().replace(min_explained_variance=min_explained_variance)
    state = learner.start(jax.random.key(1), cloned_weights)
    warm_up_flags = []
    for _ in range(12):
        state, metrics = learner.update(state)
        warm_up_flags.append(int(metrics.task["warming_up"]))
    assert warm_up_flags == [1] * warm_up_updates + [0] * (12 - warm_up_updates)


def test_anchor_follows_promoted_weights(cloned_weights):
    learner = create_league()
    state, _ = run_updates(learner, learner.start(jax.random.key(1), cloned_weights), 5)
    chex.assert_trees_all_equal(state.anchor.weights, cloned_weights)
    judge = Judge(1, lambda *_: SelectionResult(True, {}))
    promoted_state, _ = judge.evaluate_candidate(state, update_incumbent=True)
    next_state, _ = learner.update(promoted_state)
    chex.assert_trees_all_equal(next_state.anchor.weights, state.weights)


def test_best_weights_are_last_promoted_candidate(tmp_path):
    candidates = []

    def compare_weights(candidate, incumbent):
        candidates.append(candidate)
        assert (incumbent is None) == (len(candidates) == 1)
        return SelectionResult(len(candidates) <= 2, {"money": 7.0})

    learner = create_cloner(steps=7 * STEPS_PER_UPDATE)
    judge = Judge(2 * STEPS_PER_UPDATE, compare_weights)
    with open_run(tmp_path, FarmCloning()) as run:
        state = train(learner, learner.start(jax.random.key(0)), run, judge=judge)
    chex.assert_trees_all_equal(read_weights(tmp_path, state.weights, "best"), candidates[1])
    records = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert [record.get("judged/promoted") for record in records] == [None, 1, None, 1, None, 0, 0]


def test_evaluation_at_deadline_does_not_affect_resumed_run(tmp_path, monkeypatch):
    learner = create_cloner(steps=7 * STEPS_PER_UPDATE)
    clock = SimpleNamespace(seconds=0.0, monotonic=lambda: clock.seconds)
    monkeypatch.setattr("verdax.agents.training.time", clock)

    def advance_clock(*_):
        clock.seconds += 1000

    def train_until(directory_name, deadline, promotions):
        def compare_weights(candidate, incumbent):
            advance_clock()
            return SelectionResult(promotions.pop(0), {})

        judge = Judge(4 * STEPS_PER_UPDATE, compare_weights)
        with open_run(tmp_path / directory_name, FarmCloning()) as run:
            initial_state = learner.start(jax.random.key(0))
            return train(learner, initial_state, run, judge=judge, deadline=deadline, report=advance_clock)

    interrupted = train_until("resumed", 7000, [True, True])
    assert interrupted.updates == 5
    chex.assert_trees_all_equal(interrupted.best, interrupted.weights)

    resumed = train_until("resumed", np.inf, [False])
    chex.assert_trees_all_equal(resumed, train_until("uninterrupted", np.inf, [True, False]))
    expected_metrics = (tmp_path / "uninterrupted/metrics.jsonl").read_text()
    assert (tmp_path / "resumed/metrics.jsonl").read_text() == expected_metrics
