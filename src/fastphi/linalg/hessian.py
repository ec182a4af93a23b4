"""The interface of a Hessian. Code outside this package uses it without knowing how the matrix is stored."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy import ndarray as Array

from .factorization import CholeskyDecomposition, Factorization
from .quadratic_penalty import Indices, QuadraticPenalty


@dataclass(eq=False)
class HessianStructure:
    """The sparsity pattern of a Hessian.

    A row of the data has one level of each category, so features of different levels have a zero Hessian entry. The
    features of the large categories' levels are called grouped, and all the others dense. The largest category is
    eliminated level by level. Any others are *crossed* with it, and make the Hessian iterative.
    """

    size: int
    block_indices: Array  # (width, level_count): the features of each level; it has no columns if all are dense
    crossed_indices: tuple[Array, ...] = ()  # the same for each crossed category

    def __post_init__(self) -> None:
        self.category_indices = (self.block_indices, *self.crossed_indices)
        self.dense_size = self.size - sum(indices.size for indices in self.category_indices)
        self._is_trailing = all(indices.min(initial=self.size) >= self.dense_size for indices in self.category_indices)

    @classmethod
    def from_trailing_blocks(cls, size: int, indices: Array, crossed_indices: Sequence[Array] = ()) -> HessianStructure:
        """Return the structure whose grouped features are last. The indices count from the first grouped feature."""
        dense_size = size - indices.size - sum(crossed.size for crossed in crossed_indices)
        return cls(size, dense_size + indices, tuple(dense_size + crossed for crossed in crossed_indices))

    @cached_property
    def dense_indices(self) -> Indices:
        if self._is_trailing:
            return slice(0, self.dense_size)
        return np.delete(np.arange(self.size), self.grouped_indices)

    @cached_property
    def grouped_indices(self) -> Indices:
        if self._is_trailing:
            return slice(self.dense_size, self.size)
        return np.sort(np.concatenate(self.category_indices, axis=None))

    @cached_property
    def local_block_indices(self) -> Array:
        """`block_indices` as positions among the grouped features."""
        return self.locate_grouped(self.block_indices)

    def locate_grouped(self, indices: Array) -> Array:
        """Return the positions of these grouped features among all the grouped ones."""
        if isinstance(self.grouped_indices, slice):
            return indices - self.dense_size
        return self.grouped_indices.searchsorted(indices)

    def locate_dense(self, indices: Array) -> Array | None:
        """Return the positions of these features among the dense ones, or None if any of them is grouped."""
        if isinstance(self.dense_indices, slice):
            return indices if indices.max(initial=-1) < self.dense_size else None
        return self.dense_indices.searchsorted(indices) if np.isin(indices, self.dense_indices).all() else None

    def merge_rows(self, dense_rows: Array, grouped_rows: Array) -> Array:
        """Return the vector or matrix that has these rows at the dense and the grouped features."""
        result = np.empty((self.size, *dense_rows.shape[1:]))
        result[self.dense_indices] = dense_rows
        result[self.grouped_indices] = grouped_rows
        return result


class Hessian(ABC):
    """An immutable symmetric matrix H of the shape (size, size).

    The forms are `DenseHessian`, `BorderedHessian` and `IterativeHessian`. Both operands of an addition have the same
    structure.
    """

    is_direct = True  # whether its factorisation is exact; `to_arrays`, `select_features` and `decompose` require it

    @property
    @abstractmethod
    def size(self) -> int: ...

    @property
    @abstractmethod
    def dense_size(self) -> int:
        """The order of the dense matrix that a factorisation decomposes, which determines its cost."""

    @property
    @abstractmethod
    def structure(self) -> HessianStructure: ...

    @property
    def is_dense(self) -> bool:
        return self.dense_size == self.size

    # Products and entries

    @abstractmethod
    def matvec(self, operand: Array) -> Array:
        """Return H·operand for a vector (size,) or a matrix (size, r)."""

    def __matmul__(self, operand: Array) -> Array:
        return self.matvec(operand)

    def multiply_rows(self, features: slice, operand: Array) -> Array:
        """Return (H·operand)[features]."""
        return self.matvec(operand)[features]

    @abstractmethod
    def get_diagonal(self) -> Array:
        """Return the diagonal as a new array."""

    def get_submatrix(self, indices: Array) -> Array:
        """Return H[indices][:, indices] as a dense array."""
        selection = np.zeros((self.size, len(indices)))
        selection[indices, np.arange(len(indices))] = 1
        return self.matvec(selection)[indices]

    @abstractmethod
    def to_dense(self) -> Array:
        """Return H as an array, which the caller must not modify."""

    def to_arrays(self) -> dict[str, Array]:
        """Return a direct form's arrays by their keys in a saved model. `assembly.read_hessian` is the inverse."""
        raise NotImplementedError

    # Arithmetic

    @abstractmethod
    def __add__(self, other: Any) -> Self: ...

    def __sub__(self, other: Hessian) -> Self:
        return self + other.scale(-1.0)

    @abstractmethod
    def scale(self, factor: float) -> Self:
        """Return factor·H."""

    @abstractmethod
    def with_diagonal_only(self, diagonal: Array) -> Self:
        """Return diag(diagonal) in the structure of H, so that the two can be added."""

    @abstractmethod
    def transform(self, matrix: Any) -> Self:
        """Return matrixᵀ·H·matrix for a square transform that preserves the structure (see `QuadraticPenalty`)."""

    def select_features(self, indices: Array, scales: Array) -> Hessian:
        """Return diag(scales)·H[indices][:, indices]·diag(scales) of a direct form, for increasing `indices`."""
        raise NotImplementedError

    # Factorisations

    @abstractmethod
    def factorize(
        self, penalty: QuadraticPenalty, diagonal: Array, is_free: Array | None = None, r_factor: Array | None = None
    ) -> Factorization:
        """Return a rank-revealing factorisation of H + S, where S is the matrix of `penalty`.

        `diagonal` is that of H with 0 for empty features, and determines the scaling. Coefficients outside `is_free`
        are fixed. `r_factor` is used in place of the dense entries if it is given.
        """

    def decompose(self, shift: Array) -> CholeskyDecomposition | None:
        """Return the Cholesky decomposition of a direct form H + diag(shift), or None if it is not positive definite.

        This costs less than `factorize`, for trials of many penalties. The diagonal of H must be scaled to about 1.
        """
        raise NotImplementedError

    # QR factors. Forming H = Φᵀ·W·Φ squares the condition number of √W·Φ, and a QR factorisation does not. The factor
    # R has the shape (r, dense_size), and Rᵀ·R is the Schur complement of the grouped features in H.

    @property
    def supports_qr(self) -> bool:
        """Whether the methods below, and `factorize` with an `r_factor`, are available."""
        return False

    def compute_r_factor(self) -> tuple[Array, Array]:
        """Return R from the entries of H, without gaining accuracy, and a right inverse of R (dense_size, r)."""
        raise NotImplementedError

    def with_dense_block_from(self, r_factor: Array) -> Self:
        """Return H with the entries among its dense features computed from R."""
        raise NotImplementedError

    def merge_r_factors(self, r_factor: Array, other: Any, other_r_factor: Array) -> Array:
        """Return R of H + other."""
        raise NotImplementedError

    def transform_r_factor(self, r_factor: Array, matrix: Any) -> Array:
        """Return R of `self.transform(matrix)`."""
        raise NotImplementedError

    def multiply_factored(self, r_factor: Array, vector: Array) -> tuple[Array, float]:
        """Return H·vector and vectorᵀ·H·vector with the accuracy of R."""
        raise NotImplementedError
