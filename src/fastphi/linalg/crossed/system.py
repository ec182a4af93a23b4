"""Solve for the levels of several large categories.

Number the eliminated features 1 and the crossed ones 2, and let A = C + S. A₁₁ is block-diagonal, so conjugate
gradients need only solve K·x₂ = b₂ − A₂₁·A₁₁⁻¹·b₁ with the Schur complement K = A₂₂ − A₂₁·A₁₁⁻¹·A₁₂. Then
x₁ = A₁₁⁻¹·(b₁ − A₁₂·x₂). Each of these products is one pass over the rows.
"""

import threading
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray as Array

from ...kernels.crossed.row_products import SUBSTITUTE
from ...kernels.crossed.vectors import add_dot_products, scatter_features
from ...kernels.runtime.launch import allocate_aligned
from ..block_diagonal import MIN_RELATIVE_PIVOT
from .conjugate_gradient import ConjugateGradient
from .inverse_blocks import MIN_SCHUR_PIVOT, InverseFactor, compute_inverse_factor, compute_schur_blocks
from .matrix import CrossedMatrix, add_blocks
from .preconditioner import Preconditioner
from .row_products import RowProduct, gather_lanes, iter_batches


class SolveReport(NamedTuple):
    residuals: Array  # (t2, r): b − (C + S)·x on `crossed_features`, or 0 if inactive; on the other features it is 0
    squared_errors: Array  # (r,): upper estimates, in the energy norm
    is_converged: bool  # False at the iteration limit, or if the system is indefinite, inconsistent or not finite
    iteration_count: int  # the most for one batch of columns


class LevelSystem:
    """C + S on the active features; the others are held at 0. It may be singular, if the right sides are in its range.

    Parameters
    ----------
    matrix
        C.
    penalty_blocks
        S, as an array (width, width, level_count) for each category, or None.
    is_active : (t,)
    """

    def __init__(self, matrix: CrossedMatrix, penalty_blocks: Sequence[Array] | None, is_active: Array) -> None:
        self.matrix = matrix
        self.penalty_blocks = penalty_blocks
        self.is_active = np.require(is_active, bool, ["C", "W"])
        self._lock = threading.Lock()  # a solve can change the preconditioner, which another must not see mid-run

    def __reduce__(self) -> tuple[Any, ...]:
        return LevelSystem, (self.matrix, self.penalty_blocks, self.is_active)  # the caches hold addresses

    # Entries and products

    @cached_property
    def extra_blocks(self) -> list[Array] | None:
        """The part of C + S that does not come from the rows."""
        return add_blocks(self.matrix.extra_blocks, self.penalty_blocks)

    @cached_property
    def _diagonal(self) -> Array:
        diagonal = self.matrix.get_diagonal()
        if self.penalty_blocks is not None:
            diagonal += self.matrix.level_layout.get_diagonal(self.penalty_blocks)
        return diagonal

    def compute_blocks(self, category: int) -> Array:
        """Return a category's diagonal blocks of C + S."""
        blocks = self.matrix.blocks[category]
        return blocks if self.penalty_blocks is None else blocks + self.penalty_blocks[category]

    def matvec(self, operand: Array) -> Array:
        """Return (C + S)·operand on the active features. `operand`, (t, r), must be 0 on the others."""
        layout = self.matrix.level_layout
        product = self.matrix.matvec(operand)
        for category, blocks in enumerate(self.penalty_blocks or ()):
            product[layout.features[category]] += layout.multiply_blocks(blocks, operand, category)
        product[np.flatnonzero(~self.is_active)] = 0
        return product

    # Factorisation

    def _factorize_blocks(self, category: int, blocks: Array, min_pivot: float) -> InverseFactor:
        indices = self.matrix.category_indices[category]
        return compute_inverse_factor(blocks, self._diagonal[indices], self.is_active[indices], min_pivot)

    @cached_property
    def _eliminated_factor(self) -> InverseFactor:
        return self._factorize_blocks(0, self.compute_blocks(0), MIN_RELATIVE_PIVOT)

    @cached_property
    def _product(self) -> RowProduct:
        rows, weights = self.matrix.weighted_rows
        return RowProduct(rows, weights, self._eliminated_factor.values, self.extra_blocks, self._diagonal)

    @cached_property
    def _crossed_factors(self) -> list[InverseFactor]:
        factors = []
        for category in range(1, len(self.matrix.category_indices)):
            blocks = compute_schur_blocks(self._product, category)
            if self.extra_blocks is not None:
                blocks = blocks + self.extra_blocks[category]
            factors.append(self._factorize_blocks(category, blocks, MIN_SCHUR_PIVOT))
        return factors

    @cached_property
    def inverse_blocks(self) -> list[Array]:
        """Generalised inverses of the blocks of A₁₁, and then of each crossed category's blocks of K."""
        return [factor.compute_inverse() for factor in (self._eliminated_factor, *self._crossed_factors)]

    @cached_property
    def preconditioner(self) -> Preconditioner:
        extra_diagonal = np.zeros(self.matrix.size)
        if self.extra_blocks is not None:
            extra_diagonal = self.matrix.level_layout.get_diagonal(self.extra_blocks)
        inverse_blocks = [factor.compute_inverse() for factor in self._crossed_factors]
        return Preconditioner(self._product, inverse_blocks, self._diagonal, extra_diagonal, self.is_active)

    # Solves

    def reduce(self, right_sides: Array) -> Array:
        """Return b (t, r) with b₂ replaced by the right side of the Schur complement, and 0 where it is inactive."""
        reduced = np.array(right_sides, float)
        crossed_features = self._product.rows.crossed_features
        for columns, lane_count in iter_batches(reduced.shape[1]):
            batch = _Batch(self._product, reduced[:, columns], self.is_active, lane_count)
            residual = batch.substitute(allocate_aligned(batch.crossed_right_side.shape, np.zeros))
            scatter_features(residual, crossed_features, reduced[:, columns])
        reduced[~self.is_active] = 0
        return reduced

    def substitute(self, right_sides: Array, out: Array) -> None:
        """Set x₁ = A₁₁⁻¹·(b₁ − A₁₂·x₂) in `out` (t, r), which holds x₂, for b = `right_sides`."""
        rows = self._product.rows
        for columns, lane_count in iter_batches(out.shape[1]):
            batch = _Batch(self._product, right_sides[:, columns], self.is_active, lane_count, out[:, columns])
            batch.substitute(gather_lanes(out[:, columns], rows.crossed_features, self.is_active, lane_count))
            batch.write_eliminated_solution(out[:, columns])

    def solve(self, right_sides: Array, out: Array, *, rtol: float = 0.0, atol: Array | float = 0.0) -> SolveReport:
        """Solve for `right_sides` (t, r). `out` (t, r) holds the start, and receives x. Both may be strided.

        Column j stops once its estimated squared error in the energy norm is at most atol[j] + rtol²·xᵀ·(C + S)·x, or
        at rounding error.
        """
        right_sides = np.asarray(right_sides, float)
        if self.matrix.is_block_diagonal:
            return self._solve_blocks(right_sides, out)
        rows = self._product.rows
        column_count = right_sides.shape[1]
        atols = np.broadcast_to(atol, column_count).tolist()
        residuals = np.empty((len(rows.crossed_features), column_count))
        squared_errors = np.empty(column_count)
        is_converged = all(factor.is_semidefinite for factor in (self._eliminated_factor, *self._crossed_factors))
        iteration_count = 0
        for columns, lane_count in iter_batches(column_count):
            batch = _Batch(self._product, right_sides[:, columns], self.is_active, lane_count, out[:, columns])
            with self._lock:
                iteration, residual = self._solve_batch(batch, out[:, columns], rtol, atols[columns])
            scatter_features(residual, rows.crossed_ranks, residuals[:, columns])
            squared_errors[columns] = [column.squared_error for column in iteration.columns]
            is_converged &= all(column.is_converged for column in iteration.columns)
            iteration_count = max(iteration_count, iteration.iteration_count)
        residuals[~self.is_active[self.matrix.crossed_features]] = 0
        return SolveReport(residuals, squared_errors, is_converged, iteration_count)

    def _solve_blocks(self, right_sides: Array, out: Array) -> SolveReport:
        """Set out = W·Wᵀ·right_sides, where W·Wᵀ = A₁₁⁻¹. That is exact if there is no crossed category."""
        layout = self.matrix.level_layout
        factor = self._eliminated_factor
        out[...] = right_sides
        out[~self.is_active] = 0
        for blocks in (factor.values.swapaxes(0, 1), factor.values):
            out[layout.features[0]] = layout.multiply_blocks(blocks, out, 0)
        is_converged = factor.is_semidefinite and bool(np.isfinite(out).all())
        return SolveReport(np.zeros((0, out.shape[1])), np.zeros(out.shape[1]), is_converged, 0)

    def _solve_batch(
        self, batch: _Batch, out: Array, rtol: float, atols: Sequence[float]
    ) -> tuple[ConjugateGradient, Array]:
        """Return the finished iteration, and the residual in the kernels' order."""
        rows = self._product.rows
        while True:
            solution = gather_lanes(out, rows.crossed_features, self.is_active, batch.lane_count)
            residual = batch.substitute(solution)
            energies = batch.compute_energies(solution, residual)
            iteration = ConjugateGradient(self._product, self.preconditioner, solution, residual, energies, rtol, atols)
            if iteration.run(batch.outputs):
                break
        if iteration.iteration_count:
            residual = batch.substitute(solution)
        batch.write_eliminated_solution(out)
        scatter_features(solution, rows.crossed_features, out)
        return iteration, residual


class _Batch:
    """Up to `lane_count` right sides in the kernels' order, and the memory for the passes with them.

    The eliminated rows of `right_sides` and of `out` are used in place if the kernels can read them as they are.
    """

    def __init__(
        self, product: RowProduct, right_sides: Array, is_active: Array, lane_count: int, out: Array | None = None
    ) -> None:
        self._product = product
        self.lane_count = lane_count
        features = product.rows.eliminated_features
        if self._is_in_kernel_order(right_sides) and not right_sides[: len(features)][~is_active[features]].any():
            self.eliminated_right_side = right_sides[: len(features)]
        else:
            self.eliminated_right_side = gather_lanes(right_sides, features, is_active, lane_count)
        self.crossed_right_side = gather_lanes(right_sides, product.rows.crossed_features, is_active, lane_count)
        if out is not None and self._is_in_kernel_order(out) and not np.may_share_memory(out, right_sides):
            self.eliminated_solution = out[: len(features)]
        else:
            self.eliminated_solution = allocate_aligned(self.eliminated_right_side.shape)
        self.outputs = product.allocate_outputs(lane_count)

    def _is_in_kernel_order(self, array: Array) -> bool:
        has_lanes = array.shape[1] == self.lane_count and array.dtype == float and array.flags.carray
        return has_lanes and self._product.rows.are_eliminated_features_first

    def write_eliminated_solution(self, out: Array) -> None:
        if not np.may_share_memory(self.eliminated_solution, out):
            scatter_features(self.eliminated_solution, self._product.rows.eliminated_features, out)

    def substitute(self, crossed_solution: Array) -> Array:
        """Set `eliminated_solution` to x₁ for this x₂, and return b₂ − A₂₁·x₁ − A₂₂·x₂."""
        eliminated_vectors = (self.eliminated_right_side, self.eliminated_solution)
        self._product.run_pass(SUBSTITUTE, crossed_solution, self.outputs, *eliminated_vectors)
        return np.subtract(self.crossed_right_side, self.outputs[0], out=allocate_aligned(crossed_solution.shape))

    def compute_energies(self, crossed_solution: Array, residual: Array) -> list[float]:
        """Return 2·xᵀ·b − xᵀ·A·x = xᵀ·(b + residual) for each lane, after `substitute`."""
        energies = np.zeros(self.lane_count)
        add_products = add_dot_products[self.lane_count]
        add_products(self.eliminated_solution, self.eliminated_right_side, energies)
        add_products(crossed_solution, self.crossed_right_side, energies)
        add_products(crossed_solution, residual, energies)
        return energies.tolist()
