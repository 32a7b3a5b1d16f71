"""Callbacks that follow a match on the host."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from verdax.arena.games.blocks import MatchBlock
from verdax.arena.games.match_step import DayRecord, StepRecord
from verdax.arena.games.results import MatchResults
from verdax.envs.kaggriculture.engine.rules import Rules
from verdax.envs.kaggriculture.state import State


class BlockCallback(Protocol):
    """Receives every step of one block of games."""

    def on_step(self, step: int, state: State, record: StepRecord | None, /) -> None:
        """Receive the batched `state` at `step`, and the `record` of the transition to it (None at step 0).

        The next step reuses the buffers of `state`, so copy any array that must outlive this call.
        """

    def on_block_end(self, results: MatchResults, /) -> None:
        """Receive the match's `results`, in which the rows of this block are now final."""


# Takes a block's rules and game indices. If it returns None, the block runs without a callback.
CallbackFactory = Callable[[Rules, list[int]], BlockCallback | None]
ProgressCallback = Callable[[int, int], None]  # takes the number of finished games, and the total


class BlockHooks(NamedTuple):
    """The points at which the match loop calls out. Each is optional, and `on_step` slows the loop down."""

    on_step: Callable[[int, State, StepRecord | None], None] | None = None
    # Takes the day's steps, their record, and the record of the last one. Fused days do not call it.
    on_day_end: Callable[[range, DayRecord, StepRecord], None] | None = None
    on_block_end: Callable[[MatchResults], None] | None = None


HookFactory = Callable[[MatchBlock], BlockHooks]


def adapt_callbacks(callback_factory: CallbackFactory) -> HookFactory:
    """Return a factory of hooks that call the callbacks of `callback_factory`."""

    def create_hooks(block: MatchBlock) -> BlockHooks:
        callback = callback_factory(block.rules, block.game_indices)
        if callback is None:
            return BlockHooks()
        return BlockHooks(on_step=callback.on_step, on_block_end=callback.on_block_end)

    return create_hooks
