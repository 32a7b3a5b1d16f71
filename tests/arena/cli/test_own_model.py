"""`--policy` and `--configuration` through the command line, with the classes of docs/own-model.md."""

import json
import re
import sys
from pathlib import Path

import msgspec
import pytest

from verdax.arena.parity.fuzzing import generate_tape

PAGE = (Path(__file__).parents[3] / "docs/own-model.md").read_text()
TRUNK_SOURCE, POLICY_SOURCE, *_ = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
TRUNK, POLICY = "my_model:MyTrunk", "models/whole.py:MyPolicy"
CONFIGURATION = {"episodeSteps": 48, "startingMoney": 9000}
CONFIGURATION_OPTION = f"--configuration {msgspec.json.encode(CONFIGURATION).decode()}"
SIZE_OPTIONS = "--environments 8 --rollout 24 --minibatches 2 --stagger 1 --json"


@pytest.fixture(autouse=True)
def model_files(command_line, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("my_model.py").write_text(TRUNK_SOURCE)
    Path("models").mkdir()
    Path("models/whole.py").write_text(POLICY_SOURCE)
    Path("game.json").write_bytes(msgspec.json.encode(generate_tape(0, CONFIGURATION)))
    yield
    sys.modules.pop("my_model", None)


def read_metrics(run):
    return [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]


def test_documented_trunk_is_cloned_and_imported_only_when_named(command_line):
    options = f"--games game.json --steps 3840 --held-out 0 --judged-games 0 {SIZE_OPTIONS}"
    assert command_line("train", f"bc kaggriculture --out trunk --policy {TRUNK} {options}")["finished"]
    first_metrics, *_, last_metrics = read_metrics("trunk")
    assert last_metrics["loss"] < 0.8 * first_metrics["loss"]

    del sys.modules["my_model"]
    Path("my_model.py").write_text(TRUNK_SOURCE.replace("= 64", "= 32"))
    for script, arguments in [
        ("eval", "match trunk pass"),
        ("eval", f"match trunk pass --policy {POLICY}"),
        ("eval", "export trunk --out trunk.tar.gz"),
        ("train", "bc kaggriculture --out trunk"),
        ("train", "ppo kaggriculture --out new --init trunk"),
        ("train", "ppo kaggriculture --out new --opponent trunk --judged-games 0"),
        ("train", "ppo kaggriculture --out new --judge-opponent trunk@latest"),
        ("train", "bc kaggriculture --out new --teacher trunk"),
    ]:
        with pytest.raises(SystemExit, match=f"needs the class '{TRUNK}'.* give --policy {TRUNK}"):
            command_line(script, arguments)
    assert "my_model" not in sys.modules
    assert not Path("new").exists()

    with pytest.raises(SystemExit, match=r"weights of MyTrunk: .* has the shape \(64, \d+\), not \(32, "):
        command_line("eval", f"match trunk pass --policy {TRUNK}")


def test_documented_policy_is_trained_and_selected_under_configuration(command_line):
    options = f"--opponent self past --ghosts game.json --steps 768 --judged-games 4 {SIZE_OPTIONS}"
    command = f"ppo kaggriculture --out whole --policy {POLICY} {CONFIGURATION_OPTION} {options}"
    assert command_line("train", command)["finished"]
    settings = json.loads(Path("whole/settings.json").read_text())
    assert (settings["configuration"], settings["network"]["policy_class"]) == (CONFIGURATION, POLICY)
    # The policy buys only a few carrot seeds, so it ends near its starting money.
    *_, episode_end_metrics, last_metrics = read_metrics("whole")
    assert 8000 < episode_end_metrics["score"] < 9000
    assert 8000 < last_metrics["judged/money/ghosts"] < 9000

    # The other form of the name resumes the run, and so does a key with its default value.
    resume = "ppo kaggriculture --out whole --policy models.whole:MyPolicy --json"
    assert command_line("train", f'{resume} {CONFIGURATION_OPTION[:-1]},"boardSize":10}}')["step"] == 768
    with pytest.raises(SystemExit, match="startingMoney"):
        command_line("train", f'{resume} --configuration {{"episodeSteps":48,"startingMoney":1}}')


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (f"ppo kaggriculture --init neural --policy {TRUNK}", "has the built-in network"),
        (f"ppo kaggriculture --preset full --policy {TRUNK}", "both choose the trunk"),
        (f"ppo kaggriculture --depth 3 --policy {TRUNK}", "needs a field `depth`"),
        (f"ppo kaggriculture --raw --policy {POLICY}", "is for the built-in heads"),
        (f"bc kaggriculture --games game.json --play-as me --policy {POLICY}", "--play-as needs"),
        ("ppo kaggriculture --policy json:JSONDecoder", "not a subclass of Verdax's Trunk or Policy"),
        ('ppo kaggriculture --configuration {"seed":1}', "use --seed"),
        ('ppo kaggriculture --configuration {"steps":1}', "unknown field `steps`"),
        ('bc kaggriculture --games game.json --configuration {"episodeSteps":720}', "recorded with 48"),
        ('ppo kaggriculture --ghosts game.json --configuration {"startingMoney":1}', "recorded with 9000"),
        ('ppo kaggriculture --ghosts game.json --configuration {"episodeSteps":48}', "needs a whole game"),
    ],
)
def test_invalid_options_report_cause_and_create_no_directory(command_line, arguments, cause):
    with pytest.raises(SystemExit, match=cause):
        command_line("train", f"{arguments} --out run")
    assert not Path("run").exists()
