"""The Gram products of groups of four local slots, such as cubic splines: with each other and with the dense slots.

Each row adds to entries that its features select, so the stores limit the speed. Here every store is one full aligned
vector (two values times four) into a scratch matrix with a row for each local feature. For groups that start at
features f and g:

- row f + 2j, column 8g holds slots 2j and 2j + 1 of the first group times the four slots of the second;
- row f, column 8·local_count + 4d holds dense slot d times the first group.

`fold_scratch` adds these overlapping pieces to the accumulator of `gram_products`.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.extending import register_jitable
from numpy import ndarray as Array

from .runtime.compiler import inlined, make_caller, prefer_wide_vectors, routine
from .runtime.internals import WORD
from .runtime.records import LANES, Buffer, Index, Int, Matrix, Vector, get_groups, get_shape, view
from .runtime.simd import Emitter, interleave_2, interleave_4, make_operation

# The signatures of `add_outer_products` and `fold_scratch`.
_ADD = types.void(Buffer, Int, Matrix, Index, Int, Matrix, Int)
_FOLD = types.void(Matrix, Int, Int, Vector, Int, Int, Int)
call_add = make_caller(_ADD)
call_fold = make_caller(_FOLD)


class _LoadedGroup(NamedTuple):
    feature: Any  # the first of its four features
    values: Any  # its four values twice, as one vector


class _RowEmitter:
    """Emits the products for one row, from the row-major copies of the groups into the scratch matrix."""

    def __init__(self, emitter: Emitter, buffers: list[Any], row: Any) -> None:
        self.emitter = emitter
        self.row = row
        self.scratch, self.scratch_stride, self.quads, self.features, self.tile_stride = buffers

    def load_group(self, group_index: Any) -> _LoadedGroup:
        emitter, builder = self.emitter, self.emitter.builder
        position = builder.add(builder.mul(group_index, self.tile_stride), self.row)
        quad = emitter.load(self.quads, builder.mul(position, WORD(4)), 4)
        feature = emitter.load_integer(self.features, position)
        return _LoadedGroup(feature, emitter.shuffle(quad, quad, [0, 1, 2, 3] * 2))

    def add_pair(self, feature: Any, column: Any, values: Any, first_lane: int, quad: Any) -> None:
        """Add values[first_lane] and values[first_lane + 1], each times `quad`, at scratch[feature, column]."""
        emitter, builder = self.emitter, self.emitter.builder
        pair = emitter.shuffle(values, values, [first_lane] * 4 + [first_lane + 1] * 4)
        position = builder.add(builder.mul(feature, self.scratch_stride), column)
        emitter.accumulate(self.scratch, position, emitter.multiply(pair, quad))

    def add_dense_product(self, group: _LoadedGroup, dense_pairs: Any, column: Any) -> None:
        pair = self.emitter.load(dense_pairs, self.emitter.builder.mul(self.row, WORD(2)), 2)
        self.add_pair(group.feature, column, pair, 0, group.values)

    def add_outer_product(self, left: _LoadedGroup, right: _LoadedGroup) -> None:
        column = self.emitter.builder.mul(right.feature, WORD(LANES))
        for lane in (0, 2):
            self.add_pair(self.emitter.advance(left.feature, lane), column, left.values, lane, right.values)


def _make_triangle_operation(group_count: int) -> Any:
    """Make the operation that multiplies each of several groups by a dense pair, the earlier ones, and half itself."""

    def emit(emitter: Emitter, *arguments: Any) -> None:
        *buffers, first_group, row, dense_pairs, column = arguments
        row_emitter = _RowEmitter(emitter, buffers, row)
        groups = [row_emitter.load_group(emitter.advance(first_group, k)) for k in range(group_count)]
        for k, group in enumerate(groups):
            row_emitter.add_dense_product(group, dense_pairs, column)
            halved = group._replace(values=emitter.multiply(group.values, group.values.type([0.5] * LANES)))
            for other in (*groups[:k], halved):
                row_emitter.add_outer_product(group, other)

    return make_operation(emit)


_add_triangle_1, _add_triangle_2, _add_triangle_3, _add_triangle_4 = map(_make_triangle_operation, range(1, 5))


@make_operation
def _multiply_by_four_groups(emitter: Emitter, *arguments: Any) -> None:
    *buffers, first_group, row, group_index = arguments
    row_emitter = _RowEmitter(emitter, buffers, row)
    group = row_emitter.load_group(group_index)
    others = [row_emitter.load_group(emitter.advance(first_group, k)) for k in range(4)]
    for other in others:
        row_emitter.add_outer_product(group, other)


@make_operation
def _multiply_by_dense_pair(emitter: Emitter, *arguments: Any) -> None:
    *buffers, group_index, row, dense_pairs, column = arguments
    row_emitter = _RowEmitter(emitter, buffers, row)
    row_emitter.add_dense_product(row_emitter.load_group(group_index), dense_pairs, column)


@register_jitable
def get_scratch_stride(dense_slot_count: int, local_count: int) -> int:
    """Return an odd number of cache lines, so that the rows of the scratch matrix map to different cache sets."""
    return LANES * ((local_count + (dense_slot_count + 1) // 2) | 1)


@register_jitable
def count_buffer_slots(group_count: int) -> int:
    """Count the tile slots for the row-major copies of the groups and of one pair of dense slots."""
    return 4 * group_count + 2


@inlined
def _copy_to_row_major(program: Array, tile: Array, index: Array, buffer_slot: int, row_count: int) -> int:
    """Copy each group of four slots, and its first features, to the buffer slots. Return the number of such groups."""
    groups = get_groups(program)
    stride = tile.shape[1]
    group_count = 0
    for g in range(groups.size):
        group = groups[g]
        if group.width == 4:
            out_start = (buffer_slot + 4 * group_count) * stride
            for i in range(0, row_count, LANES):
                interleave_4((tile, out_start + 4 * i, tile, group.first_slot * stride + i, stride))
            first_feature = group.feature - get_shape(program)[0].dense_count
            features, out = index[group.first_slot], index[buffer_slot + group_count]
            for i in range(row_count):
                out[i] = first_feature + features[i]
            group_count += 1
    return group_count


@routine(_ADD)
def add_outer_products(
    program: Array, dense_slot_count: int, tile: Array, index: Array, buffer_slot: int, scratch: Array, row_count: int
) -> None:
    """Add one tile's products to the scratch matrix. `dense_slot_count` must be at least 1."""
    prefer_wide_vectors()
    shape = get_shape(program)[0]
    stride = tile.shape[1]
    local_count = shape.feature_count - shape.dense_count - shape.grouped_count
    group_count = _copy_to_row_major(program, tile, index, buffer_slot, row_count)
    width = get_scratch_stride(dense_slot_count, local_count)
    quads = view(tile[buffer_slot].ctypes.data, count_buffer_slots(group_count) * stride, np.float64)
    dense_pairs = quads[4 * group_count * stride :]
    features = index[buffer_slot:]
    for d in range(0, dense_slot_count, 2):
        for i in range(0, row_count, LANES):
            interleave_2((dense_pairs, 2 * i, tile, (shape.first_dense_slot + d) * stride + i, stride))
        column = LANES * local_count + 4 * d
        if d:
            for g in range(group_count):
                for i in range(row_count):
                    _multiply_by_dense_pair((scratch, width, quads, features, stride, g, i, dense_pairs, column))
            continue
        # The products among the groups are computed with the first dense pair. Up to four groups at a time share their
        # loads, and their independent stores hide each other's latency.
        for g in range(0, group_count, 4):
            if group_count - g >= 4:
                for i in range(row_count):
                    _add_triangle_4((scratch, width, quads, features, stride, g, i, dense_pairs, column))
            elif group_count - g == 3:
                for i in range(row_count):
                    _add_triangle_3((scratch, width, quads, features, stride, g, i, dense_pairs, column))
            elif group_count - g == 2:
                for i in range(row_count):
                    _add_triangle_2((scratch, width, quads, features, stride, g, i, dense_pairs, column))
            else:
                for i in range(row_count):
                    _add_triangle_1((scratch, width, quads, features, stride, g, i, dense_pairs, column))
            for h in range(g + 4, group_count):
                for i in range(row_count):
                    _multiply_by_four_groups((scratch, width, quads, features, stride, g, i, h))


@routine(_FOLD)
def fold_scratch(
    scratch: Array,
    dense_slot_count: int,
    local_count: int,
    totals: Array,
    totals_stride: int,
    first_local_column: int,
    columns_per_feature: int,
) -> None:
    """Add the scratch matrix to the accumulator's rows for the local features."""
    scratch_stride = get_scratch_stride(dense_slot_count, local_count)
    for f in range(local_count - 1):
        row = view(scratch.ctypes.data + 8 * f * scratch_stride, scratch_stride, np.float64)
        for k in range(2):
            out = totals[(f + k) * totals_stride + first_local_column :]
            for j in range(4):
                for g in range(local_count - 3):
                    out[np.uint64(columns_per_feature * (g + j))] += row[np.uint64(LANES * g + 4 * k + j)]
        for j in range(min(4, local_count - f)):
            for d in range(dense_slot_count):
                totals[(f + j) * totals_stride + d] += row[LANES * local_count + 4 * d + j]
