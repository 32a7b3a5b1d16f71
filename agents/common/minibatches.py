"""Splitting a rollout into minibatches of sequences."""

from dataclasses import replace
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Int, Key

from verdax.agents.policy import Policy
from verdax.agents.settings.common import CloningSettings, PPOSettings
from verdax.envs.common.devices import gather_from_hosts
from verdax.envs.common.errors import VerdaxError
from verdax.envs.common.validation import validate_settings

Settings = TypeVar("Settings", PPOSettings, CloningSettings)


def resolve_learner_settings(settings: Settings, policy: Policy) -> Settings:
    """Validate `settings`, and return them with `at_once` set, by default to the limit of `policy`.

    All hosts must split a minibatch in the same way, so `at_once` is the minimum over the hosts.
    """
    settings = validate_settings(settings)
    if settings.rollout % settings.sequence:
        raise VerdaxError(
            f"sequence must divide rollout, but sequence is {settings.sequence} "
            f"and rollout is {settings.rollout}"
        )
    sequence_count = settings.environments * settings.rollout // settings.sequence
    if sequence_count % settings.minibatches:
        raise VerdaxError(
            f"minibatches ({settings.minibatches}) must divide the number of sequences in a rollout "
            f"({sequence_count})"
        )
    local_limit = settings.at_once or policy.get_max_microbatch_size()
    return replace(settings, at_once=min(gather_from_hosts(local_limit, int)))


def shuffle_sequences(
    key: Key[Array, ""], sample_count: int, batch_size: int, sequence_length: int
) -> Int[Array, "sequence step"]:
    """Return indices into a flattened `[time, batch_size]` rollout of `sample_count` samples.

    Each row is `sequence_length` consecutive steps of one batch element. `key` shuffles the rows.
    """
    sequence_order = jax.random.permutation(key, sample_count // sequence_length)
    time_block, batch_index = jnp.divmod(sequence_order[:, None], batch_size)
    time_index = time_block * sequence_length + jnp.arange(sequence_length)
    return time_index * batch_size + batch_index
