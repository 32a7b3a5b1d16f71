"""Level generators, on synthetic episodes whose optimal (r, c) is known."""

from functools import partial
from statistics import mode
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import Array

from verdax.agents.hummingbird import generators, island
from verdax.agents.hummingbird.curriculum import GENERATORS, _split_regret
from verdax.agents.hummingbird.generators import FEEDBACK_SIZE, FinishedEpisode
from verdax.agents.ppo import RolloutSummary
from verdax.agents.settings.hummingbird import IslandSettings
from verdax.envs.hummingbird.level import LayoutPenalties, Obstacles, Site, StartPose
from verdax.envs.hummingbird.reward import EpisodeResult

EPISODES_PER_UPDATE = 64


class StubLevel(NamedTuple):
    seed: Array
    radius: Array
    density: Array


@pytest.fixture(autouse=True)
def stub_level_generation(monkeypatch):
    """Replace levels with `StubLevel`, and sites with flat ones whose start depends on the seed's parity."""

    def generate_site(seed):
        start = StartPose(jnp.where(seed % 2, 6.0, -6.0), *jnp.zeros(4))
        return Site(seed, jnp.zeros((33, 33)), Obstacles(*jnp.zeros((4, 16))), start)

    monkeypatch.setattr(generators, "generate_level", StubLevel)
    monkeypatch.setattr(island, "generate_site", generate_site)
    monkeypatch.setattr(island, "plant_flowers", lambda site, *parameters: StubLevel(site.seed, *parameters))


def get_zeros(levels):
    return jnp.zeros(EPISODES_PER_UPDATE)


def train_generator(
    settings, update_count, collected=get_zeros, regret=get_zeros, success_rate=get_zeros, overlap=get_zeros
):
    """Return the levels proposed in the last four updates. Each callback maps levels to one outcome."""

    def run_update(generator, key):
        keys = jax.random.split(key, EPISODES_PER_UPDATE + 2)
        success_key, update_key, level_keys = keys[0], keys[1], keys[2:]
        levels, metadata = jax.vmap(partial(generator.propose_level, jnp.zeros(FEEDBACK_SIZE)))(level_keys)
        zeros = get_zeros(levels)
        has_failed = jax.random.uniform(success_key, (EPISODES_PER_UPDATE,)) >= success_rate(levels)
        result = EpisodeResult(
            radius=levels.radius,
            density=levels.density,
            planted=collected(levels) + has_failed,
            collected=collected(levels),
            nectar_fraction=zeros,
            collisions=zeros,
            first=zeros,
            decisions=zeros,
            reward=zeros,
            penalties=LayoutPenalties(overlap(levels), steep=zeros, uneven=zeros),
        )
        is_valid = jnp.ones(EPISODES_PER_UPDATE, bool)
        episodes = FinishedEpisode(is_valid, levels.seed, metadata, result, regret(levels))
        return generator.update(settings, episodes, 0.0, update_key), levels

    generator = GENERATORS[settings.generator].create(settings, jax.random.key(0))
    _, levels = jax.lax.scan(run_update, generator, jax.random.split(jax.random.key(1), update_count))
    return jax.tree.map(lambda leaf: np.asarray(leaf[-4:]).ravel(), levels)


def test_fixed_generator_varies_only_the_training_seed():
    seeds, radius, density = train_generator(IslandSettings("fixed", radius=4.5, density=0.25), 4)
    assert (set(radius), set(density), len(set(seeds))) == ({4.5}, {0.25}, 4 * EPISODES_PER_UPDATE)
    assert seeds.min() >= 2**31


def test_uniform_generator_covers_both_ranges():
    _, radius, density = train_generator(IslandSettings("uniform"), 4)
    assert [radius.min(), radius.max()] == pytest.approx([3, 11], abs=0.2)
    assert [density.min(), density.max()] == pytest.approx([0.1, 1], abs=0.02)


def test_hill_climbing_finds_the_maximum_and_damping_slows_it():
    def compute_objective(levels):
        return -((levels.radius - 9) ** 2) - (8 * (levels.density - 0.8)) ** 2

    levels = train_generator(IslandSettings("hill"), 200, collected=compute_objective)
    assert (mode(levels.radius), 8 * mode(levels.density)) == pytest.approx((9, 6.4), abs=0.3)
    damped = train_generator(IslandSettings("hill", damping=0.999), 200, collected=compute_objective)
    assert mode(damped.radius) == pytest.approx(7, abs=0.1)


@pytest.mark.parametrize(("penalties", "expected_density"), [(True, 0.1), (False, 1)])
def test_overlap_penalty_outweighs_the_reward_for_more_flowers(penalties, expected_density):
    levels = train_generator(
        IslandSettings("hill", penalties=penalties),
        200,
        collected=lambda levels: 14 * levels.density,
        overlap=lambda levels: levels.density / 2,
    )
    assert mode(levels.density) == pytest.approx(expected_density, abs=0.05)


def test_island_learns_to_condition_on_its_observation():
    def compute_objective(levels):
        optimal_radius = jnp.where(levels.seed % 2, 9, 5)
        return -((levels.radius - optimal_radius) ** 2)

    levels = train_generator(IslandSettings(), 400, collected=compute_objective)
    mean_radii = [levels.radius[levels.seed % 2 == parity].mean() for parity in (0, 1)]
    assert mean_radii == pytest.approx([5, 9], abs=0.4)


def test_prioritized_replay_samples_high_regret_levels():
    levels = train_generator(IslandSettings("plr"), 60, regret=lambda levels: levels.radius)
    assert np.mean(levels.radius > 10) == pytest.approx(0.5 + 0.5 / 8, abs=0.08)


def test_learnability_replay_samples_levels_with_uncertain_outcome():
    def compute_success_rate(levels):
        return jnp.where(levels.radius < 6, 1, 0.5 * (levels.radius < 8))

    levels = train_generator(IslandSettings("sfl"), 200, success_rate=compute_success_rate)
    assert np.mean((levels.radius > 6) & (levels.radius < 8)) > 0.5  # uniform sampling gives 0.25


def test_regret_is_split_between_finished_and_running_episodes():
    advantage = jnp.array([[1, -5, 2, 4]] * 3).T[..., None]
    ended = jnp.array([[0, 0, 0, 0], [0, 0, 1, 0], [1, 0, 0, 1]], bool).T
    finished, running = _split_regret(jnp.full(3, 10), RolloutSummary(advantage, ended, None, None))
    assert (finished.tolist(), running.tolist()) == ([0, 13, 6], [17, 4, 0])
