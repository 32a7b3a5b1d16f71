"""`train.py tune` and `tune_submission`, in short games of an agent whose best constants are known."""

import codecs
import itertools
import json
import math
import shutil
from pathlib import Path

import msgspec
import numpy as np
import pytest

from verdax.arena import fresh_fixtures, load_player, play
from verdax.arena.experiments.search import SEARCH_SEEDS
from verdax.arena.tuning import matches, tuner
from verdax.arena.tuning.settings import SubmissionTuning
from verdax.arena.tuning.tuner import rank_candidates, run_tuning, tune_submission
from verdax.envs.common.errors import VerdaxError

CONFIGURATION = {"episodeSteps": 30}
OPTIONS = {"configuration": CONFIGURATION, "population": 4, "games": 1, "generations": 1, "test_games": 0}
BOUNDS = {"TARGET": (0, 9)}
# It buys seeds that it never plants: one for each unit by which `TARGET` differs from 3.
SOURCE = """from helper import BEST
TARGET = 9  # the number to tune
RATE: float = -0.5
WASTE = abs(TARGET - BEST)


def agent(observation):
    assert TARGET != 0, "TARGET is 0"
    return {"market": [["BUY_SEED", "WHEAT", WASTE]] if WASTE and observation["step"] == 0 else []}
"""


@pytest.fixture
def agent_directory(tmp_path):
    (directory := tmp_path / "my agent é").mkdir()
    (directory / "main.py").write_bytes(codecs.BOM_UTF8 + SOURCE.replace("\n", "\r\n").encode())
    (directory / "helper.py").write_text("BEST = 3\n")
    return directory


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("[!.]*") if path.is_file()}


def play_against_pass(name):
    return play(load_player(str(name)), load_player("pass"), fresh_fixtures(1, configuration=CONFIGURATION))


def test_command_finds_best_value_and_tests_it_on_other_seeds(command_line, agent_directory, monkeypatch):
    played_seeds = []

    def record_seeds(first, second, fixtures, **options):
        played_seeds.append({fixture.seed for fixture in fixtures})
        return play(first, second, fixtures, **options)

    monkeypatch.setattr(tuner, "play", record_seeds)
    monkeypatch.chdir(agent_directory)
    original = Path("main.py").read_bytes()
    result = command_line(
        "train",
        'tune main.py --parameter TARGET=0:9 --out runs/a --configuration {"episodeSteps":30} '
        "--opponent pass --games 1 --generations 5 --test-games 8 --json",
    )

    assert (result["values"], result["verdict"], result["finished"]) == ({"TARGET": 3}, "better", True)
    assert (result["gain"]["mean"], result["pairs"]) == (60, 8)  # six seeds of wheat at $10
    assert Path("main.py").read_bytes() == original
    assert Path("runs/a/main.py").read_bytes() == original.replace(b"TARGET = 9", b"TARGET = 3")
    assert json.loads(Path("runs/a/result.json").read_text()) == result | {"version": 1}
    assert play_against_pass("runs/a").money.tolist() == [[3000, 3000]]

    *search_seeds, tuned_seeds, original_seeds = played_seeds
    assert len(set().union(*search_seeds)) == 5  # the candidates of a generation share one seed
    assert tuned_seeds == original_seeds and not any(seed in SEARCH_SEEDS for seed in tuned_seeds)


def test_command_takes_parameters_together_or_repeated(command_line, agent_directory, monkeypatch):
    def record_bounds(_submission, _directory, settings, *_):
        raise VerdaxError(str(settings.parameters))

    monkeypatch.setattr(tuner, "run_tuning", record_bounds)
    with pytest.raises(SystemExit, match=r"'A': \(0.0, 1.0\), 'B': \(-2.0, 9.0\), 'C': \(1.0, 2.0\)"):
        command_line("train", "tune main.py --parameter A=0:1 B=-2:9 --out run --parameter C=1:2")


def test_interrupted_and_extended_run_equals_uninterrupted_run(agent_directory, tmp_path):
    bounds = {"TARGET": (1, 9), "RATE": (-1, 1)}
    expected = tune_submission(agent_directory, bounds, tmp_path / "whole", **OPTIONS | {"generations": 3})

    settings, calls = SubmissionTuning(parameters=bounds, **OPTIONS | {"generations": 2}), itertools.count()
    stopped = run_tuning(
        agent_directory, tmp_path / "parts", settings, (), math.inf, lambda: next(calls) == 6
    )
    assert (stopped.step, stopped.finished) == (1, False)
    reordered_bounds = dict(reversed(bounds.items()))
    extended = tune_submission(agent_directory, reordered_bounds, tmp_path / "parts", generations=3)

    assert (extended.values, extended.finished) == (expected.values, True)
    for name in "main.py", "metrics.jsonl":
        assert (tmp_path / "parts" / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()
    with pytest.raises(VerdaxError, match="3 generations, which cannot be shortened to 2"):
        tune_submission(agent_directory, bounds, tmp_path / "parts", generations=2)


def test_candidates_that_crash_rank_last(agent_directory, tmp_path, caplog):
    # A crash costs nothing here, so by money alone it would be the best candidate.
    (agent_directory / "main.py").write_text(SOURCE.replace("!= 0", "> 5").replace("= 9", "= 6"))
    options = OPTIONS | {"generations": 3, "population": 8, "spread": 0.2}
    result = tune_submission(agent_directory, {"TARGET": (3, 9)}, tmp_path / "run", **options)
    assert result.values["TARGET"] > 5
    assert "failed in 1 game: AssertionError" in caplog.text


@pytest.mark.parametrize(
    ("edited_name", "message"),
    [
        ("my agent é/main.py", "has changed since the run"),
        ("my agent é/helper.py", r"The module helper\.py"),
        ("run/main.py", "was edited, and resuming would replace it"),
    ],
)
def test_edit_is_detected_before_anything_changes(agent_directory, tmp_path, edited_name, message):
    tune_submission(agent_directory, BOUNDS, tmp_path / "run", minutes=1e-9, **OPTIONS)
    with (tmp_path / edited_name).open("a") as file:
        file.write("# a comment\n")
    before = read_files(tmp_path)
    with pytest.raises(VerdaxError, match=message):
        tune_submission(agent_directory, BOUNDS, tmp_path / "run")
    assert read_files(tmp_path) == before


def test_edit_of_unimported_module_only_warns(agent_directory, tmp_path, caplog):
    (agent_directory / "agent.py").write_text("")  # `agent` is also a word in main.py
    tune_submission(agent_directory, BOUNDS, tmp_path / "run", minutes=1e-9, **OPTIONS)
    (agent_directory / "agent.py").write_text("# a comment\n")
    tune_submission(agent_directory, BOUNDS, tmp_path / "run", minutes=1e-9)
    assert "agent.py differs from the original" in caplog.text


def test_invalid_input_changes_no_file(agent_directory, tmp_path):
    (tmp_path / "link").symlink_to(agent_directory)
    (tmp_path / "broken.py").write_text("TARGET = 1\ndef agent(observation):\n    raise KeyError('EGGS')")
    before = read_files(tmp_path)
    for submission, output_name, options, message in [
        (agent_directory, "link", {}, "holds the original"),
        (agent_directory / "main.py", "link", {}, "holds the original"),
        (agent_directory / "main.py", "link/main.py", {}, "holds the original"),
        (agent_directory, "broken.py", {}, "is a file"),
        (agent_directory, ".", {}, "holds other files"),
        (agent_directory, "run", {"opponent": "nobody"}, "no agent 'nobody'"),
        (agent_directory, "run", {"configuration": {"seed": 1}}, "use --seed"),
        (agent_directory, "run", {"rounds": 1}, "no option 'rounds'"),
        (tmp_path / "broken.py", "run", {}, "fails in every game with its own values: KeyError"),
    ]:
        with pytest.raises(VerdaxError, match=message):
            tune_submission(submission, BOUNDS, tmp_path / output_name, **OPTIONS | options)
    assert read_files(tmp_path) == before and not (tmp_path / "run").exists()


@pytest.mark.parametrize("is_archive", [False, True])
def test_siblings_keep_names_of_run_files_and_get_no_output(agent_directory, tmp_path, is_archive):
    (agent_directory / "settings.json").write_text("4")
    (agent_directory / "helper.py").write_text(
        "from pathlib import Path\nBEST = int(Path(__file__).with_name('settings.json').read_text())\n"
        "Path(__file__).with_name('log.txt').write_text('loaded')"
    )
    submission = (
        shutil.make_archive(tmp_path / "a", "gztar", agent_directory) if is_archive else agent_directory
    )
    before, output = read_files(agent_directory), tmp_path / "run"
    tune_submission(submission, BOUNDS, output, minutes=1e-9, **OPTIONS)
    result = tune_submission(submission, {}, output)

    assert result.finished and read_files(agent_directory) == before
    assert play_against_pass(output).money[0, 0] == 3000 - 10 * abs(result.values["TARGET"] - 4)


def test_run_inside_submission_is_not_copied_and_can_be_tuned_again(agent_directory):
    for submission, name in (agent_directory, "a"), (agent_directory, "b"), (agent_directory / "runs/b", "c"):
        tune_submission(submission, BOUNDS, agent_directory / "runs" / name, minutes=1e-9, **OPTIONS)
    for name in "abc":
        directory = agent_directory / "runs" / name
        assert sorted(path.name for path in directory.rglob("*.py")) == ["helper.py", "main.py"]
        assert json.loads((directory / "settings.json").read_text())["environment"] == "submission"


def test_recorded_games_of_test_are_held_out(agent_directory, tmp_path, record_game):
    (games_directory := tmp_path / "games").mkdir()
    for seed in range(6):
        tape = record_game(seed, [({}, {})] * 29, CONFIGURATION).tape
        (games_directory / f"{seed}.json").write_bytes(msgspec.json.encode(tape))
    options = OPTIONS | {"ghosts": (str(games_directory),), "player": "Zoë", "games": 9, "test_games": 9}
    result = tune_submission(agent_directory, BOUNDS, tmp_path / "run", **options)

    [comparison] = result.comparisons
    [search_match] = matches.MatchPlanner(SubmissionTuning(**options), original=None).plan_generation(0)
    test_seeds = [pair.seed for pair in comparison.results]
    assert sorted(test_seeds + [fixture.seed for fixture in search_match.fixtures]) == list(range(6))
    assert (result.pairs, comparison.players[2]) == (2, "ghosts")
    assert "Objective on 2 test seeds" in result.format_text()


def test_ties_rank_by_distance():
    population = np.array([[0.1], [0.2], [0.6], [0.9], [0.7]])
    scores, failure_counts = np.array([0, 0, 5, 5, 9]), np.array([0, 0, 0, 0, 1])
    assert rank_candidates(population, np.array([0.5]), scores, failure_counts).tolist() == [3, 2, 1, 0, 4]
