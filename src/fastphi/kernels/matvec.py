"""The worker for passes whose cost is linear in the number of features: products with Φ or Φᵀ, and a loss of one η."""

import numpy as np
from numpy import ndarray as Array

from .losses import EVALUATE_LINKED_LOSS, evaluate_linked_loss
from .runtime.compiler import inlined, inlined_sum, prefer_wide_vectors, routine
from .runtime.records import (
    ETA,
    HEADER,
    LOSS,
    OFFSET,
    PAD,
    PEARSON_CHI2,
    ROW_GRADIENT,
    ROW_HESSIAN,
    TARGET,
    WEIGHT,
    WORKER,
    call_loss,
    get_arguments,
    get_shape,
    get_targets,
    get_terms,
    view,
)
from .tile import (
    FILL_TILE,
    LOAD_COLUMN,
    MULTIPLY_TILE,
    MULTIPLY_TRANSPOSED_TILE,
    call_fill,
    call_load,
    call_multiply,
    clear_slots,
    copy_slot,
    fill_tile,
    multiply_tile,
    multiply_transposed_tile,
    reset_weight_and_offset,
    scale_slot,
    update_min_row_hessian,
)

# The modes. From VALUE on, each sums the loss at η = offset + Φ·vectors[0]; g and h are its derivatives for each row.
# "Totals" follow the accumulator's header, and each has the length of a row of `vectors`.
(
    MATVEC,  # output[k] = offset + Φ·vectors[k]
    TRANSPOSE,  # totals[k] = Φᵀ·(weight·targets[k])
    SQUARED_TRANSPOSE,  # the same, with each entry of Φ squared
    VALUE,
    ROW_DERIVATIVES,  # output = (g, h)
    GRADIENT,  # totals = Φᵀ·g
    HESSIAN_PRODUCT,  # totals = Φᵀ·diag(h)·Φ·vectors[1]
    HESSIAN_DIAGONAL,  # totals = the diagonal of Φᵀ·diag(h)·Φ
    MOMENTS,  # totals = Φᵀ·g, then each table cell's Σ h·u⁰ … Σ h·u⁷, then its Σ h·u⁸ … Σ h·u¹⁵; also Σ g²/h
) = range(9)


@inlined
def _write_output(job: Array, output_index: int, values: Array, first_row: int, row_count: int) -> None:
    arguments = get_arguments(job)[0]
    address = arguments.output + output_index * arguments.output_stride + 8 * first_row
    copy_slot(view(address, row_count, np.float64), values, row_count)


@inlined
def _square_features(program: Array, tile: Array, row_count: int) -> None:
    shape = get_shape(program)[0]
    for slot in range(shape.first_local_slot, shape.slot_count):
        scale_slot(tile[slot], tile[slot], row_count)


@inlined_sum
def _sum_pearson_chi2(gradient: Array, hessian: Array, row_count: int) -> float:
    total = 0.0
    for i in range(row_count):
        total += gradient[i] * (gradient[i] / hessian[i] if hessian[i] > 0.0 else 0.0)
    return total


@routine(WORKER, calls=(fill_tile, multiply_tile, multiply_transposed_tile, evaluate_linked_loss))
def run_matvec_pass(
    program: Array, job: Array, vectors: Array, tile: Array, index: Array, accumulator: Array, start: int, stop: int
) -> None:
    """Fill each tile once, and apply the job's mode to it."""
    prefer_wide_vectors()
    arguments = get_arguments(job)[0]
    mode = arguments.mode
    targets = get_targets(job)
    tile_row_count = tile.shape[1] - PAD
    eta, gradient, hessian = tile[ETA], tile[ROW_GRADIENT], tile[ROW_HESSIAN]
    totals = accumulator[HEADER:]
    length = vectors.shape[1]
    reset_weight_and_offset(tile)
    for first_row in range(start, stop, tile_row_count):
        row_count = min(tile_row_count, stop - first_row)
        call_fill(FILL_TILE, (program, job, tile, index, first_row, row_count))

        if mode == MATVEC:
            if not arguments.with_offset:
                clear_slots(tile, OFFSET, OFFSET + 1)
            for k in range(len(vectors)):
                copy_slot(eta, tile[OFFSET], row_count)
                call_multiply(MULTIPLY_TILE, (program, job, vectors[k], tile, index, ETA, row_count))
                _write_output(job, k, eta, first_row, row_count)
            continue

        if mode < VALUE:
            if mode == SQUARED_TRANSPOSE:
                _square_features(program, tile, row_count)
            for k in range(targets.size):
                target = targets[k]
                call_load(
                    LOAD_COLUMN,
                    (target.address, target.stride, target.dtype, tile[TARGET], eta[:0], first_row, row_count),
                )
                if arguments.with_weight:
                    scale_slot(tile[TARGET], tile[WEIGHT], row_count)
                out = totals[k * length :]
                call_multiply(MULTIPLY_TRANSPOSED_TILE, (program, job, out, tile, index, TARGET, row_count))
            continue

        copy_slot(eta, tile[OFFSET], row_count)
        call_multiply(MULTIPLY_TILE, (program, job, vectors[0], tile, index, ETA, row_count))
        accumulator[LOSS] += call_loss(EVALUATE_LINKED_LOSS, (job, tile, row_count))
        factor_slot = ROW_GRADIENT
        if mode == ROW_DERIVATIVES:
            _write_output(job, 0, gradient, first_row, row_count)
            _write_output(job, 1, hessian, first_row, row_count)
        elif mode == HESSIAN_PRODUCT:
            clear_slots(tile, ROW_GRADIENT, ROW_GRADIENT + 1)
            call_multiply(MULTIPLY_TILE, (program, job, vectors[1], tile, index, ROW_GRADIENT, row_count))
            scale_slot(gradient, hessian, row_count)
        elif mode == HESSIAN_DIAGONAL:
            _square_features(program, tile, row_count)
            factor_slot = ROW_HESSIAN
        if mode >= GRADIENT:
            call_multiply(MULTIPLY_TRANSPOSED_TILE, (program, job, totals, tile, index, factor_slot, row_count))
        if mode == MOMENTS:  # the last term must have the only lookup table
            update_min_row_hessian(accumulator, hessian, row_count)
            accumulator[PEARSON_CHI2] += _sum_pearson_chi2(gradient, hessian, row_count)
            low_moments, high_moments = totals[length:], totals[2 * length :]
            call_multiply(MULTIPLY_TRANSPOSED_TILE, (program, job, low_moments, tile, index, ROW_HESSIAN, row_count))
            u = tile[get_terms(program)[-1].cell_slot]  # each row's coordinate within its cell
            for i in range(row_count):
                fourth_power = (u[i] * u[i]) * (u[i] * u[i])
                hessian[i] *= fourth_power * fourth_power
            call_multiply(MULTIPLY_TRANSPOSED_TILE, (program, job, high_moments, tile, index, ROW_HESSIAN, row_count))
