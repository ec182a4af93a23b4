"""The default strengths of a path: from where every coefficient is 0 to where the penalty no longer biases the fit."""

import math
from typing import NamedTuple

import numpy as np
from numpy import ndarray as Array

from ..linalg.coordinate_descent import solve_with_jitter
from ..linalg.group_lasso import compute_group_norms
from ..linalg.hessian import Hessian
from ..linalg.quadratic_penalty import QuadraticPenalty
from ..solvers.penalties.base import NonsmoothPenalty

SUM_ROUNDOFF = 1e-14  # the relative rounding error of a sum of squares
_DEFAULT_RATIO = 1e-3  # a lasso's last strength / its first, unless the last fit is underfitted
# A direction with less than this fraction of its features' curvature is below the rounding error of a summed Hessian.
_MIN_RELATIVE_CURVATURE = 1e-12
# On millions of rows any effect is significant; one below this fraction of the residual deviance does not count.
_MIN_DEVIANCE_FRACTION = 2e-4
_NEWTON_STEP_RTOL = 1e-4  # of an iterative solve; the result is only compared with a threshold
_MAX_SQUARED_BIAS = 0.5  # relative to the variance; this much raises the RMSE by 22%


class NullFit(NamedTuple):
    """The fit of one column of y at an infinite strength."""

    penalty: NonsmoothPenalty
    gradient: Array  # of the loss, (features,)


class LocalModel(NamedTuple):
    """The unpenalised loss to second order about one output's fit, in m features that include all non-zero ones."""

    is_active: Array  # (m,), whether a coefficient is non-zero or unpenalised
    gradient: Array  # (m,)
    hessian: Hessian  # (m, m)
    feature_count: int  # of the model, which may exceed m
    residual_df: float
    dispersion: float


def mark_active_coefs(penalty: NonsmoothPenalty, coef: Array) -> Array:
    """Return the mask of the coefficients that are non-zero or unpenalised."""
    return (coef != 0) | (penalty.group_weights == 0).repeat(penalty.group_sizes)


def estimate_dispersion(loss: float, null_loss: float, residual_df: float) -> float:
    """Return the mean deviance, or for data without noise the rounding error of the null deviance."""
    return 2 * max(loss / residual_df, SUM_ROUNDOFF * null_loss)


def build_lasso_grid(null_fits: list[NullFit], l1_ratio: float, count: int, margin: float) -> Array:
    """Return `count` strengths, from (1 + margin)·max ‖group's gradient‖/(its weight·l1_ratio) to 10⁻³ of that."""
    entry_strengths = []
    for penalty, gradient in null_fits:
        group_weights = np.where(penalty.group_weights > 0, penalty.group_weights, np.inf)
        entry_strengths.append((compute_group_norms(gradient, penalty.group_sizes) / group_weights).max())
    max_strength = max(entry_strengths) * (1 + margin) / l1_ratio
    return (max_strength or 1.0) * np.geomspace(1, _DEFAULT_RATIO, count)


def build_ridge_grid(hessian_diagonal: Array, observation_count: float, count: int) -> Array:
    """Return `count` strengths, from 10·trace(H) to 0.01·min(diag(H))/observation_count, for the Hessian H."""
    diagonal = hessian_diagonal[hessian_diagonal > 0]
    if not diagonal.size:
        return np.geomspace(1, _DEFAULT_RATIO, count)
    return np.geomspace(10 * diagonal.sum(), 0.01 * diagonal.min() / observation_count, count)


def is_underfitted(model: LocalModel) -> bool:
    """Return whether a score test finds that the penalty excludes or shrinks an effect that the data determine.

    With the gradient g, the Hessian H, the dispersion φ and the active features A, it does if either holds:

    - g_Aᵀ·H_AA⁻¹·g_A > φ·|A|/2: the squared bias of the active coefficients exceeds half their variance.
    - (g_j − H_jA·H_AA⁻¹·g_A)² / (H_jj − H_jA·H_AA⁻¹·H_Aj) > φ·(2 + 2·log k) for one of the k inactive features j.
      That is AIC's threshold, plus the expected maximum of k statistics of noise.

    Both are invariant to the features' units. The denominator would take a solve for each level of a large category,
    so it leaves the levels out of A, and is H_jj for a level. That can only lower the statistic.
    """
    hessian, is_active = model.hessian, model.is_active
    diagonal = hessian.get_diagonal()
    dense_features = np.arange(hessian.size)[hessian.structure.dense_indices]
    newton_step = np.zeros(hessian.size)  # H_AA⁻¹·g_A
    variances = np.where(diagonal > 0, diagonal, np.inf)
    newton_step[dense_features], variances[dense_features] = _eliminate_active_features(
        hessian.get_submatrix(dense_features), model.gradient[dense_features], is_active[dense_features]
    )
    if not hessian.is_dense:
        ridge = QuadraticPenalty(_MIN_RELATIVE_CURVATURE * diagonal)
        newton_step = hessian.factorize(ridge, diagonal, is_active).solve(model.gradient, _NEWTON_STEP_RTOL)
    scores = model.gradient - hessian @ newton_step
    active_count = int(is_active.sum())
    active_decrement = model.gradient @ newton_step
    inactive_decrement = (scores**2 / variances)[~is_active].max(initial=0)
    inactive_threshold = 2 + 2 * math.log(max(model.feature_count - active_count, 1))
    min_threshold = _MIN_DEVIANCE_FRACTION * model.residual_df
    return bool(
        active_decrement > model.dispersion * max(_MAX_SQUARED_BIAS * active_count, min_threshold)
        or inactive_decrement > model.dispersion * max(inactive_threshold, min_threshold)
    )


def _eliminate_active_features(hessian: Array, gradient: Array, is_active: Array) -> tuple[Array, Array]:
    """Return H_AA⁻¹·g_A, padded with zeros, and H_jj − H_jA·H_AA⁻¹·H_Aj at each inactive j. Both are (m,)."""
    scales = np.sqrt(np.where(hessian.diagonal() > 0, hessian.diagonal(), np.inf))
    active = np.flatnonzero(is_active)
    inactive = np.flatnonzero(~is_active)
    active_rows = hessian[active] / np.outer(scales[active], scales)
    active_block = active_rows[:, active]
    coupling_block = active_rows[:, inactive]
    np.fill_diagonal(active_block, 1 + _MIN_RELATIVE_CURVATURE)
    right_hand_sides = np.column_stack([gradient[active] / scales[active], coupling_block])
    solution = solve_with_jitter(active_block, right_hand_sides) if active.size else right_hand_sides
    newton_step = np.zeros(len(gradient))
    newton_step[active] = solution[:, 0] / scales[active]
    explained_fractions = np.einsum("ij,ij->j", coupling_block, solution[:, 1:])
    variances = scales**2
    variances[inactive] *= np.maximum(1 - explained_fractions, _MIN_RELATIVE_CURVATURE)
    return newton_step, variances
