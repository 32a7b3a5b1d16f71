"""Advantage estimation, and PPO on a task whose optimal policy and values are known."""

import chex
import jax
import jax.numpy as jnp
import pytest

from verdax.agents.common.ensemble import Ensemble
from verdax.agents.policy import decide
from verdax.agents.ppo import compute_gae
from verdax.envs.common.errors import VerdaxError
from verdax.envs.common.trees import index_tree


@pytest.mark.parametrize("estimate_advantages", [compute_gae, jax.jit(compute_gae)])
def test_gae_matches_worked_example(estimate_advantages):
    # The TD errors are 1, 0.5, 4 and 0.5. Each adds a quarter of the next advantage of its episode.
    rewards, values, next_values = jnp.array([[1, 2.5, 3, 0.5], [1, 2, 1, 4], [2, 0, 4, 8]])
    ended = jnp.array([False, True, False, False])
    advantages = estimate_advantages(rewards, values, next_values, ended, 0.5, 0.5)
    assert advantages.tolist() == [1.125, 0.5, 4.125, 0.5]


# The optimal reward is 1 per step. At discount 1/2, the mean return over four steps is 1.53 with termination.
@pytest.mark.parametrize(("truncates", "min_value", "max_value"), [(False, 1.3, 1.65), (True, 1.9, 2.05)])
def test_ppo_converges_and_bootstraps_only_after_truncation(archery, truncates, min_value, max_value):
    learner = archery(truncates)
    state = learner.start(jax.random.key(0))
    for _ in range(learner.total_updates):
        state, metrics = learner.update(state)
    assert metrics.episodes == 64
    for target in (-0.6, 0.6):
        decision = decide(learner.policy, state.weights, jnp.array([target]))
        assert decision.action == pytest.approx(target, abs=0.05)
        assert min_value < decision.value < max_value


def test_frozen_head_gets_no_policy_gradient(archery):
    learner = archery(entropy_weight=0.0).replace(frozen_heads=("aim",))
    initial_state = learner.start(jax.random.key(0))
    state, _ = learner.update(initial_state)
    before, after = initial_state.weights["params"], state.weights["params"]
    chex.assert_trees_all_equal(before["Dense_0"], after["Dense_0"])
    # The critic still learns: with a standard deviation of 1, the mean reward is negative.
    assert after["Dense_1"]["bias"] < before["Dense_1"]["bias"]


def test_advantage_clipping_does_not_bias_critic(archery):
    def get_value_loss(advantage_limit):
        learner = archery(advantage_limit=advantage_limit, max_gradient_norm=1e9, minibatches=1)
        _, metrics = learner.update(learner.start(jax.random.key(0)))
        return metrics.value_loss

    assert get_value_loss(0.01) == get_value_loss(1000.0)


def test_changing_learning_rate_does_not_retrace(archery):
    state, _ = archery().update(archery().start(jax.random.key(0)))
    with jax.no_tracing():
        slow_state, _ = archery(learning_rate=1e-3).update(state)
        fast_state, _ = archery(learning_rate=1e-1).update(state)
    assert slow_state.weights["params"]["log_spread"] != fast_state.weights["params"]["log_spread"]


def test_staggered_episodes_are_excluded_from_metrics(archery):
    learner = archery(rollout=1, stagger=4)
    state = learner.start(jax.random.key(0))
    episode_counts = []
    for _ in range(8):
        state, metrics = learner.update(state)
        episode_counts.append(int(metrics.episodes))
    assert episode_counts == [0, 0, 0, 8, 8, 8, 8, 8]


@pytest.mark.parametrize(
    ("changes", "message"), [({"minibatches": 7}, r"minibatches \(7\)"), ({"discount": 1.5}, "discount")]
)
def test_invalid_settings_report_parameter(archery, changes, message):
    with pytest.raises(VerdaxError, match=message):
        archery(**changes)


def test_ensemble_members_match_independent_learners(archery):
    learner = archery(truncates=True, stagger=1, rollout=3)
    ensemble, keys = Ensemble(learner), jax.random.split(jax.random.key(0), 2)
    ensemble_state, _ = ensemble.update(ensemble.start(keys))
    for index, key in enumerate(keys):
        expected, _ = learner.update(learner.start(key))
        chex.assert_trees_all_close(index_tree(ensemble_state.weights, index), expected.weights, atol=1e-5)
