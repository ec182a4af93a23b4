"""Minimise subject to a valid mean on every row, where the link does not guarantee one (docs/method.md).

The requested method runs first. If it reaches the boundary, a primal barrier method continues. See Boyd and
Vandenberghe (2004), Convex Optimization, section 11.3.
"""

import math
from dataclasses import replace

import numpy as np
from numpy import ndarray as Array

from ..checks import MAX_FEATURES_FOR_HESSIAN
from ..objective.boundary import (
    BarrierObjective,
    BoundaryReached,
    Domain,
    MonitoredObjective,
    compute_eta_range,
    estimate_null_dispersion,
    regress_constant_on_each_feature,
)
from ..objective.data_objective import DataObjective
from .dispatch import CoefficientSolver
from .penalties import Penalty
from .proximal import should_keep_structure
from .state import SolverResult, logger

_MAX_BARRIER = 0.1  # of the barrier parameter; a larger one would bias smoothing parameters and standard errors
_MIN_BARRIER = 1e-13  # a smaller one is lost in the rounding of a target near 1
_BARRIER_REDUCTION = 30.0  # each stage divides the barrier parameter by this
_MAX_STAGE_TOL = 1e-8  # with a larger `tol`, the stages would stop before they reach the boundary
# Minimum distance to the boundary, relative to the largest |η|. Lookup tables give η to about 1e-13 of that, so every
# way to predict then gives a valid mean.
_MIN_RELATIVE_DISTANCE = 1e-11
# An active constraint's distance is proportional to the barrier, or to its square root if the multiplier is 0.
_ACTIVE_DISTANCE_RATIO = 0.5
# Fisher scoring meets its tolerance at a distance of about 100·tol²·rows/multiplier² from an active constraint. The
# switch to the barrier method must come before that, within these bounds.
_SWITCH_FACTOR = 1e4
_MIN_SWITCH_DISTANCE = 1e-6
_MAX_SWITCH_DISTANCE = 1e-2


def _describe_link(objective: DataObjective) -> str:
    return f'the {objective.family.name} family with link="{objective.family.link_function.name}"'


def find_valid_start(objective: DataObjective, domain: Domain, origin: Array) -> Array:
    """Return coefficients with a valid mean on every row: `origin` plus a multiple of a direction that raises η."""
    constant_features = next((term.features for term in objective.layout.terms if term.sums_to_one), None)
    if constant_features is None:
        direction = regress_constant_on_each_feature(objective)
    else:
        direction = np.zeros(objective.size)
        direction[constant_features] = 1
    # The range, over the rows, of the increase of η for each unit along `direction`.
    min_rate, max_rate = compute_eta_range(objective, direction, with_offset=False)
    min_eta, max_eta = compute_eta_range(objective, origin)
    if min_rate > 0:
        # Multiples between these two keep every η inside the domain.
        min_multiple = max((domain.low - min_eta) / rate for rate in (min_rate, max_rate))
        max_multiple = min((domain.high - max_eta) / rate for rate in (min_rate, max_rate))
        margin = min(abs(domain.central_eta) / max_rate, (max_multiple - min_multiple) / 2)
        if margin > 0:
            multiple = min_multiple + margin if math.isfinite(min_multiple) else max_multiple - margin
            return origin + multiple * direction
    raise ValueError(
        f"{_describe_link(objective)} needs {domain.low:g} < η < {domain.high:g} on every row, and no such starting "
        f'point was found; check offset and intercept, or use link="{objective.family.default_link}"'
    )


def _remove_barrier(
    objective: DataObjective, last_stage: SolverResult, first_objective: BarrierObjective, first_stage: SolverResult
) -> SolverResult:
    """Return the last stage's coefficients with the objective's loss, and the first stage's penalty and information.

    Fisher's information is infinite on the boundary, and would give standard errors of 0.
    """
    exact_model = objective.compute_quadratic_model(last_stage.coef)
    barrier_term = last_stage.history[-1] - exact_model.loss - first_stage.penalty.evaluate(last_stage.coef)
    history = [value - barrier_term for value in last_stage.history]
    result = last_stage._replace(loss=exact_model.loss, history=history, penalty=first_stage.penalty)
    if first_stage.quadratic_model is None:
        return result
    use_qr = first_stage.quadratic_model.r_factor is not None
    model = first_objective.compute_quadratic_model(first_stage.coef, use_qr=use_qr, use_expected_hessian=True)
    factorization = first_stage.penalty.with_fixed_smoothing().solve_subproblem(model).factorization
    model = replace(model.shift_to(last_stage.coef), loss=exact_model.loss, pearson_chi2=exact_model.pearson_chi2)
    return result._replace(quadratic_model=model, factorization=factorization)


class BarrierSolver:
    """A coefficient solver, followed by the barrier method if it reaches the boundary of the domain.

    Estimating nuisance parameters takes several solves, so `first_stage` and `is_on_boundary` persist between them.
    """

    def __init__(self, interior_solver: CoefficientSolver, domain: Domain) -> None:
        self.interior_solver = interior_solver
        self.domain = domain
        settings = interior_solver.settings
        stage_settings = settings._replace(method="newton", tol=min(settings.tol, _MAX_STAGE_TOL), step=None)
        self.stage_solver = replace(interior_solver, settings=stage_settings, initial_coef=None)
        self.first_stage: SolverResult | None = None  # of the last central path; the next one starts from it
        self.is_on_boundary = False  # whether a constraint is active at the last solution

    def solve(self, objective: DataObjective, penalty: Penalty, previous: SolverResult | None) -> SolverResult:
        if not self.domain.is_reachable:  # the loss is itself a barrier
            return self.interior_solver.solve(objective, penalty, previous)
        result = None if self.is_on_boundary else self._solve_in_interior(objective, penalty, previous)
        return result or self._follow_central_path(objective, penalty)

    def describe_boundary(self, objective: DataObjective) -> str | None:
        if not self.is_on_boundary:
            return None
        return (
            f"the optimum of {_describe_link(objective)} is on the boundary: the mean of some rows is at the end of "
            "its range, so standard errors are approximate and the mean of new rows can be invalid; "
            f'link="{objective.family.default_link}" has no boundary'
        )

    def _solve_in_interior(
        self, objective: DataObjective, penalty: Penalty, previous: SolverResult | None
    ) -> SolverResult | None:
        """Return None if the solver reaches the boundary, or stalls."""
        settings = self.interior_solver.settings
        min_distance = _SWITCH_FACTOR * settings.tol**2 * objective.row_count
        min_distance = min(max(min_distance, _MIN_SWITCH_DISTANCE), _MAX_SWITCH_DISTANCE)
        monitored_objective = MonitoredObjective.from_objective(objective, self.domain, min_distance)
        try:
            result = self.interior_solver.solve(monitored_objective, penalty, previous)
        except BoundaryReached:
            return None
        if result.quadratic_model is None:  # no Hessian pass has checked the last iterate
            eta_range = compute_eta_range(objective, result.coef)
            if self.domain.get_distance(eta_range) < min_distance:
                return None
        has_stalled = not (result.converged or result.separated) and len(result.history) < settings.max_iter
        return None if has_stalled else result

    def _choose_first_barrier(self, objective: DataObjective) -> float:
        """Return a barrier worth one pseudo-observation per coefficient, which moves the fit by a standard error."""
        family, mean = objective.family, self.domain.central_mean
        information = objective.weight_sum * family.get_loss_scale(mean)
        if family.has_dispersion:
            information /= estimate_null_dispersion(objective, mean) or 1.0
        return min(objective.size / information, _MAX_BARRIER)

    def _solve_stage(self, objective: BarrierObjective, penalty: Penalty, start: SolverResult | None) -> SolverResult:
        logger.debug("barrier stage: barrier=%.3g", objective.barrier)
        # A lasso's cached loss and Hessian are those of another barrier.
        return self.stage_solver.solve(objective, penalty, start and start._replace(cache=None))

    def _follow_central_path(self, objective: DataObjective, penalty: Penalty) -> SolverResult:
        """The first stage gives the smoothing parameters and the standard errors, and the last the coefficients."""
        keeps_structure = penalty.nonsmooth_part is None or should_keep_structure(objective, objective.size)
        dense_size = objective.dense_size if keeps_structure else objective.size
        if dense_size > MAX_FEATURES_FOR_HESSIAN:
            raise ValueError(
                f"the fit of {_describe_link(objective)} reaches the boundary of the valid means, where it needs a "
                f"Hessian of at most {MAX_FEATURES_FOR_HESSIAN:,} features (got {dense_size:,}); "
                f'use link="{objective.family.default_link}"'
            )
        first_objective = BarrierObjective.from_objective(objective, self.domain, self._choose_first_barrier(objective))
        start = self.first_stage or self._solve_larger_barriers(first_objective, penalty)
        first_stage = self._solve_stage(first_objective, penalty, start)._replace(cache=None)
        self.first_stage = first_stage
        last_stage, self.is_on_boundary = self._reduce_barrier(first_objective, first_stage)
        if last_stage.converged and not self.is_on_boundary:
            start = last_stage._replace(quadratic_model=None, cache=None)
            interior = self.stage_solver.solve(objective, first_stage.penalty.with_fixed_smoothing(), start)
            if interior.converged and self.domain.contains(compute_eta_range(objective, interior.coef)):
                return interior._replace(penalty=first_stage.penalty)
        return _remove_barrier(objective, last_stage, first_objective, first_stage)

    def _solve_larger_barriers(self, objective: BarrierObjective, penalty: Penalty) -> SolverResult | None:
        """Return a start for the first stage. From the constant model, a small barrier needs many short steps."""
        barrier = _MAX_BARRIER
        result = None
        while barrier > math.sqrt(_BARRIER_REDUCTION) * objective.barrier:
            result = self._solve_stage(replace(objective, barrier=barrier), penalty, result)
            barrier /= _BARRIER_REDUCTION
        return result

    def _reduce_barrier(self, objective: BarrierObjective, result: SolverResult) -> tuple[SolverResult, bool]:
        """Return the last stage's result, and whether a constraint is active there."""
        penalty = result.penalty.with_fixed_smoothing()
        eta_range = compute_eta_range(objective, result.coef)
        distance = self.domain.get_distance(eta_range)
        is_active = distance < _MIN_SWITCH_DISTANCE  # until two stages can be compared
        while result.converged and objective.barrier > _MIN_BARRIER:
            min_eta, max_eta = eta_range
            margin = min(min_eta - self.domain.low, self.domain.high - max_eta)
            rounding_scale = max(abs(min_eta), abs(max_eta), abs(self.domain.central_eta))
            if margin < _BARRIER_REDUCTION * _MIN_RELATIVE_DISTANCE * rounding_scale:
                break
            objective = replace(objective, barrier=objective.barrier / _BARRIER_REDUCTION)
            next_result = self._solve_stage(objective, penalty, result)
            eta_range = compute_eta_range(objective, next_result.coef)
            if not self.domain.contains(eta_range):  # the solver's last step is within its tolerance, but unchecked
                break
            next_distance = self.domain.get_distance(eta_range)
            is_active = next_distance < _ACTIVE_DISTANCE_RATIO * distance
            result = next_result
            distance = next_distance
        return result, is_active
