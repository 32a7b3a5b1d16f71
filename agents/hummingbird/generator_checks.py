"""Checks of a user's own level generator. They only trace it, so they fail before anything is compiled."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Key

from verdax.agents.common.user_classes import UserClass, report_user_errors
from verdax.agents.hummingbird.generators import FEEDBACK_SIZE, FinishedEpisode
from verdax.agents.settings.hummingbird import IslandSettings
from verdax.envs.common.errors import VerdaxError
from verdax.envs.hummingbird.engine import init_episode
from verdax.envs.hummingbird.generation import generate_level
from verdax.envs.hummingbird.reward import EpisodeResult

_EPISODE_COUNT = 3


def check_generator(user_class: UserClass, settings: IslandSettings) -> None:
    """Raise a one-line `VerdaxError` if a method of `user_class` fails or returns the wrong structure."""
    subject = f"--generator {user_class.name}"

    def call_methods(settings: IslandSettings, key: Key[Array, ""]) -> None:
        generator = user_class.value.create(settings, key)
        if not isinstance(generator, user_class.value):
            raise VerdaxError(f"{subject}: `create` returned {type(generator).__name__}, not an instance")

        def start_episode(key: Key[Array, ""]) -> FinishedEpisode:
            proposal = generator.propose_level(jnp.zeros(FEEDBACK_SIZE), key)
            expected_level = generate_level(0, 7.0, 0.5)
            if (
                not isinstance(proposal, tuple)
                or len(proposal) != 2
                or _has_other_type(proposal[0], expected_level)
            ):
                raise VerdaxError(
                    f"{subject}: `propose_level` must return (level, metadata), with one unbatched Level"
                )
            level, metadata = proposal
            result = EpisodeResult.from_state(init_episode(level))
            return FinishedEpisode(jnp.bool_(True), level.seed, metadata, result, regret=jnp.float32(0))

        episodes = jax.vmap(start_episode)(jax.random.split(key, _EPISODE_COUNT))
        if _has_other_type(generator.update(settings, episodes, jnp.float32(0), key), generator):
            raise VerdaxError(
                f"{subject}: `update` must return the generator, with the same shapes and dtypes"
            )
        metrics = generator.compute_metrics(settings, episodes)
        if any(jnp.shape(values) != (_EPISODE_COUNT,) for values in metrics.values()):
            raise VerdaxError(f"{subject}: `compute_metrics` must return one value for each episode")

    with report_user_errors(subject, user_class.value.__module__):
        jax.eval_shape(call_methods, settings, jax.random.key(0))


def _has_other_type(tree: Any, expected: Any) -> bool:
    """Whether `tree` differs from `expected` in its structure, or in the shape or dtype of a leaf."""

    def describe_leaves(value: Any) -> Any:
        leaves, structure = jax.tree.flatten(value)
        return structure, [(jnp.shape(leaf), jnp.result_type(leaf)) for leaf in leaves]

    return describe_leaves(tree) != describe_leaves(expected)
