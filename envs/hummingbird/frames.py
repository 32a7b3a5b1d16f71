"""Video frames of one bird or a flock: a top view, drawn with Pillow because matplotlib is too slow."""

import functools
import math
from typing import Any

import numpy as np
from jaxtyping import Float, UInt8
from PIL import Image, ImageColor, ImageDraw, ImageFont

from verdax.envs.hummingbird.engine import SIPS_PER_FLOWER, State
from verdax.envs.hummingbird.flock import FlockState
from verdax.envs.hummingbird.rendering import (
    COLLISION_COLOR,
    DECISION_SECONDS,
    FLOWER_COLOR,
    GROUND_COLORS,
    OBSTACLE_COLOR,
    PATH_COLOR,
)
from verdax.envs.hummingbird.terrain import GRID_SIZE, WALL_RADIUS

BIRD_COLORS = ("gold", "deepskyblue", "darkorange", "mediumorchid")  # by seat
# In pixels. Video codecs prefer a frame whose sides are multiples of 16.
_MAP_SIZE = 512
_HEADER_HEIGHT = 48
_FLOWER_RADIUS = 6
_BIRD_OUTLINE = ((0.0, 12), (2.5, 9), (math.pi, 3), (-2.5, 9))  # angles from the heading, and distances
_PIXELS_PER_METER = _MAP_SIZE / (2 * WALL_RADIUS)
_FONT = ImageFont.load_default(15)


def render_frame(state: State | FlockState) -> UInt8[np.ndarray, "560 512 3"]:
    """Draw one unbatched `state` of NumPy arrays, with x to the right and z up. Markers are not to scale."""
    image = _render_terrain(np.asarray(state.level.heights, np.float32).tobytes()).copy()
    draw = ImageDraw.Draw(image)
    obstacles, flowers = state.level.obstacles, state.level.flowers
    for center, radius in zip(_to_pixels(obstacles.x, obstacles.z), obstacles.radius.tolist(), strict=True):
        if radius > 0:
            draw.circle(center, radius * _PIXELS_PER_METER, OBSTACLE_COLOR, outline="#444")

    flower_centers = _to_pixels(flowers.x, flowers.z)
    axis_ends = _to_pixels(flowers.x + 0.7 * flowers.axis.x, flowers.z + 0.7 * flowers.axis.z)
    for index in np.flatnonzero(flowers.present):
        center, nectar_fraction = flower_centers[index], state.nectar[index].item() / SIPS_PER_FLOWER
        draw.line([center, axis_ends[index]], FLOWER_COLOR, width=2)
        draw.circle(center, _FLOWER_RADIUS, "white", outline=FLOWER_COLOR)
        if nectar_fraction:
            draw.circle(center, _FLOWER_RADIUS * math.sqrt(nectar_fraction), FLOWER_COLOR)

    birds = state.birds if isinstance(state, FlockState) else state
    position = birds.bird.position
    for seat, (x, y) in enumerate(_to_pixels(position.x, position.z)):
        if not state.is_cleared:
            draw.line([(x, y), flower_centers[birds.target_index.item(seat)]], BIRD_COLORS[seat])
        yaw = birds.bird.yaw.item(seat)
        outline = [
            (x + size * math.sin(yaw + turn), y - size * math.cos(yaw + turn)) for turn, size in _BIRD_OUTLINE
        ]
        color = COLLISION_COLOR if birds.is_touching.item(seat) else BIRD_COLORS[seat]
        draw.polygon(outline, color, outline=PATH_COLOR)

    status = (
        f"Time: {state.decisions * DECISION_SECONDS:.1f} s     "
        f"Emptied: {state.collected} of {state.level.flower_count}     Collisions: {birds.collisions.sum()}\n"
        f"Altitude: {', '.join(f'{altitude:.2f}' for altitude in np.ravel(position.y))} m"
    )
    draw.text((8, 4), status, "black", _FONT)
    return np.array(image)


@functools.lru_cache(maxsize=64)
def _render_terrain(height_bytes: bytes) -> Image.Image:
    """The background of a frame: the shaded ground inside the wall. `height_bytes` are float32 heights."""
    grid = np.frombuffer(height_bytes, np.float32).reshape(GRID_SIZE, GRID_SIZE).T[::-1]
    # Pillow puts a pixel's center at 0.5, so this box aligns the outermost grid points with the map's edges.
    box = (0.5, 0.5, GRID_SIZE - 0.5, GRID_SIZE - 0.5)
    heights = np.asarray(Image.fromarray(grid).resize((_MAP_SIZE, _MAP_SIZE), Image.Resampling.BICUBIC, box))
    color_heights = np.linspace(0, max(grid.max(), 1), len(GROUND_COLORS))
    channels = np.transpose([ImageColor.getrgb(color) for color in GROUND_COLORS])
    colors = np.stack([np.interp(heights, color_heights, channel) for channel in channels], axis=-1)
    brightness = 1 + 0.15 * np.tanh(sum(np.gradient(heights)) * _PIXELS_PER_METER)  # lit from the top left
    ground = Image.fromarray((colors * brightness[..., None]).clip(0, 255).astype(np.uint8))

    wall_mask = Image.new("1", ground.size)
    ImageDraw.Draw(wall_mask).ellipse((0, 0, _MAP_SIZE - 1, _MAP_SIZE - 1), fill=1)
    image = Image.new("RGB", (_MAP_SIZE, _HEADER_HEIGHT + _MAP_SIZE), "white")
    image.paste(ground, (0, _HEADER_HEIGHT), wall_mask)
    return image


def _to_pixels(x: Float[Any, "*point"], z: Float[Any, "*point"]) -> list[tuple[float, float]]:
    columns = (WALL_RADIUS + np.ravel(x)) * _PIXELS_PER_METER
    rows = _HEADER_HEIGHT + (WALL_RADIUS - np.ravel(z)) * _PIXELS_PER_METER
    return list(zip(columns.tolist(), rows.tolist(), strict=True))
