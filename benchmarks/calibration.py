"""The false positive rates of `compare` and of checkpoint selection, between equally strong agents."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Float
from workload import Workload

from verdax.agents.agent import Agent
from verdax.agents.kaggriculture.baselines import random_agent
from verdax.agents.settings.farm import FINE_TUNING
from verdax.arena.compare import Comparison
from verdax.arena.experiments.evaluators import EvaluationScores, create_sequential_judge
from verdax.arena.fixtures import create_single_seat_fixtures, fresh_fixtures
from verdax.arena.games import MatchResults, play
from verdax.arena.panel import PanelComparison
from verdax.arena.reporting.statistics import SIGNIFICANCE_LEVEL
from verdax.envs.kaggriculture import Item, Trade, command
from verdax.envs.kaggriculture.observation import Observation
from verdax.envs.kaggriculture.replays.loading import read_tapes
from verdax.envs.kaggriculture.state import Commands

COMPARISON_COUNT = 1000
GAMES_PER_COMPARISON = 64
PANEL_CANDIDATE_COUNT = 5
PANEL_OPPONENT_COUNT = 3
SIMULATED_RUN_COUNT = 1000
REPORTED_EVALUATIONS = (1, 2, 4, 20, 100)  # numbered from 1 within a run
TRUE_GAIN = 0.25  # of a better checkpoint, in standard deviations of one game's paired change in margin


def benchmark_calibration(workload: Workload) -> Iterator[str]:
    """Measure the false positive rates. The margins of `workload` are the noise of the selection."""
    yield from measure_comparisons()
    yield from measure_panels()
    yield from measure_selection(sample_margins(workload))


def sample_reseeded_commands(observation: Observation, key: jax.Array) -> Commands:
    """Play `observation` as `random` does, with an independent key derived from `key`."""
    return random_agent(observation, jax.random.fold_in(key, 1))


def create_buyer(*seed_counts: int, salt: int = 0) -> Agent:
    """Return an agent that buys a random one of `seed_counts` wheat seeds a turn, so buying fewer wins.

    Agents with a different `salt` sample independently.
    """

    def buy_seeds(observation: Observation, key: jax.Array) -> Commands:
        seed_count = jax.random.choice(jax.random.fold_in(key, salt), jnp.array(seed_counts))
        return Commands(units=jnp.zeros(1, int), orders=command(Trade.BUY_SEED, Item.WHEAT, seed_count)[None])

    return buy_seeds


def measure_comparisons() -> Iterator[str]:
    """Compare candidates with a baseline that is also the opponent, against which they score one half."""
    for name, candidate, baseline, step_count in (
        ("`random` and its twin", sample_reseeded_commands, random_agent, 96),
        ("Twins that draw half their games", create_buyer(1, 2, salt=1), create_buyer(1, 2), 1),
        ("One never draws, and the other always", create_buyer(1, 3), create_buyer(2), 1),
    ):
        game_count = COMPARISON_COUNT * GAMES_PER_COMPARISON
        fixtures = fresh_fixtures(game_count, 0, True, {"episodeSteps": step_count + 1})
        candidate_results = play(candidate, baseline, fixtures)
        baseline_results = play(baseline, baseline, fixtures)
        false_positives = []
        for start in range(0, len(fixtures), GAMES_PER_COMPARISON):
            games = slice(start, start + GAMES_PER_COMPARISON)
            comparison = Comparison.of(
                _slice_results(candidate_results, games), _slice_results(baseline_results, games)
            )
            p_values = comparison.p_value, comparison.money.p_value, comparison.margin.p_value
            false_positives.append([comparison.verdict != "unclear", *np.less(p_values, SIGNIFICANCE_LEVEL)])
        rates = zip(("verdict", "wins", "money", "margin"), np.mean(false_positives, axis=0), strict=True)
        summary = ", ".join(f"{test} {rate:.1%}" for test, rate in rates)
        yield f"{name}, in {COMPARISON_COUNT:,} comparisons of {GAMES_PER_COMPARISON} games: {summary}"


def measure_panels() -> Iterator[str]:
    """Measure the family-wise error rates of panels whose candidates are twins of the baseline.

    A player draws the same numbers on a seed against every opponent, so its games are strongly correlated.
    """
    fixtures = fresh_fixtures(COMPARISON_COUNT * GAMES_PER_COMPARISON, 0, True, {"episodeSteps": 2})
    agent = create_buyer(1, 2, 3, 4, 5)

    def act_with_salt(salt: jax.Array, observation: Observation, key: jax.Array) -> Commands:
        return agent(observation, jax.random.fold_in(key, salt))

    # The salt is traced, so all the twins share one program.
    twins = [
        Partial(act_with_salt, jnp.int32(salt))
        for salt in range(PANEL_CANDIDATE_COUNT + 1 + PANEL_OPPONENT_COUNT)
    ]
    players, opponents = range(PANEL_CANDIDATE_COUNT + 1), range(PANEL_CANDIDATE_COUNT + 1, len(twins))
    matches = {
        (str(player), str(opponent)): play(twins[player], twins[opponent], fixtures)
        for player, opponent in itertools.product(players, opponents)
    }
    false_positives = []
    for start in range(0, len(fixtures), GAMES_PER_COMPARISON):
        games = slice(start, start + GAMES_PER_COMPARISON)
        sliced_matches = {pairing: _slice_results(results, games) for pairing, results in matches.items()}
        panel_tests = PanelComparison.of(sliced_matches, baseline="0").candidates
        opponent_tests = [test for candidate in panel_tests for test in candidate.by_opponent.values()]
        false_positives.append(
            [
                [
                    any(test.verdict != "unclear" for test in tests),
                    any(test.uncorrected.verdict != "unclear" for test in tests),
                ]
                for tests in (panel_tests, opponent_tests, [*panel_tests, *opponent_tests])
            ]
        )
    families = "on the whole panel", "by opponent", "in either table"
    for family, (corrected, uncorrected) in zip(families, np.mean(false_positives, axis=0), strict=True):
        yield (
            f"Panels with any false verdict {family}: {corrected:.1%} of {COMPARISON_COUNT:,}, "
            f"and {uncorrected:.1%} without the correction"
        )


def sample_margins(workload: Workload) -> Float[np.ndarray, " game"]:
    """Return the money margins of the recorded games in `workload`, or without any, of `random` agents."""
    if not workload.paths:
        fixtures = create_single_seat_fixtures(COMPARISON_COUNT, 0, True)
        return play(sample_reseeded_commands, random_agent, fixtures).margins.astype(float)
    rewards = np.array([tape.rewards for _, tape in read_tapes(workload.paths) if None not in tape.rewards])
    return rewards[:, 0] - rewards[:, 1]


def measure_selection(margins: Float[np.ndarray, " game"]) -> Iterator[str]:
    """Simulate runs with fine-tuning's default evaluation. Each game's noise is sampled from `margins`."""
    noise = margins - margins.mean()
    gain = TRUE_GAIN * np.sqrt(2) * noise.std()
    judging = FINE_TUNING.judging
    generator = np.random.default_rng(0)

    def simulate_evaluation(strength: Float[np.ndarray, ""], evaluation_number: int) -> EvaluationScores:
        return EvaluationScores(strength + generator.choice(noise, judging.judged_games), {})

    judge = create_sequential_judge(judging, 1, simulate_evaluation)

    def is_promoted(strength: float, evaluation_number: int) -> bool:
        return judge.compare_weights(np.array(strength), np.array(0.0), evaluation_number).is_better

    evaluation_numbers = range(1, max(REPORTED_EVALUATIONS) + 1)
    promotions = np.array(
        [[is_promoted(0.0, number) for number in evaluation_numbers] for _ in range(SIMULATED_RUN_COUNT)]
    )
    for number in REPORTED_EVALUATIONS:
        false_positive_rate = promotions[:, :number].any(axis=1).mean()
        power = np.mean([is_promoted(gain, number) for _ in range(SIMULATED_RUN_COUNT)])
        yield (
            f"PPO, evaluation {number}: {false_positive_rate:.1%} of {SIMULATED_RUN_COUNT:,} runs have "
            f"promoted equal weights; a gain of ${gain:,.0f} is promoted in {power:.1%}"
        )


def _slice_results(results: MatchResults, games: slice) -> MatchResults:
    assert not results.failures
    return replace(
        results,
        fixtures=results.fixtures[games],
        money=results.money[games],
        peak_debt=results.peak_debt[games],
        collapsed=results.collapsed[games],
    )
