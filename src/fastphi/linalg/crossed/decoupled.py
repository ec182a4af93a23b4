"""An approximation of an iterative factorisation whose solves agree exactly with its dense factor.

With the notation of elimination.py, it drops the residual R, which leaves the inverse

    F·Fᵀ + [[0, 0], [0, C⁻¹]],   F = [F_A; −E·F_A].

That is a valid metric for any E. So a projected Newton method that takes both its step and its projection from it
converges to the exact optimum, whereas the error of E would remain if only the projection used F.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy import ndarray as Array

from ..factorization import ACCURATE_RTOL, Factorization
from ..pseudo_inverse import append_null_vector
from ..quadratic_penalty import BlockDiagonalTransform
from .elimination import LevelElimination
from .factorization import IterativeFactorization


@dataclass(kw_only=True)
class _DecoupledFactorization(Factorization):
    """`dense_factor` is F. `null_space` omits the vectors that are 0 at every dense feature."""

    elimination: LevelElimination
    row_map: Any  # see `Factorization.map_rows`

    def solve(self, vector: Array, rtol: float = ACCURATE_RTOL, atol: float = 0.0) -> Array:
        grouped_indices = self.elimination.structure.grouped_indices
        right_side = np.array((self.row_map.T @ vector)[grouped_indices])
        grouped_solution = np.zeros(right_side.shape)
        self.elimination.solve_levels(right_side, grouped_solution, rtol, atol)
        solution = np.zeros(vector.shape)
        solution[grouped_indices] = grouped_solution
        return np.asarray(super().solve(vector) + self.row_map @ solution)


def decouple_levels(factorization: Factorization) -> Factorization:
    """Return the approximation, which needs no samples of the levels' covariance. A direct factorisation is its own."""
    if not isinstance(factorization, IterativeFactorization):
        return factorization
    elimination, reduced = factorization.elimination, factorization.reduced
    row_map = factorization.row_map or BlockDiagonalTransform()

    def extend_to_levels(dense_rows: Array) -> Array:
        return elimination.substitute(dense_rows, np.zeros((1, dense_rows.shape[1])))

    unmapped = replace(reduced, null_space=extend_to_levels(reduced.null_space))
    unmapped = append_null_vector(unmapped, elimination.equilibration.is_empty)
    return _DecoupledFactorization(
        dense_factor=row_map @ extend_to_levels(reduced.dense_factor),
        sparse_factor=np.zeros((elimination.structure.size, 0)),
        null_space=row_map @ unmapped.null_space,
        scales=factorization.scales,
        estimable_fraction=elimination.equilibration.is_active.astype(float),
        condition=factorization.condition,
        elimination=elimination,
        row_map=row_map,
    )
