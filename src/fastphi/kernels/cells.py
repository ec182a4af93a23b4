"""Evaluate lookup tables: a term as one polynomial of degree 7 for each cell of a grid (docs/method.md).

A table starts with one null cell of zeros, for rows outside the grid and for the padding of a tile.

A tabulated term has two slots from its `cell_slot` on. The first has each row's coordinate u in the tile, and the
offset of its cell in `index`. In `index`, the second lists the rows outside the grid, and ends with their count.
"""

import numpy as np
from numba import types
from numpy import ndarray as Array

from .elementary import floor
from .runtime.compiler import make_caller, prefer_wide_vectors, routine
from .runtime.records import GATHERED, LANES, Buffer, Index, Int, Matrix, Vector, get_grids
from .runtime.simd import add_moments, add_polynomials, add_product_8, add_scaled_8

_LOCATE_SIGNATURE = Int(Buffer, Int, Matrix, Index, Int, Int, Int)
_CELLS_SIGNATURE = types.void(Vector, Matrix, Index, Int, Int, Int)
_PAIRS_SIGNATURE = types.void(Index, Matrix, Vector, Vector)
call_locate = make_caller(_LOCATE_SIGNATURE)
call_cells = make_caller(_CELLS_SIGNATURE)


@routine(_LOCATE_SIGNATURE)
def locate_cells(
    job: Array, term_index: int, tile: Array, index: Array, input_slot: int, cell_slot: int, row_count: int
) -> int:
    """Find each row's cell and its u in [−½, ½]. Copy the x outside the grid to GATHERED, and return their count."""
    prefer_wide_vectors()
    grid = get_grids(job)[term_index]
    origin, density = grid.origin, grid.density
    cell_count = float(grid.cell_count)
    null_cell = np.int32(grid.start)
    x, u = tile[input_slot], tile[cell_slot]
    cell_offsets, outside_rows = index[cell_slot], index[cell_slot + 1]
    outside_count = 0
    for i in range(row_count):
        position = (x[i] - origin) * density
        is_inside = (position >= 0.0) & (position <= cell_count)
        position = position if is_inside else -1.0
        cell = floor(position if position < cell_count else cell_count - 1.0)
        u[i] = position - cell - 0.5
        cell_offsets[i] = null_cell + np.int32(LANES) * np.int32(cell + 1.0)
        outside_count += not is_inside
    for i in range(row_count, row_count + -row_count % LANES):
        u[i] = 0.0
        cell_offsets[i] = null_cell
    outside_rows[-1] = outside_count
    if outside_count:
        count = 0
        for i in range(row_count):  # without a branch: the next row overwrites the entry of a row inside
            value = x[i]
            outside_rows[count] = i
            tile[GATHERED, count] = value
            count += cell_offsets[i] == null_cell
    return outside_count


@routine(_CELLS_SIGNATURE)
def evaluate_cells(table: Array, tile: Array, index: Array, cell_slot: int, out_slot: int, row_count: int) -> None:
    """Add the polynomial of each row's cell, at the row's u, to `out_slot`."""
    prefer_wide_vectors()
    out, cell_offsets, u = tile[out_slot], index[cell_slot], tile[cell_slot]
    for i in range(0, row_count, LANES):
        add_polynomials((out, table, cell_offsets, u, i))


@routine(_CELLS_SIGNATURE)
def accumulate_moments(
    moments: Array, tile: Array, index: Array, cell_slot: int, factor_slot: int, row_count: int
) -> None:
    """Add factor·(1, u, … u⁷) to the moments of each row's cell. This is the transpose of `evaluate_cells`."""
    prefer_wide_vectors()
    factor, cell_offsets, u = tile[factor_slot], index[cell_slot], tile[cell_slot]
    for i in range(0, row_count, LANES):
        add_moments((moments, factor, cell_offsets, u, i))


@routine(_PAIRS_SIGNATURE, from_python=True)
def combine_polynomials(pairs: Array, polynomials: Array, coef: Array, out: Array) -> None:
    """For each (cell, feature) in `pairs`, add coef[feature] times its polynomial to the cell's 8 values of `out`.

    `pairs` has shape (k, 2), and `polynomials` (k, 8).
    """
    prefer_wide_vectors()
    for k in range(pairs.shape[0]):
        add_scaled_8((out, pairs[k, 0] * LANES, coef[pairs[k, 1]], polynomials, k * LANES))


@routine(_PAIRS_SIGNATURE, from_python=True)
def distribute_moments(pairs: Array, polynomials: Array, moments: Array, out: Array) -> None:
    """Apply the transpose of `combine_polynomials`. A feature's result is the sum of its 8 values of `out`."""
    prefer_wide_vectors()
    for k in range(pairs.shape[0]):
        add_product_8((out, pairs[k, 1] * LANES, polynomials, k * LANES, moments, pairs[k, 0] * LANES))
