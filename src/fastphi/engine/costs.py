"""Approximate times on one thread, in nanoseconds. They choose between code paths and set the sizes of blocks."""

from collections.abc import Sequence

from numpy import ndarray as Array

from ..kernels import formulas
from ..kernels.runtime.compiler import Routine

INPUT = 0.3  # to load one value into the tile
DENSE_VALUE = 0.1  # to multiply one value of a dense term by its coefficient
LOCAL_VALUE = 0.5  # the same for a local term, whose coefficients are gathered
LOSS = 1.0  # to evaluate one row's loss
WRITTEN_VALUE = 0.5  # to write one value of a dense design matrix
SPARSE_VALUE = 2.0  # the same for a sparse one
EXACT_VALUE = 3.0  # for one value in double-double arithmetic
TABLE_ROW = 1.6  # to look up one row in a table
TABLE_VALUE = 3.0  # to compute one value while building a table
TABLE = 250_000  # the fixed cost of building a table
GROUPED_SLOT = 10.0  # for one grouped value in the Gram matrix, whose sums are seldom in the cache
COUPLING_PRODUCT = 1.0  # to add one product of a grouped value with another in place
READ_VALUE = 5.0  # to read one value from a fast disk

# (cost for each row, cost for each value in a row). For a polynomial, each operation counts as one value.
_FORMULA_COSTS = {
    formulas.fill_ones: (0.1, 0.0),
    formulas.fill_indicator: (0.3, 0.0),
    formulas.fill_copies: (0.0, 4.0),
    formulas.fill_fourier: (1.0, 0.15),
    formulas.fill_polynomial: (0.0, 0.12),
    formulas.fill_radial: (0.0, 0.7),
    formulas.fill_uniform_cubic: (0.7, 0.0),
    formulas.fill_cubic: (1.6, 0.0),
    formulas.fill_bspline: (1.0, 0.8),
}
_EXPONENTIAL_COST = (0.0, 0.5)  # the other formulas take one exp for each value


def estimate_formula(formula: Routine, parameters: Sequence[float] | Array, slot_count: int) -> float:
    """Estimate the time for one row of a formula that fills `slot_count` slots."""
    row_cost, value_cost = _FORMULA_COSTS.get(formula, _EXPONENTIAL_COST)
    value_count = len(parameters) // formulas.OPERATION_SIZE if formula is formulas.fill_polynomial else slot_count
    return row_cost + value_cost * value_count


def estimate_gram_row(dense_count: int, group_count: int) -> float:
    """Estimate the time for one row's Gram products, with `dense_count` dense slots and `group_count` local groups."""
    return 2 + 0.012 * dense_count**2 + group_count * (group_count + 1 + dense_count / 2)


def estimate_strips_row(wide_group_count: int, group_count: int) -> float:
    """Estimate the time for one row in the strip kernel, which multiplies the wide groups by all the groups."""
    return group_count + 0.7 * wide_group_count * (group_count - wide_group_count / 2)


def estimate_coupling_row(grouped_count: int, ungrouped_count: int) -> float:
    """Estimate the time for one row of `kernels.crossed.coupling`, given the row's counts of non-zero values."""
    return grouped_count * (GROUPED_SLOT + COUPLING_PRODUCT * ungrouped_count)


def estimate_sgd_batch(value_count: int) -> float:
    """Estimate the time for one step of SGD, whose ridge and preconditioner have `value_count` values."""
    return 200 + value_count / 4
