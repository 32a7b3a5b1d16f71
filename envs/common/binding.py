"""Binding an agent to the rules of the game that it is about to play."""

import inspect
from collections.abc import Callable
from typing import Any, overload

from jax.tree_util import Partial

# Part of the public interface: users write `Partial(function, rules=None)`.
_RULES_KEYWORD = "rules"


class RulesConsumer:
    """Base class of agents that are objects rather than functions, and can store a game's rules."""

    def bind_rules(self, rules: Any) -> Any:
        """Return this agent for a game under `rules`. By default the agent does not depend on them."""
        return self


@overload
def bind_rules(agent: RulesConsumer, rules: Any) -> Any: ...
@overload
def bind_rules(agent: Callable[..., Any], rules: Any) -> Partial: ...
def bind_rules(agent: RulesConsumer | Callable[..., Any], rules: Any) -> Any:
    """Return `agent` as a pytree that plays under `rules`.

    An agent requests the rules by overriding `RulesConsumer.bind_rules`, or by being a `Partial` with the
    keyword `rules` (see `create_rules_partial`). Any other function is only wrapped in a `Partial`.
    """
    if isinstance(agent, RulesConsumer):
        return agent.bind_rules(rules)
    partial = to_partial(agent)
    if _RULES_KEYWORD not in partial.keywords:
        return partial
    return Partial(partial.func, *partial.args, **partial.keywords | {_RULES_KEYWORD: rules})


def create_rules_partial(function: Callable[..., Any], *arguments: Any, default_rules: Any) -> Partial:
    """Return `Partial(function, *arguments, rules=default_rules)`, whose rules `bind_rules` replaces.

    If `function` has no parameter `rules`, calling the result fails rather than keeping the default rules.
    """
    return Partial(function, *arguments, **{_RULES_KEYWORD: default_rules})


def to_partial(agent: Callable[..., Any]) -> Partial:
    """Return `agent` as a `Partial`: a valid argument of a jitted function, which traces its weights."""
    if isinstance(agent, Partial):
        return agent
    # JAX compares static data with `==`, which fails for a dataclass of arrays but not for its methods.
    return Partial(agent if inspect.isroutine(agent) else agent.__call__)  # type: ignore[operator]
