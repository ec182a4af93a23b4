"""The workers that sum Gram matrices Φᵀ·diag(w)·Φ, as (√w·Φ)ᵀ·(√w·Φ). `gram_products` defines their accumulators."""

import math

from numba import types
from numpy import ndarray as Array

from .gram_products import (
    add_dense_products,
    add_local_products,
    add_tile_products,
    count_buffer_slots,
    pad_dense_count,
)
from .losses import EVALUATE_LINKED_LOSS, evaluate_linked_loss
from .runtime.compiler import prefer_wide_vectors, routine
from .runtime.records import (
    ETA,
    HEADER,
    LANES,
    LOSS,
    OFFSET,
    PAD,
    ROW_GRADIENT,
    ROW_HESSIAN,
    TARGET,
    WORK,
    WORKER,
    Int,
    Matrix,
    call_loss,
    get_arguments,
    get_groups,
    get_shape,
    get_targets,
)
from .tile import (
    FILL_TILE,
    LOAD_COLUMN,
    MULTIPLY_TILE,
    call_fill,
    call_load,
    call_multiply,
    clear_slots,
    copy_slot,
    fill_tile,
    multiply_tile,
    reset_weight_and_offset,
    scale_slot,
    update_min_row_hessian,
)

ROW_HESSIAN_FLOOR = 1e-200  # keeps gradient/√hessian finite

# Bits of the job's mode, above those of `gram_products`.
CONSTANT_ETA = 8  # every coefficient but the first is 0, and the first is the intercept or 0
UNIT_HESSIAN = 16  # every row's Hessian is 1


@routine(WORKER, calls=(fill_tile, multiply_tile, evaluate_linked_loss, add_dense_products, add_local_products))
def run_loss_gram_pass(
    program: Array, job: Array, vectors: Array, tile: Array, index: Array, accumulator: Array, start: int, stop: int
) -> None:
    """Sum the loss and the Gram matrix of [√h·Φ, g/√h], where g and h are the loss's derivatives for each row.

    That matrix holds the Hessian Φᵀ·diag(h)·Φ, the gradient Φᵀ·g and Pearson's statistic Σ g²/h. Each of the job's
    targets has its coefficients in a row of `vectors`, and its own column g/√h. They must all have the same h.
    """
    prefer_wide_vectors()
    mode = get_arguments(job)[0].mode
    shape = get_shape(program)[0]
    targets = get_targets(job)
    tile_row_count = tile.shape[1] - PAD
    eta, gradient, hessian, row_scale = tile[ETA], tile[ROW_GRADIENT], tile[ROW_HESSIAN], tile[WORK]
    dense_slot_count = shape.dense_count + targets.size
    buffer_slot = shape.first_dense_slot + pad_dense_count(dense_slot_count)
    scratch = tile[buffer_slot + count_buffer_slots(mode, get_groups(program).size) :]
    totals = accumulator[HEADER:]
    reset_weight_and_offset(tile)
    clear_slots(tile, shape.slot_count + targets.size, buffer_slot)
    clear_slots(scratch, 0, len(scratch))
    buffered_count = 0
    for first_row in range(start, stop, tile_row_count):
        row_count = min(tile_row_count, stop - first_row)
        call_fill(FILL_TILE, (program, job, tile, index, first_row, row_count))
        for k in range(targets.size):
            target = targets[k]
            call_load(
                LOAD_COLUMN, (target.address, target.stride, target.dtype, tile[TARGET], eta[:0], first_row, row_count)
            )
            copy_slot(eta, tile[OFFSET], row_count)
            if mode & CONSTANT_ETA:
                intercept = vectors[k, 0]
                for i in range(row_count):
                    eta[i] += intercept
            else:
                call_multiply(MULTIPLY_TILE, (program, job, vectors[k], tile, index, ETA, row_count))
            accumulator[LOSS] += call_loss(EVALUATE_LINKED_LOSS, (job, tile, row_count))
            residual = tile[shape.slot_count + k]
            if mode & UNIT_HESSIAN:
                copy_slot(residual, gradient, row_count)
                continue
            for i in range(row_count):
                row_scale[i] = math.sqrt(ROW_HESSIAN_FLOOR if hessian[i] < ROW_HESSIAN_FLOOR else hessian[i])
                residual[i] = gradient[i] / row_scale[i]
        update_min_row_hessian(accumulator, hessian, row_count)
        if not mode & UNIT_HESSIAN:
            for slot in range(shape.first_local_slot, shape.slot_count):
                scale_slot(tile[slot], row_scale, row_count)
        is_last_tile = first_row + row_count == stop
        buffered_count = add_tile_products(
            program, mode, dense_slot_count, tile, index, scratch, totals, row_count, buffered_count, is_last_tile
        )


@routine(WORKER, calls=(fill_tile, add_dense_products, add_local_products))
def run_weighted_gram_pass(
    program: Array, job: Array, vectors: Array, tile: Array, index: Array, accumulator: Array, start: int, stop: int
) -> None:
    """Sum Φᵀ·diag(max(sign·w, 0))·Φ for each of the job's targets w, filling each tile once for all of them.

    The sign is `vectors[0, 0]`. With several targets, a copy of the unscaled features follows the tile's buffer slots.
    The remaining slots, and the accumulator after its header, are divided equally among the targets.
    """
    prefer_wide_vectors()
    mode = get_arguments(job)[0].mode
    shape = get_shape(program)[0]
    weights = get_targets(job)
    sign = vectors[0, 0]
    tile_row_count = tile.shape[1] - PAD
    row_scale = tile[WORK]
    dense_slot_count = max(shape.dense_count, 1)  # `outer` needs one, if only of zeros
    feature_slot_count = shape.slot_count - shape.first_local_slot
    buffer_slot = shape.first_dense_slot + pad_dense_count(dense_slot_count)
    unscaled = tile[buffer_slot + count_buffer_slots(mode, get_groups(program).size) :]
    copy_count = feature_slot_count if weights.size > 1 else 0
    all_scratch = unscaled[copy_count:]
    scratch_slot_count = len(all_scratch) // weights.size
    totals_size = (accumulator.size - HEADER) // weights.size
    clear_slots(tile, shape.slot_count, buffer_slot)
    clear_slots(all_scratch, 0, len(all_scratch))
    buffered_count = next_buffered_count = 0
    for first_row in range(start, stop, tile_row_count):
        row_count = min(tile_row_count, stop - first_row)
        is_last_tile = first_row + row_count == stop
        call_fill(FILL_TILE, (program, job, tile, index, first_row, row_count))
        for j in range(copy_count):
            copy_slot(unscaled[j], tile[shape.first_local_slot + j], row_count)
        for k in range(weights.size):
            weight = weights[k]
            call_load(
                LOAD_COLUMN,
                (weight.address, weight.stride, weight.dtype, row_scale, row_scale[:0], first_row, row_count),
            )
            for i in range(row_count):
                signed_weight = sign * row_scale[i]
                row_scale[i] = math.sqrt(0.0 if signed_weight < 0.0 else signed_weight)  # NaN propagates
            for j in range(feature_slot_count):
                out = tile[shape.first_local_slot + j]
                if k == 0:
                    scale_slot(out, row_scale, row_count)
                    continue
                source = unscaled[j]
                for i in range(row_count):
                    out[i] = source[i] * row_scale[i]
            scratch = all_scratch[k * scratch_slot_count :]
            totals = accumulator[HEADER + k * totals_size :]
            next_buffered_count = add_tile_products(
                program, mode, dense_slot_count, tile, index, scratch, totals, row_count, buffered_count, is_last_tile
            )
        buffered_count = next_buffered_count


@routine(types.void(Matrix, Matrix, Int), from_python=True)
def mirror_triangle(lower: Array, out: Array, size: int) -> None:
    """Copy the lower triangle of `lower[:size, :size]` to both sides of the diagonal of `out`."""
    for first_column in range(0, size, LANES):
        for i in range(first_column, size):
            for j in range(first_column, min(first_column + LANES, i + 1)):
                out[i, j] = out[j, i] = lower[i, j]
