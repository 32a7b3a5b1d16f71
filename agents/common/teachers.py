"""The teacher interface, which supplies the targets of behaviour cloning."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jaxtyping import Bool, Key

from verdax.agents.agent import Remembering


class Teacher(struct.PyTreeNode):
    """Computes target actions for a batch of episodes, with an optional memory for each episode."""

    is_live: ClassVar[bool]  # whether it has a target for any state, so that the student may act (DAgger)

    def create_memory(self, observation: Any) -> Any:
        """Return the initial memory for a batch of first `observation`s."""
        return None

    def compute_targets(
        self, memory: Any, state: Any, observation: Any, key: Key[Array, " batch"]
    ) -> tuple[Any, Any, Any]:
        """Label a batch of `observation`s, given the teacher's `memory` and the environment's `state`.

        Returns:
            The next memory, the targets in the form that `Policy.imitate` accepts, and the environment
            actions that execute them.
        """
        raise NotImplementedError

    def reset_memory(self, memory: Any, ended: Bool[Array, " batch"], observation: Any) -> Any:
        """Return `memory`, reinitialised from `observation` wherever `ended` is true."""

        def reset_leaf(initial: Array, current: Array) -> Array:
            return jnp.where(jnp.expand_dims(ended, range(1, initial.ndim)), initial, current)

        return jax.tree.map(reset_leaf, self.create_memory(observation), memory)


class AgentTeacher(Teacher):
    """A teacher whose targets are the actions of `agent`."""

    is_live = True

    agent: Remembering

    def create_memory(self, observation: Any) -> Any:
        return jax.vmap(self.agent.begin)(observation)

    def compute_targets(
        self, memory: Any, state: Any, observation: Any, key: Key[Array, " batch"]
    ) -> tuple[Any, Any, Any]:
        memory, action = jax.vmap(self.agent.act)(memory, observation, key)
        return memory, action, action
