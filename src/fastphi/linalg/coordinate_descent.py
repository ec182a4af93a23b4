"""The exact minimum of a quadratic plus a group-lasso penalty (docs/method.md).

Block coordinate descent finds the non-zero groups: Friedman, Hastie and Tibshirani (2010), Regularization paths for
generalized linear models via coordinate descent. Where nearly collinear features make it slow, Newton's method on those
groups finishes.
"""

import itertools

import numpy as np
from numpy import ndarray as Array
from scipy.linalg import lapack

from ..kernels.coordinate_descent import run_coordinate_descent
from .group_lasso import compute_group_norms

_STRENGTH_RTOL = 1e-8  # the tolerance of a group's optimality condition, relative to its strength
_GRADIENT_ROUNDOFF = 2e-15  # relative to the sum of the absolute values of the gradient's terms
_MAX_ROUND_COUNT = 500  # each is some sweeps of coordinate descent, and then Newton steps
_MIN_SWEEP_COUNT = 20  # in each round
_RANK_TOLERANCE = 1e-13  # smaller eigenvalues of a matrix with a unit diagonal are rounding error
_MIN_RELATIVE_DIAGONAL = 1e-15  # of an entry after elimination to the entry before; less is rounding error
_ZERO_CROSSING_RTOL = 1e-12  # a step that comes this close to 0 sets its group to 0
_JITTERS = 10.0 ** np.arange(-15, 1)  # relative increases of the diagonal, in the order of trial
_TINY = 1e-300  # keeps a diagonal entry positive


def solve_with_jitter(matrix: Array, right_hand_side: Array) -> Array:
    """Solve by Cholesky, after the smallest relative increase of the diagonal that succeeds. It modifies `matrix`."""
    diagonal = matrix.diagonal() + _TINY
    for jitter in _JITTERS:
        matrix.flat[:: len(matrix) + 1] = diagonal * (1 + jitter)
        _, solution, error_code = lapack.dposv(matrix.T, right_hand_side, lower=True)
        if not error_code:
            break
    return solution


def _compute_pseudoinverse(matrix: Array) -> Array:
    """Return the pseudo-inverse of a positive semidefinite (p, p) matrix.

    The rank is that of D⁻¹·matrix·D⁻¹ with D² = diag(matrix), so it does not depend on the units of the features.
    """
    scales = np.sqrt(np.where(matrix.diagonal() > 0, matrix.diagonal(), 1))
    eigenvalues, eigenvectors = np.linalg.eigh(matrix / np.outer(scales, scales))
    directions = eigenvectors / scales[:, None]
    is_null = eigenvalues < _RANK_TOLERANCE
    if is_null.any():  # minimum-norm steps keep the sum of a multinomial's intercepts at 0
        null_space = np.linalg.qr(directions[:, is_null]).Q
        directions -= null_space @ (null_space.T @ directions)
    return np.asarray(directions[:, ~is_null] / eigenvalues[~is_null] @ directions[:, ~is_null].T)


class GroupLassoSubproblem:
    """A Hessian H, prepared for minimising gᵀ·d + ½·dᵀ·H·d + penalty(point + d) with any g, point and strength.

    The unpenalised coefficients are eliminated, which leaves the Schur complement `matrix` on the others. Each group is
    rotated so that its diagonal block is diagonal, which does not change its norm.

    Parameters
    ----------
    hessian : ndarray of shape (features, features)
    group_sizes : ndarray of shape (groups,)
    group_weights : ndarray of shape (groups,)
        The multiplier of each group's L1 strength; 0 for a group with no penalty at all.
    """

    def __init__(self, hessian: Array, group_sizes: Array, group_weights: Array) -> None:
        if not np.isfinite(hessian.diagonal()).all():
            raise ValueError(
                f"the Hessian overflows (largest diagonal entry: {hessian.diagonal().max():g}); "
                "rescale X, y or sample_weight"
            )
        self.is_unpenalized = (group_weights == 0).repeat(group_sizes)
        self.group_sizes = group_sizes[group_weights > 0]
        self.group_weights = group_weights[group_weights > 0]
        self.group_bounds = np.append(0, self.group_sizes.cumsum())
        self._eliminate_unpenalized(hessian)
        original_diagonal = hessian.diagonal()[~self.is_unpenalized]
        self.rotations = self._diagonalize_groups(original_diagonal)
        self.feature_norms = np.sqrt(original_diagonal)
        self.diagonal = np.maximum(self.matrix.diagonal(), _MIN_RELATIVE_DIAGONAL * original_diagonal + _TINY)

    def _eliminate_unpenalized(self, hessian: Array) -> None:
        penalized = np.flatnonzero(~self.is_unpenalized)
        unpenalized_rows = hessian[self.is_unpenalized]
        coupling_block = unpenalized_rows[:, penalized]
        self.unpenalized_inverse = _compute_pseudoinverse(unpenalized_rows[:, self.is_unpenalized])
        self.elimination = self.unpenalized_inverse @ coupling_block  # (unpenalised, penalised)
        unpenalized_count = len(unpenalized_rows)
        if self.is_unpenalized[:unpenalized_count].all():  # a slice is several times faster to copy
            self.matrix = hessian[unpenalized_count:, unpenalized_count:].copy()
        else:
            self.matrix = hessian[np.ix_(penalized, penalized)]
        self.matrix -= coupling_block.T @ self.elimination

    def _diagonalize_groups(self, original_diagonal: Array) -> list[tuple[slice, Array]]:
        """Rotate `matrix` and `original_diagonal` in place. Return each group of several features with its rotation."""
        rotations: list[tuple[slice, Array]] = []
        if len(self.group_sizes) == len(self.matrix):
            return rotations
        for start, stop in itertools.pairwise(self.group_bounds.tolist()):
            if stop > start + 1:
                group = slice(start, stop)
                rotation = np.linalg.eigh(self.matrix[group, group]).eigenvectors
                self.matrix[group] = rotation.T @ self.matrix[group]
                self.matrix[:, group] = self.matrix[:, group] @ rotation
                original_diagonal[group] = original_diagonal[group] @ rotation**2
                rotations.append((group, rotation))
        return rotations

    def minimize(self, point: Array, gradient: Array, l1_strength: float, l2_strength: float) -> Array:
        """Return the minimum under the penalty l1_strength·Σ group_weight·‖w_group‖ + ½·l2_strength·‖w‖²."""
        is_unpenalized = self.is_unpenalized
        coef = point[~is_unpenalized]
        reduced_gradient = gradient[~is_unpenalized] - gradient[is_unpenalized] @ self.elimination
        for group, rotation in self.rotations:
            coef[group] = coef[group] @ rotation
            reduced_gradient[group] = reduced_gradient[group] @ rotation
        reduced_gradient += l2_strength * coef
        self.matrix.flat[:: len(self.matrix) + 1] = self.diagonal + l2_strength

        if l1_strength:
            self._run_rounds(coef, reduced_gradient, l1_strength * self.group_weights)
        elif len(coef):
            coef -= solve_with_jitter(self.matrix, reduced_gradient)

        for group, rotation in self.rotations:
            coef[group] = rotation @ coef[group]
        minimum = point.copy()
        minimum[~is_unpenalized] = coef
        coef_change = coef - point[~is_unpenalized]
        minimum[is_unpenalized] -= self.unpenalized_inverse @ gradient[is_unpenalized] + self.elimination @ coef_change
        return minimum

    def _run_rounds(self, coef: Array, gradient: Array, strengths: Array) -> None:
        """Move `coef` to the minimum in place, and keep the quadratic's `gradient` up to date."""
        initial_coef = coef.copy()
        scratch = np.empty(len(coef))
        for round_index in range(_MAX_ROUND_COUNT):
            # The gradient's rounding error grows with the change of the coefficients, and with the number of updates.
            coef_errors = np.abs(coef - initial_coef) + np.abs(coef) * (1 + round_index) / 50
            gradient_magnitudes = self.feature_norms * (self.feature_norms @ coef_errors) + np.abs(gradient)
            roundoff = _GRADIENT_ROUNDOFF * compute_group_norms(gradient_magnitudes, self.group_sizes)
            tolerances = _STRENGTH_RTOL * strengths + roundoff
            # These sweeps take about as long as one factorisation of the non-zero features.
            max_sweeps = _MIN_SWEEP_COUNT + int(np.count_nonzero(coef)) ** 2 // (8 * len(coef) or 1)
            if run_coordinate_descent(
                self.matrix, gradient, coef, self.group_bounds, strengths, tolerances, scratch, max_sweeps
            ):
                return
            self._run_newton_steps(coef, gradient, strengths)

    def _run_newton_steps(self, coef: Array, gradient: Array, strengths: Array) -> None:
        """Take Newton steps on the non-zero groups, in place, for as long as each step sets some of them to 0."""
        is_active = compute_group_norms(coef, self.group_sizes) > 0
        while is_active.any():
            indices = np.flatnonzero(is_active.repeat(self.group_sizes))
            block = self.matrix.take(indices, 0).take(indices, 1)
            step = _compute_active_step(
                block, gradient[indices], coef[indices], self.group_sizes[is_active], strengths[is_active]
            )
            if step is None:
                return
            change, stays_active = step
            coef[indices] += change
            gradient += np.bincount(indices, change, len(coef)) @ self.matrix
            if stays_active.all():
                return
            is_active[is_active] = stays_active


def _compute_active_step(
    hessian: Array, gradient: Array, coef: Array, group_sizes: Array, strengths: Array
) -> tuple[Array, Array] | None:
    """Return a Newton step on non-zero groups, and a mask of those that stay non-zero. None if no step is a descent.

    The penalty is smooth there: with u = w/‖w‖, ‖w‖ has the gradient u and the Hessian (I − u·uᵀ)/‖w‖. A group that the
    step would take through 0 is set to 0.
    """
    norms = compute_group_norms(coef, group_sizes)
    starts = group_sizes.cumsum() - group_sizes
    unit_vectors = coef / norms.repeat(group_sizes)
    total_hessian = hessian.copy()
    for index in np.flatnonzero(group_sizes > 1):
        group = slice(starts[index], starts[index] + group_sizes[index])
        projector = np.eye(group_sizes[index]) - np.outer(unit_vectors[group], unit_vectors[group])
        total_hessian[group, group] += strengths[index] / norms[index] * projector
    direction = -solve_with_jitter(total_hessian, gradient + strengths.repeat(group_sizes) * unit_vectors)

    # A group reaches 0 at the step size 1/shrink_rate. Try steps beyond the first such crossing, and then up to it.
    shrink_rates = -np.add.reduceat(direction * unit_vectors, starts) / norms
    first_crossing = 1 / max(shrink_rates.max(), 1)
    step_sizes = [size for size in (1, 0.5, 0.1) if size > first_crossing]
    step_sizes += [first_crossing / 4**power for power in range(8)]
    for step_size in step_sizes:
        stays_active = shrink_rates * step_size < 1 - _ZERO_CROSSING_RTOL
        change = np.where(stays_active.repeat(group_sizes), step_size * direction, -coef)
        quadratic_change = change @ (gradient + hessian @ change / 2)
        penalty_change = strengths @ (compute_group_norms(coef + change, group_sizes) - norms)
        if quadratic_change + penalty_change < 0:
            return change, stays_active
    return None
