"""The second step of a fit: build the penalty, minimise the objective and estimate the covariance, for any family."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy import ndarray as Array

from ..solvers import NEWTON_METHODS, SolverResult, SolverSettings, minimize, solve_least_squares
from ..solvers.penalties import GroupLassoPenalty, Lasso, Penalty, Ridge
from ..solvers.reparameterization import Reparameterization
from .context import FitContext, TargetFit, accumulate_least_squares
from .covariance import COVARIANCE_ESTIMATORS
from .covariance_factor import Centring
from .level_start import compute_level_start
from .predictors import PredictorStack
from .smoothing_penalty import build_smoothing_penalty, get_weak_precision
from .specification import Specification
from .warm_start import WarmStart

type Callback = Callable[[Array], Any]  # the user's callback, whose argument is like `Model.coef`


def solve_iteratively(
    context: FitContext,
    settings: SolverSettings,
    *,
    initial_coefs: Array | None = None,
    previous: Sequence[SolverResult] = (),
    warm_start: WarmStart | None = None,
    callback: Callback | None = None,
) -> None:
    """Fit each column of y with `solvers.minimize`, and store the solutions in `context`.

    Parameters
    ----------
    initial_coefs
        Shape (outputs, features), in the layout's order and coordinates. By default those of `warm_start`.
    previous
        Each column's stacked solution under a similar penalty. The solver continues from it.
    warm_start
        Initial coefficients and smoothing parameters from a fit of similar terms.
    """
    specification = context.specification
    settings = settings._replace(method=specification.solver, stop_on_separation=specification.allows_fallback)
    if initial_coefs is None and warm_start is not None:
        initial_coefs = warm_start.build_initial_coefs(context.layout)

    stacks = _build_stacks(context, _build_penalty(context, warm_start))
    origins = [
        _get_origin(stack, settings, previous[target] if previous else None) for target, stack in enumerate(stacks)
    ]
    reporter = None if callback is None else _IterationReporter(callback, context, stacks, origins)

    solutions = []
    for target, (stack, origin) in enumerate(zip(stacks, origins, strict=True)):
        initial_coef = None
        if initial_coefs is not None:
            output_coefs = initial_coefs.reshape(len(stacks), -1, context.layout.feature_count)[target]
            initial_coef = stack.stack_coef(output_coefs, origin)
        elif not previous and settings.method in NEWTON_METHODS and stack.penalty.nonsmooth_part is None:
            initial_coef = compute_level_start(stack.objective, specification, origin)
        solution = minimize(
            stack.objective,
            stack.penalty,
            settings,
            origin,
            initial_coef=initial_coef,
            previous=previous[target] if previous else None,
            callback=None if reporter is None else partial(reporter.report, target),
        )
        solutions.append(solution._replace(origin=origin) if solution.origin is None else solution)
    _store_solutions(context, stacks, solutions)


def solve_closed_form(context: FitContext, warm_start: WarmStart | None = None) -> None:
    """Fit least squares under a quadratic penalty, and store the solutions in `context`."""
    objective = context.objective
    if context.quadratic_models is None:
        context.quadratic_models = accumulate_least_squares(objective, objective.source.get_summary())
    stacks = _build_stacks(context, _build_penalty(context, warm_start))
    solutions = solve_least_squares(objective, context.quadratic_models, stacks[0].penalty, context.reparameterization)
    _store_solutions(context, stacks, solutions)


def to_user_coef(specification: Specification, reparameterization: Reparameterization, coefs: Array) -> Array:
    """Convert (outputs, features) in the solver's order and coordinates to the shape and meaning of `Model.coef`."""
    user_coef = reparameterization.to_user_order(reparameterization.to_coefficients(coefs.T))
    return user_coef[:, 0] if specification.has_vector_target else user_coef


def _build_penalty(context: FitContext, warm_start: WarmStart | None) -> Penalty:
    specification = context.specification
    if isinstance(specification.penalty, Lasso):
        return GroupLassoPenalty.from_layout(context.layout, specification.penalty)
    if context.strategy.smoothing_method is None:
        ridge = Ridge.from_strength(context.reparameterization, float(specification.penalty))
        if specification.undetermined_levels is None:
            return ridge
        return ridge.with_null_prior(get_weak_precision(specification.family) * specification.undetermined_levels)
    penalty = build_smoothing_penalty(
        context.layout,
        specification,
        context.training_summary,
        context.feature_statistics,
        context.strategy.smoothing_method,
    )
    return penalty if warm_start is None else warm_start.initialize_penalty(penalty, context.layout)


def _build_stacks(context: FitContext, penalty: Penalty) -> list[PredictorStack]:
    """Return the stacked objective and penalty of each column of y, given the penalty on the main basis."""
    layouts = [context.layout]
    penalties = [penalty]
    for secondary_context in context.secondary_contexts:
        layouts.append(secondary_context.layout)
        penalties.append(_build_penalty(secondary_context, None))
    get_intercept_row = None if context.strategy.coordinates == "raw" else partial(_compute_intercept_row, context)
    return [PredictorStack(objective, layouts, penalties, get_intercept_row) for objective in context.target_objectives]


def _get_origin(stack: PredictorStack, settings: SolverSettings, previous: SolverResult | None) -> Array:
    """Return the solver's default start. Computing it can take a pass, so a path does that once."""
    if previous is not None and previous.origin is not None:
        return previous.origin
    if settings.step is not None:  # gradient descent with a fixed `step` starts at 0
        return stack.get_zero_coef()
    return stack.compute_initial_coef()


def _compute_intercept_row(context: FitContext, penalty: Penalty) -> Array:
    """Return the vector whose product with the solver's coefficients is the intercept that the user sees."""
    row = np.eye(1, context.layout.feature_count)[0]
    if context.reparameterization.terms:
        row = context.reparameterization.matrix.T @ row
    return Centring(penalty.constant_terms, context.feature_statistics.means).apply_transpose(row)


def _store_solutions(context: FitContext, stacks: list[PredictorStack], solutions: list[SolverResult]) -> None:
    """Estimate the covariance of each stacked solution, and split it among the outputs and secondary predictors."""
    estimate_covariance = COVARIANCE_ESTIMATORS[context.strategy.covariance_estimator]
    converged = all(solution.converged for solution in solutions)
    context.target_fits = []
    for predictor_context in (context, *context.secondary_contexts):
        predictor_context.solutions = []
        predictor_context.converged = converged

    for stack, solution in zip(stacks, solutions, strict=True):
        objective = stack.objective if solution.family is None else replace(stack.objective, family=solution.family)
        solution = estimate_covariance(objective, solution)
        context.target_fits.append(TargetFit(objective, solution))
        split_solutions = stack.split(solution)
        for secondary_context in reversed(context.secondary_contexts):
            secondary_context.solutions.append(split_solutions.pop())
        context.solutions.extend(split_solutions)


class _IterationReporter:
    """Passes the coefficients of all outputs to the user's callback, though one column of y is fitted at a time."""

    def __init__(
        self, callback: Callback, context: FitContext, stacks: list[PredictorStack], origins: list[Array]
    ) -> None:
        self.callback = callback
        self.context = context
        self.stacks = stacks
        # Shape (targets, outputs of one target, features).
        self.coefs = np.array([stack.unstack_coef(origin) for stack, origin in zip(stacks, origins, strict=True)])

    def report(self, target: int, stacked_coef: Array) -> None:
        self.coefs[target] = self.stacks[target].unstack_coef(stacked_coef)
        coefs = self.coefs.reshape(-1, self.context.layout.feature_count)
        self.callback(to_user_coef(self.context.specification, self.context.reparameterization, coefs))
