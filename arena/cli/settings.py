"""The settings of matches. This module does not import JAX, so that `--help` is fast."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta

DEFAULT_GAME_COUNT = 128
RECORDED = "recorded"  # the name of the agent that repeats the replaced player's own recording


@dataclass(frozen=True)
class MatchSettings:
    """Which farm games to play: fresh seeds, or recorded games."""

    games: int | None = None
    """Number of games: by default 128 fresh ones, or all recorded ones. Each fresh seed is played twice, once
    from each seat, so 8 games use 4 seeds."""
    seed: int | None = None
    """The first fresh seed, 0 by default; the others count up from it."""
    ghosts: tuple[Path, ...] = ()
    """Play in recorded games instead: files, directories, archives or datasets."""
    player: str | None = None
    """The recorded player whose seat is taken. Games without that player are skipped."""
    from_day: int = 0
    """Replay each recording until this day, and take over there."""
    from_step: int = 0
    """Replay each recording until this step, at any hour of a day, and take over there."""
    configuration: str = "{}"
    """Official keys as a JSON object, for rules other than the defaults. Recorded games keep their own."""
    luck: Literal["pinned", "official"] | None = None
    """Fix shops and weeds beforehand, or draw them as the official engine does, where they depend on play.
    Pinned by default for recorded games, `compare`, `league` and `variance`."""
    policy: tuple[str, ...] = ()
    """The classes that runs of your own models need, each as module:Class or path/to/file.py:Class."""
    time_bank: Annotated[float, Meta(ge=0, le=1e6)] = 60.0
    """Seconds that a Python agent may use in a game beyond 1 per turn. Less detects a hang sooner."""
    save: Path | None = None
    """A directory to save games in, as Kaggle replays of up to about 32 MB each."""
    save_games: tuple[int | Literal["losses", "flips"], ...] = (0,)
    """Which games to save: indices, from 0, in each match; `losses`, those that the first agent lost; or in
    `compare`, `flips`, both versions of those whose outcome differs."""
    save_limit: Annotated[int, Meta(ge=1)] | None = None
    """The most losses or flips to save, worst first; 10 by default."""
    logs: Path | None = None
    """A directory for each Python agent's output and traceback: one file of up to 1 MiB for each game."""
