"""The p-value of the hypothesis that a term is 0: by the fit's score tests if it is smoothed, else by Wald's test."""

import itertools
import math

import numpy as np
import scipy  # which loads scipy.sparse only when it is used
from numpy import ndarray as Array
from scipy import special

from ..engine.design_matrix import DesignMatrix
from ..engine.inputs import build_grid_chunk
from ..fitting.covariance_factor import CovarianceFactor, drop_empty_columns, sum_sparse_row_squares
from ..fitting.scores import QuadraticForm
from ..linalg.block_diagonal import sum_row_squares
from ..linalg.qr import compute_gram_root
from ..sources.chunk import Chunk
from .decomposition import Effect
from .effects import Effects
from .intervals import MIN_DISPERSION, ErrorModel
from .submodel import Submodel

_MIN_P_VALUE = 1e-300  # keeps cot(π·p) finite
_MAX_COMBINED_P_VALUE = 0.99  # cot(π·p) → −∞ as p → 1, where one test would cancel the others
# A larger exponent gains power against straight lines and loses it against all other curves. At this one, the power
# against a line is that of mgcv's test (benchmarks/reports/power.py).
_PRIOR_EXPONENT = 2.25

_MAX_WALD_FEATURES = 600  # bounds the cost of the SVD; the levels of a larger category are tested as if independent
_MAX_WALD_GRID_POINTS = 10 * _MAX_WALD_FEATURES  # a larger grid is sampled
_MAX_DENSE_COLUMNS = 10 * _MAX_WALD_FEATURES  # of a sparse covariance factor; more are reduced by its Gram matrix
_POINTS_PER_FEATURE = 4
_EXTRA_POINT_COUNT = 20  # so that a term of few features is also sampled densely
_MAX_CURVE_POINTS = 400
_SURFACE_SIDE_POINTS = 41
# Singular values below these fractions of `value_scale`, the magnitude of the effect's features, are rounding errors.
_NULL_SPACE_RTOL = 1e-7
_COVARIANCE_RTOL = 1e-9
_RANK_PER_EDF = 1.5  # under smoothing, only about this many directions for each edf carry information


def compute_p_value(effects: Effects, effect: Effect, output: int) -> float:
    """Return the p-value of the hypothesis that the effect is 0, or NaN if the data determine none of it."""
    error_model = effects.inference.error_models[output]
    forms = _get_score_forms(effects, effect, output)
    if not forms:
        is_large = len(effect.features) > _MAX_WALD_FEATURES
        compute_statistic = _compute_diagonal_wald_statistic if is_large else _compute_wald_statistic
        statistic, df = compute_statistic(effects, effect, output)
        return _compute_tail_probability(statistic / max(error_model.dispersion, MIN_DISPERSION), df, error_model)
    p_values = [_compute_form_p_value(form, error_model) for form in forms]
    if len(forms) == 1:
        return p_values[0]
    return _combine_nested_tests(np.array(p_values), np.array([form.weight_sum for form in forms]))


def _compute_tail_probability(statistic: float, df: float, error_model: ErrorModel) -> float:
    """Return the upper tail of χ², or of F if the dispersion is estimated. `statistic` is already divided by that."""
    if not df:
        return math.nan
    if error_model.residual_df == math.inf:
        return float(special.chdtrc(df, statistic))
    return float(special.fdtrc(df, error_model.residual_df, statistic / df))


def _get_score_forms(effects: Effects, effect: Effect, output: int) -> list[QuadraticForm]:
    """The score tests that the fit stored for this effect; none if it is not penalised."""
    term = effects.result.layout.terms[effect.term_index]
    numbers = effects.result.estimates[output].term_statistics[effect.term_index].score_tests
    forms = [QuadraticForm(*batch) for batch in itertools.batched(numbers, len(QuadraticForm._fields), strict=True)]
    if len(effect.features) == len(term.positions):
        return forms
    if len(term.atoms) == 1 and len(forms) == len(term.positions):  # the effect is one column of `Linear`
        return [forms[effect.features[0] - term.features.start]]
    return []


def _compute_form_p_value(form: QuadraticForm, error_model: ErrorModel) -> float:
    """Return the p-value from the shifted and scaled χ² that has the form's first three cumulants.

    This is Pearson's approximation, which is exact for equal weights. See Imhof (1961), "Computing the distribution of
    quadratic forms in normal variables".
    """
    if not form.cube_sum:
        return math.nan
    df = form.square_sum**3 / form.cube_sum**2
    deviation = form.statistic / max(error_model.dispersion, MIN_DISPERSION) - form.weight_sum
    return _compute_tail_probability(max(0, df + deviation * form.square_sum / form.cube_sum), df, error_model)


def _combine_nested_tests(p_values: Array, dfs: Array) -> float:
    """Return p such that cot(π·p) = Σ wₖ·cot(π·pₖ), with Σ wₖ = 1. Under the null, that sum is nearly standard Cauchy.

    A curve that needs j·dfs[0] directions has the prior weight j^−`_PRIOR_EXPONENT`, and wₖ is proportional to the sum
    of those weights over dfs[k − 1] < j·dfs[0] ≤ dfs[k]. See Liu and Xie (2020), "Cauchy combination test".
    """
    weights = -np.diff(special.zeta(_PRIOR_EXPONENT, 1 + np.append(0, dfs / dfs[0])))
    cotangents = 1 / np.tan(np.pi * p_values.clip(_MIN_P_VALUE, _MAX_COMBINED_P_VALUE))
    return math.atan2(1, np.average(cotangents, weights=weights)) / math.pi


def _compute_diagonal_wald_statistic(effects: Effects, effect: Effect, output: int) -> tuple[float, float]:
    """Return Σ βⱼ² / Var(βⱼ) at dispersion 1, and its degrees of freedom. Centring removes one of those."""
    submodel = effects.get_centred_model(effect)
    factor = submodel.compute_covariance_factor(effects.result.estimates[output], 1.0)
    variances = (sum_row_squares(factor.dense_factor) + sum_sparse_row_squares(factor.sparse_factor))[1:]
    coef = submodel.coef[output, 1:]
    is_determined = variances > 0
    return float(np.sum(coef[is_determined] ** 2 / variances[is_determined])), is_determined.sum() - 1.0


def _choose_test_points(effects: Effects, effect: Effect) -> Chunk:
    """Return several points for each feature, so that only the zero function vanishes at all of them."""
    point_count = _POINTS_PER_FEATURE * len(effect.features) + _EXTRA_POINT_COUNT
    axes = effects.build_grid_axes(effect.term, (min(point_count, _MAX_CURVE_POINTS), _SURFACE_SIDE_POINTS))
    if math.prod(len(axis.points) for axis in axes) <= _MAX_WALD_GRID_POINTS:
        return effects.build_grid(effect, axes)
    rng = np.random.default_rng(0)
    samples = [(axis, rng.choice(axis.points, point_count)) for axis in axes]
    numbers = {axis.key: sample for axis, sample in samples if axis.levels is None}
    codes = {axis.key: sample for axis, sample in samples if axis.levels is not None}
    return build_grid_chunk(numbers, codes, effect.term)


def _compress_rows(matrix: Array) -> Array:
    """The R of a QR factorisation of the non-zero columns. Wald's test is the same for any rotation of the points."""
    columns = np.flatnonzero(matrix.any(0))
    compressed = np.zeros((min(len(matrix), len(columns)), matrix.shape[1]))
    compressed[:, columns] = np.linalg.qr(matrix[:, columns], "r")
    return compressed


def _map_sparse_factor(submodel: Submodel, effect: Effect, factor: CovarianceFactor) -> Array:
    """Return a dense factor, with few columns, of the covariance that the sparse factor gives the submodel."""
    matrix = submodel.matrix
    if not factor.sparse_factor.shape[1]:
        return np.zeros((matrix.shape[0], 0))
    layout = submodel.result.layout
    # A grouped effect keeps its mean, so that its covariance has the rank of centred levels.
    if factor.is_conditional and not layout.is_grouped(layout.terms[effect.term_index]):
        exact_part, mean_part, is_mean = submodel.level_mean_split
        matrix = exact_part + scipy.sparse.eye_array(len(is_mean), format="csr")[:, is_mean] @ mean_part
    rows = drop_empty_columns(matrix @ factor.sparse_factor)
    if rows.shape[1] <= _MAX_DENSE_COLUMNS:
        return np.asarray(rows.toarray())
    covariance = (rows @ rows.T).toarray()
    return compute_gram_root(covariance, covariance.diagonal())[0].T


def _compute_wald_statistic(effects: Effects, effect: Effect, output: int) -> tuple[float, float]:
    """Return fᵀ·V⁺·f at dispersion 1 and the rank of V⁺, where f is the effect at test points and V its covariance.

    Under smoothing the pseudo-inverse is truncated, as in Wood (2013), "On p-values for smooth components of an
    extended generalized additive model".
    """
    submodel = effects.get_centred_model(effect)
    estimate = effects.result.estimates[output]
    factor = estimate.covariance
    assert factor is not None
    features = DesignMatrix(submodel.layout, _choose_test_points(effects, effect)).materialize()
    largest_scales = abs(submodel.matrix * factor.scales).max(1).toarray()
    value_scale = np.abs(features * largest_scales).max()
    features = _compress_rows(features)

    values = features @ submodel.coef[output]
    coef_factor = np.hstack([submodel.matrix @ factor.dense_factor, _map_sparse_factor(submodel, effect, factor)])
    value_factor = features @ coef_factor
    if factor.null_space.size:  # project out what the data do not determine
        null_values = features @ (submodel.matrix @ factor.null_space)
        directions, singular_values, _ = np.linalg.svd(null_values, full_matrices=False)
        directions = directions[:, singular_values > _NULL_SPACE_RTOL * value_scale]
        value_factor = value_factor - directions @ (directions.T @ value_factor)
        values = values - directions @ (directions.T @ values)

    directions, deviations, _ = np.linalg.svd(value_factor, full_matrices=False)
    min_deviation = _COVARIANCE_RTOL * max(deviations.max(initial=0), value_scale)
    rank = min(int(np.count_nonzero(deviations > min_deviation)), len(effect.features))
    if effects.result.specification.penalty == "auto":
        rank = min(rank, math.ceil(_RANK_PER_EDF * effects.compute_edf(effect, output) + 0.5))
    return float(np.sum((values @ directions[:, :rank] / deviations[:rank]) ** 2)), rank
