"""Generate the samples of release 0.1.0, and the results that the release computes from them.

This script uses the internal names of that release. RELEASE is a checkout of it, with its own environment:

    uv run --project RELEASE generate.py create WORK_DIRECTORY
    uv run --project RELEASE generate.py record WORK_DIRECTORY
    uv run --project LATER generate.py record-updates WORK_DIRECTORY RUN...
    uv run --project RELEASE generate.py pack WORK_DIRECTORY

`record-updates` is for the runs whose next update has changed on purpose since the release: farm-ppo and
farm-bc-games. LATER is a checkout of commit f63dc05, which has those changes and the release's names.
"""

import json
import os
import shutil
import sys
import tarfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=1")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "1")

import jax
import msgspec
import numpy as np
from jax.tree_util import DictKey, GetAttrKey, keystr
from summaries import summarize_array, summarize_change

import verdax.envs
from verdax.agents import runs
from verdax.agents.settings import (
    FINE_TUNING,
    CloningSettings,
    FarmCloning,
    FarmSettings,
    HummingbirdCloning,
    HummingbirdSettings,
    IslandSettings,
    Judging,
    Network,
)
from verdax.agents.training import compiled_update
from verdax.arena.courses import plan_course
from verdax.envs.devices import own_replica, replicated

SAMPLES = Path(__file__).resolve().parent
SOURCE = Path(verdax.envs.__file__).resolve().parents[1]
DATASET, LEVELS, TUNING_RUN = "games.verdax", "levels.json", "script-cma"
OBSERVED_STEP = 300
PERIOD = 127  # prime, so that it divides no layer's width
SETTINGS_CLASSES = FarmSettings, FarmCloning, HummingbirdSettings, HummingbirdCloning
LATER_FIELDS = "snapshot_record.", "explained_variance.", "warm_up_extension"


def get_run_settings():
    """Return the settings and the update count of each stored run."""
    cloning = CloningSettings(steps=4096, environments=2, held_out=1, rollout=8, minibatches=2, stagger=12)
    farm_ppo = replace(
        FINE_TUNING.ppo, steps=4096, environments=3, rollout=8, minibatches=2, stagger=0, warm_up=0
    )
    bird_ppo = replace(HummingbirdSettings().ppo, steps=10**5, environments=8, rollout=16, minibatches=2)
    bird_cloning = replace(cloning, sequence=1)

    def create_bird_settings(generator, seeds=1):
        island = IslandSettings(generator, island_batch=8)
        return HummingbirdSettings(seed=5, ppo=bird_ppo, seeds=seeds, near_flower_starts=0.25, island=island)

    farm = {"init": "neural", "judging": Judging(0)}
    return {
        "bird-ppo": (create_bird_settings("ppo"), 300),
        "bird-bc": (HummingbirdCloning(seed=4, bc=bird_cloning, judging=Judging(0)), 3),
        "farm-ppo": (replace(FINE_TUNING, seed=1, ppo=farm_ppo, **farm), 7),
        "farm-bc-games": (FarmCloning(seed=2, games=(DATASET,), bc=replace(cloning, held_out=0), **farm), 3),
        "farm-bc-teacher": (FarmCloning(seed=3, teacher="script", bc=cloning, **farm), 3),
        "bird-hill": (create_bird_settings("hill", seeds=2), 300),
        "bird-plr": (create_bird_settings("plr"), 300),
        "bird-sfl": (create_bird_settings("sfl"), 300),
    }


def get_layout_settings():
    """Return settings whose checkpoints hold arrays that no stored run has."""
    ppo, cloning = replace(FarmSettings().ppo, environments=4), CloningSettings(environments=4, held_out=0)
    bird_ppo = replace(HummingbirdSettings().ppo, environments=4)
    return {
        "farm-self-play-raw": FarmSettings(opponent=("self",), network=Network(raw=True), ppo=ppo),
        "farm-transformer": FarmSettings(opponent=("random",), network=Network("full"), ppo=ppo),
        "farm-ghosts-neural": FarmSettings(opponent=("neural",), ghosts=(DATASET,), ppo=ppo),
        "farm-bc-neural": FarmCloning(teacher="neural", opponent=("neural",), bc=cloning),
        "farm-bc-knn": FarmCloning(teacher=f"knn:{DATASET}:first", opponent=("starter",), bc=cloning),
        "bird-fixed": HummingbirdSettings(ppo=bird_ppo, island=IslandSettings("fixed")),
        "bird-uniform": HummingbirdSettings(ppo=bird_ppo, island=IslandSettings("uniform")),
    }


def get_named_leaves(tree):
    """Return the leaves of `tree` by the names that a checkpoint gives them."""
    leaves, counts = {}, Counter()
    for path, leaf in jax.tree.leaves_with_path(tree):
        fields = tuple(key for key in path if isinstance(key, DictKey | GetAttrKey))
        name = keystr(fields, simple=True, separator=".")
        leaves[f"{name}#{counts[name]}" if counts[name] else name] = leaf
        counts[name] += 1
    return leaves


def get_named_arrays(tree):
    def to_numpy(leaf):
        is_key = isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        return np.array(jax.random.key_data(leaf) if is_key else leaf)

    leaves = get_named_leaves(tree)
    return {name: to_numpy(leaf) for name, leaf in leaves.items() if not name.startswith(LATER_FIELDS)}


def summarize_tree(tree):
    return {name: summarize_array(array) for name, array in get_named_arrays(tree).items()}


def repeat_prefix(array):
    """Fill the last axis of `array` with its first `PERIOD` values that are not zero, which compresses."""
    rows = array.reshape(-1, array.shape[-1])
    prefixes = [row[row != 0][:PERIOD] for row in rows]
    return np.stack([np.resize(prefix, rows.shape[1]) for prefix in prefixes]).reshape(array.shape)


def make_compressible(state, seed_count):
    """Make each large parameter and its moments periodic, and each copy of the weights distinct.

    A farm checkpoint would otherwise take 40 MB. Each array keeps values that training gave it.
    """
    seed_shape = (seed_count,) if seed_count > 1 else ()

    def compress(array, leading_shape):
        rows = np.asarray(array).reshape(*leading_shape, -1)
        return (repeat_prefix(rows) if rows.shape[-1] > PERIOD else rows).reshape(array.shape)

    # A flat vector of moments concatenates all parameters, or with Muon those that are no large kernel.
    sizes = {name: leaf.size // seed_count for name, leaf in get_named_leaves(state.weights).items()}
    muon_names = [name for name in get_named_leaves(state.optimizer) if ".dense." in name]
    adam_sizes = [size for name, size in sizes.items() if not any(n.endswith(name) for n in muon_names)]

    def compress_moments(array):
        if array.shape != (*seed_shape, sum(adam_sizes)):
            return compress(array, seed_shape) if array.ndim > len(seed_shape) else array
        segments = np.split(np.asarray(array), np.cumsum(adam_sizes)[:-1], axis=-1)
        return np.concatenate([compress(segment, seed_shape) for segment in segments], axis=-1)

    def compress_weights(weights, scale):
        return jax.tree.map(lambda leaf: compress(leaf, seed_shape) * np.float32(scale), weights)

    changes = {"optimizer": jax.tree.map(compress_moments, state.optimizer)}
    for index, field in enumerate(["weights", "latest", "best", "title", "anchor"]):
        if (value := getattr(state, field, None)) is None:
            continue
        if field in ("title", "anchor"):
            changes[field] = value._replace(weights=compress_weights(value.weights, 1 + index / 100))
        else:
            changes[field] = compress_weights(value, 1 + index / 100)
    if getattr(state, "past", None) is not None:
        snapshots = [compress_weights(state.anchor.weights, 0.99 - index / 100) for index in range(4)]
        changes["past"] = jax.tree.map(lambda *leaves: np.stack(leaves), *snapshots)
    return state.replace(**changes)


def create_dataset():
    from verdax.arena.generated import generate_tape
    from verdax.envs.kaggriculture import import_games

    Path("tapes").mkdir(exist_ok=True)
    for number in 1, 2:
        tape = msgspec.structs.replace(generate_tape(number, {}), players=("first", "second"))
        Path(f"tapes/{number}.json").write_text(json.dumps(msgspec.to_builtins(tape)))
    import_games(["tapes"], DATASET)
    shutil.rmtree("tapes")


def create_levels():
    from verdax.arena.hummingbird.flights import layouts
    from verdax.envs.hummingbird.level_file import PlayTest, save_levels

    play_tests = [PlayTest(8, 0.75, (0.4, 0.9), 6.5, 1.25), None]
    save_levels(LEVELS, layouts([11, 12], [5, 9], [0.3, 0.8]), play_tests)


def create_run(name, settings, update_count):
    settings, learner, state, _ = plan_course(settings, Path(name))
    learner, state = replicated(learner), own_replica(state)
    for _ in range(update_count):
        state, metrics = compiled_update(learner, state)
        assert np.all(metrics.finite)
    state = own_replica(make_compressible(state, getattr(settings, "seeds", 1)))
    with runs.open_run(Path(name), settings) as run:
        run.log(
            update_count * learner.steps_per_update, {"gradient_norm": metrics.gradient_norm.mean().item()}
        )
        run.save(update_count * learner.steps_per_update, state)


def run_tuning(directory, generation_count):
    from verdax.arena.settings import Tuning
    from verdax.arena.tuning import tune

    reports = []
    settings = Tuning(generations=2, games=1, seed=6)
    tune(
        settings, directory, lambda: len(reports) >= generation_count, lambda *report: reports.append(report)
    )
    return reports[-1][1]


def create_samples():
    if not Path(DATASET).exists():
        create_dataset()
    if not Path(LEVELS).exists():
        create_levels()
    for name, (settings, update_count) in get_run_settings().items():
        if not Path(name).exists():
            create_run(name, settings, update_count)
            print("created", name, flush=True)
    if not Path(TUNING_RUN).exists():
        run_tuning(Path(TUNING_RUN), 1)


def write_expected(name, expected):
    Path("expected").mkdir(exist_ok=True)
    Path(f"expected/{name}.json").write_text(json.dumps(expected, indent=0))
    print("recorded", name, flush=True)


def record_update(name, expected_name):
    """Record the stored state of the run `name`, and its change in the next update."""
    settings = runs.read_settings(Path(name), *SETTINGS_CLASSES)
    settings, learner, initial_state, _ = plan_course(settings, Path(name))
    scratch = Path(shutil.copytree(name, f"scratch-{expected_name}", dirs_exist_ok=True))
    with runs.open_run(scratch, settings) as run:
        state = own_replica(run.restore(initial_state))
    shutil.rmtree(scratch)
    before = get_named_arrays(state)
    state, metrics = compiled_update(replicated(learner), state)
    assert np.all(metrics.finite)
    after = get_named_arrays(state)
    expected = {
        "state": {key: summarize_array(array) for key, array in before.items()},
        "change": {key: summarize_change(before[key], after[key]) for key in before},
    }
    write_expected(expected_name, expected)


def record_farmer(name):
    """Return the greedy decisions of two consecutive turns, the second with the memory of the first."""
    from verdax.agents.kaggriculture.network.farmer import load_farmer
    from verdax.agents.kaggriculture.network.policy import FarmPolicy
    from verdax.agents.policy import decide
    from verdax.envs.kaggriculture import Game, from_observations, load_games

    farmer, recording = load_farmer(name), load_games([DATASET])[0]
    game = Game.from_recording(recording, OBSERVED_STEP)
    state = from_observations([game.observation(0), game.observation(1)], 0, recording.configuration)
    observation = jax.tree.map(lambda leaf: leaf[0], verdax.envs.make("kaggriculture").observe(state))

    @jax.jit
    def play_turn(farmer, memory):
        decision = decide(FarmPolicy.of(farmer.network), farmer.weights, observation, memory=memory)
        memory, commands = farmer.act(memory, observation, jax.random.key(0))
        return memory, (commands, decision.value, decision.log_probs, decision.entropies, memory)

    memory, outputs = farmer.begin(observation), []
    for _ in range(2):
        memory, output = play_turn(farmer, memory)
        outputs += jax.tree.leaves(output)
    return [summarize_array(output) for output in outputs]


def record_birds(name):
    """Return the action of each training seed's bird for a fixed observation."""
    from verdax.agents.hummingbird.roster import load_birds

    observation = np.sin(np.arange(53, dtype=np.float32)) / 4
    return [agent(observation, jax.random.key(0)).tolist() for agent in load_birds(name).agents]


def record_play():
    names = get_run_settings()
    write_expected(
        "play", {name: record_farmer(name) if "farm" in name else record_birds(name) for name in names}
    )


def record_files():
    from verdax.agents.kaggriculture.roster import load_agent
    from verdax.agents.kaggriculture.script.files import load_parameters
    from verdax.arena.fixtures import fresh_fixtures
    from verdax.arena.games import play
    from verdax.envs.hummingbird.level_file import load_levels
    from verdax.envs.kaggriculture import load_games, replay

    games, levels, parameters_path = load_games([DATASET]), load_levels(LEVELS), f"{TUNING_RUN}/script.json"
    env = verdax.envs.make("hummingbird")
    observations = jax.jit(jax.vmap(lambda level: env.observe(env.reset_to(level))))(levels)
    results = play(load_agent(f"script:{parameters_path}"), load_agent("starter"), fresh_fixtures(2, seed=7))
    expected = {
        "dataset": {
            "seeds": [game.seed for game in games],
            "commands": [summarize_array(game.commands) for game in games],
            "money": replay(games).money.tolist(),
        },
        "levels": {
            "leaves": list(summarize_tree(levels).values()),
            "observations": summarize_array(observations),
        },
        "script": {
            "leaves": list(summarize_tree(load_parameters(parameters_path)).values()),
            "money": results.money.tolist(),
        },
    }
    write_expected("files", expected)


def record_tuning():
    scratch = Path(shutil.copytree(TUNING_RUN, "scratch-tuning", dirs_exist_ok=True))
    metrics = run_tuning(scratch, 1)
    write_expected(
        TUNING_RUN, {"metrics": metrics, "script": json.loads((scratch / "script.json").read_text())}
    )
    shutil.rmtree(scratch)


def record_layouts():
    """Record the settings, and the name, dtype and shape of each array, of states that are not stored."""
    from verdax.agents.cloning import Cloner
    from verdax.agents.hummingbird.joint import JointPPO
    from verdax.agents.kaggriculture.league import LeaguePPO

    for learner_class in Cloner, JointPPO, LeaguePPO:
        learner_class.start = lambda *arguments, start=learner_class.start: start.eval_shape(*arguments)
    layouts = {}
    for name, settings in get_layout_settings().items():
        settings, _, state, _ = plan_course(settings, Path(name))
        header = {"version": 1, "environment": settings.environment, "learner": settings.learner}
        arrays = {key: f"{leaf.dtype}{list(leaf.shape)}" for key, leaf in get_named_leaves(state).items()}
        layouts[name] = {"settings": header | msgspec.to_builtins(settings), "arrays": arrays}
    write_expected("layouts", layouts)


def record_expectations():
    recorders = {name: lambda name=name: record_update(name, name) for name in get_run_settings()}
    recorders |= {
        "play": record_play,
        "files": record_files,
        TUNING_RUN: record_tuning,
        "layouts": record_layouts,
    }
    for name, record in recorders.items():
        if not Path(f"expected/{name}.json").exists():
            record()


def pack_samples():
    """Archive the work directory, with the release's manual and notebooks under `documentation`."""
    documents = [SOURCE / "README.md", *SOURCE.glob("docs/*.md"), *SOURCE.glob("notebooks/*.ipynb")]
    with tarfile.open(SAMPLES / "samples.tar.xz", "w:xz", preset=9) as archive:
        for path in sorted(Path().rglob("*")):
            if path.is_file() and path.name != ".lock" and "tensorboard" not in path.parts:
                archive.add(path)
        for path in sorted(documents):
            archive.add(path, f"documentation/{path.name}")


def main():
    command, work_directory, *run_names = sys.argv[1:]
    print("Using", SOURCE, flush=True)
    Path(work_directory).mkdir(parents=True, exist_ok=True)
    os.chdir(work_directory)
    if command == "record-updates":
        for name in run_names:
            record_update(name, f"{name}-later")
    else:
        {"create": create_samples, "record": record_expectations, "pack": pack_samples}[command]()


if __name__ == "__main__":
    main()
