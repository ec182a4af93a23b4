"""A Hessian that is stored as one dense matrix."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy import ndarray as Array
from scipy.linalg import lapack

from .block_diagonal import NO_BLOCKS
from .factorization import CholeskyDecomposition, Factorization
from .hessian import Hessian, HessianStructure
from .pseudo_inverse import Equilibration, append_null_vector, factorize_matrix, factorize_rows
from .qr import compute_gram_root, compute_r_factor
from .quadratic_penalty import QuadraticPenalty, apply_congruence, multiply_by_transform


@dataclass(eq=False)
class DenseHessian(Hessian):
    matrix: Array  # (size, size)

    @property
    def size(self) -> int:
        return len(self.matrix)

    @property
    def dense_size(self) -> int:
        return len(self.matrix)

    @property
    def structure(self) -> HessianStructure:
        return HessianStructure(self.size, NO_BLOCKS.indices)

    def matvec(self, operand: Array) -> Array:
        return self.matrix.dot(operand)

    __matmul__ = matvec

    def multiply_rows(self, features: slice, operand: Array) -> Array:
        return self.matrix[features] @ operand

    def get_diagonal(self) -> Array:
        return self.matrix.diagonal().copy()

    def get_submatrix(self, indices: Array) -> Array:
        return self.matrix[indices[:, None], indices]

    def to_dense(self) -> Array:
        return self.matrix

    def to_arrays(self) -> dict[str, Array]:
        return {"head": self.matrix, "cross": self.matrix[:0], "blocks": NO_BLOCKS.values}

    def __add__(self, other: DenseHessian) -> DenseHessian:
        return DenseHessian(self.matrix + other.matrix)

    def scale(self, factor: float) -> DenseHessian:
        return DenseHessian(self.matrix * factor)

    def with_diagonal_only(self, diagonal: Array) -> DenseHessian:
        return DenseHessian(np.diag(diagonal))

    def transform(self, matrix: Any) -> DenseHessian:
        return DenseHessian(apply_congruence(self.matrix, matrix))

    def select_features(self, indices: Array, scales: Array) -> DenseHessian:
        submatrix = self.matrix.take(indices, 0).take(indices, 1)
        submatrix *= scales
        submatrix *= scales[:, None]
        return DenseHessian(submatrix)

    def factorize(
        self, penalty: QuadraticPenalty, diagonal: Array, is_free: Array | None = None, r_factor: Array | None = None
    ) -> Factorization:
        equilibration = Equilibration.from_diagonal(diagonal, penalty, is_free)
        if r_factor is None:
            factorization = factorize_matrix(self.matrix, penalty, equilibration)
        else:
            factorization = factorize_rows(r_factor, penalty, equilibration)
        return append_null_vector(factorization, equilibration.is_empty)

    def decompose(self, shift: Array) -> DenseCholesky | None:
        shifted = self.matrix.copy()
        shifted.ravel()[:: len(shifted) + 1] += shift
        if not len(shifted):  # LAPACK rejects an empty matrix
            return DenseCholesky(shifted)
        lower, error_code = lapack.dpotrf(shifted.T, lower=True, overwrite_a=True)
        return None if error_code else DenseCholesky(lower)

    @property
    def supports_qr(self) -> bool:
        return True

    def compute_r_factor(self) -> tuple[Array, Array]:
        return compute_gram_root(self.matrix, self.matrix.diagonal())

    def with_dense_block_from(self, r_factor: Array) -> DenseHessian:
        return DenseHessian(r_factor.T @ r_factor)

    def merge_r_factors(self, r_factor: Array, other: DenseHessian, other_r_factor: Array) -> Array:
        return compute_r_factor(np.vstack([r_factor, other_r_factor]))

    def transform_r_factor(self, r_factor: Array, matrix: Any) -> Array:
        return multiply_by_transform(r_factor, matrix)

    def multiply_factored(self, r_factor: Array, vector: Array) -> tuple[Array, float]:
        image = r_factor @ vector
        return image @ r_factor, float(image @ image)


class DenseCholesky(CholeskyDecomposition):
    """A = lower·lowerᵀ."""

    def __init__(self, lower: Array) -> None:
        self._lower = lower
        self.log_determinant = 2 * float(np.log(lower.diagonal()).sum())

    @cached_property
    def inverse(self) -> Array:
        if not len(self._lower):
            return self._lower
        inverse = lapack.dpotri(self._lower, lower=True)[0]
        inverse += np.tril(inverse, -1).T
        return inverse

    def solve(self, operand: Array) -> Array:
        return lapack.dpotrs(self._lower, operand, lower=True)[0] if len(self._lower) else operand

    def compute_traces(self, diagonals: Array) -> tuple[Array, Array]:
        return diagonals @ self.inverse.diagonal(), diagonals @ self.inverse**2 @ diagonals.T

    def get_inverse_block(self, indices: Array) -> Array:
        return self.inverse[indices[:, None], indices]
