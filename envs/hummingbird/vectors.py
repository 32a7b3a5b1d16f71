"""3D vectors with one array per component, so that a batch fills the SIMD lanes, and index helpers."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Bool, Float, Int

EPSILON = 1e-12  # added to a divisor that may be zero

Tree = TypeVar("Tree")


class Vector(struct.PyTreeNode):
    """A vector, or an array of vectors. x is right, y is up and z is forward."""

    x: Float[Array, "*shape"]
    y: Float[Array, "*shape"]
    z: Float[Array, "*shape"]

    @classmethod
    def from_components(cls, x: ArrayLike, y: ArrayLike, z: ArrayLike) -> "Vector":
        """Convert `x`, `y` and `z` to float32 and broadcast them to one shape."""
        return cls(*jnp.broadcast_arrays(*(jnp.asarray(component, jnp.float32) for component in (x, y, z))))

    def __add__(self, other: "Vector") -> "Vector":
        return Vector(self.x + other.x, self.y + other.y, self.z + other.z)

    def __sub__(self, other: "Vector") -> "Vector":
        return Vector(self.x - other.x, self.y - other.y, self.z - other.z)

    def __mul__(self, factor: ArrayLike) -> "Vector":
        return Vector(self.x * factor, self.y * factor, self.z * factor)

    def __getitem__(self, index: Any) -> "Vector":
        return Vector(self.x[index], self.y[index], self.z[index])

    def dot(self, other: "Vector") -> Float[Array, "*shape"]:
        """Return the dot product with `other`."""
        return self.x * other.x + self.y * other.y + self.z * other.z

    def norm(self) -> Float[Array, "*shape"]:
        """Return the Euclidean length."""
        return jnp.sqrt(self.dot(self))

    def normalize(self) -> "Vector":
        """Scale to unit length. The zero vector stays zero."""
        return self * (1 / (self.norm() + EPSILON))

    def to_array(self) -> Float[Array, "*shape 3"]:
        """Stack x, y and z along a new last axis."""
        return jnp.stack([self.x, self.y, self.z], axis=-1)


def tree_where(condition: Bool[Array, "..."], if_true: Any, if_false: Any) -> Any:
    """Apply `jnp.where` with `condition` to each pair of leaves of `if_true` and `if_false`."""
    return jax.tree.map(lambda left, right: jnp.where(condition, left, right), if_true, if_false)


def gather_clipped(tree: Tree, index: Int[Array, "*shape"]) -> Tree:
    """Index the first axis of each leaf of `tree`, clipping an out-of-range `index` instead of wrapping."""
    return jax.tree.map(lambda leaf: leaf.at[index].get(mode="clip", wrap_negative_indices=False), tree)


def find_first_true(mask: Bool[Array, " item"]) -> Int[Array, ""]:
    """Return the index of the first true entry of `mask`, or `len(mask)` if there is none."""
    return jnp.where(mask, jnp.arange(len(mask)), len(mask)).min()


def find_smallest(values: Float[Array, " item"]) -> Int[Array, ""]:
    """Return the `argmin` of `values`, computed as two plain reductions because those vectorize."""
    return find_first_true(values <= values.min())


def find_k_smallest(values: Float[Array, " item"], count: int) -> list[Int[Array, ""]]:
    """Return the indices of the `count` smallest `values`, smallest first.

    An index may repeat once only infinite values remain.
    """
    indices = [find_smallest(values)]
    while len(indices) < count:
        values = jnp.where(jnp.arange(len(values)) == indices[-1], jnp.inf, values)
        indices.append(find_smallest(values))
    return indices
