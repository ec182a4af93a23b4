"""Compress the covariance factor of an iterative fit to a few values for each level.

The dense factor D has a column for each dense feature. An orthogonal matrix [P, Q] leaves D·Dᵀ unchanged. If P spans
the categories' weighted means, M·D·Q = 0, and a level's row of D·Q is usually a negligible part of its variance: about
p/n for p dense features and n rows. So D·P stays dense, and D·Q joins the sparse factor without those rows. The
covariance of the dense features and of the means stays exact.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import scipy  # which loads scipy.sparse only when it is used
from numpy import ndarray as Array

from ..engine.slicing import SLICE_VALUE_COUNT
from ..linalg.block_diagonal import sum_row_squares
from ..linalg.hessian import HessianStructure
from .covariance_factor import MAX_COEFFICIENT_NULL_FRACTION, CentredRows, Centring, CovarianceFactor
from .level_means import subtract_level_means

# A level's rows of D·Q are dropped if each is at most this fraction of its sparse variance. That lowers its standard
# error by 0.5% at most.
_MAX_DROPPED_FRACTION = 0.01
_MIN_RELATIVE_DEVIATION = 1e-9  # of a mean, in units of its levels' scales; a smaller one is rounding error
_PROMOTED_EIGENVALUE_FRACTION = 0.25  # of the largest; so that directions of similar weight join P in one step
_MIN_DIVISOR = 1e-300  # avoids 0/0, since a level that the fit holds at 0 has no sparse variance


def compress_factors(
    factors: Sequence[CovarianceFactor],
    parameter_factor: CovarianceFactor | None,
    centring: Centring,
    structure: HessianStructure,
    mean_matrix: Any,
) -> list[CovarianceFactor]:
    """Return the centred and compressed `factors`, followed by `parameter_factor` if there is one.

    All are conditional and share their columns, and so do the results. `mean_matrix` is M.
    """
    centred_factors = [CentredRows(factor.dense_factor, centring) for factor in factors]
    level_variances = [sum_row_squares(factor.sparse_factor) for factor in factors]
    # The columns of `kept` are P, and those of `dropped` are Q.
    kept, dropped = _split_mean_directions(centred_factors, factors[0].scales, mean_matrix)
    grouped_size = structure.size - structure.dense_size
    while True:
        features = _find_correlated_features(centred_factors, level_variances, dropped, structure)
        if len(features) * dropped.shape[1] <= grouped_size:  # they take less memory than one dense column
            break
        promoted, dropped = _split_principal_directions(centred_factors, level_variances, dropped, features)
        kept = np.hstack([kept, promoted])

    features = np.append(np.arange(structure.dense_size), features)
    is_grouped = np.arange(structure.size) >= structure.dense_size
    null_spaces = [centring(factor.null_space) for factor in factors]
    is_null_column = _find_null_columns(null_spaces, factors, parameter_factor)
    centring_factors = _factorize_centring_variances(factors, centring, mean_matrix, structure)
    results = []
    for factor, centred, null_space, shifts in zip(
        factors, centred_factors, null_spaces, centring_factors, strict=True
    ):
        dense_factor = np.zeros((structure.size, kept.shape[1] + shifts.shape[1]))
        for row_slice, rows in centred.iter_slices():
            dense_factor[row_slice, : kept.shape[1]] = rows @ kept
        centring.apply_shifts(shifts, dense_factor[:, kept.shape[1] :])
        rows = _scatter_rows(centred.take_rows(features) @ dropped, features, structure.size)
        sparse_factor = scipy.sparse.hstack([_mask_rows(factor.sparse_factor, is_grouped), rows], "csr")
        results.append(
            replace(
                factor, dense_factor=dense_factor, sparse_factor=sparse_factor, null_space=null_space[:, is_null_column]
            )
        )
    if parameter_factor is not None:
        results.append(_rotate_parameter_factor(parameter_factor, kept, dropped, is_null_column, results[0]))
    return results


def _split_mean_directions(factors: list[CentredRows], scales: Array, mean_matrix: Any) -> tuple[Array, Array]:
    """Return orthonormal bases P of the rows of each M·D, and Q of their complement."""
    units = (mean_matrix @ scales)[:, None]
    means = np.vstack([factor.multiply_left(mean_matrix) / units for factor in factors])
    _, deviations, directions = np.linalg.svd(means)
    rank = np.count_nonzero(deviations > _MIN_RELATIVE_DEVIATION)
    return directions[:rank].T, directions[rank:].T


def _find_correlated_features(
    factors: list[CentredRows], level_variances: list[Array], directions: Array, structure: HessianStructure
) -> Array:
    """Return the features of each level for which some row of D·directions is not negligible.

    A level keeps all of its rows or none, since they can be large and cancel.
    """
    is_correlated = np.zeros(structure.size, bool)
    for factor, variances in zip(factors, level_variances, strict=True):
        for row_slice, rows in factor.iter_slices():
            dropped_variances = sum_row_squares(rows @ directions)
            is_correlated[row_slice] |= dropped_variances > _MAX_DROPPED_FRACTION * variances[row_slice]
    features = [indices[:, is_correlated[indices].any(0)] for indices in structure.category_indices]
    return np.sort(np.concatenate(features, axis=None))


def _split_principal_directions(
    factors: list[CentredRows], level_variances: list[Array], directions: Array, features: Array
) -> tuple[Array, Array]:
    """Rotate `directions`, and split them into those that dominate these features' rows, and the others."""
    gram = np.zeros((directions.shape[1],) * 2)
    for factor, variances in zip(factors, level_variances, strict=True):
        for batch in _iter_batches(features, len(directions)):
            rows = factor.take_rows(batch) @ directions
            squared_scales = sum_row_squares(rows) + _MAX_DROPPED_FRACTION * variances[batch] + _MIN_DIVISOR
            rows /= np.sqrt(squared_scales)[:, None]
            gram += rows.T @ rows
    eigenvalues, eigenvectors = np.linalg.eigh(gram)
    is_dominant = eigenvalues >= _PROMOTED_EIGENVALUE_FRACTION * eigenvalues[-1]
    return directions @ eigenvectors[:, is_dominant], directions @ eigenvectors[:, ~is_dominant]


def _iter_batches(features: Array, column_count: int) -> Iterator[Array]:
    batch_size = SLICE_VALUE_COUNT // column_count + 1
    for start in range(0, len(features), batch_size):
        yield features[start : start + batch_size]


def _factorize_centring_variances(
    factors: Sequence[CovarianceFactor], centring: Centring, mean_matrix: Any, structure: HessianStructure
) -> Array:
    """Return a factor (outputs, centred terms, columns) of the covariance that the sparse factors give terms' means.

    It has no columns if those are means over the levels. The mean of a term with a curve for each level is not.
    """
    terms = centring.constant_terms[1:]
    # The dense features' rows of the sparse factors are 0.
    features = [np.arange(max(term.start, structure.dense_size), term.stop) for term in terms]
    indices = np.concatenate([np.zeros(0, int), *features])
    row_starts = np.cumsum([0, *map(len, features)])
    means = scipy.sparse.csr_array((centring.means[indices], indices, row_starts), (len(terms), structure.size))
    means = subtract_level_means(means, mean_matrix)
    rows = scipy.sparse.vstack([means @ factor.sparse_factor for factor in factors], "csr")
    eigenvalues, eigenvectors = np.linalg.eigh((rows @ rows.T).toarray())
    is_kept = eigenvalues > (_MIN_RELATIVE_DEVIATION * factors[0].scales[structure.dense_size :].min()) ** 2
    roots = eigenvectors[:, is_kept] * np.sqrt(eigenvalues[is_kept])
    return np.reshape(roots, (len(factors), len(terms), roots.shape[1]))


def _find_null_columns(
    null_spaces: list[Array], factors: Sequence[CovarianceFactor], parameter_factor: CovarianceFactor | None
) -> Array:
    """Mark the null vectors that centring has not reduced to rounding error."""
    relative_vectors = [vectors / factor.scales[:, None] for vectors, factor in zip(null_spaces, factors, strict=True)]
    if parameter_factor is not None:
        parameter_scales = np.maximum(parameter_factor.scales, _MIN_DIVISOR)
        relative_vectors.append(parameter_factor.null_space / parameter_scales[:, None])
    largest = np.max([np.abs(vectors).max(0) for vectors in relative_vectors], 0)
    return np.asarray(largest**2 > MAX_COEFFICIENT_NULL_FRACTION)


def _scatter_rows(rows: Array, features: Array, size: int) -> Any:
    """Return a CSR array of `size` rows, which has these `rows` at the increasing indices `features`."""
    entries = scipy.sparse.csr_array(rows)
    row_starts = np.zeros(size + 1, entries.indptr.dtype)
    row_starts[features + 1] = np.diff(entries.indptr)
    return scipy.sparse.csr_array((entries.data, entries.indices, row_starts.cumsum()), (size, rows.shape[1]))


def _mask_rows(matrix: Any, mask: Array) -> Any:
    """Zero the rows outside `mask`, which come first.

    Usually they are empty, but those of an ordinal model's intercept and thresholds hold means over the levels.
    """
    if not matrix.indptr[mask.argmax()]:
        return matrix
    return scipy.sparse.diags_array(mask.astype(float)) @ matrix


def _rotate_parameter_factor(
    factor: CovarianceFactor, kept: Array, dropped: Array, is_null_column: Array, compressed: CovarianceFactor
) -> CovarianceFactor:
    """Give the factor of the joint parameters the columns of the `compressed` factor of the coefficients."""
    dense_factor = np.zeros((len(factor.scales), compressed.dense_factor.shape[1]))
    dense_factor[:, : kept.shape[1]] = factor.dense_factor @ kept
    parts = [scipy.sparse.csr_array(factor.sparse_factor.shape), scipy.sparse.csr_array(factor.dense_factor @ dropped)]
    return replace(
        factor,
        dense_factor=dense_factor,
        sparse_factor=scipy.sparse.hstack(parts, "csr"),
        null_space=factor.null_space[:, is_null_column],
    )
