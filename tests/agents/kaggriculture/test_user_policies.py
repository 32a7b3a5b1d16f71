"""The checks on a user's trunk or policy, and what the adapters pass to it."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from verdax.agents.kaggriculture.network.inputs import ConditionedObservation, encode_condition
from verdax.agents.kaggriculture.network.layers import Embeddings
from verdax.agents.kaggriculture.network.policy import FarmPolicy
from verdax.agents.kaggriculture.network.presets import create_policy
from verdax.agents.kaggriculture.network.shapes import check_policy_class, get_weight_shapes
from verdax.agents.kaggriculture.network.trunk import Trunk
from verdax.agents.policy import Categorical, Policy, decide, init_weights
from verdax.agents.settings.farm import NetworkSettings
from verdax.envs.common.errors import VerdaxError
from verdax.envs.kaggriculture import Commands, Observation, Trade, command, make_rules, reset
from verdax.envs.kaggriculture.observation import observe_player

NETWORK = NetworkSettings(policy_class="models:Model")
HIRE = command(Trade.HIRE)


class ConstantTrunk(Trunk):
    def __call__(self, observation, tokens, context):
        assert type(observation) is Observation
        return Embeddings(context, *(jnp.ones((count, 8)) for count in (100, self.unit_count, 12, 10)))


class HiringPolicy(Policy):
    """A recurrent policy that orders ten hires on each turn."""

    unit_count = 4

    def setup(self):
        self.logits = self.param("logits", nn.initializers.zeros, (2,))
        self.cell = nn.Dense(3)

    def __call__(self, observation, choose, memory):
        assert type(observation) is Observation
        assert len(observation.bags) == self.unit_count
        return Commands(choose("job", Categorical(self.logits))[None], jnp.full(10, HIRE)), memory.sum()

    def blank_memory(self):
        return jnp.zeros(3)

    def remember(self, memory, observation, action):
        return self.cell(action.units / 1)


def create_variant(base, transform_output):
    class Model(base):
        @nn.compact
        def __call__(self, *arguments):
            return transform_output(super().__call__(*arguments))

    return Model


def create_observation():
    rules = make_rules()
    return jax.jit(observe_player)(rules, reset(rules, 0), 0)


def test_whole_policy_hires_up_to_its_unit_count():
    policy, observation = create_policy(NETWORK, HiringPolicy), create_observation()
    weights = init_weights(policy, observation, jax.random.key(0))
    assert decide(policy, weights, observation).action.orders.tolist() == [HIRE] * 3 + [0] * 7


@pytest.mark.parametrize("policy_class", [ConstantTrunk, HiringPolicy])
def test_user_class_gets_no_hidden_state_in_ppo(policy_class):
    # Both classes assert the type of their observation.
    weight_names = get_weight_shapes(NETWORK, "margin", policy_class)["params"]
    assert ("critic" in weight_names) == (policy_class is ConstantTrunk)


def test_selected_player_gets_context_that_it_was_cloned_with():
    policy, observation = create_policy(NETWORK, ConstantTrunk), create_observation()
    kernel = np.random.default_rng(0).normal(size=(64, 32))
    selected = policy.select_player({"params": {"condition": {"kernel": kernel}}}, rank=5)
    recorded = ConditionedObservation(**vars(observation), player_rank=jnp.int32(5), outcome=jnp.int32(1))
    np.testing.assert_allclose(
        np.asarray(encode_condition(observation)) @ selected["params"]["condition"]["kernel"],
        np.asarray(encode_condition(recorded)) @ kernel,
    )


def test_only_trunk_with_dtype_field_is_accelerated():
    class HalfTrunk(ConstantTrunk):
        dtype: type = jnp.float32

    assert create_policy(NETWORK, ConstantTrunk, accelerated=True).dtype == jnp.float32
    assert create_policy(NETWORK, HalfTrunk, accelerated=True).trunk.dtype == jnp.bfloat16


def test_subclass_of_farm_policy_gets_preset_trunk():
    class Model(FarmPolicy):
        pass

    policy = create_policy(NetworkSettings("full", policy_class="models:Model"), Model)
    assert (type(policy), policy.trunk.width, policy.unit_count) == (Model, 384, 34)


class RequiredFieldTrunk(ConstantTrunk):
    head_count: int


class WrongChoicesPolicy(HiringPolicy):
    def imitate(self, observation, target):
        return {"job": target.jobs}


@pytest.mark.parametrize(
    ("policy_class", "message"),
    [
        (create_variant(ConstantTrunk, tuple), "must return Embeddings, not tuple"),
        (
            create_variant(ConstantTrunk, lambda output: output._replace(slots=output.items)),
            r"Embeddings.slots from Model.__call__ has the shape \(12, 8\); expected \(10, width\)",
        ),
        (
            create_variant(ConstantTrunk, lambda output: output.tiles + output.units),
            r"models:Model: TypeError in .*test_user_policies.py, line \d+: add got incompatible shapes",
        ),
        (RequiredFieldTrunk, "`head_count` of RequiredFieldTrunk needs a default"),
        (create_variant(HiringPolicy, lambda output: output[0]), "a pair of Commands and a value"),
        (
            create_variant(HiringPolicy, lambda output: (output[0], output[1][None])),
            r"value from Model.__call__ has the shape \(1,\); expected \(\)",
        ),
        (
            create_variant(HiringPolicy, lambda output: (output[0], nn.BatchNorm(True)(jnp.ones(2))[0])),
            "batch_stats",
        ),
        (HiringPolicy, "must implement `imitate`"),
        (WrongChoicesPolicy, r"shapes {'job': \(4,\)}; expected {'job': \(\)}"),
    ],
)
def test_invalid_class_is_reported_in_one_line(policy_class, message):
    with pytest.raises(VerdaxError, match=message) as error:
        check_policy_class(NETWORK, None, policy_class, {})
    assert "\n" not in str(error.value)
