"""The last phase of a day's last step: growth, weeds, emptying the bags, and opening a shop."""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Int, UInt

from verdax.envs.common.schedule import gather_rows
from verdax.envs.kaggriculture.array_ops import make_row_mask
from verdax.envs.kaggriculture.bitfields import BAG_COUNT
from verdax.envs.kaggriculture.catalog import MAX_SHOPS, PLAYER_COUNT, SHOPS, Kind
from verdax.envs.kaggriculture.engine import bags, board, tiles
from verdax.envs.kaggriculture.engine.bags import ItemCounts
from verdax.envs.kaggriculture.engine.faults import Fault
from verdax.envs.kaggriculture.engine.mt19937 import generate_night_words
from verdax.envs.kaggriculture.engine.rules import Rules
from verdax.envs.kaggriculture.state import UNPINNED, Report, State

_WORDS_PER_WEED_DRAW = 2
_SHOP_DRAW_WORDS = 54  # each is rejected with probability 1/2, so all of them once in 2**54 draws

GameMask = Bool[Array, " batch"]
RandomWords = UInt[Array, "word batch"]


def end_day(
    rules: Rules,
    state: State,
    report: Report,
    weeds: Int[Array, "tile player batch"] | None,
    is_day_end: GameMask,
) -> tuple[State, Report]:
    """End the day in the games where `is_day_end`, and return the updated `state` and `report`.

    `weeds` is `Action.weeds`, which overrides the random draws where it is not UNPINNED.
    """
    perishes = tiles.will_perish(state.tiles) & is_day_end
    report = report.replace(
        withered=(perishes & tiles.is_plant(state.tiles)).sum(axis=0, dtype=jnp.int32),
        escaped=(perishes & tiles.is_animal(state.tiles)).sum(axis=0, dtype=jnp.int32),
    )
    word_count = _WORDS_PER_WEED_DRAW * PLAYER_COUNT * len(state.tiles) + _SHOP_DRAW_WORDS
    random_words = generate_night_words(state.seed, state.day, word_count, rules.schedule)
    state = state.replace(tiles=jnp.where(is_day_end, tiles.apply_night(state.tiles), state.tiles))

    sprouted, draw_count = _draw_weeds(rules, state, random_words, is_day_end)
    if weeds is not None:
        sprouted = jnp.where(
            weeds == UNPINNED, sprouted, (weeds == 1) & (state.tiles == Kind.EMPTY) & is_day_end
        )
    state = state.replace(tiles=jnp.where(sprouted, int(Kind.WEED), state.tiles))
    report = report.replace(sprouted=sprouted)

    state, report = _reset_units(rules, state, report, is_day_end)
    return _open_shop(rules, state, random_words, _WORDS_PER_WEED_DRAW * draw_count, is_day_end), report


def _draw_weeds(
    rules: Rules, state: State, random_words: RandomWords, is_day_end: GameMask
) -> tuple[Bool[Array, "tile player batch"], Int[Array, " batch"]]:
    """Return which empty tiles grow a weed, and the number of draws used.

    Each empty tile takes the next draw, player 0's tiles first. A draw is a 53-bit fraction from two words.
    """
    high, low = random_words[0::2] >> 5, random_words[1::2] >> 6
    high_threshold, low_threshold = rules.weed_threshold
    is_weed_draw = rules.schedule.materialize_result(
        lambda: (high < high_threshold) | ((high == high_threshold) & (low < low_threshold))
    )

    def draw_for_tile(
        draw_index: Int[Array, "player batch"], tile: Int[Array, "player batch"]
    ) -> tuple[Array, Array]:
        is_empty = (tile == Kind.EMPTY) & is_day_end
        is_weed = jnp.take_along_axis(
            is_weed_draw, draw_index, axis=0, mode="promise_in_bounds", wrap_negative_indices=False
        )
        return draw_index + is_empty, is_empty & is_weed

    # Both farms are scanned together, so player 1 starts after the draws that player 0 will take.
    first_farm_draws = (state.tiles[:, 0] == Kind.EMPTY).sum(axis=0, dtype=jnp.int32)
    start_index = jnp.stack([jnp.zeros_like(first_farm_draws), first_farm_draws])
    end_index, sprouted = lax.scan(draw_for_tile, start_index, state.tiles, unroll=rules.schedule.unroll)
    return sprouted, end_index[1]


def _reset_units(rules: Rules, state: State, report: Report, is_day_end: GameMask) -> tuple[State, Report]:
    """Empty the bags into the shed in unit order, remove the hands, and return the farmer to the start."""

    def empty_bag(
        unit: Int[Array, ""], carry: tuple[ItemCounts, ItemCounts]
    ) -> tuple[ItemCounts, ItemCounts]:
        shed, destroyed = carry
        bag = jnp.where(is_day_end, state.bags[unit], 0)
        return bags.discard_overflow(rules, bag, shed + BAG_COUNT.get(bag), destroyed)

    shed, destroyed = rules.schedule.loop_indices(
        state.units.max(), rules.max_units, empty_bag, (state.shed, report.destroyed)
    )
    state = state.replace(
        shed=shed,
        bags=jnp.where(is_day_end, 0, state.bags),
        units=jnp.where(is_day_end, 1, state.units),
        positions=jnp.where(is_day_end, board.get_start_position(rules.board_size), state.positions),
    )
    return state, report.replace(destroyed=destroyed)


def _open_shop(
    rules: Rules,
    state: State,
    random_words: RandomWords,
    used_word_count: Int[Array, " batch"],
    is_day_end: GameMask,
) -> State:
    """Draw the shop that opens tomorrow, unless it is planned, by rejection sampling of 4-bit values."""
    open_count, days_since_opening = jnp.divmod(state.day + 1, rules.shop_opening_interval)
    is_planned = (state.shops >= 0) & (state.shops < len(SHOPS))
    needs_draw = (
        make_row_mask(MAX_SHOPS, open_count - 1) & (days_since_opening == 0) & is_day_end & ~is_planned
    )

    def draw_shop(state: State) -> State:
        candidates = (random_words >> 28).astype(jnp.int32)
        word_index = jnp.arange(len(random_words))[:, None]
        is_accepted = (word_index >= used_word_count) & (candidates < len(SHOPS))
        first_accepted = jnp.where(is_accepted, word_index, len(random_words) - 1).min(axis=0)
        is_exhausted = needs_draw.any(axis=0) & ~gather_rows(is_accepted, first_accepted)
        return state.replace(
            shops=jnp.where(needs_draw, gather_rows(candidates, first_accepted), state.shops),
            fault=state.fault | is_exhausted * int(Fault.OUT_OF_RANDOM_WORDS),
        )

    return rules.schedule.run_if_needed(needs_draw.any(), draw_shop, state)
