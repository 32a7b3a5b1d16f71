"""Video frames of both farms, drawn with Pillow because matplotlib is too slow."""

import functools

import numpy as np
from jaxtyping import UInt8
from PIL import Image, ImageDraw, ImageFont

from verdax.envs.kaggriculture.bitfields import KIND
from verdax.envs.kaggriculture.catalog import PLAYER_COUNT, SPECIES, Kind
from verdax.envs.kaggriculture.engine.rules import Rules
from verdax.envs.kaggriculture.rendering import KIND_COLORS, format_label
from verdax.envs.kaggriculture.state import State

# In pixels. Video codecs prefer a frame whose sides are multiples of 16.
_BOARD_WIDTH = 360
_MARGIN = 16
_HEADER_HEIGHT = 56
_FRAME_SIZE = (PLAYER_COUNT * (_BOARD_WIDTH + _MARGIN) + _MARGIN, _HEADER_HEIGHT + _BOARD_WIDTH + _MARGIN)
_MIN_LABELLED_TILE_WIDTH = 24
_UNIT_COLOR, _SHED_COLOR = "#14213d", "#8c1c13"
_HEADER_FONT, _TILE_FONT = ImageFont.load_default(16), ImageFont.load_default(12)


def render_frame(rules: Rules, game: State) -> UInt8[np.ndarray, "432 768 3"]:
    """Draw one unbatched `game` of NumPy arrays under `rules`. A farmer is a star, and a hand a disc."""
    image = Image.new("RGB", _FRAME_SIZE, "white")
    draw = ImageDraw.Draw(image)
    draw.text((_FRAME_SIZE[0] / 2, 6), f"Day {game.day}, hour {game.hour}", "black", _HEADER_FONT, "ma")
    size, tile_width = rules.board_size, _BOARD_WIDTH // rules.board_size
    rows, columns = np.divmod(np.arange(size**2), size)
    for player in range(PLAYER_COUNT):
        left = _MARGIN + player * (_BOARD_WIDTH + _MARGIN)
        draw.text(
            (left, _HEADER_HEIGHT - 24), f"Player {player}: ${game.money[player]:,}", "black", _HEADER_FONT
        )
        corners = np.column_stack([left + columns * tile_width, _HEADER_HEIGHT + rows * tile_width]).tolist()
        for corner, kind in zip(corners, KIND.get(game.tiles[:, player]).tolist(), strict=True):
            image.paste(_render_tile(Kind(kind), tile_width), tuple(corner))

        shed_center = corners[size // 2 * (size + 1)]
        draw.regular_polygon((*shed_center, tile_width / 4), 5, fill=_SHED_COLOR, outline="white")
        # Units are in a corner of their tile, so that its label stays readable.
        positions = game.positions[: game.units[player], player]
        farmer, *hands = (np.array(corners)[positions] + tile_width / 5).tolist()
        for hand in hands:
            draw.circle(hand, tile_width / 8, _UNIT_COLOR, outline="white")
        draw.circle(farmer, tile_width / 4, "white")
        for rotation in (0, 180):
            draw.regular_polygon((*farmer, tile_width / 4), 3, rotation, fill=_UNIT_COLOR)
    return np.array(image)


@functools.cache
def _render_tile(kind: Kind, width: int) -> Image.Image:
    """A crop fills its tile, and an animal is a disc on its pen."""
    pen = SPECIES[kind].pen if kind in SPECIES else None
    image = Image.new("RGB", (width, width), "white")
    draw = ImageDraw.Draw(image)
    draw.rectangle((0, 0, width - 2, width - 2), KIND_COLORS[Kind(pen) if pen else kind])
    center = (width / 2 - 1, width / 2 - 1)
    if pen:
        draw.circle(center, 0.43 * width, KIND_COLORS[kind])
    if kind in SPECIES and width >= _MIN_LABELLED_TILE_WIDTH:
        draw.text(center, format_label(kind.name)[:2], "black", _TILE_FONT, "mm")
    return image
