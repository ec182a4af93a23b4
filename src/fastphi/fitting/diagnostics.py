"""The third step of a fit: decide whether to keep it, with which warnings, or to refit with more features penalised."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy import ndarray as Array

from ..errors import BoundaryWarning, ConvergenceWarning, GapWarning, SeparationWarning
from ..solvers import NEWTON_METHODS
from .context import FitContext
from .extrapolation import ExtrapolationCheck, UnidentifiedRegion, has_flexible_atom
from .fallback import Fallback, describe_features, find_unbounded_features, mark_terms
from .fit_warnings import FitWarning
from .limits import can_store_hessian
from .smoothing_penalty import get_smoothing_error

_SEPARATION_WARNING = FitWarning(
    SeparationWarning,
    "no finite estimate exists: the features predict some targets perfectly, so coefficients grow without bound; "
    "a penalty, such as penalty=1.0, gives finite ones unless every target is the same",
)


class FitDiagnosis(NamedTuple):
    """Either the `fallback` with which to refit, or the `warnings` with which to keep the fit."""

    fallback: Fallback | None = None
    warnings: tuple[FitWarning, ...] = ()


def diagnose_row_count(context: FitContext) -> FitDiagnosis | None:
    """Return a fallback if the default's first attempt has more features than observations. It needs no solution."""
    if not context.specification.allows_fallback:
        return None
    layout = context.layout
    redundant_constant_count = max(0, sum(term.sums_to_one for term in layout.terms) - 1)
    feature_count = layout.feature_count - redundant_constant_count
    if context.specification.undetermined_levels is not None:
        feature_count -= int(context.specification.undetermined_levels.sum())
    observation_count = context.training_summary.weight_summary.observation_count
    if feature_count <= observation_count or not _can_fall_back(context):
        return None
    largest_term = max(layout.terms, key=lambda term: (len(term.positions), bool(term.atoms)))
    reason = (
        f"{observation_count:,.0f} rows cannot determine {feature_count:,} features, "
        f"such as those of {largest_term.label}"
    )
    return FitDiagnosis(Fallback(GapWarning, reason, np.ones(layout.feature_count, bool)))


def diagnose_fit(context: FitContext, fallbacks: Sequence[Fallback] = (), max_iter: int | None = None) -> FitDiagnosis:
    """Diagnose a solved context.

    `fallbacks` are those of the earlier attempts. `max_iter` is the solver's limit, or None if it has none.
    """
    can_fall_back = _can_fall_back(context)
    is_separated = any(solution.separated for solution in context.solutions)
    if is_separated:
        is_avoidable = can_fall_back and not _has_degenerate_target(context)
        fallback = _find_separation_fallback(context, is_certain=True) if is_avoidable else None
        return FitDiagnosis(fallback, _collect_warnings(context, fallbacks, _SEPARATION_WARNING))

    # An earlier attempt may have stopped before every separated coefficient had moved far.
    was_separated = any(fallback.category is SeparationWarning for fallback in fallbacks)
    fallback = _find_separation_fallback(context, is_certain=False) if was_separated else None
    if fallback is not None:
        return FitDiagnosis(fallback)

    regions: list[UnidentifiedRegion] = []
    secondary_regions: list[UnidentifiedRegion] = []
    if context.converged or can_fall_back:
        checks_range = context.converged and can_fall_back
        regions = _find_unidentified_regions(context, checks_range)
        for secondary_context in context.secondary_contexts:
            secondary_regions += _find_unidentified_regions(secondary_context, checks_range)

    iteration_count = max(len(solution.history) for solution in context.solutions)
    reached_max_iter = max_iter is not None and iteration_count >= max_iter
    if can_fall_back:
        fallback = _find_gap_fallback(context, regions, secondary_regions)
        fallback = fallback or _find_scale_fallback(context, reached_max_iter)
        if fallback is not None:
            return FitDiagnosis(fallback)

    if context.converged:
        warning = _build_gap_warning(regions + secondary_regions)
    else:
        warning = _build_convergence_warning(context, iteration_count, reached_max_iter)
    return FitDiagnosis(None, _collect_warnings(context, fallbacks, warning))


# Fallbacks.


def _can_fall_back(context: FitContext) -> bool:
    """Return whether `penalty` was None, and a smoothed refit is possible."""
    specification = context.specification
    if not specification.allows_fallback and specification.penalized_features is None:
        return False
    secondary_layouts = [secondary_context.layout for secondary_context in context.secondary_contexts]
    layouts = [context.layout] * specification.family.basis_copy_count + secondary_layouts
    return can_store_hessian(layouts) and not get_smoothing_error(specification.family, context.training_summary)


def _has_degenerate_target(context: FitContext) -> bool:
    """Return whether the first separated output is constant at an end of its range, so that no penalty bounds it."""
    objective = next(fit.objective for fit in context.target_fits if fit.solution.separated)
    return bool(objective.family.get_recession_direction(np.array(objective.mean_target)))


def _mark_unpenalized_features(context: FitContext) -> Array:
    specification = context.specification
    if specification.penalized_features is None:
        return np.full(context.layout.feature_count, specification.penalty == 0)
    return ~specification.penalized_features


def _mark_separated_features(context: FitContext) -> Array:
    """Return the mask of the unpenalised features whose coefficients have no finite estimate for some output."""
    weight_summary = context.training_summary.weight_summary
    mask = np.zeros(context.layout.feature_count, bool)
    for solution in context.solutions:
        family = solution.family or context.specification.family
        dispersion = family.get_dispersion(weight_summary) or weight_summary.mean_precision
        mask |= find_unbounded_features(context.layout, solution, dispersion)
    if context.layout.has_intercept:
        mask[0] = False
    if context.specification.undetermined_levels is not None:
        mask &= ~context.specification.undetermined_levels
    return mask & _mark_unpenalized_features(context)


def _find_separation_fallback(context: FitContext, *, is_certain: bool) -> Fallback | None:
    """Penalise the separated features. If separation `is_certain` but no feature shows it, penalise all."""
    features = _mark_separated_features(context)
    if is_certain and not features.any():
        features = _mark_unpenalized_features(context)
    if not features.any():
        return None
    reason = f"{describe_features(context.layout, features)} predicts some targets perfectly"
    return Fallback(SeparationWarning, reason, features)


def _find_unidentified_regions(context: FitContext, checks_range: bool) -> list[UnidentifiedRegion]:
    """Return the regions in which the data do not determine an unpenalised curve.

    With `checks_range`, a region without rows also counts if the fitted curve leaves the plausible range there.
    """
    first_solution = context.solutions[0]
    if first_solution.quadratic_model is None or first_solution.factorization is None:
        return []
    is_unpenalized = _mark_unpenalized_features(context)
    if not is_unpenalized.any():
        return []
    specification = context.specification
    summary = context.training_summary
    family = first_solution.family or specification.family
    check = ExtrapolationCheck(context.layout, family, summary, context.feature_statistics.means, is_unpenalized)
    coefs = [solution.coef for solution in context.solutions] if checks_range else []
    has_no_outliers = context.objective.source.get_summary().robust_ranges == summary.ranges
    has_bounded_polynomials = has_no_outliers and specification.penalty == 0
    hessian = first_solution.quadratic_model.hessian
    return list(check.find_unidentified_regions(hessian, first_solution.factorization, coefs, has_bounded_polynomials))


def _find_gap_fallback(
    context: FitContext, regions: list[UnidentifiedRegion], secondary_regions: list[UnidentifiedRegion]
) -> Fallback | None:
    """Penalise the flexible terms that have an unidentified region. A refit smooths all secondary terms."""
    reasons = [region.description for region in regions + secondary_regions if has_flexible_atom(region.term)]
    if not reasons:
        return None
    features = mark_terms(context.layout, [region.term for region in regions if has_flexible_atom(region.term)])
    if not context.converged and context.specification.family.can_separate:
        features |= _mark_separated_features(context)
    return Fallback(GapWarning, reasons[0], features)


def _find_scale_fallback(context: FitContext, reached_max_iter: bool) -> Fallback | None:
    """Penalise every curve if an unpenalised model of the scale has failed, since its likelihood is unbounded."""
    specification = context.specification
    if context.converged or not specification.family.has_scale_predictor or specification.penalty != 0:
        return None
    if reached_max_iter and specification.solver not in NEWTON_METHODS:  # a first-order method may only be slow
        return None
    reason = f"{_describe_widest_term(context.secondary_contexts[0])} lets the scale fall toward 0 at some rows"
    curves = [term for term in context.layout.terms if has_flexible_atom(term)]
    return Fallback(GapWarning, reason, mark_terms(context.layout, curves))


def _describe_widest_term(context: FitContext) -> str:
    """Return the label of the term whose coefficients span the widest range."""
    coef = context.solutions[0].coef
    terms = [term for term in context.layout.terms if term.atoms] or context.layout.terms
    # The range includes 0, unless the term's features sum to 1 and its constant is arbitrary.
    widths = [np.ptp(coef[term.features] if term.sums_to_one else np.append(coef[term.features], 0)) for term in terms]
    return terms[np.argmax(widths)].label


# Warnings.


def _build_convergence_warning(context: FitContext, iteration_count: int, reached_max_iter: bool) -> FitWarning:
    advice = "raise max_iter or tol, or add a penalty"
    if reached_max_iter:
        reason = f"reached max_iter={iteration_count}"
    else:
        reason = f"stopped making progress after {iteration_count} iterations"
        if context.specification.family.has_scale_predictor:
            advice = 'σ may be falling to 0 at rows that the mean interpolates, which penalty="auto" prevents'
    message = f'solver="{context.specification.solver}" {reason}, short of the optimum; {advice}'
    return FitWarning(ConvergenceWarning, message)


def _build_gap_warning(regions: list[UnidentifiedRegion]) -> FitWarning | None:
    if not regions:
        return None
    message = f'{regions[0].description}, so predictions there are unreliable; penalty="auto" interpolates smoothly'
    return FitWarning(GapWarning, message)


def _collect_warnings(
    context: FitContext, fallbacks: Sequence[Fallback], warning: FitWarning | None
) -> tuple[FitWarning, ...]:
    """Return one warning for all the `fallbacks`, then `warning`, then those of estimates at a boundary."""
    fit_warnings = []
    if fallbacks:
        reasons = "; ".join(fallback.reason for fallback in fallbacks)
        advice = 'penalty="auto" smooths every term, and penalty=0 gives the exact optimum'
        message = f"{reasons}, so only what is undetermined gets a penalty; {advice}"
        fit_warnings.append(FitWarning(fallbacks[0].category, message))
    if warning is not None:
        fit_warnings.append(warning)
    for solution in context.solutions:
        if solution.boundary_warning:
            fit_warnings.append(FitWarning(BoundaryWarning, solution.boundary_warning))
    return tuple(fit_warnings)
