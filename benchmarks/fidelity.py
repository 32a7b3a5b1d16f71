"""How closely an agent in a recorded player's seat reproduces that player's actions and money."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import numpy as np
from jaxtyping import Bool, Int

from verdax.arena.fixtures import Fixture
from verdax.arena.games import MatchResults, Player, RecordedPlayer, attach_ghosts, play
from verdax.arena.games.match_step import StepRecord
from verdax.arena.pages import TableRows, dollars
from verdax.envs.kaggriculture.engine.rules import Rules
from verdax.envs.kaggriculture.masks import MOVES
from verdax.envs.kaggriculture.replays.recordings import pad_unit_rows
from verdax.envs.kaggriculture.state import State

STAGE_START_DAYS = (0, 6, 15, 18, 24)


class Stage(msgspec.Struct):
    """The agreement over a range of days. Commands without effect count as none, and orders as executed."""

    days: tuple[int, int]  # the first and the last
    units_alike: float  # the fraction of turns in which every unit's command matched the recording
    orders_alike: float  # the same for every order slot
    both_alike: float
    gap: float  # the recorded player's money minus the agent's at the end of the stage, as a mean per game


class Fidelity(msgspec.Struct):
    """The agreement in each stage of the season."""

    stages: list[Stage]

    def format_rows(self) -> TableRows:
        """Format a table with one row per stage."""
        rows = [["Days", "Units alike", "Orders alike", "Both", "Money gap"]]
        for stage in self.stages:
            first_day, last_day = stage.days
            fractions = stage.units_alike, stage.orders_alike, stage.both_alike
            rows.append(
                [
                    f"{first_day}-{last_day}",
                    *(f"{fraction:.1%}" for fraction in fractions),
                    dollars(stage.gap),
                ]
            )
        return rows


class _DailyTotals(NamedTuple):
    """Sums over the games."""

    turns: Int[np.ndarray, " day"]
    unit_matches: Int[np.ndarray, " day"]
    order_matches: Int[np.ndarray, " day"]
    full_matches: Int[np.ndarray, " day"]
    money_gain: Int[np.ndarray, " day"]


def measure_fidelity(agent: Player, fixtures: Sequence[Fixture]) -> tuple[Fidelity, MatchResults]:
    """Play `agent` against the recorded opponents in `fixtures`, and return its fidelity and its results."""
    fixtures = attach_ghosts(fixtures)
    recorded_totals, _ = _measure_daily_totals(RecordedPlayer.GHOST, fixtures)
    totals, results = _measure_daily_totals(agent, fixtures)
    money_gaps = (recorded_totals.money_gain - totals.money_gain).cumsum() / len(fixtures)

    day_count = np.flatnonzero(totals.turns)[-1].item() + 1
    boundaries = [*(day for day in STAGE_START_DAYS if day < day_count), day_count]
    stages = []
    for start, stop in itertools.pairwise(boundaries):
        turn_count = totals.turns[start:stop].sum()
        stages.append(
            Stage(
                days=(start, stop - 1),
                units_alike=float(totals.unit_matches[start:stop].sum() / turn_count),
                orders_alike=float(totals.order_matches[start:stop].sum() / turn_count),
                both_alike=float(totals.full_matches[start:stop].sum() / turn_count),
                gap=money_gaps[stop - 1].item(),
            )
        )
    return Fidelity(stages), results


def _measure_daily_totals(player: Player, fixtures: Sequence[Fixture]) -> tuple[_DailyTotals, MatchResults]:
    day_count = max(fixture.configuration.day_count for fixture in fixtures)
    callbacks: list[_AgreementCallback] = []

    def create_callback(rules: Rules, game_indices: list[int]) -> _AgreementCallback:
        callback = _AgreementCallback(rules, [fixtures[game] for game in game_indices], day_count)
        callbacks.append(callback)
        return callback

    results = play(player, RecordedPlayer.GHOST, fixtures, create_callback)
    totals = np.sum([callback.totals for callback in callbacks if callback.is_finished], axis=0)
    return _DailyTotals(*totals), results


class _AgreementCallback:
    """A `BlockCallback` that compares the first player's commands with its ghost's."""

    def __init__(self, rules: Rules, fixtures: Sequence[Fixture], day_count: int) -> None:
        self.totals = _DailyTotals(*np.zeros((len(_DailyTotals._fields), day_count), np.int64))
        self.is_finished = False  # a block with a submission may be abandoned, and restarted in parts
        self._rules, self._previous_money = rules, 0
        # Selects the first player of each game from a [batch, player, ...] array.
        self._player_index = np.arange(len(fixtures)), np.array([fixture.seat for fixture in fixtures])
        recorded_commands = []
        for fixture in fixtures:
            if fixture.ghosts:
                commands = _mask_ineffective_commands(fixture.ghosts.commands, fixture.ghosts.work)
                recorded_commands.append(pad_unit_rows(commands[:, fixture.seat], rules))
        self._recorded_commands = np.stack(recorded_commands)  # [game, step, row]

    def on_step(self, step: int, state: State, record: StepRecord | None) -> None:
        money = np.asarray(state.money).T[self._player_index].sum(dtype=np.int64)
        money_gain, self._previous_money = money - self._previous_money, money
        if record is None:
            return
        executed = np.asarray(record.executed).T[self._player_index]
        work = np.asarray(record.work).T[self._player_index]
        is_equal = _mask_ineffective_commands(executed, work) == self._recorded_commands[:, step - 1]
        units_match = is_equal[:, : self._rules.max_units].all(axis=1)
        orders_match = is_equal[:, self._rules.max_units :].all(axis=1)
        day = (step - 1) // int(self._rules.turns_per_day)
        self.totals.turns[day] += len(executed)
        self.totals.unit_matches[day] += units_match.sum()
        self.totals.order_matches[day] += orders_match.sum()
        self.totals.full_matches[day] += (units_match & orders_match).sum()
        self.totals.money_gain[day] += money_gain

    def on_block_end(self, results: MatchResults) -> None:
        self.is_finished = True
        del self._recorded_commands  # it is large, and only `totals` is still needed


def _mask_ineffective_commands(
    commands: Int[np.ndarray, "*rows"], work: Bool[np.ndarray, "*rows"]
) -> Int[np.ndarray, "*rows"]:
    """Zero the `commands` that are neither `work` nor moves."""
    return commands * (work | np.isin(commands, MOVES))
