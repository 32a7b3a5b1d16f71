"""Extracting ghosts from recordings, by replaying them to see what each command did."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from jax import Array
from jaxtyping import Shaped

from verdax.agents.kaggriculture.ghosts import Ghosts
from verdax.arena.fixtures import Fixture
from verdax.arena.games.blocks import MatchBlock
from verdax.arena.games.callbacks import BlockHooks
from verdax.arena.games.match_step import DayRecord, StepRecord
from verdax.arena.games.players import RecordedPlayer
from verdax.arena.games.results import MatchResults
from verdax.arena.games.scheduling import play_fixtures
from verdax.envs.kaggriculture.catalog import PLAYER_COUNT
from verdax.envs.kaggriculture.luck import Luck, make_unpinned_luck


def attach_ghosts(fixtures: Sequence[Fixture]) -> list[Fixture]:
    """Return `fixtures` with `ghosts` set wherever there is a recording.

    `play` calls this itself. Call it beforehand to share one extraction between several matches.
    """
    pending = [fixture for fixture in fixtures if fixture.recording and not fixture.ghosts]
    if not pending:
        return list(fixtures)
    ghosts_by_game = _extract_ghosts(pending)
    ghosts = {fixture: ghosts_by_game[game] for game, fixture in enumerate(pending)}
    return [
        replace(fixture, ghosts=ghosts[fixture]) if fixture in ghosts else fixture for fixture in fixtures
    ]


def _extract_ghosts(fixtures: Sequence[Fixture]) -> dict[int, Ghosts]:
    """Replay each of `fixtures` verbatim, and return their ghosts by game index."""
    ghosts_by_game: dict[int, Ghosts] = {}

    def create_hooks(block: MatchBlock) -> BlockHooks:
        recorder = _GhostRecorder(block)
        return BlockHooks(
            on_day_end=recorder.record_day,
            on_block_end=lambda results: ghosts_by_game.update(recorder.create_ghosts(results)),
        )

    players = RecordedPlayer.VERBATIM, RecordedPlayer.VERBATIM
    play_fixtures(players, [fixture.with_recorded_luck() for fixture in fixtures], create_hooks)
    return ghosts_by_game


class _GhostRecorder:
    """Copies the executed commands, the work mask and the weeds of one block to the host, a day at a time."""

    def __init__(self, block: MatchBlock) -> None:
        self._block = block
        row_count = block.rules.max_units + block.rules.max_orders
        shape = block.game_count, block.configuration.transition_count, PLAYER_COUNT, row_count
        self._commands, self._work = np.empty(shape, np.int32), np.empty(shape, bool)
        self._weeds = np.stack([make_unpinned_luck(block.configuration).weeds] * block.game_count)

    def record_day(self, steps: range, day_record: DayRecord, last_step: StepRecord) -> None:
        game_count = self._block.game_count

        def copy_rows(rows: Shaped[Array, "hour row player batch"]) -> np.ndarray:
            by_game = np.asarray(rows.transpose(3, 0, 2, 1))  # the device transposes faster than the host
            return by_game[:game_count, : len(steps)]

        self._commands[:, steps.start : steps.stop] = copy_rows(day_record.executed)
        self._work[:, steps.start : steps.stop] = copy_rows(day_record.work)
        completed_days, hour = divmod(steps.stop, self._block.configuration.turns_per_day)
        if hour == 0:  # the last day may end before its night
            self._weeds[:, completed_days - 1] = np.moveaxis(np.asarray(last_step.weeds), -1, 0)[:game_count]

    def create_ghosts(self, results: MatchResults) -> dict[int, Ghosts]:
        ghosts_by_game = {}
        for batch_index, game in enumerate(self._block.game_indices):
            luck = Luck(results.shops[game], self._weeds[batch_index])
            ghosts_by_game[game] = Ghosts(self._commands[batch_index], self._work[batch_index], luck)
        return ghosts_by_game
