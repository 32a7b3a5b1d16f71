"""Figures that display in a notebook or are saved to a file. matplotlib is optional, and imported lazily."""

import heapq
import importlib.util
import io
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import numpy as np

from verdax.envs.common.errors import VerdaxError
from verdax.envs.common.files import write_atomically

PICTURE_SUFFIXES = (".png", ".svg", ".pdf")
_RC_PARAMETERS: Any = {
    "svg.fonttype": "none",  # labels stay text, so that a browser renders any script
    "text.parse_math": False,  # a dollar sign does not start a formula
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}
_PALETTE_SIZE = 256
_EXACT_COLOR_COUNT = 64
_CHANNEL_WEIGHTS = np.array([1 << 16, 1 << 8, 1], np.int32)  # pack an RGB triple into one integer


@dataclass(frozen=True)
class Picture:
    """A figure that is rendered only when it is displayed or saved."""

    size: tuple[float, float]  # width and height in inches
    draw: Callable[[Any], object] = field(repr=False)  # takes a matplotlib figure

    def to_bytes(self, suffix: str) -> bytes:
        """Render the figure in the file format of `suffix`, one of `PICTURE_SUFFIXES`."""
        if suffix not in PICTURE_SUFFIXES:
            raise VerdaxError(
                f"A picture's file name must end in one of {', '.join(PICTURE_SUFFIXES)}, not {suffix!r}"
            )
        with open_figure(self.size) as figure, io.BytesIO() as file:
            self.draw(figure)
            if suffix == ".png":
                figure.canvas.draw()
                quantize_image(capture_canvas(figure)).save(file, "png", optimize=True)
            else:
                figure.savefig(file, format=suffix.removeprefix("."))
            return file.getvalue()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Create or replace the file `path`, whose suffix selects the format."""
        content = self.to_bytes(Path(path).suffix.lower())
        with write_atomically(Path(path), overwrite=True) as file:
            file.write(content)

    def _repr_png_(self) -> bytes | None:
        return self.to_bytes(".png") if is_matplotlib_installed() else None


def is_matplotlib_installed() -> bool:
    """Return whether matplotlib can be imported, without importing it."""
    return importlib.util.find_spec("matplotlib") is not None


def require_matplotlib() -> None:
    """Raise `VerdaxError`, with installation instructions, if matplotlib is missing."""
    if not is_matplotlib_installed():
        raise VerdaxError("Plots need matplotlib: `uv run --extra plots ...`, or `pip install matplotlib`")


@contextmanager
def open_figure(size: tuple[float, float], dpi: int = 100) -> Iterator[Any]:
    """Yield an empty matplotlib figure of `size` inches at `dpi`. Verdax's style applies inside the block."""
    require_matplotlib()
    import matplotlib
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure

    with matplotlib.rc_context(_RC_PARAMETERS), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        yield FigureCanvasAgg(Figure(size, dpi, layout="constrained")).figure


def capture_canvas(figure: Any) -> Any:
    """Return the current pixels of the matplotlib `figure` as a Pillow RGB image."""
    from PIL import Image

    return Image.fromarray(np.asarray(figure.canvas.buffer_rgba())).convert("RGB")


def quantize_image(image: Any) -> Any:
    """Convert the Pillow RGB `image` to a palette image, for a small file.

    The most frequent colors stay exact. All others, such as a marker's, are approximated.
    """
    from PIL import Image

    approximation = image.quantize(_PALETTE_SIZE - _EXACT_COLOR_COUNT, Image.Quantize.MAXCOVERAGE)
    palette = approximation.getpalette()  # three values for each color
    palette_indices = np.array(approximation)
    packed_pixels = np.asarray(image) @ _CHANNEL_WEIGHTS
    for _, color in heapq.nlargest(_EXACT_COLOR_COUNT, image.getcolors(packed_pixels.size)):
        palette_indices[packed_pixels == color @ _CHANNEL_WEIGHTS] = len(palette) // 3
        palette += color
    quantized = Image.fromarray(palette_indices)
    quantized.putpalette(palette)
    return quantized


def has_concrete_arrays(tree: Any) -> bool:
    """Return whether all leaves of `tree` are non-empty concrete arrays, so that it can be rendered.

    `jax.tree.map` also creates states whose leaves are shapes, tracers or None.
    """
    return all(
        isinstance(leaf, np.ndarray | np.generic | jax.Array)
        and not isinstance(leaf, jax.core.Tracer)
        and leaf.size > 0
        for leaf in jax.tree.leaves(tree, is_leaf=lambda node: node is None)
    )


def format_batch_suffix(batch_shape: tuple[int, ...]) -> str:
    """Return the end of the title of a figure that shows the first element of a batch of `batch_shape`."""
    return f" (the first of {np.prod(batch_shape):,})" if batch_shape else ""
