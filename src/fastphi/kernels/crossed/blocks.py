"""The diagonal blocks of C and of its Schur complement.

See `categories` for the layout, and `row_products` for the notation.
"""

from numba import types
from numpy import ndarray as Array

from ..runtime.compiler import inlined, routine
from ..runtime.records import Buffer, Int, Matrix, Vector
from .categories import WIDTH, Codes, get_field, get_value
from .lanes import load_scalar

Blocks = types.float64[:, :, ::1]  # (level_count, width, width)


@inlined
def _add_outer_product(table: Array, category: int, row: int, weight: float, block: Array) -> None:
    for j in range(block.shape[0]):
        weighted = weight * get_value(table, category, row, j)
        for k in range(block.shape[0]):
            block[j, k] += weighted * get_value(table, category, row, k)


@routine(types.void(Buffer, Int, Codes, Vector, Blocks), from_python=True)
def add_level_blocks(table: Array, category: int, levels: Array, weights: Array, blocks: Array) -> None:
    """Add each row's weighted outer product to the block of its level."""
    for row in range(weights.size):
        _add_outer_product(table, category, row, weights[row], blocks[levels[row]])


@routine(types.void(Codes, Buffer, Codes, Vector, Vector, Matrix), from_python=True)
def add_schur_diagonal(
    levels: Array, run_bounds: Array, run_levels: Array, weights: Array, factors: Array, sums: Array
) -> None:
    """Run `add_schur_blocks` for indicators. `sums` is (level_count, 2): the diagonal, and zeros as scratch."""
    for run in range(run_levels.size):
        start, stop = run_bounds[run], run_bounds[run + 1]
        inverse = factors[run_levels[run]] ** 2
        for row in range(start, stop):
            sums[load_scalar(levels, row), 1] += load_scalar(weights, row)
        for row in range(start, stop):
            level = load_scalar(levels, row)
            coupling = sums[level, 1]
            sums[level, 0] += coupling * (1.0 - coupling * inverse)
            sums[level, 1] = 0.0


@routine(types.void(Buffer, Int, Codes, Buffer, Codes, Vector, Blocks, Blocks, Codes, Blocks), from_python=True)
def add_schur_blocks(
    table: Array,
    category: int,
    levels: Array,
    run_bounds: Array,
    run_levels: Array,
    weights: Array,
    factors: Array,
    couplings: Array,
    last_runs: Array,
    blocks: Array,
) -> None:
    """Add Σᵢ wᵢ·cᵢ·cᵢᵀ − G·W·Wᵀ·Gᵀ, with G = Σᵢ wᵢ·cᵢ·aᵢᵀ, for the rows i of each pair of a run and a crossed level.

    The subtraction follows each run, so that the rounding error is relative to that run's weights.

    Parameters
    ----------
    factors : (eliminated levels, eliminated width, eliminated width)
        The upper triangular W.
    couplings : (level_count, width, eliminated width)
        Zeros, as scratch for G.
    last_runs : (level_count,)
        −1, as scratch for the last run in which each level was completed.
    blocks : (level_count, width, width)
    """
    width, eliminated_width = get_field(table, category, WIDTH), get_field(table, 0, WIDTH)
    for run in range(run_levels.size):
        factor = factors[run_levels[run]]
        for row in range(run_bounds[run], run_bounds[run + 1]):
            _add_outer_product(table, category, row, weights[row], blocks[levels[row]])
            coupling = couplings[levels[row]]
            for j in range(width):
                weighted = weights[row] * get_value(table, category, row, j)
                for k in range(eliminated_width):
                    coupling[j, k] += weighted * get_value(table, 0, row, k)

        for row in range(run_bounds[run], run_bounds[run + 1]):
            level = levels[row]
            if last_runs[level] == run:
                continue
            last_runs[level] = run
            coupling, block = couplings[level], blocks[level]
            for column in range(eliminated_width - 1, -1, -1):  # G·W replaces G, and then zeros do
                for j in range(width):
                    total = 0.0
                    for k in range(column + 1):
                        total += coupling[j, k] * factor[k, column]
                    coupling[j, column] = total
                for j in range(width):
                    for k in range(width):
                        block[j, k] -= coupling[j, column] * coupling[k, column]
                for j in range(width):
                    coupling[j, column] = 0.0
