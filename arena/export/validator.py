"""Validating an archive in a separate Python interpreter that emulates Kaggle's."""

import json
import os
import re
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from verdax.arena.export import validation_script as script
from verdax.arena.parity.reference import OFFICIAL_INSTALL_COMMAND
from verdax.arena.submissions.archive import unpack_archive
from verdax.envs.common.errors import VerdaxError
from verdax.envs.kaggriculture.configuration import Configuration
from verdax.envs.kaggriculture.official import OVERAGE_SECONDS

# For a hang between turns, which neither the runner nor the script's watchdog would end.
_EXTRA_TIMEOUT_SECONDS = 300
_PROBE_CODE = "import sys; from importlib.metadata import version; print(*map(version, sys.argv[1:]))"
_KAGGLE_DIRECTORY = "/kaggle_simulations/agent"
_ABSENT_PREFIX = "/not-on-kaggle"
_STACK_FRAME = re.compile(r'File "(.*)", line (\d+) in ')


class ValidationResult(msgspec.Struct):
    """An archive's game under the official runner. Only `error` is set if the game did not finish."""

    error: str | None
    jax: str | None = None  # the version, if the agent imported it
    first_turn_seconds: float | None = None
    later_turn_seconds: float | None = None  # the maximum
    money: list[int] | None = None  # by seat
    entry_point: str | None = None  # the name of the callable that the runner chose


def find_interpreter(python: str | os.PathLike[str], needs_jax: bool = True) -> Path:
    """Return the path of the interpreter `python`. Raise `VerdaxError` if it cannot validate an archive."""
    executable = shutil.which(python)
    if not executable:
        raise VerdaxError(
            f"{python}: there is no such program; give the path of a Python, such as bin/python"
        )
    interpreter = Path(executable).absolute()  # resolving its link would leave the virtual environment
    extra_packages = ["flask", "jax"] if needs_jax else ["flask"]
    probe = subprocess.run(
        [interpreter, "-P", "-c", _PROBE_CODE, "kaggle-environments", *extra_packages],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        timeout=_EXTRA_TIMEOUT_SECONDS,
        check=False,
    )
    if probe.returncode or not probe.stdout[:1].isdigit():
        raise VerdaxError(
            f"{python}: the check needs Python 3.11 or later with the official engine: "
            f"{OFFICIAL_INSTALL_COMMAND} {' '.join(extra_packages)}"
        )
    return interpreter


def validate_archive(
    python: Path,
    archive: Path,
    configuration: Configuration,
    seed: int,
    *,
    time_bank: float = OVERAGE_SECONDS,
    local_directory: Path | None = None,
    progress: Callable[[str], None] = lambda text: None,
) -> tuple[ValidationResult, ValidationResult | None]:
    """Play `archive` against itself in the interpreter `python`, as Kaggle validates a submission.

    Returns the game's result in one process and, unless that failed, over HTTP. Paths in the source that
    begin with `local_directory` are made invalid, as they are on Kaggle.
    """

    def play_game(over_http: bool) -> ValidationResult:
        runner_description = "over HTTP" if over_http else "under the official runner"
        progress(f"Playing the submission against itself {runner_description}")
        with tempfile.TemporaryDirectory(prefix="verdax-validation-") as temporary_directory:
            workspace = Path(temporary_directory).resolve()
            agent_directory = unpack_archive(archive, workspace / script.AGENT_DIRECTORY)
            _relocate_paths(agent_directory, local_directory)
            options = {
                "configuration": configuration.to_official() | {"seed": seed},
                "withheld_seconds": OVERAGE_SECONDS - time_bank,
                "over_http": over_http,
            }
            return _run_script(python, workspace, options, configuration.run_timeout + _EXTRA_TIMEOUT_SECONDS)

    result = play_game(over_http=False)
    return result, None if result.error else play_game(over_http=True)


def _relocate_paths(agent_directory: Path, local_directory: Path | None) -> None:
    """Edit the absolute paths in the copy's string literals, so that they exist only if they do on Kaggle."""
    replacements = {_KAGGLE_DIRECTORY: agent_directory.as_posix()}
    # The temporary directory and its parents exist on Kaggle too.
    if local_directory and not Path(tempfile.gettempdir()).is_relative_to(local_directory):
        replacements[str(local_directory)] = f"{_ABSENT_PREFIX}{local_directory}"
    encoded = {os.fsencode(path): os.fsencode(replacement) for path, replacement in replacements.items()}
    pattern = re.compile(rb"(?<=['\"])(%b)(?=['\"/])" % b"|".join(map(re.escape, encoded)))
    for source_file in filter(Path.is_file, agent_directory.rglob("*.py")):
        source, replacement_count = pattern.subn(lambda match: encoded[match[0]], source_file.read_bytes())
        if replacement_count:
            source_file.write_bytes(source)


def _run_script(
    python: Path, workspace: Path, options: dict[str, Any], timeout_seconds: float
) -> ValidationResult:
    """Run the validation script in `workspace`, without this process's compile cache, XLA flags or GPU."""
    variables = {name: value for name, value in os.environ.items() if not name.startswith(("JAX_", "XLA_"))}
    working_directory = workspace / "cwd"  # the official runner does not enter the agent's directory
    working_directory.mkdir()
    stderr_path = workspace / "stderr.txt"
    with (
        stderr_path.open("wb") as stderr,
        subprocess.Popen(
            [python, "-P", script.__file__, workspace, json.dumps(options)],
            cwd=working_directory,
            env=variables | {"JAX_PLATFORMS": "cpu", "no_proxy": script.HOST},
            stdin=subprocess.PIPE,  # the script ends when it closes, even if this process is killed
            stdout=subprocess.DEVNULL,
            stderr=stderr,
            start_new_session=True,
        ) as process,
    ):
        try:
            process.wait(timeout_seconds)
        except subprocess.TimeoutExpired:
            return ValidationResult(error=f"the game did not end within {timeout_seconds:,.0f} s")
        finally:
            process.kill()
            if hasattr(os, "killpg"):  # the servers, and any program that the agent started
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
    if (workspace / script.RESULT_FILE).exists():
        return msgspec.json.decode((workspace / script.RESULT_FILE).read_bytes(), type=ValidationResult)
    return ValidationResult(error=_describe_exit(workspace, process.returncode, stderr_path))


def _describe_exit(workspace: Path, exit_status: int, stderr_path: Path) -> str:
    """Explain why the script ended without a result: a timeout, a crash or a call of `os._exit`."""

    def read_text(path: Path) -> str:
        return path.read_text(errors="replace").strip() if path.exists() else ""

    stack, turn = read_text(workspace / script.STACK_FILE), read_text(workspace / script.TURN_FILE)
    if not turn:
        _, _, last_line = read_text(stderr_path).rpartition("\n")
        return f"the runner ended with status {exit_status}: {last_line}".removesuffix(": ")
    step, limit_seconds = json.loads(turn)
    if stack.startswith("Timeout"):
        cause = (
            f"it timed out or hung, with {limit_seconds:.1f} s for the turn, the rest of its bank included"
        )
    elif stack:
        cause = "it crashed with " + stack.partition("\n")[0].removeprefix("Fatal Python error: ")
    else:
        cause = f"its process ended with status {exit_status}"
    marker = os.path.join(workspace.name, script.AGENT_DIRECTORY, "")  # noqa: PTH118
    locations = (
        f" ({file.partition(marker)[2]}, line {line})"
        for file, line in _STACK_FRAME.findall(stack)
        if marker in file
    )
    return f"the agent failed at step {step}: {cause}{next(locations, '')}"
