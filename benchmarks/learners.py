"""The learners' throughput with default settings, and without a network."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from timing import report_throughput, time_after_warm_up
from workload import Workload, encode_tapes

from verdax.agents.hummingbird import factory as bird_factory
from verdax.agents.hummingbird.network import BirdPolicy
from verdax.agents.kaggriculture.baselines import starter_agent
from verdax.agents.kaggriculture.network.farmer import load_neural_agent
from verdax.agents.kaggriculture.training.factory import (
    create_farm_cloner,
    create_farm_ppo,
    load_demonstration_seats,
)
from verdax.agents.kaggriculture.training.recorded_seats import select_seats
from verdax.agents.policy import Categorical, Policy, Weights
from verdax.agents.ppo import PPO
from verdax.agents.settings.farm import FINE_TUNING, FarmCloning, FarmSettings, NetworkSettings
from verdax.agents.settings.hummingbird import HummingbirdSettings
from verdax.agents.training import compiled_update
from verdax.arena.sizing import widened
from verdax.envs.common.devices import replicate_for_donation, replicate_tree

BIRD_UPDATE_COUNT = 15  # in one timed call
_MATRIX_SIZE = 8192
_MATMUL_COUNT = 20  # in one timed call


class ConstantPolicy(Policy):
    """A policy with three parameters that plays as `starter`, to time a learner without a network."""

    @nn.compact
    def __call__(self, observation: Any, choose: Any) -> Any:
        parameters = self.param("logits_and_value", nn.initializers.zeros, (3,))
        choose("unused", Categorical(parameters[:2]))
        return starter_agent(observation, jax.random.key(0)), parameters[2]


def benchmark_basic_training(workload: Workload) -> Iterator[str]:
    """Time the hummingbird's PPO, and cloning of the recorded games in `workload`."""
    yield _report_updates(
        "The bird's PPO", *bird_factory.prepare_ppo(HummingbirdSettings()), BIRD_UPDATE_COUNT
    )
    if workload.paths:
        settings = FarmCloning(games=tuple(map(str, workload.paths)))
        seats = load_demonstration_seats(settings)
        yield _report_updates("Cloning recorded games", *create_farm_cloner(settings, seats=seats))


def benchmark_training(workload: Workload) -> Iterator[str]:
    """Run `benchmark_basic_training` on `workload`, and time the other learners and their ablations."""
    yield from benchmark_basic_training(workload)
    linear_ppo = bird_factory.make_learner(HummingbirdSettings()).replace(policy=BirdPolicy(widths=()))
    state = linear_ppo.start(jax.random.key(0))
    yield _report_updates("The bird's PPO without hidden layers", linear_ppo, state, BIRD_UPDATE_COUNT)
    ensemble, state = bird_factory.prepare_ppo(HummingbirdSettings(seeds=3))
    yield _report_updates("Three birds, each", ensemble, state, BIRD_UPDATE_COUNT // 3)

    yield _report_updates("Cloning the script", *create_farm_cloner(FarmCloning(teacher="script")))
    yield _report_updates("PPO from random weights", *create_farm_ppo(FarmSettings()))
    weights = load_neural_agent("neural").weights
    ppo_settings = replace(FINE_TUNING.ppo, warm_up=0)
    yield _report_updates("Fine-tuning", *create_farm_ppo(replace(FINE_TUNING, ppo=ppo_settings), weights))
    opponent_env = create_farm_ppo(replace(FINE_TUNING, opponent=("script", "starter")), weights)[0].env.env
    constant_ppo = PPO.create(opponent_env, ConstantPolicy(), ppo_settings)
    yield _report_updates("Fine-tuning without networks", constant_ppo, constant_ppo.start(jax.random.key(0)))


def benchmark_full_preset(workload: Workload) -> Iterator[str]:
    """Time the full preset's cloning of `workload`, as a fraction of the device's peak FLOP/s.

    Whole updates are timed, but only the transformer blocks' matrix products in the gradient are counted.
    """
    if jax.default_backend() == "cpu":
        yield "This needs an accelerator."
        return
    peak_flops = measure_matmul_flops()
    yield f"Products in bfloat16: {peak_flops / 1e12:,.0f} TFLOP/s"

    seats = select_seats(encode_tapes(workload.load_tapes()))
    learner, state = create_farm_cloner(widened(FarmCloning(network=NetworkSettings("full"))), seats=seats)
    operation_count = count_block_operations(state.weights)
    timing = time_after_warm_up(_create_update_loop(learner, state, 1))
    rate = learner.steps_per_update / timing.seconds
    flops = rate * operation_count
    yield (
        f"Cloning recorded games: {rate:,.0f} steps/s, {flops / 1e12:,.0f} TFLOP/s, "
        f"{flops / peak_flops:.1%} of that; first call {timing.first_call_overhead:+.1f} s"
    )


def measure_matmul_flops(matrix_size: int = _MATRIX_SIZE) -> float:
    """Return the FLOP/s of bfloat16 products of square matrices with `matrix_size` rows."""
    matrix = jax.random.normal(jax.random.key(0), (matrix_size, matrix_size), jnp.bfloat16)
    timing = time_after_warm_up(lambda: [matrix @ matrix for _ in range(_MATMUL_COUNT)])
    return _MATMUL_COUNT * 2 * matrix_size**3 / timing.seconds


def count_block_operations(weights: Weights) -> int:
    """Return the FLOPs of the transformer blocks in `weights` for one sample, forward and backward."""
    trunk = weights["params"]["trunk"]
    token_count, width = trunk["position_embedding"].shape
    blocks = [block for name, block in trunk.items() if name.startswith("block_")]
    weight_count = sum(leaf.size for leaf in jax.tree.leaves(blocks) if leaf.ndim == 2)
    attention_count = len(blocks) * 2 * token_count * width  # the scores and the weighted values
    forward_count = 2 * token_count * (weight_count + attention_count)
    return 3 * forward_count  # the backward pass costs twice the forward pass


def _report_updates(name: str, learner: Any, state: Any, update_count: int = 1) -> str:
    run_updates = _create_update_loop(learner, state, update_count)
    return report_throughput(name, run_updates, update_count * learner.steps_per_update)


def _create_update_loop(learner: Any, state: Any, update_count: int) -> Callable[[], None]:
    learner = replicate_tree(learner)
    # Skip update 0, in which a cloner collects many rollouts.
    state = replicate_for_donation(state.replace(updates=state.updates + 1))

    def run_updates() -> None:
        nonlocal state
        for _ in range(update_count):
            state, _ = compiled_update(learner, state)
            jax.block_until_ready(state)

    return run_updates
