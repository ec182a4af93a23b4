"""The validating pass: each column's range and weighted sum, and a fingerprint of the rows."""

import numpy as np
from numpy import ndarray as Array

from .elementary import as_bits, as_float
from .runtime.compiler import inlined, inlined_sum, prefer_wide_vectors, routine
from .runtime.records import FLOAT64, HEADER, OFFSET, PAD, TARGET, WEIGHT, WORKER, get_arguments, get_columns, view
from .tile import LOAD_COLUMN, call_load, load_column, reset_weight_and_offset

_MAGNITUDE_MASK = 0x7FFFFFFFFFFFFFFF
_HASH_MULTIPLIER = 0x2545F4914F6CDD1D  # odd, so that multiplying by it loses no bits


@inlined
def _to_sort_key(bits: int) -> int:
    """Map a float's bits to an integer that sorts like its value, with NaN at either end. It is its own inverse."""
    return bits ^ ((bits >> 63) & _MAGNITUDE_MASK)


@inlined
def _hash_bits(bits: int) -> int:
    return (bits ^ (bits >> 32)) * _HASH_MULTIPLIER


@inlined_sum
def _update_statistics(x: Array, sample_weight: Array, statistics: Array, row_count: int) -> None:
    """Update (minimum, maximum, weighted sum) in `statistics`. Unlike floats, integer keys vectorise and keep NaN."""
    min_key = _to_sort_key(as_bits(statistics[0]))
    max_key = _to_sort_key(as_bits(statistics[1]))
    total = 0.0
    for i in range(row_count):
        key = _to_sort_key(as_bits(x[i]))
        min_key = key if key < min_key else min_key
        max_key = key if key > max_key else max_key
        total = total + x[i] * sample_weight[i]
    statistics[0] = as_float(_to_sort_key(min_key))
    statistics[1] = as_float(_to_sort_key(max_key))
    statistics[2] += total


@routine(WORKER, calls=(load_column,))
def scan_columns(
    program: Array, job: Array, vectors: Array, tile: Array, index: Array, accumulator: Array, start: int, stop: int
) -> None:
    """Accumulate the fingerprint's bits in entry 0, and after the header (minimum, maximum, sum) of each column.

    The sample weights must be the job's first column, and vectors[0] must be ones, against which they are summed.
    The fingerprint is a sum over rows, so it depends neither on their order nor on the boundaries of the chunks.
    """
    prefer_wide_vectors()
    columns = get_columns(job)
    has_fingerprint = get_arguments(job)[0].with_value
    tile_row_count = tile.shape[1] - PAD
    row_hashes = view(tile[OFFSET].ctypes.data, tile_row_count, np.int64)
    fingerprint = as_bits(accumulator[0])
    reset_weight_and_offset(tile)
    for first_row in range(start, stop, tile_row_count):
        row_count = min(tile_row_count, stop - first_row)
        for c in range(columns.size):
            column = columns[c]
            is_weight = column.slot == WEIGHT
            address = column.address + 8 * first_row
            if is_weight or column.dtype != FLOAT64 or column.stride != 8:  # other columns are read without a copy
                out = tile[WEIGHT if is_weight else TARGET]
                call_load(
                    LOAD_COLUMN, (column.address, column.stride, column.dtype, out, out[:0], first_row, row_count)
                )
                address = np.int64(out.ctypes.data)
            x = view(address, row_count, np.float64)
            sample_weight = vectors[0] if is_weight else tile[WEIGHT]
            _update_statistics(x, sample_weight, accumulator[HEADER + 3 * c :], row_count)
            if has_fingerprint:
                for i in range(row_count):
                    row_hashes[i] = _hash_bits(row_hashes[i] + as_bits(x[i]) + c)
        if has_fingerprint:
            for i in range(row_count):
                fingerprint += _hash_bits(row_hashes[i])
                row_hashes[i] = 0
    accumulator[0] = as_float(fingerprint)
