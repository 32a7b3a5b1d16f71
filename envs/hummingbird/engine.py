"""The rules of one episode: flight, contacts and feeding. `jax.vmap` makes a batch."""

from typing import NamedTuple

import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from verdax.envs.common.schedule import Schedule, anywhere
from verdax.envs.hummingbird.bird import TICKS_PER_DECISION, Action, Bird, integrate_flight
from verdax.envs.hummingbird.contacts import (
    NEARBY_FLOWER_COUNT,
    find_nearby_obstacles,
    prevent_tunneling,
    resolve_contacts,
)
from verdax.envs.hummingbird.level import MAX_FLOWERS, Level
from verdax.envs.hummingbird.rendering import is_drawable, render_state
from verdax.envs.hummingbird.shapes import Capsule, Flower
from verdax.envs.hummingbird.vectors import Vector, find_k_smallest, find_smallest, gather_clipped

SIPS_PER_FLOWER = 100
FEEDING_DISTANCE = 0.008  # meters from the beak's tip to the nectar
_OUT_OF_BOUNDS_X = 1e3


class State(struct.PyTreeNode):
    """The state of one episode. A batch adds leading axes to every array."""

    level: Level
    obstacles: Capsule  # `level.obstacles` in world coordinates
    flowers: Flower  # `level.flowers` in world coordinates
    bird: Bird
    nectar: Int[Array, " flower"]  # sips left
    target_index: Int[Array, ""]  # the flower that the bird observes
    is_touching: Bool[Array, ""]  # whether the last decision touched anything other than a flower
    decisions: Int[Array, ""]  # so far
    collisions: Int[Array, ""]  # so far
    first_sip: Int[Array, ""]  # the decision of the first sip, counted from 1; 0 until then
    alignment_sum: Float[Array, ""]  # of the beak with the flower, over all sips

    @property
    def collected(self) -> Int[Array, "*batch"]:
        """The number of flowers emptied."""
        return (self.level.flowers.present & (self.nectar == 0)).sum(axis=-1)

    @property
    def is_cleared(self) -> Bool[Array, "*batch"]:
        """Whether every flower is empty."""
        return self.nectar.max(axis=-1) == 0

    def _repr_png_(self) -> bytes | None:
        return render_state(self)._repr_png_() if is_drawable(self) else None


class StepEvents(struct.PyTreeNode):
    """The rewarded events of one decision, or their sums over several."""

    sips: Int[Array, ""]
    alignment_sum: Float[Array, ""]  # of the beak with the flower, over the sips
    collisions: Int[Array, ""]


class _TickCarry(NamedTuple):
    """The part of the state that changes between ticks, and the totals of the current decision."""

    bird: Bird
    nectar: Int[Array, " flower"]
    target_index: Int[Array, ""]
    has_touched: Bool[Array, ""]  # anything other than a flower
    sips: Int[Array, ""]
    alignment_sum: Float[Array, ""]


def init_episode(level: Level) -> State:
    """Return the initial state of one unbatched `level`."""
    bird = Bird.create_at_rest(level.start.to_world(level.heights), level.start.pitch, level.start.yaw)
    flowers = level.flowers.to_world(level.heights)
    nectar = SIPS_PER_FLOWER * level.flowers.present.astype(jnp.int32)
    return State(
        level=level,
        obstacles=level.obstacles.to_world(level.heights),
        flowers=flowers,
        bird=bird,
        nectar=nectar,
        target_index=find_smallest(compute_squared_distances(flowers, nectar, bird.beak_tip)),
        is_touching=jnp.bool_(False),
        decisions=jnp.int32(0),
        collisions=jnp.int32(0),
        first_sip=jnp.int32(0),
        alignment_sum=jnp.float32(0),
    )


def step_episode(schedule: Schedule, state: State, action: Action) -> tuple[State, StepEvents]:
    """Advance one unbatched `state` by one decision, repeating `action` for TICKS_PER_DECISION ticks.

    Returns the next state and the decision's events. `schedule` changes only how the work is compiled.
    """
    action = action.clip(-1, 1)
    obstacles = schedule.fuse_outputs(find_nearby_obstacles(state.obstacles, state.bird.position))

    initial = _TickCarry(
        bird=state.bird,
        nectar=state.nectar,
        target_index=state.target_index,
        has_touched=jnp.bool_(False),
        sips=jnp.int32(0),
        alignment_sum=jnp.float32(0),
    )
    final: _TickCarry = lax.fori_loop(
        0, TICKS_PER_DECISION, lambda _, carry: _step_tick(schedule, state, obstacles, action, carry), initial
    )
    begins_contact = final.has_touched & ~state.is_touching
    events = StepEvents(final.sips, final.alignment_sum, collisions=jnp.int32(begins_contact))
    decisions = state.decisions + 1
    next_state = state.replace(
        bird=final.bird,
        nectar=final.nectar,
        target_index=final.target_index,
        is_touching=final.has_touched,
        decisions=decisions,
        collisions=state.collisions + events.collisions,
        alignment_sum=state.alignment_sum + events.alignment_sum,
        first_sip=jnp.where((state.first_sip == 0) & (events.sips > 0), decisions, state.first_sip),
    )
    return next_state, events


def _step_tick(
    schedule: Schedule, state: State, obstacles: list[Capsule], action: Action, carry: _TickCarry
) -> _TickCarry:
    bird = integrate_flight(carry.bird, action)

    squared_distances = compute_squared_distances(state.flowers, carry.nectar, bird.beak_tip)
    nearby_indices = find_k_smallest(squared_distances, NEARBY_FLOWER_COUNT)
    flowers = [_gather_flower(state.flowers, carry.nectar, index) for index in nearby_indices]
    bird, has_touched = resolve_contacts(schedule, bird, state.level.heights, obstacles, flowers)
    bird = prevent_tunneling(schedule, carry.bird, bird, flowers)

    nearest_flower, nearest_index = flowers[0], nearby_indices[0]
    alignment = -bird.frame.forward.dot(nearest_flower.axis)
    has_sipped = nearest_flower.is_nectar_within(FEEDING_DISTANCE, bird.beak_tip) & (alignment > 0)
    nectar = carry.nectar - (has_sipped & (jnp.arange(MAX_FLOWERS) == nearest_index))
    has_emptied = has_sipped & (gather_clipped(carry.nectar, nearest_index) == 1)

    def update_target(target_index: Int[Array, ""]) -> Int[Array, ""]:
        next_index = find_smallest(compute_squared_distances(state.flowers, nectar, bird.beak_tip))
        return jnp.where(has_emptied, next_index, target_index)

    next_carry = _TickCarry(
        bird=bird,
        nectar=nectar,
        target_index=schedule.run_if_needed(anywhere(has_emptied), update_target, carry.target_index),
        has_touched=carry.has_touched | has_touched,
        sips=carry.sips + has_sipped,
        alignment_sum=carry.alignment_sum + has_sipped * alignment,
    )
    return schedule.store_carry(next_carry)


def compute_squared_distances(
    flowers: Flower, nectar: Int[Array, " flower"], point: Vector
) -> Float[Array, " flower"]:
    """Compute the squared distance from `point` to each of `flowers`; infinite for one without `nectar`."""
    offset = flowers.origin - point
    return jnp.where(nectar > 0, offset.dot(offset), jnp.inf)


def _gather_flower(flowers: Flower, nectar: Int[Array, " flower"], index: Int[Array, ""]) -> Flower:
    """The flower at `index`, moved out of bounds if it is empty.

    An empty flower is among the nearest when fewer than NEARBY_FLOWER_COUNT hold nectar.
    """
    flower, sips_left = gather_clipped((flowers, nectar), index)
    x = jnp.where(sips_left > 0, flower.origin.x, _OUT_OF_BOUNDS_X)
    return flower.replace(origin=flower.origin.replace(x=x))
