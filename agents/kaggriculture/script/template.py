"""Extraction of a build plan from recorded games."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from verdax.agents.kaggriculture.script.files import load_shipped_parameters
from verdax.agents.kaggriculture.script.parameters import NEVER, PLAN_DAYS, BuildPlan, Heuristics
from verdax.agents.kaggriculture.script.yield_tables import IS_ANIMAL, KIND_COUNT
from verdax.envs.common.errors import VerdaxError
from verdax.envs.kaggriculture.bitfields import KIND
from verdax.envs.kaggriculture.catalog import QUADRANTS
from verdax.envs.kaggriculture.replays.recordings import Recording, replay_states
from verdax.envs.kaggriculture.state import State


def extract_plan(games: Sequence[Recording], seats: Sequence[int] | None = None) -> BuildPlan:
    """Return the mean farm of `games` at the end of each day, and the median time of each land purchase.

    `seats` selects the player in each game. By default it is the one who ended with more money.
    """
    land_days, daily_counts = [], []
    for game_index, states in replay_states(games):
        seat = int(states[-1].money.argmax()) if seats is None else seats[game_index]
        turns_per_day = games[game_index].configuration.turns_per_day
        land_days.append(_get_land_days(states, seat, turns_per_day))
        daily_counts.append(_count_at_day_ends(states, seat, turns_per_day))
    is_day_played = ~np.isnan(daily_counts).all(axis=(0, 2))
    if not is_day_played.any():
        raise VerdaxError(f"A build plan needs a game that lasts a whole day, and none of {len(games)} does")
    means: Any = np.nanmean(np.array(daily_counts, np.float32)[:, is_day_played], axis=0)
    means = np.pad(means, ((0, PLAN_DAYS - len(means)), (0, 0)), mode="edge")
    land: Any = np.quantile(np.array(land_days, np.float32), 0.5, axis=0, method="lower")
    return BuildPlan(land=land, hands=means[:, KIND_COUNT], stock=means[:, :KIND_COUNT])


def get_template_heuristics() -> Heuristics:
    """Return the shipped heuristics with a plan weight that applies all season and to every kind."""
    changes: dict[str, Any] = {
        "plan_weight": np.float32(2),
        "plan_weight_by_kind": np.where(IS_ANIMAL, 4, 1).astype(np.float32),
    }
    return load_shipped_parameters().heuristics._replace(**changes)


def _get_land_days(states: Sequence[State], seat: int, turns_per_day: int) -> list[float]:
    quadrant_counts = np.array([state.quadrants[seat] for state in states])
    # The order was given one step before the state that shows the land.
    steps = np.searchsorted(quadrant_counts, range(2, len(QUADRANTS) + 1)) - 1
    return [step / turns_per_day if step + 1 < len(states) else NEVER for step in steps]


def _count_at_day_ends(
    states: Sequence[State], seat: int, turns_per_day: int
) -> Float[np.ndarray, "day kind+1"]:
    """Count the tiles of each kind, and then the hands, at each day's last hour; NaN after the game ends."""
    counts = np.full((PLAN_DAYS, KIND_COUNT + 1), np.nan)
    for row, state in zip(counts, states[turns_per_day - 1 :: turns_per_day], strict=False):
        row[:KIND_COUNT] = np.bincount(KIND.get(state.tiles[:, seat]), minlength=KIND_COUNT)[:KIND_COUNT]
        row[KIND_COUNT] = state.units[seat] - 1
    return counts
