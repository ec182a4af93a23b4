"""Penalised least squares in closed form: one pass, and more only where rounding error requires them.

The extra passes are iterative refinement. See Björck (1996), Numerical Methods for Least Squares Problems.
"""

from dataclasses import replace

import numpy as np
from numpy import ndarray as Array

from ..linalg.factorization import ACCURATE_RTOL, EPSILON, MAX_UNREFINED_CONDITION, Factorization
from ..objective.conditioning import needs_qr
from ..objective.data_objective import DataObjective
from ..objective.quadratic_model import NEWTON_STEP_RTOL, QuadraticModel
from .hyperparameter_optimizer import log_update
from .penalties import NewtonStep, Penalty, Smoothing
from .penalties.shapes import ConstrainedPenalty, ShapeConstraints
from .reparameterization import Reparameterization
from .state import SolverResult, logger

# A loss below this fraction of the initial one is a difference of large numbers, and is recomputed from the rows.
_MIN_LOSS_FRACTION = 1e-10
_MIN_LOSS_FRACTION_IN_MEMORY = 1e-6  # where a pass is cheap
_MAX_REFINEMENT_COUNT = 5
_REFINED_DECREMENT = 1e-26  # relative to the initial loss: 13 digits of η
_MAX_DOUBLE_DOUBLE_FEATURES = 512  # converting more coefficients in rational arithmetic is too slow
_MAX_DOUBLE_DOUBLE_STEPS = 3
_MAX_DOUBLE_DOUBLE_MAGNITUDE = 1e200  # double-double products of larger coefficients may overflow
_MAX_HARMLESS_CONDITION = 100  # the error estimate grows in proportion to any condition number above this
_MAX_SMALL_DATA_ROWS = 256
# The rounding error of a coefficient, in ulps, that is accepted without refinement in double-double. On more rows the
# limit is higher, since a pass costs more and some coefficient is always small by chance.
_MAX_SMALL_DATA_ULPS = 30
_MAX_LARGE_DATA_ULPS = 3e3
_MAX_ULPS_PER_ROW = 30
_MAX_ONE_STEP_ERROR = 1e14  # ulps times the condition number; above it, one refinement leaves an error


def solve_least_squares(
    objective: DataObjective,
    quadratic_models: list[QuadraticModel],
    penalty: Penalty,
    reparameterization: Reparameterization,
) -> list[SolverResult]:
    """Return the minimum of each output's quadratic model plus the penalty, subject to any shape constraints.

    The models share their Hessian, so under fixed smoothing parameters they share one factorisation too.
    """
    constraints = ShapeConstraints.from_objective(objective)
    results: list[SolverResult] = []
    for output, model in enumerate(quadratic_models):
        if not model.loss < np.inf:
            raise ValueError(f"the sum of squares overflows (got {model.loss}); rescale y or sample_weight")
        output_objective = objective.select_output(output)
        shared_factorization = results[0].factorization if results else None
        step = _solve_subproblem(penalty.with_output(output), model, shared_factorization)
        is_new = step.factorization is not shared_factorization
        if is_new and needs_qr(output_objective, model, step.penalty.quadratic_part, step.factorization):
            points = np.array([model.expansion_point for model in quadratic_models])
            qr_models = objective.compute_quadratic_models(points, use_qr=True)
            return solve_least_squares(objective, qr_models, penalty, reparameterization)
        result = _refine_solution(output_objective, model, step, reparameterization)
        results.append(result if constraints is None else _project_solution(result, constraints))
        logger.debug("least squares: output %d, objective=%.12g", output, results[-1].history[-1])
    return results


def _solve_subproblem(penalty: Penalty, model: QuadraticModel, factorization: Factorization | None) -> NewtonStep:
    """Update any smoothing parameters, and return the Newton step. The model is exact, so one update is final."""
    optimizer = penalty.smoothing_optimizer
    if optimizer is None:
        return penalty.solve_subproblem(model, factorization)
    update = optimizer.update(penalty, model)
    log_update(optimizer.name, 1, update)
    return update.value


def _refine_solution(
    objective: DataObjective, initial_model: QuadraticModel, step: NewtonStep, reparameterization: Reparameterization
) -> SolverResult:
    penalty, factorization = step.penalty, step.factorization
    model = _refine_in_double(objective, initial_model, step)
    coef_low_part = None
    if penalty.quadratic_part.strengths is None:
        step_count = _count_double_double_steps(
            objective, reparameterization, model.expansion_point, factorization, initial_model.pearson_chi2
        )
        if step_count:
            model, coef_low_part = _refine_in_double_double(objective, model, factorization, step_count)
    coef = model.expansion_point
    loss = max(model.loss, 0.0)
    history = [loss + penalty.evaluate(coef)]
    has_smoothing_converged = not isinstance(penalty, Smoothing) or penalty.estimator.has_converged
    return SolverResult(
        coef,
        loss,
        penalty,
        history,
        converged=factorization.has_converged and has_smoothing_converged,
        quadratic_model=model,
        factorization=factorization,
        coef_low_part=coef_low_part,
    )


def _refine_in_double(objective: DataObjective, initial_model: QuadraticModel, step: NewtonStep) -> QuadraticModel:
    """Return the model about its penalised minimum. Gradient passes correct cancellation and ill-conditioning."""
    model = initial_model.shift_to(initial_model.expansion_point + step.direction)
    if not step.factorization.is_direct:  # `step` has the relative error NEWTON_STEP_RTOL; reduce it to ACCURATE_RTOL
        rtol = ACCURATE_RTOL / NEWTON_STEP_RTOL
        direction, _ = model.compute_newton_step(step.factorization, step.penalty.quadratic_part, rtol)
        model = model.shift_to(model.expansion_point + direction)
    min_fraction = _MIN_LOSS_FRACTION_IN_MEMORY if objective.is_in_memory else _MIN_LOSS_FRACTION
    has_cancelled = model.loss < min_fraction * initial_model.loss
    condition = step.factorization.condition
    # A solution from the QR residual has neither cancellation nor a squared condition number.
    has_qr_residual = initial_model.projected_residual is not None
    if has_qr_residual or not (has_cancelled or condition > MAX_UNREFINED_CONDITION):
        return model
    penalty = step.penalty.with_fixed_smoothing()
    for _ in range(_MAX_REFINEMENT_COUNT):
        model = objective.update_gradient(model, model.expansion_point, is_exact=True)
        step = penalty.solve_subproblem(model, step.factorization)
        model = model.shift_to(model.expansion_point + step.direction)
        # Each step multiplies the error by about ε times the condition number.
        if step.decrement * (EPSILON * condition) ** 2 <= _REFINED_DECREMENT * initial_model.loss:
            break
    return model


def _count_double_double_steps(
    objective: DataObjective,
    reparameterization: Reparameterization,
    coef: Array,
    factorization: Factorization,
    sum_of_squares: float,
) -> int:
    """Return the number of refinement steps: 0, unless converting `coef` to the user's would lose digits."""
    is_supported = objective.supports_double_double and len(coef) <= _MAX_DOUBLE_DOUBLE_FEATURES
    if not is_supported or factorization.nullity:
        return 0
    variances = factorization.compute_inverse_diagonal()
    # Each coefficient's rounding error is about ε times its entry in `errors`.
    errors = reparameterization.compute_magnitudes(np.abs(coef) + np.sqrt(variances * sum_of_squares))
    errors *= max(1.0, min(factorization.condition, MAX_UNREFINED_CONDITION) / _MAX_HARMLESS_CONDITION)
    magnitudes = np.abs(reparameterization.to_coefficients(coef))
    if objective.is_in_memory and objective.row_count <= _MAX_SMALL_DATA_ROWS:
        max_ulps: float = _MAX_SMALL_DATA_ULPS
    else:
        max_ulps = max(_MAX_LARGE_DATA_ULPS, _MAX_ULPS_PER_ROW * objective.row_count)
    would_overflow = not (errors < _MAX_DOUBLE_DOUBLE_MAGNITUDE).all()
    if would_overflow or (errors <= max_ulps * magnitudes).all():
        return 0
    is_one_step_sufficient = (errors * factorization.condition <= _MAX_ONE_STEP_ERROR * magnitudes).all()
    return 1 if is_one_step_sufficient or not objective.is_in_memory else _MAX_DOUBLE_DOUBLE_STEPS


def _refine_in_double_double(
    objective: DataObjective, model: QuadraticModel, factorization: Factorization, step_count: int
) -> tuple[QuadraticModel, Array]:
    """Return the model about the high word of the refined coefficients, and their low word."""
    high = model.expansion_point
    low = np.zeros_like(high)
    loss = model.loss
    for _ in range(step_count):
        loss, gradient = objective.compute_double_double_gradient(high, low)
        correction = factorization @ gradient
        loss -= 0.5 * float(correction @ gradient)
        low = low - correction
        # Dekker's fast two-sum renormalises the two words.
        total = high + low
        low = low - (total - high)
        high = total
    model = model.shift_to(high)
    pearson_chi2 = 2 * loss if model.r_factor is None else model.pearson_chi2
    return replace(model, loss=loss, pearson_chi2=pearson_chi2), low


def _project_solution(result: SolverResult, constraints: ShapeConstraints) -> SolverResult:
    """For a quadratic objective, the projection in the Hessian's metric is the constrained minimum."""
    assert result.quadratic_model is not None and result.factorization is not None
    if constraints.is_feasible(result.coef):
        return result
    penalty = ConstrainedPenalty(result.penalty, constraints)
    coef = penalty.project_minimum(result.quadratic_model, result.coef, result.factorization)
    model = result.quadratic_model.shift_to(coef)
    history = [model.loss + result.penalty.evaluate(coef)]
    loss = max(model.loss, 0)
    return result._replace(coef=coef, loss=loss, history=history, quadratic_model=model, coef_low_part=None)
