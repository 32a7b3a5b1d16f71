"""The CPU time of a breakdown, relative to that of the same match. Arguments: optional recorded games."""

import statistics
import sys
import time
from collections.abc import Sequence

import msgspec

from verdax.arena.breakdown.report import Breakdown
from verdax.arena.fixtures import Fixture, fresh_fixtures, recorded_fixtures
from verdax.arena.games import play
from verdax.arena.host import load_player
from verdax.arena.machine import start_jax
from verdax.arena.match import Match
from verdax.envs.kaggriculture import load_games

GAME_COUNT = 128
REPEAT_COUNT = 5


def compare_cpu_time(first: str, second: str, fixtures: Sequence[Fixture]) -> str:
    """Time both reports of `first` against `second` on `fixtures`, from the games to the text and JSON."""
    players = load_player(first), load_player(second)

    def time_report(report_type: type[Match | Breakdown]) -> float:
        start = time.process_time()
        report = report_type.of(play(*players, fixtures, record_ledger=report_type is Breakdown))
        report.format_text()
        msgspec.json.encode(report)
        return time.process_time() - start

    # The two alternate, so that both meet the same load. The first round compiles.
    _, *rounds = [(time_report(Match), time_report(Breakdown)) for _ in range(1 + REPEAT_COUNT)]
    match_seconds, breakdown_seconds = map(statistics.median, zip(*rounds, strict=True))
    return (
        f"{first} against {second}, {len(fixtures)} games: match {match_seconds:.2f} s, "
        f"breakdown {breakdown_seconds:.2f} s, ratio {breakdown_seconds / match_seconds:.2f}"
    )


if __name__ == "__main__":
    start_jax()
    print(compare_cpu_time("script", "starter", fresh_fixtures(GAME_COUNT)), flush=True)
    if paths := sys.argv[1:]:
        print(compare_cpu_time("recorded", "recorded", recorded_fixtures(load_games(paths), None)))
