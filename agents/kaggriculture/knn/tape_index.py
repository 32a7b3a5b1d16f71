"""One player's recorded seats, as searchable arrays on the device."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import struct
from jax import Array
from jaxtyping import Int, UInt

from verdax.agents.kaggriculture.knn.features import (
    LayoutFeatures,
    StockFeatures,
    extract_layout_features,
    extract_stock_features,
)
from verdax.envs.common.errors import VerdaxError
from verdax.envs.kaggriculture.bitfields import AMOUNT, ITEM, KIND, OP, BitField
from verdax.envs.kaggriculture.catalog import PRODUCTS, Trade
from verdax.envs.kaggriculture.engine.mt19937 import split_seeds
from verdax.envs.kaggriculture.engine.rules import Rules
from verdax.envs.kaggriculture.labels import LabelledGame, lessons
from verdax.envs.kaggriculture.observation import OWN, Observation
from verdax.envs.kaggriculture.replays.players import create_unknown_player_error, find_player_seats
from verdax.envs.kaggriculture.replays.recordings import Recording
from verdax.envs.kaggriculture.replays.sources import log_skipped_input

# A waypoint is one packed integer per unit and step.
TARGET_TILE = BitField(0, 14)
CURRENT_KIND = BitField(14, 4)  # of the tile on which the unit stands
TURNS_TO_JOB = BitField(18, 12)  # until the unit's next job; saturates


class TapeDimensions(NamedTuple):
    """The sizes that tapes must share to be interchangeable."""

    board_size: int
    turns_per_day: int
    slot_count: int
    step_count: int

    @classmethod
    def from_recording(cls, recording: Recording) -> "TapeDimensions":
        """Read the dimensions of `recording`."""
        configuration = recording.configuration
        return cls(
            board_size=configuration.board_size,
            turns_per_day=configuration.turns_per_day,
            slot_count=configuration.max_market_orders_per_turn,
            step_count=len(recording.commands),
        )

    def __str__(self) -> str:
        return (
            f"boardSize {self.board_size}, turnsPerDay {self.turns_per_day}, "
            f"{self.slot_count} order slots and {self.step_count} steps"
        )


class TapeFeatures(NamedTuple):
    """The search keys. The tape is the last axis, so that a comparison with all tapes vectorizes."""

    layouts: LayoutFeatures  # for each day
    stocks: StockFeatures  # for each step
    history_hashes: UInt[Array, "step tape"]  # of all the units' positions and jobs since the day start


class TapeActions(NamedTuple):
    """What was done at each step of each tape."""

    waypoints: Int[Array, "tape step unit"]
    jobs: Int[Array, "tape step unit"]  # PASS while the unit walks
    orders: Int[Array, "tape step slot"]
    opponent_sales: Int[Array, "tape step product"]  # minus its purchases


class TapeIndex(struct.PyTreeNode):
    """The features and actions of all tapes of one player."""

    dimensions: TapeDimensions = struct.field(pytree_node=False)
    seeds: UInt[Array, "3 tape"]  # of the games; read only by `exclude_games`
    features: TapeFeatures
    actions: TapeActions

    @property
    def tape_count(self) -> int:
        """The number of tapes."""
        return self.seeds.shape[-1]

    def check_rules(self, rules: Rules) -> None:
        """Raise `VerdaxError` unless the tapes have the sizes of `rules`, and at least as many steps."""
        game = TapeDimensions(
            rules.board_size, int(rules.turns_per_day), rules.max_orders, int(rules.last_step)
        )
        if game._replace(step_count=max(game.step_count, self.dimensions.step_count)) != self.dimensions:
            raise VerdaxError(f"Tapes with {self.dimensions} cannot play a game with {game}")


class StepFeatures(NamedTuple):
    """What the index takes from each recorded observation."""

    layout: LayoutFeatures
    stock: StockFeatures
    positions: Int[Array, " unit"]
    current_kinds: Int[Array, " unit"]  # of the tiles at `positions`


def build_tape_index(recordings: Sequence[Recording], player: str) -> TapeIndex:
    """Index a tape for each seat of `player` in `recordings`.

    Seats that crashed, and games whose dimensions are not the most common, are skipped with a warning.
    """
    seats_by_game = _find_usable_seats(recordings, player)
    games = list(seats_by_game)
    dimensions, max_units = TapeDimensions.from_recording(games[0]), max(game.max_units for game in games)
    tapes = {
        (labelled.game_index, seat): _build_tape(labelled, seat, dimensions.turns_per_day, max_units)
        for labelled in lessons(games, extract_step_features)
        for seat in seats_by_game[games[labelled.game_index]]
    }
    keys = sorted(tapes)
    features, actions = zip(*(tapes.pop(key) for key in keys), strict=True)
    tape_index = TapeIndex(
        dimensions=dimensions,
        seeds=split_seeds([games[game_index].seed for game_index, _ in keys]),
        features=jax.tree.map(
            lambda *rows: np.ascontiguousarray(np.moveaxis(np.stack(rows), 0, -1)), *features
        ),
        actions=jax.tree.map(lambda *rows: np.stack(rows), *actions),
    )
    return jax.device_put(tape_index)


def extract_step_features(observation: Observation) -> StepFeatures:
    """Extract what the index stores from the unbatched `observation`."""
    positions = observation.positions[OWN]
    return StepFeatures(
        layout=extract_layout_features(observation),
        stock=extract_stock_features(observation),
        positions=positions,
        current_kinds=KIND.get(observation.tiles[OWN, positions]),
    )


def _find_usable_seats(recordings: Sequence[Recording], player: str) -> dict[Recording, list[int]]:
    games = [game for game in recordings if find_player_seats(game, player)]
    if not games:
        raise create_unknown_player_error(recordings, player)
    [(expected, _)] = Counter(map(TapeDimensions.from_recording, games)).most_common(1)
    seats_by_game = {}
    for game in games:
        if (dimensions := TapeDimensions.from_recording(game)) != expected:
            log_skipped_input(f"{game.name}: it has {dimensions}, but most tapes have {expected}")
        elif seats := [seat for seat in find_player_seats(game, player) if game.crashes[seat] is None]:
            seats_by_game[game] = seats
        else:
            log_skipped_input(f"{game.name}: {player!r} crashed in it")
    if not seats_by_game:
        raise VerdaxError(f"No game of {player!r} can be used as a tape")
    return seats_by_game


def _build_tape(
    game: LabelledGame, seat: int, turns_per_day: int, max_units: int
) -> tuple[TapeFeatures, TapeActions]:
    """Build one tape as host arrays, without the tape axis."""
    features, labels = jax.tree.map(lambda array: array[:, seat], (game.features, game.labels))
    jobs = labels.jobs * (labels.targets == features.positions)
    steps = np.arange(len(jobs), dtype=np.int32)[:, None]
    next_job_steps = np.minimum.accumulate(np.where(jobs != 0, steps, len(jobs))[::-1])[::-1]
    turns_to_job = np.minimum(next_job_steps - steps, TURNS_TO_JOB.max_value)
    waypoints = labels.targets | CURRENT_KIND.pack(features.current_kinds) | TURNS_TO_JOB.pack(turns_to_job)

    # Copies, since a view would keep the arrays of its whole block of games in memory.
    layouts = jax.tree.map(lambda array: array[::turns_per_day].copy(), features.layout)
    stocks = jax.tree.map(np.copy, features.stock)
    history_hashes: Any = _hash_unit_history(features.positions, jobs, features.stock.units, turns_per_day)
    opponent_sales: Any = _sum_net_sales(np.asarray(game.labels.orders[:, 1 - seat]))
    padding = (0, 0), (0, max_units - jobs.shape[1])
    padded_waypoints: Any = np.pad(waypoints, padding)
    padded_jobs: Any = np.pad(jobs, padding)
    actions = TapeActions(padded_waypoints, padded_jobs, labels.orders.copy(), opponent_sales)
    return TapeFeatures(layouts, stocks, history_hashes), actions


def _hash_unit_history(
    positions: Int[np.ndarray, "step unit"],
    jobs: Int[np.ndarray, "step unit"],
    unit_counts: Int[np.ndarray, " step"],
    turns_per_day: int,
) -> UInt[np.ndarray, " step"]:
    """Hash the `positions` and `jobs` between the day start and each step, as a sum with random weights."""
    steps, unit_indices = np.arange(len(jobs)), np.arange(jobs.shape[1])
    shape = len(unit_indices), 2, len(steps)
    weights = np.random.default_rng(0).integers(2**32, size=shape, dtype=np.uint32).T
    position_hashes = ((positions + 1) * (unit_indices < unit_counts[:, None]) * weights[:, 0]).sum(axis=1)
    job_hashes = (jobs * weights[:, 1]).sum(axis=1)
    prefix_hashes = np.cumsum(position_hashes + job_hashes) - job_hashes  # without the step's own jobs
    return (prefix_hashes - prefix_hashes[steps - steps % turns_per_day]).astype(np.uint32)


def _sum_net_sales(orders: Int[np.ndarray, "step slot"]) -> Int[np.ndarray, "step product"]:
    signs = (OP.get(orders) == Trade.SELL) * 1 - (OP.get(orders) == Trade.BUY_PRODUCT)
    sales = np.zeros((len(orders), ITEM.max_value + 1), np.int16)
    np.add.at(
        sales, (np.arange(len(orders))[:, None], ITEM.get(orders)), np.int16(signs * AMOUNT.get(orders))
    )
    return sales[:, : len(PRODUCTS)]
