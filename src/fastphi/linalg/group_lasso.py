"""The arithmetic of a group-lasso penalty, vectorised over its consecutive groups of coefficients."""

from functools import cached_property

import numpy as np
from numpy import ndarray as Array

_MAX_NORM_ITERATIONS = 100  # a safeguard: Newton's method needs only a few
_NORM_RTOL = 1e-15  # a smaller step is rounding error


def compute_group_norms(coef: Array, group_sizes: Array) -> Array:
    """Return the Euclidean norm of each consecutive group."""
    if len(group_sizes) == len(coef):
        return np.abs(coef)
    return np.sqrt(np.add.reduceat(coef**2, group_sizes.cumsum() - group_sizes))


class GroupLasso:
    """P(w) = l1_strength·Σ group_weight·‖w_group‖ + ½·l2_strength·‖w‖². A group of weight 0 has no penalty at all."""

    def __init__(self, group_sizes: Array, group_weights: Array, l1_strength: float, l2_strength: float) -> None:
        self.group_sizes = group_sizes
        self.l1_strengths = l1_strength * group_weights  # (groups,)
        self.l2_strengths = l2_strength * (group_weights > 0).repeat(group_sizes)  # (features,)
        self.is_separable = len(group_sizes) == len(self.l2_strengths)  # whether each group is one feature

    @cached_property
    def _group_starts(self) -> Array:
        return self.group_sizes.cumsum() - self.group_sizes

    def sum_groups(self, values: Array) -> Array:
        """Convert (features,) to (groups,)."""
        return values if self.is_separable else np.add.reduceat(values, self._group_starts)

    def repeat_groups(self, values: Array) -> Array:
        """Convert (groups,) to (features,)."""
        return values if self.is_separable else values.repeat(self.group_sizes)

    def compute_norms(self, coef: Array) -> Array:
        return compute_group_norms(coef, self.group_sizes)

    def evaluate(self, coef: Array) -> float:
        return float(self.l1_strengths @ self.compute_norms(coef) + self.l2_strengths @ coef**2 / 2)

    def evaluate_change(self, old: Array, new: Array) -> float:
        """Return P(new) − P(old), with a rounding error that is relative to new − old."""
        square_changes = (new - old) * (new + old)
        if self.is_separable:
            norm_changes = np.abs(new) - np.abs(old)
        else:
            norm_sums = self.compute_norms(new) + self.compute_norms(old)
            norm_changes = self.sum_groups(square_changes) / np.where(norm_sums, norm_sums, 1)
        return float(self.l1_strengths @ norm_changes + self.l2_strengths @ square_changes / 2)

    def compute_violations(self, coef: Array, gradient: Array) -> Array:
        """Return each group's distance from −gradient to the subdifferential of P."""
        norms = self.compute_norms(coef)
        l1_multipliers = self.repeat_groups(self.l1_strengths / np.where(norms, norms, 1))
        total_gradient = gradient + coef * (self.l2_strengths + l1_multipliers)
        # At 0, a group's subdifferential is a ball whose radius is its strength.
        radii = np.where(norms, 0, self.l1_strengths)
        return np.maximum(self.compute_norms(total_gradient) - radii, 0)

    def minimize_diagonal(self, diagonal: Array, linear_terms: Array) -> Array:
        """Return the minimum of ½·wᵀ·diag(diagonal)·w − linear_termsᵀ·w + P(w), for a positive `diagonal`."""
        diagonal = diagonal + self.l2_strengths
        if self.is_separable:
            thresholded = np.maximum(np.abs(linear_terms) - self.l1_strengths, 0)
            return np.copysign(thresholded, linear_terms) / diagonal + 0.0  # the addition turns −0 into 0
        norms = self._solve_norms(diagonal, linear_terms)
        l1_multipliers = self.repeat_groups(self.l1_strengths / np.where(norms, norms, 1))
        return np.where(self.repeat_groups(norms > 0), linear_terms / (diagonal + l1_multipliers), 0)

    @np.errstate(divide="ignore", invalid="ignore")  # in the groups that are 0
    def _solve_norms(self, diagonal: Array, linear_terms: Array) -> Array:
        """Return each group's norm t at the minimum: the root of Σⱼ (linear_termsⱼ / (diagonalⱼ·t + strength))² = 1.

        This is Newton's method on the sum's inverse square root, whose iterates increase from a lower bound.
        """
        excesses = np.maximum(self.compute_norms(linear_terms) - self.l1_strengths, 0)
        norms = excesses / np.maximum.reduceat(diagonal, self._group_starts)
        strengths = self.repeat_groups(self.l1_strengths)
        for _ in range(_MAX_NORM_ITERATIONS):
            reciprocals = 1 / (diagonal * self.repeat_groups(norms) + strengths)
            squares = (linear_terms * reciprocals) ** 2
            totals = self.sum_groups(squares)
            steps = totals * (np.sqrt(totals) - 1) / self.sum_groups(squares * reciprocals * diagonal)
            is_moving = (excesses > 0) & (steps > _NORM_RTOL * norms)
            if not is_moving.any():
                break
            norms[is_moving] += steps[is_moving]
        return np.asarray(norms)
