"""The device side of a match: its state, and the compiled loops around the engine's step.

Both loops, `play_steps_with_agents` and `play_steps_with_commands`, advance by `_step_match`. A `row` axis
lists one player's commands: one row per unit, then one per market order. A `player` axis is indexed by seat.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jaxtyping import Bool, Int

from verdax.agents.agent import GAME_AXIS, Remembering
from verdax.agents.kaggriculture import ghosts
from verdax.arena.games.ledger import DeviceLedger, record_orders
from verdax.envs.blocks import block_jit
from verdax.envs.common.retracing import RetracingJit
from verdax.envs.common.schedule import set_row
from verdax.envs.kaggriculture import engine
from verdax.envs.kaggriculture.array_ops import sum_rows
from verdax.envs.kaggriculture.bitfields import OP
from verdax.envs.kaggriculture.catalog import PLAYER_COUNT, Op, Trade
from verdax.envs.kaggriculture.engine.rules import Rules
from verdax.envs.kaggriculture.env import Kaggriculture
from verdax.envs.kaggriculture.observation import Observation, observe_seat_batch
from verdax.envs.kaggriculture.replays.credit import collect_debt, lend_money
from verdax.envs.kaggriculture.state import Action, Report, State

CommandRows = Int[Array, "batch row"]  # one side's commands for one step
AgentMemories = dict[int, Any]  # by side


class PlayerCounters(NamedTuple):
    """Counts of what a player did and lost. The field names are keys in the JSON of `eval.py audit`."""

    commands: Array  # unit commands other than PASS
    wasted: Array  # unit commands that changed nothing
    orders: Array  # market orders
    failed: Array  # market orders that traded nothing
    hand_turns: Array  # turns summed over the hired hands
    idle: Array  # turns in which a hand passed
    sold: Array  # items sold
    dumped: Array  # items sold for $5 or less
    revenue: Array  # dollars
    destroyed: Array  # items that exceeded the shed's capacity
    rotted: Array  # yield lost by overripe plants
    withered: Array  # plants that died unwatered
    escaped: Array  # animals that left unfed
    repeated: Array  # commands of a ghost's recorded work that succeeded again


class MatchState(struct.PyTreeNode):
    """The engine's state of a block, with what the match tracks beside it."""

    state: State
    first_seat: Int[Array, " batch"]  # the seat of the first player
    counters: Int[Array, "day counter player batch"]  # the fields of `PlayerCounters`
    debt: Int[Array, "player batch"]  # dollars that a ghost owes
    peak_debt: Int[Array, "player batch"]
    ledger: DeviceLedger | None = None  # if None, the compiled step has no code for it

    @classmethod
    def create_initial(cls, state: State, first_seat: Int[Array, " batch"], day_count: int) -> "MatchState":
        """Wrap the initial `state` of games of `day_count` days, with zero counters and debt."""
        player_shape = state.money.shape
        return cls(
            state,
            jnp.asarray(first_seat),
            counters=jnp.zeros((day_count, len(PlayerCounters._fields), *player_shape), jnp.int32),
            debt=jnp.zeros(player_shape, jnp.int32),
            peak_debt=jnp.zeros(player_shape, jnp.int32),
        )


class DayInputs(NamedTuple):
    """The inputs of one day that do not depend on the players' decisions."""

    commands: Int[Array, "batch hour player row"]  # from the recording
    work: Bool[Array, "batch hour player row"]  # which of them had an effect there, moves excluded
    is_recorded: Bool[Array, " side"]  # whether each side follows `commands`
    has_credit: Bool[Array, " batch"]  # whether a recorded player may borrow
    weeds: Int[Array, "tile player batch"]  # for the night's `Action.weeds`


class StepRecord(NamedTuple):
    """What happened in one step."""

    commands: Int[Array, "row player batch"]  # as given
    executed: Int[Array, "row player batch"]  # with each order reduced to the amount that it traded
    work: Bool[Array, "row player batch"]  # which commands had an effect, moves excluded
    weeds: Int[Array, "tile player batch"]  # meaningful only after a night
    destroyed: Int[Array, "player batch"]  # items that exceeded the shed's capacity


class DayRecord(NamedTuple):
    """`StepRecord.executed` and `StepRecord.work` for each hour of the current day."""

    executed: Int[Array, "hour row player batch"]
    work: Bool[Array, "hour row player batch"]

    @classmethod
    def create_empty(cls, inputs: DayInputs) -> "DayRecord":
        """Allocate a zeroed record that matches the sizes of `inputs`."""
        batch_size, hour_count, _, row_count = inputs.commands.shape
        shape = hour_count, row_count, PLAYER_COUNT, batch_size
        return cls(jnp.zeros(shape, jnp.int32), jnp.zeros(shape, bool))


def _jit_with_agents(function: Callable[..., Any], **options: Any) -> RetracingJit:
    """Compile a `function` that traces user-defined agents.

    A change to an agent takes effect only after `reload_agents`, so one match never mixes two versions.
    """
    return RetracingJit(function, functools.partial(block_jit, **options), detects_changes=False)


def reload_agents() -> None:
    """Make the next games read the globals, closures and attributes of user-defined agents again."""
    for function in (init_agent_memory, act, play_steps_with_agents):
        function.expire_traces()


@_jit_with_agents
def init_agent_memory(rules: Rules, agent: Remembering, state: State, seats: Int[Array, " batch"]) -> Any:
    """Return the batched initial memory of `agent`, which plays in `seats` of `state`."""
    memory = jax.vmap(agent.begin)(observe_seat_batch(rules, state, seats))
    # A weakly typed leaf can become strong in the first turn, which would compile the agent again.
    return jax.tree.map(lambda leaf: leaf.astype(leaf.dtype) if jax.typeof(leaf).weak_type else leaf, memory)


def _choose_commands(
    rules: Rules, agent: Remembering, memory: Any, state: State, seats: Int[Array, " batch"]
) -> tuple[Any, CommandRows]:
    """Run `agent` for one step in `seats` of `state`, and return its next `memory` and its commands.

    Its random key depends only on the seed, the seat and the step, so a game is the same in any match.
    """

    def derive_key(seed: Int[Array, "3"], seat: Int[Array, ""], step: Int[Array, ""]) -> Array:
        game_key = jax.random.fold_in(jax.random.key(seed[0]), seed[1])
        return jax.random.fold_in(game_key, PLAYER_COUNT * step + seat)

    keys = jax.vmap(derive_key)(state.seed.T, seats, state.step)
    observations = observe_seat_batch(rules, state, seats)
    memory, commands = jax.vmap(agent.act, axis_name=GAME_AXIS)(memory, observations, keys)
    return memory, Kaggriculture(rules).concatenate_commands(commands)


act = _jit_with_agents(_choose_commands)  # for a caller on the host


@block_jit
def observe_seats(rules: Rules, state: State, seats: Int[Array, " batch"]) -> Observation:
    """Return the batched observation of the players in `seats` of `state`, for a caller on the host."""
    return observe_seat_batch(rules, state, seats)


@functools.partial(_jit_with_agents, donate_argnames="match_state")
def play_steps_with_agents(
    rules: Rules,
    match_state: MatchState,
    agents: dict[int, Remembering],
    memories: AgentMemories,
    inputs: DayInputs,
    step_count: Int[Array, ""],
) -> tuple[MatchState, AgentMemories]:
    """Play `step_count` steps of one day with `agents` fused into the loop, and return the new `memories`.

    `agents` and `memories` are keyed by side, and a side without an agent follows `inputs.commands`. It
    compiles once for each pair of agents. `match_state` is donated.
    """

    def play_step(_: Array, carry: tuple[MatchState, AgentMemories]) -> tuple[MatchState, AgentMemories]:
        match_state, memories = carry
        next_memories = dict(memories)
        commands = [jnp.zeros_like(inputs.commands[:, 0, 0])] * PLAYER_COUNT
        for side, agent in agents.items():
            seats = match_state.first_seat ^ side
            next_memories[side], commands[side] = _choose_commands(
                rules, agent, memories[side], match_state.state, seats
            )
        match_state, _step_record = _step_match(rules, match_state, commands[0], commands[1], inputs)
        return match_state, next_memories

    return lax.fori_loop(0, step_count, play_step, (match_state, memories))


@block_jit(donate_argnames=("match_state", "day_record"))
def play_steps_with_commands(
    rules: Rules,
    match_state: MatchState,
    day_record: DayRecord,
    commands: tuple[CommandRows, CommandRows],
    inputs: DayInputs,
    hour_range: Int[Array, " 2"],
) -> tuple[MatchState, DayRecord, StepRecord]:
    """Play from `hour_range[0]` up to `hour_range[1]`, with the same `commands` of each side in every step.

    The bounds are traced, so one program serves both a single step of any players and a whole day of
    recordings. `match_state` and `day_record` are donated. The returned `StepRecord` is the last step's.
    """

    def play_step(
        hour: Array, carry: tuple[MatchState, DayRecord, StepRecord]
    ) -> tuple[MatchState, DayRecord, StepRecord]:
        match_state, day_record, _ = carry
        match_state, step_record = _step_match(rules, match_state, *commands, inputs)
        day_record = DayRecord(
            executed=set_row(day_record.executed, hour, step_record.executed),
            work=set_row(day_record.work, hour, step_record.work),
        )
        return match_state, day_record, step_record

    empty_commands = jnp.zeros_like(day_record.executed[0])
    empty_record = StepRecord(
        commands=empty_commands,
        executed=empty_commands,
        work=jnp.zeros_like(day_record.work[0]),
        weeds=jnp.zeros_like(inputs.weeds),
        destroyed=jnp.zeros_like(match_state.debt),
    )
    return lax.fori_loop(hour_range[0], hour_range[1], play_step, (match_state, day_record, empty_record))


def _step_match(
    rules: Rules,
    match_state: MatchState,
    first_commands: CommandRows,
    second_commands: CommandRows,
    inputs: DayInputs,
) -> tuple[MatchState, StepRecord]:
    """Advance every game by one step of the engine, with credit for the ghosts, and update the counters."""
    state = match_state.state

    # Reorder from sides to seats, and substitute the recorded commands where a side follows them.
    is_first_player = jnp.arange(PLAYER_COUNT)[:, None] == match_state.first_seat  # [player, batch]
    is_recorded = jnp.where(is_first_player, inputs.is_recorded[0], inputs.is_recorded[1])
    live_commands = jnp.where(is_first_player, first_commands.T[:, None], second_commands.T[:, None])
    hour = state.hour[state.step.argmax()]  # of the most advanced game, because a fault freezes a game
    recorded_commands, recorded_work = rules.schedule.run_if_needed(
        inputs.is_recorded.any(),
        lambda _: (inputs.commands[:, hour].T, inputs.work[:, hour].T & is_recorded),
        (jnp.zeros_like(live_commands), jnp.zeros(live_commands.shape, bool)),
    )
    commands = rules.schedule.materialize_result(
        lambda: jnp.where(is_recorded, recorded_commands, live_commands)
    )
    action = Action.from_rows(commands, rules.max_units).replace(weeds=inputs.weeds)

    may_borrow = is_recorded & inputs.has_credit
    next_state, report = engine.step_with_report(rules, lend_money(state, may_borrow), action)
    next_state, debt = collect_debt(next_state, may_borrow, match_state.debt)

    repeated_work = ghosts.get_work_mask(action, report, require_full_fill=True) & recorded_work
    increments = jnp.stack(_count_events(state, action, report, repeated_work)) * ~engine.done(rules, state)
    counters = match_state.counters.at[state.day.max()].add(increments, mode="clip")
    step_record = StepRecord(
        commands=commands,
        executed=ghosts.get_executed_commands(action, report),
        work=ghosts.get_work_mask(action, report, require_full_fill=False),
        weeds=ghosts.infer_weed_draws(next_state, report),
        destroyed=sum_rows(report.destroyed),
    )
    peak_debt = jnp.maximum(debt, match_state.peak_debt)
    ledger = match_state.ledger
    if ledger is not None:
        add_orders = functools.partial(
            record_orders, day=state.day.max(), orders=action.orders, report=report
        )
        ledger = rules.schedule.run_if_needed(report.filled.any(), add_orders, ledger)
    return MatchState(next_state, match_state.first_seat, counters, debt, peak_debt, ledger), step_record


def _count_events(
    state: State, action: Action, report: Report, repeated_work: Bool[Array, "row player batch"]
) -> PlayerCounters:
    """Count the events of the step from `state`. Each field of the result has the shape `[player, batch]`."""
    unit_index = jnp.arange(len(action.units))[:, None, None]
    is_pass = OP.get(action.units) == Op.PASS
    is_hand = (unit_index > 0) & (unit_index < state.units)
    is_order = action.orders != 0
    is_sale = OP.get(action.orders) == Trade.SELL
    counts_by_row = PlayerCounters(
        commands=~is_pass,
        wasted=report.wasted,
        orders=is_order,
        failed=is_order & (report.filled == 0),
        hand_turns=is_hand,
        idle=is_hand & is_pass,
        sold=is_sale * report.filled,
        dumped=report.dumped[None],
        revenue=is_sale * report.value,
        destroyed=report.destroyed,
        rotted=report.rotted[None],
        withered=report.withered[None],
        escaped=report.escaped[None],
        repeated=repeated_work,
    )
    return PlayerCounters(*(sum_rows(counts.astype(jnp.int32)) for counts in counts_by_row))
