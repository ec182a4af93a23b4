"""Wald intervals for the mean, and predictive intervals for new observations."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray as Array
from scipy import special

from ..families import Family
from ..fitting.covariance_factor import CovarianceFactor

MIN_DISPERSION = 1e-300  # replaces the 0 of a perfect fit, so that an infinite variance times it is not NaN
# The families' approximations of predictive quantiles fail above this half-width of η's interval, which occurs far
# outside the data. The interval of an observation is then widened to include that of the mean.
_MAX_RELIABLE_HALF_WIDTH = 3.0


class ErrorModel(NamedTuple):
    """Turns one output's variances at dispersion 1 into intervals. `tail_probability` is (1 − level) / 2."""

    family: Family  # with its estimated parameters
    covariance: CovarianceFactor
    dispersion: float
    residual_df: Any  # a number, or one for each row; infinite if the dispersion is known
    observation_dispersion: Any  # of a new observation: a number, or one for each row
    joint_parameter_factor: CovarianceFactor | None = None  # shares its columns with `covariance`
    scale: ErrorModel | None = None  # of log σ, if a second predictor models it

    def compute_half_width(self, tail_probability: float, variance: Array) -> Array:
        """Return q·√(dispersion·variance), where q is the upper quantile of Student's t, or normal for infinite df."""
        if np.all(self.residual_df < math.inf):
            critical_value = -special.stdtrit(self.residual_df, tail_probability)
        else:
            critical_value = -special.ndtri(tail_probability)
        return np.sqrt(variance) * (critical_value * math.sqrt(max(self.dispersion, MIN_DISPERSION)))

    @np.errstate(over="ignore")
    def compute_mean_bounds(self, eta: Array, half_width: Array) -> tuple[Array, Array]:
        return self.family.compute_mean_bounds(eta - half_width, eta + half_width)

    @np.errstate(over="ignore", invalid="ignore")
    def compute_bounds(self, tail_probability: float, kind: str, eta: Array, variance: Array) -> tuple[Array, Array]:
        """Return the lower and upper bounds of the "mean" or of an "observation". Every array has the shape (n,)."""
        family = self.family
        half_width = self.compute_half_width(tail_probability, variance)
        lower_mean, upper_mean = self.compute_mean_bounds(eta, half_width)
        if kind == "mean":
            return lower_mean, upper_mean

        variance = max(self.dispersion, MIN_DISPERSION) * variance
        if not family.has_default_link:  # predictive quantiles take η under the default link
            deviation = np.sqrt(variance)
            half_width = np.abs(family.to_default_eta(eta + deviation) - family.to_default_eta(eta - deviation))
            variance = half_width**2 / 4
            eta = family.to_default_eta(eta)
        lower, upper = (
            family.compute_predictive_quantile(p, eta, variance, self.observation_dispersion, self.residual_df)
            for p in (tail_probability, 1 - tail_probability)
        )
        is_unreliable = (half_width > _MAX_RELIABLE_HALF_WIDTH) & (family.default_link != "identity")
        lower = np.where(is_unreliable, np.fmin(lower, np.floor(lower_mean)), lower)
        upper = np.where(is_unreliable, np.fmax(upper, np.ceil(upper_mean)), upper)
        return lower, upper
