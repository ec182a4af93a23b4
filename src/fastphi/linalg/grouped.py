"""What the bordered and the iterative Hessian share: the dense block A of H = [[A, Bᵀ], [B, C]]."""

from abc import abstractmethod

import numpy as np
from numpy import ndarray as Array

from .hessian import Hessian, HessianStructure


class GroupedHessian(Hessian):
    """A Hessian that has grouped features. A subclass stores B and C."""

    dense_block: Array  # A: (dense_size, dense_size); it may be empty
    _structure: HessianStructure

    @property
    def size(self) -> int:
        return self._structure.size

    @property
    def dense_size(self) -> int:
        return self._structure.dense_size

    @property
    def structure(self) -> HessianStructure:
        return self._structure

    @abstractmethod
    def _multiply_coupling_columns(self, positions: Array, grouped_rows: Array) -> Array:
        """Return B[:, positions]ᵀ·grouped_rows."""

    def multiply_rows(self, features: slice, operand: Array) -> Array:
        positions = self._structure.locate_dense(np.arange(*features.indices(self.size)))
        if positions is None:
            return super().multiply_rows(features, operand)
        product = self.dense_block[positions] @ operand[self._structure.dense_indices]
        return product + self._multiply_coupling_columns(positions, operand[self._structure.grouped_indices])

    def get_submatrix(self, indices: Array) -> Array:
        positions = self._structure.locate_dense(indices)
        if positions is None:
            return super().get_submatrix(indices)
        return self.dense_block[positions[:, None], positions]

    def _merge_blocks(self, coupling_block: Array, grouped_block: Array) -> Array:
        """Return H as an array, given B and C as arrays."""
        merge_rows = self._structure.merge_rows
        dense_columns = merge_rows(self.dense_block, coupling_block)
        grouped_columns = merge_rows(coupling_block.T, grouped_block)
        return merge_rows(dense_columns.T, grouped_columns.T)
