"""The packages' lazy exports, and their reference page."""

import inspect
import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

REFERENCE = (Path(__file__).parents[1] / "docs/api.md").read_text()
SECTIONS = dict(re.findall(r"^## `([\w.]+)`\n(.*?)(?=^## |\Z)", REFERENCE, re.DOTALL | re.MULTILINE))


@pytest.mark.parametrize("package_name", SECTIONS)
def test_reference_lists_every_export(package_name):
    package = import_module(package_name)
    listed = set(re.findall(r"`(\w+)[`(]", SECTIONS[package_name]))
    assert set(package.__all__) <= listed & set(dir(package))
    assert not [name for name in package.__all__ if inspect.ismodule(getattr(package, name))]


@pytest.mark.parametrize("package_name", SECTIONS)
def test_reference_signatures_match_the_code(package_name):
    first_cells = " ".join(re.findall(r"^\| (.*?) \|", SECTIONS[package_name], re.MULTILINE))
    calls = re.findall(r"`(\w+)\((.*?)\)`", first_cells)
    assert calls
    for name, arguments in calls:
        documented = re.findall(r"\w+", arguments)
        parameters = list(inspect.signature(getattr(import_module(package_name), name)).parameters)
        assert documented == parameters[: len(documented)], name


def test_importing_packages_does_not_import_jax():
    source = f"import sys, {', '.join(SECTIONS)}; print('jax' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", source], text=True).strip() == "False"


def test_unknown_export_raises_import_error():
    with pytest.raises(ImportError, match="Policyy"):
        from verdax.agents import Policyy  # noqa: F401
