"""Find the smoothing parameters that a sample set far too high, because it lacked the rows that carry an effect."""

import numpy as np
from numpy import ndarray as Array

_LOG_CHANGES = -np.arange(2.0, 31.0, 2.0)  # Fellner and Schall's update itself makes any smaller change
_MIN_GAIN = 12.0  # of twice the log-likelihood; a null direction reaches it with probability 10⁻⁴
_MIN_INFORMATION = 1e-12  # relative to the penalty; below this, 1/V − s is rounding error


def find_log_lambda_decreases(
    components: Array, term_features: list[slice], strengths: Array, theta: Array, variances: Array, dispersion: float
) -> Array:
    """Return the decrease of each log smoothing parameter that escapes a plateau or local optimum of REML; 0 for most.

    Under a strong penalty the restricted likelihood is flat, so local updates stall. Coefficient j, with the penalty
    sⱼ, the estimate θⱼ and the posterior variance φ·Vⱼ, has the information hⱼ = 1/Vⱼ − sⱼ and the score gⱼ = θⱼ/Vⱼ
    once the others are integrated out. As a function of its penalty s, twice the log-likelihood is then
    gⱼ² / (φ·(hⱼ + s)) − log(1 + hⱼ/s), up to a constant (Tipping and Faul, 2003, "Fast marginal likelihood
    maximisation for sparse Bayesian models"). Its sum over a term is scanned on a grid, with no factorisation.

    `components` is (component_count, size), multiplied by λ, and `term_features` has each one's term.
    `strengths`, `theta` and `variances` hold s, θ and V. The result is (component_count,).
    """
    changes = np.zeros(len(components))
    term_starts = np.array([features.start for features in term_features])
    for term_start in np.unique(term_starts):
        is_member = term_starts == term_start
        term_penalty = components[is_member].sum(0)
        indices = np.flatnonzero((term_penalty > 0) & (variances > 0))
        current = strengths[indices]
        information = np.maximum(1 / variances[indices] - current, _MIN_INFORMATION * current)
        squared_scores = (theta[indices] / variances[indices]) ** 2 / dispersion
        unscaled = np.maximum(current - term_penalty[indices], 0)
        trials = unscaled + np.exp(np.append(0, _LOG_CHANGES))[:, None] * term_penalty[indices]
        criterion = (squared_scores / (information + trials) - np.log1p(information / trials)).sum(1)
        gains = criterion[1:] - criterion[0]
        if gains.max() > _MIN_GAIN:
            changes[is_member] = _LOG_CHANGES[gains.argmax()]
    return changes
