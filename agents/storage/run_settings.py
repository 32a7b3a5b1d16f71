"""The `settings.json` of a run directory."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol, TypeVar

import msgspec

from verdax.agents.settings.common import LearnerSettings, RunSettings
from verdax.agents.storage.migration import migrate_settings
from verdax.envs.common.errors import VerdaxError
from verdax.envs.common.files import (
    VersionedDocument,
    convert_known_keys,
    read_json,
    wrap_file_errors,
    write_json,
)

RUN_VERSION = 2
SETTINGS_FILE = "settings.json"
UNCHECKED_SETTINGS = {"at_once"}  # may change when a run resumes, and the change is not stored
_ADJUSTABLE_SETTINGS = {"keep_every", "test_games", "time_bank"}  # may change, and the change is stored
_BUDGET_SETTINGS = {"steps", "generations"}  # may increase, which extends the run
_TUNING_LEARNER = "cma"
_MAX_FILE_BYTES = 2**26
_FORMAT_NAME = "file of run settings"
# Each built-in class has two of these, so one misspelt key does not make a run look custom.
_BUILT_IN_FIELDS = {"init", "judging", "island", "generations"}
_BUILT_IN_RUNS = {
    ("script", _TUNING_LEARNER),
    ("submission", _TUNING_LEARNER),
    ("flock", "ppo"),
    *(
        (environment, learner)
        for environment in ("kaggriculture", "hummingbird")
        for learner in ("bc", "ppo")
    ),
}


class StorableSettings(Protocol):
    """A dataclass of settings that names its `environment` and `learner`."""

    __dataclass_fields__: ClassVar[dict[str, Any]]
    environment: ClassVar[str]
    learner: ClassVar[str]


SettingsT = TypeVar("SettingsT", bound=StorableSettings)


class _Header(VersionedDocument):
    environment: str
    learner: str


class SettingChange(NamedTuple):
    """A setting whose given value differs from the stored one."""

    path: tuple[str, ...]  # the keys in `settings.json`, from the top level
    stored: Any
    given: Any

    @property
    def is_budget(self) -> bool:
        """Whether the setting has the name of a run's length."""
        return self.path[-1] in _BUDGET_SETTINGS


def write_settings(directory: Path, settings: StorableSettings) -> None:
    """Store `settings` in `directory`, with the format's version."""
    header = _Header(RUN_VERSION, settings.environment, settings.learner)
    write_json(directory / SETTINGS_FILE, msgspec.structs.asdict(header) | asdict(settings))


def update_settings(directory: Path, changes: Iterable[SettingChange]) -> None:
    """Store `changes` in `directory`. The other keys and the format's version stay as they are."""
    document = read_json(directory / SETTINGS_FILE, _MAX_FILE_BYTES)
    for change in changes:
        *parent_keys, name = change.path
        group = document
        for key in parent_keys:
            group = group.setdefault(key, {})
        group[name] = change.given
    write_json(directory / SETTINGS_FILE, document)


def is_tuning_run(directory: Path) -> bool:
    """Return whether `directory` holds a run of `train.py script` or `train.py tune`."""
    try:
        header, _ = _read_document(directory)
    except VerdaxError:
        return False
    return header.learner == _TUNING_LEARNER


def read_run_version(directory: Path) -> float:
    """Return the format version of the run in `directory`."""
    header, _ = _read_document(directory)
    return header.version


def read_settings(directory: Path, *classes: type[SettingsT]) -> SettingsT:
    """Read the settings in `directory` as the one of `classes` with their `environment` and `learner`."""
    header, document = _read_document(directory)
    if issubclass(classes[0], RunSettings) and _is_custom_run(header, document):
        raise VerdaxError(
            f"{directory} holds a run of a custom learner ({header.learner!r} on {header.environment!r}), "
            "whose policy is in your own code. Load its weights with `verdax.agents.runs.read_weights`; "
            "`export_agent` packs a farm agent as an archive that the commands take"
        )
    for settings_class in classes:
        if (header.environment, header.learner) == (settings_class.environment, settings_class.learner):
            header_keys = set(header.__struct_fields__) - {field.name for field in fields(settings_class)}
            with wrap_file_errors(directory / SETTINGS_FILE, _FORMAT_NAME):
                values = {key: value for key, value in document.items() if key not in header_keys}
                return convert_known_keys(values, settings_class)
    if header.environment == classes[0].environment:
        found, expected = header.learner, " or ".join(settings_class.learner for settings_class in classes)
    else:
        found, expected = header.environment, classes[0].environment
    raise VerdaxError(f"{directory} holds a run of {found}, not of {expected}")


def check_settings(
    directory: Path, settings: StorableSettings, can_extend: bool = True
) -> list[SettingChange]:
    """Return the changes with which the run in `directory` may resume, and raise for any other.

    With `can_extend`, a larger number of steps or generations is one of the former.
    """
    changes = _compare_settings(directory, settings)
    rejected_changes = [
        f"{change.path[-1]} is {change.stored!r} there, not {change.given!r}"
        for change in changes
        if not (_is_adjustable(change) or (can_extend and _is_run_budget(change, settings)))
    ]
    if rejected_changes:
        raise VerdaxError(
            f"{directory} holds a run with other settings ({'; '.join(rejected_changes)}); "
            "choose another directory"
        )
    check_budget(directory, settings)
    return changes


def check_budget(directory: Path, settings: StorableSettings) -> None:
    """Raise if `directory` holds a run with more steps or generations than `settings`."""
    if not (directory / SETTINGS_FILE).exists():
        return
    for change in _compare_settings(directory, settings):
        if _is_run_budget(change, settings) and change.given < change.stored:
            name = change.path[-1]
            raise VerdaxError(
                f"{directory} holds a run of {change.stored:,} {name}, which cannot be shortened to "
                f"{change.given:,}; give --{name} {change.stored} to resume it, or more to extend it"
            )


def _read_document(directory: Path) -> tuple[_Header, dict[str, Any]]:
    """Return the header as it is stored, and the whole document after migration."""
    if not (directory / SETTINGS_FILE).is_file():
        raise VerdaxError(f"{directory} is not a run directory: it has no {SETTINGS_FILE}")
    with wrap_file_errors(directory / SETTINGS_FILE, _FORMAT_NAME):
        document = read_json(directory / SETTINGS_FILE, _MAX_FILE_BYTES)
        versioned = msgspec.convert(document, VersionedDocument)
        if versioned.version != 1:
            versioned.check_version(RUN_VERSION)
        header = msgspec.convert(document, _Header)
        return header, migrate_settings(document) if header.version == 1 else document


def _is_custom_run(header: _Header, document: dict[str, Any]) -> bool:
    # A custom settings class may use a built-in learner's name, but then lacks its fields.
    has_built_in_fields = document.keys() & _BUILT_IN_FIELDS
    return (header.environment, header.learner) not in _BUILT_IN_RUNS or not has_built_in_fields


def _is_adjustable(change: SettingChange) -> bool:
    return len(change.path) == 1 and change.path[0] in _ADJUSTABLE_SETTINGS


def _is_run_budget(change: SettingChange, settings: StorableSettings) -> bool:
    """Return whether `change` is of the run's length. In another group, `steps` may be an episode's."""
    is_learner_setting = isinstance(getattr(settings, change.path[0]), LearnerSettings)
    has_integers = isinstance(change.stored, int) and isinstance(change.given, int)
    return change.is_budget and has_integers and (len(change.path) == 1 or is_learner_setting)


def _compare_settings(directory: Path, settings: StorableSettings) -> list[SettingChange]:
    # Compared as JSON, so that a tuple equals the list that it was stored as.
    stored, given = (
        json.loads(json.dumps(asdict(value)))
        for value in (read_settings(directory, type(settings)), settings)
    )
    return list(_find_changes(stored, given, ()))


def _find_changes(
    stored: dict[str, Any], given: dict[str, Any], parent_path: tuple[str, ...]
) -> Iterator[SettingChange]:
    for name in stored | given:
        stored_value, given_value, path = stored.get(name), given.get(name), (*parent_path, name)
        if isinstance(stored_value, dict) and isinstance(given_value, dict):
            yield from _find_changes(stored_value, given_value, path)
        elif stored_value != given_value and name not in UNCHECKED_SETTINGS:
            yield SettingChange(path, stored_value, given_value)
