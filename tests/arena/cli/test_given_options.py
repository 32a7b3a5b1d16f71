"""Detecting the settings that a command line gives."""

import pytest

from verdax.arena.cli.given_options import find_given_options
from verdax.arena.cli.training import DEFAULT_SETTINGS


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("ppo kaggriculture --out run --json", set()),
        ("ppo kaggriculture --seed 0 --at-once None", {"seed", "at_once"}),  # both at their defaults
        ("ppo kaggriculture --steps=5 --warm_up 3 --judge-every 7", {"steps", "warm_up", "judge_every"}),
        ("bc kaggriculture --games a b --no-winners --raw --ghosts", {"games", "winners", "raw", "ghosts"}),
        ("ppo kaggriculture --out=--init --unknown -1 --help", set()),
        ("script --generations 2", {"generations"}),
    ],
)
def test_given_options_are_found(arguments, expected):
    assert find_given_options(DEFAULT_SETTINGS, arguments.split()) == expected
