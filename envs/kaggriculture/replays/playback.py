"""Reset and step for a batch of recordings, with their pinned luck and their credit."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Int

from verdax.envs.kaggriculture import engine
from verdax.envs.kaggriculture.catalog import PLAYER_COUNT
from verdax.envs.kaggriculture.engine.rules import Rules
from verdax.envs.kaggriculture.luck import Luck, make_unpinned_luck
from verdax.envs.kaggriculture.replays.credit import collect_debt, lend_money
from verdax.envs.kaggriculture.state import Action, Report, State

if TYPE_CHECKING:
    from verdax.envs.kaggriculture.replays.recordings import Recording


class PlaybackConditions(NamedTuple):
    """How a batch of games departs from the official rules."""

    weeds: Int[Array, "day tile player game"]
    on_credit: Bool[Array, " game"]  # whether the players may borrow
    debt: Int[Array, "player game"]


class Playback(NamedTuple):
    """The state of a batch of games that are being replayed."""

    state: State
    conditions: PlaybackConditions | None  # None for official games, whose program then omits them

    @classmethod
    def from_recordings(cls, rules: Rules, games: Sequence["Recording"]) -> "Playback":
        """Return the initial state of `games`, which all have `rules`."""
        seeds = [game.seed for game in games]
        if all(game.is_official for game in games):
            return cls(engine.reset(rules, seeds), conditions=None)
        luck = stack_recorded_luck(games)
        conditions = PlaybackConditions(
            weeds=jnp.asarray(luck.weeds),
            on_credit=jnp.array([game.on_credit for game in games]),
            debt=jnp.zeros((PLAYER_COUNT, len(games)), jnp.int32),
        )
        return cls(engine.reset(rules, seeds, luck.shops), conditions)

    def step(self, rules: Rules, action: Action) -> tuple["Playback", Report]:
        """Apply `action` under `rules`, and return the next playback state and the step's report."""
        if self.conditions is None:
            state, report = engine.step_with_report(rules, self.state, action)
            return Playback(state, conditions=None), report
        weeds, on_credit, debt = self.conditions
        action = action.replace(weeds=weeds[self.state.day.max()])  # a game with a fault stays on its day
        state, report = engine.step_with_report(rules, lend_money(self.state, on_credit), action)
        state, debt = collect_debt(state, on_credit, debt)
        return Playback(state, PlaybackConditions(weeds, on_credit, debt)), report


def stack_recorded_luck(games: Sequence["Recording"]) -> Luck:
    """Stack the luck of `games`, which must share a configuration, along a new last axis."""
    luck_by_game = [game.luck or make_unpinned_luck(game.configuration) for game in games]
    return Luck(*(np.stack(arrays, axis=-1) for arrays in zip(*luck_by_game, strict=True)))
