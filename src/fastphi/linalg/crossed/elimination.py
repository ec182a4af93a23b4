"""Eliminate the levels of several large categories from a penalised Hessian, by conjugate gradients.

Let the penalised Hessian be [[A, Bᵀ], [B, C]]. Take any approximation E of the multipliers C⁻¹·B, with the residual
R = B − C·E. In the variables x_d and y = x_g + E·x_d, for the dense and the grouped coefficients, the matrix is exactly

    [[A − Bᵀ·E − Eᵀ·R, Rᵀ], [R, C]].

Its first block exceeds the Schur complement by Rᵀ·C⁻¹·R, which is of second order in the error of E. So a few
iterations for E give accurate standard errors, and block Gauss–Seidel on this matrix converges in a sweep or two.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy import ndarray as Array

from ..block_diagonal import sum_row_squares
from ..factorization import Factorization
from ..hessian import HessianStructure
from ..pseudo_inverse import Equilibration, factorize_matrix
from ..quadratic_penalty import QuadraticPenalty
from .matrix import CrossedMatrix
from .sampler import BATCH_SIZE
from .system import LevelSystem

# The squared error of a column of E in the energy norm, relative to the precision of its dense coefficient. It is
# about the relative error of that coefficient's variance.
_MULTIPLIER_TOLERANCE = 1e-5
_TOLERANCE_MARGIN = 10  # the precisions are known only after a solve, so this multiple of the tolerance is accepted
# These two are relative to the diagonal of A.
_INITIAL_TOLERANCE = 1e-5
_MIN_TOLERANCE = 1e-21  # for a dense feature that the levels can represent, whose null vector needs 10 digits
_MAX_ROUND_COUNT = 8  # each round tightens a tolerance by up to `_MULTIPLIER_TOLERANCE`
_MAX_ESTIMABLE_ROUNDOFF = 1e-9  # a feature whose estimable fraction is further from 1 is part of a null vector
_BATCH_VALUE_COUNT = 1 << 22  # in a temporary array of several columns: 32 MB
SLICE_ROW_COUNT = 1 << 14  # of B or E in one product, so that the result stays in the cache


class CouplingBlock(NamedTuple):
    """B = values·dense_transform. The product is deferred, since `values` can take hundreds of megabytes."""

    values: Array  # (grouped features, dense features)
    dense_transform: Array | None = None  # None for the identity

    def multiply(self, operand: Array) -> Array:
        return self.values @ (operand if self.dense_transform is None else self.dense_transform @ operand)

    def multiply_transposed(self, operand: Array) -> Array:
        product = self.values.T @ operand
        return product if self.dense_transform is None else self.dense_transform.T @ product

    def get_columns(self, positions: Array) -> Array:
        if self.dense_transform is None:
            return self.values.take(positions, 1)
        return self.values @ self.dense_transform[:, positions]

    def multiply_columns_transposed(self, positions: Array, operand: Array) -> Array:
        """Return B[:, positions]ᵀ·operand, without a copy of those columns."""
        product = np.zeros((len(positions), *operand.shape[1:]))
        for start in range(0, len(operand), SLICE_ROW_COUNT):
            rows = slice(start, start + SLICE_ROW_COUNT)
            product += self._replace(values=self.values[rows]).get_columns(positions).T @ operand[rows]
        return product

    def to_array(self) -> Array:
        return self.values if self.dense_transform is None else self.values @ self.dense_transform

    def transform(self, matrix: Array) -> CouplingBlock:
        return self._replace(dense_transform=matrix if self.dense_transform is None else self.dense_transform @ matrix)


class EliminationStart(NamedTuple):
    """What a similar elimination passes on. A solve reads only the crossed rows of its start."""

    active_positions: Array
    crossed_multipliers: Array
    tolerances: Array


class LevelElimination:
    """The notation is that of the module's docstring. Only the penalty on the grouped features is part of it.

    Attributes
    ----------
    system
        C, with its penalty.
    active_positions : (a,)
        The dense features that are free and not empty.
    multipliers : (grouped features, a)
        E.
    residuals : (crossed features, a)
        R, which is 0 for the eliminated category.
    squared_errors : (a,)
        Estimates of the diagonal of Rᵀ·C⁻¹·R.
    schur_complement : (dense features, dense features)
        A − Bᵀ·E − Eᵀ·R, without a penalty. Only its entries among the active features are meaningful.
    has_converged
        False once a solve has reached its iteration limit.
    """

    multipliers: Array
    residuals: Array
    squared_errors: Array
    schur_complement: Array
    _tolerances: Array

    def __init__(
        self,
        structure: HessianStructure,
        matrix: CrossedMatrix,
        penalty: QuadraticPenalty,
        diagonal: Array,
        is_free: Array | None,
    ) -> None:
        self.structure = structure
        self.equilibration = Equilibration.from_diagonal(diagonal, penalty, is_free)
        self._dense_penalty = penalty.restrict(structure.dense_indices)
        self._dense_diagonal = diagonal[structure.dense_indices]
        self._is_dense_free = None if is_free is None else is_free[structure.dense_indices]
        self.active_positions = np.flatnonzero(self.equilibration.is_active[structure.dense_indices])
        penalty_blocks = _extract_penalty_blocks(penalty.restrict(structure.grouped_indices), matrix)
        self.system = LevelSystem(matrix, penalty_blocks, self.equilibration.is_active[structure.grouped_indices])
        self.has_converged = True

    def compute_schur_complement(
        self, dense_block: Array, coupling: CouplingBlock, start: EliminationStart | None
    ) -> None:
        """Solve for E, as accurately as the Schur complement that results from it requires."""
        active = self.active_positions
        matrix = self.system.matrix
        self.squared_errors = np.full(len(active), np.inf)
        self.residuals = np.zeros((matrix.size - matrix.category_indices[0].size, len(active)))
        self.multipliers = np.zeros((matrix.size, len(active)))
        if start is not None and np.array_equal(start.active_positions, active):
            _, self.multipliers[matrix.crossed_features], self._tolerances = start
            self.multipliers[~self.system.is_active] = 0
        else:
            self._tolerances = _INITIAL_TOLERANCE * dense_block.diagonal()[active]

        for _ in range(_MAX_ROUND_COUNT):
            self._improve_multipliers(coupling)
            absorbed = coupling.multiply_transposed(self.multipliers)[active]
            absorbed += self.multipliers[matrix.crossed_features].T @ self.residuals
            self.schur_complement = dense_block.copy()
            self.schur_complement[np.ix_(active, active)] -= (absorbed + absorbed.T) / 2
            self._tolerances = self._select_tolerances(dense_block)
            if not (self.squared_errors > _TOLERANCE_MARGIN * self._tolerances).any():
                return

    def build_start(self) -> EliminationStart:
        """Return a start for a similar elimination, which keeps none of this one's large arrays allocated."""
        crossed_multipliers = self.multipliers[self.system.matrix.crossed_features].copy()
        return EliminationStart(self.active_positions, crossed_multipliers, self._tolerances)

    def _improve_multipliers(self, coupling: CouplingBlock) -> None:
        for batch in self._iter_batches():
            if not (self.squared_errors[batch] > self._tolerances[batch]).any():
                continue
            right_sides = coupling.get_columns(self.active_positions[batch])
            report = self.system.solve(right_sides, self.multipliers[:, batch], atol=self._tolerances[batch])
            self.residuals[:, batch] = report.residuals
            self.squared_errors[batch] = report.squared_errors
            self.has_converged &= report.is_converged

    def _iter_batches(self) -> Iterator[slice]:
        group_count = _BATCH_VALUE_COUNT // (BATCH_SIZE * len(self.multipliers))
        batch_size = BATCH_SIZE * max(group_count, 1)
        for start in range(0, len(self.active_positions), batch_size):
            yield slice(start, start + batch_size)

    def _select_tolerances(self, dense_block: Array) -> Array:
        """A penalty may later be relaxed, so it cannot raise a precision above the Schur complement's diagonal."""
        active = self.active_positions
        reduced = self.factorize_dense(self._dense_penalty)
        is_estimable = reduced.estimable_fraction[active] > 1 - _MAX_ESTIMABLE_ROUNDOFF
        variances = np.where(is_estimable, sum_row_squares(reduced.dense_factor)[active], np.inf)
        precisions = np.minimum(1 / variances, self.schur_complement.diagonal()[active])
        return np.maximum(_MULTIPLIER_TOLERANCE * precisions, _MIN_TOLERANCE * dense_block.diagonal()[active])

    def factorize_dense(self, dense_penalty: QuadraticPenalty) -> Factorization:
        """Factorise the Schur complement plus a penalty on the dense features."""
        equilibration = Equilibration.from_diagonal(self._dense_diagonal, dense_penalty, self._is_dense_free)
        return factorize_matrix(self.schur_complement, dense_penalty, equilibration)

    def solve_levels(self, right_side: Array, out: Array, rtol: float, atol: Array | float = 0.0) -> None:
        """Solve C·out = right_side for a vector or a matrix, starting from `out`. See `LevelSystem.solve`."""
        shape = (len(out), -1)
        report = self.system.solve(right_side.reshape(shape), out.reshape(shape), rtol=rtol, atol=atol)
        self.has_converged &= report.is_converged

    def reduce_right_side(self, right_side: Array) -> Array:
        """Return g_d − Eᵀ·g_g, the right side for x_d. It is a vector or a matrix, as g is."""
        reduced = np.array(right_side[self.structure.dense_indices], float)
        reduced[self.active_positions] -= self.multipliers.T @ right_side[self.structure.grouped_indices]
        return reduced

    def multiply_residuals_transposed(self, y: Array) -> Array:
        """Return Rᵀ·y, with a row for each dense feature."""
        product = np.zeros((self.structure.dense_size, *y.shape[1:]))
        product[self.active_positions] = self.residuals.T @ y[self.system.matrix.crossed_features]
        return product

    def substitute(self, dense_solution: Array, y: Array) -> Array:
        """Return the solution in the original variables: x_d, and x_g = y − E·x_d."""
        return self.structure.merge_rows(dense_solution, y - self.multipliers @ dense_solution[self.active_positions])


def _extract_penalty_blocks(penalty: QuadraticPenalty, matrix: CrossedMatrix) -> list[Array] | None:
    """Return each category's blocks of the penalty, (width, width, level_count). See `BlockDiagonal.from_products`."""
    if penalty.strengths is None:
        return None
    probes = np.zeros((matrix.size, max(map(len, matrix.category_indices))))
    for indices in matrix.category_indices:
        probes[indices, np.arange(len(indices))[:, None]] = 1
    products = penalty.compute_gradient(probes)
    return [
        np.ascontiguousarray(products[:, : len(indices)][indices].swapaxes(1, 2)) for indices in matrix.category_indices
    ]
