"""The proximal Newton method for a lasso: each step goes to the exact minimum of a quadratic model plus the penalty.

See Lee, Sun and Saunders (2014), Proximal Newton-type methods for minimizing composite functions. The model's Hessian
covers only a working set if there are many features. BFGS updates it between passes, it is recomputed once the extra
passes have cost as much as it does, and it carries over from one strength of a path to the next.

A model whose features are mostly the levels of large categories has no working set. Its Hessian keeps its structure,
and is recomputed at every iterate, since that costs less than the subproblem.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy import ndarray as Array

from ..checks import MAX_DENSE_SIZE_AT_MAX_LEVELS, MAX_FEATURES_FOR_HESSIAN, MAX_LEVELS
from ..linalg.dense import DenseHessian
from ..linalg.group_lasso import compute_group_norms
from ..linalg.hessian import Hessian
from ..objective.data_objective import DataObjective
from ..objective.quadratic_model import QuadraticModel
from .hessian import HessianStrategy
from .line_search import PROXIMAL_BACKTRACKING, backtrack
from .loop import StepRule
from .penalties.base import NewtonStep, NonsmoothPenalty, Subproblem
from .state import ROUNDOFF_MARGIN, SolverResult, SolverState, Status

_MAX_FULL_HESSIAN_FEATURES = 300  # a model with more features uses a working set
_MIN_STRUCTURED_FEATURES = 1000  # with fewer grouped features, or fewer active ones, a dense matrix is faster
_MAX_STORED_ENTRIES = MAX_DENSE_SIZE_AT_MAX_LEVELS * MAX_LEVELS  # size × dense_size of a structured Hessian
_INEXACT_SUBPROBLEM_RTOL = 1e-2  # Newton's method itself seldom gains more digits than this in one step
_MIN_ADDED_FEATURES = 100  # a working set may grow by this many features, or by its number of active ones if larger
_FEATURE_LIMIT_MARGIN = 1.1  # the last added group may exceed MAX_FEATURES_FOR_HESSIAN by this factor
_MAX_OUTSIDE_VIOLATION_RATIO = 2  # of the largest violation outside the working set to the largest inside it
_UNAVOIDABLE_PASS_COUNT = 2  # for each strength; a new Hessian would need these too
# These two are decrements, relative to `loss_scale`.
_MIN_SAMPLE_DECREMENT = 1e-3  # farther from the optimum, a sample's Hessian is as good as the exact one
_MAX_REUSE_DECREMENT = 1e-2  # a longer step outdates the Hessian
_SAMPLE_RIDGE = 1e-2  # of one row's typical diagonal entry, for features whose rows the sample has missed
_VIOLATION_TOLERANCE_FACTOR = 50  # the tolerance of the optimality conditions is this·tol·strength
_MIN_CURVATURE_RATIO = 0.2  # Powell's damping: one BFGS update lowers the curvature along the step to at most this
_INFORMATION_RTOL = 0.1  # Fisher's information counts as unchanged while its diagonal is within this
_MAX_STALLED_ITERATIONS = 20  # quasi-Newton steps are not monotone in the gradient, so one stalled step proves nothing
_ETA_ROUNDOFF = 4e-15  # relative to Σ |coefⱼ·featureⱼ|
_DECREMENT_ROUNDOFF = 1e-26  # relative to the value: 13 digits of η
# One iteration on p features costs a gradient pass, this overhead, and the subproblem's terms in p² and p³.
_OVERHEAD_SECONDS = 2e-4
_QUADRATIC_TERM_SECONDS = 2e-8
_CUBIC_TERM_SECONDS = 2e-11


@dataclass
class ProximalCache:
    """The state that one solve passes to the next."""

    working_set: Array  # (groups,), bool
    hessian: Hessian | None = None  # on the working set's features
    is_exact: bool = False  # whether `hessian` is exact at every point, as for least squares
    subproblem: Subproblem | None = None  # prepared from `hessian`
    information_diagonal: Array | None = None  # of `hessian` before BFGS, if that was Fisher's information on all rows
    stale_hessian_seconds: float = 0.0  # spent in iterations that a new Hessian might have saved
    # The loss and its gradient at the last solution, and the source and loss parameters that they hold for.
    coef: Any = None
    loss: float = 0.0
    gradient: Array = field(default_factory=lambda: np.zeros(0))
    objective_key: Any = None


def should_keep_structure(objective: DataObjective, max_active_count: int) -> bool:
    """Return whether a lasso with up to `max_active_count` non-zeros should use all features' structured Hessian."""
    size, dense_size = objective.size, objective.dense_size
    is_storable = size * dense_size <= _MAX_STORED_ENTRIES
    if size - dense_size < max(_MIN_STRUCTURED_FEATURES, dense_size) or not is_storable:
        return False
    is_cheap = dense_size <= _MAX_FULL_HESSIAN_FEATURES and size * dense_size <= MAX_FEATURES_FOR_HESSIAN**2
    return is_cheap or max_active_count >= max(_MIN_STRUCTURED_FEATURES, dense_size)


def _grow_working_set(penalty: NonsmoothPenalty, coef: Array, violations: Array, working_set: Array) -> Array | None:
    """Return the non-zero groups plus those with the largest violations. None if `working_set` is still adequate."""
    scores = violations / np.maximum(penalty.group_weights, 1)
    if working_set.any() and scores[~working_set].max() <= _MAX_OUTSIDE_VIOLATION_RATIO * scores[working_set].max():
        return None
    group_sizes = penalty.group_sizes
    is_included = (compute_group_norms(coef, group_sizes) > 0) | (penalty.group_weights == 0)
    candidates = np.argsort(-scores, kind="stable")
    candidates = candidates[~is_included[candidates] & (violations[candidates] > 0)]
    active_count = int(group_sizes @ is_included)
    feature_budget = min(max(_MIN_ADDED_FEATURES, active_count), MAX_FEATURES_FOR_HESSIAN - active_count)
    added_count = 1 + group_sizes[candidates].cumsum().searchsorted(feature_budget)
    is_included[candidates[:added_count]] = True
    if group_sizes @ is_included > _FEATURE_LIMIT_MARGIN * MAX_FEATURES_FOR_HESSIAN or feature_budget <= 0:
        raise ValueError(
            f"the lasso keeps more than {MAX_FEATURES_FOR_HESSIAN:,} features at strength={penalty.strength:g}; "
            "raise its strength"
        )
    return is_included


def _update_bfgs(hessian: Hessian, step: Array, gradient_change: Array) -> Hessian:
    """Return B + r·rᵀ/(sᵀr) − Bs·(Bs)ᵀ/(sᵀBs), for the step s.

    r is the gradient change, moved toward Bs until sᵀr ≥ 0.2·sᵀBs. B then stays positive definite where the loss is not
    convex. See Nocedal and Wright (2006), Numerical Optimization, procedure 18.2.
    """
    hessian_product = hessian @ step
    model_curvature = step @ hessian_product
    if not model_curvature > 0:
        return hessian
    curvature_ratio = step @ gradient_change / model_curvature
    damping = (1 - _MIN_CURVATURE_RATIO) / (1 - min(curvature_ratio, _MIN_CURVATURE_RATIO))
    secant = damping * gradient_change + (1 - damping) * hessian_product
    matrix = np.outer(secant, secant / (step @ secant))
    matrix += hessian.to_dense()
    matrix -= np.outer(hessian_product, hessian_product / model_curvature)
    return DenseHessian(matrix)


class WorkingSetHessian(HessianStrategy):
    """The Hessian of the working set, with BFGS updates if dense. Its `model` has only the features in `indices`."""

    violations: Array  # of each group's optimality condition, at the current iterate

    def __init__(self, state: SolverState, penalty: NonsmoothPenalty, cache: ProximalCache | None) -> None:
        super().__init__(state)
        objective = state.objective
        objective_key = id(objective.source), objective.family.kernel_parameters
        if cache is not None and cache.objective_key == objective_key and np.array_equal(cache.coef, state.coef):
            state.value = cache.loss + penalty.evaluate(state.coef)
            state.gradient = cache.gradient
        else:
            state.value, state.gradient = state.evaluate(state.coef)
        state.require_finite(state.value)
        state.initial_value = state.value
        if cache is None:
            working_set = np.full(len(penalty.group_sizes), objective.size <= _MAX_FULL_HESSIAN_FEATURES)
            cache = ProximalCache(working_set)
        cache.objective_key = objective_key
        self.cache = cache
        self.penalty = penalty
        self.is_structured = cache.hessian is not None and not cache.hessian.is_dense
        self.is_stale = cache.hessian is None or (self.is_structured and not cache.is_exact)
        self.previous_decrement = math.inf
        self._select_features()

    def _select_features(self) -> None:
        working_set = self.cache.working_set
        self.has_all_features = bool(working_set.all())
        self.indices = np.flatnonzero(working_set.repeat(self.penalty.group_sizes))
        self.working_penalty = self.penalty if self.has_all_features else self.penalty.select_groups(working_set)

    def update_gradient_hessian(self) -> QuadraticModel:
        state, cache = self.state, self.cache
        self.violations = self.penalty.compute_violations(state.coef, state.gradient)
        if not self.has_all_features:
            self._update_working_set()
        if self.is_stale:
            self._recompute_hessian()
        assert cache.hessian is not None
        self.penalty_value = self.penalty.evaluate(state.coef)
        self.model = QuadraticModel(
            state.coef[self.indices],
            state.value - self.penalty_value,
            state.gradient[self.indices],
            cache.hessian,
            cache.hessian.get_diagonal(),
            pearson_chi2=0.0,
        )
        return self.model

    def _update_working_set(self) -> None:
        state, cache, group_sizes = self.state, self.cache, self.penalty.group_sizes
        may_be_active = (self.violations > 0) | (compute_group_norms(state.coef, group_sizes) > 0)
        self.is_structured = should_keep_structure(state.objective, int(group_sizes @ may_be_active))
        working_set: Array | None = np.ones(len(group_sizes), bool)
        if not self.is_structured:
            working_set = _grow_working_set(self.penalty, state.coef, self.violations, cache.working_set)
        if working_set is not None:
            cache.working_set = working_set
            cache.information_diagonal = None
            self.is_stale = True
            self._select_features()

    def _recompute_hessian(self) -> None:
        """Compute the Hessian of the working set, from a sample if the iterate is far from the optimum.

        Under Fisher scoring, keep the cached matrix while the information is unchanged: its BFGS updates contain the
        difference between the information and the Hessian, which a new matrix would lose.
        """
        state, cache, objective = self.state, self.cache, self.state.objective
        is_quadratic = objective.family.is_least_squares
        cache.is_exact = is_quadratic
        if self.is_structured:
            # A level has few rows, so Fisher's information is far from its Hessian however many rows there are in all.
            if not objective.family.uses_fisher_scoring:
                objective = replace(objective, uses_observed_hessian=True)
            cache.hessian = objective.compute_quadratic_model(state.coef).hessian
            cache.subproblem = None
            return
        is_far = self.previous_decrement > _MIN_SAMPLE_DECREMENT * state.loss_scale
        sample = None
        if is_far and not is_quadratic and objective.has_cheap_gradients:
            sample = objective.draw_subsample()
        hessian = (sample or objective).compute_active_hessian(state.coef, self.indices)
        cache.stale_hessian_seconds = 0.0
        previous_diagonal = cache.information_diagonal
        if previous_diagonal is not None and np.allclose(hessian.diagonal(), previous_diagonal, _INFORMATION_RTOL, 0):
            return
        cache.subproblem = None
        cache.information_diagonal = None
        if sample is not None:
            hessian.flat[:: len(hessian) + 1] += _SAMPLE_RIDGE * np.median(hessian.diagonal()) / sample.row_count
        elif objective.uses_fisher_scoring:
            cache.information_diagonal = hessian.diagonal().copy()
        cache.hessian = DenseHessian(hessian)

    def solve_subproblem(self, smoothing_step: NewtonStep | None) -> NewtonStep:
        state, cache = self.state, self.cache
        rtol = 0.0 if cache.is_exact else _INEXACT_SUBPROBLEM_RTOL
        cache.subproblem = cache.subproblem or self.working_penalty.build_subproblem(self.model.hessian, rtol)
        step = self.working_penalty.solve_subproblem(self.model, cache.subproblem)
        magnitudes = np.abs(self.model.expansion_point + step.direction)
        state.eta_roundoff = _ETA_ROUNDOFF * float(magnitudes @ np.sqrt(self.model.hessian_diagonal.clip(0)))
        if self.has_all_features:
            return step
        direction = -state.coef
        direction[self.indices] = step.direction
        return step._replace(direction=direction)

    def record_step(self, step: NewtonStep, step_size: float) -> None:
        """After an accepted step, decide whether to recompute the Hessian, and otherwise update it by BFGS."""
        state, cache, objective = self.state, self.cache, self.state.objective
        if self.is_structured:
            self.is_stale = not cache.is_exact
            return
        feature_count = len(self.indices)
        subproblem_seconds = (_QUADRATIC_TERM_SECONDS + _CUBIC_TERM_SECONDS * feature_count) * feature_count**2
        iteration_seconds = objective.gradient_seconds + _OVERHEAD_SECONDS + subproblem_seconds
        if len(state.history) > _UNAVOIDABLE_PASS_COUNT:
            cache.stale_hessian_seconds += iteration_seconds
        self.previous_decrement = step.decrement
        hessian_seconds = objective.hessian_seconds
        self.is_stale = not cache.is_exact and (
            not objective.has_cheap_gradients
            or hessian_seconds * (feature_count / objective.size) ** 2 < iteration_seconds
            or step_size < 1
            or cache.stale_hessian_seconds > hessian_seconds
            or step.decrement > _MAX_REUSE_DECREMENT * state.loss_scale
        )
        if objective.uses_fisher_scoring or not (self.is_stale or cache.is_exact):
            coef_change = state.coef[self.indices] - self.model.expansion_point
            gradient_change = state.gradient[self.indices] - self.model.gradient
            cache.hessian = _update_bfgs(self.model.hessian, coef_change, gradient_change)
            cache.subproblem = None


class ProximalRule(StepRule[WorkingSetHessian]):
    """Converges when both the decrement and the violation of the optimality conditions are small."""

    previous_violation = 0.0  # the largest violation of any group, before the last step; 0 at first
    min_violation = math.inf  # the minimum of `previous_violation` over the iterations
    stalled_count = 0

    def check_convergence(self, step: NewtonStep) -> None:
        state, hessian = self.state, self.hessian
        violation = hessian.violations.max()
        tolerance = _VIOLATION_TOLERANCE_FACTOR * state.settings.tol * hessian.penalty.strength
        # Predict the violation after this step from the last contraction rate, with a safety factor of 3. If that meets
        # the tolerance, the step needs no pass. Fisher scoring and inexact steps vary too much in their rate.
        rate = 1.0
        is_predictable = not (state.objective.uses_fisher_scoring or hessian.is_structured)
        if self.previous_violation and hessian.has_all_features and is_predictable:
            rate = min(1.0, 3 * violation / self.previous_violation)
        is_converged = violation * rate <= tolerance and step.decrement * rate**2 <= state.newton_decrement_tolerance
        if not is_converged and step.decrement <= state.eta_roundoff**2 + _DECREMENT_ROUNDOFF * abs(state.value):
            is_converged = not (hessian.violations[~hessian.cache.working_set] > tolerance).any()
        if is_converged:
            self._accept_predicted_step(step)
            state.status = Status.CONVERGED

    def run_line_search(self, step: NewtonStep) -> None:
        state, hessian = self.state, self.hessian
        is_negligible = step.decrement <= ROUNDOFF_MARGIN * state.value_roundoff
        step_size = backtrack(state, step.direction, self._predict_change(step), PROXIMAL_BACKTRACKING)
        if not step_size:
            state.status = Status.STOPPED
            return
        self.previous_violation = hessian.violations.max()
        self.min_violation = min(self.min_violation, self.previous_violation)
        # If steps too small to change the value do not lower the violation, it is the gradient's rounding error.
        if is_negligible and self.min_violation <= hessian.penalty.compute_violations(state.coef, state.gradient).max():
            self.stalled_count += 1
        else:
            self.stalled_count = 0
        was_newton_step = hessian.cache.is_exact or (hessian.is_stale and not state.objective.uses_fisher_scoring)
        hessian.record_step(step, step_size)
        if self.stalled_count >= (1 if was_newton_step else _MAX_STALLED_ITERATIONS):
            state.status = Status.CONVERGED
        elif not state.remaining_iterations:
            state.status = Status.STOPPED

    def build_result(self, step: NewtonStep) -> SolverResult:
        cache = self.hessian.cache
        result = self.state.build_result()
        cache.coef = result.coef
        cache.loss = result.loss
        cache.gradient = self.state.gradient
        return result._replace(cache=cache)

    def _predict_change(self, step: NewtonStep) -> float:
        """Return the loss's linear change along the step, plus the penalty's exact change."""
        state, hessian = self.state, self.hessian
        linear_change = float(step.direction[hessian.indices] @ hessian.model.gradient)
        return linear_change + hessian.penalty.evaluate(state.coef + step.direction) - hessian.penalty_value

    def _accept_predicted_step(self, step: NewtonStep) -> None:
        """Take the step with the quadratic model's value and gradient, which saves a pass."""
        state, indices = self.state, self.hessian.indices
        gradient = state.gradient.copy()
        gradient[indices] += self.hessian.model.hessian @ step.direction[indices]
        value = state.value + self._predict_change(step) + step.decrement / 2
        state.accept(state.coef + step.direction, value, gradient)
