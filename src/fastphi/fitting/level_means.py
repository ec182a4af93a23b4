"""The means of the grouped coefficients over each category's levels, weighted by the levels' frequencies."""

from typing import Any

import numpy as np
import scipy  # which loads scipy.sparse only when it is used

from ..engine.layout import DesignLayout
from .feature_statistics import FeatureStatistics


def build_level_mean_matrix(layout: DesignLayout, statistics: FeatureStatistics) -> Any:
    """Return the CSR array M (k, features) such that M·coef are the means, one for each feature that a level has.

    A level without rows has an explicit zero, so each grouped feature has exactly one entry.
    """
    values = []
    features = []
    row_lengths = []
    for term_index, term in enumerate(layout.terms):
        if not layout.is_grouped(term):
            continue
        category_axes = tuple(range(len(term.definition.categories)))
        frequencies = statistics.get_margin_means(layout, term_index, category_axes)
        for level_features in np.arange(term.features.start, term.features.stop).reshape(len(frequencies), -1).T:
            values.append(frequencies)
            features.append(level_features)
            row_lengths.append(len(frequencies))
    row_starts = np.cumsum([0, *row_lengths])
    shape = len(row_lengths), layout.feature_count
    return scipy.sparse.csr_array((np.concatenate(values), np.concatenate(features), row_starts), shape)


def subtract_level_means(rows: Any, mean_matrix: Any) -> Any:
    """Subtract a row of `mean_matrix` from each sparse row that involves most of its levels, so that its sum is 0.

    Given the means, that changes a row's product with the coefficients only by a constant. It leaves 0 of a mean.
    `rows` is a CSR array that has entries only for grouped features.
    """
    mean_count, size = mean_matrix.shape
    level_counts = np.diff(mean_matrix.indptr)
    mean_indices = np.zeros(size, np.intp)
    mean_indices[mean_matrix.indices] = np.arange(mean_count).repeat(level_counts)
    # The index of each entry in a table (rows, means).
    cells = mean_indices[rows.indices] + (mean_count * np.arange(rows.shape[0])).repeat(np.diff(rows.indptr))
    cell_count = rows.shape[0] * mean_count
    is_mean = 2 * np.bincount(cells, minlength=cell_count).reshape(-1, mean_count) > level_counts
    if not is_mean.any():
        return rows
    sums = np.bincount(cells, rows.data, cell_count).reshape(is_mean.shape)
    return rows - scipy.sparse.csr_array(sums * is_mean) @ mean_matrix
