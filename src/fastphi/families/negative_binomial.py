"""Overdispersed counts."""

import math
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import numpy as np
import scipy  # which loads scipy.optimize on first use
from numpy import ndarray as Array
from scipy import special

from ..checks import check_positive_float
from ..kernels.elementary import exp_negative, log, log_near_one
from ..kernels.losses import dot, get_loss_slots
from ..kernels.runtime.compiler import prefer_wide_vectors, routine
from ..kernels.runtime.records import LOSS_FUNCTION, get_arguments, get_loss_parameters
from ..sources.weights import WeightSummary
from .base import Family, ProfileLikelihoodInputs, TargetSummary
from .counts import compute_count_mean, compute_count_quantile, compute_saturated_count_loss, map_counts
from .profile import maximize_profile_likelihood

_MIN_THETA = 1e-6
_MAX_RELATIVE_THETA = 1e8  # times the mean count; the fit then equals Poisson's to 8 digits
_AT_BOUND_FRACTION = 0.99  # an estimate above this fraction of the maximum θ is reported as at that bound
_MAX_LOG_MEAN = 600.0  # beyond it the loss is linear in η, and the mean could overflow
_MIN_STIRLING_ARGUMENT = 15  # from here five terms of Stirling's series are exact


@routine(LOSS_FUNCTION)
def compute_negative_binomial_loss(job: Array, tile: Array, row_count: int) -> float:
    """Half the deviance: ℓ = y·(log y − η) − (y + θ)·log((y + θ)/(μ + θ)), where μ = exp(η)."""
    prefer_wide_vectors()
    y, eta, sample_weight, gradient, hessian, work = get_loss_slots(tile)
    theta = get_loss_parameters(job)[0]
    use_expected_hessian = get_arguments(job)[0].use_expected_hessian
    for i in range(row_count):
        target = y[i]
        weight = sample_weight[i]
        mean = exp_negative(_MAX_LOG_MEAN if eta[i] > _MAX_LOG_MEAN else eta[i])
        reciprocal = 1.0 / (mean + theta)
        information = weight * theta * (mean * reciprocal)
        gradient[i] = weight * theta * ((mean - target) * reciprocal)
        hessian[i] = information if use_expected_hessian else information * ((target + theta) * reciprocal)
        work[i] = reciprocal
    if not get_arguments(job)[0].with_value:
        return 0.0
    for i in range(row_count):
        target = y[i]
        excess_eta = eta[i] - _MAX_LOG_MEAN if eta[i] > _MAX_LOG_MEAN else 0.0
        log_ratio = log_near_one((target + theta) * work[i], -gradient[i] / (sample_weight[i] * theta)) - excess_eta
        work[i] = target * (log(target) - eta[i]) - (target + theta) * log_ratio
    return dot(sample_weight, work, row_count)


@dataclass(frozen=True, repr=False)
class NegativeBinomial(Family):
    """Counts with the variance μ + μ²/θ. A plain sample's parameters are (mean, theta).

    Parameters
    ----------
    theta : float, optional
        By default it is estimated, and `model.family.theta` holds the estimate.
    link : {"log", "identity", "inverse"}

    Examples
    --------
    >>> import fastphi as fp
    >>> [round(value, 2) for value in fp.NegativeBinomial().mle([0, 1, 2, 9, 13])]
    [5.0, 0.76]
    """

    theta: Any = None
    link: str = field(default="log", kw_only=True)

    name = "negative_binomial"
    kernel = compute_negative_binomial_loss
    support = "values of at least 0"
    min_target = 0.0
    can_separate = True

    def validate_arguments(self) -> dict[str, Any]:
        return {} if self.theta is None else {"theta": check_positive_float("theta", self.theta)}

    def _compute_log_likelihood(self, sample: Array, mean: float, theta: float | None = None) -> float:
        family = replace(self, theta=self._require_parameter("theta", theta))
        if not check_positive_float("mean", mean, allow_zero=True):
            return -math.inf if sample.any() else 0.0
        deviances = family.compute_deviance(sample, np.array(math.log(mean)))
        return -float(np.sum(deviances / 2 + family.compute_loss_constant(sample)))

    def mle(self, x: Any) -> tuple[float, float]:
        sample = self._read_sample(x)
        mean = float(sample.mean())
        if self.theta is not None or sample.var() <= mean:
            return mean, self.theta or _get_max_theta(mean)
        optimum = scipy.optimize.minimize_scalar(
            lambda log_theta: -self._compute_log_likelihood(sample, mean, math.exp(log_theta)),
            bounds=(math.log(_MIN_THETA), math.log(_get_max_theta(mean))),
            options={"xatol": 1e-10},
        )
        return mean, math.exp(optimum.x)

    @property
    def kernel_parameters(self) -> tuple[float]:
        return (self.theta,)

    def get_loss_scale(self, mean: float) -> float:
        return mean / (1 + mean / self.theta) or 1.0

    @property
    def nuisance_names(self) -> tuple[str, ...]:
        return ("theta",) if self.theta is None else ()

    def initialize_nuisance(self, targets: TargetSummary) -> Self:
        return replace(self, theta=self.theta or 1.0)

    def update_nuisance(self, current: Self, inputs: ProfileLikelihoodInputs) -> tuple[Self, bool]:
        """Search over x = log(1/θ + 0.1/mean). Unlike log θ, it keeps the likelihood curved in the Poisson limit."""
        if not inputs.targets.mean:  # every count is 0, so θ is not identified
            return current, True
        max_theta = _get_max_theta(inputs.targets.mean)
        shift = 0.1 * _MAX_RELATIVE_THETA / max_theta
        low, high, start = (math.log(1 / theta + shift) for theta in (max_theta, _MIN_THETA, current.theta))

        def build_family(x: float) -> Any:
            return replace(self, theta=max_theta if x <= low else 1 / (math.exp(x) - shift))

        return maximize_profile_likelihood(build_family, start, (low, high), inputs)

    def describe_nuisance_bound(self, fitted: Self, targets: TargetSummary) -> str | None:
        if fitted.theta < _AT_BOUND_FRACTION * _get_max_theta(targets.mean):
            return None
        return (
            f'the counts are not overdispersed, so theta is held at {fitted.theta:.3g}; family="poisson" fits as well'
        )

    def resolve_loss_parameters(self) -> Self:
        self._require_parameter("theta")
        return self

    def compute_loss_constant(self, y: Array) -> Any:
        return None if self.theta is None else map_counts(partial(_compute_loss_constant, theta=self.theta), y)

    def _sum_precision_statistics(self, y: Array, precision: Array, weight_summary: WeightSummary) -> Array:
        """A precision weight w is an exposure: the count w·y has the mean w·μ and the shape w·θ."""
        exposure = precision.astype(float)
        return np.array([_compute_loss_constant(exposure * y, exposure * self.theta).sum()])

    @np.errstate(divide="ignore")
    def compute_deviance(self, y: Array, eta: Array) -> Array:
        mean = np.exp(eta)
        ratio = (y + self.theta) / (mean + self.theta)
        ratio_minus_one = (y - mean) / (mean + self.theta)
        log_ratio = np.where(ratio_minus_one > -0.5, np.log1p(ratio_minus_one), np.log(ratio))
        return np.asarray(2 * (special.xlogy(y, y) - y * eta - (y + self.theta) * log_ratio))

    def compute_variance(self, mean: Array) -> Array:
        return np.asarray(mean + mean**2 / self.theta)

    def compute_predictive_quantile(
        self, level: float, eta: Array, eta_variance: Array, dispersion: float, residual_df: float
    ) -> Array:
        return compute_count_quantile(level, compute_count_mean(eta), eta_variance + (1 + eta_variance) / self.theta)


def _get_max_theta(mean: float) -> float:
    return _MAX_RELATIVE_THETA * max(mean, 1.0)


def _compute_loss_constant(counts: Array, theta: Array | float) -> Array:
    """Return the negative log-probability of each count, at a mean equal to it."""
    remainders = _compute_stirling_remainder(np.asarray(theta)) - _compute_stirling_remainder(counts + theta)
    return np.asarray(compute_saturated_count_loss(counts) + np.log1p(counts / theta) / 2 + remainders)


def _compute_stirling_remainder(x: Array) -> Array:
    """Return log Γ(x) − ((x − ½)·log x − x + ½·log 2π), whose terms would cancel for a large x."""
    z = 1 / np.maximum(x, _MIN_STIRLING_ARGUMENT) ** 2
    series = np.sqrt(z) * (1 / 12 - z * (1 / 360 - z * (1 / 1260 - z * (1 / 1680 - z / 1188))))
    difference = special.gammaln(x) - (x - 0.5) * np.log(x) + x - 0.5 * math.log(2 * math.pi)
    return np.where(x > _MIN_STIRLING_ARGUMENT, series, difference)
