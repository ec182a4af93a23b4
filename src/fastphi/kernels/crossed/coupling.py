"""The workers that add B = Zᵀ·diag(w)·X to an array in place, where Φ = [X, Z] and Z has the grouped features.

Only the non-zero values of X and Z are multiplied. Two blocks of rows would write to the same entries, so a launch must
have one block. In the job:

- `mode` is the number of terms in X.
- `output` is B, with `row_count` rows that are `output_stride` bytes apart.
- The first target has the row of B for each grouped feature, as int32. It is read only if B omits some features.
"""

import numpy as np
from numpy import ndarray as Array

from ..gram import ROW_HESSIAN_FLOOR
from ..losses import EVALUATE_LINKED_LOSS, evaluate_linked_loss
from ..runtime.compiler import inlined, inlined_sum, prefer_wide_vectors, routine
from ..runtime.records import (
    ETA,
    HEADER,
    LANES,
    LOSS,
    OFFSET,
    PAD,
    ROW_GRADIENT,
    ROW_HESSIAN,
    ROW_INDEX,
    TARGET,
    WORK,
    WORKER,
    call_loss,
    get_arguments,
    get_shape,
    get_targets,
    get_terms,
    view,
)
from ..tile import (
    FILL_TILE,
    LOAD_COLUMN,
    MULTIPLY_TILE,
    MULTIPLY_TRANSPOSED_TILE,
    call_fill,
    call_load,
    call_multiply,
    copy_slot,
    fill_tile,
    multiply_tile,
    multiply_transposed_tile,
    reset_weight_and_offset,
    update_min_row_hessian,
)
from .prefetch import prefetch


@inlined
def _add_scaled_rows(
    program: Array, stop_slot: int, tile: Array, index: Array, out: Array, stride: int, row_count: int
) -> None:
    """For each row i, add tile[WORK, i] times its features of X to row index[ROW_INDEX, i] of `out`.

    The local slots of X end at `stop_slot`, and `index` has their columns in `out`.
    """
    shape = get_shape(program)[0]
    first_local_slot, first_dense_slot, dense_count = shape.first_local_slot, shape.first_dense_slot, shape.dense_count
    factors, rows = tile[WORK], index[ROW_INDEX]
    for i in range(row_count if stop_slot > first_local_slot else 0):
        # The rows of B are seldom in the cache. A slot's padding allows for this distance.
        later_start = rows[np.uint64(i + PAD)] * stride
        for offset in range(0, stride + LANES - 1, LANES):
            prefetch((out, later_start + min(offset, stride - 1)))
        start = rows[i] * stride
        factor = factors[i]
        for slot in range(first_local_slot, stop_slot):
            out[np.uint64(start + index[np.uint64(slot), i])] += factor * tile[np.uint64(slot), i]
    for j in range(dense_count):  # there are usually few, so the loop over the rows is the inner one
        values = tile[first_dense_slot + j]
        for i in range(row_count):
            out[np.uint64(rows[i] * stride + j)] += factors[i] * values[i]


@inlined
def _add_tile_coupling(program: Array, job: Array, tile: Array, index: Array, weights: Array, row_count: int) -> None:
    """Add the tile's part of B. This overwrites the feature indices of X."""
    arguments = get_arguments(job)[0]
    terms = get_terms(program)
    ungrouped_count = terms[arguments.mode].feature
    grouped_count = get_shape(program)[0].feature_count - ungrouped_count
    stride = arguments.output_stride // 8
    out = view(arguments.output, arguments.row_count * stride, np.float64)
    row_by_feature = view(get_targets(job)[0].address, grouped_count, np.int32)
    for t in range(arguments.mode):
        term = terms[t]
        first_feature = term.feature
        for slot in range(term.slot, term.slot + term.width if term.run_length else 0):
            features = index[slot]
            for i in range(row_count):
                features[i] += first_feature
    stop_slot = terms[arguments.mode].slot
    factors, rows = tile[WORK], index[ROW_INDEX]
    for t in range(arguments.mode, terms.size):
        term = terms[t]
        first_feature = term.feature - ungrouped_count
        for slot in range(term.slot, term.slot + term.width):
            values, features = tile[slot], index[slot]
            for i in range(row_count):
                factors[i] = weights[i] * values[i]
                rows[i] = first_feature + features[i]
            if arguments.row_count < grouped_count:
                for i in range(row_count):
                    rows[i] = row_by_feature[np.uint32(rows[i])]
            _add_scaled_rows(program, stop_slot, tile, index, out, stride, row_count)


@routine(WORKER, calls=(fill_tile,))
def run_weighted_coupling_pass(
    program: Array, job: Array, vectors: Array, tile: Array, index: Array, accumulator: Array, start: int, stop: int
) -> None:
    """Add B for the weights in the TARGET slot, which may have any sign."""
    prefer_wide_vectors()
    tile_row_count = tile.shape[1] - PAD
    for first_row in range(start, stop, tile_row_count):
        row_count = min(tile_row_count, stop - first_row)
        call_fill(FILL_TILE, (program, job, tile, index, first_row, row_count))
        _add_tile_coupling(program, job, tile, index, tile[TARGET], row_count)


@inlined_sum
def _sum_pearson_chi2(gradient: Array, hessian: Array, row_count: int) -> float:
    total = 0.0
    for i in range(row_count):
        total += gradient[i] * (gradient[i] / hessian[i])
    return total


@routine(WORKER, calls=(fill_tile, multiply_tile, multiply_transposed_tile, evaluate_linked_loss))
def run_loss_coupling_pass(
    program: Array, job: Array, vectors: Array, tile: Array, index: Array, accumulator: Array, start: int, stop: int
) -> None:
    """Sum a loss, add B for its second derivatives h, and write h to the job's second output.

    Each target after the first is a column of y, with its coefficients in a row of `vectors`. They must all have the
    same h. After its header, the accumulator has for each one the gradient, and then Pearson's statistic Σ g²/h.
    """
    prefer_wide_vectors()
    targets = get_targets(job)[1:]
    feature_count = vectors.shape[1]
    tile_row_count = tile.shape[1] - PAD
    eta, gradient, hessian, weights = tile[ETA], tile[ROW_GRADIENT], tile[ROW_HESSIAN], tile[ETA]
    reset_weight_and_offset(tile)
    for first_row in range(start, stop, tile_row_count):
        row_count = min(tile_row_count, stop - first_row)
        call_fill(FILL_TILE, (program, job, tile, index, first_row, row_count))
        for k in range(targets.size):
            target = targets[k]
            call_load(
                LOAD_COLUMN, (target.address, target.stride, target.dtype, tile[TARGET], eta[:0], first_row, row_count)
            )
            copy_slot(eta, tile[OFFSET], row_count)
            call_multiply(MULTIPLY_TILE, (program, job, vectors[k], tile, index, ETA, row_count))
            accumulator[LOSS] += call_loss(EVALUATE_LINKED_LOSS, (job, tile, row_count))
            for i in range(row_count):  # η is no longer needed, so the weights take its slot
                weights[i] = ROW_HESSIAN_FLOOR if hessian[i] < ROW_HESSIAN_FLOOR else hessian[i]
            totals = accumulator[HEADER + k * (feature_count + 1) :]
            call_multiply(MULTIPLY_TRANSPOSED_TILE, (program, job, totals, tile, index, ROW_GRADIENT, row_count))
            totals[feature_count] += _sum_pearson_chi2(gradient, weights, row_count)
        update_min_row_hessian(accumulator, hessian, row_count)
        copy_slot(view(get_arguments(job)[0].second_output + 8 * first_row, row_count, np.float64), weights, row_count)
        _add_tile_coupling(program, job, tile, index, weights, row_count)
