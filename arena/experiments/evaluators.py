"""The judges of the built-in learners, which compare checkpoints in paired games."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from verdax.agents.common.selection import Judge, SelectionResult
from verdax.agents.hummingbird.roster import make_bird_agent
from verdax.agents.kaggriculture.network.farmer import NeuralAgent
from verdax.agents.kaggriculture.network.policy import FarmPolicy
from verdax.agents.kaggriculture.network.presets import create_policy
from verdax.agents.kaggriculture.network.user_policies import NO_POLICIES, TrainingPolicies
from verdax.agents.kaggriculture.training.recorded_seats import RecordedSeats
from verdax.agents.policy import Weights
from verdax.agents.settings.common import Judging
from verdax.agents.settings.farm import PAST_VERSIONS, SELF_PLAY, FarmRunSettings, FarmSettings
from verdax.agents.settings.hummingbird import HummingbirdCloning
from verdax.arena.common.progress import print_status
from verdax.arena.fixtures import Fixture, create_single_seat_fixtures
from verdax.arena.games import MatchResults, Player, RecordedPlayer, attach_ghosts, play
from verdax.arena.host import load_player
from verdax.arena.hummingbird.flights import fly, generate_uniform_layouts
from verdax.arena.reporting.statistics import SIGNIFICANCE_LEVEL, compute_paired_difference
from verdax.envs.hummingbird.settings import FIRST_TRAINING_SEED, Senses

FIRST_EVALUATION_SEED = 2**32  # training and Kaggle draw 31 bits, and the script's tuning stays below this
_ELIMINATION_ROUNDS = ((16, 1 / 8), (4, 1 / 2))  # the players in each, and their fraction of `judged_games`
_ALPHA_HALF_LIFE = 3  # the number of evaluations that spend half of a run's significance level
_NO_SIGNIFICANCE_TEST = 1.0  # as `max_p_value`: the higher mean wins
_INCUMBENT_NAMES = (SELF_PLAY, PAST_VERSIONS)

GameScores = Float[np.ndarray, " game"]


class EvaluationScores(NamedTuple):
    """The result of evaluating one set of weights."""

    scores: GameScores  # in games that are the same for the candidate and the incumbent
    metrics: dict[str, float]


def create_paired_judge(
    judging: Judging,
    evaluate: Callable[[Weights], EvaluationScores],
    max_p_value: float,
    play_incumbent: Callable[[Weights, Weights], GameScores] | None = None,
) -> Judge | None:
    """Return a judge that promotes a candidate with a positive mean gain, or None if no games are judged.

    Args:
        judging: The schedule and the number of games.
        evaluate: Scores weights. A candidate's gains are its scores minus the incumbent's.
        max_p_value: The largest two-sided p-value of the mean gain that promotes.
        play_incumbent: Returns further gains, from games of a candidate against the incumbent.
    """
    if not judging.judged_games:
        return None
    cached_weights: Weights | None = None  # the incumbent's, whose games need not be played again
    cached_scores = np.zeros(0)

    def compare_weights(candidate: Weights, incumbent: Weights | None) -> SelectionResult:
        nonlocal cached_weights, cached_scores
        scores, metrics = evaluate(candidate)
        is_better = True
        if incumbent is not None:
            if cached_weights is None or not _are_weights_equal(cached_weights, incumbent):
                cached_weights, cached_scores = incumbent, evaluate(incumbent).scores
            gains = scores - cached_scores
            if play_incumbent:
                gains = np.concatenate([gains, play_incumbent(candidate, incumbent)])
            gain = compute_paired_difference(gains)
            is_better = gain.mean > 0 and gain.p_value <= max_p_value
            metrics = metrics | {"gain": gain.mean, "p_value": gain.p_value}
        if is_better:
            cached_weights, cached_scores = candidate, scores
        return SelectionResult(is_better, metrics)

    return Judge(judging.judge_every, compare_weights)


def get_promotion_alpha(evaluation_number: int) -> float:
    """Return the probability of a false promotion that `evaluation_number` may spend.

    Over the numbers 1, 2, ... these sum to `SIGNIFICANCE_LEVEL`.
    """
    offset_number = evaluation_number + _ALPHA_HALF_LIFE
    return SIGNIFICANCE_LEVEL * _ALPHA_HALF_LIFE / ((offset_number - 1) * offset_number)


def create_sequential_judge(
    judging: Judging,
    steps_per_update: int,
    evaluate: Callable[..., EvaluationScores],
    play_incumbent: Callable[..., GameScores] | None = None,
) -> Judge:
    """Return a judge whose probability of any false promotion in a run is at most `SIGNIFICANCE_LEVEL`.

    `evaluate` and `play_incumbent` are as in `create_paired_judge`, but also take `evaluation_number`. Each
    evaluation must have its own games, so that it is independent of those that chose the incumbent.
    """

    def compare_weights(
        candidate: Weights, incumbent: Weights | None, evaluation_number: int
    ) -> SelectionResult:
        max_p_value = 2 * get_promotion_alpha(evaluation_number)  # only one of the test's two tails promotes
        paired_judge = create_paired_judge(
            judging,
            functools.partial(evaluate, evaluation_number=evaluation_number),
            max_p_value,
            functools.partial(play_incumbent, evaluation_number=evaluation_number)
            if play_incumbent
            else None,
        )
        assert paired_judge
        is_better, metrics = paired_judge.compare_weights(candidate, incumbent)
        return SelectionResult(is_better, metrics | {"max_p_value": max_p_value})

    return Judge(judging.judge_every, compare_weights, steps_per_update=steps_per_update)


def create_farm_judge(
    settings: FarmRunSettings,
    opponents: Sequence[str],
    ghost_seats: RecordedSeats = (),
    player_labels: Sequence[str] = (),
    policies: TrainingPolicies = NO_POLICIES,
) -> Judge | None:
    """Return a judge by the money margin under pinned luck, or None if no games are judged.

    A PPO checkpoint needs a significant gain, and a clone only the higher mean.

    Args:
        settings: The run's settings.
        opponents: Agents that share the games equally. `self` and `past` both mean the incumbent.
        ghost_seats: Recorded seats, which together count as one more opponent.
        player_labels: The players that a clone imitates, by rank. It plays as the one that scores best.
        policies: The user's classes that the network and `opponents` need.
    """
    if not settings.judging.judged_games:
        return None
    evaluator = _FarmEvaluator(settings, opponents, ghost_seats, policies)
    play_incumbent = evaluator.play_incumbent if evaluator.has_incumbent_opponent else None
    if isinstance(settings, FarmSettings):
        steps_per_update = settings.ppo.environments * settings.ppo.rollout
        return create_sequential_judge(
            settings.judging, steps_per_update, evaluator.evaluate_weights, play_incumbent
        )
    judge = create_paired_judge(
        settings.judging, evaluator.evaluate_weights, _NO_SIGNIFICANCE_TEST, play_incumbent
    )
    if judge and len(player_labels) > 1 and evaluator.has_fixed_opponents:
        return judge._replace(select_variant=functools.partial(evaluator.select_player, player_labels))
    return judge


class _FarmEvaluator:
    """Plays a farm run's evaluation games, which depend on `evaluation_number`. A clone's is always 0."""

    def __init__(
        self,
        settings: FarmRunSettings,
        opponents: Sequence[str],
        ghost_seats: RecordedSeats,
        policies: TrainingPolicies,
    ) -> None:
        self._settings = settings
        self._ghost_seats = ghost_seats
        self._policy_class = policies.learner_class
        self._players = {
            name: load_player(name, policy=policies.opponents)
            for name in opponents
            if name not in _INCUMBENT_NAMES
        }
        self.has_incumbent_opponent = any(name in _INCUMBENT_NAMES for name in opponents)
        self.has_fixed_opponents = bool(self._players or ghost_seats)
        self._opponent_count = len(self._players) + bool(ghost_seats) + self.has_incumbent_opponent
        self._games_per_opponent = math.ceil(settings.judging.judged_games / self._opponent_count)
        # Extracting ghosts replays their games, so the candidate and the incumbent share the result.
        self._get_matches = functools.lru_cache(maxsize=1)(self._create_matches)

    def evaluate_weights(
        self, weights: Weights, game_fraction: float = 1, evaluation_number: int = 0
    ) -> EvaluationScores:
        """Return the margins of `weights` in `game_fraction` of the games against each fixed opponent."""
        agent = NeuralAgent.from_settings(self._settings, weights, self._policy_class)
        game_count = math.ceil(game_fraction * self._games_per_opponent)
        matches = {
            name: play(agent, opponent, fixtures[:game_count])
            for name, (opponent, fixtures) in self._get_matches(evaluation_number).items()
        }
        if not matches:
            return EvaluationScores(np.zeros(0), {})
        margins = np.concatenate([match.margins for match in matches.values()])
        money = {f"money/{name}": match.money[:, 0].mean() for name, match in matches.items()}
        metrics = {"margin": margins.mean(), **money, **_compute_trading_metrics(list(matches.values()))}
        return EvaluationScores(margins, {name: float(value) for name, value in metrics.items()})

    def play_incumbent(
        self, candidate: Weights, incumbent: Weights, evaluation_number: int = 0
    ) -> GameScores:
        """Return the margins of `candidate` in games against `incumbent`."""
        candidate_agent = NeuralAgent.from_settings(self._settings, candidate, self._policy_class)
        incumbent_agent = NeuralAgent.from_settings(self._settings, incumbent, self._policy_class)
        fixtures = self._create_fixtures(len(self._players), evaluation_number)
        return play(candidate_agent, incumbent_agent, fixtures).margins

    def select_player(self, player_labels: Sequence[str], weights: Weights) -> Weights:
        """Return `weights` conditioned on the one of `player_labels` with which they score best."""
        policy = create_policy(self._settings.network, self._policy_class)
        assert isinstance(policy, FarmPolicy)

        def score_rank(rank: int, game_fraction: float) -> float:
            return self.evaluate_weights(policy.select_player(weights, rank), game_fraction).scores.mean()

        best_rank = find_best_rank(len(player_labels), score_rank)
        print_status(f"This checkpoint plays best as {player_labels[best_rank]!r}")
        return policy.select_player(weights, best_rank)

    def _create_matches(self, evaluation_number: int) -> dict[str, tuple[Player, list[Fixture]]]:
        """Return each fixed opponent and its games, by name."""
        matches = {
            name: (player, self._create_fixtures(index, evaluation_number))
            for index, (name, player) in enumerate(self._players.items())
        }
        if self._ghost_seats:
            permutation = np.random.default_rng(evaluation_number).permutation(len(self._ghost_seats))
            seats = (self._ghost_seats[index] for index in permutation[: self._games_per_opponent])
            fixtures = [
                Fixture(game.seed, 1 - seat, game.configuration, pinned=True, recording=game)
                for game, seat in seats
            ]
            matches["ghosts"] = RecordedPlayer.GHOST, attach_ghosts(fixtures)
        return matches

    def _create_fixtures(self, opponent_index: int, evaluation_number: int) -> list[Fixture]:
        """Return games whose seeds no other opponent or evaluation uses."""
        match_index = evaluation_number * self._opponent_count + opponent_index
        first_seed = FIRST_EVALUATION_SEED + match_index * self._games_per_opponent
        return create_single_seat_fixtures(
            self._games_per_opponent, first_seed, pinned=True, configuration=self._settings.configuration
        )


def find_best_rank(player_count: int, evaluate: Callable[[int, float], float]) -> int:
    """Return the best of `player_count` ranks, by successive elimination among the top ones.

    `evaluate` scores a rank on a fraction of the games. The player with the most wins is seldom the one that
    a network imitates best, so the ranking only makes a shortlist.
    """
    ranks = list(range(player_count))
    for rank_count, game_fraction in _ELIMINATION_ROUNDS:
        ranks = sorted(ranks[:rank_count], key=lambda rank: -evaluate(rank, game_fraction))
    return ranks[0]


def create_bird_judge(settings: HummingbirdCloning) -> Judge | None:
    """Return a judge by success on the layouts just below the training seeds, or None if none are judged."""
    seeds = range(FIRST_TRAINING_SEED - settings.judging.judged_games, FIRST_TRAINING_SEED)

    def evaluate_weights(weights: Weights) -> EvaluationScores:
        flights = fly(make_bird_agent(weights), Senses(), generate_uniform_layouts(seeds))
        success = np.asarray(flights.success, float)
        return EvaluationScores(success, {"success": success.mean().item()})

    return create_paired_judge(settings.judging, evaluate_weights, max_p_value=_NO_SIGNIFICANCE_TEST)


def _compute_trading_metrics(matches: Sequence[MatchResults]) -> dict[str, float]:
    """Return the first player's trading rates, which PPO can degrade before its money shows it."""
    totals = jax.tree.map(
        lambda *counts: sum(count[:, 0].sum() for count in counts), *(match.counters for match in matches)
    )
    sold_count = max(totals.sold, 1)
    return {
        "price": totals.revenue / sold_count,
        "dumped": totals.dumped / sold_count,
        "destroyed": totals.destroyed / sold_count,
        "failed_orders": totals.failed / max(totals.orders, 1),
    }


def _are_weights_equal(first: Weights, second: Weights) -> bool:
    return jax.tree.all(jax.tree.map(np.array_equal, first, second))
