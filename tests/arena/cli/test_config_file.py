"""`--config FILE` gives the same command as the equivalent options."""

import sys
from dataclasses import asdict
from pathlib import Path

import pytest

from verdax import train
from verdax.envs.common.errors import VerdaxError


@pytest.fixture
def parse(monkeypatch, tmp_path):
    """Return a function that parses `train.py` arguments, with `toml` as the content of --config."""
    monkeypatch.chdir(tmp_path)

    def parse_arguments(*arguments, toml=None, encoding="utf-8"):
        if toml is not None:
            Path("my options.toml").write_bytes(toml.encode(encoding))
            arguments = (*arguments, "--config", "my options.toml")
        monkeypatch.setattr(sys, "argv", ["train.py", *arguments])
        return asdict(train.parse_command()) | {"config": None}

    return parse_arguments


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_file_equals_command_line_including_the_defaults_that_init_selects(parse, encoding):
    lines = [
        "# für den Test",
        "out = '~/run ü'",
        "init = 'neural'",
        "steps = 1e6",
        "learning_rate = 2e-5",
        "judge-every = 7",
        "opponent = ['self', 'my agent']",
        "ghosts = []",
        "raw = true",
        "json = false",
    ]
    options = "--init neural --steps 1000000 --learning-rate 2e-5 --judge-every 7 --ghosts --raw"
    expected = parse(
        "ppo",
        "kaggriculture",
        *options.split(),
        "--opponent",
        "self",
        "my agent",
        "--out",
        f"{Path.home()}/run ü",
    )
    assert parse("ppo", "kaggriculture", toml="\r\n".join(lines), encoding=encoding) == expected
    assert expected["settings"]["reward"] == "margin"


def test_command_line_takes_precedence(parse):
    arguments = "bc", "kaggriculture", "--out=b", "--no-winners", "--games", "c", "--judge_every", "5"
    toml = "out = 'a'\nwinners = true\ngames = ['a', 'b']\njudge-every = 9\nseed = 3"
    assert parse(*arguments, toml=toml) == parse(*arguments, "--seed", "3")


@pytest.mark.parametrize(
    ("toml", "message"),
    [
        ("stepz = 3", "`stepz` is not an option"),
        ("steps: 3", "not a TOML file.*line 1"),
        ("[ppo]\nsteps = 3", "`ppo` is a table"),
        ("warm_up = 1\nwarm-up = 2", "`warm_up` and `warm-up` set the same option"),
        ('init = "runs\\first"', "`init` has a control character"),
        ("seed = 2027-01-01", "`seed` has the value"),
        ("ghosts = ['a', '--raw']", "`ghosts` has the item '--raw'"),
        ("ghosts = ['-old.json']", "`ghosts` has the item '-old.json'"),
        ("config = 'other.toml'", "cannot name another file"),
        pytest.param("a = " + "[" * 100_000, "nested too deeply|not a TOML file", id="nested"),
        pytest.param("#" * 2**21, "over 1 MiB", id="large"),
    ],
)
def test_invalid_file_names_the_cause(parse, toml, message):
    with pytest.raises(VerdaxError, match=f"my options.toml: .*({message})"):
        parse("ppo", "kaggriculture", "--out", "run", toml=toml)


def test_missing_file_is_an_error(parse):
    with pytest.raises(VerdaxError, match=r"missing\.toml: No such file"):
        parse("script", "--out", "run", "--config=missing.toml")


def test_eval_reads_a_configuration_table(command_line):
    Path("match.toml").write_text("games = 2\n[configuration]\nepisodeSteps = 3\nstartingMoney = 17")
    result = command_line("eval", "match --config match.toml pass pass --json")
    assert [game["money"] for game in result["results"]] == [[17, 17]] * 2
