"""Taking over a recording in the middle of a day, against the official engine."""

from dataclasses import replace

import jax.numpy as jnp
import pytest

from verdax.agents.agent import Remembering
from verdax.agents.kaggriculture.baselines import pass_agent
from verdax.agents.kaggriculture.planner.agent import Planner
from verdax.arena.fixtures import fresh_fixtures, recorded_fixtures
from verdax.arena.games import RecordedPlayer, play
from verdax.arena.host import load_player
from verdax.arena.parity.reference import OfficialGame
from verdax.envs.common.errors import VerdaxError
from verdax.envs.kaggriculture import Commands, Item, Recording, Trade, command

GHOST = RecordedPlayer.GHOST
STEP_COUNT = 719

# Its orders depend on the whole history of its observations, so any missing or stale field changes its money.
STATEFUL_SOURCE = """
history = []

def agent(obs):
    farm = obs["farms"][obs["player"]]
    history.append(obs["step"] + obs["hour"] + len(farm["hands"]) + sum(obs["private"]["seeds"].values()))
    trade = "BUY_PRODUCT" if len(history) % 2 else "SELL"
    return {"market": [[trade, "WHEAT", 1 + sum(history) % 5]]}
"""


class TurnCounter(Remembering):
    """Sells all its wheat, and buys 1, 2 and 3 seeds in its first three turns."""

    def begin(self, observation):
        return jnp.int32(1)

    def act(self, memory, observation, key):
        purchase = jnp.where(memory <= 3, command(Trade.BUY_SEED, Item.WHEAT, memory), 0)
        orders = jnp.array([command(Trade.SELL, Item.WHEAT, 100), purchase])
        return memory + 1, Commands(units=jnp.zeros(1, int), orders=orders)


@pytest.fixture(scope="module")
def tape(recorded_games):
    return recorded_games[0].tape


@pytest.fixture(scope="module")
def recordings(tape):
    return [Recording.from_tape(tape, "game")]


def play_official_takeover(tape, from_step, choose_actions):
    """Return the final money, by seat, if `choose_actions(game)` replaces `tape` from `from_step` on."""
    game = OfficialGame(tape.seed, tape.configuration)
    for step in range(STEP_COUNT):
        game.step(tape.actions[step] if step < from_step else choose_actions(game))
    return [farm["money"] for farm in game.observation(0)["farms"]]


@pytest.mark.parametrize(("from_step", "fuse_agents"), [(1, False), (23, False), (61, True), (718, False)])
def test_stateful_agent_matches_official_engine(tape, recordings, from_step, fuse_agents):
    def choose_actions(game):
        turn = game.observation(0)["step"] - from_step + 1
        return {}, {"market": [["SELL", "WHEAT", 100], ["BUY_SEED", "WHEAT", turn if turn <= 3 else 0]]}

    fixtures = recorded_fixtures(recordings, "Zoë", pinned=False, from_step=from_step)
    results = play(TurnCounter(), pass_agent, fixtures, fuse_agents=fuse_agents)
    assert results.money[0, ::-1].tolist() == play_official_takeover(tape, from_step, choose_actions)
    assert results.counters.orders[0].tolist() == [STEP_COUNT - from_step + min(3, STEP_COUNT - from_step), 0]


def test_stateful_submission_matches_official_engine(tape, recordings, tmp_path):
    from_step, namespace = 61, {}
    exec(STATEFUL_SOURCE, namespace)
    expected = play_official_takeover(
        tape, from_step, lambda game: (namespace["agent"](game.observation(0)), {})
    )
    (tmp_path / "main.py").write_text(STATEFUL_SOURCE)
    fixtures = recorded_fixtures(recordings, "Ana", pinned=False, from_step=from_step)
    results = play(load_player(str(tmp_path / "main.py")), pass_agent, fixtures)
    assert not results.failures
    assert results.money[0].tolist() == expected


def test_ghosts_continue_to_recorded_money(tape, recordings):
    results = play(GHOST, GHOST, recorded_fixtures(recordings, "Ana", from_step=61))
    assert results.money[0].tolist() == list(tape.rewards)
    assert not results.collapsed.any()


def test_planner_plans_before_its_first_turn(recordings):
    calls = []

    class LoggingPlanner(Planner):
        def revise_plans(self, rules, observations, memories, game_count):
            calls.append((int(observations.day[0]), int(observations.hour[0])))
            return memories

    play(LoggingPlanner(TurnCounter()), GHOST, recorded_fixtures(recordings, "Ana", from_step=28 * 24 + 5))
    assert calls == [(28, 5), (29, 0)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"from_step": 719}, "steps 0 to 718, not 719"),
        ({"from_step": -1}, "from_step must be at least 0"),
        ({"from_step": 5, "from_day": 1}, "not both"),
        ({"configuration": {"weedSpawnChance": 0.005}}, "to 0.005, but game was recorded with 0.2"),
        ({"configuration": {"marketParams": {"EGG": {"base": 1}}}}, "marketParams .* recorded with {}"),
        ({"configuration": {"seed": 9}}, "seed to 9, but game was recorded with 0"),
        ({"configuration": {"boardsize": 10}}, "unknown field `boardsize`"),
    ],
)
def test_recorded_fixtures_reject_invalid_options(recordings, options, message):
    with pytest.raises(VerdaxError, match=message):
        recorded_fixtures(recordings, "Ana", **options)


def test_recorded_fixtures_accept_equivalent_configuration(recordings):
    configuration = {"startingMoney": 3000.0, "boardSize": None, "marketParams": {"EGG": {"base": 50}}}
    (fixture,) = recorded_fixtures(recordings, "Ana", configuration=configuration)
    assert fixture.configuration.weed_spawn_chance == 0.2


def test_recording_that_ends_before_takeover_is_skipped(recordings):
    truncated = replace(recordings[0], name="truncated", commands=recordings[0].commands[:61])
    fixtures = recorded_fixtures([truncated, *recordings], "Ana", from_step=61)
    assert [fixture.name for fixture in fixtures] == ["game"]


def test_fresh_fixtures_reject_conflicting_seed():
    assert fresh_fixtures(1, 7, configuration={"seed": 7})[0].seed == 7
    with pytest.raises(VerdaxError, match="seed to 7, but the first seed is 0"):
        fresh_fixtures(1, configuration={"seed": 7})
