"""Rejecting a multi-host job whose hosts have different files under the same paths."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

import jax

from verdax.agents.kaggriculture.roster import find_agent_path
from verdax.agents.settings.common import FieldTag, RunSettings, find_tagged_fields
from verdax.agents.storage.run_names import parse_run_name
from verdax.envs.common.devices import gather_from_hosts
from verdax.envs.common.errors import VerdaxError


def require_same_inputs(inputs: Iterable[str | os.PathLike[str]]) -> None:
    """Raise `VerdaxError` if the files of `inputs`, agents or recorded games, differ between hosts.

    Every host must call this.
    """
    if jax.process_count() == 1:
        return
    names = [os.fspath(name) for name in inputs]
    checksums = {name: _compute_checksum(name) for name in names}
    for host_index, host_checksums in enumerate(gather_from_hosts(checksums, dict[str, str])):
        for name, checksum in checksums.items():
            if host_checksums.get(name) != checksum:
                raise VerdaxError(
                    f"The files of {name} differ between hosts {jax.process_index()} and {host_index}; "
                    "give every host the same inputs"
                )


def list_run_inputs(settings: RunSettings) -> list[str]:
    """Return the agents and the paths of recorded games that `settings` names."""
    inputs: list[str] = []
    for name in find_tagged_fields(type(settings), FieldTag.INPUT):
        if value := getattr(settings, name):
            inputs.extend([value] if isinstance(value, str) else value)
    return inputs


def _compute_checksum(input_name: str) -> str:
    digest = hashlib.sha256()
    for file in _list_files(input_name):
        with file.open("rb") as stream:
            digest.update(os.fsencode(file.name) + hashlib.file_digest(stream, "sha256").digest())
    return digest.hexdigest()


def _list_files(input_name: str) -> list[Path]:
    """Return the files of a path or an agent's name. A Python file includes its siblings."""
    selection = parse_run_name(input_name)
    path = selection.directory if selection else find_agent_path(input_name)
    if path is None:
        return []
    if path.is_dir():
        files = (file for file in path.rglob("*") if file.is_file())
        return sorted(file for file in files if not _is_ignored(file.relative_to(path)))
    return sorted(path.parent.glob("*.py")) if path.suffix == ".py" else [path]


def _is_ignored(relative_path: Path) -> bool:
    return any(part.startswith((".", "__pycache__")) for part in relative_path.parts)
