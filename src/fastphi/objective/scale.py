"""Safeguards for a model of log σ, whose likelihood is unbounded where the mean interpolates rows."""

import numpy as np
from numpy import ndarray as Array

from ..engine.design_matrix import DesignMatrix
from ..engine.layout import DesignLayout
from ..engine.slicing import iter_matrix_slices, iter_row_slices
from ..engine.stacked_layout import StackedLayout
from ..linalg.block_diagonal import sum_row_squares
from ..linalg.factorization import Factorization
from ..sources.chunk import Chunk, Interval

# Where the mean interpolates some rows, σ falls to the rounding error of their residuals, about 1e-13·|y| or less. The
# solver then stalls and reports convergence. So σ counts as collapsed below 1e-11·(|y| + unit).
_COLLAPSED_RELATIVE_SCALE = 1e-11
SUSPECT_RELATIVE_SCALE = 1e-7  # if the Hessian rules out a smaller σ/unit, the rows need no check
_MAX_TARGET_UNIT = 2.0  # a larger range may be due to an outlier, beside which a genuine σ would count as collapsed


class MeanVariance:
    """The variance φᵀ·V·φ of each row's fitted mean, where V is the first predictor's block of dispersion·F·Fᵀ.

    A chunk caches the latest instance's result, since every pass of a solve needs it.
    """

    def __init__(self, layout: DesignLayout, factorization: Factorization, dispersion: float) -> None:
        self.layout = layout
        self.dispersion = dispersion
        dense_factor = factorization.dense_factor[: layout.feature_count]
        self.factors = [dense_factor[:, dense_factor.any(0)]]
        if not factorization.is_dense:
            self.factors.append(factorization.sparse_factor[: layout.feature_count])

    def __call__(self, chunk: Chunk) -> Array:
        owner, variances = chunk.cache.get(MeanVariance, (None, None))
        if owner is not self:
            variances = self._compute_variances(chunk)
            chunk.cache[MeanVariance] = (self, variances)
        return np.asarray(variances)

    def _compute_variances(self, chunk: Chunk) -> Array:
        layout = self.layout
        is_sparse = layout.is_sparse
        column_count = self.factors[0].shape[1] if is_sparse else layout.feature_count
        variances = np.empty(chunk.row_count)
        for row_slice, chunk_slice in iter_matrix_slices(column_count, chunk):
            features = DesignMatrix(layout, chunk_slice).materialize(sparse=is_sparse)
            variances[row_slice] = sum(sum_row_squares(features @ factor) for factor in self.factors)
        return self.dispersion * variances


def get_target_unit(target_range: Interval) -> float:
    """Return the size that stands in for |y| near 0, so that a y in tiny units is fitted like any other."""
    low, high = target_range
    return min(high - low, _MAX_TARGET_UNIT)


@np.errstate(over="ignore")
def has_collapsed_scale(design: DesignLayout | StackedLayout, coef: Array, unit: float, chunk: Chunk) -> bool:
    """Return whether σ, the exponential of the second predictor, is below the threshold at any row."""
    for chunk_slice in iter_row_slices(chunk):
        scales = np.exp(DesignMatrix(design, chunk_slice).matvec(coef)[1])
        if (scales < _COLLAPSED_RELATIVE_SCALE * (np.abs(chunk_slice.targets[0]) + unit)).any():
            return True
    return False
