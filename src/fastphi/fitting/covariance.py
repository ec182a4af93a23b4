"""Estimators of the covariance of the coefficients. `Strategy.covariance_estimator` names the one that a fit uses.

An estimator takes the objective, with its fitted family, and the solver's result. It returns that result with a
`factorization` whose inverse is the covariance at dispersion 1. A result without a Hessian is returned unchanged.
"""

import math
from collections.abc import Callable

from ..objective.data_objective import DataObjective
from ..solvers import SolverResult
from ..sources.weights import WeightSummary
from .sandwich import apply_quantile_sandwich, apply_student_sandwich

type CovarianceEstimator = Callable[[DataObjective, SolverResult], SolverResult]

_LOG_MEAN_ROUNDOFF = 1e-9  # the rounding error of the log of a mean of the weights


def estimate_fisher_covariance(objective: DataObjective, solution: SolverResult) -> SolverResult:
    """Invert Fisher's information plus the penalty. It takes one pass, unless the solver used that information."""
    solver_model = solution.quadratic_model
    has_expected_hessian = objective.family.has_canonical_hessian or objective.uses_fisher_scoring
    if solver_model is None or (has_expected_hessian and not solution.is_reweighted):
        return solution
    model = objective.compute_quadratic_model(
        solution.coef, use_qr=solver_model.r_factor is not None, use_expected_hessian=True
    )
    step = solution.penalty.with_fixed_smoothing().solve_subproblem(model)
    return solution._replace(quadratic_model=model, factorization=step.factorization)


def estimate_quantile_covariance(objective: DataObjective, solution: SolverResult) -> SolverResult:
    """Use Powell's sandwich. Where that is not possible, keep the Hessian of the smoothed pinball loss."""
    return apply_quantile_sandwich(objective, solution) if _supports_sandwich(solution) else solution


def estimate_student_covariance(objective: DataObjective, solution: SolverResult) -> SolverResult:
    """Use the empirical sandwich under unequal precision weights, with which the loss is not a log-likelihood."""
    if _supports_sandwich(solution) and _has_unequal_precisions(objective.source.get_summary().weight_summary):
        return apply_student_sandwich(objective, solution)
    return estimate_fisher_covariance(objective, solution)


COVARIANCE_ESTIMATORS: frozendict[str, CovarianceEstimator] = frozendict(
    fisher=estimate_fisher_covariance,
    quantile=estimate_quantile_covariance,
    student=estimate_student_covariance,
)


def _supports_sandwich(solution: SolverResult) -> bool:
    """Return whether the solution has a dense Hessian. A sandwich cannot keep the sparsity of a large category."""
    model = solution.quadratic_model
    return model is not None and solution.factorization is not None and model.hessian.is_dense


def _has_unequal_precisions(weight_summary: WeightSummary) -> bool:
    """Return whether the precision weights differ, in which case their geometric mean is below their mean."""
    log_geometric_mean = weight_summary.log_total / weight_summary.observation_count
    return math.log(weight_summary.mean_precision) - log_geometric_mean > _LOG_MEAN_ROUNDOFF
