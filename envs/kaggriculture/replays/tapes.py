"""Decoding the JSON of a recorded game: a Kaggle replay, or a Verdax tape."""

import json
import math
import re
from typing import Any, Generic, TypeVar

import msgspec
import numpy as np

from verdax.envs.kaggriculture.catalog import ENGINE_VERSION, PLAYER_COUNT
from verdax.envs.kaggriculture.configuration import Configuration
from verdax.envs.kaggriculture.engine.mt19937 import check_seed
from verdax.envs.kaggriculture.luck import Luck
from verdax.envs.kaggriculture.replays.recorded_luck import read_replay_luck

TAPE_VERSION = 1
# A decoded value can take 40 times the memory of its JSON. A real replay of 256 MiB is within both limits.
MAX_JSON_CONTAINERS = 4_000_000
MAX_JSON_VALUES = 16_000_000
_CONFIGURATION_KEYS = {field.encode_name for field in msgspec.structs.fields(Configuration)}
_FAILURE_STATUSES = ("ERROR", "INVALID", "TIMEOUT")
_DEFAULT_PLAYER_NAMES = ("player 0", "player 1")
_ACTION_DECODER = msgspec.json.Decoder(float_hook=float)  # the hook reads 1e999 as Python does

ActionT = TypeVar("ActionT")  # an official action: any JSON value, or `msgspec.Raw` to defer parsing it
FinalMoney = tuple[float | None, float | None]  # by seat; None if it is unknown
CrashSteps = tuple[int | None, int | None]  # by seat, the first step without an action


class Tape(msgspec.Struct, Generic[ActionT], kw_only=True):
    """The inputs that replay a game. `actions[t]` is both actions for the observations of step t."""

    version: int = 1  # also of a tape without this key
    episode_id: int | str | None = None
    module_version: str | None = None  # of kaggle-environments
    seed: int
    configuration: dict[str, Any] = {}
    players: tuple[str, str] = _DEFAULT_PLAYER_NAMES
    rewards: FinalMoney = (None, None)
    crashes: CrashSteps = (None, None)
    actions: list[tuple[ActionT, ActionT]]

    def parse_configuration(self) -> Configuration:
        """Return the game's configuration, without unknown keys, which the official engine ignored."""
        known_items = {key: value for key, value in self.configuration.items() if key in _CONFIGURATION_KEYS}
        return Configuration.parse(known_items)

    @property
    def has_older_rules(self) -> bool:
        """Whether a release of the official engine before `ENGINE_VERSION` played this game."""
        version = _parse_version(self.module_version or "")
        return bool(version) and version < _parse_version(ENGINE_VERSION)


class ArenaTape(Tape[ActionT], kw_only=True):
    """A game that the arena saved, and that the official engine cannot repeat from its seed."""

    reason: str  # why it cannot
    luck: Luck
    on_credit: bool  # if so, both players' orders are limited to what they traded, and both may borrow


# The parts of a Kaggle replay that a tape needs. Decoding skips the bulk of the observations.
class _Farm(msgspec.Struct):
    money: float | None = None


class _Observation(msgspec.Struct):
    farms: list[_Farm] = []


class _Seat(msgspec.Struct, Generic[ActionT]):
    action: ActionT = None  # type: ignore[assignment]
    status: str = "ACTIVE"
    observation: _Observation | None = None


class _Agent(msgspec.Struct):
    name: str | None = msgspec.field(default=None, name="Name")


class _Info(msgspec.Struct):
    seed: int | None = None
    episode_id: int | str | None = msgspec.field(default=None, name="EpisodeId")
    team_names: list[str | None] = msgspec.field(default_factory=list, name="TeamNames")
    agents: list[_Agent] = msgspec.field(default_factory=list, name="Agents")
    # Only replays that Verdax saved have these three.
    saved_by: str | None = msgspec.field(default=None, name="savedBy")
    unrepeatable_reason: str | None = msgspec.field(default=None, name="unrepeatable")
    on_credit: bool = msgspec.field(default=False, name="onCredit")


class _Replay(msgspec.Struct, Generic[ActionT]):
    steps: list[list[_Seat[ActionT]]] | None = None  # None if the file is a tape
    version: int | str = 1
    name: str = "kaggriculture"
    module_version: str | None = None
    info: _Info | None = None
    configuration: dict[str, Any] = {}
    rewards: list[float | None] | None = None


def decode_tape(data: bytes, action_type: Any = Any) -> Tape[Any]:
    """Decode `data`, a replay or a tape in UTF-8 JSON, with each action as an `action_type`.

    Raise `ValueError`, with the reason, if the game cannot be replayed.
    """
    _check_value_counts(data)
    replay = _decode_json(data, _Replay[action_type])
    if replay.steps is not None:
        tape = _convert_replay(replay)
    elif replay.version in (TAPE_VERSION, str(TAPE_VERSION)):
        tape = _decode_json(data, Tape[action_type])
    else:
        raise ValueError(f"a tape of version {replay.version!r}, but this release reads {TAPE_VERSION}")

    check_seed(tape.seed)
    if not tape.actions:
        raise ValueError("no step was played")
    configuration = tape.parse_configuration()
    step_count = len(tape.actions)
    if step_count > configuration.transition_count:
        raise ValueError(
            f"it has {step_count} steps of actions, but its season has {configuration.transition_count}"
        )
    tape.rewards = _replace_nan(tape.rewards[0]), _replace_nan(tape.rewards[1])
    if tape.has_older_rules and tape.rewards == (None, None):
        raise ValueError(f"played under the rules of {tape.module_version}, with no money to check it by")

    if replay.steps and replay.info and replay.info.unrepeatable_reason:
        return ArenaTape(
            **msgspec.structs.asdict(tape),
            reason=replay.info.unrepeatable_reason,
            luck=read_replay_luck(data, configuration),
            on_credit=replay.info.on_credit,
        )
    return tape


def parse_action(action: Any) -> Any:
    """Return `action` as a JSON value, decoding it if it is `msgspec.Raw`."""
    return _ACTION_DECODER.decode(action) if isinstance(action, msgspec.Raw) else action


def _check_value_counts(data: bytes) -> None:
    """Bound the decoded size of `data` by its delimiters, so that a small gzip cannot exhaust the memory."""
    characters = np.frombuffer(data, np.uint8)
    limits = ((MAX_JSON_CONTAINERS, b"[{", "arrays and objects"), (MAX_JSON_VALUES, b",", "values"))
    for max_count, delimiters, description in limits:
        if len(data) <= max_count:
            continue
        if sum(np.count_nonzero(characters == delimiter) for delimiter in delimiters) > max_count:
            raise ValueError(f"its JSON has over {max_count:,} {description}, far more than a game needs")


def _decode_json(data: bytes, generic_type: Any) -> Any:
    """Decode `data` as `generic_type`, a parametrised struct."""
    try:
        return msgspec.json.Decoder(generic_type, strict=False, float_hook=float).decode(data)
    except msgspec.DecodeError as error:
        if isinstance(error, msgspec.ValidationError) or not (b"NaN" in data or b"Infinity" in data):
            raise
    # Python writes NaN and Infinity, and only its own, slower parser reads them.
    return msgspec.convert(json.loads(data), generic_type.__origin__, strict=False)


def _convert_replay(replay: _Replay[Any]) -> Tape[Any]:
    steps = replay.steps or []
    info = replay.info or _Info()
    if replay.name != "kaggriculture":
        raise ValueError(f"a replay of {replay.name!r}")
    if not steps or any(len(seats) != PLAYER_COUNT for seats in steps):
        raise ValueError("the replay needs steps, each with two players")
    crash_steps = _find_crash_step(steps, 0), _find_crash_step(steps, 1)
    if 0 in crash_steps and not (info.saved_by or info.unrepeatable_reason):
        player = crash_steps.index(0)
        raise ValueError(f"player {player} crashed before play, with status {steps[1][player].status}")
    if info.seed is None:
        raise ValueError("the replay has no `info.seed`")
    name_by_seat = dict(enumerate(info.team_names or [agent.name for agent in info.agents]))
    first_name, second_name = (
        name_by_seat.get(seat) or default for seat, default in enumerate(_DEFAULT_PLAYER_NAMES)
    )
    return Tape(
        episode_id=info.episode_id,
        module_version=replay.module_version,
        seed=info.seed,
        configuration=replay.configuration,
        players=(first_name, second_name),
        rewards=(_get_final_money(replay, steps[-1], 0), _get_final_money(replay, steps[-1], 1)),
        crashes=crash_steps,
        actions=[(first.action, second.action) for first, second in steps[1:]],
    )


def _find_crash_step(steps: list[list[_Seat[Any]]], player: int) -> int | None:
    """Return the first step at which `player` failed. The last step may not show it: it marks all DONE."""
    for step, seats in enumerate(steps[1:]):
        if seats[player].status in _FAILURE_STATUSES:
            return step
    return None


def _get_final_money(replay: _Replay[Any], last_seats: list[_Seat[Any]], player: int) -> float | None:
    """Return the reward of `player`, or else its money in the last observation.

    The reward is null after a crash, and 0 before the season ends.
    """
    rewards = replay.rewards or []
    reward = _replace_nan(rewards[player]) if player < len(rewards) else None
    if reward is not None and (reward != 0 or last_seats[player].status == "DONE"):
        return reward
    observation = last_seats[0].observation
    if observation and len(observation.farms) == PLAYER_COUNT:
        return observation.farms[player].money
    return None


def _replace_nan(money: float | None) -> float | None:
    return None if money is None or math.isnan(money) else money


def _parse_version(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]
