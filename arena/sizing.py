"""Scaling a new run for an accelerator. The settings' own defaults suit a CPU."""

from collections.abc import Collection, Mapping
from dataclasses import fields, is_dataclass, replace
from typing import Any, TypeVar

from verdax.agents.settings.common import (
    CloningSettings,
    FieldTag,
    PPOSettings,
    RunSettings,
    find_tagged_fields,
)
from verdax.agents.settings.farm import FarmCloning, FarmSettings
from verdax.agents.settings.hummingbird import HummingbirdSettings
from verdax.envs.common.devices import get_memory_limit

MIN_UPDATE_COUNT = 300  # that a larger batch must leave of a given number of steps
_FACTORS = (1, 2, 4, 8, 16, 24, 32, 48, 64)  # the multiples of a CPU's environments to choose from
_BYTES_PER_FACTOR = 700 * 2**20  # for 256 games of self-play: their rollout, and their share of the gradient
_MAX_BIRD_FACTOR = 16
_MAX_FARM_CLONING_FACTOR = 16
_MAX_EVALUATION_FACTOR = 8
# A minibatch grows by at most these factors. Further samples make more minibatches.
_MAX_PPO_MINIBATCH_FACTOR = 8
_MAX_CLONING_MINIBATCH_FACTOR = 4

SettingsT = TypeVar("SettingsT", bound=RunSettings)


def widened(settings: SettingsT, given: Collection[str] = ()) -> SettingsT:
    """Return `settings` with as many environments as suit this device, and the other sizes to match.

    The fields named in `given` keep their values. On a CPU, or if `environments` is given, all do.
    """
    memory_limit = get_memory_limit()
    if memory_limit is None or "environments" in given:
        return settings
    max_factor = _get_max_factor(settings, memory_limit)
    if "steps" in given:
        learner_settings = _get_learner_settings(settings)
        steps_per_update = learner_settings.environments * learner_settings.rollout
        max_factor = min(max_factor, learner_settings.steps // (steps_per_update * MIN_UPDATE_COUNT))
    environment_factor = max(factor for factor in _FACTORS if factor <= max(max_factor, 1))
    return _scale_fields(settings, _get_field_factors(settings, environment_factor), given)


def _get_max_factor(settings: RunSettings, memory_limit: int) -> int:
    """Return the largest multiple of the environments of `settings` that suits `memory_limit` bytes."""
    if isinstance(settings, FarmSettings):
        return memory_limit // _BYTES_PER_FACTOR
    if isinstance(settings, FarmCloning):
        return min(memory_limit // (2 * _BYTES_PER_FACTOR), _MAX_FARM_CLONING_FACTOR)
    if isinstance(settings, HummingbirdSettings):
        return _MAX_BIRD_FACTOR // settings.seeds
    return _MAX_BIRD_FACTOR


def _get_learner_settings(settings: RunSettings) -> PPOSettings | CloningSettings:
    return next(
        value for value in vars(settings).values() if isinstance(value, PPOSettings | CloningSettings)
    )


def _get_field_factors(settings: RunSettings, environment_factor: int) -> dict[FieldTag, int]:
    """Return the factor of each kind of size, if the environments are multiplied by `environment_factor`."""
    factors = {FieldTag.ENVIRONMENT_COUNT: environment_factor, FieldTag.STEP_COUNT: environment_factor}
    if isinstance(settings, FarmSettings):
        factors[FieldTag.MINIBATCH_COUNT] = max(environment_factor // _MAX_PPO_MINIBATCH_FACTOR, 1)
        factors[FieldTag.GAME_COUNT] = min(environment_factor, _MAX_EVALUATION_FACTOR)
    elif isinstance(settings, FarmCloning):
        # Recorded games are finite, so more steps would only repeat them: keep the number of gradient steps.
        minibatch_size_factor = min(environment_factor, _MAX_CLONING_MINIBATCH_FACTOR)
        factors[FieldTag.STEP_COUNT] = minibatch_size_factor
        factors[FieldTag.GAME_COUNT] = minibatch_size_factor
        factors[FieldTag.MINIBATCH_COUNT] = environment_factor // minibatch_size_factor
    return factors


def _scale_fields(settings: Any, factors: Mapping[FieldTag, int], given: Collection[str]) -> Any:
    """Multiply each field of the dataclass `settings`, at any depth, by its tag's factor, unless `given`."""
    changes = {}
    for field in fields(settings):
        if is_dataclass(group := getattr(settings, field.name)):
            changes[field.name] = _scale_fields(group, factors, given)
    for tag, factor in factors.items():
        for name in find_tagged_fields(type(settings), tag):
            if name not in given:
                changes[name] = factor * getattr(settings, name)
    return replace(settings, **changes)
