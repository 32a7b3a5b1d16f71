"""Saving, loading and validation of level files."""

import codecs
import gzip
import json
import math
import re
from functools import partial

import jax
import numpy as np
import pytest

from verdax.envs.common.errors import VerdaxError
from verdax.envs.common.trees import index_tree
from verdax.envs.hummingbird import level_file
from verdax.envs.hummingbird.level_file import PlayTest, load_levels, save_levels


def make_document():
    """One level, whose terrain rises along x from 0 at the wall through 1.6 at the center."""
    level = {
        "seed": 5,
        "radius": 7,
        "density": 0.5,
        "start": {"x": 0, "z": -2, "height": 1.5, "pitch": 30, "yaw": -90},
        "flowers": [{"x": 1, "z": 2, "height": 0.5, "axis": [0, 4, 3]}],
        "obstacles": [{"x": 3, "z": 4, "radius": 0.5, "height": 2}],
        "heights": [[row / 10] * 33 for row in range(33)],
    }
    return {"version": 1, "levels": [level]}


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "levels.json"
    path.write_text(json.dumps(make_document(), indent=1))
    return path


def assert_levels_equal(actual, expected):
    jax.tree.map(partial(np.testing.assert_array_equal, strict=True), actual, expected)


def test_loading_converts_units_normalizes_axes_and_pads_slots(path):
    levels = load_levels(path)
    assert (levels.seed, levels.radius, levels.density, levels.flower_count) == (5, 7, 0.5, 1)
    assert levels.heights[0, 32, 0] == pytest.approx(3.2)
    assert levels.start.pitch == pytest.approx(math.pi / 6)
    assert levels.start.yaw == pytest.approx(1.5 * math.pi)
    assert jax.tree.leaves(levels.flowers.axis[0, 0]) == pytest.approx([0, 0.8, 0.6])
    assert (levels.flowers.x[0, 0], levels.flowers.z[0, 0]) == (1, 2)
    assert levels.obstacles.radius.tolist() == [[0.5] + [0] * 15]
    assert levels.obstacles.height[0, 0] == 2


def test_save_and_load_round_trip_exactly(path, tmp_path):
    rng = np.random.default_rng(0)
    levels = jax.tree.map(lambda leaf: leaf.repeat(20, axis=0), load_levels(path))
    levels = levels.replace(
        heights=rng.uniform(0, 3, (20, 33, 33)).astype(np.float32),
        start=levels.start.replace(
            pitch=np.float32([0, math.radians(80), 1e-7, *rng.uniform(-1, 1, 17)]),
            yaw=rng.uniform(0, math.tau, 20).astype(np.float32),
        ),
    )
    save_levels(tmp_path / "copy.json", levels, [PlayTest(64, 0.5, (0.4, 0.6), 13.5, 0.25)] * 20)
    assert_levels_equal(load_levels(tmp_path / "copy.json"), levels)


def test_saving_writes_short_decimals_and_overwrites_only_on_request(path):
    original_text = path.read_text()
    level = index_tree(load_levels(path), 0)
    with pytest.raises(VerdaxError, match="exists"):
        save_levels(path, level)
    with pytest.raises(VerdaxError, match="density"):
        save_levels(path, level.replace(density=np.float32(2)), overwrite=True)
    assert path.read_text() == original_text
    save_levels(path, level, overwrite=True)
    assert '"start": {"x": 0.0, "z": -2.0, "height": 1.5, "pitch": 30.0, "yaw": 270.0},\n' in path.read_text()


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: re.sub(r": (\d+),", r": \1.0,", text).encode(),
        lambda text: gzip.compress(text.encode()),
    ],
    ids=["bom", "utf16-crlf", "decimals", "gzip"],
)
def test_loading_is_independent_of_file_encoding(path, encode):
    levels = load_levels(path)
    path.write_bytes(encode(path.read_text()))
    assert_levels_equal(load_levels(path), levels)


@pytest.mark.parametrize(
    ("section", "changes", "cause"),
    [
        ("", {"radius": 12}, r"<= 11.*levels\[0\]\.radius"),
        ("", {"density": 0}, r"\.density"),
        ("", {"densty": 0.5}, "unknown field `densty`"),
        ("", {"seed": -1}, r"\.seed"),
        ("", {"heights": [[0] * 33] * 32}, r"33.*\.heights`"),
        ("", {"heights": [[0] * 34] * 33}, r"33.*\.heights\[0\]`"),
        ("", {"heights": [[0, math.nan] + [0] * 31] * 33}, r"\.heights\[0\]\[1\]"),
        ("", {"flowers": []}, r">= 1.*\.flowers"),
        ("", {"flowers": make_document()["levels"][0]["flowers"] * 33}, r"<= 32.*\.flowers"),
        ("", {"obstacles": make_document()["levels"][0]["obstacles"] * 17}, r"<= 16.*\.obstacles"),
        ("obstacles", {"radius": 0.2}, r"0\.25.*obstacles\[0\]\.radius"),
        ("obstacles", {"height": 0.4}, r"`height`.*below.*obstacles\[0\]"),
        ("obstacles", {"height": 5}, r"ceiling.*obstacles\[0\]"),
        ("flowers", {"x": 9, "z": 9}, r"wall.*flowers\[0\]"),
        ("flowers", {"height": -0.1}, r"flowers\[0\]\.height"),
        ("flowers", {"axis": [0, 0, 0]}, r"`axis` is zero.*flowers\[0\]"),
        ("flowers", {"axis": [0, math.inf, 0]}, r"flowers\[0\]\.axis\[1\]"),
        ("flowers", {"x": 3, "z": 4}, r"inside an obstacle.*flowers\[0\]"),
        ("start", {"x": 3.4, "z": 4}, r"inside an obstacle.*\.start"),
        ("start", {"height": 5.2}, r"ceiling.*\.start"),
        ("start", {"pitch": 81}, r"start\.pitch"),
        ("start", {"yaw": math.nan}, r"start\.yaw"),
    ],
)
def test_invalid_level_reports_file_and_field(path, section, changes, cause):
    document = make_document()
    [level] = document["levels"]
    record = level[section] if section else level
    if isinstance(record, list):
        record = record[0]
    record.update(changes)
    path.write_text(json.dumps(document))
    with pytest.raises(VerdaxError, match=rf"levels\.json: .*{cause}"):
        load_levels(path)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"version": 2, "worlds": []}', "version 2"),
        ('{"version": 1, "levels": []}', r"\$\.levels"),
        ('{"version": 1,\n"levels": [}', "line 2"),
        ('{"version": 1, "levels": [], "levels": []}', "`levels` is given twice"),
        ("[]", "not a valid level file"),
        (" " * (2**20 + 1), "over 1 MiB"),
    ],
    ids=lambda value: value[:20],
)
def test_invalid_file_reports_cause(path, monkeypatch, text, cause):
    monkeypatch.setattr(level_file, "MAX_FILE_BYTES", 2**20)
    path.write_text(text)
    with pytest.raises(VerdaxError, match=rf"levels\.json: .*{cause}"):
        load_levels(path)
