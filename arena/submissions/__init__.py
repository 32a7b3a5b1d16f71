"""Kaggle submissions, each a `main.py` or an archive of one, which play in processes of their own.

`source` loads a submission. A `SubmissionSession` plays it in one block of games, through a `WorkerPool`
whose fork servers fork the workers.

`fork_server` and the modules that it imports run in those processes, which skip this module. They import
only the standard library and each other, so that they start quickly and can be forked.
"""

from verdax.arena.submissions.failures import Failure, FailureEffect
from verdax.arena.submissions.notices import Notice
from verdax.arena.submissions.scheduler import (
    BlockRestartError,
    run_submission_blocks,
    split_submission_games,
)
from verdax.arena.submissions.session import SubmissionSession
from verdax.arena.submissions.source import Submission, load_submission
from verdax.arena.submissions.turn_times import TurnTimes, merge_turn_times

__all__ = [
    "BlockRestartError",
    "Failure",
    "FailureEffect",
    "Notice",
    "Submission",
    "SubmissionSession",
    "TurnTimes",
    "load_submission",
    "merge_turn_times",
    "run_submission_blocks",
    "split_submission_games",
]
