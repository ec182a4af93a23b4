"""Choose the Gram kernel's method and buffer sizes for a layout, and unpack its accumulator.

`kernels.gram_products` defines the accumulator's layout.
"""

from typing import NamedTuple

import numpy as np
from numpy import ndarray as Array

from ..kernels import gram_products, outer, strips
from ..kernels.gram import mirror_triangle
from ..kernels.gram_products import SPREAD_COLUMNS, USE_OUTER, USE_STRIPS, pad_dense_count
from ..kernels.runtime.records import LANES
from ..linalg.assembly import build_hessian
from ..linalg.block_diagonal import BlockDiagonal
from ..linalg.dense import DenseHessian
from ..linalg.hessian import Hessian
from . import costs
from .inputs import choose_tile_row_count
from .layout import DesignLayout

# Flushing a strip has a fixed cost that grows with the feature count, so strips need many rows and few features.
_MIN_STRIP_ROW_COUNT = 1024
_MAX_STRIP_FEATURE_COUNT = 4096
# Fewer dense products (rows × features²) than this take less time than compiling the kernels for local terms.
_MIN_TRUNCATION_PRODUCTS = 4e9
# Above these limits, spread columns and the scratch matrix of `outer` no longer fit in the cache.
_MAX_SPREAD_FEATURE_COUNT = 256
_MAX_OUTER_SCRATCH_SIZE = 1 << 20
# The dense products end with a horizontal sum for each tile, which short tiles would not amortise.
_MIN_TILE_ROW_COUNT = 256
_MIN_STRIP_TILE_ROW_COUNT = 128
_NO_VALUES = np.empty(0)


class GramBatch(NamedTuple):
    """The parts of p Gram matrices of one layout, which has h ungrouped features and t grouped ones.

    If t is 0, the last two parts are empty arrays of any shape.
    """

    dense: Array  # (p, h, h)
    coupling: Array  # (p, t, h)
    grouped: Array  # (p, block_size, block_size, level_count)

    @classmethod
    def allocate(cls, layout: DesignLayout, count: int) -> GramBatch:
        ungrouped_count = layout.ungrouped_count
        return cls(
            np.zeros((count, ungrouped_count, ungrouped_count)),
            np.zeros((count, layout.grouped_count, ungrouped_count)),
            np.zeros((count, len(layout.block_indices), *layout.block_indices.shape)),
        )

    def to_hessian(self, layout: DesignLayout, index: int) -> Hessian:
        if not layout.grouped_count:
            return DenseHessian(self.dense[index])
        grouped_blocks = BlockDiagonal(self.grouped[index], layout.block_indices)
        return build_hessian(self.dense[index], self.coupling[index], grouped_blocks)


class GramAccumulator:
    """How the Gram kernel sums one matrix for a layout, with `dense_slot_count` dense slots in the tile."""

    def __init__(self, layout: DesignLayout, dense_slot_count: int, row_count: int) -> None:
        shape = layout.shape
        self.layout = layout
        self.dense_slot_count = dense_slot_count
        self.mode, self.scratch_size = select_local_method(layout, dense_slot_count, row_count)
        self._dense_stride = pad_dense_count(dense_slot_count)
        self._local_count = layout.feature_count - shape.dense_count - layout.grouped_count
        self._local_stride = gram_products.get_local_stride(
            self.mode, dense_slot_count, self._local_count, shape.block_size
        )
        self._used_size = self._dense_stride**2 + (self._local_count + layout.grouped_count) * self._local_stride
        padding = 4 * self._local_stride + LANES if self.mode & USE_STRIPS else 0  # strips are added in full vectors
        self.size = self._used_size + padding
        self.size += -self.size % LANES
        buffer_slot_count = gram_products.count_buffer_slots(self.mode, len(layout.groups))
        self.slot_count = shape.first_dense_slot + self._dense_stride + buffer_slot_count
        min_row_count = _MIN_STRIP_TILE_ROW_COUNT if self.mode & USE_STRIPS else _MIN_TILE_ROW_COUNT
        self.tile_row_count = choose_tile_row_count(self.slot_count, min_row_count=min_row_count)

    def unpack_matrices(self, totals: Array) -> GramBatch:
        """Extract the features' Gram matrices from `totals`, shape (p, size), which this overwrites."""
        layout = self.layout
        dense_count = layout.shape.dense_count
        local_count = self._local_count
        ungrouped_count = dense_count + local_count
        lower = self._get_dense_part(totals)
        dense = np.empty((len(totals), ungrouped_count, ungrouped_count))
        for k in range(len(totals)):
            mirror_triangle(lower[k], dense[k], dense_count)
        if dense_count == layout.feature_count:
            return GramBatch(dense, _NO_VALUES, _NO_VALUES)

        # Sum the columns that belong to the same local feature (see `count_columns_per_feature`).
        local_rows = self._get_local_part(totals)
        start = self._dense_stride
        spacing = gram_products.count_columns_per_feature(self.mode)
        local_products = local_rows[:, :, start : start + spacing * local_count : spacing]
        for k in range(1, min(spacing, local_count)):
            local_products[:, :, k:] += local_rows[:, :, start + k : start + spacing * (local_count - k) : spacing]
        if local_count:
            dense_products = local_rows[:, :local_count, :dense_count]
            dense[:, dense_count:, :dense_count] = dense_products
            dense[:, :dense_count, dense_count:] = dense_products.mT
            one_sided = local_products[:, :local_count]
            np.add(one_sided, one_sided.mT, out=dense[:, dense_count:, dense_count:])
        if not layout.grouped_count:
            return GramBatch(dense, _NO_VALUES, _NO_VALUES)

        grouped_rows = local_rows[:, local_count:]
        coupling = np.concatenate([grouped_rows[:, :, :dense_count], local_products[:, local_count:]], axis=2)
        one_sided = grouped_rows[:, :, -layout.shape.block_size :][:, layout.block_indices].mT
        return GramBatch(dense, coupling, np.add(one_sided, one_sided.swapaxes(1, 2), order="C"))

    def unpack_residual_products(self, totals: Array) -> tuple[Array, Array]:
        """Return Rᵀ·Φ, shape (r, m), and the diagonal of Rᵀ·R, for the r dense slots R after the features."""
        dense_count = self.layout.shape.dense_count
        residuals = slice(dense_count, self.dense_slot_count)
        lower = self._get_dense_part(totals)
        products = lower[residuals, :dense_count]
        if dense_count < self.layout.feature_count:
            products = np.concatenate([products, self._get_local_part(totals)[:, residuals].T], axis=1)
        return products, lower.diagonal()[residuals]

    def _get_dense_part(self, totals: Array) -> Array:
        stride = self._dense_stride
        return totals[..., : stride**2].reshape(*totals.shape[:-1], stride, stride)

    def _get_local_part(self, totals: Array) -> Array:
        return totals[..., self._dense_stride**2 : self._used_size].reshape(*totals.shape[:-1], -1, self._local_stride)


def select_local_method(layout: DesignLayout, dense_slot_count: int, row_count: int) -> tuple[int, int]:
    """Return the mode bits for the products of local terms, and their scratch size. Compile what they need."""
    if _uses_strips(layout, row_count):
        strips.store_rows.ensure_compiled()
        strips.add_strip_products.ensure_compiled()
        column_count = pad_dense_count(dense_slot_count) + layout.feature_count
        return USE_STRIPS, strips.get_scratch_size(len(layout.groups), dense_slot_count, column_count)
    local_count = layout.feature_count - layout.shape.dense_count - layout.grouped_count
    if not 0 < local_count <= _MAX_SPREAD_FEATURE_COUNT:
        return 0, 0
    quad_count = sum(group.width == 4 for group in layout.groups)
    scratch_size = local_count * outer.get_scratch_stride(dense_slot_count, local_count)
    # The stores into the scratch matrix must outweigh clearing it and folding it.
    store_count = row_count * quad_count * (quad_count + dense_slot_count)
    if store_count < 2 * scratch_size or scratch_size > _MAX_OUTER_SCRATCH_SIZE:
        return SPREAD_COLUMNS, 0
    outer.add_outer_products.ensure_compiled()
    outer.fold_scratch.ensure_compiled()
    has_narrow_groups = quad_count < len(layout.groups)
    return USE_OUTER | (SPREAD_COLUMNS if has_narrow_groups else 0), scratch_size


def _uses_strips(layout: DesignLayout, row_count: float) -> bool:
    return (
        layout.shape.wide_group_count > 0
        and not layout.grouped_count
        and row_count >= _MIN_STRIP_ROW_COUNT
        and layout.feature_count <= _MAX_STRIP_FEATURE_COUNT
    )


def select_truncated_layout(layout: DesignLayout, row_count: float) -> tuple[DesignLayout, Array] | None:
    """Return `layout.truncated_selection`, in which long runs of Gaussians are local, if that saves time."""
    if row_count >= _MIN_STRIP_ROW_COUNT and row_count * layout.feature_count**2 > _MIN_TRUNCATION_PRODUCTS:
        return layout.truncated_selection
    return None


def estimate_gram_nanoseconds(layout: DesignLayout, output_count: int = 1, row_count: float = np.inf) -> float:
    """Estimate the time for one row of a Gram pass over `row_count` rows, on one thread."""
    if layout.sums_in_place:
        nanoseconds = layout.nanoseconds + costs.estimate_coupling_row(*layout.count_slots())
        if layout.ungrouped_selection is not None:
            nanoseconds += estimate_gram_nanoseconds(layout.ungrouped_selection[0], output_count, row_count)
        return nanoseconds
    truncation = select_truncated_layout(layout, row_count)
    if truncation is not None:
        layout, _ = truncation
    dense_slot_count = pad_dense_count(layout.shape.dense_count + output_count)
    wide_count = layout.shape.wide_group_count if _uses_strips(layout, row_count) else 0
    nanoseconds = layout.nanoseconds + costs.estimate_gram_row(dense_slot_count, len(layout.groups) - wide_count)
    if wide_count:
        nanoseconds += costs.estimate_strips_row(wide_count, len(layout.groups) + dense_slot_count // 4)
    if layout.grouped_count:
        nanoseconds += costs.GROUPED_SLOT * sum(term.slot_count for term in layout.terms if layout.is_grouped(term))
    return nanoseconds
