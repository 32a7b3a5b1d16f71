"""The error of each estimate of the opponent's stock in recorded games, and the speed of rollouts."""

import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import tyro

from verdax.agents.kaggriculture import StockTracker, load_agent, play_rollouts
from verdax.envs.common.trees import index_tree
from verdax.envs.kaggriculture import Action, Commands, load_games, make_rules, reset, sample_states, step
from verdax.envs.kaggriculture.bitfields import BAG_COUNT
from verdax.envs.kaggriculture.catalog import PRODUCTS
from verdax.envs.kaggriculture.lookahead import count_own_products
from verdax.envs.kaggriculture.observation import observe_seat_batch
from verdax.envs.kaggriculture.replays.recordings import pad_unit_rows


def main(paths: tyro.conf.Positional[tuple[Path, ...]], games: int = 128, samples: int = 64) -> None:
    """Track seat 1 from seat 0 in the first `games` recordings of `paths`, then time `samples` rollouts."""
    recordings = load_games(paths)[:games]
    rules = make_rules(recordings[0].configuration, max_units=max(game.max_units for game in recordings))
    commands = np.stack([pad_unit_rows(game.commands, rules) for game in recordings], axis=1)
    seats = jnp.zeros(len(recordings), jnp.int32)

    def play_step(carry: Any, rows: jax.Array) -> tuple[Any, dict[str, jax.Array]]:
        state, trackers = carry
        observations = observe_seat_batch(rules, state, seats)
        stock = (state.shed + BAG_COUNT.get(state.bags).sum(axis=0))[: len(PRODUCTS), 1].T
        estimates = {
            "an empty shed": 0,
            "the player's own stock": count_own_products(observations),
            "StockTracker": jax.vmap(StockTracker.estimate_stock, (0, None, 0))(
                trackers, rules, observations
            ),
        }
        own_commands = Commands(*jnp.split(rows[:, 0], [rules.max_units], axis=-1))
        trackers = jax.vmap(StockTracker.record_turn, (0, None, 0, 0))(
            trackers, rules, observations, own_commands
        )
        errors = {name: jnp.abs(estimate - stock).sum(axis=1).mean() for name, estimate in estimates.items()}
        return (step(rules, state, Action.from_rows(rows.T, rules.max_units)), trackers), errors

    state = reset(rules, [game.seed for game in recordings])
    trackers = jax.vmap(lambda _: StockTracker.create(rules))(seats)
    _, errors = jax.lax.scan(play_step, (state, trackers), commands)
    for name, error in errors.items():
        print(f"Absolute error of {name}, summed over products: {error.mean():.1f} items")

    observation = index_tree(observe_seat_batch(rules, state, seats), 0)
    agents, key = [load_agent("script")] * 2, jax.random.key(0)
    for label in ("First call", "Second call"):
        start_time = time.process_time()
        jax.block_until_ready(
            play_rollouts(rules, sample_states(rules, observation, key, samples), agents, key)
        )
        print(
            f"{label}: {samples} whole games of script in {time.process_time() - start_time:.1f} CPU seconds"
        )


if __name__ == "__main__":
    tyro.cli(main)
