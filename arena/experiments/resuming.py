"""The settings of a resumed run. Those not given come from its directory, so new defaults break no run."""

import shlex
from collections.abc import Collection
from dataclasses import fields, is_dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from verdax.agents.kaggriculture.roster import is_submission_name
from verdax.agents.settings.farm import FINE_TUNING, FarmSettings
from verdax.agents.storage.migration import read_version_1_defaults
from verdax.agents.storage.run_settings import (
    SETTINGS_FILE,
    UNCHECKED_SETTINGS,
    StorableSettings,
    read_run_version,
    read_settings,
)
from verdax.envs.common.errors import VerdaxError

_OPPONENT_FIELDS = "opponent", "judge_opponent"  # the settings that can name a submission

SettingsT = TypeVar("SettingsT", bound=StorableSettings)


def inherit_settings(
    settings: SettingsT, run_directory: Path, given_options: Collection[str]
) -> SettingsT | None:
    """Return the settings stored in `run_directory`, with the fields in `given_options` from `settings`.

    Return None if the directory holds no run. `open_run` rejects the result if a given field differs.
    A submission is a program, so a stored field that names one must be in `given_options`.
    """
    if not (run_directory / SETTINGS_FILE).exists():
        return None
    stored_settings = read_settings(run_directory, type(settings))
    for field_name in _OPPONENT_FIELDS:
        names = getattr(stored_settings, field_name, ())
        if field_name not in given_options and (submissions := list(filter(is_submission_name, names))):
            arguments = shlex.join(names)
            raise VerdaxError(
                f"{run_directory} plays the submission {submissions[0]!r}, which is executed only if you "
                f"name it; give --{field_name.replace('_', '-')} "
                f"{arguments if arguments.isprintable() else 'AGENT...'}"
            )
    return _merge_fields(stored_settings, settings, given_options)


def restore_old_defaults(settings: SettingsT, run_directory: Path) -> SettingsT | None:
    """Return `settings` with version 1's defaults, or None if `run_directory` has no run of that version.

    A field changes only from the current default to that of version 1, and only if the run stores the latter.
    """
    if not (run_directory / SETTINGS_FILE).exists() or read_run_version(run_directory) != 1:
        return None
    settings_type = type(settings)
    stored_settings = read_settings(run_directory, settings_type)
    presets: dict[str, object] = {settings_type.__name__: settings_type()}
    if isinstance(settings, FarmSettings) and settings.init:
        presets["FINE_TUNING"] = FINE_TUNING
    for preset_name, defaults in presets.items():
        old_defaults = msgspec.convert(read_version_1_defaults(preset_name), settings_type)
        changed_by_caller = find_changed_fields(settings, defaults)
        changed_in_run = find_changed_fields(stored_settings, old_defaults)
        settings = _merge_fields(stored_settings, settings, changed_by_caller | changed_in_run)
    return settings


def find_changed_fields(settings: Any, defaults: Any) -> set[str]:
    """Return the names of the fields, at any depth, in which the dataclass `settings` is not `defaults`."""
    changed_fields = set()
    for field in fields(settings):
        value, default = getattr(settings, field.name), getattr(defaults, field.name)
        if is_dataclass(value):
            changed_fields |= find_changed_fields(value, default)
        elif value != default:
            changed_fields.add(field.name)
    return changed_fields


def _merge_fields(stored_settings: Any, settings: Any, given_fields: Collection[str]) -> Any:
    """Return `stored_settings` with `given_fields` and the unchecked ones, at any depth, from `settings`."""
    changes = {}
    for field in fields(stored_settings):
        value = getattr(settings, field.name)
        if is_dataclass(value):
            changes[field.name] = _merge_fields(getattr(stored_settings, field.name), value, given_fields)
        elif field.name in given_fields or field.name in UNCHECKED_SETTINGS:
            changes[field.name] = value
    return replace(stored_settings, **changes)
