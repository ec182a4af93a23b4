"""One epoch of mini-batch gradient descent over a chunk. `kernels.sgd` defines the update."""

import math

import numpy as np
from numpy import ndarray as Array

from ..kernels import matvec, sgd
from ..kernels.losses import Loss
from ..kernels.runtime.launch import LaunchConfig, run_worker
from ..kernels.runtime.records import HEADER, LANES, TARGET, build_job, encode_column
from ..sources.chunk import Chunk
from . import costs, staged
from .inputs import choose_tile_row_count
from .layout import DesignLayout
from .matvec import get_prepared
from .slicing import SLICE_VALUE_COUNT
from .stacked_layout import StackedLayout

_SHUFFLED_ROW_NANOSECONDS = 10.0  # a row at a random address misses the cache
_CONTINUED_FRACTION_DEPTH = 24  # enough to determine the stride for up to about 10¹⁰ rows


class SgdState:
    """The coefficients during one epoch, which starts at the anchor `coef`, and that epoch's constants.

    `drift`, shape (m,), and `ridge` are the gradient at the anchor and the Hessian of the terms outside the loss, for
    one row. `factor` is F in the preconditioner F·Fᵀ. A matrix of shape (m,) or (1, m) is a diagonal.
    With `is_anchored`, each batch subtracts its gradient at the anchor, as in SVRG.
    """

    def __init__(
        self, coef: Array, drift: Array, ridge: Array, factor: Array, batch_size: int, is_anchored: bool
    ) -> None:
        self.ridge = np.atleast_2d(ridge)
        self.factor = np.atleast_2d(factor)
        self.batch_size = batch_size
        self.is_anchored = is_anchored
        transposed_factor = self.factor.T if len(self.factor) > 1 else self.factor
        self.vectors = np.vstack([coef, coef, drift, self.ridge, transposed_factor, self.factor])

    @property
    def coef(self) -> Array:
        return np.array(self.vectors[sgd.COEF])


def run_fused_epoch(
    layout: DesignLayout, loss: Loss, state: SgdState, target: Array, rng: np.random.Generator, chunk: Chunk
) -> None:
    """Run the epoch in the kernel, for a compiled loss of one predictor."""
    batch_size = state.batch_size
    gradient_count = 2 if state.is_anchored else 1
    step_nanoseconds = costs.estimate_sgd_batch(state.vectors.size) / batch_size
    config = LaunchConfig(
        sgd.run_sgd_pass,
        layout.shape.slot_count,
        min(choose_tile_row_count(layout.shape.slot_count), batch_size + -batch_size % LANES),
        HEADER + 2 * layout.feature_count,
        gradient_count * layout.nanoseconds + step_nanoseconds + _SHUFFLED_ROW_NANOSECONDS,
        batch_size=batch_size,
    )
    # Rows are shuffled only within a slice, so the slices for Custom functions are larger here than in other passes.
    for first_row, row_count, columns in get_prepared(layout, chunk).inputs.iter_slices(max_values=SLICE_VALUE_COUNT):
        arguments = loss.build_arguments(
            matvec.GRADIENT,
            with_value=False,
            shuffle_stride=_draw_stride(row_count, rng),
            shuffle_offset=int(rng.integers(row_count)),
            row_count=row_count,
            batch_size=batch_size,
            is_anchored=state.is_anchored,
            factor_row_count=len(state.factor),
        )
        job = build_job(arguments, columns + encode_column(target, TARGET, first_row), loss_parameters=loss.parameters)
        run_worker(config, layout.program, job, state.vectors, row_count)


def _draw_stride(row_count: int, rng: np.random.Generator) -> int:
    """Draw a stride that visits every row once, and spreads any run of visits evenly over the rows."""
    # A continued fraction with small terms is far from every ratio of small integers.
    ratio = 0.5
    for term in rng.integers(1, 4, _CONTINUED_FRACTION_DEPTH).tolist():
        ratio = 1 / (term + ratio)
    stride = max(1, round(row_count * ratio))
    while math.gcd(stride, row_count) != 1:
        stride += 1
    return stride


@np.errstate(all="ignore")  # the solver detects divergence after the epoch
def run_staged_epoch(
    stack: StackedLayout, loss: Loss, state: SgdState, output: int, rng: np.random.Generator, chunk: Chunk
) -> None:
    """Run the epoch in Python, with one staged gradient pass for each batch."""
    coef, anchor, drift = state.vectors[: sgd.MATRICES]
    ridge, factor = state.ridge, state.factor
    batch_count = math.ceil(chunk.row_count / state.batch_size)
    for row_indices in np.array_split(rng.permutation(chunk.row_count), batch_count):
        batch = chunk.take(row_indices)
        gradient = _compute_gradient(stack, loss, coef, output, batch)
        if state.is_anchored:
            gradient -= _compute_gradient(stack, loss, anchor, output, batch)
        ridge_gradient = ridge @ (coef - anchor) if len(ridge) > 1 else ridge[0] * (coef - anchor)
        gradient += batch.row_count * (drift + ridge_gradient)
        coef -= factor @ (gradient @ factor) if len(factor) > 1 else factor[0] ** 2 * gradient


def _compute_gradient(stack: StackedLayout, loss: Loss, coef: Array, output: int, batch: Chunk) -> Array:
    derivatives = staged.evaluate_rows(loss, stack.multiply(coef, batch), output, batch, with_hessian=False)
    return stack.multiply_transposed(derivatives.gradient, batch)
