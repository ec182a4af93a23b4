"""The covariance of a fit's coefficients in factored form: standard errors, variances of η and degrees of freedom."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import scipy  # which loads scipy.sparse only when it is used
from numpy import ndarray as Array

from ..engine.design_matrix import DesignMatrix
from ..engine.layout import DesignLayout
from ..engine.slicing import SLICE_VALUE_COUNT, iter_matrix_slices
from ..engine.threads import limit_blas_threads
from ..linalg.block_diagonal import sum_row_squares
from ..linalg.factorization import Factorization
from ..solvers.reparameterization import Reparameterization
from ..sources.chunk import Chunk

# A function of the coefficients is estimable if its squared component in the null space is only rounding error.
MAX_COEFFICIENT_NULL_FRACTION = 1e-13  # of a reported coefficient's squared scale
_MAX_ROW_NULL_FRACTION = 1e-12  # of a prediction's variance
_VALUES_PER_FEATURE = 4  # in the temporary matrix of a slice of rows, if there are many features


@dataclass
class Centring:
    """Gives each term whose features sum to 1 a mean of 0, except the first, which receives the others' constants."""

    constant_terms: tuple[slice, ...]
    means: Array  # of the features over the training rows

    def __call__(self, coef: Array) -> Array:
        """Centre a vector (size,), or each column of a matrix (size, r). That does not change η."""
        if len(self.constant_terms) < 2:
            return coef
        result = coef.copy()
        self.apply_shifts(self.compute_shifts(coef), result)
        return result

    def compute_shifts(self, coef: Array) -> Array:
        """Return the mean of each centred term, of the shape (terms, *coef.shape[1:])."""
        shifts = [self.means[features] @ coef[features] for features in self.constant_terms[1:]]
        return np.reshape(shifts, (len(shifts), *coef.shape[1:]))

    def apply_shifts(self, shifts: Array, out: Array, features: Array | None = None) -> None:
        """Move each term's shift to the first term. `out` has the rows of the increasing `features`; by default all."""
        terms = self.constant_terms
        if features is not None:
            terms = tuple(slice(*features.searchsorted([term.start, term.stop])) for term in terms)
        for term, shift in zip(terms[1:], shifts, strict=True):
            out[term] -= shift
            out[terms[0]] += shift

    def apply_transpose(self, row: Array) -> Array:
        """Return the vector whose product with uncentred coefficients equals that of `row` with centred ones."""
        result = row.copy()
        for features in self.constant_terms[1:]:
            result[features] += self.means[features] * (row[self.constant_terms[0]].sum() - row[features].sum())
        return result

    def extract_affected_columns(self, factor: Any) -> Array:
        """Return factor·Q, with one orthonormal column of Q for each centred term.

        Centring would fill a sparse factor, but it changes only this part: it leaves factor·(I − Q·Qᵀ) as it is.
        """
        term_means = [self.means[features] @ factor[features] for features in self.constant_terms[1:]]
        basis, _ = np.linalg.qr(np.reshape(term_means, (-1, factor.shape[1])).T)
        return factor @ basis


class CentredRows:
    """The rows of `centring(matrix)`, computed on demand, since a copy can take hundreds of megabytes."""

    def __init__(self, matrix: Array, centring: Centring) -> None:
        self._matrix = np.ascontiguousarray(matrix)  # a sparse product would copy any other order each time
        self._centring = centring
        self._shifts = centring.compute_shifts(matrix)

    def take_rows(self, features: Array) -> Array:
        """Return the rows at these increasing indices."""
        rows = self._matrix[features]
        self._centring.apply_shifts(self._shifts, rows, features)
        return rows

    def iter_ranges(self) -> Iterator[slice]:
        """Yield consecutive ranges of rows that fit the cache."""
        size, column_count = self._matrix.shape
        row_count = SLICE_VALUE_COUNT // max(1, column_count) + 1
        for start in range(0, size, row_count):
            yield slice(start, min(start + row_count, size))

    def iter_slices(self) -> Iterator[tuple[slice, Array]]:
        """Yield (row range, those rows) for all rows."""
        for row_slice in self.iter_ranges():
            yield row_slice, self.take_rows(np.arange(row_slice.start, row_slice.stop))

    def multiply_left(self, operand: Any) -> Array:
        """Return operand·centring(matrix), for a CSR array (k, size)."""
        product = operand @ self._matrix
        terms = self._centring.constant_terms
        if len(terms) > 1:
            term_sums = np.column_stack([operand[:, term].sum(1) for term in terms])
            product += (term_sums[:, :1] - term_sums[:, 1:]) @ self._shifts
        return np.asarray(product)


@dataclass
class CovarianceFactor:
    """At dispersion 1, the coefficients have the covariance F·Fᵀ, with F = [dense_factor, sparse_factor].

    A direct fit's factor is exact, and describes the coefficients before centring. An iterative fit's `is_conditional`
    and describes them after centring. Its sparse factor then lacks the covariances between levels, and applies only to
    functions of the coefficients from which the categories' means are removed (`level_means`).
    """

    dense_factor: Array  # (size, r)
    sparse_factor: Any  # CSR (size, s), or an array without columns
    null_space: Array  # (size, nullity): directions that the data do not determine
    scales: Array  # (size,): 1/√diagonal of the penalised Hessian
    edf: Array  # (size,); its sum over a term is the term's effective degrees of freedom
    is_conditional: bool = False

    @classmethod
    def from_factorization(
        cls, factorization: Factorization, edf: Array, rows: slice = slice(None)
    ) -> CovarianceFactor:
        """Return the factor of the coefficients at `rows`. It is not centred, even if it is conditional."""
        parts = factorization.dense_factor, factorization.sparse_factor, factorization.null_space, factorization.scales
        dense_factor, sparse_factor, null_space, scales = (
            parts if rows == slice(None) else [part[rows] for part in parts]
        )
        return cls(dense_factor, sparse_factor, null_space, scales, edf, factorization.is_conditional)

    def get_pending_centring(self, centring: Centring) -> Centring:
        """Return the part of the fit's `centring` that has not been applied to this factor."""
        return Centring((), centring.means) if self.is_conditional else centring

    def get_solver(self) -> Callable[[Array], Array] | None:
        """Return the product with the exact covariance before centring, if F is conditional and the fit kept that."""
        return None

    def compute_standard_errors(self, reparameterization: Reparameterization, centring: Centring) -> Array:
        """Return the reported coefficients' standard errors, in the layout's order; NaN where not estimable."""
        # The square of a coefficient of x¹⁰ can overflow or underflow, so variances are relative to these scales.
        scales = reparameterization.compute_magnitudes(self.scales)
        scales[scales == 0] = 1
        centring = self.get_pending_centring(centring)

        def compute_variances(factor: Any) -> Array:
            return sum_row_squares(reparameterization.to_coefficients(factor) / scales[:, None])

        variances = _compute_dense_variances(self.dense_factor, centring, reparameterization, scales)
        if self.sparse_factor.size and len(centring.constant_terms) < 2:
            variances += compute_variances(self.sparse_factor)
        elif self.sparse_factor.size:
            affected = centring.extract_affected_columns(self.sparse_factor)
            variances += np.maximum(compute_variances(self.sparse_factor) - compute_variances(affected), 0)
            variances += compute_variances(centring(affected))
        is_inestimable = compute_variances(centring(self.null_space)) > MAX_COEFFICIENT_NULL_FRACTION
        return np.where(is_inestimable, np.nan, scales * np.sqrt(variances))

    @property
    def values_per_row(self) -> int:
        """The most entries that a row of F has."""
        row_lengths = np.diff(self.sparse_factor.tocsr().indptr) if self.sparse_factor.size else [0]
        return self.dense_factor.shape[1] + int(np.max(row_lengths))

    def compute_row_variances(self, matrix: Any) -> Array:
        """Return the variances of matrix·coef, for a dense or sparse (n, size) matrix; infinite where not estimable."""
        variances = sum_row_squares(matrix @ self.dense_factor)
        if self.sparse_factor.size:
            # The product with a dense matrix is dense, and a submodel may use few of the columns.
            factor = drop_empty_columns(self.sparse_factor) if isinstance(matrix, Array) else self.sparse_factor
            variances += sum_sparse_row_squares(matrix @ factor)
        if self.null_space.shape[1]:
            variances[sum_row_squares(matrix @ self.null_space) > _MAX_ROW_NULL_FRACTION * variances] = np.inf
        return variances

    def compute_prediction_variances(self, layout: DesignLayout, chunk: Chunk) -> Array:
        """Return the variance of η at each row."""
        is_sparse = layout.is_sparse
        column_count = self.values_per_row if is_sparse else layout.feature_count
        if is_sparse:  # each sparse product has an overhead in proportion to the features, so slices grow with them
            column_count //= 1 + _VALUES_PER_FEATURE * layout.feature_count // SLICE_VALUE_COUNT
        variances = np.empty(chunk.row_count)
        with limit_blas_threads():
            for row_slice, sub_chunk in iter_matrix_slices(column_count, chunk):
                features = DesignMatrix(layout, sub_chunk).materialize(sparse=is_sparse)
                variances[row_slice] = self.compute_row_variances(features)
        return variances


def drop_empty_columns(matrix: Any) -> Any:
    """Return the columns of a sparse matrix that have entries, as a CSR array."""
    matrix = matrix.tocsr()
    columns, indices = np.unique(matrix.indices, return_inverse=True)
    return scipy.sparse.csr_array((matrix.data, indices, matrix.indptr), (matrix.shape[0], len(columns)))


def sum_sparse_row_squares(matrix: Any) -> Array:
    """Return `sum_row_squares` without sorting a sparse matrix, which must have no duplicate entries."""
    if isinstance(matrix, Array):
        return sum_row_squares(matrix)
    matrix = matrix.tocsr()
    squares = scipy.sparse.csr_array((matrix.data**2, matrix.indices, matrix.indptr), matrix.shape)
    return np.asarray(squares.sum(1))


def _compute_dense_variances(
    factor: Array, centring: Centring, reparameterization: Reparameterization, scales: Array
) -> Array:
    """Return the squared row norms of R·C·factor / scales, without a copy of a large factor."""
    if factor.size <= SLICE_VALUE_COUNT:
        return sum_row_squares(reparameterization.to_coefficients(centring(factor)) / scales[:, None])
    centred = CentredRows(factor, centring)
    slices = centred.iter_slices()
    if reparameterization.terms:
        matrix = scipy.sparse.csr_array(reparameterization.matrix)
        slices = ((row_slice, centred.multiply_left(matrix[row_slice])) for row_slice in centred.iter_ranges())
    variances = np.empty(len(factor))
    for row_slice, rows in slices:
        variances[row_slice] = sum_row_squares(rows / scales[row_slice, None])
    return variances


class DeferredCovarianceFactor(CovarianceFactor):
    """The factor of an iterative fit. It takes many solves, so it is computed on first use. It pickles as a plain one.

    `solve` is the value of `get_solver`.
    """

    def __init__(self, compute: Callable[[], CovarianceFactor], solve: Callable[[Array], Array] | None = None) -> None:
        self._compute = compute
        self._solve = solve
        self.is_conditional = True

    def __getattr__(self, name: str) -> Any:
        if name not in (field.name for field in fields(self)):
            raise AttributeError(name)
        vars(self).update(vars(self._compute()))
        return vars(self)[name]

    def __reduce__(self) -> tuple[Any, ...]:
        return CovarianceFactor, tuple(getattr(self, field.name) for field in fields(self))

    def get_solver(self) -> Callable[[Array], Array] | None:
        return self._solve
