"""The inputs of a block that are known in advance: pinned luck and recorded commands.

They are sent to the device a day at a time. A block on a GPU has thousands of games, so the host only stacks
arrays, and the device pads and transposes them.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Int, Shaped

from verdax.arena.fixtures import Fixture
from verdax.arena.games.blocks import MatchBlock
from verdax.arena.games.match_step import DayInputs
from verdax.envs.blocks import put_on_device
from verdax.envs.kaggriculture.catalog import PLAYER_COUNT
from verdax.envs.kaggriculture.luck import Luck, make_unpinned_luck
from verdax.envs.kaggriculture.replays.recordings import pad_unit_rows


def stack_luck(
    fixtures: Sequence[Fixture],
) -> tuple[Int[np.ndarray, "batch shop"], Int[np.ndarray, "batch day tile player"]]:
    """Stack the shops and the weeds of `fixtures`, which must share a configuration.

    If no fixture is pinned, both arrays are read-only broadcasts.
    """
    if not any(fixture.pinned for fixture in fixtures):
        unpinned = make_unpinned_luck(fixtures[0].configuration)
        shops = np.broadcast_to(unpinned.shops, (len(fixtures), *unpinned.shops.shape))
        weeds = np.broadcast_to(unpinned.weeds, (len(fixtures), *unpinned.weeds.shape))
        return shops, weeds
    luck_cache: dict[tuple[int, bool, int], Luck] = {}  # the two seatings of a seed share one draw
    lucks = []
    for fixture in fixtures:
        cache_key = fixture.seed, fixture.pinned, id(fixture.ghosts or fixture.recording)
        if cache_key not in luck_cache:
            luck_cache[cache_key] = fixture.get_luck()
        lucks.append(luck_cache[cache_key])
    return np.array([luck.shops for luck in lucks]), np.array([luck.weeds for luck in lucks])


def stream_day_inputs(
    block: MatchBlock,
    weeds: Int[np.ndarray, "batch day tile player"],
    is_recorded: Sequence[bool],
    grant_credit: bool,
) -> Iterator[DayInputs]:
    """Yield the inputs of each day of `block`, on the device. `is_recorded` is as after the takeover step.

    Args:
        block: The games.
        weeds: Their weeds, from `stack_luck`.
        is_recorded: For each side, whether it follows the recording after the takeover step too.
        grant_credit: Whether recorded players may borrow in every game, rather than only in those that
            were recorded on credit.
    """
    configuration, fixtures = block.configuration, block.fixtures
    was_on_credit = [bool(fixture.recording and fixture.recording.on_credit) for fixture in fixtures]
    has_credit = np.array(was_on_credit) | grant_credit
    recorded_step_count = configuration.transition_count if any(is_recorded) else block.takeover_step

    sources = [fixture.ghosts or fixture.recording for fixture in fixtures]
    commands = [source.commands if source else None for source in sources]
    work = [fixture.ghosts.work if fixture.ghosts else None for fixture in fixtures]
    daily_commands = _stream_rows(block, commands, np.int32, recorded_step_count)
    daily_work = _stream_rows(block, work, np.bool, recorded_step_count)
    daily_weeds = _stream_weeds(weeds, is_pinned=any(fixture.pinned for fixture in fixtures))

    follows_recording = np.array(is_recorded)
    for _ in range(configuration.day_count):
        fields = next(daily_commands), next(daily_work), follows_recording, has_credit, next(daily_weeds)
        yield put_on_device(DayInputs._make(fields))


def _stream_weeds(
    weeds: Int[np.ndarray, "batch day tile player"], is_pinned: bool
) -> Iterator[Int[Array, "tile player batch"]]:
    """Yield the weeds of each night. Unless `is_pinned` all nights are equal, so only the first is sent."""
    for day in range(weeds.shape[1]):
        if day == 0 or is_pinned:
            night_weeds = jnp.transpose(put_on_device(np.ascontiguousarray(weeds[:, day])), (1, 2, 0))
        yield night_weeds


def _stream_rows(
    block: MatchBlock,
    arrays: Sequence[Shaped[np.ndarray, "step player row"] | None],
    dtype: type[np.generic],
    recorded_step_count: int,
) -> Iterator[Shaped[Array, "batch hour player row"]]:
    """Yield `arrays`, one per game of `block`, a day at a time and without end.

    The values are zeros for a game whose array is None, for steps past an array's end, and for days that
    start at or after `recorded_step_count`.
    """
    rules, turns_per_day = block.rules, block.configuration.turns_per_day
    present = {batch_index: array for batch_index, array in enumerate(arrays) if array is not None}
    if present:
        row_count = max(array.shape[-1] for array in present.values())
        recorded_rules = rules.replace(max_units=row_count - rules.max_orders)
        for batch_index, array in present.items():
            if array.shape[-1] < row_count:
                present[batch_index] = pad_unit_rows(array, recorded_rules)
        for first_step in range(0, recorded_step_count, turns_per_day):
            day_rows = np.zeros((len(arrays), turns_per_day, PLAYER_COUNT, row_count), dtype)
            for batch_index, array in present.items():
                game_rows = array[first_step : first_step + turns_per_day]
                day_rows[batch_index, : len(game_rows)] = game_rows
            yield _pad_units(put_on_device(day_rows), rules.max_units, rules.max_orders)
    shape = len(arrays), turns_per_day, PLAYER_COUNT, rules.max_units + rules.max_orders
    yield from itertools.repeat(put_on_device(np.zeros(shape, dtype)))


@functools.partial(jax.jit, static_argnames=("max_units", "max_orders"))
def _pad_units(
    rows: Shaped[Array, "*step recorded_row"], max_units: int, max_orders: int
) -> Shaped[Array, "*step row"]:
    """Pad the unit rows to `max_units`, as `pad_unit_rows` does on the host."""
    units, orders = rows[..., :-max_orders], rows[..., -max_orders:]
    padding = jnp.zeros((*rows.shape[:-1], max_units - units.shape[-1]), rows.dtype)
    return jnp.concatenate([units, padding, orders], axis=-1)
