"""Constructors that select the form of a Hessian from its structure."""

from collections.abc import Callable

import numpy as np
from numpy import ndarray as Array

from .block_diagonal import BlockDiagonal
from .bordered import BorderedHessian
from .crossed.elimination import CouplingBlock
from .crossed.hessian import IterativeHessian
from .crossed.matrix import CrossedMatrix
from .dense import DenseHessian
from .hessian import Hessian, HessianStructure


def build_hessian(
    dense_block: Array,
    coupling_block: Array,
    grouped_blocks: BlockDiagonal | CrossedMatrix,
    structure: HessianStructure | None = None,
) -> Hessian:
    """Return the Hessian [[A, Bᵀ], [B, C]] in the form that suits C. Without a `structure`, its features are last."""
    if isinstance(grouped_blocks, CrossedMatrix):
        if structure is None:
            block_indices, *crossed_indices = grouped_blocks.category_indices
            structure = HessianStructure.from_trailing_blocks(sum(coupling_block.shape), block_indices, crossed_indices)
        return IterativeHessian(dense_block, CouplingBlock(coupling_block), grouped_blocks, structure)
    if not grouped_blocks.size:
        return DenseHessian(dense_block)
    return BorderedHessian(dense_block, coupling_block, grouped_blocks, structure)


def build_diagonal_hessian(diagonal: Array) -> Hessian:
    """Return diag(diagonal). Its memory and the cost of its factorisations are linear in its size."""
    return BorderedHessian(np.zeros((0, 0)), np.zeros((len(diagonal), 0)), BlockDiagonal.from_diagonal(diagonal))


def build_hessian_from_products(matvec: Callable[[Array], Array], structure: HessianStructure) -> Hessian:
    """Recover a matrix that has this structure from its products with dense_size + width vectors."""
    grouped_size = structure.size - structure.dense_size
    dense_columns = matvec(structure.merge_rows(np.eye(structure.dense_size), np.zeros((1, structure.dense_size))))
    if not grouped_size:
        return DenseHessian(dense_columns)

    def multiply_grouped(probes: Array) -> Array:
        padded = structure.merge_rows(np.zeros((1, probes.shape[1])), probes)
        return matvec(padded)[structure.grouped_indices]

    return BorderedHessian(
        dense_columns[structure.dense_indices],
        dense_columns[structure.grouped_indices],
        BlockDiagonal.from_products(multiply_grouped, structure.local_block_indices),
        structure,
    )


def read_hessian(structure: HessianStructure, read_array: Callable[..., Array]) -> Hessian:
    """Rebuild a saved Hessian. `read_array(key, *shape)` returns an entry of `Hessian.to_arrays` of that shape."""
    dense_size = structure.dense_size
    indices = structure.local_block_indices
    return build_hessian(
        read_array("head", dense_size, dense_size),
        read_array("cross", indices.size, dense_size),
        BlockDiagonal(read_array("blocks", len(indices), *indices.shape), indices),
        structure,
    )
