"""Counts whose variance equals their mean, or a multiple of it."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy import ndarray as Array
from scipy import special

from ..checks import check_positive_float
from ..kernels.elementary import exp, log
from ..kernels.losses import dot, get_loss_slots
from ..kernels.runtime.compiler import prefer_wide_vectors, routine
from ..kernels.runtime.records import LOSS_FUNCTION, get_arguments
from ..sources.weights import WeightSummary
from .counts import compute_count_mean, compute_count_quantile, compute_saturated_count_loss, map_counts
from .quasi import MIN_DISPERSION, QuasiFamily

_MIN_MEAN = 1e-12  # which keeps dispersion/mean finite


@routine(LOSS_FUNCTION)
def compute_poisson_loss(job: Array, tile: Array, row_count: int) -> float:
    """Half the deviance: ℓ = μ − y + y·(log y − η), where μ = exp(η)."""
    prefer_wide_vectors()
    y, eta, sample_weight, gradient, hessian, work = get_loss_slots(tile)
    for i in range(row_count):
        weight = sample_weight[i]
        mean = exp(eta[i])
        error = mean - y[i]
        gradient[i] = weight * error
        hessian[i] = weight * mean
        work[i] = error
    if not get_arguments(job)[0].with_value:
        return 0.0
    for i in range(row_count):
        work[i] += y[i] * (log(y[i]) - eta[i])
    return dot(sample_weight, work, row_count)


@dataclass(frozen=True, repr=False)
class Poisson(QuasiFamily):
    """Counts. A plain sample's parameter is the rate.

    Parameters
    ----------
    dispersion : float or None
        The variance over the mean. None is the quasi-Poisson family, which takes Pearson's estimate.
    link : {"log", "identity", "inverse"}

    Examples
    --------
    >>> import fastphi as fp
    >>> fp.Poisson().mle([1, 5])
    3.0
    """

    link: str = field(default="log", kw_only=True)

    kernel = compute_poisson_loss
    support = "values of at least 0"
    min_target = 0.0
    can_separate = True
    is_count = True

    @property
    def name(self) -> str:
        return "quasipoisson" if self.has_dispersion else "poisson"

    def _compute_log_likelihood(self, sample: Array, rate: float) -> float:
        self._require_likelihood()
        rate = check_positive_float("rate", rate, allow_zero=True)
        return float(np.sum(special.xlogy(sample, rate) - rate - special.gammaln(sample + 1)))

    def mle(self, x: Any) -> float:
        return float(self._read_sample(x).mean())

    def get_loss_scale(self, mean: float) -> float:
        return mean or 1.0

    def compute_loss_constant(self, y: Array) -> Array:
        return map_counts(compute_saturated_count_loss, y)

    def _sum_precision_statistics(self, y: Array, precision: Array, weight_summary: WeightSummary) -> Array:
        """A precision weight w is an exposure: the count w·y has the rate w·μ."""
        return self._sum_frequency_statistics(np.multiply(y, precision, dtype=float), None)

    def compute_deviance(self, y: Array, eta: Array) -> Array:
        return np.asarray(2 * special.kl_div(y, np.exp(eta)))

    def compute_variance(self, mean: Array) -> Array:
        return mean

    def compute_predictive_quantile(
        self, level: float, eta: Array, eta_variance: Array, dispersion: float, residual_df: float
    ) -> Array:
        mean = compute_count_mean(eta)
        if dispersion < 1:  # no Poisson mixture is underdispersed, so take a multiple of a count
            multiplier = max(dispersion, MIN_DISPERSION)
            return np.round(dispersion * compute_count_quantile(level, mean / multiplier, eta_variance))
        return compute_count_quantile(level, mean, eta_variance + (dispersion - 1) / np.maximum(mean, _MIN_MEAN))
