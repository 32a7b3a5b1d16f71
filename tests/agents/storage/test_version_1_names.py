"""Restoring arrays that are stored under version 1 names."""

import numpy as np
import pytest

from verdax.agents.storage.state_arrays import flatten_state, unflatten_state

SCALAR = np.zeros((), int)


def restore_values(stored, like):
    arrays = {name: np.array(value) for name, value in stored.items()}
    return {name: array.item() for name, array in flatten_state(unflatten_state(arrays, like)).items()}


def test_renamed_fields_are_translated_at_any_depth():
    like = {"wrapper": {"task_state": {"target_index": SCALAR}, "metadata": (SCALAR, SCALAR)}}
    stored = {"wrapper.state.target": 1, "wrapper.note": 2, "wrapper.note#1": 3}
    expected = {"wrapper.task_state.target_index": 1, "wrapper.metadata": 2, "wrapper.metadata#1": 3}
    assert restore_values(stored, like) == expected


def test_one_stored_field_is_translated_according_to_its_parent():
    like = {"opponents": SCALAR, "generator": {"candidates": SCALAR}}
    restored = restore_values({"rivals": 1, "generator.rivals": 2}, like)
    assert restored == {"opponents": 1, "generator.candidates": 2}


def test_custom_fields_keep_names_that_verdax_has_renamed():
    like = {"optimizer": SCALAR, "optimizer_state": SCALAR, "trunk": {"units": SCALAR}}
    stored = {"optimizer": 1, "optimizer_state": 2, "trunk.units": 3}
    assert restore_values(stored, like) == stored


@pytest.mark.parametrize(
    ("stored", "cause"),
    [
        ({"title.held": 1, "title.unknown": 2}, "unexpected array title.unknown"),
        ({"title.held": 1, "incumbent.is_set": 2}, "both read as incumbent.is_set"),
        ({}, "lacks the array incumbent.is_set"),
    ],
)
def test_unknown_duplicate_and_missing_names_are_rejected(stored, cause):
    with pytest.raises(ValueError, match=cause):
        restore_values(stored, {"incumbent": {"is_set": SCALAR}})
