"""The objective E(w) and its derivatives, in the user's coordinates."""

from typing import Any

import numpy as np
from numpy import ndarray as Array

from ..bases import Basis
from ..bases.model_binding import bind_model
from ..checks import MAX_FEATURES_FOR_HESSIAN, check_bool, check_feature_count, check_finite_array, check_positive_float
from ..engine.layout import DesignLayout
from ..engine.stacked_layout import INTERCEPT_LAYOUT, StackedLayout
from ..engine.threads import limit_blas_threads
from ..families import Family, resolve_family
from ..objective.data_objective import DataObjective
from ..sources import open_source
from ..sources.reader import RawBatch


class Objective:
    """E(w) and its derivatives: the square loss ½ Σ (η − t)², or else the negative log-likelihood at dispersion 1.

    For `Tweedie` it is half the deviance, and for `Quantile` the pinball loss.

    Each call is one pass over the rows, and Φ is never stored. Arrays are not copied, so leave them unchanged.

    Parameters
    ----------
    basis, X, y, family, sample_weight, offset, intercept
        As for `fit`, but a family's `theta` or `power` must be given.
    penalty : float
        It adds ½·penalty·‖w‖², without the intercept.

    Attributes
    ----------
    size : int
        The length of w, which is `coef.ravel()`, followed by the coefficients of a scale or by ordinal thresholds.
    basis : Basis
        The basis, bound to the data.

    Examples
    --------
    >>> import fastphi as fp
    >>> fp.Objective(fp.Linear(), [0, 1], [1, 3]).value_and_gradient([0, 0])
    (5.0, array([-4., -3.]))
    """

    def __init__(
        self,
        basis: Basis,
        X: Any,
        y: Any = None,
        *,
        family: str | Family = "normal",
        sample_weight: Any = None,
        offset: Any = None,
        penalty: float = 0.0,
        intercept: bool = True,
    ) -> None:
        family = resolve_family(family).resolve_loss_parameters()
        self.penalty = check_positive_float("penalty", penalty, allow_zero=True)
        self.intercept = check_bool("intercept", intercept)
        source = open_source(RawBatch(X, y, sample_weight, offset))
        self.basis, self.family, _ = bind_model(basis, family, source)
        target_count = len(source.get_first_chunk_summary().target_totals)
        if target_count != 1:
            raise ValueError(f"y has shape (n, {target_count}), but an Objective takes one output, of shape (n,)")

        layout = DesignLayout.from_basis(self.basis, self.intercept)
        layouts, self._positions = _list_predictors(layout, self.family)
        stack = StackedLayout(layouts) if len(layouts) > 1 else None
        self._objective = DataObjective(source, layout, self.family, uses_observed_hessian=True, stack=stack)
        self.size = self._objective.size
        self._ridge_strengths = np.full(self.size, self.penalty)
        for block_layout, block in zip(layouts, self._objective.coef_slices, strict=True):
            if block_layout.has_intercept:
                self._ridge_strengths[block.start] = 0

    def __repr__(self) -> str:
        return f"Objective({self.basis!r}, family={self.family.name!r}, penalty={self.penalty!r})"

    def value(self, w: Any) -> float:
        """E(w)."""
        coef = self._read_vector("w", w)
        return self._complete_value(self._objective.compute_loss(coef), coef)

    def gradient(self, w: Any) -> Array:
        """∇E(w)."""
        coef = self._read_vector("w", w)
        _, gradient = self._objective.compute_loss_and_gradient(coef, with_value=False)
        return self._complete_derivative(gradient, coef)

    def value_and_gradient(self, w: Any) -> tuple[float, Array]:
        """E(w) and ∇E(w) from one pass, as `scipy.optimize.minimize(..., jac=True)` takes them."""
        coef = self._read_vector("w", w)
        loss, gradient = self._objective.compute_loss_and_gradient(coef)
        return self._complete_value(loss, coef), self._complete_derivative(gradient, coef)

    def hessian(self, w: Any) -> Array:
        """The matrix of second derivatives at w."""
        feature_count = self.size - 1 if self.intercept else self.size
        check_feature_count(feature_count, MAX_FEATURES_FOR_HESSIAN, "a Hessian", "use hessian_product(w, v)")
        with limit_blas_threads():
            matrix = self._objective.compute_observed_hessian(self._read_vector("w", w)).to_dense()
        order = np.argsort(self._positions)
        matrix = matrix[np.ix_(order, order)]
        matrix.flat[:: self.size + 1] += self._ridge_strengths[order]
        return matrix

    def hessian_product(self, w: Any, v: Any) -> Array:
        """The Hessian at w times v, without forming it."""
        vector = self._read_vector("v", v)
        product = self._objective.compute_hessian_product(self._read_vector("w", w), vector)
        return self._complete_derivative(product, vector)

    def _read_vector(self, name: str, values: Any) -> Array:
        """Validate a vector in the user's order, and return it in the layouts' order."""
        return check_finite_array(name, values, (self.size,), copy=False)[self._positions]

    def _complete_value(self, loss: float, coef: Array) -> float:
        penalty = 0.5 * float(self._ridge_strengths @ coef**2) if self.penalty else 0.0
        return loss + self._objective.source.get_summary().loss_constant + penalty

    def _complete_derivative(self, derivative: Array, vector: Array) -> Array:
        """Add the ridge's matrix times `vector`, and return the sum in the user's order."""
        result = np.empty(self.size)
        result[self._positions] = derivative + self._ridge_strengths * vector if self.penalty else derivative
        return result


def _list_predictors(layout: DesignLayout, family: Family) -> tuple[list[DesignLayout], Array]:
    """Return each predictor's layout, and the index in w of each of their concatenated coefficients."""
    output_count = family.get_output_count(1)
    layouts = [layout] * output_count
    positions = [layout.positions * output_count + output for output in range(output_count)]
    secondary_layouts = [DesignLayout.from_basis(basis, True) for basis in family.secondary_bases]
    for other_layout in secondary_layouts + [INTERCEPT_LAYOUT] * family.joint_parameter_count:
        positions.append(sum(map(len, positions)) + other_layout.positions)
        layouts.append(other_layout)
    return layouts, np.concatenate(positions)
