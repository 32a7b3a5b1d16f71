"""Checkpoint selection: evaluation games choose which of a run's weights the run directory plays."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Protocol, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Int

from verdax.agents.policy import Weights
from verdax.envs.common.devices import replicate_for_donation


class Incumbent(NamedTuple):
    """The checkpoint that the next candidate is compared with."""

    weights: Weights
    is_set: Bool[Array, ""]  # if not, the first candidate wins, and until then the latest weights play


class JudgedState(Protocol):
    """The training state of a learner whose checkpoints a `Judge` can select."""

    @property
    def weights(self) -> Weights:
        """The latest weights, which are the candidate."""

    @property
    def updates(self) -> Int[Array, ""]:
        """The number of updates so far."""

    @property
    def incumbent(self) -> Incumbent:
        """The winner of the last scheduled evaluation."""

    def replace(self, *, best: Weights = ..., incumbent: Incumbent = ...) -> Self:
        """Return a copy with these fields changed. `best` is the weights that the run directory plays."""


JudgedStateT = TypeVar("JudgedStateT", bound=JudgedState)


class SelectionResult(NamedTuple):
    """The result of comparing a candidate with the incumbent."""

    is_better: bool
    metrics: dict[str, float]  # of the candidate


class Judge(NamedTuple):
    """An evaluator of checkpoints, and its schedule."""

    interval_steps: int
    # Takes the candidate's weights and the incumbent's, or None if there is no incumbent.
    compare_weights: Callable[..., SelectionResult]
    # Maps the latest weights to the variant of them that is evaluated.
    select_variant: Callable[[Weights], Weights] = lambda weights: weights
    # Given for a sequential test, whose `compare_weights` also takes `evaluation_number`, from 1.
    steps_per_update: int | None = None

    @property
    def is_sequential(self) -> bool:
        """Whether the evaluations are numbered, so that each has its own games and significance level."""
        return self.steps_per_update is not None

    def get_evaluation_number(self, update_count: int) -> tuple[int, bool]:
        """Return the number, from 1, of an evaluation after `update_count` updates, and if it is scheduled.

        The number depends only on the step, so two scheduled evaluations never share one, even if the run
        is resumed or extended. An unscheduled one, at a deadline or at the end, has the next number.
        """
        assert self.steps_per_update
        interval_count, remainder = divmod(update_count * self.steps_per_update, self.interval_steps)
        is_scheduled = remainder < self.steps_per_update
        number = interval_count if is_scheduled else interval_count + 1
        return min(number, update_count), is_scheduled

    def evaluate_candidate(
        self, state: JudgedStateT, update_incumbent: bool
    ) -> tuple[JudgedStateT, dict[str, float]]:
        """Compare `state.weights` with the incumbent. Return the state, whose `best` won, and metrics.

        The winner also becomes the incumbent if `update_incumbent`, unless this is a numbered evaluation
        that is not scheduled. Otherwise the result has no effect on later evaluations.
        """
        # Copy to the host, since the next update donates the state's buffers.
        candidate, incumbent = jax.tree.map(np.array, (state.weights, state.incumbent.weights))
        candidate = self.select_variant(candidate)
        compare_weights = self.compare_weights
        if self.is_sequential:
            number, is_scheduled = self.get_evaluation_number(int(state.updates))
            compare_weights = partial(compare_weights, evaluation_number=number)
            update_incumbent = update_incumbent and is_scheduled

        result = compare_weights(candidate, incumbent if state.incumbent.is_set else None)
        winner = candidate if result.is_better else incumbent
        state = state.replace(best=replicate_for_donation(winner))
        if update_incumbent:
            state = state.replace(incumbent=replicate_for_donation(Incumbent(winner, jnp.bool(True))))
        metrics = result.metrics | {"promoted": int(result.is_better)}
        return state, {f"judged/{name}": value for name, value in metrics.items()}
