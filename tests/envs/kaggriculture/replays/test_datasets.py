"""Importing games into a dataset, and reading it back."""

import gzip
import json
import re
import tracemalloc
from pathlib import Path

import pytest

from verdax.envs.common.errors import VerdaxError
from verdax.envs.kaggriculture import Item, Op, Trade, import_games, load_games, replay
from verdax.envs.kaggriculture.replays import loading
from verdax.envs.kaggriculture.replays.loading import read_tapes


@pytest.fixture
def tape_directory(tmp_path):
    """A directory with three tapes and one unusable file."""
    directory = tmp_path / "tapes"
    directory.mkdir()
    for index in range(3):
        action = {"farmer": ["PICKUP", "COW", 70_000], "market": [["BUY_SEED", "MELON", index]]}
        tape = {
            "seed": 2**63 - 1 - index,
            "configuration": {"startingMoney": 500},
            "players": ["Zoë", "農場\n"],
            "rewards": [500 - 80 * index, None],
            "crashes": [None, index],
            "actions": [[action, {}], *[[{}, {}]] * 700],
        }
        (directory / f"{index}.json").write_text(json.dumps(tape))
    (directory / "log.json").write_text("[]")
    return directory


def get_fields(games):
    return [vars(game) | {"commands": game.commands.tolist()} for game in games]


def test_dataset_restores_games_without_replaying_them(tape_directory, tmp_path, monkeypatch):
    paths, dataset = [tape_directory, tape_directory / "1.json"], tape_directory / "all"
    imported = import_games(paths, dataset)
    expected = load_games(paths)
    assert (imported.games, imported.skipped, imported.bytes) == (4, 1, dataset.stat().st_size)
    assert f"({imported.bytes / 1000:.1f} kB)" in imported.summary()
    assert len(expected) == 4  # the dataset in the directory is not counted

    replayed_games = []
    monkeypatch.setattr(loading, "find_replay_errors", lambda games: replayed_games.extend(games) or {})
    import_games([dataset, dataset], tmp_path / "merged")
    assert get_fields(load_games(tmp_path / "merged")) == get_fields(expected * 2)
    assert replayed_games == []
    with pytest.raises(VerdaxError, match="no raw actions"):
        list(read_tapes(dataset))


def test_version_1_reads_as_documented(tmp_path):
    header = {"name": "a", "seed": 7, "configuration": {}, "players": ["a", "b"], "rewards": [2840, 3000]}
    header |= {"crashes": [None, None], "steps": 3, "max_units": 16}
    command_bytes = bytearray(4 * 26 * 2 * 3)
    offset = (16 * 2 + 0) * 3 + 1  # the first order of player 0, on step 1
    command_bytes[offset :: 26 * 2 * 3] = (1155).to_bytes(4, "little")
    stream = gzip.compress(json.dumps(header).encode() + b"\n" + command_bytes)
    (tmp_path / "old").write_bytes(b"verdax-games 1\n" + stream)
    games = load_games(tmp_path / "old")
    assert (games[0].commands[1, 0, 16], replay(games).money.tolist()) == (1155, [[2840, 3000]])

    page = (Path(__file__).parents[4] / "docs/formats.md").read_text()
    documented = [re.findall(r"`(\w+)`", line) for line in re.findall(r"From 0: (.*)", page)]
    assert [dict(enumerate(names)) for names in documented] == [
        {member.value: member.name for member in members} for members in (Op, Trade, Item)
    ]


@pytest.mark.parametrize(
    ("corrupt_bytes", "cause"),
    [
        (lambda data: data[:15], "truncated or damaged"),
        (lambda data: data[:-3], "truncated or damaged"),
        (lambda data: data[:200] + bytes([data[200] ^ 1]) + data[201:], "truncated or damaged"),
        (lambda data: data.replace(b"games 1", b"games 2"), "version 2.*upgrade"),
    ],
)
def test_corrupt_dataset_is_rejected(tape_directory, tmp_path, corrupt_bytes, cause):
    dataset = tmp_path / "all"
    import_games(tape_directory, dataset)
    dataset.write_bytes(corrupt_bytes(dataset.read_bytes()))
    with pytest.raises(VerdaxError, match=f"all: .*{cause}"):
        load_games(dataset)


def test_existing_file_is_replaced_only_by_successful_overwrite(tape_directory, tmp_path):
    dataset = tmp_path / "all"
    dataset.write_text("existing")
    with pytest.raises(VerdaxError, match="exists"):
        import_games(tape_directory, dataset)
    with pytest.raises(VerdaxError, match=r"log\.json"):
        import_games([tape_directory, tape_directory / "log.json"], dataset, overwrite=True)
    assert (dataset.read_text(), sorted(tmp_path.iterdir())) == ("existing", [dataset, tape_directory])
    import_games(tape_directory, dataset, overwrite=True)
    assert len(load_games(dataset)) == 3


def test_import_memory_is_independent_of_file_count(tape_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(loading, "IMPORT_BATCH_SIZE", 4)
    import_games(tape_directory, tmp_path / "warm")
    allocated_bytes = []
    tracemalloc.start()
    try:
        import_games(
            [tape_directory] * 16,
            tmp_path / "all",
            progress=lambda _: allocated_bytes.append(tracemalloc.get_traced_memory()[0]),
        )
    finally:
        tracemalloc.stop()
    game_bytes = load_games(tape_directory)[0].commands.nbytes
    # 40 more games were read between the two measurements.
    assert allocated_bytes[-1] - allocated_bytes[1] < 8 * game_bytes
