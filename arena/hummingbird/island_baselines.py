"""Plays the levels of a trained island, and those of its baselines, on the same terrains.

The baseline `shuffled` is the island itself, deciding for each terrain from the observation of another.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int, UInt32

from verdax.agents.hummingbird.designer import (
    DesignerReward,
    choose_candidate,
    observe_candidate,
    predict_reward,
)
from verdax.agents.hummingbird.generators import FEEDBACK_SIZE, compute_paper_reward
from verdax.agents.hummingbird.island import choose_level_parameters, compute_feedback
from verdax.agents.hummingbird.roster import make_bird_agent
from verdax.agents.policy import Weights
from verdax.agents.settings.hummingbird import IslandSettings
from verdax.arena.hummingbird.flights import (
    BLOCK_SIZE,
    FlightResults,
    fly,
    generate_uniform_layouts,
    layouts,
    map_blocks,
    rows,
)
from verdax.arena.hummingbird.surveys import GRID_CELLS, generate_cell_layouts
from verdax.envs.blocks import block_jit
from verdax.envs.common.trees import index_tree
from verdax.envs.hummingbird.design import DESIGN_SIZE, Design
from verdax.envs.hummingbird.generation import generate_site
from verdax.envs.hummingbird.level import Level
from verdax.envs.hummingbird.settings import DESIGN_RANGES, Senses

FLIGHTS_PER_LEVEL = 8  # that measure a level's success rate, for the designer's reward
SELECTION_COUNT = 32  # the terrains and the designs from which the designer's best fixed design is chosen

# For each generator and metric, the value on each terrain.
GeneratorResults = dict[str, dict[str, Float[np.ndarray, " terrain"]]]


def run_paper_island(
    bird: Weights,
    island: Weights,
    senses: Senses,
    settings: IslandSettings,
    seeds: Int[np.ndarray, " terrain"],
) -> GeneratorResults:
    """Fly `bird` on the levels that the (r, c) `island` and its baselines plant on `seeds`."""
    agent, count = make_bird_agent(bird), len(seeds)

    # Held-out terrains provide the island's feedback and select the fixed baselines. There are two warm-up
    # rounds because the first has zero feedback, which otherwise occurs only at the start of training.
    feedback = jnp.zeros((count, FEEDBACK_SIZE))
    for warm_up_seeds in (seeds[::-1] + count, seeds + count):
        parameters = _choose_parameters(island, warm_up_seeds.astype(np.uint32), feedback)
        warm_up = fly(agent, senses, layouts(warm_up_seeds, *np.transpose(parameters)))
        feedback = compute_feedback(warm_up)
    own_mean = float(warm_up.radius.mean()), float(warm_up.density.mean())

    cells = [*GRID_CELLS, own_mean]
    selection_seeds = seeds[-1] + 1 + count + np.arange(min(count, BLOCK_SIZE))
    selection = fly(agent, senses, generate_cell_layouts(selection_seeds, cells))
    mean_rewards = np.reshape(compute_paper_reward(settings, selection), (len(cells), -1)).mean(axis=1)

    parameters = _choose_parameters(island, seeds.astype(np.uint32), feedback)
    levels_by_generator = {
        "island": layouts(seeds, *np.transpose(parameters)),
        "shuffled": layouts(seeds, *np.roll(parameters, 1, axis=0).T),
        "uniform": generate_uniform_layouts(seeds.tolist()),
        "best_fixed": layouts(seeds, *cells[mean_rewards.argmax()]),
        "own_mean": layouts(seeds, *own_mean),
    }

    def measure_levels(levels: Level) -> dict[str, np.ndarray]:
        results = fly(agent, senses, levels)
        return {"reward": np.asarray(compute_paper_reward(settings, results))} | _get_metrics(results)

    return {generator: measure_levels(levels) for generator, levels in levels_by_generator.items()}


def run_designer(
    bird: Weights,
    island: Weights,
    senses: Senses,
    settings: IslandSettings,
    seeds: Int[np.ndarray, " terrain"],
) -> GeneratorResults:
    """Fly `bird` on the levels that the designer `island` and its baselines plant on `seeds`.

    The bird samples its actions, because that is the success rate that the designer targets.
    """
    agent, count = make_bird_agent(bird, sample=True), len(seeds)
    reward = DesignerReward.from_settings(settings)
    designs = _choose_designs(island, reward, seeds.astype(np.uint32))
    best_fixed = _select_fixed_design(island, reward, seeds[-1] + 1 + np.arange(SELECTION_COUNT))
    unit_samples = np.array([np.random.default_rng(seed).uniform(size=DESIGN_SIZE) for seed in seeds])
    designs_by_generator = {
        "island": designs,
        "shuffled": rows(designs, np.roll(np.arange(count), 1)),
        "uniform": Design.from_unit(jnp.asarray(unit_samples, jnp.float32)),
        "best_fixed": jax.tree.map(lambda value: np.full(count, value), best_fixed),
    }

    def measure_designs(designs: Design) -> dict[str, np.ndarray]:
        levels, costs, _ = _plant_designs(island, reward, seeds.astype(np.uint32), designs)
        # A flight's random keys depend on its level's seed, which nothing else reads.
        repeated = rows(levels, np.repeat(np.arange(count), FLIGHTS_PER_LEVEL))
        repeated = repeated.replace(seed=np.arange(count * FLIGHTS_PER_LEVEL, dtype=np.uint32))
        metrics = {
            name: values.reshape(count, FLIGHTS_PER_LEVEL).mean(axis=1)
            for name, values in _get_metrics(fly(agent, senses, repeated, int(seeds[0]))).items()
        }
        rewards = reward.score_success(jnp.asarray(metrics["success"])) - costs
        design_values = {name: np.asarray(getattr(designs, name)) for name in DESIGN_RANGES}
        return {"reward": np.asarray(rewards)} | metrics | design_values

    return {generator: measure_designs(designs) for generator, designs in designs_by_generator.items()}


def _get_metrics(results: FlightResults) -> dict[str, np.ndarray]:
    penalties = results.penalties
    metrics = {"penalty": penalties.total, **vars(penalties)}
    for name in ("radius", "density", "planted", "collected", "success"):
        metrics[name] = getattr(results, name)
    return {name: np.asarray(values, float) for name, values in metrics.items()}


def _select_fixed_design(
    island: Weights, reward: DesignerReward, seeds: Int[np.ndarray, " terrain"]
) -> Design:
    """Of the designs that `island` chooses on `seeds`, the one whose predicted reward on all is highest."""
    seeds = seeds.astype(np.uint32)
    designs = _choose_designs(island, reward, seeds)
    design_indices = np.repeat(np.arange(len(seeds)), len(seeds))
    *_, rewards = _plant_designs(island, reward, np.tile(seeds, len(seeds)), rows(designs, design_indices))
    return index_tree(designs, np.reshape(rewards, (len(seeds), -1)).mean(axis=1).argmax())


@jax.jit
def _choose_parameters(
    island: Weights, seeds: UInt32[Array, " terrain"], feedback: Float[Array, "terrain 4"]
) -> Float[Array, "terrain 2"]:
    def choose_for_site(row: tuple[UInt32[Array, ""], Float[Array, "4"]]) -> Float[Array, "2"]:
        seed, site_feedback = row
        return choose_level_parameters(island, generate_site(seed), site_feedback)

    return jax.lax.map(choose_for_site, (seeds, feedback), batch_size=BLOCK_SIZE)


def _choose_designs(island: Weights, reward: DesignerReward, seeds: UInt32[np.ndarray, " terrain"]) -> Design:
    return map_blocks(lambda block: _choose_design_block(island, reward, block), seeds)


def _plant_designs(
    island: Weights, reward: DesignerReward, seeds: UInt32[np.ndarray, " terrain"], designs: Design
) -> tuple[Level, Float[Array, " terrain"], Float[Array, " terrain"]]:
    """The levels of `designs` on `seeds`, their costs, and their predicted rewards."""
    return map_blocks(lambda block: _plant_design_block(island, reward, *block), (seeds, designs))


@block_jit
def _choose_design_block(island: Weights, reward: DesignerReward, seeds: UInt32[Array, " terrain"]) -> Design:
    def choose_design(seed: UInt32[Array, ""]) -> Design:
        _, proposal = choose_candidate(island, reward, generate_site(seed), jax.random.key(seed))
        return proposal.candidate.design

    return jax.vmap(choose_design)(seeds)


@block_jit
def _plant_design_block(
    island: Weights, reward: DesignerReward, seeds: UInt32[Array, " terrain"], designs: Design
) -> tuple[Level, Float[Array, " terrain"], Float[Array, " terrain"]]:
    levels, candidates = jax.vmap(
        lambda seed, design: observe_candidate(reward, generate_site(seed), design)
    )(seeds, designs)
    predicted_rewards, _ = predict_reward(island, reward, candidates)
    return levels, candidates.cost, predicted_rewards
