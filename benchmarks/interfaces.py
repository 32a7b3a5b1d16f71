"""Throughput through each public interface: replays, matches, importing and submissions."""

import functools
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

import jax
from timing import report_throughput, time_call, time_median_call
from workload import Workload, count_steps, encode_tapes, repeat_recordings

from verdax.agents.kaggriculture.roster import load_agent
from verdax.arena.fixtures import fresh_fixtures, recorded_fixtures
from verdax.arena.games import RecordedPlayer, play
from verdax.arena.match import play_match
from verdax.arena.parity.reference import import_official_package
from verdax.arena.replay_files import ReplayFiles
from verdax.arena.submissions import load_submission
from verdax.envs.kaggriculture import Recording, import_games, load_games, make_rules, replay, reset
from verdax.envs.kaggriculture.replays.recordings import encode_row_cached

REPLAY_BATCH_SIZES = (128, 300, 1024, 4096, 16_384)
STEPS_PER_GAME = 719  # in the default configuration


def benchmark_replay(workload: Workload) -> Iterator[str]:
    """Time `replay` of `workload` at several batch sizes, against the official interpreter."""
    tapes = workload.load_tapes()
    recordings = encode_tapes(tapes)
    reference_rate = workload.measure_reference_rate(tapes)
    if reference_rate:
        yield f"Official interpreter, bare: {reference_rate:,.0f} steps/s"
    for game_count in REPLAY_BATCH_SIZES:
        batch = repeat_recordings(recordings, game_count)
        run = functools.partial(replay, batch)
        yield report_throughput(f"replay, {game_count:,} games", run, count_steps(batch), reference_rate)
    state_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(reset(make_rules(), 0)))
    yield f"State: {state_bytes:,} bytes a game"


def benchmark_matches(workload: Workload) -> Iterator[str]:
    """Time each built-in JAX agent against itself. `workload` gives only the reference rate."""
    reference_rate = workload.measure_reference_rate(workload.load_tapes())
    for name in ("starter", "random", "script", "neural"):
        agent = load_agent(name)
        for game_count in (8, 128 if name == "neural" else 1024):
            run = functools.partial(play_match, agent, agent, game_count)
            row_name = f"match of {name}, {game_count:,} games"
            yield report_throughput(row_name, run, game_count * STEPS_PER_GAME, reference_rate)


def benchmark_import(workload: Workload) -> Iterator[str]:
    """Time loading `workload` from its files and from a dataset, and loading one Kaggle replay."""
    with tempfile.TemporaryDirectory() as directory:
        if workload.paths:
            dataset_path = Path(directory) / "dataset"
            yield f"load_games, compiling included: {time_call(lambda: load_games(workload.paths)):.1f} s"
            imported = import_games(workload.paths, dataset_path)
            size = f"{imported.games:,} games, {imported.bytes / 1e6:.1f} MB"
            yield f"The same from a dataset of {size}: {time_call(lambda: load_games(dataset_path)):.2f} s"
        if not workload.expected_file:  # saving a replay needs the official package
            name, tape = next(workload.iterate_parity_tapes())
            fixtures = recorded_fixtures([Recording.from_tape(tape, name)], None, pinned=False)
            replay_files = ReplayFiles(directory, fixtures, (None, None))
            play(RecordedPlayer.VERBATIM, RecordedPlayer.VERBATIM, fixtures, replay_files)
            yield from _compare_with_json_load(replay_files.paths[0])


def benchmark_submissions(workload: Workload) -> Iterator[str]:
    """Time a cheap Python submission against itself, and the official runner if `workload` allows."""
    batch_size = 128
    agent_path = Path(__file__).with_name("wheat_agent.py")
    runner_rate = None
    if not workload.expected_file:
        make_official = functools.partial(import_official_package().make, "kaggriculture", {"seed": 0})
        runner_rate = STEPS_PER_GAME / time_median_call(
            lambda: len(make_official().run([str(agent_path)] * 2))
        )
        yield f"Official env.run: {runner_rate:,.0f} steps/s"

    rate = batch_size * STEPS_PER_GAME / time_call(lambda: _play_submission(agent_path, batch_size))
    speedup = f", {rate / runner_rate:.1f} times env.run" if runner_rate else ""
    yield f"{batch_size} games, compiling included: {rate:,.0f} steps/s{speedup}"

    with tempfile.TemporaryDirectory() as directory:
        # Importing `os` is enough to isolate each game and seat in a separate process.
        isolated_path = Path(directory) / "main.py"
        isolated_path.write_text("import os\n" + agent_path.read_text())
        for path, game_count, label in (
            (agent_path, batch_size, "games"),
            (agent_path, 1, "game"),
            (isolated_path, batch_size, "games, apart"),
        ):
            run = functools.partial(_play_submission, path, game_count)
            step_count = game_count * STEPS_PER_GAME
            yield report_throughput(f"{game_count} {label}", run, step_count, runner_rate, "env.run")


def _play_submission(path: Path, game_count: int) -> None:
    submission = load_submission(path)
    assert not play(submission, submission, fresh_fixtures(game_count)).failures


def _compare_with_json_load(path: Path) -> Iterator[str]:
    def load_json() -> None:
        with path.open(encoding="utf-8") as file:
            json.load(file)

    def load_replay(verify: bool) -> None:
        encode_row_cached.cache_clear()  # or repeats would find every action already encoded
        load_games(path, verify=verify)

    json_seconds = time_median_call(load_json)
    yield f"json.load of a {path.stat().st_size / 1e6:.1f} MB replay: {json_seconds:.3f} s"
    for name, verify in (("Importing it", False), ("Importing and verifying it", True)):
        seconds = time_median_call(functools.partial(load_replay, verify))
        yield f"{name}: {seconds:.3f} s, {json_seconds / seconds:.1f} times faster"
