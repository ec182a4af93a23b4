"""Functions that the Poisson and negative binomial families share."""

from collections.abc import Callable

import numpy as np
import scipy  # which loads scipy.stats on first use
from numpy import ndarray as Array
from scipy import special

_MAX_LOG_MEAN = 690.0  # exp overflows at 709.8, and a quantile can exceed the mean
_MAX_EXACT_COUNT = 1e5  # SciPy's quantile search slows down as counts grow, and a shifted gamma is then as accurate
_MIN_RATE_VARIANCE = 1e-12  # these two keep the negative binomial's shape positive and finite
_MAX_RATE_VARIANCE = 1e12


def compute_saturated_count_loss(counts: Array) -> Array:
    """Return the negative Poisson log-probability of each count, at a rate equal to it."""
    return np.asarray(special.gammaln(counts + 1) + counts - special.xlogy(counts, counts))


def map_counts(function: Callable[[Array], Array], y: Array) -> Array:
    """Return function(y), from a lookup table if y holds small integers."""
    y = y.astype(np.float64, copy=False)
    max_count = y.max()
    if max_count < y.size // 2:
        counts = y.astype(np.intp)
        if np.array_equal(counts, y):
            return function(np.arange(max_count + 1))[counts]
    return function(y)


def compute_count_mean(eta: Array) -> Array:
    return np.asarray(np.exp(np.minimum(eta, _MAX_LOG_MEAN)))


def compute_count_quantile(level: float, mean: Array, rate_variance: Array) -> Array:
    """Return a quantile of a Poisson count whose rate is gamma-distributed with the variance rate_variance·mean²."""
    rate_variance = np.minimum(rate_variance, _MAX_RATE_VARIANCE)
    is_small = mean * (1 + rate_variance) < _MAX_EXACT_COUNT

    size = 1 / np.maximum(rate_variance, _MIN_RATE_VARIANCE)
    exact = scipy.stats.nbinom.ppf(level, size, size / (size + np.where(is_small, mean, 0)))

    # A shifted gamma distribution with the same first three moments.
    excess_dispersion = mean * rate_variance
    scale = (1 + 2 * excess_dispersion) / 2
    shape = (mean / scale) * ((1 + excess_dispersion) / scale)
    approximate = np.round(scale * special.gammaincinv(shape, level) - mean / (1 + 2 * excess_dispersion))
    return np.where(is_small, exact, np.maximum(approximate, 0))
