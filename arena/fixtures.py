"""The games of a match: fresh seeds, or recorded games in which a player takes over one seat."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from verdax.agents.kaggriculture.ghosts import Ghosts
from verdax.envs.common.errors import VerdaxError
from verdax.envs.kaggriculture.catalog import PLAYER_COUNT
from verdax.envs.kaggriculture.configuration import Configuration
from verdax.envs.kaggriculture.engine.mt19937 import check_seed
from verdax.envs.kaggriculture.luck import Luck, make_unpinned_luck, pinned_luck
from verdax.envs.kaggriculture.replays.players import create_unknown_player_error, find_player_seats
from verdax.envs.kaggriculture.replays.recordings import Recording
from verdax.envs.kaggriculture.replays.sources import log_skipped_input, reject_input

MAX_GAMES = 1_000_000


@dataclass(frozen=True, eq=False)
class Fixture:
    """The specification of one game, without its players."""

    seed: int
    seat: int  # the seat of the first player
    configuration: Configuration
    pinned: bool  # whether shops and weeds are fixed in advance, rather than drawn during play as officially
    recording: Recording | None = None
    ghosts: Ghosts | None = field(default=None, repr=False)  # extracted from `recording` by `attach_ghosts`
    takeover_step: int = 0  # until this step, both seats follow `recording`
    original_index: int | None = None  # its game index in a larger match, if it was selected from one

    @property
    def name(self) -> str:
        """A label for messages."""
        return self.recording.name if self.recording else f"seed {self.seed}, seat {self.seat}"

    @property
    def recorded_seed(self) -> int | None:
        """The seed if the game is recorded. An agent that holds recordings must exclude that seed's."""
        return self.seed if self.recording else None

    @property
    def recorded_unit_count(self) -> int:
        """The number of unit rows in the recorded commands. Ghosts extracted together share the largest."""
        if self.ghosts:
            return self.ghosts.commands.shape[-1] - self.configuration.max_market_orders_per_turn
        return self.recording.max_units if self.recording else 0

    def get_display_index(self, game: int) -> int:
        """Return the index that names the replay and the logs of this fixture, played at index `game`."""
        return game if self.original_index is None else self.original_index

    def get_luck(self) -> Luck:
        """Return the shops and weeds. Pinned ones come from the recording if known, else from the seed."""
        if not self.pinned:
            return make_unpinned_luck(self.configuration)
        seed_luck = pinned_luck(self.configuration, self.seed)
        source = self.ghosts or self.recording
        if source and source.luck:
            return source.luck.fill_unpinned(seed_luck)
        return seed_luck

    def with_recorded_luck(self) -> "Fixture":
        """Return a copy that is pinned only if its recording was."""
        return replace(self, pinned=bool(self.recording and self.recording.luck))


def check_game_source(recorded: bool, seed: int | None = None, player: str | None = None) -> None:
    """Raise if `seed` is given for `recorded` games, or `player` for fresh ones."""
    if recorded and seed is not None:
        raise VerdaxError(f"Recorded games have their own seeds; drop --seed {seed}")
    if player is not None and not recorded:
        raise VerdaxError(
            f"--player needs recorded games in which to find {player!r}; give them with --ghosts"
        )


def fresh_fixtures(
    games: int, seed: int = 0, pinned: bool = False, configuration: Mapping[str, Any] | None = None
) -> list[Fixture]:
    """Create `games` fixtures on consecutive seeds from `seed`, with each seed played from both seats.

    With `pinned`, shops and weeds depend on the seed alone. `configuration` takes the official keys,
    of which `seed` may only repeat the argument.
    """
    if not 1 <= games <= MAX_GAMES:
        raise VerdaxError(f"`games` must select at least one game and at most {MAX_GAMES:,}, not {games:,}")
    check_seed(seed)
    check_seed(seed + (games - 1) // PLAYER_COUNT)
    parsed_configuration = Configuration.parse(configuration)
    if configuration and configuration.get("seed") not in (None, seed):
        raise VerdaxError(
            f"configuration sets seed to {configuration['seed']!r}, but the first seed is {seed}; "
            "remove the key and use --seed"
        )
    return [
        Fixture(seed + game // PLAYER_COUNT, game % PLAYER_COUNT, parsed_configuration, pinned)
        for game in range(games)
    ]


def create_single_seat_fixtures(
    games: int, seed: int = 0, pinned: bool = False, configuration: Mapping[str, Any] | None = None
) -> list[Fixture]:
    """Create `games` fixtures on consecutive seeds from `seed`, one per seed, with alternating seats.

    The two seatings of a seed are strongly correlated, so this gives more information per game.
    """
    both_seatings = fresh_fixtures(PLAYER_COUNT * games, seed, pinned, configuration)
    return [both_seatings[PLAYER_COUNT * game + game % PLAYER_COUNT] for game in range(games)]


def recorded_fixtures(
    recordings: Sequence[Recording],
    player: str | None,
    pinned: bool = True,
    from_day: int = 0,
    *,
    from_step: int = 0,
    configuration: Mapping[str, Any] | None = None,
) -> list[Fixture]:
    """Create a fixture for each of `recordings` in which `player` took part.

    Args:
        recordings: The games, from `load_games`.
        player: The recorded player whose seat the first player takes; seat 0 if it had both. None selects
            seat 0 of every game.
        pinned: Whether the recorded shops and weeds are kept, whatever the players now do.
        from_day: The day on which the players take over from the recording. A game that ends earlier is
            skipped with a warning, unless that leaves none.
        from_step: Instead of `from_day`, the `step` of the first observation on which the players act.
        configuration: Official keys and their expected values. A recorded game keeps its own
            configuration, so a different value raises `VerdaxError`.
    """
    check_takeover(from_day, from_step)
    selected = [
        (recording, seats[0])
        for recording in recordings
        if (seats := [0] if player is None else find_player_seats(recording, player))
    ]
    if not selected:
        raise create_unknown_player_error(recordings, player)
    if configuration:
        check_recorded_configuration([recording for recording, _ in selected], configuration)

    fixtures, skip_messages = [], []
    for recording, seat in selected:
        turns_per_day, last_step = recording.configuration.turns_per_day, len(recording.commands) - 1
        takeover_step = from_step or from_day * turns_per_day
        if takeover_step <= max(last_step, 0):
            fixtures.append(
                Fixture(recording.seed, seat, recording.configuration, pinned, recording, None, takeover_step)
            )
        elif from_step:
            skip_messages.append(
                f"{recording.name}: from_step must be in steps 0 to {last_step}, not {from_step}"
            )
        else:
            skip_messages.append(
                f"{recording.name}: from_day must be in days 0 to {last_step // turns_per_day}, "
                f"not {from_day}"
            )
    for message in skip_messages:
        reject_input(message, not fixtures, log_skipped_input)
    return fixtures


def check_takeover(from_day: int, from_step: int) -> None:
    """Raise if `from_day` or `from_step` is negative, or if both are given."""
    for unit, value in ("day", from_day), ("step", from_step):
        if value < 0:
            raise VerdaxError(f"from_{unit} must be at least 0: there is no {unit} {value} to take over from")
    if from_day and from_step:
        raise VerdaxError(f"Give either from_day ({from_day}) or from_step ({from_step}), not both")


def check_recorded_configuration(recordings: Sequence[Recording], configuration: Mapping[str, Any]) -> None:
    """Raise if a key of the official `configuration` has a different value in any of `recordings`."""

    def resolve_values(parsed: Configuration, seed: int | None) -> dict[str, Any]:
        return parsed.to_official() | {"marketParams": parsed.resolve_market_params(), "seed": seed}

    expected = resolve_values(Configuration.parse(configuration), configuration.get("seed"))
    given_keys = [key for key, value in configuration.items() if value is not None]
    for recording in recordings:
        recorded = resolve_values(recording.configuration, recording.seed)
        for key in given_keys:
            if recorded.get(key) != expected[key]:
                value = recording.configuration.market_params if key == "marketParams" else recorded.get(key)
                raise VerdaxError(
                    f"configuration sets {key} to {configuration[key]}, but {recording.name} was recorded "
                    f"with {value}; a recorded game keeps its own configuration"
                )
