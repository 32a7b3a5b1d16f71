"""Loading tapes and Kaggle replays from files, directories and archives."""

import gzip
import io
import json
import math
import zipfile

import pytest

from verdax.envs.common.errors import VerdaxError
from verdax.envs.kaggriculture import load_games, replay
from verdax.envs.kaggriculture.replays import loading
from verdax.envs.kaggriculture.replays.loading import read_tapes


def make_tape(seed_count=1, step_count=2, **changes):
    """Return a tape in which player 0 buys melon seeds at $80, and player 1 hires two hands at $1."""
    first_actions = [{"market": [["BUY_SEED", "MELON", seed_count]]}, {"market": [["HIRE"], ["HIRE"]]}]
    return {
        "seed": 7,
        "players": ["Zoë", "農場"],
        "actions": [first_actions, *[[{}, None]] * (step_count - 1)],
    } | changes


def make_replay(statuses=(("ACTIVE", "ACTIVE"), ("DONE", "DONE")), money=(2920, 2998), **changes):
    """Return the game of `make_tape()`, as Kaggle stores it."""
    observation = {"farms": [{"money": amount} for amount in money]}
    steps = [
        [
            {"action": action, "status": status, "observation": observation}
            for action, status in zip(*step, strict=True)
        ]
        for step in [([{}, {}], ["ACTIVE"] * 2), *zip(make_tape()["actions"], statuses, strict=True)]
    ]
    info = {"seed": 7, "TeamNames": ["Zoë", "農場"]}
    return {"module_version": "1.32.7", "info": info, "rewards": money, "steps": steps} | changes


def make_zip(members):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content if isinstance(content, bytes) else json.dumps(content))
    return buffer.getvalue()


def write_file(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return path


def test_games_load_in_given_order(tmp_path):
    write_file(
        tmp_path / "directory/b.JSON", make_tape(2, configuration={"startingMoney": 500, "agentTimeout": 9})
    )
    write_file(tmp_path / "directory/a.json.gz", gzip.compress(json.dumps(make_tape(3)).encode()))
    write_file(tmp_path / "directory/notes.txt", b"not a game")
    single = write_file(tmp_path / "single", make_tape(1))
    games = load_games([single, tmp_path / "directory", str(single)])
    assert replay(games).money.tolist() == [[2920, 2998], [2760, 2998], [340, 498], [2920, 2998]]
    assert replay([]).money.shape == (0, 2)


def test_replay_spans_several_blocks(tmp_path):
    games = load_games([write_file(tmp_path / f"{count}.json", make_tape(count)) for count in range(7)]) * 43
    assert replay(games).money[:, 0].tolist() == [3000 - 80 * count for count in range(7)] * 43


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_encodings_and_crlf_are_accepted(tmp_path, encoding):
    text = json.dumps(make_tape(), indent=4, ensure_ascii=False).replace("\n", "\r\n")
    (game,) = load_games(write_file(tmp_path / "game.json", text.encode(encoding)))
    assert (game.seed, game.players) == (7, ("Zoë", "農場"))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "truncated"),
        (json.dumps(make_tape()).encode()[:-9], "truncated"),
        (gzip.compress(json.dumps(make_tape()).encode())[:-12], "ended before"),
        (b'{"actions": [[' + b"[" * 10**5, "nested too deeply"),
        (gzip.compress(b" " * 2**21), "unpacks to over 1 MiB"),
        ([[{"duration": 0.1}]], "not a Kaggriculture replay"),
        ({"hello": 1}, "not a Kaggriculture replay or tape.*seed"),
        (make_tape(version=2), "version 2"),
        (make_tape(seed=2**70), "seed"),
        (make_tape(configuration={"boardSize": 1}), "boardSize"),
        (make_tape(step_count=720), "720 steps"),
        ({"name": "connectx", "steps": []}, "connectx"),
        (make_replay(module_version="1.32.6", rewards=[1, 2998]), "rules of 1.32.6"),
        (make_replay(module_version="1.32.6", money=[None, None]), "no money to check"),
        (make_replay(rewards=[2921, 2998]), r"player 0 ends on \$2,920 .* \$2,921 is recorded"),
        (
            make_replay([("ACTIVE", "ACTIVE"), ("ERROR", "ERROR")], (2920, 5), rewards=[None, None]),
            "player 1 ends",
        ),
        (make_replay([("ACTIVE", "TIMEOUT"), ("DONE", "DONE")]), "player 1 crashed before play"),
        (make_replay(info={}), "seed"),
        (make_tape(rewards=[None, 3000]), "player 1 ends"),
        (make_tape(actions=[]), "no step was played"),
        (b'{"seed": NaN, "actions": [[' + b"[" * 10**5, "nested too deeply"),
        (make_zip({"game.json": make_tape()})[:-30], "zip archive is truncated"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_file_reports_name_and_cause(tmp_path, monkeypatch, content, cause):
    monkeypatch.setattr(loading, "MAX_FILE_BYTES", 2**20)
    with pytest.raises(VerdaxError, match=rf"bad\.json: .*{cause}"):
        load_games([write_file(tmp_path / "bad.json", content)])


@pytest.mark.parametrize(
    ("start", "item", "count", "end", "cause"),
    [
        (b'{"seed": 1, "actions": [', b"[0,0],", 4_000_001, b"[0,0]]}", "arrays and objects"),
        (b'{"steps": [', b"[],", 4_000_001, b"[]]}", "arrays and objects"),
        (b'{"seed": NaN, "configuration": {"a": [', b"{},", 4_000_001, b"{}]}}", "arrays and objects"),
        (b'{"seed": 1, "actions": [[{"market": [', b"0,", 16_000_001, b"0]}, {}]]}", "16,000,000 values"),
        (
            b'{"seed":1, "configuration":{"episodeSteps":9999, "maxMarketOrdersPerTurn":999}, "actions":[',
            b"[0,0],",
            9000,
            b"[0,0]]}",
            "over 32 MiB",
        ),
    ],
    ids=["tape", "replay", "configuration", "action", "commands"],
)
def test_decompression_bomb_is_skipped(tmp_path, start, item, count, end, cause):
    write_file(
        tmp_path / "games/dump.zip", make_zip({"big.gz": gzip.compress(start + item * count + end, 1)})
    )
    write_file(tmp_path / "games/good.json", make_tape())
    messages = []
    imported = loading.import_games(tmp_path / "games", tmp_path / "dataset", skip=messages.append)
    (message,) = messages
    assert "dump.zip/big.gz: " in message and cause in message
    assert "Wrote 1 game to" in imported.summary() and imported.summary().endswith("skipped 1 file")


def test_memory_error_reports_file_name(tmp_path, monkeypatch):
    monkeypatch.setattr(loading, "decode_tape", lambda *_: bytearray(2**60))
    with pytest.raises(VerdaxError, match=r"game\.json: it does not fit in memory"):
        load_games(write_file(tmp_path / "game.json", make_tape()))


def test_missing_games_are_reported(tmp_path):
    with pytest.raises(VerdaxError, match="No usable game"):
        load_games([tmp_path])
    with pytest.raises(VerdaxError, match="absent: No such file"):
        load_games([tmp_path / "absent"])


def test_action_that_raises_officially_reports_game_step_and_player(tmp_path):
    broken = make_tape(actions=[[{}, {}], [{}, {"farmer": ["PICKUP", "WHEAT", "lots"]}]])
    paths = [write_file(tmp_path / "fine.json", make_tape()), write_file(tmp_path / "broken.json", broken)]
    games = load_games(paths, verify=False)
    for replay_games in (lambda: replay(games), lambda: load_games(paths)):
        with pytest.raises(VerdaxError, match=r"broken\.json, step 1, player 1"):
            replay_games()


def test_only_unusable_files_of_daily_dump_are_skipped(tmp_path, capsys, caplog):
    members = {
        "day/b.JSON.GZ": gzip.compress(json.dumps(make_tape(2)).encode()),
        "day/a.json": make_replay(),
        "day/": b"",
        "day/bad-sum.json": make_tape(players=["intact", "b"]),
        "day/inner.zip": make_zip({}),
        "day/log.json": [[{"duration": 0.1}]],
        "day/wrong.json": make_tape(rewards=[1, 2]),
        "__MACOSX/day/._a.json": b"\0\5",
        "day/.DS_Store": b"\0",
    }
    write_file(tmp_path / "dump.ZIP", make_zip(members).replace(b"intact", b"broken"))
    write_file(tmp_path / "truncated.zip", make_zip(members)[:99])
    write_file(tmp_path / "more/no-suffix", make_tape(3))
    (tmp_path / "more/loop").symlink_to(tmp_path)
    (tmp_path / "more/nowhere").symlink_to(tmp_path / "absent")

    games = load_games(tmp_path)
    assert replay(games).money[:, 0].tolist() == [2920, 2840, 2760]
    assert games[0].name == f"{tmp_path}/dump.ZIP/day/a.json"
    stdout = capsys.readouterr().out
    causes = dict(line.removeprefix(f"Skipped {tmp_path}/").split(": ", 1) for line in caplog.messages)
    expected = {
        "truncated.zip": "zip archive is truncated",
        "dump.ZIP/day/bad-sum.json": "CRC",
        "dump.ZIP/day/inner.zip": "inside an archive",
        "dump.ZIP/day/log.json": "not a Kaggriculture replay",
        "dump.ZIP/day/wrong.json": "is recorded",
        "more/loop": "link back",
        "more/nowhere": "broken link",
    }
    assert (stdout, causes.keys()) == ("", expected.keys())
    assert all(cause in causes[name] for name, cause in expected.items())


@pytest.mark.parametrize(
    ("content", "crashes"),
    [
        (make_replay(module_version="1.32.6"), (None, None)),
        (make_replay(module_version=None), (None, None)),
        (make_replay([("ACTIVE", "ACTIVE")] * 2, rewards=[0, 0]), (None, None)),
        (make_replay([("ACTIVE", "ACTIVE"), ("DONE", "TIMEOUT")], rewards=[2920, None]), (None, 1)),
        (make_replay(rewards=[math.nan, 2998], configuration={"runTimeout": math.inf}), (None, None)),
    ],
)
def test_game_that_replays_to_recorded_money_is_accepted(tmp_path, content, crashes):
    (game,) = load_games(write_file(tmp_path / "game.json", content))
    assert (game.players, game.rewards, game.crashes) == (("Zoë", "農場"), (2920, 2998), crashes)


def test_nan_invalidates_order_and_is_kept_in_player_name(tmp_path):
    (game,) = load_games(write_file(tmp_path / "game.json", make_tape(math.nan, players=["NaN", "Infinity"])))
    assert (game.players, replay([game]).money.tolist()) == (("NaN", "Infinity"), [[3000, 2998]])


def test_read_tapes_keeps_mismatching_game_of_current_rules(tmp_path):
    write_file(tmp_path / "mismatch.json", make_replay(rewards=[1, 2]))
    write_file(tmp_path / "older.json", make_replay(rewards=[1, 2], module_version="1.32.6"))
    write_file(tmp_path / "log.json", [])
    skipped = []
    ((name, tape),) = read_tapes(tmp_path, skip=skipped.append)
    assert (name, len(skipped)) == (str(tmp_path / "mismatch.json"), 2)
    assert [list(pair) for pair in tape.actions] == make_tape()["actions"]


def test_unit_capacity_covers_every_hire(tmp_path):
    hires = [[{"market": [["HIRE"]] * 10}, {}]] * 2
    dig = [{"hands": [["PASS"]] * 19 + [["DIG"]]}, {}]
    (game,) = load_games(write_file(tmp_path / "game.json", make_tape(actions=[*hires, dig])), verify=False)
    assert (game.max_units, game.commands[2, 0, 20]) == (32, 8)
