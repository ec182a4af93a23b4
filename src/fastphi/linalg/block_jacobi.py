"""The diagonal blocks of a Hessian with large categories: one for the dense features, and one for each level."""

from collections.abc import Callable

import numpy as np
from numpy import ndarray as Array

from .block_diagonal import BlockDiagonal
from .hessian import Hessian
from .pseudo_inverse import Equilibration, factorize_matrix
from .quadratic_penalty import QuadraticPenalty

type Preconditioner = Callable[[Array], Array]


class DiagonalBlocks:
    """A block-diagonal approximation of H.

    The features form *parts*: the dense ones, and each category. H is block-diagonal within a part.
    """

    def __init__(self, hessian: Hessian) -> None:
        structure = hessian.structure
        diagonal = hessian.get_diagonal()
        self.diagonal = np.where(diagonal > 0, diagonal, 1)  # a feature that is 0 on all rows may take any scale
        self._dense_features = np.arange(hessian.size)[structure.dense_indices]
        self._dense_block = hessian.get_submatrix(self._dense_features)
        self._part_count = 1 + len(structure.category_indices)
        # The features of each category whose blocks are wider than 1, and its blocks among them.
        self._categories = [
            (indices.ravel(), _extract_blocks(hessian, indices))
            for indices in structure.category_indices
            if len(indices) > 1
        ]

    def compute_majorizer(self) -> Array:
        """Return a vector L such that diag(L) − H is positive semidefinite, if H is.

        H is at most the number of parts times its block diagonal, and Gershgorin's theorem bounds each block.
        """
        scales = 1 / np.sqrt(self.diagonal)
        row_sums = np.ones(len(scales))
        dense_scales = scales[self._dense_features]
        row_sums[self._dense_features] = dense_scales * (np.abs(self._dense_block) @ dense_scales)
        for features, blocks in self._categories:
            row_sums[features] = scales[features] * (blocks.with_values(np.abs(blocks.values)) @ scales[features])
        return np.asarray(self._part_count * np.maximum(row_sums, 1) * self.diagonal)

    def build_preconditioner(self, shift: Array, is_active: Array) -> Preconditioner:
        """Return the inverse of the blocks of H + diag(shift) among the active features. It is 0 at the others."""
        inverse_diagonal = is_active / (self.diagonal + shift)
        dense_features = self._dense_features
        dense_penalty = QuadraticPenalty(shift[dense_features])
        dense_diagonal = self.diagonal[dense_features]
        equilibration = Equilibration.from_diagonal(dense_diagonal, dense_penalty, is_active[dense_features])
        dense_factor = factorize_matrix(self._dense_block, dense_penalty, equilibration).dense_factor
        block_factors = []
        for features, blocks in self._categories:
            scales = np.sqrt(inverse_diagonal[features])
            shifted = blocks + BlockDiagonal.from_diagonal(shift[features], blocks.indices)
            scaled_factor, _ = shifted.scale_features(scales).compute_inverse_factor()
            block_factors.append((features, scaled_factor.scale_rows(scales)))

        def solve(vector: Array) -> Array:
            solution = inverse_diagonal * vector
            solution[dense_features] = dense_factor @ (vector[dense_features] @ dense_factor)
            for features, factor in block_factors:
                solution[features] = factor @ (factor.T @ vector[features])
            return np.asarray(solution)

        return solve


def _extract_blocks(hessian: Hessian, indices: Array) -> BlockDiagonal:
    """Return the blocks of the category with these `indices`, (width, level_count), in the order of indices.ravel()."""
    features = indices.ravel()

    def multiply(probes: Array) -> Array:
        padded = np.zeros((hessian.size, probes.shape[1]))
        padded[features] = probes
        return hessian.matvec(padded)[features]

    return BlockDiagonal.from_products(multiply, np.arange(indices.size).reshape(indices.shape))
