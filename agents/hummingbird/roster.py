"""Loads birds and islands by the names that the commands accept."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import msgspec
import numpy as np
from flax.traverse_util import unflatten_dict
from jax import Array
from jax.tree_util import Partial
from jaxtyping import Float, Key

from verdax.agents.agent import Agent
from verdax.agents.hummingbird.baselines import compute_scripted_action, sample_random_action
from verdax.agents.hummingbird.designer import init_designer_weights
from verdax.agents.hummingbird.island import ISLAND_OBSERVATION_SIZE, IslandPolicy
from verdax.agents.hummingbird.network import CRITIC_FEATURE_SIZE, BirdPolicy, has_extended_features
from verdax.agents.hummingbird.pilot import compute_pilot_action
from verdax.agents.policy import Weights, decide, init_weights
from verdax.agents.settings.hummingbird import HummingbirdCloning, HummingbirdSettings, IslandSettings
from verdax.agents.storage.run_names import RunSelection, parse_run_name
from verdax.agents.storage.weight_files import write_weights
from verdax.envs.common.errors import VerdaxError
from verdax.envs.common.trees import index_tree
from verdax.envs.contract import vmap_leading_axes
from verdax.envs.hummingbird.bird import Action
from verdax.envs.hummingbird.observation import get_observation_size
from verdax.envs.hummingbird.settings import Senses

BASELINE_AGENTS = {"random": sample_random_action, "script": compute_scripted_action}
PILOT_NAME = "pilot"
SHIPPED_NAME = "neural"
SHIPPED_WEIGHTS_PATH = Path(__file__).with_name("neural.npz")
VERSION_1_NAME = "neural-v1"  # the bird and the (r, c) island that release 0.1.0 shipped as `neural`
_PACKAGED_PATHS = {
    SHIPPED_NAME: SHIPPED_WEIGHTS_PATH,
    VERSION_1_NAME: SHIPPED_WEIGHTS_PATH.with_name("neural-v1.npz"),
}
# For each generator that is a learned island, a function from a key to its initial weights.
_ISLAND_INITIALIZERS: dict[str, Callable[[Key[Array, ""]], Weights]] = {
    "ppo": lambda key: init_weights(IslandPolicy(), jnp.zeros(ISLAND_OBSERVATION_SIZE), key),
    "designer": init_designer_weights,
}


class Birds(NamedTuple):
    """Agents, and the observation that they expect."""

    agents: list[Agent]  # one for each training seed
    senses: Senses | None  # None if the agents read the whole `State`


class TrainedWeights(NamedTuple):
    """The network weights of a run."""

    birds: list[Weights]  # one for each training seed
    islands: list[Weights]  # one for each seed; empty unless the generator was `ppo` or `designer`
    senses: Senses
    island_settings: IslandSettings = IslandSettings()


def load_birds(name: str) -> Birds:
    """Load the agents of `name`: `random`, `script`, `pilot`, `neural`, `neural-v1` or a run directory."""
    if name in BASELINE_AGENTS:
        return Birds([BASELINE_AGENTS[name]], Senses())
    if name == PILOT_NAME:
        return Birds([compute_pilot_action], None)
    if name not in _PACKAGED_PATHS and not parse_run_name(name):
        known_names = ", ".join([*BASELINE_AGENTS, PILOT_NAME, *_PACKAGED_PATHS])
        raise VerdaxError(f"Unknown bird {name!r}; expected {known_names} or a run directory")
    trained = load_trained_weights(name)
    return Birds([make_bird_agent(weights) for weights in trained.birds], trained.senses)


def make_bird_agent(weights: Weights, sample: bool = False) -> Agent:
    """Create an agent that takes the mean action of `BirdPolicy` with `weights`.

    With `sample`, it samples its actions as in training.
    """
    return Partial(_sample_action if sample else _compute_mean_action, weights)


def load_trained_weights(name: str) -> TrainedWeights:
    """Load the weights of `name`: `neural`, `neural-v1`, or the path of a run directory."""
    if name in _PACKAGED_PATHS:
        with np.load(_PACKAGED_PATHS[name]) as arrays:
            weights = unflatten_dict(dict(arrays), sep="/")
        # `neural-v1` has no `settings`, because it was trained with the defaults.
        island_settings = msgspec.json.decode(str(weights.get("settings", "{}")), type=IslandSettings)
        return TrainedWeights([weights["bird"]], [weights["island"]], Senses(), island_settings)
    selection = parse_run_name(name)
    if selection is None:
        known_names = ", ".join(_PACKAGED_PATHS)
        raise VerdaxError(f"Unknown trained bird {name!r}; expected {known_names} or a run directory")
    return _read_run_weights(name, selection)


def ship(
    name: str, path: Path | str = SHIPPED_WEIGHTS_PATH, overwrite: bool = False, island: str | None = None
) -> None:
    """Write the first bird and island of the run `name` to `path`.

    The default `path` holds the weights of `neural`. An existing file is replaced only with `overwrite`.
    `island` names another run to take the island from.
    """
    trained = load_trained_weights(name)
    island_source = trained if island is None else load_trained_weights(island)
    if not island_source.islands or trained.senses != Senses():
        raise VerdaxError(
            f"Cannot ship {name}: the run must have the default senses and a learned island "
            "(--generator ppo or designer)"
        )
    settings = msgspec.json.encode(island_source.island_settings).decode()  # they define the island's reward
    contents = {"bird": trained.birds[0], "island": island_source.islands[0], "settings": settings}
    write_weights(Path(path), contents, overwrite)


def create_bird_policy(settings: HummingbirdSettings | HummingbirdCloning) -> BirdPolicy:
    """Create the network of a run with `settings`."""
    if settings.extended_features is None and isinstance(settings, HummingbirdSettings):
        return BirdPolicy(extended_features=settings.island.has_full_space)
    return BirdPolicy(extended_features=bool(settings.extended_features))


def _read_run_weights(name: str, selection: RunSelection) -> TrainedWeights:
    from verdax.agents import runs  # Orbax takes seconds to import

    stored: Any = runs.read_settings(selection.directory, HummingbirdSettings, HummingbirdCloning)
    is_clone = isinstance(stored, HummingbirdCloning)
    settings = HummingbirdSettings(extended_features=stored.extended_features) if is_clone else stored
    has_island = not is_clone and settings.island.generator in _ISLAND_INITIALIZERS
    seed_shape = (settings.seeds,) if settings.seeds > 1 else ()

    def get_shapes(initialize: Callable[[Key[Array, ""]], Weights]) -> Weights:
        keys = jax.random.split(jax.random.key(0), seed_shape)
        return jax.eval_shape(vmap_leading_axes(initialize, len(seed_shape)), keys)

    def unstack_seeds(weights: Weights) -> list[Weights]:
        return [index_tree(weights, index) for index in np.ndindex(seed_shape)]

    # The checkpoint format documents these field names.
    bird_field, island_field = selection.weights_field if is_clone else "weights", "generator.weights"
    bird_inputs = jnp.zeros(get_observation_size(settings.senses.layout)), jnp.zeros(CRITIC_FEATURE_SIZE)
    shapes = {bird_field: get_shapes(partial(init_weights, create_bird_policy(settings), bird_inputs))}
    if has_island:
        shapes[island_field] = get_shapes(_ISLAND_INITIALIZERS[settings.island.generator])
    fields = runs.read_fields(name, shapes)
    islands = unstack_seeds(fields[island_field]) if has_island else []
    return TrainedWeights(unstack_seeds(fields[bird_field]), islands, settings.senses, settings.island)


def _compute_mean_action(
    weights: Weights, observation: Float[Array, " value"], key: Key[Array, ""]
) -> Action:
    return _sample_action(weights, observation, None)


def _sample_action(
    weights: Weights, observation: Float[Array, " value"], key: Key[Array, ""] | None
) -> Action:
    """Without a `key`, the action is the mean."""
    policy = BirdPolicy(extended_features=has_extended_features(weights, len(observation)))
    inputs = observation, jnp.zeros(CRITIC_FEATURE_SIZE)
    return decide(policy, weights, inputs, key).action.clip(-1, 1)
