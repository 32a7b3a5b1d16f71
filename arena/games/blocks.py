"""Splitting fixtures into blocks: the batches of games that are stepped together."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from verdax.arena.fixtures import Fixture
from verdax.arena.submissions import Submission, split_submission_games
from verdax.envs.blocks import get_worker_devices, split_into_blocks
from verdax.envs.kaggriculture.configuration import Configuration
from verdax.envs.kaggriculture.engine.rules import Rules, make_rules


class MatchBlock(NamedTuple):
    """Games that share a configuration and a takeover step.

    Each batch size compiles separately, so a block is padded to a common size by repeating its last game.
    """

    rules: Rules
    game_indices: list[int]  # without the padding
    fixtures: list[Fixture]  # by batch index, with the padding

    @classmethod
    def from_indices(
        cls, rules: Rules, padded_indices: list[int], match_fixtures: Sequence[Fixture]
    ) -> "MatchBlock":
        """Create the block of the games at `padded_indices` in `match_fixtures`."""
        game_indices = list(dict.fromkeys(padded_indices))
        return cls(rules, game_indices, [match_fixtures[game] for game in padded_indices])

    @property
    def game_count(self) -> int:
        """The number of games, without the padding."""
        return len(self.game_indices)

    @property
    def batch_size(self) -> int:
        """The number of games, with the padding."""
        return len(self.fixtures)

    @property
    def configuration(self) -> Configuration:
        """The configuration of every game."""
        return self.fixtures[0].configuration

    @property
    def takeover_step(self) -> int:
        """The step until which every game follows its recording."""
        return self.fixtures[0].takeover_step

    def get_seats(self, side: int) -> Int[np.ndarray, " batch"]:
        """Return the seat of the player on `side` in each game."""
        return np.array([fixture.seat ^ side for fixture in self.fixtures], np.int32)


def split_fixtures(
    fixtures: Sequence[Fixture], game_indices: Iterable[int], submissions: Sequence[Submission]
) -> Iterator[MatchBlock]:
    """Yield blocks that cover the games at `game_indices` in `fixtures`.

    With `submissions`, the size of a block depends on the memory that they have used so far, so the blocks
    are created lazily.
    """
    groups: dict[tuple[Configuration, int], list[int]] = defaultdict(list)
    for game in game_indices:
        groups[fixtures[game].configuration, fixtures[game].takeover_step].append(game)
    for (configuration, _), group in groups.items():
        rules = make_rules(configuration)
        recorded_unit_count = max(fixtures[game].recorded_unit_count for game in group)
        if recorded_unit_count > rules.max_units:
            rules = make_rules(configuration, max_units=recorded_unit_count)
        batches: Iterable[list[int]]
        if submissions:
            batches = split_submission_games(group, submissions)
        else:
            batches = split_into_blocks(group, rules.schedule.block_size, len(get_worker_devices()))
        for padded_indices in batches:
            yield MatchBlock.from_indices(rules, padded_indices, fixtures)
