"""Write tiles out as a design matrix, dense or in CSR form, with the features in the user's order."""

import numpy as np
from numpy import ndarray as Array

from .runtime.compiler import inlined, prefer_wide_vectors, routine
from .runtime.records import FLOAT32, LANES, PAD, WORKER, get_arguments, get_positions, get_shape, get_terms, view
from .runtime.simd import copy_transposed_4, copy_transposed_8
from .tile import FILL_TILE, call_fill, fill_tile


@inlined
def _write_tile(program: Array, tile: Array, index: Array, out: Array, feature_count: int, row_count: int) -> None:
    """Write the tile's features to `out`, a flattened matrix of shape (row_count, feature_count)."""
    shape = get_shape(program)[0]
    terms = get_terms(program)
    positions = get_positions(program)
    stride = tile.shape[1]
    if shape.feature_count > shape.dense_count:  # local terms write only their non-zero values
        for k in range(out.size):
            out[k] = 0.0

    j = 0
    while j < shape.dense_count:
        # A run of features that are adjacent in `out` is copied in square blocks, of which the last may overlap.
        run_offset = (shape.first_dense_slot + j) * stride
        run_length = 1
        while j + run_length < shape.dense_count and positions[j + run_length] == positions[j] + run_length:
            run_length += 1
        block_size = LANES if run_length >= LANES else 4
        blocked_row_count = row_count - row_count % block_size if run_length >= 4 else 0
        if blocked_row_count:
            for block in range(0, run_length, block_size):
                block_start = min(block, run_length - block_size)
                column = positions[j] + block_start
                tile_offset = run_offset + block_start * stride
                if block_size == LANES:
                    for i in range(0, blocked_row_count, LANES):
                        out_offset = i * feature_count + column
                        copy_transposed_8((out, out_offset, feature_count, tile, tile_offset + i, stride))
                else:
                    for i in range(0, blocked_row_count, 4):
                        out_offset = i * feature_count + column
                        copy_transposed_4((out, out_offset, feature_count, tile, tile_offset + i, stride))
        for k in range(j, j + run_length):
            values = tile[shape.first_dense_slot + k]
            column = positions[k]
            for i in range(blocked_row_count, row_count):
                out[np.uint64(i * feature_count + column)] = values[np.uint64(i)]
        j += run_length

    for t in range(terms.size):
        term = terms[t]
        columns = positions[term.feature :]
        if term.run_length:
            for slot in range(term.slot, term.slot + term.width):
                values, features = tile[slot], index[slot]
                for i in range(row_count):
                    out[np.uint64(i * feature_count + columns[np.uint32(features[i])])] = values[i]


@routine(WORKER, calls=(fill_tile,))
def write_dense(
    program: Array, job: Array, vectors: Array, tile: Array, index: Array, accumulator: Array, start: int, stop: int
) -> None:
    """Write the rows from `start` to `stop` of Φ to the job's output, a C-ordered matrix of float64 or float32."""
    prefer_wide_vectors()
    arguments = get_arguments(job)[0]
    tile_row_count = tile.shape[1] - PAD
    feature_count = get_shape(program)[0].feature_count
    for first_row in range(start, stop, tile_row_count):
        row_count = min(tile_row_count, stop - first_row)
        call_fill(FILL_TILE, (program, job, tile, index, first_row, row_count))
        address = arguments.output + first_row * arguments.output_stride
        size = row_count * feature_count
        if arguments.output_dtype == FLOAT32:
            _write_tile(program, tile, index, view(address, size, np.float32), feature_count, row_count)
        else:
            _write_tile(program, tile, index, view(address, size, np.float64), feature_count, row_count)


@routine(WORKER, calls=(fill_tile,))
def write_sparse(
    program: Array, job: Array, vectors: Array, tile: Array, index: Array, accumulator: Array, start: int, stop: int
) -> None:
    """Write float64 values to the job's output, and int32 column indices to its second: equally many per row."""
    arguments = get_arguments(job)[0]
    shape = get_shape(program)[0]
    terms = get_terms(program)
    tile_row_count = tile.shape[1] - PAD
    entries_per_row = shape.slot_count - shape.first_local_slot
    for first_row in range(start, stop, tile_row_count):
        row_count = min(tile_row_count, stop - first_row)
        call_fill(FILL_TILE, (program, job, tile, index, first_row, row_count))
        size = row_count * entries_per_row
        out_values = view(arguments.output + 8 * first_row * entries_per_row, size, np.float64)
        out_columns = view(arguments.second_output + 4 * first_row * entries_per_row, size, np.int32)
        entry = 0
        for t in range(terms.size):
            term = terms[t]
            positions = get_positions(program)[term.feature :]
            is_local = term.run_length != 0
            for j in range(term.width):
                values, features = tile[term.slot + j], index[term.slot + j]
                for i in range(row_count):
                    offset = np.uint64(i * entries_per_row + entry)
                    value = values[i]
                    column = positions[np.uint32(features[i] if is_local else j)]
                    out_values[offset] = value
                    out_columns[offset] = column
                entry += 1
