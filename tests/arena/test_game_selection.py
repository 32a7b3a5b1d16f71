"""Saving the losses and the flips, from Python and from the command line."""

import errno
import io
import json
import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from verdax.agents.kaggriculture.baselines import pass_agent, random_agent
from verdax.arena import recorded_matches
from verdax.arena.fixtures import fresh_fixtures, recorded_fixtures
from verdax.arena.game_selection import find_flips, find_losses, save_flips, save_losses
from verdax.arena.games import RecordedPlayer, play
from verdax.arena.parity.reference import OfficialGame
from verdax.arena.recorded_matches import record_match
from verdax.arena.replay_files import ReplayFiles
from verdax.arena.submissions import load_submission
from verdax.envs.common.errors import VerdaxError
from verdax.envs.kaggriculture import Recording
from verdax.envs.kaggriculture.replays.tapes import Tape

SHORT_SEASON = {"episodeSteps": 30}
SHORT_OPTION = '--configuration {"episodeSteps":30}'
NONDETERMINISTIC_SOURCE = """
import os
def agent(obs):
    if obs.step == 20 and obs.player == 1:
        raise RuntimeError
    return {"market": [["BUY_SEED", "WHEAT", 1 + os.urandom(1)[0] % 9]]}
"""


def write_buyer(path, amounts):
    """Write an agent that buys `amounts[seat]` wheat seeds, at $10 each, in step 0."""
    order = f'["BUY_SEED", "WHEAT", {amounts}[obs.player] * (obs.step == 0)]'
    path.write_text(f'def agent(obs):\n    print("turn")\n    return {{"market": [{order}]}}')
    return path


def read_replay(path):
    return json.loads(Path(path).read_text())


def replay_officially(replay):
    """Return the final money, by seat, that the actions of `replay` give in the official engine."""
    game = OfficialGame(replay["info"]["seed"], SHORT_SEASON)
    for entries in replay["steps"][1:]:
        game.step([entry["action"] or {} for entry in entries])
    return [farm["money"] for farm in game.observation(0)["farms"]]


def test_worst_losses_of_nondeterministic_agent_are_the_scored_games(command_line, tmp_path):
    (tmp_path / "main.py").write_text(NONDETERMINISTIC_SOURCE)
    options = f"--games 12 {SHORT_OPTION} --save saved --save-games losses --save-limit 9 --json"
    games = command_line("eval", f"match main.py pass {options}")["results"]
    worst_games = sorted(range(12), key=lambda index: games[index]["money"][0])[:9]
    paths = {index: f"saved/game-{index}-seed-{index // 2}-seat-{index % 2}.json" for index in worst_games}
    assert set(Path("saved").iterdir()) == set(map(Path, paths.values()))
    for index, path in paths.items():
        replay, seat = read_replay(path), games[index]["seat"]
        assert replay_officially(replay) == replay["rewards"] == games[index]["money"][:: 1 - 2 * seat]
        assert replay["steps"][21][seat]["status"] == ("ERROR" if seat else "ACTIVE")
    with pytest.raises(SystemExit, match="exists"):
        command_line("eval", f"match main.py pass {options}")


def test_flips_are_saved_in_both_versions_worst_first(tmp_path):
    opponent = load_submission(write_buyer(tmp_path / "opponent.py", [2, 2]))
    fixtures = fresh_fixtures(3, configuration=SHORT_SEASON)
    candidate, baseline = (
        record_match(
            load_submission(write_buyer(tmp_path / "a.py", amounts)), opponent, fixtures, (name, "x")
        )
        for name, amounts in [("new", [1, 5]), ("old", [3, 2])]
    )
    assert (find_losses(candidate.results), find_losses(baseline.results)) == ([1], [0, 2])
    assert find_flips(candidate.results, baseline.results) == [1, 0, 2]
    assert find_flips(candidate.results, candidate.results) == []
    replays = map(read_replay, save_flips(candidate, baseline, tmp_path / "flips", limit=2))
    assert [(replay["info"]["TeamNames"], replay["rewards"]) for replay in replays] == [
        (["x", "new"], [2980, 2950]),
        (["x", "old"], [2980, 2980]),
        (["new", "x"], [2990, 2980]),
        (["old", "x"], [2970, 2980]),
    ]
    assert [path.name for path in save_losses(candidate, tmp_path / "losses")] == [
        "game-1-seed-0-seat-1.json"
    ]
    with pytest.raises(VerdaxError, match="record_match"):
        save_losses(candidate.results, tmp_path)


def test_compare_saves_flips_and_logs_each_match(command_line, tmp_path):
    write_buyer(tmp_path / "new.py", [0, 1])
    arguments = f"compare new.py pass --games 2 {SHORT_OPTION} --logs logs"
    command_line("eval", f"{arguments} --save flips --save-games flips")
    rewards = {path.name: read_replay(path)["rewards"] for path in Path("flips").iterdir()}
    assert rewards == {
        "match-0-game-1-seed-0-seat-1.json": [3000, 2990],
        "match-1-game-1-seed-0-seat-1.json": [3000, 3000],
    }
    assert [path.read_text().count("] turn") for path in Path("logs").glob("match-0/*.log")] == [29, 29]
    with pytest.raises(SystemExit, match="this log exists"):
        command_line("eval", arguments)


def test_stored_commands_give_the_replay_that_is_saved_during_play(tmp_path):
    # Over 120 steps, with a takeover and pinned luck, against a ghost that needs credit for its wheat.
    purchase, hire = {"market": [["BUY_PRODUCT", "WHEAT", 100]]}, {"market": [["HIRE"]]}
    actions = [(hire, {}), *[({}, {})] * 20, ({}, purchase), *[({}, {})] * 108]
    recording = Recording.from_tape(
        Tape(seed=1, configuration={"episodeSteps": 131}, actions=actions), "tape"
    )
    fixtures, names = recorded_fixtures([recording], None, from_step=5), ("bot", None)
    (tmp_path / "main.py").write_text(
        f"def agent(obs):\n    return {purchase} if obs.step in (21, 125) else None"
    )
    for index, player in enumerate([load_submission(tmp_path / "main.py"), random_agent]):
        replay_files = ReplayFiles(tmp_path / f"direct-{index}", fixtures, names)
        play(player, RecordedPlayer.GHOST, fixtures, replay_files)
        match = record_match(player, RecordedPlayer.GHOST, fixtures, names)
        (path,) = match.save_games(tmp_path / f"stored-{index}", [0])
        assert read_replay(path) | {"id": 0} == read_replay(replay_files.paths[0]) | {"id": 0}
        assert index or read_replay(path)["info"]["onCredit"]


def test_forfeit_ranks_before_larger_loss(tmp_path):
    action = '{"farmer": ["PLANT", []]} if obs.player else {"market": [["BUY_SEED", "WHEAT", 1]]}'
    (tmp_path / "main.py").write_text(f"def agent(obs):\n    return ({action}) if obs.step == 3 else None")
    fixtures = fresh_fixtures(2, configuration=SHORT_SEASON)
    paths = save_losses(record_match(load_submission(tmp_path / "main.py"), pass_agent, fixtures), tmp_path)
    assert [len(read_replay(path)["steps"]) for path in paths] == [4, 30]


def raise_full_disk(*arguments):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


class FullFile(io.BytesIO):
    writelines = raise_full_disk


@pytest.mark.parametrize(("selection", "is_tmpdir_full"), [("1", False), ("losses", False), ("losses", True)])
def test_full_disk_keeps_report(command_line, tmp_path, monkeypatch, capsys, selection, is_tmpdir_full):
    write_buyer(tmp_path / "main.py", [0, 1])
    if is_tmpdir_full:
        full_tempfile = SimpleNamespace(TemporaryFile=FullFile, gettempdir=lambda: "TMPDIR")
        monkeypatch.setattr(recorded_matches, "tempfile", full_tempfile)
    else:
        monkeypatch.setattr(os, "fsync", raise_full_disk)
    options = f"--games 2 {SHORT_OPTION} --save saved --save-games {selection} --logs logs --json"
    with pytest.raises(SystemExit, match="cannot be written: No space left"):
        command_line("eval", f"match main.py pass {options}")
    output = capsys.readouterr()
    assert [game["money"] for game in json.loads(output.out)["results"]] == [[3000, 3000], [2990, 3000]]
    assert ("Some logs were not written" in output.err) != is_tmpdir_full
    assert not list(Path("saved").iterdir())


@pytest.mark.parametrize("selection", ["", "--save-games 7", "--save-games losses"])
def test_breakdown_of_one_game_names_files_by_its_index(command_line, tmp_path, selection):
    write_buyer(tmp_path / "main.py", [0, 1])
    command_line("eval", f"breakdown main.py pass {SHORT_OPTION} --game 7 --save out --logs out {selection}")
    file_names = sorted(path.name for path in Path("out").iterdir())
    assert file_names == ["game-7-seed-3-seat-1.json", "game-7-seed-3-seat-1.log"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--save-games losses", "needs an output directory"),
        ("--save saved --save-games losses 3", "not losses 3"),
        ("--save saved --save-games flips", "use `compare`"),
        ("--save saved --save-limit 3", "needs --save-games losses or flips"),
        ("--save saved --save-games losses --save-limit 0", "save_limit"),
        ("--logs logs", "no agent is a submission"),
        ("--from-step 3", "need recorded games"),
        ("--configuration []", "takes a JSON object"),
        pytest.param("--configuration " + "[" * 100_000, "nested too deeply", id="nested"),
        ('--configuration {"bordSize":5}', "unknown field `bordSize`"),
    ],
)
def test_invalid_options_report_cause_and_write_nothing(command_line, tmp_path, options, cause):
    with pytest.raises(SystemExit, match=cause):
        command_line("eval", f"match pass pass {options}")
    assert not list(tmp_path.iterdir())
