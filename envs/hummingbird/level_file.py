"""Level files: editable JSON, with lengths in meters and angles in degrees."""

import json
import math
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import msgspec
import numpy as np
from jax import Array
from jaxtyping import Bool, Float
from msgspec import Meta

from verdax.envs.common.files import VersionedDocument, read_json, wrap_file_errors, write_atomically
from verdax.envs.common.trees import index_tree
from verdax.envs.hummingbird.bird import MAX_PITCH
from verdax.envs.hummingbird.level import MAX_FLOWERS, MAX_OBSTACLES, Flowers, Level, Obstacles, StartPose
from verdax.envs.hummingbird.settings import Density, Radius
from verdax.envs.hummingbird.terrain import CEILING_HEIGHT, GRID_SIZE, WALL_RADIUS
from verdax.envs.hummingbird.vectors import Vector

FORMAT_VERSION = 1
MAX_LEVELS = 5_000
MAX_FILE_BYTES = 256 * 2**20  # a level takes about 16 kB
MAX_GROUND_HEIGHT = 4.0  # any start sampled above it still fits under the ceiling
MIN_OBSTACLE_RADIUS = 0.25  # the bird could tunnel through a thinner obstacle
_UNIT_LENGTH_TOLERANCE = 1e-5
_INNERMOST_CONTAINER = re.compile(r"\{[^{}]*\}|\[[^\[\]{}]*\]")

# Every number has both bounds, which also rejects NaN and infinity.
_Coordinate = Annotated[float, Meta(ge=-WALL_RADIUS, le=WALL_RADIUS)]
_Height = Annotated[float, Meta(gt=0, le=CEILING_HEIGHT)]
_FiniteFloat = Annotated[float, Meta(ge=-1e6, le=1e6)]
_Fraction = Annotated[float, Meta(ge=0, le=1)]
_GRID_LENGTH = Meta(min_length=GRID_SIZE, max_length=GRID_SIZE)
_HeightRow = Annotated[list[Annotated[float, Meta(ge=0, le=MAX_GROUND_HEIGHT)]], _GRID_LENGTH]


class _Record(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    pass


class PlayTest(_Record):
    """A bird's results on one level from many starts. They are metadata, and do not affect play."""

    episodes: Annotated[int, Meta(ge=1)]
    success: _Fraction
    interval: tuple[_Fraction, _Fraction]  # the 95% confidence interval of `success`
    flowers: _FiniteFloat  # mean per episode
    collisions: _FiniteFloat  # mean per episode


class _PositionRecord(_Record):
    x: _Coordinate
    z: _Coordinate
    height: _Height


class _ObstacleRecord(_PositionRecord):
    radius: Annotated[float, Meta(ge=MIN_OBSTACLE_RADIUS, le=CEILING_HEIGHT)]

    def __post_init__(self) -> None:
        if self.height < self.radius:
            raise ValueError(f"`height` ({self.height}) must not be below `radius` ({self.radius})")


class _FlowerRecord(_PositionRecord):
    axis: tuple[_FiniteFloat, _FiniteFloat, _FiniteFloat]

    def __post_init__(self) -> None:
        length = math.hypot(*self.axis)
        if not length:
            raise ValueError("`axis` is zero, so it cannot be normalized")
        # A unit axis keeps its exact value, so that a saved level plays exactly as the original did.
        if abs(length - 1) > _UNIT_LENGTH_TOLERANCE:
            x, y, z = self.axis
            self.axis = (x / length, y / length, z / length)


class _StartRecord(_PositionRecord):
    pitch: Annotated[float, Meta(ge=-math.degrees(MAX_PITCH), le=math.degrees(MAX_PITCH))]
    yaw: _FiniteFloat


class _LevelRecord(_Record, kw_only=True):
    seed: Annotated[int, Meta(ge=0, lt=2**32)]
    radius: Radius
    density: Density
    play_test: PlayTest | None = None
    start: _StartRecord
    flowers: Annotated[list[_FlowerRecord], Meta(min_length=1, max_length=MAX_FLOWERS)]
    obstacles: Annotated[list[_ObstacleRecord], Meta(max_length=MAX_OBSTACLES)]
    heights: Annotated[list[_HeightRow], _GRID_LENGTH]


class _LevelFile(VersionedDocument, forbid_unknown_fields=True):
    levels: Annotated[list[_LevelRecord], Meta(min_length=1, max_length=MAX_LEVELS)]


def load_levels(path: str | os.PathLike[str]) -> Level:
    """Read and validate the level file at `path`. Returns a batch with one row for each level."""
    with wrap_file_errors(Path(path), "valid level file"):
        # Python's parser reports the line of a syntax error, and passes NaN to a check that names its field.
        levels = _parse_document(read_json(Path(path), MAX_FILE_BYTES))
    return jax.tree.map(lambda *leaves: np.stack(leaves), *levels)


def save_levels(
    path: str | os.PathLike[str],
    levels: Level,
    play_tests: Sequence[PlayTest] | None = None,
    overwrite: bool = False,
) -> None:
    """Write `levels`, one level or a batch, to `path`, with one of `play_tests` for each if given.

    Raises `VerdaxError` if `load_levels` would reject the file, or if it exists and `overwrite` is false.
    """
    path, levels = Path(path), jax.device_get(levels)
    if np.ndim(levels.seed) == 0:
        levels = jax.tree.map(lambda leaf: np.asarray(leaf)[None], levels)
    level_count = len(levels.seed)
    tests: Sequence[PlayTest | None] = play_tests or [None] * level_count
    with wrap_file_errors(path, "valid level file"):
        if len(tests) != level_count:
            raise ValueError(f"`play_tests` has length {len(tests)}, but `levels` has length {level_count}")
        records = [_encode_level(index_tree(levels, index), test) for index, test in enumerate(tests)]
        document = msgspec.to_builtins(_LevelFile(FORMAT_VERSION, records))
        _parse_document(document)
        text = _format_json(document)
    with write_atomically(path, overwrite) as file:
        file.write(f"{text}\n".encode())


def _format_json(document: Any) -> str:
    """Indented JSON, with each innermost object or list on one line."""
    indented = json.dumps(document, indent=2)
    return _INNERMOST_CONTAINER.sub(lambda match: json.dumps(json.loads(match[0])), indented)


def _parse_document(document: Any) -> list[Level]:
    msgspec.convert(document, VersionedDocument, strict=False).check_version(FORMAT_VERSION)
    records = msgspec.convert(document, _LevelFile, strict=False).levels
    levels = [_decode_level(record) for record in records]
    for level_index, level in enumerate(levels):
        for (path_template, message), is_invalid in _find_placement_errors(level).items():
            if (indices := np.flatnonzero(is_invalid)).size:
                json_path = f"$.levels[{level_index}].{path_template.format(indices[0])}"
                raise msgspec.ValidationError(f"{message} - at `{json_path}`")
    return levels


@jax.jit
def _find_placement_errors(level: Level) -> dict[tuple[str, str], Bool[Array, "*item"]]:
    """For each (JSON path template, error message), the mask of the objects that have that error."""
    obstacles = level.obstacles.to_world(level.heights)
    obstacle_tops = obstacles.base.replace(y=obstacles.base.y + level.obstacles.height)
    objects = {
        "obstacles[{}]": (obstacle_tops, obstacles.radius > 0),
        "flowers[{}]": (level.flowers.to_world(level.heights).origin, level.flowers.present),
        "start": (level.start.to_world(level.heights), jnp.bool_(True)),
    }
    errors = {}
    for path, (point, is_present) in objects.items():
        is_outside = point.x**2 + point.z**2 >= WALL_RADIUS**2
        errors[path, f"`x` and `z` are outside the wall of radius {WALL_RADIUS}"] = is_present & is_outside
        is_too_high = point.y > CEILING_HEIGHT
        errors[path, f"`height` reaches above the ceiling at {CEILING_HEIGHT}"] = is_present & is_too_high
        if point is not obstacle_tops:
            is_inside = (obstacles.measure_distance(point[..., None]).distance < 0).any(axis=-1)
            errors[path, "The position is inside an obstacle"] = is_present & is_inside
    return errors


def _decode_level(record: _LevelRecord) -> Level:
    obstacle_rows = [
        (obstacle.x, obstacle.z, obstacle.radius, obstacle.height) for obstacle in record.obstacles
    ]
    flower_rows = [(flower.x, flower.z, flower.height, *flower.axis) for flower in record.flowers]
    x, z, height, *axis = _to_padded_columns(flower_rows, (0, 0, 0, 0, 1, 0), MAX_FLOWERS)
    present: Any = np.arange(MAX_FLOWERS) < len(flower_rows)
    start = record.start
    pose = start.x, start.z, start.height, math.radians(start.pitch), math.radians(start.yaw % 360)
    return Level(
        seed=_to_host_array(record.seed, np.uint32),
        heights=_to_host_array(record.heights),
        obstacles=Obstacles(*_to_padded_columns(obstacle_rows, (0, 0, 0, 0), MAX_OBSTACLES)),
        start=StartPose(*_to_host_array(pose)),
        radius=_to_host_array(record.radius),
        density=_to_host_array(record.density),
        flowers=Flowers(x, z, height, Vector(*axis), present),
    )


def _encode_level(level: Level, play_test: PlayTest | None) -> _LevelRecord:
    start, obstacles, flowers, axis = level.start, level.obstacles, level.flowers, level.flowers.axis
    flower_rows = np.transpose([flowers.x, flowers.z, flowers.height, axis.x, axis.y, axis.z])
    obstacle_rows = np.transpose([obstacles.x, obstacles.z, obstacles.height, obstacles.radius])
    start_x, start_z, start_height = _to_decimals([start.x, start.z, start.height])
    return _LevelRecord(
        seed=int(level.seed),
        radius=_to_decimals(level.radius),
        density=_to_decimals(level.density),
        play_test=play_test,
        start=_StartRecord(start_x, start_z, start_height, _to_degrees(start.pitch), _to_degrees(start.yaw)),
        flowers=[
            _FlowerRecord(x, z, height, tuple(components))
            for x, z, height, *components in _to_decimals(flower_rows[flowers.present])
        ],
        obstacles=[_ObstacleRecord(*row) for row in _to_decimals(obstacle_rows[obstacles.radius != 0])],
        heights=_to_decimals(level.heights),
    )


def _to_padded_columns(rows: Sequence[tuple[float, ...]], padding: tuple[float, ...], row_count: int) -> Any:
    """The float32 columns of `rows`, after appending `padding` up to `row_count` rows."""
    return np.array([*rows, *[padding] * (row_count - len(rows))], np.float32).T


def _to_host_array(values: Any, dtype: type = np.float32) -> Any:
    """A NumPy array, typed `Any` because the fields of `Level` are annotated as JAX arrays."""
    return np.asarray(values, dtype)


def _to_decimals(values: Any) -> Any:
    """Nested lists of the shortest decimals that parse back to the same float32 `values`."""
    return _to_host_array(values).astype(str).astype(float).tolist()


def _to_degrees(radians: Float[Array, ""]) -> float:
    """The shortest decimal in degrees that converts back to the same float32. Nine digits always suffice."""
    for digit_count in range(1, 10):
        degrees = float(f"{math.degrees(radians):.{digit_count}g}")
        if _to_host_array(math.radians(degrees)) == radians:
            break
    return degrees
