"""Monotonicity and convexity of splines, as linear inequalities on their coefficients (docs/method.md)."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy import ndarray as Array
lazy from scipy import optimize

from ...bases import BSpline
from ...engine.grouping import MANY_LEVELS
from ...linalg.crossed.decoupled import decouple_levels
from ...linalg.factorization import Factorization
from ...objective.data_objective import DataObjective
from ...objective.quadratic_model import QuadraticModel
from .base import NewtonStep, Penalty

_NULL_DIRECTION_SCALE = 1e3  # the distance along a null direction is divided by this, so moving there is nearly free
_FEASIBILITY_RTOL = 1e-14  # the accepted violation, relative to a curve's largest coefficient
_CONSTRAINT_RTOL = 1e-9  # of the largest violation; a smaller one does not activate a constraint
_MAX_REFINEMENT_STEPS = 10  # under an iterative factorisation, each gains about three digits
_REFINED_DECREMENT = 1e-18  # relative to the loss; the error after such a step is near rounding error


def _solve_least_distance(matrix: Array, lower_bounds: Array) -> Array:
    """Return the shortest u with matrix·u ≥ lower_bounds, where `matrix` is (constraints, variables).

    The problem reduces to non-negative least squares: Lawson and Hanson (1974), Solving Least Squares Problems,
    chapter 23. Most constraints never bind, so they are added only once they are violated.
    """
    row_norms = np.maximum(np.linalg.norm(matrix, axis=1), 1e-300)
    matrix = matrix / row_norms[:, None]
    lower_bounds = lower_bounds / row_norms
    max_violation = lower_bounds.max()
    if max_violation <= 0:
        return np.zeros(matrix.shape[1])
    is_included = lower_bounds > 0
    lower_bounds = lower_bounds / max_violation
    while True:
        dual_matrix = np.vstack([matrix[is_included].T, lower_bounds[is_included]])
        dual_target = np.eye(len(dual_matrix))[-1]
        multipliers, _ = optimize.nnls(dual_matrix, dual_target, maxiter=100 * max(dual_matrix.shape))
        fitted = dual_matrix @ multipliers
        solution = fitted[:-1] / max(1 - fitted[-1], 1e-16)
        is_violated = (matrix @ solution < lower_bounds - _CONSTRAINT_RTOL) & ~is_included
        if not is_violated.any():
            return max_violation * solution
        is_included |= is_violated


class _Curve(NamedTuple):
    """One spline, with the constraint inequalities·coef[features] ≥ 0."""

    features: slice
    inequalities: Array

    def compute_margins(self, coef: Array) -> Array:
        """Return the left-hand sides, plus an allowance for rounding."""
        curve_coef = coef[self.features]
        return self.inequalities @ curve_coef + _FEASIBILITY_RTOL * np.abs(curve_coef).max()


@dataclass
class ShapeConstraints:
    curves: list[_Curve]

    @classmethod
    def from_objective(cls, objective: DataObjective) -> ShapeConstraints | None:
        """Return None if no spline has a shape. A spline times categories has one curve for each level."""
        curves = []
        for layout, coef_slice in zip(objective.layouts, objective.coef_slices, strict=True):
            for term in layout.terms:
                spline = next((atom for atom in term.atoms if isinstance(atom, BSpline) and atom.shape), None)
                if spline is None:
                    continue
                if len(term.atoms) > 1 + len(term.definition.categories) or layout.is_grouped(term):
                    raise ValueError(
                        f"shape={spline.shape!r} is not supported in {term.label}: a spline with a shape may be "
                        f"multiplied only by categories, of up to {MANY_LEVELS} levels"
                    )
                inequalities = spline.build_shape_constraints()
                size = spline.count_features(0)
                starts = range(coef_slice.start + term.features.start, coef_slice.start + term.features.stop, size)
                curves += [_Curve(slice(start, start + size), inequalities) for start in starts]
        return cls(curves) if curves else None

    def is_feasible(self, coef: Array) -> bool:
        return all(curve.compute_margins(coef).min() >= 0 for curve in self.curves)

    def project(self, coef: Array, factorization: Factorization) -> Array:
        """Return the feasible point nearest to `coef`, in the metric of the factorised matrix."""
        if self.is_feasible(coef):
            return coef
        factorization = decouple_levels(factorization)
        # With coef + factor·u, the distance is ‖u‖. Only the directions that move the curves are kept.
        factor = np.hstack([factorization.dense_factor, _NULL_DIRECTION_SCALE * factorization.null_space])
        curve_rows = np.vstack([factor[curve.features] for curve in self.curves])
        factor = factor @ np.linalg.qr(curve_rows.T).Q
        matrix = np.vstack([curve.inequalities @ factor[curve.features] for curve in self.curves])
        margins = np.concatenate([curve.compute_margins(coef) for curve in self.curves])
        coef = coef + factor @ _solve_least_distance(matrix, -margins)
        # A Euclidean projection removes the violations that an ill-conditioned metric leaves.
        for features, inequalities in self.curves:
            coef[features] += _solve_least_distance(inequalities, -inequalities @ coef[features])
        return coef


class ConstrainedPenalty(Penalty):
    """A quadratic penalty with fixed smoothing parameters, restricted to coefficients that meet shape constraints."""

    def __init__(self, unconstrained: Penalty, constraints: ShapeConstraints) -> None:
        self.unconstrained = unconstrained
        self.constraints = constraints
        self.quadratic_part = unconstrained.quadratic_part

    def solve_subproblem(self, model: QuadraticModel, factorization: Factorization | None = None) -> NewtonStep:
        """The constrained minimum is the projection of the unconstrained one, in the Hessian's metric."""
        step = self.unconstrained.solve_subproblem(model, factorization)
        direction = step.direction if step.factorization.is_direct else None
        return self._project_step(model, step.factorization, direction)

    def project_minimum(self, model: QuadraticModel, minimum: Array, factorization: Factorization) -> Array:
        """Return the constrained minimum of the model plus the penalty, given the unconstrained `minimum`."""
        coef = self.constraints.project(minimum, factorization)
        if factorization.is_direct:
            return coef
        for _ in range(_MAX_REFINEMENT_STEPS):
            shifted_model = model.shift_to(coef)
            step = self._project_step(shifted_model, factorization, None)
            coef = coef + step.direction
            if step.decrement <= _REFINED_DECREMENT * shifted_model.loss:
                break
        return coef

    def _project_step(self, model: QuadraticModel, factorization: Factorization, direction: Array | None) -> NewtonStep:
        """Return the constrained step. `direction` is the unconstrained one under `decouple_levels`, if known."""
        metric = decouple_levels(factorization)
        if direction is None:
            direction, _ = model.compute_newton_step(metric, self.quadratic_part)
        point = model.expansion_point
        direction = self.constraints.project(point + direction, metric) - point
        hessian_product = model.hessian @ direction + self.quadratic_part.compute_gradient(direction)
        return NewtonStep(direction, float(direction @ hessian_product), factorization, self)
