"""Linear models whose coefficients are a sparse linear map of the fitted ones, with their covariance."""

import itertools
import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import scipy  # which loads scipy.sparse only when it is used
from numpy import ndarray as Array

from ..engine.grouping import MANY_LEVELS
from ..engine.slicing import SLICE_VALUE_COUNT
from ..engine.terms import INTERCEPT, LayoutTerm
from ..fitting.covariance_factor import CovarianceFactor, sum_sparse_row_squares
from ..fitting.level_means import build_level_mean_matrix, subtract_level_means
from ..fitting.result import Estimate, FitResult
from .decomposition import MarginalComponent, build_term_components
from .intervals import MIN_DISPERSION


class Submodel:
    """A sum of components, plus the constant `constant_row` @ (fitted coefficients).

    `matrix` maps the fitted coefficients to those of `layout`.
    """

    def __init__(self, result: FitResult, components: list[MarginalComponent], constant_row: Array) -> None:
        self.result = result
        self.constant_row = constant_row
        starts = np.cumsum([1, *(component.matrix.shape[0] for component in components)])
        selection = [(component.term, slice(*starts[index : index + 2])) for index, component in enumerate(components)]
        self.layout, indices = result.layout.select_terms([(INTERCEPT, slice(0, 1)), *selection])
        blocks = [scipy.sparse.csr_array(constant_row[None]), *(component.matrix for component in components)]
        self.matrix = scipy.sparse.vstack(blocks, "csr")[indices]

        unaveraged_starts = {
            start
            for start, component in zip(starts, components, strict=False)
            if len(component.axes) == len(result.layout.terms[component.term_index].atoms)
        }
        self._unaveraged_terms = [term for term in self.layout.terms if term.positions[0] in unaveraged_starts]

    @cached_property
    def coef(self) -> Array:
        """The coefficients of `layout`, of the shape (outputs, features)."""
        return np.ascontiguousarray((self.matrix @ self.result.coef.T).T)

    def compute_covariance_factor(self, estimate: Estimate, dispersion: float) -> CovarianceFactor:
        return self.compute_joint_factors([estimate], dispersion)[0]

    def compute_joint_factors(self, estimates: Sequence[Estimate], dispersion: float) -> list[CovarianceFactor]:
        """Map the covariance factors of k outputs that share their columns to factors that also share theirs.

        Two kinds of coefficient get new sparse columns, which make them independent of the other coefficients but keep
        their (k, k) covariance between outputs:

        - The coefficient of an unseen level is a new draw from the distribution of the levels.
        - A mean over a large category would have an entry in every sparse column, which would make each prediction cost
          as much as all levels. Its correlation with any one level is negligible.
        """
        factors = [estimate.covariance for estimate in estimates if estimate.covariance is not None]
        dense = [self.matrix @ factor.dense_factor for factor in factors]
        sparse, mean_rows, is_mean = self._map_sparse_factors(factors)
        new_covariances = np.zeros((len(is_mean), len(factors), len(factors)))
        new_covariances[is_mean] = _compute_row_covariances(mean_rows)

        coef = np.array([self.matrix @ estimate.coef for estimate in estimates])
        coef /= math.sqrt(max(dispersion, MIN_DISPERSION))
        for term in self._unaveraged_terms:
            _add_unseen_level_covariances(term, coef, dense, sparse, new_covariances)

        new_columns = _factorize_row_covariances(new_covariances)
        return [
            CovarianceFactor(
                dense_factor=dense[output],
                sparse_factor=scipy.sparse.hstack([sparse[output], new_columns[output]], "csr"),
                null_space=self.matrix @ factor.null_space,
                scales=abs(self.matrix) @ factor.scales,
                edf=np.zeros(0),
            )
            for output, factor in enumerate(factors)
        ]

    def _map_sparse_factors(self, factors: list[CovarianceFactor]) -> tuple[list[Any], list[Any], Array]:
        """Return each matrix·sparse_factor without the means over many levels, their rows, and the mask of those."""
        if not factors[0].is_conditional:
            sparse = [scipy.sparse.csr_array(self.matrix @ factor.sparse_factor) for factor in factors]
            is_mean = np.max([np.diff(matrix.indptr) for matrix in sparse], 0) > MANY_LEVELS
            others = [_drop_entries(matrix, is_mean.repeat(np.diff(matrix.indptr))) for matrix in sparse]
            return others, [matrix[is_mean] for matrix in sparse], is_mean
        exact_part, mean_part, is_mean = self.level_mean_split
        return (
            [exact_part @ factor.sparse_factor for factor in factors],
            [mean_part @ factor.sparse_factor for factor in factors],
            is_mean,
        )

    @cached_property
    def level_mean_split(self) -> tuple[Any, Any, Array]:
        """`matrix` split for a conditional sparse factor, by the rows that involve many levels.

        The parts are `matrix` without those rows' grouped entries; these entries, less the categories' means; and the
        mask of the rows.
        """
        layout = self.result.layout
        dense_size = layout.ungrouped_count
        min_level_count = min(term.definition.level_count for term in layout.terms if layout.is_grouped(term))
        row_lengths = np.diff(self.matrix.indptr)
        is_mean = row_lengths > min(MANY_LEVELS, min_level_count // 2)
        mean_part = self.matrix[is_mean]
        mean_part = _drop_entries(mean_part, mean_part.indices < dense_size)
        if not mean_part.nnz:
            return self.matrix, mean_part, is_mean
        mean_part = subtract_level_means(mean_part, build_level_mean_matrix(layout, self.result.feature_statistics))
        is_moved = is_mean.repeat(row_lengths) & (self.matrix.indices >= dense_size)
        return _drop_entries(self.matrix, is_moved), mean_part, is_mean


def _drop_entries(matrix: Any, mask: Array) -> Any:
    """Return a CSR array without the stored entries in `mask`."""
    if not mask.any():
        return matrix
    result = matrix.copy()
    result.data[mask] = 0
    result.eliminate_zeros()
    return result


def _compute_row_covariances(sparse_factors: list[Any]) -> Array:
    """The covariance of each coefficient between the k outputs, of the shape (features, k, k)."""
    output_count = len(sparse_factors)
    covariances = np.zeros((sparse_factors[0].shape[0], output_count, output_count))
    if sparse_factors[0].shape[1]:
        for a, factor in enumerate(sparse_factors):
            covariances[:, a, a] = sum_sparse_row_squares(factor)
        for a, b in itertools.combinations(range(output_count), 2):
            covariances[:, a, b] = covariances[:, b, a] = (sparse_factors[a] * sparse_factors[b]).sum(1)
    return covariances


def _factorize_row_covariances(covariances: Array) -> list[Any]:
    """Factorise (features, k, k) covariances as k sparse matrices, with k shared columns for each non-zero feature."""
    feature_count, output_count, _ = covariances.shape
    features = np.flatnonzero(covariances.any((1, 2)))
    eigenvalues, eigenvectors = np.linalg.eigh(covariances[features])
    square_roots = eigenvectors * np.sqrt(eigenvalues.clip(0))[:, None, :]
    column_count = len(features) * output_count
    indices = features.repeat(output_count), np.arange(column_count)
    return [
        scipy.sparse.csr_array((square_roots[:, output].ravel(), indices), (feature_count, column_count))
        for output in range(output_count)
    ]


def _add_unseen_level_covariances(
    term: LayoutTerm, coef: Array, dense: list[Array], sparse: list[Any], out: Array
) -> None:
    """Add, at each unseen level of `term`, the mean over the levels of E[(βₗ − β̄)·(βₗ − β̄)ᵀ], at dispersion 1.

    `coef` is (k, features), divided by √dispersion; `dense` and `sparse` are the k outputs' factors; `out` is
    (features, k, k). The unseen level is the last along its axis, and its coefficient is β̄.
    """
    shape = [factor.feature_count for factor in term.factors]
    term_features = np.arange(term.features.start, term.features.stop).reshape(shape)
    for axis, atom in enumerate(term.atoms):
        if not atom.accepts_unseen_levels:
            continue
        features = np.moveaxis(term_features, axis, 0).reshape(shape[axis], -1)  # (levels, features of each level)
        seen, unseen = features[:-1], features[-1:]
        coef_deviations = coef[:, seen] - coef[:, unseen]
        scatter = np.einsum("alf,blf->fab", coef_deviations, coef_deviations)
        batch_size = SLICE_VALUE_COUNT // (len(dense) * unseen.size * (dense[0].shape[1] + 1)) + 1
        for start in range(0, len(seen), batch_size):
            deviations = np.array([factor[seen[start : start + batch_size]] - factor[unseen] for factor in dense])
            scatter += np.einsum("alfj,blfj->fab", deviations, deviations)
        covariances = _compute_row_covariances([factor[term.features] for factor in sparse])
        scatter += covariances[seen - term.features.start].sum(0)
        out[unseen[0]] += scatter / len(seen)


def build_intercept_row(result: FitResult) -> Array:
    """The row whose product with the fitted coefficients is the intercept; zeros if there is none."""
    row = np.zeros(result.layout.feature_count)
    if result.layout.has_intercept:
        row[0] = 1
    return row


def build_unseen_level_model(result: FitResult) -> Submodel | None:
    """Return the full model with a feature for each unseen level, or None if no category accepts unseen levels."""
    terms = result.layout.terms
    if not any(atom.accepts_unseen_levels for term in terms for atom in term.atoms):
        return None
    return Submodel(result, build_term_components(result), build_intercept_row(result))
