"""Sandwich covariances, for losses that are not a log-likelihood.

With the expected Hessian H (the bread), the covariance M of the gradient over the dispersion (the meat) and the penalty
S, the coefficients have the covariance (H + S)⁻¹·(M + S)·(H + S)⁻¹ at dispersion 1. Each matrix has the shape
(features, features). An estimator supplies H and M as weighted Gram matrices, and calls `apply_sandwich`.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, cast

import numpy as np
from numpy import ndarray as Array

from ..engine.design_matrix import DesignMatrix
from ..engine.layout import DesignLayout
from ..engine.slicing import iter_row_slices
from ..families import Family, Normal, Quantile, StudentT
from ..objective.data_objective import DataObjective
from ..objective.quadratic_model import QuadraticModel
from ..objective.quantile_bandwidth import evaluate_logistic_kernel
from ..solvers import SolverResult
from ..solvers.influence import Influence
from ..sources.base import combine_pairwise
from ..sources.chunk import Chunk
from ..sources.local import MemorySource
from ..sources.reader import Reader

_MIN_VARIANCE_RATIO = 1e-3  # of the sandwich to (H + S)⁻¹, in any direction
_MIN_ROW_WEIGHT = 1e-150  # a sample weight must be positive
# Bounds on |residual|, in global bandwidths. They limit the influence of interpolated rows and of outliers.
_MIN_LOCAL_SCALE = 0.1
_MAX_LOCAL_SCALE = 1e4
_LOCAL_BANDWIDTH_RATIO = 0.65  # to the global bandwidth: intervals need a less biased density than smoothing does
# A row's *kernel mass* is u·(1 − u), where u is the logistic function of residual/bandwidth.
_PRIOR_MASS = 0.5  # for each degree of freedom, the kernel mass that is spread evenly over the rows
_INTERPOLATED_MASS = 1 / 6  # the mean of u·(1 − u) for a row that the fit interpolates, whose u is uniform
# A density from the total kernel mass m has the relative variance 1/(6m). As with Student's quantiles, 95% intervals
# must then be wider by the fraction _UNCERTAINTY_MASS/m.
_UNCERTAINTY_MASS = 0.5
_MIN_STUDENT_HESSIAN_RATIO = 0.1  # of Σ ℓ″ to the sum of its positive terms; it keeps H positive definite


def apply_sandwich(solution: SolverResult, bread: QuadraticModel, meat: QuadraticModel) -> SolverResult:
    """Return the solution with the sandwich covariance, where H and M are the Hessians of `bread` and `meat`.

    With (H + S)⁻¹ = F·Fᵀ, the covariance is F·(I + Fᵀ·(M − H)·F)·Fᵀ.
    """
    assert solution.quadratic_model is not None
    model = replace(
        solution.quadratic_model,
        hessian=bread.hessian,
        hessian_diagonal=bread.hessian_diagonal,
        r_factor=bread.r_factor,
    )
    factorization = solution.penalty.with_fixed_smoothing().solve_subproblem(model).factorization
    factor = factorization.dense_factor
    excess = meat.project_hessian(factor) - bread.project_hessian(factor)
    eigenvalues, eigenvectors = np.linalg.eigh(np.eye(len(excess)) + excess)
    covariance_factor = factor @ (eigenvectors * np.sqrt(eigenvalues.clip(_MIN_VARIANCE_RATIO)))
    return solution._replace(
        quadratic_model=model,
        factorization=replace(factorization, dense_factor=covariance_factor),
        edf=solution.penalty.compute_edf(factorization),
        influence=Influence(factor, bread.hessian @ factor, excess),
    )


# Weighted Gram matrices.


class _FittedRows(NamedTuple):
    """A slice of the rows under a fit. Each array has the shape (rows,)."""

    chunk: Chunk
    mean: Array
    residuals: Array  # mean − y
    mean_derivatives: Array  # d mean/dη
    sample_weight: Array


class _RowTerms(NamedTuple):
    """What each row contributes to a pass. Each array has the shape (rows,)."""

    gram_weights: Array  # v in Φᵀ·diag(v)·Φ
    responses: tuple[Array, ...] = ()  # each r gives a gradient −Φᵀ·(v·r)
    scalars: tuple[Array, ...] = ()  # each is summed with the sample weights


class _GramSums(NamedTuple):
    models: list[QuadraticModel]  # least squares about 0, for each response; one model if there is no response
    scalars: Array

    def merge(self, other: _GramSums) -> _GramSums:
        return _GramSums(list(map(operator.add, self.models, other.models, strict=True)), self.scalars + other.scalars)


@dataclass
class _GramTask:
    """The picklable task that sums the `_RowTerms` of a chunk."""

    layout: DesignLayout
    family: Family
    reader: Reader
    output: int
    coef: Array
    use_qr: bool
    compute_terms: Callable[[_FittedRows], _RowTerms]

    def __call__(self, chunk: Chunk) -> _GramSums:
        return combine_pairwise(map(self._sum_slice, iter_row_slices(chunk)), _GramSums.merge)

    def _sum_slice(self, chunk: Chunk) -> _GramSums:
        eta = DesignMatrix(self.layout, chunk).matvec(self.coef)
        mean = self.family.compute_mean(eta)
        mean_derivatives = self.family.link_function.compute_mean_derivative(eta)
        sample_weight = np.ones(len(eta)) if chunk.sample_weight is None else np.asarray(chunk.sample_weight, float)
        rows = _FittedRows(chunk, mean, mean - chunk.targets[self.output], mean_derivatives, sample_weight)
        with np.errstate(over="ignore"):
            terms = self.compute_terms(rows)

        responses = list(terms.responses) or [np.zeros(len(eta))]
        gram_weights = np.maximum(terms.gram_weights, _MIN_ROW_WEIGHT)
        weighted_chunk = replace(chunk, targets=responses, sample_weight=gram_weights, offset=None)
        least_squares = DataObjective(MemorySource.from_chunk(weighted_chunk, self.reader), self.layout, Normal())
        zeros = np.zeros((len(responses), self.layout.feature_count))
        models = least_squares.compute_quadratic_models(zeros, use_qr=self.use_qr)
        return _GramSums(models, np.array([scalar @ sample_weight for scalar in terms.scalars]))


def _sum_row_terms(
    objective: DataObjective, solution: SolverResult, compute_terms: Callable[[_FittedRows], _RowTerms]
) -> _GramSums:
    """Sum the terms over all rows, in one pass. It uses QR if the solver did."""
    assert solution.quadratic_model is not None
    use_qr = solution.quadratic_model.r_factor is not None
    source = objective.source
    task = _GramTask(
        objective.layout, objective.family, source.reader, objective.output, solution.coef, use_qr, compute_terms
    )
    return source.reduce(task, _GramSums.merge, is_io_bound=False)


# Quantile regression.


def apply_quantile_sandwich(objective: DataObjective, solution: SolverResult) -> SolverResult:
    """Apply Powell's kernel sandwich, with a bandwidth for each row. It takes two passes.

    M = v·Σ w²·φφᵀ/dispersion, where φ is the gradient of a row's mean. v = q(1 − q) − `solution.final_kernel_mass` is
    the variance of the loss's derivative at the bandwidth of the last solve.

    H = Σ w·f·φφᵀ, where f is a kernel estimate of the row's density at the quantile. One bandwidth for all rows would
    understate f wherever the noise is small, so each is proportional to a local scale: the smoothed regression of
    log |residual| on the features.

    Powell (1991), "Estimation of monotonic regression models under quantile restrictions".
    """
    bandwidth = solution.bandwidth
    assert bandwidth is not None
    weight_summary = objective.source.get_summary().weight_summary
    effective_count = bandwidth.effective_count
    family = replace(bandwidth.family, width=bandwidth.optimal_width)

    unsmoothed_variance = family.q * (1 - family.q)
    # Ties can make the kernel mass as large as 1/4.
    variance = max(unsmoothed_variance - solution.final_kernel_mass, unsmoothed_variance / 2)
    variance /= objective.family.get_fixed_dispersion(weight_summary)
    compute_terms = partial(_compute_quantile_meat_terms, family, weight_summary.are_frequencies, variance)
    (meat, constant_model), (log_scale_sum,) = _sum_row_terms(objective, solution, compute_terms)

    centred_gradient = meat.gradient - log_scale_sum / weight_summary.total * constant_model.gradient
    scale_model = replace(meat, gradient=centred_gradient, projected_residual=None)
    scale_coef = solution.penalty.with_fixed_smoothing().solve_subproblem(scale_model).direction

    prior_mass = _PRIOR_MASS * max(bandwidth.edf, 1) / effective_count
    compute_terms = partial(_compute_quantile_bread_terms, objective.layout, family, scale_coef, prior_mass)
    (bread,), (mass_sum,) = _sum_row_terms(objective, solution, compute_terms)

    # The fit interpolates about edf rows, whatever their density.
    mass = max(mass_sum / weight_summary.total, _INTERPOLATED_MASS / effective_count)
    excess_mass = (_INTERPOLATED_MASS * bandwidth.edf + _UNCERTAINTY_MASS) / effective_count
    corrected_mass = max(mass - excess_mass, mass / 2)
    return apply_sandwich(solution, bread.scale_hessian(corrected_mass / (mass + prior_mass)), meat)


def _compute_quantile_meat_terms(
    family: Quantile, has_frequency_weights: bool, variance: float, rows: _FittedRows
) -> _RowTerms:
    """Return the terms of M, and the responses log |residual| and 1 for the regression of the local scale."""
    # The gradient of a row with the frequency w is that of w independent rows.
    weight_factors = rows.sample_weight if has_frequency_weights else rows.sample_weight**2
    distances = np.abs(rows.residuals) / family.get_bandwidths(rows.mean)
    log_scales = np.log(np.minimum(distances + _MIN_LOCAL_SCALE, _MAX_LOCAL_SCALE))
    return _RowTerms(
        weight_factors * (variance * rows.mean_derivatives**2),
        responses=(log_scales, np.ones_like(log_scales)),
        scalars=(log_scales,),
    )


def _compute_quantile_bread_terms(
    layout: DesignLayout, family: Quantile, scale_coef: Array, prior_mass: float, rows: _FittedRows
) -> _RowTerms:
    """Return the terms of H up to a factor, and the kernel mass."""
    log_scales = DesignMatrix(layout, rows.chunk).matvec(scale_coef, with_offset=False)
    max_log_scale = np.log(_MAX_LOCAL_SCALE)
    local_scales = np.exp(log_scales.clip(-max_log_scale, max_log_scale))
    bandwidths = _LOCAL_BANDWIDTH_RATIO * family.get_bandwidths(rows.mean) * local_scales
    _, masses = evaluate_logistic_kernel(rows.residuals / bandwidths)
    densities = (masses + prior_mass) / bandwidths
    return _RowTerms(rows.sample_weight * rows.mean_derivatives**2 * densities, scalars=(masses,))


# Student's t.


def apply_student_sandwich(objective: DataObjective, solution: SolverResult) -> SolverResult:
    """Apply the empirical sandwich, which holds whether or not the noise depends on the weights. It takes two passes.

    M = Σ (w·ℓ′)²·φφᵀ·n/(n − edf)/dispersion. H = Σ w·ℓ″·φφᵀ, except that ℓ″, which can be negative, is replaced by its
    positive term, scaled to the same total.

    Huber (1967), "The behavior of maximum likelihood estimates under nonstandard conditions".
    """
    assert solution.factorization is not None
    family = cast(StudentT, objective.family)
    weight_summary = objective.source.get_summary().weight_summary
    (meat,), _ = _sum_row_terms(objective, solution, partial(_compute_student_meat_terms, family))
    (bread,), (positive_sum, observed_sum) = _sum_row_terms(
        objective, solution, partial(_compute_student_bread_terms, family)
    )
    observation_count = weight_summary.observation_count
    residual_df = max(observation_count - solution.penalty.compute_edf(solution.factorization).sum(), 1)
    meat_factor = observation_count / residual_df / family.get_fixed_dispersion(weight_summary)
    bread_factor = max(observed_sum / positive_sum, _MIN_STUDENT_HESSIAN_RATIO)
    return apply_sandwich(solution, bread.scale_hessian(bread_factor), meat.scale_hessian(meat_factor))


def _compute_student_weights(family: StudentT, residuals: Array) -> tuple[Array, Array]:
    """Return each row's damping d = 1/(1 + residual²/(df·scale²)), and its IRLS weight d·(df + 1)/(df·scale²)."""
    assert family.df is not None and family.scale is not None
    variance = family.df * family.scale**2
    damping = 1 / (1 + residuals**2 / variance)
    return damping, damping * (family.df + 1) / variance


def _compute_student_meat_terms(family: StudentT, rows: _FittedRows) -> _RowTerms:
    _, irls_weights = _compute_student_weights(family, rows.residuals)
    return _RowTerms((rows.sample_weight * irls_weights * rows.residuals * rows.mean_derivatives) ** 2)


def _compute_student_bread_terms(family: StudentT, rows: _FittedRows) -> _RowTerms:
    """Return the terms of H up to a factor. The scalars are the positive term of ℓ″, and ℓ″."""
    damping, irls_weights = _compute_student_weights(family, rows.residuals)
    positive_terms = irls_weights * damping
    return _RowTerms(
        rows.sample_weight * positive_terms * rows.mean_derivatives**2,
        scalars=(positive_terms, 2 * positive_terms - irls_weights),
    )
