"""Exported archives, against the official runner and the arena."""

import ast
import inspect
import json
import subprocess
import sys
import tarfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

from verdax import eval as eval_script
from verdax.agents.agent import Remembering
from verdax.agents.kaggriculture.baselines import random_agent
from verdax.arena.export import exporter
from verdax.arena.export.packing import write_submission_archive
from verdax.arena.export.player import ArchivePlayer
from verdax.arena.export.program import lower_agent
from verdax.arena.export.report import ExportReport
from verdax.arena.export.validator import ValidationResult, validate_archive
from verdax.arena.fixtures import fresh_fixtures
from verdax.arena.games import play
from verdax.arena.parity.fuzzing import generate_tape
from verdax.arena.parity.reference import OfficialGame, import_official_package
from verdax.arena.submissions import load_submission
from verdax.arena.submissions.archive import unpack_archive
from verdax.envs.kaggriculture import Configuration, Trade, command, from_observations, make_rules
from verdax.envs.kaggriculture.observation import observe_player
from verdax.envs.kaggriculture.state import Commands

SHORT_SEASON = {"episodeSteps": 30}
SEED = 3


@pytest.fixture(scope="module")
def random_agent_export(tmp_path_factory):
    """Export an agent that draws random numbers with the command. Return the archive and the JSON report."""
    archive = tmp_path_factory.mktemp("export") / "random.tar.gz"
    options = ["--out", archive, "--seed", str(SEED), "--configuration", json.dumps(SHORT_SEASON), "--json"]
    process = subprocess.run(
        [sys.executable, inspect.getfile(eval_script), "export", "random", "--keep-failed", *options],
        capture_output=True,
        text=True,
        check=False,
    )
    assert process.stdout, process.stderr
    result = json.loads(process.stdout)
    assert process.returncode == bool(result["failed"])
    return archive, result


def test_official_runner_and_arena_give_equal_money(random_agent_export):
    archive, result = random_agent_export
    assert set(result["failed"]) <= {"first_turn", "later_turns"}  # those depend on the machine's load
    assert result["size_bytes"] == archive.stat().st_size

    fixtures = fresh_fixtures(1, SEED, configuration=SHORT_SEASON)
    money = play(random_agent, random_agent, fixtures).money[0].tolist()
    assert money[0] != money[1]
    assert result["trial"]["money"] == result["http_trial"]["money"] == result["money_here"] == money
    assert play(load_submission(archive), random_agent, fixtures).money[0].tolist() == money


def test_archive_imports_only_jax_and_numpy_and_contains_no_local_path(random_agent_export):
    archive, _ = random_agent_export
    with tarfile.open(archive) as tar:
        files = {member.name: tar.extractfile(member).read() for member in tar}
    imported = set()
    for name, data in files.items():
        assert b"site-packages" not in data
        for node in ast.parse(data).body if name.endswith(".py") else ():
            if isinstance(node, ast.Import | ast.ImportFrom):
                imported.add(getattr(node, "module", node.names[0].name).split(".")[0])
    bundled = {name.split("/")[0] for name in files}
    assert imported - sys.stdlib_module_names - bundled == {"jax", "numpy"}
    assert {data for name, data in files.items() if name.endswith("__init__.py")} == {b""}


def test_archive_rejects_other_rules(random_agent_export, tmp_path):
    archive, _ = random_agent_export
    env = import_official_package().make(
        "kaggriculture", SHORT_SEASON | {"shedCapacity": 50, "actTimeout": 5}, debug=True
    )
    with pytest.raises(ValueError, match="exported for shedCapacity 100, not 50"):
        env.run([str(unpack_archive(archive, tmp_path) / "main.py"), "pass"])


def hash_observation(weights, observation, key, rules):
    """An agent whose order amounts are a hash of every field of `observation`."""
    numbers = jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves((observation, rules.wages))])
    amounts = 1 + (weights[:, : len(numbers)] * numbers).sum(axis=1) % 99_991
    return Commands(jnp.zeros(1, jnp.int32), command(Trade.SELL, 0, amounts))


def test_archive_reconstructs_observation_from_sorted_json(tmp_path):
    official = {"episodeSteps": 100, "startingMoney": 50_000, "marketParams": {"WHEAT": {"I0": 700}}}
    configuration, rules = Configuration.parse(official), make_rules(official)
    weights = np.random.default_rng(0).integers(2**31, size=(2, 2000), dtype=np.int32)
    write_submission_archive(
        lower_agent(Partial(hash_observation, weights, rules=None), rules, 0),
        configuration,
        tmp_path / "a.tar.gz",
    )
    player = ArchivePlayer(unpack_archive(tmp_path / "a.tar.gz", tmp_path / "agent"))
    compute_expected_amounts = jax.jit(
        lambda state, seat: (
            hash_observation(weights, observe_player(rules, state, seat), None, rules).orders >> 9
        )
    )

    tape = generate_tape(0, official)
    game = OfficialGame(tape.seed, official)
    runner_configuration = import_official_package().make("kaggriculture", official).configuration
    unsorted_bag_count = 0
    for actions in tape.actions:
        game.step(actions)
        observations = [game.observation(seat) for seat in (0, 1)]
        state = from_observations(observations, 0, configuration, rules)
        for seat, observation in enumerate(observations):
            action = player.act(json.loads(json.dumps(observation, sort_keys=True)), runner_configuration)
            assert [order[2] for order in action["market"]] == compute_expected_amounts(state, seat).tolist()
            unsorted_bag_count += sum(
                list(bag) != sorted(bag) for bag in observation["private"]["inventories"]
            )
    assert unsorted_bag_count and observation["town"]["unlocked_shops"]


def test_export_reads_current_closure_values(tmp_path):
    amounts = np.array([5])

    def agent(observation, key):
        order = command(Trade.BUY_SEED, 0, jnp.asarray(amounts)) * (observation.seeds[0] == 0)
        return Commands(jnp.zeros(1, jnp.int32), order)

    write_submission_archive(
        lower_agent(agent, make_rules(SHORT_SEASON), 0),
        Configuration.parse(SHORT_SEASON),
        tmp_path / "first.tar.gz",
    )
    assert exporter._play_reference_game(agent, make_rules(SHORT_SEASON), 0) == [2950, 2950]
    amounts[0] = 20
    result = exporter.export_agent(
        agent, tmp_path / "second.tar.gz", configuration=SHORT_SEASON, keep_failed=True
    )
    assert result.trial.money == result.money_here == [2800, 2800]


class TurnCounter(Remembering):
    """An agent whose order amount encodes the hour of its first turn and its number of turns."""

    def begin(self, observation):
        return {"first_hour": observation.hour, "turn_count": jnp.int32(0)}

    def act(self, memory, observation, key):
        memory = memory | {"turn_count": memory["turn_count"] + 1}
        order = command(Trade.SELL, 0, 100 * memory["first_hour"] + memory["turn_count"])
        return memory, Commands(jnp.zeros(1, jnp.int32), order[None])


def test_archive_keeps_memory_per_seat_and_game(tmp_path):
    write_submission_archive(
        lower_agent(TurnCounter(), make_rules(SHORT_SEASON), 0),
        Configuration.parse(SHORT_SEASON),
        tmp_path / "a.tar.gz",
    )
    player = ArchivePlayer(unpack_archive(tmp_path / "a.tar.gz", tmp_path / "agent"))
    game = OfficialGame(0, SHORT_SEASON)
    runner_configuration = import_official_package().make("kaggriculture", SHORT_SEASON).configuration
    expected_amounts = {(0, 0): 1, (0, 1): 2, (1, 1): 101, (0, 2): 3, (1, 2): 102, (0, 7): 701, (0, 8): 702}
    for (seat, hour), amount in [*expected_amounts.items()] * 2:
        action = player.act(game.observation(seat) | {"hour": hour}, runner_configuration)
        assert action["market"][0][2] == amount


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("import verdax", "step 0: ModuleNotFoundError"),
        ("assert obs.step < 28, 'the last turn'", "step 28: AssertionError: the last turn"),
        pytest.param(
            "os._exit(2 + len(os.sched_getaffinity(0)) + 10 * ('JAX_COMPILATION_CACHE_DIR' in os.environ))",
            "ended with status 3",
            marks=pytest.mark.skipif(sys.platform != "linux", reason="only Linux has CPU affinity"),
        ),
    ],
)
def test_validation_is_isolated_and_reports_cause_of_failure(tmp_path, body, cause):
    (tmp_path / "main.py").write_text(f"import os\ndef agent(obs):\n    {body}\n    return {{}}\n")
    with tarfile.open(tmp_path / "a.tar.gz", "w:gz") as tar:
        tar.add(tmp_path / "main.py", "main.py")
    result, _ = validate_archive(
        Path(sys.executable), tmp_path / "a.tar.gz", Configuration.parse(SHORT_SEASON), 0
    )
    assert cause in result.error


@pytest.mark.parametrize(
    ("size_bytes", "validation", "expected_failures"),
    [
        (100 * 2**20 - 1, ValidationResult(None, "0", 14.9, 0.29, [1, 2]), []),
        (100 * 2**20, ValidationResult(None, "0", 14.9, 0.3, [1, 2]), ["size", "later_turns"]),
        (1, ValidationResult(None, "0", 15, 0.29, [2, 1]), ["first_turn", "money"]),
        (1, ValidationResult("it crashed"), ["runs"]),
    ],
)
def test_report_lists_failed_checks(size_bytes, validation, expected_failures):
    assert ExportReport("a.tar.gz", False, size_bytes, [1, 2], validation).failed == expected_failures


def test_export_needs_the_same_money_over_http():
    trial, http_trial = (ValidationResult(None, "0", 1, 0.1, money) for money in ([1, 2], [1, 3]))
    assert ExportReport("a.tar.gz", False, 1, [1, 2], trial, http_trial).failed == ["http"]


def run_export(monkeypatch, *arguments):
    """Run `eval.py export` in this process, and return the message with which it exits."""
    monkeypatch.setattr(sys, "argv", ["eval.py", "export", *arguments])
    monkeypatch.setattr(jax.config, "update", lambda *_: None)  # a change would persist after this test
    with pytest.raises(SystemExit) as exit_info:
        eval_script.main()
    return exit_info.value.code


def test_failed_check_is_reported_and_keeps_existing_file(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        exporter, "validate_archive", lambda *_, **__: (ValidationResult(None, "0", 1, 0.1, [1, 2]), None)
    )
    archive = Path("old.tar.gz")
    archive.write_text("existing")
    options = "--configuration", json.dumps(SHORT_SEASON), "--overwrite", "--json"
    arguments = "random", "--out", archive.name, *options

    assert "the check money failed: [1, 2] there" in run_export(monkeypatch, *arguments)
    assert json.loads(capsys.readouterr().out)["written"] is False
    assert (list(Path().iterdir()), archive.read_text()) == ([archive], "existing")

    assert "the check money failed" in run_export(monkeypatch, *arguments, "--keep-failed")
    assert tarfile.is_tarfile(archive)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("main.py --out new.tar.gz", "main.py is a submission"),
        ("nobody --out new.tar.gz", "no agent 'nobody'"),
        ("pass --out old.tar.gz", "this file exists"),
        ("pass --out main.py --overwrite", "must end in .tar.gz"),
        ("pass --out absent/new.tar.gz", "its directory is missing"),
        ("pass --out new.tar.gz --python absent/python", "no such program"),
        ("pass --out new.tar.gz --python true", "the check needs Python"),
        ("pass --out new.tar.gz --configuration [1]", "takes a JSON object"),
        ('pass --out new.tar.gz --configuration {"boardSize":1}', "boardSize"),
        ('pass --out new.tar.gz --configuration {"seed":1}', "see --seed"),
    ],
)
def test_invalid_arguments_report_cause_and_change_no_file(tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    files = {"main.py": "agent = print", "old.tar.gz": "existing"}
    for name, text in files.items():
        Path(name).write_text(text)
    assert cause in run_export(monkeypatch, *arguments.split())
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == files
