"""The two factorisations of a Hessian. Their interfaces do not depend on how the Hessian is stored."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy import ndarray as Array

from .block_diagonal import sum_row_squares
from .quadratic_penalty import QuadraticPenalty

EPSILON = float(np.finfo(float).eps)
MAX_UNREFINED_CONDITION = 1e7  # up to this condition number, the normal equations need no iterative refinement
MAX_REFINABLE_CONDITION = 1e11  # above it, refinement converges too slowly and a QR factorisation is needed
ACCURATE_RTOL = 1e-10  # the default error of an iterative solve, relative to its solution in the energy norm


@dataclass
class Factorization:
    """The pseudo-inverse of a penalised Hessian, as V = (H + S)⁺ = F·Fᵀ with F = [dense_factor, sparse_factor].

    V is also the posterior covariance of the coefficients at dispersion 1.
    """

    dense_factor: Array  # (size, rank of the dense features)
    sparse_factor: Any  # CSR (size, number of grouped features); an array without columns if there are none
    null_space: Array  # (size, nullity); the first `uncertain_null_count` are orthonormal after division by `scales`
    scales: Array  # (size,): 1/√diag(H + S)
    estimable_fraction: Array  # (size,): the diagonal of the projector onto the range of H + S
    condition: float  # an upper estimate of the condition number after scaling
    uncertain_null_count: int = 0  # this many leading null vectors may have a nonzero eigenvalue below rounding error
    q_factor: Array | None = None  # after a QR factorisation: Q = [R; √S]·dense_factor, with orthonormal columns
    # Whether the sparse factor is the covariance of the levels given their categories' weighted means. Those means then
    # vary only through the dense factor.
    is_conditional: bool = False

    is_direct = True  # otherwise `solve` is iterative, and the fields above, except `scales`, are computed lazily

    @property
    def has_converged(self) -> bool:
        """Whether every iterative solve so far has met its tolerance."""
        return True

    def materialize(self) -> Factorization:
        """Return a plain `Factorization` with all of F, whose fields can be replaced."""
        return self

    @property
    def nullity(self) -> int:
        return self.null_space.shape[1]

    @property
    def is_dense(self) -> bool:
        """Whether `dense_factor` is all of F."""
        return not self.sparse_factor.shape[1]

    @property
    def factor_rank(self) -> int:
        """The number of columns of F."""
        return int(self.dense_factor.shape[1] + self.sparse_factor.shape[1])

    def solve(self, vector: Array, rtol: float = ACCURATE_RTOL, atol: float = 0.0) -> Array:
        """Return V·vector, for a vector (size,) or a matrix (size, r).

        An iterative solve stops at a squared error of atol + rtol²·vectorᵀ·V·vector, in the norm of H + S.
        """
        product = self.dense_factor.dot(vector.T.dot(self.dense_factor).T)
        if self.sparse_factor.size:
            product += self.sparse_factor @ (vector.T @ self.sparse_factor).T
        return product

    def __matmul__(self, vector: Array) -> Array:
        return self.solve(vector)

    def solve_least_squares(self, residual: Array) -> tuple[Array, float]:
        """Return the x that minimises ‖[R; √S]·x − residual‖², and the reduction of that norm. It needs `q_factor`."""
        assert self.q_factor is not None
        projection = residual @ self.q_factor
        return self.dense_factor @ projection, float(projection @ projection)

    def get_factor_rows(self, features: slice) -> Array:
        """Return the rows of F for a term that is not grouped, in the columns of `multiply_dense_factor`."""
        return self.dense_factor[features]

    def multiply_dense_factor(self, row: Array) -> Array:
        """Return row·F in the columns where the features that are not grouped can have entries."""
        return row @ self.dense_factor

    def multiply_factor(self, vector: Array) -> Array:
        """Return F·vector, for a vector (factor_rank,)."""
        dense_rank = self.dense_factor.shape[1]
        return self.dense_factor @ vector[:dense_rank] + self.sparse_factor @ vector[dense_rank:]

    def multiply_factor_transpose(self, vector: Array) -> Array:
        """Return Fᵀ·vector, for a vector (size,)."""
        return np.append(vector @ self.dense_factor, vector @ self.sparse_factor)

    def compute_inverse_diagonal(self, rows: slice = slice(None)) -> Array:
        """Return diag(V)[rows]."""
        diagonal = sum_row_squares(self.dense_factor[rows])
        if self.sparse_factor.size:
            diagonal += sum_row_squares(self.sparse_factor[rows])
        return diagonal

    def compute_edf(self, penalty: QuadraticPenalty) -> Array:
        """Return each coefficient's effective degrees of freedom, diag(V·H) = diag(V·(H + S)) − diag(V·S).

        The diagonal is taken in the coordinates in which S is diagonal, so only its sum over a term is meaningful.
        """
        if penalty.strengths is None:
            return self.estimable_fraction.copy()
        variances = sum_row_squares(penalty.apply_transform(self.dense_factor))
        if self.sparse_factor.size:
            variances += sum_row_squares(penalty.apply_transform(self.sparse_factor))
        return self.estimable_fraction - np.minimum(penalty.strengths * variances, 1)

    def map_rows(self, matrix: Any) -> Factorization:
        """Return the factorisation of matrix·V·matrixᵀ, the covariance of matrix·coef. F keeps its columns.

        `estimable_fraction` stays in the original coordinates, in which `compute_edf` needs it.
        """
        scales = np.sqrt(matrix**2 @ self.scales**2)
        return replace(
            self,
            dense_factor=matrix @ self.dense_factor,
            sparse_factor=np.zeros((len(scales), 0)) if self.is_dense else matrix @ self.sparse_factor,
            null_space=matrix @ self.null_space,
            scales=scales,
        )


class CholeskyDecomposition(ABC):
    """A positive definite matrix A with the inverse V. Unlike a `Factorization`, it forms parts of V only on demand."""

    log_determinant: float  # log |A|

    @abstractmethod
    def solve(self, operand: Array) -> Array:
        """Return V·operand for a vector (size,) or a matrix (size, r)."""

    @abstractmethod
    def compute_traces(self, diagonals: Array) -> tuple[Array, Array]:
        """Return tr(V·Sᵢ), of the shape (k,), and tr(V·Sᵢ·V·Sⱼ), (k, k), where Sᵢ = diag(diagonals[i])."""

    @abstractmethod
    def get_inverse_block(self, indices: Array) -> Array | None:
        """Return V[indices][:, indices] as a new array, or None if it includes grouped features and is too large."""
