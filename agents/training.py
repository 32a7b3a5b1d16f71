"""The host loop around a learner's compiled update: logging, evaluation, checkpoints and stopping."""

import functools
import math
import time
from collections.abc import Callable, Mapping
from typing import Protocol, Self, TypeVar, cast, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr
from jaxtyping import Bool, Int

from verdax.agents.common.selection import Incumbent, Judge, JudgedState
from verdax.agents.policy import Weights
from verdax.agents.runs import Run
from verdax.agents.storage.experiments import ExperimentDescription, describe_experiment
from verdax.envs.blocks import get_learner_compiler_options
from verdax.envs.common.devices import (
    gather_from_hosts,
    get_replicated_sharding,
    map_over_devices,
    replicate_for_donation,
    replicate_tree,
)
from verdax.envs.common.errors import VerdaxError
from verdax.envs.common.retracing import RetracingJit

CHECKPOINT_INTERVAL_SECONDS = 30
FIRST_EVALUATION_SECONDS = 120.0  # an estimate for a CPU, including compilation


class LearnerState(Protocol):
    """A pytree of everything that the next update depends on. A checkpoint stores all of it."""

    @property
    def weights(self) -> Weights:
        """The policy's latest weights."""

    @property
    def updates(self) -> Int[Array, "*member"]:
        """The number of updates so far."""


@runtime_checkable
class StateWithBest(LearnerState, Protocol):
    """A learner state that stores the weights to play apart from the latest ones."""

    @property
    def best(self) -> Weights:
        """The weights that the run directory plays."""

    def replace(self, *, best: Weights) -> Self:
        """Return a copy with the field `best` changed."""


class LearnerMetrics(Protocol):
    """A named tuple of one update's metrics. All other fields are logged, except where they are NaN."""

    @property
    def finite(self) -> Bool[Array, "*member"]:
        """Whether all weights and losses are finite. Training stops if not."""

    @property
    def task(self) -> Mapping[str, Array]:
        """Further metrics to log, by name."""

    def _asdict(self) -> Mapping[str, object]: ...


class StepBudget(Protocol):
    """The part of a learner's settings that `train` reads."""

    @property
    def steps(self) -> int:
        """The number of environment steps in the whole run."""


LearnerStateT = TypeVar("LearnerStateT", bound=LearnerState)


class Learner(Protocol[LearnerStateT]):
    """A pytree that `train` can run, such as `agents.ppo.PPO` or `agents.cloning.Cloner`."""

    @property
    def settings(self) -> StepBudget:
        """The learner's hyperparameters."""

    @property
    def steps_per_update(self) -> int:
        """The number of environment steps in one update."""

    def update(self, state: LearnerStateT) -> tuple[LearnerStateT, LearnerMetrics]:
        """Collect one rollout from `state` and learn from it. Return the next state and the metrics."""

    def check(self, state: LearnerStateT) -> None:
        """Raise `VerdaxError` if an environment in `state` has a fault. This runs on the host."""


def train(
    learner: Learner[LearnerStateT],
    initial_state: LearnerStateT,
    run: Run,
    *,
    judge: Judge | None = None,
    deadline: float = math.inf,
    stop: Callable[[], bool] = lambda: False,
    report: Callable[[int, dict[str, float]], None] = lambda step, metrics: None,
    experiment: ExperimentDescription | None = None,
    keep_every: int | None = None,
) -> LearnerStateT:
    """Call `learner.update` until `learner.settings.steps` is reached, and return the final state.

    An update depends only on the state, so a run that is stopped and resumed has the same result.

    Args:
        learner: The algorithm.
        initial_state: The state to start from if `run` has no checkpoint to resume.
        run: The open run directory, which receives the checkpoints and the metrics.
        judge: Evaluates checkpoints to select the state's `best` weights. It needs a `JudgedState`.
        deadline: The `time.monotonic()` by which to return. Time is reserved to evaluate the last weights,
            in an evaluation that is not logged and that does not change the incumbent.
        stop: Called before each update. If it returns True, the state is saved and returned.
        report: Called with the step and the metrics after each update.
        experiment: What `run` must have been started with. By default, a description of `learner` and
            `initial_state`. A caller that builds both from the run's settings gives only what those
            settings do not determine.
        keep_every: The first update at or after each multiple of this many steps is saved and never deleted.
    """
    replicated_learner = replicate_tree(learner)
    if experiment is None:
        update_jaxpr = _trace_update(replicated_learner, initial_state)
        experiment = describe_experiment(learner, initial_state, update_jaxpr)
    run.check_experiment(experiment)
    learner = replicated_learner
    state = replicate_for_donation(initial_state if run.saved_step is None else run.restore(initial_state))
    step = int(state.updates.max()) * learner.steps_per_update
    total_steps = learner.settings.steps
    run.save(step, _fill_best_weights(state, judge))
    last_save_time = time.monotonic()

    # Until an evaluation has been timed, only a long call reserves time for a final one.
    is_long_call = deadline - last_save_time > 2 * FIRST_EVALUATION_SECONDS
    evaluation_seconds = FIRST_EVALUATION_SECONDS if is_long_call else 0.0
    needs_final_evaluation = False
    should_keep = False  # saved only once it is known that no final evaluation changes `best` at that step

    while step < total_steps:
        reserved_seconds = evaluation_seconds if needs_final_evaluation else 0.0
        if _is_true_on_any_host(time.monotonic() + reserved_seconds >= deadline or stop()):
            break
        is_save_due = time.monotonic() - last_save_time >= CHECKPOINT_INTERVAL_SECONDS
        if _is_true_on_any_host(is_save_due or should_keep):
            run.save(step, _fill_best_weights(state, judge), keep=should_keep)
            last_save_time = time.monotonic()

        state, update_metrics = compiled_update(learner, state)
        _check_update(learner, state, update_metrics, run)
        step += learner.steps_per_update
        metrics = _flatten_metrics(update_metrics)

        if judge and (step >= total_steps or step % judge.interval_steps < learner.steps_per_update):
            start_time = time.monotonic()
            state, evaluation_metrics = _evaluate_state(judge, state, update_incumbent=True)
            if step >= total_steps:
                state = _make_best_incumbent(state)
            evaluation_seconds = time.monotonic() - start_time
            metrics |= evaluation_metrics
            needs_final_evaluation = False
        elif judge and _has_incumbent(state):
            needs_final_evaluation = True

        run.log(step, metrics)
        should_keep = bool(keep_every and step % keep_every < learner.steps_per_update)
        report(step, metrics)

    if judge and needs_final_evaluation and not _is_true_on_any_host(evaluation_seconds == 0 or stop()):
        state, evaluation_metrics = _evaluate_state(judge, state, update_incumbent=False)
        report(step, evaluation_metrics)
    state = _fill_best_weights(state, judge)
    run.save(step, state, keep=should_keep)
    return state


def compiled_update(
    learner: Learner[LearnerStateT], state: LearnerStateT
) -> tuple[LearnerStateT, LearnerMetrics]:
    """Run `learner.update(state)` as one compiled program on all devices. `state` is donated."""
    return _create_update()(learner, state)


@functools.cache  # not created at import, which would initialise JAX's backend
def _create_update() -> jax.stages.Wrapped:
    def update(learner: Learner[LearnerStateT], state: LearnerStateT) -> tuple[LearnerStateT, LearnerMetrics]:
        return map_over_devices(type(learner).update)(learner, state)

    jit = functools.partial(jax.jit, donate_argnames="state", compiler_options=get_learner_compiler_options())
    return RetracingJit(update, jit)


def _trace_update(learner: Learner[LearnerStateT], state: LearnerStateT) -> ClosedJaxpr:
    """Return the jaxpr of `compiled_update`. Weak types are dropped, as in a restored state."""
    abstract_state = jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=get_replicated_sharding()), state
    )
    return _create_update().trace(learner, abstract_state).jaxpr


def _check_update(
    learner: Learner[LearnerStateT], state: LearnerStateT, metrics: LearnerMetrics, run: Run
) -> None:
    """Raise `VerdaxError`, before `state` can be saved, if it has a fault or a non-finite value."""
    try:
        learner.check(state)
        if not np.all(jax.device_get(metrics.finite)):
            raise VerdaxError("a loss or a weight is NaN or infinite; a lower learning rate may help")
    except VerdaxError as error:
        raise VerdaxError(
            f"Training stopped and kept the good checkpoint of step {run.saved_step:,}: {error}"
        ) from None


def _evaluate_state(
    judge: Judge, state: LearnerStateT, update_incumbent: bool
) -> tuple[LearnerStateT, dict[str, float]]:
    """Call `judge.evaluate_candidate`. A caller of `train` that gives a judge gives a `JudgedState`."""
    judged_state, metrics = judge.evaluate_candidate(cast(JudgedState, state), update_incumbent)
    return cast(LearnerStateT, judged_state), metrics


def _make_best_incumbent(state: LearnerStateT) -> LearnerStateT:
    """Make the winner of a run's final evaluation the incumbent, which an extension of the run must beat."""
    judged_state = cast(JudgedState, state)
    best_weights = jax.tree.map(np.array, cast(StateWithBest, state).best)  # a copy, since both are donated
    incumbent = replicate_for_donation(Incumbent(best_weights, jnp.bool(True)))
    return cast(LearnerStateT, judged_state.replace(incumbent=incumbent))


def _has_incumbent(state: LearnerState) -> bool:
    return bool(cast(JudgedState, state).incumbent.is_set)


def _fill_best_weights(state: LearnerStateT, judge: Judge | None) -> LearnerStateT:
    """Set `state.best` to the latest weights, unless `judge` has selected it."""
    if not isinstance(state, StateWithBest) or (judge and _has_incumbent(state)):
        return state
    return state.replace(best=state.weights)


def _is_true_on_any_host(condition: bool) -> bool:
    """Combine `condition` over the hosts, whose clocks and signals differ but which must branch alike."""
    return any(gather_from_hosts(bool(condition), bool))


def _flatten_metrics(metrics: LearnerMetrics) -> dict[str, float]:
    """Return the metrics that are not NaN. An ensemble has each member's as NAME/MEMBER, and a mean NAME."""
    arrays = jax.device_get(metrics)._asdict()
    arrays |= arrays.pop("task")
    del arrays["finite"]
    scalars = {}
    for name, array in arrays.items():
        if array.ndim == 0:
            scalars[name] = array.item()
        elif not np.isnan(array).all():
            scalars[name] = np.nanmean(array).item()
            scalars |= {f"{name}/{member}": value for member, value in enumerate(array.tolist())}
    return {name: value for name, value in scalars.items() if not math.isnan(value)}
