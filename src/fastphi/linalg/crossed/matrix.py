"""The block of a Hessian that belongs to several large categories. It is kept as rows, and never assembled."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import scipy  # which loads scipy.sparse only when it is used
from numpy import ndarray as Array

from ...kernels.crossed.blocks import add_level_blocks
from ...kernels.crossed.row_products import MULTIPLY
from ...kernels.crossed.vectors import scatter_features
from ...kernels.runtime.launch import allocate_aligned
from .level_blocks import LevelLayout
from .row_products import RowProduct, gather_lanes, iter_batches
from .rows import CategoryRows, RowPattern, SortedRows, sum_by_code

__all__ = ["CategoryRows", "CrossedMatrix", "RowPattern", "add_blocks"]

# Each pattern's weights. None stands for zeros, and leaves the pattern only its `level_weights`.
type WeightsByPattern = dict[RowPattern, Array | None]


class CrossedMatrix:
    """C = Σᵢ weights[i]·zᵢ·zᵢᵀ + blockdiag(extra_blocks), of shape (t, t), for the rows zᵢ of a pattern.

    It is immutable, and keeps `weights` without copying them. They may be negative. Here and in `LevelSystem`, *blocks*
    are one array (width, width, level_count) for each category.
    """

    def __init__(self, pattern: RowPattern, weights: Array) -> None:
        self._weights_by_pattern: WeightsByPattern = {pattern: weights}
        self.extra_blocks: list[Array] | None = None

    @classmethod
    def _from_parts(cls, weights_by_pattern: WeightsByPattern, extra_blocks: list[Array] | None) -> CrossedMatrix:
        matrix = cls.__new__(cls)
        matrix._weights_by_pattern = weights_by_pattern
        matrix.extra_blocks = extra_blocks
        return matrix

    def __reduce__(self) -> tuple[Any, ...]:
        return self._from_parts, (self._weights_by_pattern, self.extra_blocks)  # the caches hold addresses

    # Structure

    @cached_property
    def category_indices(self) -> tuple[Array, ...]:
        return tuple(category.indices for category in next(iter(self._weights_by_pattern)).categories)

    @cached_property
    def size(self) -> int:
        return sum(indices.size for indices in self.category_indices)

    @property
    def is_block_diagonal(self) -> bool:
        """Whether there is no crossed category, so that products and solves need no pass over the rows."""
        return len(self.category_indices) == 1

    @cached_property
    def level_layout(self) -> LevelLayout:
        return LevelLayout(self.category_indices)

    @cached_property
    def crossed_features(self) -> slice | Array:
        """The features of every category but the eliminated one, in increasing order."""
        is_crossed = np.ones(self.size, bool)
        is_crossed[self.category_indices[0]] = False
        features = np.flatnonzero(is_crossed)
        if not features.size:
            return slice(0, 0)
        first, last = int(features[0]), int(features[-1])
        return slice(first, last + 1) if last - first + 1 == len(features) else features

    @cached_property
    def level_weights(self) -> list[Array]:
        """Each category's sum of the sample weights by level."""
        level_weights = [np.zeros(indices.shape[1]) for indices in self.category_indices]
        for pattern in self._weights_by_pattern:
            pattern.add_level_weights(level_weights)
        return level_weights

    @cached_property
    def weighted_rows(self) -> tuple[SortedRows, Array]:
        """The rows in the kernels' order, and their weights."""
        parts = {pattern: weights for pattern, weights in self._weights_by_pattern.items() if weights is not None}
        if parts:
            rows = RowPattern.sort_rows(*parts)
        else:
            no_levels = np.zeros(0, np.int32)
            rows = SortedRows(
                [CategoryRows(indices, no_levels, np.zeros((0, len(indices)))) for indices in self.category_indices]
            )
        return rows, rows.sort_weights(list(parts.values()))

    def get_rows(self) -> tuple[list[CategoryRows], Array, list[Array] | None]:
        """Return z, the weights and the extra blocks. The rows of each eliminated level are consecutive."""
        rows, weights = self.weighted_rows
        categories = [
            CategoryRows(indices, rows.get_levels(category), rows.values[category])
            for category, indices in enumerate(self.category_indices)
        ]
        return categories, weights, self.extra_blocks

    # Entries and products

    @cached_property
    def blocks(self) -> list[Array]:
        """The diagonal blocks of C."""
        rows, weights = self.weighted_rows
        category_blocks = []
        for category, indices in enumerate(self.category_indices):
            width, level_count = indices.shape
            if rows.values[category] is None:
                blocks = sum_by_code(weights, rows.get_levels(category), level_count)[:, None, None]
            else:
                blocks = np.zeros((level_count, width, width))
                add_level_blocks(rows.table, category, rows.get_levels(category), weights, blocks)
            category_blocks.append(np.ascontiguousarray(blocks.transpose(1, 2, 0)))
        return add_blocks(category_blocks, self.extra_blocks) or []

    def get_diagonal(self) -> Array:
        return self.level_layout.get_diagonal(self.blocks)

    @cached_property
    def _product(self) -> RowProduct:
        return RowProduct(*self.weighted_rows, self.blocks[0], self.extra_blocks, self.get_diagonal())

    def matvec(self, operand: Array) -> Array:
        """Multiply a vector (t,) or a matrix (t, r)."""
        result = np.empty(operand.shape)
        columns, result_columns = np.asarray(operand, float).reshape(self.size, -1), result.reshape(self.size, -1)
        if self.is_block_diagonal:
            layout = self.level_layout
            result_columns[layout.features[0]] = layout.multiply_blocks(self.blocks[0], columns, 0)
            return result
        rows = self._product.rows
        is_active = np.ones(self.size, bool)
        for batch, lane_count in iter_batches(columns.shape[1]):
            eliminated_input = gather_lanes(columns[:, batch], rows.eliminated_features, is_active, lane_count)
            crossed_input = gather_lanes(columns[:, batch], rows.crossed_features, is_active, lane_count)
            eliminated_output = allocate_aligned(eliminated_input.shape)
            outputs = self._product.allocate_outputs(lane_count)
            self._product.run_pass(MULTIPLY, crossed_input, outputs, eliminated_input, eliminated_output)
            scatter_features(eliminated_output, rows.eliminated_features, result_columns[:, batch])
            scatter_features(outputs[0], rows.crossed_features, result_columns[:, batch])
        return result

    def to_sparse(self) -> Any:
        """Assemble C as a CSR array, which has an entry for every combination of features that occurs."""
        categories, weights, extra_blocks = self.get_rows()
        features = np.hstack([category.indices.T[category.levels] for category in categories])
        values = np.hstack([category.get_dense_values() for category in categories])
        row_bounds = np.arange(len(weights) + 1) * features.shape[1]
        design = scipy.sparse.csr_array((values.ravel(), features.ravel(), row_bounds), (len(weights), self.size))
        total = design.T @ (design * weights[:, None])
        for blocks, indices in zip(extra_blocks or (), self.category_indices, strict=False):
            block_rows, block_columns = np.broadcast_arrays(indices[:, None], indices)
            total += scipy.sparse.csr_array((blocks.ravel(), (block_rows.ravel(), block_columns.ravel())), total.shape)
        return total.tocsr()

    # Arithmetic

    def __add__(self, other: CrossedMatrix) -> CrossedMatrix:
        total = dict(self._weights_by_pattern)
        for pattern, weights in other._weights_by_pattern.items():
            previous = total.get(pattern)
            if previous is None:
                total[pattern] = weights
            elif weights is not None:
                total[pattern] = previous + weights
        return self._from_parts(total, add_blocks(self.extra_blocks, other.extra_blocks))

    def scale(self, factor: float) -> CrossedMatrix:
        if factor == 1:
            return self
        scaled = {
            pattern: None if weights is None else factor * weights
            for pattern, weights in self._weights_by_pattern.items()
        }
        return self._from_parts(scaled, self.extra_blocks and [factor * blocks for blocks in self.extra_blocks])

    def with_diagonal_only(self, diagonal: Array) -> CrossedMatrix:
        """Return diag(diagonal) in the structure of C."""
        extra_blocks = [np.eye(len(indices))[:, :, None] * diagonal[indices] for indices in self.category_indices]
        return self._from_parts(dict.fromkeys(self._weights_by_pattern), extra_blocks)

    def transform(self, blocks: Sequence[Array | None]) -> CrossedMatrix:
        """Return Tᵀ·C·T, where T has one (width, width) block for all the levels of a category, or None for I."""
        blocks = [None if block is None or np.array_equal(block, np.eye(len(block))) else block for block in blocks]
        if all(block is None for block in blocks):
            return self
        extra_blocks = self.extra_blocks and [
            extra if block is None else np.einsum("aj,abg,bk->jkg", block, extra, block, optimize=True)
            for extra, block in zip(self.extra_blocks, blocks, strict=True)
        ]
        transformed = {pattern.transform(blocks): weights for pattern, weights in self._weights_by_pattern.items()}
        return self._from_parts(transformed, extra_blocks)


def add_blocks(first: Sequence[Array] | None, second: Sequence[Array] | None) -> list[Array] | None:
    """Add each category's blocks. None stands for zeros."""
    if first is None or second is None:
        return list(first or second or ()) or None
    return [first_blocks + second_blocks for first_blocks, second_blocks in zip(first, second, strict=True)]
