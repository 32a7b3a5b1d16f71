"""Finding and replacing the literals of constants, and mapping the unit cube to their values."""

import codecs
from collections import Counter

import numpy as np
import pytest

from verdax.arena.tuning.constants import TunableSource
from verdax.arena.tuning.space import SearchSpace, parse_bounds
from verdax.envs.common.errors import VerdaxError

TEMPLATE = """# Zoë's agent 🌾, with RATE = 9 in a comment\x0c\u2028
LABEL = "é"; RATE = {rate}  # fraction
FLOOR: int = {floor}
SCALE: float = {scale}
UNCHANGED, (LOW, TEXT) = 1_000, ({low}, "RATE = 0.5")
COPY = ALIAS = 0x10
SQUARES = [RATE for RATE in range(3)]
DERIVED = FLOOR ** 2
def agent(observation, FLOOR=1):
    RATE = 2
class Plan:
    SCALE = 3"""
VALUES = {"RATE": -0.125, "FLOOR": 12, "SCALE": 2.5, "LOW": -7, "UNCHANGED": 1000, "ALIAS": 16}


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        (b"", "utf-8"),
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
    ],
)
def test_only_the_literals_change(mark, encoding, newline):
    def create_file(**literals):
        return mark + TEMPLATE.format(**literals).replace("\n", newline).encode(encoding)

    source = TunableSource(create_file(rate="5e-1", floor="- 3", scale="1", low="+2"), VALUES, "main.py")
    assert repr(list(source.values.values())) == "[0.5, -3, 1.0, 2, 1000, 16]"
    assert source.render_file(VALUES) == create_file(rate="-0.125", floor="12", scale="2.5", low="-7")
    exec(source.render_source(VALUES), namespace := {})
    assert namespace["DERIVED"] == 144


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("B = 1\nC = 'c'\ndef f():\n    A = 1", "no module-level constant A; its number constants are: B$"),
        ("A: int", "no module-level constant A"),
        ("A = 1\nA = 2", r"more than once \(lines 1, 2\)"),
        ("A = 1\nif A:\n    A += 1", r"more than once \(lines 1, 3\)"),
        ("A = 1\ndef f():\n    global A\n    A = 2", r"more than once \(lines 1, 4\)"),
        ("A = 1\nfor A in []: pass", "more than once"),
        ("A = 1\nfrom math import pi as A", "more than once"),
        ("A = True", "line 1: A is not a number literal"),
        ("A = '1'", "not a number literal"),
        ("A = 2 * 3", "not a number literal"),
        ("A = 1j", "not a number literal"),
        ("*C, A = 1, 2, 3", "not a number literal"),
        ("A = B = 1", "A and B share one literal"),
    ],
)
def test_name_that_cannot_be_tuned_is_rejected(code, message):
    with pytest.raises(VerdaxError, match=message):
        TunableSource(code.encode(), ["A", "B"], "main.py")


def test_integers_stay_integers_and_are_equally_likely():
    space = SearchSpace({"B": (-0.3, 0.1), "A": (-2.0, 1.0)}, {"A": 0, "B": 0.0})
    points = [space.decode_point(np.array([value, value])) for value in np.linspace(0, 1, 400)]
    assert Counter(repr(point["A"]) for point in points) == {"-2": 100, "-1": 100, "0": 100, "1": 100}
    assert (points[0]["B"], points[1]["B"], points[-1]["B"]) == (-0.3, -0.299, 0.1)
    assert space.decode_point(space.encode_values({"A": -1, "B": 5.0})) == {"A": -1, "B": 0.1}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["A"], "NAME=LOW:HIGH"),
        (["A=1"], "NAME=LOW:HIGH"),
        (["A=1:x"], "NAME=LOW:HIGH"),
        (["A=0:1", "A=0:2"], "names A twice"),
        (["A=2:2"], "LOW below HIGH"),
        (["A=0:nan"], "LOW below HIGH"),
        (["A=0:inf"], "LOW below HIGH"),
        (["A=0:1.5"], r"A is an integer.*write A = 1\.0"),
    ],
)
def test_invalid_range_is_rejected(arguments, message):
    with pytest.raises(VerdaxError, match=message):
        SearchSpace(parse_bounds(arguments), {"A": 1})
