"""Random outcomes (shops and weeds) that are drawn before a game, so that they do not depend on play.

Officially one random stream serves each empty tile and then the next shop, so a single extra coop changes
the town. Pinned outcomes have the same distribution.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from verdax.envs.kaggriculture.catalog import MAX_SHOPS, NO_SHOP, PLAYER_COUNT, SHOPS
from verdax.envs.kaggriculture.configuration import Configuration
from verdax.envs.kaggriculture.state import UNPINNED


class Luck(NamedTuple):
    """One game's random outcomes. NO_SHOP and UNPINNED leave an outcome to the official draw."""

    shops: Int[np.ndarray, " shop"]  # for `reset`
    weeds: Int[np.ndarray, "day tile player"]  # for each day's `Action.weeds`

    def fill_unpinned(self, other: "Luck") -> "Luck":
        """Return these outcomes, with those of `other` wherever they are left to the official draw."""
        return Luck(
            np.where(self.shops == NO_SHOP, other.shops, self.shops),
            np.where(self.weeds == UNPINNED, other.weeds, self.weeds),
        )


def make_unpinned_luck(configuration: Configuration) -> Luck:
    """Return a `Luck` for `configuration` that leaves every outcome to the official draw."""
    weeds_shape = configuration.day_count, configuration.board_size**2, PLAYER_COUNT
    return Luck(np.full(MAX_SHOPS, NO_SHOP, np.int32), np.full(weeds_shape, UNPINNED, np.int8))


def pinned_luck(configuration: Configuration, seed: int) -> Luck:
    """Draw every shop and weed of a game under `configuration` from `seed`."""
    shops, weeds = make_unpinned_luck(configuration)
    rng = np.random.default_rng([abs(seed), seed < 0])
    return Luck(
        rng.integers(len(SHOPS), size=shops.shape, dtype=shops.dtype),
        (rng.random(weeds.shape) < configuration.weed_spawn_chance).astype(weeds.dtype),
    )
