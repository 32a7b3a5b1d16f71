"""A submission plays from a snapshot of its files, taken when it is loaded."""

import os
from pathlib import Path

import pytest

from verdax.arena.fixtures import fresh_fixtures
from verdax.arena.games import play
from verdax.arena.submissions import archive, load_submission, scheduler, source
from verdax.arena.submissions.snapshot import CopyLimit
from verdax.envs.common.errors import VerdaxError

SHORT_SEASON = {"episodeSteps": 30}
# It buys `amount` wheat seeds, at $10 each, in step 3.
BUYER_TEMPLATE = """import os, pathlib, sys
{setup}
def agent(obs, config):
    directory = pathlib.Path(config["__raw_path__"]).parent
    return {{"market": [["BUY_SEED", "WHEAT", {amount}]]}} if obs.step == 3 else {{}}
"""


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


def write_buyer(directory, amount, setup=""):
    write_files(directory, {"main.py": BUYER_TEMPLATE.format(setup=setup, amount=amount)})
    return directory / "main.py"


def count_seeds_bought(first, second, game_count=1, **options):
    results = play(first, second, fresh_fixtures(game_count, configuration=SHORT_SEASON), **options)
    assert not results.failures
    return ((3000 - results.money) // 10).tolist()


@pytest.mark.parametrize("path", [".", "main.py"])
def test_edits_after_loading_affect_only_next_load(path, tmp_path, monkeypatch):
    def write_version(amount):
        modules = dict.fromkeys(["params.py", "lazy.py", "parts/deep/plan.py"], f"AMOUNT = {amount}")
        write_files(tmp_path, modules | dict.fromkeys(["w.txt", "data/w.txt"], str(amount)))

    setup = "import params, parts\nsys.path.insert(0, os.path.dirname(params.__file__))"
    amounts = [
        "params.AMOUNT",
        "__import__('lazy').AMOUNT",
        "__import__('parts.deep.plan').deep.plan.AMOUNT",
        "int(open('w.txt').read())",
        "int((directory / 'data/w.txt').read_text())",
    ]
    write_buyer(tmp_path, " + ".join(amounts), setup)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr(scheduler, "get_core_count", lambda: 1)
    monkeypatch.setattr(scheduler, "get_max_game_count", lambda submission: 1)
    write_version(1)
    first = load_submission(path)
    write_version(2)
    second = load_submission(path)
    assert count_seeds_bought(first, second, 2, on_progress=lambda *_: write_version(3)) == [[5, 10]] * 2


def test_linked_file_is_copied_and_parent_directories_are_readable(tmp_path):
    write_files(tmp_path, {"weights/w.txt": "1", "common.txt": "10"})
    write_buyer(tmp_path / "bot", "int(open('w.txt').read()) + int(open('../common.txt').read())")
    (tmp_path / "bot/w.txt").symlink_to("../weights/w.txt")
    (tmp_path / "bot/loop").symlink_to(".")
    (tmp_path / "bot/broken").symlink_to("absent")
    os.mkfifo(tmp_path / "bot/pipe")
    submission = load_submission(tmp_path / "bot")
    write_files(tmp_path, {"weights/w.txt": "2"})
    assert count_seeds_bought(submission, submission) == [[11, 11]]


@pytest.mark.parametrize(
    "extra_files", [{"big.bin": "x" * 2000}, {f"runs/{index}": "" for index in range(11)}]
)
def test_large_directory_is_rejected_but_its_main_file_loads(extra_files, tmp_path, monkeypatch):
    monkeypatch.setattr(archive, "MAX_MEMBER_COUNT", 10)
    monkeypatch.setattr(archive, "MAX_UNPACKED_BYTES", 1000)
    monkeypatch.setattr(source, "NEIGHBOR_LIMIT", CopyLimit(10, 1000))
    main = write_buyer(tmp_path, "plan.AMOUNT", "from parts import plan")
    tool_files = {f"{name}/{index}": "" for name in (".git", "env") for index in range(20)}
    write_files(tmp_path, tool_files | {"env/pyvenv.cfg": "", "parts/plan.py": "AMOUNT = 1"})
    assert load_submission(tmp_path).main.is_file()

    write_files(tmp_path, extra_files)
    with pytest.raises(VerdaxError, match=r"holds over 10 files .*; give .*main\.py instead"):
        load_submission(tmp_path)
    submission = load_submission(main)
    write_files(tmp_path, {"parts/plan.py": "AMOUNT = 2"})
    assert count_seeds_bought(submission, submission) == [[1, 1]]


@pytest.mark.parametrize(
    ("name", "setup", "amount"),
    [
        ("big.txt", "", "int((directory / 'big.txt').read_text())"),
        ("big.py", "import big", "1"),
        ("small.txt", "", "int(open({directory!r} + '/small.txt').read())"),
    ],
    ids=["data over the limit", "module over the limit", "absolute path"],
)
def test_reading_changed_original_raises(name, setup, amount, tmp_path, monkeypatch):
    monkeypatch.setattr(source, "NEIGHBOR_LIMIT", CopyLimit(10, 1000))
    write_files(tmp_path, dict.fromkeys(["big.txt", "big.py"], "1" + " " * 2000) | {"small.txt": "1"})
    submission = load_submission(write_buyer(tmp_path, amount.format(directory=str(tmp_path)), setup))
    assert count_seeds_bought(submission, submission) == [[1, 1]]
    write_files(tmp_path, {name: "2"})
    with pytest.raises(VerdaxError, match=f"{name}, which changed after the submission was loaded"):
        count_seeds_bought(submission, submission)


def test_outputs_are_saved_to_original_directory_without_overwriting_edits(tmp_path):
    setup = """os.makedirs("logs", exist_ok=True)
for name in ("logs/new.txt", "old.txt", "edited.txt"):
    with open(name, "a") as file:
        file.write("x")
open("old.txt").close()"""
    write_buyer(tmp_path, "1", setup)
    write_files(tmp_path, {"old.txt": "-", "edited.txt": "-"})
    submission = load_submission(tmp_path)
    write_files(tmp_path, {"edited.txt": "mine"})
    for expected in ("xx", "xxxx"):
        count_seeds_bought(submission, submission)
        (conflict,) = tmp_path.glob("edited.*.txt")
        saved = [Path(tmp_path, name).read_text() for name in ("logs/new.txt", "old.txt", conflict)]
        assert saved == [expected, "-" + expected, "-" + expected]
    assert (tmp_path / "edited.txt").read_text() == "mine"
    assert submission.list_notices() == []
