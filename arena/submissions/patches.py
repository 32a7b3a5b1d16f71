"""The changes in each game's observation, which are several times faster to send than the whole of it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from verdax.arena.submissions.observations import ObservationPatches
from verdax.envs.kaggriculture import official
from verdax.envs.kaggriculture.catalog import PLAYER_COUNT
from verdax.envs.kaggriculture.configuration import Configuration
from verdax.envs.kaggriculture.state import State


class _GameView:
    """One game of a batched state. A field is sliced only when it is read."""

    def __init__(self, state: State, game_index: int) -> None:
        self._state, self._game_index = state, game_index

    def __getattr__(self, name: str) -> np.ndarray:
        return getattr(self._state, name)[..., self._game_index]


def compute_patches(
    previous: State | None,
    state: State,
    seats: Sequence[int],
    game_indices: Sequence[int],
    configuration: Configuration,
) -> dict[int, ObservationPatches]:
    """Return the patches that update the observation of `seats[i]`, for each i in `game_indices`.

    `previous` and `state` are batches on the host, one step apart, and these games are all at the same step.
    `previous` is None on the first turn. Each game's first patch is to the root of its observation.
    """
    games: dict[int, Any] = {index: _GameView(state, index) for index in game_indices}
    step, day, hour = (int(values[game_indices[0]]) for values in (state.step, state.day, state.hour))
    # A night changes most values, and prices are first rounded in step 1.
    if previous is None or hour == 0 or step == 1:
        return {
            index: [((), official.to_observation(game, seats[index], configuration))]
            for index, game in games.items()
        }

    # Masks of changes, as `[player, game]`; the market's is `[game]`.
    units_changed = state.units != previous.units
    positions_changed = (state.positions != previous.positions).any(axis=0)
    assets_changed = (state.money != previous.money) | (state.quadrants != previous.quadrants)
    farm_changed = (units_changed | positions_changed | assets_changed).tolist()
    stores_changed = (state.shed != previous.shed).any(axis=0) | (state.seeds != previous.seeds).any(axis=0)
    bags_changed = (state.bags != previous.bags).any(axis=(0, 1))
    private_changed = (units_changed | stores_changed | bags_changed).tolist()
    market_changed = (state.surplus != previous.surplus).any(axis=0).tolist()

    patches: dict[int, ObservationPatches] = {index: [((), {"step": step, "hour": hour})] for index in games}
    money, quadrants, unit_counts = state.money.tolist(), state.quadrants.tolist(), state.units.tolist()
    positions = state.positions[: max(map(max, unit_counts))].T.tolist()  # [game, player, unit]
    for index, game in games.items():
        for owner in range(PLAYER_COUNT):
            if farm_changed[owner][index]:
                unit_positions = positions[index][owner][: unit_counts[owner][index]]
                holdings = official.to_official_holdings(
                    money[owner][index], quadrants[owner][index], unit_positions, configuration.board_size
                )
                patches[index].append((("farms", owner), holdings))
        if private_changed[seats[index]][index]:
            patches[index].append((("private",), official.to_official_private(game, seats[index])))
        if market_changed[index]:
            patches[index].append((("market",), official.to_official_market(game, configuration)))

    tiles = np.asarray(state.tiles)
    changed_tiles = np.unravel_index(np.flatnonzero(tiles != previous.tiles), tiles.shape)
    for tile_index, owner, index, packed_tile in np.array([*changed_tiles, tiles[changed_tiles]]).T.tolist():
        if index in patches:
            y, x = divmod(tile_index, configuration.board_size)
            tile = official.to_official_tile(packed_tile, day, configuration.turns_per_day)
            patches[index].append((("farms", owner, "tiles", y), {x: tile}))
    return patches
