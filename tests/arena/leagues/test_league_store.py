"""Stored leagues, against round robins that are played at once."""

import json
import os
import subprocess
import sys
from pathlib import Path

import jax.numpy as jnp
import msgspec
import numpy as np
import pytest
from jax.tree_util import Partial

from verdax.agents.kaggriculture.baselines import pass_agent, random_agent, starter_agent
from verdax.arena.cli import game_saver
from verdax.arena.leagues.fingerprints import compute_fingerprint, describe_change
from verdax.arena.leagues.store import load_league, lock_league, play_league
from verdax.arena.submissions import load_submission
from verdax.envs.common.errors import VerdaxError
from verdax.envs.kaggriculture import Configuration, Trade, command
from verdax.envs.kaggriculture.state import Commands

GAMES = '--games 8 --configuration {"episodeSteps":30}'
STORE = "--store league.json"
BUYER = "def agent(obs, config):\n    return {'market': [['BUY_SEED', 'WHEAT', AMOUNT]]}\n"


@pytest.fixture
def run_league(command_line):
    return lambda arguments: command_line("eval", f"league {arguments} --json")


@pytest.fixture
def played_matches(monkeypatch):
    """The matches that commands have played. If its first entry is None, the second match is interrupted."""
    matches, play = [], game_saver.play

    def record_match(*arguments, **options):
        if len(matches) == 2 and matches[0] is None:
            raise KeyboardInterrupt
        matches.append(arguments[:2])
        return play(*arguments, **options)

    monkeypatch.setattr(game_saver, "play", record_match)
    return matches


def test_interrupted_and_extended_league_equals_single_round_robin(run_league, played_matches):
    Path("crash.py").write_text("def agent(obs):\n    assert obs.step < 9\n    return {'farmer': ('EAST',)}")
    expected = run_league(f"pass random starter crash.py {GAMES}")
    assert expected["troubles"]["failures"] and expected["troubles"]["notices"]

    played_matches[:] = [None]
    with pytest.raises(SystemExit):
        run_league(f"pass random starter {GAMES} {STORE}")
    assert run_league(STORE)["missing"] == [["pass", "starter"], ["random", "starter"]]
    played_matches.clear()
    run_league(f"pass random starter {GAMES} {STORE}")
    assert played_matches == [(pass_agent, starter_agent), (random_agent, starter_agent)]
    assert run_league(f"crash.py {STORE}") == expected
    assert len(played_matches) == 2 + 3

    Path("crash.py").unlink()
    assert run_league(STORE) == json.loads(msgspec.json.encode(load_league("league.json"))) == expected
    Path("new.py").write_text(BUYER)
    with pytest.raises(SystemExit, match=r"without it, add --drop crash\.py"):
        run_league(f"new.py {STORE}")
    assert run_league(f"{STORE} --drop crash.py starter") == run_league(f"pass random {GAMES}")
    assert run_league(STORE)["missing"] == []


def test_changed_files_of_python_file_are_detected_and_other_files_ignored(run_league, played_matches):
    files = {
        "bot.py": (
            "import helper, os\n"
            "DIRECTORY = os.path.dirname(helper.__file__)\n"
            "AMOUNT = int(open(f'{DIRECTORY}/amount{helper.INDEX}.txt').read())\n"
            "print('started', file=open(DIRECTORY + '/log.txt', 'a'), flush=True)\n" + BUYER
        ),
        "helper.py": "INDEX = 1",
        "amount1.txt": "1",
    }
    for name, text in (files | {"log.txt": ""}).items():
        Path(name).write_text(text)
    original = run_league(f"bot.py pass {GAMES} {STORE}")
    assert Path("log.txt").read_text() and not original["troubles"]["failures"]
    Path("unrelated.py").write_text("")
    assert run_league(f"bot.py pass {STORE}") == original

    stored_bytes = Path("league.json").read_bytes()
    for name, text in files.items():
        Path(name).write_text(text + "\n")
        with pytest.raises(SystemExit, match=rf"bot\.py has changed .* files differ \({name}\)"):
            run_league(f"random {STORE}")
        Path(name).write_text(text)
    with pytest.raises(SystemExit, match="--time-bank 60, not 5"):
        run_league(f"random {STORE} --time-bank 5")
    assert Path("league.json").read_bytes() == stored_bytes

    Path("amount1.txt").write_text("2")
    assert run_league(f"{STORE} --keep bot.py") == run_league(f"bot.py {STORE}") == original
    assert len(played_matches) == 1
    money = {
        row["name"]: row["mean_money"] for row in run_league(f"bot.py {STORE} --drop bot.py")["standings"]
    }
    assert money == {"pass": 3000, "bot.py": 3000 - 29 * 2 * 10}


@pytest.fixture
def stored_league(run_league):
    play_league(
        "league.json",
        {"pass": pass_agent, "random": random_agent},
        games=8,
        configuration={"episodeSteps": 30},
    )
    return Path("league.json")


def test_other_games_and_invalid_options_leave_file_unchanged(run_league, stored_league):
    stored_bytes = stored_league.read_bytes()
    for arguments, cause in {
        "starter --games 4": "--games 8, not 4",
        "starter --seed 1": "--seed 0, not 1",
        "--luck official": "--luck pinned, not official",
        'starter --configuration {"episodeSteps":30,"boardSize":8}': "boardSize 10, not 8",
        "starter --ghosts .": "drop --ghosts",
        "--drop nobody": "no player 'nobody'",
        "--drop pass": "no match to show",
        "nobody --drop pass": "no agent 'nobody'",
    }.items():
        with pytest.raises(SystemExit, match=cause):
            run_league(f"{arguments} {STORE}")
    with lock_league(stored_league), pytest.raises(SystemExit, match="another process"):
        run_league(f"starter {STORE}")
    with pytest.raises(VerdaxError, match=r"lacks \['pass', 'random'\]"):
        play_league(stored_league, {"starter": starter_agent})
    with pytest.raises(VerdaxError, match=r"random has changed.*program differs"):
        play_league(stored_league, {"random": starter_agent})
    assert stored_league.read_bytes() == stored_bytes


def test_file_is_read_in_any_encoding_and_rejected_if_inconsistent(run_league, stored_league):
    expected, document = load_league(stored_league), json.loads(stored_league.read_text())
    stored_league.write_text(json.dumps(document, indent=1), "utf-16", newline="\r\n")
    assert load_league(stored_league) == expected
    (match,) = document["matches"]
    for changes, cause in [
        ({"version": 2}, "version 2"),
        ({"games": 6}, "8 games, not 6"),
        ({"matches": [match, match]}, "stored twice"),
        ({"players": document["players"][:1]}, "must name two of"),
        ({"note": ""}, "unknown key"),
        ({"players": 1}, "not a stored league"),
    ]:
        stored_league.write_text(text := json.dumps(document | changes))
        with pytest.raises(SystemExit, match=cause):
            run_league(f"pass random {STORE}")
        assert stored_league.read_text() == text


def get_fingerprint(player, stored=None, league_path=Path("league.json")):
    return compute_fingerprint(player, Configuration(), stored, league_path)


def buy_seeds(amount, observation, key):
    return Commands(jnp.zeros(1, jnp.int32), command(Trade.BUY_SEED, 0, jnp.reshape(amount, 1)))


@pytest.mark.parametrize(
    ("create_agent", "cause"),
    [
        (lambda amount: Partial(buy_seeds, np.int32(amount)), "weights"),
        (lambda amount: lambda observation, key: buy_seeds(amount, observation, key), "program"),
        (lambda amount: lambda observation, key: buy_seeds(np.array([amount]), observation, key), "program"),
    ],
    ids=["leaf", "scalar closure", "array closure"],
)
def test_changed_jax_agent_is_detected(create_agent, cause):
    stored = get_fingerprint(create_agent(1))
    assert describe_change(stored, get_fingerprint(create_agent(1))) is None
    assert cause in describe_change(stored, get_fingerprint(create_agent(2)))


def test_jax_fingerprint_is_equal_in_another_process():
    code = (
        "from verdax.agents.kaggriculture.baselines import random_agent as agent;"
        "from verdax.arena.leagues.fingerprints import Configuration, compute_fingerprint;"
        "print(compute_fingerprint(agent, Configuration(), None, None))"
    )
    output = subprocess.check_output(
        [sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": "1"}, text=True
    )
    assert output.strip() == str(get_fingerprint(random_agent))


def test_directory_counts_all_files_but_hidden_ones_and_league(tmp_path):
    (tmp_path / "main.py").write_text(BUYER)
    stored = get_fingerprint(load_submission(tmp_path))
    for name in (".notes", "league.json", "weights.bin"):
        (tmp_path / name).write_text("")
    current = get_fingerprint(load_submission(tmp_path), stored, tmp_path / "league.json")
    assert describe_change(stored, current) == "its files differ (weights.bin)"
