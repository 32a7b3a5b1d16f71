"""Loading and playing submissions: results, isolation, failures, limits and process cleanup."""

import copy
import gc
import io
import signal
import subprocess
import sys
import tarfile
import threading
import time
import zipfile
from pathlib import Path

import jax
import msgspec
import numpy as np
import pytest

from verdax.agents.kaggriculture.baselines import starter_agent
from verdax.arena.fixtures import fresh_fixtures
from verdax.arena.games import play
from verdax.arena.parity.reference import import_official_package
from verdax.arena.submissions import archive, load_submission, scheduler, session
from verdax.arena.submissions.observations import ObservationCache
from verdax.arena.submissions.patches import compute_patches
from verdax.envs.common.errors import VerdaxError
from verdax.envs.kaggriculture import Configuration, to_observation

SHORT_SEASON = {"episodeSteps": 30}
BUYER_SOURCE = """
def agent(obs):
    return {"market": [["BUY_SEED", "WHEAT", 1]]}
"""
# Its actions depend on every value that it receives, and it mutates its arguments.
MUTATING_SOURCE = """
import json, os, random, sys
random.seed(6)
turn_count = 0

def earlier_function(obs):
    raise AssertionError

def agent(obs, config):
    global turn_count
    turn_count += 1
    print("x" * 100_000, "é🌾"), print("noise", file=sys.stderr)
    assert "__file__" not in globals() and os.path.isfile(config["__raw_path__"]) and config.seed is None
    values = {**config, "__raw_path__": None}  # the path differs between runs
    rng = random.Random(json.dumps([obs, values, turn_count, random.random()], sort_keys=True))
    jobs = [job.split() for job in "NORTH,WEST,SOUTH,PLANT WHEAT,WATER,DIG,PICKUP WHEAT,DROP".split(",")]
    orders = [["HIRE"], ["BUY_SEED", "WHEAT", 2], ["BUY_PRODUCT", "WHEAT", 2], ["SELL", "WHEAT", 1]]
    farm = obs.farms[obs.player]
    action = {"farmer": rng.choice(jobs), "hands": rng.choices(jobs, k=len(farm.hands))}
    obs["day"], obs.hour = 99, 98
    assert obs.day != 99 and obs["hour"] == 98
    farm.tiles[0].clear(), farm.farmer.clear(), obs.private.seeds.clear(), config.marketParams.update(a=1)
    return action | {"market": rng.choices(orders, k=2)}
"""
NON_BUILTIN_SOURCE = """
import collections, enum
import numpy as np

class Op(str, enum.Enum):
    BUY = "BUY_SEED"

class Agent:
    def __call__(self, obs, config):
        return [
            None,
            {"market": [[np.str_("BUY_SEED"), "WHEAT", np.int64(3)], [Op.BUY, "CARROT", np.float32(2.9)]]},
            {"market": (["BUY_SEED", "MELON", 1],)},
            {"market": [("BUY_SEED", "MELON", 1), np.array(["HIRE"]), ["BUY_SEED", ("WHEAT",), 1], ["HIRE"]]},
            collections.defaultdict(list, market=[["BUY_SEED", "WHEAT", n] for n in (np.array(2), "1")]),
            {"market": [["BUY_SEED", "WHEAT", np.nan], ["BUY_SEED", "WHEAT", np.True_]], "extra": object()},
        ][obs.step % 6]

agent = Agent()
"""


def write_source(directory, source, name="main.py"):
    directory.mkdir(exist_ok=True)
    (directory / name).write_text(source, encoding="utf-8")
    return directory / name


def create_failing_source(statement):
    """Return the source of a buyer that runs `statement`, on line 4, in step 7 of seat 1."""
    return f"""import ctypes, os, re, sys, time
def agent(obs):
    if obs.step == 7 and obs.player == 1:
        {statement}
    return {{"market": [["BUY_SEED", "WHEAT", 1]]}}
"""


def play_files(first, second, game_count=2, configuration=SHORT_SEASON, **options):
    players = (load_submission(path, **options) for path in (first, second))
    return play(*players, fresh_fixtures(game_count, 3, configuration=configuration))


def get_official_money(first, second, fixture):
    env = import_official_package().make("kaggriculture", SHORT_SEASON | {"seed": fixture.seed})
    seat_order = 1 - 2 * fixture.seat
    env.run([str(first), str(second)][::seat_order])
    return [farm.money for farm in env.state[0].observation.farms][::seat_order]


def create_archive(path, files):
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w") as zip_file:
            for name, text in files.items():
                zip_file.writestr(name, text)
    else:
        with tarfile.open(path, "w" if path.suffix == ".tar" else "w:gz") as tar:
            for name, text in files.items():
                member = tarfile.TarInfo(name)
                member.size = len(text)
                tar.addfile(member, io.BytesIO(text.encode()))
    return path


def wait_until(condition):
    for _ in range(1200):
        if condition():
            return True
        time.sleep(0.05)
    return False


def has_exited(process_id):
    try:
        return Path(f"/proc/{process_id}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except (FileNotFoundError, ProcessLookupError):
        return True


@pytest.fixture
def buyer(tmp_path):
    return write_source(tmp_path, BUYER_SOURCE, "buyer.py")


@pytest.mark.parametrize(
    ("source", "expected_failures"),
    [
        (NON_BUILTIN_SOURCE, {}),
        (
            create_failing_source("1 / 0"),
            {(0, 1): (7, "ZeroDivisionError: division by zero (main.py, line 4)")},
        ),
        (create_failing_source("return KeyError()"), {(0, 1): (7, "KeyError")}),
        (
            create_failing_source("return ['HIRE']"),
            {(0, 1): (7, "returned ['HIRE'], which is no action dict")},
        ),
    ],
    ids=["non-builtin values", "raises", "returns an error", "returns a list"],
)
def test_money_matches_official_runner(source, expected_failures, tmp_path, capfd):
    paths = write_source(tmp_path, MUTATING_SOURCE, "mutating.py"), write_source(tmp_path, source)
    results = play_files(*paths)
    assert capfd.readouterr() == ("", "")
    assert results.failures == expected_failures
    assert results.money.tolist() == [get_official_money(*paths, fixture) for fixture in results.fixtures]


def test_sibling_modules_are_isolated_by_game_and_seat(tmp_path):
    write_source(tmp_path, "calls = []", "verdax_test_memory.py")
    source = """
import verdax_test_memory as memory
def agent():
    memory.calls.append(1)
    return {"market": [["BUY_SEED", "WHEAT", len(memory.calls) % 4]]}
"""
    main, idle = write_source(tmp_path, source), write_source(tmp_path, "agent = lambda obs: {}", "idle.py")
    results = play_files(main, tmp_path, game_count=10)
    expected, _ = get_official_money(main, idle, results.fixtures[0])
    del sys.modules["verdax_test_memory"]
    assert not results.failures and (results.money == expected).all() and expected < 3000


@pytest.mark.parametrize(
    ("statement", "can_share_process"),
    [
        ("pass", True),
        ("assert obs.player", True),
        ("import os", False),
        ("open(config['__raw_path__']).close()", False),
    ],
)
def test_games_in_shared_process_have_isolated_state(
    statement, can_share_process, tmp_path, buyer, monkeypatch
):
    source = f"""
import collections.abc, dataclasses, math, random
from random import randrange
random.seed(2)
math.verdax_test_calls = 0

@dataclasses.dataclass
class Order:
    amount: int

def agent(obs, config):
    import random
    math.verdax_test_calls += 1
    assert math.verdax_test_calls == obs.step + 1 and __name__ == "builtins"
    assert isinstance(obs, collections.abc.Mapping)
    if obs.step == 9:
        {statement}
    return {{"market": [["BUY_SEED", "WHEAT", Order(random.randrange(3) + randrange(3)).amount]]}}
"""
    monkeypatch.setattr(scheduler, "get_core_count", lambda: 1)
    monkeypatch.setattr("math.verdax_test_calls", 0, raising=False)
    submission = load_submission(main := write_source(tmp_path, source))
    results = play(submission, load_submission(buyer), fresh_fixtures(4, configuration=SHORT_SEASON))
    assert submission.can_share_process == can_share_process
    assert (
        results.money.tolist() == [get_official_money(main, buyer, game) for game in results.fixtures[:2]] * 2
    )


def test_timeout_in_shared_process_is_attributed_to_its_game(tmp_path, buyer, monkeypatch):
    monkeypatch.setattr(scheduler, "get_core_count", lambda: 1)
    monkeypatch.setattr(session, "SHARED_PROCESS_SECONDS", 0.2)
    main = write_source(tmp_path, "def agent(obs):\n    if obs.player and obs.step == 2: sum(range(10**15))")
    cause = "timed out with 1.0 s for the turn, bank included (main.py, line 2)"
    assert play_files(main, buyer, time_bank=0).failures == {(1, 0): (2, cause)}


def test_submission_plays_jax_agent(tmp_path):
    source = "from kaggle_environments.envs.kaggriculture.kaggriculture import starter_agent\n"
    main = write_source(tmp_path, source + "agent = lambda obs: starter_agent(obs) | {'farmer': ['NORTH']}")
    results = play(load_submission(main), starter_agent, fresh_fixtures(2, configuration=SHORT_SEASON))
    assert results.money.tolist() == [get_official_money(main, "starter", game) for game in results.fixtures]
    assert not results.failures


def test_patches_rebuild_each_observation_as_deep_copy(tmp_path):
    states = []

    class StateRecorder:
        def on_step(self, step, state, record):
            states.append(jax.tree.map(np.array, state))

        def on_block_end(self, results): ...

    def iterate_containers(value):
        if isinstance(value, dict | list):
            yield value
            for item in value.values() if isinstance(value, dict) else value:
                yield from iterate_containers(item)

    mutating = load_submission(write_source(tmp_path, MUTATING_SOURCE))
    play(
        mutating,
        mutating,
        fresh_fixtures(1, configuration=SHORT_SEASON),
        lambda rules, games: StateRecorder(),
    )
    configuration = Configuration.parse(SHORT_SEASON | {"marketParams": {"EGG": {"extra": [{"nested": 1}]}}})
    cache = ObservationCache()
    for previous, state in zip([None, *states], states, strict=False):
        patches = compute_patches(previous, state, [1], [0], configuration)[0]
        cache.apply_patches(msgspec.to_builtins(patches))
        expected = to_observation(jax.tree.map(lambda leaf: leaf[..., 0], state), 1, configuration)
        actual = cache.copy_observation()
        assert repr(actual) == repr(expected) and copy.deepcopy(actual) == expected
        for container in list(iterate_containers(actual)):
            assert isinstance(container, list) or vars(container) == container
            container.clear()
    assert "planted_day" in repr(expected)


@pytest.mark.parametrize(
    ("statement", "cause"),
    [
        ("sys.exit(3)", "SystemExit: 3 (main.py, line 4)"),
        ("re.compile('(')", "unterminated subpattern at position 0 (main.py, line 4)"),
        ("os.write(1, b'noise'), os._exit(4)", "exited with code 4"),
        ("ctypes.string_at(0)", "Segmentation fault (main.py, line 4)"),
    ],
)
def test_failure_stops_only_one_agent(statement, cause, tmp_path, buyer, capfd):
    results = play_files(write_source(tmp_path, create_failing_source(statement)), buyer)
    ((game_and_player, failure),) = results.failures.items()
    assert game_and_player == (1, 0) and failure.step == 7 and failure.cause.endswith(cause)
    assert results.money.tolist() == [[2710, 2710], [2930, 2710]]
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import time\ntime.sleep(1000)", "bank included (main.py, line 2)"),
        ("x = 1", "defines nothing to call"),
        ("def agent(obs):\n    import buyer", "No module named 'buyer' (main.py, line 2)"),
        ("agent = lambda obs: {'farmer': ['PLANT', []]}", "a name is a list or dict"),
    ],
)
def test_first_turn_failure_reports_cause(source, cause, tmp_path, buyer):
    failure = play_files(write_source(tmp_path, source), buyer, game_count=1, time_bank=0).failures[0, 0]
    assert failure.step == 0 and failure.cause.endswith(cause)


def test_slow_turns_are_charged_to_time_bank(tmp_path, buyer):
    # The agent advances the worker's clock, so that the test does not depend on the machine's speed.
    source = """
import sys
clock = [0]
sys._getframe(2).f_globals["perf_counter"] = lambda: clock[0]
def agent(obs):
    assert obs.remainingOverageTime == 60 - 25 * max(obs.step - 1, 0)
    clock[0] += 26 * (obs.step > 0)
    return {"market": [["BUY_SEED", "WHEAT", 1]]}
"""
    results = play_files(write_source(tmp_path, source), buyer, game_count=1)
    assert results.failures == {(0, 0): (3, "timed out with 11.0 s for the turn, bank included")}
    assert results.money.tolist() == [[2970, 2710]]


def test_agent_can_import_jax(tmp_path, buyer):
    source = "import jax\nagent = lambda obs: {'market': [['BUY_SEED', 'WHEAT', jax.numpy.int32(1) + 1]]}"
    assert play_files(write_source(tmp_path, source), buyer, game_count=1).money.tolist() == [[2420, 2710]]


def test_fork_server_does_not_import_jax_or_its_parent_packages(tmp_path, buyer):
    source = """
import sys
assert not {"jax", "numpy", "verdax.envs", "verdax.arena", "verdax.arena.submissions"} & sys.modules.keys()
import verdax.arena
assert "play" in verdax.arena.__all__
"""
    assert not play_files(write_source(tmp_path, source + BUYER_SOURCE), buyer, game_count=1).failures


def test_high_memory_use_reduces_block_size(tmp_path, buyer, monkeypatch):
    monkeypatch.setattr(scheduler, "MAX_SESSION_BYTES", 2**25)
    monkeypatch.setattr(scheduler, "get_core_count", lambda: 1)
    submission, progress_counts = (
        load_submission(write_source(tmp_path, "import os\nallocation = b'x' * 2**25" + BUYER_SOURCE)),
        [],
    )
    fixtures = fresh_fixtures(3, configuration=SHORT_SEASON)
    results = play(
        submission,
        load_submission(buyer),
        fixtures,
        on_progress=lambda games, _: progress_counts.append(games),
    )
    assert progress_counts == [1, 2, 3] and (results.money == 2710).all()


def test_few_games_are_distributed_over_all_cores(buyer, monkeypatch):
    monkeypatch.setattr(scheduler, "get_core_count", lambda: 4)
    blocks = list(scheduler.split_submission_games(range(7), [load_submission(buyer)]))
    assert [sorted(set(block)) for block in blocks] == [[0, 1], [2, 3], [4, 5], [6]]
    assert {len(block) for block in blocks} == {scheduler.SUBMISSION_BLOCK_SIZE}


@pytest.mark.parametrize(
    ("name", "prefix"),
    [("a.tar.gz", ""), ("a.TGZ", "./"), ("a.tar", "bot/"), ("a.zip", "bot/"), ("download", "")],
)
def test_archive_provides_modules_and_data_and_is_cleaned_up(name, prefix, tmp_path):
    files = {
        "main.py": "from parts.plan import order\nagent = lambda obs: {'market': [order]}",
        "parts/plan.py": "order = ['BUY_SEED', 'WHEAT', open('amount.txt').read()]",
        "amount.txt": "2",
    }
    submission = load_submission(
        create_archive(tmp_path / name, {prefix + file: text for file, text in files.items()})
    )
    assert (play(submission, submission, fresh_fixtures(1, configuration=SHORT_SEASON)).money == 2420).all()
    directory = submission.directory
    del submission
    gc.collect()
    assert not directory.exists()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_source_with_windows_encoding_loads(encoding, tmp_path, buyer):
    (tmp_path / "main.py").write_text("# é" + BUYER_SOURCE, encoding, newline="\r\n")
    assert play_files(tmp_path, buyer, game_count=1).money.tolist() == [[2710, 2710]]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("absent.py", None, "no such file"),
        ("absent.zip", None, "No such file"),
        ("", None, "holds no main.py"),
        ("bad.py", b"x = 1\ndef agent(:", r"SyntaxError: .* \(bad.py, line 2\)"),
        ("weights.bin", b"\x80\x81", "not Python source"),
        ("cut.tar.gz", b"\x1f\x8b\x08", "not a complete tar or zip archive"),
        ("a.zip", {"agent.py": ""}, "needs a main.py"),
        ("a.tar", {"a/main.py": "", "b/main.py": ""}, "needs a main.py"),
        ("a.tar", {"main.py": "", "../outside": ""}, "not safe to unpack"),
        ("a.tgz", {"main.py": " " * 2000}, "unpacks to over"),
        ("a.zip", {"main.py": " " * 2000}, "unpacks to over"),
        ("a.zip", dict.fromkeys("abcd", ""), "over 3 files"),
    ],
)
def test_invalid_submission_reports_cause_and_leaves_no_files(name, content, message, tmp_path, monkeypatch):
    temporary_root = tmp_path / "temporary_root"
    temporary_root.mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(temporary_root))
    monkeypatch.setattr(archive, "MAX_UNPACKED_BYTES", 1000)
    monkeypatch.setattr(archive, "MAX_MEMBER_COUNT", 3)
    if isinstance(content, dict):
        create_archive(tmp_path / name, content)
    elif content:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(VerdaxError, match=message):
        load_submission(tmp_path / name)
    assert not list(temporary_root.iterdir())


@pytest.fixture
def hanging_agent(tmp_path):
    """An agent that starts a child and hangs, and the file in which it lists all three process IDs."""
    process_id_file = tmp_path / "processes"
    source = f"""
import os, subprocess
child = subprocess.Popen(["sleep", "1000"])
with open({str(process_id_file)!r} + ".part", "w") as file:
    print(os.getppid(), os.getpid(), child.pid, file=file)
os.rename(file.name, {str(process_id_file)!r})
child.wait()
"""
    return write_source(tmp_path, source), process_id_file


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_sigint_ends_match_and_its_processes(hanging_agent, buyer):
    main, process_id_file = hanging_agent
    interrupt = threading.main_thread().ident, signal.SIGINT
    threading.Thread(
        target=lambda: wait_until(process_id_file.exists) and signal.pthread_kill(*interrupt)
    ).start()
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        play_files(main, buyer, game_count=1, time_bank=1000)
    signal.signal(signal.SIGINT, previous)
    assert wait_until(lambda: all(map(has_exited, process_id_file.read_text().split())))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_processes_exit_when_parent_is_killed(hanging_agent, tmp_path):
    main, process_id_file = hanging_agent
    observation = import_official_package().make("kaggriculture").state[0].observation
    script = f"""
import contextlib, threading
from verdax.arena.submissions import load_submission
from verdax.arena.submissions.worker_pool import WorkerPool
submission = load_submission({str(main)!r})
workers = WorkerPool(submission, {{}}, [0], [0], threading.Event(), contextlib.ExitStack())
workers.call_worker(0, {{0: [((), {observation})]}}, 1000)
"""
    with subprocess.Popen([sys.executable, write_source(tmp_path, script, "script.py")]) as process:
        assert wait_until(lambda: process_id_file.exists() or process.poll() is not None)
        process.kill()
    assert wait_until(lambda: all(map(has_exited, process_id_file.read_text().split())))
