"""The restricted likelihood of the smoothing parameters, from a quadratic model alone (docs/method.md).

With the Hessian H, the diagonal penalty S = Σᵢ Sᵢ + fixed, Sᵢ = λᵢ·componentᵢ, and the minimum D of twice the penalised
loss, twice the negative restricted log-likelihood is, up to a constant,

    D/dispersion + log |H + S| − log |S|₊     if the dispersion is known, and
    (n − m)·log D + log |H + S| − log |S|₊    if it is profiled out,

where |S|₊ is the determinant over the penalised coefficients and m counts the others. See Wood (2011), "Fast stable
restricted maximum likelihood and marginal likelihood estimation of semiparametric generalized linear models".
"""

from typing import NamedTuple

import numpy as np
from numpy import ndarray as Array
from scipy.linalg import lapack

from ...linalg.factorization import CholeskyDecomposition
from ...objective.quadratic_model import QuadraticModel
from ..penalties.smoothing import Smoothing

_JITTER = 1e-12  # added to the unit diagonal for each dense feature, so that Cholesky succeeds at any trial λ
_MIN_JITTER_COUNT = 10  # added to the number of dense features, so that a small matrix gets enough jitter
_SCAN_CHANGES = np.arange(-22.0, 23.0)  # of log λ; beyond these, rounding error hides the criterion
# D is floored at its rounding error, so that an exact fit has a finite log D.
_LOSS_ROUNDOFF = 1e-13  # relative to the loss
_SQUARED_COEF_ROUNDOFF = 1e-28  # relative to the squared norm of the scaled coefficients
_TINY = 1e-300


class CriterionPoint(NamedTuple):
    """The criterion at one value of log λ. Vectors refer to the free θ, scaled so that H has a unit diagonal."""

    log_lambda: Array
    value: float  # infinite if H + S is not positive definite
    deviance: float  # D
    theta: Array  # the minimiser
    strengths: Array  # diag(S)
    decomposition: CholeskyDecomposition | None  # of H + S


class RemlCriterion:
    def __init__(
        self, penalty: Smoothing, theta_model: QuadraticModel, observation_count: float, dispersion: float | None
    ) -> None:
        free = np.flatnonzero(penalty.is_free)
        diagonal = theta_model.hessian_diagonal
        scales = 1 / np.sqrt(np.where(diagonal > 0, diagonal, diagonal.max() or 1.0))[free]
        self._hessian = theta_model.hessian.select_features(free, scales)
        self._initial_theta = theta_model.expansion_point[free] / scales
        self._gradient = theta_model.gradient[free] * scales
        self._loss = theta_model.loss
        self._components = penalty.components[:, free] * scales**2
        self._fixed_strengths = penalty.scaled_fixed_strengths[free] * scales**2
        self._is_penalized = self._components.any(0)
        self._jitter = _JITTER * (_MIN_JITTER_COUNT + self._hessian.dense_size)
        self._dispersion = dispersion
        self._residual_df = max(observation_count - np.count_nonzero(~self._is_penalized), 1.0)
        coef_roundoff = _SQUARED_COEF_ROUNDOFF * float(self._initial_theta @ self._initial_theta)
        self._min_deviance = _LOSS_ROUNDOFF * abs(self._loss) + coef_roundoff + _TINY

    def _evaluate_fit_term(self, deviance: Array | float) -> Array | float:
        if self._dispersion:
            return deviance / self._dispersion
        return self._residual_df * np.log(np.maximum(deviance, 0) + self._min_deviance)

    def evaluate(self, log_lambda: Array) -> CriterionPoint:
        """Return the criterion at `log_lambda` (component_count,). It costs one Cholesky decomposition."""
        strengths = np.exp(log_lambda) @ self._components + self._fixed_strengths
        decomposition = self._hessian.decompose(strengths + self._jitter)
        if decomposition is None:
            return CriterionPoint(log_lambda, np.inf, np.inf, self._initial_theta, strengths, None)
        theta = self._initial_theta
        gradient = self._gradient
        for _ in range(2):  # the second step removes the rounding error from a start that has a large penalty
            theta = theta - decomposition.solve(gradient + strengths * theta)
            gradient = self._gradient + self._hessian @ (theta - self._initial_theta)
        deviance = 2 * self._loss + (self._gradient + gradient) @ (theta - self._initial_theta) + strengths @ theta**2
        log_determinants = decomposition.log_determinant - np.log(strengths[self._is_penalized]).sum()
        value = float(self._evaluate_fit_term(deviance) + log_determinants)
        return CriterionPoint(log_lambda, value, deviance, theta, strengths, decomposition)

    def differentiate(self, point: CriterionPoint) -> tuple[Array, Array]:
        """Return the gradient (k,) and the Hessian (k, k) with respect to log λ. With V = (H + S)⁻¹:

        ∂ᵢD = θᵀ·Sᵢ·θ,  ∂ᵢ∂ⱼD = δᵢⱼ·∂ᵢD − 2·θᵀ·Sᵢ·V·Sⱼ·θ,
        ∂ᵢ log |H + S| = tr(V·Sᵢ),  ∂ᵢ∂ⱼ log |H + S| = δᵢⱼ·tr(V·Sᵢ) − tr(V·Sᵢ·V·Sⱼ),  and likewise for log |S|₊.
        """
        assert point.decomposition is not None
        components = np.exp(point.log_lambda)[:, None] * self._components
        penalty_gradients = components * point.theta
        gradient = penalty_gradients @ point.theta
        hessian = np.diag(gradient) - 2 * penalty_gradients @ point.decomposition.solve(penalty_gradients.T)
        if self._dispersion:
            gradient /= self._dispersion
            hessian /= self._dispersion
        else:
            deviance = max(point.deviance, 0) + self._min_deviance
            gradient /= deviance
            hessian = self._residual_df * (hessian / deviance - np.outer(gradient, gradient))
            gradient *= self._residual_df

        traces, product_traces = point.decomposition.compute_traces(components)
        fractions = components[:, self._is_penalized] / point.strengths[self._is_penalized]
        traces -= fractions.sum(1)
        return gradient + traces, hessian + np.diag(traces) - product_traces + fractions @ fractions.T

    def scan(self, point: CriterionPoint, component_indices: Array) -> tuple[float, float]:
        """Return the best common change of these components' log λ on a grid, and the decrease of the criterion.

        The change adds c·P to S, where P is their current penalty and c = e^change − 1. With the eigenvalues v and the
        eigenvectors U of √P·V·√P, |H + S| is multiplied by Π(1 + c·v), and D grows by Σ c·(Uᵀ·√P·θ)²/(1 + c·v). So the
        whole grid costs one small eigendecomposition. The terms of a large category are not scanned.
        """
        assert point.decomposition is not None
        penalty = np.exp(point.log_lambda[component_indices]) @ self._components[component_indices]
        indices = np.flatnonzero(penalty)
        block = point.decomposition.get_inverse_block(indices)
        if block is None:
            return 0.0, 0.0
        penalty_root = np.sqrt(penalty[indices])
        block *= penalty_root
        block *= penalty_root[:, None]
        eigenvalues, eigenvectors, *_ = lapack.dsyevr(block.T, overwrite_a=True)

        increments = np.expm1(_SCAN_CHANGES)[:, None]
        determinant_ratios = 1 + increments * eigenvalues.clip(0, 1)
        projections = (penalty_root * point.theta[indices]) @ eigenvectors
        deviances = point.deviance + (increments / determinant_ratios) @ projections**2
        fractions = (penalty / point.strengths.clip(_TINY))[indices].clip(0, 1)
        gains = self._evaluate_fit_term(point.deviance) - self._evaluate_fit_term(deviances)
        gains += np.log1p(increments * fractions).sum(1) - np.log(determinant_ratios).sum(1)
        return float(_SCAN_CHANGES[gains.argmax()]), float(gains.max())
