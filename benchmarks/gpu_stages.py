"""The stages of gpu.py that check parity and measure rates. Each starts with the shared lock held."""

import functools
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import farm
import gpu_training
import hummingbird
import jax
import jax.numpy as jnp
import learners
import msgspec
import numpy as np
from gpu_job import DeviceLock, Job, Result
from timing import time_call

from verdax.agents import training
from verdax.agents.hummingbird.baselines import compute_scripted_action
from verdax.agents.kaggriculture.network.shapes import get_weight_shapes
from verdax.agents.kaggriculture.roster import load_agent
from verdax.agents.settings.common import Judging
from verdax.agents.settings.farm import FINE_TUNING, FarmCloning, FarmSettings, NetworkSettings
from verdax.arena.courses import build_training_setup
from verdax.arena.fixtures import fresh_fixtures
from verdax.arena.games import play
from verdax.arena.machine import start_jax
from verdax.arena.parity import check_parity
from verdax.arena.parity.fuzzing import generate_named_tapes
from verdax.arena.sizing import widened
from verdax.envs import make
from verdax.envs.blocks import block_jit
from verdax.envs.common.devices import replicate_for_donation, replicate_tree
from verdax.envs.kaggriculture import load_games, reset
from verdax.envs.kaggriculture.replays.recordings import find_replay_errors
from verdax.envs.wrappers import AutoReset

ENGINE_TARGET = 50e6  # steps a second
HUMMINGBIRD_TARGET = 20e6  # decisions a second
PPO_TARGET = 500e3  # steps a second
CLONING_TARGET = 0.35  # a fraction of the peak FLOP/s
_TIMING_SECONDS = 2.0
_MAX_CALLS = 9
_MAX_DISTINCT_GAMES = 256  # in the engine's batches


def run_stage(stage: str, job: Job, lock: DeviceLock) -> Iterator[Result]:
    """Run `stage` of `job` under `lock`, and add the device and its peak memory to each result."""
    start_jax()
    device = jax.local_devices()[0]
    for result in _STAGES[stage](job, lock):
        peak_bytes = (device.memory_stats() or {}).get("peak_bytes_in_use")
        details = result.details | {"device": device.device_kind, "jax": jax.__version__}
        peak_gib = None if peak_bytes is None else peak_bytes / 2**30
        yield msgspec.structs.replace(result, peak_gib=peak_gib, details=details)


def check_engine_parity(job: Job, lock: DeviceLock) -> Iterator[Result]:
    """Check every field at every step of generated games, and the final money of recorded ones."""
    parity = check_parity(
        generate_named_tapes(1 if job.small else 32), on_progress=lambda _: lock.acquire_shared()
    )
    yield Result(
        "parity",
        "every field, generated games",
        parity.transitions,
        "steps",
        passed=not parity.mismatches,
        summary=f"{parity.mismatches} of {parity.games} games differ",
        details=msgspec.to_builtins(parity),
    )
    if paths := (*job.games, *job.held_out):
        recordings = load_games(paths, verify=False)
        messages = list(find_replay_errors(recordings).values())
        yield Result(
            "parity",
            "final money, recorded games",
            len(recordings),
            "games",
            passed=not messages,
            summary=f"{len(messages)} differ",
            details={"mismatches": messages},
        )


def measure_engine(job: Job, lock: DeviceLock) -> Iterator[Result]:
    """Time whole games whose commands are on the device already."""
    games = load_games(gpu_training.find_games(job, "engine"), verify=False)[:_MAX_DISTINCT_GAMES]
    rules, recordings, commands = farm.stack_largest_group(games)
    seeds = np.array([game.seed for game in recordings], object)
    rewards = np.array([game.rewards for game in recordings], float)  # NaN where none is recorded
    programs = []
    for game_count in (8,) if job.small else (65_536, 262_144):
        game_indices = np.arange(game_count) % len(recordings)
        arguments = rules, reset(rules, seeds[game_indices]), commands, jnp.asarray(game_indices)
        programs.append((game_indices, *_compile_call(farm.replay_commands, *arguments)))
    lock.acquire_exclusive()
    for game_indices, run, compile_seconds in programs:
        seconds, state = _time_calls(run)
        is_exact = bool(((rewards[game_indices] == state.money.T) | np.isnan(rewards[game_indices])).all())
        yield Result(
            "engine",
            f"{len(game_indices):,} games",
            len(game_indices) * len(commands) / seconds,
            "steps/s",
            ENGINE_TARGET,
            compile_seconds,
            passed=is_exact,
            summary="" if is_exact else "the final money differs from the recorded money",
        )


def measure_hummingbird(job: Job, lock: DeviceLock) -> Iterator[Result]:
    """Time a rollout that includes rays, the scripted agent and resets."""
    env, bird_count = AutoReset(make("hummingbird")), 8 if job.small else 65_536
    jitted_rollout = block_jit(functools.partial(hummingbird.run_rollout, compute_scripted_action))
    run, compile_seconds = _compile_call(jitted_rollout, env, hummingbird.reset_birds(env, bird_count))
    lock.acquire_exclusive()
    seconds, _ = _time_calls(run)
    rate = bird_count * hummingbird.ROLLOUT_LENGTH / seconds
    yield Result(
        "hummingbird", f"{bird_count:,} birds", rate, "decisions/s", HUMMINGBIRD_TARGET, compile_seconds
    )


def measure_ppo(job: Job, lock: DeviceLock) -> Iterator[Result]:
    """Time the updates of `train.py ppo kaggriculture --init neural --opponent self`."""
    ppo = replace(FINE_TUNING.ppo, warm_up=0)  # a warm-up's updates would skip the policy's gradient
    settings = replace(FINE_TUNING, init="neural", opponent=("self",), judging=Judging(0), ppo=ppo)
    if job.small:  # the program that the later stages need anyway
        init = str(gpu_training.create_untrained_clone(job, "ppo"))
        settings = replace(settings, init=init, ppo=replace(ppo, **gpu_training.SMALL_SIZES))
    else:
        settings = widened(settings)
    rate, compile_seconds = _measure_updates(settings, job, lock)
    name = f"self-play, {settings.ppo.environments:,} games"
    yield Result("ppo", name, rate, "steps/s", PPO_TARGET, compile_seconds)


def measure_cloning(job: Job, lock: DeviceLock) -> Iterator[Result]:
    """Time cloning as a fraction of the peak FLOP/s, as `learners.benchmark_full_preset` does."""
    games = tuple(map(str, gpu_training.find_games(job, "cloning")))
    settings = FarmCloning(games=games, network=NetworkSettings("full"), judging=Judging(0))
    if job.small:
        sizes = replace(settings.bc, **gpu_training.SMALL_SIZES, held_out=0)
        settings = replace(settings, network=gpu_training.SMALL_NETWORK, bc=sizes)
    else:
        settings = widened(settings)
    rate, compile_seconds = _measure_updates(settings, job, lock)
    flops = rate * learners.count_block_operations(get_weight_shapes(NetworkSettings("full")))
    peak_flops = learners.measure_matmul_flops(64) if job.small else learners.measure_matmul_flops()
    yield Result(
        "cloning",
        "full transformer",
        flops / peak_flops,
        "share",
        CLONING_TARGET,
        compile_seconds,
        summary=f"{rate:,.0f} steps/s, {flops / 1e12:,.0f} of {peak_flops / 1e12:,.0f} TFLOP/s in bfloat16",
        details={"steps_per_second": rate, "flops": flops, "product_flops": peak_flops},
    )


def measure_match(job: Job, lock: DeviceLock) -> Iterator[Result]:
    """Time `play` as a user calls it, with the host's work included."""
    agent_name = "starter" if job.small else "neural"  # `neural` would add a long compilation
    agent = load_agent(agent_name)
    fixtures = fresh_fixtures(8 if job.small else 4096)
    run = functools.partial(play, agent, agent, fixtures)
    first_seconds = time_call(run)
    lock.acquire_exclusive()
    seconds, results = _time_calls(run)
    yield Result(
        "match",
        f"{agent_name} against itself, {len(fixtures):,} games",
        len(fixtures) * fixtures[0].configuration.transition_count / seconds,
        "steps/s",
        compile_seconds=max(first_seconds - seconds, 0),
        passed=not results.failures,
        summary=f"mean money {results.money.mean():,.0f}, {len(results.failures)} failures",
    )


def _measure_updates(settings: FarmSettings | FarmCloning, job: Job, lock: DeviceLock) -> tuple[float, float]:
    """Return the steps a second and the compile seconds of the learner that `settings` describe."""
    setup = build_training_setup(settings, job.output_directory / "no-run")
    learner = replicate_tree(setup.learner)
    state: Any = setup.initial_state
    # Skip update 0, in which a cloner collects many rollouts.
    state = replicate_for_donation(state.replace(updates=state.updates + 1))
    # Only compile the jit behind `compiled_update`: running it here would allocate memory outside the lock.
    _, compile_seconds = _compile_call(training._create_update(), learner, state)

    def run_update() -> Any:
        nonlocal state
        state, metrics = training.compiled_update(learner, state)
        return state, metrics

    lock.acquire_exclusive()
    jax.block_until_ready(run_update())  # loads the program and grows the memory pool
    seconds, (state, metrics) = _time_calls(run_update)
    learner.check(state)
    if not np.all(metrics.finite):
        raise FloatingPointError("a loss or a weight is NaN or infinite")
    return learner.steps_per_update / seconds, compile_seconds


def _compile_call(function: Any, *arguments: Any) -> tuple[Callable[[], Any], float]:
    """Compile the jitted `function` for `arguments`, and return the bound call and the compile seconds."""
    start_time = time.perf_counter()
    program = function.lower(*arguments).compile()
    return functools.partial(program, *arguments), time.perf_counter() - start_time


def _time_calls(run: Callable[[], Any]) -> tuple[float, Any]:
    """Call `run` for about `_TIMING_SECONDS`, and return the median seconds and the last result."""
    durations: list[float] = []
    while sum(durations) < _TIMING_SECONDS and len(durations) < _MAX_CALLS:
        start_time = time.perf_counter()
        result = jax.block_until_ready(run())
        durations.append(time.perf_counter() - start_time)
    return statistics.median_low(durations), result


_STAGES: dict[str, Callable[[Job, DeviceLock], Iterator[Result]]] = {
    "parity": check_engine_parity,
    "engine": measure_engine,
    "hummingbird": measure_hummingbird,
    "ppo": measure_ppo,
    "cloning": measure_cloning,
    "match": measure_match,
    "resume-bc": gpu_training.check_cloning_resumes,
    "resume-ppo": gpu_training.check_ppo_resumes,
    "pipeline": gpu_training.run_pipeline,
}
