"""The minimum of a quadratic q plus a group-lasso penalty P, for a Hessian H with large categories (docs/method.md).

With a diagonal L ≥ H, the proximal gradient step from u goes to

    x(u) = argmin over x of  q(u) + ∇q(u)ᵀ·(x − u) + ½·(x − u)ᵀ·L·(x − u) + P(x).

The minimum value is the *envelope* at u. It is differentiable, and has the same minimisers as q + P: the solutions of
u = x(u). A Newton step on that equation solves one linear system in the non-zero coefficients of x(u), by conjugate
gradients, so it can add and remove any number of them. See Patrinos and Bemporad (2013), Proximal Newton methods for
convex composite optimization.

Categories make H singular, and P is piecewise linear along the directions in which they cancel. So each step is damped
by a multiple of strength/‖x_group‖, the curvature of the quadratic upper bound of P, which prevents many small
coefficients from changing sign.
"""

import logging
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy import ndarray as Array

from .block_jacobi import DiagonalBlocks, Preconditioner
from .factorization import EPSILON
from .group_lasso import GroupLasso
from .hessian import Hessian
from .pseudo_inverse import Equilibration, factorize_matrix
from .quadratic_penalty import QuadraticPenalty

_logger = logging.getLogger("fastphi")

_STRENGTH_RTOL = 1e-8  # the tolerance of a group's optimality condition, relative to its strength
_STEP_ROUNDOFF = 8 * EPSILON  # of a proximal gradient step, relative to the terms that it adds
_MAX_NEWTON_STEPS = 200  # a safeguard: degenerate problems take about 60
_MAX_DAMPING = 1.0  # the upper bound of P itself
_DAMPING_REDUCTION = 5  # after a full step
_MAX_DAMPING_GROWTH = 8  # after a shortened step
_MIN_RELATIVE_SHIFT = 1e-14  # of the diagonal; it keeps rounding errors from growing along null directions
_MAX_HALVINGS = 20  # of a step; the proximal gradient step then replaces it
_CG_RTOL = 0.1  # of the residual; more accuracy is wasted while the set of non-zero coefficients changes
_STABLE_SUPPORT_CG_RTOL = 0.01  # once a step has left that set unchanged
# A factorisation costs about this many products, plus those for each dense feature. Once conjugate gradients need
# more, it replaces the diagonal blocks as the preconditioner.
_FACTORIZATION_PRODUCTS = 50
_FACTORIZATION_PRODUCTS_PER_FEATURE = 2
_PRECONDITIONER_RTOL = 1e-4  # of that factorisation's solves, well below the tolerances above


class _Iterate(NamedTuple):
    coef: Array
    gradient: Array  # of q


class SemismoothSubproblem:
    """The counterpart of `GroupLassoSubproblem` that needs only products with H and its diagonal blocks.

    `rtol` is the fraction of the initial violations, in the norm of L⁻¹, at which `minimize` may stop early.
    """

    def __init__(self, hessian: Hessian, group_sizes: Array, group_weights: Array, rtol: float = 0.0) -> None:
        self.hessian = hessian
        self.group_sizes = group_sizes
        self.group_weights = group_weights
        self.rtol = rtol
        self.blocks = DiagonalBlocks(hessian)
        self.majorizer = self.blocks.compute_majorizer()
        self.unpenalized = np.flatnonzero((group_weights == 0).repeat(group_sizes))
        self.unpenalized_null_space = _compute_null_space(hessian.get_submatrix(self.unpenalized))
        self.needs_factorization = False  # whether the diagonal blocks have proved too weak a preconditioner
        self.product_count = 0

    def minimize(self, point: Array, gradient: Array, l1_strength: float, l2_strength: float) -> Array:
        """Return the minimum of `GroupLasso` with these strengths, plus the q that has this gradient at `point`."""
        penalty = GroupLasso(self.group_sizes, self.group_weights, l1_strength, l2_strength)
        strength_tolerances = _STRENGTH_RTOL * (l1_strength + l2_strength) * np.maximum(self.group_weights, 1)
        iterate = _Iterate(point, gradient)
        target = self._take_gradient_step(penalty, iterate)
        squared_distance_tolerance = self.rtol**2 * self._compute_squared_distance(point, target)
        damping = self._choose_initial_damping(penalty, point, target)
        is_support_stable = False
        self.product_count = 0
        step_count = 0
        while step_count < _MAX_NEWTON_STEPS:
            if not self._compute_squared_distance(iterate.coef, target) > squared_distance_tolerance:
                break
            magnitudes = self.majorizer * np.abs(iterate.coef) + np.abs(iterate.gradient)
            tolerances = strength_tolerances + _STEP_ROUNDOFF * penalty.compute_norms(magnitudes)
            if (penalty.compute_norms(self.majorizer * (target - iterate.coef)) <= tolerances).all():
                break
            step_count += 1
            cg_rtol = _STABLE_SUPPORT_CG_RTOL if is_support_stable else _CG_RTOL
            newton_iterate = self._take_newton_step(penalty, iterate, target, damping, cg_rtol)
            previous_signs = np.sign(target)
            step_size, iterate, target = self._search_line(penalty, iterate, target, newton_iterate)
            is_support_stable = step_size == 1 and np.array_equal(np.sign(target), previous_signs)
            if step_size == 1:
                damping /= _DAMPING_REDUCTION
            else:
                damping = min(damping / max(step_size, 1 / _MAX_DAMPING_GROWTH), _MAX_DAMPING)
        _logger.debug("semismooth Newton: %d steps, %d Hessian products", step_count, self.product_count)
        # Steps without a component in this null space keep the sum of a multinomial's intercepts at 0.
        null_space = self.unpenalized_null_space
        target[self.unpenalized] -= null_space @ ((target - point)[self.unpenalized] @ null_space)
        return target

    def _multiply(self, vector: Array) -> Array:
        self.product_count += 1
        return self.hessian @ vector

    def _move_iterate(self, iterate: _Iterate, coef: Array) -> _Iterate:
        change = coef - iterate.coef
        return _Iterate(coef, iterate.gradient + (self._multiply(change) if change.any() else 0))

    def _take_gradient_step(self, penalty: GroupLasso, iterate: _Iterate) -> Array:
        """Return x(u)."""
        return penalty.minimize_diagonal(self.majorizer, self.majorizer * iterate.coef - iterate.gradient)

    def _compute_squared_distance(self, coef: Array, target: Array) -> float:
        return float(self.majorizer @ (target - coef) ** 2)

    def _choose_initial_damping(self, penalty: GroupLasso, coef: Array, target: Array) -> float:
        """Return the non-zero groups' mean violation relative to their strengths, which is small for a warm start."""
        is_nonzero = (penalty.compute_norms(target) > 0) & (penalty.l1_strengths > 0)
        violations = penalty.compute_norms(self.majorizer * (target - coef))[is_nonzero]
        return min(float(violations.sum() / (penalty.l1_strengths[is_nonzero].sum() or 1)), _MAX_DAMPING)

    def _take_newton_step(
        self, penalty: GroupLasso, iterate: _Iterate, target: Array, damping: float, rtol: float
    ) -> _Iterate:
        """Return the minimum of q plus the damped second-order expansion of P about `target`, with the same zeros."""
        expansion = _PenaltyExpansion(penalty, target, damping, _MIN_RELATIVE_SHIFT * self.blocks.diagonal)
        is_active = expansion.is_active
        coef, gradient = self._move_iterate(iterate, iterate.coef * is_active)
        residual = -(gradient + expansion.compute_gradient(coef)) * is_active
        precondition = self._build_preconditioner(expansion)

        # Preconditioned conjugate gradients: Nocedal and Wright (2006), Numerical Optimization, algorithm 5.3.
        direction = precondition(residual)
        squared_norm = direction @ residual
        violations = self.majorizer * (target - iterate.coef)
        squared_violation = violations @ (violations / (self.blocks.diagonal + expansion.diagonal))
        tolerance = rtol**2 * min(squared_norm, squared_violation)
        change = np.zeros(len(coef))
        for _ in range(_FACTORIZATION_PRODUCTS + _FACTORIZATION_PRODUCTS_PER_FEATURE * self.hessian.dense_size):
            if not squared_norm > tolerance:
                break
            hessian_product = self._multiply(direction)
            product = (hessian_product + expansion.multiply(direction)) * is_active
            curvature = direction @ product
            if not curvature > 0:
                break
            step_size = squared_norm / curvature
            change += step_size * direction
            gradient += step_size * hessian_product
            residual -= step_size * product
            preconditioned = precondition(residual)
            previous_squared_norm = squared_norm
            squared_norm = preconditioned @ residual
            direction = preconditioned + squared_norm / previous_squared_norm * direction
        else:
            self.needs_factorization = True
        return _Iterate(coef + change, gradient)

    def _build_preconditioner(self, expansion: _PenaltyExpansion) -> Preconditioner:
        if not self.needs_factorization:
            return self.blocks.build_preconditioner(expansion.diagonal, expansion.is_active)
        shift = QuadraticPenalty(expansion.diagonal)
        factorization = self.hessian.factorize(shift, self.hessian.get_diagonal(), expansion.is_active)
        return partial(factorization.solve, rtol=_PRECONDITIONER_RTOL)

    def _search_line(
        self, penalty: GroupLasso, start: _Iterate, start_target: Array, end: _Iterate
    ) -> tuple[float, _Iterate, Array]:
        """Halve the step while that lowers the envelope. Return its size, the new iterate u, and x(u)."""

        def compute_envelope(iterate: _Iterate, target: Array) -> float:
            """Return the envelope minus q + P at `start`. Every term is a difference, which avoids cancellation."""
            midpoint_change = target - (start.coef + iterate.coef) / 2
            quadratic_change = (target - start.coef) @ start.gradient
            quadratic_change += midpoint_change @ (iterate.gradient - start.gradient)
            distance = self._compute_squared_distance(iterate.coef, target)
            return float(quadratic_change) + distance / 2 + penalty.evaluate_change(start.coef, target)

        min_envelope = compute_envelope(start, start_target)
        best = None
        trial = end
        for halving_count in range(_MAX_HALVINGS):
            target = self._take_gradient_step(penalty, trial)
            envelope = compute_envelope(trial, target)
            if envelope < min_envelope:
                min_envelope = envelope
                best = 0.5**halving_count, trial, target
            elif best is not None:
                break
            trial = _Iterate((start.coef + trial.coef) / 2, (start.gradient + trial.gradient) / 2)
        if best is not None:
            return best
        iterate = self._move_iterate(start, start_target)
        return 0.0, iterate, self._take_gradient_step(penalty, iterate)


class _PenaltyExpansion:
    """P to second order about `center`, in its non-zero and unpenalised groups, plus the damping.

    With n = w/‖w‖, the norm ‖w‖ has the gradient n and the Hessian (I − n·nᵀ)/‖w‖. Damping adds damping·n·nᵀ/‖w‖.
    """

    def __init__(self, penalty: GroupLasso, center: Array, damping: float, shift: Array) -> None:
        self.penalty = penalty
        self.center = center
        norms = penalty.compute_norms(center)
        self.is_active = penalty.repeat_groups((norms > 0) | (penalty.l1_strengths == 0))
        norms = np.where(norms, norms, 1)
        curvatures = penalty.l1_strengths / norms
        self.center_gradient = (penalty.repeat_groups(curvatures) + penalty.l2_strengths) * center
        # The Hessian is diag(diagonal) less a term of rank one for each group of several features.
        is_single = penalty.group_sizes == 1
        self.diagonal = (
            penalty.repeat_groups(np.where(is_single, damping, 1) * curvatures) + penalty.l2_strengths + shift
        )
        self.rank_one_weights = np.where(is_single, 0, (1 - damping) * curvatures / norms**2)

    def multiply(self, vector: Array) -> Array:
        """Return the product with its Hessian."""
        product = self.diagonal * vector
        if not self.penalty.is_separable:
            projections = self.rank_one_weights * self.penalty.sum_groups(self.center * vector)
            product -= self.penalty.repeat_groups(projections) * self.center
        return np.asarray(product)

    def compute_gradient(self, coef: Array) -> Array:
        return np.asarray(self.center_gradient + self.multiply(coef - self.center))


def _compute_null_space(matrix: Array) -> Array:
    """Return an orthonormal basis of the null space of a positive semidefinite matrix."""
    if not matrix.size:
        return matrix
    penalty = QuadraticPenalty()
    factorization = factorize_matrix(matrix, penalty, Equilibration.from_diagonal(matrix.diagonal(), penalty, None))
    return np.linalg.qr(factorization.null_space).Q
