"""A Python agent's randomness is determined by the seed and seat of each game."""

import ast
import json
import os
import subprocess
import sys

import pytest

from verdax.arena.fixtures import fresh_fixtures
from verdax.arena.games import play
from verdax.arena.submissions import load_submission, scheduler
from verdax.arena.submissions.hash_order import can_observe_hash_seed

SHORT_SEASON = {"episodeSteps": 30}
# An agent that reports values through its failure's cause.
REPORTER_TEMPLATE = """{imports}
def agent(obs):
    raise ValueError({values})
"""
STANDARD_LIBRARY_VALUES = "hash('WHEAT') % 10**9, random.randrange(10**9), random.Random().randrange(10**9)"
NUMPY_VALUES = "np.random.randint(10**9), int(np.random.default_rng().integers(10**9))"


@pytest.fixture
def report_values(tmp_path, monkeypatch):
    """A function that evaluates `values` in each game, and returns them by (seed, seat)."""
    monkeypatch.setattr(scheduler, "get_core_count", lambda: 1)
    (tmp_path / "idle.py").write_text("agent = lambda obs: {}")

    def report_values(imports, values, game_count, seed=0, player_index=0):
        (tmp_path / "main.py").write_text(REPORTER_TEMPLATE.format(imports=imports, values=values))
        players = [load_submission(tmp_path / name) for name in ("main.py", "idle.py")][
            :: 1 - 2 * player_index
        ]
        results = play(*players, fresh_fixtures(game_count, seed, configuration=SHORT_SEASON))
        reported = {}
        for game_index, fixture in enumerate(results.fixtures):
            message, _, _ = results.failures[game_index, player_index].cause.rpartition(" (main.py")
            reported[fixture.seed, fixture.seat ^ player_index] = ast.literal_eval(
                message.removeprefix("ValueError: ")
            )
        return reported

    return report_values


def test_randomness_depends_only_on_seed_and_seat(report_values, monkeypatch):
    expected = report_values("import random", STANDARD_LIBRARY_VALUES, 6)
    hashes, global_draws, generator_draws = map(set, zip(*expected.values(), strict=True))
    assert (len(hashes), len(global_draws | generator_draws)) == (3, 12)

    monkeypatch.setenv("PYTHONHASHSEED", "123")
    monkeypatch.setattr(scheduler, "get_core_count", lambda: 3)
    in_separate_processes = report_values(
        "import os, random", STANDARD_LIBRARY_VALUES, 3, seed=1, player_index=1
    )
    assert in_separate_processes == {key: expected[key] for key in [(1, 1), (1, 0), (2, 1)]}


def test_sharing_process_across_seeds_preserves_random_draws(report_values):
    values = "[random.random(), random.seed(), random.random()]"
    expected = report_values("import os, random", values, 4)
    assert report_values("import random", values, 4) == expected
    assert len({draws[2] for draws in expected.values()}) == 4


def test_numpy_is_seeded_whether_or_not_preloaded(report_values):
    expected = report_values("import numpy as np, kaggle_environments", NUMPY_VALUES, 2)
    assert len({draw for draws in expected.values() for draw in draws}) == 4
    assert report_values("np = __import__('numpy')", NUMPY_VALUES, 1) == {(0, 0): expected[0, 0]}


def test_forked_children_draw_different_reproducible_numbers(report_values):
    imports = """import os, random
def draw_in_child():
    reader, writer = os.pipe()
    if not os.fork():
        os.write(writer, repr((random.random(), random.Random().random())).encode())
        os._exit(0)
    return eval(os.read(reader, 100))
"""
    first, second = (report_values(imports, "draw_in_child() + draw_in_child()", 1) for _ in range(2))
    assert first == second and len(set(first[0, 0])) == 4


def test_set_order_matches_interpreter_with_game_seed(report_values, tmp_path):
    letters = f"[letter for letter in {set('qwertyuiopasdfghjkl')}]"
    (tmp_path / "helper.py").write_text(f"order = {letters}")
    # The first game compiles the helper, and the second loads its bytecode.
    reported = report_values("import helper", f"[{letters}, helper.order]", 2, seed=41)
    expected = subprocess.run(
        [sys.executable, "-c", f"import json; print(json.dumps({letters}))"],
        env=os.environ | {"PYTHONHASHSEED": "41"},
        capture_output=True,
        check=True,
    )
    assert reported[41, 0] == reported[41, 1] and reported[41, 0][0] == json.loads(expected.stdout)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("for key, value in shed.items(): pass", False),
        ("[key for key in sorted(shed.keys()) if key not in {'WHEAT', 'EGG'}]", False),
        ("class Plan:\n def __init__(self): items = []", False),
        ("next(iter({'WHEAT', 'MELON'}))", True),
        ("{crop for crop in shed}", True),
        ("collections.defaultdict(set)", True),
        ("list(frozenset(shed))", True),
        ("for key in shed.keys() - sold: pass", True),
        ("for pair in set(shed.items()): pass", True),
        ("'WHEAT' in {next(iter({'WHEAT', 'EGG'}))}", True),
        ("hash('WHEAT')", True),
        ("'WHEAT'.__hash__()", True),
        ("eval(text)", True),
        ("from operator import methodcaller", True),
    ],
)
def test_hash_seed_dependence_is_detected(source, expected):
    assert can_observe_hash_seed(ast.parse(source)) == expected
