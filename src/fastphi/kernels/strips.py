"""The Gram products of *wide* local terms, which have many non-zero values in a row, such as products of splines.

A few thousand rows are buffered in row-major order, as *quads* of four values with consecutive features. The rows are
then sorted by *cell*: the set of features that a wide term has non-zero. Within a cell, two quads of that term are the
same eight features in every row. Their products with all other slots are summed in a *strip*, one vector for each
feature, which stays in the L1 cache. The strip is then added to eight rows of the accumulator of `gram_products`.
"""

from typing import Any

import numpy as np
from numba import types
from numba.extending import register_jitable
from numpy import ndarray as Array

from .runtime.compiler import inlined, make_caller, prefer_wide_vectors, routine
from .runtime.internals import WORD
from .runtime.records import (
    LANES,
    MAX_TILE_ROW_COUNT,
    Buffer,
    Index,
    Int,
    Matrix,
    Vector,
    get_groups,
    get_shape,
    get_terms,
    view,
)
from .runtime.simd import Emitter, copy_transposed_4, make_operation

BUFFER_ROW_COUNT = 2048  # enough to amortise flushing each cell's strip, and few enough for the L2 cache
_BUFFER_CAPACITY = BUFFER_ROW_COUNT + MAX_TILE_ROW_COUNT + LANES
_COPY_ROW_COUNT = 32  # rows of the buffer that stay in the L1 cache while each quad is written to them

# The signatures of `store_rows` and `add_strip_products`.
_STORE = types.void(Buffer, Int, Int, Matrix, Index, Matrix, Int, Int)
_ADD = types.void(Buffer, Int, Int, Matrix, Int, Vector, Int)
call_store = make_caller(_STORE)
call_add = make_caller(_ADD)


@register_jitable
def get_scratch_size(group_count: int, dense_slot_count: int, column_count: int) -> int:
    """Return an upper bound on the float64 values that `_split_scratch` uses."""
    quad_count = group_count + (dense_slot_count + 3) // 4
    return _BUFFER_CAPACITY * (5 * quad_count + 1) + (LANES + 1) * (column_count + 4 * LANES)


@inlined
def _split_scratch(scratch: Array, quad_count: int, column_count: int) -> tuple[Array, Array, Array, Array, Array]:
    """Return the strip, each row's quads, their offsets in the strip, the sorted rows, and the end of each cell."""
    address = np.int64(scratch.ctypes.data)
    strip = view(address, LANES * (column_count + 3 * LANES), np.float64)
    address += 8 * strip.size
    values = view(address, 4 * _BUFFER_CAPACITY * quad_count, np.float64)
    address += 8 * values.size
    offsets = view(address, _BUFFER_CAPACITY * quad_count, np.int32)
    address += 4 * offsets.size
    sorted_rows = view(address, _BUFFER_CAPACITY, np.int32)
    address += 4 * sorted_rows.size
    cell_ends = view(address, column_count + 1, np.int32)
    return strip, values, offsets, sorted_rows, cell_ends


@routine(_STORE)
def store_rows(
    program: Array,
    dense_slot_count: int,
    first_local_column: int,
    tile: Array,
    index: Array,
    scratch: Array,
    buffered_count: int,
    row_count: int,
) -> None:
    """Append a tile's rows to the `buffered_count` rows in the buffer. The dense slots are each row's last quads."""
    prefer_wide_vectors()
    shape = get_shape(program)[0]
    groups = get_groups(program)
    stride = tile.shape[1]
    quad_count = groups.size + (dense_slot_count + 3) // 4
    column_count = first_local_column + shape.feature_count - shape.dense_count
    _, values, offsets, _, _ = _split_scratch(scratch, quad_count, column_count)
    for start in range(0, row_count, _COPY_ROW_COUNT):
        stop = min(start + _COPY_ROW_COUNT, row_count)
        for g in range(quad_count):
            if g < groups.size:
                slot = groups[g].first_slot
                width = groups[g].width
                column = first_local_column + groups[g].feature - shape.dense_count
                features = index[slot]
                for i in range(start, stop):
                    quad = np.uint64((buffered_count + i) * quad_count + g)
                    offsets[quad] = LANES * (column + features[np.uint64(i)])
            else:
                column = 4 * (g - groups.size)
                slot = shape.first_dense_slot + column
                width = 4
                for i in range(start, stop):
                    offsets[np.uint64((buffered_count + i) * quad_count + g)] = LANES * column
            if width == 4:
                for i in range(start, stop, 4):
                    position = 4 * ((buffered_count + i) * quad_count + g)
                    copy_transposed_4((values, position, 4 * quad_count, tile, slot * stride + i, stride))
            else:
                for j in range(width):
                    for i in range(start, stop):
                        values[4 * ((buffered_count + i) * quad_count + g) + j] = tile[slot + j, i]


@make_operation
def _add_quad(emitter: Emitter, strip: Any, values: Any, offsets: Any, quad: Any, vector_start: Any) -> None:
    """Add each of the quad's four values, times the eight values at `vector_start`, to its feature's vector."""
    vector = emitter.load(values, vector_start)
    offset = emitter.load_integer(offsets, quad)
    for k in range(4):
        value = emitter.load(values, emitter.advance(WORD(k), 4, quad), 1)
        product = emitter.multiply(emitter.shuffle(value, value, [0] * LANES), vector)
        emitter.accumulate(strip, emitter.advance(offset, k * LANES), product)


@make_operation
def _flush_strip(
    emitter: Emitter, strip: Any, column: Any, totals: Any, stride: Any, second_factor: Any, *row_starts: Any
) -> None:
    """Add eight columns of the strip to `totals`, and clear them.

    Lanes 0 to 3 go to four rows from `row_starts[0]`; lanes 4 to 7, times `second_factor`, from `row_starts[1]`.
    """
    builder = emitter.builder
    offsets = [emitter.advance(builder.mul(column, WORD(LANES)), k * LANES) for k in range(LANES)]
    vectors = [emitter.load(strip, offset) for offset in offsets]
    for offset in offsets:
        emitter.store(strip, offset, vectors[0].type(None))
    for k, row in enumerate(emitter.transpose(vectors)):
        position = emitter.advance(builder.add(row_starts[k // 4], column), k % 4, stride)
        scaled_row = row if k < 4 else emitter.multiply(row, emitter.broadcast(second_factor, LANES))
        emitter.accumulate(totals, position, scaled_row)


@inlined
def _sort_by_cell(
    offsets: Array, quad_count: int, group: int, row_count: int, sorted_rows: Array, cell_ends: Array
) -> None:
    """Sort the rows by the group's first feature, with a counting sort."""
    for column in range(cell_ends.size):
        cell_ends[column] = 0
    for i in range(row_count):
        cell_ends[np.uint64(offsets[i * quad_count + group] // LANES + 1)] += 1
    for column in range(1, cell_ends.size):
        cell_ends[column] += cell_ends[column - 1]
    for i in range(row_count):
        cell = np.uint64(offsets[i * quad_count + group] // LANES)
        sorted_rows[cell_ends[cell]] = i
        cell_ends[cell] += 1


@routine(_ADD)
def add_strip_products(
    program: Array,
    dense_slot_count: int,
    first_local_column: int,
    scratch: Array,
    row_count: int,
    totals: Array,
    stride: int,
) -> None:
    """Add the products of each wide group with every later quad, over the buffered rows, to `totals`."""
    prefer_wide_vectors()
    shape = get_shape(program)[0]
    groups = get_groups(program)
    terms = get_terms(program)
    quad_count = groups.size + (dense_slot_count + 3) // 4
    feature_to_column = first_local_column - shape.dense_count
    strip, values, offsets, sorted_rows, cell_ends = _split_scratch(
        scratch, quad_count, feature_to_column + shape.feature_count
    )
    g = sort_group = 0
    while g < shape.wide_group_count:
        if g == 0 or groups[g].feature != groups[g - 1].feature:  # the first group of a term
            sort_group = g
            _sort_by_cell(offsets, quad_count, sort_group, row_count, sorted_rows, cell_ends)
        is_pair = g + 1 < shape.wide_group_count and groups[g + 1].feature == groups[g].feature
        group_count = 2 if is_pair else 1
        second_factor = 1.0 if is_pair else 0.0
        cell_start = 0
        while cell_start < row_count:
            row_offsets = offsets[sorted_rows[cell_start] * quad_count :]  # this term's are equal within the cell
            cell_end = cell_ends[row_offsets[sort_group] // LANES]
            for position in range(cell_start, cell_end):
                first_quad = sorted_rows[position] * quad_count
                for h in range(g, quad_count):
                    _add_quad((strip, values, offsets, first_quad + h, 4 * (first_quad + g)))
            for k in range(g, g + group_count):  # products within the pair are summed on both sides of the diagonal
                for j in range(LANES * groups[k].width):
                    strip[row_offsets[k] + j] *= 0.5
            first_start = (row_offsets[g] // LANES - first_local_column) * stride
            second_start = (row_offsets[g + group_count - 1] // LANES - first_local_column) * stride
            for column in range(0, dense_slot_count, LANES):
                _flush_strip((strip, column, totals, stride, second_factor, first_start, second_start))
            for t in range(terms.size):
                term = terms[t]
                stop_feature = terms[t + 1].feature if t + 1 < terms.size else shape.feature_count
                if term.run_length and (term.feature >= groups[g].feature or not term.is_wide):
                    for column in range(feature_to_column + term.feature, feature_to_column + stop_feature, LANES):
                        _flush_strip((strip, column, totals, stride, second_factor, first_start, second_start))
            cell_start = cell_end
        g += group_count
