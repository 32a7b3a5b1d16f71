"""Prioritised sampling and eviction of snapshots, the past versions of a learner that it plays against."""

from typing import Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jaxtyping import Bool, Float, Int, Key

_PRIOR_GAMES = 4  # pseudo-count of draws, which smooths the score of a snapshot with few results


class SnapshotRecord(struct.PyTreeNode):
    """The learner's results against each snapshot. Snapshot 0 is the run's initial weights."""

    active: Int[Array, ""]  # the index of the current opponent
    added: Int[Array, ""]  # the number stored so far, excluding snapshot 0
    games: Float[Array, " snapshot"]
    points: Float[Array, " snapshot"]  # 1 for the learner's win, and 0.5 for a draw

    @classmethod
    def create(cls, capacity: int) -> Self:
        """Return a record without results for `capacity` snapshots."""
        return cls(
            active=jnp.int32(0), added=jnp.int32(0), games=jnp.zeros(capacity), points=jnp.zeros(capacity)
        )

    @property
    def expected_scores(self) -> Float[Array, " snapshot"]:
        """Each snapshot's expected score against the learner."""
        return 1 - (self.points + _PRIOR_GAMES / 2) / (self.games + _PRIOR_GAMES)

    def add_results(self, margins: Float[Array, "*game"], is_counted: Bool[Array, "*game"]) -> Self:
        """Add the learner's `margins`, where `is_counted`, to its results against the active snapshot."""
        is_active = jnp.arange(len(self.games)) == self.active
        points = ((1 + jnp.sign(margins)) / 2 * is_counted).sum()
        return self.replace(
            games=self.games + is_active * is_counted.sum(), points=self.points + is_active * points
        )

    def start_period(self, key: Key[Array, ""]) -> tuple[Self, Int[Array, ""]]:
        """Return the record for the next period, and the index at which to store the learner's weights.

        That is an unused index, or else that of the weakest snapshot other than 0. `key` draws the next
        opponent with probability proportional to its expected score squared (Vinyals et al., 2019).
        """
        indices, added = jnp.arange(len(self.games)), self.added + 1
        index = jnp.where(added < len(indices), added, 1 + self.expected_scores[1:].argmin())
        decay = (indices != index) / 2  # results against an earlier learner get less weight
        record = self.replace(added=added, games=decay * self.games, points=decay * self.points)
        logits = jnp.where(indices <= added, 2 * jnp.log(record.expected_scores), -jnp.inf)
        return record.replace(active=jax.random.categorical(key, logits).astype(jnp.int32)), index
