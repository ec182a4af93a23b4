"""Fill a tile from the data, and multiply by its rows of the design matrix Φ or by their transpose."""

import numpy as np
from numba import types
from numpy import ndarray as Array

from . import cells
from .elementary import as_bits, as_float
from .losses import dot
from .runtime.compiler import inlined, inlined_sum, make_caller, prefer_wide_vectors, routine
from .runtime.records import (
    FLOAT32,
    FLOAT64,
    GATHERED,
    INT32,
    INT64,
    LANES,
    MIN_ROW_HESSIAN,
    OFFSET,
    ROW_INDEX,
    STACK_VALUES,
    WEIGHT,
    WORK,
    Buffer,
    Index,
    Int,
    Matrix,
    Vector,
    allocate_stack,
    call_formula,
    get_arguments,
    get_columns,
    get_grids,
    get_parameters,
    get_shape,
    get_steps,
    get_terms,
    view,
)
from .runtime.simd import add_quad_products, scatter_quads

# `_scatter_runs` keeps four partial sums for each feature on the stack. They must be cleared and summed, so it is
# faster only if the tile has enough values for each feature.
_MAX_SCATTER_FEATURES = STACK_VALUES // 4
_MIN_SCATTER_VALUES_PER_FEATURE = 16

# (address, stride, dtype code, out, row indices or an empty array, first_row, row_count)
_LOAD = types.void(Int, Int, Int, Vector, Vector, Int, Int)
# (program, job, tile, index, first_row, row_count)
_FILL = types.void(Buffer, Buffer, Matrix, Index, Int, Int)
# (program, job, coef or totals, tile, index, slot, row_count)
_MULTIPLY = types.void(Buffer, Buffer, Vector, Matrix, Index, Int, Int)
# (program, term index, coef or totals, tile, index, slot, row_count)
_MULTIPLY_TERM = types.void(Buffer, Int, Vector, Matrix, Index, Int, Int)
call_load = make_caller(_LOAD)
call_fill = make_caller(_FILL)
call_multiply = make_caller(_MULTIPLY)
_call_multiply_term = make_caller(_MULTIPLY_TERM)


@inlined
def copy_slot(out: Array, source: Array, row_count: int) -> None:
    for i in range(row_count):
        out[i] = source[i]


@inlined
def scale_slot(out: Array, factor: Array, row_count: int) -> None:
    for i in range(row_count):
        out[i] *= factor[i]


@inlined
def clear_slots(tile: Array, start: int, stop: int) -> None:
    for slot in range(start, stop):
        for i in range(tile.shape[1]):
            tile[slot, i] = 0.0


@inlined
def reset_weight_and_offset(tile: Array) -> None:
    """Set the defaults, which remain if the job has no such columns."""
    for i in range(tile.shape[1]):
        tile[WEIGHT, i] = 1.0
        tile[OFFSET, i] = 0.0


@inlined
def update_min_row_hessian(accumulator: Array, row_hessian: Array, row_count: int) -> None:
    # Non-negative floats are ordered like their bits, and an integer minimum vectorises.
    min_bits = as_bits(accumulator[MIN_ROW_HESSIAN])
    for i in range(row_count):
        bits = as_bits(row_hessian[i])
        min_bits = bits if bits < min_bits else min_bits
    accumulator[MIN_ROW_HESSIAN] = as_float(min_bits)


@routine(_LOAD)
def load_column(
    address: int, stride: int, dtype: int, out: Array, row_indices: Array, first_row: int, row_count: int
) -> None:
    """Convert the rows at `row_indices` to float64; if that is empty, the rows from `first_row` on."""
    prefer_wide_vectors()
    start = address + first_row * stride
    is_sequential = row_indices.size == 0
    if is_sequential and dtype == FLOAT64 and stride == 8:
        doubles = view(start, row_count, np.float64)
        for i in range(row_count):
            out[i] = doubles[i]
    elif is_sequential and dtype == FLOAT32 and stride == 4:
        singles = view(start, row_count, np.float32)
        for i in range(row_count):
            out[i] = singles[i]
    elif is_sequential and dtype == FLOAT64:
        for i in range(row_count):
            out[i] = view(start + i * stride, 1, np.float64)[0]
    elif is_sequential and dtype == FLOAT32:
        for i in range(row_count):
            out[i] = view(start + i * stride, 1, np.float32)[0]
    else:
        for i in range(row_count):
            row_address = start + i * stride if is_sequential else address + int(row_indices[i]) * stride
            if dtype == FLOAT64:
                out[i] = view(row_address, 1, np.float64)[0]
            elif dtype == FLOAT32:
                out[i] = view(row_address, 1, np.float32)[0]
            elif dtype == INT64:
                out[i] = view(row_address, 1, np.int64)[0]
            elif dtype == INT32:
                out[i] = view(row_address, 1, np.int32)[0]
            else:
                out[i] = view(row_address, 1, np.uint8)[0]


LOAD_COLUMN = load_column.slot
_LOCATE_CELLS = cells.locate_cells.slot
_EVALUATE_CELLS = cells.evaluate_cells.slot
_ACCUMULATE_MOMENTS = cells.accumulate_moments.slot


@routine(_FILL, calls=(load_column, cells.locate_cells))
def fill_tile(program: Array, job: Array, tile: Array, index: Array, first_row: int, row_count: int) -> None:
    """Load the job's columns and evaluate each term.

    For a term with a lookup table, locate each row's cell, and evaluate the formula only for rows outside the table.
    """
    arguments = get_arguments(job)[0]
    row_indices = tile[ROW_INDEX][:0]
    if arguments.shuffle_stride:
        row_indices = tile[ROW_INDEX]
        row = (first_row * arguments.shuffle_stride + arguments.shuffle_offset) % arguments.row_count
        for i in range(row_count):
            row_indices[i] = row
            row += arguments.shuffle_stride
            row -= arguments.row_count if row >= arguments.row_count else 0
    columns = get_columns(job)
    for c in range(columns.size):
        column = columns[c]
        out = tile[column.slot]
        call_load(LOAD_COLUMN, (column.address, column.stride, column.dtype, out, row_indices, first_row, row_count))

    terms = get_terms(program)
    steps = get_steps(program)
    grids = get_grids(job)
    scratch_slot = get_shape(program)[0].scratch_slot
    for t in range(terms.size):
        term = terms[t]
        has_table = grids.size > 0 and grids[t].cell_count > 0
        direct_count = row_count
        if has_table:
            source = steps[term.start].source
            direct_count = cells.call_locate(_LOCATE_CELLS, (job, t, tile, index, source, term.cell_slot, row_count))
        if direct_count:
            for s in range(term.start, term.stop):
                step = steps[s]
                parameters = get_parameters(program)[step.start : step.stop]
                source = GATHERED if has_table else step.source
                call_formula(step.formula, (parameters, tile, index, source, step.slot, scratch_slot, direct_count))


@routine(_MULTIPLY_TERM)
def _multiply_term(
    program: Array, term_index: int, coef: Array, tile: Array, index: Array, out_slot: int, row_count: int
) -> None:
    prefer_wide_vectors()
    term = get_terms(program)[term_index]
    term_coef = coef[term.feature :]
    out = tile[out_slot]
    if term.run_length:
        stride = tile.shape[1]
        vectorized_count = 0 if term.run_length % 4 else row_count - row_count % LANES
        for slot in range(term.slot, term.slot + term.width, 4):
            for i in range(0, vectorized_count, LANES):
                add_quad_products((out, term_coef, index[slot], tile, slot * stride, stride, i))
        for slot in range(term.slot, term.slot + term.width):
            values, features = tile[slot], index[slot]
            for i in range(vectorized_count, row_count):
                out[i] += values[i] * term_coef[np.uint32(features[i])]
        return
    unrolled_count = term.width - term.width % 4
    for j in range(0, unrolled_count, 4):
        slot = term.slot + j
        a, b, c, d = tile[slot], tile[slot + 1], tile[slot + 2], tile[slot + 3]
        coef_a, coef_b, coef_c, coef_d = term_coef[j], term_coef[j + 1], term_coef[j + 2], term_coef[j + 3]
        for i in range(row_count):
            out[i] = out[i] + coef_a * a[i] + coef_b * b[i] + coef_c * c[i] + coef_d * d[i]
    for j in range(unrolled_count, term.width):
        a = tile[term.slot + j]
        coef_a = term_coef[j]
        for i in range(row_count):
            out[i] += coef_a * a[i]


@inlined_sum
def _add_four_dots(out: Array, tile: Array, slot: int, factors: Array, row_count: int) -> None:
    a, b, c, d = tile[slot], tile[slot + 1], tile[slot + 2], tile[slot + 3]
    sum_a = sum_b = sum_c = sum_d = 0.0
    for i in range(row_count):
        factor = factors[i]
        sum_a += factor * a[i]
        sum_b += factor * b[i]
        sum_c += factor * c[i]
        sum_d += factor * d[i]
    out[0] += sum_a
    out[1] += sum_b
    out[2] += sum_c
    out[3] += sum_d


@inlined
def _scatter_runs(
    out: Array, feature_count: int, tile: Array, index: Array, slots: tuple[int, int], factors: Array, row_count: int
) -> None:
    """Add Φᵀ·factors for a local term whose runs are multiples of four, over a multiple of LANES rows."""
    stride = tile.shape[1]
    partial_sums = view(allocate_stack(), 4 * feature_count, np.float64)
    for k in range(partial_sums.size):
        partial_sums[k] = 0.0
    for i in range(0, row_count, LANES):
        for slot in range(slots[0], slots[1], 4):
            scatter_quads((partial_sums, factors, index[slot], tile, slot * stride, stride, i))
    for k in range(4):
        for feature in range(feature_count - 3):
            out[np.uint64(feature + k)] += partial_sums[np.uint64(4 * feature + k)]


@routine(_MULTIPLY_TERM)
def _multiply_transposed_term(
    program: Array, term_index: int, totals: Array, tile: Array, index: Array, factor_slot: int, row_count: int
) -> None:
    prefer_wide_vectors()
    terms = get_terms(program)
    term = terms[term_index]
    factors = tile[factor_slot]
    out = totals[term.feature :]
    if term.run_length:
        is_last = term_index + 1 == terms.size
        stop_feature = get_shape(program)[0].feature_count if is_last else terms[term_index + 1].feature
        feature_count = stop_feature - term.feature
        vectorized_count = row_count - row_count % LANES
        if (
            term.run_length % 4
            or feature_count > _MAX_SCATTER_FEATURES
            or vectorized_count * term.width < _MIN_SCATTER_VALUES_PER_FEATURE * feature_count
        ):
            vectorized_count = 0
        else:
            slots = (term.slot, term.slot + term.width)
            _scatter_runs(out, feature_count, tile, index, slots, factors, vectorized_count)
        for slot in range(term.slot, term.slot + term.width):
            values, features = tile[slot], index[slot]
            for i in range(vectorized_count, row_count):
                out[np.uint32(features[i])] += values[i] * factors[i]
        return
    unrolled_count = term.width - term.width % 4
    for j in range(0, unrolled_count, 4):
        _add_four_dots(out[j:], tile, term.slot + j, factors, row_count)
    for j in range(unrolled_count, term.width):
        out[j] += dot(tile[term.slot + j], factors, row_count)


_MULTIPLY_TERM_SLOT = _multiply_term.slot
_MULTIPLY_TRANSPOSED_TERM_SLOT = _multiply_transposed_term.slot


@routine(_MULTIPLY, calls=(_multiply_term, cells.evaluate_cells))
def multiply_tile(
    program: Array, job: Array, coef: Array, tile: Array, index: Array, out_slot: int, row_count: int
) -> None:
    """Add Φ·coef to `tile[out_slot]`. With lookup tables, `coef` also holds their cells' polynomials."""
    terms = get_terms(program)
    grids = get_grids(job)
    for t in range(terms.size):
        if grids.size == 0 or grids[t].cell_count == 0:
            _call_multiply_term(_MULTIPLY_TERM_SLOT, (program, t, coef, tile, index, out_slot, row_count))
            continue
        cell_slot = terms[t].cell_slot
        cells.call_cells(_EVALUATE_CELLS, (coef, tile, index, cell_slot, out_slot, row_count))
        outside_rows = index[cell_slot + 1]
        outside_count = outside_rows[-1]
        if outside_count:
            for i in range(outside_count):
                tile[WORK, i] = 0.0
            _call_multiply_term(_MULTIPLY_TERM_SLOT, (program, t, coef, tile, index, WORK, outside_count))
            for i in range(outside_count):
                tile[out_slot, outside_rows[i]] += tile[WORK, i]


@routine(_MULTIPLY, calls=(_multiply_transposed_term, cells.accumulate_moments))
def multiply_transposed_tile(
    program: Array, job: Array, totals: Array, tile: Array, index: Array, factor_slot: int, row_count: int
) -> None:
    """Add Φᵀ·tile[factor_slot] to `totals`. With lookup tables, `totals` also holds their cells' moments."""
    terms = get_terms(program)
    grids = get_grids(job)
    for t in range(terms.size):
        if grids.size == 0 or grids[t].cell_count == 0:
            _call_multiply_term(
                _MULTIPLY_TRANSPOSED_TERM_SLOT, (program, t, totals, tile, index, factor_slot, row_count)
            )
            continue
        cell_slot = terms[t].cell_slot
        cells.call_cells(_ACCUMULATE_MOMENTS, (totals, tile, index, cell_slot, factor_slot, row_count))
        outside_rows = index[cell_slot + 1]
        outside_count = outside_rows[-1]
        if outside_count:
            for i in range(outside_count):
                tile[WORK, i] = tile[factor_slot, outside_rows[i]]
            _call_multiply_term(_MULTIPLY_TRANSPOSED_TERM_SLOT, (program, t, totals, tile, index, WORK, outside_count))


FILL_TILE = fill_tile.slot
MULTIPLY_TILE = multiply_tile.slot
MULTIPLY_TRANSPOSED_TILE = multiply_transposed_tile.slot
