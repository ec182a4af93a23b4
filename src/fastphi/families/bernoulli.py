"""Binary targets, and proportions of a number of trials."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy import ndarray as Array
from scipy import special

from ..checks import check_positive_float
from ..kernels.elementary import exp_negative, log1p_unit
from ..kernels.losses import dot, get_loss_slots
from ..kernels.runtime.compiler import prefer_wide_vectors, routine
from ..kernels.runtime.records import LOSS_FUNCTION, get_arguments
from ..sources.weights import WeightSummary
from .quasi import QuasiFamily

_INTEGER_TOLERANCE = 1e-3  # of a number of successes, which is the product of a rounded proportion


@routine(LOSS_FUNCTION)
def compute_bernoulli_loss(job: Array, tile: Array, row_count: int) -> float:
    """ℓ = log(1 + exp(η)) − y·η."""
    prefer_wide_vectors()
    y, eta, sample_weight, gradient, hessian, work = get_loss_slots(tile)
    for i in range(row_count):
        # The smaller of p and 1 − p has full relative precision in both tails.
        odds = exp_negative(-abs(eta[i]))
        larger = 1.0 / (1.0 + odds)
        smaller = odds * larger
        target = y[i]
        weight = sample_weight[i]
        error = smaller - target if eta[i] < 0.0 else (1.0 - target) - smaller
        gradient[i] = weight * error
        hessian[i] = weight * smaller * larger
        work[i] = odds
    if not get_arguments(job)[0].with_value:
        return 0.0
    for i in range(row_count):
        target = y[i]
        work[i] = log1p_unit(work[i]) + eta[i] * (-target if eta[i] < 0.0 else 1.0 - target)
    return dot(sample_weight, work, row_count)


@dataclass(frozen=True, repr=False)
class Bernoulli(QuasiFamily):
    """Targets that are 0 or 1. A plain sample's parameter is p.

    For the binomial distribution, give the proportion as the target and its trials as `sample_weight`.

    Parameters
    ----------
    dispersion : float or None
        The variance over the binomial one. None is the quasi-binomial family, which takes Pearson's estimate.
    link : {"logit", "probit", "cloglog", "log", "identity"}

    Examples
    --------
    >>> import fastphi as fp
    >>> fp.Bernoulli().mle([1, 0, 1, 1])
    0.75
    """

    link: str = field(default="logit", kw_only=True)

    kernel = compute_bernoulli_loss
    default_link = "logit"
    support = "values from 0 to 1"
    min_target = 0.0
    max_target = 1.0
    can_separate = True

    @property
    def name(self) -> str:
        return "quasibinomial" if self.has_dispersion else "bernoulli"

    def _compute_log_likelihood(self, sample: Array, p: float) -> float:
        self._require_likelihood()
        if check_positive_float("p", p, allow_zero=True) > 1:
            raise ValueError(f"p must be from 0 to 1, not {p}")
        return float(special.xlogy(sample.sum(), p) + special.xlog1py((1 - sample).sum(), -p))

    def mle(self, x: Any) -> float:
        return float(self._read_sample(x).mean())

    @property
    def uses_fisher_scoring(self) -> bool:
        return self.link in ("log", "identity") or (self.has_dispersion and not self.has_default_link)

    def get_loss_scale(self, mean: float) -> float:
        return mean * (1 - mean) if 0 < mean < 1 else 0.25

    def _sum_precision_statistics(self, y: Array, precision: Array, weight_summary: WeightSummary) -> Array:
        """−Σ log C(w, w·y), over the rows whose trials w and successes w·y are integers."""
        is_mixed = (y > 0) & (y < 1)  # the other rows' binomial coefficient is 1
        trials = precision[is_mixed].astype(float)
        counts = np.array([trials, trials * y[is_mixed]])
        is_integer = np.isclose(counts, np.rint(counts), rtol=1e-6, atol=_INTEGER_TOLERANCE).all(0)
        trials, successes = np.rint(counts[:, is_integer])
        return np.array([np.sum(np.log1p(trials) + special.betaln(trials - successes + 1, successes + 1))])

    def compute_saturated_loss(self, y: Array) -> Array | float:
        is_binary = y.dtype.kind != "f" or np.array_equal(y, y > 0)
        return 0.0 if is_binary else special.entr(y) + special.entr(1 - y)

    def compute_deviance(self, y: Array, eta: Array) -> Array:
        loss = y * np.logaddexp(0, -eta) + (1 - y) * np.logaddexp(0, eta)
        return np.asarray(2 * (loss - self.compute_saturated_loss(y)))

    def compute_variance(self, mean: Array) -> Array:
        return np.asarray(mean * (1 - mean))

    def compute_predictive_quantile(
        self, level: float, eta: Array, eta_variance: Array, dispersion: float, residual_df: float
    ) -> Array:
        # The mean of σ(−η), as in MacKay (1992), "The evidence framework applied to classification networks".
        zero_probability = special.expit(-eta / np.sqrt(1 + np.pi * eta_variance / 8))
        return np.asarray(zero_probability < level, float)
