"""Binding each kind of agent to a game's rules."""

from dataclasses import dataclass

import pytest
from jax.tree_util import Partial

from verdax.envs.common.binding import RulesConsumer, bind_rules, create_rules_partial


def return_rules(observation, key, *, rules="default"):
    return rules


@pytest.mark.parametrize(
    "agent", [Partial(return_rules, rules=None), create_rules_partial(return_rules, default_rules=None)]
)
def test_partial_with_rules_keyword_receives_rules(agent):
    assert bind_rules(agent, "custom")(None, None) == "custom"


def test_plain_function_is_wrapped_without_rules():
    agent = bind_rules(return_rules, "custom")
    assert isinstance(agent, Partial)
    assert agent(None, None) == "default"


def test_rules_consumer_binds_through_its_method():
    @dataclass
    class Agent(RulesConsumer):
        rules: str

        def bind_rules(self, rules):
            return Agent(rules)

    assert bind_rules(Agent("default"), "custom") == Agent("custom")
