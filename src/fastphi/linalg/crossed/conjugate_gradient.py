"""Preconditioned conjugate gradients for the Schur complement K of a `LevelSystem`, on several lanes at once.

With the residual r, the direction p and any μ below the smallest eigenvalue of M⁻¹·K, the squared error in the energy
norm is at most (rᵀ·M⁻¹·r)² / (μ·pᵀ·M·p) (Meurant and Tichý, 2019, "Approximating the extreme Ritz values and upper
bounds for the A-norm of the error in CG"). For 1/μ this takes a multiple of the trace of the inverse of the Lanczos
matrix, Σ pᵀ·M·p / pᵀ·K·p over the iterations, which exceeds the reciprocal of every eigenvalue that they have found.

If K is singular, rounding leaves a part of the right side outside its range. The residual falls to the size of that
part, and then grows while p turns into a null vector. The iterate with the smallest residual is then the result.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy import ndarray as Array

from ...kernels.crossed.row_products import SCHUR
from ...kernels.crossed.vectors import combine_vectors
from ...kernels.runtime.launch import allocate_aligned
from .inverse_blocks import MIN_SCHUR_PIVOT, MIN_SEMIDEFINITE_CURVATURE
from .preconditioner import Preconditioner
from .row_products import RowProduct

MAX_ITERATION_COUNT = 10_000
_ERROR_MARGIN = 10  # for eigenvalues that the iterations have not found yet
_INITIAL_INVERSE_TRACE = 1e3  # assumed before the first iteration, for an eigenvalue as small as its reciprocal
_MIN_CURVATURE = MIN_SCHUR_PIVOT / 10  # of a direction, relative to the diagonal; below any that M⁻¹ inverts
# These two bound rᵀ·M⁻¹·r, relative to its first value plus the energy of the solution.
_ROUNDING_RESIDUAL = 1e-30
_MAX_INCONSISTENT_RESIDUAL = 1e-6  # more than this outside the range of K is not rounding error


class ColumnState:
    """The scalars of the iteration for one right side, and its stopping rule.

    `energy` is 2·xᵀ·b − xᵀ·(C + S)·x for the whole system. It increases to that of the solution, xᵀ·(C + S)·x.
    """

    def __init__(self, residual_norm: float, energy: float, rtol: float, atol: float) -> None:
        self._rtol, self._atol = rtol, atol
        self._energy = energy
        self._initial_norm = self._residual_norm = self._direction_norm = residual_norm  # rᵀ·M⁻¹·r and pᵀ·M·p
        self._inverse_trace = 0.0
        self.rayleigh_quotient = 1.0  # pᵀ·K·p / pᵀ·M·p
        self.squared_error = _ERROR_MARGIN * _INITIAL_INVERSE_TRACE * abs(residual_norm)
        self._record_best_iterate()
        self.is_running = True
        self.is_converged = False
        self.needs_best_iterate = False
        self._check_convergence()

    def _record_best_iterate(self) -> None:
        self._best_norm = self._residual_norm
        self._best_squared_error = self.squared_error
        self._best_energy = self._energy

    def _check_convergence(self) -> None:
        if not math.isfinite(self._residual_norm + self._energy):
            self.is_running = False
        elif self._is_within_tolerance(self._residual_norm, _ROUNDING_RESIDUAL):
            self.is_running = False
            self.is_converged = True

    def _is_within_tolerance(self, residual_norm: float, max_relative_norm: float) -> bool:
        energy = max(self._energy, 0.0)
        is_negligible = residual_norm <= max_relative_norm * (self._initial_norm + energy)
        return is_negligible or self.squared_error <= self._atol + self._rtol**2 * energy

    def compute_step(self, curvature: float, diagonal_norm: float) -> float:
        """Return the step length, given pᵀ·K·p and pᵀ·diag(C + S)·p. It is 0 once the column has stopped."""
        if not self.is_running:
            return 0.0
        if curvature > _MIN_CURVATURE * diagonal_norm:
            step = self._residual_norm / curvature
            self.rayleigh_quotient = curvature / self._direction_norm
            self._inverse_trace += self._direction_norm / curvature
            self._energy += step * self._residual_norm
            return step
        self.is_running = False
        self.needs_best_iterate = self._best_norm < self._residual_norm
        self.squared_error, self._energy = self._best_squared_error, self._best_energy
        is_semidefinite = curvature >= MIN_SEMIDEFINITE_CURVATURE * diagonal_norm
        self.is_converged = is_semidefinite and self._is_within_tolerance(self._best_norm, _MAX_INCONSISTENT_RESIDUAL)
        return 0.0

    def is_leaving_best_iterate(self, next_residual_norm: float) -> bool:
        """Return whether the current iterate has the smallest residual so far, and the next has a larger one."""
        return self.is_running and self._residual_norm == self._best_norm < next_residual_norm

    def accept_residual(self, residual_norm: float) -> float:
        """Take rᵀ·M⁻¹·r after a step, and return the multiple of the direction that the next direction keeps."""
        if not self.is_running:
            return 0.0
        residual_norm = abs(residual_norm)
        ratio = residual_norm / self._residual_norm
        self._residual_norm = residual_norm
        self._direction_norm = residual_norm + ratio * ratio * self._direction_norm
        norm_ratio = residual_norm / self._direction_norm if residual_norm else 0.0
        self.squared_error = _ERROR_MARGIN * self._inverse_trace * (residual_norm * norm_ratio)  # the module's bound
        if residual_norm <= self._best_norm:
            self._record_best_iterate()
        self._check_convergence()
        return ratio


class ConjugateGradient:
    """One run from the start `solution`, with its `residual`. Both are (crossed features, lanes), and updated in place.

    `energies` and `atols` have a value for each lane that is in use. See `ColumnState`.
    """

    def __init__(
        self,
        product: RowProduct,
        preconditioner: Preconditioner,
        solution: Array,
        residual: Array,
        energies: Sequence[float],
        rtol: float,
        atols: Sequence[float],
    ) -> None:
        self._product, self._preconditioner = product, preconditioner
        self._solution, self._residual = solution, residual
        self._direction = allocate_aligned(solution.shape)
        norms = preconditioner.apply(residual, self._direction).tolist()
        self.columns = [
            ColumnState(norm, energy, rtol, atol) for norm, energy, atol in zip(norms, energies, atols, strict=False)
        ]
        self.iteration_count = 0
        self._best_iterates: dict[int, Array] = {}

    def run(self, outputs: Array) -> bool:
        """Iterate, with `outputs` as scratch. Return False if the preconditioner changed, which needs a new run."""
        while self.iteration_count < MAX_ITERATION_COUNT:
            quotients = [column.rayleigh_quotient for column in self.columns if column.is_running]
            if not quotients:
                break
            if self._preconditioner.adapt_to_iteration(min(quotients), self._solution.shape[1]):
                return False
            self._run_iteration(outputs)
            self.iteration_count += 1
        for lane, column in enumerate(self.columns):
            if column.needs_best_iterate:
                self._solution[:, lane] = self._best_iterates[lane]
        return True

    def _run_iteration(self, outputs: Array) -> None:
        lane_count = self._solution.shape[1]
        combine = combine_vectors[lane_count]
        steps, ratios, ones = np.zeros(lane_count), np.zeros(lane_count), np.ones(lane_count)
        curvatures, diagonal_norms = self._product.run_pass(SCHUR, self._direction, outputs).tolist()
        for lane, column in enumerate(self.columns):
            steps[lane] = column.compute_step(curvatures[lane], diagonal_norms[lane])
        combine(-steps, outputs[0], ones, self._residual)
        preconditioned = outputs[0]
        norms = self._preconditioner.apply(self._residual, preconditioned).tolist()
        for lane, column in enumerate(self.columns):
            if column.is_leaving_best_iterate(abs(norms[lane])):
                self._best_iterates[lane] = self._solution[:, lane].copy()
            ratios[lane] = column.accept_residual(norms[lane])
        combine(steps, self._direction, ones, self._solution)
        combine(ones, preconditioned, ratios, self._direction)
