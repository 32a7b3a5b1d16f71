"""Distributing games with submissions over the cores. Each core runs one block, one agent at a time."""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from verdax.arena.submissions.source import Submission
from verdax.envs.common.threads import get_core_count, run_in_threads

SUBMISSION_BLOCK_SIZE = 8  # games in a block that has a submission
MAX_SESSION_BYTES = 2**29  # for one submission's processes in a block, unless a single one needs more

BlockT = TypeVar("BlockT")


class BlockRestartError(Exception):
    """A block's agents need more memory, separate processes or file streams. Split it and play it again."""


def get_max_game_count(submission: Submission) -> int:
    """Return how many games a block may hold, given the peak memory measured for `submission` so far."""
    fitting_count = MAX_SESSION_BYTES // max(submission.peak_bytes, 1)
    return min(max(fitting_count, 1), SUBMISSION_BLOCK_SIZE)


def split_submission_games(games: Sequence[int], submissions: Sequence[Submission]) -> Iterator[list[int]]:
    """Yield blocks of `games` that load all cores equally, each sized for the memory of `submissions`.

    The last game of a block repeats up to `SUBMISSION_BLOCK_SIZE`, so that one program plays all blocks.
    """
    start = 0
    while start < len(games):
        # Computed for each block, because the blocks before it may have measured a higher peak.
        max_game_count = min(map(get_max_game_count, submissions))
        blocks_per_core = math.ceil(len(games) / (get_core_count() * max_game_count))
        game_count = math.ceil(len(games) / (get_core_count() * blocks_per_core))
        block = games[start : start + game_count]
        start += len(block)
        yield [*block, *[block[-1]] * (SUBMISSION_BLOCK_SIZE - len(block))]


def run_submission_blocks(
    play_block: Callable[[BlockT], None], blocks: Iterator[BlockT], stop: threading.Event
) -> None:
    """Call `play_block` on each of `blocks`, taking the next one only when a core is free.

    An error or Ctrl-C sets `stop`, which `play_block` must check.
    """
    run_in_threads(play_block, blocks, get_core_count(), stop)
