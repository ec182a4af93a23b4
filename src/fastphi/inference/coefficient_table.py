"""The individually interpretable coefficients: those of parametric terms, and a family's joint parameters."""

import math
from typing import NamedTuple

import numpy as np
import scipy  # which loads scipy.sparse only when it is used
from numpy import ndarray as Array

from ..bases.base import concatenate_bases, format_column_name, list_summands
from ..bases.categorical import format_level
from ..engine.grouping import MANY_LEVELS
from ..fitting.covariance_factor import CovarianceFactor
from .decomposition import Effect
from .effects import Effects, get_reference_level
from .random_effects import has_variance_component
from .submodel import build_intercept_row


class CoefficientRow(NamedTuple):
    name: str
    estimate: float
    stderr: float  # NaN if the model has no standard errors, or the data do not determine it


def list_coefficients(effects: Effects, output: int) -> list[CoefficientRow]:
    """Return the intercept and the coefficients of the parametric terms, except those of many levels.

    A category with a reference level is listed as contrasts with that level. The intercept is then the *baseline*: the
    fitted intercept plus the coefficients of all reference levels.
    """
    inference = effects.inference
    layout = effects.result.layout
    coef = inference.coef.reshape(layout.feature_count, -1)[:, output]
    stderr = np.full(layout.feature_count, np.nan)
    if inference.has_standard_errors:
        stderr = inference.stderr.reshape(layout.feature_count, -1)[:, output]

    listed_effects = [effect for effect in _list_parametric_effects(effects) if not _has_many_levels(effect, effects)]
    names = _get_names(effects, listed_effects)
    rows = []
    for effect in listed_effects:
        if get_reference_level(effect) is None:
            positions = np.sort(layout.positions[effect.features])
            rows += [CoefficientRow(names[index], coef[index], stderr[index]) for index in positions]
        else:
            rows += _list_contrasts(effects, effect, output)

    if inference.family.absorbs_intercept:
        return rows
    if _list_reference_features(effects):
        rows.insert(0, _estimate_baseline(effects, output))
    elif layout.has_intercept:
        rows.insert(0, CoefficientRow("intercept", coef[0], stderr[0]))
    return rows


def count_unlisted_coefficients(effects: Effects) -> int:
    """Return the number of coefficients that `list_coefficients` omits because their terms have many levels."""
    return sum(
        len(effect.features) for effect in _list_parametric_effects(effects) if _has_many_levels(effect, effects)
    )


def _has_many_levels(effect: Effect, effects: Effects) -> bool:
    return effects.result.layout.terms[effect.term_index].definition.level_count > MANY_LEVELS


def _get_names(effects: Effects, listed_effects: list[Effect]) -> dict[int, str]:
    """Map at least these effects' indices in `coef` to their names, without naming the levels of a large category."""
    layout = effects.result.layout
    is_listed = np.zeros(layout.feature_count, bool)
    for effect in listed_effects:
        is_listed[layout.positions[effect.features]] = True
    summands = []
    indices: list[int] = []
    start = int(layout.has_intercept)
    for summand in list_summands(effects.result.specification.basis):
        stop = start + summand.size
        if summand.size <= MANY_LEVELS or is_listed[start:stop].any():
            summands.append(summand)
            indices += range(start, stop)
        start = stop
    return dict(zip(indices, concatenate_bases(summands).names, strict=True))


def list_joint_parameters(effects: Effects, output: int) -> list[CoefficientRow]:
    """Return the family parameters θ that are fitted jointly with the coefficients, such as ordinal thresholds.

    If they absorb the intercept, the model depends only on θ − η. They are then reported at the reference levels, as
    θ − baseline.
    """
    inference = effects.inference
    estimate = effects.result.estimates[output]
    parameters = inference.fitted_families[output].get_joint_parameters()
    if not parameters:
        return []
    baseline = 0.0
    baseline_row = np.zeros(effects.result.layout.feature_count)
    if inference.family.absorbs_intercept and _list_reference_features(effects):
        baseline, baseline_row = _compute_baseline(effects, output)

    errors = [math.nan] * len(parameters)
    if (
        inference.has_standard_errors
        and estimate.covariance is not None
        and estimate.joint_parameter_factor is not None
    ):
        factor = _stack_factors(estimate.covariance, estimate.joint_parameter_factor)
        contrasts = np.hstack([np.tile(-baseline_row, (len(parameters), 1)), np.eye(len(parameters))])
        errors = _compute_contrast_errors(factor, contrasts, inference.compute_dispersions()[output])
    return [
        CoefficientRow(name, value - baseline, error)
        for (name, value), error in zip(parameters.items(), errors, strict=True)
    ]


def _list_parametric_effects(effects: Effects) -> list[Effect]:
    return [
        effect
        for effect in effects.by_label.values()
        if all(atom.is_parametric for atom in effect.term.atoms) and not has_variance_component(effect, effects.result)
    ]


def _list_reference_features(effects: Effects) -> list[int]:
    """The index of each reference level among the fitted coefficients."""
    return [
        effect.features[effect.term.atoms[0].levels.index(get_reference_level(effect))]
        for effect in _list_parametric_effects(effects)
        if get_reference_level(effect) is not None
    ]


def _list_contrasts(effects: Effects, effect: Effect, output: int) -> list[CoefficientRow]:
    (atom,) = effect.term.atoms
    reference = get_reference_level(effect)
    values, variances = effects.evaluate(effect, effects.build_grid(effect, effects.build_grid_axes(effect.term)))
    errors = np.full(values.shape[1], np.nan)
    if variances is not None:
        errors = np.sqrt(variances[output] * effects.inference.compute_dispersions()[output])
    column_name = format_column_name(atom.keys[0])
    return [
        CoefficientRow(f"{column_name}={format_level(level)} vs {reference}", value, error)
        for level, value, error in zip(atom.levels, values[output], errors, strict=False)  # without the unseen level
        if level != reference
    ]


def _compute_baseline(effects: Effects, output: int) -> tuple[float, Array]:
    """Return the baseline, and the row r such that its variance is ‖r·F‖² for the covariance factor F."""
    result = effects.result
    row = build_intercept_row(result)
    row[_list_reference_features(effects)] = 1
    baseline = effects.inference.coef.reshape(len(row), -1)[result.layout.positions, output] @ row
    # The covariance factor is of the solver's coefficients, before reparameterization and centring.
    if result.reparameterization.terms:
        row = row @ result.reparameterization.matrix
    covariance = result.estimates[output].covariance
    centring = result.centring if covariance is None else covariance.get_pending_centring(result.centring)
    return baseline, centring.apply_transpose(row)


def _estimate_baseline(effects: Effects, output: int) -> CoefficientRow:
    inference = effects.inference
    baseline, row = _compute_baseline(effects, output)
    if not inference.has_standard_errors:
        return CoefficientRow("intercept", baseline, math.nan)
    factor = inference.get_covariance_factors()[output]
    (error,) = _compute_contrast_errors(factor, row[None], inference.compute_dispersions()[output])
    return CoefficientRow("intercept", baseline, error)


def _compute_contrast_errors(factor: CovarianceFactor, contrasts: Array, dispersion: float) -> list[float]:
    """The standard error of each row of `contrasts` times the coefficients; NaN if the data do not determine it."""
    variances = factor.compute_row_variances(contrasts)
    return np.sqrt(dispersion * np.where(np.isfinite(variances), variances, np.nan)).tolist()


def _stack_factors(first: CovarianceFactor, second: CovarianceFactor) -> CovarianceFactor:
    """The factor of the joint covariance of two vectors whose factors share their columns."""
    sparse_factors = [scipy.sparse.csr_array(factor.sparse_factor) for factor in (first, second)]
    return CovarianceFactor(
        dense_factor=np.vstack([first.dense_factor, second.dense_factor]),
        sparse_factor=scipy.sparse.vstack(sparse_factors, "csr"),
        null_space=np.vstack([first.null_space, second.null_space]),
        scales=np.concatenate([first.scales, second.scales]),
        edf=np.concatenate([first.edf, second.edf]),
    )
