"""The steps of a fit, from a specification and a source to a `FitResult`."""

import logging
from functools import partial
from typing import Any

from numpy import ndarray as Array

from ..checks import check_finite_array
from ..engine.threads import limit_blas_threads
from ..solvers import SolverSettings
from ..sources import Source
from .context import FitContext, prepare_fit
from .diagnostics import diagnose_fit, diagnose_row_count
from .dual_ridge import fit_dual_ridge
from .fallback import Fallback, penalize_features
from .result import FitResult
from .result_builder import build_result
from .separated_levels import screen_levels
from .smoothing_penalty import SmoothingMethod
from .solving import Callback, solve_closed_form, solve_iteratively, to_user_coef
from .specification import Specification
from .strategy import select_strategy
from .warm_start import WarmStart

_logger = logging.getLogger("fastphi")


def fit_model(
    specification: Specification,
    source: Source,
    settings: SolverSettings,
    *,
    start: Any = None,
    callback: Callback | None = None,
    warm_start: WarmStart | None = None,
    smoothing_method: SmoothingMethod = "reml",
) -> FitResult:
    """Fit the specification to the source. The caller emits the result's warnings.

    The loop runs once, unless `penalty` was None and the data leave some features undetermined. Each further attempt
    penalises more of them. The rows of separated levels of a large fixed category are excluded from every attempt.

    Parameters
    ----------
    start, callback
        As for `fastphi.fit`.
    warm_start
        Initial coefficients and smoothing parameters from a fit of similar terms.
    smoothing_method
        The estimator of the smoothing parameters, if there are any.
    """
    fallbacks: list[Fallback] = []
    has_fixed_step = settings.step is not None
    select_fit_strategy = partial(select_strategy, has_fixed_step=has_fixed_step, smoothing_method=smoothing_method)
    with limit_blas_threads():
        context = prepare_fit(specification, source, select_fit_strategy(specification, source))
        specification, separated_levels = screen_levels(context)
        context.specification = specification
        if separated_levels is not None:
            source = separated_levels.exclude_rows()
            context = prepare_fit(specification, source, context.strategy)

        while True:
            strategy = context.strategy
            initial_coefs = None if start is None else _convert_start(start, context)

            # `fit_dual_ridge` returns None if the ridge is too weak for the dual form to be accurate.
            result = fit_dual_ridge(context) if strategy.method == "dual_ridge" else None
            if result is not None:
                break

            diagnosis = diagnose_row_count(context)
            if diagnosis is None:
                if strategy.method == "iterative":
                    solve_iteratively(
                        context, settings, initial_coefs=initial_coefs, warm_start=warm_start, callback=callback
                    )
                else:
                    solve_closed_form(context, warm_start)
                diagnosis = diagnose_fit(context, fallbacks, settings.max_iter)
            if diagnosis.fallback is None:
                result = build_result(context, diagnosis.warnings)
                break

            _logger.debug("refitting with a penalty, since %s", diagnosis.fallback.reason)
            fallbacks.append(diagnosis.fallback)
            specification = penalize_features(specification, diagnosis.fallback.features)
            context = prepare_fit(specification, source, select_fit_strategy(specification, source))

        if separated_levels is not None:
            result = separated_levels.complete_result(result)

    if callback is not None and strategy.method != "iterative":  # a direct solve counts as one iteration
        callback(to_user_coef(specification, result.reparameterization, result.coef))
    return result


def _convert_start(start: Any, context: FitContext) -> Array:
    """Validate the user's `start`, and return it as (outputs, features) in the layout's order and coordinates."""
    specification = context.specification
    feature_count = context.layout.feature_count
    output_count = specification.family.get_output_count(len(context.training_summary.target_ranges))
    shape = (feature_count,) if specification.has_vector_target else (feature_count, output_count)
    user_coef = check_finite_array("start", start, shape).reshape(feature_count, -1)
    return context.reparameterization.from_coefficients(user_coef[context.layout.positions]).T
