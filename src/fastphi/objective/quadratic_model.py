"""The second-order expansion of the loss about a point. For least squares, it is the exact loss."""

from dataclasses import dataclass, replace

import numpy as np
from numpy import ndarray as Array

from ..engine.layout import DesignLayout
from ..linalg.factorization import Factorization
from ..linalg.hessian import Hessian, HessianStructure
from ..linalg.pseudo_inverse import MAX_DIAGONAL
from ..linalg.qr import compute_r_factor
from ..linalg.quadratic_penalty import QuadraticPenalty

_ROUNDOFF_FRACTION = 1e-22  # a diagonal entry below this fraction of its term's largest is rounding error
_MIN_DIAGONAL = 1e-280  # a smaller sum of squares has lost digits to underflow
_DECREMENT_ROUNDOFF = 1e-26  # relative to the loss; a gradient with a smaller decrement is rounding error
NEWTON_STEP_RTOL = 1e-3  # the next step corrects the error, so a smaller one would save few iterations


def get_hessian_structure(layout: DesignLayout) -> HessianStructure:
    return HessianStructure.from_trailing_blocks(layout.feature_count, layout.block_indices, layout.crossed_indices)


def get_masked_diagonal(layout: DesignLayout, hessian: Hessian) -> Array:
    """Return the value of `QuadraticModel.hessian_diagonal`."""
    return mask_roundoff(layout, hessian.get_diagonal())


def mask_roundoff(layout: DesignLayout, diagonal: Array) -> Array:
    """Return a Hessian's diagonal with 0 for features that consist of rounding error, such as sin(πk) at integers k."""
    if not diagonal.min() < _ROUNDOFF_FRACTION * diagonal.max() < MAX_DIAGONAL:
        return diagonal
    diagonal = diagonal.copy()
    intercept_entry = diagonal[0] if layout.has_intercept else np.inf
    for term in layout.terms:
        if layout.ranges is not None and any(atom.crosses_zero for atom in term.atoms):
            entries = diagonal[term.features]
            entries[entries < _ROUNDOFF_FRACTION * min(entries.max(), intercept_entry)] = 0
    diagonal[diagonal < _MIN_DIAGONAL] = 0
    return diagonal


@dataclass
class QuadraticModel:
    """loss + gradientᵀ·d + ½·dᵀ·hessian·d, where d = coef − expansion_point. The models of disjoint rows add up."""

    expansion_point: Array
    loss: float
    gradient: Array
    hessian: Hessian
    hessian_diagonal: Array  # see `mask_roundoff`
    pearson_chi2: float  # Σ row_gradient²/row_hessian, at the point where the rows were evaluated
    min_row_hessian: float = 0.0
    r_factor: Array | None = None  # where the normal equations would lose too many digits; see `Hessian.supports_qr`
    # gradient = r_factorᵀ·projected_residual. It is set only for least squares with a dense Hessian, since other
    # families' working residuals can be too large for it to be accurate.
    projected_residual: Array | None = None
    is_exact: bool = True  # otherwise the Hessian is an estimate

    def require_finite(self) -> None:
        largest = self.hessian_diagonal.max()
        if not largest < MAX_DIAGONAL:
            raise ValueError(
                f"the Hessian overflows (largest diagonal entry: {largest:.3g}); rescale X, y or sample_weight"
            )

    def shift_to(self, point: Array) -> QuadraticModel:
        """Return the same quadratic function, expanded about `point`."""
        step = point - self.expansion_point
        residual = None
        pearson_chi2 = self.pearson_chi2
        if self.r_factor is None:
            gradient = self.gradient + self.hessian @ step
            loss = self.loss + 0.5 * float((self.gradient + gradient).dot(step))
        elif self.projected_residual is None:
            hessian_product, curvature = self.hessian.multiply_factored(self.r_factor, step)
            gradient = self.gradient + hessian_product
            loss = self.loss + float(self.gradient @ step + 0.5 * curvature)
        else:
            residual = self.projected_residual + self.r_factor @ step
            gradient = residual @ self.r_factor
            pearson_chi2 = float(residual @ residual)
            loss = self.loss - 0.5 * self.pearson_chi2 + 0.5 * pearson_chi2
        return QuadraticModel(
            point,
            loss,
            gradient,
            self.hessian,
            self.hessian_diagonal,
            pearson_chi2,
            self.min_row_hessian,
            self.r_factor,
            residual,
            self.is_exact,
        )

    def with_r_factor(self) -> QuadraticModel:
        """Return this model of a least-squares loss with an `r_factor`, so that it can be added to one that has it."""
        if self.r_factor is not None:
            return self
        root, right_inverse = self.hessian.compute_r_factor()
        r_factor = np.vstack([root, np.zeros(root.shape[1])])  # the zero row carries the unexplained residual
        if not self.hessian.is_dense:
            return replace(self, r_factor=r_factor)
        explained = self.gradient @ right_inverse
        unexplained = np.sqrt(max(0.0, 2 * self.loss - explained @ explained))
        residual = np.append(explained, unexplained)
        return replace(self, r_factor=r_factor, projected_residual=residual, pearson_chi2=2 * self.loss)

    def __add__(self, other: QuadraticModel) -> QuadraticModel:
        """The sum is expanded about the first operand's point."""
        if self.r_factor is not None:
            other = other.with_r_factor()
        other = other.shift_to(self.expansion_point)
        total = replace(
            self,
            loss=self.loss + other.loss,
            gradient=self.gradient + other.gradient,
            hessian=self.hessian + other.hessian,
            hessian_diagonal=self.hessian_diagonal + other.hessian_diagonal,
            pearson_chi2=self.pearson_chi2 + other.pearson_chi2,
        )
        if self.r_factor is None or other.r_factor is None:
            return total
        if self.projected_residual is None or other.projected_residual is None:
            return replace(total, r_factor=self.hessian.merge_r_factors(self.r_factor, other.hessian, other.r_factor))
        augmented = np.block(
            [[self.r_factor, self.projected_residual[:, None]], [other.r_factor, other.projected_residual[:, None]]]
        )
        merged = compute_r_factor(augmented)
        return replace(total, r_factor=merged[:, :-1], projected_residual=merged[:, -1])

    def scale_hessian(self, factor: float) -> QuadraticModel:
        """Return the model with its Hessian multiplied by `factor`, and the same loss and gradient."""
        return replace(
            self,
            hessian=self.hessian.scale(factor),
            hessian_diagonal=self.hessian_diagonal * factor,
            r_factor=None if self.r_factor is None else self.r_factor * factor**0.5,
            projected_residual=None,
        )

    def project_hessian(self, basis: Array) -> Array:
        """Return basisᵀ·hessian·basis for a matrix (size, r)."""
        if self.r_factor is None or not self.hessian.is_dense:
            return np.asarray(basis.T @ (self.hessian @ basis))
        projected = self.r_factor @ basis
        return np.asarray(projected.T @ projected)

    def factorize(self, penalty: QuadraticPenalty, is_free: Array | None = None) -> Factorization:
        """Factorise the Hessian plus the penalty's matrix, with the coefficients outside `is_free` held constant."""
        self.require_finite()
        return self.hessian.factorize(penalty, self.hessian_diagonal, is_free, self.r_factor)

    def compute_newton_step(
        self, factorization: Factorization, penalty: QuadraticPenalty, rtol: float = NEWTON_STEP_RTOL
    ) -> tuple[Array, float]:
        """Return the step to the minimum of the model plus the penalty, and twice the decrease that it predicts.

        `rtol` is the step's relative error if the factorisation is iterative.
        """
        if factorization.q_factor is None or self.projected_residual is None:
            gradient = self.gradient
            if penalty.strengths is not None:
                gradient = gradient + penalty.compute_gradient(self.expansion_point)
            solution = factorization.solve(gradient, rtol, _DECREMENT_ROUNDOFF * abs(self.loss))
            return -solution, float(solution.dot(gradient))
        residual = self.projected_residual
        if penalty.strengths is not None:
            residual = np.append(residual, np.sqrt(penalty.strengths) * penalty.apply_transform(self.expansion_point))
        solution, decrement = factorization.solve_least_squares(residual)
        return -solution, decrement
