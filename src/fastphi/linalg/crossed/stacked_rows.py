"""Write the crossed categories of several predictors as one `CrossedMatrix`, and extract one predictor from it.

Let K predictors share a row's grouped features z, and let H be its (K, K) Hessian. The row adds H ⊗ z·zᵀ to the matrix.
With H = L·diag(d)·Lᵀ, that is Σᵣ dᵣ·(Lᵣ ⊗ z)·(Lᵣ ⊗ z)ᵀ over the columns of L: K rows of the usual form, in which
each level has K times as many features.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy import ndarray as Array

from .matrix import CategoryRows, CrossedMatrix, RowPattern

_MIN_RELATIVE_PIVOT = 1e-15  # to a row's largest diagonal entry; a smaller pivot is rounding error


class RowGroup(NamedTuple):
    """Consecutive predictors that share their categories. Different groups have no cross derivatives."""

    categories: Sequence[CategoryRows]  # of one predictor
    row_hessians: Array  # (K, K, n), positive semidefinite if K > 1


def stack_category_indices(groups: Sequence[tuple[Sequence[Array], int]]) -> list[Array]:
    """Return the indices of the stacked categories, from each group's indices and its number of predictors.

    The grouped features are ordered by predictor. The categories are in the order of `groups`.
    """
    stacked = []
    start = 0
    for category_indices, predictor_count in groups:
        size = sum(indices.size for indices in category_indices)
        offsets = range(start, start + predictor_count * size, size)
        stacked += [np.vstack([offset + indices for offset in offsets]) for indices in category_indices]
        start += predictor_count * size
    return stacked


def build_stacked_matrix(groups: Sequence[RowGroup], sample_weight: Array | None) -> CrossedMatrix:
    """Return the matrix of all predictors. It has a copy of the n rows for each one."""
    row_count = len(groups[0].categories[0].levels)
    copy_count = sum(len(group.row_hessians) for group in groups)
    group_shapes = [([category.indices for category in group.categories], len(group.row_hessians)) for group in groups]
    stacked_indices = iter(stack_category_indices(group_shapes))
    weights = np.empty((copy_count, row_count))
    categories = []
    start = 0
    for group in groups:
        predictor_count = len(group.row_hessians)
        copies = slice(start, start + predictor_count)
        columns, weights[copies] = _factorize_rows(group.row_hessians)
        for indices, levels, values in group.categories:
            stacked_values = np.zeros((copy_count, row_count, predictor_count, len(indices)))
            stacked_values[copies] = columns[..., None] if values is None else columns[..., None] * values[:, None]
            value_rows = stacked_values.reshape(copy_count * row_count, -1)
            categories.append(CategoryRows(next(stacked_indices), np.tile(levels, copy_count), value_rows))
        start = copies.stop
    stacked_weight = np.zeros((copy_count, row_count))  # each row of the data counts once
    stacked_weight[0] = 1 if sample_weight is None else sample_weight
    return CrossedMatrix(RowPattern(categories, stacked_weight.ravel()), weights.ravel())


def _factorize_rows(row_hessians: Array) -> tuple[Array, Array]:
    """Return each row's H = L·diag(d)·Lᵀ, as L[j, r] at [r, row, j] and d at [r, row]. L is unit lower triangular."""
    predictor_count, _, row_count = row_hessians.shape
    remainder = row_hessians.copy()
    min_pivots = _MIN_RELATIVE_PIVOT * np.abs(remainder.diagonal()).max(1)
    columns = np.zeros((predictor_count, row_count, predictor_count))
    pivots = np.empty((predictor_count, row_count))
    for r in range(predictor_count):
        is_negligible = np.abs(remainder[r, r]) <= min_pivots
        pivots[r] = np.where(is_negligible, 0.0, remainder[r, r])
        multipliers = remainder[r, r + 1 :] / np.where(is_negligible, np.inf, remainder[r, r])
        remainder[r + 1 :, r + 1 :] -= multipliers[:, None] * remainder[r, r + 1 :]
        columns[r, :, r] = 1
        columns[r, :, r + 1 :] = multipliers.T
    return columns, pivots


def extract_matrix(matrix: CrossedMatrix, category_indices: Sequence[Array], terms: dict[int, float]) -> CrossedMatrix:
    """Return Tᵀ·matrix·T for a combination of predictors, which have these `category_indices` each.

    `terms` maps the first grouped feature of each predictor to its factor in the combination.
    """
    stacked_categories, weights, extra_blocks = matrix.get_rows()
    assert extra_blocks is None
    categories = []
    for indices in category_indices:
        first_level = indices[:, 0]
        feature = min(terms) + first_level[0]
        stacked = next(category for category in stacked_categories if feature in category.indices[:, 0])
        transform = sum(factor * (stacked.indices[:, :1] == start + first_level) for start, factor in terms.items())
        categories.append(CategoryRows(indices, stacked.levels, stacked.get_dense_values() @ transform))
    return CrossedMatrix(RowPattern(categories, None), weights)
