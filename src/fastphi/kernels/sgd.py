"""The worker for preconditioned mini-batch gradient descent over shuffled rows, on one thread.

For each batch of b rows, with gradient g and preconditioner F·Fᵀ:

    coef −= F·Fᵀ·(g(coef) − g(anchor) + b·(ridge·(coef − anchor) + drift))

g(anchor) is included only if the job `is_anchored`. The step is then that of SVRG (Johnson and Zhang 2013,
"Accelerating stochastic gradient descent using predictive variance reduction").
"""

from numpy import ndarray as Array

from .losses import dot
from .matvec import run_matvec_pass
from .runtime.compiler import inlined, prefer_wide_vectors, routine
from .runtime.records import HEADER, WORKER, call_worker, get_arguments, get_shape

_RUN_MATVEC_PASS = run_matvec_pass.slot
# The rows of `vectors`. From MATRICES on come the ridge, Fᵀ and F. A matrix of one row is a diagonal.
COEF, ANCHOR, DRIFT, MATRICES = range(4)


@inlined
def _add_product(out: Array, factor: float, matrix: Array, vector: Array, size: int) -> None:
    """out += factor·matrix·vector."""
    if matrix.shape[0] == 1:
        for j in range(size):
            out[j] += factor * matrix[0, j] * vector[j]
    else:
        for j in range(size):
            out[j] += factor * dot(matrix[j], vector, size)


@routine(WORKER, calls=(run_matvec_pass,))
def run_sgd_pass(
    program: Array, job: Array, vectors: Array, tile: Array, index: Array, accumulator: Array, start: int, stop: int
) -> None:
    """Update `vectors[COEF]` in place. The job's mode must be `matvec.GRADIENT`."""
    prefer_wide_vectors()
    arguments = get_arguments(job)[0]
    size = get_shape(program)[0].feature_count
    coef, anchor, drift = vectors[COEF], vectors[ANCHOR], vectors[DRIFT]
    factor_start = len(vectors) - arguments.factor_row_count
    ridge_stop = factor_start - arguments.factor_row_count
    ridge = vectors[MATRICES:ridge_stop]
    transposed_factor = vectors[ridge_stop:factor_start]
    factor = vectors[factor_start:]
    gradient = accumulator[HEADER:]  # to which `run_matvec_pass` adds
    scratch = accumulator[HEADER + size :]
    for batch_start in range(start, stop, arguments.batch_size):
        batch_stop = min(batch_start + arguments.batch_size, stop)
        row_count = batch_stop - batch_start
        for j in range(size):
            gradient[j] = 0.0
        if arguments.is_anchored:
            at_anchor = vectors[ANCHOR:]
            call_worker(_RUN_MATVEC_PASS, (program, job, at_anchor, tile, index, accumulator, batch_start, batch_stop))
        for j in range(size):
            gradient[j] = row_count * drift[j] - gradient[j]
            scratch[j] = coef[j] - anchor[j]
        _add_product(gradient, float(row_count), ridge, scratch, size)
        call_worker(_RUN_MATVEC_PASS, (program, job, vectors, tile, index, accumulator, batch_start, batch_stop))
        for j in range(size):
            scratch[j] = 0.0
        _add_product(scratch, 1.0, transposed_factor, gradient, size)
        _add_product(coef, -1.0, factor, scratch, size)
