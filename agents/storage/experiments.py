"""The description of a training experiment, by which a run directory rejects a different one."""

import functools
import hashlib
import importlib.metadata
import json
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

import jax
import msgspec
import numpy as np
from jax.extend.core import Literal

from verdax.agents.storage.run_settings import UNCHECKED_SETTINGS
from verdax.agents.storage.state_arrays import to_numpy
from verdax.envs.common.errors import VerdaxError
from verdax.envs.common.files import VersionedDocument, read_json, wrap_file_errors, write_json
from verdax.envs.common.schedule import Schedule

EXPERIMENT_FILE = "experiment.json"
EXPERIMENT_VERSION = 1
PORTABLE_SCOPE = "portable"  # of the values that depend on neither the software nor the devices
_DEVICE_DEPENDENT_FIELDS = UNCHECKED_SETTINGS | {"accelerated"}
_BUDGET_SUFFIX = ".settings.steps"  # of the name of the value that increases when a run is extended
_LIBRARIES = "jax", "flax", "optax", "distrax", "numpy"
_MAX_FILE_BYTES = 2**26
_MAX_REPORTED_CHANGES = 4

# Values by scope and name. Every scope but PORTABLE_SCOPE is a checksum of software, devices and steps.
ExperimentDescription = dict[str, dict[str, str]]


class _ExperimentFile(VersionedDocument, forbid_unknown_fields=True):
    scopes: ExperimentDescription


def describe_experiment(learner: Any, initial_state: Any, update_jaxpr: Any) -> ExperimentDescription:
    """Describe the fields of `learner`, and the key and weights of `initial_state`.

    `update_jaxpr` is the traced update, which covers the code that the learner's fields do not show.
    """
    portable, local = {}, {}
    for name, value in _flatten_fields("learner", learner):
        if isinstance(value, str | None):
            portable[name] = repr(value)
        elif isinstance(value, int | float) or (_is_array(value) and value.shape == ()):
            number = to_numpy(value)
            portable[name] = str(number.astype(np.float32) if number.dtype.kind == "f" else number)
        elif _is_array(value):
            local[f"the checksum of {name}"] = checksum_arrays(value)
        elif is_dataclass(value):
            # A later release may rename Verdax's own classes.
            scope = local if value.__module__.startswith("verdax.") else portable
            scope[name] = type(value).__name__
    local["the checksum of the code of the policy, environment and update"] = _checksum_jaxpr(
        update_jaxpr, {}
    )

    # A caller that resumes may pass only shapes, or the state that `train` returned.
    if _is_array(initial_state.updates) and not to_numpy(initial_state.updates).any():
        if hasattr(initial_state, "key"):
            portable["the checksum of the random key"] = checksum_arrays(initial_state.key)
        leaves = jax.tree.leaves(initial_state.weights)
        norm = sum(np.abs(to_numpy(leaf).astype(float)).sum() for leaf in leaves)
        # Rounded, because the last bits of an orthogonal initializer depend on the number of threads.
        local["the L1 norm of the initial weights"] = f"{norm:.4g}"
    devices = jax.devices()[0].device_kind, jax.device_count(), getattr(learner.settings, "at_once", None)
    # The traced update holds the number of steps as a constant, so an extended run has another scope.
    local_scope = checksum_text(f"{_describe_software()} {devices} {learner.settings.steps}")
    return {PORTABLE_SCOPE: portable, local_scope: local}


def merge_experiment(directory: Path, experiment: ExperimentDescription) -> ExperimentDescription:
    """Return `experiment` merged with the one in `directory`. Raises if a value that both have differs."""
    if not (path := directory / EXPERIMENT_FILE).exists():
        return experiment
    with wrap_file_errors(path, "description of an experiment"):
        document = read_json(path, _MAX_FILE_BYTES)
        msgspec.convert(document, VersionedDocument).check_version(EXPERIMENT_VERSION)
        stored = msgspec.convert(document, _ExperimentFile).scopes
    for scope, values in experiment.items():
        changes = [
            f"{name} is {stored_value} there, not {values[name]}"
            for name, stored_value in stored.get(scope, {}).items()
            if name in values and not _is_compatible(name, stored_value, values[name])
        ]
        if changes:
            raise VerdaxError(
                f"{directory} holds another experiment ({'; '.join(changes[:_MAX_REPORTED_CHANGES])}); "
                f"choose another directory, or delete its {EXPERIMENT_FILE} to resume with this change"
            )
    return {scope: stored.get(scope, {}) | experiment.get(scope, {}) for scope in stored | experiment}


def write_experiment(directory: Path, experiment: ExperimentDescription) -> None:
    """Create or replace the description in `directory` with `experiment`."""
    document = _ExperimentFile(EXPERIMENT_VERSION, experiment)
    write_json(directory / EXPERIMENT_FILE, msgspec.to_builtins(document))


def checksum_arrays(tree: Any) -> str:
    """Return a checksum of the bytes of all leaves of `tree`."""
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves(tree):
        digest.update(to_numpy(leaf).tobytes())
    return digest.hexdigest()[:16]


def checksum_json(path: Path) -> str:
    """Return a checksum of the values in the JSON file `path`, which does not depend on its formatting."""
    with wrap_file_errors(path, "JSON file"):
        return checksum_text(json.dumps(read_json(path, _MAX_FILE_BYTES), sort_keys=True))


def checksum_text(text: str) -> str:
    """Return the first 16 hexadecimal digits of the SHA-256 of `text`."""
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _is_compatible(name: str, stored_value: str, value: str) -> bool:
    if name.endswith(_BUDGET_SUFFIX) and stored_value.isdecimal() and value.isdecimal():
        return int(value) >= int(stored_value)
    return value == stored_value


def _is_array(value: Any) -> bool:
    return isinstance(value, jax.Array | np.ndarray | np.generic)


def _flatten_fields(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yield each node and leaf with its dotted name: static fields too, but no device-dependent ones."""
    if isinstance(value, Schedule):
        return
    yield name, value
    children: Mapping[Any, Any] = {}
    if is_dataclass(value) and not isinstance(value, type):
        children = {field.name: getattr(value, field.name, None) for field in fields(value)}
    elif isinstance(value, Mapping):
        children = value
    elif isinstance(value, tuple | list):
        keys = getattr(value, "_fields", range(len(value)))
        children = dict(zip(keys, value, strict=True))
    for key, child in children.items():
        if key not in _DEVICE_DEPENDENT_FIELDS:
            yield from _flatten_fields(f"{name}.{key}", child)


def _checksum_jaxpr(closed_jaxpr: Any, cache: dict[int, str]) -> str:
    """Hash the data flow, which unlike the printed jaxpr omits addresses and the order of equations."""
    if id(closed_jaxpr) in cache:
        return cache[id(closed_jaxpr)]
    jaxpr = getattr(closed_jaxpr, "jaxpr", closed_jaxpr)
    checksums = {variable: str(variable.aval) for variable in (*jaxpr.constvars, *jaxpr.invars)}
    constants = getattr(closed_jaxpr, "consts", ())
    checksums.update(zip(jaxpr.constvars, map(checksum_arrays, constants), strict=False))

    def describe_parameter(value: Any) -> str:
        if hasattr(value, "eqns"):
            return _checksum_jaxpr(value, cache)
        if isinstance(value, tuple):
            return ",".join(map(describe_parameter, value))
        return str(value) if isinstance(value, int | float) else ""

    def describe_variable(variable: Any) -> str:
        return checksum_arrays(variable.val) if isinstance(variable, Literal) else checksums[variable]

    for equation in jaxpr.eqns:
        parameters = [describe_parameter(equation.params[key]) for key in sorted(equation.params)]
        inputs = list(map(describe_variable, equation.invars))
        operation = checksum_text(f"{equation.primitive.name} {parameters} {inputs}")
        for index, variable in enumerate(equation.outvars):
            checksums[variable] = f"{operation} {index} {variable.aval.dtype}"
    cache[id(closed_jaxpr)] = checksum_text(str(list(map(describe_variable, jaxpr.outvars))))
    return cache[id(closed_jaxpr)]


@functools.cache
def _describe_software() -> str:
    """Return the libraries' versions and a checksum of Verdax's source, which a checkout may have edited."""
    root = Path(__file__).parents[2]
    sources = sorted(path for package in ("agents", "envs") for path in (root / package).rglob("*.py"))
    source_checksum = checksum_text("".join(path.read_text("utf-8") for path in sources))
    return " ".join([source_checksum, *map(importlib.metadata.version, _LIBRARIES)])
