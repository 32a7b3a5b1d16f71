"""A trained network as an agent, loaded from a run directory or from the shipped weights."""

from pathlib import Path
from typing import Literal

import jax
import numpy as np
from flax import struct
from flax.traverse_util import unflatten_dict
from jax import Array
from jaxtyping import Key

from verdax.agents.agent import Remembering
from verdax.agents.common.recurrent import Memories
from verdax.agents.common.user_classes import ClassSources
from verdax.agents.kaggriculture.network import NEURAL
from verdax.agents.kaggriculture.network.presets import create_policy
from verdax.agents.kaggriculture.network.shapes import get_weight_shapes
from verdax.agents.kaggriculture.network.user_policies import import_policies, require_policy_class
from verdax.agents.policy import Weights, decide, transfer_weights
from verdax.agents.settings.farm import FarmCloning, FarmRunSettings, FarmSettings, NetworkSettings
from verdax.agents.storage.run_names import parse_run_name
from verdax.agents.storage.weight_files import write_weights
from verdax.envs.common.errors import VerdaxError
from verdax.envs.kaggriculture.observation import Observation
from verdax.envs.kaggriculture.state import Commands

SHIPPED_WEIGHTS_PATH = Path(__file__).with_name("neural.npz")
_VERSION_1_WEIGHTS_PATH = Path(__file__).with_name("neural-v1.npz")


class NeuralAgent(Remembering):
    """An agent that plays the farm's network with `weights`."""

    weights: Weights
    network: NetworkSettings = struct.field(pytree_node=False, default=NetworkSettings())
    # Whether it samples its choices, rather than taking their modes.
    samples: bool = struct.field(pytree_node=False, default=False)
    sharpness: float = struct.field(pytree_node=False, default=1.0)
    # Whether it computes in bfloat16, as an opponent in training may.
    accelerated: bool = struct.field(pytree_node=False, default=False)
    # The user's `Trunk` or `Policy` that `network` names, if any.
    policy_class: type | None = struct.field(pytree_node=False, default=None)

    @classmethod
    def from_settings(
        cls, settings: FarmRunSettings, weights: Weights, policy_class: type | None = None
    ) -> "NeuralAgent":
        """Return the agent that a run with `settings` and `policy_class` plays with `weights`."""
        sharpness = settings.sharpness if isinstance(settings, FarmSettings) and settings.samples else 1.0
        return cls(weights, settings.network, settings.samples, sharpness, policy_class=policy_class)

    def begin(self, observation: Observation) -> Memories:
        return create_policy(self.network, self.policy_class).blank_memory()

    def act(
        self, memory: Memories, observation: Observation, key: Key[Array, ""]
    ) -> tuple[Memories, Commands]:
        policy = create_policy(
            self.network, self.policy_class, accelerated=self.accelerated, sharpness=self.sharpness
        )
        # A GPU's default for float32 is TF32, with which the agent would play differently from its export.
        with jax.default_matmul_precision("default" if self.accelerated else "highest"):
            decision = decide(policy, self.weights, observation, key if self.samples else None, memory=memory)
        return decision.memory, decision.action


def load_neural_agent(name: str, policy: ClassSources = None) -> NeuralAgent:
    """Load the shipped network if `name` is `neural`, or else the weights of a run that `name` selects.

    A run of a user's own model needs its class in `policy`, as for `load_agent`.
    """
    if name == NEURAL:
        return load_shipped_agent()
    selection = parse_run_name(name)
    if selection is None:
        raise VerdaxError(f"There is no trained farmer {name!r}; give {NEURAL} or a run directory")

    from verdax.agents import runs  # Orbax takes seconds to import

    settings: FarmRunSettings = runs.read_settings(selection.directory, FarmSettings, FarmCloning)
    reward = settings.reward if isinstance(settings, FarmSettings) else None
    policy_class = require_policy_class(name, settings.network, import_policies(policy))
    shapes = get_weight_shapes(settings.network, reward, policy_class, settings.configuration)
    try:
        weights = runs.read_weights(name, shapes, selection.weights_field)
    except VerdaxError as error:
        if policy_class is None:
            raise
        raise VerdaxError(f"Cannot load the weights of {policy_class.__name__}: {error}") from None
    return NeuralAgent.from_settings(settings, weights, policy_class)


def load_shipped_agent(version: Literal[1, 2] = 2) -> NeuralAgent:
    """Load `neural`. `version` 1 is for stored runs that have that network as a teacher or an opponent."""
    with np.load(_VERSION_1_WEIGHTS_PATH if version == 1 else SHIPPED_WEIGHTS_PATH) as arrays:
        weights = {path: array.astype(np.float32) for path, array in arrays.items()}
    return NeuralAgent(jax.device_put(unflatten_dict(weights, sep="/")), NetworkSettings(version=version))


def ship(name: str, path: Path | str = SHIPPED_WEIGHTS_PATH, overwrite: bool = False) -> None:
    """Write the best weights of the run `name` to `path`, in half precision and without the critic.

    The default `path` holds the weights of `neural`. An existing file is replaced only with `overwrite`.
    """
    agent = load_neural_agent(name)
    if agent.network != NetworkSettings() or agent.samples:
        raise VerdaxError(
            f"Only a clone of the default network, or its fine-tuning, can be shipped, which {name} is not"
        )
    actor_weights = transfer_weights(agent.weights, {"params": {}})
    write_weights(Path(path), jax.tree.map(np.float16, actor_weights), overwrite)
