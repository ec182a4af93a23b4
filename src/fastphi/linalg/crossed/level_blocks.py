"""Arithmetic on one small block for each level. The blocks of a category have the shape (width, width, level_count)."""

from collections.abc import Sequence

import numpy as np
from numpy import ndarray as Array

from ..block_diagonal import MIN_RELATIVE_PIVOT, BlockDiagonal


def get_block_diagonals(blocks: Array) -> Array:
    """Return the diagonal of each block: (width, level_count)."""
    return blocks.diagonal().T


def mask_blocks(blocks: Array, is_active: Array) -> Array:
    """Return the blocks with zeros in the rows and columns that are not in `is_active`, (width, level_count)."""
    return np.asarray(blocks * (is_active * is_active[:, None]))


def factorize_equilibrated_blocks(blocks: Array, min_pivot: float = MIN_RELATIVE_PIVOT) -> tuple[Array, Array]:
    """Return the factor and the null vectors of `BlockDiagonal.compute_inverse_factor`, as blocks."""
    indices = np.arange(blocks[0].size).reshape(blocks[0].shape)
    factor, null_vectors = BlockDiagonal(blocks, indices).compute_inverse_factor(min_pivot)
    return factor.values, null_vectors.values


def factorize_blocks(blocks: Array) -> tuple[Array, Array]:
    """Return upper triangular W with W·Wᵀ a generalised inverse of each block, and the null vectors as columns.

    A feature that depends on the earlier ones of its block has a zero column in W, and a null vector instead. After
    equilibration, that vector is 1 at the feature.
    """
    diagonals = get_block_diagonals(blocks)
    scales = 1 / np.sqrt(np.where(diagonals > 0, diagonals, 1))
    factor, null_vectors = factorize_equilibrated_blocks(blocks * scales * scales[:, None])
    return factor * scales[:, None], null_vectors * scales[:, None]


def multiply_blockwise(left: Array, right: Array) -> Array:
    """Return the matrix product of each level's two blocks."""
    if len(left) == 1:
        return np.asarray(left * right)
    return np.asarray((right.T @ left.T).T)


def compute_block_roots(blocks: Array) -> Array:
    """Return R with R·Rᵀ = blocks, which must be positive semidefinite."""
    if len(blocks) == 1:
        return np.asarray(np.sqrt(np.maximum(blocks, 0)))
    return multiply_blockwise(blocks, factorize_blocks(blocks)[0])


def clip_to_semidefinite(blocks: Array) -> Array:
    """Return symmetric blocks with their negative eigenvalues, after equilibration, replaced by 0."""
    if len(blocks) == 1:
        return np.asarray(np.maximum(blocks, 0))
    is_dependent = get_block_diagonals(factorize_blocks(blocks)[0]) == 0
    levels = np.flatnonzero((is_dependent & blocks.any(1)).any(0))
    norms = np.sqrt(np.abs(blocks[:, :, levels].diagonal()))  # (len(levels), width)
    scales = norms[:, :, None] * norms[:, None]
    values, vectors = np.linalg.eigh(np.moveaxis(blocks[:, :, levels], 2, 0) / np.where(scales > 0, scales, np.inf))
    result = blocks.copy()
    result[:, :, levels] = np.moveaxis((vectors * np.maximum(values, 0)[:, None]) @ vectors.mT * scales, 0, 2)
    return result


def _to_index(indices: Array) -> slice | Array:
    """Return an index of the features in level-major order; a slice if they are consecutive, which avoids copies."""
    features = indices.T.ravel()
    is_consecutive = features.size and (np.diff(features) == 1).all()
    return slice(features[0], features[-1] + 1) if is_consecutive else features


class LevelLayout:
    """The features of each level, for arithmetic between blocks and matrices of the shape (size, r)."""

    def __init__(self, category_indices: Sequence[Array]) -> None:
        self.category_indices = category_indices
        self.features = [_to_index(indices) for indices in category_indices]
        self.size = sum(indices.size for indices in category_indices)

    def select_levels(self, operand: Array, category: int) -> Array:
        """Return a category's rows of `operand` as (level_count, width, r)."""
        return operand[self.features[category]].reshape(*self.category_indices[category].shape[::-1], operand.shape[1])

    def multiply_blocks(self, blocks: Array, operand: Array, category: int) -> Array:
        """Return blocks·operand on the rows `features[category]`."""
        rows = self.select_levels(operand, category)
        product = rows * blocks.T if len(blocks) == 1 else np.moveaxis(blocks, 2, 0) @ rows
        return np.asarray(product.reshape(rows.shape[0] * rows.shape[1], operand.shape[1]))

    def compute_outer_blocks(self, left: Array, right: Array) -> list[Array]:
        """Return the symmetric part of each category's diagonal blocks of left·rightᵀ."""
        result = []
        for category, indices in enumerate(self.category_indices):
            left_rows = self.select_levels(left, category)
            right_rows = left_rows if right is left else self.select_levels(right, category)
            if len(indices) == 1:
                result.append(np.einsum("gar,gbr->abg", left_rows, right_rows))
            else:
                products = left_rows @ right_rows.mT
                result.append((products + products.mT).T / 2)
        return result

    def get_diagonal(self, blocks: Sequence[Array]) -> Array:
        """Return the diagonal of every category's blocks as one vector (size,)."""
        diagonal = np.empty(self.size)
        for features, values in zip(self.features, blocks, strict=True):
            diagonal[features] = values.diagonal().ravel()
        return diagonal
