"""The lasso, the elastic net and the group lasso."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy import ndarray as Array

from ...bases import Linear
from ...checks import check_bool, check_positive_float
from ...engine.layout import DesignLayout
from ...linalg.coordinate_descent import GroupLassoSubproblem
from ...linalg.group_lasso import GroupLasso
from ...linalg.hessian import Hessian
from ...linalg.quadratic_penalty import QuadraticPenalty
from ...linalg.semismooth_newton import SemismoothSubproblem
from ...objective.quadratic_model import QuadraticModel
from .base import NewtonStep, NonsmoothPenalty, Subproblem


@dataclass(frozen=True)
class Lasso:
    """A penalty that sets coefficients to exactly 0: strength·(l1_ratio·‖w‖₁ + ½(1 − l1_ratio)·‖w‖²).

    w is `coef` without the intercept. Objectives are sums, so scikit-learn's `alpha` is strength/n.

    Parameters
    ----------
    strength : float
    l1_ratio : float
        From 0, a ridge, to 1.
    by_term : bool
        Whether to keep or drop whole terms: ‖w‖₁ becomes Σ √size·‖w_term‖₂.

    Examples
    --------
    >>> import fastphi as fp
    >>> fp.fit(fp.Polynomial(2), [-2, -1, 0, 1, 2], [-4, -2, 0, 2, 4], penalty=fp.Lasso(1.0)).coef.round(6) + 0
    array([0. , 1.9, 0. ])
    """

    strength: float
    l1_ratio: float = 1.0
    by_term: bool = False

    def __post_init__(self) -> None:
        vars(self).update(
            strength=check_positive_float("strength", self.strength, allow_zero=True),
            l1_ratio=check_positive_float("l1_ratio", self.l1_ratio, allow_zero=True),
            by_term=check_bool("by_term", self.by_term),
        )
        if self.l1_ratio > 1:
            raise ValueError(f"l1_ratio must be from 0 to 1, not {self.l1_ratio}")

    def to_simplest_penalty(self) -> Lasso | float:
        """Return the strength of the equivalent ridge if there is no L1 part, and otherwise the lasso itself."""
        return self if self.strength and self.l1_ratio else self.strength


@dataclass
class GroupLassoPenalty(NonsmoothPenalty):
    """A `Lasso` on consecutive groups of coefficients, which are in the user's units.

    See Yuan and Lin (2006), Model selection and estimation in regression with grouped variables.
    """

    lasso: Lasso
    group_sizes: Array
    group_weights: Array
    quadratic_part = QuadraticPenalty()  # zero: the subproblem handles the elastic net's ridge

    @classmethod
    def from_layout(cls, layout: DesignLayout, lasso: Lasso) -> GroupLassoPenalty:
        group_sizes = []
        for term in layout.terms:
            feature_count = len(term.positions)
            # Users see each column of `Linear` as a term.
            is_linear = len(term.atoms) == 1 and isinstance(term.atoms[0], Linear)
            if lasso.by_term and not is_linear:
                group_sizes.append(feature_count)
            else:
                group_sizes += [1] * feature_count
        group_weights = np.sqrt(group_sizes)
        if layout.has_intercept:
            group_weights[0] = 0
        return cls(lasso, np.array(group_sizes), group_weights)

    @property
    def strength(self) -> float:
        return self.lasso.strength

    @property
    def _strengths(self) -> tuple[float, float]:
        """(l1_strength, l2_strength) of `GroupLasso`."""
        return self.lasso.strength * self.lasso.l1_ratio, self.lasso.strength * (1 - self.lasso.l1_ratio)

    @cached_property
    def _group_lasso(self) -> GroupLasso:
        return GroupLasso(self.group_sizes, self.group_weights, *self._strengths)

    def evaluate(self, coef: Array) -> float:
        return self._group_lasso.evaluate(coef)

    def compute_violations(self, coef: Array, gradient: Array) -> Array:
        return self._group_lasso.compute_violations(coef, gradient)

    def select_groups(self, mask: Array) -> GroupLassoPenalty:
        return replace(self, group_sizes=self.group_sizes[mask], group_weights=self.group_weights[mask])

    def build_subproblem(self, hessian: Hessian, rtol: float = 0.0) -> Subproblem:
        if hessian.is_dense:
            return GroupLassoSubproblem(hessian.to_dense(), self.group_sizes, self.group_weights)
        return SemismoothSubproblem(hessian, self.group_sizes, self.group_weights, rtol)

    def minimize_subproblem(self, subproblem: Subproblem, point: Array, gradient: Array) -> Array:
        """Return the minimum of the penalty plus the quadratic that has this gradient at `point`."""
        return subproblem.minimize(point, gradient, *self._strengths)

    def solve_subproblem(self, model: QuadraticModel, factorization: Any = None) -> NewtonStep:
        subproblem: Any = factorization or self.build_subproblem(model.hessian)
        point = model.expansion_point
        direction = self.minimize_subproblem(subproblem, point, model.gradient) - point
        return NewtonStep(direction, float(direction @ (model.hessian @ direction)), subproblem, self)

    def stack(self, others: Sequence[GroupLassoPenalty], *, is_shared: bool) -> GroupLassoPenalty:
        parts = self, *others
        group_sizes = np.concatenate([part.group_sizes for part in parts])
        group_weights = np.concatenate([part.group_weights for part in parts])
        return replace(self, group_sizes=group_sizes, group_weights=group_weights)

    def append_unpenalized(self, count: int) -> GroupLassoPenalty:
        unpenalized = replace(self, group_sizes=np.ones(count, int), group_weights=np.zeros(count))
        return self.stack([unpenalized], is_shared=False)
