"""Estimate smoothing parameters by restricted maximum likelihood: Newton's method, with a search for better optima."""

from dataclasses import dataclass, replace

import numpy as np
from numpy import ndarray as Array

from ...linalg.factorization import Factorization
from ...objective.quadratic_model import QuadraticModel
from ..penalties.base import NewtonStep
from ..penalties.smoothing import ReferenceLogLambda, Smoothing, SmoothingEstimator
from .range_constraints import MAX_RANGE_UPDATES, ConstraintFinder, RangeConstraintOptimizer
from .reml_criterion import CriterionPoint, RemlCriterion

# Offsets of log λ from its `ReferenceLogLambda`. At the bounds, the fit is within rounding error of its limit.
_LOWER_BOUND_OFFSET = -30.0
_UPPER_BOUND_OFFSET = 16.0
_START_OFFSET = -3.0  # a weak penalty, since the criterion is flat where the penalty is strong
_RESTART_OFFSETS = (-8.0, -15.0, -22.0)  # from the start

_MAX_NEWTON_STEPS = 100
_MAX_STEP = 4.0  # the largest change of each log λ in one Newton step
_STEP_TOLERANCE = 1e-3  # Newton's method converges quadratically, so the error after such a step is about its square
_DECREASE_TOLERANCE = 1e-9  # of the decrease that a step predicts
_MIN_GRADIENT = 1e-10  # a smaller derivative is rounding error
_MIN_EIGENVALUE = 1e-3  # of the criterion's scaled Hessian; it limits steps along flat directions
_MAX_PLATEAU_GRADIENT = 0.03  # below it, the criterion may be approaching its limit at a bound
_PLATEAU_RTOL = 0.1  # within it, the first and second derivatives are equal in size, as those of an exponential are
_PLATEAU_STEP_FACTOR = 3  # of `_MAX_STEP`, for a step toward that limit
_BACKTRACKING_FACTORS = 3.0 ** np.arange(8)  # the line search divides a step by each in turn
_CRITERION_ATOL = 1e-6  # rounding error of the criterion
_CRITERION_RTOL = 1e-13

# A *jump* is a large change of log λ that `RemlCriterion.scan` proposes, to leave a local minimum.
_MAX_JUMPS = 5
_MIN_JUMP_GAIN = 0.02  # of the criterion, which is twice a log-likelihood; a smaller gain changes no prediction

_MAX_UNRESTRICTED_UPDATES = 15  # estimates that have not converged by then are cycling, so λ may then only increase


@dataclass(frozen=True, kw_only=True)
class RemlEstimator(SmoothingEstimator):
    """The REML estimate, increased where a curve violates a range constraint. `start` is from before that increase."""

    name = "REML"

    find_constraints: ConstraintFinder | None = None

    def extend_to_stack(self, component_count: int) -> RemlEstimator:
        # The targets' range bounds η only if that is the model's one predictor.
        return replace(super().extend_to_stack(component_count), find_constraints=None)

    def _estimate(self, penalty: Smoothing, model: QuadraticModel, dispersion: float | None) -> NewtonStep:
        theta_model = penalty.transform_model(model)
        reference = ReferenceLogLambda.from_diagonal(theta_model.hessian_diagonal, penalty.components)
        estimator, log_lambda, factorization = self._minimize_criterion(penalty, theta_model, reference, dispersion)
        estimator = replace(estimator, update_count=self.update_count + 1)

        is_monotone = self.update_count >= _MAX_UNRESTRICTED_UPDATES
        if is_monotone and penalty.log_lambda is not None:
            log_lambda = np.maximum(log_lambda, penalty.log_lambda)
            factorization = None
        penalty = replace(penalty, log_lambda=log_lambda, estimator=estimator)
        step = penalty.solve_transformed(model, theta_model, factorization)
        # An estimated Hessian misses the few rows that determine a curve's extremes.
        if self.find_constraints is None or not model.is_exact:
            return step

        _, upper = get_bounds(reference)
        optimizer = RangeConstraintOptimizer(self.find_constraints, theta_model, dispersion, upper, is_monotone)
        for _ in range(MAX_RANGE_UPDATES):
            step, change, tolerance = optimizer.update(step, model)
            if change < tolerance:
                break
        return step

    def _minimize_criterion(
        self, penalty: Smoothing, theta_model: QuadraticModel, reference: ReferenceLogLambda, dispersion: float | None
    ) -> tuple[RemlEstimator, Array, Factorization | None]:
        """Return the estimator with its next `start`, log λ, and the factorisation at log λ if there is one."""
        criterion = RemlCriterion(penalty, theta_model, self.observation_count, dispersion)
        log_lambda = RemlSearch(criterion, reference).minimize(penalty.term_features, self.start)
        return replace(self, start=log_lambda), log_lambda, None


def get_bounds(reference: ReferenceLogLambda) -> tuple[Array, Array]:
    """Return the lower and the upper bound of each log λ."""
    return reference.minimum + _LOWER_BOUND_OFFSET, reference.maximum + _UPPER_BOUND_OFFSET


class RemlSearch:
    """Minimises the criterion within bounds on log λ."""

    def __init__(self, criterion: RemlCriterion, reference: ReferenceLogLambda) -> None:
        self.criterion = criterion
        self.lower, self.upper = get_bounds(reference)
        self.default_start = reference.median + _START_OFFSET

    def minimize(self, term_features: list[slice], start: Array | None) -> Array:
        """Return log λ at the best local minimum that the restarts and the scans of each term find."""
        if not term_features:
            return np.zeros(0)
        initial = self.default_start if start is None else np.where(np.isnan(start), self.default_start, start)
        point = self._run_newton(self._evaluate(initial))
        if start is None:
            # Where most rows lie in a small part of the range, a far weaker penalty on all terms at once can be better.
            for offset in _RESTART_OFFSETS:
                trial = self._evaluate(np.minimum(point.log_lambda, self.default_start + offset))
                if trial.value < point.value:
                    point = self._run_newton(trial)
        term_starts = np.array([features.start for features in term_features])
        components_by_term = [np.flatnonzero(term_starts == term_start) for term_start in np.unique(term_starts)]
        for _ in range(_MAX_JUMPS):
            improved = self._try_jumps(point, components_by_term)
            if improved is None:
                break
            point = self._run_newton(improved)
        return point.log_lambda

    def _evaluate(self, log_lambda: Array) -> CriterionPoint:
        return self.criterion.evaluate(log_lambda.clip(self.lower, self.upper))

    def _try_jumps(self, point: CriterionPoint, components_by_term: list[Array]) -> CriterionPoint | None:
        """Return a point with a lower criterion, or None.

        Each term's jump is the best from scans of its components, together and singly. The jumps of all terms are tried
        together first, and then the best one alone.
        """
        if point.decomposition is None:
            return None
        jumps = []
        gains = []
        for components in components_by_term:
            candidates = [components, *components[:, None]] if len(components) > 1 else [components]
            scans = [self.criterion.scan(point, candidate) for candidate in candidates]
            best = max(range(len(scans)), key=lambda index: scans[index][1])
            change, gain = scans[best]
            if gain > _MIN_JUMP_GAIN:
                jump = np.zeros(len(point.log_lambda))
                jump[candidates[best]] = change
                jumps.append(jump)
                gains.append(gain)
        trial_jumps = [np.sum(jumps, 0), jumps[np.argmax(gains)]] if len(jumps) > 1 else jumps
        for jump in trial_jumps:
            trial = self._evaluate(point.log_lambda + jump)
            if trial.value < point.value - _CRITERION_ATOL:
                return trial
        return None

    def _run_newton(self, point: CriterionPoint) -> CriterionPoint:
        """Return a local minimum. The last, tiny step changes its `log_lambda` without a new evaluation."""
        if point.decomposition is None:
            return point
        for _ in range(_MAX_NEWTON_STEPS):
            gradient, hessian = self.criterion.differentiate(point)
            step = self._compute_step(point.log_lambda, gradient, hessian)
            is_small = np.abs(step) < _STEP_TOLERANCE
            if is_small.all() or np.abs(step * gradient).max() < _DECREASE_TOLERANCE:
                log_lambda = point.log_lambda + np.where(is_small, step, 0)
                return point._replace(log_lambda=log_lambda.clip(self.lower, self.upper))
            max_value = point.value + _CRITERION_ATOL + _CRITERION_RTOL * abs(point.value)
            for factor in _BACKTRACKING_FACTORS:
                trial = self._evaluate(point.log_lambda + step / factor)
                if trial.value <= max_value:
                    break
            else:
                break
            point = trial
        return point

    def _compute_step(self, log_lambda: Array, gradient: Array, hessian: Array) -> Array:
        """Return a Newton step for the parameters that are not at a bound, with the Hessian made positive definite."""
        absolute_gradient = np.abs(gradient)
        hessian_diagonal = hessian.diagonal()
        is_at_bound = np.where(gradient > 0, log_lambda <= self.lower, log_lambda >= self.upper)
        is_free = ~is_at_bound & (absolute_gradient > _MIN_GRADIENT)
        # Toward a bound the criterion approaches its limit like λ or 1/λ, so Newton's steps would all be about 1.
        is_exponential = np.abs(np.abs(hessian_diagonal) - absolute_gradient) < _PLATEAU_RTOL * absolute_gradient
        is_on_plateau = is_free & (absolute_gradient < _MAX_PLATEAU_GRADIENT) & is_exponential
        plateau_steps = -np.sign(gradient) * np.where(hessian_diagonal > 0, _PLATEAU_STEP_FACTOR * _MAX_STEP, _MAX_STEP)
        step = np.where(is_on_plateau, plateau_steps, 0)

        free = np.flatnonzero(is_free & ~is_on_plateau)
        if free.size:
            scales = 1 / np.sqrt(np.maximum(np.abs(hessian_diagonal), absolute_gradient / _MAX_STEP)[free])
            eigenvalues, eigenvectors = np.linalg.eigh(hessian[free[:, None], free] * scales * scales[:, None])
            coordinates = (scales * gradient[free]) @ eigenvectors / np.maximum(np.abs(eigenvalues), _MIN_EIGENVALUE)
            step[free] = (-scales * (eigenvectors @ coordinates)).clip(-_MAX_STEP, _MAX_STEP)
        return step
