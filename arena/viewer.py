"""Writing a recorded game as a self-contained page, with the viewer of the installed kaggle-environments."""

import json
import os
import re
import zipfile
from pathlib import Path

from verdax.arena.parity.reference import OFFICIAL_INSTALL_COMMAND, import_official_rules
from verdax.arena.replay_files import JsonObject, create_replay, create_template
from verdax.envs.common.errors import VerdaxError
from verdax.envs.common.files import check_writable, write_atomically
from verdax.envs.kaggriculture.engine.faults import check
from verdax.envs.kaggriculture.replays.loading import load_games
from verdax.envs.kaggriculture.replays.players import create_unknown_player_error, find_player_seats
from verdax.envs.kaggriculture.replays.recordings import Recording, replay_states

_HTML_SUFFIXES = ".html", ".htm"
# The viewer requests web fonts. The policy blocks every request, but not the connection that a link opens.
_CONTENT_POLICY = "default-src data: blob: 'unsafe-inline'"
_REMOTE_LINK = re.compile(r'<link [^>]*href="https://[^>]*>')


def write_viewer_page(
    source: Recording | str | os.PathLike[str],
    out: str | os.PathLike[str],
    game: int = 0,
    player: str | None = None,
    *,
    overwrite: bool = False,
) -> Path:
    """Write one game as an HTML page that plays it in the official viewer, and return the page's path.

    Args:
        source: A `Recording`, or the path of a replay, a tape, a dataset, a directory or a zip archive.
        out: The .html file to write.
        game: The index of the game in `source`.
        player: If given, `game` counts only the games of this recorded player.
        overwrite: Whether to replace an existing `out`.
    """
    output_path = Path(out)
    check_page_path(output_path, overwrite)
    viewer_html = _read_viewer()
    replay = _convert_recording(select_recording(source, game, player))
    # Without a literal `<`, no player name can end the script element.
    payload = json.dumps({"environment": replay}, separators=(",", ":")).replace("<", r"\u003c")
    policy = f'<meta http-equiv="Content-Security-Policy" content="{_CONTENT_POLICY}">'
    page = _REMOTE_LINK.sub("", viewer_html).replace("<head>", f"<head>{policy}", 1)
    head, closing_tag, body = page.rpartition("</head>")
    with write_atomically(output_path, overwrite) as file:
        file.write(f"{head}<script>window.kaggle = {payload};</script>{closing_tag}{body}".encode())
    return output_path


def check_page_path(path: Path, overwrite: bool) -> None:
    """Raise unless `path` is a writable .html file, which may exist only with `overwrite`."""
    if path.suffix.lower() not in _HTML_SUFFIXES:
        raise VerdaxError(f"{path}: the name of a viewer page must end in .html")
    check_writable(path, overwrite)


def select_recording(source: Recording | str | os.PathLike[str], game: int, player: str | None) -> Recording:
    """Return the recording at index `game` among those of `source` in which `player`, if given, took part."""
    if isinstance(source, Recording):
        all_recordings = [source]
    else:
        # Verification skips files of a directory or an archive, so it decides the indices that reports give.
        all_recordings = load_games(source, verify=Path(source).is_dir() or zipfile.is_zipfile(source))
    recordings = [entry for entry in all_recordings if player is None or find_player_seats(entry, player)]
    if not recordings:
        raise create_unknown_player_error(all_recordings, player)
    if game not in range(len(recordings)):
        raise VerdaxError(f"There is no game {game} to view; the indices are 0 to {len(recordings) - 1}")
    return recordings[game]


def _read_viewer() -> str:
    viewer_html = import_official_rules().html_renderer(None, "html")
    if "<head>" not in viewer_html:
        raise VerdaxError(f"The installed kaggle-environments has no viewer: {OFFICIAL_INSTALL_COMMAND}")
    return viewer_html


def _convert_recording(recording: Recording) -> JsonObject:
    """Return `recording` as an official replay. Raise if it has a fault or misses its recorded money."""
    ((_, states),) = replay_states([recording])
    check(states[-1], [recording.name])
    for seat, (money, recorded) in enumerate(zip(states[-1].money.tolist(), recording.rewards, strict=True)):
        if recorded not in (None, money):
            raise VerdaxError(
                f"{recording.name} cannot be shown: the money of player {seat} replays to ${money:,}, "
                f"and the file has ${recorded:,.12g}"
            )
    configuration = recording.configuration
    info = {"seed": recording.seed, "TeamNames": list(recording.players)}
    return create_replay(
        create_template(configuration), configuration, states, recording.commands, recording.crashes, info
    )
