"""The commands of `eval.py` that play farm games and report on them."""

import errno
import os
import re
from functools import partial

import msgspec
import numpy as np
import pytest


@pytest.fixture
def run_eval(command_line):
    return partial(command_line, "eval")


def test_compare_with_ghosts_counts_flips(run_eval, recorded_games, tmp_path):
    tapes = [game.tape for game in recorded_games]
    for tape in tapes:
        (tmp_path / f"{tape.seed}.json").write_bytes(msgspec.json.encode(tape))
    report = run_eval("compare pass recorded --ghosts . --player Ana --json")
    # Both recorded players lose money, so passing always wins.
    expected_gained = sum(tape.rewards[0] <= tape.rewards[1] for tape in tapes)
    assert (report["pairs"], report["gained"], report["lost"]) == (3, expected_gained, 0)
    assert report["p_value"] == min(2 * 0.5**expected_gained, 1)
    assert report["mean_money"] == [3000, pytest.approx(np.mean([tape.rewards[0] for tape in tapes]))]
    expected_diagnostics = {"failures": [], "ghosts": 3, "collapsed": [], "most_lent": 0}
    assert {key: report["troubles"][key] for key in expected_diagnostics} == expected_diagnostics


def test_saved_game_imports_and_replays(run_eval):
    original = run_eval("match starter pass --games 2 --save saved --save-games 1 --json")["results"][1]
    assert run_eval("import saved --out games.bin --json")["games"] == 1
    (replayed,) = run_eval("match recorded recorded --ghosts games.bin --player starter --json")["results"]
    assert (replayed["seat"], replayed["money"], replayed["shops"]) == (
        1,
        original["money"],
        original["shops"],
    )
    with pytest.raises(SystemExit, match="exists"):
        run_eval("match starter pass --games 2 --save saved --save-games 1")


def test_compare_lists_saved_games_that_import_and_replay(run_eval, tmp_path):
    lines = run_eval("compare starter pass --games 8 --save saved").splitlines()
    assert lines[-2:] == [f"Saved {path.relative_to(tmp_path)}" for path in sorted(tmp_path.glob("saved/*"))]
    assert run_eval("import saved --out games.bin --json")["games"] == 2
    original = run_eval("match starter pass --games 8 --luck pinned --json")["results"][0]
    (replayed,) = run_eval("match recorded recorded --ghosts games.bin --player starter --json")["results"]
    assert (replayed["money"], replayed["shops"]) == (original["money"], original["shops"])


def test_missing_player_error_lists_recorded_players(run_eval, recorded_games, tmp_path):
    (tmp_path / "game.json").write_bytes(msgspec.json.encode(recorded_games[0].tape))
    with pytest.raises(SystemExit, match=r"--player.*'Ana' \(1 game\), 'Zoë'"):
        run_eval("compare pass starter --ghosts game.json")
    with pytest.raises(SystemExit, match=r"knn:PATH:LABEL.*'Ana'"):
        run_eval("match knn:game.json pass")


def test_failed_write_preserves_existing_report(run_eval, tmp_path, monkeypatch):
    def fail_sync(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    (tmp_path / "report.html").write_text("existing")
    monkeypatch.setattr(os, "fsync", fail_sync)
    with pytest.raises(SystemExit, match="No space"):
        run_eval("match pass pass --games 8 --html report.html")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["existing"]


def test_default_opponent_separates_two_agents_weaker_than_starter(run_eval):
    report = run_eval("compare pass random --games 16 --json")
    assert report["players"] == ["pass", "random", "random"]
    assert (report["gained"], report["verdict"], report["decided_by"]) == (8, "better", "wins")


def test_compare_uses_seeds_as_samples(run_eval):
    report = run_eval("compare starter pass --opponent pass --games 8 --json")
    assert [report[key] for key in ("games", "pairs", "gained", "lost", "p_value")] == [8, 4, 4, 0, 0.125]
    assert (report["verdict"], report["more_seeds"]) == ("unclear", 2)


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        ("match starter pass", "8 wins, 0 draws"),
        ("compare starter pass --opponent pass", "+4/-0"),
        ("league pass starter", "#1 starter"),
        ("variance pass starter", "48 results"),
        ("shops starter", "First shop"),
        ("audit random", "Plants that died"),
    ],
)
def test_report_is_printed_and_written_as_self_contained_html(run_eval, tmp_path, arguments, expected_text):
    assert expected_text in run_eval(f"{arguments} --games 8 --html report.html")
    html = (tmp_path / "report.html").read_text()
    assert expected_text in html
    assert set(re.findall(r'(?:src|href)="([^,]*)', html)) == {"data:image/svg+xml;base64"}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("compare pass recorded", "need recorded games"),
        ("match pass pass --time-bank -1", "time_bank"),
        ("league pass pass", "two different agents"),
        ("match pass pass --html report.txt", "must end in .html"),
        ("match pass pass --games 0", "at least one game"),
        ("match pass .", "not a run directory"),
        ("match pass plan.json", "give script:plan.json"),
    ],
)
def test_invalid_arguments_report_cause(run_eval, tmp_path, arguments, cause):
    (tmp_path / "plan.json").write_text("{}")
    with pytest.raises(SystemExit, match=cause):
        run_eval(arguments)
