"""Building the farm's policy from a run's `NetworkSettings`."""

from collections.abc import Mapping
from dataclasses import MISSING, fields
from typing import Any

import jax.numpy as jnp

from verdax.agents.kaggriculture.network.adapters import PolicyAdapter, TrunkAdapter
from verdax.agents.kaggriculture.network.policy import FarmPolicy
from verdax.agents.kaggriculture.network.recurrent import RecurrentFarmPolicy
from verdax.agents.kaggriculture.network.small_trunk import SmallTrunk
from verdax.agents.kaggriculture.network.transformer import Transformer
from verdax.agents.kaggriculture.network.trunk import DEFAULT_UNIT_COUNT, Trunk
from verdax.agents.settings.farm import NetworkSettings
from verdax.envs.common.errors import VerdaxError
from verdax.envs.kaggriculture.env import ZERO_SUM_REWARDS

CLONE_REWARD = "money"  # a version 1 clone stores an untrained critic for this reward

_PRESET_TRUNKS: dict[str, type[Trunk]] = {"small": SmallTrunk, "full": Transformer}
_VERSION_1_MEMORY_WIDTHS = {"small": 32, "full": 192}


def create_policy(
    network: NetworkSettings,
    policy_class: type | None = None,
    *,
    accelerated: bool = False,
    sharpness: float = 1.0,
    reward: str | None = None,
) -> FarmPolicy | PolicyAdapter:
    """Return the policy that `network` describes.

    Args:
        policy_class: The user's `Trunk` or `Policy` that `network.policy_class` names, if any.
        accelerated: Whether hidden layers use bfloat16 and attention uses cuDNN. The weights are the same.
        sharpness: Multiplies all logits.
        reward: The reward whose sum the critic predicts, or None for a policy without a critic.
    """
    assert (policy_class is None) == (network.policy_class is None)
    dtype = jnp.bfloat16 if accelerated else jnp.float32
    if policy_class is None or issubclass(policy_class, FarmPolicy):
        trunk = _create_module(_PRESET_TRUNKS[network.preset], network, {"dtype": dtype})
        arguments = trunk, trunk.unit_count, network.raw, sharpness, reward, dtype
        if network.version == 1:
            return RecurrentFarmPolicy(*arguments, _VERSION_1_MEMORY_WIDTHS[network.preset])
        return (policy_class or FarmPolicy)(*arguments)

    if network.preset != NetworkSettings.preset:
        raise VerdaxError(f"--preset {network.preset} and --policy both choose the trunk; give one of them")
    if issubclass(policy_class, Trunk):
        trunk = _create_module(policy_class, network, {"dtype": dtype})
        dtype = getattr(trunk, "dtype", jnp.float32)
        return TrunkAdapter(trunk, trunk.unit_count, network.raw, sharpness, reward, dtype)
    if network.raw:
        raise VerdaxError(f"--raw is for the built-in heads, but {policy_class.__name__} is a whole Policy")
    policy = _create_module(policy_class, network, {"dtype": dtype, "sharpness": sharpness})
    return PolicyAdapter(policy, getattr(policy, "unit_count", DEFAULT_UNIT_COUNT))


def has_privileged_critic(network: NetworkSettings, reward: str) -> bool:
    """Return whether the critic of `network` needs the hidden state to predict `reward`."""
    return network.version > 1 or reward in ZERO_SUM_REWARDS


def _create_module(module_class: type[Any], network: NetworkSettings, optional: Mapping[str, Any]) -> Any:
    """Instantiate `module_class` with the sizes in `network`, and those of `optional` that it declares."""
    declared = {field.name: field for field in fields(module_class)}
    arguments = {name: value for name, value in optional.items() if name in declared}
    for name, size in ("width", network.width), ("depth", network.depth):
        if size is not None:
            if name not in declared:
                raise VerdaxError(f"--{name} {size} needs a field `{name}` in {module_class.__name__}")
            arguments[name] = size
    for name, field in declared.items():
        if field.default is MISSING and field.default_factory is MISSING and name not in arguments:
            raise VerdaxError(f"The field `{name}` of {module_class.__name__} needs a default value")
    return module_class(**arguments)
