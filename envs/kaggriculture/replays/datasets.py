"""Datasets: verified games in one compact file. docs/formats.md describes the layout."""

import gzip
import json
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, BinaryIO

import msgspec
import numpy as np
from msgspec import Meta

from verdax.envs.common.files import READ_ERRORS, PeekableStream
from verdax.envs.kaggriculture.catalog import PLAYER_COUNT
from verdax.envs.kaggriculture.configuration import Configuration
from verdax.envs.kaggriculture.engine.rules import MAX_UNITS
from verdax.envs.kaggriculture.replays.recorded_luck import StoredLuck
from verdax.envs.kaggriculture.replays.recordings import Recording, check_command_size
from verdax.envs.kaggriculture.replays.tapes import CrashSteps, FinalMoney

DATASET_MAGIC = b"verdax-games "
DATASET_VERSION = 1
_COMMAND_DTYPE = np.dtype("<i4")
_MAX_HEADER_BYTES = 2**20


class _GameHeader(msgspec.Struct, omit_defaults=True):
    """The line of JSON before a game's commands."""

    name: str
    seed: int
    configuration: dict[str, Any]
    players: tuple[str, str]
    rewards: FinalMoney
    crashes: CrashSteps
    steps: Annotated[int, Meta(ge=1)]
    max_units: Annotated[int, Meta(ge=1, le=MAX_UNITS)]
    luck: StoredLuck | None = None
    on_credit: bool = False


def write_dataset(file: BinaryIO, games: Iterable[Recording]) -> None:
    """Write `games` to `file` as a dataset, one game at a time."""
    file.write(b"%s%d\n" % (DATASET_MAGIC, DATASET_VERSION))
    with gzip.GzipFile("", "wb", compresslevel=6, fileobj=file, mtime=0) as stream:
        for game in games:
            header = _GameHeader(
                name=game.name,
                seed=game.seed,
                configuration=msgspec.to_builtins(game.configuration),
                players=game.players,
                rewards=game.rewards,
                crashes=game.crashes,
                steps=len(game.commands),
                max_units=game.max_units,
                luck=StoredLuck.from_luck(game.luck) if game.luck else None,
                on_credit=game.on_credit,
            )
            stream.write(json.dumps(msgspec.to_builtins(header)).encode() + b"\n")
            # Most bytes of most commands are 0, so the order [byte, row, player, step] halves the file.
            byte_planes = game.commands.astype(_COMMAND_DTYPE, order="C")[..., None].view(np.uint8).T
            stream.write(byte_planes.tobytes())


def read_dataset(file: PeekableStream) -> Iterator[Recording]:
    """Yield the games of the dataset `file`. Raise `ValueError` if it is damaged or of a later version.

    The checksum comes last, so the games are intact only if the iterator ends without an error.
    """
    version = file.readline(len(DATASET_MAGIC) + 10).removeprefix(DATASET_MAGIC).strip()
    if version.isdigit() and int(version) > DATASET_VERSION:
        raise ValueError(
            f"a dataset of version {int(version)}, but this release reads {DATASET_VERSION}; upgrade Verdax"
        )
    try:
        if int(version) != DATASET_VERSION or not file.peek(1):
            raise ValueError("its first line is invalid, or nothing follows it")
        with gzip.GzipFile(fileobj=file) as stream:
            while line := stream.readline(_MAX_HEADER_BYTES):
                yield _read_game(msgspec.convert(json.loads(line), _GameHeader), stream)
    except (*READ_ERRORS, msgspec.ValidationError) as error:
        raise ValueError(f"the dataset is truncated or damaged; import its games again ({error})") from None


def _read_game(header: _GameHeader, stream: gzip.GzipFile) -> Recording:
    """Read the commands that follow `header` in `stream`."""
    configuration = Configuration.parse(header.configuration)
    if header.steps > configuration.transition_count:
        raise ValueError(
            f"{header.name} has {header.steps} steps, but its season has {configuration.transition_count}"
        )
    row_count = header.max_units + configuration.max_market_orders_per_turn
    check_command_size(header.steps, row_count)
    data = stream.read(_COMMAND_DTYPE.itemsize * row_count * PLAYER_COUNT * header.steps)
    byte_planes = np.frombuffer(data, np.uint8).reshape(
        _COMMAND_DTYPE.itemsize, row_count, PLAYER_COUNT, header.steps
    )
    transposed_commands = np.stack(list(byte_planes), axis=-1).view(_COMMAND_DTYPE)[..., 0]
    return Recording(
        name=header.name,
        seed=header.seed,
        configuration=configuration,
        players=header.players,
        rewards=header.rewards,
        max_units=header.max_units,
        commands=transposed_commands.T.astype(np.int32, order="C"),
        crashes=header.crashes,
        luck=header.luck.to_luck(configuration) if header.luck else None,
        on_credit=header.on_credit,
    )
