"""The registry of farm agents: resolves the names that the commands accept."""

import os
from pathlib import Path

from verdax.agents.agent import Agent, Remembering
from verdax.agents.common.user_classes import ClassSources
from verdax.agents.kaggriculture.baselines import BASELINES
from verdax.agents.kaggriculture.knn.registry import is_tape_agent_name, load_tape_agent
from verdax.agents.kaggriculture.network import NEURAL
from verdax.agents.kaggriculture.planner.agent import Planner, create_planner
from verdax.agents.kaggriculture.script.farmer import script_agent
from verdax.agents.kaggriculture.script.files import SHIPPED, TUNED_PARAMETERS_FILE, load_parameters
from verdax.agents.storage.run_names import parse_run_name
from verdax.envs.common.errors import VerdaxError

FARM_AGENT_NAMES = (*BASELINES, "script", "planner", NEURAL)


def load_agent(name: str, policy: ClassSources = None) -> Agent | Remembering | Planner:
    """Load `name`: one of `FARM_AGENT_NAMES`, `script:FILE`, `knn:PATH:LABEL` or a run directory.

    A run of a user's own model needs its class in `policy`: the class itself, `module:Class`,
    `path/to/file.py:Class`, or a list that includes it. Nothing else is imported.
    """
    if policy:  # a wrong name is an error even if this agent does not need it
        from verdax.agents.kaggriculture.network.user_policies import import_policies

        policy = import_policies(policy)
    if name in BASELINES:
        return BASELINES[name]
    if name == "planner":
        return create_planner()
    if is_tape_agent_name(name) and not Path(name).is_dir():
        return load_tape_agent(name)
    if parameters_path := find_script_parameters(name):
        return script_agent(load_parameters(parameters_path))
    if name != NEURAL and not parse_run_name(name):
        raise VerdaxError(
            f"There is no agent {name!r}; give {', '.join(FARM_AGENT_NAMES)}, knn:PATH:LABEL "
            "or a path that exists"
        )

    # Imported here because distrax takes a second to import.
    from verdax.agents.kaggriculture.network.farmer import load_neural_agent

    return load_neural_agent(name, policy)


def is_submission_name(name: str) -> bool:
    """Return whether `name` is a Kaggle `main.py`, its directory or its archive. Only the arena runs it."""
    return name not in FARM_AGENT_NAMES and (Path(name).is_file() or (Path(name) / "main.py").is_file())


def find_script_parameters(name: str) -> Path | None:
    """Return the parameter file if `name` is `script`, `script:FILE` or a tuning run, and otherwise None."""
    prefix, _, file_name = name.partition(":")
    # A directory's name may contain a colon too.
    if prefix == "script" and not (file_name and Path(name).is_dir()):
        return _expand_user(file_name) if file_name else SHIPPED
    tuned_path = Path(name) / TUNED_PARAMETERS_FILE
    return tuned_path if tuned_path.is_file() else None


def find_agent_path(name: str) -> Path | None:
    """Return the existing file or directory that `name` refers to, or None if there is none.

    `name` is a path, `script:FILE` or `knn:PATH:LABEL`. A path or a label may contain colons, so the longest
    candidate that exists is returned.
    """
    parts = name.split(":")
    candidates = [name, *(":".join(parts[1:end]) for end in range(len(parts), 1, -1))]
    paths = (_expand_user(candidate) for candidate in candidates if candidate)
    return next(filter(os.path.exists, paths), None)  # `Path.exists` raises for an invalid name


def _expand_user(path: str) -> Path:
    """Expand a leading `~`. For an unknown user, keep `path` as it is, where `Path.expanduser` raises."""
    return Path(os.path.expanduser(path))  # noqa: PTH111
