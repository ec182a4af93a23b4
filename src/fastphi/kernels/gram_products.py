"""Add the products of all pairs of a tile's feature slots to a Gram accumulator.

With d dense slots (the dense features, then any working residuals), the accumulator has two parts:

1. A square matrix of side `pad_dense_count(d)`, whose lower triangle holds the products of the dense slots.
2. One row of `get_local_stride(...)` values for each local or grouped feature. It holds the products with the dense
   slots, then with the local features, then with the grouped features of the same level. Each product of two local or
   grouped features is added on one side of the diagonal only, so the caller must add the transpose.

`outer` and `strips` compute parts of the second faster.
"""

import numpy as np
from numba import types
from numba.extending import register_jitable
from numpy import ndarray as Array

from . import outer, strips
from .runtime.compiler import inlined, make_caller, prefer_wide_vectors, routine
from .runtime.records import LANES, ROW_INDEX, Buffer, Index, Int, Matrix, Vector, get_groups, get_shape, view
from .runtime.simd import BLOCK_HEIGHT, BLOCK_WIDTH, add_dot_products, add_outer_4, add_scaled_4, interleave_4

# Bits of the job's mode.
USE_OUTER = 1  # groups of four slots go through `outer`
USE_STRIPS = 2  # wide terms go through `strips`
SPREAD_COLUMNS = 4  # see `count_columns_per_feature`

_PANEL_SLOT_COUNT = 96  # slots that stay in the L2 cache while the others are multiplied by them
_DENSE_MULTIPLE = 12  # the least common multiple of BLOCK_HEIGHT and BLOCK_WIDTH

# (program, mode, dense_slot_count, tile, index, totals, row_count)
_ADD_PRODUCTS = types.void(Buffer, Int, Int, Matrix, Index, Vector, Int)
_call_add_products = make_caller(_ADD_PRODUCTS)


@register_jitable
def pad_dense_count(dense_slot_count: int) -> int:
    return dense_slot_count + -dense_slot_count % _DENSE_MULTIPLE


@register_jitable
def count_columns_per_feature(mode: int) -> int:
    """Count the accumulator's columns for each local feature.

    With four, the stores for two runs of features never overlap in part, which would defeat store forwarding. Column
    4·f + k then belongs to feature f + k.
    """
    return 4 if mode & SPREAD_COLUMNS else 1


@register_jitable
def get_local_stride(mode: int, dense_slot_count: int, local_count: int, block_size: int) -> int:
    return pad_dense_count(dense_slot_count) + count_columns_per_feature(mode) * local_count + max(4, block_size)


@register_jitable
def count_buffer_slots(mode: int, group_count: int) -> int:
    """Count the tile slots, after the padded dense ones, that hold copies of local slots in row-major order."""
    return max(8, outer.count_buffer_slots(group_count) if mode & USE_OUTER else 0)


@routine(_ADD_PRODUCTS)
def add_dense_products(
    program: Array, mode: int, dense_slot_count: int, tile: Array, index: Array, totals: Array, row_count: int
) -> None:
    """Compute the first part of the accumulator. `row_count` must be a multiple of LANES."""
    prefer_wide_vectors()
    tile_stride = tile.shape[1]
    out_stride = pad_dense_count(dense_slot_count)
    start = get_shape(program)[0].first_dense_slot * tile_stride
    for panel in range(0, dense_slot_count, _PANEL_SLOT_COUNT):
        for a in range(panel, dense_slot_count, BLOCK_HEIGHT):
            for b in range(panel, min(panel + _PANEL_SLOT_COUNT, a + BLOCK_HEIGHT, dense_slot_count), BLOCK_WIDTH):
                a_start, b_start = start + a * tile_stride, start + b * tile_stride
                add_dot_products(
                    (totals, a * out_stride + b, out_stride, tile, a_start, b_start, tile_stride, row_count)
                )


@routine(_ADD_PRODUCTS)
def add_local_products(
    program: Array, mode: int, dense_slot_count: int, tile: Array, index: Array, totals: Array, row_count: int
) -> None:
    """Compute the second part of the accumulator, except what the mode assigns to `outer` or `strips`.

    Each group of up to four slots is copied to row-major order, and multiplied by itself and by every later group.
    Negative group indices denote the dense slots, four at a time.
    """
    shape = get_shape(program)[0]
    tile_stride = tile.shape[1]
    groups = get_groups(program)[shape.wide_group_count if mode & USE_STRIPS else 0 :]
    local_count = shape.feature_count - shape.dense_count - shape.grouped_count
    out_stride = get_local_stride(mode, dense_slot_count, local_count, shape.block_size)
    columns_per_feature = count_columns_per_feature(mode)
    first_local_column = pad_dense_count(dense_slot_count)
    dense_group_count = (dense_slot_count + 3) // 4
    buffer_slot = shape.first_dense_slot + first_local_column
    quads = view(tile[buffer_slot + 4].ctypes.data, 4 * tile_stride, np.float64)
    columns = index[ROW_INDEX]  # for each row, the accumulator's column for the current group
    group_count = groups.size
    while mode & USE_OUTER and group_count and groups[group_count - 1].width == 4:
        group_count -= 1
    if not group_count:
        return
    for g in range(-dense_group_count, group_count):
        is_in_outer = mode & USE_OUTER and (g < 0 or groups[g].width == 4)
        if g < 0:
            slot = shape.first_dense_slot + 4 * (g + dense_group_count)
            for i in range(row_count):
                columns[i] = 4 * (g + dense_group_count)
        else:
            group = groups[g]
            slot = group.first_slot
            features = index[slot]
            if group.feature >= shape.feature_count - shape.grouped_count:
                # Grouped terms come last, and each of their groups has one slot.
                first_column = out_stride - shape.block_size + group.block_offset
                for i in range(row_count):
                    columns[i] = first_column + np.uint32(features[i]) % np.uint32(group.features_per_level)
                for h in range(g, groups.size):
                    other_slot = groups[h].first_slot
                    factor = 0.5 if h == g else 1.0
                    features = index[other_slot]
                    out = totals[(groups[h].feature - shape.dense_count) * out_stride :]
                    for i in range(row_count):
                        out[features[i] * out_stride + columns[i]] += factor * tile[slot, i] * tile[other_slot, i]
                continue
            first_feature = group.feature - shape.dense_count
            for i in range(row_count):
                columns[i] = first_local_column + columns_per_feature * (first_feature + features[i])
            if group.width < 4:
                for j in range(4):
                    for i in range(row_count + -row_count % 4):
                        tile[buffer_slot + j, i] = tile[slot + j, i] if j < group.width else 0.0
                slot = buffer_slot
        for i in range(0, row_count, LANES):
            interleave_4((quads, 4 * i, tile, slot * tile_stride + i, tile_stride))
        for h in range(max(g, 0), groups.size):
            other = groups[h]
            factor = 0.5 if h == g else 1.0  # the caller adds the transpose
            features = index[other.first_slot]
            out = totals[(other.feature - shape.dense_count) * out_stride :]
            if other.width < 4:
                for j in range(other.width):
                    values = tile[other.first_slot + j]
                    for i in range(row_count):
                        position = (features[i] + j) * out_stride + columns[i]
                        add_scaled_4((out, position, factor * values[i], quads, 4 * i))
            elif not is_in_outer:
                start = other.first_slot * tile_stride
                for i in range(row_count):
                    position = features[i] * out_stride + columns[i]
                    add_outer_4((out, position, out_stride, factor, tile, start + i, tile_stride, quads, 4 * i))


_ADD_DENSE_PRODUCTS = add_dense_products.slot
_ADD_LOCAL_PRODUCTS = add_local_products.slot
_ADD_OUTER_PRODUCTS = outer.add_outer_products.slot
_FOLD_SCRATCH = outer.fold_scratch.slot
_STORE_ROWS = strips.store_rows.slot
_ADD_STRIP_PRODUCTS = strips.add_strip_products.slot


@inlined
def add_tile_products(
    program: Array,
    mode: int,
    dense_slot_count: int,
    tile: Array,
    index: Array,
    scratch: Array,
    totals: Array,
    row_count: int,
    buffered_count: int,
    is_last_tile: bool,
) -> int:
    """Add one tile's products to `totals`, which is complete after the last tile.

    The padding of the dense slots must be zero, and so must `scratch` before the first tile. `buffered_count` is the
    number of rows that `strips` holds in `scratch`; the result is its new value.
    """
    shape = get_shape(program)[0]
    dense_stride = pad_dense_count(dense_slot_count)
    local_count = shape.feature_count - shape.dense_count - shape.grouped_count
    local_stride = get_local_stride(mode, dense_slot_count, local_count, shape.block_size)
    local_totals = totals[dense_stride * dense_stride :]
    padded_row_count = row_count + -row_count % LANES
    for slot in range(shape.first_dense_slot, shape.first_dense_slot + dense_slot_count):
        for i in range(row_count, padded_row_count):
            tile[slot, i] = 0.0
    _call_add_products(_ADD_DENSE_PRODUCTS, (program, mode, dense_slot_count, tile, index, totals, padded_row_count))
    if shape.feature_count > shape.dense_count:
        _call_add_products(_ADD_LOCAL_PRODUCTS, (program, mode, dense_slot_count, tile, index, local_totals, row_count))
    if mode & USE_OUTER:
        buffer_slot = shape.first_dense_slot + dense_stride
        outer.call_add(_ADD_OUTER_PRODUCTS, (program, dense_slot_count, tile, index, buffer_slot, scratch, row_count))
        if is_last_tile:
            spacing = count_columns_per_feature(mode)
            outer.call_fold(
                _FOLD_SCRATCH,
                (scratch, dense_slot_count, local_count, local_totals, local_stride, dense_stride, spacing),
            )
    if mode & USE_STRIPS:
        strips.call_store(
            _STORE_ROWS, (program, dense_slot_count, dense_stride, tile, index, scratch, buffered_count, row_count)
        )
        buffered_count += row_count
        if buffered_count >= strips.BUFFER_ROW_COUNT or is_last_tile:
            strips.call_add(
                _ADD_STRIP_PRODUCTS,
                (program, dense_slot_count, dense_stride, scratch, buffered_count, local_totals, local_stride),
            )
            return 0
    return buffered_count
