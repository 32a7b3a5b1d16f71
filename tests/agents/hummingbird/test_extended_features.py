"""The optional inputs of the bird's network, and the conversion of weights to them."""

import chex
import jax
import numpy as np

from verdax.agents.hummingbird.extended_features import estimate_inward_axis
from verdax.agents.hummingbird.network import (
    CRITIC_FEATURE_SIZE,
    BirdPolicy,
    extend_features,
    has_extended_features,
    set_action_std,
)
from verdax.agents.hummingbird.roster import load_trained_weights
from verdax.agents.policy import decide
from verdax.envs.hummingbird.vectors import Vector

INPUTS = np.sin(np.arange(53, dtype=np.float32)) / 4, np.ones(CRITIC_FEATURE_SIZE, np.float32)


def test_estimated_axis_is_the_true_axis_or_its_lower_mirror_image():
    vectors = np.random.default_rng(0).normal(size=(3, 200, 3))
    forward, direction, axis = vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)
    alignments = np.stack([(direction * axis).sum(axis=1), (forward * axis).sum(axis=1)], axis=1)
    in_plane, out_of_plane = jax.jit(jax.vmap(estimate_inward_axis))(
        Vector(*forward.T), Vector(*direction.T), alignments
    )
    normal = np.cross(forward, direction)
    mirrored = axis - 2 * normal * ((normal * axis).sum(axis=1) / (normal**2).sum(axis=1))[:, None]
    expected = np.where(axis[:, 1:2] < mirrored[:, 1:2], axis, mirrored)
    np.testing.assert_allclose((in_plane + out_of_plane).to_array(), expected, atol=5e-3)


def test_extended_weights_compute_the_same_action_and_value():
    [basic] = load_trained_weights("neural-v1").birds
    extended = extend_features(basic, 53)
    assert (has_extended_features(basic, 53), has_extended_features(extended, 53)) == (False, True)
    run_policy = jax.jit(lambda policy, weights: decide(policy, weights, INPUTS)[:2], static_argnums=0)
    chex.assert_trees_all_close(
        run_policy(BirdPolicy(extended_features=True), extended), run_policy(BirdPolicy(), basic), atol=1e-4
    )


def test_action_std_is_set():
    weights = set_action_std(load_trained_weights("neural-v1").birds[0], 0.3)
    entropies = jax.jit(lambda: decide(BirdPolicy(), weights, INPUTS).entropies)()
    np.testing.assert_allclose(entropies, np.log(2 * np.pi * np.e * 0.3**2) / 2, atol=1e-5)
