"""The k-NN agent, its hybrid and the labels that they follow, on tapes recorded from the official engine."""

import functools
from dataclasses import replace

import jax
import msgspec
import numpy as np
import pytest
from fidelity import measure_fidelity
from forecasts import measure_forecasts

from verdax.agents.kaggriculture.knn.registry import create_tape_agent
from verdax.agents.kaggriculture.knn.tape_index import build_tape_index, extract_step_features
from verdax.agents.kaggriculture.knn.trading import adjust_orders
from verdax.agents.kaggriculture.roster import load_agent
from verdax.arena.fixtures import fresh_fixtures, recorded_fixtures
from verdax.arena.games import RecordedPlayer, attach_ghosts, play
from verdax.arena.games.match_step import act, init_agent_memory
from verdax.arena.parity.fuzzing import generate_tape
from verdax.arena.parity.reference import OfficialGame
from verdax.envs.common.errors import VerdaxError
from verdax.envs.common.schedule import Schedule
from verdax.envs.common.trees import index_tree
from verdax.envs.kaggriculture import (
    Item,
    Kind,
    Op,
    Recording,
    Trade,
    command,
    from_observations,
    make_rules,
    reset,
)
from verdax.envs.kaggriculture.actions import decode_action
from verdax.envs.kaggriculture.bitfields import KIND
from verdax.envs.kaggriculture.labels import lessons
from verdax.envs.kaggriculture.macro import execute
from verdax.envs.kaggriculture.observation import ORDERS, observe_player
from verdax.envs.kaggriculture.replays.datasets import write_dataset
from verdax.envs.kaggriculture.replays.tapes import Tape

SHORT_CONFIGURATION = {"episodeSteps": 97, "weedSpawnChance": 0, "townShopUnlockInterval": 1}
WINDOW = 6
GHOST = RecordedPlayer.GHOST


def record_tape(seed, own_actions, opponent_actions=None, **overrides):
    """Play the official engine with each player's actions by step, and return the tape."""
    configuration = SHORT_CONFIGURATION | overrides
    game, actions = OfficialGame(seed, configuration), []
    while not game.done:
        step = len(actions)
        actions.append((own_actions.get(step, {}), (opponent_actions or {}).get(step, {})))
        game.step(actions[-1])
    money = tuple(farm["money"] for farm in game.observation(0)["farms"])
    return Tape(seed=seed, configuration=configuration, players=("a", "b"), rewards=money, actions=actions)


def to_recordings(*tapes):
    return [Recording.from_tape(tape, f"game {tape.seed}", max_units=16) for tape in tapes]


def create_fixtures(tape, from_day=0):
    return recorded_fixtures(to_recordings(tape), "a", from_day=from_day)


def create_crop_actions(crop="CARROT", sale_step=90):
    """Return actions by step: the farmer and a hand each sow a tile on day 1, and harvest it on day 3."""

    def command_both_units(*job):
        return {"farmer": [*job], "hands": [[*job]]}

    hire = {"market": [["HIRE"]]}
    actions = {24: {"market": [["HIRE"], ["BUY_SEED", crop, 2]]}, 48: hire, 72: hire}
    jobs_by_day_start = {24: [["PLANT", crop], ["WATER"]], 48: [["WATER"]], 72: [["WATER"], ["HARVEST"]]}
    for day_start, jobs in jobs_by_day_start.items():
        actions[day_start + 1] = {"farmer": ["NORTH"], "hands": [["WEST"]]}
        actions |= {day_start + 2 + turn: command_both_units(*job) for turn, job in enumerate(jobs)}
    return actions | {
        76: {"farmer": ["SOUTH"]},
        77: command_both_units("DROP"),
        sale_step: {"market": [["SELL", crop, 99]]},
    }


def create_trade_actions(sale_step):
    """Return actions by step that hold 20 fertilizer from step 1 until `sale_step`."""
    return {
        1: {"market": [["BUY_PRODUCT", "FERTILIZER", 20]]},
        sale_step: {"market": [["SELL", "FERTILIZER", 20]]},
    }


def create_agent(*tapes, variant="0"):
    """Create a tape agent. It always has three tapes, since each tape count would be compiled separately."""
    return create_tape_agent(build_tape_index(to_recordings(*(tapes * 3)[:3]), "a"), variant)


def play_against_ghost(agent, tape, from_day=0):
    return play(agent, GHOST, create_fixtures(tape, from_day))


def play_and_record_states(agent, tape):
    """Play `agent` in the first seat of `tape`, and return the state of each step and the results."""
    states = []

    class StateRecorder:
        def on_step(self, step, state, record):
            states.append(jax.tree.map(np.array, state))

        def on_block_end(self, results):
            pass

    return states, play(agent, GHOST, create_fixtures(tape), lambda *_: StateRecorder())


def test_labels_reproduce_fuzzed_games_in_official_engine():
    tapes = [generate_tape(index, SHORT_CONFIGURATION | {"weedSpawnChance": 0.05}) for index in range(3)]
    configuration = tapes[0].parse_configuration()
    rules = make_rules(configuration)
    execute_label = jax.jit(lambda state, seat, label: execute(observe_player(rules, state, seat), label))
    for labelled in lessons(to_recordings(*tapes), extract_step_features):
        tape = tapes[labelled.game_index]
        expected, actual = (OfficialGame(tape.seed, tape.configuration) for _ in range(2))
        for step, actions in enumerate(tape.actions):
            state = from_observations([actual.observation(seat) for seat in (0, 1)], 0, configuration, rules)
            commands = [
                execute_label(state, seat, index_tree(labelled.labels, (step, seat))) for seat in (0, 1)
            ]
            actual.step([decode_action(rows.units, rows.orders) for rows in jax.device_get(commands)])
            expected.step(actions)
            assert all(actual.observation(seat) == expected.observation(seat) for seat in (0, 1))


def test_move_is_labelled_with_next_job_only_on_executor_path():
    ops = ["NORTH", "WEST", "NORTH", "BUILD_COOP", "BUILD_COOP"]
    tape = record_tape(1, {step: {"farmer": [op]} for step, op in enumerate(ops)})
    [labelled] = lessons(to_recordings(tape), extract_step_features)
    assert labelled.labels.targets[:5, 0, 0].tolist() == [34, 23, 23, 23, 23]
    assert labelled.labels.jobs[:5, 0, 0].tolist() == [Op.PASS, *[Op.BUILD_COOP] * 3, Op.PASS]


def test_tape_with_another_seed_is_reproduced_exactly():
    tape = record_tape(1, create_crop_actions(), townShopUnlockInterval=9)
    reseeded = msgspec.structs.replace(tape, seed=2)
    fidelity, results = measure_fidelity(create_agent(reseeded), create_fixtures(tape))
    assert results.money[0, 0] == tape.rewards[0] > 3000
    assert [(stage.days, stage.both_alike, stage.gap) for stage in fidelity.stages] == [((0, 3), 1, 0)]


def test_tested_game_is_excluded_under_any_name_and_seat():
    carrots, wheat = record_tape(1, create_crop_actions()), record_tape(2, create_crop_actions("WHEAT"))
    swapped = msgspec.structs.replace(
        carrots, players=("b", "a"), actions=[pair[::-1] for pair in carrots.actions]
    )
    agent = create_agent(carrots, swapped, wheat)
    fidelity, results = measure_fidelity(agent, create_fixtures(carrots))
    assert (
        results.money[0, 0] == record_tape(1, create_crop_actions("WHEAT")).rewards[0] != carrots.rewards[0]
    )
    # The seed purchase, the sowing and the sale differ.
    [stage] = fidelity.stages
    assert (stage.units_alike, stage.orders_alike, stage.both_alike) == (95 / 96, 94 / 96, 93 / 96)
    assert stage.gap == carrots.rewards[0] - results.money[0, 0]

    fresh = fresh_fixtures(1, seed=1, configuration=SHORT_CONFIGURATION)
    assert play(agent, load_agent("pass"), fresh).money[0, 0] == carrots.rewards[0]
    with pytest.raises(VerdaxError, match="may not follow the game that it is tested in"):
        play_against_ghost(create_agent(carrots), carrots)


@functools.cache
def find_seeds_by_first_shop():
    """Return two seeds with the same first shop, and one with another."""
    seeds_by_shop = {}
    for seed in range(40):
        game = OfficialGame(seed, SHORT_CONFIGURATION)
        for _ in range(24):
            game.step([{}, {}])
        seeds_by_shop.setdefault(game.observation(0)["town"]["unlocked_shops"][0], []).append(seed)
    first, second, *_ = sorted(seeds_by_shop.values(), key=len, reverse=True)
    return first[0], first[1], second[0]


@pytest.mark.parametrize(("from_day", "expected_crop"), [(0, "CARROT"), (2, "WHEAT")])
def test_shops_select_tape_unless_tiles_differ(from_day, expected_crop):
    tested_seed, same_shop_seed, other_shop_seed = find_seeds_by_first_shop()
    agent = create_agent(
        record_tape(other_shop_seed, create_crop_actions("WHEAT")),
        record_tape(same_shop_seed, create_crop_actions()),
    )
    results = play_against_ghost(agent, record_tape(tested_seed, create_crop_actions("WHEAT")), from_day)
    assert results.money[0, 0] == record_tape(tested_seed, create_crop_actions(expected_crop)).rewards[0]


def test_agent_can_start_mid_day():
    crops = {2: "WHEAT", 3: "CARROT", 4: "MELON"}
    agent = create_agent(*(record_tape(seed, create_crop_actions(crop)) for seed, crop in crops.items()))
    states, _ = play_and_record_states(GHOST, record_tape(1, create_crop_actions()))
    rules, seats = make_rules(SHORT_CONFIGURATION), np.zeros(8, np.int32)
    agent = agent.bind_rules(rules)
    memory, rows = act(rules, agent, init_agent_memory(rules, agent, states[75], seats), states[75], seats)
    assert memory.search_state.tape[0] == 1
    assert decode_action(rows[0, : rules.max_units], []) == create_crop_actions()[75] | {"market": []}


def test_weeds_are_cleared_and_jobs_are_delayed():
    tape = record_tape(2, create_crop_actions())
    states, results = play_and_record_states(create_agent(tape), record_tape(1, {}, weedSpawnChance=1))
    assert (states[24].tiles[[34, 44], 0, 0] == Kind.WEED).all()
    assert results.counters.sold[0, 0] == play_against_ghost(GHOST, tape).counters.sold[0, 0] > 0


def test_failed_hire_and_purchase_are_retried():
    # The tape pays for its hand and seeds with cash that the tested game has spent on fertilizer.
    crop_actions, trade_actions = create_crop_actions(), create_trade_actions(sale_step=26)
    tape = record_tape(2, trade_actions | crop_actions | {26: crop_actions[26] | trade_actions[26]})
    recorded_states, _ = play_and_record_states(GHOST, tape)
    fertilizer_cost = 3000 - recorded_states[2].money[0, 0].item()
    tested = record_tape(1, trade_actions, startingMoney=fertilizer_cost)
    states, results = play_and_record_states(create_agent(tape), tested)
    assert (states[25].money[0, 0], states[25].units[0, 0], states[25].seeds.sum()) == (0, 1, 0)
    assert (KIND.get(states[47].tiles[[34, 44], 0, 0]) == Kind.CARROT).all()
    assert results.counters.sold[0, 0] == play_against_ghost(GHOST, tape).counters.sold[0, 0]

    # The hybrid forecasts the shortage, and sells before it.
    states, results = play_and_record_states(create_agent(tape, variant=str(WINDOW)), tested)
    assert (states[25].units[0, 0], results.counters.failed[0, 0]) == (2, 0)


def test_hybrid_sells_before_opponent():
    opponent_actions = create_trade_actions(sale_step=38)
    tape, tested = (
        record_tape(seed, create_trade_actions(sale_step=40), opponent_actions) for seed in (2, 1)
    )
    assert play_against_ghost(create_agent(tape), tested).money[0, 0] == tested.rewards[0]
    expected = record_tape(1, create_trade_actions(sale_step=37), opponent_actions)
    results = play_against_ghost(create_agent(tape, variant=str(WINDOW)), tested)
    assert results.money[0].tolist() == list(expected.rewards)
    assert expected.rewards[0] > tested.rewards[0]


def test_hybrid_delays_sale_until_town_raises_price():
    town = {"townShopUnlockInterval": 9, "townCenterSellInterval": 80, "marketParams": {"CARROT": {"T": 5}}}
    tape, tested = (record_tape(seed, create_crop_actions(sale_step=78), **town) for seed in (2, 1))
    expected = record_tape(1, create_crop_actions(sale_step=81), **town)
    money = play_against_ghost(create_agent(tape, variant=str(WINDOW)), tested).money[0, 0]
    assert money == expected.rewards[0] > tested.rewards[0]


def test_forecast_is_exact_in_repeated_game_and_hybrid_prevents_overflow():
    # At night, the farmer's 10 wheat return to a shed with capacity for 2.
    actions = {
        1: {"market": [["BUY_PRODUCT", "WHEAT", 10]]},
        2: {"farmer": ["PICKUP", "WHEAT", 10]},
        3: {"farmer": ["NORTH"], "market": [["BUY_PRODUCT", "WHEAT", 98]]},
    }
    tape, tested = (
        record_tape(seed, actions, startingMoney=9000, townShopUnlockInterval=9) for seed in (2, 1)
    )
    hybrid = create_agent(tape, variant=str(WINDOW))
    quality = measure_forecasts(hybrid, GHOST, attach_ghosts(create_fixtures(tested)))
    assert (quality.forecasts, quality.cash_error, quality.shed_error) == (96 - WINDOW + 1, 0, 0)
    assert msgspec.structs.astuple(quality.overflow) == (WINDOW, 0, 0)
    assert quality.cash_change > 0 == quality.shortage.raised

    assert play_against_ghost(create_agent(tape), tested).counters.destroyed[0, 0] == 8
    assert play_against_ghost(hybrid, tested).counters.destroyed[0, 0] == 0


def test_scripted_units_variant_traces():
    """It is not run, since the script is slow to compile."""
    rules, seats = make_rules(SHORT_CONFIGURATION), np.zeros(8, np.int32)
    agent, state = (
        create_agent(record_tape(1, {}), variant="script").bind_rules(rules),
        reset(rules, range(8)),
    )
    memory = init_agent_memory.eval_shape(rules, agent, state, seats)
    _, rows = act.eval_shape(rules, agent, memory, state, seats)
    assert rows.shape == (8, rules.max_units + rules.max_orders)


def test_adjusted_orders_keep_their_slots():
    def sell_milk(amount):
        return command(Trade.SELL, Item.MILK, amount)

    hire, buy_cows = command(Trade.HIRE), command(Trade.BUY_ANIMAL, Item.COW, 2)
    changes = np.zeros(len(ORDERS), np.int32)
    changes[ORDERS.index((Trade.SELL, Item.MILK))] = -4
    changes[ORDERS.index((Trade.HIRE, 0))] = 2
    changes[ORDERS.index((Trade.BUY_ANIMAL, Item.COW))] = 2
    orders = np.array([sell_milk(5), 0, hire, sell_milk(3), 0, 0], np.int32)
    adjusted = jax.jit(functools.partial(adjust_orders, Schedule()))(orders, changes)
    assert adjusted.tolist() == [sell_milk(4), hire, hire, hire, buy_cows, 0]


@pytest.fixture
def dataset_path(tmp_path):
    path = tmp_path / "my games: 1"
    tape = msgspec.structs.replace(record_tape(1, create_crop_actions()), players=("a: b", "c"))
    with path.open("wb") as file:
        write_dataset(file, to_recordings(tape))
    return path


def test_name_may_contain_colons_and_spaces(dataset_path):
    agent = load_agent(f"knn+24:{dataset_path}:a: b")
    assert (agent.window, agent.tape_index.tape_count) == (24, 1)
    with pytest.raises(VerdaxError, match=r"96 steps cannot play a game with .* 719 steps"):
        play(agent, agent, fresh_fixtures(1))


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("knn", "give knn:PATH:LABEL"),
        ("knn:{}", "no file or directory"),
        ("knn:games", "give knn:PATH:LABEL"),
        ("knn::c", "no file or directory ''"),
        ("knn:{}/absent:c", "no file or directory '.*absent'"),
        ("knn:{}:nobody", "No game has the player 'nobody'; the players are 'a: b' .*, 'c'"),
        ("knn+1:{}:c", "a window of 2 to 48"),
    ],
)
def test_invalid_name_reports_cause(dataset_path, name, cause):
    with pytest.raises(VerdaxError, match=cause):
        load_agent(name.format(dataset_path))


def test_unusable_games_are_skipped_with_warning(caplog):
    usable, crashed, short = to_recordings(
        record_tape(1, {}), record_tape(2, {}), record_tape(3, {}, episodeSteps=30)
    )
    assert build_tape_index([usable, replace(crashed, crashes=(5, None)), short], "a").tape_count == 1
    assert [message.split(":")[0] for message in caplog.messages] == ["Skipped game 2", "Skipped game 3"]
