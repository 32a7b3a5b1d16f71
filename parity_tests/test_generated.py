"""Generated and directed games match the reference, cover all its rules, and detect mutations of them."""

import ast
import inspect

import coverage
import jax
import jax.numpy as jnp
import pytest

from verdax.arena.parity import check_parity, compare_game
from verdax.arena.parity.fuzzing import FUZZING_CONFIGURATIONS, generate_tape
from verdax.arena.parity.reference import import_official_rules
from verdax.envs.kaggriculture.bitfields import BAG_COUNT
from verdax.envs.kaggriculture.engine import bags, market
from verdax.envs.kaggriculture.replays.tapes import Tape

GAMES_PER_CONFIGURATION = 4
# Lines of the reference's rules that no valid game reaches, by reason.
UNREACHABLE_LINES = {
    "a T of zero or less, which then divides by zero": (71,),
    "defaults for arguments that are always given": (81, 124),
    "the farmer's start and each unit's bag always exist": (166, 295),
    "a bag never holds a count of zero": (349, 350, 850, 851),
    "the check of seeds has already cancelled these PLANT requests": (422, 426),
    "an ongoing crop has no yield before its first yield age": (457,),
    "every order that gets this far has a known operation": (687,),
    "the runner never steps a finished game": (903,),
}
# Lines whose removal changes no game, by reason.
REDUNDANT_LINES = {
    "it only prints": (588,),
    "the order would be rejected again in each round": (607,),
    "the town refreshes the prices again": (628,),
    "the following code modifies a tile or a bag that is then discarded": (785, 820, 857),
    "both players already share these objects": (952, 953, 954),
}


def collect_lines(lines_by_reason):
    return {line for lines in lines_by_reason.values() for line in lines}


def make_market_action(*orders):
    return {"market": list(orders)}


def make_directed_tapes():
    # A buyer's order ends when it cannot pay, even though the seller then makes the price affordable.
    unaffordable_purchase = Tape(
        seed=2,
        configuration={"startingMoney": 3002},
        actions=[
            (
                make_market_action(["BUY_SEED", "WHEAT", 290]),
                make_market_action(["BUY_PRODUCT", "FERTILIZER", 25]),
            ),
            (
                make_market_action(["BUY_PRODUCT", "FERTILIZER", 5]),
                make_market_action(["SELL", "FERTILIZER", 25]),
            ),
        ],
    )
    extreme_amounts = Tape(
        seed=1,
        configuration={"startingMoney": 10**9, "shedCapacity": 10**12, "episodeSteps": 6},
        actions=[
            (
                make_market_action(["BUY_SEED", "WHEAT", 150_000]),
                make_market_action(["BUY_PRODUCT", "WHEAT", 120_000]),
            ),
            (
                make_market_action(["BUY_PRODUCT", "FERTILIZER", 10**7]),
                make_market_action(["BUY_PRODUCT", "FERTILIZER", 30_000]),
            ),
            (make_market_action(["SELL", "FERTILIZER", 20_000]), {"farmer": ["PICKUP", "WHEAT", 10**30]}),
            (make_market_action(*[["BUY_LAND"]] * 4, ["BUY_ANIMAL", "COW", 10**6]), {"farmer": ["DROP"]}),
            (
                make_market_action(["SELL", "WHEAT", float("nan")]),
                make_market_action(["SELL", "WHEAT", 10**6]),
            ),
        ],
    )
    return [unaffordable_purchase, extreme_amounts]


@pytest.fixture(scope="module")
def corpus(replay_tapes):
    generated = [
        generate_tape(GAMES_PER_CONFIGURATION * configuration_index + game_index, configuration)
        for game_index in range(GAMES_PER_CONFIGURATION)
        for configuration_index, configuration in enumerate(FUZZING_CONFIGURATIONS.values())
    ]
    return replay_tapes([*make_directed_tapes(), *generated])


def parse_rule_functions():
    """Return the reference's syntax tree, and its functions up to `interpreter`. Later ones hold no rules."""
    tree = ast.parse(inspect.getsource(import_official_rules()))
    functions = [node for node in tree.body if isinstance(node, ast.FunctionDef)]
    interpreter_index = [function.name for function in functions].index("interpreter")
    return tree, functions[: interpreter_index + 1]


def test_games_match_and_cover_every_reachable_line(corpus):
    source_path = import_official_rules().__file__
    tracer = coverage.Coverage(data_file=None, include=[source_path], config_file=False)
    with tracer.collect():
        results = [compare_game(f"game {index}", tape, states) for index, (tape, states) in enumerate(corpus)]
    assert results == [(len(tape.actions), None) for tape, _ in corpus]

    _, functions = parse_rule_functions()
    rule_lines = {
        line for function in functions for line in range(function.body[0].lineno, function.end_lineno + 1)
    }
    _, _, _, missed_lines, _ = tracer.analysis2(source_path)
    assert rule_lines.intersection(missed_lines) == collect_lines(UNREACHABLE_LINES)


def generate_mutants():
    """Yield (line, interpreter) for each statement with a side effect, which that interpreter omits."""
    tree, functions = parse_rule_functions()
    nodes = (node for function in functions for node in ast.walk(function))
    blocks = (getattr(node, name, None) for node in nodes for name in ("body", "orelse"))
    for block in blocks:
        if not isinstance(block, list):
            continue
        for index, statement in enumerate(block):
            if has_side_effect(statement):
                block[index] = ast.copy_location(ast.Pass(), statement)
                namespace = {"__file__": import_official_rules().__file__}
                exec(compile(tree, "mutant", "exec"), namespace)
                block[index] = statement
                yield statement.lineno, namespace["interpreter"]


def has_side_effect(statement):
    """Return whether `statement` can modify the game or skip the rest of a loop's body."""
    match statement:
        case (
            ast.Assign(targets=[ast.Subscript() | ast.Attribute()])
            | ast.AugAssign()
            | ast.Delete()
            | ast.Continue()
            | ast.Expr(value=ast.Call())
        ):
            return True
    return False


def is_mutant_detected(interpreter, games):
    """The detecting game moves to the front of `games`, since it tends to detect the next mutants too."""
    try:
        for index, (tape, states) in enumerate(games):
            _, mismatch = compare_game("mutant", tape, states, interpreter)
            if mismatch:
                games.insert(0, games.pop(index))
                return True
    except (AttributeError, KeyError):  # the mutant cannot start a game
        return True
    return False


def test_mutations_of_the_reference_are_detected(corpus):
    excluded_lines = collect_lines(UNREACHABLE_LINES | REDUNDANT_LINES)
    games = list(corpus)
    detected_by_line = {
        line: is_mutant_detected(interpreter, games)
        for line, interpreter in generate_mutants()
        if line not in excluded_lines
    }
    assert [line for line, is_detected in detected_by_line.items() if not is_detected] == []
    assert len(detected_by_line) > 100


def add_items_without_entry_hour(entry, change, hour):
    return jnp.asarray(BAG_COUNT.get(entry) + change)


@pytest.mark.parametrize(
    ("module", "name", "replacement", "configuration_name", "expected_field"),
    [
        (bags, "add_items", add_items_without_entry_hour, "rich", "order of keys"),
        (market, "PRICE_FLOOR", 0, "near the floor", "market.inventory"),
    ],
    ids=["bags lose their order", "sales at $1 add stock"],
)
def test_mutations_of_our_engine_are_detected(
    monkeypatch, module, name, replacement, configuration_name, expected_field
):
    tape = generate_tape(3, FUZZING_CONFIGURATIONS[configuration_name] | {"episodeSteps": 200})
    monkeypatch.setattr(module, name, replacement)
    jax.clear_caches()
    try:
        parity = check_parity([("mutant", tape)])
    finally:
        jax.clear_caches()
    assert parity.mismatches == 1
    assert str(parity.details[0]).startswith(f"mutant, step {parity.transitions + 1}, observation[")
    assert expected_field in parity.details[0].field
