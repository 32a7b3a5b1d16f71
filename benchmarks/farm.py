"""The farm's engine in a user's own code, at scale, and on other styles of play."""

import functools
import resource
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Int
from timing import report_throughput, time_call
from workload import Workload, count_steps, encode_tapes, repeat_recordings

from verdax.agents.kaggriculture.roster import load_agent
from verdax.arena.fixtures import fresh_fixtures
from verdax.arena.games import MatchResults, play
from verdax.arena.games.match_step import StepRecord
from verdax.arena.parity.fuzzing import FUZZING_CONFIGURATIONS, generate_tape
from verdax.arena.parity.reference import import_official_package
from verdax.envs.blocks import block_jit, in_blocks
from verdax.envs.common.schedule import get_default_schedule
from verdax.envs.kaggriculture import (
    Action,
    Game,
    Recording,
    Rules,
    State,
    make_rules,
    masks,
    replay,
    reset,
    step,
)
from verdax.envs.kaggriculture.catalog import PLAYER_COUNT
from verdax.envs.kaggriculture.env import Kaggriculture
from verdax.envs.kaggriculture.labels import lessons
from verdax.envs.kaggriculture.macro import MacroAction, execute
from verdax.envs.kaggriculture.observation import Observation
from verdax.envs.kaggriculture.replays.recordings import MIN_UNIT_CAPACITY, group_by_rules
from verdax.envs.kaggriculture.replays.tapes import Tape

LARGE_BATCH_SIZE = 16_384
LARGE_BATCH_STEP_COUNT = 48
OTHER_CONFIGURATIONS = ("small shed", "odd curves", "tiny board")


class _ObservedState(NamedTuple):
    state: State
    observation: Observation
    masks: list[Any]


def benchmark_scaling(workload: Workload) -> Iterator[str]:
    """Time one compiled `replay` of `workload` at each batch size, with the peak host memory."""
    recordings = encode_tapes(workload.load_tapes())
    replay(repeat_recordings(recordings, get_default_schedule().block_size))
    for game_count in (256, 1024, 6656, 65_536):
        batch = repeat_recordings(recordings, game_count)
        rate = count_steps(batch) / time_call(functools.partial(replay, batch))
        yield (
            f"replay, {game_count:,} games: {rate:,.0f} steps/s; "
            f"peak host memory so far {get_peak_memory():.2f} GiB"
        )


def benchmark_play_styles(workload: Workload) -> Iterator[str]:
    """Time `replay` of `workload`, of agents' games and of other configurations.

    The agents' games are recorded first, so that only the engine is timed.
    """

    def report_replay(name: str, recordings: list[Recording], reference_rate: float | None = None) -> str:
        batch = repeat_recordings(recordings, 1024)
        return report_throughput(name, functools.partial(replay, batch), count_steps(batch), reference_rate)

    yield report_replay("The games given", encode_tapes(workload.load_tapes()))
    for agent_name in ("random", "script"):
        yield report_replay(f"Games of {agent_name}", _record_self_play(agent_name, 256))
    if workload.expected_file:  # generating a game needs the official package
        return
    for name in OTHER_CONFIGURATIONS:
        tapes = [generate_tape(index, FUZZING_CONFIGURATIONS[name]) for index in range(8)]
        recordings = [Recording.from_tape(tape, name) for tape in tapes]
        yield report_replay(f"Generated games, {name}", recordings, workload.measure_reference_rate(tapes))


def benchmark_step(workload: Workload) -> Iterator[str]:
    """Time a user's own `scan` of `step` over `workload`, at the default `max_units`.

    The step is the first axis of the actions, unless a row says otherwise.
    """
    tapes = _select_equal_length(workload.load_tapes())
    reference_rate = workload.measure_reference_rate(tapes)
    rules = make_rules(tapes[0].configuration)
    recordings = [Recording.from_tape(tape, "game", rules.max_units) for tape in tapes]
    batch = repeat_recordings(recordings, _get_block_size())
    commands = np.stack([game.commands for game in batch]).swapaxes(2, 3)  # [game, step, row, player]
    state = reset(rules, [game.seed for game in batch])
    batch_first_state = jax.tree.map(lambda leaf: jnp.moveaxis(leaf, -1, 0), state)

    def create_actions(game_axis: int, steps: slice = slice(None)) -> Action:
        parts = np.split(commands[:, steps], [rules.max_units], axis=2)
        return Action(*(jnp.asarray(np.moveaxis(part, 0, game_axis)) for part in parts))

    def report_scan(name: str, scan: Callable[..., State], state: State, actions: Action) -> str:
        step_count = actions.units.size // (rules.max_units * PLAYER_COUNT)
        run = functools.partial(scan, rules, state, actions)
        return report_throughput(name, run, step_count, reference_rate)

    scan = jax.jit(_scan_steps)
    yield report_scan(f"scan of step, {len(batch)} games", scan, state, create_actions(-1))
    for name, game_axis in (("The same by vmap", 1), ("By vmap, with actions game first", 0)):
        vmapped_scan = jax.jit(jax.vmap(_scan_steps, (None, 0, game_axis)))
        yield report_scan(name, vmapped_scan, batch_first_state, create_actions(game_axis))

    middle_step = commands.shape[1] // 2
    middle_state = scan(rules, state, create_actions(-1, slice(middle_step)))
    middle_actions = create_actions(-1, slice(middle_step, middle_step + LARGE_BATCH_STEP_COUNT))
    large_state, large_actions = jax.tree.map(
        lambda leaf: jnp.tile(leaf, LARGE_BATCH_SIZE // len(batch)), (middle_state, middle_actions)
    )
    name = f"scan of {LARGE_BATCH_STEP_COUNT} steps in mid-game, {LARGE_BATCH_SIZE:,} games"
    yield report_scan(name, scan, large_state, large_actions)
    yield report_scan("The same by in_blocks", in_blocks(_scan_steps), large_state, large_actions)


def benchmark_large_batches(workload: Workload) -> Iterator[str]:
    """Time whole games of `workload` whose commands are on the device, which excludes host transfers."""
    rules, recordings, commands = stack_largest_group(encode_tapes(workload.load_tapes()))
    expected_money = replay(recordings).money
    batch_sizes = (256, 4096) if jax.default_backend() == "cpu" else (4096, 65_536, 262_144)
    for batch_size in batch_sizes:
        game_indices = np.arange(batch_size) % len(recordings)
        state = reset(rules, [recordings[index].seed for index in game_indices])
        run = functools.partial(replay_commands, rules, state, commands, jnp.asarray(game_indices))
        yield report_throughput(f"scan of step, {batch_size:,} games", run, batch_size * len(commands))
        assert (expected_money[game_indices] == run().money.T).all()


def benchmark_observations(workload: Workload) -> Iterator[str]:
    """Time `workload` with observations, masks and the executor, and then one game through `Game`."""
    tapes = _select_equal_length(workload.load_tapes())[:32]
    recordings = encode_tapes(tapes)
    labels = {game.game_index: game.labels for game in lessons(recordings, lambda _: None)}
    game_indices = [index % len(tapes) for index in range(_get_block_size())]
    actions = jax.tree.map(
        lambda *leaves: jnp.asarray(np.stack(leaves, axis=1)), *(labels[index] for index in game_indices)
    )
    env = Kaggriculture(make_rules(tapes[0].configuration))
    state = reset(env.rules, [tapes[index].seed for index in game_indices])
    run = functools.partial(_scan_macro_actions, env, state, actions)
    yield report_throughput(
        "Engine, both observations, all masks and the executor",
        run,
        len(game_indices) * len(tapes[0].actions),
        workload.measure_reference_rate(tapes),
    )
    assert (replay(recordings).money[game_indices] == run().state.money.T).all()

    tape = tapes[0]
    step_count = len(tape.actions)
    official_rate = None
    if not workload.expected_file:
        official = import_official_package().make("kaggriculture", tape.configuration | {"seed": tape.seed})
        official_rate = step_count / time_call(lambda: [official.step(list(pair)) for pair in tape.actions])
        yield f"Official env.step: {official_rate:,.0f} steps/s"
    yield report_throughput(
        "Game.step and both observations", lambda: _play_tape(tape), step_count, official_rate, "env.step"
    )


def stack_largest_group(
    games: list[Recording],
) -> tuple[Rules, list[Recording], Int[Array, "step row player game"]]:
    """Return the largest subset of `games` that can share a batch: its rules, recordings and commands."""
    rules, indices = max(group_by_rules(games), key=lambda group: len(group[1]))
    recordings = [games[index] for index in indices]
    commands = np.stack([game.commands for game in recordings]).transpose(1, 3, 2, 0)
    return rules, recordings, jnp.asarray(commands)


@block_jit
def replay_commands(
    rules: Rules,
    state: State,
    commands: Int[Array, "step row player game"],
    game_indices: Int[Array, " batch"],
) -> State:
    """Return the final state of a batch in which element `i` plays game `game_indices[i]` of `commands`."""

    def step_batch(state: State, rows: Int[Array, "row player game"]) -> tuple[State, None]:
        action = rules.schedule.materialize_result(
            lambda: Action.from_rows(rows[..., game_indices], rules.max_units)
        )
        return step(rules, state, action), None

    final_state, _ = lax.scan(step_batch, state, commands)
    return final_state


def get_peak_memory() -> float:
    """Return the peak resident memory of this process, in GiB."""
    units_per_gib = 2**30 if sys.platform == "darwin" else 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / units_per_gib


def _scan_steps(rules: Rules, state: State, actions: Action) -> State:
    final_state, _ = lax.scan(lambda state, action: (step(rules, state, action), None), state, actions)
    return final_state


@block_jit
def _scan_macro_actions(env: Kaggriculture, state: State, actions: MacroAction) -> _ObservedState:
    """Observations and masks are in the carry and the result, so every step writes all of them to memory."""

    def observe_state(state: State) -> _ObservedState:
        observation = env.observe(state)
        mask_functions = masks.job_mask, masks.raw_mask, masks.order_limits
        action_masks = [jax.vmap(jax.vmap(function))(observation) for function in mask_functions]
        return _ObservedState(state, observation, action_masks)

    def step_batch(carry: _ObservedState, action: MacroAction) -> tuple[_ObservedState, None]:
        commands = jax.vmap(jax.vmap(execute))(carry.observation, action)
        state, _ = env.step(carry.state, commands)
        return observe_state(state), None

    final_carry, _ = lax.scan(step_batch, observe_state(state), actions)
    return final_carry


def _play_tape(tape: Tape) -> None:
    game = Game(tape.configuration | {"seed": tape.seed})
    for actions in tape.actions:
        game.step(actions)
        for player in range(PLAYER_COUNT):
            game.observation(player)


def _record_self_play(agent_name: str, game_count: int) -> list[Recording]:
    agent, fixtures = load_agent(agent_name), fresh_fixtures(game_count)
    recordings: list[Recording] = []

    class CommandRecorder:
        """A `BlockCallback` that appends the games of its block to `recordings`."""

        def __init__(self, rules: Rules, game_indices: list[int]) -> None:
            self.rules = rules
            self.game_indices = game_indices
            self.step_commands: list[np.ndarray] = []

        def on_step(self, step: int, state: State, record: StepRecord | None) -> None:
            if record:
                self.step_commands.append(np.asarray(record.commands).T)

        def on_block_end(self, results: MatchResults) -> None:
            unused_units = slice(MIN_UNIT_CAPACITY, self.rules.max_units)
            block_commands = np.delete(np.stack(self.step_commands, axis=1), unused_units, -1)
            for index, commands in zip(self.game_indices, block_commands, strict=False):
                fixture = fixtures[index]
                money = results.money[index].tolist()  # by side, and a recording needs it by seat
                recording = Recording(
                    name=agent_name,
                    seed=fixture.seed,
                    configuration=fixture.configuration,
                    players=(agent_name, agent_name),
                    rewards=money[::-1] if fixture.seat else money,
                    max_units=MIN_UNIT_CAPACITY,
                    commands=commands.copy(),
                )
                recordings.append(recording)

    play(agent, agent, fixtures, CommandRecorder)
    assert replay(recordings).money.tolist() == [game.rewards for game in recordings]
    return recordings


def _select_equal_length(tapes: list[Tape]) -> list[Tape]:
    return [tape for tape in tapes if len(tape.actions) == len(tapes[0].actions)]


def _get_block_size() -> int:
    return min(get_default_schedule().block_size, 4096)
