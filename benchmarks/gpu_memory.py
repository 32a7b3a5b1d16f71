"""The device memory of each farm learner's default update, compiled for an H100 without a GPU."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal
from unittest import mock

import gpu_costs
import h100
import jax
import tyro

from verdax.agents.cloning import Cloner
from verdax.agents.kaggriculture.network import policy
from verdax.agents.kaggriculture.network.shapes import get_weight_shapes
from verdax.agents.kaggriculture.training import factory
from verdax.agents.kaggriculture.training.league import LeaguePPO
from verdax.agents.settings.farm import FINE_TUNING, FarmCloning, NetworkSettings
from verdax.arena import sizing
from verdax.arena.cli.console import exit_on_error
from verdax.arena.sizing import widened
from verdax.envs.common.errors import VerdaxError

JAX_MEMORY_FRACTION = 0.75  # of a GPU's memory, by default
LearnerName = Literal["bc", "ppo", "self-play"]
Preset = Literal["small", "full"]


def create_shape_stub(method: Any) -> Callable[..., Any]:
    """Return a stub of the jitted `method` that returns shapes, and so allocates nothing."""
    return lambda *arguments: method.eval_shape(*arguments)


def build_learner(learner_name: LearnerName, network: NetworkSettings) -> tuple[Any, Any]:
    """Return `learner_name` with `network` and the command line's defaults, and the shapes of its state."""
    with (
        mock.patch.object(Cloner, "start", create_shape_stub(Cloner.start)),
        mock.patch.object(LeaguePPO, "start", create_shape_stub(LeaguePPO.start)),
    ):
        if learner_name == "bc":
            return factory.create_farm_cloner(widened(FarmCloning(network=network, teacher="starter")))
        opponents = ("self",) if learner_name == "self-play" else FINE_TUNING.opponent
        return factory.create_farm_ppo(
            widened(replace(FINE_TUNING, network=network, opponent=opponents)), get_weight_shapes(network)
        )


def measure_memory(learner_name: LearnerName, preset: Preset, memory_limit: int) -> tuple[int, int]:
    """Return the environment count and the peak bytes of one update of `learner_name` with `preset`.

    `memory_limit` is the number of bytes that JAX may allocate, from which the sizes are chosen.
    """
    xla_attention = jax.nn.dot_product_attention
    with (
        h100.assume_gpu_backend(),
        mock.patch.object(sizing, "get_memory_limit", lambda: memory_limit),
        mock.patch.object(policy, "get_memory_limit", lambda: memory_limit),
        mock.patch.object(factory, "supports_bfloat16_attention", lambda: True),
        # cuDNN's attention compiles only on a GPU. XLA's also stores the scores, so it is an upper bound.
        mock.patch("jax.nn.dot_product_attention", lambda *inputs, implementation: xla_attention(*inputs)),
    ):
        learner, state = build_learner(learner_name, NetworkSettings(preset))
        compiled = h100.compile_for_h100(type(learner).update, learner, state, donate_argnums=(1,))
    sizes = compiled.memory_analysis()
    assert sizes is not None
    output_bytes = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    peak_bytes = sizes.argument_size_in_bytes + output_bytes + sizes.temp_size_in_bytes
    return learner.settings.environments, peak_bytes


def main(
    learners: tuple[LearnerName, ...] = ("bc", "ppo", "self-play"),
    presets: tuple[Preset, ...] = ("small", "full"),
    gigabytes: tuple[int, ...] = (24, 80),
) -> None:
    """Print the memory of `learners` with `presets` on GPUs of `gigabytes`, and fail if one does not fit."""
    jax.config.update("jax_platforms", "cpu")
    gpu_costs.check_plugin()
    for gpu_gigabytes in gigabytes:
        limit = int(gpu_gigabytes * 2**30 * JAX_MEMORY_FRACTION)
        for preset in presets:
            for learner in learners:
                environment_count, peak_bytes = measure_memory(learner, preset, limit)
                line = (
                    f"{learner}, {preset}, {gpu_gigabytes} GB: {environment_count:,} environments, "
                    f"{peak_bytes / 2**30:.1f} of {limit / 2**30:.0f} GiB"
                )
                if peak_bytes > limit:
                    raise VerdaxError(line)
                print(line, flush=True)


if __name__ == "__main__":
    with exit_on_error():
        tyro.cli(main)
