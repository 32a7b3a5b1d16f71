"""Players that are called on the observations of a `Game`, against the same players in a match."""

import jax
import jax.numpy as jnp
import pytest

from verdax.agents.agent import Remembering
from verdax.agents.kaggriculture.baselines import pass_agent, random_agent
from verdax.agents.kaggriculture.planner.agent import Planner
from verdax.arena.bound_players import bind_player
from verdax.arena.diary import Diary
from verdax.arena.fixtures import fresh_fixtures
from verdax.arena.games import RecordedPlayer
from verdax.arena.parity.reference import import_official_package
from verdax.arena.submissions import load_submission
from verdax.envs.common.errors import VerdaxError
from verdax.envs.kaggriculture import Commands, Game, Item, Recording, Trade, command, to_observation
from verdax.envs.kaggriculture.replays.tapes import Tape

SHORT_SEASON = {"episodeSteps": 30}
PASS = {"farmer": ["PASS"], "hands": [], "market": []}
# It has globals and random numbers. Its use of `sys.stdout.buffer` restarts its process in step 9.
STATEFUL_SOURCE = """
import random, sys
turn_count = 0
def agent(obs):
    global turn_count
    turn_count += 1
    if obs.step == 9:
        sys.stdout.buffer.write(b"bytes")
    if obs.step == 27:
        raise KeyError("EGGS")
    return {"market": [["BUY_SEED", random.choice(["WHEAT", "CARROT"]), turn_count % 3]]}
"""


class CountingAgent(Remembering):
    """Buys a number of seeds that depends on its count of turns and on its key."""

    def begin(self, observation):
        return jnp.int32(0)

    def act(self, memory, observation, key):
        amount = 1 + memory % 3 + jax.random.randint(key, (), 0, 3)
        return memory + 1, Commands(jnp.zeros(1, int), command(Trade.BUY_SEED, Item.WHEAT, amount)[None])


class CountingPlanner(Planner):
    """Changes the count of its follower wherever the planner would revise its plans."""

    def revise_plans(self, rules, observations, plans, game_count):
        return plans + 1


@pytest.fixture
def submission(tmp_path):
    (tmp_path / "main.py").write_text(STATEFUL_SOURCE)
    return load_submission(tmp_path / "main.py")


def assert_game_equals_match(first, second):
    fixture = fresh_fixtures(2, seed=5, configuration=SHORT_SEASON)[1]
    game = Game(SHORT_SEASON | {"seed": 5})
    observations = []
    with bind_player(second, game) as seat_0, bind_player(first, game) as seat_1:
        while not game.done:
            game.step([seat_0(game.observation(0)), seat_1(game.observation(1))])
            observations.append([game.observation(0), game.observation(1)])
    assert observations == [
        [to_observation(state, seat, game.configuration) for seat in (0, 1)]
        for state in Diary.of(first, second, fixture).states[1:]
    ]
    assert max(game.money) < 3000


def test_random_agent_and_planner_play_as_in_match():
    assert_game_equals_match(random_agent, CountingPlanner(CountingAgent()))


def test_submission_and_stateful_agent_play_as_in_match(submission, caplog):
    assert_game_equals_match(submission, CountingAgent())
    assert "failed in step 27: KeyError: 'EGGS'" in caplog.text


def test_one_function_plays_both_seats_and_starts_again_in_official_runner(submission):
    game = Game(SHORT_SEASON | {"seed": 5})
    with bind_player(submission, game) as agent:
        while not game.done:
            actions = [agent(game.observation(seat)) for seat in (0, 1)]
            agent(game.observation(0))["market"].clear()  # a repeated call, whose result is a copy
            assert agent(game.observation(0)) == actions[0]
            game.step(actions)
        assert actions == [PASS, PASS] and 'raise KeyError("EGGS")' in agent.get_log(1)
        env = import_official_package().make("kaggriculture", SHORT_SEASON | {"seed": 5})
        env.run([agent, agent])
    assert [player.reward for player in env.state] == game.money
    assert 'raise KeyError("EGGS")' in agent.get_log(1)  # after `close`


def test_recorded_player_repeats_its_actions_and_then_passes():
    action = {"farmer": ["NORTH"], "hands": [], "market": [["HIRE"]]}
    recording = Recording.from_tape(Tape(seed=1, configuration=SHORT_SEASON, actions=[({}, action)]), "tape")
    game = Game(SHORT_SEASON | {"seed": 1})
    agent = bind_player(RecordedPlayer.GHOST, game, recording)
    assert [agent(game.observation(seat)) for seat in (0, 1)] == [PASS, action]
    game.step([{}, action])
    assert agent(game.observation(1)) == PASS


def test_invalid_arguments_report_cause():
    game = Game(SHORT_SEASON)
    with pytest.raises(VerdaxError, match="load_player"):
        bind_player("script", game)
    with pytest.raises(VerdaxError, match="needs a `recording`"):
        bind_player(RecordedPlayer.GHOST, game)
    with pytest.raises(VerdaxError, match="Invalid observation: 'day' is missing"):
        bind_player(pass_agent, game)({"player": 0})
