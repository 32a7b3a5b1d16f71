"""The output directory of `train.py tune`: a copy of the submission's files, and the run's own."""

import filecmp
import logging
import os
import shutil
from pathlib import Path

from verdax.agents.runs import LOCK_FILE, check_run_directory
from verdax.agents.storage.checkpoints import CHECKPOINTS_DIRECTORY
from verdax.agents.storage.experiments import EXPERIMENT_FILE
from verdax.agents.storage.run_logs import METRICS_FILE, TENSORBOARD_DIRECTORY
from verdax.agents.storage.run_settings import SETTINGS_FILE, is_tuning_run
from verdax.arena.submissions import Submission
from verdax.arena.submissions.references import find_referenced_files
from verdax.arena.tuning.constants import TunableSource
from verdax.envs.common.errors import VerdaxError
from verdax.envs.common.files import PARTIAL_FILE_SUFFIX, report_full_disk

MAIN_FILE = "main.py"
RESULT_FILE = "result.json"
_NESTED_RUN_DIRECTORY = ".verdax"  # holds the run's files if the submission has a file with one's name
_RUN_FILES = {
    CHECKPOINTS_DIRECTORY,
    EXPERIMENT_FILE,
    LOCK_FILE,
    METRICS_FILE,
    RESULT_FILE,
    SETTINGS_FILE,
    TENSORBOARD_DIRECTORY,
}

_logger = logging.getLogger(__name__)


def find_run_directory(output_directory: Path, original: Submission) -> Path:
    """Return the directory of the run's own files, which is usually `output_directory` itself."""
    if original.path.resolve() in (output_directory.resolve(), (output_directory / MAIN_FILE).resolve()):
        raise VerdaxError(
            f"--out {output_directory} holds the original, which is never edited; choose a new directory"
        )
    nested_directory = output_directory / _NESTED_RUN_DIRECTORY
    if nested_directory.is_dir():
        return nested_directory
    if output_directory.exists() and not output_directory.is_dir():
        raise VerdaxError(f"--out {output_directory} is a file; choose a new or empty directory")
    if output_directory.exists() and any(output_directory.iterdir()):
        check_run_directory(output_directory)
        return output_directory
    has_name_conflict = any(path.parts[0].lower() in _RUN_FILES for path in list_original_files(original))
    return nested_directory if has_name_conflict else output_directory


def list_original_files(original: Submission) -> list[Path]:
    """Return the files that the tuned copy needs beside `main.py`, relative to `original.main.parent`."""
    paths = [path for path in list_sibling_files(original.main.parent) if path != Path(original.main.name)]
    if original.path.name == original.main.name:  # its directory may be a project, with files such as `.env`
        return [path for path in paths if not path.parts[0].startswith(".")]
    return paths


def list_sibling_files(directory: Path) -> list[Path]:
    """Return the relative paths of the files in `directory`, without `main.py` and tuning runs' own files.

    A link that leaves `directory` is omitted too: a snapshot has one for each entry that it does not copy.
    """
    excluded_names = {MAIN_FILE, _NESTED_RUN_DIRECTORY} | (_RUN_FILES if is_tuning_run(directory) else set())
    root, paths = directory.resolve(), []
    for parent_name, directory_names, file_names in os.walk(root):
        parent = Path(parent_name)
        for name in [*directory_names, *file_names]:
            path = parent / name
            is_excluded = (
                (parent == root and name in excluded_names)
                or name == "__pycache__"
                or path.match(f".*{PARTIAL_FILE_SUFFIX}")
                or not Path(os.path.realpath(path)).is_relative_to(root)
                or (path.is_dir() and (is_tuning_run(path) or (path / _NESTED_RUN_DIRECTORY).is_dir()))
            )
            if is_excluded and path.is_dir():
                directory_names.remove(name)
            elif not is_excluded and (path.is_symlink() or path.is_file()):
                paths.append(path.relative_to(root))
    return sorted(paths)


def copy_files(source_directory: Path, relative_paths: list[Path], target_directory: Path) -> None:
    """Copy `relative_paths` with their permissions, replacing those of an interrupted earlier call."""
    with report_full_disk(target_directory):
        for path in relative_paths:
            target = target_directory / path
            target.parent.mkdir(parents=True, exist_ok=True)
            target.unlink(missing_ok=True)
            shutil.copy2(source_directory / path, target, follow_symlinks=False)


def check_tuned_copy(output_directory: Path, original: Submission, source: TunableSource) -> None:
    """Raise if resuming would overwrite an edit of the tuned `main.py`, or would tune outdated modules."""
    tuned_path = output_directory / MAIN_FILE
    if tuned_path.exists() and not _has_same_code(tuned_path, source):
        raise VerdaxError(
            f"{tuned_path} was edited, and resuming would replace it; move it out of {output_directory} first"
        )
    referenced_files = find_referenced_files(original.main)
    for path in list_sibling_files(output_directory):
        original_path, copy_path = original.main.parent / path, output_directory / path
        if not copy_path.is_file():
            continue
        if original_path.is_file() and filecmp.cmp(original_path, copy_path, shallow=False):
            continue
        if path.suffix == ".py" and str(path) in referenced_files:
            raise VerdaxError(
                f"The module {path} of {original.path} has changed since it was copied to {copy_path}; "
                "restore it or choose another directory"
            )
        if original_path.is_file():
            _logger.warning("warning: %s differs from the original; the run uses its own copy", copy_path)


def _has_same_code(path: Path, source: TunableSource) -> bool:
    """Return whether the file `path` differs from `source` in nothing but the literals of its constants."""
    try:
        other = TunableSource(path.read_bytes(), source.constants, str(path))
    except (VerdaxError, SyntaxError, ValueError):
        return False
    return other.surrounding_code == source.surrounding_code
