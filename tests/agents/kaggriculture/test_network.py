"""The farm's network and its shipped weights."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from verdax.agents.kaggriculture.baselines import starter_agent
from verdax.agents.kaggriculture.network import amounts, opponent_stock
from verdax.agents.kaggriculture.network.farmer import (
    SHIPPED_WEIGHTS_PATH,
    load_neural_agent,
    load_shipped_agent,
)
from verdax.agents.kaggriculture.network.inputs import ConditionedObservation
from verdax.agents.kaggriculture.network.presets import create_policy
from verdax.agents.kaggriculture.network.shapes import get_weight_shapes
from verdax.agents.policy import CRITIC_NAME, decide
from verdax.agents.settings.farm import NetworkSettings
from verdax.arena.fixtures import fresh_fixtures
from verdax.arena.games import play
from verdax.envs import make
from verdax.envs.common.errors import VerdaxError
from verdax.envs.common.trees import index_tree
from verdax.envs.kaggriculture import (
    Action,
    Item,
    Op,
    Trade,
    command,
    step_with_report,
)
from verdax.envs.kaggriculture.bitfields import BAG_COUNT, OP
from verdax.envs.kaggriculture.macro import MacroAction
from verdax.envs.kaggriculture.masks import get_losing_orders, get_maturing_crops
from verdax.envs.kaggriculture.observation import ORDERS
from verdax.envs.kaggriculture.tokens import tokenize


def create_observation(**changes):
    env = make("kaggriculture", max_units=16)
    observation = index_tree(jax.jit(env.observe)(env.reset(jax.random.key(0))), 0)
    return observation.replace(**{name: jnp.array(value) for name, value in changes.items()})


def create_random_weights(network):
    """Return weights for `network` that are large enough to override the heads' priors."""
    rng = np.random.default_rng(0)
    return jax.tree.map(
        lambda leaf: rng.normal(0, 0.1, leaf.shape).astype(np.float32), get_weight_shapes(network)
    )


def test_shipped_weights_meet_score_and_size_bounds():
    results = play(load_neural_agent("neural"), starter_agent, fresh_fixtures(8, seed=900_000))
    assert results.money[:, 0].mean() > 150_000
    assert SHIPPED_WEIGHTS_PATH.stat().st_size < 5_000_000


@pytest.fixture(scope="module")
def sampled_game():
    """Return the final state and per-step records of a self-play game of `neural` with perturbed weights."""
    env, policy = make("kaggriculture", reward="assets", max_units=16), create_policy(NetworkSettings())
    perturbed_weights = jax.tree.map(
        lambda shipped, random: 0.85 * shipped + 0.15 * random,
        load_neural_agent("neural").weights,
        create_random_weights(NetworkSettings()),
    )

    def step(weights, carry, key):
        state, memory = carry
        observation = env.observe(state)
        act = jax.vmap(functools.partial(decide, policy, weights))
        action = act(observation, jax.random.split(key), memory=memory).action
        joint_action = Action(action.units.T, action.orders.T)
        next_state, outcome = env.step_batch_last(state, joint_action)
        _, report = step_with_report(env.rules, state, joint_action)
        record = {
            "commands": action.units,
            "wasted": report.wasted,
            "rewards": outcome.reward,
            "money_changes": next_state.money - state.money,
            "estimate": jax.vmap(opponent_stock.estimate_stock)(memory, observation).total,
            "stock": (state.shed + BAG_COUNT.get(state.bags).sum(axis=0)).T[::-1, : Item.GOOSE],
        }
        next_memory = jax.vmap(opponent_stock.update_memory)(memory, observation, action.orders)
        return (next_state, next_memory), record

    @jax.jit
    def play_game(weights, carry, keys):
        return jax.lax.scan(functools.partial(step, weights), carry, keys)

    carry = env.reset(jax.random.key(2)), jnp.stack([policy.blank_memory()] * 2)
    (final_state, _), records = play_game(perturbed_weights, carry, jax.random.split(jax.random.key(1), 719))
    env.check(final_state)
    return final_state, jax.device_get(records)


def test_every_sampled_command_has_effect(sampled_game):
    _, records = sampled_game
    assert set(np.unique(OP.get(records["commands"]))) >= set(Op) - {Op.BUILD_COOP}
    assert not records["wasted"].any()


def test_reward_shaping_preserves_return(sampled_game):
    final_state, records = sampled_game
    assert 1000 * records["rewards"].sum(axis=0) == pytest.approx(final_state.money - 3000, abs=2)
    assert np.abs(1000 * records["rewards"] - records["money_changes"]).max() > 100


def test_stock_estimate_tracks_hidden_state(sampled_game):
    _, records = sampled_game
    estimate, stock = records["estimate"], records["stock"]
    assert stock.mean() > 2
    assert np.abs(estimate - stock).mean() < 0.3 * stock.mean()


@pytest.mark.parametrize(
    ("day", "hour", "crop_count", "losing_orders"),
    [
        (19, 22, 5, set()),  # a melon planted today is 10 days old on day 29
        (19, 23, 5, {(Trade.HIRE, 0)}),
        (20, 0, 3, {(Trade.BUY_SEED, Item.STRAWBERRY), (Trade.BUY_SEED, Item.MELON)}),
        (
            28,
            0,
            0,
            {order for order in ORDERS if order[0] in (Trade.BUY_SEED, Trade.BUY_ANIMAL, Trade.BUY_LAND)},
        ),
    ],
)
def test_masks_exclude_only_unprofitable_actions(day, hour, crop_count, losing_orders):
    observation = create_observation(day=day, hour=hour, steps_left=719 - 24 * day - hour)
    assert get_maturing_crops(observation).sum() == crop_count
    assert {ORDERS[index] for index in np.flatnonzero(get_losing_orders(observation))} == losing_orders


def test_version_1_outputs_match_release_0_1_0():
    agent = load_shipped_agent(1)
    observation = create_observation(units=[6, 1], seeds=[2, 1, 0, 0, 3], day=3, hour=5)
    policy = create_policy(agent.network, reward="work")
    decision = jax.jit(functools.partial(decide, policy))(
        agent.weights, observation, memory=jnp.linspace(-1, 1, 32)
    )
    actual = [decision.log_probs.sum(), decision.entropies.sum(), decision.value]
    assert actual == pytest.approx([-1.58478, 4.00462, 3.46331], rel=1e-4)


@pytest.mark.parametrize("version", [1, 2])
def test_decide_defaults_to_blank_memory_and_returns_next_memory(version):
    agent, observation = load_shipped_agent(version), create_observation()
    policy = create_policy(agent.network)

    @jax.jit
    def compute_memories(weights, observation):
        decision = decide(policy, weights, observation, jax.random.key(0))
        expected = policy.apply(
            weights, policy.blank_memory(), observation, decision.action, method="remember"
        )
        return decision.memory, expected

    actual, expected = compute_memories(agent.weights, observation)
    np.testing.assert_allclose(actual, expected, atol=1e-6)
    assert (actual != policy.blank_memory()).any()


def test_agents_compute_in_float32_and_gradients_have_no_scatter():
    """With TF32 a GPU would play differently from an export, and a scatter-add is nondeterministic."""
    agent, observation = load_neural_agent("neural"), create_observation()
    program = (
        jax.jit(type(agent).act)
        .lower(agent, agent.begin(observation), observation, jax.random.key(0))
        .as_text()
    )
    assert program.count("stablehlo.dot_general") == program.count("precision = [HIGHEST, HIGHEST]") > 40

    def compute_loss(weights):
        policy = create_policy(NetworkSettings())
        return decide(policy, weights, observation, memory=agent.begin(observation)).log_probs.sum()

    assert "scatter" not in jax.jit(jax.grad(compute_loss)).lower(agent.weights).as_text()


@pytest.mark.parametrize("preset", ["small", "full"])
def test_select_player_equals_conditioning_on_rank(preset):
    network = NetworkSettings(preset, width=64, depth=1)
    policy, weights, observation = (
        create_policy(network),
        create_random_weights(network),
        create_observation(),
    )

    @jax.jit
    def get_global_embedding(weights, observation):
        observation = policy.resize_units(observation)
        arguments = observation, tokenize(observation), policy.blank_memory()
        return policy.apply(weights, *arguments, method="encode_tokens").global_embedding

    expected = get_global_embedding(
        weights, ConditionedObservation(**vars(observation), player_rank=5, outcome=1)
    )
    np.testing.assert_allclose(
        get_global_embedding(policy.select_player(weights, 5), observation), expected, atol=1e-5
    )
    assert not np.allclose(get_global_embedding(weights, observation), expected, atol=1e-4)


def test_width_and_depth_set_trunk_shapes():
    small = get_weight_shapes(NetworkSettings(width=64, depth=3))["params"]["trunk"]
    assert small["unit_embedding"].shape == (16, 64)
    assert "Residual_2" in small
    assert "Residual_3" not in small
    full = get_weight_shapes(NetworkSettings("full", width=64, depth=1))["params"]["trunk"]
    assert full["position_embedding"].shape == (197, 64)
    assert "block_0" in full
    assert "block_1" not in full


def test_critic_weights_are_under_critic_name():
    """`critic_boost` and `transfer_weights` find the critic by that name."""
    network = NetworkSettings(width=64, depth=1)
    ppo_names = get_weight_shapes(network, "margin")["params"].keys()
    assert ppo_names - get_weight_shapes(network)["params"].keys() == {CRITIC_NAME}


def imitate_target(network, observation, target):
    """Return the commands of the choices that imitate `target`, and their minimum log-probability."""
    policy = create_policy(network)

    @jax.jit
    def evaluate_imitation(weights, observation, target):
        decision = decide(policy, weights, observation, recorded=policy.imitate(observation, target))
        return decision.action, decision.log_probs.min()

    return evaluate_imitation(create_random_weights(network), observation, target)


@pytest.mark.parametrize("raw", [False, True])
def test_imitation_clips_target_to_actions_legal_after_earlier_units_and_orders(raw):
    observation = create_observation(
        units=[8, 1], seeds=[1, 0, 0, 0, 0], shed=[5] + [0] * 11, room=95, money=[150, 0]
    )
    observation = observation.replace(positions=observation.positions.at[0, 3].set(43))
    plant, water, pickup = command(Op.PLANT, Item.WHEAT), command(Op.WATER), command(Op.PICKUP, Item.WHEAT, 3)
    jobs = [plant, water, water, plant, pickup, pickup, pickup, water]
    sale, purchase = command(Trade.SELL, Item.WHEAT, 4), command(Trade.BUY_SEED, Item.MELON, 3)
    orders = [sale, 0, purchase, purchase, int(Trade.HIRE), int(Trade.BUY_LAND)]
    target = MacroAction(jnp.array([44, 44, 44, 43, 44, 44, 44, 0]), jnp.array(jobs), jnp.array(orders))
    action, min_log_prob = imitate_target(NetworkSettings(raw=raw), observation, target)

    clipped_pickup = command(Op.PICKUP, Item.WHEAT, 2)
    assert OP.get(action.units[:8]).tolist() == [Op.PLANT, Op.WATER, 0, 0, Op.PICKUP, Op.PICKUP, 0, Op.WEST]
    assert action.units[4:6].tolist() == [pickup, clipped_pickup]
    assert action.orders.tolist() == [command(Trade.BUY_SEED, Item.MELON, 1), command(Trade.HIRE)] + [0] * 8
    assert min_log_prob > -100


def test_amounts_from_limit_up_merge_into_all():
    probs = jax.nn.softmax(amounts.limit_logits(jnp.zeros(32), 3))
    assert probs[np.array([0, 1, amounts.ALL_INDEX])] == pytest.approx([1 / 32, 1 / 32, 30 / 32])
    requested, limits = np.array([[2, 3, 9, 25, 77, 70], [3, 3, 3, 90, 77, 77]])
    decoded = jax.vmap(amounts.decode_amount)(jax.vmap(amounts.encode_amount)(requested, limits), limits)
    assert decoded.tolist() == [2, 3, 3, 26, 77, 77]


def test_full_preset_has_197_tokens_and_20_million_parameters():
    shapes = get_weight_shapes(NetworkSettings("full"))["params"]
    assert shapes["trunk"]["position_embedding"].shape == (197, 384)
    assert sum(name.startswith("block") for name in shapes["trunk"]) == 8
    assert sum(leaf.size for leaf in jax.tree.leaves(shapes)) == pytest.approx(20e6, rel=0.02)


def test_accelerated_transformer_passes_cudnn_checks(monkeypatch):
    """JAX's checks of shapes and dtypes run; only those of the cuDNN version and the GPU are mocked."""
    cudnn = "jax._src.cudnn.fused_attention_stablehlo"
    monkeypatch.setattr(f"{cudnn}.check_cudnn_version", lambda: 91_200)
    monkeypatch.setattr(f"{cudnn}.check_compute_capability", lambda capability: True)
    policy = create_policy(NetworkSettings("full"), accelerated=True)

    def compute_loss(weights, observations):
        act = functools.partial(decide, policy, weights, memory=policy.blank_memory())
        return jax.vmap(act)(observations).log_probs.sum()

    observations = jax.tree.map(lambda leaf: np.stack([leaf] * 2), create_observation())
    program = str(
        jax.make_jaxpr(jax.grad(compute_loss))(get_weight_shapes(NetworkSettings("full")), observations)
    )
    assert "dot_product_attention_bwd" in program
    assert "bf16[2,198,8,48]" in program


def test_other_board_size_is_rejected():
    with pytest.raises(VerdaxError, match="size 10, not 6"):
        play(load_neural_agent("neural"), starter_agent, fresh_fixtures(2, configuration={"boardSize": 6}))
