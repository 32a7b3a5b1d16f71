"""The command that opens a recorded game in the official viewer."""

import sys
import webbrowser
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

import tyro

from verdax.arena.cli.console import print_result
from verdax.arena.machine import start_jax


@dataclass(frozen=True)
class ViewCommand:
    """Open a saved or recorded farm game in the official viewer, as one HTML page that needs no network."""

    path: tyro.conf.Positional[Path]
    """A replay, a tape, a dataset, or a directory or zip archive of games."""
    game: int = 0
    """The index of the game in PATH, from 0."""
    player: str | None = None
    """Count only the games of this recorded player."""
    out: Path | None = None
    """The .html file to write; by default one named after the game, in the current directory."""
    overwrite: bool = False
    """Replace the file if it exists."""
    browser: bool = True
    """Open the page in the default browser, if stdout is a terminal."""
    json: bool = False
    """Print one JSON object."""

    def run(self) -> None:
        """Write the page, print its path and open it."""
        start_jax()

        from verdax.arena.viewer import check_page_path, select_recording, write_viewer_page

        if self.out:
            check_page_path(self.out, self.overwrite)
        recording = select_recording(self.path, self.game, self.player)
        # A dataset may come from another system, so both kinds of slash separate directories.
        stem = PureWindowsPath(recording.name.removesuffix(".gz")).stem
        page_path = write_viewer_page(recording, self.out or f"{stem}.html", overwrite=self.overwrite)
        result = {
            "page": str(page_path),
            "recording": recording.name,
            "seed": recording.seed,
            "players": recording.players,
        }
        text = f"Wrote {page_path}: {' against '.join(recording.players)}, seed {recording.seed}"
        print_result(result, text, self.json)
        if self.browser and sys.stdout.isatty():
            webbrowser.open(page_path.resolve().as_uri())
