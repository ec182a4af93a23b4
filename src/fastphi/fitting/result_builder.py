"""The last step of a fit: turn a solved context into a `FitResult`."""

import operator
from dataclasses import replace

from ..objective.data_objective import DataObjective
from ..solvers import SolverResult
from .context import FitContext
from .covariance_factor import Centring
from .fit_warnings import FitWarning
from .null_model import compute_deviance_explained, has_fixed_null_model
from .output_factors import OutputFactors, build_covariance_factors
from .result import Estimate, FitResult
from .term_statistics import compute_term_statistics


def build_result(context: FitContext, warnings: tuple[FitWarning, ...] = ()) -> FitResult:
    first_solution = context.solutions[0]
    constant_terms = first_solution.penalty.constant_terms if context.strategy.centres_terms else ()
    centring = Centring(constant_terms, context.feature_statistics.means)

    covariances = build_covariance_factors(context, centring)
    estimates = []
    history = [context.training_summary.loss_constant]
    for output, solution in enumerate(context.solutions):
        estimates.append(_build_estimate(context, output, centring, covariances[output]))
        history = _add_histories(history, solution.history)

    secondary_results = map(build_result, context.secondary_contexts)
    return FitResult(
        context.specification,
        context.reparameterization,
        context.training_summary,
        context.feature_statistics,
        centring,
        estimates,
        history,
        context.converged,
        next(secondary_results, None),
        warnings,
    )


def _build_estimate(context: FitContext, output: int, centring: Centring, factors: OutputFactors) -> Estimate:
    covariance, joint_parameter_factor = factors
    edf = covariance.edf if covariance is not None and context.specification.is_smoothed else None
    solution = context.solutions[output]
    objective = context.target_objectives[0 if context.specification.family.has_class_outputs else output]
    model = solution.quadratic_model
    return Estimate(
        coef=centring(solution.coef),
        coef_low_part=solution.coef_low_part,
        loss=solution.loss,
        pearson_chi2=2 * solution.loss if model is None or objective.family.is_least_squares else model.pearson_chi2,
        covariance=covariance,
        quadratic_model=model,
        term_statistics=compute_term_statistics(objective, solution, edf),
        family=solution.family,
        log_likelihood=_compute_log_likelihood(context, output),
        deviance_explained=_compute_deviance_explained(context, objective, solution),
        joint_parameter_factor=joint_parameter_factor,
    )


def _compute_log_likelihood(context: FitContext, output: int) -> float | None:
    """Return None if the log-likelihood follows from the loss."""
    solution = context.solutions[output]
    statistics = context.feature_statistics.likelihood_statistics
    if statistics is None:
        return solution.log_likelihood
    weight_summary = context.training_summary.weight_summary
    family = context.specification.family
    return float(family.compute_fitted_log_likelihood(solution.loss, statistics[output], weight_summary))


def _compute_deviance_explained(context: FitContext, objective: DataObjective, solution: SolverResult) -> float | None:
    """Return None if the null loss is in the feature statistics, or follows from the least-squares Gram matrix."""
    family = objective.family
    if context.strategy.method != "iterative" or not family.has_deviance:
        return solution.deviance_explained
    lacks_gram_matrix = family.is_least_squares and solution.quadratic_model is None
    if has_fixed_null_model(objective) and not lacks_gram_matrix:
        return None
    statistics = context.feature_statistics
    return compute_deviance_explained(
        replace(objective, family=solution.family or family),
        solution.loss,
        statistics.get_saturated_loss(objective.output),
        float(statistics.means @ solution.coef),
    )


def _add_histories(first: list[float], second: list[float]) -> list[float]:
    """Add two histories of the objective. The shorter one stays at its last value."""
    length_difference = len(first) - len(second)  # a list times a negative number is empty
    first = first + first[-1:] * -length_difference
    second = second + second[-1:] * length_difference
    return list(map(operator.add, first, second, strict=True))
