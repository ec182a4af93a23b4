"""A fixed-point iteration toward the REML estimate, precise enough for predictions.

With V = (H + S)⁻¹, each step multiplies λᵢ by (tr(S⁻¹·Sᵢ) − tr(V·Sᵢ))·dispersion/(θᵀ·Sᵢ·θ). That needs one
factorisation, where a Newton step with its line search needs several. See Wood and Fasiolo (2017), "A generalized
Fellner-Schall method for smoothing parameter optimization with application to Tweedie location, scale and shape
models".
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy import ndarray as Array

from ...linalg.quadratic_penalty import QuadraticPenalty
from ...objective.quadratic_model import QuadraticModel
from ..penalties.base import NewtonStep
from ..penalties.smoothing import ReferenceLogLambda, Smoothing, SmoothingEstimator
from .plateau_scan import find_log_lambda_decreases

# Offsets of log λ from its `ReferenceLogLambda`.
_LOWER_BOUND_OFFSET = -20.0
_UPPER_BOUND_OFFSET = 12.0
_START_OFFSET = -1.0
_NEW_TERM_OFFSET = 2.0  # a term that joins a fit starts with a strong penalty, or the first step could overshoot

_MAX_STEPS = 20
_TOLERANCE = 0.02  # of the mean change of log λ, weighted by effective degrees of freedom
_MAX_STEP = 3.0  # the largest change of each log λ in one step
_MAX_WORKING_DECREASE = 1.5  # of log λ, if the loss is not quadratic and its model is only locally accurate
_MOMENTUM = 0.5  # of the previous step, if it had the same sign; the plain iteration converges linearly
_RATIO_FLOOR = 1e-9  # added to the update's numerator and denominator, which both vanish as λ grows
_TOLERANCE_PER_COEFFICIENT = 1 / 200  # λ is final once the Newton decrement is below 1 + this·coefficient count

# Residual df = min(n − edf, 1.25·n − 1.5·edf). The second is smaller above edf = n/2, and prevents interpolation.
_ROW_FACTOR = 1.25
_EDF_FACTOR = 1.5
_MIN_RESIDUAL_DF = 1e-3
# Floors of the deviance, relative to the initial loss. With more coefficients than rows, the inverse of the floor is
# the condition number.
_MIN_RELATIVE_DEVIANCE = 1e-10
_MIN_RELATIVE_DEVIANCE_IF_UNDERDETERMINED = 1e-6
_TINY = 1e-300


@dataclass(frozen=True, kw_only=True)
class FellnerSchallEstimator(SmoothingEstimator):
    """For least squares, an update iterates to convergence. Otherwise it is one step, which the next update uses."""

    name = "Fellner-Schall"
    is_approximate = True

    allows_overdispersion: bool = False  # use Pearson's dispersion if it exceeds the known one
    # Whether the data exceed the sample size, so that `start` was estimated on a sample. The update on the first exact
    # Hessian then iterates to convergence. `update_count` counts only exact Hessians.
    starts_from_sample: bool = False

    def get_tolerance(self, model: QuadraticModel) -> float:
        if not model.is_exact:  # a sample's Hessian can miss rare levels
            return 0.0
        return 1 + _TOLERANCE_PER_COEFFICIENT * len(model.gradient)

    def _estimate(self, penalty: Smoothing, model: QuadraticModel, dispersion: float | None) -> NewtonStep:
        theta_model = penalty.transform_model(model)
        reference = ReferenceLogLambda.from_diagonal(theta_model.hessian_diagonal, penalty.components)
        corrects_sample = self.starts_from_sample and model.is_exact and not self.update_count
        min_step = -_MAX_STEP if self.is_least_squares else -_MAX_WORKING_DECREASE
        next_log_lambda = self._get_start(reference)
        step = np.zeros(len(next_log_lambda))

        for iteration in range(_MAX_STEPS if self.is_least_squares or corrects_sample else 1):
            log_lambda = next_log_lambda
            components = np.exp(log_lambda)[:, None] * penalty.components
            strengths = components.sum(0) + penalty.scaled_fixed_strengths
            theta_penalty = QuadraticPenalty(strengths)
            factorization = theta_model.factorize(theta_penalty, penalty.is_free)
            theta = theta_model.expansion_point + theta_model.compute_newton_step(factorization, theta_penalty)[0]
            variances = factorization.compute_inverse_diagonal()
            edf = np.where(penalty.is_free, (1 - strengths * variances).clip(0), 0)
            current_dispersion = self._estimate_dispersion(theta_model, theta, edf.sum(), dispersion)

            if corrects_sample and iteration == 0:
                decreases = find_log_lambda_decreases(
                    components, penalty.term_features, strengths, theta, variances, current_dispersion
                )
                if decreases.any():
                    next_log_lambda = log_lambda + decreases
                    continue

            component_edf = components @ (edf / np.maximum(strengths, _TINY))
            component_penalties = components @ theta**2 / current_dispersion
            ratios = (component_edf + _RATIO_FLOOR) / (component_penalties + _RATIO_FLOOR)
            change = np.log(ratios).clip(-_MAX_STEP, _MAX_STEP)
            step = np.where(change * step > 0, change + _MOMENTUM * step, change).clip(min_step, _MAX_STEP)
            next_log_lambda = (log_lambda + step).clip(
                reference.minimum + _LOWER_BOUND_OFFSET, reference.maximum + _UPPER_BOUND_OFFSET
            )
            if np.abs(change) @ component_edf < _TOLERANCE * edf.sum():
                break

        update_count = self.update_count + 1 if model.is_exact else self.update_count
        estimator = replace(self, start=next_log_lambda, update_count=update_count)
        penalty = replace(penalty, log_lambda=log_lambda, estimator=estimator)
        return penalty.solve_transformed(model, theta_model, factorization)

    def _get_start(self, reference: ReferenceLogLambda) -> Array:
        if self.start is None or np.isnan(self.start).all():
            return reference.median + _START_OFFSET
        return np.where(np.isnan(self.start), reference.median + _NEW_TERM_OFFSET, self.start)

    def _estimate_dispersion(
        self, theta_model: QuadraticModel, theta: Array, edf: float, dispersion: float | None
    ) -> float:
        """Return `dispersion`, or deviance/residual df if it is None. `allows_overdispersion` may raise either."""
        count = self.observation_count
        residual_df = max(min(count - edf, _ROW_FACTOR * count - _EDF_FACTOR * edf), _MIN_RESIDUAL_DF)
        if not dispersion:
            floor = _MIN_RELATIVE_DEVIANCE_IF_UNDERDETERMINED if len(theta) > count else _MIN_RELATIVE_DEVIANCE
            deviance = 2 * theta_model.shift_to(theta).loss
            dispersion = max(deviance, floor * theta_model.loss, _TINY) / residual_df
        if self.allows_overdispersion:
            return max(dispersion, theta_model.pearson_chi2 / residual_df)
        return dispersion
