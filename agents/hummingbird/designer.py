"""The island of the full design space: it predicts the bird's success, and plants the best candidate level.

An episode takes hundreds of decisions, so a run has too few of them for a policy gradient. The designer fits
small models to the latest episodes instead, and searches the designs with them.
"""

from typing import NamedTuple, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array, lax
from jaxtyping import Bool, Float, Int, Key

from verdax.agents.hummingbird.design_features import (
    DESIGN_FEATURE_SIZE,
    LEVEL_FEATURE_SIZE,
    compute_design_features,
    compute_level_features,
    estimate_decisions,
)
from verdax.agents.hummingbird.generators import (
    Feedback,
    FinishedEpisode,
    LevelGenerator,
    compute_weighted_penalty,
)
from verdax.agents.policy import Weights
from verdax.agents.settings.hummingbird import IslandSettings
from verdax.envs.hummingbird.design import DESIGN_SIZE, Design, apply_design
from verdax.envs.hummingbird.generation import generate_site, sample_training_seed
from verdax.envs.hummingbird.level import Level, Site, compute_layout_penalties
from verdax.envs.hummingbird.settings import DESIGN_RANGES, MAX_DECISIONS
from verdax.envs.hummingbird.vectors import gather_clipped

SAMPLED_DESIGN_COUNT = 128  # for each level, ranked without the site
PLANTED_DESIGN_COUNT = 4  # the best of those, which are planted on the site and ranked again
TILT_LIMIT_RANGE = (0.25, 1.25)  # of a level's random limit on tilt, as a fraction of the maximum
HISTORY_CAPACITY = 1024  # episodes
HISTORY_DECAY_EPISODES = 400  # an episode's weight in the loss falls by a factor of e over this many
FAILURE_MODE_COUNT = 6
GRADIENT_STEP_COUNT = 12  # after each of the bird's updates
NECTAR_LOSS_WEIGHT = 0.5
PRIOR_PRECISION = 0.02  # of the Gaussian prior on each weight, in episodes
CALIBRATION_RATE = 0.012  # logits for each episode, times the error of its predicted success rate
MAX_CALIBRATION = 3.0  # logits
OVERTIME_RANGE = (0.8, 1.0)  # estimated decisions / MAX_DECISIONS over which the overtime goes from 0 to 1

_OPTIMIZER = optax.flatten(optax.adam(0.04, b2=0.99))


class DesignerReward(struct.PyTreeNode):
    """The designer's reward for a level: a score of its success rate, minus a cost of its layout."""

    target_success: Float[Array, ""]
    is_learnability: Bool[Array, ""]
    penalty_weight: Float[Array, ""]
    overlap_weight: Float[Array, ""]

    @classmethod
    def from_settings(cls, settings: IslandSettings) -> Self:
        """Create the reward that `settings` configures."""
        return cls(
            target_success=jnp.float32(settings.target_success),
            is_learnability=jnp.bool_(settings.objective == "learnability"),
            penalty_weight=jnp.float32(settings.penalties),
            overlap_weight=jnp.float32(settings.overlap_weight),
        )

    def score_success(self, success_rate: Float[Array, "*batch"]) -> Float[Array, "*batch"]:
        """Score `success_rate` p with at most 1: as 4p(1 - p), or by its distance from the target."""
        # It is 0 at the nearer end. Otherwise a cheaper layout would outweigh an error towards that end.
        margin = jnp.minimum(self.target_success, 1 - self.target_success)
        target_score = 1 - abs(success_rate - self.target_success) / margin
        return jnp.where(self.is_learnability, 4 * success_rate * (1 - success_rate), target_score)

    def compute_cost(self, level: Level) -> Float[Array, ""]:
        """Compute the weighted layout penalty plus the overtime of one unbatched `level`."""
        penalty = compute_weighted_penalty(compute_layout_penalties(level), self.overlap_weight)
        return self.penalty_weight * penalty + compute_overtime(estimate_decisions(level))


def compute_overtime(decisions: Float[Array, "*batch"]) -> Float[Array, "*batch"]:
    """Compute the cost of a level that takes an expert `decisions`.

    Without it, more flowers would be the simplest way to any success rate, and the bird would learn nothing.
    """
    start, end = OVERTIME_RANGE
    return ((decisions / MAX_DECISIONS - start) / (end - start)).clip(0)


class Candidate(NamedTuple):
    """A design, and what the designer observes of it on one site."""

    design: Design
    design_features: Float[Array, "*batch design_feature"]
    level_features: Float[Array, "*batch level_feature"]
    cost: Float[Array, "*batch"]


class Proposal(NamedTuple):
    """The candidate that the designer chose, and what it predicted then."""

    candidate: Candidate
    reward: Float[Array, "*batch"]
    success_rate: Float[Array, "*batch"]


class _Outcome(NamedTuple):
    """A row of the designer's history."""

    design_features: Float[Array, "*episode design_feature"]
    level_features: Float[Array, "*episode level_feature"]
    penalty: Float[Array, "*episode"]  # weighted
    success: Float[Array, "*episode"]
    nectar_fraction: Float[Array, "*episode"]


class SuccessModel(nn.Module):
    """The logit of the bird's success: a soft minimum of linear functions, one for each failure mode.

    Unlike an MLP, it needs few episodes, and it extrapolates to lower success beyond what has been played.
    """

    @nn.compact
    def __call__(
        self, features: Float[Array, "*batch feature"], age: Float[Array, "*batch"] | float = 0.0
    ) -> tuple[Float[Array, "*batch"], Float[Array, "*batch"]]:
        """Return the logits of success and of the nectar fraction, for the bird of `age` episodes ago."""
        # The bird improves while the history fills. This term keeps the prediction for age 0 from lagging.
        drift = self.param("drift", nn.initializers.zeros, ()) * age / HISTORY_DECAY_EPISODES
        margins = nn.Dense(FAILURE_MODE_COUNT, kernel_init=nn.initializers.normal(0.01))(4 * features)
        logit = drift - nn.logsumexp(-margins, axis=-1)
        # The nectar fraction shares the logit, so that it ranks levels on which the bird always fails.
        log_scale, offset = self.param("nectar", nn.initializers.zeros, (2,))
        return logit, jnp.exp(log_scale) * logit + offset


class DesignerModels(nn.Module):
    """The designer's three learned models."""

    def setup(self) -> None:
        """Create the models of success given the design or the level, and of the penalty given the design."""
        self.design_success, self.level_success = SuccessModel(), SuccessModel()
        self.penalty = nn.Dense(1, kernel_init=nn.initializers.zeros)
        # Added to the predicted logits. `Designer.update` moves it until predictions are right on average.
        self.offset = self.variable("calibration", "offset", jnp.zeros, ())

    def predict_design(self, features: Float[Array, "*batch design_feature"]) -> tuple[Array, Array]:
        """Return the success rate and the weighted penalty over all sites, for a design's `features`."""
        logit, _ = self.design_success(features)
        return nn.sigmoid(logit + self.offset.value), self.penalty(features)[..., 0].clip(0)

    def predict_level(self, candidate: Candidate) -> Float[Array, "*batch"]:
        """Return the success rate of `candidate` on its site."""
        logit, _ = self.level_success(_concatenate_features(candidate))
        return nn.sigmoid(logit + self.offset.value)

    def __call__(self, outcomes: _Outcome, age: Float[Array, " episode"]) -> Float[Array, " episode"]:
        """Return the loss of each of `outcomes`, which ended `age` episodes ago."""
        loss = optax.huber_loss(self.penalty(outcomes.design_features)[..., 0], outcomes.penalty, delta=0.2)
        for logit, nectar_logit in (
            self.design_success(outcomes.design_features, age),
            self.level_success(_concatenate_features(outcomes), age),
        ):
            loss += optax.sigmoid_binary_cross_entropy(logit, outcomes.success)
            loss += NECTAR_LOSS_WEIGHT * optax.sigmoid_binary_cross_entropy(
                nectar_logit, outcomes.nectar_fraction
            )
        return loss


def init_designer_weights(key: Key[Array, ""]) -> Weights:
    """Return untrained weights of `DesignerModels` from `key`."""
    return DesignerModels().init(key, _create_empty_history(1), jnp.zeros(1))


def observe_candidate(reward: DesignerReward, site: Site, design: Design) -> tuple[Level, Candidate]:
    """Plant one unbatched `design` on `site`. Returns the level, and the designer's observation of it."""
    level = apply_design(site, design)
    design_features, _ = compute_design_features(design)
    level_features = compute_level_features(site, level)
    return level, Candidate(design, design_features, level_features, reward.compute_cost(level))


def predict_reward(
    weights: Weights, reward: DesignerReward, candidate: Candidate
) -> tuple[Float[Array, "*batch"], Float[Array, "*batch"]]:
    """Return the reward and the success rate that the models with `weights` predict for `candidate`."""
    success_rate: Array = DesignerModels().bind(weights).predict_level(candidate)
    return reward.score_success(success_rate) - candidate.cost, success_rate


def choose_candidate(
    weights: Weights, reward: DesignerReward, site: Site, key: Key[Array, ""]
) -> tuple[Level, Proposal]:
    """Sample designs from `key`, and return the one with the highest predicted `reward` on `site`."""
    design_key, limit_key = jax.random.split(key)
    designs = Design.from_unit(jax.random.uniform(design_key, (SAMPLED_DESIGN_COUNT, DESIGN_SIZE)))
    # Tilt alone reaches any success rate at no cost, so without a limit the bird would meet nothing else.
    tilt_limit = jax.random.uniform(limit_key, (), jnp.float32, *TILT_LIMIT_RANGE).clip(max=1)
    designs = designs.replace(tilt=designs.tilt * tilt_limit)
    features, decisions = compute_design_features(designs)
    success_rate, penalty = DesignerModels().bind(weights).predict_design(features)
    scores = reward.score_success(success_rate) - penalty - compute_overtime(decisions)
    _, best_indices = lax.top_k(scores, PLANTED_DESIGN_COUNT)

    levels, candidates = jax.vmap(lambda design: observe_candidate(reward, site, design))(
        gather_clipped(designs, best_indices)
    )
    proposals = Proposal(candidates, *predict_reward(weights, reward, candidates))
    return gather_clipped((levels, proposals), proposals.reward.argmax())


class Designer(LevelGenerator):
    """Plants the level that `choose_candidate` returns, and refits its models to the latest episodes."""

    weights: Weights
    optimizer_state: optax.OptState
    reward: DesignerReward
    history: _Outcome  # a ring buffer with HISTORY_CAPACITY rows
    episode_count: Int[Array, ""]  # added to `history` so far

    @classmethod
    def create(cls, settings: IslandSettings, key: Key[Array, ""]) -> Self:
        weights = init_designer_weights(key)
        return cls(
            weights=weights,
            optimizer_state=_OPTIMIZER.init(weights["params"]),
            reward=DesignerReward.from_settings(settings),
            history=_create_empty_history(HISTORY_CAPACITY),
            episode_count=jnp.int32(0),
        )

    def propose_level(self, feedback: Feedback, key: Key[Array, ""]) -> tuple[Level, Proposal]:
        seed_key, design_key = jax.random.split(key)
        site = generate_site(sample_training_seed(seed_key))
        return choose_candidate(self.weights, self.reward, site, design_key)

    def update(
        self,
        settings: IslandSettings,
        episodes: FinishedEpisode,
        progress: Float[Array, ""],
        key: Key[Array, ""],
    ) -> Self:
        designer = self._append_episodes(episodes)
        age = (designer.episode_count - 1 - jnp.arange(HISTORY_CAPACITY)) % HISTORY_CAPACITY
        episode_weights = (age < designer.episode_count) * jnp.exp(-age / HISTORY_DECAY_EPISODES)

        # The fit is to a worse bird's episodes, and the search favors its errors, so it is biased.
        errors = episodes.result.success - episodes.metadata.success_rate
        offset = self.weights["calibration"]["offset"] + CALIBRATION_RATE * errors.sum(
            where=episodes.is_valid
        )
        calibration = {"calibration": {"offset": offset.clip(-MAX_CALIBRATION, MAX_CALIBRATION)}}

        def compute_loss(params: Weights) -> Float[Array, ""]:
            losses = DesignerModels().bind(calibration | {"params": params})(designer.history, age)
            prior_loss = PRIOR_PRECISION * optax.tree.norm(params, squared=True) / 2
            return (episode_weights @ losses + prior_loss) / episode_weights.sum().clip(1)

        def take_gradient_step(_: Array, state: Self) -> Self:
            gradients = jax.grad(compute_loss)(state.weights["params"])
            updates, optimizer_state = _OPTIMIZER.update(gradients, state.optimizer_state)
            weights = calibration | {"params": optax.apply_updates(state.weights["params"], updates)}
            return state.replace(weights=weights, optimizer_state=optimizer_state)

        # Without new episodes, the prior alone would erase the weights that `init` gave.
        step_count = GRADIENT_STEP_COUNT * episodes.is_valid.any()
        return lax.fori_loop(0, step_count, take_gradient_step, designer)

    def compute_metrics(
        self, settings: IslandSettings, episodes: FinishedEpisode
    ) -> dict[str, Float[Array, " episode"]]:
        proposals: Proposal = episodes.metadata
        metrics = {name: getattr(proposals.candidate.design, name) for name in DESIGN_RANGES}
        return metrics | {"island_reward": proposals.reward, "predicted_success": proposals.success_rate}

    def _append_episodes(self, episodes: FinishedEpisode) -> Self:
        candidates, result = episodes.metadata.candidate, episodes.result
        penalty = compute_weighted_penalty(result.penalties, self.reward.overlap_weight)
        outcomes = _Outcome(
            candidates.design_features,
            candidates.level_features,
            penalty=self.reward.penalty_weight * penalty,
            success=result.success.astype(jnp.float32),
            nectar_fraction=result.nectar_fraction,
        )
        offsets = episodes.is_valid.cumsum() - 1
        is_kept = episodes.is_valid & (offsets < HISTORY_CAPACITY)
        # An index past the end of the buffer drops the episode.
        indices = jnp.where(is_kept, (self.episode_count + offsets) % HISTORY_CAPACITY, HISTORY_CAPACITY)
        history = jax.tree.map(
            lambda rows, new: rows.at[indices].set(new, mode="drop"), self.history, outcomes
        )
        return self.replace(history=history, episode_count=self.episode_count + is_kept.sum())


def _concatenate_features(rows: Candidate | _Outcome) -> Float[Array, "*batch feature"]:
    return jnp.concatenate([rows.design_features, rows.level_features], axis=-1)


def _create_empty_history(capacity: int) -> _Outcome:
    features = (jnp.zeros((capacity, size)) for size in (DESIGN_FEATURE_SIZE, LEVEL_FEATURE_SIZE))
    return _Outcome(*features, *jnp.zeros((3, capacity)))
