"""The performance of the shipped birds and islands."""

import pytest

from verdax.agents.hummingbird.roster import SHIPPED_WEIGHTS_PATH, load_birds
from verdax.arena.hummingbird import fly, generate_suite, layouts


@pytest.mark.parametrize("name", ["neural", "neural-v1"])
def test_shipped_bird_clears_unseen_layouts(name):
    birds = load_birds(name)
    results = fly(birds.agents[0], birds.senses, layouts(range(5000, 5256), 7, 0.5))
    assert results.success.mean() >= 0.98  # 99%, minus the sampling error of 256 layouts
    assert results.collisions.mean() <= 0.35
    assert SHIPPED_WEIGHTS_PATH.stat().st_size < 2e6


@pytest.mark.parametrize("suite", ["blocked", "tilted"])
def test_shipped_bird_clears_the_suites(suite):
    birds = load_birds("neural")
    assert fly(birds.agents[0], birds.senses, generate_suite(suite)).success.mean() >= 0.9


def test_shipped_designer_outperforms_uniform_designs(command_line):
    report = command_line("eval", "island neural --layouts 16 --seed 5000 --no-suites --json")
    assert report["differences"]["uniform"]["reward"]["mean"] > 0
    assert report["means"]["shuffled"]["tilt"] == pytest.approx(report["means"]["island"]["tilt"])


def test_paper_island_outperforms_uniform_levels(command_line):
    report = command_line("eval", "island neural-v1 --layouts 8 --seed 5000 --no-suites --json")
    assert report["means"]["island"]["planted"] >= 10
    assert report["means"]["island"]["overlap"] < report["means"]["uniform"]["overlap"]
    assert report["differences"]["uniform"]["reward"]["mean"] > 0
