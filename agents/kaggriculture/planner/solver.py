"""A linear program in matrix form, solved by OR-Tools' GLOP or CP-SAT."""

import importlib.util
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from verdax.envs.common.errors import VerdaxError

Variables = Int[np.ndarray, "*shape"]  # indices into a `Solution`
Solution = Float[np.ndarray, " variable"]

# One worker and no wall-clock limit make a solve reproducible. The other parameters spend the budget on
# dives that follow the linear relaxation, which is tight here.
_CP_SAT_PARAMETERS = """
num_workers:1 catch_sigint_signal:false linearization_level:2 use_sat_inprocessing:false
add_lp_constraints_lazily:false cut_level:0 root_lp_iterations:100000
cp_model_presolve:false mip_presolve_level:0 cp_model_probing_level:0 symmetry_level:0
"""


def require_solvers() -> None:
    """Raise `VerdaxError` unless OR-Tools is installed."""
    if importlib.util.find_spec("ortools") is None:
        raise VerdaxError(
            "The planner needs OR-Tools: `uv run --extra planner ...`, or `pip install ortools`"
        )


class LinearProgram:
    """A builder for a program that maximizes the sum of each variable times its objective coefficient."""

    def __init__(self) -> None:
        self._variable_bounds = np.zeros((2, 0))  # lower and upper
        self._objective = np.zeros(0)
        self._constraint_bounds = np.zeros((2, 0))  # lower and upper
        self._matrix_entries: list[tuple[np.ndarray, ...]] = []  # coefficients, rows and columns

    def add_variables(self, upper: Any, objective: Any = 0, lower: Any = 0) -> Variables:
        """Add a variable for each element of the broadcast of `lower`, `upper` and `objective`."""
        lower, upper, objective = np.broadcast_arrays(lower, upper, objective)
        first_index = len(self._objective)
        self._variable_bounds = np.hstack([self._variable_bounds, [lower.ravel(), upper.ravel()]])
        self._objective = np.concatenate([self._objective, objective.ravel()])
        return np.arange(first_index, len(self._objective)).reshape(objective.shape)

    def add_constraints(self, *terms: tuple[Any, Variables], upper: Any, lower: Any = -np.inf) -> None:
        """Add the constraint `lower <= sum(terms) <= upper` for each element of `upper`.

        A term is a pair of coefficients and variables, which broadcast together. Their leading axes are
        those of `upper`, and any further axes are summed.
        """
        bounds = np.stack(np.broadcast_arrays(lower, upper))
        first_index = self._constraint_bounds.shape[1]
        self._constraint_bounds = np.hstack([self._constraint_bounds, bounds.reshape(2, -1)])
        row_indices = np.arange(first_index, self._constraint_bounds.shape[1]).reshape(bounds.shape[1:])
        for term in terms:
            summed_axis_count = np.broadcast(*term).ndim - row_indices.ndim
            term_rows = row_indices.reshape(row_indices.shape + (1,) * summed_axis_count)
            coefficients, columns, rows = np.broadcast_arrays(*term, term_rows)
            is_nonzero = coefficients != 0
            self._matrix_entries.append((coefficients[is_nonzero], rows[is_nonzero], columns[is_nonzero]))

    def solve_relaxed(self) -> Solution | None:
        """Return the optimum with continuous variables, by the simplex method, or None if there is none."""
        return self._run_solver("glop", "use_dual_simplex:true")

    def solve_integer(self, time_limit: float, gap_limit: float) -> Solution | None:
        """Return the best integer solution that CP-SAT finds in `time_limit` deterministic seconds, or None.

        The search stops early once no solution can be better by more than `gap_limit`.
        """
        limits = f"max_deterministic_time:{time_limit} absolute_gap_limit:{gap_limit}"
        return self._run_solver("sat", f"{_CP_SAT_PARAMETERS} {limits}")

    def _run_solver(self, solver_name: str, parameters: str) -> Solution | None:
        from ortools.linear_solver.python.model_builder_helper import ModelBuilderHelper, ModelSolverHelper
        from scipy.sparse import csr_matrix

        coefficients, rows, columns = map(np.concatenate, zip(*self._matrix_entries, strict=True))
        shape = self._constraint_bounds.shape[1], len(self._objective)
        matrix = csr_matrix((coefficients, (rows, columns)), shape, float)
        # CP-SAT follows the relaxation only if that holds most variables, so those fixed at 0 are omitted.
        free = np.flatnonzero(self._variable_bounds.any(axis=0))
        model: Any = ModelBuilderHelper()  # its type stubs declare the arrays incorrectly
        model.fill_model_from_sparse_data(
            *self._variable_bounds[:, free], self._objective[free], *self._constraint_bounds, matrix[:, free]
        )
        model.set_maximize(True)
        for index in range(len(free)):
            model.set_var_integrality(index, solver_name == "sat")
        solver = ModelSolverHelper(solver_name)
        solver.set_solver_specific_parameters(parameters)
        solver.solve(model)
        if not solver.has_solution():
            return None
        solution = np.zeros(len(self._objective))
        solution[free] = solver.variable_values()
        return solution
