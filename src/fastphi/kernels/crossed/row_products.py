"""The product with C = Σᵢ wᵢ·zᵢ·zᵢᵀ, or with its Schur complement, in one pass over the rows.

Split zᵢ into aᵢ, for the row's eliminated level, and cᵢ, for the crossed features. For the rows i of a level, with its
block D, its part b of an input vector and the crossed input x, the pass computes

    s = Σᵢ wᵢ·aᵢ·cᵢᵀ·x,    then u,    and adds Σᵢ wᵢ·cᵢ·(cᵢᵀ·x + aᵢᵀ·u) to the crossed output.

    mode         u               eliminated output
    MULTIPLY     b               D·b + s
    SUBSTITUTE   D⁻¹·(b − s)     u
    SCHUR        −D⁻¹·s          none

For the last two, the job holds an upper triangular W with W·Wᵀ = D⁻¹ instead of D. The workers' "rows" are parts of the
runs (see `categories`), and each part has a separate crossed output. Their program is the category table.
"""

import itertools
from typing import Any

import numpy as np
from numpy import ndarray as Array

from ..runtime.compiler import Function, inlined, prefer_wide_vectors
from ..runtime.records import WORKER
from .categories import (
    FIELD_COUNT,
    FIRST_FEATURE,
    LEVELS,
    VALUES,
    WIDTH,
    count_categories,
    get_field,
    get_first_feature,
    view_array,
)
from .lanes import (
    LANE_COUNTS,
    accumulate_lanes,
    add,
    load_lanes,
    load_scalar,
    make_zero_lanes,
    multiply,
    specialize,
    store_lanes,
)
from .prefetch import prefetch

MULTIPLY, SUBSTITUTE, SCHUR = range(3)
# This many crossed categories have their fields in registers. The variant for one more loops over the rest.
MAX_UNROLLED_COUNT = 2
CACHED_ROW_COUNT = 128  # the rows of a run whose cᵢᵀ·x the tile keeps; it is computed again for later rows
_PREFETCH_DISTANCE = 32  # rows, which take about as long as a read from memory

# A job holds the address and the size of each of these arrays, and then the mode.
(
    _PART_BOUNDS,  # (parts + 1,) int64, among the runs
    _RUN_BOUNDS,
    _RUN_LEVELS,
    _WEIGHTS,
    _BLOCKS,
    _CROSSED_INPUT,
    _CROSSED_OUTPUTS,  # (parts, crossed features, lanes)
    _ELIMINATED_INPUT,
    _ELIMINATED_OUTPUT,
) = range(0, 18, 2)


@inlined
def _clear_vector(vector: Array) -> None:
    for index in range(vector.size):
        vector[index] = 0.0


@specialize(WORKER, itertools.product(LANE_COUNTS, range(1, MAX_UNROLLED_COUNT + 2)))
def multiply_indicator_rows(lane_count: int, crossed_count: int) -> Function:
    """The pass for categories that all have width 1 and the value 1."""

    def run(table: Array, job: Array, _: Array, tile: Array, index: Array, sums: Array, start: int, stop: int) -> None:
        prefer_wide_vectors()
        mode = job[-1]
        part_bounds = view_array(job, _PART_BOUNDS, np.int64)
        run_bounds = view_array(job, _RUN_BOUNDS, np.int64)
        run_levels = view_array(job, _RUN_LEVELS, np.int32)
        weights = view_array(job, _WEIGHTS, np.float64)
        blocks = view_array(job, _BLOCKS, np.float64)
        x = view_array(job, _CROSSED_INPUT, np.float64)
        outputs = view_array(job, _CROSSED_OUTPUTS, np.float64)
        eliminated_input = view_array(job, _ELIMINATED_INPUT, np.float64)
        eliminated_output = view_array(job, _ELIMINATED_OUTPUT, np.float64)
        first_levels = view_array(table, FIELD_COUNT + LEVELS, np.int32)
        second_levels = view_array(table, min(crossed_count, 2) * FIELD_COUNT + LEVELS, np.int32)
        second_offset = get_field(table, min(crossed_count, 2), FIRST_FEATURE)
        category_count = count_categories(table) if crossed_count > MAX_UNROLLED_COUNT else 0

        def gather_row(row: int) -> Any:
            total = load_lanes(x, load_scalar(first_levels, row), lane_count)
            if crossed_count > 1:
                total = add(total, load_lanes(x, second_offset + load_scalar(second_levels, row), lane_count))
            for category in range(MAX_UNROLLED_COUNT + 1, category_count):
                total = add(total, load_lanes(x, get_first_feature(table, category, row), lane_count))
            return total

        def prefetch_row(vector: Array, row: int) -> None:
            later_row = min(row + _PREFETCH_DISTANCE, weights.size - 1)
            prefetch((vector, load_scalar(first_levels, later_row) * lane_count))

        for part in range(start, stop):
            output = outputs[part * x.size : (part + 1) * x.size]
            _clear_vector(output)
            for run in range(part_bounds[part], part_bounds[part + 1]):
                first_row, end_row = load_scalar(run_bounds, run), load_scalar(run_bounds, run + 1)
                level_sum = make_zero_lanes(lane_count)
                for row in range(first_row, end_row):
                    prefetch_row(x, row)
                    level_sum = add(level_sum, multiply(load_scalar(weights, row), gather_row(row)))

                level = load_scalar(run_levels, run)
                block = load_scalar(blocks, level)
                if mode == SCHUR:
                    u = multiply(-block * block, level_sum)
                elif mode == SUBSTITUTE:
                    right_side = load_lanes(eliminated_input, level, lane_count)
                    u = multiply(block * block, add(right_side, multiply(-1.0, level_sum)))
                    store_lanes(eliminated_output, level, u)
                else:
                    u = load_lanes(eliminated_input, level, lane_count)
                    store_lanes(eliminated_output, level, add(level_sum, multiply(block, u)))

                for row in range(first_row, end_row):
                    prefetch_row(output, row)
                    weighted = multiply(load_scalar(weights, row), add(gather_row(row), u))
                    accumulate_lanes(output, load_scalar(first_levels, row), weighted)
                    if crossed_count > 1:
                        accumulate_lanes(output, second_offset + load_scalar(second_levels, row), weighted)
                    for category in range(MAX_UNROLLED_COUNT + 1, category_count):
                        accumulate_lanes(output, get_first_feature(table, category, row), weighted)

    return run


@specialize(WORKER, LANE_COUNTS)
def multiply_valued_rows(lane_count: int) -> Function:
    """The pass for any widths and values. The tile holds s and then u, followed by cᵢᵀ·x for the run's rows."""

    def run(table: Array, job: Array, _: Array, tile: Array, index: Array, sums: Array, start: int, stop: int) -> None:
        prefer_wide_vectors()
        mode = job[-1]
        part_bounds = view_array(job, _PART_BOUNDS, np.int64)
        run_bounds = view_array(job, _RUN_BOUNDS, np.int64)
        run_levels = view_array(job, _RUN_LEVELS, np.int32)
        weights = view_array(job, _WEIGHTS, np.float64)
        blocks = view_array(job, _BLOCKS, np.float64)
        x = view_array(job, _CROSSED_INPUT, np.float64)
        outputs = view_array(job, _CROSSED_OUTPUTS, np.float64)
        eliminated_input = view_array(job, _ELIMINATED_INPUT, np.float64)
        eliminated_output = view_array(job, _ELIMINATED_OUTPUT, np.float64)
        width = get_field(table, 0, WIDTH)
        category_count = count_categories(table)
        last_row = weights.size - 1
        zero = make_zero_lanes(lane_count)

        def add_row_product(total: Any, category: int, row: int, vector: Array, first: int) -> Any:
            """Add the product of a row's values in `category` with the entries of `vector` from `first`."""
            values = view_array(table, category * FIELD_COUNT + VALUES, np.float64)
            if not values.size:
                return add(total, load_lanes(vector, first, lane_count))
            count = get_field(table, category, WIDTH)
            for j in range(count):
                value = load_scalar(values, row * count + j)
                total = add(total, multiply(value, load_lanes(vector, first + j, lane_count)))
            return total

        def scatter_row(weighted: Any, category: int, row: int, vector: Array, first: int) -> None:
            """The transpose of `add_row_product`."""
            values = view_array(table, category * FIELD_COUNT + VALUES, np.float64)
            if not values.size:
                accumulate_lanes(vector, first, weighted)
                return
            count = get_field(table, category, WIDTH)
            for j in range(count):
                accumulate_lanes(vector, first + j, multiply(load_scalar(values, row * count + j), weighted))

        def gather_row(row: int) -> Any:
            total = zero
            for category in range(1, category_count):
                total = add_row_product(total, category, row, x, get_first_feature(table, category, row))
            return total

        def prefetch_row(vector: Array, row: int) -> None:
            prefetch((vector, get_first_feature(table, 1, min(row + _PREFETCH_DISTANCE, last_row)) * lane_count))

        def multiply_block(vector: Array, first: int, block_value: int, stride: int, count: int) -> Any:
            """Return Σₖ blocks[block_value + k·stride]·vector[first + k], over k < count."""
            total = zero
            for k in range(count):
                value = load_scalar(blocks, block_value + k * stride)
                total = add(total, multiply(value, load_lanes(vector, first + k, lane_count)))
            return total

        for part in range(start, stop):
            output = outputs[part * x.size : (part + 1) * x.size]
            _clear_vector(output)
            for run in range(part_bounds[part], part_bounds[part + 1]):
                first_row, end_row = load_scalar(run_bounds, run), load_scalar(run_bounds, run + 1)
                for j in range(width):
                    store_lanes(tile, j, zero)
                for row in range(first_row, end_row):
                    prefetch_row(x, row)
                    total = gather_row(row)
                    store_lanes(tile, width + min(row - first_row, CACHED_ROW_COUNT), total)
                    scatter_row(multiply(load_scalar(weights, row), total), 0, row, tile, 0)

                first = load_scalar(run_levels, run) * width
                if mode == MULTIPLY:
                    for j in range(width):
                        product = multiply_block(eliminated_input, first, (first + j) * width, 1, width)
                        store_lanes(eliminated_output, first + j, add(product, load_lanes(tile, j, lane_count)))
                        store_lanes(tile, j, load_lanes(eliminated_input, first + j, lane_count))
                else:
                    for j in range(width):
                        right_side = zero if mode == SCHUR else load_lanes(eliminated_input, first + j, lane_count)
                        store_lanes(tile, j, add(right_side, multiply(-1.0, load_lanes(tile, j, lane_count))))
                    # Wᵀ and then W are applied in place, in the orders that their triangles allow.
                    for j in range(width - 1, -1, -1):
                        store_lanes(tile, j, multiply_block(tile, 0, first * width + j, width, j + 1))
                    for j in range(width):
                        u = multiply_block(tile, j, (first + j) * width + j, 1, width - j)
                        store_lanes(tile, j, u)
                        if mode == SUBSTITUTE:
                            store_lanes(eliminated_output, first + j, u)

                for row in range(first_row, end_row):
                    prefetch_row(output, row)
                    is_cached = row - first_row < CACHED_ROW_COUNT
                    total = load_lanes(tile, width + row - first_row, lane_count) if is_cached else gather_row(row)
                    weighted = multiply(load_scalar(weights, row), add_row_product(total, 0, row, tile, 0))
                    for category in range(1, category_count):
                        scatter_row(weighted, category, row, output, get_first_feature(table, category, row))

    return run
