"""The rank-revealing factorisation of a dense penalised Hessian, by Cholesky or QR."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy import ndarray as Array
from scipy import linalg
from scipy.linalg import lapack

from .factorization import MAX_REFINABLE_CONDITION, Factorization
from .quadratic_penalty import Indices, QuadraticPenalty

MAX_DIAGONAL = 1e306  # the sum of a few larger entries overflows
_MIN_PIVOT = 1e-12  # for a unit diagonal; a smaller pivot is mostly rounding error
_MIN_SINGULAR_VALUE = 1e-14  # for columns of unit norm; a smaller singular value is mostly rounding error
_EMPTY_MATRIX = np.zeros((0, 0))


class Equilibration(NamedTuple):
    """The scaling that gives H + S a unit diagonal, which nearly minimises its condition number.

    See van der Sluis (1969), "Condition numbers and equilibration of matrices". Each array has the shape (size,).
    """

    scales: Array  # 1/√diag(H + S); 1 for empty features
    penalty_diagonal: Array  # diag(S)
    is_empty: Array  # neither the data nor the penalty involves the feature
    is_active: Array  # free and not empty

    @classmethod
    def from_diagonal(cls, diagonal: Array, penalty: QuadraticPenalty, is_free: Array | None) -> Equilibration:
        with np.errstate(over="ignore", invalid="ignore"):
            penalty_diagonal = penalty.compute_diagonal(len(diagonal))
        if not penalty_diagonal.max(initial=0) < MAX_DIAGONAL:
            raise ValueError(
                f"the penalty on the coefficients overflows (largest diagonal entry: {penalty_diagonal.max():.3g}); "
                "rescale X or lower the degree"
            )
        total = diagonal + penalty_diagonal
        is_empty = total <= 0
        is_active = ~is_empty if is_free is None else is_free & ~is_empty
        return cls(1 / np.sqrt(np.where(is_empty, 1, total)), penalty_diagonal, is_empty, is_active)

    def restrict(self, indices: Indices) -> Equilibration:
        return Equilibration(*(array[indices] for array in self))


def factorize_matrix(matrix: Array, penalty: QuadraticPenalty, equilibration: Equilibration) -> Factorization:
    """Factorise matrix + S among the active features, by Cholesky."""
    active = np.flatnonzero(equilibration.is_active)
    is_complete = len(active) == len(matrix)
    selection = slice(None) if is_complete else active
    penalized = matrix.copy() if is_complete else matrix.take(active, 0).take(active, 1)
    if penalty.transform is not None:
        penalty_root = penalty.compute_square_root(len(matrix))[:, selection]
        penalized += penalty_root.T @ penalty_root
    penalized.ravel()[:: len(active) + 1] = (matrix.diagonal() + equilibration.penalty_diagonal)[selection]
    scales = equilibration.scales[selection]
    penalized *= scales
    penalized *= scales[:, None]
    factor, null_space = _invert_by_cholesky(penalized)
    return _build_factorization(factor, null_space, None, active, equilibration)


def factorize_rows(r_factor: Array, penalty: QuadraticPenalty, equilibration: Equilibration) -> Factorization:
    """Factorise r_factorᵀ·r_factor + S among the active features, by a QR factorisation of [r_factor; √S]."""
    active = np.flatnonzero(equilibration.is_active)
    stacked = np.vstack([r_factor, penalty.compute_square_root(r_factor.shape[1])])
    factor, null_space, q_factor = _invert_by_qr(stacked[:, active] * equilibration.scales[active])
    return _build_factorization(factor, null_space, q_factor, active, equilibration)


def append_null_vector(factorization: Factorization, is_empty: Array, vector: Array | None = None) -> Factorization:
    """Append one null vector that represents all empty features, and is `vector` at the others.

    A function of the coefficients that depends on any empty feature has a non-zero product with this generic vector, so
    one column detects it, whatever the number of empty features.
    """
    if not is_empty.any() and (vector is None or not vector.any()):
        return factorization
    column = np.where(is_empty, draw_generic_vector(len(is_empty)), 0 if vector is None else vector)
    return replace(factorization, null_space=np.column_stack([factorization.null_space, column]))


def draw_generic_vector(size: int) -> Array:
    """Return reproducible entries in (1, 2), which no simple linear combination cancels."""
    return np.random.default_rng(0).uniform(1, 2, size)


def _build_factorization(
    factor: Array, null_space: Array, q_factor: Array | None, active: Array, equilibration: Equilibration
) -> Factorization:
    """Undo the selection of the active features and their scaling. This overwrites `factor`."""
    scales = equilibration.scales
    size = len(scales)
    condition = _sum_squares(factor)  # the trace of the inverse bounds its largest eigenvalue
    estimable_fraction = equilibration.is_active.astype(float)
    estimable_fraction[active] -= (null_space**2).sum(1)
    if len(active) < size:
        factor = _scatter_rows(factor, active, size)
        null_space = _scatter_rows(null_space, active, size)
    return Factorization(
        dense_factor=np.multiply(factor, scales[:, None], out=factor),
        sparse_factor=np.zeros((size, 0)),
        null_space=null_space * scales[:, None],
        scales=scales,
        estimable_fraction=estimable_fraction,
        condition=condition,
        uncertain_null_count=null_space.shape[1] if q_factor is None else 0,
        q_factor=q_factor,
    )


def _sum_squares(matrix: Array) -> float:
    entries = matrix.ravel("K")
    return float(entries.dot(entries))


def _scatter_rows(matrix: Array, indices: Array, row_count: int) -> Array:
    result = np.zeros((row_count, matrix.shape[1]))
    result[indices] = matrix
    return result


def _invert_by_cholesky(matrix: Array) -> tuple[Array, Array]:
    """Return F with F·Fᵀ = matrix⁺, and an orthonormal basis of the null space.

    An ill-conditioned matrix is factorised again with complete pivoting, which reveals its rank (Higham, 1990,
    "Analysis of the Cholesky decomposition of a semi-definite matrix").
    """
    size = len(matrix)
    if not size:
        return _EMPTY_MATRIX, _EMPTY_MATRIX
    lower, error_code = lapack.dpotrf(matrix.T, lower=True)
    if not error_code:
        factor = lapack.dtrtri(lower, lower=True, overwrite_c=True)[0].T
        if _sum_squares(factor) <= MAX_REFINABLE_CONDITION:
            return factor, factor[:, :0]

    upper, pivots, rank, _ = lapack.dpstrf(matrix.T, tol=_MIN_PIVOT)
    order = pivots - 1  # LAPACK counts from 1
    if not matrix.diagonal().max() > _MIN_PIVOT:  # LAPACK accepts the first pivot whatever its size
        rank = 0
    leading_inverse = lapack.dtrtri(np.triu(upper[:rank, :rank]))[0] if rank else _EMPTY_MATRIX
    factor = _scatter_rows(leading_inverse, order[:rank], size)
    null_vectors = np.vstack([-leading_inverse @ upper[:rank, rank:], np.eye(size - rank)])
    null_space, _ = np.linalg.qr(_scatter_rows(null_vectors, order, size))
    return factor - null_space @ (null_space.T @ factor), null_space


def _invert_by_qr(matrix: Array) -> tuple[Array, Array, Array]:
    """Return F with F·Fᵀ = (matrixᵀ·matrix)⁺, an orthonormal basis of the null space, and Q = matrix·F.

    If the triangular factor is nearly singular, its singular values decide the rank.
    """
    size = matrix.shape[1]
    if not size:
        return _EMPTY_MATRIX, _EMPTY_MATRIX, matrix
    q_factor, upper = linalg.qr(matrix, mode="economic", check_finite=False)
    if len(upper) == size and np.abs(upper.diagonal()).min() > _MIN_PIVOT:
        factor, _ = lapack.dtrtri(upper)
        if np.abs(factor).max() * size * _MIN_PIVOT < 1:
            return factor, factor[:, :0], q_factor
    left, singular_values, right = linalg.svd(upper, check_finite=False)
    rank = np.count_nonzero(singular_values > _MIN_SINGULAR_VALUE * max(1, singular_values[0] / 10))
    return right[:rank].T / singular_values[:rank], right[rank:].T, q_factor @ left[:, :rank]
