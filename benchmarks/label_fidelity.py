"""An upper bound for cloning: recorded games replayed from their labels."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from workload import Workload, encode_tapes

from verdax.agents.kaggriculture.network.farmer import load_neural_agent
from verdax.agents.kaggriculture.network.presets import create_policy
from verdax.agents.policy import decide
from verdax.agents.settings.farm import NetworkSettings
from verdax.envs.contract import vmap_leading_axes
from verdax.envs.kaggriculture import make_rules, replay, reset
from verdax.envs.kaggriculture.env import Kaggriculture
from verdax.envs.kaggriculture.labels import lessons
from verdax.envs.kaggriculture.macro import execute


def benchmark_label_fidelity(workload: Workload) -> Iterator[str]:
    """Replay the labels of `workload` through the executor and the network's heads, and compare the money."""
    recordings = encode_tapes(workload.load_tapes())
    first = recordings[0]
    recordings = [
        game
        for game in recordings
        if game.configuration == first.configuration and game.commands.shape == first.commands.shape
    ]
    env = Kaggriculture(make_rules(first.configuration, max_units=first.max_units))
    labelled_games = sorted(lessons(recordings, lambda observation: None), key=lambda game: game.game_index)
    labels = jax.tree.map(lambda *leaves: np.stack(leaves, axis=1), *(game.labels for game in labelled_games))
    policy = create_policy(NetworkSettings())
    weights = load_neural_agent("neural").weights  # irrelevant, since all choices are recorded

    def decode_through_heads(observation: Any, label: Any) -> Any:
        choices = policy.imitate(observation, label)
        return decide(policy, weights, observation, recorded=choices, memory=policy.blank_memory()).action

    def step_batch(decode_label: Callable[[Any, Any], Any], state: Any, label: Any) -> tuple[Any, None]:
        state, _ = env.step(state, vmap_leading_axes(decode_label, 2)(env.observe(state), label))
        return state, None

    initial_state = reset(env.rules, [game.seed for game in recordings])
    recorded_money = replay(recordings).money
    for name, decode_label in (("the executor", execute), ("the network's heads", decode_through_heads)):
        final_state, _ = jax.lax.scan(functools.partial(step_batch, decode_label), initial_state, labels)
        money = np.asarray(final_state.money).T
        exact_count = (money == recorded_money).all(axis=1).sum()
        ratio = money.sum() / recorded_money.sum()
        yield f"Through {name}: {exact_count} of {len(money)} games to the dollar, {ratio:.2%} of the money"
