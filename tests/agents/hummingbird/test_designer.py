"""The designer, on synthetic episodes whose success probability is known."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from verdax.agents.hummingbird import designer
from verdax.agents.hummingbird.design_features import LEVEL_FEATURE_SIZE, compute_design_features
from verdax.agents.hummingbird.designer import Candidate, Designer, DesignerReward
from verdax.agents.hummingbird.generators import FEEDBACK_SIZE, FinishedEpisode
from verdax.agents.settings.hummingbird import IslandSettings
from verdax.envs.hummingbird.level import LayoutPenalties
from verdax.envs.hummingbird.reward import EpisodeResult

EPISODES_PER_UPDATE = 16
UPDATE_COUNT = 240
# The tilt at which the synthetic bird succeeds half of the time, in each update.
SKILLS = np.linspace(50, 110, UPDATE_COUNT, dtype=np.float32)
TILT_SCALE = 10  # degrees for each logit
SITE_EFFECT = 0.5  # logits by which an odd seed is easier and an even seed is harder


def get_site_effect(seed):
    return jnp.where(seed % 2, SITE_EFFECT, -SITE_EFFECT)


def observe_stub_candidate(reward, seed, design):
    """A level is its seed, and its penalty is 1 - evenness."""
    features, _ = compute_design_features(design)
    level_features = jnp.zeros(LEVEL_FEATURE_SIZE).at[0].set(get_site_effect(seed))
    return seed, Candidate(design, features, level_features, cost=1 - design.evenness)


@jax.jit
def train_designer(settings):
    """Return the seed, the design and the true success probability of each episode."""

    def run_update(generator, inputs):
        skill, key = inputs
        keys = jax.random.split(key, EPISODES_PER_UPDATE + 1)
        seeds, proposals = jax.vmap(generator.propose_level, (None, 0))(jnp.zeros(FEEDBACK_SIZE), keys[1:])
        design, zeros = proposals.candidate.design, jnp.zeros(EPISODES_PER_UPDATE)
        probability = jax.nn.sigmoid((skill - design.tilt) / TILT_SCALE + get_site_effect(seeds))
        success = jax.random.bernoulli(keys[0], probability)
        result = EpisodeResult(
            *[zeros] * 9, penalties=LayoutPenalties(zeros, zeros, uneven=1 - design.evenness)
        ).replace(planted=zeros + 1, collected=success, nectar_fraction=jnp.sqrt(probability))
        episodes = FinishedEpisode(zeros == 0, seeds, proposals, result, regret=zeros)
        return generator.update(settings, episodes, 0.0, key), (seeds, design, probability)

    generator = Designer.create(settings, jax.random.key(0))
    return jax.lax.scan(run_update, generator, (SKILLS, jax.random.split(jax.random.key(1), UPDATE_COUNT)))[1]


@pytest.fixture(autouse=True)
def stub_levels(monkeypatch):
    monkeypatch.setattr(designer, "TILT_LIMIT_RANGE", (1, 1))  # tilt is the synthetic bird's only difficulty
    monkeypatch.setattr(designer, "generate_site", lambda seed: seed)
    monkeypatch.setattr(designer, "observe_candidate", observe_stub_candidate)


# At a high target, failures are too few to follow the bird closely: the success rate is about 0.89.
@pytest.mark.parametrize(("target", "tolerance"), [(0.25, 0.07), (0.5, 0.07), (0.8, 0.12)])
def test_success_stays_near_the_target_while_the_bird_improves(target, tolerance):
    _, designs, probabilities = train_designer(IslandSettings("designer", target_success=target))
    _, *later_quarters = np.reshape(probabilities, (4, -1)).mean(axis=1)
    assert later_quarters == pytest.approx([target] * 3, abs=tolerance)
    _, early_tilt, _, late_tilt = np.reshape(designs.tilt, (4, -1)).mean(axis=1)
    assert late_tilt - early_tilt == pytest.approx(30, abs=8)  # the rise of SKILLS over half the run
    assert designs.evenness[-60:].mean() > 0.8


def test_easier_site_gets_harder_design():
    seeds, designs, _ = train_designer(IslandSettings("designer"))
    is_easy, excess_tilt = seeds[60:] % 2 == 1, (designs.tilt - SKILLS[:, None])[60:]
    assert excess_tilt[is_easy].mean() - excess_tilt[~is_easy].mean() > 1


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"objective": "learnability"}, [0, 0.64, 1, 0.64, 0]),
        ({"target_success": 0.5}, [0, 0.4, 1, 0.4, 0]),
        ({"target_success": 0.8}, [-3, -2, -0.5, 1, 0]),
    ],
)
def test_success_score(options, expected):
    reward = DesignerReward.from_settings(IslandSettings("designer", **options))
    np.testing.assert_allclose(reward.score_success(jnp.array([0, 0.2, 0.5, 0.8, 1])), expected, atol=1e-5)
