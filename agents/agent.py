"""The agent types.

A stateless agent is a pure function `(observation, key) -> action` for one player. An agent that carries a
memory between turns subclasses `Remembering`.
"""

from collections.abc import Callable, Sequence
from typing import Any

from flax import struct
from jax import Array
from jax.tree_util import Partial
from jaxtyping import Key

from verdax.envs.common.binding import RulesConsumer, bind_rules

Agent = Callable[[Any, Key[Array, ""]], Any]
GAME_AXIS = "game"  # the name of the `vmap` axis over which the arena maps an agent


class Remembering(struct.PyTreeNode, RulesConsumer):
    """An agent with a memory, any pytree of arrays, that it carries through the turns of one game.

    Subclasses implement `begin` and `act`, both for one player's unbatched observation.
    """

    def begin(self, observation: Any) -> Any:
        """Return the initial memory for the agent's first `observation`, which may come at any step."""
        raise NotImplementedError

    def act(self, memory: Any, observation: Any, key: Key[Array, ""]) -> tuple[Any, Any]:
        """Return the next memory and the action for `observation`, given `memory` and a random `key`."""
        raise NotImplementedError

    def bind_rules(self, rules: Any) -> "Remembering":
        """Return this agent configured for a game under `rules`."""
        return self

    def exclude_games(self, memories: Any, seeds: Sequence[int | None]) -> Any:
        """Return the initial `memories` of a block of games, with the agent's recordings of them excluded.

        The arena calls this on the host. `seeds` has the seed of each recorded game, and None for a new game.
        """
        return memories


class _StatelessAgent(Remembering):
    """Adapts a stateless agent to the `Remembering` interface."""

    agent: Partial

    def begin(self, observation: Any) -> None:
        return None

    def act(self, memory: None, observation: Any, key: Key[Array, ""]) -> tuple[None, Any]:
        return None, self.agent(observation, key)


def bind_agent(agent: Agent | Remembering, rules: Any) -> Remembering:
    """Return `agent`, stateless or not, as a `Remembering` that is configured for `rules`."""
    bound_agent = bind_rules(agent, rules)
    return bound_agent if isinstance(bound_agent, Remembering) else _StatelessAgent(bound_agent)
