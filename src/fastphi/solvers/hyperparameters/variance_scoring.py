"""Fisher scoring for the variances of large categories, from a stochastic gradient and without a line search."""

import math
from typing import NamedTuple

import numpy as np
import scipy  # which loads scipy.optimize only when it is used
from numpy import ndarray as Array

from ...linalg.crossed.sampler import BATCH_SIZE

_MAX_DECREASE = 8.0  # of each log λ in one step
_INITIAL_MAX_INCREASE = 3.0  # it doubles while a variance keeps falling toward 0
_MIN_EDF = 1e-4  # a variance that is falling and has fewer effective degrees of freedom is treated as 0
_MIN_GAIN = 1e-6  # of the criterion; a step that predicts less is along a flat direction, and need not converge
_MIN_RELEVANT_DECREASE = 1.0  # of log λ; a variance that grows faster has not converged, whatever its predicted gain
_MIN_EIGENVALUE = 1e-3  # of the scaled information; it limits steps among variances that the data cannot separate
_MIN_CONTRACTION = 0.5  # a step that reverses the last and is larger than this fraction of it is an oscillation

_MAX_SAMPLE_COUNT = 512
_MIN_SAMPLE_GROWTH = 1.5  # a smaller factor is within the noise of the estimated errors
_MAX_SAMPLING_ERROR = 2.5e-3  # the Monte Carlo standard error of log λ, so that four of them are 1%
# The same, relative to the statistical variance of log λ. This limit is the larger one for a variance within two
# standard errors of 0, whose relative error does not matter.
_MAX_ERROR_PER_VARIANCE = 0.01
_MAX_SAMPLING_STEP = 0.3  # further from the optimum, more samples are not worth their cost
_MIN_SQUARED_NORM = 1e-300  # prevents a division by 0


class VarianceScore(NamedTuple):
    """The REML criterion's derivatives in log λ, for k components. Its gradient is `squared_norms` − `edf`."""

    squared_norms: Array  # (k,): each component's penalty, over the dispersion
    edf: Array  # (k,)
    edf_errors: Array  # (k,): their Monte Carlo standard errors
    information: Array  # (k, k): the average information


class VarianceStepper(NamedTuple):
    """The last step, and the step-size control for the next. Each array has the shape (k,)."""

    step: Array  # of log λ
    max_increase: Array
    damping: Array  # the factor of the next step
    sample_count: int = BATCH_SIZE  # for the next score
    change: float = math.inf  # the largest relevant undamped step; at least _MAX_SAMPLING_STEP if `sample_count` grew

    @classmethod
    def from_count(cls, count: int) -> VarianceStepper:
        return cls(np.zeros(count), np.full(count, _INITIAL_MAX_INCREASE), np.ones(count))

    def advance(self, score: VarianceScore, min_step: Array, max_step: Array) -> VarianceStepper:
        """Return the stepper whose `step` is the next change of log λ, between `min_step` and `max_step`.

        Scoring is exact for the variance 1/λ of a balanced design, so the step is taken in the variances: each is
        multiplied by 1 + (information⁻¹·gradient)ᵢ.
        """
        gradient = score.squared_norms - score.edf
        min_step = np.maximum(min_step, -_MAX_DECREASE)
        max_step = np.minimum(max_step, self.max_increase)
        max_step[(score.edf < _MIN_EDF) & (gradient <= 0)] = 0
        information = _estimate_expected_information(score)
        relative_changes, is_free = _solve_within_bounds(
            information, gradient, np.expm1(-max_step), np.expm1(-min_step)
        )
        step = -np.log1p(relative_changes)

        is_reversed = step * self.step < 0
        is_oscillating = is_reversed & (np.abs(step) * self.damping > _MIN_CONTRACTION * np.abs(self.step))
        relaxed_damping = np.where(is_reversed, self.damping, np.minimum(2 * self.damping, 1))
        damping = np.where(is_oscillating, self.damping / 2, relaxed_damping)
        max_increase = np.where(~is_free & (step > 0), 2 * self.max_increase, _INITIAL_MAX_INCREASE)

        inverse = np.zeros(information.shape)
        free_block = np.ix_(is_free, is_free)
        inverse[free_block] = np.linalg.inv(information[free_block])
        sampling_errors = np.sqrt(inverse**2 @ score.edf_errors**2)  # of log λ
        # The criterion is flat in log λ near the variance 0, so a variance that is leaving 0 predicts no gain yet.
        is_relevant = (np.abs(step * gradient) > _MIN_GAIN) | (step < -_MIN_RELEVANT_DECREASE)
        change = float(np.abs(step[is_relevant & (np.abs(step) > sampling_errors)]).max(initial=0))

        sample_count = self.sample_count
        if change < _MAX_SAMPLING_STEP:
            statistical_variances = 2 * inverse.diagonal()  # the criterion is twice the log-likelihood
            sample_count = self._select_sample_count(sampling_errors, statistical_variances)
        if sample_count > self.sample_count:
            change = max(change, _MAX_SAMPLING_STEP)
        return VarianceStepper(damping * step, max_increase, damping, sample_count, change)

    def _select_sample_count(self, sampling_errors: Array, statistical_variances: Array) -> int:
        """Return the count at which each Monte Carlo error of log λ is small. Its square falls like 1/count."""
        max_errors = np.maximum(_MAX_SAMPLING_ERROR, _MAX_ERROR_PER_VARIANCE * statistical_variances)
        required_count = min(self.sample_count * (sampling_errors / max_errors).max() ** 2, _MAX_SAMPLE_COUNT)
        if not required_count > _MIN_SAMPLE_GROWTH * self.sample_count:
            return self.sample_count
        return BATCH_SIZE * math.ceil(required_count / BATCH_SIZE)


def _estimate_expected_information(score: VarianceScore) -> Array:
    """Return a positive definite estimate of Fisher's information.

    The average information is proportional to `squared_norms`, whose expectation is `edf`, so it is rescaled by their
    ratio. Far from the optimum, that gives much better steps.
    """
    edf = np.maximum(score.edf, _MIN_EDF)
    diagonal = score.information.diagonal()
    is_resolved = (diagonal > 0) & (score.edf > _MIN_EDF)  # otherwise the information is mostly rounding error
    roots = np.sqrt(np.where(is_resolved, diagonal, np.inf))
    correlation = score.information / roots / roots[:, None]
    np.fill_diagonal(correlation, 1)
    eigenvalues, eigenvectors = np.linalg.eigh(correlation)
    correlation = eigenvectors * np.maximum(eigenvalues, _MIN_EIGENVALUE) @ eigenvectors.T
    # The information is the sum of squares of values in [0, 1] whose sum is the edf.
    expected_diagonal = (diagonal / np.maximum(score.squared_norms, _MIN_SQUARED_NORM)).clip(_MIN_EDF**2, 1) * edf
    return np.asarray(correlation * np.sqrt(np.outer(expected_diagonal, expected_diagonal)))


def _solve_within_bounds(matrix: Array, right_side: Array, lower: Array, upper: Array) -> tuple[Array, Array]:
    """Minimise ½·xᵀ·matrix·x − right_sideᵀ·x over lower ≤ x ≤ upper. Also return the mask of entries not at a bound."""
    scales = np.sqrt(matrix.diagonal())
    factor = np.linalg.cholesky(matrix / scales / scales[:, None])
    target = np.linalg.solve(factor, right_side / scales)
    result = scipy.optimize.lsq_linear(factor.T, target, (lower * scales, np.nextafter(upper * scales, np.inf)), "bvls")
    return (result.x / scales).clip(lower, upper), result.active_mask == 0
