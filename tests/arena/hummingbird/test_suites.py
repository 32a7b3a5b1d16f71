"""The held-out suites: their pinned levels, and the two birds that bound their difficulty."""

import jax
import numpy as np
import pytest

from verdax.agents.hummingbird.roster import load_birds
from verdax.arena.hummingbird.flights import BLOCK_SIZE, rows
from verdax.arena.hummingbird.suites import SUITES, generate_suite
from verdax.arena.hummingbird.surveys import evaluate_birds
from verdax.envs.common.errors import VerdaxError
from verdax.envs.hummingbird.settings import FIRST_TRAINING_SEED

# Published results depend on these levels. If a change of the generator fails this test, keep the levels
# as they are instead of updating the checksums.
EXPECTED_CHECKSUMS = {
    "blocked": [-721.133, 157.129, -2.547, -54.575, -48.341],
    "tilted": [-1280.059, 357.612, -46.628, 205.251, -36.574],
}


def compute_checksums(levels):
    """A position-weighted sum of each part. Unlike a hash, it tolerates another processor's rounding."""
    flowers = jax.tree.map(lambda leaf: leaf[levels.flowers.present], levels.flowers)
    parts = [levels.heights, levels.obstacles, levels.start, flowers, (levels.radius, levels.density)]
    arrays = [np.concatenate(jax.tree.leaves(part), axis=None, dtype=float) for part in parts]
    return [(array * np.cos(np.arange(array.size) ** 2)).sum().item() for array in arrays]


@pytest.mark.parametrize("name", SUITES)
def test_suite_levels_are_pinned_and_held_out(name):
    levels = generate_suite(name)
    assert len(set(levels.seed)) == 512
    assert levels.seed.max() < FIRST_TRAINING_SEED
    assert (levels.flower_count == 14).all()
    assert compute_checksums(levels) == pytest.approx(EXPECTED_CHECKSUMS[name], abs=0.005)


@pytest.mark.parametrize("name", SUITES)
def test_pilot_clears_the_suite_and_the_version_1_bird_does_not(name, command_line):
    report = command_line("eval", f"hummingbird pilot --suite {name} --json")
    assert report["layouts"] == 512
    assert report["success"] >= 0.95
    assert (
        evaluate_birds(load_birds("neural-v1"), rows(generate_suite(name), slice(BLOCK_SIZE))).success < 0.3
    )


def test_unknown_suite_error_names_the_suites():
    with pytest.raises(VerdaxError, match="'steep'; expected blocked or tilted"):
        generate_suite("steep")
