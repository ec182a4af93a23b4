"""Link functions, which map the mean of the target to the linear predictor η."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy import ndarray as Array
from scipy import special

from ..kernels import links
from ..kernels.runtime.compiler import Routine

_MAX_LOG_ODDS = 20.0  # a probability of 2e-9, which no data set distinguishes from 0
_MAX_PROBIT = 6.0  # the same probability under the probit link
_MAX_LOG_HAZARD = 3.0  # and its complement under the cloglog link
_MAX_MEAN_RATIO = 4.0  # the largest plausible mean, divided by the largest target


class Link(NamedTuple):
    name: str
    compute_eta: Callable[[Array], Array]
    compute_mean: Callable[[Array], Array]
    compute_mean_derivative: Callable[[Array], Array]  # dμ/dη, as a function of η
    routine: Routine  # `compute_mean`, compiled
    get_plausible_range: Callable[[float, float], tuple[float, float]]  # from the targets' range to η's
    effect_label: str  # the axis label for a term's contribution to η

    def compute_initial_eta(self, means: Array) -> Array:
        """Return the η of each mean, or 0 where that is not finite."""
        with np.errstate(all="ignore"):
            eta = self.compute_eta(means)
        return np.where(np.isfinite(eta), eta, 0.0)

    def compute_mean_bounds(self, lower_eta: Array, upper_eta: Array) -> tuple[Array, Array]:
        """Return the range of the mean over an interval of η."""
        if self is not INVERSE:
            return self.compute_mean(lower_eta), self.compute_mean(upper_eta)
        # If the interval contains the pole at η = 0, the mean keeps the sign of the interval's midpoint.
        has_pole = (lower_eta <= 0) & (upper_eta >= 0)
        is_negative = upper_eta < -lower_eta
        lower = np.where(has_pole & is_negative, -np.inf, self.compute_mean(upper_eta))
        upper = np.where(has_pole & ~is_negative, np.inf, self.compute_mean(lower_eta))
        return lower, upper


def _get_identity_range(low: float, high: float) -> tuple[float, float]:
    margin = (high - low) / 2
    return low - margin, high + margin


def _get_log_range(low: float, high: float) -> tuple[float, float]:
    max_eta = math.log(_MAX_MEAN_RATIO * high) if high > 0 else 0.0
    min_target_eta = math.log(low) if low > 0 else min(max_eta, 0.0)
    return min_target_eta - _MAX_LOG_ODDS, max_eta


def _get_inverse_range(low: float, high: float) -> tuple[float, float]:
    if low < 0 or high <= 0:
        return -math.inf, math.inf
    return 1 / (_MAX_MEAN_RATIO * high), _MAX_MEAN_RATIO / low if low > 0 else math.inf


@np.errstate(divide="ignore")
def _invert(values: Array) -> Array:
    return 1 / values


@np.errstate(over="ignore")
def _compute_cloglog_mean(eta: Array) -> Array:
    return -np.expm1(-np.exp(eta))


@np.errstate(over="ignore")
def _compute_cloglog_derivative(eta: Array) -> Array:
    return np.exp(eta - np.exp(eta))


IDENTITY = Link(
    name="identity",
    compute_eta=np.asarray,
    compute_mean=np.asarray,
    compute_mean_derivative=np.ones_like,
    routine=links.invert_identity_link,
    get_plausible_range=_get_identity_range,
    effect_label="effect",
)
LOG = Link(
    name="log",
    compute_eta=np.log,
    compute_mean=np.exp,
    compute_mean_derivative=np.exp,
    routine=links.invert_log_link,
    get_plausible_range=_get_log_range,
    effect_label="effect on the log of the mean",
)
INVERSE = Link(
    name="inverse",
    compute_eta=_invert,
    compute_mean=_invert,
    compute_mean_derivative=lambda eta: -(_invert(eta) ** 2),
    routine=links.invert_inverse_link,
    get_plausible_range=_get_inverse_range,
    effect_label="effect on the inverse of the mean",
)
LOGIT = Link(
    name="logit",
    compute_eta=special.logit,
    compute_mean=special.expit,
    compute_mean_derivative=lambda eta: special.expit(eta) * special.expit(-eta),
    routine=links.invert_logit_link,
    get_plausible_range=lambda low, high: (-_MAX_LOG_ODDS, _MAX_LOG_ODDS),
    effect_label="effect on the log-odds",
)
PROBIT = Link(
    name="probit",
    compute_eta=special.ndtri,
    compute_mean=special.ndtr,
    compute_mean_derivative=lambda eta: np.exp(-0.5 * eta**2) / math.sqrt(2 * math.pi),
    routine=links.invert_probit_link,
    get_plausible_range=lambda low, high: (-_MAX_PROBIT, _MAX_PROBIT),
    effect_label="effect on the probit",
)
CLOGLOG = Link(
    name="cloglog",
    compute_eta=lambda mean: np.log(-np.log1p(-mean)),
    compute_mean=_compute_cloglog_mean,
    compute_mean_derivative=_compute_cloglog_derivative,
    routine=links.invert_cloglog_link,
    get_plausible_range=lambda low, high: (-_MAX_LOG_ODDS, _MAX_LOG_HAZARD),
    effect_label="effect on the log of the hazard",
)
LINKS = {link.name: link for link in (IDENTITY, LOG, INVERSE, LOGIT, PROBIT, CLOGLOG)}
# For each default link, the other links of its families, each with the routine that converts its η to the default's.
LINK_CONVERSIONS: dict[str, dict[str, Routine]] = {
    "identity": {"log": links.convert_log_to_identity, "inverse": links.convert_inverse_to_identity},
    "log": {"identity": links.convert_identity_to_log, "inverse": links.convert_inverse_to_log},
    "logit": {
        "probit": links.convert_probit_to_logit,
        "cloglog": links.convert_cloglog_to_logit,
        "log": links.convert_log_to_logit,
        "identity": links.convert_identity_to_logit,
    },
}
# For (default link, link): the open interval of η that gives a valid mean, where that is not every η.
VALID_ETA = {
    ("log", "identity"): (0.0, math.inf),
    ("log", "inverse"): (0.0, math.inf),
    ("logit", "identity"): (0.0, 1.0),
    ("logit", "log"): (-math.inf, 0.0),
}
