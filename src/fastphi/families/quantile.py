"""Quantile regression, by a pinball loss that is smoothed with a decreasing bandwidth (docs/method.md)."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy import ndarray as Array

from ..checks import check_positive_float
from ..kernels.elementary import exp_negative, log1p_unit
from ..kernels.losses import dot, get_loss_slots
from ..kernels.runtime.compiler import prefer_wide_vectors, routine
from ..kernels.runtime.records import LOSS_FUNCTION, get_arguments, get_loss_parameters
from ..sources.weights import WeightSummary
from .base import Family, TargetSummary

_MIN_BANDWIDTH = 1e-150  # where y is 0; it keeps residual/bandwidth finite
_MIN_KERNEL_BANDWIDTH = 1e-300  # these two keep the kernel's reciprocals finite
_MIN_MEAN = 1e-150
_HESSIAN_FLOOR = 1e-3  # relative to the second derivative of the parabola that majorises the pinball loss
_INITIAL_BANDWIDTH_FRACTION = 1 / 16  # of the targets' trimmed range
_LOSS_SCALE_FACTOR = 1e6  # loosens the solvers' tolerance, which smoothing's own error far exceeds


@routine(LOSS_FUNCTION)
def compute_pinball_loss(job: Array, tile: Array, row_count: int) -> float:
    """ℓ = h·log(1 + exp(e/h)) − q·e, where e = η − y. It is the pinball loss if the bandwidth h is 0.

    The parameters are (q, width), and `Quantile.get_bandwidths` defines h. The expected Hessian has a floor, so that
    rows far from the kink also bound a step.
    """
    prefer_wide_vectors()
    y, eta, sample_weight, gradient, hessian, work = get_loss_slots(tile)
    arguments = get_arguments(job)[0]
    q = get_loss_parameters(job)[0]
    width = get_loss_parameters(job)[1]
    absolute_width = _MIN_KERNEL_BANDWIDTH if arguments.link else width + _MIN_KERNEL_BANDWIDTH
    relative_width = width if arguments.link else 0.0
    smoothing_factor = 1.0 if width else 0.0
    hessian_floor = smoothing_factor * _HESSIAN_FLOOR * q * (1.0 - q) if arguments.use_expected_hessian else 0.0
    for i in range(row_count):
        weight = sample_weight[i]
        error = eta[i] - y[i]
        bandwidth = absolute_width + relative_width * abs(y[i])
        inverse_bandwidth = 1.0 / bandwidth
        odds = exp_negative(-abs(error) * inverse_bandwidth)
        larger = 1.0 / (1.0 + odds)
        smaller = odds * larger
        density = smoothing_factor * smaller * larger * inverse_bandwidth
        gradient[i] = weight * (smaller - q if error < 0.0 else (1.0 - q) - smaller)
        hessian[i] = weight * (density + hessian_floor / (bandwidth + abs(error)))
        work[i] = odds
    if arguments.link and arguments.use_expected_hessian:
        # The loss flattens in the link's η as the mean nears 0. For rows far from y, limit a step to twice the mean.
        for i in range(row_count):
            magnitude = abs(eta[i]) + _MIN_MEAN
            relative_error = (eta[i] - y[i]) / (magnitude + abs(y[i]))
            hessian[i] += 0.5 * abs(gradient[i]) * relative_error * relative_error / magnitude
    if not arguments.with_value:
        return 0.0
    for i in range(row_count):
        error = eta[i] - y[i]
        bandwidth = absolute_width + relative_width * abs(y[i])
        work[i] = smoothing_factor * bandwidth * log1p_unit(work[i]) + error * (-q if error < 0.0 else 1.0 - q)
    return dot(sample_weight, work, row_count)


@dataclass(frozen=True, repr=False)
class Quantile(Family):
    """The pinball loss, so that `predict` is a quantile of the target. It has no likelihood.

    Parameters
    ----------
    q : float
        Between 0 and 1; 0.5 is the median.
    link : {"identity", "log", "inverse"}

    Examples
    --------
    >>> import fastphi as fp
    >>> fp.fit(fp.Polynomial(0), range(5), [1, 2, 3, 4, 500], family=fp.Quantile(0.5)).coef.round()
    array([3.])
    """

    q: float
    link: str = field(default="identity", kw_only=True)
    # A fit sets these two: the bandwidth of the logistic kernel, and q(1 − q) over the density at the quantile.
    width: float = field(default=0.0, kw_only=True, repr=False, compare=False)
    dispersion: float = field(default=1.0, kw_only=True, repr=False, compare=False)

    kernel = compute_pinball_loss
    default_link = "identity"
    covariance_estimator = "quantile"
    nuisance_names = ("width", "dispersion")
    uses_fisher_scoring = True
    has_bandwidth = True
    has_dispersion = True
    has_likelihood = False
    has_deviance = False

    def validate_arguments(self) -> dict[str, Any]:
        if check_positive_float("q", self.q) >= 1:
            raise ValueError(f"q must be between 0 and 1, not {self.q}")
        return {
            "q": float(self.q),
            "width": check_positive_float("width", self.width, allow_zero=True),
            "dispersion": check_positive_float("dispersion", self.dispersion),
        }

    @property
    def description(self) -> str:
        return f"quantile {self.q:g}"

    @property
    def kernel_parameters(self) -> tuple[float, float]:
        return self.q, self.width

    def get_loss_scale(self, mean: float) -> float:
        return _LOSS_SCALE_FACTOR * self.width * (1.0 if self.has_default_link else self.dispersion)

    @property
    def robust_quantile_level(self) -> float:
        return self.q

    def get_bandwidths(self, values: Array) -> Array:
        """Return the bandwidth, in the units of y, for targets of these values.

        Smoothing with the bandwidth h estimates the quantile of y + h·L, where L is logistic. For a constant h that can
        be negative though y is not, and η of a log or inverse link would diverge. So there h is `width`·|y|.
        """
        bandwidths = np.broadcast_to(self.width, values.shape) if self.has_default_link else self.width * np.abs(values)
        return np.maximum(bandwidths, _MIN_BANDWIDTH)

    def get_width_unit(self, targets: TargetSummary) -> float:
        """Return the bandwidth of a typical row at `width` = 1."""
        return 1.0 if self.has_default_link else max(targets.magnitude, targets.spread)

    @property
    def max_width(self) -> float:
        """Up to this `width`, y·(1 + width·L) changes sign with a probability below q/e², so its quantile does not."""
        return math.inf if self.has_default_link else 1 / (2 - math.log(self.q))

    def initialize_nuisance(self, targets: TargetSummary) -> Self:
        bandwidth = max(_INITIAL_BANDWIDTH_FRACTION * float(np.ptp(targets.interval)), targets.min_scale)
        width = min(bandwidth / self.get_width_unit(targets), self.max_width)
        return replace(self, width=width, dispersion=bandwidth)

    def resolve_loss_parameters(self) -> Self:
        return replace(self, width=0.0)

    def get_fixed_dispersion(self, weight_summary: WeightSummary) -> float:
        return self.dispersion * super().get_fixed_dispersion(weight_summary)

    def compute_fitted_log_likelihood(self, loss: float, statistics: Array, weight_summary: WeightSummary) -> float:
        raise self.build_unsupported_error("likelihood")

    def compute_deviance(self, y: Array, eta: Array) -> Array:
        return np.asarray(2 * (y - eta) * np.where(y < eta, self.q - 1, self.q))
