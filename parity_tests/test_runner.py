"""`Game`, the built-in agents and the loader, against the official runner itself."""

import json

import pytest

from verdax.agents.kaggriculture.baselines import pass_agent, starter_agent
from verdax.arena.match import play_match
from verdax.arena.parity import find_differences
from verdax.arena.parity.fuzzing import generate_tape
from verdax.arena.parity.reference import OfficialGame, import_official_package, import_official_rules
from verdax.envs.common.errors import VerdaxError
from verdax.envs.kaggriculture import Game, load_games, replay


def make_official_env(**configuration):
    return import_official_package().make("kaggriculture", configuration)


def test_game_observations_match_official_runner(tmp_path):
    configuration = {
        "episodeSteps": 80,
        "weedSpawnChance": 0.2,
        "actTimeout": 600,
    }  # so that no pause uses the time bank
    tape = generate_tape(5, configuration)
    received = {}

    def agent(observation):
        received[observation.step, observation.player] = json.loads(json.dumps(observation))
        return tape.actions[observation.step][observation.player] or {}

    env = make_official_env(**configuration, seed=tape.seed)
    env.run([agent, agent])

    game, reference = Game(configuration | {"seed": tape.seed}), OfficialGame(tape.seed, configuration)
    for step, actions in enumerate(tape.actions):
        assert not game.done
        for player in (0, 1):
            assert list(find_differences(game.observation(player), received[step, player])) == []
            assert list(find_differences(reference.observation(player), received[step, player])) == []
        game.step(actions)
        reference.step(actions)
    rewards = [seat.reward for seat in env.state]
    assert game.done
    assert game.money == rewards

    (tmp_path / "replay.json").write_text(env.render(mode="json"))
    assert replay(load_games([tmp_path])).money.tolist() == [rewards]


def test_official_agents_play_on_game():
    game, agent = Game({"seed": 3}), import_official_rules().agents["starter"]
    while not game.done:
        game.step([agent(game.observation(player)) for player in (0, 1)])
    assert tuple(game.money) == play_match(starter_agent, starter_agent, 1, seed=3).results[0].money
    assert game.observation(1).farms[0].money == game.money[0]


def test_match_is_reproducible_on_official_engine():
    agents = import_official_rules().agents
    for result in play_match(starter_agent, pass_agent, 4, seed=11).results:
        game, seat_order = OfficialGame(result.seed, {}), 1 - 2 * result.seat
        names = ("starter", "pass")[::seat_order]
        while not game.done:
            game.step([agents[name](game.observation(seat)) for seat, name in enumerate(names)])
        assert result.money == tuple(farm["money"] for farm in game.observation(0)["farms"])[::seat_order]


@pytest.mark.parametrize("episode_steps", [1, 2])
def test_shortest_seasons_have_one_transition(episode_steps):
    env, game = make_official_env(episodeSteps=episode_steps), Game({"episodeSteps": episode_steps})
    assert not env.done
    assert not game.done
    env.step([{}, {}])
    game.step([{}, {}])
    assert env.done
    assert game.done


SHED_COMMANDS = [
    [op, item, amount]
    for op in ("PICKUP", "PLACE")
    for item in ("WHEAT", "COW", ["WHEAT"])
    for amount in ("many", None, float("inf"), 0, 1)
]
UNIT_COMMANDS = [
    *SHED_COMMANDS,
    [["NORTH"]],
    [{}],
    ["PLANT", ["WHEAT"]],
    ["PLANT"],
    ("NORTH",),
    ["WATER", []],
]
ORDERS = [
    [op, item, amount]
    for op in ("SELL", "BUY_PRODUCT", "BUY_SEED", "BUY_ANIMAL")
    for item in ("WHEAT", ["WHEAT"])
    for amount in (float("inf"), "many", 0, 1)
]
MALFORMED_ACTIONS = [
    *({"farmer": command} for command in UNIT_COMMANDS),
    *({"hands": [command]} for command in UNIT_COMMANDS),
    *({"market": [order]} for order in ORDERS),
    {"market": [[]] * 10 + [["SELL", "WHEAT", float("inf")]]},
]


@pytest.mark.parametrize("first_command", ["PASS", "NORTH", "BUILD_PASTURE"])
def test_game_raises_exactly_where_official_engine_raises(first_command):
    initial_game = OfficialGame(0, {})
    initial_game.step([{}, {"farmer": [first_command]}])
    error_count = 0
    for action in MALFORMED_ACTIONS:
        official, game = OfficialGame(0, {}), Game({"seed": 0})
        for engine in (official, game):
            engine.step([{}, {"farmer": [first_command]}])
        try:
            official.step([{}, action])
        except (TypeError, ValueError, OverflowError):
            error_count += 1
            with pytest.raises(
                VerdaxError, match="Game with seed 0, step 1, player 1: the official engine raises"
            ):
                game.step([{}, action])
            official = initial_game
        else:
            game.step([{}, action])
        assert game.observation(1) == official.observation(1), action
    assert 10 < error_count < len(MALFORMED_ACTIONS) - 10
