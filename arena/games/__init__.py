"""Playing fixtures between any two players: JAX agents, the planner, Kaggle submissions or recordings.

A match passes through the modules of this package in this order:

1. `play`, here, validates its arguments, and `ghost_extraction` turns any recordings into ghosts.
2. `scheduling` splits the fixtures into blocks, which are batches of games, and runs them on threads.
3. `rollout` plays one block. It gets commands from the `controllers`, one for each player, and recorded
   commands and pinned weeds from `day_inputs`.
4. `match_step` holds the compiled functions, which call the engine's step and fill the `ledger`.
5. `results` stores each finished block in one `MatchResults`.

Terms: a player's *side* is 0 if it is the `first` argument of `play` and 1 if it is the `second`. Its *seat*
is the engine's player index, which each fixture assigns. A *game index* refers to the list of fixtures, and
a *batch index* to the arrays of one block.
"""

from collections.abc import Sequence

import jax

from verdax.arena.fixtures import Fixture
from verdax.arena.games.callbacks import BlockCallback, CallbackFactory, ProgressCallback, adapt_callbacks
from verdax.arena.games.ghost_extraction import attach_ghosts
from verdax.arena.games.match_step import reload_agents
from verdax.arena.games.players import Player, RecordedPlayer
from verdax.arena.games.results import MatchResults
from verdax.arena.games.scheduling import play_fixtures
from verdax.envs.common.errors import VerdaxError

__all__ = [
    "BlockCallback",
    "CallbackFactory",
    "MatchResults",
    "Player",
    "RecordedPlayer",
    "attach_ghosts",
    "play",
]


def play(
    first: Player,
    second: Player,
    fixtures: Sequence[Fixture],
    callback_factory: CallbackFactory | None = None,
    on_progress: ProgressCallback | None = None,
    *,
    fuse_agents: bool | None = None,
    record_ledger: bool = False,
) -> MatchResults:
    """Play `first` against `second` in each of `fixtures`. A player's failure affects only that game.

    Under `jax.distributed` every host must make the same call. The hosts divide the games between them,
    unless there is a `callback_factory`.

    Args:
        first: The player that takes each fixture's `seat`.
        second: Its opponent.
        fixtures: The games, from `fresh_fixtures` or `recorded_fixtures`.
        callback_factory: Creates a callback that receives every step of a block, as `ReplayFiles` does.
        on_progress: Receives the number of finished games and the total, after each block.
        fuse_agents: Whether JAX agents and the engine compile into one program that plays a day per call.
            The results are the same either way. By default it is true except on a CPU, where compiling
            for each pair of agents costs more than the saved calls.
        record_ledger: Whether the results have a `ledger` of all trades, which `Breakdown.of` needs. It
            takes 10 kB per game of 30 days.
    """
    players = first, second
    _check_arguments(players, fixtures)
    reload_agents()
    if fuse_agents is None:
        fuse_agents = jax.default_backend() != "cpu"
    if RecordedPlayer.VERBATIM not in players:
        fixtures = attach_ghosts(fixtures)
    create_hooks = None if callback_factory is None else adapt_callbacks(callback_factory)
    return play_fixtures(
        players, fixtures, create_hooks, on_progress, fuse_agents=fuse_agents, record_ledger=record_ledger
    )


def _check_arguments(players: tuple[Player, Player], fixtures: Sequence[Fixture]) -> None:
    if not fixtures:
        raise VerdaxError("`fixtures` is empty; play at least one game")
    for parameter, player in zip(("first", "second"), players, strict=True):
        if isinstance(player, str):
            raise VerdaxError(
                f"{parameter}={player!r} is a name; `verdax.arena.load_player` returns its player"
            )
    has_recorded_player = any(isinstance(player, RecordedPlayer) for player in players)
    if has_recorded_player and not all(fixture.recording for fixture in fixtures):
        raise VerdaxError("The player `recorded` needs recorded games; give --ghosts and --player")
