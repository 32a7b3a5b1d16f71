"""Observations, outcomes and notices of Python agents, against the official runners."""

import copy
import json
import pickle
import tarfile
from importlib import import_module
from types import SimpleNamespace

import msgspec
import pytest

from verdax.arena.fixtures import fresh_fixtures
from verdax.arena.games import play
from verdax.arena.match import Match, MatchDiagnostics
from verdax.arena.parity.reference import import_official_package
from verdax.arena.submissions import load_submission, notices
from verdax.envs.kaggriculture import Game

SHORT_SEASON = {"episodeSteps": 30}
LAST_STEP = 28
# It buys one wheat seed, for $10, in step 0.
BUYER_TEMPLATE = """{setup}
def agent(obs, config):
    {statement}
    return {{"market": [["BUY_SEED", "WHEAT", 1]] if obs.step == 0 else []}}
"""


def write_agent(path, statement="pass", setup="", encoding="utf-8"):
    path.parent.mkdir(exist_ok=True)
    path.write_text(BUYER_TEMPLATE.format(setup=setup, statement=statement), encoding)
    return path


def play_one_game(first, second):
    return play(
        load_submission(first), load_submission(second), fresh_fixtures(1, configuration=SHORT_SEASON)
    )


def run_official_game(first, second):
    env = import_official_package().make("kaggriculture", SHORT_SEASON | {"seed": 0})
    env.run([str(first), str(second)])
    return env


def get_money(env):
    return [farm.money for farm in env.state[0].observation.farms]


@pytest.fixture
def opponent(tmp_path):
    return write_agent(tmp_path / "opponent" / "main.py")


CHECK_STRUCT_SOURCE = """
def check_struct(original):
    copies = [copy.copy(original), copy.deepcopy(original), type(original)(**original)]
    copies += [pickle.loads(pickle.dumps(original, protocol)) for protocol in range(6)]
    for other in copies:
        assert type(other) is type(original) and other == original
        assert vars(other).items() >= vars(original).items()
        other.extra = 1
        assert other["extra"] == 1 and "extra" not in original
    assert type(original).__name__ == "Struct" and type(original)(items=1, a=2) == {"a": 2}
"""


@pytest.mark.parametrize(
    ("setup", "statement", "has_own_verdax"),
    [
        ("", "assert not hasattr(config, '__raw_path__')", False),
        ("import verdax", "pass", True),
        ("from kaggle_environments.utils import Struct", "assert isinstance(obs.town, Struct)", False),
    ],
)
def test_observations_pickle_copy_and_reconstruct(setup, statement, has_own_verdax, tmp_path, opponent):
    statement += (
        "; obs.step or [check_struct(part) for part in (obs, obs.farms[0], obs.private.shed, config)]"
    )
    main = write_agent(
        tmp_path / "bot" / "main.py", statement, f"import copy, pickle\n{setup}{CHECK_STRUCT_SOURCE}"
    )
    if has_own_verdax:
        main.with_name("verdax.py").touch()
    results = play_one_game(main, opponent)
    assert not results.failures
    assert results.money[0].tolist() == get_money(run_official_game(main, opponent)) == [2990, 2990]


def test_observations_of_game_pickle_copy_and_reconstruct():
    original = Game({"seed": 0}).observation(0)
    for other in (pickle.loads(pickle.dumps(original)), copy.deepcopy(original), type(original)(**original)):
        assert other == original and other.farms[0].money == 3000


def create_failure_statement(step, failure="1 / 0"):
    return f"if obs.step == {step}: {failure}"


@pytest.mark.parametrize(
    ("statements", "effects", "outcome"),
    [
        ((create_failure_statement(5, "return ['PASS']"), "pass"), ["passed"], "win"),
        ((create_failure_statement(0), "pass"), ["stopped"], "win"),
        ((create_failure_statement(LAST_STEP), "pass"), ["stopped"], "win"),
        (("pass", create_failure_statement(5)), ["stopped"], "win"),
        (
            (create_failure_statement(5), create_failure_statement(LAST_STEP - 1)),
            ["stopped", "stopped"],
            "draw",
        ),
        ((create_failure_statement(5), create_failure_statement(LAST_STEP)), ["stopped", "stopped"], "win"),
        (
            (create_failure_statement(5), create_failure_statement(5, "return 'PASS'")),
            ["stopped", "passed"],
            "win",
        ),
    ],
)
def test_outcomes_after_failures_match_env_run(statements, effects, outcome, tmp_path):
    extra_purchase = "if obs.step == 1: return {'market': [['BUY_SEED', 'WHEAT', 1]]}\n    "
    first = write_agent(tmp_path / "first.py", statements[0])
    second = write_agent(tmp_path / "second.py", extra_purchase + statements[1])
    results, env = play_one_game(first, second), run_official_game(first, second)
    first_reward, second_reward = (-1 if seat.reward is None else seat.reward for seat in env.state)
    assert results.outcomes.tolist() == [(first_reward > second_reward) - (first_reward < second_reward)]
    assert results.money[0].tolist() == get_money(env)

    match = Match.of(results)
    assert (match.wins, match.draws, match.losses) == (outcome == "win", outcome == "draw", 0)
    assert match.results[0].outcome == outcome
    assert [failure.effect for failure in match.troubles.failures] == effects
    for failure in match.troubles.failures:
        expected = outcome if failure.player == "first" else outcome.replace("win", "loss")
        assert failure.outcome == expected and f": a {expected}." in match.page().text()


def test_action_on_which_env_run_raises_forfeits_game(tmp_path, opponent):
    main = write_agent(tmp_path / "bot" / "main.py", "return {'farmer': ['PLANT', []]}")
    with pytest.raises(TypeError):
        run_official_game(main, opponent)
    results = play_one_game(main, opponent)
    assert results.outcomes.tolist() == [-1] and results.get_effect(0, 0) == "forfeited"


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ({"encoding": "utf-8-sig"}, "byte_order_mark"),
        ({"encoding": "utf-16"}, "byte_order_mark"),
        ({"setup": "open('w.txt').close()"}, "relative_read"),
        ({"setup": "import pathlib", "statement": "pathlib.Path('./w.txt').read_bytes()"}, "relative_read"),
        ({"setup": "import numpy\nnumpy.loadtxt('w.txt')"}, "relative_read"),
        ({"setup": "import os\nopen(os.path.join(os.getcwd(), 'w.txt')).close()"}, "relative_read"),
        ({"setup": "import sys\nsys.stdout.reconfigure(encoding='utf-8')"}, "stream_error"),
        ({"setup": "import sys", "statement": "sys.stderr.buffer.write(b'x')"}, "stream_error"),
        ({"setup": "import sys\nsys.stdout.encoding.lower()"}, "stream_error"),
        ({"setup": "import sys\nif hasattr(sys.stdout, 'reconfigure'): sys.stdout.reconfigure()"}, None),
        ({"statement": "open(config['__raw_path__'].replace('main.py', 'w.txt')).close()"}, None),
        ({"setup": "import os, sys\nos.chdir(sys.path[-1])\nopen('w.txt').close()"}, None),
    ],
)
def test_notice_is_reported_exactly_where_env_run_fails(options, kind, tmp_path, opponent, monkeypatch):
    monkeypatch.chdir(tmp_path)
    main = write_agent(tmp_path / "bot" / "main.py", **options)
    main.with_name("w.txt").write_text("1")
    results = play_one_game(main.parent, opponent)
    assert not results.failures and results.money.tolist() == [[2990, 2990]]
    assert run_official_game(main, opponent).steps[1][0].status == ("ERROR" if kind else "ACTIVE")

    match = Match.of(results, "bot", "opponent")
    reported = msgspec.to_builtins(match)["troubles"]["notices"]
    assert [(notice["player"], notice["kind"]) for notice in reported] == [("bot", kind)] * bool(kind)
    assert ("bot: Kaggle would reject it" in match.page().text()) == bool(kind)


def test_unrelated_failure_is_not_attributed_to_streams(tmp_path, opponent):
    main = write_agent(tmp_path / "bot" / "main.py", "1 / 0", "import sys\nhasattr(sys.stdout, 'buffer')")
    results = play_one_game(main, opponent)
    assert results.failures[0, 0].cause.startswith("ZeroDivisionError") and not results.notices


@pytest.mark.parametrize(("prefix", "kinds"), [("bot/", ["archive_layout"]), ("./", [])])
def test_archive_layout_and_size_give_notices(prefix, kinds, tmp_path, opponent, monkeypatch):
    with tarfile.open(tmp_path / "bot.tar.gz", "w:gz") as tar:
        tar.add(opponent, prefix + "main.py")
    results = play_one_game(tmp_path / "bot.tar.gz", opponent)
    diagnostics = MatchDiagnostics.from_matches((results, "bot", "opponent"), (results, "bot", "opponent"))
    assert [notice.kind for notice in diagnostics.notices] == kinds

    monkeypatch.setattr(notices, "KAGGLE_ARCHIVE_BYTES", 10)
    assert load_submission(tmp_path / "bot.tar.gz").list_notices()[-1].kind == "archive_size"


def run_over_http(main, opponent, monkeypatch):
    """Connect the official client to its request handler without a server, with `json` in place of Flask."""
    server = import_module("kaggle_environments.main")
    requests = import_official_package().agent.requests

    def post(url, data, timeout):
        body = json.loads(data) | {"agents": [str(main)]}
        request = SimpleNamespace(
            method="POST", args=SimpleNamespace(to_dict=dict), get_json=lambda **_: body
        )
        try:
            reply = json.dumps(server.http_request(request)[0])
        except TypeError:
            raise requests.HTTPError("500") from None
        return SimpleNamespace(raise_for_status=lambda: None, json=lambda: json.loads(reply))

    monkeypatch.setattr(requests, "post", post)
    env = import_official_package().make("kaggriculture", {"episodeSteps": 2, "seed": 0})
    env.run(["http://agent.invalid", str(opponent)])
    return env


@pytest.mark.parametrize(
    ("action", "kind"),
    [
        ("{'market': [('BUY_SEED', 'WHEAT', 1)]}", "tuple_in_action"),
        ("{'market': (['BUY_SEED', 'WHEAT', 1],)}", "tuple_in_action"),
        ("{'market': [['BUY_SEED', 'WHEAT', np.int64(1)]]}", "non_json_action"),
        ("{'market': [['BUY_SEED', 'WHEAT', np.float32(1)]]}", "non_json_action"),
        ("{'market': [['BUY_SEED', 'WHEAT', 1]], 'extra': [{1}]}", "non_json_action"),
        ("{'market': [[np.str_('BUY_SEED'), 'WHEAT', np.float64(1)]], 'hands': (), 'extra': (1,)}", None),
    ],
)
def test_notice_is_reported_exactly_where_runners_differ(action, kind, tmp_path, opponent, monkeypatch):
    main = write_agent(
        tmp_path / "bot" / "main.py", create_failure_statement(0, f"return {action}"), "import numpy as np"
    )
    results = play_one_game(main, opponent)
    money = get_money(run_official_game(main, opponent))
    assert results.money[0].tolist() == money
    assert (get_money(run_over_http(main, opponent, monkeypatch)) != money) == bool(kind)
    assert [notice.kind for _, notice in results.notices] == [kind] * bool(kind)
    assert ("The official runners differ" in Match.of(results).page().text()) == bool(kind)
