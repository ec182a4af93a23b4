"""The Tweedie (compound Poisson-gamma) distribution, for totals that are often 0 and otherwise positive."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import scipy  # which loads scipy.optimize on first use
from numpy import ndarray as Array
from scipy import special

from ..checks import check_positive_float
from ..kernels.elementary import exp, log
from ..kernels.losses import dot, get_loss_slots
from ..kernels.runtime.compiler import prefer_wide_vectors, routine
from ..kernels.runtime.records import LOSS_FUNCTION, get_arguments, get_loss_parameters
from ..sources.weights import WeightSummary
from .base import Family, ProfileLikelihoodInputs, TargetSummary
from .histogram import build_histogram, get_nodes
from .profile import maximize_profile_likelihood

_POWER_BOUNDS = (1.01, 1.99)  # toward 1, the likelihood of rounded amounts grows without bound
_MAX_POWER_STEP = 0.2
_DISPERSION_RTOL = 1e-5  # a relative change that counts as converged
_SAMPLE_UPDATE_COUNT = 4  # calls of `update_nuisance` in `mle`; each runs Newton's method to a small step
_MAX_LOG = 300  # bounds the log of a mean or a dispersion, whose square must not overflow
_MAX_ETA_VARIANCE = 1e6  # replaces the infinite variance of an unidentified η
_TERM_COUNT = 48  # the series then covers 12 standard deviations on each side of the largest term
# Above this power the terms can be spread widely while the first still matters. Summing every second term would then
# lose 11 digits, so up to `_MAX_CONSECUTIVE_RATE` more terms are summed, and consecutively.
_MIN_WIDE_SERIES_POWER = 1.6
_WIDE_TERM_COUNT = 64
_MAX_CONSECUTIVE_RATE = 24
_MAX_SERIES_RATE = 1e7  # with more summands on average, the distribution is normal to the precision of the series


@routine(LOSS_FUNCTION)
def compute_tweedie_loss(job: Array, tile: Array, row_count: int) -> float:
    """Half the deviance: ℓ = μᵃ/a + y·μ⁻ᵇ/b − yᵃ/(a·b), where μ = exp(η), a = 2 − power and b = power − 1."""
    prefer_wide_vectors()
    y, eta, sample_weight, gradient, hessian, work = get_loss_slots(tile)
    power = get_loss_parameters(job)[0]
    use_expected_hessian = get_arguments(job)[0].use_expected_hessian
    a, b = 2.0 - power, power - 1.0
    inverse_a, inverse_b = 1.0 / a, 1.0 / b
    for i in range(row_count):
        weight = sample_weight[i]
        mean_term = exp(a * eta[i])
        target_term = y[i] * exp(-b * eta[i])
        target_term = target_term if y[i] > 0.0 else 0.0
        gradient[i] = weight * (mean_term - target_term)
        hessian[i] = weight * (mean_term if use_expected_hessian else a * mean_term + b * target_term)
        work[i] = mean_term * inverse_a + target_term * inverse_b
    if not get_arguments(job)[0].with_value:
        return 0.0
    for i in range(row_count):
        saturated_loss = exp(a * log(y[i])) * (inverse_a * inverse_b)
        work[i] -= saturated_loss if y[i] > 0.0 else 0.0
    return dot(sample_weight, work, row_count)


@dataclass(frozen=True, repr=False)
class Tweedie(Family):
    """A Poisson number of gamma amounts, with the variance dispersion·μ^power.

    A plain sample's parameters are (mean, dispersion, power).

    Parameters
    ----------
    power : float, optional
        Between 1 and 2.
    dispersion : float, optional
        By default these two are estimated, and `model.family` holds the estimates.
    link : {"log", "identity", "inverse"}

    Examples
    --------
    >>> import fastphi as fp
    >>> round(float(fp.Tweedie(1.5).likelihood([0], 1, 2)), 3)
    0.368
    """

    power: Any = None
    dispersion: Any = None
    link: str = field(default="log", kw_only=True)

    kernel = compute_tweedie_loss
    support = "values of at least 0"
    min_target = 0.0
    can_separate = True
    has_dispersion = True
    needs_profile_likelihood = True

    def validate_arguments(self) -> dict[str, Any]:
        power = None if self.power is None else check_positive_float("power", self.power)
        if power is not None and not 1 < power < 2:
            raise ValueError(f"power must be between 1 and 2, not {self.power}; 1 is Poisson and 2 is Gamma")
        dispersion = None if self.dispersion is None else check_positive_float("dispersion", self.dispersion)
        return {"power": power, "dispersion": dispersion}

    def _compute_log_likelihood(self, sample: Array, mean: float, dispersion: Any = None, power: Any = None) -> float:
        family = replace(
            self,
            power=self._require_parameter("power", power),
            dispersion=self._require_parameter("dispersion", dispersion),
        )
        loss = family.compute_deviance(sample, np.log(check_positive_float("mean", mean))).sum() / 2
        log_targets = np.log(sample[sample > 0])
        log_dispersions = math.log(family.dispersion) + (family.power - 2) * log_targets
        saturated_log_densities = _compute_unit_log_density(family.power, log_dispersions) - log_targets
        return float(np.sum(saturated_log_densities) - loss / family.dispersion)

    def mle(self, x: Any) -> tuple[float, float, float]:
        sample = self._read_sample(x)
        if sample.min() == sample.max():
            raise ValueError("x is constant, so the dispersion has no estimate")
        targets = TargetSummary(float(sample.mean()), (sample.min(), sample.max()))
        eta = np.log(targets.mean)

        def evaluate_families(families: Sequence[Tweedie]) -> list[tuple[float, Array]]:
            return [
                (family.compute_deviance(sample, eta).sum() / 2, family._sum_frequency_statistics(sample, None))
                for family in families
            ]

        inputs = ProfileLikelihoodInputs(evaluate_families, WeightSummary(sample.size, sample.size), targets)
        fitted = self.initialize_nuisance(targets)
        for _ in range(_SAMPLE_UPDATE_COUNT):
            fitted, _ = self.update_nuisance(fitted, inputs)
        return targets.mean, fitted.dispersion, fitted.power

    @property
    def kernel_parameters(self) -> tuple[float]:
        return (self.power,)

    def get_loss_scale(self, mean: float) -> float:
        return mean ** (2 - self.power) or 1.0

    @property
    def nuisance_names(self) -> tuple[str, ...]:
        return tuple(name for name in ("power", "dispersion") if getattr(self, name) is None)

    def initialize_nuisance(self, targets: TargetSummary) -> Self:
        return replace(self, power=self.power or 1.5)

    def update_nuisance(self, current: Self, inputs: ProfileLikelihoodInputs) -> tuple[Self, bool]:
        fitted = replace(self, power=current.power)
        has_power_converged = True
        if self.power is None:
            fitted, has_power_converged = maximize_profile_likelihood(
                lambda power: replace(self, power=power), current.power, _POWER_BOUNDS, inputs, _MAX_POWER_STEP
            )
        ((loss, statistics),) = inputs.evaluate_families([fitted])
        dispersion, _ = fitted._profile_dispersion(loss, statistics)
        has_dispersion_converged = abs((current.dispersion or 0) / dispersion - 1) < _DISPERSION_RTOL
        return replace(fitted, dispersion=dispersion), has_power_converged and has_dispersion_converged

    def describe_nuisance_bound(self, fitted: Self, targets: TargetSummary) -> str | None:
        if self.power is not None or fitted.power not in _POWER_BOUNDS:
            return None
        alternative = "quasipoisson" if fitted.power < 1.5 else "gamma"
        return f'the power is held at {fitted.power}, a bound of its range; family="{alternative}" may suit y'

    def resolve_loss_parameters(self) -> Self:
        self._require_parameter("power")
        return self

    @property
    def uses_pearson_dispersion(self) -> bool:
        return self.dispersion is None

    def get_fixed_dispersion(self, weight_summary: WeightSummary) -> float:
        return self.dispersion

    def _sum_frequency_statistics(self, y: Array, frequency: Array | None) -> Array:
        return self._sum_statistics(y, frequency, None)

    def _sum_precision_statistics(self, y: Array, precision: Array, weight_summary: WeightSummary) -> Array:
        return self._sum_statistics(y, None, precision)

    def _sum_statistics(self, y: Array, frequency: Array | None, precision: Array | None) -> Array:
        """Return 0, then over the positive targets Σ log y and a histogram of log(y^(power − 2)/precision)."""
        indices = np.flatnonzero(y)
        log_targets = np.log(y[indices], dtype=float)
        counts = np.ones(len(indices)) if frequency is None else frequency[indices]
        log_factors = (self.power - 2) * log_targets
        if precision is not None:
            log_factors -= np.log(precision[indices], dtype=float)
        return np.concatenate([[0.0, counts @ log_targets], build_histogram(log_factors, counts)])

    def _profile_dispersion(self, loss: float, statistics: Array) -> tuple[float, float]:
        """Return the given or the most likely dispersion, and the log-likelihood there."""
        log_target_sum = statistics[1]
        log_factors, counts = get_nodes(statistics[2:])
        if self.dispersion is None and not (loss > 0 and counts.size):  # a perfect fit, or every target is 0
            return 1e-300, math.inf if counts.size else 0.0

        def compute_objective(log_dispersion: float) -> float:
            log_densities = _compute_unit_log_density(self.power, log_factors + log_dispersion)
            return loss * math.exp(-log_dispersion) + log_target_sum - counts @ log_densities

        if self.dispersion is not None:
            return self.dispersion, -compute_objective(math.log(self.dispersion))
        # This is the optimum if the totals are nearly normal. If positive totals are rare, the optimal dispersion is
        # smaller by a factor of up to (power − 1)/2.
        normal_optimum = math.log(2 * loss / counts.sum())
        bounds = (normal_optimum + math.log((self.power - 1) / 2) - 1, normal_optimum + 1)
        optimum = scipy.optimize.minimize_scalar(compute_objective, bounds=bounds, options={"xatol": 1e-7})
        return math.exp(optimum.x), -optimum.fun

    def compute_fitted_log_likelihood(self, loss: float, statistics: Array, weight_summary: WeightSummary) -> float:
        return self._profile_dispersion(loss, statistics)[1]

    def compute_deviance(self, y: Array, eta: Array) -> Array:
        a, b = 2 - self.power, self.power - 1
        return np.asarray(2 * (np.exp(a * eta) / a + y * np.exp(-b * eta) / b - y**a / (a * b)))

    def compute_variance(self, mean: Array) -> Array:
        return np.asarray(mean**self.power)

    @np.errstate(all="ignore")
    def compute_predictive_quantile(
        self, level: float, eta: Array, eta_variance: Array, dispersion: float, residual_df: float
    ) -> Array:
        """The exact probability of 0, and a shifted gamma with the first three moments of the positive totals."""
        mean = np.exp(eta.clip(-_MAX_LOG, _MAX_LOG))
        relative_variance = dispersion * mean ** (self.power - 2) + np.minimum(eta_variance, _MAX_ETA_VARIANCE)
        positive_probability = -np.expm1(-1 / ((2 - self.power) * relative_variance))

        # Moments of a positive total, divided by its mean. Without zeros, the central moments are known directly.
        second_moment = positive_probability * (1 + relative_variance)
        third_moment = positive_probability**2 * (1 + 3 * relative_variance + self.power * relative_variance**2)
        has_zeros = positive_probability < 1
        variance = np.where(has_zeros, second_moment - 1, relative_variance)
        third_cumulant = np.where(has_zeros, third_moment - 3 * second_moment + 2, self.power * relative_variance**2)

        scale = third_cumulant / (2 * variance)
        shape = variance / scale**2
        positive_level = 1 - (1 - level) / positive_probability
        relative_total = 1 + scale * (special.gammaincinv(shape, positive_level.clip(0, 1)) - shape)
        return np.where(positive_level > 0, np.maximum(relative_total, 0) * mean / positive_probability, 0.0)


def _compute_unit_log_density(power: float, log_dispersions: Array) -> Array:
    """Return the log density of y = 1 at the mean 1, for each log dispersion.

    It is a series over the number of gamma summands: Dunn and Smyth (2005), "Series evaluation of Tweedie exponential
    dispersion model densities". SciPy's `log_wright_bessel` sums the same series, but is wrong by 1e-3 at the power
    1.05 and overflows at 1.01.
    """
    a, b = 2 - power, power - 1
    shape = a / b  # of one summand
    log_dispersions = log_dispersions[:, None]
    rate = np.exp(-log_dispersions.clip(-_MAX_LOG, _MAX_LOG)) / a  # the mean number of summands
    mode = np.minimum(rate, _MAX_SERIES_RATE)

    # The terms are a smooth peak of the width √(mode·b), so the trapezoidal rule at half that spacing is exact.
    stride = np.maximum(1, np.sqrt(mode * b) / 2)
    term_count = _TERM_COUNT
    if power > _MIN_WIDE_SERIES_POWER:
        term_count = _WIDE_TERM_COUNT
        stride[mode < _MAX_CONSECUTIVE_RATE] = 1
    counts = np.maximum(1, np.floor(mode - stride * term_count / 2)) + stride * np.arange(term_count)
    log_terms = (
        counts * (np.log(rate) - shape * (log_dispersions + math.log(b)))
        - special.gammaln(counts + 1)
        - special.gammaln(counts * shape)
    )
    max_log_term = log_terms.max(1, keepdims=True)
    series = max_log_term + np.log(stride * np.exp(log_terms - max_log_term).sum(1, keepdims=True)) - rate / b
    normal_limit = -0.5 * (log_dispersions + math.log(2 * math.pi))
    return np.where(rate < _MAX_SERIES_RATE, series, normal_limit)[:, 0]
