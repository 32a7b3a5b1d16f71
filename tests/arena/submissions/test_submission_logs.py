"""A submission's log files and turn times."""

import re
import tarfile
from pathlib import Path

import numpy as np
import pytest

from verdax.agents.kaggriculture.baselines import pass_agent
from verdax.arena.fixtures import fresh_fixtures
from verdax.arena.games import play
from verdax.arena.match import Match
from verdax.arena.submissions import TurnTimes, load_submission, merge_turn_times
from verdax.arena.submissions.logs import MAX_LOG_BYTES
from verdax.envs.common.errors import VerdaxError

SHORT_SEASON = {"episodeSteps": 30}


def write_agent(directory, statement, setup=""):
    """Write an agent that prints in step 2, and runs `statement`, on line 6, in step 7 of seat 1."""
    path = directory / "my bot é" / "main.py"
    path.parent.mkdir(exist_ok=True)
    source = f"""import ctypes, os, sys, time
{setup}
def agent(obs):
    if obs.step == 2: print("seat", obs.player, "é🌾"), print("warning", end="", file=sys.stderr)
    if obs.step == 7 and obs.player == 1:
        {statement}
"""
    path.write_text(source, encoding="utf-8")
    return path


def play_agent(path, configuration=SHORT_SEASON, **options):
    return play(
        load_submission(path, **options), pass_agent, fresh_fixtures(2, 3, configuration=configuration)
    )


def read_log(results, game):
    return Path(results.log_paths[game, 0]).read_text(encoding="utf-8")


def test_each_game_logs_its_own_output_and_full_traceback(tmp_path):
    path = write_agent(tmp_path, "helper.divide(0)", setup="import helper")
    helper_source = (
        "def divide(x):\n try: 1 / x\n except Exception as error: raise KeyError('EGGS') from error"
    )
    path.with_name("helper.py").write_text(helper_source)
    results = play_agent(path, log_directory=tmp_path / "logs")

    assert read_log(results, 0) == f"{path}, seed 3, seat 0\n[step 2] seat 0 é🌾\n[step 2] warning"
    log = read_log(results, 1)
    directory = path.parent.resolve()
    assert re.findall(r'\[step 7\]   File "(.*)", line (\d+)', log) == [
        (f"{directory}/helper.py", "2"),
        (f"{directory}/main.py", "6"),
        (f"{directory}/helper.py", "3"),
    ]
    assert "[step 7] ZeroDivisionError" in log and "[step 7]     helper.divide(0)" in log
    assert log.endswith("[step 7] Failure: KeyError: 'EGGS' (helper.py, line 3)\n")
    report = Match.of(results)
    assert report.troubles.failures[0].log == str(tmp_path / "logs" / "game-1-seed-3-seat-1.log")
    assert f"Log: {report.troubles.failures[0].log}" in report.page().text()
    assert "--logs" not in report.page().text()


def test_failure_without_logs_says_how_to_get_them(tmp_path):
    assert "--logs DIRECTORY" in Match.of(play_agent(write_agent(tmp_path, "1 / 0"))).page().text()


@pytest.mark.parametrize(
    ("statement", "cause"),
    [
        ("ctypes.string_at(0)", "died of signal 11"),
        ("time.sleep(100)", "timed out"),
        ("[print('x' * 999) for _ in iter(int, 1)]", "timed out"),
    ],
)
def test_crash_or_hang_keeps_last_output_and_stack(tmp_path, statement, cause):
    path = write_agent(tmp_path, f"print('before'), os.write(2, b'native \\xff\\n'), {statement}")
    log = read_log(play_agent(path, time_bank=0, log_directory=tmp_path / "logs"), 1)
    assert "[step 7] before\n[step 7] native ?\n" in log
    assert re.search(r'\[step 7\]   File ".*main.py", line 6 in agent', log)
    assert log.splitlines()[-1].startswith(f"[step 7] Failure: {cause}")
    assert len(log.encode()) <= MAX_LOG_BYTES


def test_long_log_keeps_its_start_and_its_traceback(tmp_path):
    path = write_agent(tmp_path, "print('line\\n' * 10**6), 1 / 0")
    log = read_log(play_agent(path, log_directory=tmp_path / "logs"), 1)
    assert MAX_LOG_BYTES - 100 < len(log.encode()) <= MAX_LOG_BYTES
    assert "[step 2] seat 1" in log and "bytes omitted]" in log and "[step 7] Traceback" in log


def test_restarted_block_logs_once_and_later_match_keeps_earlier_logs(tmp_path):
    path = write_agent(tmp_path, "sys.stdout.buffer.write(b'bytes\\n'), 1 / 0")
    with tarfile.open(tmp_path / "bot.tar", "w") as archive:
        archive.add(path, "main.py")
    log_directory = tmp_path / "logs"
    log = read_log(play_agent(tmp_path / "bot.tar", log_directory=log_directory), 1)
    assert log.count("seat 1 é") == 1 and "[step 7] bytes\n" in log and 'File "main.py", line 6' in log

    play_agent(write_agent(tmp_path, "pass"), log_directory=log_directory)
    assert (log_directory / "game-1-seed-3-seat-1.log").read_text(encoding="utf-8") == log
    assert len(list(log_directory.iterdir())) == 4
    with pytest.raises(VerdaxError, match=r"main\.py: File exists"):
        load_submission(path, log_directory=path)


def test_turn_times_locate_slowest_turn_and_count_time_bank(tmp_path):
    results = play_agent(write_agent(tmp_path, "time.sleep(1.5)"), SHORT_SEASON | {"actTimeout": 1.25})
    report = Match.of(results, "bot")
    times, opponent_times = report.turn_times
    assert (times.turns, times.slowest_game, times.slowest_step, opponent_times) == (58, 1, 7, None)
    assert times.max_seconds >= 1.5 and times.mean_seconds >= 1.5 / 58
    assert times.max_bank_seconds == pytest.approx(times.max_seconds - 1.25)
    assert "Turn times of bot: mean" in report.page().text()


def test_merged_turn_times_match_numpy():
    seconds = np.random.default_rng(0).lognormal(-6, 2, (5, 700))
    times = merge_turn_times(
        [None, *(TurnTimes.from_game(game, dict(enumerate(row)), game) for game, row in enumerate(seconds))]
    )
    assert (times.mean_seconds, times.max_bank_seconds) == (pytest.approx(seconds.mean()), 4)
    assert seconds[times.slowest_game, times.slowest_step] == times.max_seconds == seconds.max()
    for fraction in (0.5, 0.99):
        assert (
            1
            <= times.compute_quantile(fraction) / np.quantile(seconds, fraction, method="inverted_cdf")
            <= 1.01
        )
