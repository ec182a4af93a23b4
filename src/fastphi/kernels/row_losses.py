"""The worker that evaluates a loss of several predictors, given each row's η. It reads no program."""

import numpy as np
from numpy import ndarray as Array

from .losses import EXTRA_SCRATCH_SLOT_COUNT, get_gradient_slot
from .runtime.compiler import prefer_wide_vectors, routine
from .runtime.records import ETA, LOSS, PAD, WORK, WORKER, call_loss, get_arguments, get_columns, view
from .tile import LOAD_COLUMN, call_load, clear_slots, copy_slot, load_column, reset_weight_and_offset


def count_slots(predictor_count: int, derivative_count: int) -> int:
    """Count the tile's slots: the fixed ones, η, the derivatives, and scratch."""
    return ETA + predictor_count + derivative_count + predictor_count + EXTRA_SCRATCH_SLOT_COUNT


@routine(WORKER, calls=(load_column,))
def run_row_loss_pass(
    program: Array, job: Array, vectors: Array, tile: Array, index: Array, accumulator: Array, start: int, stop: int
) -> None:
    """Sum the loss, and write each row's derivatives to the job's output.

    The job's columns include the K predictors. The output has shape (derivative_count, n).
    """
    prefer_wide_vectors()
    arguments = get_arguments(job)[0]
    columns = get_columns(job)
    tile_row_count = tile.shape[1] - PAD
    no_row_indices = tile[WORK][:0]
    first_derivative_slot = get_gradient_slot(arguments.predictor_count, 0)
    derivative_count = arguments.derivative_count
    reset_weight_and_offset(tile)
    clear_slots(tile, first_derivative_slot, first_derivative_slot + derivative_count)
    for first_row in range(start, stop, tile_row_count):
        row_count = min(tile_row_count, stop - first_row)
        for c in range(columns.size):
            column = columns[c]
            out = tile[column.slot]
            call_load(
                LOAD_COLUMN, (column.address, column.stride, column.dtype, out, no_row_indices, first_row, row_count)
            )
        accumulator[LOSS] += call_loss(arguments.loss, (job, tile, row_count))
        for k in range(derivative_count):
            address = arguments.output + k * arguments.output_stride + 8 * first_row
            copy_slot(view(address, row_count, np.float64), tile[first_derivative_slot + k], row_count)
