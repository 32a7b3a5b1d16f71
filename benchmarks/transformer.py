"""The full preset on any device: it overfits a few sequences, resumes and exports."""

import functools
import itertools
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import msgspec
from workload import Workload

from verdax.agents.kaggriculture.network.farmer import load_neural_agent
from verdax.agents.runs import open_run
from verdax.agents.settings.common import CloningSettings, Judging
from verdax.agents.settings.farm import FarmCloning, NetworkSettings
from verdax.agents.training import train
from verdax.arena.courses import build_training_setup
from verdax.arena.export.exporter import export_agent

OPENING_STEP_COUNT = 8  # of one game, which gives two sequences for each seat
UPDATE_COUNT = 50
CLONING_SETTINGS = CloningSettings(
    steps=UPDATE_COUNT * 2 * OPENING_STEP_COUNT,
    environments=2,
    held_out=0,
    rollout=OPENING_STEP_COUNT,
    minibatches=1,
    stagger=1,
)


def benchmark_transformer(workload: Workload) -> Iterator[str]:
    """Clone the opening of the first game of `workload` in two calls of `train`, and export the result."""
    tape = workload.load_tapes()[0]
    opening = msgspec.structs.replace(tape, actions=tape.actions[:OPENING_STEP_COUNT], rewards=(None, None))
    timestamps: list[float] = []
    losses: list[float] = []

    def record_update(step: int, metrics: Any) -> None:
        timestamps.append(time.monotonic())
        losses.append(metrics["loss"])

    def has_finished_updates(update_count: int) -> bool:
        return len(losses) == update_count

    with tempfile.TemporaryDirectory() as directory:
        tape_path, run_directory = Path(directory) / "opening.json", Path(directory) / "run"
        tape_path.write_bytes(msgspec.json.encode(opening))
        settings = FarmCloning(
            network=NetworkSettings("full"), games=(str(tape_path),), bc=CLONING_SETTINGS, judging=Judging(0)
        )
        setup = build_training_setup(settings, run_directory)
        yield f"{sum(leaf.size for leaf in jax.tree.leaves(setup.initial_state.weights)):,} parameters"

        for update_count in (UPDATE_COUNT // 2, UPDATE_COUNT):
            with open_run(run_directory, settings) as run:
                yield f"Training from step {run.saved_step or 0}"
                should_stop = functools.partial(has_finished_updates, update_count)
                train(setup.learner, setup.initial_state, run, stop=should_stop, report=record_update)
        min_seconds = min(later - earlier for earlier, later in itertools.pairwise(timestamps))
        yield f"Loss from {losses[0]:.2f} to {losses[-1]:.3f} nats"
        yield f"Fastest update: {setup.learner.steps_per_update / min_seconds:,.1f} steps/s"

        if not workload.expected_file:  # export needs the official package
            agent = load_neural_agent(str(run_directory))
            yield export_agent(agent, Path(directory) / "full.tar.gz").summary()
