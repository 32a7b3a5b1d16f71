"""Importing a user's class by name, and matching it with the name that a run stores."""

import sys
from pathlib import Path

import pytest

from verdax.agents.common.user_classes import create_missing_class_error, find_class, import_class
from verdax.envs.common.errors import VerdaxError

SOURCE = "class Model(dict):\n    size = {}\n"


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    yield
    for name in "sample_model", "sample_layers":
        sys.modules.pop(name, None)


def write_source(path, source, **options):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(source, **{"encoding": "utf-8"} | options)


def import_model(source):
    return import_class(source, dict, "--policy")


def test_module_is_found_in_working_directory_and_prints_to_stderr(capsys):
    write_source("sample_model.py", "print('imported')\n" + SOURCE.format(3))
    assert import_model("sample_model:Model").value.size == 3
    assert capsys.readouterr() == ("", "imported\n")


def test_file_with_bom_and_crlf_imports_its_sibling():
    write_source("my módels/sample_layers.py", "SIZE = 5")
    source = "from sample_layers import SIZE\n" + SOURCE.format("SIZE")
    write_source("my módels/model.py", source, encoding="utf-8-sig", newline="\r\n")
    assert import_model("my módels/model.py:Model").value.size == 5


@pytest.mark.parametrize(
    ("source", "name", "message"),
    [
        ("", "sample_model", "expected module:Class"),
        ("", "absent_module:Model", "no module 'absent_module'"),
        ("", "absent.py:Model", "there is no file"),
        ("", "models/sample_model:Model", "neither a module name nor a path"),
        (SOURCE, "sample_model:Other", "has no Other; its classes: Model"),
        ("class Model: pass", "sample_model:Model", "not a subclass of Verdax's dict"),
        ("\nimport absent_module", "sample_model:Model", "ModuleNotFoundError in .*sample_model.py, line 2"),
        ("import json\n\njson.loads('')", "sample_model.py:Model", "Error in .*sample_model.py, line 3"),
        ("\nclass Model(:", "sample_model.py:Model", "SyntaxError in .*sample_model.py, line 2"),
        ("raise SystemExit('a\\nb')", "sample_model:Model", "SystemExit in .*sample_model.py, line 1: a$"),
    ],
)
def test_invalid_name_or_source_is_reported_in_one_line(source, name, message):
    write_source("sample_model.py", source)
    with pytest.raises(VerdaxError, match=message) as error:
        import_model(name)
    assert "\n" not in str(error.value)


def test_files_with_equal_names_are_different_classes():
    for size in 1, 2:
        write_source(f"v{size}/model.py", SOURCE.format(size))
    first, second = import_model("v1/model.py:Model"), import_model("./v2/model.py:Model")
    assert find_class("v2/model.py:Model", [first, second]).value.size == 2
    assert find_class("v2/model.py:Model", [first]) is None
    with pytest.raises(VerdaxError, match="ambiguous"):
        find_class("model:Model", [first, second])


@pytest.mark.parametrize("name", ["sample_model:Model", "sample_model.py:Model"])
def test_stored_name_matches_other_forms_of_same_class(name):
    write_source("sample_model.py", SOURCE.format(1))
    model = import_model(name)
    for location in "sample_model", "./sample_model.py", "/moved/sample_model.py", "__main__":
        assert find_class(f"{location}:Model", [model]) == model
    assert find_class("other_model:Model", [model]) is None
    assert find_class("sample_model:Other", [model]) is None


def test_missing_class_error_escapes_stored_name():
    assert str(create_missing_class_error("run", "__main__:Net", "--policy")).endswith("--policy MODULE:Net")
    assert str(create_missing_class_error("run", "a\n\x1b:Net", "--policy")).isprintable()
