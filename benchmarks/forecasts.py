"""The accuracy of the hybrid k-NN agent's forecast, in games of plain k-NN, which ignores its alarms."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import msgspec
import numpy as np
from jax import Array
from jaxtyping import Bool

from verdax.agents.kaggriculture.knn.agent import HybridTapeAgent, TapeAgent
from verdax.agents.kaggriculture.knn.forecast import ForecastSummary, has_unfilled_purchase
from verdax.arena.fixtures import Fixture
from verdax.arena.games import MatchResults, Player, play
from verdax.arena.games.match_step import StepRecord, act, init_agent_memory
from verdax.envs.common.trees import index_tree
from verdax.envs.kaggriculture.bitfields import AMOUNT
from verdax.envs.kaggriculture.engine.rules import Rules
from verdax.envs.kaggriculture.state import State


class Alarms(msgspec.Struct):
    """Counts of the forecasts of one kind of event."""

    raised: int  # the event was predicted
    false: int  # it was predicted, and did not occur within the window
    missed: int  # it occurred, and was not predicted

    @classmethod
    def from_flags(
        cls, predicted: Bool[np.ndarray, " forecast"], actual: Bool[np.ndarray, " forecast"]
    ) -> "Alarms":
        """Count the `predicted` events against the `actual` ones."""
        return cls(int(predicted.sum()), int((predicted & ~actual).sum()), int((actual & ~predicted).sum()))


class ForecastQuality(msgspec.Struct):
    """Mean absolute errors at the end of the forecast window, and the counts of alarms."""

    forecasts: int
    cash_error: float  # dollars
    cash_change: float  # the error of predicting no change, as a baseline
    shed_error: float  # items, summed over their kinds
    shed_change: float  # the baseline for `shed_error`
    shortage: Alarms  # a purchase is not filled
    overflow: Alarms  # goods are destroyed


class _ForecastSamples(NamedTuple):
    """Each array has one row per forecast."""

    initial: ForecastSummary  # at the start of the window
    predicted: ForecastSummary
    actual: ForecastSummary


def measure_forecasts(
    hybrid: HybridTapeAgent, opponent: Player, fixtures: Sequence[Fixture]
) -> ForecastQuality:
    """Score the forecasts of `hybrid` in games against `opponent`. `fixtures` must start at day 0.

    There is one forecast for each turn whose window ends within the season.
    """
    block_samples: list[_ForecastSamples] = []

    def create_callback(rules: Rules, game_indices: list[int]) -> _ForecastCallback:
        return _ForecastCallback(
            hybrid.bind_rules(rules), [fixtures[game] for game in game_indices], block_samples
        )

    play(TapeAgent(hybrid.tape_index, hybrid.rules), opponent, fixtures, create_callback)
    initial, predicted, actual = jax.tree.map(lambda *arrays: np.concatenate(arrays), *block_samples)
    return ForecastQuality(
        forecasts=len(actual.money),
        cash_error=np.abs(predicted.money - actual.money).mean().item(),
        cash_change=np.abs(initial.money - actual.money).mean().item(),
        shed_error=np.abs(predicted.shed - actual.shed).sum(axis=1).mean().item(),
        shed_change=np.abs(initial.shed - actual.shed).sum(axis=1).mean().item(),
        shortage=Alarms.from_flags(predicted.shortage, actual.shortage),
        overflow=Alarms.from_flags(predicted.overflow, actual.overflow),
    )


class _ForecastCallback:
    """A `BlockCallback` that runs `hybrid` on every state, and appends its samples to `block_samples`.

    The hybrid's corrected commands are discarded, so it follows the same tape as the player.
    """

    def __init__(
        self, hybrid: HybridTapeAgent, fixtures: list[Fixture], block_samples: list[_ForecastSamples]
    ) -> None:
        self._hybrid, self._fixtures, self._block_samples = hybrid, fixtures, block_samples
        self._memory: Any = None
        self._predictions: list[ForecastSummary] = []  # by step
        self._outcomes: list[ForecastSummary] = []  # by step; the flags are those of the transition to it

    def on_step(self, step: int, state: State, record: StepRecord | None) -> None:
        hybrid, game_count = self._hybrid, len(self._fixtures)
        padded_fixtures = self._fixtures + self._fixtures[-1:] * (len(state.step) - game_count)
        seats = np.array([fixture.seat for fixture in padded_fixtures], np.int32)
        if step == 0:
            memory = init_agent_memory(hybrid.rules, hybrid, state, seats)
            self._memory = hybrid.exclude_games(
                memory, [fixture.recorded_seed for fixture in padded_fixtures]
            )
        self._memory, _ = act(hybrid.rules, hybrid, self._memory, state, seats)
        self._predictions.append(index_tree(jax.device_get(self._memory.forecast), slice(game_count)))

        def select_player(array: Array) -> Any:
            return np.asarray(array)[..., seats[:game_count], np.arange(game_count)]

        shortage: Any = np.zeros(game_count, bool)
        overflow: Any = np.zeros(game_count, bool)
        if record is not None:
            orders = select_player(record.commands)[hybrid.rules.max_units :]
            executed_orders = select_player(record.executed)[hybrid.rules.max_units :]
            shortage = has_unfilled_purchase(orders, AMOUNT.get(executed_orders))
            overflow = select_player(record.destroyed) > 0
        money, shed = select_player(state.money), select_player(state.shed).T
        self._outcomes.append(ForecastSummary(money, shed, shortage, overflow))

    def on_block_end(self, results: MatchResults) -> None:
        window = self._hybrid.window

        def shift_to_window_end(values: np.ndarray) -> np.ndarray:
            """Return each value `window` steps later, or for a flag, whether it is set in those steps."""
            if values.dtype != bool:
                return values[window:]
            counts = values.cumsum(axis=0)
            return counts[window:] > counts[:-window]

        outcomes = jax.tree.map(lambda *steps: np.stack(steps), *self._outcomes)
        predictions = jax.tree.map(lambda *steps: np.stack(steps), *self._predictions)
        samples = _ForecastSamples(
            initial=index_tree(outcomes, slice(-window)),
            predicted=index_tree(predictions, slice(-window)),
            actual=jax.tree.map(shift_to_window_end, outcomes),
        )
        self._block_samples.append(jax.tree.map(np.concatenate, samples))  # merges the step and game axes
