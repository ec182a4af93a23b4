"""Quadratic penalties on the coefficients, and the linear transforms that diagonalise them."""

from typing import Any, NamedTuple

import numpy as np
import scipy  # which loads scipy.sparse only when it is used
from numpy import ndarray as Array

type Indices = slice | Array  # in increasing order; a slice has explicit bounds


def shift_slice(features: slice, offset: int) -> slice:
    return slice(features.start + offset, features.stop + offset)


class BlockDiagonalTransform:
    """The identity matrix, except for some dense or sparse blocks on its diagonal: one for each transformed term."""

    def __init__(self, blocks: tuple[tuple[slice, Any], ...] = ()) -> None:
        self.blocks = blocks

    @property
    def T(self) -> BlockDiagonalTransform:
        return BlockDiagonalTransform(tuple([(features, block.T) for features, block in self.blocks]))

    def __pow__(self, exponent: int) -> BlockDiagonalTransform:
        """Raise each entry to the power, as for arrays."""
        return BlockDiagonalTransform(tuple([(features, block**exponent) for features, block in self.blocks]))

    def __matmul__(self, operand: Any) -> Any:
        """Multiply a vector, a dense matrix or a CSR array. The result may be `operand` itself."""
        if not self.blocks:
            return operand
        if not isinstance(operand, Array):
            row_starts = operand.indptr
            is_affected = any(row_starts[features.start] < row_starts[features.stop] for features, _ in self.blocks)
            return self.to_sparse(operand.shape[0]) @ operand if is_affected else operand
        result = operand.copy()
        for features, block in self.blocks:
            result[features] = block @ operand[features]
        return result

    def to_sparse(self, size: int) -> Any:
        diagonal_blocks = []
        start = 0
        for features, block in self.blocks:
            diagonal_blocks += [scipy.sparse.eye_array(features.start - start), block]
            start = features.stop
        return scipy.sparse.block_diag([*diagonal_blocks, scipy.sparse.eye_array(size - start)], "csr")

    def get_block(self, features: slice) -> Array:
        """Return the diagonal block of one term."""
        for block_features, block in self.blocks:
            if block_features == features:
                return block
        return np.eye(features.stop - features.start)


def restrict_transform(transform: Any, indices: Indices) -> Any:
    """Return the principal submatrix of a dense, sparse or block-diagonal transform. `indices` has entire terms."""
    if not isinstance(transform, BlockDiagonalTransform):
        return transform[indices][:, indices]
    blocks = []
    for features, block in transform.blocks:
        if isinstance(indices, slice):
            position = features.start - indices.start
            is_included = indices.start <= features.start < indices.stop
        else:
            position = int(indices.searchsorted(features.start))
            is_included = position < len(indices) and indices[position] == features.start
        if is_included:
            blocks.append((shift_slice(features, position - features.start), block))
    return BlockDiagonalTransform(tuple(blocks))


def multiply_by_transform(matrix: Array, transform: Any) -> Array:
    """Return matrix·transform for a dense, sparse or block-diagonal transform."""
    if not isinstance(transform, BlockDiagonalTransform):
        return np.asarray(matrix @ transform)
    result = matrix.copy() if transform.blocks else matrix
    for features, block in transform.blocks:
        result[:, features] = matrix[:, features] @ block
    return result


def apply_congruence(matrix: Array, transform: Any) -> Array:
    """Return transformᵀ·matrix·transform for a dense, sparse or block-diagonal transform."""
    result = transform.T @ matrix
    if not isinstance(transform, BlockDiagonalTransform):
        return np.ascontiguousarray(result @ transform)
    for features, block in transform.blocks:  # in place, since `result` is a copy if there is a block
        result[:, features] = result[:, features] @ block
    return np.asarray(result)


class QuadraticPenalty(NamedTuple):
    """½·coefᵀ·S·coef, with S = Tᵀ·diag(strengths)·T.

    T is dense, sparse or a `BlockDiagonalTransform`. It must preserve the Hessian's structure: it combines the features
    of an eliminated level only with each other.
    """

    strengths: Array | None = None  # (size,); None for no penalty
    transform: Any = None  # T; None for the identity

    def apply_transform(self, coef: Array) -> Array:
        return coef if self.transform is None else self.transform @ coef

    def evaluate(self, coef: Array) -> float:
        if self.strengths is None:
            return 0.0
        return 0.5 * float(self.strengths.dot(self.apply_transform(coef) ** 2))

    def compute_gradient(self, coef: Array) -> Array:
        """Return S·coef for a vector (size,) or a matrix (size, r)."""
        if self.strengths is None:
            return np.zeros_like(coef)
        weighted = (self.apply_transform(coef).T * self.strengths).T
        return weighted if self.transform is None else self.transform.T @ weighted

    def compute_diagonal(self, size: int) -> Array:
        if self.strengths is None:
            return np.zeros(size)
        return self.strengths if self.transform is None else (self.transform**2).T @ self.strengths

    def compute_square_root(self, size: int) -> Array:
        """Return a dense R with Rᵀ·R = S: (size, size), or (0, size) for no penalty."""
        if self.strengths is None:
            return np.zeros((0, size))
        return np.sqrt(self.strengths[:, None]) * self.apply_transform(np.eye(size))

    def restrict(self, indices: Indices) -> QuadraticPenalty:
        """Return the penalty on a subset of the coefficients that T does not combine with the others."""
        if self.strengths is None:
            return self
        transform = None if self.transform is None else restrict_transform(self.transform, indices)
        return QuadraticPenalty(self.strengths[indices], transform)
