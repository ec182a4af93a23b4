"""The least-squares gradient of a polynomial model in double-double arithmetic (about 32 digits).

A number is an unevaluated sum (high, low) of two floats: Dekker (1971), "A floating-point technique for extending the
available precision". The tile has twice the usual slots, and the low part of slot k is in slot k + low_offset.
"""

from numpy import ndarray as Array

from .elementary import fma
from .formulas import ABSENT, FROM_INPUT, OPERATION_SIZE, fill_ones, get_operand_slot
from .runtime.compiler import inlined_unfused, prefer_wide_vectors, routine
from .runtime.records import (
    ETA,
    HEADER,
    LOSS,
    OFFSET,
    PAD,
    ROW_GRADIENT,
    TARGET,
    WEIGHT,
    WORKER,
    get_columns,
    get_parameters,
    get_shape,
    get_steps,
)
from .tile import LOAD_COLUMN, call_load, load_column, reset_weight_and_offset

DoubleDouble = tuple[float, float]
_FILL_ONES = fill_ones.slot


@inlined_unfused
def _add(a: float, a_low: float, b: float, b_low: float) -> DoubleDouble:
    """Add by Knuth's two-sum, and renormalise."""
    total = a + b
    b_rounded = total - a
    error = (a - (total - b_rounded)) + (b - b_rounded) + (a_low + b_low)
    high = total + error
    return high, error - (high - total)


@inlined_unfused
def _multiply(a: float, a_low: float, b: float, b_low: float) -> DoubleDouble:
    product = a * b
    return product, fma(a, b, -product) + (a * b_low + a_low * b)


@inlined_unfused
def _fill_polynomial(
    operations: Array, tile: Array, input_slot: int, out_slot: int, scratch_slot: int, row_count: int
) -> None:
    """Compute `formulas.fill_polynomial` in double-double arithmetic."""
    low_offset = tile.shape[0] // 2
    for k in range(0, operations.size, OPERATION_SIZE):
        slot = get_operand_slot(operations[k], out_slot, scratch_slot)
        alpha, beta, gamma = operations[k + 4], operations[k + 5], operations[k + 6]
        out, out_low = tile[slot], tile[slot + low_offset]
        if operations[k + 2] == FROM_INPUT:
            x = tile[input_slot + int(operations[k + 1])]
            for i in range(row_count):
                high, low = _add(x[i], 0.0, -beta, 0.0)
                out[i], out_low[i] = _multiply(high, low, alpha, 0.0)
            continue
        a = get_operand_slot(operations[k + 1], out_slot, scratch_slot)
        b = get_operand_slot(operations[k + 2], out_slot, scratch_slot)
        # Without an operand c, γ is 0, so any finite slot serves.
        c = a if operations[k + 3] == ABSENT else get_operand_slot(operations[k + 3], out_slot, scratch_slot)
        for i in range(row_count):
            high, low = _multiply(tile[a, i], tile[a + low_offset, i], tile[b, i], tile[b + low_offset, i])
            high, low = _multiply(high, low, alpha, 0.0)
            addend, addend_low = _multiply(tile[c, i], tile[c + low_offset, i], -gamma, 0.0)
            high, low = _add(high, low, addend, addend_low)
            out[i], out_low[i] = _add(high, low, -beta, 0.0)


@inlined_unfused
def _sum_pairwise(values: Array, values_low: Array, count: int) -> None:
    """Sum the first `count` values into the first. Adding the second half to the first vectorises."""
    while count > 1:
        half_count = count // 2
        upper, upper_low = values[count - half_count :], values_low[count - half_count :]
        for i in range(half_count):
            values[i], values_low[i] = _add(values[i], values_low[i], upper[i], upper_low[i])
        count -= half_count


@routine(WORKER, calls=(load_column,), fastmath=False)
def compute_gradient(
    program: Array, job: Array, vectors: Array, tile: Array, index: Array, accumulator: Array, start: int, stop: int
) -> None:
    """Accumulate ½·Σ w·r² and Φᵀ(w·r), where r = Φ·coef + offset − y and w is the sample weight.

    `vectors` has shape (2, features): the high and low parts of coef. After the header, `accumulator` has a (high,
    low) pair for each feature.
    """
    prefer_wide_vectors()
    shape = get_shape(program)[0]
    steps = get_steps(program)
    columns = get_columns(job)
    tile_row_count = tile.shape[1] - PAD
    low_offset = tile.shape[0] // 2
    residual, residual_low = tile[ETA], tile[ETA + low_offset]
    row_gradient, row_gradient_low = tile[ROW_GRADIENT], tile[ROW_GRADIENT + low_offset]
    no_row_order = residual[:0]
    reset_weight_and_offset(tile)
    for first_row in range(start, stop, tile_row_count):
        row_count = min(tile_row_count, stop - first_row)
        for c in range(columns.size):
            column = columns[c]
            out = tile[column.slot]
            call_load(
                LOAD_COLUMN, (column.address, column.stride, column.dtype, out, no_row_order, first_row, row_count)
            )
        for s in range(steps.size):
            step = steps[s]
            operations = get_parameters(program)[step.start : step.stop]
            _fill_polynomial(operations, tile, step.source, step.slot, shape.scratch_slot, row_count)
            if step.formula == _FILL_ONES:
                for i in range(row_count):
                    tile[step.slot, i] = 1.0
                    tile[step.slot + low_offset, i] = 0.0

        for i in range(row_count):
            residual[i], residual_low[i] = _add(tile[OFFSET, i], 0.0, -tile[TARGET, i], 0.0)
        for j in range(shape.feature_count):
            values, values_low = tile[shape.first_dense_slot + j], tile[shape.first_dense_slot + j + low_offset]
            coef, coef_low = vectors[0, j], vectors[1, j]
            for i in range(row_count):
                high, low = _multiply(values[i], values_low[i], coef, coef_low)
                residual[i], residual_low[i] = _add(residual[i], residual_low[i], high, low)

        sum_of_squares = 0.0
        for i in range(row_count):
            row_gradient[i], row_gradient_low[i] = _multiply(residual[i], residual_low[i], tile[WEIGHT, i], 0.0)
            sum_of_squares += row_gradient[i] * residual[i]
        accumulator[LOSS] += 0.5 * sum_of_squares

        for j in range(shape.feature_count):
            values, values_low = tile[shape.first_dense_slot + j], tile[shape.first_dense_slot + j + low_offset]
            for i in range(row_count):
                values[i], values_low[i] = _multiply(values[i], values_low[i], row_gradient[i], row_gradient_low[i])
            _sum_pairwise(values, values_low, row_count)
            pair = accumulator[HEADER + 2 * j :]
            pair[0], pair[1] = _add(pair[0], pair[1], values[0], values_low[0])
