"""Predict a few rows of numbers with no set-up in Python, for small calls and for users' compiled code."""

import math

import numpy as np
from numba import types
from numpy import ndarray as Array

from .formulas import search_sorted
from .runtime.compiler import make_caller, prefer_wide_vectors, routine
from .runtime.records import (
    ETA,
    FIRST_INPUT,
    PAD,
    Buffer,
    Index,
    Int,
    KernelArguments,
    Matrix,
    Vector,
    build_job,
    get_guards,
    get_parameters,
    get_shape,
)
from .tile import FILL_TILE, MULTIPLY_TILE, call_fill, call_multiply, fill_tile, multiply_tile

EMPTY_JOB = build_job(KernelArguments())
_TILE_ROW_COUNT = 256

_INPUT_MATRIX = types.Array(types.float64, 2, "A", readonly=True)
_READ_SIGNATURE = types.boolean(Buffer, _INPUT_MATRIX, Matrix, Int, Int)
_COMPUTE_SIGNATURE = types.void(Buffer, Buffer, Vector, Matrix, Index, Int)
call_read_inputs = make_caller(_READ_SIGNATURE)
call_compute_eta = make_caller(_COMPUTE_SIGNATURE)


@routine(_READ_SIGNATURE)
def read_inputs(program: Array, x: Array, tile: Array, first_row: int, row_count: int) -> bool:
    """Copy rows of `x` to the tile's inputs, with each level replaced by its code. Return whether all are valid."""
    prefer_wide_vectors()
    if x.shape[1] != get_shape(program)[0].input_count:
        return False
    guards = get_guards(program)
    is_valid = True
    for g in range(guards.size):
        guard = guards[g]
        out = tile[FIRST_INPUT + g]
        column = x[first_row:, guard.position]
        low, high = guard.low, guard.high
        codes_start = (guard.start + guard.stop) // 2
        levels = get_parameters(program)[guard.start : codes_start]
        codes = get_parameters(program)[codes_start:]
        for i in range(row_count):
            out[i] = column[i]
        if levels.size:
            for i in range(row_count):
                level_index = search_sorted(levels, out[i])
                if levels[level_index] == out[i]:
                    out[i] = codes[level_index]
                elif abs(out[i]) < np.inf:
                    out[i] = guard.unseen_value
        if guard.is_missing_indicator:
            for i in range(row_count):
                out[i] = 1.0 if math.isnan(out[i]) else 0.0
        missing_value = guard.missing_value
        for i in range(row_count):
            value = missing_value if math.isnan(column[i]) and math.isnan(out[i]) else out[i]
            out[i] = value
            is_valid &= (low <= value) & (value <= high)
    return is_valid


@routine(_COMPUTE_SIGNATURE, calls=(fill_tile, multiply_tile))
def compute_eta(program: Array, empty_job: Array, coef: Array, tile: Array, index: Array, row_count: int) -> None:
    """Set the ETA slot to Φ·coef, from the inputs in the tile."""
    for i in range(row_count):
        tile[ETA, i] = 0.0
    call_fill(FILL_TILE, (program, empty_job, tile, index, 0, row_count))
    call_multiply(MULTIPLY_TILE, (program, empty_job, coef, tile, index, ETA, row_count))


READ_INPUTS = read_inputs.slot
COMPUTE_ETA = compute_eta.slot


@routine(
    types.boolean(Buffer, Vector, _INPUT_MATRIX, Vector),
    calls=(read_inputs, compute_eta),
    from_python=True,
    allocates=True,
)
def predict(program: Array, coef: Array, x: Array, out: Array) -> bool:
    """Write Φ·coef for `x`, of shape (n, columns), to `out`. Return False if any row is invalid."""
    slot_size = 1 if len(x) == 1 else _TILE_ROW_COUNT + PAD
    tile_shape = (get_shape(program)[0].slot_count, slot_size)
    empty_job = EMPTY_JOB.copy()  # Numba types a global array as read-only
    tile = np.empty(tile_shape)
    index = np.empty(tile_shape, np.int32)
    for first_row in range(0, len(x), _TILE_ROW_COUNT):
        row_count = min(_TILE_ROW_COUNT, len(x) - first_row)
        if not call_read_inputs(READ_INPUTS, (program, x, tile, first_row, row_count)):
            return False
        call_compute_eta(COMPUTE_ETA, (program, empty_job, coef, tile, index, row_count))
        tile_out = out[first_row:]
        for i in range(row_count):
            tile_out[i] = tile[ETA, i]
    return True
