"""Increase smoothing parameters until each curve stays within a plausible range where it has no rows."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import scipy  # which loads scipy.optimize only when it is used
from numpy import ndarray as Array

from ...linalg.hessian import Hessian
from ...objective.quadratic_model import QuadraticModel
from ..hyperparameter_optimizer import HyperparameterOptimizer, Update
from ..penalties.base import NewtonStep
from ..penalties.smoothing import Smoothing

MAX_RANGE_UPDATES = 6  # each update can move the other terms out of their ranges
_MAX_INCREASE = 25  # of log λ; rounding error hides the effect of a larger one
_MIN_INCREASE = 1e-6  # a smaller one is not worth a factorisation
_TINY = 1e-300


class RangeConstraint(NamedTuple):
    """A violated constraint on one term: lower ≤ grid_features·coef[features] + other_means·coef ≤ upper."""

    features: slice
    grid_features: Array  # (point_count, the term's size)
    other_means: Array  # (size,): the means of the other terms' features, and 0 for this term's
    lower: float
    upper: float
    max_cost: float  # the maximum loss of log-likelihood accepted to enforce it; may be infinite


type ConstraintFinder = Callable[[Array, Hessian, int], list[RangeConstraint]]  # of (coef, hessian, output)


@dataclass
class RangeConstraintOptimizer(HyperparameterOptimizer[NewtonStep, QuadraticModel, NewtonStep]):
    """Each update increases one λ for every violated constraint. An instance serves one quadratic model."""

    name = "range constraints"

    find_constraints: ConstraintFinder
    theta_model: QuadraticModel
    dispersion: float | None  # None to estimate it from the least-squares loss
    upper_bounds: Array  # of the estimator's log λ
    is_monotone: bool  # λ may only increase, so it includes the increases that earlier Newton iterations accepted
    exhausted_terms: set[int] = field(default_factory=set)  # terms that have reached `max_cost`, by first feature

    def update(self, step: NewtonStep, model: QuadraticModel) -> Update[NewtonStep]:
        penalty = step.penalty
        assert isinstance(penalty, Smoothing) and penalty.log_lambda is not None
        coef = model.expansion_point + step.direction
        increases = np.zeros(len(penalty.log_lambda))
        for constraint in self.find_constraints(coef, model.hessian, penalty.output):
            has_cost_limit = constraint.max_cost < np.inf
            if constraint.features.start in self.exhausted_terms or (self.is_monotone and has_cost_limit):
                continue
            count = penalty.estimator.observation_count
            dispersion = self.dispersion or max(2 * model.shift_to(coef).loss / count, _TINY)
            component = max(k for k, features in enumerate(penalty.term_features) if features == constraint.features)
            increases[component] = _find_increase(constraint, penalty, component, coef, step, dispersion)
            if has_cost_limit and increases[component] < _MAX_INCREASE:
                self.exhausted_terms.add(constraint.features.start)

        # No increase helps where the constant itself is out of range, so bound log λ after all updates.
        increases = np.minimum(increases, np.maximum(self.upper_bounds + _MAX_INCREASE - penalty.log_lambda, 0))
        change = float(increases.max(initial=0))
        if not change > _MIN_INCREASE:
            return Update(step, 0.0, _MIN_INCREASE)
        penalty = replace(penalty, log_lambda=penalty.log_lambda + increases)
        return Update(penalty.solve_transformed(model, self.theta_model), change, _MIN_INCREASE)


def _find_increase(
    constraint: RangeConstraint, penalty: Smoothing, component: int, coef: Array, step: NewtonStep, dispersion: float
) -> float:
    """Return the smallest increase of one log λ that satisfies the constraint, or that costs its `max_cost`.

    The increase adds c·P to the penalty, where P is the component's current penalty and c = e^increase − 1. Let V be
    the inverse of the penalised Hessian, and √P·V·√P = U·diag(v)·Uᵀ. By Woodbury's identity, θ moves by −V·√P·U·z with
    z = c·Uᵀ·√P·θ/(1 + c·v), which costs ½·Σ v·z²/dispersion. So the search needs no new factorisation.
    """
    assert penalty.log_lambda is not None
    features = constraint.features
    to_coef = penalty.to_coef.get_block(features)
    from_coef = penalty.from_coef.get_block(features)
    theta_factor = from_coef @ step.factorization.get_factor_rows(features)
    theta_covariance = theta_factor @ theta_factor.T
    penalty_root = np.sqrt(np.exp(penalty.log_lambda[component]) * penalty.components[component, features])
    eigenvalues, eigenvectors = np.linalg.eigh(theta_covariance * penalty_root * penalty_root[:, None])
    eigenvalues = eigenvalues.clip(0)

    curve = constraint.grid_features @ coef[features] + constraint.other_means @ coef
    curve_covariance = constraint.grid_features @ (to_coef @ theta_covariance)  # with θ
    curve_covariance += theta_factor @ step.factorization.multiply_dense_factor(constraint.other_means)
    sensitivities = curve_covariance * penalty_root @ eigenvectors
    projections = (penalty_root * (from_coef @ coef[features])) @ eigenvectors

    def compute_violation(increase: float) -> float:
        """Positive while the constraint is violated and its cost limit is not reached."""
        increment = np.expm1(increase)
        multipliers = projections * increment / (1 + increment * eigenvalues)
        new_curve = curve - sensitivities @ multipliers
        violation = max(new_curve.max() - constraint.upper, constraint.lower - new_curve.min())
        cost = 0.5 * eigenvalues @ multipliers**2 / dispersion
        return float(min(violation, constraint.max_cost - cost))

    for increase in range(1, _MAX_INCREASE):
        if compute_violation(increase) <= 0:
            if compute_violation(increase - 1) > 0:
                return float(scipy.optimize.brentq(compute_violation, increase - 1, increase))
            return 0.0
    return _MAX_INCREASE
