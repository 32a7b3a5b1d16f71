"""Running the blocks of a match on threads, and dividing them between hosts."""

import threading
from collections.abc import Sequence

import jax

from verdax.arena.fixtures import Fixture
from verdax.arena.games.blocks import MatchBlock, split_fixtures
from verdax.arena.games.callbacks import BlockHooks, HookFactory, ProgressCallback
from verdax.arena.games.players import Player
from verdax.arena.games.results import MatchResults, create_empty_results, merge_host_results, store_block
from verdax.arena.games.rollout import play_block
from verdax.arena.submissions import (
    BlockRestartError,
    Submission,
    run_submission_blocks,
    split_submission_games,
)
from verdax.envs.blocks import run_blocks_in_parallel


def play_fixtures(
    players: tuple[Player, Player],
    fixtures: Sequence[Fixture],
    create_hooks: HookFactory | None = None,
    on_progress: ProgressCallback | None = None,
    *,
    fuse_agents: bool = False,
    record_ledger: bool = False,
) -> MatchResults:
    """Play `fixtures`, whose ghosts must already be attached, in parallel blocks.

    Hooks must see every game, so with `create_hooks` each host plays all of them.
    """
    results = create_empty_results(players, fixtures, record_ledger)
    submissions = {side: player for side, player in enumerate(players) if isinstance(player, Submission)}
    results_lock, stop = threading.Lock(), threading.Event()
    finished_count = 0

    def run_block(block: MatchBlock) -> None:
        nonlocal finished_count
        hooks = BlockHooks() if create_hooks is None else create_hooks(block)
        try:
            final_state, reports = play_block(players, block, hooks, stop, fuse_agents, record_ledger)
        except BlockRestartError:  # a submission needs smaller blocks, or more isolation
            for padded_indices in split_submission_games(block.game_indices, list(submissions.values())):
                run_block(MatchBlock.from_indices(block.rules, padded_indices, fixtures))
            return
        with results_lock:
            store_block(results, players, block, final_state, reports)
            finished_count += block.game_count
            if on_progress:
                on_progress(finished_count, len(fixtures))
        if hooks.on_block_end:
            hooks.on_block_end(results)

    host_count = jax.process_count() if create_hooks is None else 1
    local_indices = range(jax.process_index() % host_count, len(fixtures), host_count)
    blocks = split_fixtures(fixtures, local_indices, list(submissions.values()))
    if submissions:
        try:
            run_submission_blocks(run_block, blocks, stop)
        finally:
            for submission in submissions.values():
                submission.snapshot.save_outputs()
    else:
        run_blocks_in_parallel(run_block, blocks, stop)
    for side, submission in submissions.items():
        results.notices |= {(side, notice) for notice in submission.list_notices()}
    if host_count > 1:
        merge_host_results(results)
    return results
