"""Loads flock agents by the names that the commands accept. A single bird is one too."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial
from jaxtyping import Float, Key

from verdax.agents.agent import Agent
from verdax.agents.flock.network import FlockPolicy
from verdax.agents.hummingbird.network import CRITIC_FEATURE_SIZE
from verdax.agents.hummingbird.roster import (
    BASELINE_AGENTS,
    PILOT_NAME,
    SHIPPED_NAME,
    VERSION_1_NAME,
    load_birds,
)
from verdax.agents.policy import Weights, decide, init_weights
from verdax.agents.settings.flock import FlockSettings
from verdax.agents.settings.hummingbird import HummingbirdCloning, HummingbirdSettings
from verdax.agents.storage.run_names import parse_run_name
from verdax.agents.storage.run_settings import read_settings
from verdax.envs.common.binding import to_partial
from verdax.envs.common.errors import VerdaxError
from verdax.envs.hummingbird.flock import CANDIDATE_COUNT, FlockAction
from verdax.envs.hummingbird.flock_observation import FLOCK_BLOCK_SIZE, split_flock_observation
from verdax.envs.hummingbird.observation import get_observation_size
from verdax.envs.hummingbird.settings import Senses


class FlockAgent(NamedTuple):
    """An agent for one seat of a flock, and the senses that it expects."""

    agent: Agent
    senses: Senses = Senses()
    birds: int = 2  # the size of the flock that it was trained in


def load_flock_agent(name: str) -> FlockAgent:
    """Load `name`: a flock's run directory, or a single bird, which always targets the nearest flower."""
    if settings := read_flock_settings(name):
        weights = read_flock_weights(name, settings.senses)
        return FlockAgent(Partial(_compute_mode_action, weights), settings.senses, settings.birds)
    birds = load_birds(name)
    if birds.senses is None:
        raise VerdaxError(f"{name} reads a single bird's state, so it cannot fly in a flock")
    return FlockAgent(Partial(_compute_single_bird_action, to_partial(birds.agents[0])), birds.senses)


def read_flock_settings(name: str) -> FlockSettings | None:
    """Return the settings of the run directory `name` if it holds a flock, and None for a single bird."""
    if name in (*BASELINE_AGENTS, PILOT_NAME, SHIPPED_NAME, VERSION_1_NAME) or not (
        selection := parse_run_name(name)
    ):
        return None
    settings = read_settings(selection.directory, FlockSettings, HummingbirdSettings, HummingbirdCloning)
    return settings if isinstance(settings, FlockSettings) else None


def read_flock_weights(name: str, senses: Senses) -> Weights:
    """Read the weights in the run directory `name`, which was trained with `senses`."""
    from verdax.agents.runs import read_weights  # Orbax takes seconds to import

    inputs = jnp.zeros(get_observation_size(senses.layout) + FLOCK_BLOCK_SIZE), jnp.zeros(CRITIC_FEATURE_SIZE)
    return read_weights(name, jax.eval_shape(partial(init_weights, FlockPolicy(), inputs), jax.random.key(0)))


def _compute_mode_action(
    weights: Weights, observation: Float[Array, " value"], key: Key[Array, ""]
) -> FlockAction:
    return decide(FlockPolicy(), weights, (observation, jnp.zeros(CRITIC_FEATURE_SIZE))).action.clip(-1, 1)


def _compute_single_bird_action(
    bird: Agent, observation: Float[Array, " value"], key: Key[Array, ""]
) -> FlockAction:
    return jnp.pad(bird(split_flock_observation(observation).bird, key), (0, CANDIDATE_COUNT))
