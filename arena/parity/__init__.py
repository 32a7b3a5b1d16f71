"""Comparing our engine with the official one, in every field of every observation."""

import contextlib
import io
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import msgspec

from verdax.arena.parity.reference import OfficialGame
from verdax.envs.blocks import MIN_BLOCK_SIZE
from verdax.envs.common.errors import VerdaxError
from verdax.envs.common.formatting import format_count
from verdax.envs.kaggriculture.catalog import PLAYER_COUNT
from verdax.envs.kaggriculture.engine.faults import Fault, check
from verdax.envs.kaggriculture.official import to_observation
from verdax.envs.kaggriculture.replays.recordings import Recording, replay_states
from verdax.envs.kaggriculture.replays.tapes import Tape
from verdax.envs.kaggriculture.state import State

_MISSING_VALUE = "(absent)"
_TAPES_PER_CHUNK = 2 * MIN_BLOCK_SIZE

FieldDifference = tuple[str, Any, Any]  # the field's path, our value and the official value


class Mismatch(msgspec.Struct):
    """The first difference in a game."""

    game: str
    step: int
    field: str
    ours: Any
    official: Any

    def __str__(self) -> str:
        return f"{self.game}, step {self.step}, {self.field}: ours {self.ours!r}, official {self.official!r}"


class ParityReport(msgspec.Struct):
    """The report of `eval.py parity`."""

    games: int = 0
    transitions: int = 0  # the number that matched
    mismatches: int = 0  # the number of games with a difference
    details: list[Mismatch] = []

    def format_summary(self) -> str:
        """Format one line per mismatch, followed by the totals."""
        totals = (
            f"{format_count(self.games, 'game')}, {format_count(self.transitions, 'transition')}, "
            f"{format_count(self.mismatches, 'mismatch', 'mismatches')}"
        )
        return "\n".join([*map(str, self.details), totals])


def check_parity(
    tapes: Iterable[tuple[str, Tape]], *, on_progress: Callable[[ParityReport], None] | None = None
) -> ParityReport:
    """Play `tapes`, given with their names, on both engines. They are read lazily, a chunk at a time.

    `on_progress` receives the report so far, after each game.
    """
    report, remaining_tapes = ParityReport(), iter(tapes)
    while chunk := list(itertools.islice(remaining_tapes, _TAPES_PER_CHUNK)):
        recordings = [Recording.from_tape(tape, name) for name, tape in chunk]
        for index, states in replay_states(recordings):
            name, tape = chunk[index]
            transition_count, mismatch = compare_game(name, tape, states)
            report.games += 1
            report.transitions += transition_count
            if mismatch:
                report.mismatches += 1
                report.details.append(mismatch)
            if on_progress:
                on_progress(report)
    return report


def compare_game(
    name: str, tape: Tape, states: Sequence[State], interpreter: Callable[..., Any] | None = None
) -> tuple[int, Mismatch | None]:
    """Play `tape` on the official engine, or on `interpreter`, and compare each step with our `states`.

    Returns the number of transitions that matched, and the first mismatch, labelled `name`. Where the
    official engine raises on an action, ours must report a fault on the same step.
    """
    official_game = OfficialGame(tape.seed, tape.configuration, interpreter)
    configuration = tape.parse_configuration()
    for step, state in enumerate(states):
        official_error = _try_step(official_game, tape.actions[step - 1]) if step > 0 else None
        if official_error and (state.fault & Fault.UNREADABLE_ACTION).any():
            return step, None
        if official_error or state.fault.any():
            return step - 1, Mismatch(name, step, "error", _get_fault_message(state, name), official_error)
        is_done = int(state.step) == configuration.transition_count
        for player in range(PLAYER_COUNT):
            ours = to_observation(state, player, configuration)
            ours |= {"done": is_done, "reward": float(is_done * state.money[player])}
            official = official_game.observation(player)
            official |= {"done": official_game.done, "reward": official_game.get_reward(player)}
            if difference := next(find_differences(ours, official, f"observation[{player}]"), None):
                return max(step - 1, 0), Mismatch(name, step, *difference)
    return len(tape.actions), None


def find_differences(ours: Any, official: Any, path: str = "") -> Iterator[FieldDifference]:
    """Yield each field, below `path`, in which the JSON objects `ours` and `official` differ.

    Types must match too, and so must the order of keys in nested objects.
    """
    for key in official | ours:
        our_value, official_value = ours.get(key, _MISSING_VALUE), official.get(key, _MISSING_VALUE)
        yield from _find_value_differences(our_value, official_value, f"{path}.{key}")


def _find_value_differences(ours: Any, official: Any, path: str) -> Iterator[FieldDifference]:
    if msgspec.json.encode(ours) == msgspec.json.encode(official):
        return
    if isinstance(ours, dict) and isinstance(official, dict):
        yield from find_differences(ours, official, path)
        if list(ours) != list(official):
            yield f"{path} (order of keys)", list(ours), list(official)
    elif isinstance(ours, list) and isinstance(official, list):
        pairs = itertools.zip_longest(ours, official, fillvalue=_MISSING_VALUE)
        for index, (our_item, official_item) in enumerate(pairs):
            yield from _find_value_differences(our_item, official_item, f"{path}[{index}]")
    else:
        yield path, ours, official


def _try_step(official_game: OfficialGame, actions: Sequence[Any]) -> str | None:
    """Step `official_game`, and return the exception that it raises, if any, as text."""
    try:
        with contextlib.redirect_stdout(io.StringIO()):  # it prints a warning for very large orders
            official_game.step(actions)
    except Exception as error:
        return repr(error)
    return None


def _get_fault_message(state: State, name: str) -> str | None:
    try:
        check(state, [name])
    except VerdaxError as error:
        return str(error)
    return None
