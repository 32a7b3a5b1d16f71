"""Checkpoints and other outputs with damaged files, unusual paths and full disks."""

import errno
import logging
import os
import resource
import shutil
import stat
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from verdax.agents.kaggriculture.roster import find_script_parameters
from verdax.agents.runs import open_run, read_weights
from verdax.agents.settings.farm import FarmSettings
from verdax.agents.storage import checkpoints
from verdax.agents.storage.checkpoints import read_checkpoint, write_checkpoint
from verdax.agents.storage.weight_files import write_weights
from verdax.envs.common.errors import VerdaxError
from verdax.envs.common.files import write_atomically, write_json
from verdax.envs.common.rendering import Picture

SETTINGS = FarmSettings()


def create_weights(step):
    return np.random.default_rng(step).random(8192, np.float32)


def save_steps(directory, *steps):
    with open_run(directory, SETTINGS) as run:
        for step in steps:
            run.log(step, {"loss": 1.0})
            run.save(step, {"weights": create_weights(step)})


def assert_loads_step(directory, step):
    np.testing.assert_array_equal(read_weights(directory, create_weights(0)), create_weights(step))


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@contextmanager
def limit_file_size(byte_count):
    """Make writes past `byte_count` fail as on a full disk, also in native code."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def flip_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 0x40
    path.write_bytes(content)


def truncate_file(path):
    os.truncate(path, path.stat().st_size // 2)


@pytest.mark.parametrize("damage", [flip_bit, truncate_file, Path.unlink])
def test_damage_to_any_file_is_logged_and_previous_checkpoint_loads(tmp_path, caplog, damage):
    save_steps(tmp_path, 1, 2)
    files = {path: content for path, content in read_files(tmp_path / "checkpoints/2").items() if content}
    assert len(files) >= 6
    for path, content in files.items():
        damage(path)
        before = read_files(tmp_path)
        assert_loads_step(tmp_path, 1)
        assert "checkpoints/2 is damaged" in caplog.text
        caplog.clear()
        assert read_files(tmp_path) == before
        path.write_bytes(content)
    assert_loads_step(tmp_path, 2)


@pytest.mark.parametrize("subdirectory", ["", "state"])
def test_files_of_another_step_count_as_damage(tmp_path, subdirectory):
    save_steps(tmp_path, 1, 2)
    shutil.rmtree(tmp_path / "checkpoints/2" / subdirectory)
    shutil.copytree(tmp_path / "checkpoints/1" / subdirectory, tmp_path / "checkpoints/2" / subdirectory)
    with open_run(tmp_path, SETTINGS) as run:
        assert run.saved_step == 1


def test_run_without_intact_checkpoint_is_rejected_and_unchanged(tmp_path):
    save_steps(tmp_path, 1, 2)
    for path in tmp_path.glob("checkpoints/*/state/_METADATA"):
        flip_bit(path)
    before = read_files(tmp_path)
    with pytest.raises(VerdaxError, match=r"no intact checkpoint.*2 is damaged.*1 is damaged"):
        save_steps(tmp_path, 3)
    assert read_files(tmp_path) == before


def test_reader_retries_when_trainer_deletes_checkpoint(tmp_path, monkeypatch, caplog):
    save_steps(tmp_path, 1)
    verify = checkpoints._verify_checksums
    with open_run(tmp_path, SETTINGS) as run:

        def verify_after_training(path):
            for step in (2, 3) if path.name == "1" else ():
                run.save(step, {"weights": create_weights(step)})
            verify(path)

        monkeypatch.setattr(checkpoints, "_verify_checksums", verify_after_training)
        assert_loads_step(tmp_path, 3)
    assert not caplog.records


@pytest.mark.parametrize(
    "name",
    [
        "Kaggle [2026]",
        "a*b/**/c?",
        "{a,b} %s 100% #1 $x \\ ' \" | \n",
        "s3:/gs:",
        "ферма 農場 🌾",
        "~/-a/b.__lock",
        "a.orbax-checkpoint-tmp/b.part",
    ],
)
def test_run_directory_may_have_special_characters(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "[tmp]").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "[tmp]"))
    directory = Path(name)
    save_steps(directory, 1, 2)
    save_steps(directory, 3)
    assert_loads_step(directory, 3)
    assert sorted(path.name for path in (directory / "checkpoints").iterdir()) == ["2", "3"]
    events = read_files(directory / "tensorboard").values()
    assert sum(content.count(b"loss") for content in events) == 3


def test_run_directory_may_have_script_prefix(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("script:v2").mkdir()
    Path("script:v2/script.json").touch()
    assert find_script_parameters("script:v2") == Path("script:v2/script.json")
    assert find_script_parameters("script:~no such user.json") == Path("~no such user.json")


@pytest.mark.parametrize("byte_count", [10, 200, 8192], ids=["logs", "metadata", "arrays"])
@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_full_disk_raises_one_error_and_run_resumes(tmp_path, caplog, byte_count):
    save_steps(tmp_path, 1)
    with pytest.raises(VerdaxError, match=r"Free some space.*from step 1"), limit_file_size(byte_count):
        save_steps(tmp_path, 2)
    assert not caplog.records
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["1"]
    save_steps(tmp_path, 2)
    assert_loads_step(tmp_path, 2)
    assert (tmp_path / "metrics.jsonl").read_text() == '{"step":1,"loss":1.0}\n{"step":2,"loss":1.0}\n'


def test_run_starts_after_full_disk_on_first_write(tmp_path):
    with pytest.raises(VerdaxError, match="Free some space"), limit_file_size(10):
        save_steps(tmp_path, 1)
    save_steps(tmp_path, 1)
    assert_loads_step(tmp_path, 1)


@pytest.mark.parametrize(
    "write",
    [
        Picture((1, 1), lambda figure: figure.add_subplot()).save,
        lambda path: write_weights(path, {"bias": create_weights(0)}, overwrite=True),
        lambda path: write_json(path, list(range(100))),
    ],
    ids=["picture", "weights", "json"],
)
def test_full_disk_preserves_previous_output(tmp_path, write):
    write(path := tmp_path / "output.png")
    before = read_files(tmp_path)
    with pytest.raises(VerdaxError, match=os.strerror(errno.EFBIG)), limit_file_size(100):
        write(path)
    assert read_files(tmp_path) == before


def test_replaced_file_keeps_link_and_permissions(tmp_path):
    target, link = tmp_path / "target", tmp_path / "link"
    target.touch(0o600)
    link.symlink_to(target)
    write_json(link, 1)
    assert link.is_symlink()
    assert target.read_text() == "1\n"
    assert stat.S_IMODE(target.stat().st_mode) == 0o600


def test_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        with write_atomically(pipe, overwrite=True) as file:
            file.write(b"report")
        assert reader.read() == b"report"


def test_saving_and_reading_install_no_root_log_handler(tmp_path, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    write_checkpoint(tmp_path, 1, {"weights": np.ones(2)})
    assert read_checkpoint(tmp_path).step == 1 and not logging.root.handlers
