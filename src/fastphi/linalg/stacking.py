"""Hessians and factorisations of K linear predictors, whose coefficients are concatenated in order."""

import functools
import itertools
import operator
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray as Array

from .assembly import build_hessian, build_hessian_from_products
from .block_diagonal import NO_BLOCKS, BlockDiagonal
from .bordered import BorderedHessian
from .crossed.hessian import IterativeHessian
from .crossed.stacked_rows import extract_matrix
from .dense import DenseHessian
from .factorization import Factorization
from .hessian import Hessian, HessianStructure
from .quadratic_penalty import Indices

type Pair = tuple[int, int]  # the predictors (j, k), with j ≤ k


def stack_structures(structures: Sequence[HessianStructure], coupled_pairs: Collection[Pair] = ()) -> HessianStructure:
    """Return the structure of the stacked Hessian. Coupled predictors with equal structures must share a layout."""
    incompatible_pairs = [(j, k) for j, k in coupled_pairs if not _has_same_pattern(structures[j], structures[k])]
    return _select_structure(structures, coupled_pairs, incompatible_pairs)


def _has_same_pattern(first: HessianStructure, second: HessianStructure) -> bool:
    return first.size == second.size and np.array_equal(first.block_indices, second.block_indices)


def _select_structure(
    structures: Sequence[HessianStructure], coupled_pairs: Collection[Pair], incompatible_pairs: Collection[Pair]
) -> HessianStructure:
    """Keep as many features grouped as blocks of one width allow. The others become dense.

    Between an incompatible pair, the entries of different levels need not be 0.
    """
    *offsets, size = itertools.accumulate((structure.size for structure in structures), initial=0)
    indices = {k: offsets[k] + s.block_indices for k, s in enumerate(structures) if s.block_indices.size}
    if not indices:
        return HessianStructure(size, NO_BLOCKS.indices)

    # Predictors with equally many levels share blocks, whose widths add up.
    largest = max(indices, key=lambda k: indices[k].size)
    merged = [largest]
    for k in indices:
        is_compatible = all((min(j, k), max(j, k)) not in incompatible_pairs for j in merged)
        if k != largest and is_compatible and indices[k].shape[1] == indices[largest].shape[1]:
            merged.append(k)

    # Otherwise, uncoupled diagonal parts form one longer diagonal.
    is_coupled = any(j != k and j in indices and k in indices for j, k in coupled_pairs)
    if len(merged) < len(indices) and not is_coupled and all(len(block) == 1 for block in indices.values()):
        return HessianStructure(size, np.hstack(list(indices.values())))
    return HessianStructure(size, np.vstack([indices[k] for k in sorted(merged)]))


class _PredictorIndices(NamedTuple):
    """The position of one predictor's features in a stacked Hessian."""

    dense_features: Indices  # the features that are dense in the stack, counted within the predictor
    grouped_features: Indices  # the features that are grouped in the stack, counted within the predictor
    dense_positions: slice  # of `dense_features`, among the stack's dense features
    grouped_positions: slice  # of `grouped_features`, among the stack's grouped features
    block_rows: slice  # the predictor's rows of the stack's `block_indices`
    levels: slice  # the predictor's columns of the stack's `block_indices`

    @property
    def is_grouped(self) -> bool:
        return self.grouped_positions.start < self.grouped_positions.stop


def _locate_predictors(structures: Sequence[HessianStructure], stacked: HessianStructure) -> list[_PredictorIndices]:
    predictors = []
    start = 0
    grouped_start = 0
    for structure in structures:
        is_member = (start <= stacked.block_indices) & (stacked.block_indices < start + structure.size)
        block_rows = np.flatnonzero(is_member.any(1))
        levels = np.flatnonzero(is_member.any(0))
        effective = structure if levels.size else HessianStructure(structure.size, NO_BLOCKS.indices)
        dense_start = start - grouped_start
        predictor = _PredictorIndices(
            effective.dense_indices,
            effective.grouped_indices,
            slice(dense_start, dense_start + effective.dense_size),
            slice(grouped_start, grouped_start + effective.block_indices.size),
            slice(block_rows[0], block_rows[-1] + 1) if levels.size else slice(0),
            slice(levels[0], levels[-1] + 1) if levels.size else slice(0),
        )
        predictors.append(predictor)
        start += structure.size
        grouped_start = predictor.grouped_positions.stop
    return predictors


def stack_hessians(blocks: Mapping[Pair, Any]) -> Hessian:
    """Assemble the Hessian of all predictors from its blocks Φⱼᵀ·diag(wⱼₖ)·Φₖ.

    A block is a `Hessian` if both predictors have the same layout, and otherwise an array (sizeⱼ, sizeₖ). Every block
    (k, k) is required, and another that is missing is 0.
    """
    if len(blocks) == 1:
        return blocks[0, 0]
    structures = [blocks[k, k].structure for k in range(1 + max(k for _, k in blocks))]
    incompatible_pairs = [pair for pair, block in blocks.items() if not isinstance(block, Hessian)]
    structure = _select_structure(structures, blocks.keys(), incompatible_pairs)
    predictors = _locate_predictors(structures, structure)

    width, level_count = structure.block_indices.shape
    dense_block = np.zeros((structure.dense_size, structure.dense_size))
    coupling_block = np.zeros((width * level_count, structure.dense_size))
    block_values = np.zeros((width, width, level_count))
    for (j, k), block in blocks.items():
        first, second = predictors[j], predictors[k]
        if first.is_grouped and second.is_grouped:
            assert isinstance(block, BorderedHessian)
            dense_part = block.dense_block
            first_coupling = second_coupling = block.coupling_block
            block_values[first.block_rows, second.block_rows, first.levels] = block.grouped_blocks.values
            block_values[second.block_rows, first.block_rows, first.levels] = block.grouped_blocks.values
        else:
            matrix = block.to_dense() if isinstance(block, Hessian) else block
            dense_part = matrix[first.dense_features][:, second.dense_features]
            first_coupling = matrix[first.grouped_features][:, second.dense_features]
            second_coupling = matrix[first.dense_features][:, second.grouped_features].T
        dense_block[first.dense_positions, second.dense_positions] = dense_part
        dense_block[second.dense_positions, first.dense_positions] = dense_part.T
        coupling_block[first.grouped_positions, second.dense_positions] = first_coupling
        coupling_block[second.grouped_positions, first.dense_positions] = second_coupling
    grouped_blocks = BlockDiagonal(block_values, structure.local_block_indices)
    return build_hessian(dense_block, coupling_block, grouped_blocks, structure)


def combine_predictors(array: Any, coef_slices: Sequence[slice], contrast: Array) -> Any:
    """Return Σₖ contrast[k]·array[coef_slices[k]] for a vector, a dense matrix or a CSR array.

    Only the predictors with a nonzero contrast need to have equal sizes.
    """
    terms = (array[coef_slice] * factor for coef_slice, factor in zip(coef_slices, contrast, strict=True) if factor)
    return functools.reduce(operator.add, terms)


def extract_hessian(
    hessian: Hessian, coef_slices: Sequence[slice], contrast: Array, structure: HessianStructure
) -> Hessian:
    """Return Σⱼₖ contrast[j]·contrast[k]·Hⱼₖ in `structure`, which is that of these predictors' layout."""
    if isinstance(hessian, DenseHessian) and structure.dense_size == structure.size:
        combined_rows = combine_predictors(hessian.matrix, coef_slices, contrast)
        return DenseHessian(np.ascontiguousarray(combine_predictors(combined_rows.T, coef_slices, contrast)))
    if isinstance(hessian, IterativeHessian) and structure.crossed_indices:
        return _extract_iterative_hessian(hessian, coef_slices, contrast, structure)

    def matvec(operand: Array) -> Array:
        stacked = np.zeros((hessian.size, operand.shape[1]))
        for k in np.flatnonzero(contrast).tolist():
            stacked[coef_slices[k]] = contrast[k] * operand
        return combine_predictors(hessian.matvec(stacked), coef_slices, contrast)

    return build_hessian_from_products(matvec, structure)


def _extract_iterative_hessian(
    hessian: IterativeHessian, coef_slices: Sequence[slice], contrast: Array, structure: HessianStructure
) -> Hessian:
    """Compute `extract_hessian` block by block. Each predictor has the dense and grouped features of `structure`."""
    dense_features = np.arange(hessian.size)[hessian.structure.dense_indices]
    dense_slices = [slice(*dense_features.searchsorted([block.start, block.stop])) for block in coef_slices]
    grouped_slices = [
        slice(block.start - dense.start, block.stop - dense.stop)
        for block, dense in zip(coef_slices, dense_slices, strict=True)
    ]
    dense_transform = combine_predictors(np.eye(hessian.dense_size), dense_slices, contrast).T
    factors_by_start = {
        grouped.start: factor for grouped, factor in zip(grouped_slices, contrast.tolist(), strict=True) if factor
    }
    category_indices = list(map(structure.locate_grouped, structure.category_indices))
    return build_hessian(
        dense_transform.T @ hessian.dense_block @ dense_transform,
        combine_predictors(hessian.coupling.multiply(dense_transform), grouped_slices, contrast),
        extract_matrix(hessian.crossed_matrix, category_indices, factors_by_start),
        structure,
    )


def extract_factorization(factorization: Factorization, coef_slices: Sequence[slice], contrast: Array) -> Factorization:
    """Return the covariance factor of Σₖ contrast[k]·coefₖ.

    It keeps all columns, so the product of two such factors is the covariance between their predictors. `scales` and
    `estimable_fraction` are those of the first predictor with a non-zero contrast.
    """
    factorization = factorization.materialize()
    first = coef_slices[np.flatnonzero(contrast)[0]]
    return replace(
        factorization,
        dense_factor=combine_predictors(factorization.dense_factor, coef_slices, contrast),
        sparse_factor=combine_predictors(factorization.sparse_factor, coef_slices, contrast),
        null_space=combine_predictors(factorization.null_space, coef_slices, contrast),
        scales=factorization.scales[first],
        estimable_fraction=factorization.estimable_fraction[first],
    )
