"""The script's parameter files, their migration from version 1, and its search space."""

import json
import re
from pathlib import Path

import jax
import numpy as np
import pytest

from verdax.agents.kaggriculture.roster import load_agent
from verdax.agents.kaggriculture.script.farmer import create_script_variant
from verdax.agents.kaggriculture.script.files import (
    SHIPPED,
    load_parameters,
    load_shipped_parameters,
    save_parameters,
)
from verdax.agents.kaggriculture.script.knobs import KNOBS, turned
from verdax.agents.kaggriculture.script.parameters import NEVER
from verdax.envs.common.errors import VerdaxError
from verdax.envs.kaggriculture import Kind

SAMPLES = Path(__file__).parents[2] / "samples"
# Release 0.1.0 wrote these two files. The first has the value (i + 1) / 1024 in entry i of its heuristics,
# and the second is the first after `turned` with `np.linspace(-1, 1, KNOBS)`.
VERSION_1_SAMPLE = SAMPLES / "script-v1.json"
VERSION_1_OFFSET_SAMPLE = SAMPLES / "script-v1-offset.json"


def flatten_values(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def test_saving_shipped_parameters_reproduces_their_file(tmp_path):
    save_parameters(tmp_path / "saved.json", *load_shipped_parameters())
    assert (tmp_path / "saved.json").read_text() == SHIPPED.read_text()


@pytest.mark.parametrize(
    "document",
    [
        {"version": 1, "habits": {"spite": 0}},
        {"version": 2, "heuristics": {"buying_opponent_loss_weight": 0}},
    ],
)
def test_omitted_values_take_defaults(tmp_path, document):
    plan = {"land": [4], "hands": [3, 5], "stock": {"COW": [1, 2]}}
    (tmp_path / "partial.json").write_text(json.dumps(document | {"plan": plan}))
    loaded = load_parameters(tmp_path / "partial.json")
    assert loaded.plan.land.tolist() == [4, NEVER, NEVER]
    assert loaded.plan.hands.tolist() == [3] + [5] * 29
    assert loaded.plan.stock.sum(axis=0).tolist() == [0] * Kind.COW + [59, 0]
    assert loaded.heuristics.buying_opponent_loss_weight == 0
    assert loaded.heuristics.turn_cost == load_shipped_parameters().heuristics.turn_cost


def test_version_1_values_migrate_to_same_fields(tmp_path):
    parameters = load_parameters(VERSION_1_SAMPLE)
    values = flatten_values(parameters.heuristics)
    np.testing.assert_allclose(values, np.arange(1, len(values) + 1) / 1024, atol=1e-4)

    save_parameters(tmp_path / "migrated.json", *parameters)
    assert json.loads((tmp_path / "migrated.json").read_text())["version"] == 2
    reloaded = load_parameters(tmp_path / "migrated.json")
    np.testing.assert_array_equal(flatten_values(reloaded), flatten_values(parameters))


def test_search_vector_matches_version_1():
    actual = turned(load_parameters(VERSION_1_SAMPLE), np.linspace(-1, 1, KNOBS))
    expected = load_parameters(VERSION_1_OFFSET_SAMPLE)
    # The tolerances are the rounding of a saved file.
    np.testing.assert_allclose(flatten_values(actual.plan), flatten_values(expected.plan), atol=0.006)
    np.testing.assert_allclose(
        flatten_values(actual.heuristics), flatten_values(expected.heuristics), atol=1e-4
    )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"version": 3}, "version 3"),
        ({"heuristics": {"turn_cots": 1}}, "no heuristic 'turn_cots'"),
        ({"heuristics": {"labour": 1}}, "no heuristic 'labour'; it is now named 'turn_cost'"),
        ({"heuristics": {"sale_priority": 1}}, "sale_priority must be one number for each of WHEAT"),
        (
            {"heuristics": {"sale_priority": {"WHEAT": 1}}},
            "sale_priority must be one number for each of WHEAT",
        ),
        ({"heuristics": {"turn_cost": {"WHEAT": 1}}}, "turn_cost must be one number"),
        ({"heuristics": {"turn_cost": 1e9}}, "turn_cost must be between"),
        ({"habits": {}}, "unknown field `habits`"),
        ({"version": 1, "habits": {"spit": 1}}, "no heuristic 'spit'"),
        ({"version": 1, "habits": {"turn_cost": 1}}, "that name requires version 2"),
        ({"version": 1, "habits": {"hope": 1}}, "hope must be one number for each of WHEAT"),
        ({"version": 1, "habits": {"spite": 1e9}}, "spite must be between"),
        ({"plan": {"land": [], "hands": [], "stock": {}}}, "$.plan.hands"),
        (
            {"plan": {"land": [], "hands": [1], "stock": {"MILK": [1]}}},
            "'MILK', which is not a crop or an animal",
        ),
    ],
)
def test_invalid_file_reports_field(tmp_path, overrides, message):
    document = {"version": 2, "plan": {"land": [], "hands": [1], "stock": {}}} | overrides
    (tmp_path / "invalid.json").write_text(json.dumps(document))
    with pytest.raises(VerdaxError, match=re.escape(message)):
        load_agent(f"script:{tmp_path / 'invalid.json'}")


def test_variant_offsets_parameters_by_seeded_noise():
    expected = turned(load_shipped_parameters(), np.random.default_rng(1).normal(0, 0.5, KNOBS))
    np.testing.assert_array_equal(flatten_values(create_script_variant(1).args), flatten_values(expected))
    parameters = load_parameters(VERSION_1_SAMPLE)
    unchanged = create_script_variant(1, std=0, parameters=parameters)
    np.testing.assert_array_equal(flatten_values(unchanged.args), flatten_values(parameters))


@pytest.mark.parametrize(
    ("seed", "std", "message"), [(-1, 0.5, "seed (-1)"), (1, -1, "std (-1)"), (1, np.nan, "std (nan)")]
)
def test_variant_rejects_invalid_arguments(seed, std, message):
    with pytest.raises(VerdaxError, match=re.escape(message)):
        create_script_variant(seed, std)
