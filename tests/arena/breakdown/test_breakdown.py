"""The breakdown, against every payment that the official engine makes."""

from collections import defaultdict
from dataclasses import replace

import jax.numpy as jnp
import msgspec
import numpy as np
import pytest

from verdax.agents.kaggriculture.baselines import pass_agent
from verdax.arena.breakdown.gaps import find_shortest_window
from verdax.arena.breakdown.report import Breakdown
from verdax.arena.fixtures import recorded_fixtures
from verdax.arena.games import RecordedPlayer, play
from verdax.arena.games.ledger import create_device_ledger, record_orders
from verdax.arena.match import Match
from verdax.arena.parity.fuzzing import FUZZING_CONFIGURATIONS, generate_tape
from verdax.arena.parity.reference import OfficialGame, import_official_rules
from verdax.envs.common.errors import VerdaxError
from verdax.envs.kaggriculture import Commands, Item, Recording, Report, Trade, command

GHOST, VERBATIM = RecordedPlayer.GHOST, RecordedPlayer.VERBATIM
PASS_BOTH = {}, {}
STEP_COUNT = 719


def buy_wheat(observation, key):
    """Raises the price of wheat, and hires with item bits that the engine ignores."""
    orders = jnp.array([command(Trade.BUY_PRODUCT, Item.WHEAT, 100), command(Trade.HIRE, Item.EGG, 7)])
    return Commands(units=jnp.zeros(1, int), orders=orders * jnp.array([1, observation.step == 0]))


def trace_official_payments(tape, day_count):
    """Replay `tape` officially, and return `[volume or dollars, seat, day]` for each key of a breakdown."""
    official, game = import_official_rules(), OfficialGame(tape.seed, tape.configuration)
    payments = defaultdict(lambda: np.zeros((2, 2, day_count), int))

    def trace_function(function, farm_index, get_key):
        def call_function(*arguments):
            farm, observation = arguments[farm_index], game.observation(0)
            money_before = farm["money"]
            result = function(*arguments)
            if change := int(abs(farm["money"] - money_before)):
                seat = int(farm is observation["farms"][1])
                payments[get_key(*arguments)][:, seat, observation["day"]] += 1, change
            return result

        return call_function

    with pytest.MonkeyPatch.context() as patch:
        for name, farm_index, get_key in (
            ("_commit_unit", 3, lambda op, item, *_: f"{op} {item}".removeprefix("SELL ")),
            ("_do_hire", 0, lambda *_: "HIRE"),
            ("_do_buy_land", 0, lambda *_: "BUY_LAND"),
        ):
            patch.setattr(official, name, trace_function(getattr(official, name), farm_index, get_key))
        for actions in tape.actions:
            game.step(actions)
    return payments


def assert_reconciles(report, expected_money):
    """Check the JSON `report`, or a game of it, against `expected_money`."""
    net_income = np.sum(list(report["revenue"].values()), 0) - np.sum(list(report["costs"].values()), 0)
    np.testing.assert_allclose(report["starting_money"] + net_income, expected_money, rtol=0, atol=1e-6)


@pytest.fixture(scope="module")
def fuzzed_tapes():
    """Games of 144 days, with other wages and starting money, that together fill every kind of order."""
    return [generate_tape(index, FUZZING_CONFIGURATIONS["short odd days"]) for index in range(4)]


@pytest.fixture(scope="module")
def fuzzed_results(fuzzed_tapes):
    recordings = [Recording.from_tape(tape, f"tape {index}") for index, tape in enumerate(fuzzed_tapes)]
    fixtures = [
        replace(fixture, seat=index % 2)
        for index, fixture in enumerate(recorded_fixtures(recordings, None, pinned=False))
    ]
    return play(VERBATIM, VERBATIM, fixtures, record_ledger=True)


@pytest.fixture(scope="module")
def seed_purchase_tape(record_game):
    """Ana buys $800 of melon seeds on day 2 and $80 on day 9; Zoë buys $30 of wheat seeds on day 0."""
    actions = [PASS_BOTH] * STEP_COUNT
    actions[0] = {}, {"market": [["BUY_SEED", "WHEAT", 3]]}
    actions[2 * 24 + 23] = {"market": [["BUY_SEED", "MELON", 10]]}, {}
    actions[9 * 24] = {"market": [["BUY_SEED", "MELON", 1]]}, {}
    return record_game(1, actions).tape


@pytest.fixture
def run_breakdown(command_line, tmp_path, seed_purchase_tape, recorded_games):
    """Return a function that runs the command in a directory with two tapes, and returns its output."""
    (tmp_path / "seeds.json").write_bytes(msgspec.json.encode(seed_purchase_tape))
    (tmp_path / "random.json").write_bytes(msgspec.json.encode(recorded_games[0].tape))
    return lambda arguments: command_line("eval", f"breakdown {arguments}")


def test_daily_figures_equal_official_payments(fuzzed_tapes, fuzzed_results):
    traded_keys = set()
    for game, tape in enumerate(fuzzed_tapes):
        report = Breakdown.of(fuzzed_results, games=game)
        payments = trace_official_payments(tape, day_count=144)
        traded_keys |= set(payments)
        for key, dollars in (report.by_day.revenue | report.by_day.costs).items():
            expected_volume, expected_dollars = payments[key][:, [game % 2, 1 - game % 2]]
            np.testing.assert_array_equal(dollars, expected_dollars, key)
            np.testing.assert_array_equal(report.by_day.volume[key], expected_volume, key)
            totals = zip(expected_dollars.sum(axis=1), expected_volume.sum(axis=1), strict=True)
            assert report.mean_price[key] == tuple(
                total / count if count else None for total, count in totals
            )
    assert traded_keys == set(report.volume)


def test_means_and_games_reconcile_with_match(fuzzed_results):
    report, match = Breakdown.of(fuzzed_results), Match.of(fuzzed_results)
    assert report.mean_money == match.mean_money
    assert_reconciles(msgspec.to_builtins(report), match.mean_money)
    for game, match_game in zip(report.results, match.results, strict=True):
        assert_reconciles(msgspec.to_builtins(game), match_game.money)
    assert [money[-1] for money in report.by_day.money] == pytest.approx(match.mean_money)
    assert sum(gap.margin for gap in report.gaps) == pytest.approx(match.margin.mean)
    for gap in report.gaps:
        assert gap.volume_effect + gap.price_effect + gap.cost_effect == pytest.approx(gap.margin)


def test_games_selects_by_mask_or_indices(fuzzed_results):
    report = Breakdown.of(fuzzed_results, games=np.array([False, True, False, True]))
    assert report == Breakdown.of(fuzzed_results, games=[1, 3])
    assert [game.game for game in report.results] == [1, 3]
    assert_reconciles(msgspec.to_builtins(report), fuzzed_results.money[1::2].mean(axis=0))


@pytest.mark.parametrize("games", [4, [], [True, False], np.zeros(4, bool), 1.5, "losses"])
def test_invalid_selection_is_rejected(fuzzed_results, games):
    with pytest.raises(VerdaxError, match="the match's 4 games"):
        Breakdown.of(fuzzed_results, games=games)


def test_results_without_ledger_are_rejected(fuzzed_results):
    with pytest.raises(VerdaxError, match="record_ledger=True"):
        Breakdown.of(replace(fuzzed_results, ledger=None))


@pytest.mark.parametrize("fuse_agents", [False, True])
def test_ghost_debt_reconciles(record_game, fuse_agents):
    purchases = {"market": [["BUY_PRODUCT", "WHEAT", 90], ["BUY_SEED", "MELON", 999]]}
    tape = record_game(5, [PASS_BOTH, ({}, purchases), *[PASS_BOTH] * (STEP_COUNT - 2)]).tape
    fixtures = recorded_fixtures([Recording.from_tape(tape, "game")], "Ana")
    report = Breakdown.of(play(buy_wheat, GHOST, fixtures, fuse_agents=fuse_agents, record_ledger=True))
    expected_money = play(buy_wheat, GHOST, fixtures).money[0]
    assert expected_money[1] < 0
    assert_reconciles(msgspec.to_builtins(report), expected_money)
    assert report.troubles.most_lent == -expected_money[1]
    assert report.volume["HIRE"] == (1, 0)


def test_identical_players_have_no_gap(seed_purchase_tape):
    fixtures = recorded_fixtures([Recording.from_tape(seed_purchase_tape, "game")], "Ana")
    report = Breakdown.of(play(pass_agent, pass_agent, fixtures, record_ledger=True))
    assert report.gaps == []
    assert "There is no gap" in report.page().render_html()


def test_daily_total_saturates_and_is_rejected(fuzzed_results):
    orders = jnp.full((2, 2, 1), command(Trade.SELL, Item.WHEAT))
    report = Report(**dict.fromkeys(Report.__dataclass_fields__, jnp.full_like(orders, 2**30 - 1)))
    ledger = create_device_ledger(day_count=1, batch_size=1)
    for _ in range(2):
        ledger = record_orders(ledger, jnp.int32(0), orders, report)
    assert ledger[0, :, 0].ravel().tolist() == [2**30] * 4

    dollars = fuzzed_results.ledger.dollars.copy()
    dollars[2, 0, 0, 0] = 2**30
    with pytest.raises(VerdaxError, match=r"game 2 \(tape 2\).*limit"):
        Breakdown.of(replace(fuzzed_results, ledger=fuzzed_results.ledger._replace(dollars=dollars)))


@pytest.mark.parametrize(
    ("margins", "expected"),
    [
        ([0, 1, 8, 1], (2, 2)),
        ([-1, -4, -5, 0], (1, 2)),
        ([-5, 0, 6, 6, 3], (3, 4)),
        ([20, -20, 0, 5, 5], (3, 4)),
        ([1, 1], (0, 1)),
        ([3], (0, 0)),
    ],
)
def test_shortest_window_holds_four_fifths_of_gap(margins, expected):
    assert find_shortest_window(np.array(margins, float)) == expected


def test_command_names_category_and_day_of_gap(run_breakdown, tmp_path):
    output = run_breakdown("--ghosts seeds.json --product melon --html report.html")
    assert "Ana (recorded) against Zoë (recorded): $2,120 against $2,970" in output
    assert "B ends $850 ahead, and leads in money from day 2 on." in output
    assert "The gap opens in melon, on day 2: B nets $880 more" in output
    assert "Melon by day" in output
    assert (tmp_path / "report.html").read_text().count("<img") == 4


def test_command_selects_player_game_and_outcome(run_breakdown, recorded_games):
    report = run_breakdown("--ghosts random.json seeds.json --player Zoë --game 1 --json")
    assert report["costs"]["BUY_SEED MELON"] == [0, 880]
    assert [(game["game"], game["seat"]) for game in report["results"]] == [(1, 1)]

    losses = run_breakdown(
        "pass --ghosts random.json seeds.json --player Ana --from-step 72 --outcome loss --json"
    )
    assert losses["results"][-1]["money"] == [2200, 2970]
    assert all(game["money"][0] < game["money"][1] for game in losses["results"])


def test_command_reconciles_submission_with_configuration(run_breakdown, tmp_path):
    (tmp_path / "main.py").write_text("def agent(obs):\n    return {'market': [['BUY_SEED', 'TOMATO', 1]]}\n")
    report = run_breakdown('main.py pass --games 2 --seed 3 --configuration {"startingMoney":1020} --json')
    assert report["costs"]["BUY_SEED TOMATO"] == [1000, 0]
    assert_reconciles(report, [20, 1020])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("pass", "takes two agents"),
        ("pass pass pass --ghosts seeds.json", "at most two"),
        ("pass pass --product gold", "one of WHEAT, .* not 'GOLD'"),
        ("pass pass --games 2 --game 2", "no game 2"),
        ("pass pass --game 2 --save saved --save-games 3", "plays only that game"),
        ("--ghosts seeds.json --outcome win", "had no win in 1 game"),
    ],
)
def test_command_rejects_invalid_arguments(run_breakdown, arguments, message):
    with pytest.raises(SystemExit, match=message):
        run_breakdown(arguments)
