"""`check_submission` on small submissions, each with one fault."""

import json
import os
import signal
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import pytest
import tyro

from verdax.arena.cli.files import CheckCommand
from verdax.arena.export import checker, report
from verdax.arena.export.checker import check_submission
from verdax.envs.common.errors import VerdaxError

SHORT_SEASON = {"episodeSteps": 5}
BUYER = "def agent(obs):\n    return {'market': [['BUY_SEED', 'WHEAT', 1]]}\n"
TIMING_CHECKS = {"first_turn", "later_turns"}  # these depend on the machine's load
# Each server records its port and its process, which is where the agent runs.
SERVER_RECORDER = """
import json, os, sys, time
def agent(obs):
    if 'flask' in sys.modules and obs.step == 0:
        import flask
        with open({path!r}, 'a') as file:
            print(json.dumps([os.getpid(), flask.request.host]), file=file)
        if obs.player == 1:
            {last_statement}
    return {{}}
"""


def write_files(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return directory


def check_files(directory, files, **options):
    return check_submission(write_files(directory, files), configuration=SHORT_SEASON, **options)


def list_failures(result):
    return [name for name in result.failed if name not in TIMING_CHECKS]


def test_valid_directory_passes_both_runners_and_is_unchanged(tmp_path, monkeypatch):
    monkeypatch.setenv("http_proxy", "not a URL")  # requests must not consult it
    files = {
        "main.py": (
            "import os, helper\r\n"
            "def act(obs, config):\r\n"
            "    directory = os.path.dirname(config['__raw_path__'])\r\n"
            "    open(directory + '/log.txt', 'a').close()\r\n"
            "    amount = int(open('/kaggle_simulations/agent/data/amount.txt').read())\r\n"
            "    return {'market': [['BUY_SEED', helper.CROP, amount]]} if obs.step else None\r\n"
        ),
        "helper.py": "CROP = 'WHEAT'",
        "data/amount.txt": "2",
    }
    directory = tmp_path / "my agent é"
    result = check_files(directory, files)
    assert list_failures(result) == []
    assert list(result.checks) == ["size", "files", "runs", "first_turn", "later_turns", "http"]
    assert result.trial.money == result.http_trial.money == [3000 - 3 * 2 * 10] * 2
    assert result.trial.entry_point == "act"
    assert {str(path.relative_to(directory)) for path in directory.rglob("*.*")} == files.keys()


@pytest.mark.parametrize(
    ("source", "expected_check", "cause"),
    [
        (
            "def agent(obs):\n    return {} if obs.step < 3 else obs['x']",
            "runs",
            "step 3: KeyError: 'x' (main.py, line 2)",
        ),
        ("\nimport absent\n" + BUYER, "runs", "No module named 'absent' (main.py, line 2)"),
        ("def agent(obs):\n    import helper", "runs", "only while main.py loads"),
        ("open('helper.py')\n" + BUYER, "runs", "'helper.py' (main.py, line 1). The runner does not enter"),
        ("open('DIRECTORY/helper.py')\n" + BUYER, "runs", "No such file or directory: '/not-on-kaggle/"),
        (BUYER + "def score(a, b, c): pass", "runs", "last callable that main.py names, which is `score`"),
        (BUYER + "def log(text): pass", "runs", "None on every turn. The runner calls the last callable"),
        ("x = 1", "runs", "defines nothing to call"),
        ("def agent(obs):\n    return ['HIRE']", "runs", "returned ['HIRE'], not a dict"),
        (
            "def agent(obs):\n    return {'market': [['SELL', 'WHEAT', 1e999]]}",
            "runs",
            "raised OverflowError",
        ),
        (
            "import ctypes\ndef agent(obs):\n    ctypes.string_at(0)",
            "runs",
            "Segmentation fault (main.py, line 3)",
        ),
        ("def agent(obs):\n    return {'market': [], 'seen': {1}}", "http", "Object of type set is not JSON"),
        ("def agent(obs):\n    return {'farmer': ('NORTH',)}", "http", "tuple ('NORTH',)"),
        (
            "import signal\ndef agent(obs):\n    signal.signal(signal.SIGALRM, print)\n    return {}",
            "http",
            "only works in main thread of the main interpreter (main.py, line 3)",
        ),
    ],
)
def test_failure_in_game_names_cause(tmp_path, source, expected_check, cause):
    result = check_files(tmp_path, {"main.py": source.replace("DIRECTORY", str(tmp_path)), "helper.py": ""})
    assert list_failures(result) == [expected_check]
    assert cause in result.checks[expected_check]


@pytest.mark.parametrize(
    "statement",
    ["sum(range(10**15))", "time.sleep(0.6)"],  # the first never releases the GIL; the second drains the bank
    ids=["hang", "timeout"],
)
def test_hang_and_timeout_name_their_line(tmp_path, statement):
    (tmp_path / "main.py").write_text(f"import time\ndef agent(obs):\n    {statement}\n    return {{}}")
    result = check_submission(tmp_path, configuration=SHORT_SEASON | {"actTimeout": 0}, time_bank=1)
    assert result.failed == ["runs"]
    assert "timed out or hung" in result.trial.error and result.trial.error.endswith("(main.py, line 3)")


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"agent.py": BUYER}, "has no main.py"),
        ({"main.py": "def agent(:"}, "SyntaxError: invalid syntax (main.py, line 1)"),
        ({"main.py": BUYER.encode("utf-8-sig")}, "byte-order mark"),
        ({"main.py": BUYER.encode("utf-16")}, "byte-order mark"),
    ],
)
def test_unloadable_files_fail_without_game(tmp_path, files, cause):
    result = check_files(tmp_path, files)
    assert (result.failed, result.trial) == (["files"], None)
    assert cause in result.checks["files"]


def test_archive_must_be_complete_with_main_at_root(tmp_path):
    archive = tmp_path / "a.tar.gz"
    with tarfile.open(archive, "w:gz") as tar:
        tar.add(write_files(tmp_path / "agent", {"main.py": BUYER}), "agent")
    assert "must be at the archive's root" in check_submission(archive).format_error_message()
    archive.write_bytes(archive.read_bytes()[:60])
    assert check_submission(archive).checks["files"].startswith("not a complete tar or zip")


def test_size_limits_apply_to_packed_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(report, "KAGGLE_ARCHIVE_BYTES", 5000)
    assert check_files(tmp_path, {"main.py": "(", "weights": bytes(10_000)}).failed == ["files"]
    assert check_files(tmp_path, {"weights": os.urandom(10_000)}).failed == ["size", "files"]
    monkeypatch.setattr(checker, "MAX_MEMBER_COUNT", 1)
    assert check_submission(tmp_path).failed == ["size"]


def test_command_checks_single_file_without_its_neighbors(tmp_path, capsys):
    write_files(tmp_path, {"bot.py": "import helper\n" + BUYER, "helper.py": ""})
    arguments = [str(tmp_path / "bot.py"), "--configuration", json.dumps(SHORT_SEASON), "--json"]
    with pytest.raises(VerdaxError, match=r"runs failed: .* 'helper' .* give its directory"):
        tyro.cli(CheckCommand, args=arguments).run()
    assert json.loads(capsys.readouterr().out)["failed"] == ["runs"]


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("absent.py", {}, "no such file"),
        ("", {"time_bank": 61}, "time_bank"),
        ("", {"configuration": {"boardSize": 1}}, "boardSize"),
    ],
)
def test_invalid_arguments_raise(tmp_path, name, options, cause):
    with pytest.raises(VerdaxError, match=cause):
        check_submission(tmp_path / name, **options)


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_running(pid):
    try:
        return "\nState:\tZ" not in Path(f"/proc/{pid}/status").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return False


def wait_for_server_exits(record_path):
    records = list(map(json.loads, record_path.read_text().splitlines()))
    assert [address.partition(":")[0] for _, address in records] == ["127.0.0.1"] * 2
    wait_until(lambda: not any(is_running(pid) for pid, _ in records))


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_servers_stop_after_one_exits(tmp_path):
    source = SERVER_RECORDER.format(path=str(tmp_path / "servers"), last_statement="os._exit(7)")
    result = check_files(tmp_path / "agent", {"main.py": source})
    assert result.checks["http"] == "the agent failed at step 0: its process ended with status 7"
    wait_for_server_exits(tmp_path / "servers")


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_servers_stop_when_command_is_killed(tmp_path):
    record_path = tmp_path / "servers"
    source = SERVER_RECORDER.format(path=str(record_path), last_statement="time.sleep(3600)")
    code = (
        "import sys; from verdax.arena.export.checker import check_submission; "
        "check_submission(sys.argv[1], configuration={'episodeSteps': 2, 'actTimeout': 3600})"
    )
    command = [sys.executable, "-c", code, write_files(tmp_path / "agent", {"main.py": source})]
    with subprocess.Popen(command, env=os.environ | {"TMPDIR": str(tmp_path)}) as process:
        try:
            wait_until(lambda: record_path.exists() and record_path.read_text().count("\n") == 2)
        finally:
            process.send_signal(signal.SIGKILL)
    wait_for_server_exits(record_path)
