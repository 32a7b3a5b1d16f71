"""Builds a flock's PPO learner and its initial state from run settings."""

from functools import partial

import jax

from verdax.agents.flock.network import BIRD_NAME, FlockPolicy
from verdax.agents.flock.roster import read_flock_settings, read_flock_weights
from verdax.agents.hummingbird.network import (
    BirdInputs,
    compute_critic_features,
    extend_features,
    has_extended_features,
)
from verdax.agents.hummingbird.roster import load_trained_weights
from verdax.agents.policy import Weights
from verdax.agents.ppo import PPO, TrainState
from verdax.agents.settings.flock import FlockSettings
from verdax.envs.common.errors import VerdaxError
from verdax.envs.contract import vmap_leading_axes
from verdax.envs.hummingbird.factory import create_environment
from verdax.envs.hummingbird.flock import FlockState, map_birds
from verdax.envs.hummingbird.flock_env import Flock
from verdax.envs.hummingbird.observation import get_observation_size


class _PrivilegedFlock(Flock):
    """Adds the critic's privileged features to the observation."""

    def observe(self, state: FlockState) -> BirdInputs:  # type: ignore[override]
        compute_features = partial(map_birds, compute_critic_features)
        return super().observe(state), vmap_leading_axes(compute_features, state.decisions.ndim)(state)


def prepare_flock_ppo(settings: FlockSettings, resuming: bool = False) -> tuple[PPO, TrainState]:
    """Create the PPO learner for `settings`, and its initial state.

    With `resuming`, `settings.init` is not read, because the checkpoint holds all weights.
    """
    if settings.ppo.anchor_weight:
        raise VerdaxError(f"--anchor-weight is {settings.ppo.anchor_weight:g}, but a flock has no anchor")
    if settings.freeze_flight and not settings.init:
        raise VerdaxError("Without --init the flight is untrained, so pass --no-freeze-flight")
    initial_parameters = _load_initial_parameters(settings) if settings.init and not resuming else {}
    env = create_environment(
        birds=settings.birds,
        mode=settings.mode,
        radius=settings.radius,
        density=settings.density,
        senses=settings.senses,
        near_flower_starts=settings.near_flower_starts,
    )
    learner = PPO.create(_PrivilegedFlock(**vars(env)), FlockPolicy(settings.freeze_flight), settings.ppo)
    state = learner.start(jax.random.key(settings.seed))
    return learner, state.replace(weights={"params": state.weights["params"] | initial_parameters})


def _load_initial_parameters(settings: FlockSettings) -> Weights:
    """The parameters that `settings.init` provides, by submodule."""
    name = str(settings.init)
    if stored_settings := read_flock_settings(name):
        senses = stored_settings.senses
        parameters = read_flock_weights(name, senses)["params"]
    else:
        trained = load_trained_weights(name)
        senses, weights = trained.senses, trained.birds[0]
        observation_size = get_observation_size(senses.layout)
        if not has_extended_features(weights, observation_size):
            weights = extend_features(weights, observation_size)
        parameters = {BIRD_NAME: weights["params"]}
    if senses.layout != settings.senses.layout:
        raise VerdaxError(f"--init {name} has the layout {senses.layout}, not {settings.senses.layout}")
    return parameters
