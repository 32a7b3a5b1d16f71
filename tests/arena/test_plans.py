"""The game that `eval.py plan` selects."""

import pytest

from verdax.arena.plans import select_fixture


def test_fresh_game_has_configuration_and_position_of_match():
    fixture = select_fixture(7, (), None, 3, 0, {"episodeSteps": 49})
    assert (fixture.seed, fixture.seat, fixture.configuration.episode_steps) == (8, 1, 49)


def test_command_checks_day_against_configuration(command_line):
    with pytest.raises(SystemExit, match="days 0 to 1, not 2"):
        command_line("eval", 'plan --day 2 --configuration {"episodeSteps":49}')
