"""Saved replay files, against those that the official runner writes."""

import json
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from verdax.agents.kaggriculture.baselines import pass_agent, starter_agent
from verdax.agents.kaggriculture.training.demonstrations import Reruns
from verdax.arena.fixtures import fresh_fixtures, recorded_fixtures
from verdax.arena.games import RecordedPlayer, attach_ghosts, play
from verdax.arena.parity import find_differences
from verdax.arena.parity.fuzzing import generate_tape
from verdax.arena.parity.reference import import_official_package
from verdax.arena.replay_files import ReplayFiles
from verdax.arena.submissions import Failure
from verdax.envs.common.errors import VerdaxError
from verdax.envs.common.trees import index_tree
from verdax.envs.kaggriculture import (
    Commands,
    Game,
    Item,
    Recording,
    Trade,
    command,
    load_games,
    to_observation,
)
from verdax.envs.kaggriculture.replays.loading import import_games, read_tapes
from verdax.envs.kaggriculture.replays.recordings import replay as replay_games
from verdax.envs.kaggriculture.replays.tapes import Tape

GHOST, VERBATIM = RecordedPlayer.GHOST, RecordedPlayer.VERBATIM
SHORT_GAME = {"episodeSteps": 30}
SHORT_DAYS = SHORT_GAME | {"turnsPerDay": 4, "weedSpawnChance": 0.1, "townShopUnlockInterval": 1}
STEP_COUNT = 29


def play_and_save(directory, first, second, fixtures, names=("Zoë", "農場"), game=0):
    replay_files = ReplayFiles(directory, fixtures, names, [game])
    return replay_files.paths[game], play(first, second, fixtures, replay_files)


def run_official_game(replay, agents):
    """Return the official replay of `agents` on the seed of `replay`, with that one's `id` and `info`."""
    env = import_official_package().make("kaggriculture", SHORT_GAME | {"seed": replay["info"]["seed"]})
    env.run(agents)
    return env.toJSON() | {"id": replay["id"], "info": replay["info"]}


def load_through_dataset(path):
    import_games(path, path.with_suffix(".bin"))
    (recording,) = load_games(path.with_suffix(".bin"))
    return recording


def assert_state_matches_step(state, saved_step, configuration):
    for player, entry in enumerate(saved_step):
        observation = to_observation(state, player, configuration)
        assert {key: observation[key] for key in entry["observation"]} == entry["observation"]


def test_saved_game_equals_official_replay_and_loads(tmp_path):
    recording = Recording.from_tape(generate_tape(3, SHORT_GAME), "generated")
    fixtures = recorded_fixtures([recording] * 2, None, pinned=False)
    fixtures[1] = replace(fixtures[1], seat=1)
    path, results = play_and_save(tmp_path / "new", starter_agent, VERBATIM, fixtures, game=1)
    replay = json.loads(path.read_text())

    def get_saved_action(observation):
        return replay["steps"][observation.step + 1][observation.player]["action"]

    assert json.dumps(replay) == json.dumps(run_official_game(replay, [get_saved_action, "starter"]))
    env = import_official_package().make(
        "kaggriculture", replay["configuration"], replay["info"], replay["steps"]
    )
    assert (env.done, env.toJSON()["steps"]) == (True, replay["steps"])
    (loaded,) = load_games(path.parent)
    assert (loaded.players, list(loaded.rewards)) == (("農場", "Zoë"), results.money[1, ::-1].tolist())


@pytest.mark.parametrize("crash_steps", [(4, None), (4, 9), (0, None)])
def test_saved_crashes_equal_official_replay(tmp_path, crash_steps):
    fixtures = fresh_fixtures(1, configuration=SHORT_GAME)
    results = play(pass_agent, pass_agent, fixtures)
    results.failures = {
        (0, side): Failure(step, "raised") for side, step in enumerate(crash_steps) if step is not None
    }
    game = Game(SHORT_GAME | {"seed": 0})
    states = [jax.device_get(game.state)]
    while not game.done:
        game.step([{}, {}])
        states.append(jax.device_get(game.state))
    commands = np.zeros((STEP_COUNT, 2, game.rules.max_units + game.rules.max_orders), np.int32)
    replay_files = ReplayFiles(tmp_path, fixtures, ("a", "b"))
    replay_files.save_game(results, 0, states, commands)

    def pass_until_crash(observation):
        if observation.step == crash_steps[observation.player]:
            raise RuntimeError
        return {"farmer": ["PASS"], "hands": [], "market": []}

    replay = json.loads(replay_files.paths[0].read_text())
    assert list(find_differences(replay, run_official_game(replay, [pass_until_crash] * 2))) == []
    assert load_games(tmp_path)[0].crashes == crash_steps


def test_game_with_pinned_luck_loads_and_replays(tmp_path):
    unpinned = Recording.from_tape(generate_tape(3, SHORT_DAYS), "generated")
    path, results = play_and_save(
        tmp_path, VERBATIM, VERBATIM, recorded_fixtures([unpinned], None, pinned=True)
    )
    steps, pinned = json.loads(path.read_text())["steps"], load_through_dataset(path)
    assert_state_matches_step(Game.from_recording(pinned, 21).state, steps[21], pinned.configuration)

    # In one batch, the pinned and the unpinned recording of a seed each keep their own shops.
    replayed = play(GHOST, GHOST, recorded_fixtures([pinned, unpinned], None))
    assert replayed.shops[0].tolist() == results.shops[0].tolist() != replayed.shops[1].tolist()
    assert replayed.money[0].tolist() == results.money[0].tolist()

    env = Reruns.from_seats([(pinned, 0)], held_out_environments=0)
    env_state = env.reset(jax.random.split(jax.random.key(0), 1))
    env_state, _ = jax.lax.scan(
        lambda state, _: (env.step(state, None)[0], None), env_state, length=STEP_COUNT
    )
    assert_state_matches_step(index_tree(env_state.game, (..., 0)), steps[-1], pinned.configuration)
    with pytest.raises(VerdaxError, match=r"official engine cannot repeat it, .* pinned"):
        list(read_tapes(path))


@pytest.mark.parametrize("pinned", [False, True])
def test_game_with_ghost_on_credit_loads(tmp_path, pinned):
    # The ghost spends nearly all of its money on wheat, whose price rises if its opponent buys too.
    purchase = {"market": [["BUY_PRODUCT", "WHEAT", 100]]}
    sale = {"market": [["SELL", "WHEAT", 100]]}
    actions = [({}, purchase), ({}, sale), *[({}, {})] * (STEP_COUNT - 2)]
    recording = Recording.from_tape(Tape(seed=1, configuration=SHORT_DAYS, actions=actions), "original")
    fixtures = attach_ghosts(recorded_fixtures([recording], None, pinned))
    path, _ = play_and_save(tmp_path / "a", pass_agent, GHOST, fixtures, ("a", None))
    (loaded,) = load_games(path)
    assert (loaded.players, loaded.on_credit) == (("a", "player 1"), False)

    def buy_wheat(observation, key):
        """It cannot pay for its whole order, and must not borrow when the game is loaded."""
        is_first_step = (observation.day == 0) & (observation.hour == 0)
        order = command(Trade.BUY_PRODUCT, Item.WHEAT, 100) * is_first_step
        return Commands(units=jnp.zeros(1, int), orders=order[None])

    path, results = play_and_save(tmp_path / "b", buy_wheat, GHOST, fixtures)
    loaded = load_through_dataset(path)
    assert loaded.on_credit and results.peak_debt[0, 1] > 0
    assert replay_games([loaded]).money.tolist() == results.money.tolist()
    replayed = play(GHOST, GHOST, recorded_fixtures([loaded], None))
    assert replayed.money.tolist() == results.money.tolist()
    assert replayed.peak_debt.tolist() == results.peak_debt.tolist()
    with pytest.raises(VerdaxError, match="on credit, so it cannot be cloned"):
        Reruns.from_seats([(loaded, 0)], held_out_environments=0)


def test_invalid_outputs_are_rejected_before_play(tmp_path):
    fixtures = fresh_fixtures(2, configuration=SHORT_GAME)
    existing_file = ReplayFiles(tmp_path, fixtures, ("a", "b")).paths[1]
    existing_file.write_text("existing")
    for directory, games, cause in [
        (tmp_path, None, "exists"),
        (tmp_path, [2], "no game 2"),
        (existing_file, [0], "exists"),
    ]:
        with pytest.raises(VerdaxError, match=cause):
            ReplayFiles(directory, fixtures, ("a", "b"), games)
    play(pass_agent, pass_agent, fixtures, ReplayFiles(tmp_path, fixtures, ("a", "b"), overwrite=True))
    assert len(load_games(tmp_path)) == 2
