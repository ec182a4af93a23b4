"""Positive amounts with a constant coefficient of variation."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import scipy  # which loads scipy.optimize on first use
from numpy import ndarray as Array
from scipy import special

from ..checks import check_positive_float
from ..kernels.elementary import exp, log
from ..kernels.losses import Loss, dot, get_loss_slots
from ..kernels.runtime.compiler import prefer_wide_vectors, routine
from ..kernels.runtime.records import LOSS_FUNCTION, get_arguments
from ..sources.weights import WeightSummary
from .base import Family
from .histogram import build_histogram, get_nodes

# The most likely shape k has 1/(2k) < log k − ψ(k) = mean loss < 1/k. These numerators bracket it with a margin.
_SHAPE_BRACKET = np.array([0.4, 1.01])
_MAX_SERIES_LOSS = 1e-5  # below this mean loss, log k − ψ(k) cancels and its series is exact
_MIN_STIRLING_SHAPE = 1e4  # above it, a·log a − a − log Γ(a) cancels and Stirling's series is exact
_VARIANCE_BOUNDS = (1e-12, 1e12)  # which keep the degrees of freedom of an F distribution finite


@routine(LOSS_FUNCTION)
def compute_gamma_loss(job: Array, tile: Array, row_count: int) -> float:
    """Half the deviance: ℓ = r − 1 − log r, where r = y/exp(η)."""
    prefer_wide_vectors()
    y, eta, sample_weight, gradient, hessian, work = get_loss_slots(tile)
    use_expected_hessian = get_arguments(job)[0].use_expected_hessian
    for i in range(row_count):
        weight = sample_weight[i]
        log_ratio = log(y[i]) - eta[i]
        ratio = exp(log_ratio)
        gradient[i] = weight * (1.0 - ratio)
        hessian[i] = weight if use_expected_hessian else weight * ratio
        work[i] = ratio - 1.0 - log_ratio
    return dot(sample_weight, work, row_count)


@dataclass(frozen=True, repr=False)
class Gamma(Family):
    """Positive targets. A plain sample's parameters are (mean, shape).

    Parameters
    ----------
    link : {"log", "inverse", "identity"}

    Examples
    --------
    >>> import fastphi as fp
    >>> [round(value, 2) for value in fp.Gamma().mle([1, 2, 6])]
    [3.0, 2.0]
    """

    link: str = field(default="log", kw_only=True)

    kernel = compute_gamma_loss
    support = "values above 0"
    min_target = float(np.finfo(float).tiny)
    uses_pearson_dispersion = True

    def _compute_log_likelihood(self, sample: Array, mean: float, shape: float) -> float:
        shape = check_positive_float("shape", shape)
        ratio = sample / check_positive_float("mean", mean)
        loss = np.sum(ratio - 1 - np.log(ratio))
        return float(sample.size * _compute_log_normalizer(np.array(shape)) - np.log(sample).sum() - shape * loss)

    def mle(self, x: Any) -> tuple[float, float]:
        sample = self._read_sample(x)
        ratio = sample / sample.mean()
        mean_loss = float(np.mean(ratio - 1 - np.log(ratio)))
        if sample.min() == sample.max() or mean_loss <= 0:
            raise ValueError("x is constant, so the shape has no finite estimate")
        return float(sample.mean()), _estimate_shape(mean_loss)

    def get_loss(self, use_expected_hessian: bool = False) -> Loss:
        loss = super().get_loss(use_expected_hessian)
        return loss._replace(has_unit_hessian=use_expected_hessian and self.has_default_link)

    def estimate_observation_dispersion(self, loss: float, weight_sum: float, dispersion: float) -> float:
        return 1 / _estimate_shape(loss / weight_sum) if loss > 0 else 0.0

    def compute_loss_constant(self, y: Array) -> Array:
        return np.asarray(1 + np.log(y, dtype=np.float64))

    def _sum_precision_statistics(self, y: Array, precision: Array, weight_summary: WeightSummary) -> Array:
        """The loss constant, Σ log y, and a histogram of log(w / mean w)."""
        log_ratios = np.log(precision, dtype=float) - math.log(weight_summary.mean_precision)
        histogram = build_histogram(log_ratios, np.ones(len(y)))
        log_target_sum = np.log(y, dtype=float).sum()
        return np.concatenate([self._sum_frequency_statistics(y, precision), [log_target_sum], histogram])

    def compute_fitted_log_likelihood(self, loss: float, statistics: Array, weight_summary: WeightSummary) -> float:
        """The maximum over k of Σ (h(k·rᵢ) − log yᵢ) − k·loss / mean w, where row i has the shape k·rᵢ ∝ wᵢ."""
        if loss <= 0:
            return math.inf
        if len(statistics) == 1:  # every observation has the same shape
            log_target_sum = statistics[0] / weight_summary.mean_precision - weight_summary.observation_count
            log_ratios = np.zeros(1)
            counts = np.array([weight_summary.observation_count])
        else:
            log_target_sum = statistics[1]
            log_ratios, counts = get_nodes(statistics[2:])

        def compute_objective(log_shape: float) -> float:
            normalizers = _compute_log_normalizer(np.exp(log_shape + log_ratios))
            return float(math.exp(log_shape) * loss / weight_summary.mean_precision - counts @ normalizers)

        bounds = np.log(_SHAPE_BRACKET * weight_summary.total / loss)
        optimum = scipy.optimize.minimize_scalar(compute_objective, bounds=bounds, options={"xatol": 1e-9})
        return float(-optimum.fun - log_target_sum)

    def compute_deviance(self, y: Array, eta: Array) -> Array:
        log_ratio = np.log(y) - eta
        return np.asarray(2 * (np.expm1(log_ratio) - log_ratio))

    def compute_variance(self, mean: Array) -> Array:
        return np.asarray(mean**2)

    def compute_predictive_quantile(
        self, level: float, eta: Array, eta_variance: Array, dispersion: float, residual_df: float
    ) -> Array:
        # The observation and the estimated mean are both gamma variables, so their ratio has an F distribution.
        numerator_df = 2 / np.clip(dispersion, *_VARIANCE_BOUNDS)
        denominator_df = 2 / np.clip(eta_variance, *_VARIANCE_BOUNDS)
        return np.asarray(np.exp(eta) * special.fdtri(numerator_df, denominator_df, level))


def _estimate_shape(mean_loss: float) -> float:
    """Return the most likely shape k, which solves log k − ψ(k) = half the mean deviance."""
    if mean_loss < _MAX_SERIES_LOSS:
        return 0.5 / mean_loss + 1 / 6
    low, high = _SHAPE_BRACKET / mean_loss
    return float(scipy.optimize.brentq(lambda k: math.log(k) - special.digamma(k) - mean_loss, low, high, xtol=1e-300))


def _compute_log_normalizer(shapes: Array) -> Array:
    """h(a) = a·log a − a − log Γ(a): the log density of 1 at the mean 1, for each shape a."""
    series = 0.5 * np.log(shapes / (2 * np.pi)) - 1 / (12 * shapes)
    return np.where(shapes > _MIN_STIRLING_SHAPE, series, shapes * np.log(shapes) - shapes - special.gammaln(shapes))
