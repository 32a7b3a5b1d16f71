"""The samples that release 0.1.0 wrote. They must load in every later release, so they never change."""

import json
import runpy
import tarfile
from pathlib import Path

import numpy as np
import pytest

RELEASE_SAMPLES = Path(__file__).parents[1] / "samples" / "release_0_1_0"
SUMMARIES = runpy.run_path(str(RELEASE_SAMPLES / "summaries.py"))


class ReleaseSamples:
    """The unpacked samples, and comparisons with the summaries that were recorded from them."""

    summarize_array = staticmethod(SUMMARIES["summarize_array"])
    summarize_change = staticmethod(SUMMARIES["summarize_change"])

    def __init__(self, directory):
        self.directory = directory

    def read_expected(self, name):
        return json.loads((self.directory / "expected" / f"{name}.json").read_text())

    def assert_arrays_match(self, arrays, expected_summaries, tolerance=1e-5):
        """Compare each of `arrays` with its summary, within `tolerance` times the array's norm."""
        for index, (array, expected) in enumerate(zip(arrays, expected_summaries, strict=True)):
            expected_norm, *_ = expected
            actual = self.summarize_array(array)
            np.testing.assert_allclose(
                actual, expected, atol=tolerance * expected_norm, err_msg=f"array {index}"
            )


@pytest.fixture
def samples(tmp_path, monkeypatch):
    """A new copy of the samples, which is also the working directory: stored settings hold relative paths."""
    with tarfile.open(RELEASE_SAMPLES / "samples.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return ReleaseSamples(tmp_path)
