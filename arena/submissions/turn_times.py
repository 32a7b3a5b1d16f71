"""Statistics of a submission's turn times, whose size does not grow with the number of games."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping

import msgspec
import numpy as np

_BIN_RATIO = 1.01  # of the upper edge of a histogram bin to its lower edge
_MIN_SECONDS = 1e-9


class TurnTimes(msgspec.Struct, frozen=True):
    """The wall-clock durations of one submission's turns, in one game or several."""

    turn_count: int
    total_seconds: float
    max_seconds: float
    slowest_game: int  # the game index of the turn that took `max_seconds`
    slowest_step: int
    max_bank_seconds: float  # the most of its time bank that one game used
    histogram: dict[int, int]  # turn counts; bin i ends at `_BIN_RATIO**i` seconds

    @classmethod
    def from_game(cls, game: int, seconds_by_step: Mapping[int, float], bank_seconds: float) -> "TurnTimes":
        """Summarize the game with index `game`, in which the submission used `bank_seconds` of its bank."""
        seconds = np.array(list(seconds_by_step.values()))
        bins = np.ceil(np.log(seconds.clip(_MIN_SECONDS)) / math.log(_BIN_RATIO)).astype(int)
        return cls(
            turn_count=len(seconds),
            total_seconds=float(seconds.sum()),
            max_seconds=float(seconds.max()),
            slowest_game=game,
            slowest_step=list(seconds_by_step)[seconds.argmax()],
            max_bank_seconds=bank_seconds,
            histogram=Counter(bins.tolist()),
        )

    @property
    def mean_seconds(self) -> float:
        """The mean duration of a turn."""
        return self.total_seconds / self.turn_count

    def compute_quantile(self, fraction: float) -> float:
        """Return the duration that `fraction` of the turns do not exceed, overestimated by at most 1%."""
        bins, counts = np.transpose(sorted(self.histogram.items()))
        index = np.searchsorted(counts.cumsum(), fraction * self.turn_count)
        return min(_BIN_RATIO ** int(bins[index]), self.max_seconds)


def merge_turn_times(turn_times: Iterable[TurnTimes | None]) -> TurnTimes | None:
    """Combine the `turn_times` of disjoint sets of games. None stands for a set without a timed turn."""
    parts = [part for part in turn_times if part is not None]
    if not parts:
        return None
    histogram: Counter[int] = Counter()
    for part in parts:
        histogram.update(part.histogram)
    return msgspec.structs.replace(
        max(parts, key=lambda part: part.max_seconds),
        turn_count=sum(part.turn_count for part in parts),
        total_seconds=sum(part.total_seconds for part in parts),
        max_bank_seconds=max(part.max_bank_seconds for part in parts),
        histogram=histogram,
    )
