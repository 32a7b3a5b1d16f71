"""The match loop: ghosts, pinned luck, fused days and counters, against the official engine."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import msgspec
import numpy as np
import pytest

from verdax.agents.agent import Remembering
from verdax.agents.kaggriculture.baselines import pass_agent
from verdax.agents.kaggriculture.planner.agent import Planner
from verdax.arena.compare import Comparison
from verdax.arena.fixtures import fresh_fixtures, recorded_fixtures
from verdax.arena.games import RecordedPlayer, attach_ghosts, play
from verdax.arena.games.match_step import play_steps_with_agents
from verdax.arena.parity.reference import OfficialGame
from verdax.envs.common.errors import VerdaxError
from verdax.envs.kaggriculture import Commands, Item, Op, Recording, Trade, command, make_rules
from verdax.envs.kaggriculture.catalog import SHOPS
from verdax.envs.kaggriculture.configuration import Configuration
from verdax.envs.kaggriculture.luck import pinned_luck
from verdax.envs.kaggriculture.replays.recordings import pad_unit_rows

GHOST = RecordedPlayer.GHOST
STEP_COUNT = 719
TURNS_PER_DAY = 24
MAX_ORDERS = 10
PASS_BOTH = {}, {}


def build_coop(observation, key):
    """An agent that occupies one tile, which shifts the official random stream."""
    return Commands(units=jnp.array([command(Op.BUILD_COOP)]), orders=jnp.zeros(1, int))


def buy_wheat(observation, key):
    """An agent that raises the price of wheat."""
    return Commands(units=jnp.zeros(1, int), orders=jnp.array([command(Trade.BUY_PRODUCT, Item.WHEAT, 100)]))


class TapeFollower(Remembering):
    """Plays `commands` by a step counter in its memory, so a skipped or repeated turn changes the game."""

    commands: jax.Array  # [step, player, row]

    def begin(self, observation):
        return observation.day * TURNS_PER_DAY

    def act(self, memory, observation, key):
        rows = self.commands[memory, observation.player]
        return memory + 1, Commands(units=rows[:-MAX_ORDERS], orders=rows[-MAX_ORDERS:])


def create_fixtures(tape):
    return recorded_fixtures([Recording.from_tape(tape, "game")], "Ana")


def compute_wheat_cost(amount):
    game = OfficialGame(0, {"startingMoney": 100_000})
    game.step([{"market": [["BUY_PRODUCT", "WHEAT", amount]]}, {}])
    return 100_000 - int(game.observation(0)["farms"][0]["money"])


def assert_same_results(actual, expected):
    for name in ("money", "shops", "counter_totals", "daily_counters", "peak_debt", "collapsed"):
        np.testing.assert_array_equal(getattr(actual, name), getattr(expected, name), name)
    assert actual.failures == expected.failures


@pytest.fixture(scope="module")
def tapes(recorded_games):
    return [game.tape for game in recorded_games]


@pytest.fixture(scope="module")
def fixtures(tapes):
    """The recorded games with the first player in seat 1, selected by a decomposed form of its name."""
    recordings = [Recording.from_tape(tape, f"game {tape.seed}") for tape in tapes]
    return attach_ghosts(recorded_fixtures(recordings, "Zoe\N{COMBINING DIAERESIS}"))


def test_two_ghosts_reproduce_recorded_money(tapes, fixtures):
    results = play(GHOST, GHOST, fixtures)
    assert results.money.tolist() == [list(tape.rewards[::-1]) for tape in tapes]
    assert not results.collapsed.any()
    assert not results.peak_debt.any()


def test_ghost_with_padded_unit_rows_plays_alone(tapes, fixtures):
    ghosts, wide_rules = fixtures[0].ghosts, make_rules(max_units=32)
    padded_ghosts = ghosts._replace(
        commands=pad_unit_rows(ghosts.commands, wide_rules), work=pad_unit_rows(ghosts.work, wide_rules)
    )
    results = play(GHOST, GHOST, [replace(fixtures[0], ghosts=padded_ghosts)])
    assert results.money.tolist() == [list(tapes[0].rewards[::-1])]


def test_comparison_rejects_different_fixtures(fixtures):
    with pytest.raises(VerdaxError, match="same fixtures"):
        Comparison.of(play(GHOST, GHOST, fixtures[:1]), play(GHOST, GHOST, fixtures[1:2]))


def test_ghost_keeps_shops_and_work_only_with_pinned_luck(recorded_games, fixtures):
    shop_names = np.array(list(SHOPS))
    recorded_shops = [game.final_observation["town"]["unlocked_shops"] for game in recorded_games]
    work_counts = np.array([fixture.ghosts.work.sum(axis=(0, 2)) for fixture in fixtures])  # [game, seat]

    pinned = play(build_coop, GHOST, fixtures)
    assert shop_names[pinned.shops].tolist() == recorded_shops
    assert pinned.counters.repeated[:, 1].tolist() == work_counts[:, 0].tolist()

    # The empty tiles of seat 0 are drawn first, so any change there affects a ghost in seat 1.
    unpinned = play(build_coop, GHOST, [replace(fixture, pinned=False, seat=0) for fixture in fixtures])
    assert shop_names[unpinned.shops].tolist() != recorded_shops
    assert (unpinned.counters.repeated[:, 1] < work_counts[:, 1]).any()


def test_ghost_collapses_below_work_threshold(fixtures):
    def corrupt_ghost(fixture, failed_fraction):
        commands = fixture.ghosts.commands.copy()
        steps, rows = np.nonzero(fixture.ghosts.work[:, 0])
        first_failed = round(len(steps) * (1 - failed_fraction))
        steps, rows = steps[first_failed:], rows[first_failed:]
        is_unit_row = rows < 3
        commands[steps, 0, rows] = command(Op.FEED) * is_unit_row
        return replace(fixture, ghosts=fixture.ghosts._replace(commands=commands))

    results = play(pass_agent, GHOST, [corrupt_ghost(fixtures[0], 0.04), corrupt_ghost(fixtures[0], 0.06)])
    assert results.collapsed.tolist() == [[False, False], [False, True]]


def test_ghost_borrows_only_for_executed_purchases(record_game):
    purchases = {"market": [["BUY_PRODUCT", "WHEAT", 90], ["BUY_SEED", "MELON", 999], ["BUY_LAND"]]}
    tape, final_observation = record_game(5, [PASS_BOTH, ({}, purchases), *[PASS_BOTH] * (STEP_COUNT - 2)])
    assert final_observation["farms"][1]["unlocked_quadrants"] == ["NW"]
    results = play(buy_wheat, GHOST, create_fixtures(tape))

    # With ample money, the official engine gives the cost of the executed purchases at the raised price.
    reference = OfficialGame(5, tape.configuration | {"startingMoney": 100_000})
    melon_count = (3000 - compute_wheat_cost(90)) // 80
    opponent_wheat_count = next(amount for amount in range(101) if compute_wheat_cost(amount + 1) > 3000)
    reference.step([{"market": [["BUY_PRODUCT", "WHEAT", opponent_wheat_count]]}, {}])
    reference.step([{}, {"market": [["BUY_PRODUCT", "WHEAT", 90], ["BUY_SEED", "MELON", melon_count]]}])
    expected_money = reference.observation(0)["farms"][1]["money"] - 97_000
    assert expected_money < 0
    assert results.money[0, 1] == expected_money
    assert results.peak_debt[0, 1] == -expected_money
    assert not results.collapsed[0, 1]


def test_takeover_keeps_money_and_resets_counters(record_game, tapes, fixtures):
    recordings = [fixture.recording for fixture in fixtures]
    results = play(pass_agent, pass_agent, recorded_fixtures(recordings, "Ana", from_day=4))
    truncated_games = [record_game(tape.seed, tape.actions[: 4 * TURNS_PER_DAY]) for tape in tapes]
    assert results.money.tolist() == [list(game.tape.rewards) for game in truncated_games]
    assert not results.counters.commands.any()


def test_recorded_fixtures_reject_invalid_day_and_player(fixtures):
    with pytest.raises(VerdaxError, match="days 0 to 29, not 30"):
        recorded_fixtures([fixtures[0].recording], "Ana", from_day=30)
    with pytest.raises(VerdaxError, match=r"'Eva'.*'Ana' \(1 game\), 'Zoë'"):
        recorded_fixtures([fixtures[0].recording], "Eva")


@pytest.mark.parametrize("from_day", [0, 4, 29])
def test_fused_agents_match_official_engine_and_single_steps(tapes, fixtures, from_day):
    agent = TapeFollower(jnp.asarray(fixtures[0].recording.commands))
    takeover_step = TURNS_PER_DAY * from_day
    games = [
        replace(fixture, seat=seat, takeover_step=takeover_step) for fixture in fixtures for seat in (0, 1)
    ]
    fused = play(agent, GHOST, games, fuse_agents=True)
    rewards = list(tapes[0].rewards)
    assert fused.money[:2].tolist() == [rewards, rewards[::-1]]
    assert_same_results(fused, play(agent, GHOST, games, fuse_agents=False))


def test_fused_agents_compile_once_for_short_last_day_and_stop_at_fault(record_game, tapes):
    actions = tapes[0].actions[:709]
    tape = record_game(9, actions, {"episodeSteps": 710, "shedCapacity": 3}).tape
    games = create_fixtures(tape)

    def create_agent(actions):
        padded = msgspec.structs.replace(tape, actions=[*actions, *[PASS_BOTH] * (STEP_COUNT - len(actions))])
        return TapeFollower(jnp.asarray(Recording.from_tape(padded, "padded").commands))

    program_count = len(play_steps_with_agents._programs)
    assert play(create_agent(actions), GHOST, games, fuse_agents=True).money.tolist() == [list(tape.rewards)]
    faulty_agent = create_agent([*actions[:30], ({"farmer": [["WATER"]]}, {})])
    fused = play(faulty_agent, GHOST, games, fuse_agents=True)
    assert fused.failures[0, 0].step == 30
    assert_same_results(fused, play(faulty_agent, GHOST, games, fuse_agents=False))
    assert len(play_steps_with_agents._programs) <= program_count + 1


@pytest.mark.parametrize("fuse_agents", [True, False])
def test_planner_revises_plans_at_each_day_start(fixtures, fuse_agents):
    calls = []

    class RewindingPlanner(Planner):
        def revise_plans(self, rules, observations, memories, game_count):
            calls.append((int(observations.day[0]), int(observations.hour[0]), int(memories[0])))
            return memories - TURNS_PER_DAY

    planner = RewindingPlanner(TapeFollower(jnp.asarray(fixtures[0].recording.commands)))
    takeover_step = 27 * TURNS_PER_DAY
    play(planner, GHOST, [replace(fixtures[0], takeover_step=takeover_step)], fuse_agents=fuse_agents)
    assert calls == [(day, 0, takeover_step) for day in (27, 28, 29)]


def test_extracted_ghosts_equal_step_records(fixtures):
    executed, work = [], []

    class RecordingCallback:
        def on_step(self, step, state, record):
            if record is not None:
                executed.append(np.array(record.executed)[..., 0].T)
                work.append(np.array(record.work)[..., 0].T)

        def on_block_end(self, results):
            pass

    fixture = replace(fixtures[0], ghosts=None, pinned=False)
    verbatim = RecordedPlayer.VERBATIM
    play(verbatim, verbatim, [fixture], lambda rules, game_indices: RecordingCallback())
    np.testing.assert_array_equal(fixtures[0].ghosts.commands, executed)
    np.testing.assert_array_equal(fixtures[0].ghosts.work, work)


def test_recorded_crash_is_reported_as_failure(fixtures):
    crashed = replace(fixtures[0], recording=replace(fixtures[0].recording, crashes=(7, None)))
    assert play(GHOST, GHOST, [crashed]).failures == {(0, 1): (7, "it crashed in the recording")}


@pytest.mark.parametrize("pinned", [True, False])
def test_shops_are_independent_of_players_only_with_pinned_luck(pinned):
    games = fresh_fixtures(8, 3, pinned)
    shops = [play(agent, pass_agent, games).shops for agent in (build_coop, pass_agent)]
    assert np.array_equal(*shops) == pinned


def test_pinned_luck_has_official_probabilities():
    samples = [pinned_luck(Configuration.parse({}), seed) for seed in range(-500, 500)]
    assert np.mean([luck.weeds for luck in samples]) == pytest.approx(0.005, rel=0.03)
    assert np.bincount(np.ravel([luck.shops for luck in samples])) == pytest.approx([1000] * 8, rel=0.1)


def test_counters_match_worked_example(record_game):
    failing_sales = {"market": [["SELL", "WHEAT", 99], ["SELL", "EGG", 1]]}
    actions = [PASS_BOTH] * STEP_COUNT
    actions[0] = {"farmer": ["WATER"], "market": [["BUY_SEED", "CARROT", 1], ["HIRE"]]}, {}
    actions[1] = {"farmer": ["PLANT", "CARROT"], "hands": [["NORTH"]]}, failing_sales
    results = play(GHOST, GHOST, create_fixtures(record_game(1, actions).tape))
    expected = {
        "commands": [3, 0],
        "wasted": [1, 0],
        "orders": [2, 2],
        "failed": [0, 2],
        "hand_turns": [23, 0],
        "idle": [22, 0],
        "withered": [1, 0],
    }
    assert {name: getattr(results.counters, name)[0].tolist() for name in expected} == expected
    assert results.daily_counters[0].sum() == results.counter_totals.sum()
