"""The entry point of every iterative fit."""

from dataclasses import replace

from numpy import ndarray as Array

from ..families import Family
from ..objective.boundary import Domain, compute_eta_range
from ..objective.data_objective import DataObjective
from .barrier import BarrierSolver, find_valid_start
from .dispatch import CoefficientSolver
from .hyperparameters.nuisance import fit_with_nuisance
from .hyperparameters.scale_variance import fit_with_variance_correction, needs_variance_correction
from .loop import run_newton_loop
from .penalties import Penalty
from .penalties.shapes import ShapeConstraints
from .state import NEWTON_METHODS, Callback, SolverResult, SolverSettings

_SAMPLE_SETTINGS = SolverSettings(tol=1e-4, max_iter=30)  # for the first estimates of nuisance parameters
# A quantile's loss scale multiplies `tol` by 1,000, so with a larger `tol` Newton's method would accept any start.
_MAX_QUANTILE_TOL = 1e-6


def minimize(
    objective: DataObjective,
    penalty: Penalty,
    settings: SolverSettings,
    origin: Array,
    *,
    initial_coef: Array | None = None,
    previous: SolverResult | None = None,
    callback: Callback | None = None,
) -> SolverResult:
    """Minimise the loss plus the penalty for one output, and estimate their hyperparameters.

    The solution meets the bases' shape constraints, and has a valid mean on every row.

    Parameters
    ----------
    objective : DataObjective
    penalty : Penalty
        The penalty on all `objective.size` coefficients.
    settings : SolverSettings
    origin : ndarray of shape (objective.size,)
        The coefficients of approximately the best constant model. It is the default start.
    initial_coef : ndarray of shape (objective.size,), optional
        Another start. Newton's method uses it only if its value is lower than the origin's.
    previous : SolverResult, optional
        The result under a similar penalty. It replaces `initial_coef`, and its Hessian and nuisance parameters are
        reused.
    callback : callable, optional
        Called with the coefficients after each iteration.
    """
    family = objective.family
    penalty = penalty.with_output(objective.output)
    if previous is not None and previous.origin is not None:
        origin = previous.origin
    solver = CoefficientSolver(
        _limit_tolerance(settings, family),
        origin,
        initial_coef,
        ShapeConstraints.from_objective(objective),
        callback,
        uses_irls=penalty.estimates_smoothing and family.with_irls_hessian() is not None,
    )
    domain = Domain.from_objective(objective)
    if domain is not None:
        return _minimize_in_domain(objective, penalty, solver, previous, domain)

    if family.needs_profile_likelihood:
        sample_solver = _build_sample_solver(solver, family)
        result = fit_with_nuisance(objective, penalty, solver, sample_solver, origin, previous)
    elif needs_variance_correction(objective, penalty):
        result = fit_with_variance_correction(objective, penalty, solver, origin, previous)
    elif solver.constraints is not None:
        result = solver.solve(objective, penalty, previous)
    else:
        result = run_newton_loop(solver.build_step_rule(objective, penalty, previous))
    # The likelihood is unbounded if σ can fall to 0 at rows that the mean interpolates, so no optimum exists.
    if family.has_scale_predictor and objective.has_collapsed_scale(result.coef, result.quadratic_model):
        result = result._replace(converged=False)
    return result._replace(is_reweighted=solver.uses_irls)


def _limit_tolerance(settings: SolverSettings, family: Family) -> SolverSettings:
    if family.has_bandwidth and settings.method in NEWTON_METHODS:
        return settings._replace(tol=min(settings.tol, _MAX_QUANTILE_TOL))
    return settings


def _build_sample_solver(solver: CoefficientSolver, family: Family) -> CoefficientSolver | None:
    if solver.settings.method not in NEWTON_METHODS:
        return None
    return CoefficientSolver(_limit_tolerance(_SAMPLE_SETTINGS, family), solver.origin)


def _minimize_in_domain(
    objective: DataObjective, penalty: Penalty, solver: CoefficientSolver, previous: SolverResult | None, domain: Domain
) -> SolverResult:
    """Minimise for a link whose mean is valid only in `domain`. If the origin is outside it, replace the origin."""
    try:
        result = _solve_with_barrier(objective, penalty, solver, previous, domain)
    except ValueError:
        # Checking the origin beforehand would cost every fit a pass.
        if domain.contains(compute_eta_range(objective, solver.origin)):
            raise
        solver = replace(solver, origin=find_valid_start(objective, domain, solver.origin))
        result = _solve_with_barrier(objective, penalty, solver, previous, domain)
    return result._replace(origin=solver.origin)


def _solve_with_barrier(
    objective: DataObjective,
    penalty: Penalty,
    interior_solver: CoefficientSolver,
    previous: SolverResult | None,
    domain: Domain,
) -> SolverResult:
    solver = BarrierSolver(interior_solver, domain)
    if objective.family.needs_profile_likelihood:
        interior_sample_solver = _build_sample_solver(interior_solver, objective.family)
        sample_solver = interior_sample_solver and BarrierSolver(interior_sample_solver, domain)
        result = fit_with_nuisance(objective, penalty, solver, sample_solver, interior_solver.origin, previous)
    else:
        result = solver.solve(objective, penalty, previous)
    messages = filter(None, (solver.describe_boundary(objective), result.boundary_warning))
    return result._replace(boundary_warning="; also, ".join(messages) or None)
