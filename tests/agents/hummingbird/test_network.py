"""The input features of the bird's network."""

import chex
import jax

from verdax.agents.hummingbird.network import _compute_features
from verdax.envs import make
from verdax.envs.hummingbird import Senses, generate_level

SHARED_FEATURE_COUNT = 15  # the orientation and the target


def test_orientation_and_target_features_are_equal_in_every_layout():
    state = make("hummingbird").reset_to(jax.jit(generate_level)(3, 7.0, 0.5))
    all_features = []
    for layout in ("obs53", "obs24", "course46"):
        [observation] = make("hummingbird", senses=Senses(layout)).observe(state)
        features, _ = _compute_features(observation)
        all_features.append(features)
    assert [len(features) for features in all_features] == [55, 42, 46]
    chex.assert_trees_all_close(*(features[:SHARED_FEATURE_COUNT] for features in all_features), atol=1e-3)
