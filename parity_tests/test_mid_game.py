"""Mid-game starts, reports, observations and action masks, compared with the official engine."""

import copy
import functools
import itertools
import json
from collections import Counter

import jax
import numpy as np
import pytest

from verdax.arena.parity import find_differences
from verdax.arena.parity.reference import OfficialGame, import_official_rules
from verdax.envs.common.errors import VerdaxError
from verdax.envs.common.schedule import Schedule, StaticSchedule
from verdax.envs.kaggriculture import (
    Game,
    Item,
    Op,
    Recording,
    Trade,
    command,
    from_observations,
    make_rules,
    reset,
    step,
    step_with_report,
    to_observation,
)
from verdax.envs.kaggriculture.actions import decode_action
from verdax.envs.kaggriculture.masks import RAW_ACTIONS, order_limits, raw_mask
from verdax.envs.kaggriculture.observation import ORDERS, observe
from verdax.envs.kaggriculture.official import ObservationDict
from verdax.envs.kaggriculture.replays.tapes import Tape
from verdax.envs.kaggriculture.tokens import tokenize

LOSS_FIELDS = ("destroyed", "rotted", "withered", "escaped")


def stack_games(trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves, axis=-1), *trees)


def select_game(tree, batch_index):
    return jax.tree.map(lambda leaf: np.asarray(leaf)[..., batch_index], tree)


def generate_official_observations(tape):
    """Yield both players' observations at each step, from step 0. Later steps modify them in place."""
    game = OfficialGame(tape.seed, tape.configuration)
    yield [game.observation(player) for player in (0, 1)]
    for actions in tape.actions:
        game.step(actions)
        yield [game.observation(player) for player in (0, 1)]


def make_tape_rules(tape, states, **options):
    return make_rules(tape.configuration, max_units=len(states[0].bags), **options)


def encode_tape_actions(tape):
    """Return the actions of `tape` with its steps as the batch axis."""
    return jax.device_get(Recording.from_tape(tape, "game").to_actions())


@pytest.mark.parametrize("schedule", [Schedule(), StaticSchedule(static_iterations=4)], ids=["cpu", "gpu"])
def test_batch_of_games_at_different_steps_matches(generated_games, schedule):
    tape, states = generated_games[0]
    rules, configuration = make_tape_rules(tape, states, schedule=schedule), tape.parse_configuration()
    start_states = [
        from_observations(observations, tape.seed, configuration, rules)
        for observations in generate_official_observations(tape)
    ]
    next_states = jax.device_get(step(rules, stack_games(start_states[:-1]), encode_tape_actions(tape)))
    next_observations = itertools.islice(generate_official_observations(tape), 1, None)
    for index, expected in enumerate(next_observations):
        for player in (0, 1):
            actual = to_observation(select_game(next_states, index), player, configuration)
            assert list(find_differences(actual, expected[player])) == []


def test_game_continues_from_observations_or_a_recording(generated_games):
    tape, states = generated_games[1]
    observations = next(pair for pair in generate_official_observations(tape) if pair[0]["step"] == 401)
    observed_game = Game(tape.configuration | {"seed": tape.seed}, observations=observations)
    recorded_game = Game.from_recording(Recording.from_tape(tape, "game"), 401)
    for game in (observed_game, recorded_game):
        for actions in tape.actions[401:]:
            game.step(actions)
        assert game.observation(1) == to_observation(states[-1], 1, tape.parse_configuration())

    with pytest.raises(VerdaxError, match="sorted"):
        Game(tape.configuration, observations=json.loads(json.dumps(observations, sort_keys=True)))


class OfficialEngineSpy:
    """Records the effects of a step of the official engine. Each private method wraps its namesake there."""

    def __init__(self, monkeypatch, game):
        self.game = game
        official = import_official_rules()
        for name in (
            "_apply_unit_action",
            "_commit_unit",
            "_drop_inventories_to_shed",
            "_decay_plants",
            "_daily_refresh_plants",
            "_daily_refresh_animals",
        ):
            wrapper = functools.partial(getattr(self, name), getattr(official, name))
            monkeypatch.setattr(official, name, wrapper)

    def step(self, actions):
        self.effective_units = set()  # (unit, player)
        self.trades = ([], [])  # (op, item, price) for each item traded, by player
        self.losses = Counter()  # by (Report field, *index)
        self.game.step(actions)

    def get_player(self, farm_or_private):
        observation = self.game.observation(0)
        is_first = farm_or_private is observation["private"] or farm_or_private is observation["farms"][0]
        return 0 if is_first else 1

    def record_destroyed_goods(self, private, goods_before):
        for item, count in (goods_before - count_goods(private)).items():
            self.losses["destroyed", Item[item], self.get_player(private)] += count

    def record_tile_losses(self, field, measure_tile, original, farm, *args):
        def measure_farm():
            return sum(measure_tile(tile) for row in farm["tiles"] for tile in row if isinstance(tile, dict))

        before = measure_farm()
        original(farm, *args)
        self.losses[field, self.get_player(farm)] += before - measure_farm()

    def _apply_unit_action(self, original, farm, private, unit, action, *args):
        snapshot, goods_before = repr((farm, private)), count_goods(private)
        original(farm, private, unit, action, *args)
        if repr((farm, private)) != snapshot:
            self.effective_units.add((unit, self.get_player(farm)))
            if action[0] == "DROP":
                self.record_destroyed_goods(private, goods_before)

    def _commit_unit(self, original, op, item, price, farm, *args):
        if succeeded := original(op, item, price, farm, *args):
            self.trades[self.get_player(farm)].append((op, item, price))
        return succeeded

    def _drop_inventories_to_shed(self, original, private, capacity):
        goods_before = count_goods(private)
        original(private, capacity)
        self.record_destroyed_goods(private, goods_before)

    def _decay_plants(self, *args):
        self.record_tile_losses("rotted", lambda tile: tile.get("yield_units", 0), *args)

    def _daily_refresh_plants(self, *args):
        self.record_tile_losses("withered", lambda tile: "crop" in tile, *args)

    def _daily_refresh_animals(self, *args):
        self.record_tile_losses("escaped", lambda tile: "animal" in tile, *args)


def count_goods(private):
    return sum(map(Counter, private["inventories"]), Counter(private["shed"]))


def test_reports_match_the_official_effects(generated_games, monkeypatch):
    covered_fields = set()
    for tape, states in generated_games[:2]:
        actions = encode_tape_actions(tape)
        _, reports = step_with_report(make_tape_rules(tape, states), stack_games(states[:-1]), actions)
        reports = jax.device_get(reports)
        with monkeypatch.context() as patch:
            spy = OfficialEngineSpy(patch, OfficialGame(tape.seed, tape.configuration))
            for index, official_actions in enumerate(tape.actions):
                spy.step(official_actions)
                assert_report_matches(select_game(reports, index), select_game(actions, index), spy)
                covered_fields.update(field for field, *_ in +spy.losses)
    assert covered_fields == set(LOSS_FIELDS)


def assert_report_matches(report, action, spy):
    assert set(map(tuple, np.argwhere((action.units != 0) & ~report.wasted))) == spy.effective_units
    losses = Counter(
        {
            (field, *map(int, index)): count
            for field in LOSS_FIELDS
            for index, count in np.ndenumerate(getattr(report, field))
        }
    )
    assert +losses == +spy.losses
    for player, trades in enumerate(spy.trades):
        assert report.dumped[player] == sum(op == "SELL" and price <= 5 for op, _, price in trades)
        for slot, order in enumerate(decode_action([0], action.orders[:, player])["market"]):
            if len(order) == 3 and (filled := report.filled[slot, player]):
                order_trades, trades = trades[:filled], trades[filled:]
                prices = [price for op, item, price in order_trades if [op, item] == order[:2]]
                reported = [
                    getattr(report, field)[slot, player]
                    for field in ("filled", "value", "first_price", "last_price")
                ]
                assert reported == [len(prices), sum(prices), prices[0], prices[-1]]
        assert trades == []


def test_observations_do_not_depend_on_hidden_state(generated_games):
    """The opponent's private state, the seed and the planned shops are all replaced."""
    tape, states = generated_games[2]
    rules, configuration = make_tape_rules(tape, states), tape.parse_configuration()

    @jax.jit
    def compute_policy_inputs(state):
        observation = observe(rules, state)
        return jax.tree.leaves(
            (observation, jax.vmap(tokenize)(observation), jax.vmap(raw_mask)(observation))
        )

    all_observations = map(copy.deepcopy, generate_official_observations(tape))
    for observations, state in list(zip(all_observations, states, strict=True))[::29]:
        has_bags = observations[0]["hour"] > 0
        for player in (0, 1):
            altered = copy.deepcopy(observations)
            private = altered[1 - player]["private"]
            private["shed"] = dict.fromkeys(private["shed"], 1)
            private["seeds"] = dict.fromkeys(private["seeds"], 9)
            private["inventories"] = [{"WOOL": 5} if has_bags else {} for _ in private["inventories"]]
            altered_state = from_observations(altered, tape.seed + 1, configuration, rules)
            altered_state = altered_state.replace(
                shops=np.where(altered_state.shops < 0, 3, altered_state.shops)
            )
            for expected, actual in zip(
                compute_policy_inputs(state), compute_policy_inputs(altered_state), strict=True
            ):
                np.testing.assert_array_equal(actual[player], expected[player])


def test_masks_allow_exactly_the_commands_with_an_effect(generated_games):
    official, legal_counts = import_official_rules(), Counter()
    for tape, states in generated_games:
        rules, configuration = make_tape_rules(tape, states), tape.parse_configuration()
        sampled_states = states[5::37]
        observations = jax.jit(observe)(rules, stack_games(sampled_states))
        unit_masks, limits = (
            np.asarray(jax.jit(jax.vmap(jax.vmap(mask)))(observations)) for mask in (raw_mask, order_limits)
        )
        for state, unit_mask, state_limits in zip(
            sampled_states, unit_masks[:, 0], limits[:, 0], strict=True
        ):
            original = to_observation(state, 0, configuration)
            for (unit, action_index), is_legal in np.ndenumerate(unit_mask[: state.units[0] + 1]):
                op, item = RAW_ACTIONS[action_index]
                modified = to_observation(state, 0, configuration)
                request = decode_action([command(op, item, 1)], [])["farmer"]
                official._apply_unit_action(
                    modified.farms[0],
                    modified.private,
                    unit,
                    request,
                    configuration.board_size,
                    modified.day,
                    configuration.turns_per_day,
                    configuration.shed_capacity,
                )
                assert is_legal == (op == Op.PASS or modified != original), request
                legal_counts[op.name] += is_legal
            for (op, item), limit in zip(ORDERS, state_limits, strict=True):
                modified = to_observation(state, 0, configuration)
                seats = [
                    ObservationDict(observation=modified, action=action)
                    for action in (decode_action([0], [command(op, item, 1)]), {})
                ]
                official._process_market(seats, ObservationDict(configuration=tape.configuration))
                assert (limit > 0) == (modified != original), (op, item)
                legal_counts[op.name] += limit > 0
    assert set(+legal_counts) == {*Op.__members__, *Trade.__members__} - {"NONE"}


def test_dumped_counts_the_sales_at_five_dollars_or_less_within_an_order(monkeypatch):
    """The cases have one seller or two, and start from a price far above $5 or at it."""
    rules, states, action_pairs, expected = make_rules(), [], [], []
    for opponent_amount, surplus in itertools.product((0, 7, 70), (0, 55)):
        official = OfficialGame(0, {})
        for player in (0, 1):
            official.observation(player)["private"]["shed"]["WOOL"] = 80
        official.observation(0)["market"]["inventory"]["WOOL"] += surplus
        state = reset(rules, 0)
        states.append(
            state.replace(
                shed=state.shed.at[Item.WOOL].set(80), surplus=state.surplus.at[Item.WOOL].set(surplus)
            )
        )
        action_pairs.append([{"market": [["SELL", "WOOL", amount]]} for amount in (80, opponent_amount)])
        with monkeypatch.context() as patch:
            spy = OfficialEngineSpy(patch, official)
            spy.step(action_pairs[-1])
        expected.append([sum(price <= 5 for *_, price in trades) for trades in spy.trades])
    actions = Recording.from_tape(Tape(seed=0, actions=action_pairs), "sales", rules.max_units).to_actions()
    _, report = step_with_report(rules, stack_games(states), actions)
    assert report.dumped.T.tolist() == expected
    assert 0 < expected[0][0] < expected[1][0] < 80
