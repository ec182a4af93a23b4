"""The Hessian of several large categories, which is solved iteratively.

With the dense features ordered first, H = [[A, Bᵀ], [B, C]]. C couples the levels of different categories, and is kept
as the rows' codes and weights. One very large category has this form too, since it takes less memory than the bordered.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy import ndarray as Array

from ..grouped import GroupedHessian
from ..hessian import HessianStructure
from ..quadratic_penalty import (
    BlockDiagonalTransform,
    QuadraticPenalty,
    apply_congruence,
    multiply_by_transform,
    restrict_transform,
)
from .elimination import CouplingBlock, EliminationStart, LevelElimination
from .factorization import IterativeFactorization
from .matrix import CrossedMatrix


@dataclass(eq=False)
class IterativeHessian(GroupedHessian):
    dense_block: Array  # A: (dense_size, dense_size); it may be empty
    coupling: CouplingBlock  # B
    crossed_matrix: CrossedMatrix  # C
    _structure: HessianStructure

    is_direct = False

    def matvec(self, operand: Array) -> Array:
        dense_rows = operand[self._structure.dense_indices]
        grouped_rows = operand[self._structure.grouped_indices]
        return self._structure.merge_rows(
            self.dense_block @ dense_rows + self.coupling.multiply_transposed(grouped_rows),
            self.coupling.multiply(dense_rows) + self.crossed_matrix.matvec(grouped_rows),
        )

    def _multiply_coupling_columns(self, positions: Array, grouped_rows: Array) -> Array:
        return self.coupling.multiply_columns_transposed(positions, grouped_rows)

    def get_diagonal(self) -> Array:
        return self._structure.merge_rows(self.dense_block.diagonal(), self.crossed_matrix.get_diagonal())

    def to_dense(self) -> Array:
        return self._merge_blocks(self.coupling.to_array(), self.crossed_matrix.to_sparse().toarray())

    def __add__(self, other: IterativeHessian) -> IterativeHessian:
        return IterativeHessian(
            self.dense_block + other.dense_block,
            CouplingBlock(self.coupling.to_array() + other.coupling.to_array()),
            self.crossed_matrix + other.crossed_matrix,
            self._structure,
        )

    def scale(self, factor: float) -> IterativeHessian:
        return IterativeHessian(
            self.dense_block * factor,
            self.coupling.transform(factor * np.eye(self.dense_size)),
            self.crossed_matrix.scale(factor),
            self._structure,
        )

    def with_diagonal_only(self, diagonal: Array) -> IterativeHessian:
        return IterativeHessian(
            np.diag(diagonal[self._structure.dense_indices]),
            CouplingBlock(np.zeros(self.coupling.values.shape)),
            self.crossed_matrix.with_diagonal_only(diagonal[self._structure.grouped_indices]),
            self._structure,
        )

    def transform(self, matrix: Any) -> IterativeHessian:
        """All the levels of a category must have the same block of `matrix`."""
        dense_transform = restrict_transform(matrix, self._structure.dense_indices)
        result = replace(
            self,
            dense_block=apply_congruence(self.dense_block, dense_transform),
            coupling=self.coupling.transform(multiply_by_transform(np.eye(self.dense_size), dense_transform)),
        )
        grouped_transform = restrict_transform(matrix, self._structure.grouped_indices)
        if isinstance(grouped_transform, BlockDiagonalTransform) and not grouped_transform.blocks:
            return result
        blocks = [self._get_level_block(grouped_transform, indices) for indices in self.crossed_matrix.category_indices]
        result.crossed_matrix = self.crossed_matrix.transform(blocks)
        result.coupling = result.coupling._replace(values=grouped_transform.T @ self.coupling.values)
        return result

    def _get_level_block(self, grouped_transform: Any, indices: Array) -> Array:
        """Return the transform's block for a category's first level."""
        selection = np.zeros((self.crossed_matrix.size, len(indices)))
        selection[indices[:, 0]] = np.eye(len(indices))
        return np.asarray((grouped_transform @ selection)[indices[:, 0]])

    def factorize(
        self,
        penalty: QuadraticPenalty,
        diagonal: Array,
        is_free: Array | None = None,
        r_factor: Array | None = None,
        *,
        start: EliminationStart | None = None,
    ) -> IterativeFactorization:
        """`start` belongs to a similar Hessian or penalty, and starts the iterations."""
        elimination = LevelElimination(self._structure, self.crossed_matrix, penalty, diagonal, is_free)
        elimination.compute_schur_complement(self.dense_block, self.coupling, start)
        return IterativeFactorization(elimination, penalty)
