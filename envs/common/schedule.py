"""Control flow for the engines, chosen by platform. All schedules compute the same results.

The rules state which work may be skipped, and the schedule decides whether to skip it. Arrays are batch last.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Int, Shaped

T = TypeVar("T")
Count = Int[Array, ""]
Rows = Int[Array, "row *batch"]
RowMask = Bool[Array, "row *batch"]
Cells = Int[Array, "cell *batch"]
CellUpdate = Callable[..., tuple[Array, Array]]  # (cell, *input_rows) -> (new cell, output row)


@dataclass(frozen=True)
class Schedule:
    """The schedule for a CPU, where branches are cheap: it skips work that no game in the batch needs."""

    block_size: int = 256  # games stepped together in replays and matches; they fit the L2 cache
    unroll: int = 1  # of `scan_recurrence`

    def loop_indices(self, count: Count, max_count: int, body: Callable[[Array, T], T], carry: T) -> T:
        """Run `carry = body(index, carry)` for each index below `count`.

        A schedule may continue up to the static `max_count`, so `body` must be a no-op from `count` on.
        """
        return lax.fori_loop(0, count, body, carry)

    def loop_in_order(self, count: Count, max_count: int, body: Callable[[Array, T], T], carry: T) -> T:
        """Run `loop_indices` for a `count` that seldom exceeds 16, however large `max_count` is."""
        return self.loop_indices(count, max_count, body, carry)

    def update_cells(
        self, count: Count, update: CellUpdate, cells: Cells, indices: Rows, *inputs: Rows
    ) -> tuple[Cells, Rows]:
        """For each row of `indices` in order, `update` the element of `cells` that it selects.

        `update` also receives that row of each of `inputs`. From row `count` on, it must leave the cell
        unchanged, and its output must be 0 or unused. Returns the new cells and the stacked outputs.
        """
        body = functools.partial(_update_cell, update, indices, inputs)
        return self.loop_in_order(count, len(indices), body, (cells, jnp.zeros_like(indices)))

    def loop_marked_rows(self, count: Count, mask: RowMask, body: Callable[[Array, T], T], carry: T) -> T:
        """Run `carry = body(index, carry)` for each game's rows in `mask`, in order. All are below `count`.

        `index` is an argument for `get_row` and `set_row`. `body` must be a no-op in the games where `mask`
        is false in that row.
        """

        def visit_row(index: Int[Array, ""], carry: T) -> T:
            return branch_if(get_row(mask, index).any(), functools.partial(body, index), carry)

        return lax.fori_loop(0, count, visit_row, carry)

    def map_rows(self, count: Count, update: Callable[..., Array], rows: Array, *inputs: Array) -> Array:
        """Return `update(rows[i], *(array[i] for array in inputs))` for each `i`, stacked.

        From row `count` on, `update` must return the row unchanged.
        """

        def update_row(index: Int[Array, ""], rows: Array) -> Array:
            arguments = [get_row(array, index) for array in (rows, *inputs)]
            return set_row(rows, index, update(*arguments))

        return lax.fori_loop(0, count, update_row, rows)

    def loop_until_done(
        self, is_pending: Callable[[T], Array], static_iterations: int, body: Callable[[T], T], carry: T
    ) -> T:
        """Run `carry = body(carry)` while `is_pending(carry)`, seldom more than `static_iterations` times.

        A schedule may always run that many iterations, so `body` must be a no-op once nothing is pending.
        """
        return lax.while_loop(is_pending, body, carry)

    def scan_recurrence(
        self, advance: Callable[[Array, Any], Array], initial: Array, inputs: Any
    ) -> tuple[Array, Array]:
        """Compute `value = advance(value, inputs[i])` from `initial`: a long chain of cheap steps.

        Returns the last value and all values stacked.
        """

        def advance_step(value: Array, step_inputs: Any) -> tuple[Array, Array]:
            value = advance(value, step_inputs)
            return value, value

        return lax.scan(advance_step, initial, inputs, unroll=self.unroll)

    def run_if_needed(self, is_needed: Bool[Array, ""], body: Callable[[T], T], carry: T) -> T:
        """Return `body(carry)`. `body` must be a no-op unless `is_needed`, so a schedule may skip it."""
        return branch_if(is_needed, body, carry)

    def materialize_result(self, compute: Callable[[], T]) -> T:
        """Return `compute()`, and keep XLA from recomputing it inside each kernel that reads the result."""
        # JAX 0.10 removes a bare barrier before it fuses for the CPU, but never fuses across a branch.
        zeros = jax.tree.map(lambda leaf: lax.full(leaf.shape, 0, leaf.dtype), jax.eval_shape(compute))
        return lax.cond(lax.optimization_barrier(True), compute, lambda: zeros)

    def fence_transpose(self, array: Int[Array, "*shape"]) -> Int[Array, "*shape"]:
        """Return the transposed `array` unchanged, so that XLA transposes it in one pass or not at all."""
        # Otherwise XLA can emit two transposes that cancel. The barrier keeps it from folding `| 0`.
        array, zero = lax.optimization_barrier((array, jnp.zeros((), array.dtype)))
        return array | zero

    def end_kernel(self, tree: T) -> T:
        """Return `tree` unchanged. On a GPU, its consumers are not fused with its producers."""
        return tree

    def fuse_outputs(self, tree: T) -> T:
        """Return `tree` unchanged. On a GPU, one kernel writes all leaves with the first leaf's shape."""
        return tree

    def store_carry(self, carry: T) -> T:
        """Return `carry` unchanged. Apply it to the result of a loop body that carries many small arrays."""
        return carry


@dataclass(frozen=True)
class StaticSchedule(Schedule):
    """The schedule for a GPU, where each branch synchronizes with the host: it masks work instead."""

    block_size: int = 16_384
    unroll: int = 8
    static_iterations: int = 16  # of `loop_in_order` and `update_cells`; ladder games reach 15 units
    chunk_length: int = 48  # steps of `scan_recurrence` between two checkpoints

    def loop_indices(self, count: Count, max_count: int, body: Callable[[Array, T], T], carry: T) -> T:
        """Always run `max_count` iterations."""
        return lax.fori_loop(0, max_count, body, carry)

    def loop_in_order(self, count: Count, max_count: int, body: Callable[[Array, T], T], carry: T) -> T:
        """Always run `static_iterations` iterations, then any remaining ones up to `count`."""
        carry = self.loop_indices(count, min(max_count, self.static_iterations), body, carry)
        if max_count <= self.static_iterations:
            return carry
        # One host synchronization costs less than launching the kernels of many idle iterations.
        return lax.fori_loop(self.static_iterations, count, body, carry)

    def update_cells(
        self, count: Count, update: CellUpdate, cells: Cells, indices: Rows, *inputs: Rows
    ) -> tuple[Cells, Rows]:
        """Forward values in registers for `static_iterations` rows, so `cells` is read and written once."""
        head_indices, *head_inputs = (rows[: self.static_iterations] for rows in (indices, *inputs))
        initial_values = jnp.take_along_axis(
            cells, head_indices, 0, mode="promise_in_bounds", wrap_negative_indices=False
        )
        update = jax.jit(update)  # traced once for all rows
        old_values: list[Array] = []
        new_values: list[Array] = []
        for index, value, *row_inputs in zip(head_indices, initial_values, *head_inputs, strict=True):
            for earlier_index, earlier_value in zip(head_indices, new_values, strict=False):
                value = jnp.where(earlier_index == index, earlier_value, value)
            old_values.append(value)
            new_value, _ = update(value, *row_inputs)
            new_values.append(new_value)

        # Without the barrier, the concatenation would recompute the whole chain for each row.
        stacked = jnp.stack(lax.optimization_barrier(old_values))
        values, outputs = lax.optimization_barrier(jax.vmap(update)(stacked, *head_inputs))
        cell_indices = lax.broadcasted_iota(jnp.int32, cells.shape, 0)
        for index, value in zip(head_indices, values, strict=True):
            cells = jnp.where(cell_indices == index, value, cells)
        if len(indices) <= self.static_iterations:
            return cells, outputs

        outputs = jnp.concatenate([outputs, jnp.zeros_like(indices[self.static_iterations :])])
        body = functools.partial(_update_cell, update, indices, inputs)
        return lax.fori_loop(self.static_iterations, count, body, (cells, outputs))

    def loop_marked_rows(self, count: Count, mask: RowMask, body: Callable[[Array, T], T], carry: T) -> T:
        """Advance each game to its own next row in `mask`, since in a large batch no row is all false."""
        row_indices = lax.broadcasted_iota(jnp.int32, mask.shape, 0)
        row_count = len(mask)

        def find_next_row(previous: Int[Array, "*batch"] | int) -> Int[Array, "*batch"]:
            return jnp.where(mask & (row_indices > previous), row_indices, row_count).min(axis=0)

        def has_next_row(loop_state: tuple[Array, T]) -> Bool[Array, ""]:
            index, _ = loop_state
            return (index < row_count).any()

        def visit_row(loop_state: tuple[Array, T]) -> tuple[Array, T]:
            index, carry = loop_state
            return find_next_row(index), body(index, carry)

        _, carry = lax.while_loop(has_next_row, visit_row, (find_next_row(-1), carry))
        return carry

    def map_rows(self, count: Count, update: Callable[..., Array], rows: Array, *inputs: Array) -> Array:
        """Update all rows in parallel."""
        return jax.vmap(update)(rows, *inputs)

    def loop_until_done(
        self, is_pending: Callable[[T], Array], static_iterations: int, body: Callable[[T], T], carry: T
    ) -> T:
        """Always run `static_iterations` iterations before the first test of `is_pending`."""
        # Two iterations share the kernels that update the carry. More would lengthen compilation.
        carry = lax.fori_loop(0, static_iterations, lambda _, carry: body(carry), carry, unroll=2)
        return lax.while_loop(is_pending, body, carry)

    def scan_recurrence(
        self, advance: Callable[[Array, Any], Array], initial: Array, inputs: Any
    ) -> tuple[Array, Array]:
        """Compute each chunk's first value in sequence, one kernel a chunk, then all chunks in parallel."""
        length = len(jax.tree.leaves(inputs)[0])

        def split_chunks(array: Array) -> Array:
            padding = [(0, -length % self.chunk_length)] + [(0, 0)] * (array.ndim - 1)
            return jnp.pad(array, padding).reshape(-1, self.chunk_length, *array.shape[1:])

        def advance_step(value: Array, step_inputs: Any) -> tuple[Array, None]:
            return advance(value, step_inputs), None

        def skip_chunk(first: Array, chunk: Any) -> tuple[Array, Array]:
            last, _ = lax.scan(advance_step, first, chunk, unroll=True)
            return last, first

        chunks = jax.tree.map(split_chunks, inputs)
        _, checkpoints = lax.scan(skip_chunk, initial, chunks)
        _, values = jax.vmap(functools.partial(super().scan_recurrence, advance))(checkpoints, chunks)
        values = values.reshape(-1, *initial.shape)[:length]
        return values[-1], values

    def run_if_needed(self, is_needed: Bool[Array, ""], body: Callable[[T], T], carry: T) -> T:
        """Always run `body`."""
        return body(carry)

    def materialize_result(self, compute: Callable[[], T]) -> T:
        """Put a barrier after `compute()`."""
        return lax.optimization_barrier(compute())

    def fence_transpose(self, array: Int[Array, "*shape"]) -> Int[Array, "*shape"]:
        """Return `array`, since only the CPU compiler needs the fence."""
        return array

    def end_kernel(self, tree: T) -> T:
        """Put a barrier after `tree`."""
        return lax.optimization_barrier(tree)

    def fuse_outputs(self, tree: T) -> T:
        """Select each leaf of `tree` on one condition, since XLA merges kernels that share an operand."""
        first_leaf = jax.tree.leaves(tree)[0]
        # True for every value, NaN included, but XLA's simplifier cannot prove that.
        always_true = (first_leaf > 0) | ~(first_leaf > 1)

        def select_leaf(leaf: Array) -> Array:
            if leaf.shape != first_leaf.shape:
                return leaf
            return jnp.where(always_true, leaf, jnp.zeros_like(leaf))

        return jax.tree.map(select_leaf, tree)

    def store_carry(self, carry: T) -> T:
        """Write `carry` in one kernel after all reads of the old carry, or XLA would copy each leaf."""
        return self.fuse_outputs(self.end_kernel(carry))


def get_default_schedule() -> Schedule:
    """Return the schedule for JAX's default backend."""
    return Schedule() if jax.default_backend() == "cpu" else StaticSchedule()


def _update_cell(
    update: CellUpdate,
    indices: Rows,
    inputs: tuple[Rows, ...],
    row_index: Int[Array, ""],
    carry: tuple[Cells, Rows],
) -> tuple[Cells, Rows]:
    cells, outputs = carry
    cell_index = get_row(indices, row_index)
    value, output = update(gather_rows(cells, cell_index), *(get_row(rows, row_index) for rows in inputs))
    return scatter_rows(cells, cell_index, value), set_row(outputs, row_index, output)


def get_row(array: Array, index: Int[Array, "*batch"]) -> Array:
    """Return row `index` of the batch-last `array`.

    `index` is a scalar, or has one value for each game. In that case a row past the end reads as zeros.
    """
    if jnp.ndim(index) == 0:
        return lax.dynamic_index_in_dim(array, index, keepdims=False, allow_negative_indices=False)
    expanded = jnp.expand_dims(index, range(array.ndim - index.ndim))
    return jnp.take_along_axis(array, expanded, 0, mode="fill", fill_value=0, wrap_negative_indices=False)[0]


def set_row(array: Array, index: Int[Array, "*batch"], values: Array) -> Array:
    """Return `array` with `values` in row `index`, which is a scalar or has one value for each game."""
    if jnp.ndim(index) == 0:
        return lax.dynamic_update_index_in_dim(array, values, index, 0, allow_negative_indices=False)
    return jnp.where(lax.broadcasted_iota(jnp.int32, array.shape, 0) == index, values, array)


def gather_rows(rows: Shaped[Array, "row *shape"], index: Int[Array, "*shape"]) -> Shaped[Array, "*shape"]:
    """Return `rows[index[i], i]` for each position `i`. `index` must be in bounds."""
    return rows.ravel().at[_to_flat_index(index)].get(mode="promise_in_bounds", wrap_negative_indices=False)


def scatter_rows(
    rows: Shaped[Array, "row *shape"], index: Int[Array, "*shape"], values: Shaped[Array, "*shape"]
) -> Shaped[Array, "row *shape"]:
    """Return `rows` with `values[i]` at `rows[index[i], i]` for each position `i`, as `gather_rows` reads."""
    targets = rows.ravel().at[_to_flat_index(index)]
    updated = targets.set(values, mode="promise_in_bounds", unique_indices=True, wrap_negative_indices=False)
    return updated.reshape(rows.shape)


def _to_flat_index(index: Int[Array, "*shape"]) -> Int[Array, "*shape"]:
    return index * index.size + np.arange(index.size, dtype=np.int32).reshape(index.shape)


def branch_if(condition: Bool[Array, ""], body: Callable[[T], T], carry: T) -> T:
    """Return `body(carry)` if `condition`, else `carry`, as a real branch under any schedule.

    It is a loop of at most one iteration, which updates `carry` in place where `lax.cond` would copy it.
    """

    def get_condition(loop_state: tuple[Array, T]) -> Array:
        condition, _ = loop_state
        return condition

    def run_body(loop_state: tuple[Array, T]) -> tuple[Array, T]:
        _, carry = loop_state
        return jnp.bool(False), body(carry)

    _, carry = lax.while_loop(get_condition, run_body, (condition, carry))
    return carry


@jax.custom_batching.custom_vmap
def anywhere(condition: Bool[Array, "..."]) -> Bool[Array, ""]:
    """Return `condition.any()`, also over the axes of enclosing `vmap`s, so a branch on it stays a branch."""
    return condition.any()


@anywhere.def_vmap
def _reduce_batched_condition(
    axis_size: int, in_batched: object, condition: Bool[Array, "..."]
) -> tuple[Array, bool]:
    return anywhere(condition), False
