"""The adapters' tasks, by the environment's name."""

from collections.abc import Mapping
from typing import Any

from verdax.envs import ENVIRONMENTS
from verdax.envs.adapters.farm import create_single_player_task, create_two_player_task
from verdax.envs.adapters.hummingbird import create_hummingbird_task
from verdax.envs.adapters.task import Task
from verdax.envs.common.errors import VerdaxError


def create_multi_agent_task(name: str, options: Mapping[str, Any]) -> Task:
    """Return the task in which the caller controls every player of the environment `name` with `options`."""
    if name not in ENVIRONMENTS:
        raise VerdaxError(f"There is no environment {name!r}; choose from {', '.join(ENVIRONMENTS)}")
    return (
        create_two_player_task(**options) if name == "kaggriculture" else create_hummingbird_task(**options)
    )


def create_single_agent_task(name: str, options: Mapping[str, Any]) -> Task:
    """Return the task in which the caller controls one player of the environment `name` with `options`."""
    if name == "kaggriculture":
        return create_single_player_task(**options)
    task = create_multi_agent_task(name, options)
    if task.env.players > 1:
        raise VerdaxError(f"`birds` is {task.env.players}, but this adapter has one agent; use PettingZoo's")
    return task
