"""Loading and saving the script's parameters as editable JSON."""

import functools
import re
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta

from verdax.agents.kaggriculture.script.parameters import (
    HEURISTIC_SPECS,
    MAX_STEPS,
    NEVER,
    PLAN_DAYS,
    BuildPlan,
    Heuristics,
    HeuristicSpec,
    ScriptParameters,
)
from verdax.agents.storage.version_1_names import RENAMED_FIELDS
from verdax.envs.common.files import VersionedDocument, read_json, wrap_file_errors, write_atomically
from verdax.envs.kaggriculture.catalog import QUADRANTS, SPECIES

SCRIPT_VERSION = 2
SHIPPED = Path(__file__).with_name("shipped.json")
TUNED_PARAMETERS_FILE = "script.json"  # in a run directory
MAX_BYTES = 1 << 20

_PlanValue = Annotated[float, Meta(ge=-NEVER, le=NEVER)]
_DailyValues = Annotated[list[_PlanValue], Meta(min_length=1, max_length=PLAN_DAYS)]
_StoredHeuristic = float | dict[str, float]

_RENAMED_HEURISTICS = RENAMED_FIELDS["script heuristics"]  # from the version 1 key to the current one
# For each version, the field of `Heuristics` that each stored key sets.
_VERSION_2_FIELDS = {name: name for name in HEURISTIC_SPECS}
_VERSION_1_FIELDS = _RENAMED_HEURISTICS | {
    name: name for name in HEURISTIC_SPECS if name not in _RENAMED_HEURISTICS.values()
}


class _StoredPlan(msgspec.Struct, forbid_unknown_fields=True):
    land: Annotated[list[_PlanValue], Meta(max_length=len(QUADRANTS) - 1)]
    hands: _DailyValues
    stock: dict[str, _DailyValues]


class _Version1File(VersionedDocument, forbid_unknown_fields=True):
    plan: _StoredPlan
    heuristics: dict[str, _StoredHeuristic] = msgspec.field(default_factory=dict, name="habits")


class _Version2File(VersionedDocument, forbid_unknown_fields=True):
    plan: _StoredPlan
    heuristics: dict[str, _StoredHeuristic] = msgspec.field(default_factory=dict)


@functools.cache
def load_shipped_parameters() -> ScriptParameters:
    """Load the parameters of the built-in `script` agent."""
    return load_parameters(SHIPPED)


def load_parameters(path: Path | str) -> ScriptParameters:
    """Load the version 1 or 2 file at `path`. Heuristics that it omits take their shipped values."""
    with wrap_file_errors(path, "file of script parameters"):
        document = read_json(Path(path), MAX_BYTES)
        header = msgspec.convert(document, VersionedDocument)
        file: _Version1File | _Version2File
        if header.version == 1:
            file, fields = msgspec.convert(document, _Version1File), _VERSION_1_FIELDS
        else:
            header.check_version(SCRIPT_VERSION)
            file, fields = msgspec.convert(document, _Version2File), _VERSION_2_FIELDS

        values = {}
        for key, value in file.heuristics.items():
            if key not in fields:
                raise ValueError(_describe_unknown_key(key, header.version))
            values[fields[key]] = _parse_heuristic(key, value, HEURISTIC_SPECS[fields[key]])
        if len(values) == len(HEURISTIC_SPECS):
            heuristics = Heuristics(**values)
        else:
            heuristics = load_shipped_parameters().heuristics._replace(**values)
        return ScriptParameters(_parse_plan(file.plan), heuristics)


def save_parameters(
    path: Path | str, plan: BuildPlan, heuristics: Heuristics, overwrite: bool = False
) -> None:
    """Write `plan`, rounded to 2 decimals, and `heuristics`, rounded to 4, to `path` as version 2."""
    stock = {kind.name: _round_values(plan.stock[:, kind], 2) for kind in SPECIES}
    stored_plan = _StoredPlan(_round_values(plan.land, 2), _round_values(plan.hands, 2), stock)
    file = _Version2File(SCRIPT_VERSION, stored_plan)
    for name, value in heuristics._asdict().items():
        entry_names, rounded = HEURISTIC_SPECS[name].entry_names, _round_values(value, 4)
        file.heuristics[name] = dict(zip(entry_names, rounded, strict=True)) if entry_names else rounded
    text = msgspec.json.format(msgspec.json.encode(file))
    # Each list is a row of the plan's table, so it goes on one line.
    text = re.sub(rb"\[[^\]]*\]", lambda row: msgspec.json.format(row[0], indent=0), text)
    with write_atomically(Path(path), overwrite) as output:
        output.write(text + b"\n")


def _round_values(values: Any, digits: int) -> Any:
    return np.asarray(values, float).round(digits).tolist()


def _describe_unknown_key(key: str, version: float) -> str:
    message = f"version {version:g} has no heuristic {key!r}"
    if key in _RENAMED_HEURISTICS:
        return f"{message}; it is now named {_RENAMED_HEURISTICS[key]!r}"
    if key in HEURISTIC_SPECS:
        return f"{message}; that name requires version {SCRIPT_VERSION}"
    return message


def _parse_plan(plan: _StoredPlan) -> BuildPlan:
    def pad_days(values: list[float]) -> Any:
        return np.pad(np.array(values, np.float32), (0, PLAN_DAYS - len(values)), mode="edge")

    if unknown := plan.stock.keys() - {kind.name for kind in SPECIES}:
        raise ValueError(f"plan.stock has the key {min(unknown)!r}, which is not a crop or an animal")
    land: Any = np.array(plan.land + [NEVER] * (len(QUADRANTS) - 1 - len(plan.land)), np.float32)
    stock: Any = np.stack([pad_days(plan.stock.get(kind.name, [0])) for kind in SPECIES], axis=1)
    return BuildPlan(land, pad_days(plan.hands), stock)


def _parse_heuristic(key: str, value: _StoredHeuristic, spec: HeuristicSpec) -> Any:
    """Validate `value` against `spec`, and convert it to float32. Errors name the file's own `key`."""
    names = spec.entry_names
    if names:
        expected = ", ".join(names)
        if isinstance(value, dict) and (unknown := value.keys() - set(names)):
            raise ValueError(f"{key} has the unknown key {min(unknown)!r}; expected {expected}")
        if not isinstance(value, dict) or len(value) != len(names):
            raise ValueError(f"{key} must be one number for each of {expected}, not {value}")
        numbers = np.array([value[name] for name in names])
    elif isinstance(value, dict):
        raise ValueError(f"{key} must be one number, not an object")
    else:
        numbers = np.array(value)
    limit = MAX_STEPS * spec.step
    if not np.abs(numbers).max() <= limit:  # also true for NaN
        raise ValueError(f"{key} must be between {-limit:g} and {limit:g}, not {value}")
    return numbers.astype(np.float32)
