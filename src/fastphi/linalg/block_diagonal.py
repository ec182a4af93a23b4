"""Block-diagonal matrices with many small blocks of equal width, one for each level of a category."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy  # which loads scipy.sparse only when it is used
from numpy import ndarray as Array

# Relative to the squared norm of the pivot's direction, for a unit diagonal. A smaller pivot is mostly rounding error.
MIN_RELATIVE_PIVOT = 1e-14


@dataclass
class BlockDiagonal:
    """A block-diagonal matrix. The level axis is last, so that arithmetic on the blocks is vectorised over levels."""

    values: Array  # (width, width, level_count)
    indices: Array  # (width, level_count): the rows and columns of each block; for width 1, in increasing order

    @classmethod
    def from_diagonal(cls, diagonal: Array, indices: Array | None = None) -> BlockDiagonal:
        """Return diag(diagonal), stored in blocks at `indices`; by default, in blocks of width 1."""
        if indices is None:
            indices = np.arange(len(diagonal))[None]
        return cls(np.eye(len(indices))[:, :, None] * diagonal[indices], indices)

    @classmethod
    def from_products(cls, matvec: Callable[[Array], Array], indices: Array) -> BlockDiagonal:
        """Recover a matrix with blocks at `indices` from one product with a (size, width) matrix.

        Column j of that matrix is the indicator of every block's column j. The blocks do not overlap, so neither do
        their contributions (Curtis, Powell and Reid, 1974, "On the estimation of sparse Jacobian matrices").
        """
        width = len(indices)
        probes = np.zeros((indices.size, width))
        probes[indices, np.arange(width)[:, None]] = 1
        return cls(np.ascontiguousarray(matvec(probes)[indices].swapaxes(1, 2)), indices)

    @property
    def size(self) -> int:
        return self.indices.size

    @property
    def width(self) -> int:
        return len(self.indices)

    @property
    def T(self) -> BlockDiagonal:
        return self.with_values(self.values.swapaxes(0, 1))

    def with_values(self, values: Array) -> BlockDiagonal:
        return BlockDiagonal(values, self.indices)

    def __add__(self, other: BlockDiagonal) -> BlockDiagonal:
        return self.with_values(self.values + other.values)

    def __matmul__(self, operand: Array) -> Array:
        """Multiply a vector (size,) or a matrix (size, r)."""
        if self.width == 1:
            return (self.values[0, 0] * operand.T).T
        return self._scatter(np.einsum("abg,bg...->ag...", self.values, operand[self.indices]))

    def _scatter(self, values: Array) -> Array:
        """Convert (width, level_count, ...) to (size, ...)."""
        result = np.empty((self.size, *values.shape[2:]), values.dtype)
        result[self.indices] = values
        return result

    def get_diagonal(self) -> Array:
        return self.values[0, 0] if self.width == 1 else self._scatter(self.values.diagonal().T)

    def scale_rows(self, scales: Array) -> BlockDiagonal:
        return self.with_values(self.values * scales[self.indices][:, None])

    def scale_features(self, scales: Array) -> BlockDiagonal:
        """Return diag(scales)·self·diag(scales)."""
        block_scales = scales[self.indices]
        return self.with_values(self.values * block_scales * block_scales[:, None])

    def to_sparse(self, row_indices: Array | None = None, row_count: int | None = None) -> Any:
        """Return a CSR array. Optionally, row i becomes row `row_indices[i]` of an array of `row_count` rows."""
        block_rows = self.indices if row_indices is None else row_indices[self.indices]
        rows, columns = np.broadcast_arrays(block_rows[:, None], self.indices)
        is_nonzero = self.values != 0
        shape = (row_count or self.size, self.size)
        return scipy.sparse.csr_array((self.values[is_nonzero], (rows[is_nonzero], columns[is_nonzero])), shape)

    def compute_inverse_factor(self, min_pivot: float = MIN_RELATIVE_PIVOT) -> tuple[BlockDiagonal, BlockDiagonal]:
        """Return an upper triangular W such that W·Wᵀ is a generalised inverse, and the null vectors as columns.

        This is symmetric Gaussian elimination without pivoting, applied to the identity as well. The diagonal must be
        scaled to about 1. A feature that depends linearly on the earlier ones of its block gets a zero column in W.
        """
        remainder = self.values.copy()
        factor = np.eye(self.width)[:, :, None].repeat(self.indices.shape[1], 2)
        null_vectors = np.zeros_like(factor)
        for j in range(self.width):
            direction = factor[: j + 1, j]
            is_independent = remainder[j, j] > min_pivot * (direction**2).sum(0)
            inverse_pivot = 1 / np.where(is_independent, remainder[j, j], np.inf)
            multipliers = remainder[j, j + 1 :] * inverse_pivot
            remainder[j + 1 :, j + 1 :] -= multipliers[:, None] * remainder[j, j + 1 :]
            factor[: j + 1, j + 1 :] -= direction[:, None] * multipliers
            null_vectors[: j + 1, j] = np.where(is_independent, 0, direction)
            direction *= np.sqrt(inverse_pivot)
        return self.with_values(factor), self.with_values(null_vectors)


NO_BLOCKS = BlockDiagonal.from_diagonal(np.zeros(0))


def sum_row_squares(matrix: Any) -> Array:
    """Return the squared norm of each row of a dense or sparse matrix."""
    if isinstance(matrix, Array):
        return np.einsum("ij,ij->i", matrix, matrix)
    return np.asarray((matrix**2).sum(1))
