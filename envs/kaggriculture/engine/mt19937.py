"""The random 32-bit words of one night: CPython's `random.Random(seed * 1_000_003 ^ day)`, for a batch.

The generator is MT19937 (Matsumoto and Nishimura, 1998), seeded from an array as CPython seeds it.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Int, UInt

from verdax.envs.common.errors import VerdaxError
from verdax.envs.common.schedule import Schedule

Word = UInt[Array, " batch"]
Words = UInt[Array, "word batch"]

SEED_WORDS = 3
SEED_LIMIT = 2**64  # exclusive, in magnitude
_SEED_FACTOR = 1_000_003

_STATE_SIZE = 624
_MIDDLE_OFFSET = 397
_UPPER_MASK = np.uint32(0x80000000)
_LOWER_MASK = 0x7FFFFFFF
_TWIST_MATRIX = np.uint32(0x9908B0DF)
_KEY_PERIOD = 6  # a multiple of every key length: 1, 2 or 3 words


def check_seed(seed: object) -> None:
    """Raise `VerdaxError` unless `seed` is an integer below SEED_LIMIT in magnitude."""
    if not isinstance(seed, int | np.integer) or abs(int(seed)) >= SEED_LIMIT:
        raise VerdaxError(f"A seed must be an integer of at most 64 bits, not {seed!r}")


def split_seeds(seeds: int | Sequence[int] | np.ndarray | Array) -> UInt[Array, "3 *batch"]:
    """Split `seeds` into two's complement words, low word first. Python integers may exceed every dtype."""
    if isinstance(seeds, Array) and jnp.issubdtype(seeds.dtype, jnp.integer):
        sign_word = jnp.where(seeds < 0, np.uint32(2**32 - 1), np.uint32(0))
        # Two shifts, because one by 32 would be out of range for a 32-bit dtype.
        return jnp.stack([seeds.astype(jnp.uint32), (seeds >> 16 >> 16).astype(jnp.uint32), sign_word])
    seed_objects = np.asarray(seeds, object)
    for seed in seed_objects.flat:
        check_seed(seed)
    words = [
        [(int(seed) >> (32 * word_index)) % 2**32 for seed in seed_objects.flat]
        for word_index in range(SEED_WORDS)
    ]
    return jnp.asarray(np.array(words, np.uint32).reshape(SEED_WORDS, *seed_objects.shape))


def generate_night_words(
    seed: UInt[Array, "3 batch"], day: Int[Array, " batch"], count: int, schedule: Schedule
) -> Words:
    """Return the first `count` outputs of the generator for each game's `seed` and `day`."""
    words = _seed_generator(_make_key(seed, day), schedule)
    # A new word depends on the one 227 positions earlier, so that many can be computed in parallel.
    chunk_size = _STATE_SIZE - _MIDDLE_OFFSET
    for start in range(0, count, chunk_size):
        stop = min(start + chunk_size, count)
        joined = (words[start:stop] & _UPPER_MASK) | (words[start + 1 : stop + 1] & _LOWER_MASK)
        middle = words[start + _MIDDLE_OFFSET : stop + _MIDDLE_OFFSET]
        twisted = middle ^ (joined >> 1) ^ ((joined & 1) * _TWIST_MATRIX)
        words = jnp.concatenate([words, twisted])
    return _temper_words(words[_STATE_SIZE:])


def _make_key(seed: UInt[Array, "3 batch"], day: Int[Array, " batch"]) -> list[Word]:
    """Return the words of `abs(seed * 1_000_003 ^ day)`, low word first."""
    product, carry = [], jnp.zeros_like(seed[0])
    for word in seed:
        product.append(word * _SEED_FACTOR + carry)
        carry = _multiply_high(word) + (product[-1] < carry)
    product[0] ^= day.astype(jnp.uint32)

    # Negate a negative product: invert it and add one, with a carry across the words.
    is_negative = (product[-1] >> 31) == 1
    key, increment = [], is_negative
    for word in product:
        key.append(jnp.where(is_negative, ~word + increment, word))
        increment &= word == 0
    return key


def _multiply_high(word: Word) -> Word:
    """Return the high 32 bits of `word * _SEED_FACTOR`, by Horner's rule on its bytes."""
    # In JAX 0.10, `lax.mulhi` fails under `shard_map`.
    high = jnp.zeros_like(word)
    for shift in range(0, 32, 8):
        high = (high + ((word >> shift) & 0xFF) * _SEED_FACTOR) >> 8
    return high


def _seed_generator(key: list[Word], schedule: Schedule) -> Words:
    """Return the generator's state after seeding it with `key`, in two passes over the state."""
    # The first pass cycles through the key without its high zero words, and adds each word and its index.
    key_length = jnp.where(key[2] != 0, 3, jnp.where(key[1] != 0, 2, 1))

    def get_addend(phase: int) -> Word:
        return jnp.choose(
            key_length - 1, [key[phase % length] + phase % length for length in (1, 2, 3)], mode="clip"
        )

    addends = jnp.stack([get_addend(phase) for phase in range(_KEY_PERIOD)])

    def mix_first_pass(previous: Word, inputs: tuple[Any, Any]) -> Word:
        word, phase = inputs
        addend = lax.dynamic_index_in_dim(addends, phase, keepdims=False)
        return (word ^ _scramble_word(previous, 1664525)) + addend

    def mix_second_pass(previous: Word, inputs: tuple[Word, Any]) -> Word:
        word, index = inputs
        return (word ^ _scramble_word(previous, 1566083941)) - index

    # The first pass starts at word 1 and the second at word 2. Each wraps around and ends on word 1.
    initial, indices = _make_initial_state(), np.arange(_STATE_SIZE, dtype=np.uint32)
    phases = indices % _KEY_PERIOD
    word_1 = mix_first_pass(jnp.full_like(key[0], initial[0]), (initial[1], phases[0]))
    last_word, later_words = schedule.scan_recurrence(mix_first_pass, word_1, (initial[2:], phases[1:-1]))
    word_1 = mix_first_pass(last_word, (word_1, phases[-1]))
    last_word, later_words = schedule.scan_recurrence(mix_second_pass, word_1, (later_words, indices[2:]))
    word_1 = mix_second_pass(last_word, (word_1, indices[1]))
    word_0 = jnp.full_like(word_1, _UPPER_MASK)
    return jnp.concatenate([word_0[None], word_1[None], later_words])


def _scramble_word(word: Any, factor: int) -> Any:
    return (word ^ (word >> 30)) * factor


@functools.cache
def _make_initial_state() -> UInt[np.ndarray, " word"]:
    """Return the generator's state before a key is mixed in."""
    words = [19650218]
    for index in range(1, _STATE_SIZE):
        words.append((_scramble_word(words[-1], 1812433253) + index) % 2**32)
    return np.array(words, np.uint32)


def _temper_words(words: Words) -> Words:
    words ^= words >> 11
    words ^= (words << 7) & np.uint32(0x9D2C5680)
    words ^= (words << 15) & np.uint32(0xEFC60000)
    return words ^ (words >> 18)
