"""The results of a match, and how they are assembled from blocks and hosts."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Int

from verdax.agents.kaggriculture.ghosts import COLLAPSE_THRESHOLD
from verdax.arena.fixtures import Fixture
from verdax.arena.games.blocks import MatchBlock
from verdax.arena.games.controllers import ControllerReport
from verdax.arena.games.ledger import Ledger
from verdax.arena.games.match_step import MatchState, PlayerCounters
from verdax.arena.games.players import Player, RecordedPlayer
from verdax.arena.submissions import Failure, FailureEffect, Notice, TurnTimes, merge_turn_times
from verdax.envs.common.devices import gather_from_hosts
from verdax.envs.kaggriculture.catalog import MAX_SHOPS, PLAYER_COUNT
from verdax.envs.kaggriculture.engine import faults, town

GameAndSide = tuple[int, int]


@dataclass
class MatchResults:
    """The result of `play`, with one row per fixture. Index 0 of the `side` axis is the first player."""

    fixtures: Sequence[Fixture]
    money: Int[np.ndarray, "game side"]  # dollars, minus any debt
    shops: Int[np.ndarray, "game shop"]  # in order of opening, padded with NO_SHOP
    counter_totals: Int[np.ndarray, "game side counter"]  # the fields of `PlayerCounters`, summed over days
    daily_counters: Int[np.ndarray, "day side counter"]  # the same fields, summed over games
    peak_debt: Int[np.ndarray, "game side"]  # the most dollars that a ghost owed
    collapsed: Bool[np.ndarray, "game side"]  # whether a ghost repeated too little of its recorded work
    ghost_count: int  # ghosts that met a live player; against each other they cannot collapse
    failures: dict[GameAndSide, Failure]
    effects: dict[GameAndSide, FailureEffect] = field(default_factory=dict)  # read through `get_effect`
    notices: set[tuple[int, Notice]] = field(default_factory=set)  # each with the side of its submission
    ledger: Ledger | None = None  # only with `record_ledger`
    turn_times: tuple[TurnTimes | None, ...] = (None, None)  # by side; only a submission is timed
    log_paths: dict[GameAndSide, str] = field(default_factory=dict)  # of a submission with a `log_directory`

    @cached_property
    def seed_indices(self) -> Int[np.ndarray, " game"]:
        """The index of each game's seed among the distinct seeds, in order of first appearance."""
        index_by_seed: dict[int, int] = {}
        for fixture in self.fixtures:
            index_by_seed.setdefault(fixture.seed, len(index_by_seed))
        return np.array([index_by_seed[fixture.seed] for fixture in self.fixtures])

    @property
    def margins(self) -> Int[np.ndarray, " game"]:
        """The first player's money minus the second's."""
        return self.money[:, 0] - self.money[:, 1]

    @property
    def counters(self) -> PlayerCounters:
        """`counter_totals` by name, each of shape `[game, side]`."""
        return PlayerCounters(*np.moveaxis(self.counter_totals, -1, 0))

    @property
    def outcomes(self) -> Int[np.ndarray, " game"]:
        """1 for a win of the first player, 0 for a draw and -1 for a loss, by the official `env.run`.

        Its last step rewards both players with their money, even one that has stopped. If both stop before
        that step, the game ends with no rewards. An action on which `env.run` raises forfeits the game.
        """
        rewards = self.money.astype(float)
        for game, side in self.failures:
            if self.get_effect(game, side) is FailureEffect.FORFEITED or self._has_ended_early(game):
                rewards[game, side] = -np.inf
        is_win, is_loss = rewards[:, 0] > rewards[:, 1], rewards[:, 0] < rewards[:, 1]
        return is_win.astype(int) - is_loss

    def get_effect(self, game: int, side: int) -> FailureEffect | None:
        """Return the effect of the failure of `side` in `game`, or None if it did not fail."""
        if (game, side) not in self.failures:
            return None
        return self.effects.get((game, side), FailureEffect.STOPPED)

    def _has_ended_early(self, game: int) -> bool:
        last_step = self.fixtures[game].configuration.transition_count - 1
        return all(
            self.get_effect(game, side) is FailureEffect.STOPPED
            and self.failures[game, side].step < last_step
            for side in range(PLAYER_COUNT)
        )


def create_empty_results(
    players: tuple[Player, Player], fixtures: Sequence[Fixture], record_ledger: bool = False
) -> MatchResults:
    """Allocate zeroed results for a match of `players` on `fixtures`."""
    game_count, counter_count = len(fixtures), len(PlayerCounters._fields)
    day_count = max(fixture.configuration.day_count for fixture in fixtures)
    has_one_ghost = sum(player is RecordedPlayer.GHOST for player in players) == 1
    return MatchResults(
        fixtures,
        money=np.zeros((game_count, PLAYER_COUNT), np.int64),
        shops=np.zeros((game_count, MAX_SHOPS), np.int32),
        counter_totals=np.zeros((game_count, PLAYER_COUNT, counter_count), np.int32),
        daily_counters=np.zeros((day_count, PLAYER_COUNT, counter_count), np.int64),
        peak_debt=np.zeros((game_count, PLAYER_COUNT), np.int32),
        collapsed=np.zeros((game_count, PLAYER_COUNT), bool),
        ghost_count=game_count if has_one_ghost else 0,
        failures={},
        ledger=Ledger.create_empty(game_count, day_count) if record_ledger else None,
    )


def store_block(
    results: MatchResults,
    players: tuple[Player, Player],
    block: MatchBlock,
    final_state: MatchState,
    reports: Sequence[ControllerReport],
) -> None:
    """Write the rows of `block` into `results`, from its `final_state` and the `reports` of both sides."""
    games, batch_indices = np.array(block.game_indices), np.arange(block.game_count)
    first_seats = final_state.first_seat[batch_indices]
    seats = np.stack([first_seats, 1 - first_seats], axis=1)  # [game, side]
    by_side = seats, batch_indices[:, None]  # indexes a [player, batch] array into [game, side]
    state = final_state.state

    results.money[games] = (state.money - final_state.debt)[by_side]
    results.peak_debt[games] = final_state.peak_debt[by_side]
    results.shops[games] = np.asarray(town.get_open_shops(block.rules, state)).T[batch_indices]

    if results.ledger is not None and final_state.ledger is not None:
        by_game = final_state.ledger.transpose(3, 4, 1, 0, 2)[by_side]  # [game, side, field, day, order]
        for array, values in zip(results.ledger, by_game.transpose(2, 0, 3, 1, 4), strict=True):
            array[games, : block.configuration.day_count] = values

    counters = final_state.counters[..., : block.game_count]  # [day, counter, player, game]
    results.counter_totals[games] = counters.sum(axis=0).transpose(1, 2, 0)[by_side]
    for side, player in enumerate(players):
        side_counters = np.where(seats[:, side], counters[:, :, 1], counters[:, :, 0])
        results.daily_counters[: len(counters), side] += side_counters.sum(axis=-1)
        if player is RecordedPlayer.GHOST:
            _mark_collapsed_ghosts(results, block, side)

    block_times = (report.turn_times for report in reports)
    results.turn_times = tuple(map(merge_turn_times, zip(results.turn_times, block_times, strict=True)))
    for side, report in enumerate(reports):
        for batch_index, path in report.log_paths.items():
            results.log_paths[block.game_indices[batch_index], side] = path

    failures = {
        (batch_index, side): failure_and_effect
        for side, report in enumerate(reports)
        for batch_index, failure_and_effect in report.failures.items()
    }
    # A fault in the engine replaces any other failure of that player.
    fault_flags = state.fault[by_side]
    for batch_index, side in np.argwhere(fault_flags).tolist():
        cause = faults.describe_faults(fault_flags[batch_index, side])
        failures[batch_index, side] = Failure(int(state.step[batch_index]), cause), FailureEffect.FORFEITED
    for (batch_index, side), (failure, effect) in sorted(failures.items()):
        game = block.game_indices[batch_index]
        results.failures[game, side] = failure
        results.effects[game, side] = effect


def _mark_collapsed_ghosts(results: MatchResults, block: MatchBlock, side: int) -> None:
    repeated_counts = results.counters.repeated
    for game, fixture in zip(block.game_indices, block.fixtures, strict=False):
        if fixture.ghosts and fixture.recording:
            work_count = np.count_nonzero(fixture.ghosts.work[fixture.takeover_step :, fixture.seat ^ side])
            results.collapsed[game, side] = repeated_counts[game, side] < COLLAPSE_THRESHOLD * work_count


def merge_host_results(results: MatchResults) -> None:
    """Add the other hosts' games to `results`. Each host has left the rows that it did not play at zero."""
    for array in (*vars(results).values(), *(results.ledger or ())):
        if isinstance(array, np.ndarray):
            buffers = gather_from_hosts(array.tobytes(), bytes)
            array[...] = sum(np.frombuffer(buffer, array.dtype).reshape(array.shape) for buffer in buffers)
    for failures in gather_from_hosts(list(results.failures.items()), list[tuple[GameAndSide, Failure]]):
        results.failures.update(failures)
    for effects in gather_from_hosts(list(results.effects.items()), list[tuple[GameAndSide, FailureEffect]]):
        results.effects.update(effects)
    for log_paths in gather_from_hosts(list(results.log_paths.items()), list[tuple[GameAndSide, str]]):
        results.log_paths.update(log_paths)
    host_times = gather_from_hosts(results.turn_times, tuple[TurnTimes | None, ...])
    results.turn_times = tuple(map(merge_turn_times, zip(*host_times, strict=True)))
    results.notices.update(*gather_from_hosts(list(results.notices), list[tuple[int, Notice]]))
