"""Finding a player in recorded games by its name."""

import unicodedata
from collections.abc import Sequence

from verdax.envs.common.errors import VerdaxError
from verdax.envs.kaggriculture.replays.recordings import Recording, describe_players


def find_player_seats(recording: Recording, player: str) -> list[int]:
    """Return the seats of `recording` whose player has the name `player`."""
    expected_name = _normalize_name(player)
    return [seat for seat, name in enumerate(recording.players) if _normalize_name(name) == expected_name]


def create_unknown_player_error(recordings: Sequence[Recording], player: str | None) -> VerdaxError:
    """Return the error for a `player` that is in none of `recordings`. It lists their players."""
    return VerdaxError(f"No game has the player {player!r}; {describe_players(recordings)}")


def _normalize_name(name: str) -> str:
    """Compose accents with their letters, since a stored name and a typed one may differ in that."""
    return unicodedata.normalize("NFC", name)
