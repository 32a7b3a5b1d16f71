"""The rules of one episode with several birds: each follows the engine's rules, and they share the nectar."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jaxtyping import Bool, Float, Int

from verdax.envs.common.schedule import Schedule
from verdax.envs.hummingbird.bird import ACTION_SIZE
from verdax.envs.hummingbird.engine import (
    State,
    StepEvents,
    compute_squared_distances,
    init_episode,
    step_episode,
)
from verdax.envs.hummingbird.level import Level, StartPose
from verdax.envs.hummingbird.shapes import Capsule, Flower
from verdax.envs.hummingbird.vectors import find_k_smallest, find_smallest, gather_clipped

CANDIDATE_COUNT = 6  # the nearest flowers with nectar, among which a bird selects its target
FLOCK_ACTION_SIZE = ACTION_SIZE + CANDIDATE_COUNT
_SHARED_FIELDS = ("level", "obstacles", "flowers", "nectar")

FlockAction = Float[Array, "11"]  # a single bird's action, then a preference for each candidate


class FlockState(struct.PyTreeNode):
    """The state of one episode. A batch adds leading axes to every array."""

    level: Level
    obstacles: Capsule
    flowers: Flower
    nectar: Int[Array, " flower"]  # sips left
    birds: State  # each array has a leading bird axis, and the four fields above are None
    sips: Float[Array, " bird"]  # so far; fractional, because birds split a flower's last sips
    candidate_indices: Int[Array, "bird candidate"]  # nearest first; see `candidate_mask`
    has_new_targets: Bool[Array, ""]  # at the start, and after a decision that emptied a flower

    @property
    def collected(self) -> Int[Array, "*batch"]:
        """The number of flowers emptied."""
        return self.birds.replace(**_get_shared_fields(self)).collected

    @property
    def is_cleared(self) -> Bool[Array, "*batch"]:
        """Whether every flower is empty."""
        return self.birds.replace(**_get_shared_fields(self)).is_cleared

    @property
    def decisions(self) -> Int[Array, "*batch"]:
        """The number of decisions so far."""
        return self.birds.decisions[..., 0]

    @property
    def candidate_mask(self) -> Bool[Array, "*batch candidate"]:
        """Which candidates are valid: all, until fewer than CANDIDATE_COUNT flowers hold nectar."""
        return jnp.arange(CANDIDATE_COUNT) < (self.nectar > 0).sum(axis=-1, keepdims=True)


def map_birds(function: Callable[..., Any], state: FlockState, *arguments: Any) -> Any:
    """Stack `function(view, *rows)` over the birds of one unbatched `state`.

    `view` is one bird's `State`, as if it were alone, and `rows` are its rows of `arguments`.
    """
    shared_fields = _get_shared_fields(state)
    return jax.vmap(lambda bird, *rows: function(bird.replace(**shared_fields), *rows))(
        state.birds, *arguments
    )


def init_flock(level: Level, starts: StartPose) -> FlockState:
    """Return the initial state of one unbatched `level`, with a bird at each row of `starts`."""
    views = jax.vmap(lambda start: init_episode(level.replace(start=start)))(starts)
    return FlockState(
        **_get_shared_fields(init_episode(level)),
        birds=_drop_shared_fields(views),
        sips=jnp.zeros(len(starts.x), jnp.float32),
        candidate_indices=jax.vmap(_find_candidates)(views),
        has_new_targets=jnp.bool_(True),
    )


def step_flock(
    schedule: Schedule, state: FlockState, actions: Float[Array, "bird 11"]
) -> tuple[FlockState, StepEvents]:
    """Advance one unbatched `state` by one decision. Returns the next state and each bird's events.

    All birds act on the nectar at the start of the decision, so their order has no effect.
    """

    def step_bird(
        view: State, action: FlockAction, candidate_indices: Int[Array, " candidate"]
    ) -> tuple[State, StepEvents, Int[Array, " flower"]]:
        preferences = jnp.where(state.candidate_mask, action[ACTION_SIZE:].clip(max=1), 0)
        selected_index = gather_clipped(candidate_indices, find_smallest(-preferences))
        view = view.replace(target_index=jnp.where(preferences.max() > 0, selected_index, view.target_index))
        stepped, events = step_episode(schedule, view, action[:ACTION_SIZE])
        return _drop_shared_fields(stepped), events, view.nectar - stepped.nectar

    birds, events, requested_sips = map_birds(step_bird, state, actions, state.candidate_indices)
    nectar, sips = allocate_nectar(state.nectar, requested_sips)
    events = events.replace(sips=sips, alignment_sum=events.alignment_sum * sips / events.sips.clip(1))
    birds = birds.replace(alignment_sum=state.birds.alignment_sum + events.alignment_sum)
    has_emptied = ((nectar == 0) & (state.nectar > 0)).any()
    state = state.replace(nectar=nectar, birds=birds, sips=state.sips + sips, has_new_targets=has_emptied)

    candidate_indices = schedule.materialize_result(lambda: map_birds(_find_candidates, state))
    birds = birds.replace(target_index=jnp.where(has_emptied, candidate_indices[:, 0], birds.target_index))
    return state.replace(birds=birds, candidate_indices=candidate_indices), events


def allocate_nectar(
    nectar: Int[Array, " flower"], requested_sips: Int[Array, "bird flower"]
) -> tuple[Int[Array, " flower"], Float[Array, " bird"]]:
    """Return the `nectar` that remains after `requested_sips`, and the sips that each bird receives.

    A flower with fewer sips than were requested splits them in proportion to the requests.
    """
    total_requests = requested_sips.sum(axis=0, dtype=jnp.int32)
    consumed = jnp.minimum(total_requests, nectar)
    sips = (requested_sips * consumed).astype(jnp.float32) / total_requests.clip(1)
    return nectar - consumed, sips.sum(axis=1)


def _find_candidates(view: State) -> Int[Array, " candidate"]:
    squared_distances = compute_squared_distances(view.flowers, view.nectar, view.bird.beak_tip)
    return jnp.stack(find_k_smallest(squared_distances, CANDIDATE_COUNT))


def _get_shared_fields(state: State | FlockState) -> dict[str, Any]:
    return {name: getattr(state, name) for name in _SHARED_FIELDS}


def _drop_shared_fields(view: State) -> State:
    return view.replace(**dict.fromkeys(_SHARED_FIELDS))
