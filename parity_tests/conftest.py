"""Fixtures for the parity tests: recorded games, and generated ones with our engine's states."""

from pathlib import Path

import pytest

from verdax.arena.parity.fuzzing import FUZZING_CONFIGURATIONS, generate_tape
from verdax.envs.kaggriculture import Recording
from verdax.envs.kaggriculture.replays.recordings import replay_states


@pytest.fixture(scope="session")
def shared_games():
    """The directory of recorded Kaggle games."""
    directory = Path(__file__).parents[2] / "shared" / "games"
    if not directory.is_dir():
        pytest.skip(f"{directory} does not exist")
    return directory


@pytest.fixture(scope="session")
def replay_tapes():
    """A function from tapes to (tape, our engine's state at every step) pairs."""

    def replay_tapes(tapes):
        states = dict(replay_states([Recording.from_tape(tape, "game") for tape in tapes]))
        return [(tape, states[index]) for index, tape in enumerate(tapes)]

    return replay_tapes


@pytest.fixture(scope="session")
def generated_games(replay_tapes):
    """Four generated games on the default board, with much starting money and a small shed."""
    configuration = FUZZING_CONFIGURATIONS["small shed"]
    return replay_tapes([generate_tape(seed, configuration) for seed in range(100, 104)])
